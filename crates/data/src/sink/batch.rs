//! Rows on their way to a sink. Encoding them needs no sink, so any thread can do it.

use std::sync::Arc;

use arrow_array::{ArrayRef, ListArray, RecordBatch};
use arrow_buffer::OffsetBuffer;
use arrow_json::ReaderBuilder;
use arrow_schema::{ArrowError, DataType, Field, FieldRef};
use serde_json::{Map, Value};

use super::{Format, Table, text};
use crate::source::cells::is_json;
use crate::{Error, Result};

pub enum Column {
    Typed(ArrayRef),
    /// Values as the source had them, `None` where a row lacks the key. Text formats write them unchanged.
    Json(Vec<Option<Value>>),
}

/// The columns of a [`Table`], in its order.
pub struct Batch {
    pub rows: usize,
    pub columns: Vec<Column>,
}

pub enum Encoded {
    Text(Vec<u8>),
    Arrow(RecordBatch),
}

impl Encoded {
    pub(super) fn into_batch(self) -> RecordBatch {
        match self {
            Self::Arrow(batch) => batch,
            Self::Text(_) => unreachable!("only text formats encode to text"),
        }
    }
}

impl Table {
    pub fn encode(&self, batch: Batch) -> Result<Encoded> {
        let typed = |(field, column): (&FieldRef, Column)| match column {
            Column::Typed(array) => Ok(array),
            Column::Json(values) => to_arrow(field, values),
        };
        let encoded = match self.format {
            Format::JsonLines => text::json_lines(&self.schema, &batch).map(Encoded::Text),
            Format::Csv => text::csv(&self.schema, &batch).map(Encoded::Text),
            _ => (self.schema.fields().iter().zip(batch.columns).map(typed).collect::<Result<_, _>>())
                .and_then(|columns| RecordBatch::try_new(self.schema.clone(), columns))
                .map(Encoded::Arrow),
        };
        encoded.map_err(|error| Error::Output(format!("the rows do not fit their columns' types: {error}")))
    }
}

/// Groups values into lists of these lengths.
pub fn nest(values: ArrayRef, lengths: impl IntoIterator<Item = usize>) -> ArrayRef {
    let item = Field::new_list_field(values.data_type().clone(), true);
    Arc::new(ListArray::new(item.into(), OffsetBuffer::from_lengths(lengths), values, None))
}

pub(super) fn to_arrow(field: &FieldRef, values: Vec<Option<Value>>) -> Result<ArrayRef, ArrowError> {
    let values: Vec<Value> = values.into_iter().map(|value| quote_json(field, value.unwrap_or_default())).collect();
    let mut decoder =
        ReaderBuilder::new_with_field(field.clone()).with_batch_size(values.len().max(1)).build_decoder()?;
    decoder.serialize(&values)?;
    Ok(decoder
        .flush()?
        .map_or_else(|| arrow_array::new_empty_array(field.data_type()), |batch| Arc::clone(batch.column(0))))
}

/// Turns into text the parts of a value that `field` stores as JSON.
fn quote_json(field: &Field, value: Value) -> Value {
    match (field.data_type(), value) {
        (_, Value::Null) => Value::Null,
        (_, value) if is_json(field) => value.to_string().into(),
        (DataType::List(item) | DataType::LargeList(item), Value::Array(items)) => {
            items.into_iter().map(|value| quote_json(item, value)).collect()
        }
        (DataType::Struct(fields), Value::Object(object)) => {
            let entry = |(key, value): (String, Value)| match fields.find(&key) {
                Some((_, field)) => (key, quote_json(field, value)),
                None => (key, value),
            };
            object.into_iter().map(entry).collect::<Map<_, _>>().into()
        }
        (_, value) => value,
    }
}
