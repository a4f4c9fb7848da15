//! From `config.json` to the settings of the one decoder. Each architecture is one arm of [`Config::parse`].

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokenmill_kernels::{Activation, Geometry};

use crate::rope::Rope;

const ARCHITECTURES: &str = "llama, mistral, qwen2, qwen3, gemma2, olmo, gpt_neox";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// RMSNorm whose weight is stored less one.
    RmsFromOne,
    Layer,
    LayerWithoutWeights,
}

/// How a layer's parts are wired and named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wiring {
    Llama,
    /// Each branch is normed after it too.
    Sandwich,
    /// One projection for queries, keys and values, and an MLP with no gate.
    NeoX {
        parallel: bool,
    },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Biases {
    pub heads: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub model_type: String,
    /// The prefix of the architecture's classes in transformers.
    pub class: &'static str,
    pub geometry: Geometry,
    pub vocabulary: usize,
    /// The most tokens that the model was trained to take.
    pub context: usize,
    pub wiring: Wiring,
    pub norm: NormKind,
    pub epsilon: f32,
    pub biases: Biases,
    pub activation: Activation,
    pub rope: Rope,
    pub head_norms: bool,
    pub clip: Option<f32>,
    pub embedding_scale: f32,
    pub attention_scale: f32,
    pub attention_cap: Option<f32>,
    pub logit_cap: Option<f32>,
    /// Each layer's sliding window.
    pub windows: Vec<Option<usize>>,
    pub tied: bool,
    pub raw: Fields,
}

/// A JSON object whose getters fail with the key's name.
#[derive(Clone, Debug, Default)]
pub struct Fields(pub Map<String, Value>);

impl Fields {
    /// `None` where the key is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, String> {
        let parse = |value| serde::Deserialize::deserialize(value).map_err(|error| format!("`{key}`: {error}"));
        self.0.get(key).map_or(Ok(None), parse)
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, String> {
        self.get(key)?.ok_or_else(|| format!("`{key}` is missing"))
    }

    /// For a setting that null turns off, and that has a default where it is absent.
    fn switchable<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<Option<T>, String> {
        if self.0.contains_key(key) { self.get(key) } else { Ok(Some(default)) }
    }

    fn size(&self, key: &str, default: Option<usize>) -> Result<usize, String> {
        match self.get(key)?.or(default) {
            Some(size @ 1..=0xff_ffff) => Ok(size),
            Some(size) => Err(format!("`{key}` is {size}, which is no usable size")),
            None => Err(format!("`{key}` is missing")),
        }
    }
}

impl Config {
    /// Where a key is absent, the default is that of the architecture's class in transformers.
    pub fn parse(text: &str) -> Result<Self, String> {
        let raw = Fields(serde_json::from_str(text).map_err(|error| format!("this is not a JSON object: {error}"))?);
        let model_type: String = raw.require("model_type")?;
        let (class, kv_heads, head_dim, context, epsilon) = match model_type.as_str() {
            "llama" => ("Llama", None, None, 2048, 1e-6),
            "mistral" => ("Mistral", Some(8), None, 131_072, 1e-6),
            "qwen2" => ("Qwen2", Some(32), None, 32_768, 1e-6),
            "qwen3" => ("Qwen3", Some(32), Some(128), 32_768, 1e-6),
            "gemma2" => ("Gemma2", Some(4), Some(256), 8192, 1e-6),
            "olmo" => ("Olmo", None, None, 2048, 1e-5),
            "gpt_neox" => ("GPTNeoX", None, None, 2048, 1e-5),
            other => return Err(format!("the architecture `{other}` is not supported. These are: {ARCHITECTURES}")),
        };
        refuse_unsupported(&raw)?;

        let (hidden, heads) = (raw.size("hidden_size", None)?, raw.size("num_attention_heads", None)?);
        let kv_heads = kv_heads.filter(|_| !raw.0.contains_key("num_key_value_heads")).or(Some(heads));
        let kv_heads = raw.size("num_key_value_heads", kv_heads)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(format!("`num_key_value_heads` ({kv_heads}) does not divide `num_attention_heads` ({heads})"));
        }
        let head_dim = raw.size("head_dim", head_dim.or(Some(hidden / heads)))?;
        let (layers, intermediate) = (raw.size("num_hidden_layers", None)?, raw.size("intermediate_size", None)?);
        let rope = Rope::parse(&raw, head_dim, model_type == "gpt_neox")?;
        let attention_bias = raw.get("attention_bias")?.unwrap_or(model_type == "gpt_neox");

