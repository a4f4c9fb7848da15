//! Rows set aside in a temporary file, so that a stream can be read in any order in little memory.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::{ArrowError, DataType, Schema, SchemaRef};
use tokenmill_record::Fault;

use crate::source::Content;
use crate::{Error, Place, Result, Row, Rows, Spill, SpillWriter};

pub(super) struct Spool {
    contents: Spill,
    /// In ascending order of index.
    rows: Vec<Spooled>,
}

struct Spooled {
    index: u64,
    place: Place,
    form: Form,
}

enum Form {
    Json,
    /// A table's row stays Arrow, so that its values keep their types.
    Arrow(SchemaRef),
    Broken(Box<Fault>),
}

impl Spool {
    pub fn write(ascending: Rows<'_>) -> Result<Self> {
        let mut contents = SpillWriter::new(&std::env::temp_dir())?;
        let mut rows = Vec::new();
        for row in ascending {
            let row = row?;
            let (bytes, form) = match row.content {
                Content::Json(json) => (json, Form::Json),
                Content::Table { batch, row: within, .. } => {
                    let stream = arrow_stream(&batch, within).map_err(|error| Error::input(&row.place, error))?;
                    (stream, Form::Arrow(batch.schema()))
                }
                _ => match row.parse() {
                    Ok(fields) => (serde_json::to_vec(&fields).expect("JSON serializes"), Form::Json),
                    Err(fault) => (Vec::new(), Form::Broken(fault.into())),
                },
            };
            contents.push(&bytes)?;
            rows.push(Spooled { index: row.index, place: row.place, form });
        }
        Ok(Self { contents: contents.finish()?, rows })
    }

    pub fn read(&self, index: u64) -> Result<Row> {
        let number = self.rows.partition_point(|row| row.index < index);
        let Spooled { place, form, .. } = &self.rows[number];
        let bytes = self.contents.read(number)?;
        let content = match form {
            Form::Json => Content::Json(bytes),
            Form::Arrow(schema) => {
                let read = || {
                    StreamReader::try_new(&bytes[..], None)?.next().expect("it has a row")?.with_schema(schema.clone())
                };
                let batch = read().map_err(|error| Error::input(place, error))?;
                Content::Table { batch: batch.into(), row: 0, bytes: bytes.len() }
            }
            Form::Broken(fault) => Content::Broken((**fault).clone()),
        };
        Ok(Row { index, place: place.clone(), content })
    }
}

fn arrow_stream(batch: &RecordBatch, row: usize) -> Result<Vec<u8>, ArrowError> {
    // These would bring along what all the batch's rows share.
    let own = |column: &ArrayRef| -> ArrayRef {
        let cell = column.slice(row, 1);
        match cell.data_type() {
            DataType::Utf8View => Arc::new(cell.as_string_view().gc()),
            DataType::BinaryView => Arc::new(cell.as_binary_view().gc()),
            _ => cell,
        }
    };
    let schema = Arc::new(Schema::new(batch.schema_ref().fields().clone()));
    let columns = batch.columns().iter().map(own).collect();
    let mut writer = StreamWriter::try_new(Vec::new(), &schema)?;
    writer.write(&RecordBatch::try_new(schema, columns)?)?;
    writer.into_inner()
}
