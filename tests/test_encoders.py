"""Encoders against transformers."""

import json
import re
from pathlib import Path

import checkpoints
import peft
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from binary import write_rows
from helpers import altered, assert_close, chat, reasons, rows
from safetensors.torch import load_file

import tokenmill

TEXTS = [*checkpoints.example_texts()[:5], "[PAD] Où est-il? [UNK] 你好", "many words " * 80]
DOCUMENTS = [{"text": text} for text in TEXTS]
PAIRS = [{"prompt": TEXTS[a], "chosen": TEXTS[b], "rejected": TEXTS[6]} for a, b in [(0, 1), (3, 4), (6, 2)]]
OWN_POSITIONS = {"pos_att_type": ["c2p", "p2c"], "share_att_key": False, "position_buckets": -1, "type_vocab_size": 2}
OWN_POSITIONS |= {"position_biased_input": True, "norm_rel_ebd": "none"}
BIASED = {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "classifier_bias": True}
BIASED |= {"classifier_pooling": "cls"}


@pytest.fixture(scope="module")
def word_piece():
    return checkpoints.word_piece_tokenizer()


@torch.no_grad()
def forward(model, tokenizer, *texts):
    positions = model.config.max_position_embeddings
    limit = positions - (model.config.pad_token_id + 1 if "roberta" in model.config.model_type else 0)
    has_types = getattr(model.config, "type_vocab_size", 0) > 1
    inputs = tokenizer(*texts, truncation=True, max_length=limit, return_token_type_ids=has_types, return_tensors="pt")
    output = model(**inputs, output_hidden_states=True)
    return output.logits[0], torch.cat(output.hidden_states)


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [*((name, {}) for name in checkpoints.ENCODERS), ("deberta-v2", OWN_POSITIONS), ("modernbert", BIASED)],
)
def test_scores_and_states_of_documents_and_pairs(word_piece, architecture, settings, engine):
    network = checkpoints.small_encoder(architecture, **settings)
    model = tokenmill.Model(checkpoints.save(network, "model", word_piece), engine=engine)
    logits, states = zip(*(forward(network, word_piece, text) for text in TEXTS), strict=True)
    result = tokenmill.score(DOCUMENTS, model)
    assert_close(result, {"scores": torch.stack(logits)[:, None]})
    assert result.summary["warnings"]["cut to the length limit"] == 1

    expected = {"embeddings": [[layers[-1, 0].tolist()] for layers in states]}
    expected["layer_embeddings"] = [[layers.mean(1).tolist()] for layers in states]
    assert_close(tokenmill.embed(DOCUMENTS, model, layers="all", pool="mean"), expected)

    sides = ("chosen", "rejected")
    scores = [
        [forward(network, word_piece, pair["prompt"], pair[side])[0].tolist() for side in sides] for pair in PAIRS
    ]
    assert_close(tokenmill.score(PAIRS, model), {"scores": scores})


@pytest.fixture
def bert(word_piece):
    return checkpoints.save(checkpoints.small_encoder("bert"), "bert", word_piece)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("modernbert", {"is_causal": False, "sliding_window": 3, "num_key_value_heads": 1}),
        ("modernbert", {"layer_types": None, "global_attn_every_n_layers": 1, "local_attention": -1}),
        ("deberta-v2", {"pos_att_type": "P2C | c2p"}),
        ("deberta-v2", {"pos_att_type": ["P2C", "c2p"]}),
        ("deberta-v2", {"pos_att_type": "p2c"}),
    ],
)
def test_settings_that_a_config_was_given_later(word_piece, architecture, settings):
    folder = checkpoints.save(checkpoints.small_encoder(architecture), "model", word_piece)
    folder = altered(folder, lambda config: config | settings)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    logits = [forward(network, word_piece, text)[0] for text in TEXTS]
    assert_close(tokenmill.score(DOCUMENTS, folder), {"scores": torch.stack(logits)[:, None]})


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize(
    "settings",
    [
        {"model_input_names": ["input_ids", "attention_mask"]},
        {"tokenizer_class": "DistilBertTokenizer"},
        {"tokenizer_class": "TokenizersBackend"},
        {"tokenizer_class": "TokenizersBackend", "model_input_names": ["input_ids", "token_type_ids"]},
    ],
)
@torch.no_grad()
def test_token_types_are_given_only_where_the_tokenizer_gives_them(bert, settings, engine):
    path = Path(bert, "tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    inputs = transformers.AutoTokenizer.from_pretrained(bert)("Why?", "So it is.", return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(bert)(**inputs).logits
    assert_close(tokenmill.score([chat("Why?", "So it is.")], bert, engine=engine), {"scores": expected[None]})


def test_shards_with_and_without_token_types_do_not_merge(bert):
    pairs = [chat("Why?", "So it is."), chat("How?", "Like this.")]
    tokenmill.score(pairs, bert, shard="1/2", out="out.jsonl")
    path = Path(bert, "tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_input_names": ["input_ids"]}))
    tokenmill.score(pairs, bert, shard="2/2", out="out.jsonl")
    with pytest.raises(tokenmill.Error, match="token types"):
        tokenmill.merge(sorted(Path().glob("out-*.jsonl")), out="all.jsonl")


