//! The first half of every job: rows are read, parsed and worked on by all threads, and come out in order.

mod chunk;
mod columns;
mod survey;

use std::sync::Mutex;

pub(crate) use chunk::{Chunk, Outcome, Worked};
pub(crate) use columns::{Cells, SurveyedColumns, TEMPLATE_ARGUMENTS};
pub(crate) use survey::json_cells;
use tokenmill_data::{self as data, Dataset, Fields, InputOptions, InputSettings, Layout, Reader, Row, Rows, Unread};
use tokenmill_record::{Rejection, Warnings, quoted};

use crate::runtime::ordered;
use crate::{Context, DroppedRow, Progress, Result};

const CHUNK_ROWS: usize = 2048;
const CHUNK_BYTES: usize = 256 << 10;

pub(crate) const MALFORMED: &str = "malformed";

pub(crate) struct Input<'a> {
    pub dataset: Dataset,
    pub options: &'a InputOptions,
    pub context: &'a Context,
    pub layout: Option<Layout>,
    /// The layout, where the first release would have read the rows as another.
    pub new_layout: Option<Layout>,
    /// It outlasts the first selection, which a job may replace.
    indices_hash: Option<u64>,
    /// It is known once the layout is.
    reader: Option<Reader>,
    /// A resumed job keeps to the choice of its first run, which its digests depend on.
    unread: Mutex<Unread>,
    /// What a job joins to each row, which counts towards a chunk's size.
    pub joined_bytes: usize,
    pub notes: Vec<String>,
}

/// How one pass goes over the rows.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    pub stage: &'static str,
    /// The rows that an earlier run has done.
    pub skip: u64,
    /// Which source columns the outcomes carry.
    pub is_kept: Option<&'a (dyn Fn(&str) -> bool + Sync)>,
    pub lists_bad_rows: bool,
    /// The rows that an earlier pass has ruled out, by their position in the selection and their index.
    pub ruled_out: &'a (dyn Fn(usize, u64) -> Option<DroppedRow> + Sync),
    /// Whether a chunk is full, from the rows so far, its own rows and its bytes.
    pub is_full: &'a (dyn Fn(u64, usize, usize) -> bool + Sync),
}

pub(crate) fn is_full(_: u64, rows: usize, bytes: usize) -> bool {
    rows >= CHUNK_ROWS || bytes >= CHUNK_BYTES
}

impl<'a> Input<'a> {
    pub fn open(options: &'a InputOptions, context: &'a Context) -> Result<Self> {
        let dataset = Dataset::open(options, context.rows.clone(), &context.hub);
        // The same signal may have ended the program that feeds standard input, which is then not whole.
        context.check_stop()?;
        let dataset = dataset?;
        Ok(Self {
            notes: [&dataset.source.notes[..], &dataset.selection.notes].concat(),
            indices_hash: dataset.selection.indices_hash,
            dataset,
            options,
            context,
            layout: None,
            new_layout: None,
            reader: None,
            unread: Mutex::default(),
            joined_bytes: 0,
        })
    }

    /// Settles the layout, among those that the job can use.
    pub fn reader(&mut self, accepted: &[Layout]) -> Result<Reader> {
        let reader = self.dataset.reader(self.options, accepted)?;
        if self.dataset.source.is_table() {
            self.set_unread(Unread(reader.needless_columns().cloned().collect()));
        }
        self.notes.extend_from_slice(&reader.notes);
        self.layout = Some(reader.layout);
        self.new_layout = (!reader.is_standard).then_some(reader.layout);
        self.reader = Some(reader.clone());
        Ok(reader)
    }

    pub fn text_layout(&self) -> Option<Layout> {
        self.reader.as_ref().map(|reader| reader.text_layout)
    }

    fn is_read_by_layout(&self, column: &str) -> bool {
        let mut uses = self.reader.iter().flat_map(|reader| &reader.uses);
        uses.any(|used| used.column == column && used.meaning.is_some())
    }

