"""The forms in which a checkpoint's weights come, and streaming them."""

import json
import shutil
from pathlib import Path

import binary
import checkpoints
import peft
import pytest
import transformers
from checkpoints import random_pairs
from fake_hub import files_of, serve
from helpers import altered, assert_close, rows
from narrow import fp8, mxfp4
from peer import whole_forward
from safetensors.torch import load_file, save_file

import tokenmill

ROWS = random_pairs(3, 60, 60)
EYES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_EYES = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 72}
MULTIMODAL = {
    "gemma3": ("gemma3_text", EYES),
    "gemma4": ("gemma4_text", EYES | {"num_key_value_heads": 2, "position_embedding_size": 16}),
    "qwen3_5": ("qwen3_5_text", QWEN_EYES),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_EYES),
    "mistral3": ("ministral3", EYES | {"model_type": "pixtral"}),
}


def multimodal(architecture):
    text, vision = MULTIMODAL[architecture]
    parts = {"text_config": checkpoints.small_config(text).to_dict(), "vision_config": vision}
    config = transformers.AutoConfig.for_model(architecture, **parts)
    return checkpoints.shaken(transformers.AutoModelForImageTextToText, config)


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("architecture", MULTIMODAL)
def test_the_text_tower_of_a_multimodal_checkpoint(model, architecture, as_published):
    network = multimodal(architecture)
    folder = checkpoints.save(network, "model", save_original_format=as_published)
    result = tokenmill.logprobs(ROWS, folder)
    assert_close(result, whole_forward(network, model, ROWS))
    assert not result.summary["notes"]


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize("key", ["image_token_id", "audio_token_id", "video_token_id"])
def test_gemma4_embeds_a_placeholder_as_the_pad_token(model, tokenizer, key, engine):
    network = multimodal("gemma4")
    setattr(network.config, key, tokenizer.encode(ROWS[0]["chosen"][0]["content"])[2])
    folder = checkpoints.save(network, "model")
    assert_close(tokenmill.logprobs(ROWS, folder, engine=engine), whole_forward(network, model, ROWS))


def test_a_text_tower_is_of_its_wrappers_family_whatever_type_it_names(model):
    folder = checkpoints.save(multimodal("gemma3"), "model")
    folder = altered(folder, lambda config: config | {"text_config": config["text_config"] | {"model_type": "gemma3"}})
    network = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    assert_close(tokenmill.logprobs(ROWS, folder), whole_forward(network, model, ROWS))


def test_a_nested_mistral_has_its_window_in_every_layer(model):
    text = checkpoints.small_config("mistral").to_dict()
    text["layer_types"] = ["full_attention"] * text["num_hidden_layers"]
    config = transformers.AutoConfig.for_model("mistral3", text_config=text, vision_config=MULTIMODAL["mistral3"][1])
    network = checkpoints.shaken(transformers.AutoModelForImageTextToText, config)
    assert_close(tokenmill.logprobs(ROWS, checkpoints.save(network, "model")), whole_forward(network, model, ROWS))


