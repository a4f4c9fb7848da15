"""From keywords and rows in memory to a command line, and back to a result."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Unpack

from tokenmill import _native, options
from tokenmill._errors import UsageError
from tokenmill._result import DroppedRow, Result


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Data = options.Path | Sequence[options.Path] | ArrowStream | Iterable[Mapping[str, Any]]
"""Paths, a Hub id, a `datasets.Dataset`, an Arrow table or anything that exports one, or dicts."""

ENGINE_OPTIONS = options.Model.__optional_keys__ - options.Inspect.__optional_keys__
MODEL_JOBS = ("similarity", "embed", "score", "logprobs")


class Model:
    """A model with its options. What the first job loads stays loaded for as long as this object lives."""

    def __init__(self, name: options.Path, **settings: Unpack[options.Model]) -> None:
        self.name = os.fspath(name)
        self.settings = settings
        self._session = _native.Session()

    def __repr__(self) -> str:
        return f"Model({self.name!r})"


def run(command: str, data: Data | None, model: options.Path | Model | None, keywords: Mapping[str, Any]) -> Result:
    session, flags = _native.Session(), {"model": model, **keywords}
    if isinstance(model, Model):
        inherited = {k: v for k, v in model.settings.items() if command in MODEL_JOBS or k not in ENGINE_OPTIONS}
        session, flags = model._session, {**inherited, **flags, "model": model.name}
    threads, progress = flags.pop("threads", None), flags.pop("progress", True)
    names, rows = ([], None) if data is None else _source(data)
    # Where NVIDIA's wheels would have put their libraries.
    os.environ.setdefault("TOKENMILL_PYTHON_PATH", os.pathsep.join(sys.path))
    with tempfile.NamedTemporaryFile("w", suffix=".json") as listed:
        if not isinstance(flags.get("indices"), str | os.PathLike | None):
            json.dump([int(index) for index in flags["indices"]], listed)
            listed.flush()
            flags["indices"] = listed.name
        batches, rest = session.run([command, *_words(flags), "--", *names], rows, threads, progress)
    told = json.loads(rest)
    return Result(told["summary"], told["text"], batches, [DroppedRow(**row) for row in told["dropped"]])


def _words(flags: Mapping[str, Any]) -> Iterator[str]:
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            yield flag
        elif isinstance(value, Mapping):
            for key, item in value.items():
                is_bare = isinstance(item, str) and name != "template_arg"
                yield f"{flag}={key}={item if is_bare else json.dumps(item)}"
        elif isinstance(value, list | tuple):
            yield from (f"{flag}={item}" for item in value)
        elif value is not None and value is not False:
            yield f"{flag}={value}"


def _source(data: Any) -> tuple[list[str], Any]:
    """The names to read, and the rows that stand in for them."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)], None
    if isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike):
        return [os.fspath(path) for path in data], None
    if isinstance(data, Mapping):
        raise UsageError(f"expected rows, and got a mapping with the keys {list(data)[:5]}. Pass one split of it")
    if hasattr(data, "with_format") and hasattr(data, "__len__"):
        data = data.with_format("arrow")[:]
    if hasattr(data, "__arrow_c_stream__"):
        import pyarrow as pa

        return ["the table"], pa.table(data).to_batches()
    return ["the list of rows"], "\n".join(json.dumps(row) for row in data).encode()
