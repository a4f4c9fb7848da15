"""PEFT adapters against PEFT's own forward pass, in which they are not merged."""

import json
import re
import shutil
from pathlib import Path

import checkpoints
import peft
import pytest
import torch
import transformers
from checkpoints import random_pairs
from fake_hub import files_of, serve
from helpers import altered, assert_close, rows
from narrow import fp8, mxfp4
from peer import Peer, whole_forward
from safetensors.torch import load_file, save_file

import tokenmill

ROWS = random_pairs(2, 30, 30)
ENGINES = ["native", "transformers"]
SOME_TOKENS = list(range(600, 0, -3))
OTHER_TOKENS = list(range(0, 600, 2))
ADDED_TOKENS = list(range(checkpoints.VOCABULARY - 10, checkpoints.VOCABULARY + 30))


def trained(network, **settings):
    """It is saved in the folder `adapter`."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(network, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained("adapter")
    return adapted.eval()


def causal(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"down_proj": 2}, "alpha_pattern": {r"1\.self_attn\..*": 20}}),
        ("llama", {"target_modules": ["v_proj", "model.layers.0.mlp.up_proj"], "layers_to_transform": [1]}),
        ("llama", {"target_modules": r"(?!.*mlp).*_proj", "exclude_modules": r".*\.1\..*"}),
        ("phi3", {"use_dora": True}),
        ("gpt2", {"use_dora": True, "bias": "all"}),
        ("qwen3_5_text", {"modules_to_save": ["input_layernorm"]}),
        # Qwen2's LM head is tied.
        ("qwen2", {"target_modules": ["embed_tokens", "v_proj"]}),
        ("qwen2", {"target_modules": ["lm_head"]}),
        ("qwen2", {"modules_to_save": ["embed_tokens"]}),
        ("gemma2", {"target_modules": ["embed_tokens"], "use_dora": True}),
        ("llama", {"trainable_token_indices": {"embed_tokens": SOME_TOKENS, "lm_head": OTHER_TOKENS}}),
        ("qwen2", {"trainable_token_indices": SOME_TOKENS}),
        ("gpt2", {"modules_to_save": ["wte"], "ensure_weight_tying": True}),
        ("gpt2", {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("gpt2", {"target_modules": ["wte"], "ensure_weight_tying": True}),
        ("gpt2", {"target_modules": ["lm_head"], "ensure_weight_tying": True}),
        ("qwen2", {"target_modules": r".*\.(embed_tokens|q_proj)", "ensure_weight_tying": True}),
        ("qwen2", {"trainable_token_indices": SOME_TOKENS, "ensure_weight_tying": True}),
        ("qwen2", {"trainable_token_indices": SOME_TOKENS, "target_modules": ["lm_head"]}),
        ("gemma2", {"trainable_token_indices": {"embed_tokens": SOME_TOKENS, "lm_head": OTHER_TOKENS}}),
        ("gpt_neox", {"target_modules": ["dense", "lm_head"]}),
    ],
)
def test_an_adapter_that_names_its_base(small, architecture, settings):
    base = small(architecture)
    network = trained(causal(base), **{"target_modules": "all-linear"} | settings)
    assert_close(tokenmill.logprobs(ROWS, "adapter"), whole_forward(network, base, ROWS))


BOTH_STACKS = ["experts.down_proj", "experts.gate_up_proj"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        # For these, PEFT turns `all-linear` into `target_parameters`.
        ("mixtral", {"target_modules": "all-linear"}),
        ("glm4_moe", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen3_moe", {"target_parameters": ["gate_up_proj", "gate.weight"], "alpha_pattern": {"gate.weight": 20}}),
        ("qwen3_5_moe_text", {"target_parameters": ["1.mlp.experts.down_proj", "2.mlp.experts.gate_up_proj"]}),
        ("granitemoe", {"target_parameters": [*BOTH_STACKS, "router.weight"]}),
        ("gpt_oss", {"target_parameters": BOTH_STACKS, "rank_pattern": {"down_proj": 3}}),
        ("gemma4_text", {"target_parameters": [*BOTH_STACKS, "router.proj.weight"]}),
        ("mixtral", {"modules_to_save": ["gate"]}),
        ("granitemoe", {"modules_to_save": ["router", "experts"]}),
        ("glm4_moe", {"modules_to_save": ["gate", "experts"]}),
    ],
)
def test_an_adapter_on_routers_and_experts(small, architecture, settings):
    base = small(architecture)
    network = trained(causal(base), **{"target_modules": ["q_proj"]} | settings)
    assert_close(tokenmill.logprobs(ROWS, "adapter"), whole_forward(network, base, ROWS))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_rows_that_were_changed_beneath_one_tied_module_reach_the_other(small, module, engine):
    base = small("qwen2")
    network = causal(base)
    network.lm_head.weight.data[::2] *= 0.5
    network = trained(network, target_modules=[module])
    assert_close(
        tokenmill.logprobs(ROWS, tokenmill.Model("adapter", engine=engine)), whole_forward(network, base, ROWS)
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_tables_that_differ_stay_apart_though_the_config_ties_them(small, module):
    def with_own_head(tensors):
        table = tensors["model.embed_tokens.weight"]
        return tensors | {"lm_head.weight": torch.cat([table[:1], table[1:].flip(0)])}

    base = altered(small("qwen2"), tensors=with_own_head)
    network = trained(causal(base), target_modules=[module])
    assert_close(tokenmill.logprobs(ROWS, "adapter"), whole_forward(network, base, ROWS))


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt_oss", {"target_parameters": BOTH_STACKS}),
        ("gpt_oss", {"modules_to_save": ["experts"]}),
        ("llama", {"modules_to_save": ["o_proj"]}),
        ("qwen3_moe", {"modules_to_save": ["experts"]}),
    ],
)
def test_an_adapter_on_narrow_weights(small, architecture, settings):
    base = small(architecture, hidden_size=96, intermediate_size=64)
    narrow, wide = mxfp4(base) if architecture == "gpt_oss" else fp8(base, "channel")
    network = trained(causal(wide), target_modules=["q_proj"], **settings)
    edit_config(base_model_name_or_path=narrow)
    assert_close(tokenmill.logprobs(ROWS, "adapter", dtype="f32"), whole_forward(network, wide, ROWS))


def test_an_adapters_own_experts_in_fp8(small):
    base = small("qwen3_moe")
    network = trained(causal(base), target_modules=["q_proj"], modules_to_save=["experts"])
    tensors = load_file("adapter/adapter_model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = torch.ones(len(tensors[name]))
    save_file(tensors, "adapter/adapter_model.safetensors")
    for name, weight in network.named_parameters():
        if ".experts." in name:
            weight.data = weight.data.to(torch.float8_e4m3fn).float()
    assert_close(tokenmill.logprobs(ROWS, "adapter", dtype="f32"), whole_forward(network, base, ROWS))


def test_a_value_head_in_a_file_of_its_own(model):
    network = trained(causal(model), target_modules=["q_proj"])
    head = torch.nn.Linear(network.config.hidden_size, 1)
    with torch.no_grad():
        texts = [texts for texts, _ in map(Peer("embed", model).prepare, ROWS)]
        body = network.get_base_model().model
        scores = [[float(head(body(torch.tensor([text]))[0][0, -1])) for text in pair] for pair in texts]
    merged = checkpoints.save(
        network.merge_and_unload(), "merged", transformers.TokenizersBackend.from_pretrained(model)
    )
    for folder in ("adapter", merged):
        save_file(head.state_dict(prefix="v_head.summary."), Path(folder, "value_head.safetensors"))
        assert_close(tokenmill.score(ROWS, folder), {"scores": scores})

    Path("adapter/value_head.safetensors").unlink()
    torch.save(head.state_dict(prefix="v_head.summary."), "adapter/pytorch_model.bin")
    together = shutil.copytree("adapter", altered(model), dirs_exist_ok=True)
    for folder in ("adapter", together):
        assert_close(tokenmill.score(ROWS, folder), {"scores": scores})


def test_pickled_weights_beside_an_adapter_and_safetensors_are_not_downloaded(model, cli):
    trained(causal(model), target_modules=["q_proj"])
    files = files_of(model) | files_of("adapter") | {"pytorch_model.bin": bytes(2 << 20)}
    with serve({"me/model": files}) as hub:
        cli("similarity", checkpoints.PAIRS, "--model", "me/model", "--out", "out.jsonl", env=hub.env)
        assert not [request for request in hub.requests if "pytorch_model.bin" in request]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_reward_head_that_was_trained_on_a_language_model(model, engine):
    network = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
    network = trained(network, task_type="SEQ_CLS", target_modules="all-linear")
    with torch.no_grad():
        texts = [texts for texts, _ in map(Peer("embed", model).prepare, ROWS)]
        scores = [[float(network(torch.tensor([text])).logits) for text in pair] for pair in texts]
    assert_close(tokenmill.score(ROWS, tokenmill.Model("adapter", engine=engine)), {"scores": scores})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        # TRL's SFTTrainer sets these when a chat template brings new tokens.
        ("llama", {"modules_to_save": ["lm_head"], "trainable_token_indices": {"embed_tokens": ADDED_TOKENS}}),
        ("qwen2", {"trainable_token_indices": {"embed_tokens": ADDED_TOKENS}}),
    ],
)
def test_added_tokens_and_the_adapters_own_tokenizer(small, architecture, settings):
    model = small(architecture)
    network = causal(model)
    network.resize_token_embeddings(checkpoints.VOCABULARY + 30)
    network = trained(network, target_modules=["q_proj"], **settings)
    grown = transformers.TokenizersBackend.from_pretrained(model)
    grown.add_tokens([f"<{index}>" for index in range(20)] + ["the"])
    grown.save_pretrained("adapter")
    peer = checkpoints.save(causal(model), "peer", grown)
    assert_close(tokenmill.logprobs(ROWS, "adapter"), whole_forward(network, peer, ROWS))

    # The base's tokenizer would lack the added tokens.
    Path("adapter/tokenizer.json").unlink()
    with pytest.raises(tokenmill.Error, match="adapter: it has no tokenizer"):
        tokenmill.logprobs(ROWS, "adapter")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("folder", ["adapter", "together"])
def test_what_neither_the_base_nor_the_adapter_has_is_refused(model, folder, engine):
    def with_base(base):
        edit_config(base_model_name_or_path=str(base))
        shutil.rmtree("together", ignore_errors=True)
        shutil.copytree("adapter", shutil.copytree(base, "together"), dirs_exist_ok=True)
        return tokenmill.Model(folder, engine=engine)

    network = trained(causal(model), target_modules=["q_proj"])
    assert_close(tokenmill.logprobs(ROWS, with_base(model)), whole_forward(network, model, ROWS))
    with pytest.raises(tokenmill.Error, match="no reward head|lacks .*score.weight"):
        tokenmill.score(ROWS, with_base(model))
    edit_config(task_type="SEQ_CLS", modules_to_save=["score"])
    with pytest.raises(tokenmill.Error, match="no reward head|lacks .*score"):
        tokenmill.score(ROWS, with_base(model))
    edit_config(task_type=None, modules_to_save=None)
    gone = "model.layers.1.mlp.up_proj.weight"
    damaged = altered(model, tensors=lambda tensors: {name: tensors[name] for name in tensors.keys() - {gone}})
    with pytest.raises(tokenmill.Error, match="layers.1.mlp.up_proj.weight"):
        tokenmill.embed(ROWS, with_base(damaged))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["model.layers.0.self_attn.q_proj", "v_proj"], "task_type": "CAUSAL_LM"},
        {"target_modules": ["v_proj"], "alpha_pattern": {"model.layers.0.self_attn.v_proj": 64}},
    ],
)
def test_transformers_gives_the_states_beneath_an_adapters_head(model, settings):
    body = trained(causal(model), **settings).get_base_model().model
    texts = [texts for texts, _ in map(Peer("embed", model).prepare, ROWS)]
    states = [[body(torch.tensor([text]))[0][0, -1].tolist() for text in pair] for pair in texts]
    assert_close(tokenmill.embed(ROWS, tokenmill.Model("adapter", engine="transformers")), {"embeddings": states})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), "PREFIX_TUNING is not supported"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "`alora_invocation_tokens` is set"),
    ],
)
def test_transformers_refuses_methods_that_act_outside_the_layers(model, config, message):
    network = peft.get_peft_model(causal(model), config)
    network.save_pretrained("adapter")
    for given in (network, "adapter"):
        with pytest.raises(tokenmill.Error, match=message):
            tokenmill.embed(ROWS, tokenmill.Model(given, engine="transformers"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("added_tokens", "settings"), [(0, {"use_dora": True}), (8, {})])
def test_transformers_leaves_some_adapters_to_the_native_engine(model, added_tokens, settings):
    network = causal(model)
    network.resize_token_embeddings(checkpoints.VOCABULARY + added_tokens)
    trained(network, **settings)
    with pytest.raises(tokenmill.Error, match="The native engine can"):
        tokenmill.embed(ROWS, tokenmill.Model("adapter", engine="transformers"))


@pytest.mark.parametrize("engine", ENGINES)
def test_an_adapter_in_a_pickle(model, engine):
    network = trained(causal(model), target_modules=["q_proj"])
    network.save_pretrained("pickled", safe_serialization=False)
    found = tokenmill.logprobs(ROWS, tokenmill.Model("pickled", engine=engine))
    assert_close(found, whole_forward(network, model, ROWS))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_model_object_follows_a_base_that_is_saved_again(model, engine):
    base = shutil.copytree(model, "base")
    network = trained(causal(base), target_modules=["q_proj"])
    loaded = tokenmill.Model("adapter", engine=engine)
    tokenmill.logprobs(ROWS, loaded)
    changed = causal(model)
    for own in (changed, network.get_base_model()):
        own.model.norm.weight.data *= 2
    changed.save_pretrained(base)
    assert_close(tokenmill.logprobs(ROWS, loaded), whole_forward(network, model, ROWS))


def test_shards_with_and_without_an_adapter_do_not_merge(model):
    network = trained(causal(model), target_modules=["q_proj"])
    loaded = tokenmill.Model(network)
    tokenmill.embed(ROWS, loaded, shard="1/2", out="out.jsonl")
    with network.disable_adapter():
        tokenmill.embed(ROWS, loaded, shard="2/2", out="out.jsonl")
    with pytest.raises(tokenmill.Error, match="model"):
        tokenmill.merge(sorted(Path().glob("out-*.jsonl")), out="all.jsonl")


def test_an_adapter_beside_the_weights_is_recorded_and_compared(model):
    trained(causal(model), target_modules=["q_proj"])
    folder = altered(model)
    shutil.copytree("adapter", folder, dirs_exist_ok=True)
    assert rows(tokenmill.embed(ROWS, folder)) == rows(tokenmill.embed(ROWS, "adapter"))
    for engine in ENGINES:
        assert "beside its weights" in str(tokenmill.embed(ROWS, folder, engine=engine))
        assert "beside its weights" not in str(tokenmill.embed(ROWS, "adapter", engine=engine))

    tokenmill.embed(ROWS, "adapter", shard="1/2", out="out.jsonl")
    names = json.loads(Path("out-00001-of-00002.jsonl.meta.json").read_text())["model"]
    assert (names["name"], names["adapter"]) == (model, "adapter")
    edit_config(lora_alpha=7)
    tokenmill.embed(ROWS, "adapter", shard="2/2", out="out.jsonl")
    with pytest.raises(tokenmill.Error, match="model"):
        tokenmill.merge(sorted(Path().glob("out-*.jsonl")), out="all.jsonl")


def edit_config(**changes):
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "the PEFT method `IA3`"),
        ({"init_lora_weights": "pissa"}, "`pissa`, which changes the base weights"),
        ({"layer_replication": [[0, 2]]}, "`layer_replication` is set"),
        ({"target_parameters": ["experts.down_proj_bias"]}, "`target_parameters` has `experts.down_proj_bias`"),
        ({"target_modules": ["v_proj"]}, "q_proj`, which adapter_config.json does not target"),
        ({"target_modules": r".*\.0\..*q_proj"}, "does not target"),
        ({"exclude_modules": ["1.self_attn.q_proj"]}, "does not target"),
        ({"layers_to_transform": 0}, "does not target"),
        ({"use_dora": True}, "not what adapter_config.json implies"),
        ({"base_model_name_or_path": "./gone"}, "the base model of the adapter"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(model, changes, message):
    trained(causal(model), target_modules=["q_proj"])
    edit_config(**changes)
    with pytest.raises(tokenmill.Error, match=message):
        tokenmill.embed(ROWS, "adapter")


def test_settings_that_peft_passes_over_change_nothing(model):
    network = trained(causal(model), target_modules=["q_proj"])
    edit_config(loftq_config={"loftq_bits": 4}, merge_weights=True)
    assert_close(tokenmill.logprobs(ROWS, "adapter"), whole_forward(network, model, ROWS))


def test_an_adapter_of_another_architecture_is_refused(small):
    trained(causal(small("phi3")), target_modules=["qkv_proj"])
    edit_config(base_model_name_or_path=small())
    with pytest.raises(tokenmill.Error, match="it adapts `model.layers.\\d.self_attn.qkv_proj`"):
        tokenmill.embed(ROWS, "adapter")


def test_the_weights_that_are_joined_to_adapted_ones_count_as_widened(small):
    narrow, wide = fp8(small(hidden_size=96, intermediate_size=64), "channel")

    def counted(*modules):
        trained(causal(wide), target_modules=list(modules))
        edit_config(base_model_name_or_path=narrow)
        return re.search("the weights take [^,]*", str(tokenmill.embed(ROWS, "adapter", weight_memory=1)))[0]

    assert counted("up_proj") == counted("up_proj", "gate_proj") != counted("up_proj", "down_proj")


def test_a_bases_own_adapter_is_not_left_out_unsaid(model):
    base = shutil.copytree(model, "base")
    network = trained(causal(base), target_modules=["q_proj"])
    assert "adapter of its own" not in str(tokenmill.logprobs(ROWS, "adapter"))
    shutil.copytree("adapter", base, dirs_exist_ok=True)
    assert "adapter of its own" not in str(tokenmill.logprobs(ROWS, base))
    result = tokenmill.logprobs(ROWS, "adapter")
    assert_close(result, whole_forward(network, model, ROWS))
    assert "has an adapter of its own, which was not applied" in str(result)


def test_an_adapter_on_compiled_layers(model):
    network = trained(causal(model), modules_to_save=["input_layernorm"])
    tensors = load_file("adapter/adapter_model.safetensors")
    compiled = {re.sub(r"layers\.\d+\.", r"\g<0>_orig_mod.", name): tensors[name].clone() for name in tensors}
    save_file(compiled, "adapter/adapter_model.safetensors")
    assert_close(tokenmill.logprobs(ROWS, "adapter"), whole_forward(network, model, ROWS))
