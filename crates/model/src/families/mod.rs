//! A file for each `model_type`, which turns its config into a [`ModelSpec`]. None holds any arithmetic.

mod bert;
mod blocks;
mod deberta;
mod distilbert;
mod gemma2;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt2;
mod gpt_neox;
mod gpt_oss;
mod granite;
mod llama;
mod ministral3;
mod mistral;
mod mixtral;
mod modernbert;
mod multimodal;
mod olmo;
mod olmo2;
mod olmo3;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod roberta;
mod smollm3;

use serde_json::Value;

use self::blocks::Family;
use self::multimodal::MULTIMODAL;
use crate::config::{Config, Result};
use crate::spec::ModelSpec;

const FAMILIES: &[Family] = &[
    llama::FAMILY,
    mistral::FAMILY,
    mistral::MINISTRAL_FAMILY,
    ministral3::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    gemma2::FAMILY,
    gemma3::FAMILY,
    gemma4::FAMILY,
    olmo::FAMILY,
    olmo2::FAMILY,
    olmo3::FAMILY,
    phi3::FAMILY,
    smollm3::FAMILY,
    granite::FAMILY,
    gpt_neox::FAMILY,
    gpt2::FAMILY,
    mixtral::FAMILY,
    qwen3_moe::FAMILY,
    granite::MOE_FAMILY,
    glm4_moe::FAMILY,
    gpt_oss::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5_moe::FAMILY,
    qwen3_next::FAMILY,
    bert::FAMILY,
    roberta::FAMILY,
    roberta::XLM_FAMILY,
    distilbert::FAMILY,
    modernbert::FAMILY,
    deberta::FAMILY,
];

/// Settings that would change the values in any family, each with the JSON of a value that is not supported.
const UNSUPPORTED: [(&str, &str); 5] = [
    ("rope_interleaved", "true"),
    ("use_mrope", "true"),
    ("use_bidirectional_attention", "true"),
    ("use_bidirectional_attention", r#""all""#),
    ("add_cross_attention", "true"),
];

pub(crate) struct Architecture {
    pub model_type: &'static str,
    /// What the names of its classes start with in transformers.
    pub class: &'static str,
    pub spec: ModelSpec,
}

impl Architecture {
    pub fn of(config: &Config) -> Result<Self> {
        if config.fields.contains_key("configuration_files") {
            return Err("`configuration_files` is not supported. Save the one to use as config.json, without it".into());
        }
        let model_type: String = config.require("model_type")?;
        let Some(multimodal) = MULTIMODAL.iter().find(|multimodal| multimodal.model_type == model_type) else {
            return Self::of_text_model(config);
        };
        let mut text_model = Self::of_text_model(&multimodal.text_config(config)?)?;
        text_model.spec.other_modules.extend(multimodal.other_modules);
        text_model.spec.stand_ins = multimodal.stand_ins(config)?;
        Ok(Self { model_type: multimodal.model_type, ..text_model })
    }

    fn of_text_model(config: &Config) -> Result<Self> {
        let model_type: String = config.require("model_type")?;
        let Some(family) = FAMILIES.iter().find(|family| family.model_type == model_type) else {
            let mut known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
            known.extend(MULTIMODAL.iter().map(|multimodal| multimodal.model_type));
            return Err(format!(
                "the architecture `{model_type}` is not supported. `--engine transformers`, in the Python package, runs others, but no encoder-decoder. \
                 The native engine runs: {}",
                known.join(", ")
            ));
        };
        for (key, unsupported) in UNSUPPORTED {
            if config.get::<Value>(key)? == unsupported.parse().ok() {
                return Err(format!("`{key}` is {unsupported}, which is not supported"));
            }
        }
        if family.model_type != gemma4::FAMILY.model_type && !config.section("per_layer_config")?.fields.is_empty() {
            return Err("`per_layer_config` is set, which is not supported in this architecture".into());
        }
        let defaults = serde_json::from_str(family.defaults).expect("a family's defaults are a JSON object");
        let spec = (family.spec)(&Config { fields: config.fields.clone(), defaults })?;
        if spec.encoder.is_none() && config.get("is_causal")? == Some(false) {
            return Err("`is_causal` is false, which is not supported".into());
        }
        Ok(Self { model_type: family.model_type, class: family.class, spec })
    }
}
