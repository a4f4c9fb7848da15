"""Races the model jobs against tuned PyTorch on the CPU, and shows where the time goes. Run it on an idle machine."""

import argparse
import tempfile
import time
from functools import partial

import binary
import checkpoints
import torch
import transformers
from peer import Peer

JOBS = ["similarity", "embed", "score", "logprobs"]


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def best_times(sides, rounds):
    """The sides take turns, so that a slow spell of the machine does not fall on one alone."""
    return [min(times) for times in zip(*([timed(work) for work in sides] for _ in range(rounds)), strict=True)]


def checkpoint_for(job, name, folder):
    """A model that has no reward head gets a random one, which costs the same."""
    if job != "score" or "Classification" in str(transformers.AutoConfig.from_pretrained(name).architectures):
        return name
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)
    return checkpoints.save(model, f"{folder}/reward", transformers.TokenizersBackend.from_pretrained(name))


def race(job, model, rows, source, peaks, rounds):
    run = partial(binary.job, job, source, "--model", model, "--device", "cpu", suffix=".parquet")
    _, trial, _ = run("--limit", 2)
    peer = Peer(job, model, torch.bfloat16 if trial["dtype"] == "bf16" else torch.float32, shares=True)
    peer.run(rows[:2])
    runs = []
    _, tuned = best_times([lambda: runs.append(run()), lambda: peer.run(rows)], rounds)
    _, summary, seconds = min(runs, key=lambda result: result[2])
    profile, peak = summary["profile"], peaks[summary["dtype"]]
    sharing = profile["tokens"] / profile["tokens_computed"]
    peer.shares = False
    unshared = timed(lambda: peer.run(rows))

    useful = sum(cost["flops"] for cost in profile["work"].values())
    print(f"\n{job} in {summary['dtype']}: {seconds:.2f} s, {profile['tokens'] / seconds:,.0f} tokens/s")
    print(f"  {useful / seconds / peak:.0%} of the peak, start-up included")
    print(f"  {tuned / seconds:.2f}x tuned PyTorch ({tuned:.2f} s)")
    kernels = unshared / seconds / sharing
    print(f"  against PyTorch with no sharing, {sharing:.2f}x from sharing and {kernels:.2f}x from kernels")
    for kind, cost in profile["work"].items():
        rate = f" at {cost['flops'] / cost['seconds'] / peak:.0%} of the peak" if cost["flops"] else ""
        print(f"  {kind:12} {cost['seconds'] / seconds:6.1%} of the time{rate}")


def race_transformers_engine(job, model, rows, rounds):
    import tokenmill

    loaded = tokenmill.Model(model, engine="transformers", device="cpu", progress=False)
    dtype = getattr(tokenmill, job)(rows[:2], loaded).summary["dtype"]
    peer = Peer(job, model, torch.bfloat16 if dtype == "bf16" else torch.float32, shares=True)
    peer.run(rows[:2])
    ours, tuned = best_times([lambda: getattr(tokenmill, job)(rows, loaded), lambda: peer.run(rows)], rounds)
    print(f"{job} in {dtype}, through transformers: {ours:.2f} s, {tuned / ours:.2f}x tuned PyTorch ({tuned:.2f} s)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="preference pairs, in any source and layout")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--wide", action="store_true", help="two random layers of Llama-3-8B, with --model's tokenizer")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--engine", choices=["native", "transformers"], default="native")
    parser.add_argument("--limit", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    peaks = binary.call("peak")
    print(f"{peaks['kernel']} on {peaks['threads']} threads: a peak of", end=" ")
    print(f"{peaks['bf16'] / 1e9:.0f} GFLOP/s in bf16 and {peaks['f32'] / 1e9:.0f} in f32")
    rows, *_ = binary.job("convert", options.data, "--limit", options.limit)
    with tempfile.TemporaryDirectory() as folder:
        source, model = binary.write_rows(f"{folder}/rows.jsonl", rows), options.model
        if options.wide:
            tokenizer, wide = (
                transformers.TokenizersBackend.from_pretrained(model),
                checkpoints.full_size("llama-3-8b", layers=2),
            )
            wide.resize_token_embeddings(len(tokenizer), mean_resizing=False)
            model = checkpoints.save(wide, f"{folder}/wide", tokenizer)
        for job in options.jobs:
            if options.engine == "native":
                race(job, checkpoint_for(job, model, folder), rows, source, peaks, options.rounds)
            else:
                race_transformers_engine(job, checkpoint_for(job, model, folder), rows, options.rounds)


if __name__ == "__main__":
    main()
