//! The names and shapes of a decoder's modules, as transformers has them. Loading and listing both go by this.

use crate::config::{Config, NormKind, Wiring};

/// What a module does in the decoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Embedding,
    Query,
    Key,
    Value,
    /// Queries, keys and values in one matrix, head by head.
    JoinedHeads,
    AttentionOutput,
    QueryNorm,
    KeyNorm,
    Gate,
    Up,
    Down,
    BeforeAttention,
    AfterAttention,
    BeforeMlp,
    AfterMlp,
    FinalNorm,
    Head,
}

/// A module that has parameters.
#[derive(Clone, Debug)]
pub struct Module {
    pub name: String,
    pub role: Role,
    /// The shape of its weight.
    pub shape: Vec<usize>,
    pub bias: bool,
}

impl Module {
    pub fn parameters(&self) -> u64 {
        (self.shape.iter().product::<usize>() + if self.bias { self.shape[0] } else { 0 }) as u64
    }

    /// What PyTorch prints for it.
    pub fn repr(&self, config: &Config) -> String {
        let bias = if self.bias { "True" } else { "False" };
        let epsilon = format!("{:e}", config.epsilon);
        let epsilon = match epsilon.split_once("e-") {
            Some((digits, exponent)) if config.epsilon < 1e-4 => format!("{digits}e-{exponent:0>2}"),
            _ => config.epsilon.to_string(),
        };
        match (self.role, &self.shape[..]) {
            (Role::Embedding, [tokens, width]) => {
                let pad = config.raw.get::<i64>("pad_token_id").ok().flatten();
                let pad = if config.wiring == Wiring::Sandwich && !config.raw.0.contains_key("pad_token_id") {
                    Some(0)
                } else {
                    pad
                };
                let pad = pad.filter(|_| !matches!(config.wiring, Wiring::NeoX { .. }));
                let pad = pad.map(|id| format!(", padding_idx={}", id.rem_euclid(*tokens as i64))).unwrap_or_default();
                let class = if config.embedding_scale == 1.0 {
                    String::new()
                } else {
                    format!("{}TextScaledWord", config.class)
                };
                format!("{class}Embedding({tokens}, {width}{pad})")
            }
            (_, [outputs, inputs]) => format!("Linear(in_features={inputs}, out_features={outputs}, bias={bias})"),
            (_, shape) if config.norm == NormKind::Layer => {
                format!("LayerNorm(({},), eps={epsilon}, elementwise_affine=True, bias={bias})", shape[0])
            }
            (_, shape) => format!("{}RMSNorm(({},), eps={epsilon})", config.class, shape[0]),
        }
    }
}

/// A decoder's body, under the prefix that its checkpoint gives it.
pub(crate) struct Body {
    pub embedding: Module,
    pub layers: Vec<Vec<Module>>,
    pub final_norm: Option<Module>,
}

impl Body {
    pub fn embedding_name(config: &Config) -> &'static str {
        if matches!(config.wiring, Wiring::NeoX { .. }) { "embed_in" } else { "embed_tokens" }
    }

    pub fn new(config: &Config, prefix: &str) -> Self {
        let (hidden, name) = (config.geometry.hidden, format!("{prefix}{}", Self::embedding_name(config)));
        let final_norm = if matches!(config.wiring, Wiring::NeoX { .. }) { "final_layer_norm" } else { "norm" };
        Self {
            embedding: Module { name, role: Role::Embedding, shape: vec![config.vocabulary, hidden], bias: false },
            layers: (0..config.layers()).map(|index| layer(config, &format!("{prefix}layers.{index}."))).collect(),
            final_norm: norm(config, format!("{prefix}{final_norm}"), Role::FinalNorm, hidden),
        }
    }

    /// In the model's own order.
    pub fn modules(&self) -> impl Iterator<Item = &Module> {
        [&self.embedding].into_iter().chain(self.layers.iter().flatten()).chain(&self.final_norm)
    }
}

fn norm(config: &Config, name: String, role: Role, width: usize) -> Option<Module> {
    let module = Module { name, role, shape: vec![width], bias: config.norm == NormKind::Layer };
    (config.norm != NormKind::LayerWithoutWeights).then_some(module)
}

fn layer(config: &Config, prefix: &str) -> Vec<Module> {
    let (geometry, biases) = (config.geometry, config.biases);
    let (hidden, intermediate) = (geometry.hidden, geometry.intermediate);
    let (queries, keys) = (geometry.heads * geometry.head_dim, geometry.kv_heads * geometry.head_dim);
    let linear = |name: &str, role, shape: [usize; 2], bias| {
        Some(Module { name: format!("{prefix}{name}"), role, shape: shape.into(), bias })
    };
    let norm = |name: &str, role, width| norm(config, format!("{prefix}{name}"), role, width);
    let is_sandwich = config.wiring == Wiring::Sandwich;

    let modules = match config.wiring {
        Wiring::NeoX { .. } => vec![
            norm("input_layernorm", Role::BeforeAttention, hidden),
            norm("post_attention_layernorm", Role::BeforeMlp, hidden),
            linear("attention.query_key_value", Role::JoinedHeads, [3 * queries, hidden], biases.heads),
            linear("attention.dense", Role::AttentionOutput, [hidden, queries], biases.attention_output),
            linear("mlp.dense_h_to_4h", Role::Up, [intermediate, hidden], biases.mlp),
            linear("mlp.dense_4h_to_h", Role::Down, [hidden, intermediate], biases.mlp),
        ],
        Wiring::Llama | Wiring::Sandwich => vec![
            linear("self_attn.q_proj", Role::Query, [queries, hidden], biases.heads),
            linear("self_attn.k_proj", Role::Key, [keys, hidden], biases.heads),
            linear("self_attn.v_proj", Role::Value, [keys, hidden], biases.heads),
            linear("self_attn.o_proj", Role::AttentionOutput, [hidden, queries], biases.attention_output),
            norm("self_attn.q_norm", Role::QueryNorm, geometry.head_dim).filter(|_| config.head_norms),
            norm("self_attn.k_norm", Role::KeyNorm, geometry.head_dim).filter(|_| config.head_norms),
            linear("mlp.gate_proj", Role::Gate, [intermediate, hidden], biases.mlp),
            linear("mlp.up_proj", Role::Up, [intermediate, hidden], biases.mlp),
            linear("mlp.down_proj", Role::Down, [hidden, intermediate], biases.mlp),
            norm("input_layernorm", Role::BeforeAttention, hidden),
            norm("post_attention_layernorm", if is_sandwich { Role::AfterAttention } else { Role::BeforeMlp }, hidden),
            norm("pre_feedforward_layernorm", Role::BeforeMlp, hidden).filter(|_| is_sandwich),
            norm("post_feedforward_layernorm", Role::AfterMlp, hidden).filter(|_| is_sandwich),
        ],
    };
    modules.into_iter().flatten().collect()
}
