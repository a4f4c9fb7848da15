//! One Parquet file. Its row groups are encoded side by side, and written in order.

use std::collections::VecDeque;
use std::fs::File;
use std::thread::JoinHandle;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use arrow_select::concat::concat_batches;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::{Compression, Type, ZstdLevel};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;

use super::batch::cast_to;
use super::{Appender, STORED_AS_BF16};
use crate::Result;

pub(super) struct Part {
    file: Appender,
    writer: SerializedFileWriter<Appender>,
    factory: ArrowRowGroupWriterFactory,
    /// The groups that are being encoded, in order.
    encoding: VecDeque<JoinHandle<Result<Vec<ArrowColumnChunk>, ParquetError>>>,
}

impl Part {
    pub fn new(file: Appender, schema: &SchemaRef) -> Result<Self> {
        let properties = properties(schema).map_err(file.failure())?;
        let writer = ArrowWriter::try_new(file.clone(), schema.clone(), Some(properties));
        let (writer, factory) = writer.and_then(ArrowWriter::into_serialized_writer).map_err(file.failure())?;
        Ok(Self { file, writer, factory, encoding: VecDeque::new() })
    }

    /// Whether a part's columns are stored as those of `schema` would be.
    pub fn has_columns_of(part: &File, schema: &SchemaRef) -> bool {
        let Ok(found) = ParquetMetaDataReader::new().parse_and_finish(part) else { return false };
        let Ok(expected) = ArrowSchemaConverter::new().convert(schema) else { return false };
        found.file_metadata().schema_descr().columns() == expected.columns()
    }

    pub fn start_group(&mut self, schema: &SchemaRef, batches: Vec<RecordBatch>) -> Result<()> {
        let index = self.writer.flushed_row_groups().len() + self.encoding.len();
        let writers = self.factory.create_column_writers(index).map_err(self.file.failure())?;
        let schema = schema.clone();
        self.encoding.push_back(std::thread::spawn(move || encode(&schema, batches, writers)));
        Ok(())
    }

    /// Waits for the oldest groups and writes them, until at most `left` are being encoded.
    pub fn write_all_but(&mut self, left: usize) -> Result<()> {
        let done = self.encoding.len().saturating_sub(left);
        for encoder in self.encoding.drain(..done) {
            let write = || {
                let mut group = self.writer.next_row_group()?;
                for column in encoder.join().expect("encoding does not panic")? {
                    column.append_to_row_group(&mut group)?;
                }
                group.close()
            };
            write().map_err(self.file.failure())?;
        }
        Ok(())
    }

    /// Takes over another part's groups as they are.
    pub fn append(&mut self, other: &File) -> Result<()> {
        self.copy_groups(other).map_err(self.file.failure())
    }

    fn copy_groups(&mut self, other: &File) -> Result<(), ParquetError> {
        for group in ParquetMetaDataReader::new().parse_and_finish(other)?.row_groups() {
            let mut copy = self.writer.next_row_group()?;
            for column in group.columns() {
                let chunk = ColumnCloseResult {
                    bytes_written: column.compressed_size() as u64,
                    rows_written: group.num_rows() as u64,
                    metadata: column.clone(),
                    bloom_filter: None,
                    column_index: None,
                    offset_index: None,
                };
                copy.append_column(other, chunk)?;
            }
            copy.close()?;
        }
        Ok(())
    }

    pub fn close(mut self) -> Result<()> {
        self.write_all_but(0)?;
        self.writer.close().map(drop).map_err(self.file.failure())
    }
}

fn properties(schema: &SchemaRef) -> Result<WriterProperties, ParquetError> {
    let mut properties = WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default()));
    let columns = ArrowSchemaConverter::new().convert(schema)?;
    for (index, column) in columns.columns().iter().enumerate() {
        // A dictionary is given up only at a row's end, and a row can have millions of distinct values, unless in bf16.
        let holds_vectors = column.physical_type() == Type::FLOAT && column.max_rep_level() > 1;
        let is_bf16 = schema.field(columns.get_column_root_idx(index)).metadata().contains_key(STORED_AS_BF16);
        if holds_vectors && !is_bf16 {
            properties = properties.set_column_dictionary_enabled(column.path().clone(), false);
        }
    }
    Ok(properties.build())
}

/// There is a writer for each leaf of each column.
fn encode(
    schema: &SchemaRef,
    batches: Vec<RecordBatch>,
    writers: Vec<ArrowColumnWriter>,
) -> Result<Vec<ArrowColumnChunk>, ParquetError> {
    // Pages end where a writer's batches do, so it gets only one.
    let joined = concat_batches(batches[0].schema_ref(), &batches)?;
    drop(batches);
    let rows = cast_to(schema, joined.columns())?;
    let mut writers = writers.into_iter();
    let mut chunks = Vec::new();
    for (field, column) in schema.fields().iter().zip(rows.columns()) {
        for (leaf, mut writer) in compute_leaves(field, column)?.iter().zip(&mut writers) {
            writer.write(leaf)?;
            chunks.push(writer.close()?);
        }
    }
    Ok(chunks)
}
