//! BERT, and what the other encoders take from it: attention in both directions, and a norm after each sum.

use super::blocks::{Blocks, Family};
use crate::config::{Config, Result};
use crate::spec::{
    Bias, EncoderSpec, HeadActivation, HeadStep, LayerSpec, LinearSpec, MlpSpec, ModelSpec, NormKind, Sublayer,
    TableSpec,
};

pub(super) const FAMILY: Family = Family {
    model_type: "bert",
    class: "Bert",
    defaults: r#"{
        "hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512, "pad_token_id": 0,
        "type_vocab_size": 2
    }"#,
    spec,
};

/// Those of a layer's modules.
#[derive(Clone, Copy)]
pub(super) struct Names {
    pub layers: &'static str,
    /// The query, key, value and output.
    pub attention: [&'static str; 4],
    pub attention_norm: &'static str,
    pub mlp: [&'static str; 2],
    pub mlp_norm: &'static str,
}

pub(super) const NAMES: Names = Names {
    layers: "encoder.layer",
    attention: ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"],
    attention_norm: "attention.output.LayerNorm",
    mlp: ["intermediate.dense", "output.dense"],
    mlp_norm: "output.LayerNorm",
};

fn spec(config: &Config) -> Result<ModelSpec> {
    let classifier = vec![
        HeadStep::DenseInBody("pooler.dense", Bias::Present),
        HeadStep::Activation(HeadActivation::Tanh),
        HeadStep::Dense("classifier", Bias::Present),
    ];
    // The heads that it was pretrained with.
    Ok(ModelSpec { other_modules: vec!["cls"], ..encoder(config, NAMES, classifier)? })
}

pub(super) fn encoder(config: &Config, names: Names, classifier: Vec<HeadStep>) -> Result<ModelSpec> {
    if config.flag("is_decoder")? {
        return Err("`is_decoder` is true, which is not supported".into());
    }
    if let Some(kind) = config.get::<String>("position_embedding_type")?
        && kind != "absolute"
    {
        return Err(format!("`position_embedding_type` is `{kind}`, which is not supported"));
    }
    let blocks = Blocks::new(config, NormKind::Layer, config.require("layer_norm_eps")?)?;
    let mut model = blocks.model(|_| layer(config, &blocks, names))?;
    let table = |name, rows| TableSpec { name, rows, width: blocks.hidden, scale: 1.0 };
    model.embedding.name = "embeddings.word_embeddings";
    model.positions = Some(table("embeddings.position_embeddings", config.size("max_position_embeddings")?));
    if config.require::<usize>("type_vocab_size")? > 0 {
        model.token_types = Some(table("embeddings.token_type_embeddings", config.size("type_vocab_size")?));
    }
    model.embedding_norm = Some(blocks.norm("embeddings.LayerNorm"));
    model.layers_name = names.layers;
    model.final_norm = None;
    model.ties_lm_head = false;
    model.encoder = Some(EncoderSpec { classifier, pools_by_mean: false });
    Ok(model)
}

fn layer(config: &Config, blocks: &Blocks, names: Names) -> Result<LayerSpec> {
    let mut attention = blocks.attention_without_rope(true)?;
    attention.scores.is_causal = false;
    for (linear, name) in [&mut attention.query, &mut attention.key, &mut attention.value, &mut attention.output]
        .into_iter()
        .zip(names.attention)
    {
        linear.name = name.into();
    }
    let intermediate = config.size("intermediate_size")?;
    let mlp = MlpSpec {
        gate: None,
        up: LinearSpec::new(names.mlp[0], intermediate, blocks.hidden, true),
        down: LinearSpec::new(names.mlp[1], blocks.hidden, intermediate, true),
        activation: blocks.activation("hidden_act")?,
    };
    Ok(LayerSpec::new(
        Sublayer { sum_norm: Some(blocks.norm(names.attention_norm)), ..Sublayer::new(None, attention, None) },
        vec![Sublayer { sum_norm: Some(blocks.norm(names.mlp_norm)), ..Sublayer::new(None, mlp, None) }],
    ))
}
