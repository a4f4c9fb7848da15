"""`dedup`, against sets of words in plain Python."""

import json
import random
import re
from pathlib import Path

import pytest
from binary import read_rows, write_rows
from helpers import assistant, chat, rows, user

import tokenmill

HAN = [chr(code) for code in range(0x4E00, 0x4F00)]


def text(generator, count):
    return " ".join(f"w{generator.randrange(5000)}" for _ in range(count))


def grams(content, size=5):
    words = re.findall(r"[\u4e00-\u9fff]|[^\W\u4e00-\u9fff]+", content.lower())
    return {tuple(words[start : start + size]) for start in range(len(words) - size + 1)}


def details(result):
    return {dropped.row: dropped.detail for dropped in result.dropped}


def test_equal_conversations_are_copies_whatever_their_other_columns():
    data = [chat("a", "b") | {"id": 0}, chat("a", "B") | {"id": 1}, chat("a", "b") | {"id": 2}]
    data += [{"messages": [{"content": "a", "role": "human", "name": None}, assistant("b")], "id": 3}]
    result = tokenmill.dedup(data)
    assert rows(result, "messages") == [{"row": 0, "id": 0}, {"row": 1, "id": 1}]
    assert details(result) == {2: "row 0", 3: "row 0"}
    assert tokenmill.dedup(data, indices=[1, 2, 1]).table["row"].to_pylist() == [1, 2]


@pytest.mark.parametrize("threshold", [0.5, 0.8, 0.95])
@pytest.mark.parametrize("script", ["latin", "han"])
def test_near_copies_are_those_of_the_exact_similarity(threshold, script):
    generator, texts = random.Random(f"{threshold}{script}"), []
    word = (lambda: generator.choice(HAN)) if script == "han" else lambda: text(generator, 1) + generator.choice(" ,\n")
    for _ in range(60):
        words = [word() for _ in range(generator.randrange(20, 300))]
        for _ in range(3):
            texts.append("".join(words).upper() if generator.random() < 0.3 else "".join(words))
            for _ in range(generator.randrange(1, 5)):
                words[generator.randrange(len(words))] = word()
    generator.shuffle(texts)
    sets = list(map(grams, texts))
    similar = lambda a, b: len(sets[a] & sets[b]) / len(sets[a] | sets[b]) >= threshold  # noqa: E731
    expected = [row for row in range(len(texts)) if any(similar(row, earlier) for earlier in range(row))]
    found = details(tokenmill.dedup([{"text": each} for each in texts], near=threshold))
    assert list(found) == expected and 0 < len(expected) < 121
    assert all(similar(row, int(re.search(r"\d+", detail)[0])) for row, detail in found.items())


def test_a_shared_system_prompt_or_template_makes_no_copy():
    generator = random.Random(0)
    system = {"role": "system", "content": text(generator, 2000)}
    template = text(generator, 70)
    data = [{"messages": [system, user(template), assistant(text(generator, 15))]} for _ in range(1500)]
    data.append({"messages": [user(template), assistant(data[3]["messages"][2]["content"] + " more")]})
    assert list(details(tokenmill.dedup(data, near=0.8))) == [1500]


def test_copies_are_found_among_rows_that_a_long_template_makes_nearly_alike():
    generator = random.Random(0)
    template = text(generator, 204)
    endings = [text(generator, 30).split() for _ in range(1000)]
    endings += [ending[:12] + text(generator, 18).split() for ending in endings[:100]]
    texts = [" ".join([template, *ending]) for ending in endings]
    similarity = lambda a, b: len(grams(a) & grams(b)) / len(grams(a) | grams(b))  # noqa: E731
    assert similarity(texts[0], texts[1]) < 0.8 < similarity(texts[0], texts[1000]) < 0.86
    found = details(tokenmill.dedup({"text": texts}, near=0.8))
    assert len(found) >= 99 and all(detail.startswith(f"row {row - 1000},") for row, detail in found.items())


def test_the_summary_says_where_a_long_template_may_hide_copies():
    generator = random.Random(0)
    template = text(generator, 204)
    endings = [text(generator, 30) for _ in range(200)]
    result = tokenmill.dedup({"text": [f"{template} {ending}" for ending in endings]}, near=0.8)
    assert result.dropped == [] and "may have missed some copies" in str(result)
    copies = tokenmill.dedup({"text": [f"{template} {number}" for number in range(200)] + endings}, near=0.8)
    assert len(copies.dropped) == 199 and copies.summary["notes"] == []


def test_a_leak_is_found_within_the_json_of_a_call_or_its_result():
    leak = "\n".join(text(random.Random(seed), 10) + " é" for seed in range(2))

    def trace(arguments, result):
        call = {"type": "function", "function": {"name": "run", "arguments": arguments}}
        return {"messages": [user("Go."), assistant("", tool_calls=[call]), {"role": "tool", "content": result}]}

    as_json = json.dumps({"code": leak})
    data = [trace({}, "ok"), trace({"code": leak}, "ok"), trace(as_json, "fine"), trace({}, as_json)]
    for test_row in ({"question": leak}, trace({}, as_json), trace(as_json, "ok")):
        assert list(details(tokenmill.dedup(data, against=[test_row]))) == [1, 2, 3]


