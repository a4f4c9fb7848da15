//! GLM-4.5 and later: sigmoid routing within groups of experts, beside a shared expert.

use tokenmill_kernels::{RouterScores, Routing};

use super::blocks::{Blocks, EXPERT_LAYOUTS, ExpertKeys, Family};
use crate::config::{Config, Result};
use crate::spec::{ExpertsSpec, ModelSpec};

pub(super) const FAMILY: Family = Family {
    model_type: "glm4_moe",
    class: "Glm4Moe",
    defaults: r#"{
        "first_k_dense_replace": 1, "hidden_act": "silu", "max_position_embeddings": 131072,
        "moe_intermediate_size": 1408, "n_group": 1, "n_routed_experts": 128, "n_shared_experts": 1,
        "norm_topk_prob": true, "num_experts_per_tok": 8, "num_key_value_heads": 8, "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5, "routed_scaling_factor": 1, "topk_group": 1
    }"#,
    spec,
};

fn spec(config: &Config) -> Result<ModelSpec> {
    let config = &config.with_aliases(&[("n_routed_experts", "num_local_experts")]);
    let blocks = Blocks::with_rms_norm(config)?;
    blocks.model(|index| {
        let mut attention = blocks.attention_with_partial_rope(config.flag("attention_bias")?)?;
        attention.output.has_bias = false;
        if config.flag("use_qk_norm")? {
            blocks.add_head_norms(&mut attention);
        }
        if index < config.require("first_k_dense_replace")? {
            return Ok(blocks.pre_norm_layer(attention, blocks.gated_mlp("hidden_act", false)?));
        }
        let experts = experts(config, &blocks)?;
        let shared_width = experts.intermediate * config.size("n_shared_experts")?;
        let mut layer = blocks.pre_norm_layer(attention, experts);
        layer.feed_forward[0].residual_scale = config.require("routed_scaling_factor")?;
        let shared = blocks.gated_mlp_in("mlp.shared_experts", shared_width, "hidden_act", false)?;
        layer.feed_forward.push(blocks.pre_norm_branch(shared));
        Ok(layer)
    })
}

fn experts(config: &Config, blocks: &Blocks) -> Result<ExpertsSpec> {
    let keys = ExpertKeys { count: "n_routed_experts", ..ExpertKeys::QWEN };
    let experts = blocks.experts(keys, blocks.activation("hidden_act")?, EXPERT_LAYOUTS)?;
    let top_k = experts.routing.top_k;
    let groups = config.size("n_group")?;
    let top_groups = config.size("topk_group")?;
    if !experts.count.is_multiple_of(groups) || top_groups > groups || top_k > experts.count / groups * top_groups {
        return Err(format!(
            "`n_group` ({groups}) and `topk_group` ({top_groups}) do not fit a choice of {top_k} of {} experts",
            experts.count
        ));
    }
    let normalizes = config.flag("norm_topk_prob")?;
    let routing = Routing { top_k, scores: RouterScores::Sigmoid, normalizes, groups, top_groups };
    Ok(ExpertsSpec { routing, choice_bias: Some("mlp.gate.e_score_correction_bias"), ..experts })
}
