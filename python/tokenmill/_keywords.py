"""A job's keywords are its command's flags. This makes them plain, and words messages and help with them."""

import inspect
import keyword
import os
import re
import shlex
import textwrap
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from typing import Any, TypeVar, get_args, get_type_hints

from tokenmill import _native, options
from tokenmill._data import to_json
from tokenmill._errors import UsageError

Function = TypeVar("Function", bound=Callable[..., Any])

SWITCHES = {
    name
    for keywords in (options.Similarity, options.Logprobs, options.Tokenize, options.Pack, options.Select)
    for name, kind in keywords.__annotations__.items()
    if kind is bool
}
MAPPINGS = {"column", "role", "where", "template_arg"}
QUOTED_FLAGS = re.compile(r"`(--[a-z][^`]*)`")
BARE_FLAG = re.compile(r"(?<![\w`-])--([a-z][a-z-]*)")
# Where a keyword takes more than its flag does, or has no flag.
OWN_HELP = {
    "out": "Write the result here, and resume if stopped. The extension picks the format [default: in memory]",
    "indices": "Take these rows, in this order: a list of numbers, or a file",
    "column": "Map columns to yours, as in {'prompt': 'question'}",
    "role": "Say what your roles mean, as in {'agent': 'assistant'}",
    "where": "Keep rows whose columns have these values, as in {'topic': 'code'}",
    "template_arg": "Variables for the template, as in {'enable_thinking': False}",
    "progress": "Show progress [default: True]",
}


def plain_keywords(keywords: Mapping[str, Any]) -> dict[str, object]:
    """Those that are set, each as a switch, a string, a number or a list."""
    plain: dict[str, object] = {}
    for flag, value in keywords.items():
        name = _keyword(flag)
        if name in SWITCHES:
            if value:
                plain[name] = True
        elif isinstance(value, Mapping) and (name in MAPPINGS or name == "named_scores" or not value):
            if value:
                plain[name] = [(str(key), _mapped_value(name, item)) for key, item in value.items()]
        elif isinstance(value := _plain(value), list | tuple):
            if value:
                plain[name] = [_scalar(name, _plain(item)) for item in value]
        elif value is not None:
            plain[name] = _scalar(name, value)
    return plain


def row_numbers(indices: Any) -> list[int]:
    if hasattr(indices, "to_pylist"):
        indices = indices.to_pylist()
    # A frame would give the names of its columns.
    if hasattr(indices, "columns") or not isinstance(indices := _plain(indices), Iterable):
        raise UsageError(f"`indices` takes a list or one column of numbers, and got `{type(indices).__name__}`")
    plain = list(map(_plain, indices))
    if not all(type(index) is int for index in plain):
        raise UsageError("`indices` takes the rows' numbers, and no mask or fractions")
    return plain


def with_keywords(message: str) -> str:
    """`--max-length 5` becomes `max_length=5`."""
    return QUOTED_FLAGS.sub(lambda found: f"`{_as_keywords(found[1])}`", message)


def documented(function: Function) -> Function:
    """Lists the keywords in the function's signature and docstring, with the help and defaults of their flags."""
    signature = inspect.signature(function)
    *positional, keywords = signature.parameters.values()
    types = get_type_hints(get_args(keywords.annotation)[0])
    own = {_keyword(flag): text for flag, text in _native.flags(function.__name__)}
    flags = OWN_HELP | own if function.__name__ == "report" else own | OWN_HELP
    names = [name for name in flags if name in types]
    lines = []
    for name in names:
        text = BARE_FLAG.sub(lambda found: f"`{_keyword(found[1])}`", with_keywords(flags[name]))
        text = text.replace("Repeatable", "It may be a list")
        lines.append(textwrap.fill(f"{name}: {text}", 112, initial_indent=" " * 4, subsequent_indent=" " * 8))
    function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Keywords:", *lines])
    listed = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in names]
    plain = [parameter.replace(annotation=parameter.empty) for parameter in positional]
    function.__dict__["__signature__"] = signature.replace(parameters=[*plain, *listed])
    return function


def _keyword(flag: str) -> str:
    name = flag.removeprefix("--").replace("-", "_")
    return f"{name}_" if keyword.iskeyword(name) else name


def _as_keywords(flags: str) -> str:
    """Only mappings are ever suggested several at a time. Any other flag's value is the rest of the text."""
    flag, _, value = flags.partition(" ")
    name = _keyword(flag)
    if not value:
        return f"{name}=True" if name in SWITCHES else name
    if name not in MAPPINGS and " --column " not in value:
        return f"{name}={value if re.fullmatch(r'-?[0-9.]+', value) else repr(value)}"
    try:
        words = shlex.split(flags)
    except ValueError:
        return flags
    keywords: dict[str, Any] = {}
    for name, word in zip(map(_keyword, words[::2]), words[1::2], strict=False):
        key, _, item = word.partition("=")
        keywords[name] = keywords.get(name, {}) | {key: item} if name in MAPPINGS else word
    return ", ".join(f"{name}={item!r}" for name, item in keywords.items())


def _plain(value: Any) -> Any:
    """NumPy's and PyTorch's values as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _mapped_value(name: str, value: object) -> str:
    # A template's argument is read as JSON, so the string "false" needs its quotes to stay a string.
    return value if isinstance(value, str) and name != "template_arg" else to_json(value)


def _scalar(name: str, value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str | int | float | date):
        raise UsageError(f"`{name}` takes no {type(value).__name__}")
    return value
