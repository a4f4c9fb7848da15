//! What stands in for a type that a format's readers do not have.

use arrow_schema::extension::{EXTENSION_TYPE_METADATA_KEY, EXTENSION_TYPE_NAME_KEY};
use arrow_schema::{DataType, Field, FieldRef, Fields, Schema, SchemaRef, TimeUnit};

use crate::source::cells::is_json;

/// `datasets` has no maps, and of extension types only JSON and its own. Each becomes what it is in memory.
pub(super) fn for_folder(schema: &Schema) -> SchemaRef {
    replace_all(schema, |mut field| {
        if field.extension_type_name().is_some_and(|name| !name.starts_with("datasets.")) && !is_json(&field) {
            field.metadata_mut().remove(EXTENSION_TYPE_NAME_KEY);
            field.metadata_mut().remove(EXTENSION_TYPE_METADATA_KEY);
        }
        match field.data_type().clone() {
            DataType::Map(entry, _) => field.with_data_type(DataType::List(entry)),
            _ => field,
        }
    })
}

/// Parquet has no unit of seconds, and counts dates in days. As they are, pyarrow would read these as integers.
pub(super) fn for_parquet(schema: &Schema) -> SchemaRef {
    replace_all(schema, |field| {
        let data_type = match field.data_type() {
            DataType::Timestamp(TimeUnit::Second, zone) => DataType::Timestamp(TimeUnit::Millisecond, zone.clone()),
            DataType::Time32(TimeUnit::Second) => DataType::Time32(TimeUnit::Millisecond),
            DataType::Date64 => DataType::Date32,
            _ => return field,
        };
        field.with_data_type(data_type)
    })
}

fn replace_all(schema: &Schema, stand_in: fn(Field) -> Field) -> SchemaRef {
    let fields: Fields = schema.fields().iter().map(|field| replace(field, stand_in)).collect();
    Schema::new_with_metadata(fields, schema.metadata().clone()).into()
}

fn replace(field: &FieldRef, stand_in: fn(Field) -> Field) -> FieldRef {
    let within = |child| replace(child, stand_in);
    let data_type = match field.data_type() {
        DataType::List(item) => DataType::List(within(item)),
        DataType::LargeList(item) => DataType::LargeList(within(item)),
        DataType::FixedSizeList(item, size) => DataType::FixedSizeList(within(item), *size),
        DataType::Map(entry, is_sorted) => DataType::Map(within(entry), *is_sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(within).collect()),
        DataType::Dictionary(keys, values) => {
            let values = stand_in(Field::new("", values.as_ref().clone(), true));
            DataType::Dictionary(keys.clone(), values.data_type().clone().into())
        }
        other => other.clone(),
    };
    stand_in(field.as_ref().clone().with_data_type(data_type)).into()
}
