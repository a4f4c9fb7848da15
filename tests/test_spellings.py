"""Rows as other trainers and vendors spell them, each beside the TRL row that its own documentation says it means."""

import csv
import json
import re
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from binary import read_rows, write_rows
from helpers import assistant, chat, reasons, rows, user

import tokenmill


def role(name):
    return lambda content, **more: {"role": name, "content": content, **more}


def said(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


def parts(speaker, *items):
    return {"role": speaker, "parts": list(items)}


def pair(prompt, chosen="a", rejected="b"):
    return {"prompt": prompt, "chosen": [assistant(chosen)], "rejected": [assistant(rejected)]}


def ranked(answers, ranks):
    return {"prompt": [user("q")], "responses": [[assistant(answer)] for answer in answers], "ranks": ranks}


def call(**more):
    return {"type": "function", "function": FUNCTION_CALL, **more}


system, tool = role("system"), role("tool")
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
FUNCTION_CALL = {"name": "f", "arguments": {"x": 1}}
AS_TEXT = {"name": "f", "arguments": '{"x":1}'}
WRITTEN = json.dumps(FUNCTION_CALL)
TOOLS = [{"type": "function", "function": FUNCTION}]
QA = chat("q", "a")["messages"]
EARLIER = chat("hi", "ho")["messages"]
INSTRUCTED = {"messages": [system("s"), *QA]}
CALLED = [user("q"), assistant("", tool_calls=[call()]), tool("r"), assistant("a")]
CALLED_BY_ID = [user("q"), assistant("", tool_calls=[call(id="7")]), tool("r", tool_call_id="7"), assistant("a")]
UNLEARNED = {"messages": [user("hi"), assistant("ho", weight=0), *QA]}

SPELLINGS = {
    "LangChain's pairs of role and content": ({"messages": [["system", "s"], ["human", "q"], ["ai", "a"]]}, INSTRUCTED),
    "a question that is the name of a role": ({"messages": [["AI", "a"]]}, chat("AI", "a")),
    "role pairs after a message": ({"messages": [system("s"), ["human", "q"], ["ai", "a"]]}, INSTRUCTED),
    "a history whose question is the name of a role": (
        {"query": "q", "response": "a", "history": [["AI", "ho"]]},
        {"messages": [user("AI"), assistant("ho"), *QA]},
    ),
    "a context that ends with the worse response": (
        {"context": QA, "response1": "a", "response2": "b", "overall_preference": 1},
        pair([user("q")], "b", "a"),
    ),
    "swift's tool roles": (
        {"messages": [user("q"), role("tool_call")(WRITTEN), role("tool_response")("r"), assistant("a")]},
        {"messages": CALLED},
    ),
    "swift's parallel calls after text": (
        {"messages": [user("q"), assistant("t"), role("tool_call")(WRITTEN), role("tool_call")(WRITTEN)]},
        {"messages": [user("q"), assistant("t", tool_calls=[call(), call()])]},
    ),
    "swift's flag on the first of two calls": (
        {"messages": [user("q"), role("tool_call")(WRITTEN, loss=False), role("tool_call")(WRITTEN)]},
        {"messages": [user("q"), assistant("", tool_calls=[call(), call()], weight=0)]},
    ),
    "swift's exchanges": (
        {"system": "s", "conversation": [{"human": "hi", "assistant": "ho"}, {"human": "q", "assistant": "a"}]},
        {"messages": [system("s"), *EARLIER, *QA]},
    ),
    "swift's query": ({"query": "q", "response": "a", "history": [["hi", "ho"]]}, {"messages": EARLIER + QA}),
    "swift's rejected response": ({"messages": EARLIER + QA, "rejected_response": "b"}, pair([*EARLIER, user("q")])),
    "swift's rejected messages": (
        {"messages": QA, "rejected_messages": [user("q"), assistant("b")]},
        pair([user("q")]),
    ),
    "swift's rejected trajectory": (
        {"messages": CALLED, "rejected_response": [assistant("b")]},
        pair([user("q")]) | {"chosen": CALLED[1:]},
    ),
    "swift's query with a rejected response": (
        {"query": "q", "response": "a", "rejected_response": "b", "history": [["hi", "ho"]]},
        pair([*EARLIER, user("q")]),
    ),
    "llama-factory's reasoning before a call": (
        {"conversations": [said("human", "q"), said("function_call", f"<think>\nt\n</think>\n\n{WRITTEN}")]},
        {"messages": [user("q"), assistant("", reasoning_content="t", tool_calls=[call()])]},
    ),
    "llama-factory's tagged calls": (
        {"conversations": [said("human", "q"), said("function_call", f"t\n<tool_call>\n{WRITTEN}\n</tool_call>")]},
        {"messages": [user("q"), assistant("t", tool_calls=[call()])]},
    ),
    "llama-factory's parts": (
        {
            "messages": [
                user([{"type": "text", "value": "q"}], loss_weight=1.0),
                assistant([{"type": "reasoning", "value": "t"}, {"type": "tool_call", "value": WRITTEN}]),
            ]
        },
        {"messages": [user("q"), assistant("", reasoning_content="t", tool_calls=[call()])]},
    ),
    "llama-factory's kto tag": (
        {"instruction": "q", "output": "a", "kto_tag": False},
        chat("q", "a") | {"label": False},
    ),
    "trl's unpaired": ({"prompt": "q", "completion": "a", "label": False},) * 2,
    "axolotl's flag on a sharegpt turn": (
        {"conversations": [said("human", "hi"), said("gpt", "ho", train=False), said("human", "q"), said("gpt", "a")]},
        UNLEARNED,
    ),
    "torchtune's mask": ({"messages": [user("hi"), assistant("ho", masked=True), *QA]}, UNLEARNED),
    "a flag on an exchange": (
        {"conversation": [{"input": "hi", "output": "ho", "loss": False}, {"input": "q", "output": "a"}]},
        UNLEARNED,
    ),
    "xtuner": ({"conversation": [{"system": "s", "input": "q", "output": "a"}]}, INSTRUCTED),
    "openai's functions": (
        {
            "functions": [FUNCTION],
            "messages": [user("q"), assistant(None, function_call=AS_TEXT), role("function")("r"), assistant("a")],
        },
        {"messages": CALLED, "tools": TOOLS},
    ),
    "openai's arguments as text": (
        {
            "messages": [
                user("q"),
                assistant(None, tool_calls=[call(id="7") | {"function": AS_TEXT}]),
                *CALLED_BY_ID[2:],
            ]
        },
        {"messages": CALLED_BY_ID},
    ),
    "openai's preferences": (
        {
            "input": {"messages": [role("developer")("s"), user("q")], "tools": TOOLS},
            "preferred_output": [assistant("a")],
            "non_preferred_output": [assistant("b")],
        },
        pair([role("developer")("s"), user("q")]) | {"tools": TOOLS},
    ),
    "openai's responses": (
        {
            "input": [user("q")],
            "output": [
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "t"}]},
                {"type": "function_call", "call_id": "7", **AS_TEXT},
                {"type": "function_call_output", "call_id": "7", "output": "r"},
                assistant([{"type": "output_text", "text": "a"}]),
            ],
        },
        {"messages": [user("q"), CALLED_BY_ID[1] | {"reasoning_content": "t"}, *CALLED_BY_ID[2:]]},
    ),
    "anthropic": (
        {
            "system": [{"type": "text", "text": "s"}],
            "tools": [{"name": "f", "description": "d", "input_schema": SCHEMA}],
            "messages": [
                user([{"type": "text", "text": "q"}]),
                assistant([{"type": "tool_use", "id": "7", "name": "f", "input": {"x": 1}}]),
                user([{"type": "tool_result", "tool_use_id": "7", "content": "r"}, {"type": "text", "text": "so?"}]),
                assistant([{"type": "thinking", "thinking": "t"}, {"type": "text", "text": "a"}]),
            ],
        },
        {
            "messages": [system("s"), *CALLED_BY_ID[:3], user("so?"), assistant("a", reasoning_content="t")],
            "tools": TOOLS,
        },
    ),
    "bedrock": (
        {
            "system": [{"text": "s"}],
            "toolConfig": {"tools": [{"toolSpec": {"name": "f", "description": "d", "inputSchema": {"json": SCHEMA}}}]},
            "messages": [
                user([{"text": "q"}]),
                assistant([{"toolUse": {"toolUseId": "7", "name": "f", "input": {"x": 1}}}]),
                user([{"toolResult": {"toolUseId": "7", "content": [{"text": "r"}]}}]),
                assistant([{"text": "a"}]),
            ],
        },
        {"messages": [system("s"), *CALLED_BY_ID], "tools": TOOLS},
    ),
    "vertex": (
        {
            "systemInstruction": parts("system", {"text": "s"}),
            "tools": [{"functionDeclarations": [FUNCTION]}],
            "contents": [
                parts("user", {"text": "q"}),
                parts("model", {"text": "t", "thought": True}, {"functionCall": {"name": "f", "args": {"x": 1}}}),
                parts("user", {"functionResponse": {"name": "f", "response": {"y": ["é", "z"]}}}),
            ],
        },
        {
            "messages": [
                system("s"),
                user("q"),
                assistant("", reasoning_content="t", tool_calls=[call()]),
                tool(json.dumps({"y": ["é", "z"]}, ensure_ascii=False), name="f"),
            ],
            "tools": TOOLS,
        },
    ),
    "cohere": ({"messages": [role("System")("s"), role("User")("q"), role("Chatbot")("a")]}, INSTRUCTED),
    "orca": ({"id": "1", "system_prompt": "s", "question": "q", "response": "a"}, INSTRUCTED),
    "dolly": ({"instruction": "q", "context": "c", "response": "a", "category": "x"}, chat("q\nc", "a")),
    "maths": ({"problem": "q", "solution": "a", "answer": "4"}, chat("q", "a")),
    "alpaca with its text": ({"instruction": "q", "input": "", "output": "a", "text": "Q: q A: a"}, chat("q", "a")),
    "a pair's history": (
        {"instruction": "q", "input": "i", "chosen": "a", "rejected": "b", "history": [["hi", "ho"]]},
        pair([*EARLIER, user("q\ni")]),
    ),
    "rewardbench 2": ({"prompt": "q", "chosen": ["a"], "rejected": ["b", "c"]}, ranked("abc", [1, 2, 2])),
    "nemo": (
        {
            "context": [user("q")],
            "completions": [{"rank": 1, "completion": [assistant("a")]}, {"rank": 0, "completion": [assistant("b")]}],
        },
        ranked("ab", [1, 0]),
    ),
    "ultrafeedback": (
        {
            "instruction": "q",
            "completions": [{"response": "a", "overall_score": 2}, {"response": "b", "overall_score": 9}],
        },
        ranked("ab", [2, 1]),
    ),
    "distilabel": (
        {"instruction": "q", "generations": ["a", "b", "c"], "ratings": [3, 5, 3]},
        ranked("abc", [2, 1, 2]),
    ),
    "helpsteer 3": (
        {"context": [user("q")], "response1": "a", "response2": "b", "overall_preference": -1},
        pair([user("q")]),
    ),
    "a refusal": ({"messages": [user("q"), assistant("", refusal="a")]}, chat("q", "a")),
    "columns that are blank": ({"messages": QA, "chosen": "", "rejected": ""}, chat("q", "a")),
    "the chosen conversation as the prompt": ({"messages": QA, "chosen": "a", "rejected": "b"}, pair([user("q")])),
    "whole conversations as responses": (
        {"prompt": "q", "responses": [QA, chat("q", "b")["messages"]], "ranks": [2, 1]},
        ranked("ab", [2, 1]),
    ),
    "a response that is a call": (
        {"prompt": "q", "completions": [{"response": "", "tool_calls": [call()], "score": 2}]},
        ranked("a", [1]) | {"responses": [CALLED[1:2]]},
    ),
    "a response with thinking": (
        {"prompt": "q", "responses": [{"response": "a", "thinking": "t", "score": 2}]},
        ranked("a", [1]) | {"responses": [[assistant("a", thinking="t")]]},
    ),
    "vercel's result": (
        {"messages": [*CALLED_BY_ID[:2], tool([{"type": "tool-result", "toolCallId": "7", "result": "r"}]), *QA[1:]]},
        {"messages": CALLED_BY_ID},
    ),
    "a function with parameters for arguments": (
        {"messages": [user("q"), assistant("", tool_calls=[{"function": {"name": "f", "parameters": {"x": 1}}}])]},
        {"messages": CALLED[:2]},
    ),
    "a part with JSON as its value": (
        {"messages": [*CALLED[:2], tool([{"type": "json", "value": {"x": 1}}])]},
        {"messages": [*CALLED[:2], tool('{"x": 1}')]},
    ),
    "olmo's calls without content": (
        {"messages": [user("q"), assistant(None, function_calls="f(x=1)")]},
        {"messages": [user("q"), assistant("", function_calls="f(x=1)")]},
    ),
    "two turns that each have reasoning": (
        {"messages": [user("q"), assistant("", reasoning_content="r"), assistant("a", reasoning_content="s")]},
    )
    * 2,
    "reasoning before an answer that has none": (
        {"messages": [user("q"), assistant("", reasoning_content="r"), assistant("a", reasoning_content="")]},
        {"messages": [user("q"), assistant("a", reasoning_content="r")]},
    ),
    "an answer that repeats its prompt after a system prompt": (
        {"instruction": [user("q")], "output": [role("system")("s"), *QA]},
        {"messages": [role("system")("s"), *QA]},
    ),
    "an answer that repeats its prompt without the system prompt": (
        {"prompt": [role("system")("s"), user("q")], "completion": QA},
        {"prompt": [role("system")("s"), user("q")], "completion": [assistant("a")]},
    ),
    "null scores beside a response's own": (
        {"prompt": "q", "responses": [{"response": "a", "score": 1}], "scores": [None]},
        ranked("a", [1]),
    ),
    "reasoning that is given twice": (
        {"messages": [assistant([*({"thinking": text} for text in "tu"), {"text": "a"}], reasoning_content="t\nu")]},
        {"messages": [assistant("a", reasoning_content="tu")]},
    ),
    "reasoning beside an empty part": (
        {"messages": [assistant([{"thinking": ""}, {"text": "a"}], reasoning_content="t")]},
        {"messages": [assistant("a", reasoning_content="t")]},
    ),
    "a blank input beside an exchange's question": (
        {"conversation": [{"instruction": "q", "input": "", "output": "a"}]},
        chat("q", "a"),
    ),
    "blank arguments beside parameters": (
        {
            "messages": [
                user("q"),
                assistant("", tool_calls=[{"function": {"name": "f", "arguments": "", "parameters": {"x": 1}}}]),
            ]
        },
        {"messages": CALLED[:2]},
    ),
    "blank content beside a result": (
        {"messages": [*CALLED[:2], tool([{"type": "tool_result", "content": "", "output": "r"}])]},
        {"messages": [*CALLED[:2], tool("r")]},
    ),
    "pku": ({"prompt": "q", "response_0": "b", "response_1": "a", "better_response_id": 1}, pair([user("q")])),
}


