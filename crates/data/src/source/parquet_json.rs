//! Columns that only Parquet's own schema calls JSON, as DuckDB and fastparquet write them.

use std::borrow::Cow;
use std::collections::HashSet;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use parquet::basic::ConvertedType;
use parquet::schema::types::SchemaDescriptor;

use super::cells::{self, is_json, json_metadata};
use crate::Fields;

/// With a column's name after it, this is the key that marks such a column in a schema's metadata.
const MARK: &str = "tokenmill:parquet-json:";

/// Gives them Arrow's JSON type. The library's own feature for that would also change the files that are written.
pub(super) fn with_json_columns(schema: &Schema, stored: &SchemaDescriptor) -> Schema {
    let columns = stored.root_schema().get_fields().iter().map(|column| column.get_basic_info());
    let json_columns = columns.filter(|column| column.converted_type() == ConvertedType::JSON);
    let json_names: HashSet<&str> = json_columns.map(|column| column.name()).collect();
    let mut metadata = schema.metadata().clone();
    let mut fields = Vec::new();
    for field in schema.fields() {
        let mut field = field.as_ref().clone();
        if json_names.contains(field.name().as_str()) && field.data_type().is_string() && !is_json(&field) {
            metadata.insert(format!("{MARK}{}", field.name()), String::new());
            field.set_metadata(json_metadata());
        }
        fields.push(field);
    }
    Schema::new_with_metadata(fields, metadata)
}

/// A row's fields with those columns as text, by which the first release's results know their rows.
pub(super) fn unparsed<'a>(fields: &'a Fields, batch: &RecordBatch, row: usize) -> Cow<'a, Fields> {
    let mut fields = Cow::Borrowed(fields);
    for name in batch.schema_ref().metadata().keys().filter_map(|key| key.strip_prefix(MARK)) {
        if let Some(column) = batch.column_by_name(name)
            && column.is_valid(row)
            && fields.contains_key(name)
        {
            fields.to_mut()[name] = cells::text(column, row).into();
        }
    }
    fields
}
