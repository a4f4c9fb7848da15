"""No part of a checkpoint is left out in silence, and no two versions of one are mixed."""

import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import checkpoints
import pytest
import torch
from binary import BINARY, write_rows
from checkpoints import random_pairs
from helpers import altered, assert_close, rows
from peer import Peer
from safetensors.torch import load_file, save_file

import tokenmill

ROWS = random_pairs(2, 30, 30)


def with_tensor(model, name, *shape):
    return altered(model, tensors=lambda tensors: tensors | {name: torch.ones(shape)})


@pytest.mark.parametrize(
    ("job", "name", "shape"),
    [
        ("score", "weights.fc.0.weight", (4, 72)),
        ("score", "v_head.weight", (1, 72)),
        ("score", "score.mean", (1,)),
        ("logprobs", "lm_head.dense.weight", (72, 72)),
        ("logprobs", "final_logits_bias", (1, checkpoints.VOCABULARY)),
        ("embed", "model.embed_positions.weight", (64, 72)),
        ("similarity", "model.norm.bias", (72,)),
    ],
)
def test_a_tensor_that_could_change_the_values_is_refused_by_name(small, job, name, shape):
    folder = with_tensor(small(labels=1 if job == "score" else None), name, *shape)
    with pytest.raises(tokenmill.Error, match=f"has a tensor `{name}`"):
        getattr(tokenmill, job)(ROWS, folder)


@pytest.mark.parametrize(
    ("job", "name", "is_noted"),
    [
        ("logprobs", "v_head.summary.weight", False),
        ("score", "lm_head.weight", False),
        ("embed", "score.weight", False),
        ("embed", "model.embeddings.word_embeddings._weight", False),
        ("logprobs", "model.layers.0.self_attn.rotary_emb.cos_cached", False),
        ("logprobs", "model.layers.0.mlp._extra_state", False),
        ("embed", "weights.fc.0.weight", True),
        ("logprobs", "model.layers.3.mlp.up_proj.weight", True),
    ],
)
def test_a_tensor_that_cannot_change_them_is_passed_by(small, job, name, is_noted):
    model = small(labels=1 if job == "score" else None)
    result = getattr(tokenmill, job)(ROWS, with_tensor(model, name, 1, 72))
    assert_close(result, Peer(job, model).run(ROWS))
    assert (name in str(result)) == is_noted


def renamed(model, pattern, replacement):
    return altered(model, tensors=lambda own: {re.sub(pattern, replacement, name): own[name] for name in own})


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        ("^", "_orig_mod."),
        ("^", "module."),
        ("^", "_orig_mod.module."),
        (r"layers\.\d+\.", r"\g<0>_orig_mod._checkpoint_wrapped_module."),
    ],
)
@pytest.mark.parametrize(("job", "architecture"), [("logprobs", "llama"), ("logprobs", "qwen2"), ("score", "llama")])
def test_a_state_dict_from_torch_compile_or_ddp(small, job, architecture, pattern, replacement):
    model = small(architecture, labels=1 if job == "score" else None)
    assert_close(getattr(tokenmill, job)(ROWS, renamed(model, pattern, replacement)), Peer(job, model).run(ROWS))


def test_a_weight_under_two_names_is_refused(model):
    with pytest.raises(tokenmill.Error, match="two tensors for one weight"):
        tokenmill.logprobs(ROWS, with_tensor(model, "module.model.norm.weight", 72))


