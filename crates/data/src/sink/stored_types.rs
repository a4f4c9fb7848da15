//! What stands in for a type that a format or its readers do not have.

use arrow_array::RecordBatch;
use arrow_schema::extension::{EXTENSION_TYPE_METADATA_KEY, EXTENSION_TYPE_NAME_KEY};
use arrow_schema::{DataType, Field, FieldRef, Fields, Schema, SchemaRef, TimeUnit};

use super::batch::cast_to;
use crate::source::cells::is_json;
use crate::{Error, Result};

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

/// The writer lists a dictionary's values as it meets them, so they have no order.
pub(super) fn for_parquet(schema: &Schema) -> SchemaRef {
    replace_all(schema, |field| {
        let data_type = parquet_type(field.data_type());
        field.with_dict_is_ordered(false).with_data_type(data_type)
    })
}

fn parquet_type(data_type: &DataType) -> DataType {
    match data_type {
        // Parquet has no unit of seconds, and counts dates in days. pyarrow would read these as integers.
        DataType::Timestamp(TimeUnit::Second, zone) => DataType::Timestamp(TimeUnit::Millisecond, zone.clone()),
        DataType::Time32(TimeUnit::Second) => DataType::Time32(TimeUnit::Millisecond),
        DataType::Date64 => DataType::Date32,
        // A row group joins the dictionaries of many batches.
        DataType::Dictionary(keys, values) => {
            let keys = if has_narrow_keys(data_type) { DataType::Int32.into() } else { keys.clone() };
            DataType::Dictionary(keys, parquet_type(values).into())
        }
        other => other.clone(),
    }
}

/// As pandas makes them for its categories.
pub(super) fn has_narrow_keys(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Dictionary(keys, _) if keys.primitive_width() < Some(4))
}

/// Version 0.1 had no stand-ins and wrote any text as plain strings, so its shards may differ from later ones in that.
pub fn with_stand_ins_of(schema: &SchemaRef, batch: RecordBatch) -> Result<RecordBatch> {
    let plain = |field| match without_dictionaries(field) {
        text if text.data_type().is_string() => text.with_data_type(DataType::Utf8),
        other => other,
    };
    let plain_fields = |schema| replace_all(&for_parquet(schema), plain).fields().clone();
    if plain_fields(schema) != plain_fields(batch.schema_ref()) {
        return Ok(batch);
    }
    cast_to(schema, batch.columns()).map_err(|error| Error::Output(error.to_string()))
}

pub fn without_dictionaries(field: Field) -> Field {
    let plain = replace(&field.into(), |field| match field.data_type().clone() {
        DataType::Dictionary(_, values) => field.with_dict_is_ordered(false).with_data_type(*values),
        _ => field,
    });
    plain.as_ref().clone()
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
        DataType::ListView(item) => DataType::ListView(within(item)),
        DataType::LargeListView(item) => DataType::LargeListView(within(item)),
        DataType::FixedSizeList(item, size) => DataType::FixedSizeList(within(item), *size),
        DataType::Map(entry, is_sorted) => DataType::Map(within(entry), *is_sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(within).collect()),
        other => other.clone(),
    };
    stand_in(field.as_ref().clone().with_data_type(data_type)).into()
}
