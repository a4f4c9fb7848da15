"""The model jobs against transformers."""

import copy
import json
import random
import statistics
from pathlib import Path

import checkpoints
import datasets
import pandas as pd
import pytest
import torch
import transformers
from binary import write_rows
from checkpoints import random_pairs
from helpers import altered, assert_close, assistant, chat, reasons, rows, user
from peer import Peer, conversational, relative_error
from rapidfuzz.distance import Levenshtein
from safetensors.torch import load_file, save_file

import tokenmill

ROWS = random_pairs(5, 90, 90)
LISTED_IN_FULL = {"llama", "mistral", "qwen2", "qwen3", "gemma2", "olmo", "olmo2", "granite", "gpt_neox"}
SHORT = random_pairs(2, 6, 60)


@pytest.mark.parametrize(("architecture", "job"), checkpoints.CASES)
def test_each_job_on_each_architecture(small, architecture, job):
    model = small(architecture, labels=1 if job == "score" else None)
    assert_close(getattr(tokenmill, job)(ROWS, model), Peer(job, model).run(ROWS))


@pytest.mark.parametrize("architecture", checkpoints.ARCHITECTURES)
def test_bf16_is_as_close_as_pytorchs(architecture):
    model = checkpoints.save(checkpoints.small(architecture).bfloat16(), "model")
    expected, theirs = (
        Peer("embed", model, dtype).run(ROWS)["embeddings"] for dtype in (torch.float32, torch.bfloat16)
    )
    ours = tokenmill.embed(ROWS, model, dtype="bf16").table["embeddings"].to_pylist()
    # Any rounding may send a token to another expert, and that one row would decide a mean.
    our_error, their_error = (statistics.median(map(relative_error, found, expected)) for found in (ours, theirs))
    assert 1e-4 < our_error <= their_error


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    ("job", "architecture"),
    [("similarity", "mistral"), ("logprobs", "qwen3_next"), ("embed", "gemma4_text"), ("logprobs", "phi3")],
)
def test_a_row_has_the_same_bits_whatever_is_beside_it(small, job, architecture, dtype):
    generator, model = random.Random(1), tokenmill.Model(small(architecture), dtype=dtype)
    # Rows share prompts, and parts of prompts and responses, so the trie branches everywhere.
    mixed = [generator.choice(ROWS) | {"chosen": generator.choice(ROWS)["chosen"]} for _ in range(12)]
    mixed += [row | {"rejected": [assistant(row["chosen"][0]["content"][:40])]} for row in ROWS]
    run = lambda data, **options: rows(getattr(tokenmill, job)(data, model, **options), "row")  # noqa: E731
    alone = [run([row], threads=1)[0] for row in mixed]
    assert run(mixed, threads=3) == alone
    assert run(mixed[::-1])[::-1] == alone
    assert run(mixed, shard="1/2") + run(mixed, shard="2/2") == alone


def test_older_config_spellings(small):
    def llama(config):
        rope = config.pop("rope_parameters")
        return config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}

    def neox(config):
        del config["rope_parameters"]
        return config | {"rotary_pct": 0.5, "rotary_emb_base": 10000, "rope_theta": 100, "partial_rotary_factor": 1}

    def by_layer_type(config):
        full, sliding = (config["rope_parameters"][kind] for kind in ("full_attention", "sliding_attention"))
        del config["rope_parameters"], config["layer_types"]
        thetas = {"rope_theta": full.pop("rope_theta"), "rope_local_base_freq": sliding["rope_theta"]}
        return config | thetas | {"rope_scaling": full, "sliding_window_pattern": 2}

    def phi3(config):
        rope = config.pop("rope_parameters")
        factors = {key: rope[key] for key in ("short_factor", "long_factor")}
        return config | {"partial_rotary_factor": 0.5, "rope_scaling": factors | {"type": "su"}}

    def gemma4(config):
        del config["per_layer_config"]
        return config | {"global_head_dim": 32, "num_global_key_value_heads": 1}

    for name, older in [
        ("gemma3_text", by_layer_type),
        ("phi3", phi3),
        ("gemma4_text", gemma4),
        ("llama", llama),
        ("gpt_neox", neox),
        ("gemma2", lambda config: config | {"layer_types": None}),
    ]:
        assert rows(tokenmill.embed(ROWS, altered(small(name), older))) == rows(tokenmill.embed(ROWS, small(name)))


