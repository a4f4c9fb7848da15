//! One run of a model over a dataset. Tokenizing, the model and writing overlap, joined by short queues.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

use rayon::ThreadPool;
use serde::Serialize;
use serde_json::json;
use tokenmill_model::{Engine, Profile, Readings, Sequence, count_nodes};

use super::{Column, ModelJob, Readout, Setup};
use crate::input::{Chunk, JsonColumns, Outcome, Pass};
use crate::output::{Destination, Output, Part, Plan, ResultTable};
use crate::tally::Tally;
use crate::{Error, Finished, Progress, Result, ordered};

type Batch<R> = Vec<Outcome<(Vec<Sequence>, <R as Readout>::Note)>>;

/// Dropped rows cost no tokens, but a batch of them must still end.
const MAX_BATCH_ROWS: usize = 4096;

impl ModelJob {
    pub(super) fn run(
        &self,
        command: &str,
        options: impl Serialize,
        (destination, mut setup): (Destination, Setup),
        readout: &impl Readout,
    ) -> Result<Finished> {
        let (columns, keep) = (readout.columns(), JsonColumns::kept(&setup.input, &self.keep)?);
        let fields = columns.iter().map(Column::field).collect();
        let table = ResultTable::new(destination.format, readout.index_column(), fields, keep, &setup.input)?;
        table.table.sink(&Default::default())?;
        let total_tokens = setup.check_rows(readout)?;

        let pool = setup.input.context.pool()?;
        let engine = setup.load(&pool)?;
        let engine = &mut *engine.lock().expect("no job has panicked");
        let (checkpoint, added) = (&setup.checkpoint, &setup.encoding.tokenizer.added);
        pool.install(|| engine.prepare(checkpoint, setup.needs.vocabulary_head, added))?;

        let mut plan = Plan::new(command, options, &setup.input)?;
        setup.encoding.describe(&mut plan);
        plan.set("dtype", setup.placement.dtype());
        plan.model.extend([("name".into(), json!(checkpoint.name())), ("revision".into(), json!(checkpoint.commit()))]);
        if destination.path.is_some() {
            plan.set("model", pool.install(|| checkpoint.fingerprint())?);
            plan.reads.extend(checkpoint.paths()?);
        }
        Output::begin(destination, plan, &table.table, Some(&setup.input))?.fill(|output| {
            setup.encoding.follow(output);
            let run = Run { setup: &setup, readout, columns: &columns, table: &table, engine, pool: &pool };
            run.overlap(output, total_tokens)
        })
    }
}

impl Setup<'_> {
    /// Finds a malformed row before any weights are loaded, and counts the tokens that the progress bar runs to.
    fn check_rows(&self, readout: &impl Readout) -> Result<u64> {
        let count = |fields, warnings: &mut _| {
            let (sequences, _) = readout.prepare(self, fields, warnings)?;
            Ok(sequences.iter().map(|sequence| sequence.tokens.len() as u64).sum::<u64>())
        };
        let mut total = 0;
        self.input.process(self.input.pass("checking"), count, Ok, |outcomes| {
            total += outcomes.into_iter().flat_map(|outcome| outcome.result).sum::<u64>();
            Ok(())
        })?;
        Ok(total)
    }

    fn load(&self, pool: &ThreadPool) -> Result<Arc<Mutex<Engine>>> {
        let (checkpoint, placement, context) = (&self.checkpoint, &self.placement, self.input.context);
        let key = (
            checkpoint.name(),
            checkpoint.commit(),
            &checkpoint.config,
            (placement.device(), &placement.cards),
            placement.dtype(),
            context.threads(),
        );
        context.loaded.engine.get(key, || {
            placement.check_memory(checkpoint, self.needs.vocabulary_head)?;
            context.report(Progress { stage: "loading", ..Progress::default() });
            Ok(Mutex::new(pool.install(|| Engine::load(checkpoint, placement, &context.stop))?))
        })
    }
}

struct Run<'a, R> {
    setup: &'a Setup<'a>,
    readout: &'a R,
    columns: &'a [Column],
    table: &'a ResultTable,
    engine: &'a Engine,
    pool: &'a ThreadPool,
}

