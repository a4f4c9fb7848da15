//! Finding and changing a schema's fields at every depth.

use arrow_schema::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};

/// `stand_in` gets each field after those within it.
pub(crate) fn replace_all(schema: &Schema, stand_in: fn(Field) -> Field) -> SchemaRef {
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

/// The field's own type, or one within it, that `is_sought`.
pub(crate) fn find_type(field: &Field, is_sought: fn(&DataType) -> bool) -> Option<DataType> {
    let alone = Schema::new(vec![field.clone()]);
    alone.flattened_fields().iter().map(|field| field.data_type()).find(|own| is_sought(own)).cloned()
}

/// It is `None` unless the type is a list.
pub(crate) fn item_type(list: &DataType) -> Option<&DataType> {
    match list {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => Some(item.data_type()),
        _ => None,
    }
}

/// The type within any nesting of lists.
pub(crate) fn leaf_type(own: &DataType) -> &DataType {
    item_type(own).map_or(own, leaf_type)
}
