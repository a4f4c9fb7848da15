"""What can be read from a pass, in both engines, against transformers."""

import functools
import json
import re
from pathlib import Path

import checkpoints
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from checkpoints import random_pairs
from helpers import IGNORE, altered, assert_close, chat, reasons, rows, user
from peer import Peer, relative_error
from tokenizers.processors import TemplateProcessing

import tokenmill
from tokenmill.trl import DistillationCollator, distillation_loss

PAIRS = random_pairs(3, 40, 40)
CHATS = [chat(*checkpoints.example_texts()[first : first + 4]) | {"topic": first % 8} for first in (0, 4, 8)]

both_engines = pytest.mark.parametrize("engine", ["native", "transformers"])
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def causal(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def assert_near(found, expected):
    assert relative_error(found, expected) < 1e-4


@both_engines
@pytest.mark.parametrize("architecture", ["granite", "qwen3_5_text"])
def test_values_for_each_token_of_every_assistant_turn(small, architecture, engine):
    folder, network = small(architecture), causal(small(architecture))
    options = {"train_on": "assistant", "per_token": True, "top_k": 5, "ifd": True, "group_by": "topic"}
    result = tokenmill.logprobs(CHATS, folder, engine=engine, **options)
    losses = []
    for found, tokens in zip(rows(result), rows(tokenmill.tokenize(CHATS, folder)), strict=True):
        assert (found["input_ids"], found["labels"]) == (tokens["input_ids"], tokens["labels"])
        labels = torch.tensor(tokens["labels"][1:])
        table = network(torch.tensor([tokens["input_ids"]])).logits[0, :-1][labels != IGNORE].log_softmax(-1)
        counted = labels[labels != IGNORE]
        own = table[range(len(counted)), counted]
        assert_near(found["token_logprobs"], own)
        assert_near(found["token_entropies"], -(table.exp() * table).sum(-1))
        assert_near(found["top_logprobs"], table.topk(5).values)
        assert_near(found["top_logprobs"], table.gather(1, torch.tensor(found["top_ids"])))
        assert found["token_counts"] == [len(own)]
        # The tokenizer has no BOS, so EOS stands before the tokens alone.
        alone = torch.tensor([[2, *counted]])
        ifd = (-own.mean() - network(alone, labels=alone).loss).exp()
        assert_near([*found["logprobs"], *found["perplexities"]], [own.sum(), (-own.mean()).exp()])
        assert_near(found["ifd"], [ifd])
        losses.append(-own)
    assert_near(result.summary["perplexity"], torch.cat(losses).mean().exp())
    by_group = result.summary["perplexity_by_group"]
    assert_near([by_group["0"], by_group["4"]], [torch.cat(losses[::2]).mean().exp(), losses[1].mean().exp()])


@both_engines
def test_a_pair_has_a_list_for_each_side_and_ties_go_to_the_lower_id(model, engine):
    level = altered(model, tensors=lambda tensors: tensors | {"lm_head.weight": 0 * tensors["lm_head.weight"]})
    (found,) = rows(tokenmill.logprobs(PAIRS[:1], level, top_k=3, engine=engine))
    assert found["top_ids"] == [[[0, 1, 2]] * count for count in found["token_counts"]]


@both_engines
@pytest.mark.parametrize(
    ("pool", "pooled"), [(None, lambda own: own[:, -1]), ("mean", lambda own: own.mean(1)), ("none", lambda own: own)]
)
def test_inner_layers_are_transformers_hidden_states(small, engine, pool, pooled):
    folder, network = small("gemma2"), causal(small("gemma2"))
    model = tokenmill.Model(network if engine == "transformers" else folder)
    result = tokenmill.embed(PAIRS, model, layers=[0, 2, -1], pool=pool)
    for found, (texts, _) in zip(rows(result), map(Peer("embed", folder).prepare, PAIRS), strict=True):
        for index, text in enumerate(texts):
            states = torch.cat(network(torch.tensor([text]), output_hidden_states=True).hidden_states)
            assert_near(found["layer_embeddings"][index], pooled(states[[0, 2, -1]]))
            assert_near(found["embeddings"][index], states[-1, -1])


def test_the_pass_stops_at_the_deepest_layer(model):
    early, whole = (tokenmill.embed(CHATS, model, layers=layers, pool="mean") for layers in ([1], [1, -1]))
    assert early.table.column_names == ["row", "layer_embeddings"]
    assert [row["layer_embeddings"][0] for row in rows(early)] == [
        row["layer_embeddings"][0][:1] for row in rows(whole)
    ]
    assert 3 * early.summary["profile"]["work"]["mlp"]["flops"] == whole.summary["profile"]["work"]["mlp"]["flops"]
    with pytest.raises(tokenmill.UsageError, match="from 0 to 3"):
        tokenmill.embed(CHATS, model, layers=[4])


def test_states_of_every_token_say_their_size_and_need_room(model, cli):
    result = tokenmill.embed(CHATS, model, layers="all", pool="none", out="out.parquet")
    assert any("the result takes about" in note for note in result.summary["notes"])
    with pytest.raises(tokenmill.UsageError, match="Write Parquet"):
        tokenmill.embed(CHATS, model, pool="none", out="out.safetensors")
    # Each of these rows has two gigabytes of states, and no disk has room for all of them.
    layers = ",".join(["-1"] * 4000)
    Path("rows.jsonl").write_text((json.dumps({"text": "a b " * 900}) + "\n") * 40_000)
    done = cli(
        "embed", "rows.jsonl", "--model", model, "--layers", layers, "--pool", "none", "--out", "big.parquet", code=1
    )
    assert "its disk has" in done.stderr


def test_jobs_that_share_a_pass_have_the_bits_of_separate_ones(model):
    head = {"v_head.summary.weight": torch.randn(1, 72), "v_head.summary.bias": torch.randn(1)}
    model = tokenmill.Model(altered(model, tensors=lambda tensors: tensors | head))
    others = ["similarity", "embed", "score"]
    together = tokenmill.logprobs(PAIRS, model, also=others, per_token=True)
    apart = [
        tokenmill.logprobs(PAIRS, model, per_token=True),
        *(getattr(tokenmill, job)(PAIRS, model) for job in others),
    ]
    assert together.table.to_pydict() == {
        name: values for own in apart for name, values in own.table.to_pydict().items()
    }
    assert together.summary["profile"]["tokens_computed"] < 1.05 * apart[0].summary["profile"]["tokens_computed"]

    no_response = PAIRS[0] | {"chosen": [{"role": "assistant", "content": ""}]}
    assert [row.row for row in tokenmill.logprobs([no_response, *PAIRS], model, also="similarity").dropped] == [0]
    with pytest.raises(tokenmill.UsageError, match="two jobs would write the column `logprobs`"):
        tokenmill.logprobs(PAIRS, model, also="logprobs")


@both_engines
def test_a_judge_gives_the_log_probabilities_of_its_tokens(model, tokenizer, engine):
    data = [{"messages": [user("Is it so?")]}, chat("Why?", "So.")]
    prompts = [tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True)["input_ids"] for row in data]
    ids = tokenizer.convert_tokens_to_ids(["Y", "N"])
    expected = [[causal(model)(torch.tensor([text])).logits[0, -1].log_softmax(-1)[ids].tolist()] for text in prompts]
    result = tokenmill.score(data, model, tokens="Y,N", engine=engine)
    assert_close(result, {"scores": expected})
    assert result.summary["labels"] == ["Y", "N"]
    with pytest.raises(tokenmill.UsageError, match="`Certainly not`, which is not one token"):
        tokenmill.score(data, model, tokens=["Certainly not"])


