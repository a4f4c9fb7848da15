//! A row as its source yields it. Splitting a file is serial, so parsing is left to whichever thread takes the row.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use serde_json::{Map, Value};
use tokenmill_record::{Fault, json};

use super::{cells, parquet_json};
use crate::fields::{Fields, digest, parse_json};
use crate::layout::{is_text_column, looks_like_messages};
use crate::{Cell, Place, python_json};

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

    /// About how much memory some of its [`Row::cells`] hold. Those of a table share the whole row.
    pub fn bytes_held_by(&self, cells: &[(String, Cell)]) -> usize {
        fn of_value(value: &Value) -> usize {
            let within = match value {
                Value::String(text) => text.len(),
                Value::Array(items) => items.iter().map(of_value).sum(),
                Value::Object(fields) => fields.iter().map(|(key, value)| key.len() + of_value(value)).sum(),
                _ => 0,
            };
            size_of::<Value>() + within
        }
        let of_cell = |(_, cell): &(String, Cell)| match cell {
            Cell::Json(value) => of_value(value),
            Cell::Literal(text) => text.len(),
            Cell::Arrow { .. } => self.bytes() / cells.len(),
        };
        cells.iter().map(of_cell).sum()
    }

    pub(crate) fn schema(&self) -> Option<SchemaRef> {
        if let Content::Table { batch, .. } = &self.content { Some(batch.schema()) } else { None }
    }

    pub fn parse(&self) -> Result<Fields, Fault> {
        match &self.content {
            Content::Json(bytes) => match parse_row(utf8(bytes)?)? {
                Value::Object(fields) => Ok(fields),
                list if looks_like_messages(&list) => Ok(Map::from_iter([("messages".into(), list)])),
                other => Err(Fault::expected("an object with a key for each column", &other)),
            },
            Content::Text(bytes) => Ok(Map::from_iter([("text".into(), utf8(bytes)?.into())])),
            Content::Cells { header, cells } => {
                let field = |(name, cell): (&String, &Vec<u8>)| {
                    Ok((name.clone(), messages_or_text(name, utf8(cell).map_err(|fault| fault.within(name))?)))
                };
                header.iter().zip(cells).map(field).collect()
            }
            Content::Table { batch, row, .. } => Ok(parquet_json::parsed(cells::row_fields(batch, *row)?, batch, *row)),
            Content::Broken(fault) => Err(fault.clone()),
        }
    }

    /// What results know it by. `fields` are its own, or some of them.
    pub fn digest(&self, fields: &Fields) -> u64 {
        match &self.content {
            Content::Table { batch, row, .. } => digest(self.index, &parquet_json::unparsed(fields, batch, *row)),
            _ => digest(self.index, fields),
        }
    }

    /// The values of the wanted columns, exactly as the source has them. `fields` are the row's own.
    pub fn cells(&self, fields: &Fields, is_wanted: impl Fn(&str) -> bool) -> Vec<(String, Cell)> {
        if let Content::Table { batch, row, .. } = &self.content {
            let wanted = batch.schema_ref().fields().iter().enumerate().filter(|(_, field)| is_wanted(field.name()));
            let is_parsed = |name: &str| parquet_json::marked_cells(batch, *row).any(|(marked, _)| marked == name);
            let cell = |column, name: &str| {
                if is_parsed(name)
                    && let Some(value) = fields.get(name)
                {
                    return Cell::Json(value.clone());
                }
                Cell::Arrow { batch: batch.clone(), column, row: *row }
            };
            return wanted.map(|(column, field)| (field.name().clone(), cell(column, field.name()))).collect();
        }
        let wanted = fields.iter().filter(|(name, _)| is_wanted(name));
        let mut changed = HashMap::new();
        if let Content::Json(row) = &self.content
            && wanted.clone().any(|(_, value)| python_json::may_have_changed(value, row))
        {
            changed = python_json::changed_columns(str::from_utf8(row).unwrap_or_default());
        }
        let cell = |name: &String, value: &Value| match changed.get(name) {
            Some(&text) => Cell::Literal(text.into()),
            None => Cell::Json(value.clone()),
        };
        wanted.map(|(name, value)| (name.clone(), cell(name, value))).collect()
    }
}

fn parse_row(text: &str) -> Result<Value, Fault> {
    parse_json(text).or_else(|fault| python_json::parse(text).map(Value::Object).ok_or(fault))
}

/// A cell is a string, unless it is messages in JSON, which is how a CSV file holds them.
pub(super) fn messages_or_text(column: &str, cell: &str) -> Value {
    if cell.starts_with(['[', '{'])
        && !is_text_column(column)
        && let Ok(value) = json::parse(cell)
        && looks_like_messages(&value)
    {
        return value;
    }
    cell.into()
}

fn utf8(bytes: &[u8]) -> Result<&str, Fault> {
    simdutf8::compat::from_utf8(bytes).map_err(|error| {
        let at = error.valid_up_to();
        Fault::new(format!("invalid UTF-8 at byte {} (0x{:02x}); save the file as UTF-8", at + 1, bytes[at]))
    })
}
