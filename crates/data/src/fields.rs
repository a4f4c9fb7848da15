//! A row's values, and finding a column among them.

use std::collections::HashSet;

use serde_json::{Map, Value};
use tokenmill_record::{Fault, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A row's columns, in their order.
pub type Fields = Map<String, Value>;

pub(crate) fn parse_json(text: &str) -> Result<Value, Fault> {
    json::parse(text).map_err(|error| {
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        if cause.starts_with("recursion limit") {
            return Fault::new("the nesting reaches the limit of 128 levels");
        }
        let line = text.split('\n').nth(error.line().saturating_sub(1)).unwrap_or_default();
        let at = line.floor_char_boundary(error.column().saturating_sub(1));
        let near = line[line.floor_char_boundary(at.saturating_sub(20))..line.ceil_char_boundary(at + 12)].trim();
        let line = if error.line() > 1 { format!("the row's line {}, ", error.line()) } else { String::new() };
        Fault::new(format!("invalid JSON: {cause} at {line}column {}, near {near:?}", error.column()))
    })
}

/// A hash of a row's index and values. Nulls and the order of keys, which formats differ in, do not count, and the
/// digests of many rows are summed, so that the shards of a job add up to the whole.
pub fn digest(index: u64, fields: &Fields) -> u64 {
    Numbers::AsFloats.hash_fields(fields, xxh3_64_with_seed(&index.to_le_bytes(), 0))
}

/// The same for telling rows apart, where ids of 64 bits count whole. With 128 bits, no two of a trillion rows are equal
/// by chance.
pub fn identity(fields: &Fields) -> [u64; 2] {
    [0u64, 1].map(|half| Numbers::Exact.hash_fields(fields, xxh3_64_with_seed(&half.to_le_bytes(), 0)))
}

#[derive(Clone, Copy, PartialEq)]
enum Numbers {
    AsFloats,
    Exact,
}

impl Numbers {
    fn hash_fields(self, fields: &Fields, seed: u64) -> u64 {
        let present = fields.iter().filter(|(_, value)| !value.is_null());
        let hashes = present.map(|(key, value)| self.hash(value, xxh3_64_with_seed(key.as_bytes(), seed)));
        hashes.fold(seed, u64::wrapping_add)
    }

    fn hash(self, value: &Value, seed: u64) -> u64 {
        const LARGEST_EXACT_FLOAT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
        match value {
            Value::String(text) => xxh3_64_with_seed(text.as_bytes(), seed),
            Value::Array(items) => items.iter().fold(!seed, |hash, item| self.hash(item, hash)),
            Value::Object(fields) if json::big_integer(value).is_none() => self.hash_fields(fields, seed),
            Value::Object(_) | Value::Number(_) => {
                let float = as_number(value);
                if self == Self::Exact && float.is_none_or(|float| float.abs() >= LARGEST_EXACT_FLOAT) {
                    return xxh3_64_with_seed(value.to_string().as_bytes(), !seed);
                }
                xxh3_64_with_seed(&float.unwrap_or_default().to_le_bytes(), seed)
            }
            Value::Bool(_) | Value::Null => xxh3_64_with_seed(value.to_string().as_bytes(), !seed),
        }
    }
}

/// The key that stands for the column `name`: itself, or else one that differs only in case or outer spaces.
pub fn column_key<'a>(keys: impl Iterator<Item = &'a String> + Clone, name: &str) -> Option<&'a String> {
    let alike = |key: &&String| {
        let key = key.trim();
        if key.is_ascii() && name.is_ascii() {
            return key.eq_ignore_ascii_case(name);
        }
        key.chars().flat_map(char::to_lowercase).eq(name.chars().flat_map(char::to_lowercase))
    };
    keys.clone().find(|key| *key == name).or_else(|| keys.clone().find(alike))
}

pub fn column<'a>(fields: &'a Fields, name: &str) -> Option<&'a Value> {
    fields.get(column_key(fields.keys(), name)?)
}

/// The columns of some rows, in the order in which they first appear.
pub fn column_names(rows: &[Fields]) -> Vec<&String> {
    let mut seen = HashSet::new();
    rows.iter().flat_map(Fields::keys).filter(|key| seen.insert(*key)).collect()
}

/// A number, also where a CSV file has made it a string.
pub fn as_number(value: &Value) -> Option<f64> {
    let spelled = || value.as_str().or(json::big_integer(value))?.trim().parse().ok();
    value.as_f64().or_else(spelled).filter(|number| number.is_finite())
}

/// The null, switch, number or list that a CSV file's cell spells, if it spells one.
pub fn csv_value(cell: &Value) -> Option<Value> {
    match cell.as_str()?.trim() {
        "" => Some(Value::Null),
        text if text.parse().is_ok_and(|number: f64| !number.is_finite()) => Some(Value::Null),
        text if text.eq_ignore_ascii_case("true") => Some(true.into()),
        text if text.eq_ignore_ascii_case("false") => Some(false.into()),
        text => serde_json::from_str(text).ok().filter(|value: &Value| !value.is_string()),
    }
}
