"""One function for each command. With `out` a job writes a file, and resumes; without it the result is in memory."""

import contextlib
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

from tokenmill import options
from tokenmill._data import Data, each_dataset, is_path, saved
from tokenmill._errors import Error, UsageError
from tokenmill._keywords import documented
from tokenmill._result import Result
from tokenmill._run import Model, run
from tokenmill.options import Path

Scores = Path | Result


@documented
def similarity(data: Data, model: Path | Model, **keywords: Unpack[options.Similarity]) -> Result:
    """`ches`, `ln_ches`, `last_hidden_inner_product` and `edit_distance` for each preference pair."""
    return run("similarity", data, model, keywords)


@documented
def embed(data: Data, model: Path | Model, **keywords: Unpack[options.Embed]) -> Result:
    """`embeddings` and `prompt_embeddings`: the states at each conversation's last token and gating token."""
    return run("embed", data, model, keywords)


@documented
def score(data: Data, model: Path | Model, **keywords: Unpack[options.Score]) -> Result:
    """`scores`: a reward model's verdict on each response."""
    return run("score", data, model, keywords)


@documented
def logprobs(data: Data, model: Path | Model, **keywords: Unpack[options.Logprobs]) -> Result:
    """`logprobs` for each response, and for pairs `ref_chosen_logps` and `ref_rejected_logps`."""
    return run("logprobs", data, model, keywords)


@documented
def tokenize(data: Data, model: Path | Model, **keywords: Unpack[options.Tokenize]) -> Result:
    """`input_ids`, `attention_mask` and `labels` for each row."""
    return run("tokenize", data, model, keywords)


@documented
def pack(data: Data, model: Path | Model, seq_len: int, **keywords: Unpack[options.Pack]) -> Result:
    """Rows of `seq_len` tokens, from documents, chats, or the rows that `tokenize` wrote."""
    return run("pack", data, model, {"seq_len": seq_len, **keywords})


@documented
def select(
    data: Data,
    scores: Scores | Sequence[Scores] | Mapping[str, Scores] | None = None,
    **keywords: Unpack[options.Select],
) -> Result:
    """The source rows that scores or a condition pick. `scores` is a result, or a list or dict of them."""
    with _folder_for_rows() as folder:
        if isinstance(scores, Mapping):
            paths = (_path(each, folder, f"scores-{index}") for index, each in enumerate(scores.values()))
            given: dict[str, Any] = {"named_scores": dict(zip(scores, paths, strict=True))}
        else:
            listed = scores if isinstance(scores, list | tuple) else [] if scores is None else [scores]
            given = {"scores": [_path(each, folder, f"scores-{index}") for index, each in enumerate(listed)]}
        return run("select", data, None, given | keywords)


@documented
def dedup(data: Data, **keywords: Unpack[options.Dedup]) -> Result:
    """The rows without duplicates, and without those that overlap a test set."""
    against = keywords.get("against")
    with _folder_for_rows() as folder:
        test_sets = [] if against is None else each_dataset(against)
        paths = []
        for index, each in enumerate(test_sets):
            paths += saved(each, pathlib.Path(folder, f"against-{index}"))
        names = [_with_own_names(path, folder) for path in paths]
        return run("dedup", data, None, {**keywords, "against": paths, "against_names": names})


@documented
def mix(
    data: Sequence[Data] | Mapping[str, Data], model: Path | Model | None = None, **keywords: Unpack[options.Mix]
) -> Result:
    """Several datasets as one, by weight. `data` is a list of them, or a dict whose keys fill the column `source`.

    With a dict, `weights` may be one with the same keys. The part that is held out is the result's `validation`.
    """
    if isinstance(data, Mapping):
        named = list(data.items())
        if "weights" in keywords:
            keywords["weights"] = _in_order_of(list(data), keywords["weights"])
    else:
        named = [(each if is_path(each) else f"dataset {index}", each) for index, each in enumerate(each_dataset(data))]
    with _folder_for_rows() as folder:
        paths = [saved(each, pathlib.Path(folder, f"dataset-{index}")) for index, (_, each) in enumerate(named)]
        if not paths or any(len(own) > 1 for own in paths):
            raise UsageError("`mix` takes datasets, each of which is one path, glob, Hub id or table")
        return run("mix", sum(paths, []), model, {"names": [name for name, _ in named], **keywords})


