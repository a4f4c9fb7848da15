"""The ordinary binary, with stand-ins for NVIDIA's libraries that run the kernels' own source on the CPU.

Each set of kernels that a test asks for is also compiled by the real NVRTC, and must spill no register.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import checkpoints
import pytest
import torch
from binary import read_rows, write_rows
from checkpoints import random_pairs
from helpers import altered
from narrow import fp8, mxfp4, round_products_to_fp8
from peer import Peer, relative_error

import tokenmill

HERE = Path(__file__).parent / "fake_gpu"
HEADERS = Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13" / "include"
ROWS = random_pairs(2, 40, 40)
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": None}

pytestmark = pytest.mark.skipif(not (HEADERS / "crt").exists(), reason="it needs NVIDIA's wheels, which are for Linux")


@pytest.fixture(scope="module")
def fake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    flags = ["-std=c++20", "-O2", "-shared", "-fPIC", f"-I{HEADERS}"]
    subprocess.run(["g++", *flags, HERE / "libraries.cpp", "-o", folder / "libcuda.so"], check=True)
    for name in ("libcublasLt.so", "libnvrtc.so"):
        (folder / name).symlink_to("libcuda.so")
    return {
        "LD_LIBRARY_PATH": str(folder),
        "FAKE_FOLDER": str(folder),
        "XDG_CACHE_HOME": str(folder),
        "FAKE_COMPILER": f"{sys.executable} {HERE / 'compile.py'}",
    }


@pytest.fixture
def on_gpu(cli, fake):
    def run(job, model, *flags, data=ROWS, code=0, **settings):
        words = [job, write_rows("rows.jsonl", data), "--model", model, "--out", "out.jsonl", "--overwrite", "--json"]
        return cli(*words, *flags, code=code, env=fake | {name: str(value) for name, value in settings.items()})

    return run


def assert_matches_the_cpu(job, model, dtype, data=ROWS, **options):
    # The CPU's own bf16 would add rounding errors that differ from one processor to the next.
    expected = getattr(tokenmill, job)(data, model, dtype="f32", device="cpu", **options).table.to_pydict()
    for name, values in expected.items():
        assert (
            relative_error([row[name] for row in read_rows("out.jsonl")], values) < {"f32": 1e-4, "bf16": 2e-2}[dtype]
        ), name


@pytest.mark.parametrize("architecture", checkpoints.ARCHITECTURES)
def test_each_architecture(small, on_gpu, architecture):
    done = on_gpu("logprobs", small(architecture), "--device", "cuda", "--dtype", "f32")
    assert json.loads(done.stdout)["device"] == "cuda (Fake 0)"
    assert_matches_the_cpu("logprobs", small(architecture), "f32")


@pytest.mark.parametrize("architecture", ["gemma2", "olmo2", "gpt_neox", "gpt_oss", "qwen3_5_moe_text"])
def test_each_operation_in_bf16(small, on_gpu, architecture):
    # With every expert chosen, no rounding can send a token to another.
    model = small(architecture, num_experts_per_tok=5)
    on_gpu("embed", model, "--device", "cuda", "--dtype", "bf16")
    assert_matches_the_cpu("embed", model, "bf16")


@pytest.mark.parametrize("head_dim", [64, 128, 256, 512])
def test_real_head_sizes(small, on_gpu, head_dim):
    model = small(
        "mistral",
        head_dim=head_dim,
        num_attention_heads=2,
        num_key_value_heads=1,
        sliding_window=70,
        num_hidden_layers=2,
    )
    on_gpu("embed", model, "--device", "cuda", "--dtype", "bf16")
    assert_matches_the_cpu("embed", model, "bf16")


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_delta_net_of_the_real_size(small, on_gpu, dtype):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 2}
    model = small("qwen3_5_text", **sizes, num_hidden_layers=2, layer_types=None, full_attention_interval=2)
    on_gpu("embed", model, "--device", "cuda", "--dtype", dtype)
    assert_matches_the_cpu("embed", model, dtype)


def test_narrow_and_streamed_weights(small, on_gpu):
    for model, _ in [fp8(small("qwen3_moe"), [32, 64]), mxfp4(small("gpt_oss", hidden_size=96, intermediate_size=64))]:
        on_gpu("logprobs", model, "--device", "cuda", "--dtype", "f32", "--weight-memory", "400KB")
        assert_matches_the_cpu("logprobs", model, "f32")


@pytest.mark.parametrize(
    ("architecture", "dtype"), [("deberta-v2", "f32"), ("deberta-v2", "bf16"), ("modernbert", "bf16")]
)
def test_encoders(on_gpu, architecture, dtype):
    model = checkpoints.save(checkpoints.small_encoder(architecture), "model", checkpoints.word_piece_tokenizer())
    on_gpu("embed", model, "--device", "cuda", "--dtype", dtype)
    assert_matches_the_cpu("embed", model, dtype)


def test_entropies_and_the_likeliest_tokens(small, on_gpu):
    data = [{"text": checkpoints.example_texts()[1]}]
    on_gpu("logprobs", small("gemma2"), "--device", "cuda", "--per-token", "--top-k", 4, data=data)
    assert_matches_the_cpu("logprobs", small("gemma2"), "f32", data, per_token=True, top_k=4)


@pytest.mark.parametrize("vocabulary", [5003, 5008])
def test_many_likeliest_tokens_of_which_some_are_equal(small, on_gpu, vocabulary):
    def with_equal_tokens(tensors):
        return tensors | {"lm_head.weight": tensors["lm_head.weight"][torch.arange(vocabulary) // 3 % 1000]}

    model = altered(small(vocab_size=vocabulary, **ONE_LAYER), tensors=with_equal_tokens)
    data = [{"text": "Why is that?"}]
    on_gpu("logprobs", model, "--device", "cuda", "--top-k", 70, data=data)
    assert_matches_the_cpu("logprobs", model, "f32", data, top_k=70)


def test_every_layers_score_and_more_logits_than_are_held_at_once(small, on_gpu):
    on_gpu("score", small(labels=1), "--layers", "all")
    assert_matches_the_cpu("score", small(labels=1), "f32", layers="all")
    data = random_pairs(3, 6, 60)
    done = on_gpu("logprobs", small(), "--dtype", "bf16", data=data, FAKE_MEMORY=36_000_000)
    assert json.loads(done.stdout)["profile"]["tokens_computed"] > 256
    assert_matches_the_cpu("logprobs", small(), "bf16", data)


def test_an_lm_heads_bias_counts(model, on_gpu):
    folder = altered(model, tensors=lambda tensors: tensors | {"lm_head.bias": torch.randn(checkpoints.VOCABULARY)})
    on_gpu("logprobs", folder, "--device", "cuda")
    assert_matches_the_cpu("logprobs", folder, "f32")


@pytest.mark.parametrize(("architecture", "capability"), [("qwen3_5_text", 80), ("mistral", 80), ("mistral", 90)])
def test_a_value_that_is_not_finite_spares_its_neighbours(small, tokenizer, on_gpu, architecture, capability):
    model = small(architecture, head_dim=64, num_attention_heads=2)

    def poison(tensors):
        tensors["model.embed_tokens.weight"][tokenizer.encode("!")] = torch.nan
        return tensors

    data = [{"prompt": "a", "chosen": "b", "rejected": rejected} for rejected in "c!d"]
    on_gpu("embed", altered(model, tensors=poison), "--dtype", "bf16", data=data, FAKE_CAPABILITY=capability)
    assert_matches_the_cpu("embed", model, "bf16", data, indices=[0, 2])


def test_two_cards_share_small_batches(model, on_gpu):
    data = random_pairs(10, 30, 30)
    done = on_gpu(
        "similarity", model, "--device", "cuda:all", "--threads", 1, data=data, FAKE_CARDS=2, FAKE_MEMORY=35_500_000
    )
    assert json.loads(done.stdout)["device"] == "cuda (Fake 0, Fake 1)"
    assert_matches_the_cpu("similarity", model, "f32", data)


@pytest.mark.parametrize(
    ("device", "settings", "message"),
    [
        ("cuda", {"FAKE_CARDS": 0}, "no usable GPU"),
        ("cuda:1", {}, "there is no cuda:1"),
        ("cuda", {"FAKE_CAPABILITY": 75}, "needs sm_80"),
        ("cuda", {"FAKE_DRIVER": 11080}, "Update it"),
        ("cuda", {"FAKE_NVRTC": 11}, "libnvrtc.so is for CUDA 11"),
        ("cuda", {"FAKE_DRIVER": 12080}, "is for CUDA 13"),
        ("cuda", {"FAKE_MEMORY": 100_000}, "GiB of the Fake 0's memory is free"),
        ("cuda", {"FAKE_MEMORY": 1_000_000}, "out of memory"),
        ("cuda", {"FAKE_PRODUCT_PERCENT": 103}, "disagree"),
    ],
)
def test_a_card_that_cannot_be_used_or_trusted_is_refused(model, on_gpu, device, settings, message):
    assert message in on_gpu("embed", model, "--device", device, code=1, **settings).stderr
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"FAKE_CAPABILITY": 75}, "sm_80"),
        ({"FAKE_CAPABILITY": 990, "FAKE_UNKNOWN_CARD": 1}, "cannot compile"),
        ({"FAKE_INIT_RESULT": 802}, "SYSTEM_NOT_READY"),
        ({"FAKE_INIT_RESULT": 34}, "`stubs`"),
    ],
)
def test_auto_says_why_it_passed_a_card_over(model, on_gpu, settings, reason):
    summary = json.loads(on_gpu("embed", model, **settings).stdout)
    assert summary["device"].startswith("cpu") and reason in summary["notes"][0]


def test_auto_says_nothing_of_a_driver_that_has_no_card(model, on_gpu):
    summary = json.loads(on_gpu("embed", model, FAKE_CARDS=0).stdout)
    assert summary["device"].startswith("cpu") and not summary["notes"]


def test_experts_take_no_more_memory_than_they_need(small, on_gpu):
    # They are 183 MiB, and would be 360 in whole pages.
    model = small("qwen3_moe", num_hidden_layers=1, num_experts=60, moe_intermediate_size=3700)
    data = random_pairs(1, 4, 4)
    done = on_gpu("embed", model, "--device", "cuda", "--dtype", "f32", data=data, FAKE_MEMORY=330 << 20)
    assert not json.loads(done.stdout)["notes"]
    assert_matches_the_cpu("embed", model, "f32", data)


def test_the_start_up_comparison_reaches_a_late_kind_of_layer_and_the_lm_head(small, on_gpu):
    model = small(
        "qwen3_moe", num_hidden_layers=4, mlp_only_layers=None, decoder_sparse_step=4, moe_intermediate_size=44
    )
    for width in (2 * 44, checkpoints.VOCABULARY):
        assert "disagree" in on_gpu("logprobs", model, "--device", "cuda", code=1, FAKE_FAULTY_WIDTH=width).stderr


def test_a_model_that_magnifies_rounding_runs_and_is_warned_of(small, on_gpu):
    def with_large_biases(tensors):
        large = ("q_proj.bias", "k_proj.bias")
        return {name: tensor * 1000 if name.endswith(large) else tensor for name, tensor in tensors.items()}

    model = altered(small("qwen2"), tensors=with_large_biases)
    flags = ["--device", "cuda", "--dtype", "bf16"]
    [note] = json.loads(on_gpu("embed", model, *flags).stdout)["notes"]
    assert "bf16 differs from f32" in note
    expected, theirs = (
        Peer("embed", model, dtype).run(ROWS)["embeddings"] for dtype in (torch.float32, torch.bfloat16)
    )
    found = [row["embeddings"] for row in read_rows("out.jsonl")]
    assert 0.05 < relative_error(found, expected) < 1.2 * relative_error(theirs, expected)
    for folder, percent in [(small("qwen2"), 130), (model, 300)]:
        assert "disagree" in on_gpu("embed", folder, *flags, code=1, FAKE_PRODUCT_PERCENT=percent).stderr


def test_a_model_that_fp8_ruins_is_sent_to_bf16(small, on_gpu):
    def with_sharp_attention(tensors):
        sharp = ("q_proj.weight", "k_proj.weight")
        return {name: tensor * 30 if name.endswith(sharp) else tensor for name, tensor in tensors.items()}

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
    model = altered(small("llama", **sizes), tensors=with_sharp_attention)
    assert "`--dtype bf16`" in on_gpu("embed", model, "--dtype", "fp8", code=1, FAKE_CAPABILITY=89).stderr
    on_gpu("embed", model, "--dtype", "bf16", FAKE_CAPABILITY=89)


def test_compiled_kernels_are_kept_and_damaged_ones_are_not_used(model, on_gpu):
    cache = Path("cache").absolute()
    on_gpu("embed", model, "--device", "cuda", XDG_CACHE_HOME=cache)
    on_gpu("embed", model, "--device", "cuda", XDG_CACHE_HOME=cache, FAKE_UNKNOWN_CARD=1)
    for path in cache.glob("tokenmill/kernels/*"):
        path.write_bytes(path.read_bytes()[:-3])
    done = on_gpu("embed", model, "--device", "cuda", code=1, XDG_CACHE_HOME=cache, FAKE_UNKNOWN_CARD=1)
    assert "cannot compile" in done.stderr


def test_the_profile_times_the_kernels_and_not_their_launches(model, on_gpu):
    summary = json.loads(on_gpu("embed", model, "--device", "cuda", data=random_pairs(12, 40, 40)).stdout)
    # The stand-in runs nothing until it is waited for, and takes far longer for attention than for a lookup.
    work = summary["profile"]["work"]
    assert work["attention"]["seconds"] > 3 * work["embedding"]["seconds"] > 0


@pytest.mark.parametrize("capability", [89, 90])
def test_fp8_products_are_those_of_pytorch_with_rounded_rows(small, on_gpu, capability):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = small("llama", **sizes, head_dim=16, num_hidden_layers=1, attention_bias=True, mlp_bias=True)
    summary = json.loads(on_gpu("embed", model, "--dtype", "fp8", FAKE_CAPABILITY=capability).stdout)
    assert summary["dtype"] == "fp8" and "fp8 differs from bf16 by" in summary["notes"][-1]
    peer = Peer("embed", model)
    plain = peer.run(ROWS)["embeddings"]
    round_products_to_fp8(peer.model)
    found = [row["embeddings"] for row in read_rows("out.jsonl")]
    # bf16 between the products moves some values to the next code, so the two are near and not equal.
    assert relative_error(found, peer.run(ROWS)["embeddings"]) < 0.7 * relative_error(found, plain) < 0.1


def test_fp8_experts_and_where_fp8_is_refused(small, on_gpu):
    model = small("qwen3_moe", hidden_size=64, moe_intermediate_size=32, num_experts_per_tok=5)
    for capability in (89, 90):
        on_gpu("logprobs", model, "--dtype", "fp8", FAKE_CAPABILITY=capability)
        assert_matches_the_cpu("logprobs", model, "bf16")
    assert "sm_89" in on_gpu("embed", model, "--dtype", "fp8", code=1, FAKE_CAPABILITY=86).stderr
    assert "sm_89" in on_gpu("embed", model, "--dtype", "fp8", "--device", "cpu", code=1).stderr


def test_the_libraries_are_found_in_pips_wheels(model, on_gpu, fake):
    if "libcublasLt" in subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout:
        pytest.skip("this machine has a toolkit of its own")
    driver, wheels = Path("driver").absolute(), Path("site/nvidia/cu13/lib").absolute()
    for folder in (driver, wheels):
        folder.mkdir(parents=True)
    shutil.copy(f"{fake['FAKE_FOLDER']}/libcuda.so", driver)
    settings = {"LD_LIBRARY_PATH": driver, "TOKENMILL_PYTHON_PATH": Path("site").absolute()}
    assert "pip install nvidia-cublas" in on_gpu("embed", model, "--device", "cuda", code=1, **settings).stderr
    for name in ("libcublasLt.so.13", "libnvrtc.so.13"):
        # Empty libraries, whose symbols are those of the stand-in that they need.
        link = [f"-Wl,-soname,{name},--no-as-needed", f"-L{driver}", "-lcuda"]
        subprocess.run(["g++", "-shared", "-x", "c++", "/dev/null", *link, "-o", wheels / name], check=True)
    on_gpu("embed", model, "--device", "cuda", **settings)
    assert_matches_the_cpu("embed", model, "f32")


@pytest.mark.parametrize(
    ("architecture", "head_dim", "settings"),
    [
        ("llama", 128, {"mlp_bias": True, "intermediate_size": 136}),
        ("gemma2", 256, {"sliding_window": 70}),
        ("gpt_oss", 64, {"sliding_window": 150, "num_experts_per_tok": 5, "layer_types": None}),
    ],
)
def test_hoppers_attention_and_products(small, on_gpu, architecture, head_dim, settings):
    heads = {"head_dim": head_dim, "num_attention_heads": 3, "num_key_value_heads": 1}
    model = small(architecture, **heads, num_hidden_layers=2, **settings)
    data = random_pairs(1, 100, 60)
    done = on_gpu("embed", model, "--device", "cuda", "--dtype", "bf16", data=data, FAKE_CAPABILITY=90)
    # More than one stripe of rows, and more tiles of keys than the ring has stages.
    assert json.loads(done.stdout)["profile"]["tokens"] > 2 * 256
    assert_matches_the_cpu("embed", model, "bf16", data)


def test_an_encoder_and_narrow_experts_on_hopper(small, on_gpu):
    encoder = checkpoints.small_encoder("modernbert", hidden_size=128, num_attention_heads=2)
    encoder = checkpoints.save(encoder, "encoder", checkpoints.word_piece_tokenizer())
    experts, _ = mxfp4(small("gpt_oss", hidden_size=288, intermediate_size=64, num_experts_per_tok=5, **ONE_LAYER))
    for model in (encoder, experts):
        on_gpu("embed", model, "--device", "cuda", "--dtype", "bf16", data=ROWS[:1], FAKE_CAPABILITY=90)
        assert_matches_the_cpu("embed", model, "bf16", ROWS[:1])
