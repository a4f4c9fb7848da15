//! Arrow cells as JSON values.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, RecordBatch, downcast_run_array};
use arrow_buffer::ArrowNativeType;
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use arrow_schema::{DataType, Field};
use serde_json::{Map, Value};
use tokenmill_record::Fault;

use crate::fields::parse_json;
use crate::{Fields, python_json};

/// The extension type of a string column whose values are JSON, as `datasets.Json` stores them.
pub(crate) const JSON_EXTENSION: &str = "arrow.json";

pub(crate) fn is_json(field: &Field) -> bool {
    field.extension_type_name() == Some(JSON_EXTENSION)
}

pub(crate) fn row_fields(batch: &RecordBatch, row: usize) -> Result<Fields, Fault> {
    let cell = |(field, column): (&std::sync::Arc<Field>, _)| {
        Ok((field.name().clone(), value(field, column, row).map_err(|fault| fault.within(field.name()))?))
    };
    batch.schema_ref().fields().iter().zip(batch.columns().iter().map(|column| &**column)).map(cell).collect()
}

pub(crate) fn value(field: &Field, array: &dyn Array, row: usize) -> Result<Value, Fault> {
    if array.is_null(row) {
        return Ok(Value::Null);
    }
    if let Some(text) = text(array, row) {
        return if is_json(field) { parse_json(&python_json::as_nulls(text)) } else { Ok(text.into()) };
    }
    Ok(match array.data_type() {
        DataType::Null => Value::Null,
        DataType::Boolean => array.as_boolean().value(row).into(),
        DataType::Int8 => array.as_primitive::<Int8Type>().value(row).into(),
        DataType::Int16 => array.as_primitive::<Int16Type>().value(row).into(),
        DataType::Int32 => array.as_primitive::<Int32Type>().value(row).into(),
        DataType::Int64 => array.as_primitive::<Int64Type>().value(row).into(),
        DataType::UInt8 => array.as_primitive::<UInt8Type>().value(row).into(),
        DataType::UInt16 => array.as_primitive::<UInt16Type>().value(row).into(),
        DataType::UInt32 => array.as_primitive::<UInt32Type>().value(row).into(),
        DataType::UInt64 => array.as_primitive::<UInt64Type>().value(row).into(),
        DataType::Float16 => array.as_primitive::<Float16Type>().value(row).to_f64().into(),
        DataType::Float32 => f64::from(array.as_primitive::<Float32Type>().value(row)).into(),
        DataType::Float64 => array.as_primitive::<Float64Type>().value(row).into(),
        // Arrow's own formatter writes the same digits, but takes most of a job's time on pictures or sound.
        DataType::Binary => base16ct::lower::encode_string(array.as_binary::<i32>().value(row)).into(),
        DataType::LargeBinary => base16ct::lower::encode_string(array.as_binary::<i64>().value(row)).into(),
        DataType::BinaryView => base16ct::lower::encode_string(array.as_binary_view().value(row)).into(),
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            let (items, rows) = children(array, row..row + 1).expect("a list has children");
            match numbers(items, rows.clone()) {
                Some(numbers) => numbers,
                None => rows.map(|row| value(item, items, row)).collect::<Result<_, _>>()?,
            }
        }
        DataType::ListView(item) => values(item, &array.as_list_view::<i32>().value(row))?,
        DataType::LargeListView(item) => values(item, &array.as_list_view::<i64>().value(row))?,
        DataType::RunEndEncoded(_, item) => downcast_run_array! {
            array => value(item, array.values(), array.get_physical_index(row))?,
            _ => unreachable!("it is run-end encoded"),
        },
        DataType::Struct(fields) => {
            // Arrow gives every row the keys of all rows. A null is taken for a key that this row never had.
            let mut object = Map::new();
            for (field, column) in fields.iter().zip(array.as_struct().columns()) {
                let value = value(field, column, row)?;
                if !value.is_null() {
                    object.insert(field.name().clone(), value);
                }
            }
            object.into()
        }
        DataType::Map(..) => {
            let map = array.as_map();
            let rows = span(map.value_offsets(), row..row + 1);
            let entry = |row| Ok((display(map.keys(), row)?, value(&map.entries().fields()[1], map.values(), row)?));
            Value::Object(rows.map(entry).collect::<Result<_, _>>()?)
        }
        _ => display(array, row)?.into(),
    })
}