@pytest.mark.parametrize("architecture", ["glm4_moe", "qwen3_next"])
def test_a_null_share_of_rope_is_the_whole_head(small, architecture):
    def with_null(config):
        config["rope_parameters"].pop("partial_rotary_factor", None)
        return config | {"partial_rotary_factor": None}

    model = str(altered(small(architecture), with_null))
    assert_close(tokenmill.embed(ROWS, model), Peer("embed", model).run(ROWS))


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("gemma2", "attn_logit_softcapping", 0),
        ("gemma3_text", "final_logit_softcapping", 0),
        ("gemma3_text", "query_pre_attn_scalar", 0),
        ("granite", "attention_multiplier", -1),
        ("granite", "logits_scaling", 0),
        ("gpt_neox", "head_dim", 8),
    ],
)
def test_a_number_that_cannot_be_applied_is_refused_by_its_key(small, architecture, key, value):
    with pytest.raises(tokenmill.Error, match=f"config.json.*`{key}` is"):
        tokenmill.logprobs(ROWS, altered(small(architecture), lambda config: config | {key: value}))


def test_gemma4s_rope_under_its_older_name_is_refused(small):
    model = altered(small("gemma4_text"), lambda config: config | {"rope_scaling": config.pop("rope_parameters")})
    with pytest.raises(tokenmill.Error, match="Name it `rope_parameters`"):
        tokenmill.embed(ROWS, model)


@pytest.mark.parametrize("cap", [0.01, 1e3, 1e9])
def test_a_soft_cap_of_any_size_keeps_its_precision(small, cap):
    caps = {"attn_logit_softcapping": cap, "final_logit_softcapping": cap}
    model = str(altered(small("gemma2"), lambda config: config | caps))
    for job in ("embed", "logprobs"):
        assert_close(getattr(tokenmill, job)(ROWS, model), Peer(job, model).run(ROWS), tolerance=1e-5)


def test_longropes_texts_lie_on_both_sides_of_its_threshold(small):
    peer = Peer("embed", small("phi3"))
    threshold = peer.model.config.original_max_position_embeddings
    assert any(min(map(len, texts)) <= threshold < max(map(len, texts)) for texts, _ in map(peer.prepare, ROWS))


@pytest.mark.parametrize("engine", ["native", "transformers"])
@torch.inference_mode()
def test_dynamic_rope_gives_each_text_the_frequencies_of_its_own_length(engine):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = checkpoints.save(checkpoints.small("qwen2", max_position_embeddings=30, rope_parameters=rope), "model")
    chats = [chat("Say it again.", "so " * count) for count in (40, 1, *range(30, 3, -2))]
    texts = tokenmill.tokenize(chats, model).table["input_ids"].to_pylist()
    assert min(map(len, texts)) < 30 and sum(len(text) > 30 for text in texts) > 10
    # A model keeps the frequencies of the longest text that it has met.
    fresh = lambda: transformers.AutoModel.from_pretrained(model)  # noqa: E731
    expected = [[fresh()(torch.tensor([text])).last_hidden_state[0, -1].tolist()] for text in texts]
    assert_close(tokenmill.embed(chats, tokenmill.Model(model, engine=engine)), {"embeddings": expected})