def test_a_null_local_theta_is_the_global_one_as_in_transformers_4(word_piece):
    folder = checkpoints.save(checkpoints.small_encoder("modernbert"), "model", word_piece)
    thetas = {"rope_parameters": None, "global_rope_theta": 50, "local_rope_theta": 50}
    spelled_out = altered(folder, lambda config: config | thetas)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(spelled_out)
    logits = [forward(network, word_piece, text)[0] for text in TEXTS]
    with_null = altered(spelled_out, lambda config: config | {"local_rope_theta": None})
    assert_close(tokenmill.score(DOCUMENTS, with_null), {"scores": torch.stack(logits)[:, None]})


@pytest.mark.parametrize("architecture", checkpoints.ENCODERS)
def test_a_head_that_lacks_a_bias_is_refused(word_piece, architecture):
    folder = checkpoints.save(checkpoints.small_encoder(architecture), "model", word_piece)
    biases = [
        name for name in load_file(f"{folder}/model.safetensors") if re.search(r"(classifier|pooler).*bias", name)
    ]
    assert biases
    for bias in biases:
        damaged = altered(folder, tensors=lambda tensors, gone=bias: {k: v for k, v in tensors.items() if k != gone})
        with pytest.raises(tokenmill.Error, match=f"`{bias}` is missing"):
            tokenmill.score(DOCUMENTS, damaged)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classifier_pooling": "last"}, "`classifier_pooling` is `last`"),
        ({"classifier_bias": False}, "head.dense.bias"),
    ],
)
def test_a_head_that_its_config_does_not_describe_is_refused(word_piece, settings, message):
    folder = checkpoints.save(checkpoints.small_encoder("modernbert", **BIASED), "model", word_piece)
    with pytest.raises(tokenmill.Error, match=message):
        tokenmill.score(DOCUMENTS, altered(folder, lambda config: config | settings))


def test_distances_that_would_divide_by_zero_are_refused(word_piece):
    network = checkpoints.small_encoder("deberta-v2", position_buckets=8, max_relative_positions=5)
    with pytest.raises(tokenmill.Error, match="`position_buckets` is too many"):
        tokenmill.score(DOCUMENTS, checkpoints.save(network, "model", word_piece))


def test_a_default_template_that_the_tokenizer_lacks_is_not_taken_for_a_file(bert):
    with pytest.raises(tokenmill.UsageError, match="bert has no default template"):
        tokenmill.score(PAIRS, bert, chat_template="default")


def test_labels_keep_their_names(bert):
    result = tokenmill.score(DOCUMENTS, bert, out="scores.parquet")
    names = ["poor", "fine/good"]
    assert json.loads(pq.read_schema("scores.parquet").field("scores").metadata[b"labels"]) == names
    assert result.summary["labels"] == names
    good = [scores[0][1] for scores in pq.read_table("scores.parquet")["scores"].to_pylist()]
    assert result.summary["statistics"]["scores: fine/good"]["max"] == pytest.approx(max(good))
    joined = tokenmill.select(DOCUMENTS, {"judge": "scores.parquet"}, with_scores=True)
    assert "`judge_scores` has a value for each of `poor`, `fine/good`" in joined.summary["notes"]
    assert joined.table["judge_scores"].to_pylist() == result.table["scores"].to_pylist()
    tokenmill.report("scores.parquet")
    assert "<h2>scores: poor</h2>" in Path("scores.parquet.html").read_text()


