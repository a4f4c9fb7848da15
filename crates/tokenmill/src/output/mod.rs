//! The second half of every job: results stream into a work folder, and appear at their name only when whole.

pub(crate) mod arrays;
mod destination;
mod measures;
mod meta;
mod plan;
mod publish;
mod sidecars;
mod state;
pub(crate) mod stored;
mod table;
mod token_origin;

use std::io::{BufReader, Read};
use std::time::{Duration, Instant};

use arrow_array::RecordBatch;
use chrono::NaiveDateTime;
pub(crate) use destination::{Destination, RESUMED_NOTE, refuse_inputs, shard_path, write_whole};
use measures::measure_title;
pub(crate) use measures::{measure_name, read_measures};
pub(crate) use meta::{Meta, read_dropped};
pub(crate) use plan::Plan;
pub(crate) use sidecars::{DROPPED, META, beside};
use state::State;
pub(crate) use table::{Part, ResponseCounts, ResultTable};
pub(crate) use token_origin::{IDS, TokenOrigin, TokenOrigins};
use tokenmill_data::sink::{Appender, Collected, Encoded, Format, Piece, Sink, Staging, Table, spreadsheet_text};
use tokenmill_text::pack::Sequences;

use crate::account::Tally;
use crate::input::Input;
use crate::{DroppedRow, Error, Result, Statistics, Summary};

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(15);
const MEASURE: &str = "measure-";

/// What a job hands back.
#[derive(Default)]
#[non_exhaustive]
pub struct Finished {
    pub summary: Summary,
    /// What a command that writes no file has to show, with ANSI colours.
    pub text: Option<String>,
    /// The result of a job that was given no `out`. There is at least one batch.
    pub batches: Vec<RecordBatch>,
    /// The rows that such a job dropped.
    pub dropped: Vec<DroppedRow>,
    /// How such a job's result was made: the JSON that would lie beside its file.
    pub meta: Option<String>,
    /// The part that a mix has held out.
    pub validation: Option<Box<Finished>>,
}

pub(crate) struct Output {
    destination: Destination,
    plan: Plan,
    state: State,
    table: Table,
    sink: Box<dyn Sink>,
    staging: Staging,
    collected: Collected,
    interval: Duration,
    last_checkpoint: Instant,
}

impl Output {
    /// Carries on from the work of an earlier run if there is any. `input` is checked against what that run read.
    pub fn begin(mut destination: Destination, mut plan: Plan, table: &Table, input: Option<&Input>) -> Result<Self> {
        // A path that is not UTF-8 would otherwise fail only when the finished result is described.
        serde_json::to_value((&destination.path, &plan))
            .map_err(|cause| Error::Usage(format!("the options cannot be recorded beside the result: {cause}")))?;
        let collected = Collected::default();
        let sink = table.sink(&collected, destination.threads)?;
        if table.format == Format::Csv && table.schema.fields().iter().any(|field| field.data_type().is_string()) {
            plan.notes.push(
                "text that opens with = + - or @ has an apostrophe before it, so a CSV file is not one to train on"
                    .into(),
            );
        }
        let (state, staging) = destination.resume(&mut plan, table, input)?;
        let milliseconds = std::env::var("TOKENMILL_CHECKPOINT_MS").ok().and_then(|text| text.parse().ok());
        let interval = milliseconds.map_or(CHECKPOINT_INTERVAL, Duration::from_millis);
        Ok(Self {
            destination,
            plan,
            state,
            table: table.clone(),
            sink,
            staging,
            collected,
            interval,
            last_checkpoint: Instant::now(),
        })
    }

    /// When the job's first run began.
    pub fn started(&self) -> NaiveDateTime {
        self.state.started
    }

    pub fn tally(&self) -> &Tally {
        &self.state.tally
    }

    /// The tokens that have not yet filled a packed row.
    pub fn carry(&mut self) -> &mut Sequences {
        &mut self.state.carry
    }

    /// A file of the job's own, which is resumed with the result.
    pub fn scratch(&mut self, name: &str) -> Appender {
        self.staging.file(name)
    }

    pub fn read_scratch(&mut self, name: &str) -> Result<std::fs::File> {
        Ok(self.staging.read(name)?)
    }

    pub fn read_numbers<T: bytemuck::Pod>(&mut self, name: &str) -> Result<Vec<T>> {
        let mut numbers = vec![T::zeroed(); self.staging.file(name).length() as usize / size_of::<T>()];
        self.staging
            .read(name)?
            .read_exact(bytemuck::cast_slice_mut(&mut numbers))
            .map_err(Error::io(&self.staging.path(name)))?;
        Ok(numbers)
    }

    /// Writes rows whose account a later [`Output::write`] brings. No checkpoint falls before that.
    pub fn write_unsettled(&mut self, rows: Encoded) -> Result<()> {
        Ok(self.sink.write(&mut self.staging, rows)?)
    }