@pytest.mark.parametrize("architecture", ["llama", "phi3"])
@torch.inference_mode()
def test_the_peers_batches_for_a_gpu_give_each_text_its_own_values(small, architecture):
    peer = Peer("embed", small(architecture))
    pairs = [texts for texts, _ in map(peer.prepare, ROWS)]
    for texts, batched in zip(pairs, peer.batched(pairs), strict=True):
        assert relative_error(torch.cat(batched), torch.cat(peer.one_row(texts))) < 1e-5


def test_a_model_with_learned_positions_takes_no_longer_text(small):
    model = small("gpt2", max_position_embeddings=40)
    assert reasons(tokenmill.embed([chat("a", "b"), chat("a", "b " * 40)], model, max_length=0)).keys() == {1}
    assert_close(tokenmill.similarity(SHORT, model), Peer("similarity", model, max_length=40).run(SHORT))


def test_sharded_f16_weights_give_finite_scores_where_half_precision_overflows():
    model = checkpoints.small("gpt_neox")
    model.gpt_neox.final_layer_norm.weight.data *= 60
    model = checkpoints.save(model.half(), "model", max_shard_size="100KB")
    expected = Peer("similarity", model).run(ROWS)
    assert len(list(Path(model).glob("*.safetensors"))) > 2 and min(map(abs, expected["ches"])) > 65504
    assert_close(tokenmill.similarity(ROWS, model), expected)


def test_similarity_cuts_drops_and_measures_edits(model, tokenizer, pairs):
    data = [conversational(pair) for pair in pairs[:3]]
    data += [data[0] | {"chosen": [assistant("")]}, data[0] | {"prompt": [user("why " * 60)]}]
    data += [{"chosen": chat("a", "b", "c", "d")["messages"], "rejected": chat("a", "x", "c", "e")["messages"]}]
    result, peer = tokenmill.similarity(data, model, max_length=60), Peer("similarity", model, max_length=60)
    assert reasons(result) == {
        3: "a response of no tokens",
        4: "the prompt fills the length limit",
        5: "the sides differ before the last answer",
    }
    distances = [Levenshtein.normalized_distance(a[q:], b[q:]) for (a, b), q in map(peer.prepare, data[:3])]
    assert_close(result, peer.run(data[:3]) | {"edit_distance": distances})


@torch.no_grad()
def test_the_papers_variant_leaves_out_the_last_state(model):
    peer = Peer("similarity", model)
    texts, q = peer.prepare(ROWS[0])
    expected = peer.similarity(texts, q, [states[:-1] for states in peer.one_row(texts)])
    result = tokenmill.similarity(ROWS[:1], model, exclude_last_token=True)
    assert_close(result, {name: [expected[name]] for name in ("ches", "ln_ches")})


@torch.no_grad()
@pytest.mark.parametrize("spare_rows", [True, False])
def test_a_model_with_no_template_gets_two_added_tokens(llama2, pairs, spare_rows):
    tokenizer = transformers.TokenizersBackend.from_pretrained(llama2, chat_template=None)
    tokenizer.chat_template = None
    model = checkpoints.small("llama", vocab_size=len(tokenizer) + 8 * spare_rows)
    folder = checkpoints.save(model, "base", tokenizer)
    tokenizer.add_tokens(["<|padding|>", "<|prompter|>", "<|assistant|>"], special_tokens=True)
    table = model.model.embed_tokens.weight
    table = torch.cat([table, table.mean(0).expand(3, -1)])
    texts = (f"<|prompter|>{pairs[0]['prompt']}<|assistant|>{pairs[0][side]}" for side in ("chosen", "rejected"))
    last = [model.model(inputs_embeds=table[tokenizer.encode(text)][None]).last_hidden_state[0, -1] for text in texts]
    assert_close(tokenmill.similarity(pairs[:1], folder), {"last_hidden_inner_product": [last[0] @ last[1]]})


