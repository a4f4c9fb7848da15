"""Every chat template in TRL's wheel: the text against transformers', and the labels against TRL's marked twins."""

import contextlib
import functools
import json
import re
from pathlib import Path

import pytest
import tokenizers
import transformers
import trl
from helpers import IGNORE, assistant, chat, user

import tokenmill

TEMPLATES = {path.stem: path for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))}
MARKED = [name for name, path in TEMPLATES.items() if "endgeneration" in path.read_text()]
TWINS = [name for name in TEMPLATES if name not in MARKED and f"{name}_training" in MARKED]

CITY = {"type": "string", "description": "A city, such as <Zürich>"}
PARAMETERS = {
    "type": "object",
    "properties": {"city": CITY, "days": {"type": "integer", "description": "How far ahead"}},
}
TOOL = {"name": "weather", "description": 'It\'s "the" forecast', "parameters": PARAMETERS | {"required": ["city"]}}
CALL = {
    "type": "function",
    "id": "call12345",
    "function": {"name": "weather", "arguments": {"days": 2, "city": "Zürich"}},
}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "call12345", "content": "Rain & 4 °C"}
CONVERSATIONS = {
    "plain": chat("Say hello.", "Hello."),
    "turns": chat("Say yes.", "yes", "Again, but longer.", "Yes.\n\nIndeed <b>yes</b>.", "Thanks", "<i>Welcome</i>"),
    "system": {"messages": [{"role": "system", "content": "Be brief."}, *chat("Why?", "Because.")["messages"]]},
    "tools": {
        "messages": [user("Weather?"), assistant("", tool_calls=[CALL]), RESULT, assistant("It rains.")],
        "tools": [{"type": "function", "function": TOOL}],
    },
}


def step(days, text="", **fields):
    """A call and its result."""
    call = CALL | {
        "id": f"call{days:05}",
        "function": {"name": "weather", "arguments": {"days": days, "city": "Zürich"}},
    }
    return [assistant(text, tool_calls=[call], **fields), RESULT | {"tool_call_id": call["id"]}]


def trace(*messages):
    return CONVERSATIONS["tools"] | {"messages": [user("Weather?"), *messages]}


# Later turns decide whether earlier reasoning is written, and some templates write a call's text after its result.
LATER = [user("Thanks"), assistant("Welcome.")]
TRACES = [
    trace(*step(1), *step(2), *step(3)),
    trace(*step(1, "Let me see."), *step(2), *step(3, "Once more."), assistant("It rains.")),
    trace(*step(1, reasoning_content="Look it up."), assistant("It rains.", reasoning_content="Say so."), *LATER),
    trace(*step(1, "<try>This.</try>"), *LATER),
    trace(assistant("", tool_calls=[CALL], tool_responses=[{"name": "weather", "response": "Rain"}]), *LATER),
    trace(assistant(""), *LATER),
    trace(assistant("<think>\nNo need.\n</think>\n\nIt rains."), *LATER),
]
# docs/tokens.md gives their cause.
EXCEPTIONS = [
    (r"qwen3_(5_think|6|8|thinking_2507)", "<think>\n\n⟦", "<think>\n⟦\n"),
    (r"nemotron_3_\w+", "⟦<think>", "<think>⟦"),
    (r"gemma4|gemma4_v[34]", "see.<turn|>\n<|tool_call>", "see.<turn|>⟧\n⟦<|tool_call>"),
    (r"gemma4|gemma4_v[34]", "more.<turn|>\nIt", "more.<turn|>⟧\n⟦It"),
    (r"gemma4_v5|diffusion_gemma", "<tool_response|>⟦<turn|>⟧", "<tool_response|><turn|>"),
    (r"gemma4_v(7|8|9|10)", "⟦<|channel>thought\n", "<|channel>thought\n⟦"),
]