@pytest.mark.parametrize(("header", "token"), [("<|assistant|>\n", "a"), ("[/INST] ", "▁a"), ("<strips>\n", "▁a")])
def test_a_judges_token_is_the_one_that_would_open_its_answer(llama2, header, token):
    turn = f"{{{{ m.content + {header!r} if m.role == 'user' else m.content + eos_token }}}}"
    Path("judge.jinja").write_text("{% for m in messages %}" + turn + "{% endfor %}")
    tokenizer = transformers.TokenizersBackend.from_pretrained(llama2)
    tokenizer.add_tokens(transformers.AddedToken("<strips>", rstrip=True, normalized=False))
    tokenizer.save_pretrained(folder := altered(llama2))
    logits = causal(llama2)(torch.tensor([tokenizer.encode("Why?" + header, add_special_tokens=False)])).logits
    expected = logits[0, -1].log_softmax(-1)[tokenizer.convert_tokens_to_ids(token)].item()
    result = tokenmill.score([chat("Why?")], folder, tokens="a", chat_template="judge.jinja")
    assert_close(result, {"scores": [[expected]]})
    question, answer = chat("Why?", "So")["messages"]
    as_chat, as_completion = (
        rows(tokenmill.score([row], folder, tokens="a", chat_template="judge.jinja"))
        for row in ({"messages": [question, answer]}, {"prompt": [question], "completion": [answer]})
    )
    assert as_completion == as_chat


