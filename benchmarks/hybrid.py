"""Speed and memory on random weights of Qwen3.5-0.8B's shape: held whole, streamed, and in FP8. It needs no network."""

import argparse
import contextlib
import os
import tempfile
import time
from pathlib import Path

import binary
import checkpoints
import narrow
import torch
import transformers
from checkpoints import random_pairs

SHAPE = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "tie_word_embeddings": True}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}


def measure(name, model, source, peaks, *flags):
    """Returns the seconds of the whole process."""
    words = ["similarity", source, "--model", model, "--device", "cpu", "--out", "out.parquet", "--overwrite", *flags]
    start = time.perf_counter()
    summary, memory = binary.call_with_memory(*words)
    seconds = time.perf_counter() - start
    work, peak = summary["profile"]["work"], peaks[summary["dtype"]]
    share = sum(cost["flops"] for cost in work.values()) / seconds / peak
    print(f"{name}: {seconds:.1f} s for {summary['profile']['tokens_computed']:,} tokens, {share:.0%} of the peak")
    print(f"  {memory / 1e9:.2f} GB of memory for {stored_bytes(model) / 1e9:.2f} GB of stored weights")
    for kind, cost in work.items():
        if cost["flops"]:
            rate = cost["flops"] / cost["seconds"] / peak
            print(f"  {kind:12} {cost['seconds'] / seconds:6.1%} of the time at {rate:.0%} of the peak")
    return seconds


def stored_bytes(model):
    return sum(os.path.getsize(path) for path in Path(model).glob("*.safetensors"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=24)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    peaks = binary.call("peak")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        config = transformers.Qwen3_5TextConfig(**SHAPE)
        model = checkpoints.save(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), "model")
        source = binary.write_rows("rows.jsonl", random_pairs(options.pairs, 60, 110))
        # A short job holds its weights only if it is told to.
        whole = ["--weight-memory", "1TB"]
        held = measure("held whole", model, source, peaks, *whole)
        layers = stored_bytes(model) - 2 * config.vocab_size * config.hidden_size
        streamed = measure("a third held", model, source, peaks, "--weight-memory", layers // 3)
        print(f"  {held / streamed:.0%} as fast as held whole")
        measure("FP8", narrow.fp8(model, [128, 128])[0], source, peaks, *whole)


if __name__ == "__main__":
    main()