@pytest.fixture(scope="module")
def bytewise(tmp_path_factory):
    """A token for each byte and each marker, so that labels show exactly which text they cover."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = (
        tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False),
        tokenizers.decoders.ByteLevel(),
    )
    markers = {marker for path in TEMPLATES.values() for marker in re.findall(r"<[|｜][\w▁]+[|｜]>", path.read_text())}
    core.add_special_tokens(["<s>", "</s>", *sorted(markers)])
    tokenizer = transformers.TokenizersBackend(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    folder = tmp_path_factory.mktemp("bytewise")
    tokenizer.save_pretrained(folder)
    return tokenizer, tokenmill.Model(folder, progress=False)


def forms(messages):
    """The conversation as it is, and as some templates need it: with null beside a call, or with parts."""
    yield messages
    yield [message | {"content": None} if "tool_calls" in message else message for message in messages]
    yield [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def theirs(tokenizer, name, row, **options):
    """None where the template refuses the conversation, or leaves out a part of it in every form."""
    source = TEMPLATES[name].read_text()
    words = [message["content"] or "Zürich" for message in row["messages"] if message["role"] != "system"]
    for messages in forms(row["messages"]):
        render = functools.partial(tokenizer.apply_chat_template, messages, row.get("tools"), chat_template=source)
        with contextlib.suppress(Exception):
            text = render(tokenize=False).replace(CITY["description"], "")
            if all(word.split("\n")[0] in text for word in words):
                return render(**options)
    return None


def ours(model, name, row, **options):
    return tokenmill.tokenize([row], model, chat_template=TEMPLATES[name], with_text=True, **options).table.to_pylist()[
        0
    ]


def marked(tokenizer, ids, mask):
    """The text with brackets around what is learned, less any whitespace at the end of that."""
    text, is_open = "", False
    for token, on in zip([*ids, None], [*mask, False], strict=True):
        text += (
            "⟦" * (on and not is_open)
            + "⟧" * (is_open and not on)
            + ("" if token is None else tokenizer.decode([token]))
        )
        is_open = on
    return re.sub(r"(\s*)⟧", r"⟧\1", text)


def marked_labels(tokenizer, found):
    return marked(tokenizer, found["input_ids"], [label != IGNORE for label in found["labels"]])


def marked_twin(tokenizer, name, twin, count):
    """The twin's first tokens, with the known differences of that template."""
    text = marked(tokenizer, twin["input_ids"][:count], twin["assistant_masks"][:count])
    for names, *difference in EXCEPTIONS:
        text = text.replace(*difference) if re.fullmatch(names, name) else text
    return text


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_text_is_that_of_transformers(bytewise, name):
    tokenizer, model = bytewise
    for row in CONVERSATIONS.values():
        if (expected := theirs(tokenizer, name, row, tokenize=False)) is not None:
            assert ours(model, name, row, train_on="all")["text"] == expected
        else:
            assert row is not CONVERSATIONS["plain"]


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in MARKED])
def test_a_bare_function_is_wrapped_only_where_transformers_would_fail_on_it(bytewise, name):
    tokenizer, model = bytewise
    wrapped = CONVERSATIONS["tools"]
    bare = wrapped | {"tools": [TOOL]}
    expected = theirs(tokenizer, name, bare, tokenize=False) or theirs(tokenizer, name, wrapped, tokenize=False)
    if expected is not None:
        assert ours(model, name, bare, train_on="all")["text"] == expected


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1", "gemma4", "gptoss", "glm4moe"])
@pytest.mark.parametrize("spell", [dict, json.dumps])
def test_an_integer_over_64_bits_is_written_with_all_its_digits(bytewise, name, spell):
    tokenizer, model = bytewise
    arguments = {"city": "Zürich", "days": 2**64 + 1, "more": [10**50 + 1, {"less": -(2**127) - 1}, 6e23]}
    days = {"type": "integer", "description": "How far ahead", "minimum": -9223372036854776000}
    tools = [{"type": "function", "function": TOOL | {"parameters": PARAMETERS | {"properties": {"days": days}}}}]

    def row(arguments):
        call = CALL | {"function": {"name": "weather", "arguments": arguments}}
        return {"messages": [user("Weather?"), assistant("", tool_calls=[call])], "tools": tools}

    assert ours(model, name, row(spell(arguments)))["text"] == theirs(tokenizer, name, row(arguments), tokenize=False)


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in MARKED])
def test_text_parts_are_joined_only_where_the_template_cannot_write_them(bytewise, name):
    tokenizer, model = bytewise
    turns = [(user, ["Read this. ", "Then answer"]), (assistant, ["Well", "so it is."])]
    parted = [turn([{"type": "text", "text": text} for text in texts]) for turn, texts in turns]
    expected = ""
    with contextlib.suppress(Exception):
        expected = tokenizer.apply_chat_template(parted, chat_template=TEMPLATES[name].read_text(), tokenize=False)
    if re.search("type.: .text", expected) or not all(text.strip() in expected for _, own in turns for text in own):
        expected = theirs(tokenizer, name, chat(*("".join(texts) for _, texts in turns)), tokenize=False)
    found = ours(model, name, {"messages": parted})
    learned = tokenizer.decode([label for label in found["labels"] if label != IGNORE])
    assert found["text"] == expected and re.search("(?s)Well.*so it is", learned) and "Then" not in learned


def test_parts_are_joined_only_in_the_role_whose_template_would_lose_one(bytewise):
    tokenizer, model = bytewise
    parts = [{"type": "text", "text": text} for text in ("Give no answer. ", "Be brief.")]
    answer = assistant('{"type": "text"}')
    joined = [{"role": "system", "content": "Give no answer. Be brief."}, user(parts), answer]
    expected = tokenizer.apply_chat_template(joined, chat_template=TEMPLATES["gemma3"].read_text(), tokenize=False)
    assert ours(model, "gemma3", {"messages": [joined[0] | {"content": parts}, *joined[1:]]})["text"] == expected


