//! Types that a format or its readers do not have. Each has a stand-in, or is refused.

use arrow_array::RecordBatch;
use arrow_schema::extension::{EXTENSION_TYPE_METADATA_KEY, EXTENSION_TYPE_NAME_KEY};
use arrow_schema::{DataType, Field, IntervalUnit, Schema, SchemaRef, TimeUnit};

use super::batch::cast_to;
use crate::nested_fields::{find_type, replace_all};
use crate::source::cells::is_json;
use crate::{Error, Result};

/// `datasets` has no maps, and of extension types only JSON and its own. Each becomes what it is in memory.
pub(super) fn for_folder(schema: &Schema) -> Result<SchemaRef> {
    use DataType::{Decimal32, Decimal64, Interval, LargeListView, ListView, RunEndEncoded, Union};
    refuse(schema, "a `datasets` folder", |own| {
        matches!(
            own,
            Decimal32(..)
                | Decimal64(..)
                | Interval(_)
                | ListView(_)
                | LargeListView(_)
                | RunEndEncoded(..)
                | Union(..)
        )
    })?;
    Ok(replace_all(schema, |mut field| {
        if field.extension_type_name().is_some_and(|name| !name.starts_with("datasets.")) && !is_json(&field) {
            field.metadata_mut().remove(EXTENSION_TYPE_NAME_KEY);
            field.metadata_mut().remove(EXTENSION_TYPE_METADATA_KEY);
        }
        match field.data_type().clone() {
            DataType::Map(entry, _) => field.with_data_type(DataType::List(entry)),
            _ => field,
        }
    }))
}

pub(super) fn for_parquet(schema: &Schema) -> Result<SchemaRef> {
    // The library would panic at a union, and names no column for the others.
    refuse(schema, "Parquet", |own| match own {
        DataType::Union(..) | DataType::Interval(IntervalUnit::MonthDayNano) => true,
        DataType::Struct(fields) => fields.is_empty(),
        _ => false,
    })?;
    Ok(replace_all(schema, in_parquet_units))
}

/// Parquet has no unit of seconds, and counts dates in days. As they are, pyarrow would read these as integers.
fn in_parquet_units(field: Field) -> Field {
    let data_type = match field.data_type() {
        DataType::Timestamp(TimeUnit::Second, zone) => DataType::Timestamp(TimeUnit::Millisecond, zone.clone()),
        DataType::Time32(TimeUnit::Second) => DataType::Time32(TimeUnit::Millisecond),
        DataType::Date64 => DataType::Date32,
        _ => return field,
    };
    field.with_data_type(data_type)
}

/// Version 0.1 had no stand-ins and wrote any text as plain strings, so its shards may differ from later ones in that.
pub fn with_stand_ins_of(schema: &SchemaRef, batch: RecordBatch) -> Result<RecordBatch> {
    let plain = |field: Field| {
        if field.data_type().is_string() { field.with_data_type(DataType::Utf8) } else { in_parquet_units(field) }
    };
    let own = batch.schema_ref();
    if own.fields() == schema.fields() || replace_all(own, plain).fields() != replace_all(schema, plain).fields() {
        return Ok(batch);
    }
    cast_to(schema, batch.columns()).map_err(|error| Error::Output(error.to_string()))
}

fn refuse(schema: &Schema, format: &str, is_lacking: fn(&DataType) -> bool) -> Result<()> {
    match schema.fields().iter().find_map(|field| Some((field.name(), find_type(field, is_lacking)?))) {
        Some((name, own)) => Err(Error::Usage(format!("`{name}` has the type {own}, which {format} cannot hold"))),
        None => Ok(()),
    }
}