@documented
def convert(data: Data, **keywords: Unpack[options.Convert]) -> Result:
    """The rows in TRL's layouts."""
    return run("convert", data, None, keywords)


@documented
def inspect(data: Data, model: Path | Model | None = None, **keywords: Unpack[options.Inspect]) -> Result:
    """The layout, counts, bad rows and duplicates, and with a model the token lengths. Print it."""
    return run("inspect", data, model, keywords)


@documented
def preview(data: Data, model: Path | Model, **keywords: Unpack[options.Preview]) -> Result:
    """A few rows as the model will see them. Print it."""
    return run("preview", data, model, keywords)


@documented
def report(result: Path | Result, **keywords: Unpack[options.Report]) -> Result:
    """One HTML page about a result, as `html`. A file's page lies beside it, unless `out` names another place."""
    with tempfile.TemporaryDirectory() as folder:
        given: dict[str, Any] = dict(keywords)
        if given.get("data") is not None:
            given["data"] = saved(given["data"], pathlib.Path(folder, "data"))
        page = run("report", _path(result, folder, "result"), None, given)
        assert page.path
        page.html = page.path.read_text(encoding="utf-8")
        if page.path.is_relative_to(folder):
            page.summary["output"] = None
            page._text = page._text.rpartition("\nwrote ")[0]
        return page


@documented
def merge(shards: Path | Sequence[Path | Result], **keywords: Unpack[options.Output]) -> Result:
    """One result from its shards, or from the `out` that they were made with."""
    paths = [_shard_path(shard) for shard in shards] if isinstance(shards, list | tuple) else shards
    return run("merge", paths, None, keywords)


@documented
def modules(model: Path, **keywords: Unpack[options.Modules]) -> Result:
    """A checkpoint's modules and shapes, from its headers alone. Print it."""
    return run("modules", None, model, keywords)


def _in_order_of(names: list[str], weights: Any) -> Any:
    """A Series goes by its labels, as a dict does, unless those are numbers that name no datasets."""
    labels = list(weights.keys()) if hasattr(weights, "keys") else []
    if set(labels) == set(names):
        return [weights[name] for name in names]
    if isinstance(weights, Mapping) or any(isinstance(label, str) for label in labels):
        raise UsageError(f"`weights` names {labels}, and the datasets are {names}")
    return weights


def _shard_path(shard: Path | Result) -> Path:
    if not isinstance(shard, Result):
        return shard
    file = shard._own_file()
    if not file:
        raise UsageError("only shards that were written to files can be merged. Give their jobs an `out`")
    return file


def _path(result: object, folder: str, name: str) -> str:
    if isinstance(result, Result):
        return str(result._saved(pathlib.Path(folder, name)))
    if not is_path(result):
        raise UsageError(f"expected a job's result or its path, and got a {type(result).__name__}")
    return str(result)


@contextlib.contextmanager
def _folder_for_rows() -> Iterator[str]:
    """For rows in memory that a job takes only as files. Errors name them as the caller knows them."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield folder
        except Error as error:
            raise type(error)(_with_own_names(str(error), folder)) from None


def _with_own_names(text: str, folder: str) -> str:
    """Each of the folder's files is named by the place of its rows in the call."""
    names = {"dataset": "dataset {}", "against": "dataset {} of `against`", "scores": "result {} of `scores`"}

    def own_name(found: re.Match[str]) -> str:
        name = names[found["stem"]].format(found["index"])
        return f"{name}, row {int(found['number']) - 1}" if found["number"] else name

    file = rf"(?P<stem>{'|'.join(names)})-(?P<index>\d+)\.[a-z]+(?:, (?:line|row) (?P<number>\d+))?"
    return re.sub(re.escape(folder + os.sep) + file, own_name, text)
