//! A source's value that is carried into a result, in a form that loses nothing of it.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float16Type, Float32Type, Float64Type};
use arrow_array::{Array, RecordBatch};
use arrow_schema::{DataType, Field};
use serde_json::Value;
use tokenmill_record::json;

use crate::python_json;
use crate::source::cells;

#[derive(Clone)]
pub enum Cell {
    Json(Value),
    /// JSON as Python writes it, with something that a [`Value`] cannot hold.
    Literal(String),
    Arrow {
        batch: Arc<RecordBatch>,
        column: usize,
        row: usize,
    },
}

impl Cell {
    /// The same value as JSON. What JSON has no type for, such as a time, becomes a string.
    pub(crate) fn into_json(self) -> Self {
        let Self::Arrow { batch, column, row } = &self else { return self };
        let field = batch.schema_ref().field(*column);
        let array = batch.column(*column);
        match with_not_finite(field, array, *row) {
            Some(literal) => Self::Literal(literal),
            None => Self::Json(cells::value(field, array, *row).expect("the row has been parsed")),
        }
    }

    /// Whether it is a bare `NaN`. A table's cell tells only after [`Cell::into_json`].
    pub(crate) fn is_nan(&self) -> bool {
        matches!(self, Self::Literal(text) if text == "NaN")
    }

    pub(crate) fn into_json_text(self) -> String {
        match self.into_json() {
            Self::Json(value) => json::compact(&value),
            // A row of an indented file has line breaks, and those are never within a string.
            Self::Literal(text) => text.replace(['\n', '\r'], ""),
            Self::Arrow { .. } => unreachable!("it has become JSON"),
        }
    }
}

/// The value's JSON as Python writes it, if it holds a NaN or an infinity.
fn with_not_finite(field: &Field, array: &dyn Array, row: usize) -> Option<String> {
    if array.is_null(row) {
        return None;
    }
    let text = |field: &Field, array: &dyn Array, row| {
        let plain = || json::compact(&cells::value(field, array, row).unwrap_or_default());
        with_not_finite(field, array, row).unwrap_or_else(plain)
    };
    let number = match field.data_type() {
        _ if cells::is_json(field) => {
            let stored = cells::text(array, row)?;
            return (python_json::as_nulls(stored) != stored).then(|| stored.into());
        }
        DataType::Float16 => array.as_primitive::<Float16Type>().value(row).to_f64(),
        DataType::Float32 => array.as_primitive::<Float32Type>().value(row).into(),
        DataType::Float64 => array.as_primitive::<Float64Type>().value(row),
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            let (items, rows) = cells::children(array, row..row + 1)?;
            rows.clone().find_map(|row| with_not_finite(item, items, row))?;
            return Some(format!("[{}]", Vec::from_iter(rows.map(|row| text(item, items, row))).join(",")));
        }
        DataType::Struct(fields) => {
            let present = fields.iter().zip(array.as_struct().columns()).filter(|(_, column)| column.is_valid(row));
            present.clone().find_map(|(field, column)| with_not_finite(field, column, row))?;
            let entry = |(field, column): (&Arc<Field>, &Arc<dyn Array>)| {
                format!("{}:{}", Value::from(field.name().as_str()), text(field, column, row))
            };
            return Some(format!("{{{}}}", Vec::from_iter(present.map(entry)).join(",")));
        }
        _ => return None,
    };
    match number {
        f64::INFINITY => Some("Infinity".into()),
        f64::NEG_INFINITY => Some("-Infinity".into()),
        _ => number.is_nan().then(|| "NaN".into()),
    }
}
