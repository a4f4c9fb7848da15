//! Arrow columns from flat vectors.

use std::sync::Arc;

use arrow_array::types::ArrowPrimitiveType;
use arrow_array::{ArrayRef, PrimitiveArray};
use arrow_schema::{DataType, Field};
pub(crate) use tokenmill_data::sink::nest;

/// The key of a field's metadata under which its labels are, as JSON.
const LABELS: &str = "labels";

pub(crate) fn flat<T: ArrowPrimitiveType>(values: Vec<T::Native>) -> ArrayRef {
    Arc::new(PrimitiveArray::<T>::new(values.into(), None))
}

/// A column whose values lie within `depth` lists.
pub(crate) fn field(name: &str, leaf: DataType, depth: usize) -> Field {
    Field::new(name, (0..depth).fold(leaf, |item, _| DataType::new_list(item, true)), true)
}

/// Records the names along the column's last axis, if it has any.
pub(crate) fn with_labels(mut field: Field, labels: &[String]) -> Field {
    if !labels.is_empty() {
        field.metadata_mut().insert(LABELS.to_owned(), serde_json::json!(labels).to_string());
    }
    field
}
