//! A row as its source yields it. Splitting a file is serial, so parsing is left to whichever thread takes the row.

use std::sync::Arc;

use arrow_array::RecordBatch;
use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::source::{cells, csv};
use crate::{Fault, Place};

/// A row's columns, in their order.
pub type Fields = Map<String, Value>;

pub struct Row {
    /// The 0-based index in the source split, before any selection.
    pub index: u64,
    pub place: Place,
    pub(crate) content: Content,
}

pub(crate) enum Content {
    Json(Vec<u8>),
    Text(Vec<u8>),
    Cells { header: Arc<[String]>, cells: Vec<Vec<u8>> },
    Table { batch: Arc<RecordBatch>, row: usize, bytes: usize },
    Broken(Fault),
}

impl Row {
    /// About how much data it holds.
    pub fn bytes(&self) -> usize {
        match &self.content {
            Content::Json(bytes) | Content::Text(bytes) => bytes.len(),
            Content::Cells { cells, .. } => cells.iter().map(Vec::len).sum(),
            Content::Table { bytes, .. } => *bytes,
            Content::Broken(_) => 0,
        }
    }

    pub fn parse(&self) -> Result<Fields, Fault> {
        match &self.content {
            Content::Json(bytes) => match parse_json(utf8(bytes)?)? {
                Value::Object(fields) => Ok(fields),
                other => Err(Fault::expected("an object with a key for each column", &other)),
            },
            Content::Text(bytes) => Ok(Map::from_iter([("text".into(), utf8(bytes)?.into())])),
            Content::Cells { header, cells } => {
                let field = |(name, cell): (&String, &Vec<u8>)| {
                    Ok((name.clone(), csv::cell_value(name, utf8(cell).map_err(|fault| fault.within(name))?)))
                };
                header.iter().zip(cells).map(field).collect()
            }
            Content::Table { batch, row, .. } => cells::row_fields(batch, *row),
            Content::Broken(fault) => Err(fault.clone()),
        }
    }
}

fn utf8(bytes: &[u8]) -> Result<&str, Fault> {
    str::from_utf8(bytes).map_err(|error| {
        let at = error.valid_up_to();
        Fault::new(format!("invalid UTF-8 at byte {} (0x{:02x}); save the file as UTF-8", at + 1, bytes[at]))
    })
}

pub(crate) fn parse_json(text: &str) -> Result<Value, Fault> {
    serde_json::from_str(text).map_err(|error| {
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
    fn of_fields(fields: &Fields, seed: u64) -> u64 {
        let present = fields.iter().filter(|(_, value)| !value.is_null());
        present
            .fold(seed, |sum, (key, value)| sum.wrapping_add(of_value(value, xxh3_64_with_seed(key.as_bytes(), seed))))
    }
    fn of_value(value: &Value, seed: u64) -> u64 {
        match value {
            Value::String(text) => xxh3_64_with_seed(text.as_bytes(), seed),
            Value::Array(items) => items.iter().fold(!seed, |hash, item| of_value(item, hash)),
            Value::Object(fields) => of_fields(fields, seed),
            Value::Number(number) => xxh3_64_with_seed(&number.as_f64().unwrap_or_default().to_le_bytes(), seed),
            Value::Bool(_) | Value::Null => xxh3_64_with_seed(value.to_string().as_bytes(), !seed),
        }
    }
    of_fields(fields, xxh3_64_with_seed(&index.to_le_bytes(), 0))
}

/// The key that stands for the column `name`: itself, or else one that differs only in case or outer spaces.
pub fn column_key<'a>(keys: impl Iterator<Item = &'a String> + Clone, name: &str) -> Option<&'a String> {
    let alike =
        |key: &&String| key.trim().chars().flat_map(char::to_lowercase).eq(name.chars().flat_map(char::to_lowercase));
    keys.clone().find(|key| *key == name).or_else(|| keys.clone().find(alike))
}

pub fn column<'a>(fields: &'a Fields, name: &str) -> Option<&'a Value> {
    fields.get(column_key(fields.keys(), name)?)
}

/// A number, also where a CSV file has made it a string.
pub fn as_number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|number| number.is_finite())
}
