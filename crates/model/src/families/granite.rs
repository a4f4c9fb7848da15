//! Granite: Llama with multipliers on the embeddings, the attention scores, each sublayer's output and the logits.

use super::blocks::{Blocks, ExpertKeys, Family};
use crate::config::{Config, Result};
use crate::spec::{ExpertLayout, ExpertStorage, FeedForward, ModelSpec};

const DEFAULTS: &str = r#"{
    "attention_multiplier": 1, "embedding_multiplier": 1, "hidden_act": "silu", "logits_scaling": 1,
    "max_position_embeddings": 2048, "num_experts_per_tok": 2, "num_local_experts": 8, "residual_multiplier": 1,
    "rms_norm_eps": 1e-6
}"#;

pub(super) const FAMILY: Family = Family { model_type: "granite", class: "Granite", defaults: DEFAULTS, spec: dense };
pub(super) const MOE_FAMILY: Family =
    Family { model_type: "granitemoe", class: "GraniteMoe", defaults: DEFAULTS, spec: mixture };

const LAYOUTS: &[ExpertLayout] = &[
    ExpertLayout {
        router: "block_sparse_moe.router.layer",
        storage: ExpertStorage::Stacked {
            gate_up: "block_sparse_moe.input_linear.weight",
            down: "block_sparse_moe.output_linear.weight",
        },
    },
    ExpertLayout {
        router: "block_sparse_moe.router",
        storage: ExpertStorage::Stacked {
            gate_up: "block_sparse_moe.experts.gate_up_proj",
            down: "block_sparse_moe.experts.down_proj",
        },
    },
];

fn dense(config: &Config) -> Result<ModelSpec> {
    let blocks = Blocks::with_rms_norm(config)?;
    spec(config, &blocks, blocks.gated_mlp("hidden_act", config.flag("mlp_bias")?)?.into())
}

fn mixture(config: &Config) -> Result<ModelSpec> {
    let blocks = Blocks::with_rms_norm(config)?;
    spec(config, &blocks, blocks.experts(ExpertKeys::MIXTRAL, blocks.activation("hidden_act")?, LAYOUTS)?.into())
}

fn spec(config: &Config, blocks: &Blocks, feed_forward: FeedForward) -> Result<ModelSpec> {
    let residual_scale = config.require("residual_multiplier")?;
    let mut model = blocks.model(|_| {
        let mut attention = blocks.attention(config.flag("attention_bias")?)?;
        attention.scores.scale = config.positive("attention_multiplier")?;
        let mut layer = blocks.pre_norm_layer(attention, feed_forward.clone());
        layer.mixer.residual_scale = residual_scale;
        layer.feed_forward[0].residual_scale = residual_scale;
        Ok(layer)
    })?;
    model.embedding.scale = config.require("embedding_multiplier")?;
    model.logits.scale = config.positive("logits_scaling")?.recip();
    Ok(model)
}
