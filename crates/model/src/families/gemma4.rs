//! Gemma 4: wider heads in the full layers, keys that later layers share, an input for each layer, and experts
//! beside the MLP. Each of these may be off.

use std::collections::BTreeMap;
use std::f32::consts::FRAC_1_SQRT_2;

use serde_json::{Map, Value};

use super::blocks::{Blocks, ExpertKeys, Family};
use crate::config::{Config, Result};
use crate::rope::RopeParameters;
use crate::spec::{
    AttentionSpec, ExpertLayout, ExpertStorage, KeySource, LayerEmbeddingsSpec, LayerInputSpec, LayerSpec, LinearSpec,
    ModelSpec, NormKind, NormSpec, Sublayer, TableSpec,
};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma4_text",
    class: "Gemma4",
    defaults: r#"{
        "global_head_dim": 512, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "hidden_size": 2304,
        "hidden_size_per_layer_input": 256, "intermediate_size": 9216, "max_position_embeddings": 131072,
        "num_attention_heads": 8, "num_hidden_layers": 30, "num_key_value_heads": 4, "num_kv_shared_layers": 0,
        "pad_token_id": 0, "rms_norm_eps": 1e-6, "rope_parameters": {"sliding_attention": {"rope_theta": 10000},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000}},
        "sliding_window": 512, "tie_word_embeddings": true, "vocab_size": 262144, "vocab_size_per_layer_input": 262144
    }"#,
    spec,
};

const LAYOUTS: &[ExpertLayout] = &[ExpertLayout {
    router: "router.proj",
    storage: ExpertStorage::Stacked { gate_up: "experts.gate_up_proj", down: "experts.down_proj" },
}];
/// What `per_layer_config` may set.
const LAYER_KEYS: [&str; 2] = ["head_dim", "num_key_value_heads"];

fn spec(config: &Config) -> Result<ModelSpec> {
    if config.section("rope_scaling")?.fields.values().any(Value::is_object) {
        return Err("`rope_scaling` has an entry for each layer type. Name it `rope_parameters`".into());
    }
    let config = &config.without(&["rope_scaling"]);
    let blocks = Blocks::with_rms_norm(config)?;
    let count = blocks.layer_count()?;
    // transformers makes the last layer a full one, whatever the config says.
    let slides = |index: usize| Ok(blocks.slides(index, !(index + 1).is_multiple_of(6))? && index + 1 < count);
    let slides: Vec<bool> = (0..count).map(slides).collect::<Result<_>>()?;
    let key_sources = key_sources(config, &slides)?;
    let input_width = config.nullable("hidden_size_per_layer_input")?.unwrap_or(0);

    let mut model = blocks.model(|index| {
        let attention = attention(&layer_config(config, index, slides[index])?, slides[index], key_sources[index])?;
        let is_wide = config.flag("use_double_wide_mlp")? && matches!(key_sources[index], KeySource::Layer(_));
        let intermediate = config.size("intermediate_size")? * if is_wide { 2 } else { 1 };
        let mut layer =
            blocks.sandwich_layer(attention, blocks.gated_mlp_in("mlp", intermediate, "hidden_activation", false)?);
        if config.flag("enable_moe_block")? {
            add_experts(&blocks, &mut layer)?;
        }
        if input_width > 0 {
            let body = LayerInputSpec {
                gate: LinearSpec::new("per_layer_input_gate", input_width, blocks.hidden, false),
                activation: blocks.activation("hidden_activation")?,
                output: LinearSpec::new("per_layer_projection", blocks.hidden, input_width, false),
            };
            layer.layer_input = Some(Sublayer::new(None, body, Some(blocks.norm("post_per_layer_input_norm"))));
        }
        layer.output_scale = Some("layer_scalar");
        Ok(layer)
    })?;
    if input_width > 0 {
        model.layer_embeddings = Some(layer_embeddings(config, &blocks)?);
    }
    model.embedding.scale = (model.hidden as f32).sqrt();
    model.logits.soft_cap = config.soft_cap("final_logit_softcapping")?;
    model.printing.embedding_prefix = "Gemma4TextScaledWord";
    Ok(model)
}

