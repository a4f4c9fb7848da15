//! DistilBERT: BERT with no token types, under other names.

use super::bert::{self, Names};
use super::blocks::Family;
use crate::config::{Config, Result};
use crate::spec::{Bias, HeadActivation, HeadStep, ModelSpec};

pub(super) const FAMILY: Family = Family {
    model_type: "distilbert",
    class: "DistilBert",
    defaults: r#"{
        "hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512, "pad_token_id": 0,
        "type_vocab_size": 0
    }"#,
    spec,
};

const ALIASES: [(&str, &str); 5] = [
    ("hidden_size", "dim"),
    ("intermediate_size", "hidden_dim"),
    ("num_attention_heads", "n_heads"),
    ("num_hidden_layers", "n_layers"),
    ("hidden_act", "activation"),
];

const NAMES: Names = Names {
    layers: "transformer.layer",
    attention: ["attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"],
    attention_norm: "sa_layer_norm",
    mlp: ["ffn.lin1", "ffn.lin2"],
    mlp_norm: "output_layer_norm",
};

fn spec(config: &Config) -> Result<ModelSpec> {
    let config = config
        .without(&["hidden_act", "intermediate_size", "layer_norm_eps", "type_vocab_size"])
        .with_aliases(&ALIASES);
    let classifier = vec![
        HeadStep::Dense("pre_classifier", Bias::Present),
        HeadStep::Activation(HeadActivation::Relu),
        HeadStep::Dense("classifier", Bias::Present),
    ];
    let other_modules = vec!["vocab_transform", "vocab_layer_norm", "vocab_projector"];
    Ok(ModelSpec { other_modules, ..bert::encoder(&config, NAMES, classifier)? })
}
