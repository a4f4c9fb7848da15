"""Batches for PyTorch, from the rows of `tokenize` and `pack`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

IGNORE = -100

Rows = Sequence[Mapping[str, Any]]


def _texts(column: Any) -> Any:
    first = column[0]
    is_nested = isinstance(first, Sequence) or getattr(first, "ndim", 0) > 0
    return column if is_nested else [column]


@dataclass
class KWiseCollator:
    """Stacks the K texts of each row, padded on the right. `counts` has each row's K, for `torch.split`.

    A row that is one chat or document has a K of 1.
    """

    pad_token_id: int

    def __call__(self, rows: Rows) -> dict[str, torch.Tensor]:
        batch = {"counts": torch.tensor([len(_texts(row["input_ids"])) for row in rows])}
        for name, pad in (("input_ids", self.pad_token_id), ("attention_mask", 0), ("labels", IGNORE)):
            if name in rows[0]:
                texts = [torch.as_tensor(text, dtype=torch.long) for row in rows for text in _texts(row[name])]
                batch[name] = pad_sequence(texts, batch_first=True, padding_value=pad)
        return batch


class PackedCollator:
    """Joins packed rows into one with no padding. Its `position_ids` start again at each sequence.

    There is no `attention_mask`, since transformers then keeps the sequences apart by their positions. Recurrent layers
    and flash attention go by the other keys, which are those of TRL's collator.
    """

    def __call__(self, rows: Rows) -> dict[str, Any]:
        lengths = [[int(length) for length in row["seq_lengths"]] for row in rows]
        batch = {"position_ids": torch.cat([torch.arange(length) for own in lengths for length in own])}
        for name in ("input_ids", "labels"):
            unpadded = (row[name][: sum(own)] for row, own in zip(rows, lengths, strict=True))
            batch[name] = torch.cat([torch.as_tensor(values, dtype=torch.long) for values in unpadded])
        sizes = torch.tensor([length for own in lengths for length in own if length])
        batch["seq_idx"] = torch.arange(len(sizes), dtype=torch.int32).repeat_interleave(sizes)
        starts = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int()
        longest = int(sizes.max())
        borders = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": longest, "max_length_k": longest}
        return {name: values[None] for name, values in batch.items()} | borders | {"use_cache": False}
