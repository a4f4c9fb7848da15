"""Tables that are made of many slices of one array.

For each slice that it is given, the native side checks the text of that whole array, which would take quadratic time.
Bytes, such as sound or pictures, need no such check and can be huge, so they are never copied.
"""

import mmap
import tempfile
from typing import Any

import pyarrow as pa

# A column is copied if its bytes would be checked more often than this.
MOST_CHECKS = 8
JOINED_ROWS = 1000
# Arrow's offsets have 32 bits.
MOST_JOINED_BYTES = 1 << 30


def table_of(dataset: Any) -> pa.Table:
    """A shuffled or filtered `datasets.Dataset` has a slice for each row, and may be larger than the memory."""
    dataset = dataset.with_format("arrow")
    schema = dataset.data.schema
    if dataset._indices is None or len(dataset) == 0 or any(map(_holds_bytes, schema.types)):
        return dataset[:]
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for rows in dataset.iter(JOINED_ROWS):
                writer.write_table(rows.combine_chunks() if rows.nbytes < MOST_JOINED_BYTES else rows)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()


def batches_of(table: pa.Table) -> list[pa.RecordBatch]:
    batches: list[pa.RecordBatch] = table.to_batches()

    def needs_copy(position: int) -> bool:
        column = table.column(position)
        checked_bytes = sum(batch.column(position).get_total_buffer_size() for batch in batches)
        return checked_bytes > MOST_CHECKS * column.get_total_buffer_size() and not _holds_bytes(column.type)

    are_copied = list(map(needs_copy, range(table.num_columns)))

    def copied(batch: pa.RecordBatch) -> pa.RecordBatch:
        pairs = zip(batch.columns, are_copied, strict=True)
        columns = [pa.concat_arrays([column]) if is_copied else column for column, is_copied in pairs]
        return pa.RecordBatch.from_arrays(columns, schema=batch.schema)

    return list(map(copied, batches)) if any(are_copied) else batches


def _holds_bytes(kind: pa.DataType) -> bool:
    children = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or any(map(_holds_bytes, children))