def test_a_document_ends_as_an_embedders_tokenizer_ends_it(model):
    """Qwen3-Embedding's appends another token than its EOS."""
    tokenizer = transformers.TokenizersBackend.from_pretrained(model)
    ending = [("<|im_start|>", tokenizer.convert_tokens_to_ids("<|im_start|>"))]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A <|im_start|>", special_tokens=ending)
    tokenizer.save_pretrained(folder := altered(model))
    expected = causal(model).model(torch.tensor([tokenizer.encode("Why?")])).last_hidden_state[0, -1]
    assert_close(tokenmill.embed([{"text": "Why?"}], folder), {"embeddings": [[expected.tolist()]]})


def test_limits_and_endings_that_a_user_might_not_expect_are_noted(small, pairs):
    assert "limit of 512" in str(tokenmill.logprobs(pairs[:1], small(), max_length=2000, also="similarity"))
    assert "at an EOS" in str(tokenmill.score([{"text": "Why?"}], small(labels=1)))
    assert "at an EOS" not in str(tokenmill.score([{"text": "Why?"}], small(labels=1), no_eos=True))


@pytest.mark.parametrize(
    ("names", "config", "finish"),
    [
        (["score.0", "score.2"], {}, lambda scores: scores),
        (["v_head.summary"], {}, lambda scores: scores),
        (["value_head"], {"mean": 0.5, "std": 2.0, "normalize_reward": True}, lambda scores: (scores - 0.5) / 2),
        (["value_head"], {"mean": 0.5, "std": 2.0, "normalize_reward": False}, lambda scores: scores),
    ],
)
def test_reward_heads_as_they_are_published(model, names, config, finish):
    layers = [torch.nn.Linear(72, 1 if name == names[-1] else 72) for name in names]
    head = {
        key: value
        for name, own in zip(names, layers, strict=True)
        for key, value in own.state_dict(prefix=f"{name}.").items()
    }
    states = torch.tensor(Peer("embed", model).run(PAIRS)["embeddings"])
    expected = layers[-1](layers[0](states).relu() if len(layers) > 1 else states)[..., 0]
    folder = altered(model, lambda own: own | config, lambda tensors: tensors | head)
    assert_close(tokenmill.score(PAIRS, folder), {"scores": finish(expected)})


@both_engines
def test_a_text_that_ends_in_the_pad_token(small, tokenizer, engine):
    folder = small(labels=1)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    ids = torch.tensor([[*tokenizer.encode("So it is."), tokenizer.pad_token_id]])
    at_the_end = network.score(network.model(ids).last_hidden_state[:, -1])
    for read_at, expected in [("non-pad", network(ids).logits), ("last", at_the_end)]:
        result = tokenmill.score([{"text": "So it is."}], folder, read_at=read_at, engine=engine)
        assert_close(result, {"scores": expected})
        assert "ends in the pad token" in str(result)


def test_the_report_colours_the_most_surprising_texts(model):
    tokenmill.logprobs([*CHATS, chat("q", "<b>&</b>")], model, per_token=True, ifd=True, out="out.parquet")
    tokenmill.report("out.parquet")
    page = Path("out.parquet.html").read_text()
    assert "<h2>perplexities</h2>" in page and "<h2>ifd</h2>" in page and '<span class="loss-3"' in page
    assert ">&lt;</span>" in page and "<b>" not in page
    data = [chat("q", "你好 café 🙂")]
    page = tokenmill.report(tokenmill.logprobs(data, model, per_token=True), data=data).html
    assert "你好 café 🙂" in re.sub("<[^>]*>", "", page)


