"""`engine="transformers"`, on architectures that have a native engine and on some that have none."""

import copy
import json
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import checkpoints
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from binary import read_rows
from checkpoints import random_pairs
from helpers import assert_close, rows
from peer import Peer, whole_forward
from torch.nn.functional import scaled_dot_product_attention

import tokenmill
from tokenmill._transformers.mask import tree_mask
from tokenmill._transformers.packing import SharingLimits, shared_rows

ROWS = random_pairs(4, 90, 30)
TOKENS = {"vocab_size": checkpoints.VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
OTHERS = {
    "opt": checkpoints.SMALL | {"ffn_dim": 104, "word_embed_proj_dim": 40},
    "cohere": checkpoints.SMALL | {"logit_scale": 0.3},
    "bloom": {"hidden_size": 72, "n_layer": 2, "n_head": 6},
}


def shares(result):
    return result.summary["profile"]["tokens_computed"] < 0.8 * result.summary["profile"]["tokens"]


@pytest.mark.parametrize("job", ["similarity", "embed", "score", "logprobs"])
def test_each_job_with_shared_prefixes(small, job):
    model = small(labels=1 if job == "score" else None)
    result = getattr(tokenmill, job)(ROWS, model, engine="transformers")
    assert_close(result, Peer(job, model).run(ROWS))
    assert shares(result) and result.summary["device"] == "cpu (transformers)"


@pytest.mark.parametrize("architecture", ["mistral", "qwen3_5_text", "phi3", "gemma4_text"])
def test_nothing_is_shared_where_a_mask_would_change_the_values(small, architecture):
    result = tokenmill.logprobs(ROWS, small(architecture), engine="transformers")
    assert_close(result, Peer("logprobs", small(architecture)).run(ROWS))
    assert not shares(result)


@pytest.mark.parametrize("architecture", OTHERS)
def test_an_architecture_that_is_refused_says_which_engine_runs_it(model, architecture):
    config = transformers.AutoConfig.for_model(architecture, **TOKENS | OTHERS[architecture])
    network = checkpoints.shaken(transformers.AutoModelForCausalLM, config)
    folder = checkpoints.save(network, "model")
    with pytest.raises(tokenmill.Error, match="engine='transformers'"):
        tokenmill.logprobs(ROWS, folder)
    assert_close(tokenmill.logprobs(ROWS, folder, engine="transformers"), whole_forward(network, model, ROWS))


@pytest.mark.parametrize("limit", ["window_size", "max_position_embeddings"])
def test_a_limit_that_the_model_counts_along_its_row(model, limit):
    longest = max(len(ids) for row in rows(tokenmill.tokenize(ROWS, model)) for ids in row["input_ids"])
    sizes = {"hidden_size": 256, "num_layers": 2, "num_heads": 4, "attention_types": [[["global", "local"], 1]]}
    config = transformers.GPTNeoConfig(**TOKENS | sizes | {"window_size": 2048, limit: longest})
    network = checkpoints.shaken(transformers.AutoModelForCausalLM, config)
    result = tokenmill.logprobs(ROWS, checkpoints.save(network, "model"), engine="transformers")
    assert_close(result, whole_forward(network, model, ROWS))


@torch.no_grad()
def test_a_head_that_reads_the_end_of_a_row_meets_no_padding():
    word_piece = checkpoints.word_piece_tokenizer()
    config = transformers.XLNetConfig(vocab_size=len(word_piece), d_model=64, n_layer=2, n_head=4, d_inner=96)
    network = checkpoints.shaken(transformers.AutoModelForSequenceClassification, config)
    texts = ["what is the capital " * 5, "what is the capital " * 5 + "a"]
    expected = torch.stack([network(torch.tensor([word_piece(text)["input_ids"]])).logits for text in texts])
    result = tokenmill.score({"text": texts}, checkpoints.save(network, "model", word_piece), engine="transformers")
    assert_close(result, {"scores": expected})


@torch.no_grad()
def test_a_decoders_head_of_another_name_is_read_where_it_is_asked(tokenizer):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model("modernbert-decoder", **TOKENS | sizes, num_labels=1)
    network = checkpoints.shaken(transformers.AutoModelForSequenceClassification, config)
    loaded = tokenmill.Model(network, tokenizer=tokenizer)
    data = {"text": ["What is the capital?"]}
    found = {place: tokenmill.score(data, loaded, read_at=place) for place in ("last", "non-pad")}
    ids = torch.tensor([[*tokenizer(data["text"][0])["input_ids"], config.pad_token_id]])
    assert_close(found["non-pad"], {"scores": network(ids).logits})
    with pytest.raises(tokenmill.Error, match="inner layers cannot be scored"):
        tokenmill.score(data, loaded, layers="all")
    network.config.pad_token_id = 0
    assert_close(found["last"], {"scores": network(ids).logits})


def test_sparse_attention_that_a_trial_would_turn_off_is_refused(tokenizer):
    network = transformers.BigBirdModel(transformers.BigBirdConfig(**TOKENS | checkpoints.SMALL))
    with pytest.raises(tokenmill.Error, match="block_sparse"):
        tokenmill.embed(ROWS, tokenmill.Model(network, tokenizer=tokenizer))
    assert network.attention_type == "block_sparse"


def test_inner_states_with_another_axis_are_refused(tokenizer):
    sizes = {"vocab_size_per_layer_input": checkpoints.VOCABULARY, "num_kv_shared_layers": 0, "head_dim": 16}
    config = transformers.Gemma3nTextConfig(**TOKENS | checkpoints.SMALL | sizes)
    loaded = tokenmill.Model(transformers.AutoModelForCausalLM.from_config(config), tokenizer=tokenizer)
    with pytest.raises(tokenmill.Error, match="do not have the shape of its last ones"):
        tokenmill.embed(ROWS, loaded, layers=[1])


def test_rounding_does_not_make_a_decoder_an_encoder(model):
    """A mixture of experts rounds a token's states differently beside other tokens."""

    def round_the_first_row_up(_module, _inputs, states):
        return torch.cat([states[:1] + 5e-6, states[1:]])

    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    expected = whole_forward(network, model, ROWS)
    network.model.norm.register_forward_hook(round_the_first_row_up)
    assert_close(tokenmill.logprobs(ROWS, tokenmill.Model(network)), expected)


def test_llama_4_and_a_compiled_model(model, tokenizer):
    sizes = checkpoints.SMALL | {"intermediate_size_mlp": 104, "num_local_experts": 2, "num_key_value_heads": 2}
    network = checkpoints.shaken(transformers.AutoModelForCausalLM, transformers.Llama4TextConfig(**TOKENS | sizes))
    expected = whole_forward(network, model, ROWS)
    for given in (network, torch.compile(network, backend="eager")):
        assert_close(tokenmill.logprobs(ROWS, tokenmill.Model(given, tokenizer=tokenizer)), expected)


def test_added_tokens_without_rows_are_refused(tokenizer):
    plain = copy.deepcopy(tokenizer)
    plain.chat_template = None
    network = checkpoints.small("llama")
    network.resize_token_embeddings(len(plain))
    with pytest.raises(tokenmill.UsageError, match="no spare embeddings"):
        tokenmill.similarity(ROWS, tokenmill.Model(network, tokenizer=plain))


def test_a_model_in_a_training_loop_is_run_as_it_is_now(model, tokenizer):
    network = checkpoints.small("llama", attention_dropout=0.5)
    loaded = tokenmill.Model(network, tokenizer=tokenizer)
    for shard in ("1/2", "2/2"):
        network.model.norm.weight.data *= 1.5
        expected = whole_forward(network.eval(), model, ROWS)
        network.train()
        assert_close(tokenmill.logprobs(ROWS, loaded), expected)
        assert all(module.training for module in network.modules()) and torch.is_grad_enabled()
        tokenmill.logprobs(ROWS, loaded, shard=shard, out="out.jsonl")
    with pytest.raises(tokenmill.Error, match="model"):
        tokenmill.merge(sorted(Path().glob("out-*.jsonl")), out="all.jsonl")


def test_threads_share_a_model_whose_logits_are_capped_and_that_is_being_trained(model, tokenizer):
    network = checkpoints.small("gemma2", attention_dropout=0.5)
    expected = [whole_forward(network.eval(), model, [row]) for row in ROWS]
    loaded = tokenmill.Model(network.train(), tokenizer=tokenizer)
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda row: tokenmill.logprobs([row], loaded), ROWS * 8)
        for result, values in zip(found, expected * 8, strict=True):
            assert_close(result, values)
    assert network.training