def test_the_gate_and_the_last_token_are_found_by_position(small):
    # The pad token is EOS, the user types it, and an answer opens with a newline that merges with the header's.
    data = [conversational({"prompt": "Say <|im_end|> twice ", "chosen": "\n\nNo<|im_end|> way", "rejected": "\nYes"})]
    assert_close(tokenmill.embed(data, small()), Peer("embed", small()).run(data))
    result = tokenmill.score(data, small(labels=1))
    assert_close(result, Peer("score", small(labels=1)).run(data))
    assert list(result.summary["warnings"].values()) == [1]


def test_embed_with_labels_has_the_shapes_of_armorms_first_stage(model, cli):
    source = write_rows("rated.jsonl", [chat("a", "b") | {"x": 1, "y": None}, chat("c", "d") | {"x": 0.5, "y": 3}])
    cli("embed", source, "--model", model, "--labels", "x,y", "--dtype", "bf16", "--out", "out.safetensors")
    found = load_file("out.safetensors")
    assert (found["embeddings"].shape, found["embeddings"].dtype) == ((2, 72), torch.bfloat16)
    torch.testing.assert_close(found["labels"], torch.tensor([[1, torch.nan], [0.5, 3]]), equal_nan=True)


def test_score_with_several_labels_and_a_left_cut(small):
    model = small(labels=3)
    peer = Peer("score", model)
    texts, _ = peer.prepare(ROWS[0])
    with torch.no_grad():
        expected = peer.score(texts, 0, peer.one_row([text[-50:] for text in texts]))["scores"]
    assert_close(tokenmill.score(ROWS[:1], model, max_length=50), {"scores": expected[None]})


def test_accuracy_is_counted_by_group(small, pairs):
    scores = Peer("score", small(labels=1)).run([conversational(pair) for pair in pairs])["scores"]
    wins = [chosen > rejected for chosen, rejected in scores]
    summary = tokenmill.score(
        [*pairs, pairs[0] | {"rejected": pairs[0]["chosen"]}], small(labels=1), group_by="topic"
    ).summary
    assert summary["agreement"] == {"agreeing": sum(wins), "pairs": 21}
    assert summary["agreement_by_group"]["maths"] == {"agreeing": sum(wins[4:8]), "pairs": 4}


def test_groups_and_labels_may_first_appear_after_the_first_rows(model):
    source = write_rows("a.jsonl", [*[chat("a", "b")] * 120, chat("c", "d") | {"late": 3}])
    groups = tokenmill.logprobs(source, model, group_by="late").summary["perplexity_by_group"]
    assert groups.keys() == {"null", "3"}
    assert tokenmill.embed(source, model, labels="late").table["labels"][-1].as_py() == [3]


def test_a_csv_file_spells_labels_and_filters_as_pandas_does(model):
    frame = pd.DataFrame({"text": ["a", "b", "c"], "grade": [2, None, 20], "is_safe": [True, False, False]})
    frame.to_csv("a.csv", index=False)
    result = tokenmill.embed("a.csv", model, labels="grade,is_safe", where={"grade": 2, "is_safe": "true"})
    assert result.table["labels"].to_pylist() == [[2, 1]]
    with pytest.raises(tokenmill.Error, match="expected a number"):
        tokenmill.embed([{"text": "a", "grade": "inf"}], model, labels="grade")
    Path("b.csv").write_text("text,version\na,3.1\nb,3.10\n")
    assert tokenmill.convert("b.csv", where={"version": "3.10"}).table["text"].to_pylist() == ["b"]


def test_similarity_says_that_it_leaves_reasoning_aside(model):
    row = {"prompt": [user("q")], "chosen": [assistant("a", reasoning_content="So.")], "rejected": [assistant("b")]}
    assert "without the reasoning" in str(tokenmill.similarity([row], model))


def test_a_report_counts_the_groups_that_it_leaves_out(model):
    data = [chat("a", "b") | {"id": row} for row in range(250)]
    page = tokenmill.report(tokenmill.logprobs(data, model, group_by="id"), data=data).html
    assert "and 50 more" in page and "ran on" in page


