"""Races `tokenize` against transformers, and measures `pack` and how both grow. Run it on an idle machine."""

import argparse
import contextlib
import itertools
import os
import tempfile
from functools import partial
from pathlib import Path

import binary
import transformers
from cpu import best_times

CHAT_MEGABYTES = 40


def repeated(rows, megabytes, numbered):
    """The rows again and again. Each text gets a number, since `tokenizers` may remember a whole text."""
    size = 0
    for number, row in enumerate(itertools.cycle(rows)):
        if size >= megabytes * 1e6:
            return
        copy = numbered(row, number)
        size += len(str(copy))
        yield copy


def numbered_document(row, number):
    return {"text": f"{row['text']} {number}"}


def numbered_chat(row, number):
    messages = [{**message, "content": f"{message['content']} {number}"} for message in row["messages"]]
    return {"messages": messages, "tools": row.get("tools")}


def race(chats, model, templates, rounds):
    """transformers only renders and tokenizes. tokenmill also starts, finds the labels and writes the result."""
    rows = list(repeated(chats, CHAT_MEGABYTES, numbered_chat))
    source = binary.write_rows("chats.jsonl", rows)
    tokenizer = transformers.TokenizersBackend.from_pretrained(model)

    def in_transformers(template):
        render = partial(tokenizer.apply_chat_template, chat_template=template, tokenize=False)
        texts = []
        # One call takes one list of tools. All texts are tokenized together, which is faster than in each call.
        for tools, alike in itertools.groupby(rows, lambda row: row["tools"]):
            texts += render([row["messages"] for row in alike], tools=tools)
        tokenizer(texts, add_special_tokens=False)

    for path in templates or [None]:
        flags = ["--chat-template", path] if path else []
        in_tokenmill = partial(binary.job, "tokenize", source, "--model", model, *flags, suffix="")
        ours, theirs = best_times([in_tokenmill, partial(in_transformers, path and path.read_text())], rounds)
        name = f" under {path.name}" if path else ""
        print(f"tokenize, {len(rows):,} chats{name}: {ours:.2f} s, {theirs / ours:.1f}x transformers ({theirs:.2f} s)")


def growth(documents, model, sizes, rounds):
    packing = ["pack", "--seq-len", 1024, "--strategy"]
    for megabytes in sizes:
        source = binary.write_rows("documents.jsonl", repeated(documents, megabytes, numbered_document))
        for job in [[*packing, "wrapped"], [*packing, "bfd"], ["tokenize"]]:
            words = [*job, source, "--model", model, "--out", "out", "--overwrite"]
            runs = [binary.call_with_memory(*words) for _ in range(rounds)]
            seconds = min(summary["seconds"] for summary, _ in runs)
            memory = max(memory for _, memory in runs)
            name = " ".join(map(str, job))
            print(f"{name:40} {os.path.getsize(source) / 1e6:5.0f} MB: {seconds:5.2f} s, {memory / 1e6:4.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", help="texts, in any source")
    parser.add_argument("chats", help="chats or instructions, in any source and layout")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat-templates", type=Path, nargs="*", default=[], help="files to race in turn")
    parser.add_argument("--megabytes", type=int, nargs="*", default=[100, 1000], help="the sizes of the documents")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    model = os.path.abspath(options.model) if os.path.isdir(options.model) else options.model
    templates = [path.resolve() for path in options.chat_templates]
    documents, *_ = binary.job("convert", options.documents)
    chats, *_ = binary.job("convert", options.chats)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        race(chats, model, templates, options.rounds)
        growth(documents, model, options.megabytes, options.rounds)


if __name__ == "__main__":
    main()