def as_csv(row):
    with open("a.csv", "w", newline="") as file:
        cells = [cell if isinstance(cell, str | bool) else json.dumps(cell) for cell in row.values()]
        csv.writer(file).writerows([[name.upper() for name in row], cells])
    return "a.csv"


def as_parquet(row):
    """Arrow gives each message the fields of all, as nulls. A column of mixed types can only be JSON."""
    columns = {}
    for name, value in row.items():
        try:
            columns[name] = pa.array([value])
        except pa.ArrowException:
            columns[name] = pa.array([json.dumps(value)])
    pq.write_table(pa.table(columns), "a.parquet")
    return "a.parquet"


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_means_the_same_in_every_format(name):
    source, expected = SPELLINGS[name]
    for path in (write_rows("a.jsonl", [source]), as_csv(source), as_parquet(source)):
        tokenmill.convert(path, out="out.jsonl", overwrite=True)
        assert read_rows("out.jsonl") == [{"row": 0, **expected}], path


@pytest.mark.parametrize("indent", [None, 1])
def test_a_row_may_be_an_array_of_messages(indent):
    conversations = [[user("q" * 10_000), assistant("a")], QA]
    Path("lines.jsonl").write_text("\n".join(json.dumps(each, indent=indent) for each in conversations))
    Path("array.json").write_text(json.dumps(conversations, indent=indent))
    for path in ("lines.jsonl", "array.json"):
        assert rows(tokenmill.convert(path), "row") == [{"messages": each} for each in conversations]
    Path("documents.json").write_text(json.dumps([{"role": "user", "text": "t", "id": 1}]))
    assert rows(tokenmill.convert("documents.json"), "row") == [{"text": "t"}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "a.png"}}])]}, r"content\[0\].*`image_url`"),
        (
            chat("q", [{"type": "tool_use", "name": "f", "input": {}}, {"type": "tool_result", "content": "r"}]),
            "result follows a call within one turn",
        ),
        ({"contents": [parts("user", {"text": "q"}, {"fileData": {"fileUri": "a.png"}})]}, "`fileData`"),
        ({"messages": [user("q", images=["a.png"])]}, "images`: only text"),
        ({"messages": [user("q"), assistant("a", images=[], audio={"id": "1"})]}, "audio`: only text"),
        ({"prompt": "q", "answers": [{"answer": "a", "rank": 1, "images": ["a.png"]}]}, "images`: only text"),
        ({"messages": [user("<image>q"), assistant("a")], "images": ["a.png"]}, "`images`.*`<image>`"),
        ({"messages": [tool([{"type": "image", "source": {}}])]}, "`image`"),
        ({"messages": [assistant([{"type": "redacted_thinking", "data": "x"}])]}, "`redacted_thinking`"),
        ({"messages": [assistant("ab", train_detail=[{"begin_offset": 0, "train": False}])]}, "only a part"),
        ({"messages": [assistant([{"type": "text", "text": "a", "train": False}, {"text": "b"}])]}, "only a part"),
        ({"messages": [assistant("", tool_calls=[{"name": "f", "kwargs": {"x": 1}}])]}, "`kwargs` is not read"),
        ({"messages": [tool([{"type": "tool_result", "data": "r"}])]}, "`data` is not read"),
        ({"messages": [assistant([{"type": "thinking", "thinking": "t"}], reasoning_content="u")]}, "other reasoning"),
        ({"messages": [assistant("a", loss="perhaps")]}, "loss`: expected true, false or a number"),
        ({"query": "q", "response": "a", "history": "[['hi', 'ho']]"}, "Python's repr"),
        ({"conversation": [{"instruction": "i", "input": "q", "output": "a"}]}, "instruction`: the item has more"),
        ({"prompt": "q", "chosen": "{'from': 'gpt', 'value': 'a'}", "rejected": "b"}, "Python's repr"),
        ({"id": "a1", "turns": [["q", "a"]]}, "no layout fits"),
        ({"system": "s", "count": 1}, "no layout fits"),
        ({"query": "q", "response": ""}, "its first rows have nothing in `response`"),
        ({"source": "web", "data": {"exchange": ["a question", "its answer"]}}, "no layout fits"),
        ({"prompt": "q", "completions": ["step 1", "step 2"], "labels": [True, False]}, "no layout fits"),
    ],
)
def test_what_cannot_be_read_whole_is_refused_by_name(row, message):
    with pytest.raises(tokenmill.Error, match=message):
        tokenmill.convert([row])


