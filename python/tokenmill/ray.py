"""The jobs as stages of Ray Data. Needs the extra `tokenmill[ray]`.

A stage gives one row for each that it takes. `row` is the row's id, and `dropped` is null, or the reason why the job's
columns are. Ray does not keep the order, so sort by `row` where it matters.
"""

import warnings
from dataclasses import dataclass
from datetime import date
from typing import Any, Unpack

import pyarrow as pa
import pyarrow.compute as pc
import ray

from tokenmill import Error, Model, UsageError, options
from tokenmill._pickled import unpickled
from tokenmill._run import MODEL_JOBS, run

# These would be applied to each batch, and not to the whole.
WHOLE_INPUT_OPTIONS = {"split", "where", "indices", "sample", "limit", "shard", "out", "overwrite"}
READING_OPTIONS = {"layout", "column", "role", "max_row_bytes"}
# As many as decide the layout in one process.
SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Workers:
    """The actors of a stage, each of which loads the model once."""

    count: int | None = None
    """By default Ray adds actors for as long as there is work and room."""
    cpus: int = 1
    gpus: int = 0
    batch_size: int = 256
    retries: int = 3
    """How often a batch is tried again after its actor has died. Then the job fails."""


def similarity(rows: Any, model: str, workers: Workers | None = None, **keywords: Unpack[options.Similarity]) -> Any:
    return _stage("similarity", rows, model, workers, dict(keywords))


def embed(rows: Any, model: str, workers: Workers | None = None, **keywords: Unpack[options.Embed]) -> Any:
    return _stage("embed", rows, model, workers, dict(keywords))


def score(rows: Any, model: str, workers: Workers | None = None, **keywords: Unpack[options.Score]) -> Any:
    return _stage("score", rows, model, workers, dict(keywords))


def logprobs(rows: Any, model: str, workers: Workers | None = None, **keywords: Unpack[options.Logprobs]) -> Any:
    return _stage("logprobs", rows, model, workers, dict(keywords))


def tokenize(rows: Any, model: str, workers: Workers | None = None, **keywords: Unpack[options.Tokenize]) -> Any:
    return _stage("tokenize", rows, model, workers, dict(keywords))


def _stage(command: str, rows: Any, model: str, workers: Workers | None, keywords: dict[str, Any]) -> Any:
    if refused := WHOLE_INPUT_OPTIONS & keywords.keys():
        raise UsageError(f"{sorted(refused)} are not for a stage. Select and write rows with Ray's own methods")
    workers = workers or Workers()
    defaults = {"date": date.today(), "threads": workers.cpus, "progress": False, "skip_bad_rows": True}
    if command in MODEL_JOBS:
        # Ray shows an actor only the cards that it has given it.
        all_cards = "auto" if keywords.get("engine") == "transformers" else "cuda:all"
        defaults["device"] = all_cards if workers.gpus else "cpu"
    rows = _with_ids(rows)
    return rows.map_batches(
        _Job,
        fn_constructor_args=(command, model, defaults | keywords | _settled(command, rows, keywords)),
        batch_format="pyarrow",
        batch_size=workers.batch_size,
        compute=ray.data.ActorPoolStrategy(size=workers.count),
        num_cpus=workers.cpus,
        num_gpus=workers.gpus,
        max_restarts=-1,
        max_task_retries=workers.retries,
    )


def _settled(command: str, rows: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """The layout and the kept columns, by the first rows. Each batch could otherwise be read in another way."""
    first = next(iter(rows.limit(SAMPLE_ROWS).iter_batches(batch_size=SAMPLE_ROWS, batch_format="pyarrow")), None)
    if first is None:
        return {}
    first = first.drop_columns(["row"])
    keep = keywords.get("keep") or []
    keep = keep.split(",") if isinstance(keep, str) else list(keep)
    settled = {"keep": keep if keep == ["all"] else [_column_name(first, name) for name in keep]}
    # `similarity` takes only pairs, also where the columns fit another layout better.
    if command != "similarity":
        reading = {name: value for name, value in keywords.items() if name in READING_OPTIONS}
        settled["layout"] = run("inspect", unpickled(first), None, reading | {"progress": False}).summary["layout"]
    return settled


def _column_name(table: pa.Table, wanted: str) -> str:
    alike: list[str] = [name for name in table.column_names if name.lower() == wanted.lower()]
    if not alike:
        warnings.warn(f"`keep`: the first rows have no column `{wanted}`. Found: {table.column_names}", stacklevel=1)
    return alike[0] if alike and wanted not in alike else wanted


def _with_ids(rows: Any) -> Any:
    """Rows that have no column `row` are numbered in their order, for which they are read once and held."""
    if "row" in rows.schema().names:
        return rows
    rows = rows.map_batches(lambda batch: batch, batch_size=None, batch_format="pyarrow")
    rows.context.execution_options.preserve_order = True
    blocks, numbered, start = rows.materialize(), [], 0
    number = ray.remote(_numbered)
    for bundle in blocks.iter_internal_ref_bundles():
        for block, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
            numbered.append(number.remote(block, start))
            start += metadata.num_rows
    return ray.data.from_arrow_refs(numbered)


def _numbered(block: pa.Table, start: int) -> pa.Table:
    return block.append_column("row", pa.array(range(start, start + len(block)), pa.int64()))


class _Job:
    def __init__(self, command: str, model: str, keywords: dict[str, Any]) -> None:
        self.command, self.model, self.keywords = command, Model(model), dict(keywords)
        self.keep = self.keywords.pop("keep", [])

    def __call__(self, batch: pa.Table) -> pa.Table:
        source = batch.drop_columns(["row"])
        try:
            result = run(self.command, unpickled(source), self.model, self.keywords)
        except Error as error:
            if layout := self.keywords.get("layout"):
                error.add_note(
                    f"Every batch is read in the layout `{layout}`. The first rows decide that, or `layout`."
                )
            raise
        positions = pc.index_in(pa.array(range(len(batch)), pa.int64()), result.table["row"])
        table = result.table.take(positions).set_column(0, "row", batch["row"])
        reasons = {row.row: _reason(row.reason, row.detail) for row in result.dropped}
        table = table.append_column("dropped", pa.array(map(reasons.get, range(len(batch))), pa.string()))
        for name in source.column_names if self.keep == ["all"] else self.keep:
            column = source[name] if name in source.column_names else pa.nulls(len(batch))
            table = table.append_column(f"source_{name}" if name in table.column_names else name, column)
        return table


def _reason(reason: str, detail: str) -> str:
    """A detail opens with the row's place in its batch, which means nothing outside it."""
    _, _, cause = detail.partition(": ")
    return f"{reason}: {cause}" if cause else reason
