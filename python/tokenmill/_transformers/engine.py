"""What the native side calls. It sends JSON, and gets each read's values back as f64 bytes."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tokenmill._transformers import loading
from tokenmill._transformers.distributions import Distributions
from tokenmill._transformers.network import Network
from tokenmill._transformers.packing import Row, batches, separate_rows, shared_rows

# On a CPU, a larger batch no longer fits the caches.
BATCH_TOKENS = {"cpu": 512}
ACCELERATOR_BATCH_TOKENS = 16384
NO_CONTEXT = 1 << 31
HAS_CAPTURE_HOOKS = "_output_capturing_hooks_installed"
ADAPTER_SETTINGS = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")
SAME_SIZE_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# A run changes a model's mode and hooks for a while, and several engines may have been given one model.
MODEL_LOCKS: WeakKeyDictionary[Any, threading.Lock] = WeakKeyDictionary()


def context_length(config: Any) -> int:
    """Models' cards have users turn YaRN on without raising `max_position_embeddings`."""
    context: int = getattr(config, "max_position_embeddings", None) or 0
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        context = max(context, int(rope["factor"] * rope.get("original_max_position_embeddings", context)))
    return context if context > 0 else NO_CONTEXT


@contextmanager
def removing_capture_hooks(model: Any) -> Iterator[None]:
    """transformers leaves the hooks by which it reads inner layers, and the model can then not be pickled."""
    unmarked = [module for module in model.modules() if HAS_CAPTURE_HOOKS not in vars(module)]
    earlier = {key for module in model.modules() for key in module._forward_hooks}
    try:
        yield
    finally:
        if marked := [module for module in unmarked if HAS_CAPTURE_HOOKS in vars(module)]:
            for module in marked:
                delattr(module, HAS_CAPTURE_HOOKS)
            for module in model.modules():
                for key in module._forward_hooks.keys() - earlier:
                    del module._forward_hooks[key]


