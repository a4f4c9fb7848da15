//! Turning rows into what a format's sink takes. It needs no sink, so any thread can do it.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, new_null_array};
use arrow_json::ReaderBuilder;
use arrow_schema::{ArrowError, DataType, Field, FieldRef};
use arrow_select::interleave::interleave;
use serde_json::{Map, Value};
use tokenmill_record::json;

use super::batch::retyped;
use super::column_type::have_same_type;
use super::{Batch, Column, Encoded, Format, Table, text};
use crate::source::cells::is_json;
use crate::{Cell, Error, Result};

impl Table {
    pub fn encode(&self, batch: Batch) -> Result<Encoded> {
        let rows = batch.rows;
        let typed = |(field, column): (&FieldRef, Column)| match column {
            Column::Typed(array) => Ok(array),
            Column::Cells(cells) => to_arrow(field, cells, rows),
        };
        let encoded = match self.format {
            Format::JsonLines => text::json_lines(&self.schema, batch).map(Encoded::Text),
            Format::Csv => text::csv(&self.schema, batch).map(Encoded::Text),
            _ => (self.schema.fields().iter().zip(batch.columns).map(typed).collect::<Result<_, _>>())
                .and_then(|columns| RecordBatch::try_new(self.schema.clone(), columns))
                .map(Encoded::Arrow),
        };
        encoded.map_err(|error| Error::Output(format!("the rows do not fit their columns' types: {error}")))
    }
}

pub(super) fn to_arrow(field: &FieldRef, mut cells: Vec<(usize, Cell)>, rows: usize) -> Result<ArrayRef, ArrowError> {
    cells.retain(|(_, cell)| match cell {
        Cell::Json(value) => !value.is_null(),
        Cell::Literal(_) => true,
        Cell::Arrow { batch, column, row } => {
            !batch.column(*column).data_type().is_null() && batch.column(*column).is_valid(*row)
        }
    });
    // The first array has the null for the rows that lack a value.
    let mut arrays = vec![new_null_array(field.data_type(), 1)];
    let mut places = vec![(0, 0); rows];
    if cells.iter().all(|(_, cell)| has_type(cell, field)) {
        let mut last_array = None;
        for (row, cell) in &cells {
            let Cell::Arrow { batch, column, row: within } = cell else { unreachable!("only Arrow has a type") };
            let array = (Arc::as_ptr(batch), column);
            if last_array.replace(array) != Some(array) {
                arrays.push(retyped(batch.column(*column), field.data_type())?);
            }
            places[*row] = (arrays.len() - 1, *within);
        }
    } else {
        for (position, (row, _)) in cells.iter().enumerate() {
            places[*row] = (1, position);
        }
        arrays.push(from_json(field, cells.into_iter().map(|(_, cell)| cell))?);
    }
    interleave(&Vec::from_iter(arrays.iter().map(AsRef::as_ref)), &places)
}

fn has_type(cell: &Cell, field: &Field) -> bool {
    matches!(cell, Cell::Arrow { batch, column, .. } if have_same_type(batch.schema_ref().field(*column), field))
}

fn from_json(field: &FieldRef, cells: impl Iterator<Item = Cell>) -> Result<ArrayRef, ArrowError> {
    let value = |cell: Cell| match cell.into_json() {
        Cell::Json(value) => quote_json(field, value),
        cell if cell.is_nan() && !field.data_type().is_floating() => Value::Null,
        // Its column is of JSON text, or of floats, whose decoder reads `NaN` from a string.
        literal => literal.into_json_text().into(),
    };
    let values: Vec<Value> = cells.map(value).collect();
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
        (_, value) if is_json(field) => json::compact(&value).into(),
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
