//! Parquet, whose bytes follow from its rows alone, whenever the job was paused.
//!
//! Row groups are cut by their rows' sizes. A file cannot be reopened, so each pause closes a part, and the parts are
//! joined without re-encoding. The rows that do not yet fill a group wait out the pause as Arrow.

use std::io::{BufRead, BufReader};

use arrow_array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::SchemaRef;

use super::parquet_part::Part;
use super::{Encoded, Piece, Sink, Staging, stored_types};
use crate::source::cells;
use crate::{Error, Result};

/// A row group is held in memory until it is written, so these bound the sink's memory.
const GROUP_BYTES: usize = 16 << 20;
const GROUP_BYTES_PER_COLUMN: usize = 32 << 10;
const MOST_ENCODERS: usize = 16;
const PART: &str = "part-";
const WAITING: &str = "waiting-";

pub(super) struct Parquet {
    schema: SchemaRef,
    /// That of the file.
    stored: SchemaRef,
    group_bytes: usize,
    encoders: usize,
    part: Option<Part>,
    /// `None` until the rows that an earlier run left waiting have been looked for.
    group: Option<Group>,
}

/// The rows of the next row group.
#[derive(Default)]
struct Group {
    batches: Vec<RecordBatch>,
    bytes: usize,
    /// The file that the first of the batches are saved in, and how many those are.
    saved: Option<(String, usize)>,
}

impl Parquet {
    pub fn new(schema: SchemaRef, threads: usize) -> Result<Self> {
        let group_bytes = GROUP_BYTES.max(GROUP_BYTES_PER_COLUMN * schema.fields().len());
        let stored = stored_types::for_parquet(&schema)?;
        // A job on one thread waits for each group.
        Ok(Self { schema, stored, group_bytes, encoders: (threads - 1).min(MOST_ENCODERS), part: None, group: None })
    }

    fn group(&mut self, staging: &mut Staging) -> Result<&mut Group> {
        if self.group.is_none() {
            self.group = Some(Group::restore(staging)?);
            // Version 0.1 stored every type as it is, and a file's parts must agree.
            if let Some(name) = staging.names(PART).first()
                && self.stored != self.schema
                && !Part::has_columns_of(&staging.read(name)?, &self.stored)
            {
                self.stored = self.schema.clone();
            }
        }
        Ok(self.group.as_mut().expect("it has been restored"))
    }

    fn write_group(&mut self, staging: &mut Staging) -> Result<()> {
        let Group { batches, bytes, .. } = std::mem::take(self.group(staging)?);
        if batches.is_empty() {
            return Ok(());
        }
        if self.part.is_none() {
            let file = staging.file(&format!("{PART}{:08}", staging.names(PART).len()));
            self.part = Some(Part::new(file, &self.stored)?);
        }
        let part = self.part.as_mut().expect("a part is open");
        part.start_group(&self.stored, batches)?;
        // Where groups are larger, fewer are under way.
        part.write_all_but(self.encoders / (bytes / GROUP_BYTES).max(1))
    }

    fn close_part(&mut self) -> Result<()> {
        self.part.take().map_or(Ok(()), Part::close)
    }
}

impl Group {
    fn restore(staging: &mut Staging) -> Result<Self> {
        let Some(name) = staging.names(WAITING).pop() else { return Ok(Self::default()) };
        let path = staging.path(&name);
        let unreadable = |error| Error::input(path.display(), error);
        let mut file = BufReader::new(staging.read(&name)?);
        let mut batches = Vec::new();
        // Each pause has appended a stream.
        while !file.fill_buf().map_err(Error::io(&path))?.is_empty() {
            for batch in StreamReader::try_new(&mut file, None).map_err(unreadable)? {
                batches.push(batch.map_err(unreadable)?);
            }
        }
        let bytes = batches.iter().flat_map(|batch| (0..batch.num_rows()).map(|row| row_bytes(batch, row))).sum();
        Ok(Self { saved: Some((name, batches.len())), batches, bytes })
    }

    fn save(&mut self, staging: &mut Staging, schema: &SchemaRef) -> Result<()> {
        let (name, saved) =
            self.saved.get_or_insert_with(|| (format!("{WAITING}{:08}", staging.names(WAITING).len()), 0));
        let file = staging.file(name);
        if *saved < self.batches.len() {
            let mut writer = StreamWriter::try_new(file.clone(), schema).map_err(file.failure())?;
            self.batches[*saved..].iter().try_for_each(|batch| writer.write(batch)).map_err(file.failure())?;
            writer.finish().map_err(file.failure())?;
            *saved = self.batches.len();
        }
        Ok(())
    }
}

fn row_bytes(batch: &RecordBatch, row: usize) -> usize {
    // A string or a list has an offset, even where it is empty.
    batch.columns().iter().map(|column| cells::bytes(column, row..row + 1).max(4)).sum()
}

impl Sink for Parquet {
    fn write(&mut self, staging: &mut Staging, rows: Encoded) -> Result<()> {
        let batch = rows.into_batch();
        let limit = self.group_bytes;
        let mut start = 0;
        for row in 0..batch.num_rows() {
            let group = self.group(staging)?;
            group.bytes += row_bytes(&batch, row);
            let is_full = group.bytes >= limit;
            if is_full || row + 1 == batch.num_rows() {
                group.batches.push(batch.slice(start, row + 1 - start));
                start = row + 1;
            }
            if is_full {
                self.write_group(staging)?;
            }
        }
        Ok(())
    }

    fn pause(&mut self, staging: &mut Staging) -> Result<()> {
        self.close_part()?;
        self.group.as_mut().map_or(Ok(()), |group| group.save(staging, &self.schema))
    }

    fn finish(&mut self, staging: &mut Staging, _: u64) -> Result<Vec<Piece>> {
        self.write_group(staging)?;
        self.close_part()?;
        // Even a lone part is copied, since a joined file has another footer.
        let mut joined = Part::new(staging.final_file("joined"), &self.stored)?;
        for part in staging.names(PART) {
            joined.append(&staging.read(&part)?)?;
        }
        joined.close()?;
        Ok(vec![Piece::Whole("joined".into())])
    }
}