def test_the_first_checkpoints_names_and_vocabulary_file(bert, word_piece):
    def older(tensors):
        renamed = {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): name for name in tensors
        }
        buffer = {"bert.embeddings.position_ids": torch.arange(96)[None], "cls.predictions.bias": torch.ones(3)}
        return {name: tensors[own] for name, own in renamed.items()} | buffer

    folder = altered(bert, tensors=older, without=["tokenizer*"])
    vocabulary = word_piece.get_vocab()
    (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in sorted(vocabulary, key=vocabulary.get)))
    assert transformers.AutoTokenizer.from_pretrained(folder)(TEXTS) == word_piece(TEXTS)
    for data in (DOCUMENTS, PAIRS):
        assert rows(tokenmill.score(data, folder)) == rows(tokenmill.score(data, bert))

    other_class = altered(folder, lambda config: config | {"tokenizer_class": "BertJapaneseTokenizer"})
    with pytest.raises(tokenmill.Error, match="it has no tokenizer"):
        tokenmill.score(DOCUMENTS, other_class)


@torch.no_grad()
def test_the_summary_names_the_flags_that_cut_as_the_tokenizer_does(bert):
    assert "the tokenizer cuts" not in str(tokenmill.score(DOCUMENTS, bert))
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert, model_max_length=20, truncation_side="left")
    tokenizer.save_pretrained(bert)
    for job in (tokenmill.score, tokenmill.embed):
        said = str(job(DOCUMENTS, bert))
        assert "max_length=20" in said and "overflow='left'" in said

    inputs = tokenizer(TEXTS, truncation=True, padding=True, return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(bert)(**inputs).logits
    result = tokenmill.score(DOCUMENTS, bert, max_length=20, overflow="left")
    assert_close(result, {"scores": expected[:, None]})
    assert "the tokenizer cuts" not in str(result)


def test_a_row_has_the_same_bits_beside_its_own_prefix(bert):
    data = [{"text": "many words " * count} for count in (3, 9, 3)]
    assert rows(tokenmill.embed(data, bert), "row") == [rows(tokenmill.embed([row], bert), "row")[0] for row in data]


def test_what_an_encoder_cannot_do_is_said(bert):
    for job in (tokenmill.logprobs, tokenmill.similarity):
        with pytest.raises(tokenmill.UsageError, match="is an encoder"):
            job(PAIRS, bert)
    assert reasons(tokenmill.score(DOCUMENTS, bert, overflow="drop")) == {6: "over the length limit"}
    assert "has no place for" in str(tokenmill.score(DOCUMENTS, bert, system="Be brief."))
    no_room = tokenmill.score(DOCUMENTS[:1], bert, max_length=2, overflow="right")
    assert "alone fill the length limit" in reasons(no_room)[0] and "`overflow=" not in str(no_room)
    for framing in ({"chat_template": "chatml"}, {"bos": "none"}, {"no_eos": True}, {}):
        assert ("frames its own texts" in str(tokenmill.score(DOCUMENTS, bert, **framing))) == bool(framing)
    called = chat("q", "a")
    called["messages"][1]["tool_calls"] = [{"type": "function", "function": {"name": "f", "arguments": {}}}]
    assert reasons(tokenmill.score([chat("q", "a"), called], bert)).keys() == {1}
    with pytest.raises(tokenmill.Error, match="position_embedding_type"):
        tokenmill.score(DOCUMENTS, altered(bert, lambda config: config | {"position_embedding_type": "relative_key"}))


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_an_encoder_that_was_trained_with_a_chat_template(bert, engine):
    template = "[CLS]{% for message in messages %}{{ message.role }}: {{ message.content }}[SEP]{% endfor %}"
    Path(bert, "chat_template.jinja").write_text(template)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(bert)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    data = [chat("Why?", "So it is."), chat("Why?", "So it is.", "And then?", "Nothing")]
    with torch.no_grad():
        ids = [tokenizer.apply_chat_template(row["messages"])["input_ids"] for row in data]
        expected = [network(torch.tensor([own])).logits.tolist() for own in ids]

    model = tokenmill.Model(bert, engine=engine)
    assert "chat_template='default'" in str(tokenmill.score(data, model))
    assert "chat_template" not in str(tokenmill.score(DOCUMENTS, model))
    result = tokenmill.score(data, model, chat_template="default")
    assert_close(result, {"scores": expected})
    assert "chat_template" not in str(result)
    completions = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in data]
    assert_close(tokenmill.score(completions, model, chat_template="default"), {"scores": expected})

    long_pair = {"prompt": TEXTS[6], "chosen": "So it is.", "rejected": "Nothing"}
    [[chosen, rejected]] = tokenmill.score([long_pair], model, chat_template="default").table["scores"].to_pylist()
    assert chosen != rejected

    as_pairs = tokenmill.score(data, model, shard="1/2", out="out.jsonl")
    templated = tokenmill.score(data, model, shard="2/2", out="out.jsonl", chat_template="default")
    with pytest.raises(tokenmill.Error, match="template"):
        tokenmill.merge([as_pairs, templated], out="all.jsonl")

    for chat_template, marks in [("default", ["‹first 0›"]), (None, [])]:
        shown = str(tokenmill.preview(data[:1], bert, chat_template=chat_template))
        assert re.findall("‹[a-z]+ [0-9]+›", shown) == marks


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_a_token_classifier_gives_no_score(bert, engine):
    folder = altered(bert, lambda config: config | {"architectures": ["BertForTokenClassification"]})
    with pytest.raises(tokenmill.Error, match="token classifier"):
        tokenmill.score(DOCUMENTS, tokenmill.Model(folder, engine=engine))
    network = transformers.AutoModelForTokenClassification.from_pretrained(bert)
    peft.get_peft_model(network, peft.LoraConfig(task_type="TOKEN_CLS")).save_pretrained("adapter")
    with pytest.raises(tokenmill.Error, match="token classifier"):
        tokenmill.score(DOCUMENTS, tokenmill.Model("adapter", engine=engine))


