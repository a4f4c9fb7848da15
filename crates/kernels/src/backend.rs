//! The border between the decoder and a device.

use std::ops::Range;

use crate::Weights;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the weights: {0}")]
    Read(#[from] std::io::Error),
    #[error("{0}")]
    Device(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The type that matrix products take in. Sums, norms and the residual stream are always f32 or wider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    F32,
    Bf16,
}

/// The sizes that every layer shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// How many of a head's leading values RoPE turns.
    pub rotary_dim: usize,
}

impl Geometry {
    /// The query heads that share one key head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }
}

/// A batch of token sequences in which each distinct prefix appears once, as a node.
#[derive(Clone, Debug, Default)]
pub struct Trie {
    pub tokens: Vec<u32>,
    /// Each node's depth, which is its position for RoPE and for sliding windows.
    pub positions: Vec<u32>,
    pub paths: Vec<Path>,
}

/// One sequence of a [`Trie`].
#[derive(Clone, Debug)]
pub struct Path {
    /// The node at each position.
    pub nodes: Vec<u32>,
    /// How many leading nodes are those of the path before. The rest, at least one, are new and consecutive.
    pub shared: usize,
}

impl Path {
    /// The part of the ascending list `rows` that holds this path's new nodes.
    pub fn own_rows(&self, rows: &[u32]) -> Range<usize> {
        let (first, last) = (self.nodes[self.shared], self.nodes[self.nodes.len() - 1]);
        rows.partition_point(|&node| node < first)..rows.partition_point(|&node| node <= last)
    }
}

/// RMSNorm, or LayerNorm if `centered`.
#[derive(Clone, Debug)]
pub struct Norm {
    pub centered: bool,
    pub epsilon: f32,
    pub weight: Vec<f32>,
    pub bias: Option<Vec<f32>>,
}

#[derive(Clone, Copy, Debug)]
pub struct NormId(pub usize);

#[derive(Clone, Copy, Debug)]
pub struct MatrixId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
}

/// Which outputs of the joined projection are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Projected {
    All,
    KeysAndValues,
    Queries,
}

/// What happens to each head between its projection and RoPE.
#[derive(Clone, Copy, Debug, Default)]
pub struct HeadSteps {
    pub clip: Option<f32>,
    pub query_norm: Option<NormId>,
    pub key_norm: Option<NormId>,
}

#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// A query sees this many positions, its own among them.
    pub window: Option<usize>,
}

/// The last output of [`Backend::attend`] or of [`Backend::expand`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Branch {
    Attention,
    Mlp,
}

/// A device that holds weights and one batch's residual stream, a row for each node.
pub trait Backend: Send {
    /// How many nodes make a good batch.
    fn batch_nodes(&self) -> usize;

    fn load_matrix(&mut self, weights: Weights<'_>) -> Result<MatrixId>;

    fn load_norm(&mut self, norm: Norm) -> Result<NormId>;

    /// Starts a batch from its embeddings, `[nodes, hidden]`. For each position up to the deepest, `rotations` holds
    /// `rotary_dim / 2` cosines and then as many sines.
    fn begin(&mut self, trie: &Trie, embeddings: &[f32], rotations: &[f32]) -> Result<()>;

    /// Narrows the stream to these nodes, in ascending order. Keys and values already projected stay whole.
    fn keep(&mut self, nodes: &[u32]) -> Result<()>;

    /// Norms the stream and projects it to heads, with RoPE on queries and keys.
    fn project(&mut self, norm: NormId, matrix: MatrixId, steps: HeadSteps, part: Projected) -> Result<()>;

    /// Lets each row attend to itself and its ancestors.
    fn attend(&mut self, attention: Attention) -> Result<()>;

    /// Norms the stream and runs the MLP up to its activation.
    fn expand(&mut self, norm: NormId, matrix: MatrixId, activation: Activation) -> Result<()>;

    /// Projects a branch back and adds it to the stream, through `norm` if there is one.
    fn merge(&mut self, branch: Branch, matrix: MatrixId, norm: Option<NormId>) -> Result<()>;

    /// For each list of rows, the sum of their normed states, in the list's order.
    fn sums(&mut self, norm: NormId, lists: &[Vec<u32>]) -> Result<Vec<Vec<f64>>>;

    /// The log-probability of each `(row, token)`. The picks are in ascending order of row.
    fn log_probs(&mut self, norm: NormId, head: MatrixId, cap: Option<f32>, picks: &[(u32, u32)]) -> Result<Vec<f64>>;
}
