//! gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped activation.

use tokenmill_kernels::Activation;

use super::blocks::{Blocks, ExpertKeys, Family};
use crate::config::{Config, Result};
use crate::spec::{ExpertLayout, ExpertStorage, ExpertsSpec, ModelSpec};

pub(super) const FAMILY: Family = Family {
    model_type: "gpt_oss",
    class: "GptOss",
    defaults: r#"{
        "attention_bias": true, "head_dim": 64, "max_position_embeddings": 131072, "num_experts_per_tok": 4,
        "num_key_value_heads": 8, "num_local_experts": 128, "rms_norm_eps": 1e-5, "rope_parameters": {"rope_type":
        "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}, "rope_theta": 150000,
        "sliding_window": 128, "swiglu_alpha": 1.702, "swiglu_limit": 7
    }"#,
    spec,
};

const LAYOUTS: &[ExpertLayout] = &[ExpertLayout {
    router: "mlp.router",
    storage: ExpertStorage::Interleaved { gate_up: "mlp.experts.gate_up_proj", down: "mlp.experts.down_proj" },
}];

fn spec(config: &Config) -> Result<ModelSpec> {
    let config = &config.with_aliases(&[("num_local_experts", "num_experts")]);
    let blocks = Blocks::with_rms_norm(config)?;
    let activation =
        Activation::ClampedSwiglu { alpha: config.require("swiglu_alpha")?, limit: config.require("swiglu_limit")? };
    blocks.model(|index| {
        let mut attention = blocks.attention(config.flag("attention_bias")?)?;
        attention.sinks = Some("self_attn.sinks");
        attention.scores.window = blocks.window(index, index % 2 == 0)?;
        let experts = ExpertsSpec { has_bias: true, ..blocks.experts(ExpertKeys::MIXTRAL, activation, LAYOUTS)? };
        Ok(blocks.pre_norm_layer(attention, experts))
    })
}