def test_the_fields_of_messages_that_mean_nothing_to_us_are_named():
    messages = [*CALLED_BY_ID, assistant("t", channel="analysis", thinking="t", recipient=None)]
    [note] = tokenmill.convert([{"messages": messages}]).summary["notes"]
    assert note.startswith("messages also have `channel`, which")


def test_an_empty_rejected_response_makes_no_pair():
    with pytest.raises(tokenmill.Error, match="not a pair"):
        tokenmill.convert([{"messages": QA, "rejected_response": rejected} for rejected in ("b", "")])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"id": "1", "data": {"turns": QA}}, chat("q", "a")),
        ({"id": "1", "exchange": [{"a": "a", "q": "q"}]}, chat("q", "a")),
        ({"log": [{"speaker": "customer", "utterance": "q"}, {"speaker": "agent", "utterance": "a"}]}, chat("q", "a")),
        ({"messages": [{"author": "user", "body": "q"}, {"author": "ai", "body": "a"}]}, chat("q", "a")),
        ({"item": {"prompt": "q", "chosen": "a", "rejected": "b"}}, pair([user("q")])),
        ({"Bad answer": "b", "Good answer": "a", "$(ask) q": "x", "my question": "q"}, pair([user("q")])),
        ({"bad": chat("q", "b")["messages"], "good": QA}, pair([user("q")])),
        ({"title": "t", "body": "b"}, {"text": "b"}),
        ({"query": "q", "passage": "a"}, chat("q", "a")),
    ],
)
def test_the_flags_that_an_error_suggests_read_the_file(cli, row, expected):
    command = ["convert", write_rows("a.jsonl", [row]), "--out", "out.jsonl"]
    [flags] = re.findall("probably read it: `(.*?)`", cli(*command, code=1).stderr)
    cli(*command, *shlex.split(flags))
    assert read_rows("out.jsonl") == [{"row": 0, **expected}]


