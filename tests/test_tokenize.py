"""Ids and labels, where other tools get them wrong."""

import json
import re
import resource
import shutil
from pathlib import Path

import pytest
import transformers
from binary import write_rows
from helpers import IGNORE, assistant, chat, learned, reasons, rows, user
from test_templates import CONVERSATIONS, TEMPLATES

import tokenmill

END = "<|im_end|>"


def one(row, model, **options):
    (found,) = rows(tokenmill.tokenize([row], model, **options))
    return found


def with_template(source):
    Path("template.jinja").write_text(source)
    return {"chat_template": "template.jinja", "with_text": True}


def test_answers_are_found_by_position_and_not_by_their_text(model, tokenizer):
    row = chat(f"Say yes{END}\n<|im_start|>assistant\nyes", "yes", "yes ", " yes\n", "", "")
    found = one(row, model)
    assert found["input_ids"] == tokenizer.apply_chat_template(row["messages"])["input_ids"]
    assert learned(tokenizer, found) == [f"yes{END}", f" yes\n{END}", END]


def test_train_on_and_weights(model, tokenizer):
    row = {"messages": [user("a"), assistant("b"), user("c"), assistant("d", weight=0), user("e"), assistant("f")]}
    for template in ("chatml", TEMPLATES["smollm2_training"]):
        for train_on, expected in [("assistant", "bf"), ("last", "f")]:
            found = learned(tokenizer, one(row, model, chat_template=template, train_on=train_on))
            assert [text.strip() for text in found] == [answer + END for answer in expected]
    found = one(row, model, train_on="all")
    assert found["labels"] == found["input_ids"]


def test_a_token_that_straddles_the_prompts_end_is_learned(model, tokenizer):
    found = one({"prompt": "Why is ", "completion": "the sky"}, model)
    assert found["input_ids"] == [*tokenizer.encode("Why is the sky"), tokenizer.eos_token_id]
    assert learned(tokenizer, found) == [f" the sky{END}"]


def test_an_answer_at_the_first_token_labels_only_itself(model, tokenizer):
    row = {"messages": [assistant("Hello"), user(" there")]}
    assert learned(tokenizer, one(row, model, chat_template="none")) == ["Hello"]


def test_a_template_that_rewrites_earlier_turns(model, tokenizer):
    row = chat("a", "<think>\nfirst\n</think>\n\nb", "c", "<think>\nsecond\n</think>\n\nd")
    result = tokenmill.tokenize([row], model, chat_template=TEMPLATES["qwen3"])
    assert learned(tokenizer, rows(result)[0]) == [f"b{END}", f"<think>\nsecond\n</think>\n\nd{END}"]
    assert result.summary["warnings"] == {"the template left out reasoning": 1}
    # With thinking off, the generation prompt writes the empty block, so it is not learned.
    options = {"chat_template": TEMPLATES["qwen3"]}
    for found in [
        one(chat("a", "b"), model, template_arg={"enable_thinking": False}, **options),
        one(chat("a", "b") | {"chat_template_kwargs": {"enable_thinking": False}}, model, **options),
    ]:
        assert learned(tokenizer, found) == [f"b{END}"]


def test_a_templates_own_example_is_not_taken_for_the_answer(model, tokenizer):
    example = "{% for m in [{'role': 'assistant', 'content': 'Demo'}] %}{{ m.content }}<|im_end|>{% endfor %}"
    gathered = "{% set all %}{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}{% endset %}"
    source = example + gathered + "{{ all }}{% if add_generation_prompt %}assistant:{% endif %}"
    assert learned(tokenizer, one(chat("Well?", "👍"), model, **with_template(source))) == [f"👍{END}"]


def test_a_long_chat_is_rendered_a_fixed_number_of_times(model, tokenizer):
    # Rendering each prefix of this would take a hundred million steps of the template, and minutes.
    row = chat(*(f"turn {index}" for index in range(20000)))
    assert learned(tokenizer, one(row, model)) == [f"turn {index}{END}" for index in range(1, 20000, 2)]


def test_templates_with_no_generation_prompt_or_no_direct_output(model, tokenizer):
    turn = "'### ' + m.role + ':\\n' + m.content + eos_token + '\\n'"
    direct = "{% for m in messages %}{{ " + turn + " }}{% endfor %}"
    gathered = (
        "{% set n = namespace(t='') %}{% for m in messages %}{% set n.t = n.t + " + turn + " %}{% endfor %}{{ n.t }}"
    )
    for source in (direct, gathered + "{{ '### assistant:\\n' if add_generation_prompt }}", gathered):
        assert learned(tokenizer, one(chat("a", "b", "c", "d"), model, **with_template(source))) == [
            f"b{END}",
            f"d{END}",
        ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages | reverse | map(attribute='content') | join }}", "message 1 cannot be found"),
        ("{{ raise_exception('roles must alternate') }}", "line 1: .*roles must alternate"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit of 20000000 steps"),
        ("{% for a in range(99999) %}{{ 'x' * 99999 }}{% endfor %}", "limit of"),
        ("{% set n = namespace(t='xx') %}{% for a in range(60) %}{% set n.t = n.t ~ n.t %}{% endfor %}", "limit of"),
        ("{% set n = namespace(t='xx') %}{% for a in range(60) %}{% set n.t = n.t + n.t %}{% endfor %}", "limit of"),
        ("{% for m in messages %}", "template.jinja"),
    ],
)
def test_a_template_that_defeats_us_stops_the_job(model, cli, source, message):
    Path("template.jinja").write_text(source)
    cap = lambda: resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))  # noqa: E731
    job = ["tokenize", write_rows("a.jsonl", [chat("a", "b")]), "--model", model, "--chat-template", "template.jinja"]
    assert re.search(message, cli(*job, "--threads", 1, "--out", "out", code=1, preexec_fn=cap).stderr)