impl<R: Readout> Run<'_, R> {
    fn overlap(&self, output: &mut Output, total_tokens: u64) -> Result<()> {
        let (context, lanes) = (self.setup.input.context, Lanes::new(self.engine.lanes()));
        let (skip, resumed_tokens) = (output.tally().rows_read, output.tally().profile.tokens);
        let report = |tally: &Tally| {
            let (share, tokens) =
                (tally.profile.tokens as f64 / total_tokens.max(1) as f64, tally.profile.tokens - resumed_tokens);
            context.report(Progress { stage: "running", share, rows: tally.rows_read - skip, tokens });
        };
        report(output.tally());
        let (batches, queue) = sync_channel(1);
        std::thread::scope(|scope| {
            let batching = scope.spawn(move || self.send_batches(skip, batches));
            // One thread more than there are lanes, to write the last batch and stage the next while a lane runs.
            let work = |batch: Batch<R>| self.part(self.read(&lanes, &batch)?, batch);
            let written = ordered::map(self.engine.lanes() + 1, queue.into_iter(), work, |part| {
                output.write(part).map(|()| report(output.tally()))
            });
            written.and(batching.join().expect("batching does not panic"))
        })
    }

    fn send_batches(&self, skip: u64, batches: SyncSender<Batch<R>>) -> Result<()> {
        let (input, most_nodes) = (&self.setup.input, self.engine.batch_nodes());
        let (mut batch, mut nodes) = (Vec::new(), 0);
        // The queue closes early only after an error, which is the one that counts.
        let send = |batch| batches.send(batch).map_err(|_| Error::Interrupted);
        let pass = Pass { skip, keep: Some(&self.table.keep), ..input.pass("") };
        input.process(
            pass,
            |fields, warnings| self.readout.prepare(self.setup, fields, warnings),
            Ok,
            |outcomes| {
                for outcome in outcomes {
                    let more = outcome.result.as_ref().map_or(0, |(sequences, _)| count_nodes(sequences));
                    if nodes > 0 && nodes + more > most_nodes || batch.len() == MAX_BATCH_ROWS {
                        nodes = 0;
                        send(std::mem::take(&mut batch))?;
                    }
                    nodes += more;
                    batch.push(outcome);
                }
                Ok(())
            },
        )?;
        send(batch)
    }

    fn read(&self, lanes: &Lanes, batch: &Batch<R>) -> Result<(Readings, Profile)> {
        let sequences: Vec<&Sequence> =
            batch.iter().flat_map(|outcome| &outcome.result).flat_map(|(sequences, _)| sequences).collect();
        let (engine, stop) = (self.engine, &self.setup.input.context.stop);
        let staged = engine.stage(sequences)?;
        Ok(lanes.with(|lane| self.pool.install(|| engine.run(lane, &staged, stop)))?)
    }

    fn part(&self, (readings, profile): (Readings, Profile), batch: Batch<R>) -> Result<Part> {
        let mut tally = Tally { profile, devices: [self.setup.placement.device()].into(), ..Tally::default() };
        let mut readings = readings.into_iter();
        let mut finish = |(sequences, note): (Vec<Sequence>, R::Note)| {
            let mut own = Tally::default();
            let values = self.readout.finish(note, readings.by_ref().take(sequences.len()).collect(), &mut own);
            if !self.columns.iter().zip(&values).all(|(column, values)| column.is_sound(values)) {
                return Err("the model gave a value that is not finite");
            }
            tally.add(own);
            sequences.iter().for_each(|sequence| tally.count_text(sequence.tokens.len()));
            Ok(values)
        };
        let mut chunk: Chunk<Vec<Vec<f64>>> = batch.into_iter().map(|outcome| outcome.and_then(&mut finish)).collect();
        chunk.ledger.tally.add(tally);
        let mut arrays = Vec::new();
        for (index, column) in self.columns.iter().enumerate() {
            let rows = chunk.values.iter().map(|values| &values[index][..]);
            if column.shape.is_empty() {
                chunk.ledger.measures.push((column.name, rows.clone().flatten().copied().collect()));
            }
            arrays.push(column.array(rows));
        }
        self.table.part(chunk, arrays)
    }
}

/// The lanes that are free. A thread waits for one here, and not within the pool, where it would idle a core.
struct Lanes(SyncSender<usize>, Mutex<Receiver<usize>>);

impl Lanes {
    fn new(count: usize) -> Self {
        let (free, lanes) = sync_channel(count);
        (0..count).for_each(|lane| free.send(lane).expect("there is room for each"));
        Self(free, Mutex::new(lanes))
    }

    fn with<T>(&self, work: impl FnOnce(usize) -> T) -> T {
        let lane = self.1.lock().expect("no wait has panicked").recv().expect("the sender lives as long");
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(lane)));
        self.0.send(lane).expect("the receiver lives as long");
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