def test_a_call_that_is_not_to_be_learned_is_never_merged_into_an_answer_that_is(bytewise):
    row = {"messages": [user("Weather?"), assistant("", tool_calls=[CALL], weight=0), assistant("It rains.")]}
    with pytest.raises(tokenmill.Error, match="message 2 cannot be found"):
        ours(bytewise[1], "mistral_medium_3_5", row)


@pytest.mark.parametrize("data", [{"rain": "<4 °C>"}, [{"day": 1}], [], 22.0, 1e-10])
@pytest.mark.parametrize(("name", "spell"), [("llama3_1", None), ("gptoss", None), ("qwen2_5", json.dumps)])
def test_a_result_that_is_no_string_is_written_as_json_once(bytewise, name, spell, data):
    tokenizer, model = bytewise
    call, result = step(1)
    written = spell(data, ensure_ascii=False) if spell else data
    messages = trace(call, result | {"content": written}, assistant("Cold."))["messages"]
    source, tools = TEMPLATES[name].read_text(), CONVERSATIONS["tools"]["tools"]
    expected = tokenizer.apply_chat_template(messages, tools, chat_template=source, tokenize=False)
    assert ours(model, name, trace(call, result | {"content": data}, assistant("Cold.")))["text"] == expected


@pytest.mark.parametrize("name", MARKED)
def test_marks_decide_the_labels(bytewise, name):
    tokenizer, model = bytewise
    for row in CONVERSATIONS.values():
        if expected := theirs(tokenizer, name, row, return_assistant_tokens_mask=True):
            assert [int(label != IGNORE) for label in ours(model, name, row)["labels"]] == expected["assistant_masks"]


@pytest.mark.parametrize("name", MARKED)
def test_the_last_answer_alone_keeps_all_of_its_marks(bytewise, name):
    tokenizer, model = bytewise
    row = CONVERSATIONS["turns"]
    expected = theirs(tokenizer, name, row, return_assistant_tokens_mask=True)
    found = ours(model, name, row, train_on="last")
    before, after = marked_labels(tokenizer, found).split("Thanks")
    assert "⟦" not in before
    assert after == marked(tokenizer, expected["input_ids"], expected["assistant_masks"]).split("Thanks")[1]


@pytest.mark.parametrize("name", TWINS)
def test_the_labels_are_those_of_the_marked_twin(bytewise, name):
    tokenizer, model = bytewise
    # Each of these is also found within the tags of a turn.
    short_answers = chat("Say one.", "hi", "Another.", "t", "Another.", "/", "Another.", "<", "Thanks", "Welcome.")
    for row in [*CONVERSATIONS.values(), *TRACES, short_answers]:
        twin = theirs(tokenizer, f"{name}_training", row, return_assistant_tokens_mask=True)
        text = theirs(tokenizer, name, row, tokenize=False)
        calls = sum("tool_calls" in message for message in row["messages"])
        writes_calls = text and text.replace(CITY["description"], "").count("Zürich") >= calls
        # GLM's twins add a token after the last turn.
        if twin and writes_calls and tokenizer.decode(twin["input_ids"]).startswith(text):
            found = ours(model, name, row)
            expected = marked_twin(tokenizer, name, twin, len(found["input_ids"]))
            assert marked_labels(tokenizer, found) == expected


@pytest.mark.parametrize("name", TWINS)
def test_the_last_answer_after_a_result_has_the_labels_of_the_marked_twin(bytewise, name):
    tokenizer, model = bytewise
    row = CONVERSATIONS["tools"]
    twin = theirs(tokenizer, f"{name}_training", row, return_assistant_tokens_mask=True)
    text = theirs(tokenizer, name, row, tokenize=False)
    if twin and text and tokenizer.decode(twin["input_ids"]).startswith(text):
        found = ours(model, name, row, train_on="last")
        expected = marked_twin(tokenizer, name, twin, len(found["input_ids"]))
        labelled = marked_labels(tokenizer, found)
        assert labelled.count("⟦") == 1 and labelled.split("⟦")[-1] == expected.split("⟦")[-1]


