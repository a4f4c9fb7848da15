//! The Arrow type that holds every value of a JSON column.

use std::collections::HashMap;

use arrow_schema::extension::{EXTENSION_TYPE_METADATA_KEY, EXTENSION_TYPE_NAME_KEY};
use arrow_schema::{DataType, Field};
use serde_json::Value;
use tokenmill_record::json;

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
    /// Values that no one type holds faithfully, such as tool schemas that differ from row to row.
    Json,
}

impl Shape {
    pub fn of(value: &Value) -> Self {
        Self::at_depth(value, 0)
    }

    fn at_depth(value: &Value, depth: usize) -> Self {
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
                Self::List(items.iter().map(|item| Self::at_depth(item, depth + 1)).fold(Self::Null, Self::join).into())
            }
            Value::Object(_) if json::big_integer(value).is_some() => Self::Json,
            Value::Object(fields) if depth < MAX_DEPTH && (1..=MAX_KEYS).contains(&fields.len()) => {
                // A call's arguments are rendered as they are, so their nulls, number types and order must survive.
                let of = |key: &str, value: &Value| match value {
                    Value::Object(_) if key == "arguments" => Self::Json,
                    _ => Self::at_depth(value, depth + 1),
                };
                Self::Struct(fields.iter().map(|(key, value)| (key.clone(), of(key, value))).collect())
            }
            _ => Self::Json,
        }
    }

    /// The shape that holds the values of both.
    pub fn join(self, other: Self) -> Self {
        match (self, other) {
            (Self::Null, shape) | (shape, Self::Null) => shape,
            (Self::NotANumber, other) | (other, Self::NotANumber) => match other {
                Self::Integer | Self::LongInteger => other.join(Self::Float),
                other => other,
            },
            (Self::Integer, Self::Float) | (Self::Float, Self::Integer) => Self::Float,
            (Self::Integer, Self::LongInteger) | (Self::LongInteger, Self::Integer) => Self::LongInteger,
            (Self::List(a), Self::List(b)) => Self::List(a.join(*b).into()),
            (Self::Struct(mut ours), Self::Struct(theirs)) => {
                let has = |fields: &[(String, Self)], name: &str| fields.iter().any(|(key, _)| key == name);
                let same_keys = ours.len() == theirs.len() && theirs.iter().all(|(key, _)| has(&ours, key));
                // Messages differ in keys as a matter of course, and every reader takes a null there for an absent key.
                let are_messages = has(&ours, "role") && has(&theirs, "role") && ours.len() <= MAX_KEYS;
                if !same_keys && !are_messages {
                    return Self::Json;
                }
                for (key, shape) in theirs {
                    match ours.iter_mut().find(|(other, _)| *other == key) {
                        Some((_, own)) => *own = std::mem::take(own).join(shape),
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
            Self::Json => field(DataType::Utf8).with_metadata(HashMap::from([
                (EXTENSION_TYPE_NAME_KEY.to_owned(), JSON_EXTENSION.to_owned()),
                (EXTENSION_TYPE_METADATA_KEY.to_owned(), String::new()),
            ])),
        }
    }
}
