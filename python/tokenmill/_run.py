"""From keywords and rows in memory to a command line, and back to a result."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from typing import Any, Protocol, Unpack

from tokenmill import _native, options
from tokenmill._errors import UsageError
from tokenmill._result import DroppedRow, Result


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Data = options.Path | Sequence[options.Path] | ArrowStream | Iterable[Mapping[str, Any]]
"""Paths, a Hub id, a `datasets.Dataset`, an Arrow table or anything that exports one, or dicts."""

ENGINE_OPTIONS = options.Model.__optional_keys__ - options.Inspect.__optional_keys__
SWITCHES = {
    name
    for keywords in (options.Similarity, options.Tokenize, options.Pack)
    for name, kind in keywords.__annotations__.items()
    if kind is bool
}
MODEL_JOBS = ("similarity", "embed", "score", "logprobs")


class Model:
    """A model with its options. What the first job loads stays loaded for as long as this object lives."""

    def __init__(self, name: options.Path, **settings: Unpack[options.Model]) -> None:
        self.name = os.fspath(name)
        self.settings = settings
        self._session = _native.Session()

    def __repr__(self) -> str:
        return f"Model({self.name!r})"


def point_to_wheels() -> None:
    """Says where NVIDIA's wheels would have put their libraries."""
    os.environ.setdefault("TOKENMILL_PYTHON_PATH", os.pathsep.join(sys.path))


def run(command: str, data: Data | None, model: options.Path | Model | None, keywords: Mapping[str, Any]) -> Result:
    session, flags = _native.Session(), {"model": model, **keywords}
    if isinstance(model, Model):
        inherited = {k: v for k, v in model.settings.items() if command in MODEL_JOBS or k not in ENGINE_OPTIONS}
        session, flags = model._session, {**inherited, **flags, "model": model.name}
    threads, progress = flags.pop("threads", None), flags.pop("progress", True)
    if threads is not None and threads < 1:
        raise UsageError("`threads` is at least 1")
    names, rows = ([], None) if data is None else _source(data)
    point_to_wheels()
    with tempfile.NamedTemporaryFile("w", suffix=".json") as listed:
        if not isinstance(flags.get("indices"), str | os.PathLike | None):
            json.dump(_indices(flags["indices"]), listed)
            listed.flush()
            flags["indices"] = listed.name
        batches, rest = session.run([command, *_words(flags), "--", *names], rows, threads, progress)
    told = json.loads(rest)
    return Result(told["summary"], told["text"], batches, [DroppedRow(**row) for row in told["dropped"]])


def _indices(indices: Iterable[Any]) -> list[int]:
    plain = _plain(indices) if hasattr(indices, "tolist") else list(map(_plain, indices))
    if not all(type(index) is int for index in plain):
        raise UsageError("`indices` takes the rows' numbers, and no mask or fractions")
    return list(plain)


def _plain(value: Any) -> Any:
    """NumPy's and PyTorch's values as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _json(value: Any) -> str:
    def plain(other: Any) -> Any:
        if hasattr(other, "tolist"):
            return other.tolist()
        raise UsageError(f"a {type(other).__name__} has no form in JSON. Pass an Arrow table, or convert it")

    return json.dumps(value, default=plain)


def _words(flags: Mapping[str, Any]) -> Iterator[str]:
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if name in SWITCHES:
            yield from [flag] * bool(value)
        elif isinstance(value, Mapping):
            for key, item in value.items():
                yield f"{flag}={key}={item if isinstance(item, str) and name != 'template_arg' else _json(item)}"
        elif value is not None:
            for item in value if isinstance(value, list | tuple) else [_plain(value)]:
                item = item.path or item if isinstance(item, Result) else item
                if not isinstance(item, str | os.PathLike | int | float | date):
                    raise UsageError(f"`{name}` takes no {type(item).__name__}. A result needs `out` to be named here")
                yield f"{flag}={item}"


def _source(data: Any) -> tuple[list[str], Any]:
    """The names to read, and the rows that stand in for them."""
    if isinstance(data, Result) and data.path:
        data = data.path
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)], None
    if isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike):
        return [os.fspath(path) for path in data], None
    if isinstance(data, Mapping):
        raise UsageError(f"expected rows, and got a mapping with the keys {list(data)[:5]}. Pass one split of it")
    if hasattr(data, "with_format") and hasattr(data, "__len__"):
        # A transform is applied only as the rows are read.
        data = iter(data) if data.format["type"] == "custom" else data.with_format("arrow")[:]
    if hasattr(data, "__arrow_c_stream__"):
        import pyarrow as pa

        return ["the table"], pa.table(data).to_batches()
    return ["the list of rows"], "\n".join(_json(row) for row in data).encode()
