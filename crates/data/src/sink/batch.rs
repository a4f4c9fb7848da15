//! Rows on their way to a sink.

use std::sync::Arc;

use arrow_array::{ArrayRef, ListArray, RecordBatch, make_array};
use arrow_buffer::OffsetBuffer;
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{ArrowError, DataType, Field, SchemaRef};

use crate::Cell;

pub enum Column {
    Typed(ArrayRef),
    /// The rows that have the column, in order, each with its value as the source had it.
    Cells(Vec<(usize, Cell)>),
}

/// The columns of a [`super::Table`], in its order.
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

/// Groups values into lists of these lengths.
pub fn nest(values: ArrayRef, lengths: impl IntoIterator<Item = usize>) -> ArrayRef {
    let item = Field::new_list_field(values.data_type().clone(), true);
    Arc::new(ListArray::new(item.into(), OffsetBuffer::from_lengths(lengths), values, None))
}

/// The same values under a type that is laid out alike: one with other names for its items, or lists for maps.
pub(super) fn retyped(array: &ArrayRef, data_type: &DataType) -> Result<ArrayRef, ArrowError> {
    if array.data_type() == data_type {
        return Ok(array.clone());
    }
    let child_types: Vec<&DataType> = match data_type {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => vec![item.data_type()],
        DataType::Struct(fields) => fields.iter().map(|field| field.data_type()).collect(),
        _ => Vec::new(),
    };
    let data = array.to_data();
    let children = data.child_data().iter().zip(child_types);
    let children = children.map(|(child, data_type)| Ok(retyped(&make_array(child.clone()), data_type)?.to_data()));
    let children = children.collect::<Result<_, ArrowError>>()?;
    data.into_builder().data_type(data_type.clone()).child_data(children).build().map(make_array)
}

/// A value that its new type cannot hold is an error.
pub(super) fn cast_to(schema: &SchemaRef, columns: &[ArrayRef]) -> Result<RecordBatch, ArrowError> {
    let options = CastOptions { safe: false, ..CastOptions::default() };
    let columns = columns.iter().zip(schema.fields());
    let columns = columns.map(|(array, field)| cast_with_options(array, field.data_type(), &options));
    RecordBatch::try_new(schema.clone(), columns.collect::<Result<_, _>>()?)
}
