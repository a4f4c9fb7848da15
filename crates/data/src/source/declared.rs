//! What a table's schema says of a column, and its values do not show.

use arrow_schema::{DataType, Schema};
use serde_json::Value;
use tokenmill_record::quoted;

/// Where `datasets` keeps what Arrow's types do not say, such as the names of a column's classes.
pub(crate) const FEATURES_KEY: &str = "huggingface";

/// The column's feature, as `datasets` has described it.
pub(crate) fn feature(schema: &Schema, column: &str) -> Option<Value> {
    let mut metadata: Value = serde_json::from_str(schema.metadata().get(FEATURES_KEY)?).ok()?;
    Some(metadata.get_mut("info")?.get_mut("features")?.get_mut(column)?.take())
}

/// A `ClassLabel` column holds indices into these. Any other has none.
pub(crate) fn class_names(schema: &Schema, column: &str) -> Vec<String> {
    let names = feature(schema, column).map(|mut feature| serde_json::from_value(feature["names"].take()));
    names.and_then(Result::ok).unwrap_or_default()
}

/// Fails if a layout would take the column's values for something that they are not.
pub(crate) fn check_readable(schema: &Schema, column: &str) -> Result<(), String> {
    if schema.field_with_name(column).is_ok_and(|field| holds_bytes(field.data_type())) {
        return Err(format!(
            "`{column}` holds bytes, and only text can be read. If they are UTF-8, cast them to strings"
        ));
    }
    let classes = class_names(schema, column);
    let is_other_number =
        |(index, name): (usize, &String)| name.parse().is_ok_and(|number: f64| number != index as f64);
    if classes.iter().enumerate().any(is_other_number) {
        let classes = quoted(&classes);
        return Err(format!("`{column}` holds the indices of its classes {classes}. Replace them with those numbers"));
    }
    Ok(())
}

fn holds_bytes(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(item) | DataType::LargeList(item) => holds_bytes(item.data_type()),
        DataType::Dictionary(_, values) => holds_bytes(values),
        other => other.is_binary(),
    }
}
