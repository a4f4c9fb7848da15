//! The parts that families build their specs from. Names and config keys are Llama's, which most families share.

use tokenmill_kernels::{Activation, Attention, Logits, RouterScores, Routing};

use crate::config::{Config, Result, usable_size};
use crate::rope::RopeParameters;
use crate::spec::{
    AttentionSpec, ExpertLayout, ExpertStorage, ExpertsSpec, FeedForward, HeadActivation, HeadStep, KeySource,
    LayerSpec, LinearSpec, Mixer, MlpSpec, ModelSpec, NormKind, NormSpec, Printing, Sublayer, TableSpec,
};

const MAX_LAYERS: usize = 4096;
/// Of all layers together.
const MAX_EXPERTS: usize = 1 << 17;

/// A tensor for each expert, as the Hub's checkpoints have them, or two for all, as transformers 5 does.
pub(super) const EXPERT_LAYOUTS: &[ExpertLayout] = &[
    ExpertLayout {
        router: "mlp.gate",
        storage: ExpertStorage::Separate {
            gate: "mlp.experts.{}.gate_proj",
            up: "mlp.experts.{}.up_proj",
            down: "mlp.experts.{}.down_proj",
        },
    },
    JOINED_EXPERTS,
];
pub(super) const JOINED_EXPERTS: ExpertLayout = ExpertLayout {
    router: "mlp.gate",
    storage: ExpertStorage::Stacked { gate_up: "mlp.experts.gate_up_proj", down: "mlp.experts.down_proj" },
};

/// The config's keys for a mixture's sizes.
#[derive(Clone, Copy)]
pub(super) struct ExpertKeys {
    pub count: &'static str,
    pub top_k: &'static str,
    pub width: &'static str,
}

impl ExpertKeys {
    pub const MIXTRAL: Self =
        Self { count: "num_local_experts", top_k: "num_experts_per_tok", width: "intermediate_size" };
    pub const QWEN: Self = Self { count: "num_experts", top_k: "num_experts_per_tok", width: "moe_intermediate_size" };
}

pub(super) struct Family {
    pub model_type: &'static str,
    /// What the names of its classes start with in transformers.
    pub class: &'static str,
    /// JSON with the defaults of its config class there, for the keys that `spec` reads.
    pub defaults: &'static str,
    pub spec: fn(&Config) -> Result<ModelSpec>,
}

pub(super) struct Blocks<'a> {
    config: &'a Config,
    pub hidden: usize,
    norm_kind: NormKind,
    epsilon: f32,
}

impl<'a> Blocks<'a> {
    pub fn new(config: &'a Config, norm_kind: NormKind, epsilon: f32) -> Result<Self> {
        Ok(Self { config, hidden: config.size("hidden_size")?, norm_kind, epsilon })
    }

    pub fn with_rms_norm(config: &'a Config) -> Result<Self> {
        Self::new(config, NormKind::Rms, config.require("rms_norm_eps")?)
    }

    /// A norm of the residual stream.
    pub fn norm(&self, name: &'static str) -> NormSpec {
        self.norm_of_width(name, self.hidden)
    }

    pub fn norm_of_width(&self, name: &'static str, width: usize) -> NormSpec {
        NormSpec { name, kind: self.norm_kind, width, epsilon: self.epsilon }
    }

    /// Causal attention with RoPE and grouped queries.
    pub fn attention(&self, has_bias: bool) -> Result<AttentionSpec> {
        let mut attention = self.attention_without_rope(has_bias)?;
        attention.rope = Some(RopeParameters::of(self.config)?.whole(attention.head_dim)?);
        Ok(attention)
    }

    /// The same, for a family that may turn only part of each head.
    pub fn attention_with_partial_rope(&self, has_bias: bool) -> Result<AttentionSpec> {
        let mut attention = self.attention_without_rope(has_bias)?;
        attention.rope = Some(RopeParameters::of(self.config)?.partial(attention.head_dim)?);
        Ok(attention)
    }

