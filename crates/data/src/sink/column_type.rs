//! The type of a column that only its values can tell. It holds each of them unchanged, or there is none.

use std::sync::Arc;

use arrow_schema::{DataType, Field, IntervalUnit, SchemaRef};
use serde_json::{Map, Value, json};

use super::shape::Shape;
use crate::Cell;
use crate::nested_fields::find_type;
use crate::source::cells::is_json;
use crate::source::declared::{FEATURES_KEY, feature};

#[derive(Clone, Default)]
pub struct ColumnType {
    /// What holds the values as JSON.
    shape: Shape,
    /// The different types that tables have given them.
    declared: Vec<Declared>,
    has_untyped_values: bool,
}

#[derive(Clone)]
struct Declared {
    schema: SchemaRef,
    column: usize,
}

impl Declared {
    fn field(&self) -> &Field {
        self.schema.field(self.column)
    }

    fn feature(&self) -> Option<Value> {
        feature(&self.schema, self.field().name())
    }

    fn class_names(&self) -> Option<Value> {
        self.feature().filter(|feature| feature.to_string().contains("\"ClassLabel\""))
    }

    fn is_same(&self, other: &Self) -> bool {
        let has_same_metadata = || self.schema.metadata() == other.schema.metadata();
        Arc::ptr_eq(&self.schema, &other.schema)
            || have_same_type(self.field(), other.field())
                && (has_same_metadata() || self.class_names() == other.class_names())
    }
}

impl ColumnType {
    pub fn of(name: &str, cell: Cell) -> Self {
        let mut declared = Vec::new();
        let mut is_untyped = true;
        if let Cell::Arrow { batch, column, .. } = &cell {
            is_untyped = false;
            if !batch.column(*column).data_type().is_null() {
                declared.push(Declared { schema: batch.schema(), column: *column });
            }
        }
        let shape = match cell.into_json() {
            Cell::Json(value) => Shape::of(name, &value),
            cell if cell.is_nan() => Shape::NotANumber,
            Cell::Literal(text) if ["Infinity", "-Infinity"].contains(&text.as_str()) => Shape::Float,
            _ => Shape::Json,
        };
        Self { has_untyped_values: is_untyped && shape != Shape::Null, shape, declared }
    }

    pub fn add(&mut self, other: Self) {
        self.shape = std::mem::take(&mut self.shape).join(other.shape);
        self.has_untyped_values |= other.has_untyped_values;
        for theirs in other.declared {
            match self.declared.iter_mut().find(|ours| ours.is_same(&theirs)) {
                // The next value is likely to share this very schema, which is quick to see.
                Some(ours) => *ours = theirs,
                None => self.declared.push(theirs),
            }
        }
    }

    /// For values that came from a column of this type, or from its lists.
    pub fn keep_numbers_of(&mut self, stored: &DataType) {
        match stored {
            DataType::List(item) | DataType::LargeList(item) => self.keep_numbers_of(item.data_type()),
            number => self.shape.narrow(number),
        }
    }

    /// The source's own field where every value has it, and else one that holds them all as JSON would.
    pub fn field(&self, name: &str) -> Result<Field, String> {
        // That is the type that the library reads Parquet's intervals as.
        let lacks_months = |own: &DataType| *own == DataType::Interval(IntervalUnit::DayTime);
        if self.declared.iter().any(|declared| find_type(declared.field(), lacks_months).is_some()) {
            return Err("its intervals would lose their months. Cast them to strings".into());
        }
        if let Some(only) = self.only_declared() {
            return Ok(only.field().clone().with_name(name).with_nullable(true));
        }
        if self.declared.iter().any(|declared| declared.class_names().is_some()) {
            return Err("its classes are not the same in every file".into());
        }
        match self.declared.iter().map(|declared| declared.field().data_type()).find(|own| !has_form_in_json(own)) {
            Some(own) => Err(format!("it is of the type {own} in one file, and of another in the next")),
            None => Ok(self.shape.field(name)),
        }
    }

    /// The schema's metadata from which `datasets` restores the features of these columns.
    pub fn metadata<'a>(columns: impl Iterator<Item = (&'a str, &'a Self)>) -> Option<(String, String)> {
        let feature = |(name, column): (&str, &Self)| Some((name.to_owned(), column.only_declared()?.feature()?));
        let features: Map<String, Value> = columns.filter_map(feature).collect();
        (!features.is_empty()).then(|| (FEATURES_KEY.into(), json!({"info": {"features": features}}).to_string()))
    }

    fn only_declared(&self) -> Option<&Declared> {
        match &self.declared[..] {
            [only] if !self.has_untyped_values => Some(only),
            _ => None,
        }
    }
}

/// Writers name a list's items as they please, but a struct's keys are its data.
pub(super) fn have_same_type(ours: &Field, theirs: &Field) -> bool {
    use DataType::{FixedSizeList, LargeList, List, Struct};
    is_json(ours) == is_json(theirs)
        && match (ours.data_type(), theirs.data_type()) {
            (List(ours), List(theirs)) | (LargeList(ours), LargeList(theirs)) => {
                ours.is_nullable() == theirs.is_nullable() && have_same_type(ours, theirs)
            }
            (FixedSizeList(ours, size), FixedSizeList(theirs, other_size)) => {
                size == other_size && ours.is_nullable() == theirs.is_nullable() && have_same_type(ours, theirs)
            }
            (Struct(ours), Struct(theirs)) => {
                let is_same = |(ours, theirs): (&Arc<Field>, &Arc<Field>)| {
                    (ours.name(), ours.is_nullable()) == (theirs.name(), theirs.is_nullable())
                        && have_same_type(ours, theirs)
                };
                ours.len() == theirs.len() && ours.iter().zip(theirs).all(is_same)
            }
            (ours, theirs) => ours == theirs,
        }
}

fn has_form_in_json(data_type: &DataType) -> bool {
    match data_type {
        DataType::Null | DataType::Boolean => true,
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            has_form_in_json(item.data_type())
        }
        DataType::Struct(fields) => fields.iter().all(|field| has_form_in_json(field.data_type())),
        other => other.is_integer() || other.is_floating() || other.is_string(),
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::{ArrayRef, IntervalDayTimeArray, RecordBatch};

    use super::*;

    #[test]
    fn intervals_without_their_months_are_not_kept() {
        let spans: ArrayRef = Arc::new(IntervalDayTimeArray::from(vec![arrow_buffer::IntervalDayTime::new(3, 0)]));
        let batch = RecordBatch::try_from_iter([("span", spans)]).unwrap().into();
        let refusal = ColumnType::of("span", Cell::Arrow { batch, column: 0, row: 0 }).field("span").unwrap_err();
        assert!(refusal.contains("months"));
    }
}
