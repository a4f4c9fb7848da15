"""Frames of Python objects, to Arrow and back, with each value unchanged."""

import json
from typing import Any

import pandas as pd
import pyarrow as pa

EXTENSION_KEY = b"ARROW:extension:name"
JSON_EXTENSION = "arrow.json"


def to_arrow(frame: pd.DataFrame) -> pa.Table:
    """A column whose objects Arrow cannot hold, or would change, goes as JSON."""
    frame = frame.copy(deep=False)
    json_columns = []
    for position, (_, column) in enumerate(frame.items()):
        if column.dtype == object and (texts := _json_unless_arrow_holds(column)):
            frame.isetitem(position, texts)
            json_columns.append(position)
    table = pa.Table.from_pandas(frame, preserve_index=any(frame.index.names))
    for position in json_columns:
        field = table.field(position).with_metadata({EXTENSION_KEY: JSON_EXTENSION})
        table = table.set_column(position, field, table.column(position))
    return table


def to_pandas(table: pa.Table) -> pd.DataFrame:
    """Arrow's own conversion leaves JSON as text, such as a tool's `parameters`."""
    frame = table.to_pandas()
    for position, field in enumerate(table.schema):
        if _holds_json(field):
            values = [_parsed(value, field) for value in table.column(position).to_pylist()]
            frame.isetitem(position, pd.Series(values, frame.index, dtype=object))
    return frame


def _json_unless_arrow_holds(column: pd.Series) -> list[str | None] | None:
    try:
        array = pa.array(column)
    except (pa.ArrowException, OverflowError, UnicodeError):
        array = None
    if array is not None and not _holds_structs(array.type):
        return None
    texts = _json_texts(column.where(column.notna(), None))
    # Arrow gives each dict the keys of all, in one order, and makes 5 a float beside 2.5.
    return texts if array is None or texts != _json_texts(array.to_pylist()) else None


def _json_texts(values: Any) -> list[str | None] | None:
    """It is None if a value has no form in JSON."""
    encoder = json.JSONEncoder(allow_nan=False, default=lambda array: array.tolist())
    try:
        return [None if value is None else encoder.encode(value) for value in values]
    except (AttributeError, TypeError, ValueError):
        return None


def _children(kind: pa.DataType) -> list[pa.Field]:
    return [kind.field(index) for index in range(kind.num_fields)]


def _holds_structs(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) or any(_holds_structs(child.type) for child in _children(kind))


def _is_json(field: pa.Field) -> bool:
    """Before version 19, pyarrow has no type for it."""
    name = getattr(field.type, "extension_name", None) or (field.metadata or {}).get(EXTENSION_KEY, b"").decode()
    return bool(name == JSON_EXTENSION)


def _holds_json(field: pa.Field) -> bool:
    return _is_json(field) or any(map(_holds_json, _children(field.type)))


def _parsed(value: Any, field: pa.Field) -> Any:
    if value is None:
        return None
    if _is_json(field):
        return json.loads(value)
    if pa.types.is_struct(field.type):
        # A null stands for a key that this row never had.
        return {key: _parsed(item, field.type.field(key)) for key, item in value.items() if item is not None}
    if pa.types.is_list(field.type) or pa.types.is_large_list(field.type):
        return [_parsed(item, field.type.value_field) for item in value]
    return value
