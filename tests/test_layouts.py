"""What each layout is taken to mean, and which rows a selection picks."""

import datasets
import pytest
import torch
import trl
from binary import read_rows, write_rows
from helpers import assistant, chat, reasons, rows, user

import tokenmill


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": [assistant(chosen)], "rejected": [assistant(rejected)]}


def said(speaker, value):
    return {"from": speaker, "value": value}


ASKED, TURNS = [user("q")], "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
GREETED = [assistant("Hello!"), user("q")]
GREETED_SIDES = {"chosen": [*GREETED, assistant("a")], "rejected": [*GREETED, assistant("b")]}
SYSTEM = {"role": "system", "content": "s"}
FORKED = {"prompt": chat("q", "a"), "chosen": chat("r", "b"), "rejected": chat("s", "c")}
FORKED = {name: row["messages"] for name, row in FORKED.items()}
CASES = {
    "the only string": ({"id": 1, "body": "t"}, {"text": "t"}),
    "parts": ({"messages": [user([{"type": "text", "text": "q"}]), assistant("a")]}, chat("q", "a")),
    "sharegpt": (
        {
            "system": "s",
            "tools": '[{"name": "f"}]',
            "conversations": [
                said("human", "q"),
                said("function_call", '{"name": "f", "arguments": {"x": 1}}'),
                said("observation", "r"),
                said("gpt", "a"),
            ],
        },
        {
            "messages": [
                {"role": "system", "content": "s"},
                user("q"),
                assistant("", tool_calls=[CALL]),
                {"role": "tool", "content": "r"},
                assistant("a"),
            ],
            "tools": [{"name": "f"}],
        },
    ),
    "completion": ({"prompt": "q ", "completion": "a"}, {"prompt": "q ", "completion": "a"}),
    "instruction": ({"instruction": "q", "input": "i", "output": "a"}, chat("q\ni", "a")),
    "question": ({"Question": "q", "ANSWER": "a"}, chat("q", "a")),
    "sharegpt pair": (
        {"conversations": [said("human", "q")], "chosen": said("gpt", "a"), "rejected": said("gpt", "b")},
        pair(ASKED, "a", "b"),
    ),
    "a prompt beside whole conversations": (
        {"prompt": "q", "chosen": chat("q", "a")["messages"], "rejected": chat("q", "b")["messages"]},
        pair(ASKED, "a", "b"),
    ),
    "a greeting": (GREETED_SIDES | {"source": "a forum, and its thread"}, pair(GREETED, "a", "b")),
    "a greeting and its question": (GREETED_SIDES | {"prompt": "q"}, pair(GREETED, "a", "b")),
    "a greeting and its prompt": (GREETED_SIDES | {"prompt": GREETED}, pair(GREETED, "a", "b")),
    "a greeting in rejected messages": (
        {"messages": GREETED_SIDES["chosen"], "rejected_messages": GREETED_SIDES["rejected"]},
        pair(GREETED, "a", "b"),
    ),
    "a greeting in ranked responses": (
        {"prompt": "q", "responses": list(GREETED_SIDES.values())},
        {"prompt": GREETED, "responses": [[assistant("a")], [assistant("b")]]},
    ),
    "a greeting before a prompt of messages": (GREETED_SIDES | {"prompt": [user("q\n")]}, pair(GREETED, "a", "b")),
    "a greeting that is the history too": (GREETED_SIDES | {"history": GREETED[:1]}, pair(GREETED, "a", "b")),
    "sides that part at a question": (FORKED, FORKED),
    "sides that part at a role": (FORKED | {"prompt": ASKED, "rejected": [assistant("b")]},) * 2,
    "sides after a system prompt": (FORKED | {"prompt": [SYSTEM]},) * 2,
    "a question that one side has in parts": (
        {"chosen": [user(["", "q"]), assistant("a")], "rejected": chat("q", "b")["messages"]},
        pair(ASKED, "a", "b"),
    ),
    "transcripts after a system text": (
        {"chosen": "s\n\nHuman: q\n\nAssistant: so a", "rejected": "s\n\nHuman: q\n\nAssistant: so b"},
        pair([SYSTEM, *ASKED], "so a", "so b"),
    ),
    "a rejected answer that quotes a transcript": (
        chat("q", "a") | {"rejected_response": "Human: x\n\nAssistant: y"},
        pair(ASKED, "a", "Human: x\n\nAssistant: y"),
    ),
    "a completion that repeats its prompt": (
        {"prompt": ASKED, "completion": chat("q", "a")["messages"]},
        {"prompt": ASKED, "completion": [assistant("a")]},
    ),
    "a result that is an empty list": (
        {"messages": [*ASKED, {"role": "tool", "content": []}]},
        {"messages": [*ASKED, {"role": "tool", "content": "[]"}]},
    ),
    "responses of several turns": (GREETED_SIDES | {"prompt": [user("p")]},) * 2,
    "an answer that is a dict": ({"instruction": "q", "output": "{'from': 'Oslo'}"}, chat("q", "{'from': 'Oslo'}")),
    "transcripts": (
        {"chosen": TURNS + " yes", "rejected": TURNS + " yes, but"},
        pair(chat("a", "b", "c")["messages"], "yes", "yes, but"),
    ),
    "transcripts that part early": (
        {"chosen": TURNS + " d", "rejected": TURNS.replace("b", "x") + " e"},
        {
            "prompt": [user("a")],
            "chosen": chat("a", "b", "c", "d")["messages"][1:],
            "rejected": chat("a", "x", "c", "e")["messages"][1:],
        },
    ),
    "alpaca farm": ({"instruction": "q", "output_1": "a", "output_2": "b", "preference": "2"}, pair(ASKED, "b", "a")),
    "ranked": (
        {"prompt": "\n\nHuman: q\n\nAssistant: ", "answers": [{"answer": "a", "rank": 2}, {"answer": "b", "rank": 1}]},
        {"prompt": ASKED, "responses": [[assistant("a")], [assistant("b")]], "ranks": [2, 1]},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layout_converts_and_converts_again_to_itself(name):
    source, expected = CASES[name]
    tokenmill.convert([source], out="once.jsonl")
    tokenmill.convert("once.jsonl", out="twice.parquet")
    tokenmill.convert("twice.parquet", out="thrice.jsonl")
    assert read_rows("once.jsonl") == read_rows("thrice.jsonl") == [{"row": 0, **expected}]


@pytest.mark.parametrize("opening", ["The sky is", "天空是", "问：为什么？", "Q: 天空是"])
def test_strings_with_no_prompt_share_the_one_that_trl_finds(opening):
    space = " " if opening.isascii() else ""
    row = {"chosen": f"{opening}{space}blue", "rejected": f"{opening}{space}green"}
    expected = trl.extract_prompt(row)
    assert rows(tokenmill.convert([row]), "row") == [
        pair([user(expected["prompt"])], expected["chosen"], expected["rejected"])
    ]


@pytest.mark.parametrize("is_ranked", [False, True])
def test_a_turn_that_only_the_prompt_of_whole_conversations_has_is_warned_of(is_ranked):
    sides = {"chosen": chat("q", "a")["messages"], "rejected": chat("q", "b")["messages"]}
    row = {"responses": list(sides.values())} if is_ranked else sides
    assert "only the prompt has" in str(tokenmill.convert([row | {"prompt": [SYSTEM, *ASKED]}]))
    assert not tokenmill.convert([row | {"prompt": ASKED}]).summary["warnings"]


@pytest.mark.parametrize("file", ["once.jsonl", "once.csv"])
def test_sides_that_share_no_prompt_are_warned_of_and_read_again(file):
    row = {"chosen": [assistant("a")], "rejected": [assistant("b")]}
    assert "share no prompt" in str(tokenmill.convert([row], out=file))
    assert rows(tokenmill.convert(file), "row") == [row | {"prompt": []}]


def test_an_answer_that_differs_in_its_reasoning_stays_in_the_prompt():
    row = pair([*ASKED, assistant("a", reasoning_content="Earlier.")], "a", "b")
    assert "Earlier." in str(rows(tokenmill.convert([row])))


def test_labelled_messages_are_said_to_be_no_use_to_the_kto_trainer():
    assert "KTOTrainer" in str(tokenmill.convert([{"instruction": "q", "output": "a", "kto_tag": True}]))


def test_a_tie_is_not_a_win():
    data = [{"instruction": "q", "output_1": "a", "output_2": "b", "preference": value} for value in (1, 0, 1.5, 2.0)]
    assert reasons(tokenmill.convert(data)) == {1: "a tie", 2: "a tie"}


def test_scores_that_do_not_match_the_responses_are_named():
    data = [{"prompt": "q", "responses": ["a", "b"], "scores": scores} for scores in ([1, 2], [1, 2, 3], [])]
    result = tokenmill.convert(data)
    assert result.table["ranks"][0].as_py() == [2, 1]
    [(warning, count)] = result.summary["warnings"].items()
    assert "scores has more or fewer" in warning and count == 1


def test_a_file_in_another_layout_is_named_as_such(cli):
    chats = write_rows("chats.jsonl", [chat("q", "a")])
    pairs = write_rows("pairs.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "b"}])
    error = cli("convert", pairs, chats, "--out", "both.jsonl", code=1).stderr
    assert "chats.jsonl, line 1" in error and "in the layout `chat`, and the job reads `pair`" in error
    broken = write_rows("broken.jsonl", [chat("q", "a") | {"prompt": "q", "chosen": [3], "rejected": "b"}])
    assert "in the layout" not in cli("convert", pairs, broken, "--out", "both.jsonl", code=1).stderr


def test_a_filter_that_no_row_passes_is_named():
    with pytest.raises(tokenmill.Error, match="no row's `topic` has the value"):
        tokenmill.convert([{"text": "t", "topic": "a", "year": 1}], where={"year": 1, "topic": ["a", "b"]})
    with pytest.raises(tokenmill.Error, match="names no column: `yaer`"):
        tokenmill.convert([{"text": "t", "topic": "a", "year": 1}], where={"topic": "b", "yaer": 1})


def test_columns_that_fit_several_layouts():
    both = chat("q", "a") | {"prompt": "q", "chosen": "a", "rejected": "b"}
    summary = tokenmill.convert([both]).summary
    assert summary["layout"] == "pair" and "`chat`" in summary["notes"][0]
    assert tokenmill.convert([both], layout="chat").summary["layout"] == "chat"
    with pytest.raises(tokenmill.Error, match="`text`, `instruction`"):
        tokenmill.convert([{"text": "t", "question": "q", "answer": "a"}])
    mapped = tokenmill.convert(
        [{"q": "q", "good": "a", "bad": "b"}], column={"prompt": "q", "chosen": "good", "rejected": "bad"}
    )
    assert mapped.table.to_pylist() == [{"row": 0, **pair(ASKED, "a", "b")}]


NUMBERED = [{"text": str(index), "id": index, "tags": ["even", "odd"][index % 2 :]} for index in range(250)]


def picked(**options):
    table = tokenmill.convert(NUMBERED, **options).table
    assert table["text"].to_pylist() == [str(row) for row in table["row"].to_pylist()]
    return table["row"].to_pylist()


@pytest.mark.parametrize("split", ["[:7]", "[-20:-10]", "[1%:3%]", "[-5%:]", "[:3]+train[-2:]", "[240:999]"])
def test_slices_are_those_of_datasets(split):
    source = write_rows("a.jsonl", NUMBERED)
    expected = datasets.load_dataset("json", data_files=source, split=f"train{split}", cache_dir="cache")
    assert picked(split=f"train{split}") == list(expected["id"])


@pytest.mark.parametrize("seed", [0, 42, 2**32 + 5])
def test_a_sample_is_that_of_torch(seed):
    assert (
        picked(sample=30, seed=seed) == torch.randperm(250, generator=torch.Generator().manual_seed(seed))[:30].tolist()
    )


def test_shards_are_those_of_datasets():
    for index in range(7):
        expected = datasets.Dataset.from_list(NUMBERED).shard(7, index, contiguous=True)
        assert picked(shard=f"{index + 1}/7") == list(expected["id"])


def test_selections_apply_in_their_order():
    assert picked(split="train[10:]", where={"tags": "even"}, indices=[3, 0, 3, 1, 2], limit=4, shard="2/2") == [16, 12]
    with pytest.raises(tokenmill.Error, match="no rows"):
        picked(where={"id": 999})


@pytest.mark.parametrize("row", [{"chosen": "The sky is blue", "rejected": "The sky is green"}, {"body": "A text"}])
def test_the_row_index_in_a_csv_file_is_not_taken_for_text(row):
    tokenmill.dedup([row], out="rows.csv")
    assert tokenmill.convert("rows.csv").table == tokenmill.convert([row]).table


def test_a_number_may_be_a_pairs_prompt():
    with pytest.raises(tokenmill.Error, match="If `number` holds it"):
        tokenmill.convert([{"number": "91", "chosen": "It is composite", "rejected": "It is prime"}])


def test_a_second_list_of_scores_is_named():
    data = [{"instruction": "q", "generations": ["a", "b"], "ratings": [1, 5], "scores": [0.9, 0.1]}]
    assert "ranks come from `scores`. To go by `ratings`" in str(tokenmill.convert(data))
    by_ratings = tokenmill.convert(data, column={"scores": "ratings"})
    assert by_ratings.table["ranks"][0].as_py() == [2, 1] and "ranks come from" not in str(by_ratings)


def test_a_short_column_beside_token_ids_is_not_taken_for_their_text():
    ids = list(range(5, 40))
    for tokenized in (ids, [ids, ids]):
        with pytest.raises(tokenmill.Error, match="no layout fits"):
            tokenmill.dedup([{"input_ids": tokenized, "topic": "maths"}])
    padded = tokenmill.convert([{"input_ids": [1, 7, 2] + [0] * 100, "sentence": "Hello"}])
    assert rows(padded, "row") == [{"text": "Hello"}] and "took `sentence`" in str(padded)
