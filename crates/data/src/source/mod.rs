//! Where rows come from. Every format is streamed, and every source can be read more than once.

mod card;
pub(crate) mod cells;
mod csv;
mod damage;
pub(crate) mod declared;
mod decode;
mod dictionaries;
pub(crate) mod file_names;
mod format;
mod json;
mod lines;
mod listed;
mod locate;
mod memory;
mod parquet;
mod parquet_json;
mod row;
mod splits;
mod table;
mod unread;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use format::Format;
pub use memory::Memory;
pub(crate) use row::Content;
pub use row::Row;
use tokenmill_hub::{Hub, Repo};
pub use unread::Unread;
use xxhash_rust::xxh3::Xxh3;

use crate::layout::path_root;
use crate::{Error, InputOptions, Place, Result, Split};

const TITLES_NAMED: usize = 3;

pub type Rows<'a> = Box<dyn Iterator<Item = Result<Row>> + Send + 'a>;
type FileRows = Box<dyn Iterator<Item = Result<(Place, Content)>> + Send>;

enum Origin {
    Local(PathBuf),
    /// Downloaded when the reader gets to it.
    Repo(Arc<Repo>, String),
    /// Standard input or a pipe, copied so that it can be read twice.
    Spooled(tempfile::TempPath),
    Memory(Memory),
}

struct Part {
    name: Arc<str>,
    origin: Origin,
    format: Format,
    /// Its rows, once they have been counted.
    count: OnceLock<u64>,
}

impl Part {
    fn new(name: &str, origin: Origin, format: Format) -> Self {
        Self { name: name.into(), origin, format, count: OnceLock::new() }
    }

    fn path(&self) -> Result<PathBuf> {
        match &self.origin {
            Origin::Local(path) => Ok(path.clone()),
            Origin::Repo(repo, file) => Ok(repo.fetch(file)?),
            Origin::Spooled(path) => Ok(path.to_path_buf()),
            Origin::Memory(_) => unreachable!("rows in memory have no path"),
        }
    }

    fn is_csv(&self) -> bool {
        matches!(self.format, Format::Csv { .. })
    }

    fn commit(&self) -> Option<&str> {
        if let Origin::Repo(repo, _) = &self.origin { repo.commit() } else { None }
    }
}

/// What a file's reader needs to know, and how it reports its progress.
#[derive(Clone)]
struct Reading {
    file: Arc<str>,
    is_in_memory: bool,
    max_row_bytes: usize,
    /// The share of this file that has been read, as an f64's bits.
    share: Arc<AtomicU64>,
}

impl Reading {
    fn place(&self, unit: &'static str, number: u64) -> Place {
        let file = self.file.clone();
        // A program's rows have no lines, and it counts them from 0, as the column `row` does.
        if self.is_in_memory { Place { file, unit: "row", number: number - 1 } } else { Place { file, unit, number } }
    }

    fn report(&self, done: u64, total: u64) {
        self.share.store((done as f64 / total.max(1) as f64).to_bits(), Ordering::Relaxed);
    }

    fn too_long(&self, place: impl ToString) -> Error {
        Error::input(
            place,
            format!("a row is over the limit of {} bytes. `--max-row-bytes` raises it", self.max_row_bytes),
        )
    }
}

/// The files of one split, in order.
pub struct Source {
    /// What the user called it.
    pub name: String,
    parts: Vec<Part>,
    max_row_bytes: usize,
    /// The column names that the user has mapped, which help to find a CSV file's header.
    mapped: Vec<String>,
    /// Choices made on the way, for the summary.
    pub notes: Vec<String>,
    /// That of its first row, once a [`crate::Dataset`] has read that from a table.
    pub(crate) schema: Option<SchemaRef>,
    /// Those that the layout reads, once that is known.
    layout_columns: Mutex<Vec<String>>,
    current_part: AtomicU64,
    share: Arc<AtomicU64>,
}

impl Source {
    pub fn open(options: &InputOptions, memory: Option<Memory>, hub: &Hub) -> Result<Self> {
        let name = options.data.join(", ");
        let mut notes = Vec::new();
        let parts = match memory {
            Some(memory) => {
                let names_split = options.split.as_ref().and_then(Split::name).is_some_and(|split| split != "train");
                if names_split || options.config.is_some() || options.revision.is_some() {
                    notes.push("the rows are in memory, so no split, config or revision was chosen among them".into());
                }
                let format = if matches!(memory, Memory::Table(_)) { Format::Arrow } else { Format::Json };
                vec![Part::new(&name, Origin::Memory(memory), format)]
            }
            None => locate::parts(options, hub, &mut notes)?,
        };
        // An empty name waives a column, and would match a title's empty cells.
        let named = options.column.iter().map(|(_, yours)| yours.as_str()).filter(|yours| !yours.is_empty());
        let mapped = named.flat_map(|yours| [yours, path_root(yours)]).map(String::from).collect();
        let max_row_bytes = options.max_row_bytes;
        let source = Self {
            name,
            parts,
            max_row_bytes,
            mapped,
            notes: Vec::new(),
            schema: None,
            layout_columns: Mutex::default(),
            current_part: AtomicU64::new(0),
            share: Arc::default(),
        };
        drop(source.open_part(&source.parts[0], 0, Unread::NONE, &mut notes)?);
        notes.extend(source.notes_on_later_headers());
        Ok(Self { notes, ..source })
    }