def test_a_state_dict_from_a_class_that_holds_the_model(model):
    assert_close(tokenmill.logprobs(ROWS, renamed(model, "^", "policy.")), Peer("logprobs", model).run(ROWS))


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"auto_map": {"AutoModel": "modeling_own.Bidirectional"}}, "`modeling_own.Bidirectional`), which is not run"),
        ({"architectures": ["LlamaForTokenClassification"]}, "only the last token's is read"),
    ],
)
def test_a_checkpoint_that_its_authors_may_run_otherwise_is_noted(small, settings, note):
    model = small(labels=1)
    assert note in str(tokenmill.score(ROWS, altered(model, lambda config: config | settings)))
    assert note not in str(tokenmill.score(ROWS, model))


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize("architecture", ["llama", "olmo3"])
def test_yarn_stretches_the_default_length_limit(architecture, engine):
    yarn = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
    if architecture == "olmo3":
        yarn = {"full_attention": yarn, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    model = checkpoints.save(checkpoints.small(architecture, max_position_embeddings=16, rope_parameters=yarn), "model")
    assert_close(tokenmill.logprobs(ROWS, tokenmill.Model(model, engine=engine)), Peer("logprobs", model).run(ROWS))


def test_an_outer_original_context_also_sets_where_queries_grow(small):
    model = altered(small("ministral3"), lambda config: config | {"original_max_position_embeddings": 7})
    assert_close(tokenmill.logprobs(ROWS, model), Peer("logprobs", model).run(ROWS))


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_half_an_adapter_beside_the_weights_is_refused_by_name(model, file):
    folder = altered(model)
    (folder / file).write_text('{"peft_type": "LORA"}')
    with pytest.raises(tokenmill.Error, match="adapter_"):
        tokenmill.embed(ROWS, folder)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_a_tied_table_that_is_saved_as_the_head_alone(small, architecture):
    def as_head(tensors):
        (table,) = (name for name in tensors if name.endswith(("embed_tokens.weight", "wte.weight")))
        tensors["lm_head.weight"] = tensors.pop(table)
        return tensors

    model = small(architecture)
    assert_close(tokenmill.logprobs(ROWS, altered(model, tensors=as_head)), Peer("logprobs", model).run(ROWS))


@pytest.mark.parametrize("name", ["ema.safetensors", "model.safetensors.index.json"])
def test_the_weights_that_a_config_names_win_over_the_usual_file(model, name):
    folder = altered(model, lambda config: config | {"transformers_weights": name})
    with pytest.raises(tokenmill.Error, match=name):
        tokenmill.embed(ROWS, folder)
    others = {key: tensor.flip(0) for key, tensor in load_file(folder / "model.safetensors").items()}
    save_file(others, folder / "ema.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(others, "ema.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_close(tokenmill.logprobs(ROWS, folder), Peer("logprobs", folder).run(ROWS))


def test_a_config_that_names_other_configs_is_refused(model):
    with pytest.raises(tokenmill.Error, match="configuration_files"):
        tokenmill.embed(ROWS, altered(model, lambda config: config | {"configuration_files": ["config.4.0.0.json"]}))


def test_a_body_that_is_saved_under_two_names_must_be_the_same_body(small):
    model = small(labels=1)
    tensors = load_file(Path(model) / "model.safetensors")
    body = {name.removeprefix("model."): tensor for name, tensor in tensors.items() if name != "score.weight"}
    folder = altered(model, without=["*.safetensors"])

    def save(second_body):
        named = {f"model.model.{name}": tensor for name, tensor in body.items()}
        named |= {f"transformer.{name}": tensor for name, tensor in second_body.items()}
        heads = {"model.lm_head.weight": body["embed_tokens.weight"], "v_head.weight": tensors["score.weight"]}
        torch.save(named | heads, folder / "pytorch_model.bin")

    save(body)
    assert_close(tokenmill.score(ROWS, folder), Peer("score", model).run(ROWS))
    save(body | {"norm.weight": 2 * body["norm.weight"]})
    with pytest.raises(tokenmill.Error, match=r"has a tensor `transformer\.norm\.weight`"):
        tokenmill.score(ROWS, folder)


def test_a_model_object_follows_a_folder_that_is_saved_again(small, llama2):
    folder = shutil.copytree(small(labels=1), "model")
    loaded = tokenmill.Model(folder)
    tokenmill.score(ROWS, loaded)

    # The files keep their sizes, and are written in place.
    trained = altered(folder, tensors=lambda tensors: {name: 1.1 * tensor for name, tensor in tensors.items()})
    shutil.copyfile(trained / "model.safetensors", f"{folder}/model.safetensors")
    assert_close(tokenmill.score(ROWS, loaded), Peer("score", str(trained)).run(ROWS))

    shutil.rmtree(folder)
    shutil.copytree(llama2, folder)
    assert rows(tokenmill.logprobs(ROWS, loaded)) == rows(tokenmill.logprobs(ROWS, llama2))


def test_weights_that_are_written_to_during_a_job_stop_it(model):
    folder = altered(model)
    words = ["embed", write_rows("rows.jsonl", random_pairs(5000, 90, 90)), "--model", folder, "--out", "out.parquet"]
    job = subprocess.Popen([BINARY, *words], stderr=subprocess.PIPE, text=True, env={"TOKENMILL_CHECKPOINT_MS": "0"})
    while job.poll() is None and not Path("out.parquet.partial/checkpoint").exists():
        time.sleep(0.001)
    (folder / "model.safetensors").touch()
    assert "changed while the job ran" in job.communicate()[1] and not Path("out.parquet").exists()
