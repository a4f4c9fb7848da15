"""Training a student on the distributions that `logprobs` has stored with `top_k`."""

import json
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from tokenmill._errors import UsageError
from tokenmill._result import Result
from tokenmill.options import Path

IGNORE = -100
# Rounding can leave the tokens outside the top no probability at all.
LEAST_REST = 1e-6
# A log-probability whose exponential is 0. Two of -inf would have no difference.
NEVER = -1e4


class DistillationCollator:
    """Batches the rows of a teacher's result, for `distillation_loss`.

    `teacher` is that result, in memory or as a path. `tokenizer` is the student's, and must have the teacher's ids.
    """

    def __init__(self, teacher: Result | Path, tokenizer: Any) -> None:
        size, checksum = _teachers_vocabulary(teacher)
        shared = ((token, index) for token, index in tokenizer.get_vocab().items() if index < size)
        if sum(zlib.crc32(f"{index} {token}".encode()) for token, index in shared) != checksum:
            raise UsageError("the student's tokenizer is not the teacher's, so the stored ids mean other tokens to it")

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """`input_ids` and `attention_mask` are the student's inputs. `labels` holds what the loss needs.

        That is a mask of the counted tokens, and the teacher's ids and log-probabilities with a row for each of them.
        A `Trainer` counts those tokens in `shift_labels`, over all the batches that it accumulates.
        """

        def of_texts(name: str) -> list[Any]:
            # A pair or a ranked row has a list for each response.
            nested = [row[name] if torch.as_tensor(row["labels"][0]).ndim else [row[name]] for row in rows]
            return [torch.as_tensor(text) for texts in nested for text in texts]

        ids = of_texts("input_ids")
        token_labels = pad_sequence(of_texts("labels"), batch_first=True, padding_value=IGNORE).long()
        labels = {
            "counted": token_labels != IGNORE,
            "top_ids": torch.cat(of_texts("top_ids")).long(),
            "top_logprobs": torch.cat(of_texts("top_logprobs")).float(),
        }
        mask = pad_sequence([torch.ones_like(text) for text in ids], batch_first=True)
        inputs = {"input_ids": pad_sequence(ids, batch_first=True).long(), "attention_mask": mask}
        return inputs | {"labels": labels, "shift_labels": token_labels[:, 1:]}


def distillation_loss(outputs: Any, labels: Mapping[str, Any], num_items_in_batch: Any = None) -> Any:
    """The mean KL divergence from the teacher, over its likeliest tokens and one share for all the others.

    `outputs` is the student's, or its logits. The signature is that of a `Trainer`'s `compute_loss_func`.
    """
    logits = getattr(outputs, "logits", outputs)
    student = logits[:, :-1][labels["counted"][:, 1:]].float().log_softmax(-1)
    # A teacher's head may have more spare rows than the student's. Those count among the others.
    is_spare = labels["top_ids"] >= student.shape[-1]
    student = student.gather(-1, labels["top_ids"].masked_fill(is_spare, 0))
    teacher, student = (_with_the_rest(own.masked_fill(is_spare, NEVER)) for own in (labels["top_logprobs"], student))
    divergences = (teacher.exp() * (teacher - student)).sum(-1)
    return divergences.mean() if num_items_in_batch is None else divergences.sum() / num_items_in_batch


def _with_the_rest(log_probs: Any) -> Any:
    rest = (1 - log_probs.exp().sum(-1, keepdim=True)).clamp(min=LEAST_REST)
    return torch.cat([log_probs, rest.log()], dim=-1)


def _teachers_vocabulary(teacher: Result | Path) -> list[int]:
    if isinstance(teacher, Result) and not teacher.path:
        meta = json.loads(teacher._meta or "{}")
    else:
        try:
            path = os.path.normpath(str(getattr(teacher, "_file", teacher)))
            with open(f"{path}.meta.json", encoding="utf-8") as file:
                meta = json.load(file)
        except FileNotFoundError as missing:
            raise UsageError(f"{missing.filename} is missing, and it says which tokenizer the teacher has") from None
    if not (vocabulary := meta.get("model", {}).get("vocabulary")):
        raise UsageError("the teacher's result must come from `logprobs` with `top_k`")
    return list(vocabulary)