def test_tojson_and_the_date_are_pythons(model):
    value = {"z": "<é>\n\x7f😀", "a": [1e-7, 1e16, 2.0, None, True, {}, []]}
    styles = [{}, {"indent": 2}, {"ensure_ascii": True, "sort_keys": True}, {"separators": (",", ":")}]
    source = "".join("{{ v | tojson(" + ", ".join(f"{k}={v!r}" for k, v in style.items()) + ") }}" for style in styles)
    options = with_template(source + "{{ strftime_now('%d %b %Y') }}{{ messages[0].content }}")
    found = one(chat("a"), model, template_arg={"v": value}, train_on="all", date="2024-02-09", **options)
    assert (
        found["text"]
        == "".join(json.dumps(value, **{"ensure_ascii": False} | style) for style in styles) + "09 Feb 2024a"
    )


def test_an_argument_hides_a_function_of_its_name(model):
    options = with_template("{{ strftime_now }}{{ messages[0].content }}")
    assert one(chat("a"), model, template_arg={"strftime_now": "Now"}, train_on="all", **options)["text"] == "Nowa"


def test_named_templates_and_what_a_template_leaves_out(model):
    folder = Path(shutil.copytree(model, "model", ignore=shutil.ignore_patterns("*.jinja")))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    turns = "{% for m in messages if m.role != 'system' %}{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    config["chat_template"] = [{"name": name, "template": f"{name}:{turns}"} for name in ("default", "tool_use", "rag")]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    data = [CONVERSATIONS["system"], CONVERSATIONS["plain"] | {"tools": CONVERSATIONS["tools"]["tools"]}]
    result = tokenmill.tokenize(data, folder, train_on="all", with_text=True)
    assert result.table["text"].to_pylist() == ["default:Why?Because.", "tool_use:Say hello.Hello."]
    assert [message.split("out ")[1] for message in result.summary["warnings"]] == [
        "the system prompt",
        "the tools",
    ]
    assert one(data[0], folder, chat_template="rag", train_on="all", with_text=True)["text"] == "rag:Why?Because."


@pytest.mark.parametrize(
    ("row", "counts"),
    [(chat("a", "b"), [1, 2, 0]), ({"text": "a"}, [1, 1, 0]), ({"prompt": "<s>a", "completion": "b"}, [1, 2, 0])],
)
def test_bos_is_there_once_unless_asked_otherwise(llama2, row, counts):
    assert [one(row, llama2, bos=bos)["input_ids"].count(1) for bos in ("auto", "add", "none")] == counts


def test_cuts_keep_the_labels_that_remain(llama2):
    row = chat("Why is the sky blue?", "Air molecules scatter short wavelengths of sunlight much more than long ones.")
    whole = one(row, llama2)
    assert (
        whole["input_ids"]
        == transformers.TokenizersBackend.from_pretrained(llama2).apply_chat_template(row["messages"])["input_ids"]
    )
    limit = len(whole["input_ids"]) - 5
    right, left = (one(row, llama2, max_length=limit, overflow=side) for side in ("right", "left"))
    for name in ("input_ids", "labels"):
        assert (right[name], left[name]) == (whole[name][:limit], whole[name][:1] + whole[name][6:])
    assert reasons(tokenmill.tokenize([row], llama2, max_length=limit)) == {0: "over the length limit"}
    assert reasons(tokenmill.tokenize([row, chat("a")], llama2, max_length=4, overflow="right")) == dict.fromkeys(
        [0, 1], "nothing to learn"
    )


def test_a_real_eos_is_learned_where_it_is_also_the_pad(model, tokenizer):
    found, ids = one({"text": "Why"}, model, max_length=8, pad=True), [*tokenizer.encode("Why"), tokenizer.eos_token_id]
    spare = 8 - len(ids)
    assert found["input_ids"] == ids + [tokenizer.eos_token_id] * spare
    assert (found["labels"], found["attention_mask"]) == (ids + [IGNORE] * spare, [1] * len(ids) + [0] * spare)


