"""DPO and distillation from values that `logprobs` has computed. Needs the extra `tokenmill[trl]`."""

import json
import os
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import transformers
import trl

import tokenmill
from tokenmill import UsageError
from tokenmill._data import Data
from tokenmill._distillation import DistillationCollator, distillation_loss
from tokenmill._run import run
from tokenmill.options import Path

__all__ = ["DPOTrainer", "DistillationCollator", "distillation_loss", "preference_dataset"]

COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")
ID_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
# A checksum of how the scoring tokenizer spells a few of a row's ids, by which the trainer knows another vocabulary.
VOCABULARY_COLUMN = "vocabulary_checksum"
CHECKSUM_TOKENS = 8
CHECKED_ROWS = 100
READING_OPTIONS = ("config", "revision", "layout", "column", "role", "max_row_bytes")


def preference_dataset(
    data: Data,
    logprobs: tokenmill.Result | Path,
    *,
    tokenizer: Path | Any = None,
    chat_template: Path | None = None,
    **keywords: Any,
) -> Any:
    """The pairs of `data` in TRL's layout, each with its reference values and the very ids that were scored.

    `logprobs` is the result of that job, in memory or as a Parquet file. `data` is read and tokenized as it was then.
    `tokenizer` and `chat_template` say where those are, if they have moved. If `logprobs` had a loaded tokenizer,
    `tokenizer` may be that one. `keywords` go to `convert`.
    """
    if hasattr(tokenizer, "save_pretrained"):
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            return preference_dataset(data, logprobs, tokenizer=folder, chat_template=chat_template, **keywords)
    values, meta_json = _values_and_meta(logprobs)
    meta = json.loads(meta_json)
    if not set(COLUMNS) <= set(values.column_names):
        raise UsageError("the reference values must come from `logprobs` on preference pairs")
    if not values.num_rows:
        raise UsageError("there are no reference values, since `logprobs` dropped every pair")
    system = meta["settings"]["text"]["system"]
    if keywords.setdefault("system", system) != system:
        raise UsageError(f"the reference values were made with the system prompt {system!r}")
    names = meta["model"]
    if not tokenizer and os.path.isabs(names["tokenizer"]) and not os.path.exists(names["tokenizer"]):
        raise UsageError(f"the tokenizer is no longer in {names['tokenizer']}. Pass it, or its folder, as `tokenizer`")
    if isinstance(data, Iterator):
        data = list(data)

    reading = _reading_options(meta["input"]) | keywords
    places = {"tokenizer": tokenizer, "chat_template": chat_template, "meta": meta_json}
    source = {name: reading[name] for name in (*READING_OPTIONS, "progress", "threads") if name in reading}
    split = (reading.get("split") or "").partition("[")[0] or None
    ids = run(
        "scored_pairs", data, None, source | places | {"split": split, "indices": values["row"].to_pylist()}
    ).table

    pairs = tokenmill.convert(data, **reading).table
    positions = pc.index_in(values["row"], pairs["row"])
    if positions.null_count:
        raise UsageError("the reference values are for rows that `data` does not have")
    pairs = pairs.take(positions)
    own_names = {*ID_COLUMNS, *COLUMNS, VOCABULARY_COLUMN}
    pairs = pairs.rename_columns([f"source_{name}" if name in own_names else name for name in pairs.column_names])
    for name in ID_COLUMNS:
        pairs = pairs.append_column(name, ids[name])
    for name in COLUMNS:
        pairs = pairs.append_column(name, values[name])

    revision = None if tokenizer else names["tokenizer_revision"]
    vocabulary = transformers.TokenizersBackend.from_pretrained(tokenizer or names["tokenizer"], revision=revision)
    openings = pc.list_slice(ids["chosen_ids"], 0, CHECKSUM_TOKENS).to_pylist()
    checksums = pa.array([_checksum(vocabulary, opening) for opening in openings], pa.int64())
    return datasets.Dataset(pairs.append_column(VOCABULARY_COLUMN, checksums))