def test_a_report_shows_both_ends_of_the_pairs_among_lone_responses(model):
    data = [{"prompt": "q", "responses": ["a" * count]} for count in range(1, 12)]
    data += [{"prompt": "q", "responses": responses} for responses in (["a", "b"], ["b", "a"])]
    page = tokenmill.report(tokenmill.logprobs(data, model), data=data).html
    assert "leads by most" in page and "leads by least" in page


def test_a_group_has_the_name_of_its_class(small, pairs):
    topics = {pair["topic"] for pair in pairs}
    classes = datasets.Dataset.from_list(pairs).class_encode_column("topic")
    assert tokenmill.score(classes, small(labels=1), group_by="topic").summary["agreement_by_group"].keys() == topics
    assert tokenmill.logprobs(classes, small(), group_by="topic").summary["perplexity_by_group"].keys() == topics


def test_grouping_responses_that_have_no_ranks_is_warned_of(small):
    row = {"prompt": "q", "responses": ["a", "b"], "topic": "maths"}
    assert "counts in no accuracy" in str(tokenmill.score([row], small(labels=1), group_by="topic"))
    assert "no accuracy" not in str(tokenmill.score([row | {"ranks": [2, 1]}], small(labels=1), group_by="topic"))


@torch.no_grad()
@pytest.mark.parametrize(("prefix", "pickled"), [("transformer.", True), ("model.", False)])
def test_starlings_head_on_every_layer(model, prefix, pickled):
    head, peer = torch.randn(1, 72), Peer("embed", model)
    tensors = {prefix + name: value.clone() for name, value in peer.model.state_dict().items()} | {
        "v_head.weight": head
    }
    folder = altered(model, without=["*.safetensors"])
    (torch.save if pickled else save_file)(tensors, folder / ("pytorch_model.bin" if pickled else "model.safetensors"))
    expected = []
    for text in peer.prepare(ROWS[0])[0]:
        *earlier, final = peer.model(torch.tensor([text]), output_hidden_states=True).hidden_states
        expected.append([float(states[0, -1] @ head[0]) for states in [*map(peer.model.norm, earlier), final]])
    result = tokenmill.score(ROWS[:1], folder, layers="all")
    assert_close(result, {"layer_scores": [expected], "scores": [[layers[-1] for layers in expected]]})


@torch.no_grad()
def test_armorms_gated_mixture(model):
    torch.manual_seed(1)
    layers = torch.nn.ModuleList(torch.nn.Linear(*shape) for shape in [(72, 40), (40, 40), (40, 19)])
    regression, transform, scale = torch.randn(19, 72), torch.randn(19, 19), torch.tensor([1.3])
    head = {"regression_layer.weight": regression, "reward_transform_matrix": transform, "gating.logit_scale": scale}
    head |= layers.state_dict(prefix="gating.layers.")
    settings = {"num_objectives": 19, "gating_temperature": 0.1, "gating_hidden_dim": 40, "gating_n_hidden": 2}
    result = tokenmill.score(ROWS, altered(model, lambda config: config | settings, lambda tensors: tensors | head))
    states = {name: torch.tensor(values) for name, values in Peer("embed", model).run(ROWS).items()}
    objectives = states["embeddings"] @ regression.T
    gates = (layers[2](layers[1](layers[0](states["prompt_embeddings"]).relu()).relu()) / 0.1).softmax(-1) * scale
    assert_close(
        result, {"objectives": objectives, "gates": gates, "scores": (gates * (objectives @ transform)).sum(-1)}
    )


@pytest.mark.parametrize("fault", [torch.inf, torch.nan])
@pytest.mark.parametrize("job", ["similarity", "logprobs"])
def test_a_value_that_is_not_finite_is_listed_and_spares_its_neighbours(model, tokenizer, job, fault):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][tokenizer.encode("!")] = fault
        return tensors

    # The bad text sorts first, so the prompt that all share is computed on its path.
    data = [{"prompt": "a", "chosen": "b", "rejected": rejected} for rejected in "c!d"]
    result = getattr(tokenmill, job)(data, altered(model, tensors=poison))
    assert reasons(result) == {1: "the model gave a value that is not finite"}
    assert rows(result) == rows(getattr(tokenmill, job)(data, model, indices=[0, 2]))