@pytest.mark.parametrize("prompt", ["query", "Question", "instruction"])
def test_a_prompt_beside_documents_gets_the_flag_that_reads_both(cli, prompt):
    command = ["convert", write_rows("a.jsonl", [{prompt: "q", "text": "a"}]), "--json"]
    notes = json.loads(cli(*command, "--out", "documents.jsonl").stdout)["notes"]
    [flags] = re.findall(f"the response to `{prompt}`, pass `(.*?)`", str(notes))
    assert "the response to" not in cli(*command, "--out", "out.jsonl", *shlex.split(flags)).stdout
    assert read_rows("out.jsonl") == [{"row": 0, **chat("q", "a")}]
    assert "the response to" not in str(tokenmill.convert([{prompt: 5, "text": "a"}]))


@pytest.mark.parametrize("row", [{"frage": "q", "antwort": "a"}, {"id": "1", "log": [{"x": "q", "y": "a"}]}])
def test_no_column_is_suggested_by_its_place(row):
    with pytest.raises(tokenmill.Error) as refusal:
        tokenmill.convert([row])
    assert set(re.findall(r"--column \w+=(\w+)", str(refusal.value))) <= {"YOURS", "FIELD", "log"}


@pytest.mark.parametrize(
    "row",
    [
        {"conversation_a": QA, "conversation_b": EARLIER, "winner": "model_b"},
        {"prompt": "q", "response_1": "a", "response_2": "b", "preference_strength": -3},
        {"user_id": "u1", "title": "q", "reply": "a"},
        {"request": {"messages": [user("q")]}, "reply": {"text": 1}},
    ],
)
def test_a_doubtful_guess_is_not_offered(row):
    with pytest.raises(tokenmill.Error) as refusal:
        tokenmill.convert([row])
    assert "probably" not in str(refusal.value)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"input": "i"}, {"input": 4}),
        ({"history": [["a", "b"]]}, {"history": "[["}),
        ({"label": True}, {"label": "no"}),
    ],
)
def test_a_column_that_is_ours_in_one_row_is_ours_in_all(good, bad):
    data = [{"instruction": "q", "output": "a"} | more for more in (good, bad)]
    assert reasons(tokenmill.convert(data, skip_bad_rows=True)) == {1: "malformed"}


