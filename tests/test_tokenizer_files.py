"""The files beside `tokenizer.json`, against transformers' reading of them."""

import json
from pathlib import Path

import pytest
import tokenizers
import transformers
from binary import write_rows
from helpers import altered, chat, rows

import tokenmill

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"


def rewrite(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def with_config(model, change):
    folder = altered(model, without=["*.jinja"])
    rewrite(folder / "tokenizer_config.json", change)
    return folder


def ids(text, folder):
    [row] = rows(tokenmill.tokenize([{"text": text}], folder, no_eos=True))
    return row["input_ids"]


@pytest.mark.parametrize(
    "more",
    [
        {
            "added_tokens_decoder": {
                "9001": {"content": "<b>", "special": True},
                "9000": {"content": "<think>", "lstrip": True},
            }
        },
        {"extra_special_tokens": ["<think>", "<b>"]},
        {"pad_token": "<b>", "unk_token": "the"},
    ],
)
def test_tokens_that_only_the_config_lists_are_not_split(model, more):
    folder, text = with_config(model, lambda config: config | more), "a <think> b<b> there"
    [row] = rows(tokenmill.tokenize([{"text": text}], folder, no_eos=True))
    assert row["input_ids"] == transformers.TokenizersBackend.from_pretrained(folder).encode(text)


@pytest.mark.parametrize(
    "config", [{"tokenizer_class": "GPT2TokenizerFast"}, {"tokenizer_class": "Qwen2Tokenizer"}, {}]
)
def test_a_tokenizers_class_supplies_its_special_tokens(model, config):
    folder = with_config(model, lambda _: config)
    (folder / "config.json").write_text(
        json.dumps({"model_type": "gpt2"} if "Qwen" not in str(config) else {"model_type": "qwen2"})
    )
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    [row] = rows(tokenmill.tokenize([{"text": "a"}], folder))
    assert row["input_ids"] == [*theirs.encode("a"), theirs.eos_token_id]


def test_added_tokens_json_numbers_its_tokens(model, tokenizer):
    folder = with_config(model, lambda config: config | {"eos_token": "<end>", "pad_token": "[PAD]"})
    added = {"<end>": len(tokenizer) + 2, "[PAD]": len(tokenizer), "<think>": len(tokenizer) + 1}
    (folder / "added_tokens.json").write_text(json.dumps(added))
    text = "a <think>[PAD]<end>"
    assert ids(text, folder) == transformers.TokenizersBackend.from_pretrained(folder).encode(text)


@pytest.mark.parametrize("rule", ["lstrip", "rstrip", "single_word"])
def test_the_config_says_how_an_added_token_is_found(llama2, rule):
    token = {"content": "</s>", "special": True, "normalized": False} | {rule: True}
    folder = with_config(llama2, lambda config: config | {"added_tokens_decoder": {"2": token}})
    text = "a </s> b</s>c"
    assert ids(text, llama2) != ids(text, folder) == transformers.TokenizersBackend.from_pretrained(folder).encode(text)


@pytest.mark.parametrize("in_file", [False, True])
def test_an_eos_is_found_unless_both_files_have_it_normalized(llama2, in_file):
    token = {"content": "</s>", "special": True, "normalized": not in_file}
    folder = with_config(llama2, lambda config: config | {"added_tokens_decoder": {"2": token}})

    def normalized(file):
        return file | {"added_tokens": [token | {"normalized": in_file} for token in file["added_tokens"]]}

    rewrite(folder / "tokenizer.json", normalized)
    assert ids("a</s>", folder) == transformers.TokenizersBackend.from_pretrained(llama2).encode("a</s>")


def test_an_outdated_added_tokens_json_gives_way(model, tokenizer):
    folder = altered(model)
    (folder / "added_tokens.json").write_text(json.dumps({"[PAD]": tokenizer.eos_token_id}))
    assert ids("a[PAD]", folder) == transformers.TokenizersBackend.from_pretrained(folder).encode("a[PAD]")


def test_dropout_is_off(model, tokenizer):
    folder = altered(model)
    rewrite(folder / "tokenizer.json", lambda file: file | {"model": file["model"] | {"dropout": 0.9}})
    text = "Why is the sky blue, and why is the sea?"
    assert ids(text, folder) == tokenizer.encode(text)


def test_infinity_as_python_writes_it(model, tokenizer):
    folder = with_config(model, lambda config: config | {"model_max_length": float("inf")})
    rewrite(folder / "config.json", lambda config: config | {"best_loss": float("nan")})
    assert ids("Why", folder) == tokenizer.encode("Why")
    assert rows(tokenmill.embed([{"text": "Why"}], folder)) == rows(tokenmill.embed([{"text": "Why"}], model))


@pytest.mark.parametrize("templates", [TEMPLATE, {"default": TEMPLATE}, [{"name": "default", "template": TEMPLATE}]])
@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.json"])
def test_a_template_within_json(model, tokenizer, file, templates):
    folder = altered(model, without=["*.jinja", "chat_template.json"])
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / file).write_text(json.dumps(config | {"chat_template": templates}))
    row = chat("a", "b")
    expected = [tokenizer.apply_chat_template(row["messages"], chat_template=TEMPLATE, tokenize=False)]
    for name, options in [(folder, {}), (model, {"chat_template": folder / file})]:
        assert tokenmill.tokenize([row], name, with_text=True, **options).table["text"].to_pylist() == expected


def test_json_without_a_template_is_not_taken_for_one(model):
    with pytest.raises(tokenmill.UsageError, match="it is JSON"):
        tokenmill.tokenize([chat("a", "b")], model, chat_template=Path(model) / "config.json")


def test_a_template_for_another_vocabulary_is_noted(model, llama2):
    def is_noted(row, name, **options):
        return "which is no token" in str(tokenmill.tokenize([row], name, **options))

    assert is_noted(chat("a", "b"), llama2, chat_template="chatml")
    assert not is_noted({"text": "a"}, llama2, chat_template="chatml")
    assert not is_noted(chat("a", "b"), model, chat_template="chatml") and not is_noted(chat("a", "b"), llama2)


@pytest.mark.parametrize(
    "core",
    [
        tokenizers.models.Unigram([("<unk>", 0.0), ("a", -1.0)], unk_id=0),
        tokenizers.models.BPE({"<unk>": 0, "a": 1}, [], unk_token="<unk>"),
    ],
)
def test_text_that_becomes_the_unknown_token_is_counted_and_shown(core, cli):
    named = {"eos_token": "</s>", "unk_token": "<unk>"}
    transformers.TokenizersBackend(tokenizer_object=tokenizers.Tokenizer(core), **named).save_pretrained("own")
    data = write_rows("data.jsonl", [{"text": "aa"}, {"text": "a你"}, {"text": "<unk>a"}])
    warnings = tokenmill.tokenize(data, "own").summary["warnings"]
    assert [count for message, count in warnings.items() if "unknown token" in message] == [1]
    assert "a│<unk>│" in cli("preview", data, "--model", "own").stdout
