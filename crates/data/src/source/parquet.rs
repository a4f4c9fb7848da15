//! Parquet files, of which only the wanted columns and rows are decoded.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection, RowSelectionPolicy,
};
use parquet::errors::ParquetError;
use parquet::file::metadata::{FooterTail, ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData};
use tokenmill_hub::Repo;

use super::damage::{damaged, decode};
use super::dictionaries::{has_dictionary, without_dictionaries};
use super::table::{Batches, batches_of, open};
use super::{Reading, Unread, parquet_json};
use crate::{Error, Result};

/// What a decoded batch of rows should come to.
const BATCH_BYTES: i64 = 4 << 20;
/// Most footers are within this much of their file's end.
const TAIL_BYTES: u64 = 64 << 10;

fn builder(path: &Path, reading: &Reading) -> Result<ParquetRecordBatchReaderBuilder<File>> {
    let (file, head) = open(path, reading)?;
    let metadata = match decode(reading, "Parquet", || metadata(&file)) {
        Err(_) if !head.starts_with(b"PAR1") => return Err(Error::input(&reading.file, "this is not a Parquet file")),
        decoded => decoded?,
    };
    row_count(metadata.metadata(), reading)?;
    Ok(ParquetRecordBatchReaderBuilder::new_with_metadata(file, metadata))
}

fn metadata(file: &File) -> Result<ArrowReaderMetadata, ParquetError> {
    let own = ArrowReaderMetadata::load(file, ArrowReaderOptions::new())?;
    if !has_dictionary(own.schema()) {
        return Ok(own);
    }
    let options = ArrowReaderOptions::new().with_schema(without_dictionaries(own.schema()));
    ArrowReaderMetadata::try_new(own.metadata().clone(), options)
}

pub(super) fn count(path: &Path, reading: &Reading) -> Result<u64> {
    Ok(builder(path, reading)?.metadata().file_metadata().num_rows() as u64)
}

/// The rows of a file on the Hub, from its footer alone.
pub(super) fn count_remote(repo: &Repo, file: &str, size: u64, reading: &Reading) -> Result<u64> {
    let damaged = |cause: &dyn ToString| damaged(reading, "Parquet", cause.to_string());
    let last = |bytes: u64| repo.read_range(file, size.saturating_sub(bytes)..size);
    let mut tail = last(TAIL_BYTES)?;
    let end = tail.last_chunk().ok_or_else(|| damaged(&"it has no footer"))?;
    let end_length = end.len();
    let length = FooterTail::try_new(end).map_err(|error| damaged(&error))?.metadata_length() + end_length;
    if length > tail.len() {
        tail = last(length as u64)?;
    }
    let start = tail.len().checked_sub(length).ok_or_else(|| damaged(&"its footer is longer than it"))?;
    let footer = &tail[start..tail.len() - end_length];
    let metadata = decode(reading, "Parquet", || ParquetMetaDataReader::decode_metadata(footer))?;
    row_count(&metadata, reading)
}

/// Rows are found by these counts, so one that is wrong would lose or misnumber some.
fn row_count(metadata: &ParquetMetaData, reading: &Reading) -> Result<u64> {
    let add = |sum: u64, group: &RowGroupMetaData| sum.checked_add(group.num_rows().try_into().ok()?);
    match metadata.row_groups().iter().try_fold(0, add) {
        Some(sum) if metadata.file_metadata().num_rows().try_into() == Ok(sum) => Ok(sum),
        _ => Err(damaged(reading, "Parquet", "its row groups do not add up to its number of rows")),
    }
}

/// The rows in these ranges, which ascend and may reach past the end.
pub(super) fn batches(
    path: &Path,
    reading: Reading,
    rows: &[Range<u64>],
    unread: &Unread,
    mapped: &[String],
) -> Result<Batches> {
    let builder = builder(path, &reading)?;
    let wanted = unread.wanted_positions(builder.schema());
    let mut schema = builder.schema().project(&wanted).expect("the positions are the schema's own");
    parquet_json::mark(&mut schema, builder.parquet_schema(), mapped);
    let schema = Arc::new(schema);
    let projection = ProjectionMask::roots(builder.parquet_schema(), wanted);

    let groups = builder.metadata().row_groups();
    let widest = groups.iter().map(|group| bytes_per_row(group, &projection)).max().unwrap_or(0).max(1);
    if widest as usize > reading.max_row_bytes.saturating_add(1 << 10) {
        return Err(reading.too_long(&reading.file));
    }
    let (wanted_groups, selection) = locate(rows, groups);
    let total = selection.row_count() as u64;
    // A mask would hold the rows between the wanted ones in memory too.
    let builder = builder
        .with_projection(projection)
        .with_row_groups(wanted_groups)
        .with_row_selection(selection)
        .with_row_selection_policy(RowSelectionPolicy::Selectors);
    let builder = builder.with_batch_size((BATCH_BYTES / widest).clamp(1, 1024) as usize);
    let reader = decode(&reading, "Parquet", || builder.build())?;
    let mut done = 0;
    Ok(Box::new(batches_of(reader, reading.clone(), "Parquet").map(move |batch| {
        done += batch.as_ref().map_or(0, |batch| batch.num_rows() as u64);
        reading.report(done, total);
        // The reader's batches lack the file's metadata.
        batch?.with_schema(schema.clone()).map_err(|error| damaged(&reading, "Parquet", error))
    })))
}

/// The row groups that hold some of these rows, and where the rows lie among those groups' own.
fn locate(mut rows: &[Range<u64>], groups: &[RowGroupMetaData]) -> (Vec<usize>, RowSelection) {
    let mut wanted_groups = Vec::new();
    let mut places = Vec::new();
    let mut start = 0;
    let mut rows_in_wanted_groups = 0;
    for (index, group) in groups.iter().enumerate() {
        let end = start + group.num_rows() as u64;
        rows = &rows[rows.partition_point(|range| range.end <= start)..];
        let within = &rows[..rows.partition_point(|range| range.start < end)];
        if !within.is_empty() {
            let place = |row: u64| rows_in_wanted_groups + (row.clamp(start, end) - start) as usize;
            places.extend(within.iter().map(|range| place(range.start)..place(range.end)));
            rows_in_wanted_groups = place(end);
            wanted_groups.push(index);
        }
        start = end;
    }
    (wanted_groups, RowSelection::from_consecutive_ranges(places.into_iter(), rows_in_wanted_groups))
}

fn bytes_per_row(group: &RowGroupMetaData, projection: &ProjectionMask) -> i64 {
    let decoded = group.columns().iter().enumerate().filter(|(leaf, _)| projection.leaf_included(*leaf));
    // A dictionary makes a column far smaller in the file than it is once decoded.
    let sizes = decoded
        .map(|(_, column)| column.uncompressed_size().max(column.unencoded_byte_array_data_bytes().unwrap_or(0)));
    sizes.sum::<i64>() / group.num_rows().max(1)
}
