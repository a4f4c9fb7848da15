//! DeBERTa v2 and v3: BERT with scores for the distance between two tokens.

use serde_json::Value;

use super::bert::{self, Names};
use super::blocks::{Blocks, Family};
use crate::config::{Config, Result};
use crate::spec::{AttentionSpec, Bias, HeadStep, LinearSpec, Mixer, ModelSpec, NormKind, RelativeSpec, TableSpec};

pub(super) const FAMILY: Family = Family {
    model_type: "deberta-v2",
    class: "DebertaV2",
    defaults: r#"{
        "hidden_act": "gelu", "layer_norm_eps": 1e-7, "max_position_embeddings": 512, "max_relative_positions": -1,
        "pad_token_id": 0, "pooler_hidden_act": "gelu", "position_biased_input": true, "position_buckets": -1,
        "type_vocab_size": 0
    }"#,
    spec,
};

const NAMES: Names = Names {
    attention: [
        "attention.self.query_proj",
        "attention.self.key_proj",
        "attention.self.value_proj",
        "attention.output.dense",
    ],
    ..bert::NAMES
};

fn spec(config: &Config) -> Result<ModelSpec> {
    let config = &config.with_aliases(&[("head_dim", "attention_head_size")]);
    let blocks = Blocks::new(config, NormKind::Layer, config.require("layer_norm_eps")?)?;
    if config.get("conv_kernel_size")?.unwrap_or(0) > 0 {
        return Err("`conv_kernel_size` is set, which is not supported".into());
    }
    if config.get("embedding_size")?.is_some_and(|size: usize| size != blocks.hidden) {
        return Err("`embedding_size` is not `hidden_size`, which is not supported".into());
    }
    let classifier = vec![
        HeadStep::Dense("pooler.dense", Bias::Present),
        blocks.head_activation("pooler_hidden_act")?,
        HeadStep::Dense("classifier", Bias::Present),
    ];
    let mut model = bert::encoder(config, NAMES, classifier)?;
    model.other_modules = vec!["cls", "lm_predictions", "mask_predictions"];
    if !config.flag("position_biased_input")? {
        model.positions = None;
        model.other_modules.push("position_embeddings");
    }
    // Queries with the distances' keys, and keys with the distances' queries.
    let terms = [lists(config, "pos_att_type", "c2p")?, lists(config, "pos_att_type", "p2c")?];
    for layer in &mut model.layers {
        let Mixer::Attention(attention) = &mut layer.mixer.body else { continue };
        attention.scores.scale /= (1.0 + terms.map(f32::from).iter().sum::<f32>()).sqrt();
        if config.flag("relative_attention")? {
            attention.relative = Some(relative(config, &blocks, attention, terms)?);
        }
    }
    Ok(model)
}

/// Whether a key's value has this word. It is a list, or a text in any case with bars between the words.
fn lists(config: &Config, key: &str, word: &str) -> Result<bool> {
    Ok(match config.get(key)? {
        Some(Value::String(text)) => text.to_lowercase().split('|').any(|listed| listed.trim() == word),
        Some(Value::Array(words)) => words.iter().any(|listed| listed == word),
        _ => false,
    })
}

fn relative(
    config: &Config,
    blocks: &Blocks,
    attention: &AttentionSpec,
    [has_keys, has_queries]: [bool; 2],
) -> Result<RelativeSpec> {
    let size_if_set = |key| if config.require::<i64>(key)? > 0 { config.size(key).map(Some) } else { Ok(None) };
    let farthest = size_if_set("max_relative_positions")?.unwrap_or(config.size("max_position_embeddings")?);
    let buckets = size_if_set("position_buckets")?;
    // A bucket is then found by dividing by the logarithm of 1.
    if buckets.is_some_and(|buckets| farthest == buckets / 2 + 1) {
        return Err(format!("`position_buckets` is too many for distances of at most {farthest}"));
    }
    let is_shared = config.flag("share_att_key")?;
    let projection = |of_tokens: &LinearSpec, own_name: &str| {
        if is_shared { of_tokens.clone() } else { LinearSpec { name: own_name.into(), ..of_tokens.clone() } }
    };
    Ok(RelativeSpec {
        table: TableSpec {
            name: "encoder.rel_embeddings",
            rows: 2 * buckets.unwrap_or(farthest),
            width: blocks.hidden,
            scale: 1.0,
        },
        norm: lists(config, "norm_rel_ebd", "layer_norm")?.then(|| blocks.norm("encoder.LayerNorm")),
        key: has_keys.then(|| projection(&attention.key, "attention.self.pos_key_proj")),
        query: has_queries.then(|| projection(&attention.query, "attention.self.pos_query_proj")),
        farthest: buckets.map(|_| farthest),
    })
}
