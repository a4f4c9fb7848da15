"""Races `embed` on one long text against PyTorch, and shows how the memory grows with the length."""

import argparse
import itertools
import tempfile
import time

import binary
import checkpoints
import torch
import transformers
from cpu import timed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=4, help="how many of its layers, with random weights")
    parser.add_argument("--tokens", type=int, nargs="+", default=[8000, 32000])
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    tokenizer = transformers.TokenizersBackend.from_pretrained(options.model)
    sizes = {"num_hidden_layers": options.layers, "max_position_embeddings": max(options.tokens)}
    network = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(options.model, **sizes)).eval()
    with tempfile.TemporaryDirectory() as folder:
        model = checkpoints.save(network, f"{folder}/model", tokenizer)
        for length in options.tokens:
            text = " ".join(itertools.islice(itertools.cycle(checkpoints.example_texts()), length // 4))
            source = binary.write_rows(f"{folder}/{length}.jsonl", [{"text": text}])
            # A mean needs the last layer for every token, as PyTorch computes it.
            flags = ["--max-length", length, "--overflow", "right", "--layers", -1, "--pool", "mean", "--device", "cpu"]
            start = time.perf_counter()
            summary, memory = binary.call_with_memory("embed", source, "-m", model, "-o", f"{source}.parquet", *flags)
            ours = time.perf_counter() - start

            network.to(torch.bfloat16 if summary["dtype"] == "bf16" else torch.float32)
            ids = torch.tensor([tokenizer.encode(text)[:length]])
            assert summary["profile"]["tokens"] == ids.numel() == length
            with torch.inference_mode():
                theirs = timed(lambda ids=ids: network(ids, use_cache=False))
            print(
                f"{length:,} tokens: {ours:.1f} s, {memory / 1e6:.0f} MB, {theirs / ours:.2f}x PyTorch ({theirs:.1f} s)"
            )


if __name__ == "__main__":
    main()
