//! One run of a model over a dataset. Tokenizing, the model and writing overlap, joined by short queues.

use rayon::ThreadPool;
use rayon::prelude::*;
use tokenmill_model::{Demand, Engine, Head, Profile, Readings, Sequence};

use super::batches::{Batcher, Row};
use super::columns::{Cell, Column};
use super::forward::{External, Forward, Native};
use super::read_out::{Prepared, ReadOut};
use super::read_outs::{ReadOuts, Totals};
use super::setup::{Model, Setup};
use crate::account::Tally;
use crate::input::{Chunk, Outcome, Pass, SurveyedColumns};
use crate::options::JobSettings;
use crate::output::{Destination, Output, Part, Plan, ResultTable};
use crate::runtime::ordered::{self, Feed};
use crate::{Error, Finished, Progress, Result};

type Batch<'a> = Vec<Outcome<Prepared<'a>>>;

/// `keep` names the source columns to carry along.
pub(super) fn run(
    mut setup: Setup,
    own: Box<dyn ReadOut>,
    settings: JobSettings,
    keep: &[String],
    destination: Destination,
) -> Result<Finished> {
    let context = setup.input.context;
    let read_outs = ReadOuts::with_others(own, &mut setup)?;
    let model = setup.model.clone();
    if let Model::Native { checkpoint, .. } = &model {
        setup.input.notes.extend(read_outs.unused_tensors_note(checkpoint)?);
    }
    let fields = read_outs.columns.iter().map(Column::field).collect();
    let kept = SurveyedColumns::kept(&mut setup.input, keep)?;
    let table = ResultTable::new(destination.format, read_outs.each[0].index_column(), fields, kept)?;
    // A format that cannot hold the columns is refused before the weights are loaded, and so is a malformed row.
    table.table.sink(&Default::default(), 1)?;
    let totals = read_outs.survey(&setup, &destination)?;
    if let Some(size) = &totals.size {
        // A stage is named by a constant, and this one is made once for a job.
        context.report(Progress { stage: size.clone().leak(), ..Progress::default() });
        setup.input.notes.push(size.clone());
    }

    let mut plan = Plan::new(settings, &setup.input)?;
    describe(&setup, &read_outs, &mut plan);
    context.report(Progress { stage: "loading", ..Progress::default() });
    let has_file = destination.path.is_some();
    let facts = setup.facts.clone();
    let added_tokens = setup.encoding.tokenizer.added.clone();
    let pool = context.pool()?;
    let write = |plan: Plan, forward: &dyn Forward| {
        table.begin(destination, plan, Some(&setup.input))?.fill(|output| {
            setup.encoding.use_start_date(output);
            Run { setup: &setup, read_outs: &read_outs, table: &table, forward, pool: &pool }.write_all(output, &totals)
        })
    };
    match &model {
        Model::External(model) => {
            plan.settings.model = has_file.then(|| model.fingerprint()).transpose().map_err(Error::Failed)?;
            write(plan, &External::new(model.as_ref().as_ref(), &facts))
        }
        Model::Native { checkpoint, placement } => {
            let open = || Ok(Engine::open(checkpoint.clone(), placement, context.threads())?);
            let engine = context.loaded.engine(checkpoint, placement, context.threads(), open)?;
            let engine = &mut *engine.lock().expect("no job has panicked");
            let with_lm_head = read_outs.each.iter().any(|read_out| matches!(read_out.head(), Head::Language));
            let remaining_tokens = context.loaded.is_for_one_job.then_some(totals.tokens);
            let depth = context.loaded.is_for_one_job.then_some(totals.depth);
            let demand = Demand { with_lm_head, added_tokens: &added_tokens, remaining_tokens, depth };
            plan.notes.extend(engine.prepare(&demand, &context.stop)?);
            if has_file {
                plan.settings.model = Some(pool.install(|| checkpoint.fingerprint())?);
                plan.reads.extend(checkpoint.paths()?);
            }
            write(plan, &Native::new(engine))
        }
    }
}

fn describe(setup: &Setup, read_outs: &ReadOuts, plan: &mut Plan) {
    setup.encoding.describe(plan);
    plan.settings.dtype = Some(setup.facts.dtype);
    plan.settings.engine = setup.options.engine;
    plan.settings.also = setup.options.also.clone();
    if setup.facts.is_encoder {
        plan.settings.later.token_types = Some(setup.encoding.tokenizer.settings.gives_token_types);
    }
    plan.model.name = Some(setup.name.into());
    plan.model.revision = setup.facts.revision.clone();
    if let Model::Native { checkpoint, .. } = &setup.model {
        plan.model.name = Some(checkpoint.name().into());
        plan.model.adapter = checkpoint.adapter().map(|adapter| adapter.name().into());
        plan.model.adapter_revision = checkpoint.adapter().and_then(|adapter| adapter.commit()).map(String::from);
        plan.model_commit =
            checkpoint.adapter().map_or(checkpoint.commit(), |adapter| adapter.commit()).map(String::from);
    }
    plan.model.labels = read_outs.columns.iter().flat_map(|column| column.labels.clone()).collect();
    if read_outs.columns.iter().any(|column| column.name == "top_ids") {
        plan.model.vocabulary = Some(setup.encoding.tokenizer.vocabulary_checksum());
    }
}

