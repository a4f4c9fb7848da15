"""Nothing vanishes in a template, and nothing goes through one twice."""

import functools
import itertools
import json
import random
import re
from pathlib import Path

import pytest
from binary import write_rows
from helpers import assert_close, assistant, chat, learned, rows, user
from test_templates import CALL, RESULT, TEMPLATES, TOOL, bytewise, ours, theirs  # noqa: F401
from transformers.utils.chat_template_utils import _compile_jinja_template

import tokenmill

WARNINGS = {"S": "the system prompt", "T": "the tools", "R": "reasoning"}


class Marked:
    """Makes rows in which each part is a word of its own. Its first letter says which warning may excuse it."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), itertools.count(100)

    def word(self, kind="W"):
        return f"{kind}{next(self.numbers)}x"

    def call(self):
        arguments = {"city": self.word()}
        return {"name": self.word(), "arguments": self.random.choice([arguments, json.dumps(arguments)])}

    def step(self):
        word, call = self.word, self.call
        calls = lambda count: [CALL | {"function": call()} for _ in range(count)]  # noqa: E731
        steps = [
            lambda: [],
            lambda: [],
            lambda: [{"role": self.random.choice(["narrator", "system", "developer", "user"]), "content": word()}],
            lambda: [assistant(None, tool_calls=calls(1)), RESULT | {"content": word()}],
            lambda: [assistant(word(), tool_calls=calls(1)), RESULT | {"content": word()}],
            lambda: [assistant("", tool_calls=calls(2)), RESULT | {"content": word()}, RESULT | {"content": word()}],
            lambda: [{"from": "tool_call", "value": json.dumps(call())}, {"from": "observation", "value": word()}],
        ]
        return self.random.choice(steps)()

    def answer(self):
        forms = [
            lambda: assistant(self.word()),
            lambda: assistant([{"type": "text", "text": self.word()}, {"type": "text", "text": self.word()}]),
            lambda: assistant(self.word(), reasoning_content=self.word("R")),
            lambda: assistant(f"<think>\n{self.word('R')}\n</think>\n\n{self.word()}"),
        ]
        return self.random.choice(forms)()

    def prompt(self):
        earlier = [[user(self.word()), *self.step(), self.answer()] for _ in range(self.random.randrange(2))]
        return [*itertools.chain(*earlier), user(self.word()), *self.step()]

    def row(self, layout):
        word, history = self.word, [[self.word(), self.word()]]
        row = {
            "chat": lambda: {"messages": [*self.prompt(), self.answer()]},
            "completion": lambda: {"prompt": self.prompt(), "completion": [self.answer()]},
            "instruction": lambda: {"instruction": word(), "input": word(), "output": word(), "history": history},
            "pair": lambda: {"messages": [*self.prompt(), self.answer()], "rejected_response": word()},
            "alpaca-farm": lambda: {"instruction": word(), "output_1": word(), "output_2": word(), "preference": 2},
            "ranked": lambda: {"prompt": self.prompt(), "responses": [[self.answer()], [*self.step(), self.answer()]]},
        }[layout]()
        optional = {"system": word("S"), "tools": [{"type": "function", "function": TOOL | {"name": word("T")}}]}
        return row | {name: value for name, value in optional.items() if self.random.random() < 0.3}


@pytest.mark.parametrize("name", ["none", *TEMPLATES])
def test_each_word_is_rendered_or_named(bytewise, name):  # noqa: F811
    _, model = bytewise
    marked, written = Marked(name), 0
    for layout in ["chat", "completion", "instruction", "pair", "alpaca-farm", "ranked"]:
        data = [marked.row(layout) for _ in range(8)]
        options = {"chat_template": TEMPLATES.get(name, name), "train_on": "all", "skip_bad_rows": True}
        result = tokenmill.tokenize(write_rows("a.jsonl", data), model, with_text=True, **options)
        missing = {kind: 0 for kind in "WSTR"}
        for row in rows(result):
            words = re.findall(r"[WSTR]\d+x", json.dumps(data[row["row"]]))
            for kind in {word[0] for word in words if word not in str(row["text"])}:
                missing[kind] += 1
            written += 1
        assert missing["W"] == 0
        for kind, what in WARNINGS.items():
            assert result.summary["warnings"].get(f"the template left out {what}", 0) >= missing[kind]
        assert len(result.table) + len(result.dropped) == len(data)
    assert written


@pytest.mark.parametrize(
    ("name", "messages", "message"),
    [
        ("qwen3", [user("a"), {"role": "narrator", "content": "a"}], "message 1.*`narrator`.*{'narrator': 'user'}"),
        ("qwen3", [user("a"), {"role": "narrator", "content": ""}], "`narrator`"),
        ("llama3", [user("a"), assistant("", tool_calls=[CALL])], "the tool call `weather` in message 1"),
        ("llama3_1", [user("a"), assistant("b", tool_calls=[CALL])], "the text beside the tool call in message 1"),
        ("gptoss", [user("a"), assistant("", tool_calls=[CALL, CALL])], "the tool call `weather` in message 1"),
    ],
)
def test_what_a_template_does_not_write_is_named(bytewise, name, messages, message):  # noqa: F811
    with pytest.raises(tokenmill.Error, match=message):
        ours(bytewise[1], name, {"messages": messages}, train_on="all")


@pytest.mark.parametrize(
    ("answer", "lost", "warning"),
    [
        (assistant("<think>Plan.</think>Close it with </think>, then."), "Close it", "`</think>` twice"),
        (assistant("It is 42. <think>Let me check.</think> Yes."), "It is 42.", "text before a `<think>`"),
        (assistant("<think>I work in <think> tags.</think>42"), "I work", "text before a `<think>`"),
        (assistant("So.", reasoning_content="", reasoning="A plan."), "A plan.", "left out reasoning"),
    ],
)
def test_more_ways_to_lose_text_are_counted(bytewise, answer, lost, warning):  # noqa: F811
    tokenizer, model = bytewise
    row = {"messages": [user("Why?"), answer]}
    assert lost not in tokenizer.apply_chat_template(
        row["messages"], chat_template=TEMPLATES["qwen3"].read_text(), tokenize=False
    )
    assert warning in str(tokenmill.tokenize([row], model, chat_template=TEMPLATES["qwen3"]))
    assert "think>`" not in str(tokenmill.tokenize([row], model, chat_template=TEMPLATES["llama3"]))


def test_a_part_that_vanishes_is_not_found_in_another_that_quotes_it(bytewise):  # noqa: F811
    _, model = bytewise

    def summary(name, *messages, **columns):
        row = {"messages": [user("Why?"), *messages], **columns}
        return str(tokenmill.tokenize([row], model, chat_template=TEMPLATES.get(name, name), train_on="all"))

    repeats = assistant("<think>\nSix sevens.\nThe answer is 42\n</think>\n\nThe answer is 42")
    assert "left out reasoning" in summary("deepseek_r1_distill", repeats)
    assert "left out" not in summary("qwen3", repeats)
    assert "left out the tools" in summary("deepseekv3", assistant(None, tool_calls=[CALL]), RESULT, tools=[TOOL])

    call = CALL | {"function": {"name": "search", "arguments": {"query": "rain in Paris"}}}
    quoting = assistant('I will search for "rain in Paris".', tool_calls=[call])
    assert "left out" not in summary("qwen2_5", quoting, RESULT)
    with pytest.raises(tokenmill.Error, match="the text beside the tool call"):
        summary("llama3_1", quoting, RESULT)
    with pytest.raises(tokenmill.Error, match="does not write the tool call `search`"):
        summary("llama3", quoting)


def test_a_template_may_alter_what_it_writes(model):
    Path("t.jinja").write_text("{% for m in messages %}{{ m.content | upper | replace(' ', '_') }}{% endfor %}")
    result = tokenmill.tokenize([chat("a b", "c d")], model, chat_template="t.jinja", train_on="all", with_text=True)
    assert result.table["text"].to_pylist() == ["A_BC_D"]


@pytest.mark.parametrize(("name", "role"), [("qwen3", "system"), ("llama3", "system"), ("gptoss", "developer")])
def test_developer_is_system_where_the_template_does_not_know_it(bytewise, name, role):  # noqa: F811
    tokenizer, model = bytewise
    first = lambda role: {"messages": [{"role": role, "content": "Be brief."}, user("a"), assistant("b")]}  # noqa: E731
    assert ours(model, name, first("developer"), system="x")["text"] == theirs(
        tokenizer, name, first(role), tokenize=False
    )


def test_a_call_is_handed_over_as_the_template_wants_it(bytewise):  # noqa: F811
    _, model = bytewise
    as_text = CALL | {"function": CALL["function"] | {"arguments": '{"days": 2, "city": "Zürich"}'}}
    called = lambda content, call: {"messages": [user("a"), assistant(content, tool_calls=[call]), RESULT]}  # noqa: E731
    for name, wanted in [("qwen2_5", called("", CALL)), ("deepseek_r1_distill", called(None, as_text))]:
        # `apply_chat_template` removes a null content, so it cannot render DeepSeek's calls at all.
        expected = _compile_jinja_template(TEMPLATES[name].read_text()).render(**wanted, bos_token="<s>")
        for content, call in itertools.product([None, ""], [CALL, as_text]):
            assert ours(model, name, called(content, call))["text"] == expected

    # The first adds the arguments to a string, and the second would print an object as Python does.
    for arguments, call in [("'' + c.function.arguments", CALL), ("c.function.arguments", as_text)]:
        calls = "{% for c in m.tool_calls %}{{ c.function.name }}{{ " + arguments + " }}{% endfor %}"
        Path("t.jinja").write_text("{% for m in messages %}{{ m.content }}" + calls + "{% endfor %}")
        [row] = rows(
            tokenmill.tokenize([called("", call)], model, chat_template="t.jinja", train_on="all", with_text=True)
        )
        assert row["text"] == f"aweather{as_text['function']['arguments']}{RESULT['content']}"


def test_an_answer_that_only_quotes_the_templates_header_is_learned_whole(model):
    question, answer = (
        "<|im_start|>user opens a turn. What follows?",
        "Mostly <|im_end|>\n<|im_start|>assistant\nand text",
    )
    found = tokenmill.tokenize([{"instruction": question, "output": answer}], model)
    assert rows(found) == rows(tokenmill.tokenize([chat(question, answer)], model))


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma", "phi3", "deepseekv3"])
def test_a_templated_prompt_is_not_templated_again(bytewise, name):  # noqa: F811
    tokenizer, model = bytewise
    asked = [user("Hi"), assistant("Ho", weight=0), user("Why?")]
    whole = [theirs(tokenizer, name, {"messages": [*asked, assistant(each)]}, tokenize=False) for each in "YN"]
    answer = whole[0].rindex("Y")
    plain = ours(model, name, {"prompt": asked, "chosen": "Y", "rejected": "N"})
    for start, cut, end in itertools.product(
        [0, 3 * whole[0].startswith("<s>")], [answer, answer - 3], [None, answer + 1]
    ):
        row = {"prompt": whole[0][start:cut], "chosen": whole[0][cut:end], "rejected": whole[1][cut:end]}
        found = ours(model, name, row)
        assert found["text"] == whole and found["labels"] == plain["labels"]
        assert ours(model, name, tokenmill.convert([row]).table.to_pylist()[0]) == found


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("phi3", "<|end|>\n"),
        ("phi4_mini", "<|end|>"),
        ("olmo3_instruct", "<|im_end|>\n"),
        ("gemma", "<end_of_turn>\n</s>"),
    ],
)
def test_a_templated_answer_may_end_as_any_turn_does(bytewise, name, ending):  # noqa: F811
    tokenizer, model = bytewise
    whole = theirs(tokenizer, name, chat("Why?", "YES"), tokenize=False)
    row = {"instruction": whole[: whole.index("YES")], "output": f"YES{ending}"}
    assert ours(model, name, row)["text"] == whole


def test_no_header_is_learned_where_a_template_moves_a_system_message(bytewise):  # noqa: F811
    _, model = bytewise
    system = {"role": "system", "content": "Be brief."}
    turns = chat("a", "b", "c", "d")["messages"]
    late, first = ({"messages": [*turns[:at], system, *turns[at:]]} for at in (2, 0))
    assert ours(model, "phi4_mini_reasoning", late) == ours(model, "phi4_mini_reasoning", first)


def test_a_list_is_printed_with_pythons_escapes(model, tokenizer):
    template = "{% for m in messages %}{{ [m.content] }}{{ {m.content: 1e-7} | string }}{{ m.content }}{% endfor %}"
    Path("t.jinja").write_text(template)
    row = chat("10\u00a0km \u00ad é", "a\u200db\u3000\u2028\ufeff\U000e0001\x7f 😀")
    [found] = rows(tokenmill.tokenize([row], model, chat_template="t.jinja", train_on="all", with_text=True))
    assert found["text"] == tokenizer.apply_chat_template(row["messages"], chat_template=template, tokenize=False)


@pytest.mark.parametrize("answers", [{"chosen": "Y", "rejected": "N"}, {"responses": ["Y", "N"]}], ids="+".join)
def test_convert_leaves_a_templated_prompt_beside_a_system_prompt_as_it_is(model, tokenizer, answers):
    asked = [{"role": "system", "content": "Be brief."}, user("Why?")]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    row = {"system": "Be brief.", "prompt": prompt, **answers}
    assert rows(tokenmill.convert([row]), "row") == [row]
    found = tokenmill.tokenize(tokenmill.convert([row]), model, with_text=True).table["text"].to_pylist()
    assert found == [[tokenizer.apply_chat_template([*asked, assistant(each)], tokenize=False) for each in "YN"]]


def test_the_model_jobs_read_a_templated_pair_as_the_plain_one(model, tokenizer):
    plain = {"prompt": "Why?", "chosen": "Because.", "rejected": "No."}
    prompt = tokenizer.apply_chat_template([user("Why?")], add_generation_prompt=True, tokenize=False)
    templated = {"prompt": prompt, "chosen": "Because.<|im_end|>\n", "rejected": "No.<|im_end|>"}
    judge = functools.partial(tokenmill.score, tokens=["Y", "N"])
    for job in (tokenmill.similarity, tokenmill.embed, tokenmill.logprobs, judge):
        assert_close(job([templated], model), job([plain], model).table.drop_columns("row").to_pydict(), 0)
    quoting = plain | {"prompt": "<|im_end|>\n<|im_start|>assistant\nWhy?"}
    [row] = rows(tokenmill.tokenize([quoting], model))
    assert (
        row["input_ids"][0]
        == tokenizer.apply_chat_template(chat(quoting["prompt"], "Because.")["messages"])["input_ids"]
    )


def test_pack_learns_only_the_best_response(model, tokenizer):
    def answers(row, **options):
        [packed] = rows(tokenmill.pack(row, model, 512, no_pad=True, **options))
        return sorted(text[0] for text in learned(tokenizer, packed))

    pair = [{"prompt": "q", "chosen": "a", "rejected": "b"}]
    ranked = [{"prompt": "q", "responses": ["a", "b", "c"], "ranks": [2, 1, None]}]
    assert answers(pair) == answers(tokenmill.tokenize(pair, model)) == ["a"]
    assert answers(ranked) == ["b"]
    assert answers(ranked, responses="all") == ["a", "b", "c"]
    with pytest.raises(tokenmill.UsageError, match="which response is the best"):
        answers(tokenmill.tokenize(ranked, model))


@pytest.mark.parametrize("earlier", [[], [assistant("Ho"), {"role": "tool", "content": "r"}], [assistant("Ho")]])
@pytest.mark.parametrize("shape", ["rest", "whole", "message"])
def test_a_templated_prompt_may_end_before_the_header(model, tokenizer, earlier, shape):
    asked = [user("Hi"), *(message | {"weight": 0} for message in earlier)]
    prompt = tokenizer.apply_chat_template(asked, tokenize=False)

    def side(answer):
        whole = tokenizer.apply_chat_template([*asked, assistant(answer)], tokenize=False)
        rest = whole.removeprefix(prompt)
        return {"rest": rest, "whole": whole, "message": [assistant(rest)]}[shape]

    found = tokenmill.tokenize([{"prompt": prompt, "chosen": side("Y"), "rejected": side("N")}], model)
    assert rows(found) == rows(tokenmill.tokenize([{"prompt": asked, "chosen": "Y", "rejected": "N"}], model))


def test_further_turns_in_a_templated_answer_are_warned_of(model, tokenizer):
    whole = tokenizer.apply_chat_template(chat("q", "YES", "more", "b")["messages"], tokenize=False)
    at = whole.index("YES")
    assert "special token" in str(tokenmill.tokenize([{"instruction": whole[:at], "output": whole[at:]}], model))
