//! What transformers' tokenizer classes have where a checkpoint's files are silent.

type Tokens = &'static [(&'static str, &'static str)];

const END_OF_TEXT: &str = "<|endoftext|>";

/// Classes without their `Tokenizer` or `TokenizerFast`, the `model_type`s that imply them, and their tokens.
#[rustfmt::skip]
const CLASSES: &[(&[&str], &[&str], Tokens)] = &[
    (&["GPT2"], &["gpt2"], &[("bos", END_OF_TEXT), ("eos", END_OF_TEXT), ("unk", END_OF_TEXT)]),
    (&["GPTNeoX"], &["gpt_neox", "olmo"], &[("bos", END_OF_TEXT), ("eos", END_OF_TEXT), ("unk", END_OF_TEXT), ("pad", "<|padding|>")]),
    (&["Llama", "CodeLlama"], &[], &[("bos", "<s>"), ("eos", "</s>"), ("unk", "<unk>")]),
    (&["Qwen2", "Qwen3_5"], &["qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5"], &[("eos", END_OF_TEXT), ("unk", END_OF_TEXT), ("pad", END_OF_TEXT)]),
    (&["Gemma"], &["gemma", "gemma2", "gemma3", "gemma3_text"], &[("bos", "<bos>"), ("eos", "<eos>"), ("unk", "<unk>"), ("pad", "<pad>"), ("mask", "<mask>")]),
    (&["Cohere"], &["cohere", "cohere2"], &[("bos", "<BOS_TOKEN>"), ("eos", "<|END_OF_TURN_TOKEN|>"), ("unk", "<UNK>"), ("pad", "<PAD>"), ("cls", "<CLS>"), ("sep", "<SEP>"), ("mask", "<MASK_TOKEN>")]),
    (&["T5"], &["t5"], &[("eos", "</s>"), ("unk", "<unk>"), ("pad", "<pad>")]),
    (&["Bert", "DistilBert"], &["bert", "distilbert"], &[("unk", "[UNK]"), ("pad", "[PAD]"), ("cls", "[CLS]"), ("sep", "[SEP]"), ("mask", "[MASK]")]),
    (&["Deberta", "DebertaV2"], &["deberta", "deberta-v2"], &[("bos", "[CLS]"), ("eos", "[SEP]"), ("unk", "[UNK]"), ("pad", "[PAD]"), ("cls", "[CLS]"), ("sep", "[SEP]"), ("mask", "[MASK]")]),
    (&["Roberta", "XLMRoberta", "Bart"], &["roberta", "xlm-roberta", "bart"], &[("bos", "<s>"), ("eos", "</s>"), ("unk", "<unk>"), ("pad", "<pad>"), ("cls", "<s>"), ("sep", "</s>"), ("mask", "<mask>")]),
];

/// By name, such as `eos_token`.
pub(super) fn of(class: Option<&str>, model_type: Option<&str>) -> impl Iterator<Item = (String, String)> + use<> {
    let class = class.map(short_name);
    let found = CLASSES.iter().find(|(classes, model_types, _)| match class {
        Some(class) => classes.contains(&class),
        None => model_type.is_some_and(|model_type| model_types.contains(&model_type)),
    });
    found.into_iter().flat_map(|(.., tokens)| *tokens).map(|(name, token)| (format!("{name}_token"), (*token).into()))
}

/// `PreTrainedTokenizerFast` counts as giving them. It did in transformers 4, which alone saves that name.
pub(super) fn gives_token_types(class: Option<&str>) -> bool {
    const WITHOUT: [&str; 6] = ["TokenizersBackend", "DistilBert", "Roberta", "XLMRoberta", "Camembert", "MPNet"];
    class.is_none_or(|class| !WITHOUT.contains(&short_name(class)))
}

fn short_name(class: &str) -> &str {
    class.trim_end_matches("Fast").trim_end_matches("Tokenizer")
}
