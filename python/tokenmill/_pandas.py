"""Frames of Python objects, to Arrow and back, with tools and their calls unchanged."""

import json
from datetime import date, datetime
from typing import Any

import pandas as pd
import pyarrow as pa

EXTENSION_KEY = b"ARROW:extension:name"
JSON_EXTENSION = "arrow.json"
# A template writes these objects as they stand: a call's arguments, and a tool's schema.
TOOL_FIELDS = {"arguments", "args", "input", "parameters", "input_schema", "inputSchema"}
TEMPLATE_ARGUMENTS = "chat_template_kwargs"
ROWS_TRIED = 256


def to_arrow(frame: pd.DataFrame) -> pa.Table:
    frame = frame.copy(deep=False)
    json_columns = []
    for position, (_, column) in enumerate(frame.items()):
        if column.dtype == object and _needs_json(column) and (texts := _json_texts(column)):
            frame.isetitem(position, texts)
            json_columns.append(position)
    has_own_index = any(name and name not in frame.columns for name in frame.index.names)
    table = pa.Table.from_pandas(frame, preserve_index=has_own_index)
    for position in json_columns:
        field = table.field(position).with_metadata({EXTENSION_KEY: JSON_EXTENSION})
        table = table.set_column(position, field, table.column(position))
    return table


def to_pandas(table: pa.Table) -> pd.DataFrame:
    """Arrow's own conversion leaves JSON as text, such as a tool's `parameters`, and rounds integers beside a null."""
    frame = table.to_pandas(integer_object_nulls=True)
    for position, field in enumerate(table.schema):
        if _holds_json(field):
            values = [_parsed(value, field) for value in table.column(position).to_pylist()]
            frame.isetitem(position, pd.Series(values, frame.index, dtype=object))
        elif pa.types.is_integer(field.type) and table.column(position).null_count:
            nullable = str(field.type).replace("uint", "UInt").replace("int", "Int")
            frame.isetitem(position, frame.iloc[:, position].astype(nullable))
    return frame


def _needs_json(column: pd.Series) -> bool:
    """Parts are tried first, since a struct of all the rows' keys can take memory that is quadratic in the rows."""
    parts = (column.iloc[start : start + ROWS_TRIED] for start in range(0, len(column), ROWS_TRIED))
    has_unfit_part = len(column) > ROWS_TRIED and any(map(_is_unfit_for_arrow, parts))
    return has_unfit_part or _is_unfit_for_arrow(column)


def _is_unfit_for_arrow(column: pd.Series) -> bool:
    try:
        array = pa.array(column)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return True
    # Arrow takes the kind of the first time for all, and so drops a later one's hour or zone.
    if pa.types.is_temporal(array.type):
        kinds = {(isinstance(time, datetime), getattr(time, "tzinfo", None) is None) for time in column.dropna()}
        return len(kinds) > 1
    # Arrow gives each dict the keys of all, in one order, and makes 5 a float beside 2.5.
    is_rendered = _holds_tools(array.type) or str(column.name).lower() == TEMPLATE_ARGUMENTS
    return is_rendered and _json_texts(pd.Series(array.to_pylist())) != _json_texts(column)


def _json_texts(column: pd.Series) -> list[str | None] | None:
    """It is None if a value has no form in JSON."""
    encoder = json.JSONEncoder(allow_nan=False, default=_plain)
    try:
        return [
            None if is_null else encoder.encode(value) for value, is_null in zip(column, column.isna(), strict=True)
        ]
    except (AttributeError, TypeError, ValueError):
        return None


def _plain(value: Any) -> Any:
    return value.isoformat() if isinstance(value, date) else value.tolist()


def _children(kind: pa.DataType) -> list[pa.Field]:
    return [kind.field(index) for index in range(kind.num_fields)]


def _holds_tools(kind: pa.DataType) -> bool:
    fields = _children(kind)
    has_own = any(field.name in TOOL_FIELDS and pa.types.is_struct(field.type) for field in fields)
    return has_own or any(_holds_tools(field.type) for field in fields)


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
