//! GPT-NeoX and Pythia: parallel sublayers, RoPE on part of each head, and an MLP with no gate.

use super::blocks::{Blocks, Family};
use crate::config::{Config, Result};
use crate::spec::{AttentionSpec, LayerSpec, LinearSpec, MlpSpec, ModelSpec, NormKind, Printing};

pub(super) const FAMILY: Family = Family {
    model_type: "gpt_neox",
    class: "GPTNeoX",
    defaults: r#"{
        "attention_bias": true, "hidden_act": "gelu", "layer_norm_eps": 1e-5, "max_position_embeddings": 2048,
        "partial_rotary_factor": 0.25, "use_parallel_residual": true
    }"#,
    spec,
};

fn spec(config: &Config) -> Result<ModelSpec> {
    // transformers takes it for RoPE alone, which then turns another share of each head.
    let head_dim = config.size("hidden_size")? / config.size("num_attention_heads")?;
    if config.get("head_dim")?.is_some_and(|stated: usize| stated != head_dim) {
        return Err("`head_dim` is not `hidden_size` / `num_attention_heads`, which is not supported".into());
    }
    let config = &config
        .without(&["num_key_value_heads", "rope_theta", "partial_rotary_factor"])
        .with_aliases(&[("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")]);
    let blocks = Blocks::new(config, NormKind::Layer, config.require("layer_norm_eps")?)?;
    let intermediate = config.size("intermediate_size")?;
    let mut model = blocks.model(|_| {
        let mlp = MlpSpec {
            gate: None,
            up: LinearSpec::new("mlp.dense_h_to_4h", intermediate, blocks.hidden, true),
            down: LinearSpec::new("mlp.dense_4h_to_h", blocks.hidden, intermediate, true),
            activation: blocks.activation("hidden_act")?,
        };
        let layer = blocks.pre_norm_layer(attention(config, &blocks)?, mlp);
        Ok(LayerSpec { is_parallel: config.flag("use_parallel_residual")?, ..layer })
    })?;
    model.embedding.name = "embed_in";
    model.final_norm = Some(blocks.norm("final_layer_norm"));
    model.printing = Printing { lists_norms_first: true, ..Printing::default() };
    Ok(model)
}

fn attention(config: &Config, blocks: &Blocks) -> Result<AttentionSpec> {
    let has_bias = config.flag("attention_bias")?;
    let attention = blocks.attention_with_partial_rope(has_bias)?;
    let width = attention.query.outputs;
    // One module holds each head's query, key and value in turn.
    let joined = LinearSpec::new("attention.query_key_value", 3 * width, blocks.hidden, has_bias);
    let [query, key, value] = joined.split(attention.heads, [attention.head_dim; 3]);
    let output = LinearSpec::new("attention.dense", blocks.hidden, width, has_bias);
    Ok(AttentionSpec { query, key, value, output, ..attention })
}
