//! A model as data: what each layer computes, and the names of its tensors. A family makes it, and the forward pass
//! runs it.

mod feed_forward;
mod heads;
mod mixers;
mod tensors;

pub(crate) use feed_forward::{ExpertLayout, ExpertStorage, ExpertsSpec, FeedForward, MlpSpec};
pub(crate) use heads::{Bias, EncoderSpec, HeadActivation, HeadStep};
pub(crate) use mixers::{AttentionSpec, DeltaNetSpec, KeySource, Mixer, RelativeSpec};
pub(crate) use tensors::{LinearSpec, NormKind, NormSpec, RowSlice, Storage, TableSpec};
use tokenmill_kernels::{Activation, Logits};

/// Its names follow the prefix that a checkpoint gives the body, such as `model.`.
#[derive(Clone, Debug)]
pub struct ModelSpec {
    pub hidden: usize,
    pub vocabulary: usize,
    /// The most tokens that the model was trained to take.
    pub context: usize,
    pub(crate) embedding: TableSpec,
    /// Tokens that are embedded as others, each with that other.
    pub(crate) stand_ins: Vec<(u32, u32)>,
    /// A row for each position, which is added to the token's.
    pub(crate) positions: Option<TableSpec>,
    /// Where positions count from one past this token's id, and pass over that token, as RoBERTa's do.
    pub(crate) unpositioned_token: Option<u32>,
    /// A row for each text of a pair, which is added too.
    pub(crate) token_types: Option<TableSpec>,
    pub(crate) embedding_norm: Option<NormSpec>,
    pub(crate) layer_embeddings: Option<LayerEmbeddingsSpec>,
    /// The names within layer `i` follow `{layers_name}.{i}.`.
    pub(crate) layers_name: &'static str,
    pub(crate) layers: Vec<LayerSpec>,
    pub(crate) final_norm: Option<NormSpec>,
    /// Where each token sees the whole text.
    pub(crate) encoder: Option<EncoderSpec>,
    /// Whether the embedding table is also the LM head.
    pub(crate) ties_lm_head: bool,
    pub(crate) logits: Logits,
    /// Modules that a checkpoint may hold beside the text's forward pass, such as a vision tower. They are never read.
    pub(crate) other_modules: Vec<&'static str>,
    pub(crate) printing: Printing,
}

impl ModelSpec {
    pub fn layer_count(&self) -> usize {
        self.layers.len()
    }

    /// The most tokens that it can take at all, where it has learned each position.
    pub fn hard_limit(&self) -> Option<usize> {
        let unused_rows = self.unpositioned_token.map_or(0, |token| token as usize + 1);
        self.positions.as_ref().map(|table| table.rows.saturating_sub(unused_rows))
    }

    pub(crate) fn attentions(&self) -> impl Iterator<Item = &AttentionSpec> {
        self.layers.iter().filter_map(|layer| match &layer.mixer.body {
            Mixer::Attention(attention) => Some(&**attention),
            Mixer::DeltaNet(_) => None,
        })
    }

    /// What the names in a layer start with, where `prefix` is the body's.
    pub(crate) fn layer_prefix(&self, prefix: &str, index: usize) -> String {
        format!("{prefix}{}.{index}.", self.layers_name)
    }

    pub(crate) fn mixtures(&self) -> impl Iterator<Item = &ExpertsSpec> {
        self.layers.iter().flat_map(|layer| &layer.feed_forward).filter_map(|branch| match &branch.body {
            FeedForward::Experts(experts) => Some(experts),
            FeedForward::Dense(_) => None,
        })
    }
}

/// How PyTorch prints the model, which changes no value.
#[derive(Clone, Debug, Default)]
pub(crate) struct Printing {
    /// What comes before `Embedding` in the embedding's class.
    pub embedding_prefix: &'static str,
    pub padding_idx: Option<i64>,
    pub lists_norms_first: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct LayerSpec {
    pub mixer: Sublayer<Mixer>,
    /// They all read the same input, and their outputs add up. A shared expert is one of them.
    pub feed_forward: Vec<Sublayer<FeedForward>>,
    /// A norm of that sum, before it joins the residual stream.
    pub feed_forward_norm: Option<NormSpec>,
    /// Whether the feed-forward reads the layer's input, and not what the mixer has made of it.
    pub is_parallel: bool,
    /// A last sublayer, which takes in the layer's share of [`ModelSpec::layer_embeddings`].
    pub layer_input: Option<Sublayer<LayerInputSpec>>,
    /// A tensor of one value, which multiplies the layer's output.
    pub output_scale: Option<&'static str>,
}

impl LayerSpec {
    pub fn new(mixer: Sublayer<Mixer>, feed_forward: Vec<Sublayer<FeedForward>>) -> Self {
        Self { mixer, feed_forward, feed_forward_norm: None, is_parallel: false, layer_input: None, output_scale: None }
    }
}

/// `x = sum_norm(x + residual_scale * post_norm(body(pre_norm(x))))`
#[derive(Clone, Debug)]
pub(crate) struct Sublayer<T> {
    pub pre_norm: Option<NormSpec>,
    pub body: T,
    pub post_norm: Option<NormSpec>,
    pub residual_scale: f32,
    pub sum_norm: Option<NormSpec>,
}

impl<T> Sublayer<T> {
    pub fn new(pre_norm: Option<NormSpec>, body: impl Into<T>, post_norm: Option<NormSpec>) -> Self {
        Self { pre_norm, body: body.into(), post_norm, residual_scale: 1.0, sum_norm: None }
    }
}

/// An input for each layer: `table[token] + scale * norm(projection(embedding))`. The table and the projection hold
/// those of all layers side by side, each as wide as the norm.
#[derive(Clone, Debug)]
pub(crate) struct LayerEmbeddingsSpec {
    pub table: TableSpec,
    pub projection: LinearSpec,
    pub norm: NormSpec,
    pub scale: f32,
}

/// `output(activation(gate(x)) * input)`
#[derive(Clone, Debug)]
pub(crate) struct LayerInputSpec {
    pub gate: LinearSpec,
    pub activation: Activation,
    pub output: LinearSpec,
}