@pytest.mark.parametrize("name", ["gptoss", "glm4moe"])
def test_a_greeting_does_not_move_the_labels_of_a_later_answer(bytewise, name):
    tokenizer, model = bytewise
    row = {"messages": [assistant("Hello!"), user("Why?"), assistant("So.")]}
    twin = theirs(tokenizer, f"{name}_training", row, return_assistant_tokens_mask=True)
    found = ours(model, name, row)
    count = len(found["input_ids"])
    expected = marked(tokenizer, twin["input_ids"][:count], twin["assistant_masks"][:count])
    labelled = marked_labels(tokenizer, found)
    assert labelled.split("Why?")[1] == expected.split("Why?")[1]


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6"])
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_greeting_is_found_where_the_template_refuses_it_alone(bytewise, name, system):
    tokenizer, model = bytewise
    greeted = {"messages": [*system, assistant("Hello!"), user("Why?"), assistant("So.")]}
    prompt = tokenizer.apply_chat_template(
        greeted["messages"][:-1], chat_template=TEMPLATES[name].read_text(), add_generation_prompt=True, tokenize=False
    )
    answer = theirs(tokenizer, name, greeted, tokenize=False).removeprefix(prompt).rstrip()
    labels = ours(model, name, greeted)["labels"]
    assert tokenizer.decode([label for label in labels if label != IGNORE]) == "Hello!<|im_end|>" + answer


def written_as(answer, other="<|user|>{{ m.content }}<|end|>"):
    """A template that writes an answer so. `⟦ ⟧` stand for generation marks."""
    turn = "{% if m.role == 'assistant' %}<|assistant|>" + answer + "{% else %}" + other + "{% endif %}"
    ending = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    return "{% for m in messages %}" + turn + "{% endfor %}" + ending


SAID = "⟦{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}<|call|>{% endif %}⟧"
ONLY_USERS = "{% if m.role == 'user' %}<|user|>{{ m.content }}<|end|>{% endif %}"
ODD_TEMPLATES = {
    "an escaped result within the call's turn": written_as(
        SAID + "{{ loop.nextitem.content | tojson(ensure_ascii=true) if not loop.last and loop.nextitem.name }}",
        ONLY_USERS,
    ),
    "a result from an inner loop": written_as(
        SAID + "{% for r in messages if m.tool_calls and r.role == 'tool' %}{{ r.content }}{% endfor %}", ONLY_USERS
    ),
    "a closer for calls alone": written_as(SAID),
}


@pytest.mark.parametrize("source", ODD_TEMPLATES.values(), ids=ODD_TEMPLATES)
def test_an_odd_template_is_labelled_as_it_would_be_with_marks(bytewise, source):
    tokenizer, model = bytewise
    row = CONVERSATIONS["tools"]
    with_marks = source.replace("⟦", "{% generation %}").replace("⟧", "{% endgeneration %}")
    expected = tokenizer.apply_chat_template(
        row["messages"], chat_template=with_marks, return_assistant_tokens_mask=True
    )
    Path("template.jinja").write_text(re.sub("[⟦⟧]", "", source))
    (labels,) = tokenmill.tokenize([row], model, chat_template="template.jinja").table["labels"].to_pylist()
    assert [int(label != IGNORE) for label in labels] == expected["assistant_masks"]


@pytest.mark.parametrize("name", ["gemma4", "mistral_medium_3_5", "deepseekv4_1_flash"])
def test_a_long_trace_is_rendered_a_fixed_number_of_times(bytewise, name):
    # These write results within a call's turn, or copy the messages. Rendering each prefix would take minutes.
    tokenizer, model = bytewise
    row = trace(*(message for days in range(500) for message in step(days)), assistant("It rains."))
    found = ours(model, name, row)
    learned = tokenizer.decode([label for label in found["labels"] if label != IGNORE])
    assert learned.count("Zürich") == 500 and RESULT["content"] not in learned


def test_a_template_or_an_argument_that_has_no_effect_is_noted(model):
    def notes(row, **keywords):
        return " ".join(tokenmill.tokenize([row], model, chat_template="own.jinja", **keywords).summary["notes"])

    Path("own.jinja").write_text("{% for m in messages %}{{ opening }}{{ m.content }}{{ eos_token }}{% endfor %}")
    assert "no variable" not in notes(chat("q", "a"), template_arg={"opening": ">"})
    assert "no variable `open`" in notes(chat("q", "a"), template_arg={"open": ">"})
    assert "documents are not templated" in notes({"text": "t"})
    assert "sets `add_generation_prompt` itself" in notes(chat("q", "a"), template_arg={"add_generation_prompt": True})
    assert "adds no BOS" in notes(chat("q", "a"), bos="add")


def test_a_template_that_strings_of_a_completion_pass_by_is_noted(model):
    strings = [{"prompt": "q", "completion": "a"}]
    messages = [{"prompt": [{"role": "user", "content": "q"}], "completion": [{"role": "assistant", "content": "a"}]}]
    note = "so they were joined without"
    assert note in str(tokenmill.tokenize(strings, model, chat_template="chatml"))
    for data, template in [(strings, None), (strings, "none"), (messages, "chatml")]:
        assert note not in str(tokenmill.tokenize(data, model, chat_template=template))
