"""`mix`: shares, layouts and the held-out part."""

from collections import Counter
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from binary import read_rows, write_rows
from helpers import assistant, chat, rows, user

import tokenmill

CHATS = [chat(f"question {row % 40}", "answer " * (1 + row % 9) + str(row)) for row in range(100)]
ALPACA = [{"instruction": f"question {row}", "output": f"output {row}"} for row in range(10)]
PAIRS = [{"prompt": f"prompt {row}", "chosen": "good", "rejected": "bad"} for row in range(50)]


def test_shares_repeats_and_the_account():
    result = tokenmill.mix(
        {"chats": CHATS, "alpaca": pa.Table.from_pylist(ALPACA), "pairs": PAIRS}, weights=[2, 1, 1], rows=101
    )
    found = rows(result)
    assert Counter(row["source"] for row in found) == {"chats": 51, "alpaca": 25, "pairs": 25}
    meant = {
        "chats": lambda row: CHATS[row]["messages"],
        "alpaca": lambda row: [user(f"question {row}"), assistant(f"output {row}")],
        "pairs": lambda row: [user(f"prompt {row}"), assistant("good")],
    }
    assert all(row["messages"] == meant[row["source"]](row["row"]) for row in found)
    uses = Counter((row["source"], row["row"]) for row in found)
    assert {(source, count) for (source, _), count in uses.items()} == {
        ("chats", 1),
        ("pairs", 1),
        ("alpaca", 2),
        ("alpaca", 3),
    }
    assert "repeat 2.50 times" in str(result) and len({row["source"] for row in found[:15]}) == 3
    listed = {(dropped.detail, dropped.row) for dropped in result.dropped}
    assert len(listed | uses.keys()) == len(listed) + len(uses) == result.summary["rows_read"] == 160


def test_shares_of_tokens(model, tokenizer):
    result = tokenmill.mix({"chats": CHATS, "pairs": PAIRS}, model, weights=[3, 1], tokens=8000)
    tokens = Counter()
    for row in rows(result):
        tokens[row["source"]] += len(tokenizer.apply_chat_template(row["messages"])["input_ids"])
    assert tokens == {source["name"]: source["tokens"] for source in result.summary["sources"]}
    assert abs(tokens["chats"] - 6000) < 50 and abs(tokens["pairs"] - 2000) < 50


def test_no_prompt_is_on_both_sides_and_a_seed_gives_the_same_bytes(cli):
    sources = [write_rows("chats.jsonl", CHATS), write_rows("alpaca.jsonl", ALPACA)]
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        threads = 1 + (name == "b")
        cli("mix", *sources, "--holdout", "20%", "--seed", seed, "--threads", threads, "--out", f"{name}.jsonl")
    assert Path("a.jsonl").read_bytes() == Path("b.jsonl").read_bytes() != Path("c.jsonl").read_bytes()
    training, held = (
        [row["messages"][0]["content"] for row in read_rows(f"a{part}.jsonl")] for part in ("", "-validation")
    )
    assert len(training) + len(held) == 110 and 20 <= len(held) <= 22 and not set(training) & set(held)
    assert rows(tokenmill.mix(sources, holdout="20%", seed=1).validation) == read_rows("a-validation.jsonl")

    # A kill between the two files leaves the first, which only the same job may replace.
    Path("a.jsonl").unlink()
    assert "exists" in cli("mix", *sources, "--holdout", "20%", "--out", "a.jsonl", code=2).stderr
    cli("mix", *sources, "--holdout", "20%", "--seed", 1, "--out", "a.jsonl")
    assert Path("a.jsonl").read_bytes() == Path("b.jsonl").read_bytes()


def test_the_layout_is_the_richest_that_all_sources_have():
    ranked = [{"prompt": "p", "responses": ["a", "b", "c"], "scores": [1, 3, 2]}]
    judged = [chat("p", "bad") | {"label": False}, chat("p", "good") | {"label": True}]
    columns = lambda *sources: tokenmill.mix(sources).table.column_names[1:-1]  # noqa: E731
    assert columns(PAIRS, PAIRS) == ["prompt", "chosen", "rejected"]
    assert columns(PAIRS, ranked) == ["prompt", "responses", "ranks"]
    assert columns(judged, judged) == ["messages", "label"]
    answers = {row["messages"][1]["content"] for row in rows(tokenmill.mix([ranked, judged]))}
    assert answers == {"b", "good"}
    kept = tokenmill.mix([[{"text": "a", "source": "web"}], [{"text": "b"}]], keep="source")
    assert {(row["text"], row["source_source"]) for row in rows(kept)} == {("a", "web"), ("b", None)}


