"""The datasets of kronfluence's OpenWebText example. As there, the constants say what is read."""

from collections.abc import Sequence
from typing import Any

import tokenmill

MODEL_NAME = "meta-llama/Meta-Llama-3-8B"
MAX_LENGTH = 512
OPENWEBTEXT = "Elriggs/openwebtext-100k"
CUSTOM_DATA = "./data/data.json"


def get_openwebtext_dataset(indices: Sequence[int] | None = None) -> Any:
    """Documents cut and padded to `MAX_LENGTH`. Only padding is masked, so an EOS in the text is learned."""
    return _dataset(OPENWEBTEXT, indices, max_length=MAX_LENGTH, overflow="right", pad=True)


def get_custom_dataset(indices: Sequence[int] | None = None) -> Any:
    """Prompts with their completions, tokenized as one text. Only the completion is labelled."""
    return _dataset(CUSTOM_DATA, indices, keep="all")


def _dataset(data: str, indices: Sequence[int] | None, **keywords: Any) -> Any:
    keywords["indices"] = indices
    result = tokenmill.tokenize(data, MODEL_NAME, no_eos=True, **keywords)
    # Influence scores are matched to rows by position, so a gap would misattribute every score after it.
    if result.dropped:
        raise tokenmill.Error(f"{data}: row {result.dropped[0].row} cannot be used: {result.dropped[0].reason}")
    return result.to_dataset().remove_columns("row")
