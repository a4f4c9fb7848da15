"""From the rows that people hold to those that a job reads."""

import glob
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from tokenmill import options
from tokenmill._errors import UsageError
from tokenmill._result import Result


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Data = options.Path | Sequence[options.Path] | ArrowStream | Mapping[str, Sequence[Any]] | Iterable[Any]
"""Paths, a Hub id, a `datasets.Dataset`, an Arrow, pandas or Polars table or column, a dict of lists, or dicts."""


def source(data: Any) -> tuple[list[str], Any]:
    """The names to read, and the rows that stand in for them: JSON Lines, or Arrow batches."""
    if isinstance(data, Result) and data._file:
        data = data._own_file()
    if is_path(data):
        return [os.fspath(data)], None
    if isinstance(data, list | tuple) and data and is_path(data[0]):
        if _is_prose(data[0]):
            raise UsageError(
                f"there is no file {data[0][:40]!r}. Strings are paths, so pass texts as {{'text': [...]}}"
            )
        return [os.fspath(path) for path in data], None
    if hasattr(data, "collect_schema") and hasattr(data, "collect"):
        data = data.collect()
    if isinstance(data, Mapping):
        data = _rows_of_columns(data)
    elif hasattr(data, "with_format") and hasattr(data, "__len__"):
        from tokenmill._slices import table_of

        # A transform is applied only as the rows are read.
        data = iter(data) if data.format["type"] == "custom" else table_of(data)
    elif hasattr(data, "with_format") and getattr(data, "features", None):
        data = _typed_if_exact(list(data), data.features.arrow_schema)
    elif _is_datasets_column(data) or hasattr(data, "__array_interface__"):
        data = map(_row_of_value, data)
    elif _is_column(data):
        data = map(_row_of_value, data.to_pylist() if hasattr(data, "to_pylist") else data.to_list())
    if hasattr(data, "__arrow_c_stream__"):
        return ["the table"], _batches(data)
    if not isinstance(data, Iterable):
        raise UsageError(f"expected paths, a table or rows, and got a {type(data).__name__}")
    return ["the list of rows"], "\n".join(_json_line(index, row) for index, row in enumerate(data)).encode()


def saved(data: Any, stem: Path) -> list[str]:
    """The data's own paths, or else that of a file to which it is written."""
    names, rows = source(data)
    if rows is None:
        return names
    if isinstance(rows, bytes):
        stem.with_suffix(".jsonl").write_bytes(rows)
        return [str(stem.with_suffix(".jsonl"))]
    if not rows:
        raise UsageError("the table has no rows")
    import pyarrow as pa

    with pa.ipc.new_stream(str(stem.with_suffix(".arrow")), rows[0].schema) as writer:
        writer.write_table(pa.Table.from_batches(rows))
    return [str(stem.with_suffix(".arrow"))]


def each_dataset(data: Any) -> list[Any]:
    """A list of datasets as it is, and one dataset as a list of it."""
    is_one_row = isinstance(data, list | tuple) and data and isinstance(data[0], Mapping) and not _is_columns(data[0])
    return list(data) if isinstance(data, list | tuple) and not is_one_row else [data]


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def to_json(value: Any) -> str:
    def plain(other: Any) -> Any:
        if hasattr(other, "tolist"):
            return other.tolist()
        if isinstance(other, Mapping):
            return dict(other)
        if type(other).__name__ in ("NAType", "NaTType"):
            return None
        raise UsageError(f"a {type(other).__name__} cannot be written as JSON. Pass an Arrow table, or convert it")

    return json.dumps(value, default=plain)


def _json_line(index: int, row: Any) -> str:
    is_series = hasattr(row, "tolist")
    if hasattr(row, "__arrow_c_stream__") and not is_series:
        remedy = "Join the tables into one, or call `with_format(None)` on a dataset that yields them"
        raise UsageError(f"row {index} is a {type(row).__name__}. {remedy}")
    try:
        return to_json(row)
    except UsageError as error:
        names = [name for name, value in row.items() if not _is_json(value)] if isinstance(row, Mapping) else []
        column = f", column `{names[0]}`" if names else ""
        raise UsageError(f"row {index}{column}: {error}") from None


def _is_json(value: Any) -> bool:
    try:
        to_json(value)
    except UsageError:
        return False
    return True


def _typed_if_exact(rows: list[Any], schema: Any) -> Any:
    """A `datasets.IterableDataset` has types and class names, but a `map` can leave it rows that do not fit them."""
    import pyarrow as pa

    # The stream has decoded such values.
    if "extension<" in str(pa.struct(schema)):
        return rows
    try:
        table = pa.Table.from_pylist(rows, schema)
        found = table.to_pylist()
        # A NaN equals nothing.
        return table if found == rows or repr(found) == repr(rows) else rows
    except (pa.ArrowException, ArithmeticError, RuntimeError, TypeError, ValueError):
        return rows


def _is_prose(name: object) -> bool:
    if not isinstance(name, str) or os.path.exists(name):
        return False
    return " " in name and "/" not in name and not glob.glob(name)


def _batches(table: Any) -> Any:
    import pyarrow as pa

    from tokenmill._slices import batches_of

    try:
        if hasattr(table, "reset_index"):
            from tokenmill._pandas import to_arrow

            table = to_arrow(table)
        return batches_of(pa.table(table))
    except pa.ArrowException as error:
        raise UsageError(f"the table cannot be converted to Arrow: {'. '.join(map(str, error.args))}") from None


def _is_column(value: object) -> bool:
    is_series = hasattr(value, "to_list") and hasattr(value, "dtype")
    return is_series or (hasattr(value, "to_pylist") and hasattr(value, "type"))


def _is_datasets_column(value: object) -> bool:
    return type(value).__module__.startswith("datasets.") and hasattr(value, "column_name")


def _is_list_like(value: object) -> bool:
    return isinstance(value, list | tuple) or hasattr(value, "dtype") or _is_datasets_column(value)


def _is_columns(mapping: Mapping[Any, Any]) -> bool:
    """A row such as `{"messages": [...]}` is a mapping of lists too, but those hold messages."""
    if not all(map(_is_list_like, mapping.values())):
        return False
    firsts = [next(iter(value), None) for value in mapping.values()]
    return not any(isinstance(first, Mapping) and ("role" in first or "from" in first) for first in firsts)


def _rows_of_columns(columns: Mapping[Any, Any]) -> list[dict[str, Any]]:
    keys = list(columns)[:5]
    if any(hasattr(value, "features") and not _is_datasets_column(value) for value in columns.values()):
        raise UsageError(f"expected rows, and got the splits {keys}. Pass one of them")
    if not _is_columns(columns):
        raise UsageError(f"expected a list for each of the columns {keys}. If this is one row, put it in a list")
    lists = [values.to_list() if _is_column(values) else list(values) for values in columns.values()]
    lengths = dict(zip(columns, map(len, lists), strict=True))
    if len(set(lengths.values())) > 1:
        raise UsageError(f"the columns differ in length: {lengths}")
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def _row_of_value(value: Any) -> Any:
    """A column holds whole rows, conversations or documents."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return value
    return {"messages": value} if isinstance(value, list) else {"text": value}
