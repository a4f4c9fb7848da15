//! The numeric columns of a model job.

use std::collections::HashMap;

use arrow_array::ArrayRef;
use arrow_array::types::{Float32Type, Float64Type, Int32Type};
use arrow_schema::{DataType, Field};
use half::bf16;
use tokenmill_data::sink::STORED_AS_BF16;

use crate::output::arrays::{field, flat, nest, with_labels};
use crate::output::measure_name;

/// With more labels than this, the summary gives no quartiles for each.
const MEASURED_LABELS: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stored {
    F64,
    F32,
    Bf16,
    I32,
}

pub(super) struct Column {
    pub name: &'static str,
    pub stored: Stored,
    /// Whether a row has a list, with one entry for each response.
    pub per_response: bool,
    /// The shape of one entry.
    pub shape: Vec<usize>,
    /// Where in that shape there is one more axis, whose length differs from one entry to the next.
    pub token_axis: Option<usize>,
    /// The names along the last axis, if it has any.
    pub labels: Vec<String>,
    /// Whether NaN stands for a null in the source. Anywhere else it is a fault.
    pub may_be_nan: bool,
}

/// A row's values in one column, flat.
#[derive(Default)]
pub(super) struct Cell {
    pub values: Vec<f64>,
    /// Each entry's length along the column's token axis.
    pub lengths: Vec<usize>,
}

impl From<Vec<f64>> for Cell {
    fn from(values: Vec<f64>) -> Self {
        Self { values, lengths: Vec::new() }
    }
}

impl FromIterator<f64> for Cell {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        Vec::from_iter(values).into()
    }
}

impl Cell {
    /// Adds an entry of a column that has a token axis.
    pub fn push(&mut self, tokens: usize, values: impl IntoIterator<Item = f64>) {
        self.lengths.push(tokens);
        self.values.extend(values);
    }
}

impl Column {
    pub fn per_row(name: &'static str, stored: Stored) -> Self {
        Self {
            name,
            stored,
            per_response: false,
            shape: Vec::new(),
            token_axis: None,
            labels: Vec::new(),
            may_be_nan: false,
        }
    }

    pub fn per_response(name: &'static str, stored: Stored, shape: impl IntoIterator<Item = usize>) -> Self {
        Self { per_response: true, shape: shape.into_iter().collect(), ..Self::per_row(name, stored) }
    }

    pub fn field(&self) -> Field {
        let leaf = match self.stored {
            Stored::F64 => DataType::Float64,
            Stored::F32 | Stored::Bf16 => DataType::Float32,
            Stored::I32 => DataType::Int32,
        };
        let mut metadata = HashMap::new();
        if self.stored == Stored::Bf16 {
            metadata.insert(STORED_AS_BF16.to_owned(), String::new());
        }
        let depth = usize::from(self.per_response) + self.shape.len() + usize::from(self.token_axis.is_some());
        with_labels(field(self.name, leaf, depth).with_metadata(metadata), &self.labels)
    }

    pub fn can_hold(&self, cell: &Cell) -> bool {
        self.may_be_nan || cell.values.iter().all(|&value| (value as f32).is_finite())
    }

    /// The values whose quartiles the summary shows.
    pub fn measures(&self, cells: &[&Cell]) -> Vec<(String, Vec<f64>)> {
        let values = cells.iter().flat_map(|cell| &cell.values).copied();
        let count = self.labels.len();
        if self.shape.is_empty() && self.token_axis.is_none() {
            vec![(measure_name(self.name, None), values.collect())]
        } else if count <= MEASURED_LABELS {
            (0..count)
                .map(|label| {
                    (measure_name(self.name, Some(label)), values.clone().skip(label).step_by(count).collect())
                })
                .collect()
        } else {
            Vec::new()
        }
    }

    pub fn array(&self, cells: &[&Cell]) -> ArrayRef {
        let values = cells.iter().flat_map(|cell| &cell.values).copied();
        let mut array = match self.stored {
            Stored::F64 => flat::<Float64Type>(values.collect()),
            Stored::F32 => flat::<Float32Type>(values.map(|value| value as f32).collect()),
            Stored::Bf16 => flat::<Float32Type>(values.map(|value| bf16::from_f64(value).to_f32()).collect()),
            Stored::I32 => flat::<Int32Type>(values.map(|value| value as i32).collect()),
        };
        let (outer, inner) = self.shape.split_at(self.token_axis.unwrap_or(0));
        array = nest_evenly(array, inner);
        if self.token_axis.is_some() {
            let lengths = cells.iter().flat_map(|cell| &cell.lengths);
            array = nest(array, lengths.flat_map(|&length| std::iter::repeat_n(length, outer.iter().product())));
            array = nest_evenly(array, outer);
        }
        let entries = |cell: &&Cell| match self.token_axis {
            Some(_) => cell.lengths.len(),
            None => cell.values.len() / self.shape.iter().product::<usize>(),
        };
        if self.per_response { nest(array, cells.iter().map(entries)) } else { array }
    }
}

fn nest_evenly(array: ArrayRef, shape: &[usize]) -> ArrayRef {
    shape.iter().rev().fold(array, |array, &width| nest(array.clone(), std::iter::repeat_n(width, array.len() / width)))
}