    pub fn write(&mut self, Part { ledger, rows }: Part) -> Result<()> {
        if let Some(rows) = rows {
            self.write_unsettled(rows)?;
        }
        self.list_dropped(&ledger.dropped)?;
        for (name, values) in ledger.measures {
            self.staging.file(&format!("{MEASURE}{name}")).append(bytemuck::cast_slice(&values))?;
        }
        self.state.tally.add(ledger.tally);
        if self.last_checkpoint.elapsed() >= self.interval { self.checkpoint() } else { Ok(()) }
    }

    /// Has `work` write every row that is still to be written, and publishes the result.
    pub fn fill(self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Finished> {
        self.complete(work)?.publish()
    }

    /// The same, but the result does not yet appear.
    pub fn complete(mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Complete> {
        let outcome = if self.state.ready.is_some() { Ok(()) } else { work(&mut self).and_then(|()| self.seal()) };
        match &outcome {
            Err(Error::Interrupted) if self.state.tally.rows_read > 0 => self.checkpoint()?,
            Err(error) if error.is_lasting() => self.destination.work.is_worth_keeping = false,
            _ => {}
        }
        outcome?;
        let (pieces, summary) = self.state.ready.take().expect("the result is sealed");
        Ok(Complete { output: self, pieces, summary })
    }

    fn hand_back(&mut self, summary: Summary) -> Result<Finished> {
        let mut batches = std::mem::take(&mut *self.collected.lock().expect("no writer has panicked"));
        if batches.is_empty() {
            batches.push(RecordBatch::new_empty(self.table.schema.clone()));
        }
        TokenOrigin::mark(&self.plan, &mut batches);
        let listing = BufReader::new(self.staging.read(DROPPED)?);
        let dropped = meta::dropped_rows(listing, &self.staging.path(DROPPED)).collect::<Result<_>>()?;
        let meta = std::io::read_to_string(self.staging.read(META)?).map_err(Error::io(&self.staging.path(META)))?;
        Ok(Finished { summary, text: None, batches, dropped, meta: Some(meta), validation: None })
    }

    fn list_dropped(&mut self, rows: &[DroppedRow]) -> Result<()> {
        let mut file = self.staging.file(DROPPED);
        let mut lines = csv::Writer::from_writer(Vec::new());
        if file.length() == 0 {
            lines.write_record(["row", "reason", "detail"]).expect("memory takes it");
        }
        for DroppedRow { row, reason, detail } in rows {
            lines.write_record([&row.to_string(), reason, &*spreadsheet_text(detail)]).expect("memory takes it");
        }
        Ok(file.append(&lines.into_inner().expect("memory takes it"))?)
    }

    fn checkpoint(&mut self) -> Result<()> {
        if self.destination.path.is_some() {
            self.sink.pause(&mut self.staging)?;
            self.state.marks = self.staging.commit()?;
            self.state.save(&self.destination.work)?;
            self.destination.work.is_worth_keeping = true;
        }
        self.last_checkpoint = Instant::now();
        Ok(())
    }

    /// Completes every file in the work folder, so that only renames are left.
    fn seal(&mut self) -> Result<()> {
        self.list_dropped(&[])?;
        let pieces = self.sink.finish(&mut self.staging, self.state.tally.result_rows)?;
        let mut summary = self.plan.summary(&self.state.tally, self.destination.path.clone());
        for file in self.staging.names(MEASURE) {
            if let Some(statistics) = Statistics::of(&mut self.read_numbers(&file)?) {
                summary.statistics.insert(measure_title(&file[MEASURE.len()..], &self.plan.model.labels), statistics);
            }
        }
        summary.seconds = self.destination.claimed.elapsed().as_secs_f64();
        let meta = Meta::new(&self.plan, &self.state, &self.table, summary.clone());
        self.staging.file(META).append(format!("{:#}\n", serde_json::json!(meta)).as_bytes())?;
        self.state.ready = Some((pieces, summary));
        self.checkpoint()
    }
}

/// A result whose files are all whole in the work folder.
pub(crate) struct Complete {
    output: Output,
    pieces: Vec<Piece>,
    summary: Summary,
}

impl Complete {
    /// Does the first half of publishing: the old result goes, and this one does not yet appear.
    pub fn make_way(&self) -> Result<()> {
        let destination = &self.output.destination;
        let Some(path) = &destination.path else { return Ok(()) };
        publish::make_way(destination, &self.pieces, path).map(drop)
    }

    pub fn publish(self) -> Result<Finished> {
        let Self { mut output, pieces, mut summary } = self;
        summary.seconds = output.destination.claimed.elapsed().as_secs_f64();
        let Some(path) = &output.destination.path else { return output.hand_back(summary) };
        publish::publish(&output.destination, &pieces, path)?;
        output.destination.work.is_worth_keeping = false;
        Ok(Finished { summary, ..Finished::default() })
    }
}