struct Run<'a> {
    setup: &'a Setup<'a>,
    read_outs: &'a ReadOuts,
    table: &'a ResultTable,
    forward: &'a dyn Forward,
    pool: &'a ThreadPool,
}

impl<'a> Run<'a> {
    fn write_all(&self, output: &mut Output, totals: &Totals) -> Result<()> {
        let context = self.setup.input.context;
        let resumed_rows = output.tally().rows_read;
        let resumed_tokens = output.tally().profile.tokens;
        let report = |tally: &Tally| {
            context.report(Progress {
                stage: "running",
                share: tally.profile.tokens as f64 / totals.tokens.max(1) as f64,
                rows: tally.rows_read - resumed_rows,
                tokens: tally.profile.tokens - resumed_tokens,
            });
        };
        report(output.tally());

        // While a replica runs one thread's batch, another thread writes the last and starts the next.
        let threads = 2 * self.forward.replica_count();
        let work = |batch: Batch<'a>| {
            let sequences: Vec<&Sequence> = batch.iter().flat_map(Row::sequences).collect();
            let (readings, profile) =
                if sequences.is_empty() { Default::default() } else { self.forward.run(sequences, &context.stop)? };
            self.part(batch, readings, profile)
        };
        ordered::map_fed(
            threads,
            |feed| self.make_batches(resumed_rows, feed),
            work,
            |part| {
                output.write(part)?;
                report(output.tally());
                Ok(())
            },
        )
    }

    fn make_batches(&self, skip: u64, feed: Feed<Batch<'a>>) -> Result<()> {
        let input = &self.setup.input;
        let mut batcher =
            Batcher::new(self.forward.target_nodes(), self.forward.part_limits(), self.setup.facts.hidden);
        let pass = Pass { skip, is_kept: Some(&|name| self.table.keeps(name)), ..input.pass("") };
        let prepare = |fields, warnings: &mut _| self.read_outs.prepare(self.setup, fields, warnings);
        input.process(pass, prepare, Ok, |outcomes| {
            for outcome in outcomes {
                batcher.push(outcome).into_iter().try_for_each(&mut *feed)?;
            }
            Ok(())
        })?;
        batcher.finish(self.forward.last_batch_nodes()).into_iter().try_for_each(feed)
    }

    fn part(&self, batch: Batch<'a>, readings: Readings, profile: Profile) -> Result<Part> {
        let columns = &self.read_outs.columns;
        let mut tally = Tally { profile, devices: [self.setup.facts.device.clone()].into(), ..Tally::default() };
        let mut readings = readings.into_iter();
        let mut with_readings = |prepared: Prepared<'a>| {
            let own = Vec::from_iter(readings.by_ref().take(prepared.sequences.len()));
            Ok((prepared, own))
        };
        let rows = Vec::from_iter(batch.into_iter().map(|outcome| outcome.and_then(&mut with_readings)));
        // On one thread, a head with a hidden layer would not keep up with a GPU or with many cores.
        let finish = |outcome: Outcome<_>| outcome.and_then(|(prepared, readings)| self.finish(prepared, readings));
        let finished: Vec<_> = self.pool.install(|| rows.into_par_iter().map(finish).collect());
        let mut count = |(cells, own_tally)| {
            tally.add(own_tally);
            Ok(cells)
        };
        let mut chunk: Chunk<Vec<Cell>> = finished.into_iter().map(|outcome| outcome.and_then(&mut count)).collect();
        chunk.ledger.tally.add(tally);
        let mut arrays = Vec::new();
        for (index, column) in columns.iter().enumerate() {
            let cells: Vec<&Cell> = chunk.values.iter().map(|cells| &cells[index]).collect();
            chunk.ledger.measures.extend(column.measures(&cells));
            arrays.push(column.array(&cells));
        }
        self.table.part(chunk, arrays)
    }

    /// One row's cells, and what it adds to the counts.
    fn finish(&self, prepared: Prepared, readings: Readings) -> Result<(Vec<Cell>, Tally), &'static str> {
        let Prepared { sequences, texts, finish } = prepared;
        let mut tally = Tally::default();
        let cells = finish(readings, &mut tally);
        if !self.read_outs.columns.iter().zip(&cells).all(|(column, cell)| column.can_hold(cell)) {
            return Err("the model gave a value that is not finite");
        }
        for sequence in &sequences[..texts] {
            tally.count_text(sequence.tokens.len());
        }
        Ok((cells, tally))
    }
}

impl Row for Outcome<Prepared<'_>> {
    /// A dropped row has none.
    fn sequences(&self) -> &[Sequence] {
        self.result.as_ref().map_or(&[], |prepared| &prepared.sequences)
    }

    fn kept_bytes(&self) -> usize {
        self.kept_bytes
    }
}