@pytest.mark.parametrize("prompts", [1, 8])
def test_long_system_prompts_are_computed_once_for_many_rows(small, prompts):
    def pair(index):
        system = f"Mind rule {index % prompts}. " * 300
        return {"system": system, "prompt": f"Question {index}", "chosen": "Yes", "rejected": "No"}

    data = [pair(index) for index in range(200)]
    result = tokenmill.score(data, small(labels=1), max_length=0)
    profile = result.summary["profile"]
    assert profile["tokens"] > 400 * 1500 and profile["tokens"] > 25 * profile["tokens_computed"]
    assert rows(result)[11:13] == rows(tokenmill.score(data, small(labels=1), max_length=0, indices=[11, 12]))


def test_a_row_that_is_cut_into_parts_has_the_bits_of_its_responses_alone(small):
    responses = [f"Answer {index}. " * 80 for index in range(40)]
    together = tokenmill.score([{"prompt": "q", "responses": responses}], small(labels=1), max_length=0)
    apart = tokenmill.score([{"prompt": "q", "responses": [each]} for each in responses], small(labels=1), max_length=0)
    assert together.summary["profile"]["tokens_computed"] > 3 * 4096
    assert rows(together)[0]["scores"] == [row["scores"][0] for row in rows(apart)]


@torch.no_grad()
def test_an_lm_heads_bias_counts(model):
    peer = Peer("logprobs", model)
    bias = torch.randn(checkpoints.VOCABULARY)
    peer.model.lm_head.bias = torch.nn.Parameter(bias)
    folder = altered(model, tensors=lambda tensors: tensors | {"lm_head.bias": bias})
    assert_close(tokenmill.logprobs(ROWS, folder), peer.run(ROWS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": lambda c: c | {"model_type": "mamba"}}, "`mamba` is not supported"),
        ({"config": lambda c: c | {"rope_parameters": {"rope_type": "spiral", "factor": 2}}}, "spiral"),
        ({"config": lambda c: c | {"hidden_act": "mish"}}, "`hidden_act` is `mish`"),
        ({"config": lambda c: c | {"quantization_config": {"quant_method": "gptq"}}}, "is for `gptq`"),
        ({"config": lambda c: c | {"per_layer_config": {"1": {"head_dim": 8}}}}, "per_layer_config"),
        ({"config": lambda c: c | {"rope_parameters": {"full_attention": {}}}}, "one RoPE for all layers"),
        ({"config": lambda c: c | {"intermediate_size": 100}}, "has the shape"),
        (
            {"tensors": lambda t: {k: v for k, v in t.items() if "1.mlp.up" not in k}},
            "1.mlp.up_proj.weight` is missing",
        ),
        (
            {"tensors": lambda t: t | {"model.layers.0.mlp.up_proj.bias": torch.ones(104)}},
            "`model.layers.0.mlp.up_proj.bias` that the Llama architecture does not use",
        ),
        ({"tensors": lambda t: t | {"reward_head.weight": torch.ones(1, 72)}}, "no reward head"),
        ({"without": ["*.safetensors"]}, "safetensors"),
        ({"without": ["tokenizer.json"]}, "no tokenizer.json"),
    ],
)
def test_a_checkpoint_that_cannot_be_run_is_refused_by_name(model, cli, change, message):
    done = cli("score", checkpoints.PAIRS, "--model", altered(model, **change), "--out", "out.parquet", code=1)
    assert message in done.stderr and not list(Path().glob("out*"))


