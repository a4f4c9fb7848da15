"""One function for each command. With `out` a job writes a file, and resumes; without it the result is in memory."""

from collections.abc import Sequence
from typing import Unpack

from tokenmill import options
from tokenmill._result import Result
from tokenmill._run import Data, Model, run
from tokenmill.options import Path


def similarity(data: Data, model: Path | Model, **keywords: Unpack[options.Similarity]) -> Result:
    """`ches`, `ln_ches`, `last_hidden_inner_product` and `edit_distance` for each preference pair."""
    return run("similarity", data, model, keywords)


def embed(data: Data, model: Path | Model, **keywords: Unpack[options.Embed]) -> Result:
    """`embeddings` and `prompt_embeddings`: the states at each conversation's last token and gating token."""
    return run("embed", data, model, keywords)


def score(data: Data, model: Path | Model, **keywords: Unpack[options.Score]) -> Result:
    """`scores`: a reward model's verdict on each response."""
    return run("score", data, model, keywords)


def logprobs(data: Data, model: Path | Model, **keywords: Unpack[options.Logprobs]) -> Result:
    """`logprobs` for each response, and for pairs `ref_chosen_logps` and `ref_rejected_logps`."""
    return run("logprobs", data, model, keywords)


def tokenize(data: Data, model: Path | Model, **keywords: Unpack[options.Tokenize]) -> Result:
    """`input_ids`, `attention_mask` and `labels` for each row."""
    return run("tokenize", data, model, keywords)


def pack(data: Data, model: Path | Model, seq_len: int, **keywords: Unpack[options.Pack]) -> Result:
    """Rows of `seq_len` tokens, from documents, chats, or the rows that `tokenize` wrote."""
    return run("pack", data, model, {"seq_len": seq_len, **keywords})


def select(data: Data, scores: Path | Result, **keywords: Unpack[options.Select]) -> Result:
    """The source rows that a column of the result at `scores` picks."""
    return run("select", data, None, {"scores": scores, **keywords})


def convert(data: Data, **keywords: Unpack[options.Convert]) -> Result:
    """The rows in TRL's layouts."""
    return run("convert", data, None, keywords)


def inspect(data: Data, model: Path | Model | None = None, **keywords: Unpack[options.Inspect]) -> Result:
    """The layout, counts, bad rows and duplicates, and with a model the token lengths. Print it."""
    return run("inspect", data, model, keywords)


def preview(data: Data, model: Path | Model, **keywords: Unpack[options.Preview]) -> Result:
    """A few rows as the model will see them. Print it."""
    return run("preview", data, model, keywords)


def report(result: Path | Result, **keywords: Unpack[options.Report]) -> Result:
    """Writes one HTML page about a result."""
    return run("report", result, None, keywords)


def merge(shards: Path | Sequence[Path], **keywords: Unpack[options.Output]) -> Result:
    """One result from its shards, or from the `out` that they were made with."""
    return run("merge", shards, None, keywords)


def modules(model: Path, **keywords: Unpack[options.Modules]) -> Result:
    """A checkpoint's modules and shapes, from its headers alone. Print it."""
    return run("modules", None, model, keywords)
