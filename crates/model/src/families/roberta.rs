//! RoBERTa and XLM-R: BERT with positions that count from the pad token.

use super::bert;
use super::blocks::Family;
use crate::config::{Config, Result};
use crate::spec::{Bias, HeadActivation, HeadStep, ModelSpec};

pub(super) const FAMILY: Family = Family {
    model_type: "roberta",
    class: "Roberta",
    defaults: r#"{
        "hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512, "pad_token_id": 1,
        "type_vocab_size": 2
    }"#,
    spec,
};

pub(super) const XLM_FAMILY: Family = Family { model_type: "xlm-roberta", class: "XLMRoberta", ..FAMILY };

fn spec(config: &Config) -> Result<ModelSpec> {
    let classifier = vec![
        HeadStep::Dense("classifier.dense", Bias::Present),
        HeadStep::Activation(HeadActivation::Tanh),
        HeadStep::Dense("classifier.out_proj", Bias::Present),
    ];
    let mut model = bert::encoder(config, bert::NAMES, classifier)?;
    model.unpositioned_token = Some(config.require("pad_token_id")?);
    // Its classifier does not use the pooler.
    model.other_modules = vec!["lm_head", "pooler"];
    Ok(model)
}