def test_k_responses_give_k_lists(model):
    found = one({"prompt": "q", "responses": ["a", "bb", ""]}, model, system="s")
    alone = [
        one({"messages": [{"role": "system", "content": "s"}, user("q"), assistant(text)]}, model)
        for text in ("a", "bb", "")
    ]
    assert found["labels"] == [row["labels"] for row in alone]


def test_starlings_formats(model):
    row = {"prompt": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c<|endoftext|>\n\nAssistant: ", "responses": ["d"]}
    chatml = f"<|im_start|>user\na{END}\n<|im_start|>assistant\nb{END}\n"
    chatml += f"<|im_start|>user\nc<|eos|>{END}\n<|im_start|>assistant\nd{END}"
    llama = "<s>[INST] a [/INST] b</s><s>[INST] c<|endoftext|> [/INST] d </s>"
    for name, expected in {"llama": llama, "yi": chatml, "qwen": chatml + "\n"}.items():
        assert one(row, model, chat_template=f"starling-{name}", with_text=True)["text"] == [expected]


def test_a_chat_needs_a_template(model):
    shutil.copytree(model, "base", ignore=shutil.ignore_patterns("*.jinja"))
    with pytest.raises(tokenmill.UsageError, match="`chat_template`"):
        tokenmill.tokenize([chat("a", "b")], "base")


def test_preview_and_inspect(model, tokenizer, cli):
    source = write_rows("a.jsonl", [chat("Why\x1b[2J", "Light")])
    shown = cli("preview", source, "--model", model).stdout
    tokens = shown.split("── tokens\n")[1].replace("│", "")
    assert f"⟦Light{END}⟧" in tokens and f"{END}‹gate" in tokens and "\x1b" not in shown
    assert "\x1b[32m" in cli("preview", source, "--model", model, env={"CLICOLOR_FORCE": "1"}).stdout
    lengths = tokenmill.inspect([{"text": "~" * count} for count in (1, 2, 3, 10)], model).summary["statistics"][
        "tokens"
    ]
    assert (lengths["min"], lengths["median"], lengths["q75"], lengths["max"]) == (2, 3.5, 5.75, 11)


@pytest.mark.parametrize(
    ("row", "reason"),
    [(chat("Why"), "nothing to learn"), (chat("Why", "Light") | {"label": False}, "its label is false")],
)
def test_preview_shows_a_row_that_only_model_jobs_read(model, cli, row, reason):
    shown = cli("preview", write_rows("a.jsonl", [row]), "--model", model).stdout
    assert f"row 0 is dropped by `tokenize` and `pack`: {reason}" in shown
    assert f"Why{END}‹gate" in shown.replace("│", "") and "1 dropped" in shown
    assert f'"{reason}" keeps a row out of `tokenize`' in str(tokenmill.inspect([row], model))
    assert len(tokenmill.embed([row], model).table) == 1


@pytest.mark.parametrize(
    ("job", "row", "keywords", "idle_flags"),
    [
        ("tokenize", chat("q", "a"), {"no_eos": True}, ["--no-eos"]),
        ("tokenize", chat("q", "a"), {"no_eos": True, "chat_template": "none"}, []),
        ("tokenize", {"prompt": "q", "completion": "a"}, {"no_eos": True}, []),
        ("tokenize", chat("q", "a"), {"overflow": "left", "pad_token": "a"}, ["--overflow", "--pad-token"]),
        ("tokenize", chat("q", "a"), {"overflow": "left", "pad_token": "a", "max_length": 99, "pad": True}, []),
        ("tokenize", chat("q", "a"), {"model_revision": "v2"}, ["--model-revision"]),
        ("pack", chat("q", "a"), {"seq_len": 99, "overflow": "left", "pad_token": "a"}, []),
        ("pack", chat("q", "a"), {"seq_len": 99, "overflow": "left", "strategy": "wrapped"}, ["--overflow"]),
        ("pack", {"text": "t"}, {"seq_len": 99, "overflow": "left", "strategy": "bfd"}, ["--overflow"]),
        ("pack", {"text": "t"}, {"seq_len": 99, "no_pad": True, "pad_token": "a"}, ["--pad-token"]),
    ],
)
def test_a_flag_that_has_no_effect_is_noted(model, job, row, keywords, idle_flags):
    notes = getattr(tokenmill, job)([row], model, **keywords).summary["notes"]
    assert re.findall(r"`(\S+)` had no effect", " ".join(notes)) == idle_flags


def test_preview_shows_the_first_rows_of_a_shard(model):
    shown = str(tokenmill.preview([{"text": "a"}] * 20, model, shard="4/4"))
    assert re.findall(r"\brow (\d+)", shown) == ["15", "16", "17"]


def test_a_row_that_is_dropped_does_not_keep_the_others_from_being_tensors(model):
    data = [{"prompt": "q", "responses": ["a", "b"]}, {"prompt": "q " * 200, "responses": ["a", "b", "c"]}]
    result = tokenmill.tokenize(data, model, max_length=128, pad=True, out="out.safetensors")
    assert [row.row for row in result.dropped] == [1] and result.summary["rows_written"] == 1