def test_a_mapped_input_follows_the_instruction():
    row = {"instruction": "q", "more": "i", "reply": "a"}
    assert rows(tokenmill.convert([row], column={"input": "more", "output": "reply"}), "row") == [chat("q\ni", "a")]


def test_an_answer_that_is_a_list_in_json_stays_one_answer():
    row = {"prompt": "q", "chosen": '["a"]', "rejected": '["a", "b"]'}
    assert rows(tokenmill.convert([row]), "row") == [pair([user("q")], row["chosen"], row["rejected"])]


def test_paths_fields_and_roles_can_be_mapped():
    row = {"data": {"tries": [{"turns": [{"who": 0, "says": "q"}, {"who": 1, "says": "a"}], "seed": 4}]}}
    column = {"messages": "data.tries[0].turns", "role": "who", "content": "says"}
    for source in ([row], as_csv(row)):
        result = tokenmill.convert(source, column=column, role={"0": "user", "1": "gpt"})
        assert rows(result, "row") == [chat("q", "a")]
        assert result.summary["notes"][0].lower() == "the layout does not use `data.tries[0].seed`"


def test_inspect_says_what_each_column_was_taken_for(cli):
    data = [{"id": 1, "query": "q", "response": "a"}, {"query": "q", "response": "a", "system": "s", "topic": "t"}]
    result = tokenmill.inspect(data)
    assert result.summary["column_uses"] == {
        "id": None,
        "query": "the prompt",
        "response": "the answer",
        "system": "the system prompt",
        "topic": None,
    }
    text = cli("inspect", write_rows("a.jsonl", data)).stdout
    assert "`query`: the prompt" in text and "`topic`: not used" in text