def test_a_multimodal_model_that_attends_both_ways_is_refused():
    folder = altered(checkpoints.save(multimodal("mistral3"), "model"), lambda config: config | {"is_causal": False})
    with pytest.raises(tokenmill.Error, match="`is_causal` is false"):
        tokenmill.embed(ROWS, folder)


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5"])
def test_an_adapter_on_a_text_tower(model, architecture, engine):
    network = multimodal(architecture)
    network.name_or_path = checkpoints.save(network, "base", transformers.TokenizersBackend.from_pretrained(model))
    targets = r"model\.language_model\..*_proj"
    network = peft.get_peft_model(network, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    network.save_pretrained("adapter")
    expected = whole_forward(network.eval(), model, ROWS)
    assert_close(tokenmill.logprobs(ROWS, tokenmill.Model("adapter", engine=engine)), expected)


def test_the_positions_of_an_image_do_not_limit_a_text(model):
    config = multimodal("gemma3").config
    config.vision_config.image_size = 2 * config.vision_config.patch_size
    config.mm_tokens_per_image = 4
    network = checkpoints.shaken(transformers.AutoModelForImageTextToText, config)
    loaded = tokenmill.Model(network, tokenizer=model)
    assert_close(tokenmill.logprobs(ROWS, loaded), whole_forward(network, model, ROWS))


def test_a_file_of_vision_tensors_is_not_fetched(cli):
    folder = Path(checkpoints.save(multimodal("qwen3_5"), "model"))
    tensors = load_file(folder / "model.safetensors")
    places = {name: "eyes.safetensors" if "visual" in name else "text.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: tensor for name, tensor in tensors.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with serve({"me/model": files_of(folder)}) as hub:
        cli("embed", checkpoints.PAIRS, "--model", "me/model", "--out", "out.parquet", env=hub.env)
    asked = {file for file in places.values() for request in hub.requests if file in request}
    assert asked == {"text.safetensors"} != set(places.values())


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe", "granitemoe", "glm4_moe", "qwen3_next"])
def test_experts_are_read_in_transformers_own_layout_too(small, architecture):
    joined = checkpoints.save(checkpoints.small(architecture), "model", save_original_format=False)
    names = [load_file(Path(folder) / "model.safetensors").keys() for folder in (joined, small(architecture))]
    assert names[0] != names[1]
    assert rows(tokenmill.embed(ROWS, joined)) == rows(tokenmill.embed(ROWS, small(architecture)))


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    ("architecture", "narrowed"),
    [
        ("qwen3", lambda folder: fp8(folder, [32, 64])),
        ("phi3", lambda folder: fp8(folder, [16, 24])),
        ("qwen3_moe", lambda folder: fp8(folder, "tensor")),
        ("qwen3_5_text", lambda folder: fp8(folder, "channel")),
        ("granitemoe", lambda folder: fp8(folder, [32, 32])),
        ("gpt_oss", mxfp4),
    ],
)
def test_narrow_weights_give_the_values_of_the_widened_ones(small, architecture, narrowed, dtype):
    sizes = {"hidden_size": 96, "intermediate_size": 64} if architecture == "gpt_oss" else {}
    narrow, wide = narrowed(small(architecture, **sizes))
    assert rows(tokenmill.logprobs(ROWS, narrow, dtype=dtype)) == rows(tokenmill.logprobs(ROWS, wide, dtype=dtype))


def test_fp8_blocks_that_do_not_divide_a_matrix_have_the_default_size(small):
    narrow, wide = fp8(small("qwen3", intermediate_size=192), [128, 128])
    unsized = altered(narrow, lambda config: config | {"quantization_config": {"quant_method": "fp8"}})
    assert rows(tokenmill.logprobs(ROWS, unsized, dtype="f32")) == rows(tokenmill.logprobs(ROWS, wide))


def test_fp8_settings_within_the_text_config():
    def nested(config):
        config["text_config"]["quantization_config"] = config.pop("quantization_config")
        return config

    narrow, wide = fp8(checkpoints.save(multimodal("gemma3"), "model"), [48, 48])
    assert rows(tokenmill.logprobs(ROWS, altered(narrow, nested), dtype="f32")) == rows(tokenmill.logprobs(ROWS, wide))


def test_compressed_tensors_in_their_naive_format(small):
    def naive(kind):
        groups = {"group_0": {"weights": {"type": kind, "num_bits": 8, "strategy": "tensor"}}}
        settings = {"quant_method": "compressed-tensors", "format": "naive-quantized", "config_groups": groups}
        return altered(narrow, lambda config: config | {"quantization_config": settings})

    narrow, wide = fp8(small("qwen3"), "tensor")
    assert rows(tokenmill.logprobs(ROWS, naive("float"), dtype="f32")) == rows(tokenmill.logprobs(ROWS, wide))
    with pytest.raises(tokenmill.Error, match="weights are not FP8"):
        tokenmill.logprobs(ROWS, naive("int"))


def test_fp8_without_its_scales_is_refused(small):
    narrow, _ = fp8(small("qwen3"), [32, 32])
    folder = altered(narrow, tensors=lambda tensors: {k: v for k, v in tensors.items() if "up_proj.weight_" not in k})
    with pytest.raises(tokenmill.Error, match=r"up_proj\.weight_scale_inv` are missing"):
        tokenmill.embed(ROWS, folder)


@pytest.mark.parametrize(("architecture", "cap"), [("llama", "350KB"), ("gemma4_text", 1), ("qwen3_next", "0.4MB")])
def test_streamed_weights_give_the_same_bits(small, architecture, cap):
    # They are more than one batch, so each layer serves several parts.
    data = random_pairs(40, 60, 60)
    for job in (tokenmill.logprobs, tokenmill.similarity):
        streamed = job(data, small(architecture), weight_memory=cap)
        assert "read again for each batch" in streamed.summary["notes"][0]
        assert ("over `--weight-memory`" in streamed.summary["notes"][0]) == (cap == 1)
        assert rows(streamed) == rows(job(data, tokenmill.Model(small(architecture))))


@pytest.mark.parametrize(("batches", "is_streamed"), [(1, True), (6, True), (8, False)])
def test_a_short_job_holds_one_layer_at_a_time_unless_it_takes_many_batches(small, batches, is_streamed):
    model = small("llama", hidden_size=384, intermediate_size=2048, num_hidden_layers=16)
    weight_bytes = Path(model, "model.safetensors").stat().st_size
    # A batch ends after 4,096 rows, even if they are dropped.
    source = binary.write_rows("rows.jsonl", ROWS + ([{"prompt": "alone"}] * 4096 + ROWS) * (batches - 1))
    words = ["logprobs", source, "--skip-bad-rows", "--model", model, "--device", "cpu", "--threads", 2]
    summary, short = binary.call_with_memory(*words, "--out", "short.jsonl")
    _, held = binary.call_with_memory(*words, "--out", "held.jsonl", "--weight-memory", "1GB")
    assert (held - short > weight_bytes / 2) == is_streamed
    assert Path("short.jsonl").read_text() == Path("held.jsonl").read_text()
    assert not any("read again" in note for note in summary["notes"])


@pytest.mark.parametrize("flags", [[], ["--weight-memory", 1], ["--weight-memory", "1GB"]])
@pytest.mark.parametrize(
    "name", ["model.layers.1.mlp.up_proj.weight", "model.layers.1.input_layernorm.weight", "lm_head.weight"]
)
def test_whole_numbers_as_weights_are_refused_before_the_output_begins(cli, small, name, flags):
    folder = shutil.copytree(small("llama", tie_word_embeddings=False), "model")
    tensors = load_file("model/model.safetensors")
    save_file(tensors | {name: tensors[name].int()}, "model/model.safetensors")
    source = binary.write_rows("rows.jsonl", ROWS)
    refusal = cli("logprobs", source, "--model", folder, "--out", "out.jsonl", *flags, code=1)
    assert f"`{name}`: it is I32" in refusal.stderr
    assert not list(Path().glob("*out.jsonl*"))
    assert name.removesuffix(".weight") in cli("modules", folder).stdout