    pub fn unread(&self) -> Unread {
        self.unread.lock().expect("no holder has panicked").clone()
    }

    pub fn set_unread(&self, unread: Unread) {
        *self.unread.lock().expect("no holder has panicked") = unread;
    }

    /// Has some columns read that the layout does not use.
    pub fn read_too(&self, is_needed: impl Fn(&str) -> bool) {
        self.unread.lock().expect("no holder has panicked").0.retain(|name| !is_needed(name));
    }

    /// The dataset's own spelling of a column that `flag` names. From here on, it is read.
    pub fn column_key(&self, flag: &str, name: &str) -> Result<String> {
        let Some(key) = self.find_column(name)? else {
            let found = quoted(data::column_names(&self.dataset.sample));
            let cause = format!("`{flag} {name}`: there is no such column. Found: {found}");
            return Err(data::Error::input(&self.dataset.source.name, cause).into());
        };
        self.read_too(|column| column == key);
        Ok(key)
    }

    /// Without a schema or a header, a column may first appear in any row.
    pub fn find_column(&self, name: &str) -> Result<Option<String>> {
        let source = &self.dataset.source;
        let early = data::column_key(self.dataset.sample.iter().flat_map(Fields::keys), name);
        if early.is_some() || source.is_table() || source.is_csv() {
            return Ok(early.cloned());
        }
        for row in source.rows(0, Unread::NONE) {
            self.context.check_stop()?;
            let fields = row?.parse().unwrap_or_default();
            if let Some(key) = data::column_key(fields.keys(), name) {
                return Ok(Some(key.clone()));
            }
        }
        Ok(None)
    }

    pub fn pass(&self, stage: &'static str) -> Pass<'static> {
        Pass {
            stage,
            skip: 0,
            is_kept: None,
            lists_bad_rows: self.options.skip_bad_rows,
            ruled_out: &|_, _| None,
            is_full: &is_full,
        }
    }

    /// Runs `row` on each selected row and `chunk` on each run of outcomes, and gives `consume` the results in order.
    pub fn process<T, U: Worked>(
        &self,
        pass: Pass,
        row: impl Fn(Fields, &mut Warnings) -> Result<T, Rejection> + Sync,
        chunk: impl Fn(Vec<Outcome<T>>) -> Result<U> + Sync,
        consume: impl FnMut(U) -> Result<()> + Send,
    ) -> Result<()> {
        self.process_indexed(pass, |_, fields, warnings| row(fields, warnings), chunk, consume)
    }

    /// The same, for work that needs the row's index.
    pub fn process_indexed<T, U: Worked>(
        &self,
        pass: Pass,
        row: impl Fn(u64, Fields, &mut Warnings) -> Result<T, Rejection> + Sync,
        chunk: impl Fn(Vec<Outcome<T>>) -> Result<U> + Sync,
        consume: impl FnMut(U) -> Result<()> + Send,
    ) -> Result<()> {
        let unread = self.unread();
        self.process_rows(self.dataset.rows(&unread), &unread, pass, row, chunk, consume)
    }

    fn process_rows<T, U: Worked>(
        &self,
        rows: Rows,
        unread: &Unread,
        pass: Pass,
        row: impl Fn(u64, Fields, &mut Warnings) -> Result<T, Rejection> + Sync,
        chunk: impl Fn(Vec<Outcome<T>>) -> Result<U> + Sync,
        mut consume: impl FnMut(U) -> Result<()> + Send,
    ) -> Result<()> {
        let work = |rows: Vec<(usize, data::Result<Row>)>| {
            self.context.check_stop()?;
            let outcomes: Vec<_> = rows
                .into_iter()
                .map(|(position, each)| outcome(position, each?, unread, pass, &row))
                .collect::<Result<_>>()?;
            Ok((outcomes.len() as u64, chunk(outcomes)?))
        };
        let mut progress = Progress { stage: pass.stage, ..Progress::default() };
        ordered::map(self.context.threads(), chunks(rows, pass, self.joined_bytes), work, |(rows, worked)| {
            progress.rows += rows;
            progress.tokens += worked.tokens();
            let share = self.dataset.selection.most_rows().map(|most| (pass.skip + progress.rows) as f64 / most as f64);
            progress.share = share.unwrap_or_else(|| self.dataset.source.progress());
            if !pass.stage.is_empty() {
                self.context.report(progress);
            }
            consume(worked)
        })?;
        if pass.skip + progress.rows == 0 { Err(Dataset::no_rows(&self.dataset.source, None).into()) } else { Ok(()) }
    }

    /// The sum of the digests of some rows without their `unread` columns, and how many rows there are.
    pub fn digest(&self, rows: Rows, unread: &Unread) -> Result<(u64, u64)> {
        let pass = Pass { lists_bad_rows: true, ..self.pass("checking") };
        let mut total = crate::account::Tally::default();
        let add = |chunk: Chunk<()>| {
            total.add(chunk.ledger.tally);
            Ok(())
        };
        self.process_rows(rows, unread, pass, |_, _, _| Ok(()), |outcomes| Ok(Chunk::from_iter(outcomes)), add)?;
        Ok((total.digest, total.rows_read))
    }

    pub fn settings(&self) -> Result<InputSettings> {
        Ok(InputSettings::new(self.options, self.dataset.source.fingerprint()?, self.indices_hash))
    }
}

fn chunks(
    mut rows: Rows,
    pass: Pass,
    joined_bytes: usize,
) -> impl Iterator<Item = Vec<(usize, data::Result<Row>)>> + Send {
    let mut position = 0;
    let mut has_failed = false;
    std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        let mut bytes = 0;
        while !has_failed && let Some(row) = rows.next() {
            position += 1;
            has_failed = row.is_err();
            if position > pass.skip || has_failed {
                bytes += row.as_ref().map_or(0, Row::bytes) + joined_bytes;
                chunk.push((position as usize - 1, row));
                if (pass.is_full)(position, chunk.len(), bytes) {
                    break;
                }
            }
        }
        (!chunk.is_empty()).then_some(chunk)
    })
}

