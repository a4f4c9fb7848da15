"""Random checkpoints and a small tokenizer, made with no network."""

import copy
import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers
from peer import conversational
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS

PAIRS = Path(__file__).parent.parent / "examples" / "pairs.jsonl"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 704

# Sizes are no multiples of a tile, and windows and caps are small enough to matter.
SMALL = {"hidden_size": 72, "intermediate_size": 104, "num_hidden_layers": 3, "num_attention_heads": 6}
GROUPED = SMALL | {"num_key_value_heads": 2}
SCALED_ROPE = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 32}
WINDOWS = GROUPED | {"num_hidden_layers": 4, "head_dim": 16, "sliding_window": 21}
WINDOWS |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
# The tests' texts lie on both sides of this length.
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2], "long_factor": [1.5, 3.0, 9.0]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
HYBRID = GROUPED | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HYBRID |= {"linear_key_head_dim": 12, "linear_value_head_dim": 20}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
SHARED_EXPERT = HYBRID | EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 40}
ARCHITECTURES = {
    "llama": GROUPED | {"rope_parameters": SCALED_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "mistral": GROUPED | {"head_dim": 32, "sliding_window": 21},
    "qwen2": GROUPED | {"tie_word_embeddings": True},
    "qwen3": GROUPED | {"head_dim": 32},
    "gemma2": GROUPED
    | {"head_dim": 32, "sliding_window": 21, "query_pre_attn_scalar": 20}
    | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "olmo": SMALL | {"clip_qkv": 1.2},
    "olmo2": GROUPED | {"attention_bias": True},
    "granite": GROUPED
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2.0}
    | {"attention_bias": True, "mlp_bias": True},
    "gpt_neox": SMALL | {"rotary_pct": 0.5},
    "gpt2": {"n_embd": 72, "n_layer": 3, "n_head": 6, "n_inner": 104, "scale_attn_by_inverse_layer_idx": True},
    "ministral": WINDOWS | {"rope_parameters": YARN | {"beta_fast": 4.0, "attention_factor": 1.3}},
    "ministral3": GROUPED
    | {"head_dim": 16, "rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
    "olmo3": WINDOWS | {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_theta": 300.0}}},
    "phi3": GROUPED
    | {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 200, "rope_parameters": LONG_ROPE},
    "smollm3": GROUPED | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 21},
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 20, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text": WINDOWS
    | {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCABULARY, "use_double_wide_mlp": True}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
    | {"final_logit_softcapping": 4.0},
    "mixtral": GROUPED | {"num_local_experts": 3, "sliding_window": 21},
    "qwen3_moe": GROUPED | EXPERTS | {"num_experts": 5, "mlp_only_layers": [1]},
    "granitemoe": GROUPED | {"num_local_experts": 3, "residual_multiplier": 0.4, "logits_scaling": 2.0},
    "glm4_moe": GROUPED
    | EXPERTS
    | {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2}
    | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    "gpt_oss": WINDOWS | {"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 0.9},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": SHARED_EXPERT,
    "qwen3_next": SHARED_EXPERT | {"mlp_only_layers": [0], "norm_topk_prob": False, "linear_conv_kernel_dim": 3},
}
# Each job on each architecture for which transformers has a class to compare with.
CASES = [
    (architecture, job)
    for architecture in ARCHITECTURES
    for job in ("similarity", "embed", "score", "logprobs")
    if job != "score" or architecture in CLASSIFIERS
]
DISTANCES = {"relative_attention": True, "pos_att_type": "p2c|c2p", "max_relative_positions": 40}
ENCODERS = {
    "bert": SMALL,
    "roberta": SMALL | {"type_vocab_size": 1, "pad_token_id": 1},
    "xlm-roberta": SMALL | {"hidden_act": "relu"},
    "distilbert": {"dim": 72, "hidden_dim": 104, "n_layers": 3, "n_heads": 6},
    "modernbert": SMALL | {"local_attention": 20, "classifier_pooling": "mean", "cls_token_id": 2, "sep_token_id": 3},
    "deberta-v2": SMALL
    | DISTANCES
    | {"position_buckets": 16, "share_att_key": True, "norm_rel_ebd": "layer_norm", "position_biased_input": False},
}
FULL_SIZES = {
    "llama-3-8b": {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "head_dim": 128}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "norm_topk_prob": True}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "qwen3.5-9b": {"model_type": "qwen3_5_text", "num_hidden_layers": 32, "hidden_size": 4096}
    | {"intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4},
}


def example_pairs():
    return [json.loads(line) for line in PAIRS.read_text().splitlines()]


def example_texts():
    return [pair[key] for pair in example_pairs() for key in ("prompt", "chosen", "rejected")]


def random_pairs(count, prompt_words, response_words):
    generator = random.Random(0)
    words = " ".join(example_texts()).split()

    def text(most):
        return " ".join(generator.choices(words, k=generator.randint(most // 3, most)))

    sizes = {"prompt": prompt_words, "chosen": response_words, "rejected": response_words}
    return [conversational({name: text(most) for name, most in sizes.items()}) for _ in range(count)]


def chat_tokenizer():
    """Byte-level, with ChatML, and with EOS for its pad token."""
    core = tokenizers.ByteLevelBPETokenizer()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    core.train_from_iterator(example_texts(), VOCABULARY - 8, special_tokens=specials, show_progress=False)
    core = tokenizers.Tokenizer.from_str(core.to_str())
    named = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return transformers.TokenizersBackend(tokenizer_object=core, chat_template=CHATML, **named)


def word_piece_tokenizer():
    core = tokenizers.BertWordPieceTokenizer()
    core.train_from_iterator(example_texts(), VOCABULARY, min_frequency=1, show_progress=False)
    return transformers.BertTokenizer(vocab=core.get_vocab())


def small_encoder(architecture, **settings):
    """A classifier with two labels, for texts of up to 96 tokens."""
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 96, "pad_token_id": 0}
    settings = sizes | {"id2label": {0: "poor", 1: "fine/good"}} | ENCODERS[architecture] | settings
    config = transformers.AutoConfig.for_model(architecture, **settings)
    return shaken(transformers.AutoModelForSequenceClassification, config)


def small(architecture, loader=transformers.AutoModelForCausalLM, **settings):
    return shaken(loader, small_config(architecture, **settings))


def small_config(architecture, **settings):
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    settings = tokens | {"max_position_embeddings": 2048} | ARCHITECTURES[architecture] | settings
    # A config class writes into the dictionaries that it is given.
    return transformers.AutoConfig.for_model(architecture, **copy.deepcopy(settings))


def shaken(loader, config):
    torch.manual_seed(0)
    model = loader.from_config(config)
    # Norms start at one and biases at zero, where a fault in them would not show.
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer += 0.1 * torch.randn_like(buffer)
    return model.eval()


def full_size(shape, layers=None, device="cpu"):
    """A real model's layers, or as many as are asked for, under a small vocabulary."""
    depth = {"num_hidden_layers": layers} if layers else {}
    config = transformers.AutoConfig.for_model(**FULL_SIZES[shape] | depth, vocab_size=VOCABULARY)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def save(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    (tokenizer or chat_tokenizer()).save_pretrained(folder)
    return str(folder)
