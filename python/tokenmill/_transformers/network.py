"""One transformers model, seen as a body that gives states and heads that read them."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from tokenmill._transformers.mask import StripedMask, tree_mask
from tokenmill._transformers.packing import Row, SharingLimits, separate_rows, shared_rows

FINAL_NORMS = ("norm", "final_layer_norm", "ln_f", "final_layernorm", "norm_f", "final_norm")
WINDOWS = ("sliding_window", "attention_chunk_size")
# With these, the frequencies depend on the longest text of a batch.
ROPES_BY_LENGTH = ("longrope", "dynamic")
# Some configs refuse `None` for a token.
NO_TOKEN = -1


def least_limit(settings: Iterable[Any]) -> int:
    return min((size for size in settings if isinstance(size, int) and size > 0), default=sys.maxsize)


class Network:
    """What it cannot read from the config, it finds out by running a few tokens."""

    def __init__(self, model: Any) -> None:
        if model.config.is_encoder_decoder:
            raise ValueError("an encoder-decoder model is not supported")
        if getattr(model.config, "attention_type", None) == "block_sparse":
            raise ValueError("`attention_type` is `block_sparse`, which any short text would turn off for good")
        self.model = model
        # Llama 4's language model names a base that it does not have.
        is_its_own_base = model.base_model is model and hasattr(model, "lm_head")
        self.body = getattr(model, "model", model) if is_its_own_base else model.base_model
        self.config = model.config.get_text_config()
        self.vocabulary: int = len(model.get_input_embeddings().weight)
        self.takes_types = "token_type_ids" in inspect.signature(self.body.forward).parameters
        rope = str(getattr(self.config, "rope_parameters", ""))
        self.runs_texts_alone = any(kind in rope for kind in ROPES_BY_LENGTH)
        self.has_dynamic_rope = "dynamic" in rope
        self.is_classifier = "SequenceClassification" in type(model).__name__
        # Any other head is reached only through the model's own forward pass, which reads whole texts.
        self.has_score_head = hasattr(model, "score")
        self.no_cache = {"use_cache": False} if hasattr(self.config, "use_cache") else {}
        self.is_encoder = False
        self.skips_masked = False

        tokens = [(7 + 5 * index) % self.vocabulary for index in range(20)]
        self.trial = [tokens[:12], tokens[:6] + tokens[12:]]
        output = self.forward(separate_rows(self.trial), with_layers=True)
        states = output.last_hidden_state
        self.hidden: int = states.shape[-1]
        self.layers: int = len(output.hidden_states) - 1
        self.is_encoder = self.sees_later_tokens(states[0, :6], states[1, :6])
        if self.is_encoder and self.sees_padding():
            self.runs_texts_alone = True
        self.sharing = SharingLimits(depth=0)
        if not self.is_encoder and not self.runs_texts_alone and self.takes_a_mask(states):
            self.sharing = SharingLimits(
                # A mask of ours takes the place of the window's.
                depth=least_limit(getattr(self.config, key, None) for key in WINDOWS),
                # GPT-Neo counts these along the row, whatever the positions.
                length=least_limit([self.hard_limit(), getattr(self.config, "window_size", None)]),
            )
        self.has_plain_logits = False

    def agrees(self, found: Any, expected: Any) -> bool:
        tolerance = 1e-4 if self.model.dtype == torch.float32 else 4e-2
        errors = (found - expected).float().norm(dim=-1)
        return bool((errors <= tolerance * expected.float().norm(dim=-1)).all())

    def sees_later_tokens(self, states: Any, others: Any) -> bool:
        """The states are those of one opening, in two texts."""
        if self.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
            return not torch.allclose(states, others, rtol=1e-4, atol=1e-6)
        # A mixture of experts rounds differently beside other tokens, and may then even choose other experts.
        return not any(self.agrees(state, other) for state, other in zip(states, others, strict=True))

    def sees_padding(self) -> bool:
        """Some encoders also mix their tokens where no mask applies. XLNet's head reads the end of a padded row."""
        shorter, _ = rows = separate_rows(self.trial)
        alone = self.forward([shorter]).last_hidden_state[0]
        if not self.agrees(self.forward(rows).last_hidden_state[0, : len(alone)], alone):
            return True
        if not self.is_classifier:
            return False
        padded, alone = (self.run_model(**self.inputs(batch)).logits[0] for batch in (rows, [shorter]))
        return not self.agrees(padded, alone)

    def takes_a_mask(self, expected: Any) -> bool:
        """Whether two texts in one row give the states that they have apart."""
        (row,) = shared_rows(self.trial, SharingLimits(), sys.maxsize)
        inputs = self.inputs([row])
        try:
            states = self.run_body(inputs).last_hidden_state[0]
        except Exception:
            return False
        mask = inputs["attention_mask"]
        self.skips_masked = isinstance(mask, StripedMask) and mask.has_been_cut
        return all(self.agrees(states[path], expected[index, : len(path)]) for index, path in row.paths.items())

    def inputs(self, rows: list[Row], token_types: list[list[int]] | None = None) -> dict[str, Any]:
        width = max(len(row.tokens) for row in rows)

        def padded(lists: list[list[int]], value: int = 0) -> Any:
            return torch.tensor([own + [value] * (width - len(own)) for own in lists], device=self.model.device)

        inputs = {"input_ids": padded([row.tokens for row in rows])}
        if self.is_encoder:
            inputs["attention_mask"] = padded([[1] * len(row.tokens) for row in rows])
            # A model with one type, or none, takes zeros for every token.
            if token_types and self.takes_types and getattr(self.config, "type_vocab_size", 0) > 1:
                inputs["token_type_ids"] = padded(token_types)
        elif rows[0].has_branches:
            inputs["attention_mask"] = tree_mask(padded([row.ends for row in rows], width), self.model.dtype)
            inputs["position_ids"] = padded([row.positions for row in rows])
        # Else padding comes last and is seen by nothing, so the fastest attention needs no mask.
        return inputs

    def forward(self, rows: list[Row], token_types: list[list[int]] | None = None, with_layers: bool = False) -> Any:
        return self.run_body(self.inputs(rows, token_types), with_layers)

    def run_body(self, inputs: dict[str, Any], with_layers: bool = False) -> Any:
        return self.body(**inputs, **self.no_cache, output_hidden_states=with_layers)

    def reset_rope(self) -> None:
        """Dynamic scaling keeps the frequencies of the longest text so far, until it meets a short one."""
        if self.has_dynamic_rope:
            self.forward(separate_rows(self.trial[:1]))

    def run_model(self, **inputs: Any) -> Any:
        """The class's own forward pass. A trainer may have wrapped the model's in autocast, but not the body's."""
        return type(self.model).forward(self.model, **inputs, **({} if self.is_encoder else self.no_cache))

    def logits_at_the_end(self, **inputs: Any) -> Any:
        """Hides the pad token from a decoder's classifier, which then reads its text's very last token."""
        pad_token = self.config.pad_token_id
        self.config.pad_token_id = NO_TOKEN
        try:
            return self.run_model(**inputs).logits
        finally:
            self.config.pad_token_id = pad_token

    def final_norm(self, states: Any) -> Any:
        for name in FINAL_NORMS:
            if (norm := getattr(self.model.get_decoder(), name, None)) is not None:
                return norm(states)
        raise ValueError("the model's final norm was not found, so its inner layers cannot be scored")

    def prepare_lm_head(self) -> None:
        """Makes sure that logits can be had from states, a part of them at a time."""
        head = self.model.get_output_embeddings()
        if head is None:
            raise ValueError(f"{type(self.model).__name__} has no LM head")
        rows = separate_rows(self.trial[:1])
        expected = self.run_model(**self.inputs(rows)).logits[0]
        states = self.forward(rows).last_hidden_state[0]
        # A cap bends only large logits, which these may not be.
        self.has_plain_logits = torch.equal(head(64 * states), self.logits_by_model(64 * states))
        if not self.agrees(self.logits(states), expected):
            raise ValueError("the model's logits do not follow from its last hidden states")

    def logits(self, states: Any) -> Any:
        return self.model.get_output_embeddings()(states) if self.has_plain_logits else self.logits_by_model(states)

    def logits_by_model(self, states: Any) -> Any:
        """The model runs one token, and these states are put in its place. So its own scales and caps apply."""

        def replace(_module: Any, _inputs: Any, output: Any) -> None:
            output.last_hidden_state = states[None]

        decoder = self.model.get_decoder()
        with (self.body if decoder is self.model else decoder).register_forward_hook(replace):
            return self.run_model(input_ids=torch.ones(1, 1, dtype=torch.long, device=self.model.device)).logits[0]

    def hard_limit(self) -> int | None:
        """The longest text that a table of learned positions has rows for."""
        is_multimodal = self.config is not self.model.config
        for name, module in (self.model.get_decoder() if is_multimodal else self.body).named_modules():
            if isinstance(module, torch.nn.Embedding) and ("position" in name or name.endswith("wpe")):
                unused_rows = getattr(module, "offset", 0) if module.padding_idx is None else module.padding_idx + 1
                return int(module.num_embeddings - unused_rows)
        return None