def test_a_mix_reads_back_as_it_was_written_whatever_is_kept():
    sources = [
        [chat("p", "a")],
        [{"prompt": "q", "chosen": "b", "rejected": "c"}],
        [{"instruction": "r", "output": "d"}],
    ]
    mixed = tokenmill.mix(sources, keep="all", out="mixed.jsonl")
    assert tokenmill.convert(mixed).table["messages"] == tokenmill.mix(sources).table["messages"]


def test_a_renamed_column_takes_no_name_that_its_source_has():
    pair = {"prompt": "q", "chosen": "b", "rejected": "c", "source_chosen": "a model"}
    [row] = tokenmill.mix([[pair]], keep="all").table.to_pylist()
    assert (row["source_chosen"], row["source_source_chosen"]) == ("a model", "b")


def test_completions_stay_apart_from_their_prompts_unless_chats_join_them():
    row = {"prompt": chat("q", "old", "r")["messages"], "completion": [assistant("c")]}
    alone = tokenmill.mix([[row], [row]])
    assert rows(alone, "row", "source") == [row] * 2 and "TRL ignores" not in str(alone)
    assert "1 row: a turn has `weight` 0, which TRL ignores" in str(tokenmill.mix([[row], CHATS]))


@pytest.mark.parametrize("job", ["convert", "select"])
def test_a_weight_that_trl_would_ignore_is_noted(job):
    for weight in (0, 1):
        prompt = [user("q"), assistant("bad", weight=weight), user("r")]
        if job == "convert":
            result = tokenmill.convert([{"messages": [*prompt, assistant("good")]}])
        else:
            row = {"prompt": prompt, "responses": ["a", "b"], "quality": [1, 2]}
            result = tokenmill.select([row], by="quality", responses="best")
        assert ("TRL ignores" in str(result)) == ("'weight': 0" in str(rows(result))) == (weight == 0)


def test_labelled_chats_are_noted_as_no_rows_for_kto():
    completions = [{"prompt": "p", "completion": "a", "label": False}]
    assert "KTOTrainer" in str(tokenmill.mix([completions, [chat("q", "b") | {"label": True}]]))
    assert "KTOTrainer" not in str(tokenmill.mix([completions]))


def test_labelled_completions_stay_in_trls_layout_for_kto():
    conversational = {"prompt": [user("p")], "completion": [assistant("a")], "label": False}
    plain = {"prompt": "p", "completion": "a", "label": False}
    assert rows(tokenmill.mix([[conversational], [plain]]), "row", "source") == [conversational] * 2


@pytest.mark.parametrize("out", ["mixed.jsonl", "mixed.parquet"])
@pytest.mark.parametrize("job", ["mix", "convert", "select"])
def test_every_row_has_template_arguments_if_any_has(out, job):
    """TRL's trainers unpack that column with `**`."""
    arguments = {"enable_thinking": False}
    plain = {"prompt": "q", "responses": ["a", "b"], "quality": [1, 2]}
    ranked = [plain | {"chat_template_kwargs": arguments}, plain]
    if job == "mix":
        tokenmill.mix([ranked[:1], ranked[1:]], out=out)
    elif job == "convert":
        tokenmill.convert(ranked, out=out)
    else:
        tokenmill.select(ranked, by="quality", out=out)
    found = datasets.load_dataset("json" if out.endswith("l") else "parquet", data_files=out, cache_dir="cache")
    assert sorted(found["train"]["chat_template_kwargs"], key=len) == [{}, arguments]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"weights": [1]}, "1 weight for 2 datasets"),
        ({"weights": [1, -1]}, "not negative"),
        ({"rows": 10**15}, "limit"),
        ({"tokens": 100}, "model"),
        ({"holdout": "100%"}, "cannot split"),
    ],
)
def test_wrong_calls(keywords, message):
    with pytest.raises(tokenmill.UsageError, match=message):
        tokenmill.mix([CHATS, PAIRS], **keywords)


