//! Qwen3's mixtures of experts.

use super::blocks::{Blocks, EXPERT_LAYOUTS, ExpertKeys, Family};
use crate::config::{Config, Result};
use crate::spec::{ExpertsSpec, ModelSpec};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_moe",
    class: "Qwen3Moe",
    defaults: r#"{
        "decoder_sparse_step": 1, "hidden_act": "silu", "max_position_embeddings": 32768,
        "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "num_key_value_heads": 4,
        "rms_norm_eps": 1e-6, "sliding_window": 4096
    }"#,
    spec,
};

fn spec(config: &Config) -> Result<ModelSpec> {
    let config = &config.with_aliases(&[("num_experts", "num_local_experts")]);
    let blocks = Blocks::with_rms_norm(config)?;
    blocks.model(|index| {
        let mut attention = blocks.attention(config.flag("attention_bias")?)?;
        blocks.add_head_norms(&mut attention);
        attention.scores.window = blocks.window_if(config.flag("use_sliding_window")?)?;
        Ok(if is_sparse(config, index)? {
            blocks.pre_norm_layer(attention, experts(&blocks, config.flag("norm_topk_prob")?)?)
        } else {
            blocks.pre_norm_layer(attention, blocks.gated_mlp("hidden_act", false)?)
        })
    })
}

pub(super) fn is_sparse(config: &Config, layer: usize) -> Result<bool> {
    let dense_layers: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let has_experts = config.require::<usize>("num_experts")? > 0;
    Ok(has_experts && !dense_layers.contains(&layer) && (layer + 1).is_multiple_of(config.size("decoder_sparse_step")?))
}

pub(super) fn experts(blocks: &Blocks, normalizes: bool) -> Result<ExpertsSpec> {
    let mut experts = blocks.experts(ExpertKeys::QWEN, blocks.activation("hidden_act")?, EXPERT_LAYOUTS)?;
    experts.routing.normalizes = normalizes;
    Ok(experts)
}
