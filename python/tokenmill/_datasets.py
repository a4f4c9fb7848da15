"""A table for `datasets`, which lacks some of Arrow's types. They get the stand-ins that a result's folder has."""

import datasets
import pyarrow as pa


def to_dataset(table: pa.Table) -> datasets.Dataset:
    schema = pa.schema(map(_with_stand_ins, table.schema), table.schema.metadata)
    return datasets.Dataset(table.cast(schema))


def _with_stand_ins(field: pa.Field) -> pa.Field:
    return field.with_type(_stand_in(field.type))


def _stand_in(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        is_known = kind.extension_name == "arrow.json" or kind.extension_name.startswith("datasets.")
        return kind if is_known else _stand_in(kind.storage_type)
    if pa.types.is_map(kind):
        return pa.list_(_stand_in(kind.field(0).type))
    if pa.types.is_struct(kind):
        return pa.struct(map(_with_stand_ins, kind))
    if pa.types.is_list(kind):
        return pa.list_(_with_stand_ins(kind.value_field))
    if pa.types.is_large_list(kind):
        return pa.large_list(_with_stand_ins(kind.value_field))
    return kind