def test_a_model_can_be_pickled_after_its_layers_have_been_read(model):
    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    loaded = tokenmill.Model(network, dtype="f32")
    expected = tokenmill.embed(ROWS, model, layers="all", dtype="f32").table["layer_embeddings"].to_pylist()
    for _ in range(2):
        assert_close(tokenmill.embed(ROWS, loaded, layers="all"), {"layer_embeddings": expected})
        loaded = pickle.loads(pickle.dumps(loaded))
    states = network(torch.tensor([[1, 2]]), output_hidden_states=True).hidden_states
    assert len(states) == network.config.num_hidden_layers + 1


def test_the_wheels_command_runs_shards_that_merge(model, cli):
    words = ["embed", checkpoints.PAIRS, "--model", model, "--engine", "transformers", "--out", "out.jsonl"]
    assert "needs the Python package" in cli(*words, code=2).stderr
    subprocess.run([sys.executable, "-m", "tokenmill", *words, "--shard", "1/2"], check=True)
    tokenmill.embed(checkpoints.PAIRS, model, engine="transformers", shard="2/2", out="out.jsonl")
    tokenmill.merge(sorted(Path().glob("out-*.jsonl")), out="all.jsonl")
    found = [row["embeddings"] for row in read_rows("all.jsonl")]
    assert_close(tokenmill.embed(checkpoints.PAIRS, model), {"embeddings": found})
    assert json.loads(Path("all.jsonl.meta.json").read_text())["settings"]["engine"] == "transformers"