class Engine:
    def __init__(self, request_json: str, given: Any) -> None:
        request = json.loads(request_json)
        if request["with_lm_head"] and request["with_reward_head"]:
            raise ValueError("a model has one head here, so `score` and `logprobs` cannot share a pass")
        self.threads = request["threads"]
        self.model = loading.load(request) if given is None else loading.adopt(given, request)
        with self.running():
            self.network = Network(self.model)
            if request["with_lm_head"] and not self.network.is_encoder:
                self.network.prepare_lm_head()
        if request["with_reward_head"] and not self.network.is_classifier:
            raise ValueError(
                f"{type(self.model).__name__} is not a sequence classifier. Pass `tokens` to use it as a judge"
            )
        # Its tensors have the names of a text classifier's, but read other states.
        is_for_tokens = any(name.endswith("ForTokenClassification") for name in self.model.config.architectures or [])
        is_for_tokens |= any(own.task_type == "TOKEN_CLS" for own in getattr(self.model, "peft_config", {}).values())
        if request["with_reward_head"] and self.network.is_encoder and is_for_tokens:
            raise ValueError("it is a token classifier, which gives no score for a whole text")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Threads take turns, and a model that is being trained is left as it was found."""
        with MODEL_LOCKS.setdefault(self.model, threading.Lock()), removing_capture_hooks(self.model), torch.no_grad():
            training = [module for module in self.model.modules() if module.training]
            threads = torch.get_num_threads()
            torch.set_num_threads(self.threads or threads)
            self.model.eval()
            try:
                yield
            finally:
                torch.set_num_threads(threads)
                for module in training:
                    module.training = True

    def facts(self) -> str:
        network, config = self.network, self.model.config
        dtypes = {dtype: name for name, dtype in loading.DTYPES.items()}
        pad_token = getattr(network.config, "pad_token_id", None)
        facts = {
            "hidden": network.hidden,
            "layers": network.layers,
            "vocabulary": network.vocabulary,
            "context": context_length(network.config),
            "hard_limit": network.hard_limit(),
            "is_encoder": network.is_encoder,
            "pad_token": pad_token if isinstance(pad_token, int) and pad_token >= 0 else None,
            "labels": [str(config.id2label[index]) for index in sorted(config.id2label)],
            "revision": getattr(config, "_commit_hash", None),
            "dtype": dtypes.get(self.model.dtype, "f32"),
            "device": f"{self.model.device.type} (transformers)",
        }
        return json.dumps(facts)

    def fingerprint(self) -> int:
        """Sums of each tensor's bits, which are exact on any device, and need no copy of it on the host."""
        settings = {key: value for key, value in self.model.config.to_dict().items() if key[0] != "_"}
        digest = hashlib.sha256(json.dumps(settings | {"transformers_version": ""}, default=str).encode())
        for name, tensor in self.model.state_dict().items():
            bits = torch.atleast_2d(tensor.detach()).contiguous().view(SAME_SIZE_INTEGERS[tensor.element_size()])
            sums = [rows.sum(-1, dtype=torch.int64).cpu() for rows in bits.split(4096)]
            digest.update(name.encode() + torch.cat(sums).numpy().tobytes())
        for name, module in self.model.named_modules():
            # No tensor shows which of PEFT's adapters are in use, or how they are scaled.
            if isinstance(getattr(module, "disable_adapters", None), bool):
                state = [getattr(module, setting, None) for setting in ADAPTER_SETTINGS]
                digest.update(json.dumps([name, state], default=str).encode())
        return int.from_bytes(digest.digest()[:8])

    def run(self, sequences_json: str) -> tuple[list[list[bytes]], int]:
        sequences = json.loads(sequences_json)
        network = self.network
        needs_whole_model = sequences[0]["reads"][0]["reduction"] == "head" and not network.has_score_head
        is_alone = network.runs_texts_alone or (needs_whole_model and not network.is_encoder)
        if network.is_encoder or is_alone:
            rows = separate_rows([sequence["tokens"] for sequence in sequences])
        else:
            read_ends = [max(read["positions"]["end"] for read in sequence["reads"]) for sequence in sequences]
            texts = [sequence["tokens"][:end] for sequence, end in zip(sequences, read_ends, strict=True)]
            rows = shared_rows(texts, network.sharing, network.hidden, network.skips_masked)
        most_tokens = 0 if is_alone else BATCH_TOKENS.get(self.model.device.type, ACCELERATOR_BATCH_TOKENS)

        readings: dict[int, list[Any]] = {}
        with self.running():
            for batch in batches(rows, most_tokens):
                network.reset_rope()
                readings |= self.read_batch(batch, sequences)
        # Only now does it wait for the device.
        values = [[own.cpu().double().numpy().tobytes() for own in readings[index]] for index in range(len(sequences))]
        return values, sum(len(row.tokens) for row in rows)

    def read_batch(self, batch: list[Row], sequences: list[dict[str, Any]]) -> dict[int, list[Any]]:
        network = self.network
        texts = [(place, index, path) for place, row in enumerate(batch) for index, path in row.paths.items()]
        reads = [read for _, index, _ in texts for read in sequences[index]["reads"]]
        token_types = [sequences[index]["token_types"] for _, index, _ in texts] if network.is_encoder else None
        own_logits = output = None
        by_own_forward = [read["reduction"] == "head" and not network.has_score_head for read in reads]
        if any(by_own_forward):
            own_logits = self.own_logits(batch, token_types, list(compress(reads, by_own_forward)))
        if not all(by_own_forward):
            output = network.forward(batch, token_types, any(read["depth"] is not None for read in reads))

        readings: dict[int, list[Any]] = {}
        for place, index, path in texts:
            sequence = sequences[index]
            distributions = Distributions(network, sequence)
            readings[index] = []
            for read in sequence["reads"]:
                if read["reduction"] == "head" and own_logits is not None:
                    readings[index].append(own_logits[place])
                    continue
                nodes = path[read["positions"]["start"] : read["positions"]["end"]]
                readings[index].append(self.reduce(read, self.states(output, read, place, nodes), distributions))
        return readings

    def own_logits(self, batch: list[Row], token_types: list[list[int]] | None, reads: list[dict[str, Any]]) -> Any:
        """Those of a head that only the model's own forward pass reaches. A decoder's batch has one text."""
        network = self.network
        if any(read["depth"] not in (None, network.layers) for read in reads):
            raise ValueError("the model's head is not a module named `score`, so its inner layers cannot be scored")
        inputs = network.inputs(batch, token_types)
        tokens = batch[0].tokens
        ends_with_pad = tokens[-1] == getattr(network.config, "pad_token_id", None)
        if not network.is_encoder and ends_with_pad and reads[0]["positions"]["end"] == len(tokens):
            return network.logits_at_the_end(**inputs)
        return network.run_model(**inputs).logits

    def states(self, output: Any, read: dict[str, Any], place: int, nodes: list[int]) -> Any:
        if read["depth"] in (None, self.network.layers):
            return output.last_hidden_state[place, nodes]
        layer = output.hidden_states[read["depth"]]
        if layer.shape != output.last_hidden_state.shape:
            raise ValueError("the model's inner states do not have the shape of its last ones")
        states = layer[place, nodes]
        return self.network.final_norm(states) if read["is_normed"] else states

    def reduce(self, read: dict[str, Any], states: Any, distributions: Distributions) -> Any:
        match read["reduction"]:
            case "sum":
                # Apple's GPUs have no f64.
                return states.sum(0, dtype=torch.float32 if states.is_mps else torch.float64)
            case "each":
                return states
            case "head":
                return self.model.score(states)
            case _:
                return distributions.take(read, states)
