//! What carries information between positions.

use tokenmill_kernels::{Activation, Attention, DeltaShape};

use super::{LinearSpec, NormSpec, TableSpec};
use crate::rope::Rope;

#[derive(Clone, Debug)]
pub(crate) enum Mixer {
    Attention(Box<AttentionSpec>),
    DeltaNet(Box<DeltaNetSpec>),
}

impl Mixer {
    /// Whether a row's output depends on other rows of the input. It does not where an earlier layer has made the keys.
    pub fn needs_other_rows(&self) -> bool {
        !matches!(self, Self::Attention(attention) if matches!(attention.key_source, KeySource::Layer(_)))
    }
}

impl From<AttentionSpec> for Mixer {
    fn from(attention: AttentionSpec) -> Self {
        Self::Attention(attention.into())
    }
}

impl From<DeltaNetSpec> for Mixer {
    fn from(delta_net: DeltaNetSpec) -> Self {
        Self::DeltaNet(delta_net.into())
    }
}

#[derive(Clone, Debug)]
pub(crate) struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub query: LinearSpec,
    pub key: LinearSpec,
    pub value: LinearSpec,
    pub key_source: KeySource,
    /// Its sigmoid multiplies the heads' outputs.
    pub output_gate: Option<LinearSpec>,
    pub output: LinearSpec,
    /// Each is as wide as one head, or as its whole projection.
    pub query_norm: Option<NormSpec>,
    pub key_norm: Option<NormSpec>,
    pub value_norm: Option<NormSpec>,
    /// The bound on the size of queries, keys and values.
    pub clip: Option<f32>,
    pub rope: Option<Rope>,
    /// A tensor with a logit for each head, which joins its softmax.
    pub sinks: Option<&'static str>,
    pub relative: Option<RelativeSpec>,
    pub scores: Attention,
}

impl AttentionSpec {
    /// Those that it computes of the queries, keys and values, each with its norm.
    pub fn projections(&self) -> Vec<(&LinearSpec, &Option<NormSpec>)> {
        let mut projections = vec![(&self.query, &self.query_norm)];
        if !matches!(self.key_source, KeySource::Layer(_)) {
            projections.extend([(&self.key, &self.key_norm), (&self.value, &self.value_norm)]);
        }
        projections
    }
}

/// DeBERTa's scores for distances. Each distance has a row of the table, which is projected as a token's state would be.
#[derive(Clone, Debug)]
pub(crate) struct RelativeSpec {
    /// These two belong to the body, and all layers share them.
    pub table: TableSpec,
    pub norm: Option<NormSpec>,
    /// What makes keys of the rows, for the tokens' queries, and what makes queries of them, for the tokens' keys.
    pub key: Option<LinearSpec>,
    pub query: Option<LinearSpec>,
    /// Where far distances share rows on a logarithmic scale: the distance that has the last row.
    pub farthest: Option<usize>,
}

impl RelativeSpec {
    /// The row for a query's position less a key's. The steps are transformers' own, in f32.
    pub fn bucket(&self, distance: i64) -> u32 {
        let span = self.table.rows as i64 / 2;
        let exact = span / 2;
        let mut step = distance;
        if let Some(farthest) = self.farthest
            && distance.abs() > exact
        {
            let widest = ((farthest - 1) as f64 / exact as f64) as f32;
            let share = (distance.abs() as f32 / exact as f32).ln() / widest.ln();
            step = distance.signum() * ((share * (exact - 1) as f32).ceil() + exact as f32) as i64;
        }
        step.saturating_add(span).clamp(0, 2 * span - 1) as u32
    }
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeySource {
    Own,
    /// They are its own, and later layers use them too.
    OwnAndKept,
    /// This earlier layer has kept them. A checkpoint may still hold the projections, which nothing reads.
    Layer(usize),
}

/// `output(rule(query, key, value, beta, time_step) * silu(gate))`, where the rule is a
/// [`tokenmill_kernels::DeltaRule`].
#[derive(Clone, Debug)]
pub(crate) struct DeltaNetSpec {
    pub shape: DeltaShape,
    /// The query, key, value, beta and time step.
    pub projections: [LinearSpec; 5],
    pub gate: LinearSpec,
    pub output: LinearSpec,
    pub activation: Activation,
    pub norm: NormSpec,
    /// The names of tensors.
    pub convolution: &'static str,
    pub log_decay_rates: &'static str,
    pub time_step_bias: &'static str,
}