/// Each of the last layers takes the keys of the last layer of its kind that has its own.
fn key_sources(config: &Config, slides: &[bool]) -> Result<Vec<KeySource>> {
    let first_sharing = slides.len().saturating_sub(config.require("num_kv_shared_layers")?);
    let mut sources = vec![KeySource::Own; slides.len()];
    for index in first_sharing..slides.len() {
        let source = slides[..first_sharing].iter().rposition(|&other| other == slides[index]);
        let source = source.ok_or("`num_kv_shared_layers` leaves a kind of layer with no keys to share")?;
        sources[source] = KeySource::OwnAndKept;
        sources[index] = KeySource::Layer(source);
    }
    Ok(sources)
}

/// The config with one layer's own sizes.
fn layer_config(config: &Config, index: usize, slides: bool) -> Result<Config> {
    let mut own = config.clone();
    if let Some(by_layer) = config.get::<BTreeMap<String, Map<String, Value>>>("per_layer_config")? {
        for (key, value) in
            by_layer.into_iter().filter(|(layer, _)| layer.parse() == Ok(index)).flat_map(|(_, keys)| keys)
        {
            if !LAYER_KEYS.contains(&key.as_str()) {
                return Err(format!("`per_layer_config` sets `{key}`, which is not supported"));
            }
            own.fields.insert(key, value);
        }
    } else if !slides {
        own.fields.insert("head_dim".into(), config.require("global_head_dim")?);
        if config.flag("attention_k_eq_v")?
            && let Some(heads) = config.get("num_global_key_value_heads")?
        {
            own.fields.insert("num_key_value_heads".into(), heads);
        }
    }
    Ok(own)
}

fn attention(config: &Config, slides: bool, key_source: KeySource) -> Result<AttentionSpec> {
    let blocks = Blocks::with_rms_norm(config)?;
    let mut attention = blocks.attention_without_rope(config.flag("attention_bias")?)?;
    blocks.add_head_norms(&mut attention);
    let value_norm = blocks.norm_of_width("self_attn.v_norm", attention.head_dim);
    attention.value_norm = Some(NormSpec { kind: NormKind::RmsWithoutWeights, ..value_norm });
    if !slides && config.flag("attention_k_eq_v")? {
        attention.value = attention.key.clone();
    }
    attention.key_source = key_source;
    let theta = if slides { 10_000.0 } else { 1_000_000.0 };
    attention.rope = Some(RopeParameters::of_layer(config, slides, theta)?.whole(attention.head_dim)?);
    attention.scores.scale = 1.0;
    attention.scores.window = blocks.window_if(slides)?;
    Ok(attention)
}

fn add_experts(blocks: &Blocks, layer: &mut LayerSpec) -> Result<()> {
    let keys = ExpertKeys { top_k: "top_k_experts", ..ExpertKeys::QWEN };
    let mut experts = blocks.experts(keys, blocks.activation("hidden_activation")?, LAYOUTS)?;
    experts.router_norm = Some(NormSpec { kind: NormKind::RmsOverRootWidth, ..blocks.norm("router.scale") });
    experts.expert_scales = Some("router.per_expert_scale");
    let norm = |name| Some(blocks.norm(name));
    layer.feed_forward_norm = layer.feed_forward[0].post_norm.take();
    layer.feed_forward[0].post_norm = norm("post_feedforward_layernorm_1");
    layer.feed_forward.push(Sublayer::new(
        norm("pre_feedforward_layernorm_2"),
        experts,
        norm("post_feedforward_layernorm_2"),
    ));
    Ok(())
}

fn layer_embeddings(config: &Config, blocks: &Blocks) -> Result<LayerEmbeddingsSpec> {
    let own_width = config.size("hidden_size_per_layer_input")?;
    let width = own_width * blocks.layer_count()?;
    let rows = config.size("vocab_size_per_layer_input")?;
    let mut norm = blocks.norm_of_width("per_layer_projection_norm", own_width);
    // transformers divides the projection by the root of `hidden`, which a norm feels only in its epsilon.
    norm.epsilon *= blocks.hidden as f32;
    Ok(LayerEmbeddingsSpec {
        table: TableSpec {
            name: "embed_tokens_per_layer",
            rows,
            width,
            scale: (own_width as f32).sqrt() * FRAC_1_SQRT_2,
        },
        projection: LinearSpec::new("per_layer_model_projection", width, blocks.hidden, false),
        norm,
        scale: FRAC_1_SQRT_2,
    })
}
