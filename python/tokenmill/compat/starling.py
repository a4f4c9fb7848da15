"""Starling's dataset of ranked answers, and its collator."""

import tempfile
from typing import Any

import torch

import tokenmill
from tokenmill.collators import Rows

TEMPLATES = {"Llama": "starling-llama", "Yi": "starling-yi", "Qwen": "starling-qwen"}
SLICES = {"train": ":-2000", "pretrain": "-2000:-1000", "val": "-1000:", "debug_train": ":640", "debug_val": "-640:"}


def load_multiwise_dataset(
    path: str,
    split: str,
    tokenizer: Any,
    no_cache: bool,
    model_name: str,
    max_length: int = 2000,
    percentage: int = 100,
    dataset_cache_dir: str | None = None,
) -> Any:
    """`formatted_answers`, with `input_ids` and `attention_mask` as [K, max_length] tensors.

    A text has one BOS, and is padded on the right. Nothing is cached, so the two cache arguments have no effect.
    """
    template = next((template for family, template in TEMPLATES.items() if family in model_name), None)
    if template is None or split not in SLICES:
        raise tokenmill.UsageError(f"`model_name` must hold one of {list(TEMPLATES)}, and `split` be in {list(SLICES)}")
    rows = f":{percentage}%" if split == "train" and percentage != 100 else SLICES[split]
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        result = tokenmill.tokenize(
            path,
            folder,
            split=f"train[{rows}]",
            chat_template=template,
            train_on="all",
            max_length=max_length,
            overflow=tokenizer.truncation_side,
            pad=True,
            with_text=True,
        )
    dataset = result.to_dataset().remove_columns(["row", "labels"])
    return dataset.rename_column("text", "formatted_answers").with_format("torch")


class DataCollatorReward:
    """Stacks each row's K answers. `labels` is ones of the shape [rows, K, K], whatever K is."""

    def __call__(self, data: Rows) -> dict[str, torch.Tensor]:
        batch = {name: torch.cat([row[name] for row in data]) for name in ("input_ids", "attention_mask")}
        answers = max(len(row["input_ids"]) for row in data)
        return batch | {"labels": torch.ones(len(data), answers, answers)}
