"""Races `embed` on short rows that all open with one long prompt, against PyTorch that computes the prompt once."""

import argparse
import random
import tempfile
import time

import binary
import checkpoints
import torch
import transformers
from cpu import timed


@torch.inference_mode()
def with_cached_prompt(network, prompt, rows):
    cache = transformers.DynamicCache()
    network(torch.tensor([prompt]), cache=cache)
    for row in rows:
        network(torch.tensor([row]), cache=cache)
        cache.crop(-len(row))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--row-words", type=int, default=50)
    parser.add_argument("--prompt-words", type=int, nargs="+", default=[200, 1600])
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    tokenizer = transformers.TokenizersBackend.from_pretrained(options.model)
    network = transformers.AutoModel.from_pretrained(options.model).eval()
    words, generator = " ".join(checkpoints.example_texts()).split(), random.Random(0)

    def text(length):
        return "".join(f" {word}" for word in generator.choices(words, k=length))

    for length in options.prompt_words:
        prompt, rows = text(length), [text(options.row_words) for _ in range(options.rows)]
        with tempfile.TemporaryDirectory() as folder:
            source = binary.write_rows(f"{folder}/rows.jsonl", [{"text": prompt + row} for row in rows])
            flags = ["--model", options.model, "--no-eos", "--device", "cpu", "--out", f"{folder}/out.parquet"]
            start = time.perf_counter()
            summary, memory = binary.call_with_memory("embed", source, *flags)
            ours = time.perf_counter() - start

        network.to(torch.bfloat16 if summary["dtype"] == "bf16" else torch.float32)
        prompt_ids, *ids = tokenizer([prompt, *rows], add_special_tokens=False)["input_ids"]
        theirs = timed(lambda prompt_ids=prompt_ids, ids=ids: with_cached_prompt(network, prompt_ids, ids))
        print(f"{len(prompt_ids):,} tokens before rows of {sum(map(len, ids)) // len(ids)}:", end=" ")
        print(f"{ours:.1f} s, {memory / 1e6:.0f} MB, {theirs / ours:.2f}x PyTorch ({theirs:.1f} s)")


if __name__ == "__main__":
    main()
