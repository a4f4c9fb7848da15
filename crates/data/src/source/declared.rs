//! What a table's schema says of a column, and its values do not show.

use arrow_array::{Array, StringArray};
use arrow_schema::{DataType, Schema};
use serde::Deserialize;
use serde_json::Value;
use tokenmill_record::quoted;

use super::cells;

/// Where `datasets` keeps what Arrow's types do not say, such as the names of a column's classes.
pub(crate) const FEATURES_KEY: &str = "huggingface";
/// The fields of a message, a part or a response that are read as text.
const TEXT_FIELDS: [&str; 7] = ["content", "value", "parts", "text", "message", "answer", "response"];

/// The column's feature, as `datasets` has described it.
pub(crate) fn feature(schema: &Schema, column: &str) -> Option<Value> {
    let mut metadata: Value = serde_json::from_str(schema.metadata().get(FEATURES_KEY)?).ok()?;
    Some(metadata.get_mut("info")?.get_mut("features")?.get_mut(column)?.take())
}

/// The names of the `ClassLabel` that a column's `fields` lead to, also within lists. Any other feature has none.
pub fn class_names<'a>(schema: &Schema, column: &str, fields: impl Iterator<Item = &'a str>) -> Vec<String> {
    fn item(feature: &Value) -> &Value {
        let of_list = if feature["_type"].is_string() { feature.get("feature") } else { feature.get(0) };
        of_list.map_or(feature, item)
    }
    let feature = feature(schema, column).unwrap_or_default();
    let inner = fields.fold(item(&feature), |outer, field| item(&outer[field]));
    Vec::deserialize(&inner["names"]).unwrap_or_default()
}

/// What the rows have where users write `text`, if that is something else: a class's index, or a time in Arrow's spelling.
pub(crate) fn stored_value(schema: &Schema, column: &str, text: &str) -> Option<Value> {
    let field = schema.field_with_name(column).ok()?;
    if !matches!(field.data_type(), DataType::Timestamp(..)) {
        let classes = class_names(schema, column, std::iter::empty());
        return Some(classes.iter().position(|class| class == text)?.into());
    }
    // Arrow takes no time that lacks its seconds.
    let times = arrow_cast::cast(&StringArray::from(vec![text, &format!("{text}:00")]), field.data_type()).ok()?;
    cells::value(field, &times, (0..times.len()).find(|&index| times.is_valid(index))?).ok()
}

/// Fails if a layout would take the values of one of the columns for something that they are not.
pub(crate) fn check_readable(schema: &Schema, columns: &[String]) -> Result<(), String> {
    columns.iter().try_for_each(|column| check_column(schema, column))
}

fn check_column(schema: &Schema, column: &str) -> Result<(), String> {
    if type_at(schema, column).is_some_and(holds_bytes) {
        return Err(format!(
            "`{column}` holds bytes, and only text can be read. If they are UTF-8, cast them to strings"
        ));
    }
    let classes = class_names(schema, column, std::iter::empty());
    let is_other_number =
        |(index, name): (usize, &String)| name.parse().is_ok_and(|number: f64| number != index as f64);
    if classes.iter().enumerate().any(is_other_number) {
        let classes = quoted(&classes);
        return Err(format!("`{column}` holds the indices of its classes {classes}. Replace them with those numbers"));
    }
    Ok(())
}

/// The type of a column, or of what a path such as `data.tries[0].turns` leads to.
fn type_at<'a>(schema: &'a Schema, path: &str) -> Option<&'a DataType> {
    if let Ok(column) = schema.field_with_name(path) {
        return Some(column.data_type());
    }
    let mut names = path.split('.').map(|step| step.split_once('[').map_or(step, |(name, _)| name));
    let column = schema.field_with_name(names.next()?).ok()?.data_type();
    names.try_fold(column, |outer, name| match item_type(outer) {
        DataType::Struct(fields) => Some(fields.find(name)?.1.data_type()),
        _ => None,
    })
}

fn holds_bytes(data_type: &DataType) -> bool {
    match item_type(data_type) {
        DataType::Struct(fields) => {
            fields.iter().any(|field| TEXT_FIELDS.contains(&field.name().as_str()) && holds_bytes(field.data_type()))
        }
        other => other.is_binary(),
    }
}

/// What lies within any lists.
fn item_type(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            item_type(item.data_type())
        }
        other => other,
    }
}
