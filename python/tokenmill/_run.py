"""From keywords and rows in memory to a job, and back to a result."""

import functools
import json
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from tokenmill import _native, options
from tokenmill._data import Data, is_path, source
from tokenmill._errors import Error, UsageError
from tokenmill._keywords import plain_keywords, row_numbers, with_keywords
from tokenmill._progress import NotebookProgress
from tokenmill._result import DroppedRow, Result

ENGINE_OPTIONS = options.Model.__optional_keys__ - options.Inspect.__optional_keys__
MODEL_JOBS = ("similarity", "embed", "score", "logprobs")


class Model:
    """A model with its options. What the first job loads stays loaded for as long as this object lives.

    `name` is a Hub id, a folder, or a transformers model that is loaded already. Such a model is run as it is at each
    call, in transformers. Its tokenizer is that of its `name_or_path`, unless `tokenizer` names or is another.
    """

    def __init__(self, name: options.Path | Any, **settings: Unpack[options.Model]) -> None:
        self.settings = settings
        self._rebuilt = functools.partial(type(self), name, **settings)
        if isinstance(name, str | os.PathLike):
            self.name: str = os.fspath(name)
            self._session = _native.Session()
        elif not hasattr(name, "config") or settings.setdefault("engine", "transformers") != "transformers":
            raise UsageError(f"a {type(name).__name__} can be run only if it is a transformers model, by that engine")
        else:
            self.name = name.config.name_or_path or type(name).__name__
            self._session = _native.Session(name)
        self._tokenizer_folder = None
        tokenizer: Any = settings.get("tokenizer")
        if hasattr(tokenizer, "save_pretrained"):
            self._tokenizer_folder = tempfile.TemporaryDirectory()
            tokenizer.save_pretrained(self._tokenizer_folder.name)
            settings["tokenizer"] = self._tokenizer_folder.name

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy loads the weights for itself."""
        return self._rebuilt, ()

    def __repr__(self) -> str:
        return f"Model({self.name!r})"


def point_to_wheels() -> None:
    """Says where NVIDIA's wheels would have put their libraries."""
    os.environ.setdefault("TOKENMILL_PYTHON_PATH", os.pathsep.join(sys.path))


def run(command: str, data: Data | None, model: options.Path | Model | None, keywords: Mapping[str, Any]) -> Result:
    session = _native.Session.for_one_job()
    arguments = {"model": model, **keywords}
    if isinstance(model, Model):
        inherited = {k: v for k, v in model.settings.items() if command in MODEL_JOBS or k not in ENGINE_OPTIONS}
        session = model._session
        arguments = {**inherited, **arguments, "model": model.name}
    threads = arguments.pop("threads", None)
    progress = arguments.pop("progress", None) in (None, True)
    if threads is not None and threads < 1:
        raise UsageError("`threads` is at least 1")
    names, rows = ([], None) if data is None else source(data)
    show = NotebookProgress() if progress and NotebookProgress.is_needed() else None
    point_to_wheels()
    with tempfile.TemporaryDirectory() as folder:
        indices = arguments.get("indices")
        if indices is not None and not is_path(indices):
            arguments["indices"] = listed = Path(folder, "indices.json")
            listed.write_text(json.dumps(row_numbers(indices)))
        try:
            handed = session.run(command, names, plain_keywords(arguments), rows, threads, progress, show)
        except Error as error:
            raise type(error)(with_keywords(str(error))) from None
        finally:
            if show:
                show("")
    result, *validation = (_result(batches, json.loads(rest)) for batches, rest in handed)
    result.validation = validation[0] if validation else None
    if isinstance(model, Model):
        result._tokenizer_folder = model._tokenizer_folder
    return result


def _result(batches: list[Any], told: dict[str, Any]) -> Result:
    text = with_keywords(told["summary_text"]) if told["text"] is None else told["text"]
    return Result(told["summary"], text, batches, [DroppedRow(**row) for row in told["dropped"]], told["meta"])
