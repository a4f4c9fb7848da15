//! The Arrow type that holds every value of a JSON column.

use std::collections::HashMap;

use arrow_schema::extension::{EXTENSION_TYPE_METADATA_KEY, EXTENSION_TYPE_NAME_KEY};
use arrow_schema::{DataType, Field};
use serde_json::Value;
use tokenmill_record::json;

use crate::layout::{is_rendered_column, is_rendered_field, is_within_layouts};
use crate::source::cells::JSON_EXTENSION;

/// Deeper values are stored as JSON, since Arrow's readers bound the nesting that they take.
const MAX_DEPTH: usize = 12;
const MAX_KEYS: usize = 256;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Shape {
    #[default]
    Null,
    /// A float among numbers. Among other values it is how pandas marks a missing one.
    NotANumber,
    Bool,
    Integer,
    /// One that a float cannot hold.
    LongInteger,
    Float,
    /// Numbers that are known to fit this type.
    Narrow(DataType),
    String,
    List(Box<Shape>),
    Struct(Vec<(String, Shape)>),
    /// Values that a template writes as they stand, such as tools. They are held with [`Fidelity::Spelling`].
    Rendered(Box<Shape>),
    /// Values that no one type holds faithfully, such as tool schemas that differ from row to row.
    Json,
}

/// What must survive of a value.
#[derive(Clone, Copy, PartialEq)]
enum Fidelity {
    Meaning,
    /// Also the spelling of any tools and calls within it.
    Calls,
    /// Also its nulls, the order of its keys, and whether a number is written as 1 or as 1.0.
    Spelling,
}

impl Shape {
    pub fn of(column: &str, value: &Value) -> Self {
        match value {
            Value::Array(_) | Value::Object(_) if is_rendered_column(column) => Self::rendered(value, 0),
            Value::Array(_) | Value::Object(_) if is_within_layouts(column) => {
                Self::at_depth(value, 0, Fidelity::Calls)
            }
            _ => Self::at_depth(value, 0, Fidelity::Meaning),
        }
    }

    fn rendered(value: &Value, depth: usize) -> Self {
        match Self::at_depth(value, depth, Fidelity::Spelling) {
            nested @ (Self::List(_) | Self::Struct(_)) => Self::Rendered(nested.into()),
            plain => plain,
        }
    }

    fn at_depth(value: &Value, depth: usize, fidelity: Fidelity) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Bool,
            Value::Number(number) if number.as_i64().is_some_and(|whole| whole.unsigned_abs() <= 1 << 53) => {
                Self::Integer
            }
            Value::Number(number) if number.is_i64() => Self::LongInteger,
            Value::Number(number) if number.is_f64() => Self::Float,
            Value::String(_) => Self::String,
            Value::Array(items) if depth < MAX_DEPTH => {
                let shapes = items.iter().map(|item| Self::at_depth(item, depth + 1, fidelity));
                Self::List(shapes.fold(Self::Null, |all, shape| all.join_with(shape, fidelity)).into())
            }
            Value::Object(_) if json::big_integer(value).is_some() => Self::Json,
            // A struct's null is read as an absent key.
            Value::Object(fields) if fidelity == Fidelity::Spelling && fields.values().any(Value::is_null) => {
                Self::Json
            }
            Value::Object(fields) if depth < MAX_DEPTH && (1..=MAX_KEYS).contains(&fields.len()) => {
                let of = |key: &str, value: &Value| match value {
                    // Its type is the same whatever calls a dataset happens to have.
                    Value::Object(_) if key == "arguments" => Self::Json,
                    _ if fidelity == Fidelity::Calls && is_rendered_field(fields, key, value) => {
                        Self::rendered(value, depth + 1)
                    }
                    _ => Self::at_depth(value, depth + 1, fidelity),
                };
                Self::Struct(fields.iter().map(|(key, value)| (key.clone(), of(key, value))).collect())
            }
            _ => Self::Json,
        }
    }

    /// The shape that holds the values of both.
    pub fn join(self, other: Self) -> Self {
        self.join_with(other, Fidelity::Meaning)
    }

    fn join_with(self, other: Self, fidelity: Fidelity) -> Self {
        match (self, other) {
            (Self::Null, shape) | (shape, Self::Null) => shape,
            (Self::NotANumber, other) | (other, Self::NotANumber) => match other {
                Self::Integer | Self::LongInteger => other.join(Self::Float),
                other => other,
            },
            (Self::Integer, Self::Float) | (Self::Float, Self::Integer) if fidelity != Fidelity::Spelling => {
                Self::Float
            }
            (Self::Integer, Self::LongInteger) | (Self::LongInteger, Self::Integer) => Self::LongInteger,
            (Self::Rendered(a), Self::Rendered(b)) => Self::Rendered(a.join_with(*b, Fidelity::Spelling).into()),
            (Self::List(a), Self::List(b)) => Self::List(a.join_with(*b, fidelity).into()),
            (Self::Struct(mut ours), Self::Struct(theirs)) if fit_one_struct(&ours, &theirs, fidelity) => {
                for (key, shape) in theirs {
                    match ours.iter_mut().find(|(other, _)| *other == key) {
                        Some((_, own)) => *own = std::mem::take(own).join_with(shape, fidelity),
                        None => ours.push((key, shape)),
                    }
                }
                Self::Struct(ours)
            }
            (a, b) if a == b => a,
            _ => Self::Json,
        }
    }

    /// Gives its numbers, within any lists, a type that they are known to fit.
    pub fn narrow(&mut self, number: &DataType) {
        match (&mut *self, number) {
            (Self::List(item), _) => item.narrow(number),
            (Self::Integer, DataType::Int8 | DataType::Int32) | (Self::Float | Self::NotANumber, DataType::Float32) => {
                *self = Self::Narrow(number.clone());
            }
            _ => {}
        }
    }

    pub fn field(&self, name: &str) -> Field {
        let field = |data_type| Field::new(name, data_type, true);
        match self {
            Self::Null => field(DataType::Null),
            Self::Bool => field(DataType::Boolean),
            Self::Integer | Self::LongInteger => field(DataType::Int64),
            Self::Float | Self::NotANumber => field(DataType::Float64),
            Self::Narrow(data_type) => field(data_type.clone()),
            Self::String => field(DataType::Utf8),
            Self::List(item) => field(DataType::List(item.field("item").into())),
            Self::Struct(fields) => {
                field(DataType::Struct(fields.iter().map(|(key, shape)| shape.field(key)).collect()))
            }
            Self::Rendered(shape) => shape.field(name),
            Self::Json => field(DataType::Utf8).with_metadata(HashMap::from([
                (EXTENSION_TYPE_NAME_KEY.to_owned(), JSON_EXTENSION.to_owned()),
                (EXTENSION_TYPE_METADATA_KEY.to_owned(), String::new()),
            ])),
        }
    }
}

fn fit_one_struct(ours: &[(String, Shape)], theirs: &[(String, Shape)], fidelity: Fidelity) -> bool {
    if fidelity == Fidelity::Spelling {
        return ours.iter().map(|(key, _)| key).eq(theirs.iter().map(|(key, _)| key));
    }
    let has = |fields: &[(String, Shape)], name: &str| fields.iter().any(|(key, _)| key == name);
    let same_keys = ours.len() == theirs.len() && theirs.iter().all(|(key, _)| has(ours, key));
    // Messages differ in keys as a matter of course, and every reader takes a null there for an absent key.
    let are_messages = has(ours, "role") && has(theirs, "role") && ours.len() <= MAX_KEYS;
    same_keys || are_messages
}
