//! A layout's columns that only Parquet's own schema calls JSON, as DuckDB and fastparquet write them.
//!
//! Their strings and messages are parsed. Any other JSON may be what the model is to write, so it stays text.

use std::borrow::Cow;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use parquet::basic::ConvertedType;
use parquet::schema::types::SchemaDescriptor;
use serde_json::Value;
use tokenmill_record::json;

use super::cells::{self, is_json};
use super::row::messages_or_text;
use crate::{Fields, is_layout_column};

/// With a column's name after it, this is the key that marks such a column in a schema's metadata.
const MARK: &str = "tokenmill:parquet-json:";

/// `mapped` has the columns that the user has named.
pub(super) fn mark(schema: &mut Schema, stored: &SchemaDescriptor, mapped: &[String]) {
    for column in stored.root_schema().get_fields() {
        let name = column.name();
        let holds_json = column.get_basic_info().converted_type() == ConvertedType::JSON;
        let is_of_a_layout = || is_layout_column(name) || mapped.iter().any(|mapped| mapped.eq_ignore_ascii_case(name));
        let is_read_as_text = || schema.field_with_name(name).is_ok_and(|field| !is_json(field));
        if holds_json && is_of_a_layout() && is_read_as_text() {
            schema.metadata.insert(format!("{MARK}{name}"), String::new());
        }
    }
}

/// The name and the text of each of a row's marked cells.
pub(super) fn marked_cells(batch: &RecordBatch, row: usize) -> impl Iterator<Item = (&str, &str)> {
    batch.schema_ref().metadata().keys().filter_map(move |key| {
        let name = key.strip_prefix(MARK)?;
        let column = batch.column_by_name(name)?;
        if column.is_null(row) { None } else { Some((name, cells::text(column, row)?)) }
    })
}

pub(super) fn parsed(mut fields: Fields, batch: &RecordBatch, row: usize) -> Fields {
    for (name, text) in marked_cells(batch, row) {
        fields[name] = match json::parse(text) {
            Ok(value @ (Value::String(_) | Value::Null)) => value,
            _ => messages_or_text(name, text),
        };
    }
    fields
}

/// The first release's results know their rows by the text.
pub(super) fn unparsed<'a>(fields: &'a Fields, batch: &RecordBatch, row: usize) -> Cow<'a, Fields> {
    let mut fields = Cow::Borrowed(fields);
    for (name, text) in marked_cells(batch, row) {
        if fields.contains_key(name) {
            fields.to_mut()[name] = text.into();
        }
    }
    fields
}
