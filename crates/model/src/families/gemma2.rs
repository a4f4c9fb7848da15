//! Gemma 2: norms on both sides of each sublayer, soft caps, and a window in every other layer.

use super::blocks::{Blocks, Family};
use crate::config::{Config, Result};
use crate::spec::{ModelSpec, NormKind};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma2",
    class: "Gemma2",
    defaults: r#"{
        "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 8192, "num_key_value_heads": 4,
        "pad_token_id": 0, "query_pre_attn_scalar": 256, "rms_norm_eps": 1e-6, "sliding_window": 4096,
        "tie_word_embeddings": true
    }"#,
    spec,
};

fn spec(config: &Config) -> Result<ModelSpec> {
    let blocks = Blocks::new(config, NormKind::RmsPlusOne, config.require("rms_norm_eps")?)?;
    let mut model = blocks.model(|index| {
        let mut attention = blocks.attention(config.flag("attention_bias")?)?;
        attention.scores.scale = config.positive("query_pre_attn_scalar")?.sqrt().recip();
        attention.scores.soft_cap = config.soft_cap("attn_logit_softcapping")?;
        attention.scores.window = blocks.window(index, index % 2 == 0)?;
        Ok(blocks.sandwich_layer(attention, blocks.gated_mlp("hidden_activation", false)?))
    })?;
    model.embedding.scale = (model.hidden as f32).sqrt();
    model.logits.soft_cap = config.soft_cap("final_logit_softcapping")?;
    model.printing.embedding_prefix = "Gemma2TextScaledWord";
    Ok(model)
}