        let mut config = Self {
            class,
            geometry: Geometry { hidden, intermediate, heads, kv_heads, head_dim, rotary_dim: rope.width() },
            vocabulary: raw.size("vocab_size", None)?,
            context: raw.get("max_position_embeddings")?.unwrap_or(context),
            wiring: Wiring::Llama,
            norm: NormKind::Rms,
            epsilon: raw.get("rms_norm_eps")?.or(raw.get("layer_norm_eps")?).unwrap_or(epsilon),
            biases: Biases { heads: attention_bias, attention_output: attention_bias, mlp: false },
            activation: Activation::Silu,
            rope,
            head_norms: false,
            clip: None,
            embedding_scale: 1.0,
            attention_scale: (head_dim as f32).sqrt().recip(),
            attention_cap: None,
            logit_cap: None,
            windows: vec![None; layers],
            tied: raw.get("tie_word_embeddings")?.unwrap_or(model_type == "gemma2"),
            model_type,
            raw: Fields::default(),
        };
        let mut activation = ("hidden_act", "silu");
        match config.model_type.as_str() {
            "llama" => config.biases.mlp = raw.get("mlp_bias")?.unwrap_or(false),
            "mistral" => config.windows = windows(&raw, layers, |_| true)?,
            "qwen2" | "qwen3" => {
                config.head_norms = config.model_type == "qwen3";
                if !config.head_norms {
                    config.biases = Biases { heads: true, ..Biases::default() };
                }
                if raw.get("use_sliding_window")?.unwrap_or(false) {
                    let first: usize = raw.get("max_window_layers")?.unwrap_or(28);
                    config.windows = windows(&raw, layers, |layer| layer >= first)?;
                }
            }
            "gemma2" => {
                activation = ("hidden_activation", "gelu_pytorch_tanh");
                (config.wiring, config.norm) = (Wiring::Sandwich, NormKind::RmsFromOne);
                config.embedding_scale = (hidden as f32).sqrt();
                config.attention_scale = raw.get("query_pre_attn_scalar")?.unwrap_or(256f32).sqrt().recip();
                config.attention_cap = raw.switchable("attn_logit_softcapping", 50.0)?;
                config.logit_cap = raw.switchable("final_logit_softcapping", 30.0)?;
                config.windows = windows(&raw, layers, |layer| layer % 2 == 0)?;
            }
            "olmo" => (config.norm, config.clip) = (NormKind::LayerWithoutWeights, raw.get("clip_qkv")?),
            _ => {
                activation = ("hidden_act", "gelu");
                config.wiring = Wiring::NeoX { parallel: raw.get("use_parallel_residual")?.unwrap_or(true) };
                (config.norm, config.biases.mlp) = (NormKind::Layer, true);
            }
        }
        config.activation = match raw.get::<String>(activation.0)?.as_deref().unwrap_or(activation.1) {
            "silu" | "swish" => Activation::Silu,
            "gelu" => Activation::Gelu,
            "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => Activation::GeluTanh,
            other => return Err(format!("`{}` is `{other}`, which is not supported", activation.0)),
        };
        config.raw = raw;
        Ok(config)
    }

    pub fn layers(&self) -> usize {
        self.windows.len()
    }
}

fn refuse_unsupported(raw: &Fields) -> Result<(), String> {
    if raw.get::<Value>("quantization_config")?.is_some() {
        return Err("`quantization_config` is set, and quantized checkpoints are not supported".into());
    }
    let switches =
        [("rope_interleaved", true), ("use_mrope", true), ("use_bidirectional_attention", true), ("is_causal", false)];
    for (key, unsupported) in switches {
        if raw.get(key)? == Some(unsupported) {
            return Err(format!("`{key}` is {unsupported}, which is not supported"));
        }
    }
    Ok(())
}

/// Each layer's window, by `layer_types` or, in older configs, by the architecture's own pattern.
fn windows(raw: &Fields, layers: usize, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>, String> {
    let window = raw.switchable("sliding_window", 4096)?;
    if window == Some(0) {
        return Err("`sliding_window` is 0, which is no usable size".into());
    }
    let types: Option<Vec<String>> = raw.get("layer_types")?;
    let of_layer = |layer| match types.as_ref().map(|types| types.get(layer).map(String::as_str)) {
        None => Ok(window.filter(|_| slides(layer))),
        Some(Some("sliding_attention")) => Ok(window),
        Some(Some("full_attention")) => Ok(None),
        Some(Some(other)) => Err(format!("`layer_types` has `{other}`, which is not supported")),
        Some(None) => Err("`layer_types` has fewer entries than there are layers".into()),
    };
    (0..layers).map(of_layer).collect()
}