    /// Of the files that need no download. Damage in one is reported if the job gets there.
    fn notes_on_later_headers(&self) -> Vec<String> {
        let mut notes = Vec::new();
        for part in self.parts[1..].iter().filter(|part| part.is_csv() && part.commit().is_none()) {
            self.open_part(part, 0, Unread::NONE, &mut notes).ok();
        }
        if notes.len() > TITLES_NAMED {
            let more = notes.split_off(TITLES_NAMED).len();
            notes.push(format!("{more} more of the files have a title above their header"));
        }
        notes
    }

    /// From here on, a table is refused as it is reached if one of these columns would be misread.
    pub(crate) fn require_readable(&self, columns: Vec<String>) {
        *self.layout_columns.lock().expect("no holder has panicked") = columns;
    }

    fn checked_for_layout(&self, part: &Part, batches: table::Batches) -> table::Batches {
        let columns = self.layout_columns.lock().expect("no holder has panicked").clone();
        let file = part.name.clone();
        let mut is_checked = false;
        Box::new(batches.map(move |batch| {
            let batch = batch?;
            if !is_checked && batch.num_rows() > 0 {
                declared::check_readable(batch.schema_ref(), &columns).map_err(|cause| Error::input(&file, cause))?;
                is_checked = true;
            }
            Ok(batch)
        }))
    }