def test_what_later_rows_leave_out_is_counted():
    data = [chat("q", "a")] * 150 + [chat("q", "a") | {"rejected_response": "b"}, INSTRUCTED | {"system": "other"}]
    first = tokenmill.convert(write_rows("a.jsonl", data)).summary["first_warned"]
    assert {row: warning.split(",")[-1] for warning, row in first.items()} == {
        150: " in a column that the first rows use or leave empty",
        151: " so the column's was left out",
    }


def test_an_answer_whose_label_is_false_is_not_learned(model):
    data = [{"prompt": [user("q")], "completion": [assistant("a")], "label": label} for label in (True, False)]
    assert (
        reasons(tokenmill.tokenize(data, model))
        == reasons(tokenmill.pack(data, model, 64))
        == {1: "its label is false"}
    )
    assert not tokenmill.logprobs(data, model).dropped
    assert not tokenmill.tokenize(data, model, column={"label": ""}).dropped
    assert tokenmill.convert(data, keep="all").table.column_names.count("label") == 1

    classes = [row | {"label": int(row["label"])} for row in data]
    result = tokenmill.tokenize(classes, model)
    assert not result.dropped and "--column label=label" in result.summary["notes"][-1]
    assert list(reasons(tokenmill.tokenize(classes, model, column={"label": "label"}))) == [1]
    assert not tokenmill.tokenize([{"text": "t", "label": False}], model).dropped


