"""Columns that Ray has pickled, as it does with nested values after a `map_batches` in NumPy's format."""

import io
import pickle
from typing import Any

import pandas as pd
import pyarrow as pa

from tokenmill._pandas import to_arrow

EXTENSION = "ray.data.arrow_pickled_object"
# Lists, dicts, strings and numbers need no name. These make NumPy's arrays and scalars.
ALLOWED_NAMES = {"ndarray", "dtype", "_reconstruct", "_frombuffer", "scalar"}
ALLOWED_MODULES = {
    "numpy",
    *(f"numpy.{core}.{part}" for core in ("core", "_core") for part in ("multiarray", "numeric")),
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module not in ALLOWED_MODULES or name not in ALLOWED_NAMES:
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return super().find_class(module, name)


def unpickled(table: pa.Table) -> pa.Table:
    """A column of other objects stays as it is, since a job may not need it."""
    for position, field in enumerate(table.schema):
        if getattr(field.type, "extension_name", None) != EXTENSION:
            continue
        pickles = table.column(position).cast(field.type.storage_type).to_pylist()
        try:
            values = [pickled and _DataUnpickler(io.BytesIO(pickled)).load() for pickled in pickles]
            decoded = to_arrow(pd.Series(values, dtype=object).to_frame(field.name))
        except (pickle.UnpicklingError, pa.ArrowException):
            continue
        table = table.set_column(position, decoded.field(0), decoded.column(0))
    return table
