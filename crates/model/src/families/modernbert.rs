//! ModernBERT: an encoder with norms first, RoPE, a gated MLP, and a window in two layers of three.

use super::blocks::{Blocks, Family};
use crate::config::{Config, Result};
use crate::rope::RopeParameters;
use crate::spec::{Bias, EncoderSpec, HeadStep, LayerSpec, LinearSpec, MlpSpec, ModelSpec, NormKind, Sublayer};

pub(super) const FAMILY: Family = Family {
    model_type: "modernbert",
    class: "ModernBert",
    defaults: r#"{
        "classifier_activation": "gelu", "classifier_pooling": "cls", "global_attn_every_n_layers": 3,
        "global_rope_theta": 160000, "hidden_activation": "gelu", "local_attention": 128, "local_rope_theta": 10000,
        "max_position_embeddings": 8192, "norm_eps": 1e-5, "pad_token_id": 50283
    }"#,
    spec,
};

fn spec(config: &Config) -> Result<ModelSpec> {
    if !config.section("rope_scaling")?.fields.is_empty() {
        return Err("`rope_scaling` is set, which is not supported".into());
    }
    let config = &config.without(&["num_key_value_heads"]);
    let norm_kind = if config.flag("norm_bias")? { NormKind::Layer } else { NormKind::LayerWithoutBias };
    let blocks = Blocks::new(config, norm_kind, config.require("norm_eps")?)?;
    let mut model = blocks.model(|index| layer(config, &blocks, index))?;
    model.embedding.name = "embeddings.tok_embeddings";
    model.embedding_norm = Some(blocks.norm("embeddings.norm"));
    model.final_norm = Some(blocks.norm("final_norm"));
    model.ties_lm_head = false;
    model.other_modules = vec!["decoder"];
    let bias = if config.flag("classifier_bias")? { Bias::Present } else { Bias::Absent };
    let classifier = vec![
        HeadStep::Dense("head.dense", bias),
        blocks.head_activation("classifier_activation")?,
        HeadStep::Norm(blocks.norm("head.norm")),
        HeadStep::Dense("classifier", Bias::Present),
    ];
    let pools_by_mean = match config.require::<String>("classifier_pooling")?.as_str() {
        "cls" => false,
        "mean" => true,
        other => return Err(format!("`classifier_pooling` is `{other}`, which is not supported")),
    };
    model.encoder = Some(EncoderSpec { classifier, pools_by_mean });
    Ok(model)
}

fn layer(config: &Config, blocks: &Blocks, index: usize) -> Result<LayerSpec> {
    let hidden = blocks.hidden;
    let has_bias = config.flag("attention_bias")?;
    let slides = blocks.slides(index, !index.is_multiple_of(config.size("global_attn_every_n_layers")?))?;
    let mut theta = config.require("global_rope_theta")?;
    if slides {
        theta = config.nullable("local_rope_theta")?.unwrap_or(theta);
    }
    let mut attention = blocks.attention_without_rope(has_bias)?;
    let width = attention.query.outputs;
    [attention.query, attention.key, attention.value] =
        LinearSpec::new("attn.Wqkv", 3 * width, hidden, has_bias).split(1, [width; 3]);
    attention.output.name = "attn.Wo".into();
    attention.rope = Some(RopeParameters::of_layer(config, slides, theta)?.whole(attention.head_dim)?);
    attention.scores.is_causal = false;
    if slides {
        let reach = config.get("sliding_window")?.unwrap_or(config.size("local_attention")? / 2);
        attention.scores.window = Some(reach.saturating_add(1));
    }

    let has_bias = config.flag("mlp_bias")?;
    let intermediate = config.size("intermediate_size")?;
    let [gate, up] = LinearSpec::new("mlp.Wi", 2 * intermediate, hidden, has_bias).split(1, [intermediate; 2]);
    let down = LinearSpec::new("mlp.Wo", hidden, intermediate, has_bias);
    let mlp = MlpSpec { gate: Some(gate), up, down, activation: blocks.activation("hidden_activation")? };
    // The first layer reads the embeddings, which have just been normed.
    let attention_norm = (index > 0).then(|| blocks.norm("attn_norm"));
    Ok(LayerSpec::new(
        Sublayer::new(attention_norm, attention, None),
        vec![Sublayer::new(Some(blocks.norm("mlp_norm")), mlp, None)],
    ))
}