def test_two_jobs_share_an_encoders_pass(bert):
    alone, both = tokenmill.score(PAIRS, bert), tokenmill.score(PAIRS, bert, also="embed")
    assert both.summary["profile"]["tokens_computed"] == alone.summary["profile"]["tokens_computed"]
    assert both.table["scores"] == alone.table["scores"]
    assert both.table["embeddings"] == tokenmill.embed(PAIRS, bert).table["embeddings"]


def test_the_commands_without_weights_show_what_an_encoder_reads(bert, word_piece, cli):
    def summary(command, data):
        return json.loads(cli(command, write_rows("rows.jsonl", data), "--model", bert, "--json").stdout)

    for pair, shown in zip(PAIRS, summary("preview", PAIRS)["rows"], strict=True):
        responses = [pair["chosen"], pair["rejected"]]
        expected = word_piece([pair["prompt"]] * 2, responses, truncation=True, max_length=96)["input_ids"]
        assert [[token["id"] for token in text["tokens"]] for text in shown["texts"]] == expected
    expected = word_piece(TEXTS)["input_ids"]
    assert summary("inspect", DOCUMENTS)["counts"]["tokens"] == sum(map(len, expected))
    assert tokenmill.tokenize(DOCUMENTS, bert).table["input_ids"].to_pylist() == expected


def test_the_pooling_of_sentence_transformers_is_not_left_out_unsaid(bert):
    assert "sentence-transformers" not in str(tokenmill.embed(DOCUMENTS, bert))
    Path(bert, "modules.json").write_text("[]")
    assert "sentence-transformers" in str(tokenmill.embed(DOCUMENTS, bert))


def test_a_label_wins_over_the_sources_column_that_was_kept_beside_it(bert):
    poor = [scores[0][0] for scores in tokenmill.score(DOCUMENTS, bert).table["scores"].to_pylist()]
    source = write_rows("rows.jsonl", [row | {"poor": -score} for row, score in zip(DOCUMENTS, poor, strict=True)])
    scores = tokenmill.score(source, bert, keep="all", out="scores.parquet")
    (best,) = rows(tokenmill.select(source, scores, by="poor", highest=1, with_scores=True))
    assert (best["row"], best["poor"]) == (poor.index(max(poor)), -max(poor))


def test_an_encoder_that_sees_padding_is_given_none(word_piece):
    config = transformers.FNetConfig(**checkpoints.SMALL, vocab_size=checkpoints.VOCABULARY, num_labels=1)
    network = checkpoints.shaken(transformers.AutoModelForSequenceClassification, config)
    texts = ["it is " * 20 + ending for ending in ("", "a")]
    expected = [forward(network, word_piece, text)[0].tolist() for text in texts]
    result = tokenmill.score({"text": texts}, tokenmill.Model(network, tokenizer=word_piece))
    assert_close(result, {"scores": expected})


@pytest.mark.parametrize("architecture", checkpoints.ENCODERS)
def test_modules_has_every_linear_layer_of_a_classifier(word_piece, architecture):
    network = checkpoints.small_encoder(architecture)
    listed = str(tokenmill.modules(checkpoints.save(network, "model", word_piece)))
    assert all(name in listed for name, module in network.named_modules() if isinstance(module, torch.nn.Linear))