def test_the_report_shows_a_pairs_tool_calls(model):
    def calling(name):
        return [{"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name, "arguments": {}}}]}]

    Path("calls.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{{ m.tool_calls|default([])|tojson }}{% endfor %}"
    )
    data = [{"prompt": [user("Go.")], "chosen": calling("get_weather"), "rejected": calling("delete_all")}]
    page = tokenmill.report(tokenmill.logprobs(data, model, chat_template="calls.jinja"), data=data).html
    assert "get_weather" in page and "delete_all" in page


@pytest.mark.parametrize("data", [CHATS, PAIRS])
def test_the_distillation_loss_is_zero_for_the_teacher_and_falls_for_a_student(small, model, tokenizer, data):
    teacher = tokenmill.logprobs(data, model, train_on="assistant", top_k=16)
    batch = DistillationCollator(teacher, tokenizer)(list(teacher.to_dataset().with_format("torch")))
    labels = batch.pop("labels")
    assert float(distillation_loss(causal(model)(**batch), labels)) == pytest.approx(0, abs=1e-6)

    student = causal(small("qwen3"))
    optimizer = torch.optim.Adam(student.parameters(), lr=3e-3)
    losses = []
    with torch.enable_grad():
        for _ in range(8):
            losses.append(distillation_loss(student(**batch), labels))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
    assert 0 < losses[-1] < 0.8 * losses[0]


def test_the_distillation_loss_is_the_same_however_a_batch_is_accumulated(small, model, tokenizer):
    teacher = tokenmill.logprobs(CHATS, model, top_k=4)
    collator = DistillationCollator(teacher, tokenizer)
    batch = collator(rows(teacher))
    labels = batch.pop("labels")
    expected = float(distillation_loss(causal(small("qwen3"))(**batch), labels))
    steps = {"max_steps": 1, "per_device_train_batch_size": 1, "gradient_accumulation_steps": len(CHATS)}
    settings = transformers.TrainingArguments("out", remove_unused_columns=False, use_cpu=True, **steps)
    trainer = transformers.Trainer(
        causal(small("qwen3")), settings, collator, teacher.to_dataset(), compute_loss_func=distillation_loss
    )
    with torch.enable_grad():
        assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)


def test_a_trainer_distils_and_another_tokenizer_is_refused(small, model, tokenizer, llama2):
    teacher = tokenmill.logprobs(CHATS, model, top_k=4)
    settings = transformers.TrainingArguments(
        "out", max_steps=1, remove_unused_columns=False, use_cpu=True, save_strategy="no"
    )
    collator = DistillationCollator(teacher, tokenizer)
    trainer = transformers.Trainer(
        causal(model), settings, collator, teacher.to_dataset(), compute_loss_func=distillation_loss
    )
    with torch.enable_grad():
        assert trainer.train().training_loss == pytest.approx(0, abs=1e-6)
    with pytest.raises(tokenmill.UsageError, match="not the teacher's"):
        DistillationCollator(teacher, transformers.TokenizersBackend.from_pretrained(llama2))


def test_a_prompt_that_is_counted_in_part_is_warned_of(model):
    template = "{% for m in messages %}{{ m.content }}{% if not loop.last %};{% endif %}{% endfor %}"
    Path("even.jinja").write_text(template + "{% if add_generation_prompt %};{% endif %}")
    Path("parting.jinja").write_text(template + "{% if add_generation_prompt %}!{% endif %}")
    for name, is_warned in [("even", False), ("parting", True)]:
        result = tokenmill.logprobs([chat("1", "2")], model, chat_template=f"{name}.jinja")
        assert ("parts from its prompt's tokens" in str(result)) == is_warned


def test_a_judge_is_not_read_without_its_generation_prompt(model):
    data = [chat("q", "a"), chat("Why? " * 60, "a")]
    judge = functools.partial(tokenmill.score, data, model, tokens=["a", "b"], max_length=80)
    assert reasons(judge(overflow="right")) == {1: "the generation prompt is cut off"}
    assert not judge(overflow="left").dropped


def test_flags_that_a_score_has_no_use_for_are_noted(model):
    said = str(tokenmill.score([chat("q", "a") | {"g": 1}], model, tokens=["a"], group_by="g", read_at="non-pad"))
    assert "needs responses to compare" in said and "no effect on a judge" in said


def test_an_added_job_is_named_where_its_limit_may_have_dropped_a_row(small):
    model = small(labels=1, max_position_embeddings=64)
    result = tokenmill.score([chat("Why? " * 5000, "a")], model, overflow="left", also="embed")
    assert len(result.dropped) == 1 and "has its default limit and overflow" in str(result)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_parquet_has_a_dictionary_of_states_only_in_bf16(model, pairs, dtype):
    result = tokenmill.embed(pairs[:2], model, dtype=dtype, out="states.parquet")
    group = pq.read_metadata(result.path).row_group(0)
    columns = {column.path_in_schema.split(".")[0]: column for column in map(group.column, range(group.num_columns))}
    assert columns["embeddings"].has_dictionary_page == (dtype == "bf16")


def test_the_size_of_values_for_each_token_counts_the_ids_and_labels(model):
    result = tokenmill.logprobs([chat("a b " * 30, "c")], model, per_token=True)
    (row,) = rows(result)
    values = sum(len(row[name]) for name in ("input_ids", "labels", "token_logprobs", "token_entropies"))
    assert f"the result takes about {4 * values} B" in result.summary["notes"]


def test_layers_that_reuse_keys_compute_only_the_rows_that_are_read(small):
    folder = small("gemma4_text")
    network = causal(folder)
    own_keys = network.config.num_hidden_layers - network.config.num_kv_shared_layers
    layers = range(own_keys - 1, network.config.num_hidden_layers + 1)
    ids = [row["input_ids"] for row in rows(tokenmill.tokenize(CHATS, folder))]
    for pool, reduce in [("last", lambda states: states[-1]), ("mean", lambda states: states.mean(0))]:
        for found, tokens in zip(
            rows(tokenmill.embed(CHATS, folder, layers=list(layers), pool=pool)), ids, strict=True
        ):
            states = network(torch.tensor([tokens]), output_hidden_states=True).hidden_states
            assert_near(found["layer_embeddings"][0], torch.stack([reduce(states[layer][0]) for layer in layers]))

    def flops(**options):
        return sum(
            work["flops"] for work in tokenmill.embed(CHATS, folder, **options).summary["profile"]["work"].values()
        )

    assert flops() < 1.1 * flops(layers=[own_keys])


def test_layers_past_the_deepest_read_need_no_memory(small):
    folder = small()
    weights = causal(folder).model.layers[0].parameters()
    one_layer = sum(weight.nbytes for weight in weights)
    assert "read again" in str(tokenmill.embed(CHATS, folder, weight_memory=one_layer))
    assert "read again" not in str(tokenmill.embed(CHATS, folder, weight_memory=one_layer, layers=[1]))


def test_a_teachers_spare_rows_count_among_the_other_tokens():
    logits = torch.tensor([[[0.3, -1.0, 2.0]] * 2])
    top = {"top_ids": torch.tensor([[2, 5]]), "top_logprobs": torch.tensor([[0.5, 0.2]]).log()}
    share = logits[0, 0].softmax(-1)[2]
    expected = torch.nn.functional.kl_div(
        torch.stack([share, 1 - share]).log(), torch.tensor([0.5, 0.5]), reduction="sum"
    )
    assert_near(distillation_loss(logits, top | {"counted": torch.tensor([[False, True]])}), expected)


def test_a_difficulty_with_no_prompt_to_leave_out_is_noted(model):
    note = "no prompt for"
    assert note in str(tokenmill.logprobs({"text": ["a b c"]}, model, ifd=True))
    assert note in str(tokenmill.logprobs(CHATS, model, ifd=True, train_on="all"))
    assert note not in str(tokenmill.logprobs(CHATS, model, ifd=True))