fn outcome<T>(
    position: usize,
    row: Row,
    unread: &Unread,
    pass: Pass,
    work: impl Fn(u64, Fields, &mut Warnings) -> Result<T, Rejection>,
) -> Result<Outcome<T>> {
    let mut fields = row.parse();
    if let Ok(fields) = &mut fields
        && !unread.is_empty()
    {
        fields.retain(|name, _| !unread.0.contains(name));
    }
    let mut warnings = Warnings::default();
    let digest = fields.as_ref().map_or(0, |fields| row.digest(fields));
    if let Some(dropped) = (pass.ruled_out)(position, row.index) {
        return Ok(Outcome { row: row.index, digest, warnings, kept: Vec::new(), kept_bytes: 0, result: Err(dropped) });
    }
    let kept = match (pass.is_kept, &fields) {
        (Some(is_kept), Ok(fields)) => row.cells(fields, is_kept),
        _ => Vec::new(),
    };
    let kept_bytes = row.bytes_held_by(&kept);
    let dropped = |reason: &str, detail| Err(DroppedRow::new(row.index, reason, detail));
    let result = match fields.map_err(Rejection::Malformed).and_then(|fields| work(row.index, fields, &mut warnings)) {
        Ok(value) => Ok(value),
        Err(Rejection::Dropped(reason)) => dropped(reason, row.place.to_string()),
        Err(Rejection::Malformed(fault)) if pass.lists_bad_rows => {
            dropped(MALFORMED, format!("{}: {fault}", row.place))
        }
        Err(Rejection::Malformed(fault)) => return Err(data::Error::Row { place: row.place, fault }.into()),
    };
    Ok(Outcome { row: row.index, digest, warnings, kept, kept_bytes, result })
}
