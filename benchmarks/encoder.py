"""Races `score` with an encoder against tuned PyTorch, on a file of documents."""

import argparse
from functools import partial

import binary
import torch
import transformers
from cpu import best_times

# Sorted batches pad little. The best of these sizes counts, and 1 pads nothing.
BATCH_SIZES = [1, 8]


@torch.inference_mode()
def in_pytorch(model, tokenizer, texts, batch_size):
    encoded = sorted(tokenizer(texts, truncation=True)["input_ids"], key=len)
    for first in range(0, len(encoded), batch_size):
        model(**tokenizer.pad({"input_ids": encoded[first : first + batch_size]}, return_tensors="pt"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="documents, in any source")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()

    words = ["score", options.data, "--limit", options.limit, "--model", options.model, "--device", "cpu"]
    _, summary, _ = binary.job(*words)
    texts = [row["text"] for row in binary.job("convert", options.data, "--limit", options.limit)[0]]
    dtype = torch.bfloat16 if summary["dtype"] == "bf16" else torch.float32
    model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model, dtype=dtype).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    in_pytorch(model, tokenizer, texts[:2], 1)
    peers = [partial(in_pytorch, model, tokenizer, texts, size) for size in BATCH_SIZES]
    ours, *times = best_times([partial(binary.job, *words), *peers], options.rounds)
    print(f"{summary['profile']['tokens']:,} tokens in {ours:.2f} s, in {summary['dtype']}")
    print(f"{min(times) / ours:.2f}x tuned PyTorch ({min(times):.2f} s)")


if __name__ == "__main__":
    main()
