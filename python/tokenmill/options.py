"""The keywords of each job. Each is the flag of its name, and `help(tokenmill.score)` explains them."""

from collections.abc import Mapping, Sequence
from datetime import date
from os import PathLike
from typing import Any, Literal, TypedDict

Path = str | PathLike[str]
ModelJob = Literal["similarity", "embed", "score", "logprobs"]
Overflow = Literal["drop", "right", "left"]


class Running(TypedDict, total=False):
    threads: int
    progress: bool


class Input(Running, total=False):
    config: str
    split: str
    revision: str
    layout: Literal["text", "chat", "completion", "instruction", "pair", "alpaca-farm", "ranked"]
    column: Mapping[str, str]
    role: Mapping[str, str]
    where: Mapping[str, object]
    indices: Path | Sequence[int]
    sample: int
    seed: int
    limit: int
    shard: str
    skip_bad_rows: bool
    max_row_bytes: int


class Output(Running, total=False):
    out: Path
    overwrite: bool


class Keep(Output, total=False):
    keep: str | Sequence[str]


class Text(TypedDict, total=False):
    model_revision: str
    tokenizer: Path
    chat_template: Path
    template_arg: Mapping[str, object]
    system: str
    bos: Literal["auto", "add", "none"]
    no_eos: bool
    date: date | str


class Model(Text, Running, total=False):
    engine: Literal["native", "transformers"]
    also: ModelJob | Sequence[ModelJob]
    model_config: Path
    dtype: Literal["auto", "f32", "bf16", "fp8", "f16"]
    device: str
    weight_memory: int | str


class Labels(Input, Text, total=False):
    train_on: Literal["assistant", "last", "all"]
    overflow: Overflow


class Similarity(Input, Model, Keep, total=False):
    max_length: int
    exclude_last_token: bool


class WholeTexts(Input, Model, Keep, total=False):
    max_length: int
    overflow: Overflow


class Logprobs(WholeTexts, total=False):
    train_on: Literal["assistant", "last", "all"]
    per_token: bool
    top_k: int
    ifd: bool
    group_by: str


class Embed(WholeTexts, total=False):
    labels: Sequence[str]
    layers: Literal["all"] | Sequence[int]
    pool: Literal["last", "mean", "none"]


class Score(WholeTexts, total=False):
    layers: Literal["last", "all"]
    group_by: str
    read_at: Literal["last", "non-pad"]
    tokens: str | Sequence[str]


class Preview(Labels, total=False):
    max_length: int


class Tokenize(Preview, Keep, total=False):
    pad: bool
    pad_token: str
    with_text: bool


class Pack(Labels, Output, total=False):
    strategy: Literal["wrapped", "bfd"]
    responses: Literal["best", "all"]
    no_pad: bool
    pad_token: str


class Select(Input, Keep, total=False):
    if_: str
    by: str
    lowest: int | str
    highest: int | str
    around: float
    count: int | str
    min: float
    max: float
    min_margin: float
    responses: Literal["pair", "best"]
    lower_is_better: bool
    drop_swapped: bool
    with_scores: bool


class Dedup(Input, Keep, total=False):
    near: float
    against: Any
    """A dataset, or a list of them."""
    against_config: str
    against_split: str


class Mix(Input, Text, Keep, total=False):
    weights: Sequence[float] | Mapping[str, float]
    rows: int
    tokens: int
    holdout: int | str


class Inspect(Input, Text, total=False):
    pass


class Convert(Input, Keep, total=False):
    system: str


class Report(Output, total=False):
    data: Any
    """The dataset that the result was made from."""


class Modules(Running, total=False):
    model_revision: str
    model_config: Path
    format: Literal["table", "kronfluence"]
