//! The rows of record batches, and Arrow files.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::path::Path;
use std::sync::Arc;

use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_ipc::reader::{FileReader, StreamReader};
use tokenmill_hub::refuse_lfs_pointer;

use super::damage::{damaged, decode};
use super::row::Content;
use super::{FileRows, Reading, Unread, cells, lines};
use crate::{Error, Result};

pub(super) type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// `positions` are those of the batches' rows in their file, from 0.
pub(super) fn rows(
    mut batches: Batches,
    reading: Reading,
    mut positions: impl Iterator<Item = u64> + Send + 'static,
) -> FileRows {
    let mut current = None::<Arc<RecordBatch>>;
    let mut row = 0;
    lines::until_error(move || {
        while current.as_ref().is_none_or(|batch| row == batch.num_rows()) {
            let Some(batch) = batches.next().transpose()? else { return Ok(None) };
            current = Some(Arc::new(batch));
            row = 0;
        }
        let batch = current.clone().expect("the loop has found a batch");
        let bytes = batch.columns().iter().map(|column| cells::bytes(column, row..row + 1)).sum();
        row += 1;
        let number = 1 + positions.next().expect("each row has a position");
        if bytes > reading.max_row_bytes {
            return Err(reading.too_long(reading.place("row", number)));
        }
        Ok(Some((reading.place("row", number), Content::Table { batch, row: row - 1, bytes })))
    })
}

/// The wanted columns of the rows from `first` on.
pub(super) fn narrowed(batches: Batches, mut first: u64, unread: &Unread) -> Batches {
    let unread = unread.clone();
    Box::new(batches.map(move |batch| {
        let batch = batch?;
        let skipped = batch.num_rows().min(first as usize);
        first -= skipped as u64;
        let rest = batch.slice(skipped, batch.num_rows() - skipped);
        if unread.is_empty() {
            return Ok(rest);
        }
        Ok(unread.leave_out_of(&rest))
    }))
}

pub(super) fn open(path: &Path, reading: &Reading) -> Result<(File, Vec<u8>)> {
    let mut file = File::open(path).map_err(Error::io(path))?;
    let head = BufReader::with_capacity(64, &file).fill_buf().map_err(Error::io(path))?.to_vec();
    file.rewind().map_err(Error::io(path))?;
    refuse_lfs_pointer(Path::new(&*reading.file), &head)?;
    if head.is_empty() { Err(Error::input(&reading.file, "the file is empty")) } else { Ok((file, head)) }
}

/// Reads either of Arrow's formats. `save_to_disk` writes the stream.
pub(super) fn arrow(path: &Path, reading: Reading) -> Result<Batches> {
    let (file, head) = open(path, &reading)?;
    let length = file.metadata().map_err(Error::io(path))?.len();
    let mut cursor = file.try_clone().map_err(Error::io(path))?;
    let reader: Box<dyn RecordBatchReader + Send> = if head.starts_with(b"ARROW1") {
        Box::new(decode(&reading, "Arrow", || FileReader::try_new(file, None))?)
    } else {
        // A stream that stops between two batches reads as whole, so its end marker is checked.
        let mut end = [1; 4];
        tokenmill_os::read_exact_at(&file, &mut end, length.saturating_sub(4)).ok();
        cursor.rewind().map_err(Error::io(path))?;
        if end != [0; 4] {
            return Err(damaged(&reading, "Arrow", "it has no end marker"));
        }
        Box::new(decode(&reading, "Arrow", || StreamReader::try_new(file, None))?)
    };
    let batches = batches_of(reader, reading.clone(), "Arrow");
    Ok(Box::new(batches.inspect(move |_| reading.report(cursor.stream_position().unwrap_or(0), length))))
}

/// They end with an empty batch, so that even a table with no rows gives its types.
pub(super) fn batches_of(
    mut reader: impl RecordBatchReader + Send + 'static,
    reading: Reading,
    format: &'static str,
) -> impl Iterator<Item = Result<RecordBatch>> {
    let empty = RecordBatch::new_empty(reader.schema());
    lines::until_error(move || decode(&reading, format, || reader.next().transpose())).chain([Ok(empty)])
}