def test_a_mix_never_lies_beside_another_mixs_held_out_part():
    source = write_rows("chats.jsonl", CHATS)
    tokenmill.mix([source], holdout=10, out="mix.jsonl")
    held = read_rows("mix-validation.jsonl")
    with pytest.raises(tokenmill.UsageError, match="an input is never replaced"):
        tokenmill.mix(["mix.jsonl"], holdout=10, seed=1, out="mix.jsonl", overwrite=True)
    assert read_rows("mix-validation.jsonl") == held

    # A folder in the place of a sidecar stops the job between the two parts.
    Path("mix.jsonl.meta.json").unlink()
    Path("mix.jsonl.meta.json").mkdir()
    with pytest.raises(tokenmill.Error, match="meta.json"):
        tokenmill.mix([source], holdout=10, seed=1, out="mix.jsonl", overwrite=True)
    assert read_rows("mix-validation.jsonl") != held and not Path("mix.jsonl").exists()
    Path("mix.jsonl.meta.json").rmdir()
    tokenmill.mix([source], holdout=10, seed=1, out="mix.jsonl")
    assert sorted(row["row"] for name in ("mix", "mix-validation") for row in read_rows(f"{name}.jsonl")) == [
        *range(100)
    ]

    assert "is from an earlier mix" in str(tokenmill.mix([source], out="mix.jsonl", overwrite=True))


def test_large_rows_are_written_a_few_at_a_time():
    result = tokenmill.mix([[{"text": "a" * (3 << 20)}]], rows=9)
    assert len(result.table) == 9 and max(map(len, result.table.to_batches())) == 2


@pytest.mark.parametrize("answer", ["completion", "response"])
def test_templated_strings_do_not_become_messages(answer):
    templated = {"prompt": "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n", answer: "hello<|im_end|>"}
    [dropped] = tokenmill.mix([[{"prompt": "q", answer: "a"}, templated], CHATS[:1]]).dropped
    assert dropped.row == 1 and "in a chat template already" in dropped.reason


@pytest.mark.parametrize("row", [{"text": "t"}, {"prompt": "p", "completion": "c"}])
def test_a_system_prompt_that_has_no_place_is_noted(row):
    assert "has no place for" in str(tokenmill.convert([row], system="Be brief."))
    assert "has no place for" in str(tokenmill.mix([[row]], system="Be brief."))
    assert "has no place for" not in str(tokenmill.convert(CHATS, system="Be brief."))


def test_a_first_row_without_a_label_does_not_hide_the_others():
    labels = [None, False, True]
    data = [{"prompt": f"q{row}", "completion": "a", "label": label} for row, label in enumerate(labels)]
    assert tokenmill.mix([data]).table.sort_by("row")["label"].to_pylist() == labels


def test_the_summary_counts_what_each_dataset_gives_the_holdout():
    data = {name: [{"text": f"{name} {row}"} for row in range(count)] for name, count in [("big", 1000), ("small", 5)]}
    result = tokenmill.mix(data, weights=[1, 1], rows=1000, holdout="5%")
    held = result.validation.table["source"].to_pylist()
    assert f"{held.count('big')} of big, {held.count('small')} of small" in str(result)


def test_a_held_out_file_whose_name_is_of_two_splits_is_noted():
    Path("data").mkdir()
    mixed = tokenmill.mix([CHATS], holdout="20%", out="data/train.jsonl")
    assert any("`train-validation.jsonl` in each of the splits" in note for note in mixed.summary["notes"])
    theirs = datasets.data_files.DataFilesDict.from_patterns(datasets.data_files.get_data_patterns("data"), "data")
    assert all(
        any(file.endswith("train-validation.jsonl") for file in theirs[split]) for split in ["train", "validation"]
    )
    notes = tokenmill.convert("data", split="train").summary["notes"]
    assert any("`train-validation.jsonl` is in the split `validation` as well" in note for note in notes)


def test_datasets_in_memory_are_named_by_their_place_in_the_call():
    for bad in [[{"text": "a"}, {"text": None}], {"text": ["a", None]}]:
        with pytest.raises(tokenmill.Error, match="^dataset 1, row 1: field `text`"):
            tokenmill.mix([[{"text": "a"}], bad])
    with pytest.raises(tokenmill.Error, match="^dataset 0 of `against` has no text"):
        tokenmill.dedup(CHATS, against=[{"text": "short"}])


def test_a_row_too_long_for_its_share_does_not_end_the_share(model):
    documents = [{"text": f"row {number}"} for number in range(200)] + [{"text": "word " * 5000}]
    for seed in range(6):
        (source,) = tokenmill.mix([documents], model, tokens=600, seed=seed).summary["sources"]
        assert abs(source["tokens"] - 600) < 10


def test_a_missing_label_and_an_idle_template_are_named():
    data = [{"prompt": "q", "completion": "a", "label": True}, {"prompt": "r", "completion": "b"}]
    summary = str(tokenmill.mix([data], chat_template="chatml"))
    assert "has no `label`" in summary and "options for templates had no effect" in summary
