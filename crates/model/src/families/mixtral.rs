//! Mixtral: Mistral with a mixture of experts in each layer.

use super::blocks::{Blocks, ExpertKeys, Family, JOINED_EXPERTS};
use crate::config::{Config, Result};
use crate::spec::{ExpertLayout, ExpertStorage, ModelSpec};

pub(super) const FAMILY: Family = Family {
    model_type: "mixtral",
    class: "Mixtral",
    defaults: r#"{
        "hidden_act": "silu", "max_position_embeddings": 131072, "num_experts_per_tok": 2, "num_key_value_heads": 8,
        "num_local_experts": 8, "rms_norm_eps": 1e-5, "rope_theta": 1000000
    }"#,
    spec,
};

const LAYOUTS: &[ExpertLayout] = &[
    ExpertLayout {
        router: "block_sparse_moe.gate",
        storage: ExpertStorage::Separate {
            gate: "block_sparse_moe.experts.{}.w1",
            up: "block_sparse_moe.experts.{}.w3",
            down: "block_sparse_moe.experts.{}.w2",
        },
    },
    JOINED_EXPERTS,
];

fn spec(config: &Config) -> Result<ModelSpec> {
    let config = &config.with_aliases(&[("num_local_experts", "num_experts")]);
    let blocks = Blocks::with_rms_norm(config)?;
    blocks.model(|_| {
        let mut attention = blocks.attention(false)?;
        attention.scores.window = blocks.window_if(true)?;
        let experts = blocks.experts(ExpertKeys::MIXTRAL, blocks.activation("hidden_act")?, LAYOUTS)?;
        Ok(blocks.pre_norm_layer(attention, experts))
    })
}
