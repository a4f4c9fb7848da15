//! The border between a model and the hardware. A device knows operations, and nothing of layers.

use std::ops::Range;

use crate::{
    Activation, Clock, DeltaRule, DeltaShape, HeadsShape, MatrixShape, Nodes, Norm, NormShape, Precision, Result,
    RoutesShape, Routing, Table, TensorShape, Weights,
};

/// Hardware that owns tensors and runs operations on them.
///
/// An operation may return before its work is done, and only [`Device::read`] waits. Whatever a device hands out frees
/// its memory when it is dropped. Each operation first passes its arguments through [`crate::check`], so wrong ones are
/// an error and never undefined behaviour.
pub trait Device: Send + Sized + 'static {
    /// `[rows, width]`, in f32 or in the device's precision.
    type Tensor: AsRef<TensorShape> + Send;
    /// Queries, keys or values, in the layout that the device's attention reads.
    type Heads: AsRef<HeadsShape> + Send;
    /// Which nodes of a trie the rows of a tensor are.
    type Nodes: AsRef<Nodes>;
    type Matrix: AsRef<MatrixShape> + Send;
    type Table: AsRef<TensorShape> + Send;
    type Norm: AsRef<NormShape> + Send;
    type DeltaRule: AsRef<DeltaShape> + Send;
    /// Each row's experts, with their weights. A choice's slot is its place when all are sorted by expert and then by row.
    type Routes: AsRef<RoutesShape>;
    /// The f64 results of a reduction, which may still be under way.
    type Values: Send;

    fn precision(&self) -> Precision;

    /// `node_bytes` is the memory that the forward pass needs for each node.
    fn batch_limits(&self, hidden: usize, node_bytes: usize) -> BatchLimits;

    fn load_matrix(&mut self, weights: &Weights<'_>) -> Result<Self::Matrix>;

    /// Loads several, such as a layer's experts.
    fn load_matrices(&mut self, weights: &[Weights<'_>]) -> Result<Vec<Self::Matrix>> {
        self.load_each(0..weights.len(), |device, index| device.load_matrix(&weights[index]))
    }

    /// Calls `load` for each index, side by side where that is faster. An error is that of the first index with one.
    fn load_each<T: Send, E: Send>(
        &mut self,
        indices: Range<usize>,
        load: impl Fn(&mut Self, usize) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        indices.map(|index| load(self, index)).collect()
    }

    /// Gives up the memory of dropped matrices, if the device has kept it for those that are loaded next.
    fn free_dropped_weights(&mut self) {}

    /// For a matrix that a device may not round below its precision: an LM head, or a router.
    fn load_sensitive_matrix(&mut self, weights: &Weights<'_>) -> Result<Self::Matrix> {
        self.load_matrix(weights)
    }

    /// Unless it `has_room`, a device leaves the table in its file and reads the rows that a batch needs.
    fn load_table(&mut self, table: Table, has_room: bool) -> Result<Self::Table>;

    fn load_norm(&mut self, norm: &Norm) -> Result<Self::Norm>;

    fn load_delta_rule(&mut self, rule: &DeltaRule) -> Result<Self::DeltaRule>;

    /// An f32 tensor with rows of `width` values.
    fn upload(&mut self, values: &[f32], width: usize) -> Result<Self::Tensor>;

    fn upload_nodes(&mut self, nodes: Nodes) -> Result<Self::Nodes>;

    /// `scale` times these rows of a table, in f32, added to `sum` if there is one.
    fn look_up(
        &mut self,
        table: &Self::Table,
        rows: &[u32],
        scale: f32,
        sum: Option<Self::Tensor>,
    ) -> Result<Self::Tensor>;

    /// These rows of an f32 tensor, in this order.
    fn gather(&mut self, tensor: &Self::Tensor, rows: &[u32]) -> Result<Self::Tensor>;

    /// Zeros in the shape of an f32 tensor.
    fn zeros_like(&mut self, tensor: &Self::Tensor) -> Result<Self::Tensor>;

    /// `tensor *= factor`, in f32.
    fn scale(&mut self, tensor: &mut Self::Tensor, factor: f32) -> Result<()>;

    /// An f32 input after its norm, in f32 or in the device's precision. It spares many products a norm each.
    fn norm(&mut self, input: Input<'_, Self>, precision: Precision) -> Result<Self::Tensor>;

    /// `residual += scale * norm(tensor)`
    fn add_norm(
        &mut self,
        tensor: &Self::Tensor,
        norm: &Self::Norm,
        scale: f32,
        residual: &mut Self::Tensor,
    ) -> Result<()>;

    /// `matrix(input)`, in f32.
    fn linear(&mut self, input: Input<'_, Self>, matrix: &Self::Matrix) -> Result<Self::Tensor>;

    /// `residual += scale * matrix(input)`
    fn linear_add(
        &mut self,
        input: Input<'_, Self>,
        matrix: &Self::Matrix,
        scale: f32,
        residual: &mut Self::Tensor,
    ) -> Result<()>;

    /// `activation(matrix(input))`, or `activation(gate(input)) * up(input)`, in the device's precision.
    fn linear_activation(
        &mut self,
        input: Input<'_, Self>,
        matrix: &Self::Matrix,
        activation: Activation,
    ) -> Result<Self::Tensor>;

    /// `activation(matrix(input)) * values`, in the device's precision. The values are in that, or in f32.
    fn linear_gate(
        &mut self,
        input: Input<'_, Self>,
        matrix: &Self::Matrix,
        activation: Activation,
        values: &Self::Tensor,
    ) -> Result<Self::Tensor>;

    /// Chooses the experts of each row of f32 logits.
    fn route(&mut self, logits: &Self::Tensor, router: Router<'_, Self>) -> Result<Self::Routes>;

    /// [`Device::linear_activation`] of each row with each of its experts. The result has a row for each slot.
    fn experts_activation(
        &mut self,
        input: Input<'_, Self>,
        routes: &Self::Routes,
        experts: &[Self::Matrix],
        activation: Activation,
    ) -> Result<Self::Tensor>;

    /// `residual[row] += scale * weight * expert(activations[slot])` for each slot, in one fixed order.
    fn experts_add(
        &mut self,
        activations: &Self::Tensor,
        routes: &Self::Routes,
        experts: &[Self::Matrix],
        scale: f32,
        residual: &mut Self::Tensor,
    ) -> Result<()>;

    /// Runs the projections of a [`Weights::Heads`] matrix from `first_part` on, one for each of `steps`.
    fn linear_heads(
        &mut self,
        input: Input<'_, Self>,
        matrix: &Self::Matrix,
        nodes: &Self::Nodes,
        first_part: usize,
        steps: &[HeadSteps<'_, Self>],
    ) -> Result<Vec<Self::Heads>>;

    /// Lets each query attend to the nodes of its path. The result is in the device's precision.
    ///
    /// The queries' rows are `nodes`, and the keys and values have a row for every node of the trie. A key or a value
    /// that is not finite affects only the queries that see it.
    fn attention(
        &mut self,
        nodes: &Self::Nodes,
        queries: &Self::Heads,
        keys: &Self::Heads,
        values: &Self::Heads,
        terms: ScoreTerms<'_, Self>,
        attention: Attention,
    ) -> Result<Self::Tensor>;

    /// Runs the rule along each path of the trie, all of whose nodes are rows. The result is f32. An input that is not
    /// finite affects only its own node and those below it.
    fn delta_rule(
        &mut self,
        nodes: &Self::Nodes,
        inputs: DeltaInputs<'_, Self>,
        rule: &Self::DeltaRule,
    ) -> Result<Self::Tensor>;

    /// For each list of rows of an f32 input, their sum in the list's order: `[lists, width]`.
    fn sum_rows(&mut self, input: Input<'_, Self>, lists: &[Vec<u32>]) -> Result<Self::Values>;

    /// The log-probability of each pick, under the softmax of `lm_head(input)`. The picks are sorted.
    ///
    /// With a `top_k`, each row's entropy follows, and after it that many pairs of a token and its log-probability.
    /// They are the likeliest, in order, and ties go to the lower token.
    fn log_probs(
        &mut self,
        input: Input<'_, Self>,
        lm_head: &Self::Matrix,
        logits: Logits,
        picks: &[Pick],
        top_k: Option<usize>,
    ) -> Result<Self::Values>;

    /// Waits for the values. The device can be given more work meanwhile.
    fn read(values: Self::Values) -> Result<Vec<f64>>;

    fn clock(&self) -> Box<dyn Clock>;
}

/// How many nodes a device should be given at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchLimits {
    /// Enough to keep the device busy.
    pub target_nodes: usize,
    /// As many as its memory has room for.
    pub most_nodes: usize,
    /// Enough that loading a weight for each batch costs little beside using it.
    pub streaming_nodes: usize,
}

/// A tensor, with the norm that is fused into the start of an operation.
pub struct Input<'a, D: Device> {
    pub tensor: &'a D::Tensor,
    pub norm: Option<&'a D::Norm>,
}

impl<'a, D: Device> Input<'a, D> {
    pub fn plain(tensor: &'a D::Tensor) -> Self {
        Self { tensor, norm: None }
    }

    pub fn shape(&self) -> TensorShape {
        *self.tensor.as_ref()
    }
}

// A derive would ask for `D: Copy`.
impl<D: Device> Clone for Input<'_, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D: Device> Copy for Input<'_, D> {}

/// What happens to the heads of one projection, in this order.
pub struct HeadSteps<'a, D: Device> {
    /// A norm as wide as one head applies to each. One as wide as all of them applies to them together.
    pub norm: Option<&'a D::Norm>,
    pub clip: Option<f32>,
    /// RoPE's table: for each position, its cosines and then its sines. It turns as many values as it is wide.
    pub rope: Option<&'a D::Tensor>,
}

/// A [`Routing`] with its parameters. Each is one f32 row, with a value for each expert.
pub struct Router<'a, D: Device> {
    pub routing: Routing,
    /// It is added to the scores for the choice of experts, and not for their weights.
    pub choice_bias: Option<&'a D::Tensor>,
    /// They multiply the weights, last of all.
    pub expert_scales: Option<&'a D::Tensor>,
}

/// The f32 projections that a [`DeltaRule`] reads. The last two have a column for each value head.
pub struct DeltaInputs<'a, D: Device> {
    pub queries: &'a D::Tensor,
    pub keys: &'a D::Tensor,
    pub values: &'a D::Tensor,
    pub betas: &'a D::Tensor,
    pub time_steps: &'a D::Tensor,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// A query sees only keys that are fewer than this many positions away.
    pub window: Option<usize>,
    /// Whether it sees no later position. If it does, the trie must share no node.
    pub is_causal: bool,
}

impl Attention {
    /// The positions that a query sees on a path of this length.
    #[inline(always)]
    pub fn seen(&self, position: usize, length: usize) -> Range<usize> {
        let window = self.window.unwrap_or(usize::MAX);
        let end = if self.is_causal { position + 1 } else { position.saturating_add(window).min(length) };
        (position + 1).saturating_sub(window)..end
    }
}

/// What joins the dot products of queries and keys in the softmax.
pub struct ScoreTerms<'a, D: Device> {
    /// One f32 row, with a logit for each head that has no value.
    pub sinks: Option<&'a D::Tensor>,
    pub relative: Option<RelativeScores<'a, D>>,
}

impl<D: Device> Default for ScoreTerms<'_, D> {
    fn default() -> Self {
        Self { sinks: None, relative: None }
    }
}

/// Terms that depend on how far apart a query and a key are. They are added to the dot product before its scale.
pub struct RelativeScores<'a, D: Device> {
    /// A key for each bucket, which the query is multiplied by.
    pub keys: Option<&'a D::Heads>,
    /// A query for each bucket, which the key is multiplied by.
    pub queries: Option<&'a D::Heads>,
    /// The bucket of each query position less key position, from `1 - depth` to `depth - 1` of the trie.
    pub bucket_of_distance: &'a [u32],
}

/// What happens to the LM head's outputs before the softmax, in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Logits {
    pub scale: f32,
    pub soft_cap: Option<f32>,
}

/// One token of the distribution at one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pick {
    pub row: u32,
    pub token: u32,
}
