"""Checks every family, encoder and read-out on a GPU, then races tuned PyTorch on random weights of a real shape.

It needs the built binary, PyTorch and transformers, temporary disk for the weights (14 GB by default), and no network.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import binary
import checkpoints
import gpu_cases
import torch
import transformers
from checkpoints import random_pairs
from peer import Peer, relative_error

F32_TOLERANCE = 1e-4
# PyTorch with the same rounding to FP8 has an error of the same size, which is the smaller one half of the time.
FP8_MARGIN = 1.2


def numbers(values):
    """Those of nested lists, in order."""
    return [number for value in values for number in numbers(value)] if isinstance(values, list) else [values]


def largest_error(found, expected):
    return max(relative_error(numbers(found[name]), numbers(expected[name])) for name in expected)


def median_row_error(found, expected):
    """Rounding sends a few rows' tokens to other experts, here and in PyTorch, and those would decide the whole."""
    rows = range(len(next(iter(expected.values()))))
    return statistics.median(
        largest_error(*({name: side[name][row] for name in expected} for side in (found, expected))) for row in rows
    )


def run(case, device, dtype):
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as source:
        flags = ["--model", case.model, "--device", device, "--dtype", dtype, "--threads", 2]
        rows, *_ = binary.job(*case.words, binary.write_rows(source.name, case.rows), *flags)
    return {name: [row[name] for row in rows] for name in rows[0]}


def has_fp8(device):
    return device != "cpu" and torch.cuda.get_device_capability(device) >= (8, 9)


def check(folder, device):
    """In bf16, our error may be as large as PyTorch's own."""
    all_hold = True
    # Most of a case's time is the driver's start and the kernels' compilation, so several run at once.
    with ThreadPoolExecutor(min(8, os.cpu_count())) as pool:
        started = []
        for case in gpu_cases.every(folder):
            dtypes = ["f32", "bf16", "fp8"] if case.fp8_peer and has_fp8(device) else ["f32", "bf16"]
            started.append((case, {dtype: pool.submit(run, case, device, dtype) for dtype in dtypes}))
        for case, runs in started:
            expected = case.peer(torch.float32, "cpu")
            when_rounded = median_row_error if case.has_experts else largest_error
            limits = {"f32": F32_TOLERANCE, "bf16": when_rounded(case.peer(torch.bfloat16, device), expected)}
            if "fp8" in runs:
                limits["fp8"] = FP8_MARGIN * when_rounded(case.fp8_peer(), expected)
            for dtype, limit in limits.items():
                measure = largest_error if dtype == "f32" else when_rounded
                # A job that fails has said why, and the other cases go on.
                error = math.nan if runs[dtype].exception() else measure(runs[dtype].result(), expected)
                all_hold &= error <= limit
                print(f"{'ok' if error <= limit else 'WRONG':6}{case.name} {dtype}: {error:.1e}, limit {limit:.1e}")
    return all_hold


def timed(work, device):
    start = time.perf_counter()
    work()
    if device != "cpu":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def race(folder, device, shape, layers, count):
    size = 8192 if device != "cpu" else 1024
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=device)
    rate = max(20 * 2 * size**3 / timed(lambda: [matrix @ matrix for _ in range(20)], device) for _ in range(3))
    model = checkpoints.save(checkpoints.full_size(shape, layers, device), f"{folder}/raced")
    rows = random_pairs(count, 90, 130)
    peer = Peer("similarity", model, torch.bfloat16, device)
    peer.run(rows[:32])
    theirs = timed(lambda: peer.run(rows), device)
    peer.model = None
    torch.cuda.empty_cache()
    print(f"tuned PyTorch: {theirs:.1f} s, without loading")

    source = binary.write_rows(f"{folder}/rows.jsonl", rows)
    for dtype in ("bf16", "fp8") if has_fp8(device) else ("bf16",):
        _, summary, whole = binary.job("similarity", source, "--model", model, "--device", device, "--dtype", dtype)
        profile = summary["profile"]
        ours, flops = (sum(cost[key] for cost in profile["work"].values()) for key in ("seconds", "flops"))
        print(f"{summary['device']}, {dtype}: {ours:.1f} s for the batches, and {whole:.1f} s with loading")
        print(f"  {profile['tokens_computed'] / ours:,.0f} computed tokens a second, {theirs / ours:.2f}x PyTorch")
        print(f"  {flops / ours / 1e12:.1f} useful TFLOP/s, {flops / ours / rate:.0%} of PyTorch's bf16 product rate")
        for note in summary["notes"]:
            print(f"  {note}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--shape", choices=checkpoints.FULL_SIZES, default="llama-3-8b")
    parser.add_argument("--layers", type=int, help="fewer than the shape has")
    parser.add_argument("--pairs", type=int, default=1024)
    parser.add_argument("--only-race", action="store_true")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        all_hold = options.only_race or check(folder, options.device)
        race(folder, options.device, options.shape, options.layers, options.pairs)
    sys.exit(not all_hold)


if __name__ == "__main__":
    main()
