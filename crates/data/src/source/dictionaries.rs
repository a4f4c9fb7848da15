//! A dictionary is read as its values, as `datasets` reads it.
//!
//! Batches and files each have their own. Joined, their keys would overflow and their order would be lost.

use arrow_array::{ArrayRef, RecordBatch, UInt64Array};
use arrow_cast::cast;
use arrow_schema::{ArrowError, DataType, FieldRef, Schema, SchemaRef};
use arrow_select::take::take;

use super::Reading;
use super::cells::is_json;
use super::table::Batches;
use crate::Error;
use crate::nested_fields::replace_all;

/// A batch may be a whole table, which is far larger once it is decoded.
const DECODED_ROWS: usize = 256;

pub(super) fn without_dictionaries(schema: &Schema) -> SchemaRef {
    replace_all(schema, |mut field| {
        let DataType::Dictionary(_, values) = field.data_type().clone() else { return field };
        // Polars lists every category there.
        if !is_json(&field) {
            field.metadata_mut().clear();
        }
        field.with_dict_is_ordered(false).with_data_type(*values)
    })
}

pub(super) fn decoded(batches: Batches, reading: Reading) -> Batches {
    Box::new(batches.flat_map(move |batch| -> Batches {
        let (schema, batch) = match batch {
            Ok(batch) if has_dictionary(batch.schema_ref()) => (without_dictionaries(batch.schema_ref()), batch),
            other => return Box::new([other].into_iter()),
        };
        let file = reading.file.clone();
        Box::new((0..batch.num_rows()).step_by(DECODED_ROWS).map(move |first| {
            let part = batch.slice(first, DECODED_ROWS.min(batch.num_rows() - first));
            decode(&part, &schema).map_err(|error| Error::input(&file, error))
        }))
    }))
}

pub(super) fn has_dictionary(schema: &Schema) -> bool {
    schema.flattened_fields().iter().any(|field| matches!(field.data_type(), DataType::Dictionary(..)))
}

fn decode(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch, ArrowError> {
    let rows = UInt64Array::from_iter_values(0..batch.num_rows() as u64);
    let column = |(array, field): (&ArrayRef, &FieldRef)| {
        if array.data_type() == field.data_type() {
            return Ok(array.clone());
        }
        // A slice of lists still holds the items of all the rows.
        cast(&take(array, &rows, None)?, field.data_type())
    };
    let columns = batch.columns().iter().zip(schema.fields()).map(column).collect::<Result<_, _>>()?;
    RecordBatch::try_new(schema.clone(), columns)
}
