"""What a job hands back."""

from __future__ import annotations

import csv
import html
import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenmill._errors import UsageError

if TYPE_CHECKING:
    import datasets
    import pandas as pd
    import pyarrow as pa

ROWS_SHOWN = 5
CHARACTERS_SHOWN = 80


class DroppedRow(NamedTuple):
    row: int
    reason: str
    detail: str


@dataclass(repr=False)
class Result:
    """A job's rows and its account of them. Arrow's consumers take it as it is: `polars.DataFrame(result)`."""

    summary: dict[str, Any]
    """What `--json` prints."""
    _text: str = field(repr=False)
    _batches: list[pa.RecordBatch] = field(repr=False)
    _dropped: list[DroppedRow] = field(repr=False)
    _meta: str | None = field(repr=False, default=None)
    validation: Result | None = None
    """The part that a mix has held out."""
    html: str | None = None
    """The page of a report."""

    def __post_init__(self) -> None:
        # The working directory may change before the file is read.
        self._file = self.path and self.path.absolute()
        self._listing = self._file and Path(f"{self._file}.dropped.csv")
        self._written = _identity(self._file)
        self._listed = _identity(self._listing)
        # The folder of a tokenizer that was given as an object, which the metadata names.
        self._tokenizer_folder: object = None

    @property
    def path(self) -> Path | None:
        """Where the job wrote, if it was given `out`."""
        return Path(self.summary["output"]) if self.summary["output"] else None

    @cached_property
    def table(self) -> pa.Table:
        """The rows, in the memory that the job wrote them to, or read from its Parquet file."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        if self._file and self._file.suffix.lower() == ".parquet":
            return pq.read_table(self._own_file())
        if not self._batches:
            in_file = f"the result is in {self.path}. Read that, or leave `out` out to get the rows in memory"
            raise UsageError(in_file if self.path else "this job makes no table")
        return pa.Table.from_batches(self._batches)

    @cached_property
    def dropped(self) -> list[DroppedRow]:
        """Each row that was read and is not in the result."""
        if not (self._listing and self._listed and self.summary["rows_dropped"]):
            return self._dropped
        if _identity(self._listing) != self._listed:
            raise UsageError(f"{self._listing} is no longer the file that this job wrote")
        with self._listing.open(newline="", encoding="utf-8") as file:
            return [DroppedRow(int(row["row"]), row["reason"], row["detail"]) for row in csv.DictReader(file)]

    def to_dataset(self) -> datasets.Dataset:
        from tokenmill._datasets import to_dataset

        return to_dataset(self.table)

    def to_pandas(self) -> pd.DataFrame:
        from tokenmill._pandas import to_pandas

        return to_pandas(self.table)

    def _own_file(self) -> Path | None:
        """A later job may have written to the same `out`."""
        if _identity(self._file) != self._written:
            raise UsageError(f"{self.path} is no longer the file that this job wrote")
        return self._file

    def _saved(self, stem: Path) -> Path:
        """Its own file, or else one to which it is written, with what would lie beside it."""
        if own_file := self._own_file():
            return own_file
        import pyarrow.parquet as pq

        path = stem.with_suffix(".parquet")
        pq.write_table(self.table, path)
        Path(f"{path}.meta.json").write_text(json.dumps(json.loads(self._meta or "{}") | {"format": "parquet"}))
        with open(f"{path}.dropped.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([DroppedRow._fields, *self.dropped])
        return path

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.table.__arrow_c_stream__(requested_schema)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        if self.html:
            return f'<iframe sandbox srcdoc="{html.escape(self.html)}" width="100%" height="800"></iframe>'
        shown = f"<pre>{html.escape(self._text)}</pre>"
        if not self._batches:
            return shown
        lines = ["".join(f"<th>{html.escape(name)}</th>" for name in self.table.column_names)]
        for row in self.table.slice(0, ROWS_SHOWN).to_pylist():
            lines.append("".join(f"<td>{html.escape(_shortened(value))}</td>" for value in row.values()))
        return shown + "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _identity(path: Path | None) -> tuple[int, int] | None:
    """What tells a file from another that takes its name."""
    if path and path.is_dir():
        # The folder itself changes when `Dataset.map` caches its rows there.
        path = path / "state.json"
    if not (path and path.exists()):
        return None
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def _shortened(value: object) -> str:
    text = str(value)
    return text if len(text) <= CHARACTERS_SHOWN else f"{text[:CHARACTERS_SHOWN]}…"