def test_no_head_is_made_up_and_no_code_is_run(model):
    with pytest.raises(tokenmill.Error, match="lacks tensors"):
        tokenmill.score(ROWS, model, engine="transformers")
    folder = Path(checkpoints.save(checkpoints.small("llama"), "model"))
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (folder / "own.py").write_text("open('ran', 'w')")
    with pytest.raises(tokenmill.Error, match="custom code"):
        rows(tokenmill.embed(ROWS, folder, engine="transformers"))
    assert not Path("ran").exists()


def test_a_model_that_a_trainer_has_wrapped_in_autocast(model):
    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    expected = whole_forward(network, model, ROWS)
    network.forward = torch.autocast("cpu", torch.bfloat16)(network.forward)
    assert_close(tokenmill.logprobs(ROWS, tokenmill.Model(network)), expected)


def test_pytorch_runs_on_the_calling_thread_and_ctrl_c_within_it_saves_the_work(model):
    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    loaded = tokenmill.Model(network)
    # These make more batches than can be under way at once, so the first is written before the last runs.
    data = random_pairs(250, 40, 40)
    tokenmill.logprobs(ROWS, loaded)
    threads = []
    with network.model.register_forward_hook(lambda *_: threads.append(threading.current_thread())):
        expected = tokenmill.logprobs(data, loaded).table
    assert set(threads) == {threading.current_thread()}

    def interrupt_at_the_last_batch(*_):
        threads.pop()
        if len(threads) == 1:
            signal.raise_signal(signal.SIGINT)

    with network.model.register_forward_hook(interrupt_at_the_last_batch), pytest.raises(KeyboardInterrupt):
        tokenmill.logprobs(data, loaded, out="out.parquet")
    resumed = tokenmill.logprobs(data, loaded, out="out.parquet")
    assert "resumed after" in str(resumed)
    assert pq.read_table("out.parquet")["logprobs"].to_pylist() == expected["logprobs"].to_pylist()


@pytest.mark.parametrize("seed", range(5))
def test_attention_in_strips_is_attention_under_the_whole_mask(seed):
    random = Random(seed)
    prompt = random.choices(range(9), k=random.randint(1, 150))
    texts = [prompt[: random.randint(1, len(prompt))] + random.choices(range(9), k=130) for _ in range(3)]
    (row,) = shared_rows(texts, SharingLimits(), sys.maxsize)
    mask = tree_mask(torch.tensor([row.ends]), torch.float32)
    query, key, value = torch.randn(3, 1, 2, len(row.tokens), 8, generator=torch.Generator().manual_seed(seed))
    found = scaled_dot_product_attention(query, key, value, attn_mask=mask)
    assert mask.has_been_cut
    for path in row.paths.values():
        alone = scaled_dot_product_attention(query[:, :, path], key[:, :, path], value[:, :, path], is_causal=True)
        torch.testing.assert_close(found[:, :, path], alone)