    /// The rows from the index `first` on. Those before it are not decoded, as far as the format allows.
    pub fn rows(&self, first: u64, unread: &Unread) -> Rows<'_> {
        let (first_part, before) = match self.seek(first) {
            Ok(found) => found,
            Err(error) => return Box::new([Err(error)].into_iter()),
        };
        let unread = unread.clone();
        let is_table = self.parts.get(first_part).is_some_and(|part| part.format.is_table());
        let skipped = if is_table { first - before } else { 0 };
        let contents = self.parts.iter().enumerate().skip(first_part).flat_map(move |(index, part)| {
            self.begin_part(index);
            let rows = self.open_part(part, if index == first_part { skipped } else { 0 }, &unread, &mut Vec::new());
            rows.unwrap_or_else(|error| Box::new([Err(error)].into_iter()))
        });
        let numbered = contents.zip(before + skipped..);
        let rows = numbered.map(|(content, index)| content.map(|(place, content)| Row { index, place, content }));
        Box::new(rows.filter(move |row| row.as_ref().map_or(true, |row| row.index >= first)))
    }

    fn begin_part(&self, position: usize) {
        self.current_part.store(position as u64, Ordering::Relaxed);
        self.share.store(0, Ordering::Relaxed);
    }

    /// The first part that may hold the row `index`, and the rows before that part.
    fn seek(&self, index: u64) -> Result<(usize, u64)> {
        let mut before = 0;
        for (position, part) in self.parts.iter().enumerate() {
            // To count a text is to read it.
            let is_quick = part.format.is_table() || part.count.get().is_some();
            if before == index || !is_quick || before + self.count_part(part)? > index {
                return Ok((position, before));
            }
            before += self.count_part(part)?;
        }
        Ok((self.parts.len(), before))
    }

    pub fn count(&self) -> Result<u64> {
        self.parts.iter().map(|part| self.count_part(part)).sum()
    }

    fn count_part(&self, part: &Part) -> Result<u64> {
        if let Some(&count) = part.count.get() {
            return Ok(count);
        }
        let count = match (part.format, &part.origin) {
            (Format::Parquet, Origin::Repo(repo, file))
                if !repo.is_local(file)
                    && let Some(size) = repo.listed_size(file) =>
            {
                parquet::count_remote(repo, file, size, &self.reading(part))?
            }
            (Format::Parquet, _) => parquet::count(&part.path()?, &self.reading(part))?,
            (Format::Arrow, _) => {
                self.batches(part, 0, Unread::NONE)?.map(|batch| Ok(batch?.num_rows() as u64)).sum::<Result<_>>()?
            }
            _ => self
                .open_part(part, 0, Unread::NONE, &mut Vec::new())?
                .try_fold(0, |count, row| row.map(|_| count + 1))?,
        };
        Ok(*part.count.get_or_init(|| count))
    }

    /// Whether a column that is not wanted can be left undecoded.
    pub fn is_table(&self) -> bool {
        self.parts.iter().all(|part| part.format.is_table())
    }

    /// The columns that tell its files apart by folders such as `lang=en/`, as Hive, Spark and pandas write them.
    pub(crate) fn partition_columns(&self) -> Vec<&str> {
        file_names::partition_columns(self.parts.iter().map(|part| &*part.name))
    }

    /// By its first file, whose rows decide the layout.
    pub fn is_csv(&self) -> bool {
        self.parts[0].is_csv()
    }

    pub(crate) fn has_csv(&self) -> bool {
        self.parts.iter().any(Part::is_csv)
    }

    /// The share of the source that the latest reader has been through.
    pub fn progress(&self) -> f64 {
        let within = f64::from_bits(self.share.load(Ordering::Relaxed));
        (self.current_part.load(Ordering::Relaxed) as f64 + within) / self.parts.len() as f64
    }

    /// The files on this machine that are read.
    pub fn local_paths(&self) -> impl Iterator<Item = PathBuf> {
        let local =
            self.parts.iter().filter(|part| part.commit().is_none() && !matches!(part.origin, Origin::Memory(_)));
        local.filter_map(|part| part.path().ok())
    }

    /// The commit of a Hub dataset.
    pub fn commit(&self) -> Option<&str> {
        self.parts[0].commit()
    }

    /// A hash of the files' sizes and of samples spread through each. It is quick whatever their size, and is the same
    /// for a copy on another machine. [`crate::digest`] covers every byte of the rows that a job has read.
    pub fn fingerprint(&self) -> Result<u64> {
        const SAMPLE: u64 = 1 << 16;
        let mut hash = Xxh3::new();
        let mut sample = vec![0; SAMPLE as usize];
        let samples = (256 / self.parts.len() as u64).max(2);
        for part in &self.parts {
            if let Some(commit) = part.commit() {
                hash.update(format!("{commit}{}", part.name).as_bytes());
            } else if !matches!(part.origin, Origin::Memory(_)) {
                let path = part.path()?;
                let file = std::fs::File::open(&path).map_err(Error::io(&path))?;
                let length = file.metadata().map_err(Error::io(&path))?.len();
                hash.update(&length.to_le_bytes());
                for offset in (0..length).step_by((length / samples).max(SAMPLE) as usize) {
                    let sample = &mut sample[..SAMPLE.min(length - offset) as usize];
                    tokenmill_os::read_exact_at(&file, sample, offset).map_err(Error::io(&path))?;
                    hash.update(sample);
                }
            }
        }
        Ok(hash.digest())
    }

    /// The same for rows in memory, which the first release left out of [`Source::fingerprint`].
    pub fn memory_fingerprint(&self, unread: &Unread) -> Option<u64> {
        if let Origin::Memory(memory) = &self.parts[0].origin { Some(memory.fingerprint(unread)) } else { None }
    }

    /// The record batches of a Parquet or Arrow source.
    pub(crate) fn all_batches(&self) -> impl Iterator<Item = Result<RecordBatch>> {
        self.parts.iter().flat_map(|part| {
            self.batches(part, 0, Unread::NONE).unwrap_or_else(|error| Box::new([Err(error)].into_iter()))
        })
    }

    fn reading(&self, part: &Part) -> Reading {
        let is_in_memory = matches!(part.origin, Origin::Memory(_));
        Reading { file: part.name.clone(), is_in_memory, max_row_bytes: self.max_row_bytes, share: self.share.clone() }
    }

    fn batches(&self, part: &Part, first: u64, unread: &Unread) -> Result<table::Batches> {
        let whole: table::Batches = match (&part.origin, part.format) {
            (Origin::Memory(Memory::Table(batches)), _) => Box::new(batches.clone().into_iter().map(Ok)),
            (_, Format::Parquet) => {
                let rest = first..u64::MAX;
                return parquet::batches(&part.path()?, self.reading(part), &[rest], unread, &self.mapped);
            }
            _ => table::arrow(&part.path()?, self.reading(part))?,
        };
        Ok(dictionaries::decoded(table::narrowed(whole, first, unread), self.reading(part)))
    }

    /// Only a table can start at a row `first` other than 0.
    fn open_part(&self, part: &Part, first: u64, unread: &Unread, notes: &mut Vec<String>) -> Result<FileRows> {
        let reading = self.reading(part);
        let text = || match &part.origin {
            Origin::Memory(Memory::JsonLines(bytes)) => Ok(decode::Text::in_memory(bytes.clone(), reading.clone())),
            _ => decode::Text::open(&part.path()?, reading.clone()),
        };
        match part.format {
            Format::Json => json::rows(text()?),
            Format::Text => Ok(lines::rows(text()?, Content::Text)),
            Format::Csv { separator } => csv::rows(text()?, separator, &self.mapped, notes),
            Format::Parquet | Format::Arrow => {
                let batches = self.checked_for_layout(part, self.batches(part, first, unread)?);
                Ok(table::rows(batches, reading, first..))
            }
        }
    }
}