def _values_and_meta(logprobs: tokenmill.Result | Path) -> tuple[pa.Table, str]:
    if isinstance(logprobs, tokenmill.Result) and not logprobs.path:
        return logprobs.table, logprobs._meta or "{}"
    path = logprobs._own_file() if isinstance(logprobs, tokenmill.Result) else logprobs
    if not str(path).lower().endswith(".parquet"):
        raise UsageError(f"{path} is not a Parquet file. Give `logprobs` such an `out`, or none")
    try:
        with open(f"{path}.meta.json", encoding="utf-8") as meta:
            return pq.read_table(path), meta.read()
    except FileNotFoundError as missing:
        raise UsageError(f"{missing.filename} is missing, and it says which tokens were scored") from None


def _reading_options(recorded: dict[str, Any]) -> dict[str, Any]:
    options = {name: recorded.get(name) for name in (*READING_OPTIONS, "split", "skip_bad_rows")}
    return options | {name: dict(options[name] or ()) for name in ("column", "role")}


def _checksum(tokenizer: Any, ids: Sequence[int]) -> int:
    return zlib.crc32(json.dumps(tokenizer.convert_ids_to_tokens(ids[:CHECKSUM_TOKENS])).encode())


class DPOTrainer(trl.DPOTrainer):  # type: ignore[misc]
    """TRL's trainer, which takes the ids and the reference values from its datasets, and has no reference model."""

    def __init__(self, model: Any, args: Any, **keywords: Any) -> None:
        if args.ld_alpha not in (None, 1):
            raise UsageError("`ld_alpha` weighs a response's tokens, and the reference values are their plain sum")
        if args.sync_ref_model or keywords.get("ref_model") is not None:
            raise UsageError("the reference values are stored, so `ref_model` and `sync_ref_model` would do nothing")
        args.precompute_ref_log_probs = True
        super().__init__(model=model, args=args, **keywords)

    def evaluate(self, eval_dataset: Any = None, *more: Any, **keywords: Any) -> Any:
        """TRL refuses a new dataset once training has begun, since it could no longer compute the reference values."""
        if not isinstance(eval_dataset, str | dict | None):
            eval_dataset = self._prepare_dataset(eval_dataset, self.processing_class, self.args, "eval")
        # That of transformers, which comes back here for each dataset of a dictionary.
        return super(trl.DPOTrainer, self).evaluate(eval_dataset, *more, **keywords)

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        """TRL would tokenize the texts again, with a tokenizer and a template that may give other ids."""
        if not isinstance(dataset, datasets.Dataset):
            raise UsageError(f"the {dataset_name} dataset must be a `Dataset`, as `preference_dataset` gives it")
        lacking = {*COLUMNS, *ID_COLUMNS, VOCABULARY_COLUMN} - set(dataset.column_names or ())
        if lacking:
            raise UsageError(
                f"the {dataset_name} dataset lacks {sorted(lacking)}. Make it with `tokenmill.trl.preference_dataset`"
            )
        tokenizer = getattr(processing_class, "tokenizer", processing_class)
        for row in dataset.with_format(None).take(min(CHECKED_ROWS, len(dataset))):
            # `select` may have swapped the sides since.
            if row[VOCABULARY_COLUMN] not in (_checksum(tokenizer, row[side]) for side in ID_COLUMNS[1:]):
                raise UsageError("the reference values are for the ids of another tokenizer than the trainer's")

        ids = dataset.with_format("arrow")
        prompt, chosen, rejected = (pc.list_value_length(ids[name]) for name in ID_COLUMNS)
        longest = pc.max(pc.add(prompt, pc.max_element_wise(chosen, rejected))).as_py() or 0
        if args.max_length and longest > args.max_length:
            raise UsageError(
                f"the trainer would cut a pair at {args.max_length} tokens, but its reference values cover it all. "
                f"Run `logprobs` with `--max-length {args.max_length}`, which drops those, or set `max_length=None`"
            )
        return dataset

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        return dataset