/// `None` unless the array holds strings.
pub(crate) fn text(array: &dyn Array, row: usize) -> Option<&str> {
    match array.data_type() {
        DataType::Utf8 => Some(array.as_string::<i32>().value(row)),
        DataType::LargeUtf8 => Some(array.as_string::<i64>().value(row)),
        DataType::Utf8View => Some(array.as_string_view().value(row)),
        _ => None,
    }
}

fn values(item: &Field, items: &dyn Array) -> Result<Value, Fault> {
    (0..items.len()).map(|row| value(item, items, row)).collect()
}

/// Lists of ids, labels, masks and embeddings are long, so their type is looked at once and not for each item.
fn numbers(items: &dyn Array, rows: Range<usize>) -> Option<Value> {
    if items.null_count() > 0 {
        return None;
    }
    match items.data_type() {
        DataType::Int8 => Some(items.as_primitive::<Int8Type>().values()[rows].into()),
        DataType::Int32 => Some(items.as_primitive::<Int32Type>().values()[rows].into()),
        DataType::Int64 => Some(items.as_primitive::<Int64Type>().values()[rows].into()),
        DataType::Float32 => {
            Some(items.as_primitive::<Float32Type>().values()[rows].iter().map(|&item| f64::from(item)).collect())
        }
        _ => None,
    }
}

fn display(array: &dyn Array, row: usize) -> Result<String, Fault> {
    let formatter = ArrayFormatter::try_new(array, &FormatOptions::new());
    formatter.and_then(|formatter| formatter.value(row).try_to_string()).map_err(Fault::new)
}

/// The items of some rows of a list array: the array that holds them, and their rows in it.
pub(crate) fn children(array: &dyn Array, rows: Range<usize>) -> Option<(&dyn Array, Range<usize>)> {
    Some(match array.data_type() {
        DataType::List(_) => (array.as_list::<i32>().values(), span(array.as_list::<i32>().value_offsets(), rows)),
        DataType::LargeList(_) => (array.as_list::<i64>().values(), span(array.as_list::<i64>().value_offsets(), rows)),
        DataType::Map(..) => (array.as_map().entries(), span(array.as_map().value_offsets(), rows)),
        &DataType::FixedSizeList(_, size) => {
            (array.as_fixed_size_list().values(), rows.start * size as usize..rows.end * size as usize)
        }
        _ => return None,
    })
}

fn span(offsets: &[impl ArrowNativeType], rows: Range<usize>) -> Range<usize> {
    offsets[rows.start].as_usize()..offsets[rows.end].as_usize()
}

/// About how much data some rows hold.
pub(crate) fn bytes(array: &dyn Array, rows: Range<usize>) -> usize {
    match array.data_type() {
        DataType::Utf8 => span(array.as_string::<i32>().value_offsets(), rows).len(),
        DataType::LargeUtf8 => span(array.as_string::<i64>().value_offsets(), rows).len(),
        DataType::Utf8View => rows.map(|row| array.as_string_view().value(row).len()).sum(),
        DataType::Binary => span(array.as_binary::<i32>().value_offsets(), rows).len(),
        DataType::LargeBinary => span(array.as_binary::<i64>().value_offsets(), rows).len(),
        DataType::BinaryView => rows.map(|row| array.as_binary_view().value(row).len()).sum(),
        // Where rows differ in their tools, nearly all of thousands of fields are null.
        DataType::Struct(_) if rows.clone().all(|row| array.is_null(row)) => 0,
        DataType::Struct(_) => array.as_struct().columns().iter().map(|column| bytes(column, rows.clone())).sum(),
        other => match children(array, rows.clone()) {
            Some((items, rows)) => bytes(items, rows),
            None => rows.len() * other.primitive_width().unwrap_or(1),
        },
    }
}
