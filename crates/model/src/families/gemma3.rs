//! Gemma 3: Gemma 2 with norms on queries and keys in place of their soft cap, and a RoPE for each kind of layer.

use super::blocks::{Blocks, Family};
use crate::config::{Config, Result};
use crate::rope::RopeParameters;
use crate::spec::{ModelSpec, NormKind};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma3_text",
    class: "Gemma3",
    defaults: r#"{
        "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "hidden_size": 2304, "intermediate_size": 9216,
        "max_position_embeddings": 131072, "num_attention_heads": 8, "num_hidden_layers": 26,
        "num_key_value_heads": 4, "pad_token_id": 0, "query_pre_attn_scalar": 256, "rms_norm_eps": 1e-6,
        "rope_local_base_freq": 10000, "rope_theta": 1000000, "sliding_window": 4096, "sliding_window_pattern": 6,
        "tie_word_embeddings": true, "vocab_size": 262208
    }"#,
    spec,
};

fn spec(config: &Config) -> Result<ModelSpec> {
    let blocks = Blocks::new(config, NormKind::RmsPlusOne, config.require("rms_norm_eps")?)?;
    let mut model = blocks.model(|index| {
        let slides = blocks.slides(index, (index + 1) % config.size("sliding_window_pattern")? != 0)?;
        let theta = config.require(if slides { "rope_local_base_freq" } else { "rope_theta" })?;
        let mut attention = blocks.attention_without_rope(config.flag("attention_bias")?)?;
        blocks.add_head_norms(&mut attention);
        attention.rope = Some(RopeParameters::of_layer(config, slides, theta)?.whole(attention.head_dim)?);
        // transformers reads `attn_logit_softcapping`, and never applies it.
        attention.scores.scale = config.positive("query_pre_attn_scalar")?.sqrt().recip();
        attention.scores.window = blocks.window_if(slides)?;
        Ok(blocks.sandwich_layer(attention, blocks.gated_mlp("hidden_activation", false)?))
    })?;
    model.embedding.scale = (model.hidden as f32).sqrt();
    model.logits.soft_cap = config.soft_cap("final_logit_softcapping")?;
    model.printing.embedding_prefix = "Gemma3TextScaledWord";
    Ok(model)
}