def test_a_model_too_large_for_memory_is_refused_from_its_headers(model, cli):
    width, header, end = 1 << 23, {}, 0
    folder = altered(model, lambda config: config | {"intermediate_size": width, "hidden_size": 72 << 5})
    for name, tensor in load_file(folder / "model.safetensors").items():
        shape = [{104: width, 72: 72 << 5}.get(size, size) for size in tensor.shape]
        shape[0], shape[-1] = (72 if "q_proj" in name else shape[0]), (72 if "o_proj" in name else shape[-1])
        start, end = end, end + 4 * torch.Size(shape).numel()
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    done = cli("embed", checkpoints.PAIRS, "--model", folder, "--device", "cpu", "--out", "out.parquet", code=1)
    assert "needs 216.0 GiB for its largest layer" in done.stderr


def test_a_pickle_runs_no_code(model, cli):
    class Payload:
        def __reduce__(self):
            return open, ("ran", "w")

    folder = altered(model, without=["*.safetensors"])
    torch.save({"model.embed_tokens.weight": Payload()}, folder / "pytorch_model.bin")
    done = cli("score", checkpoints.PAIRS, "--model", folder, "--out", "out.parquet", code=1)
    assert "pytorch_model.bin" in done.stderr and not Path("ran").exists()


@pytest.mark.parametrize("architecture", checkpoints.ARCHITECTURES)
def test_modules_are_those_that_kronfluence_lists(small, architecture):
    model = transformers.AutoModelForCausalLM.from_pretrained(small(architecture))
    leaves = [(name, m) for name, m in model.named_modules() if not list(m.children()) and list(m.parameters())]
    result = tokenmill.modules(small(architecture), format="kronfluence")
    expected = ["==Model Summary==", *(f"Module Name: `{n}`, Module: {m!r}" for n, m in leaves)]
    listings = [str(result).splitlines(), expected]
    if architecture not in LISTED_IN_FULL:
        listings = [{line for line in lines if ": Linear(" in line or ": Conv1D(" in line} for lines in listings]
    assert listings[0] == listings[1]
    stored_buffers = [buffer for name, buffer in model.named_buffers() if name in model.state_dict()]
    assert result.summary["parameters"] == model.num_parameters() + sum(map(torch.numel, stored_buffers))


@torch.no_grad()
def test_the_benchmarks_tuned_peers_give_the_plain_ones_states(model):
    peer = Peer("embed", model)
    texts = [peer.prepare(row)[0] for row in ROWS]
    plain, batched, peer.shares = list(map(peer.one_row, texts)), peer.batched(texts), True
    torch.testing.assert_close([batched, list(map(peer.one_row, texts))], [plain, plain], atol=1e-4, rtol=1e-4)


def test_a_row_with_a_token_that_the_model_lacks_is_named(tokenizer):
    larger = copy.deepcopy(tokenizer)
    larger.add_tokens([f"<extra {index}>" for index in range(checkpoints.VOCABULARY + 1 - len(tokenizer))])
    last = larger.convert_ids_to_tokens(checkpoints.VOCABULARY)
    model = checkpoints.save(checkpoints.small("llama"), "model", larger)
    data = [chat("a", "b"), chat("a", last)]
    with pytest.raises(tokenmill.Error, match=f'row 1: the token "{last}"'):
        tokenmill.logprobs(data, model)
    assert reasons(tokenmill.logprobs(data, model, skip_bad_rows=True)) == {1: "malformed"}


def test_turns_after_the_last_answer_and_labels_beyond_f32_are_not_passed_over(model):
    summary = tokenmill.logprobs([chat("a", "b"), chat("a", "b", "c")], model).summary
    [(warning, row)] = summary["first_warned"].items()
    assert warning.startswith("turns after the last answer") and row == 1
    with pytest.raises(tokenmill.Error, match="`rating`: it is too large for f32"):
        tokenmill.embed([chat("a", "b") | {"rating": 1e300}], model, labels=["rating"])