def test_a_mapped_column_is_read_from_a_table_though_a_first_row_had_no_use_for_it():
    data = [{"messages": QA, "meta": {"id": 1, "system": prompt}} for prompt in ("s", None)]
    found = tokenmill.convert(pa.Table.from_pylist(data), column={"system": "meta.system"})
    assert rows(found, "row") == [INSTRUCTED, {"messages": QA}]


def test_a_mapped_prompt_wins_over_a_pairs_conversation():
    data = [{"conversations": [user("other")], "ask": "q", "chosen": "a", "rejected": "b"}]
    assert rows(tokenmill.convert(data, column={"prompt": "ask"}), "row") == [pair([user("q")])]


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        ({"responses": [{"answer": "42", "response": "So it is 42."}]}, "a response has two texts"),
        ({"responses": [{"answer": "", "response": "So it is 42."}]}, "a response has two texts"),
        ({"responses": [chat("q, please", "a")["messages"]] * 2}, None),
        ({"responses": ["a", "b"], "ratings": ["5/5", "1"]}, "a score is not a number"),
        ({"responses": [{"response": "a", "overall_score": "N/A"}]}, "a score is not a number"),
        ({"responses": [chat("other", "a")["messages"]] * 2}, "a turn that only the prompt has"),
        ({"prompt": "\n\nHuman: q\n\nAssistant:", "responses": [QA, QA]}, None),
        ({"responses": ["a", "b"], "ranks": ["2nd", "1st"]}, "is not a number"),
        ({"responses": [{"answer": "a", "response": ""}, {"answer": "b"}], "ranks": [1, None]}, None),
    ],
)
def test_what_a_ranked_row_leaves_out_is_warned_of(columns, warning):
    found = list(tokenmill.convert([{"prompt": "q"} | columns]).summary["warnings"])
    assert warning in found[0] if warning else not found


def test_a_column_that_is_mapped_twice_is_named(cli):
    write_rows("a.jsonl", [{"a": "first", "b": "second"}])
    done = cli("convert", "a.jsonl", "--column", "text=a", "--column", "text=b", "--out", "out.jsonl")
    assert "`--column text=b` had no effect" in done.stderr