    pub fn attention_without_rope(&self, has_bias: bool) -> Result<AttentionSpec> {
        let config = self.config;
        let heads = config.size("num_attention_heads")?;
        let kv_heads = usable_size("num_key_value_heads", config.nullable("num_key_value_heads")?.unwrap_or(heads))?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(format!("`num_key_value_heads` ({kv_heads}) does not divide `num_attention_heads` ({heads})"));
        }
        let head_dim = usable_size("head_dim", config.get("head_dim")?.unwrap_or(self.hidden / heads))?;
        Ok(AttentionSpec {
            heads,
            kv_heads,
            head_dim,
            query: LinearSpec::new("self_attn.q_proj", heads * head_dim, self.hidden, has_bias),
            key: LinearSpec::new("self_attn.k_proj", kv_heads * head_dim, self.hidden, has_bias),
            value: LinearSpec::new("self_attn.v_proj", kv_heads * head_dim, self.hidden, has_bias),
            output: LinearSpec::new("self_attn.o_proj", self.hidden, heads * head_dim, has_bias),
            key_source: KeySource::Own,
            output_gate: None,
            value_norm: None,
            query_norm: None,
            key_norm: None,
            clip: None,
            rope: None,
            sinks: None,
            relative: None,
            scores: plain_scores(head_dim),
        })
    }

    /// Gives each head of the queries and keys a norm.
    pub fn add_head_norms(&self, attention: &mut AttentionSpec) {
        attention.query_norm = Some(self.norm_of_width("self_attn.q_norm", attention.head_dim));
        attention.key_norm = Some(self.norm_of_width("self_attn.k_norm", attention.head_dim));
    }

    pub fn gated_mlp(&self, activation_key: &str, has_bias: bool) -> Result<MlpSpec> {
        self.gated_mlp_in("mlp", self.config.size("intermediate_size")?, activation_key, has_bias)
    }

    pub fn gated_mlp_in(
        &self,
        module: &str,
        intermediate: usize,
        activation_key: &str,
        has_bias: bool,
    ) -> Result<MlpSpec> {
        Ok(MlpSpec {
            gate: Some(LinearSpec::new(&format!("{module}.gate_proj"), intermediate, self.hidden, has_bias)),
            up: LinearSpec::new(&format!("{module}.up_proj"), intermediate, self.hidden, has_bias),
            down: LinearSpec::new(&format!("{module}.down_proj"), self.hidden, intermediate, has_bias),
            activation: self.activation(activation_key)?,
        })
    }

    /// Experts whose weights are a softmax over the chosen ones.
    pub fn experts(
        &self,
        keys: ExpertKeys,
        activation: Activation,
        layouts: &'static [ExpertLayout],
    ) -> Result<ExpertsSpec> {
        let ExpertKeys { count: count_key, top_k: top_k_key, width: width_key } = keys;
        let count = self.config.size(count_key)?;
        let top_k = self.config.size(top_k_key)?;
        if top_k > count {
            return Err(format!("`{top_k_key}` ({top_k}) is more than `{count_key}` ({count})"));
        }
        if count * self.layer_count()? > MAX_EXPERTS {
            return Err(format!("`{count_key}` is {count}, which is over the limit of {MAX_EXPERTS} for all layers"));
        }
        Ok(ExpertsSpec {
            count,
            hidden: self.hidden,
            intermediate: self.config.size(width_key)?,
            activation,
            has_bias: false,
            layouts,
            routing: Routing { top_k, scores: RouterScores::Softmax, normalizes: true, groups: 1, top_groups: 1 },
            router_norm: None,
            choice_bias: None,
            expert_scales: None,
        })
    }

    pub fn head_activation(&self, key: &str) -> Result<HeadStep> {
        Ok(HeadStep::Activation(match self.config.require::<String>(key)?.as_str() {
            "gelu" => HeadActivation::Gelu,
            "relu" => HeadActivation::Relu,
            "silu" | "swish" => HeadActivation::Silu,
            "tanh" => HeadActivation::Tanh,
            other => return Err(format!("`{key}` is `{other}`, which is not supported")),
        }))
    }

    pub fn activation(&self, key: &str) -> Result<Activation> {
        match self.config.require::<String>(key)?.as_str() {
            "silu" | "swish" => Ok(Activation::Silu),
            "relu" => Ok(Activation::Relu),
            "gelu" => Ok(Activation::Gelu),
            "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => Ok(Activation::GeluTanh),
            other => Err(format!("`{key}` is `{other}`, which is not supported")),
        }
    }

    /// Whether `layer_types` gives a layer this type, which is the family's one beside `full_attention`. Older configs
    /// have no such list, and then `by_default` decides.
    pub fn has_type(&self, layer: usize, layer_type: &str, by_default: bool) -> Result<bool> {
        let Some(types) = self.config.get::<Vec<String>>("layer_types")? else { return Ok(by_default) };
        match types.get(layer).map(String::as_str) {
            Some("full_attention") => Ok(false),
            Some(found) if found == layer_type => Ok(true),
            Some(other) => Err(format!("`layer_types` has `{other}`, which is not supported")),
            None => Err("`layer_types` has fewer entries than there are layers".into()),
        }
    }

    pub fn slides(&self, layer: usize, by_default: bool) -> Result<bool> {
        self.has_type(layer, "sliding_attention", by_default)
    }

    /// A layer's sliding window, by `layer_types`.
    pub fn window(&self, layer: usize, slides_by_default: bool) -> Result<Option<usize>> {
        self.window_if(self.slides(layer, slides_by_default)?)
    }

    pub fn window_if(&self, slides: bool) -> Result<Option<usize>> {
        match self.config.nullable("sliding_window")? {
            Some(0) => Err("`sliding_window` is 0, which is not a valid size".into()),
            Some(window) if slides => Ok(Some(window)),
            _ => Ok(None),
        }
    }

    /// A layer with a norm before each sublayer.
    pub fn pre_norm_layer(&self, mixer: impl Into<Mixer>, feed_forward: impl Into<FeedForward>) -> LayerSpec {
        LayerSpec::new(
            Sublayer::new(Some(self.norm("input_layernorm")), mixer, None),
            vec![self.pre_norm_branch(feed_forward)],
        )
    }

    pub fn pre_norm_branch(&self, feed_forward: impl Into<FeedForward>) -> Sublayer<FeedForward> {
        Sublayer::new(Some(self.norm("post_attention_layernorm")), feed_forward, None)
    }

    /// A layer with a norm on both sides of each sublayer.
    pub fn sandwich_layer(&self, attention: AttentionSpec, mlp: MlpSpec) -> LayerSpec {
        let norm = |name| Some(self.norm(name));
        LayerSpec::new(
            Sublayer::new(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
            vec![Sublayer::new(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm"))],
        )
    }

    pub fn layer_count(&self) -> Result<usize> {
        match self.config.size("num_hidden_layers")? {
            layers @ ..=MAX_LAYERS => Ok(layers),
            layers => Err(format!("`num_hidden_layers` is {layers}, over the limit of {MAX_LAYERS}")),
        }
    }

    /// The embedding, the layer that `layer` gives for each index, and the final norm.
    pub fn model(&self, layer: impl Fn(usize) -> Result<LayerSpec>) -> Result<ModelSpec> {
        let config = self.config;
        let vocabulary = config.size("vocab_size")?;
        let context: usize = config.require("max_position_embeddings")?;
        let of_full_layers = RopeParameters::of(config).or_else(|_| RopeParameters::of_layer(config, false, 0.0));
        let stretched_context = of_full_layers.ok().and_then(|rope| rope.stretched_context());
        Ok(ModelSpec {
            hidden: self.hidden,
            vocabulary,
            context: context.max(stretched_context.unwrap_or(0)),
            embedding: TableSpec { name: "embed_tokens", rows: vocabulary, width: self.hidden, scale: 1.0 },
            stand_ins: Vec::new(),
            positions: None,
            unpositioned_token: None,
            token_types: None,
            embedding_norm: None,
            layer_embeddings: None,
            layers_name: "layers",
            layers: (0..self.layer_count()?).map(layer).collect::<Result<_>>()?,
            final_norm: Some(self.norm("norm")),
            encoder: None,
            ties_lm_head: config.flag("tie_word_embeddings")?,
            logits: Logits { scale: 1.0, soft_cap: None },
            other_modules: Vec::new(),
            printing: Printing { padding_idx: config.nullable("pad_token_id").ok().flatten(), ..Printing::default() },
        })
    }
}

/// Scaled dot products over all earlier positions.
fn plain_scores(head_dim: usize) -> Attention {
    Attention { scale: (head_dim as f32).sqrt().recip(), soft_cap: None, window: None, is_causal: true }
}
