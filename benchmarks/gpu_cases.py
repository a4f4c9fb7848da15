"""What `gpu.py` checks: a job on a small random model, and the same values from transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import checkpoints
import narrow
import torch
import transformers
from peer import LOADERS, Peer

PAIRS = checkpoints.random_pairs(16, 60, 60)
DOCUMENTS = [{"text": text} for text in checkpoints.example_texts()[:12]]
TOP_K = 32


@dataclass
class Case:
    name: str
    model: str
    rows: list
    words: list
    # From a PyTorch type and a device to the columns.
    peer: Callable
    # The columns from PyTorch with its products rounded to FP8, where that type is checked too.
    fp8_peer: Callable | None = None

    @property
    def has_experts(self):
        return "experts" in (Path(self.model) / "config.json").read_text()


def jobs(names, model, dtype, device, rows=PAIRS):
    return {name: values for job in names for name, values in Peer(job, model, dtype, device).run(rows).items()}


def embed_in_fp8(model):
    peer = Peer("embed", model)
    narrow.round_products_to_fp8(peer.model)
    return peer.run(PAIRS)


@torch.inference_mode()
def documents(loader, columns, model, dtype, device):
    # The default attention can leave a soft cap out.
    network = loader.from_pretrained(model, dtype=dtype, attn_implementation="eager").to(device).eval()
    tokenizer = transformers.TokenizersBackend.from_pretrained(model)
    # A language model's documents end with EOS.
    end = [tokenizer.eos_token_id] if network.can_generate() else []
    texts = [torch.tensor([tokenizer.encode(row["text"]) + end], device=device) for row in DOCUMENTS]
    rows = [columns(ids[0], network(ids, output_hidden_states=True)) for ids in texts]
    return {name: [row[name].tolist() for row in rows] for name in rows[0]}


def each_token(ids, output):
    logprobs = output.logits[0, :-1].float().log_softmax(-1)
    return {
        "token_logprobs": logprobs.gather(1, ids[1:, None]),
        "token_entropies": -(logprobs.exp() * logprobs).sum(-1),
        "top_logprobs": logprobs.topk(TOP_K).values,
    }


def each_layer(pool, _, output):
    states = torch.cat(output.hidden_states).float()
    return {"layer_embeddings": {"last": states[:, -1], "mean": states.mean(1), "none": states}[pool]}


def label_scores(_, output):
    return {"scores": output.logits.float()}


def small(family, *loader, **settings):
    # Older releases of transformers take this limit whatever the config says.
    limit = {"swiglu_limit": 7.0} if family == "gpt_oss" else {}
    return checkpoints.small(family, *loader, **limit, **settings)


def every(folder):
    def saved(name, network, tokenizer=None):
        return checkpoints.save(network.bfloat16(), f"{folder}/{name}", tokenizer)

    for family in checkpoints.ARCHITECTURES:
        model = saved(family, small(family))
        words = ["logprobs", "--also", "embed"]
        yield Case(family, model, PAIRS, words, partial(jobs, words[::2], model))

    for family in checkpoints.ENCODERS:
        model = saved(family, checkpoints.small_encoder(family), checkpoints.word_piece_tokenizer())
        yield Case(family, model, DOCUMENTS, ["score"], partial(documents, LOADERS["score"], label_scores, model))

    # Attention is compiled for each head size. These texts take several tiles of keys.
    for family, head_dim in [("gpt_oss", 64), ("qwen3", 128), ("gemma2", 256), ("mistral", 512)]:
        window = {} if family == "qwen3" else {"sliding_window": 150}
        model = saved(f"heads-{head_dim}", small(family, head_dim=head_dim, **window))
        yield Case(f"heads of {head_dim}", model, PAIRS, ["embed"], partial(jobs, ["embed"], model))

    rows = checkpoints.random_pairs(2, 2000, 1000)
    model = saved("long", small("qwen3", head_dim=128, max_position_embeddings=16384))
    yield Case("long texts", model, rows, ["embed"], partial(jobs, ["embed"], model, rows=rows))

    # Each of a card's multiprocessors takes several tiles of this MLP, and the last ones are partly empty.
    model = saved("wide", small("llama", hidden_size=96, intermediate_size=2064))
    peers = partial(jobs, ["embed"], model), partial(embed_in_fp8, model)
    yield Case("a wide MLP", model, PAIRS, ["embed"], *peers)
    yield Case("streamed", model, PAIRS, ["embed", "--weight-memory", "3MB"], peers[0])

    gpt_oss = checkpoints.save(small("gpt_oss", hidden_size=96, intermediate_size=64), f"{folder}/mxfp4")
    qwen = checkpoints.save(small("qwen3_moe"), f"{folder}/fp8")
    for name, (model, wide) in {
        "FP8": narrow.fp8(qwen, [32, 64], folder),
        "MXFP4": narrow.mxfp4(gpt_oss, folder),
    }.items():
        yield Case(f"weights in {name}", model, PAIRS, ["embed"], partial(jobs, ["embed"], wide))

    model = saved("reward", small("llama", LOADERS["score"], num_labels=1))
    yield Case("reward head", model, PAIRS, ["score"], partial(jobs, ["score"], model))

    # A pair has only one CHES, so it takes more of them to tell a larger error from chance.
    model, rows = f"{folder}/llama", checkpoints.random_pairs(96, 30, 30)
    yield Case("similarity", model, rows, ["similarity"], partial(jobs, ["similarity"], model, rows=rows))

    model = saved("vocabulary", small("gemma2", vocab_size=40_000))
    causal = partial(documents, LOADERS["logprobs"])
    words = ["logprobs", "--per-token", "--top-k", TOP_K]
    yield Case("each token", model, DOCUMENTS, words, partial(causal, each_token, model))
    for pool in ("last", "mean", "none"):
        words = ["embed", "--layers", "all", "--pool", pool]
        yield Case(f"each layer, {pool}", model, DOCUMENTS, words, partial(causal, partial(each_layer, pool), model))