def test_overlap_with_a_test_set():
    generator = random.Random(0)
    long, short, too_short = (text(generator, count).split() for count in (30, 8, 7))
    chinese = "".join(generator.sample(HAN, 20))
    write_rows("test.jsonl", [{"q": " ".join(long)}, {"nested": [{"a": " ".join(short)}]}, {"q": " ".join(too_short)}])
    within = lambda words: f"Before, {'; '.join(words).upper()}! After"  # noqa: E731
    data = [
        chat("x", within(long[5:18])),
        chat(within(long[5:17]), "x"),
        chat(" ".join(long[:7]), " ".join(long[7:14])),
        chat(within(short), "x"),
        chat(within(too_short), "x"),
        chat(f"问:{chinese[2:15]}。", "x"),
        chat(chinese[2:14], "x"),
    ]
    found = details(tokenmill.dedup(data, against=["test.jsonl", [{"question": chinese}]]))
    assert list(found) == [0, 3, 5] and (found[0], found[3]) == ("row 0 of test.jsonl", "row 1 of test.jsonl")
    assert found[5] == "row 0 of dataset 1 of `against`"
    with pytest.raises(tokenmill.Error, match="no text of 8 words"):
        tokenmill.dedup(data, against=[{"q": "short"}])
    with pytest.raises(tokenmill.UsageError, match="is an input"):
        tokenmill.dedup(data, against="test.jsonl", out="test.jsonl", overwrite=True)


def test_shards_drop_the_copies_of_other_shards_and_bad_rows_are_listed():
    write_rows("data.jsonl", [{"text": f"text {row % 3}"} for row in range(8)] + [{"text": 5}])
    with pytest.raises(tokenmill.Error, match="data.jsonl, line 9"):
        tokenmill.dedup("data.jsonl")
    for shard in ("1/2", "2/2"):
        tokenmill.dedup("data.jsonl", shard=shard, skip_bad_rows=True, out="out.jsonl")
    merged = tokenmill.merge("out.jsonl", out="merged.jsonl")
    assert [row["row"] for row in read_rows("merged.jsonl")] == [0, 1, 2] and list(details(merged)) == list(range(3, 9))


def test_an_overlap_is_found_where_the_layout_cuts_a_text_in_two():
    words = text(random.Random(1), 16).split()
    opening, rest = " ".join(words[:8]), " " + " ".join(words[8:])
    against = [{"question": opening + rest}]
    for cut, clean in [
        ({"prompt": opening, "completion": rest}, {"prompt": opening, "completion": " no"}),
        (
            {"chosen": opening + " no", "rejected": opening + rest},
            {"chosen": opening + " a", "rejected": opening + " b"},
        ),
    ]:
        assert list(details(tokenmill.dedup([clean, cut], against=against))) == [1]
    apart = {"prompt": opening, "chosen": rest, "rejected": "no"}
    assert not tokenmill.dedup([apart], against=against).dropped


def test_a_short_turn_of_a_test_set_counts_however_its_chat_is_written():
    question = text(random.Random(2), 9)
    messages = chat(question, "Something else entirely.")["messages"]
    for spelled in (messages, json.dumps(messages), f"\n\nHuman: {question}\n\nAssistant: Something else entirely."):
        assert list(details(tokenmill.dedup([chat("a", "b"), chat(question, "c")], against=[{"x": spelled}]))) == [1]


def test_the_columns_that_are_not_compared_are_named():
    data = [{"question": "Which is true?", "choices": choices, "answer": "B"} for choices in (["a", "b"], ["c", "d"])]
    assert "compared without `choices`" in str(tokenmill.dedup(data))


def test_ids_of_64_bits_tell_rows_apart_and_inspect_counts_the_same_copies():
    def trace(number):
        call = {"type": "function", "function": {"name": "get", "arguments": {"id": number}}}
        return {"messages": [user("Go."), assistant("", tool_calls=[call])]}

    traces = [trace(number) for number in (2**60, 2**60 + 1, 2**80, 2**80 + 1, 2**60)]
    ranked = [{"prompt": "?", "responses": ["a", "b"], "ranks": ranks} for ranks in ([1, 2], [2, 1])]
    for data in (traces, ranked):
        assert details(tokenmill.dedup(data)) == {len(data) - 1: "row 0"}
        assert tokenmill.inspect(data).summary["counts"]["duplicates"] == 1


def test_a_combining_mark_ends_no_word():
    short, long = "प्रश्न का स्पष्ट उत्तर", "one two three four five six seven eight"
    assert not tokenmill.dedup({"text": [f"यह {short} है"]}, against={"text": [short, long]}).dropped
    assert tokenmill.dedup({"text": [long.replace(" four", " ❤️ four")]}, against={"text": [long]}).dropped


def test_bad_rows_of_a_test_set_can_be_skipped_and_are_named():
    text = "one two three four five six seven eight"
    Path("test.jsonl").write_text(json.dumps({"text": text}) + "\n{broken\n")
    result = tokenmill.dedup({"text": [text, "b"]}, against="test.jsonl", skip_bad_rows=True)
    assert [row.row for row in result.dropped] == [0] and "has 1 malformed row" in str(result)


@pytest.mark.parametrize("mark", ["\u200c", "\u200d", "\ufe0f", "\ufe0f\u20e3"])
def test_a_mark_that_only_changes_how_a_word_is_drawn_hides_no_overlap(mark):
    text = "one two three 4 five six seven eight"
    assert tokenmill.dedup({"text": [text.replace("4", f"4{mark}")]}, against={"text": [text]}).dropped


def test_shards_with_other_verdicts_are_refused_by_what_gave_those():
    words = text(random.Random(0), 60)
    data = {"text": [words, "other", f"{words} end", "last"]}
    tokenmill.dedup(data, shard="1/2", out="out.jsonl")
    tokenmill.dedup(data, shard="2/2", near=0.5, out="out.jsonl")
    with pytest.raises(tokenmill.Error, match="near") as refusal:
        tokenmill.merge("out.jsonl", out="merged.jsonl")
    assert "scores" not in str(refusal.value)
