"""DPO from reference values that `logprobs` has computed. Needs the extra `tokenmill[trl]`."""

from typing import Any

import datasets
import pyarrow.compute as pc
import pyarrow.parquet as pq
import trl

import tokenmill
from tokenmill import UsageError
from tokenmill._run import Data

COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")


def preference_dataset(data: Data, logprobs: tokenmill.Result | tokenmill.options.Path, **keywords: Any) -> Any:
    """The pairs of `data` in TRL's layout, each with its reference values. `keywords` go to `convert`.

    `logprobs` is the result of that job, in memory or as a Parquet file.
    """
    if isinstance(logprobs, tokenmill.Result) and not logprobs.path:
        values = logprobs.table
    else:
        # `select` refuses values that came from another input.
        tokenmill.select(data, logprobs, by=COLUMNS[0], highest=1, progress=False)
        values = pq.read_table(getattr(logprobs, "path", logprobs))
    pairs = tokenmill.convert(data, **keywords).table
    positions = pc.index_in(values["row"], pairs["row"])
    if positions.null_count:
        raise UsageError("the reference values are for rows that `data` does not have")
    pairs = pairs.take(positions)
    for name in COLUMNS:
        pairs = pairs.append_column(name, values[name])
    return datasets.Dataset(pairs)


class DPOTrainer(trl.DPOTrainer):  # type: ignore[misc]
    """TRL's trainer, which here takes the reference values from its datasets and loads no reference model."""

    def __init__(self, model: Any, args: Any, **keywords: Any) -> None:
        args.precompute_ref_log_probs = True
        super().__init__(model=model, args=args, **keywords)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        if not set(COLUMNS) <= set(dataset.column_names):
            raise UsageError(f"the {name} dataset lacks {COLUMNS}. Make it with `tokenmill.trl.preference_dataset`")
        limit = self.args.max_length
        for row in dataset.select_columns(["prompt_ids", "chosen_ids", "rejected_ids"]) if limit else ():
            if len(row["prompt_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"])) > limit:
                raise UsageError(
                    f"the trainer would cut a pair at {limit} tokens, and its reference values are for all of it. "
                    f"Run `logprobs` with `--max-length {limit}`, which drops such pairs, or set `max_length=None`"
                )
        return dataset
