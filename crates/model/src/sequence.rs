//! What a job asks of the model.

use std::ops::Range;

use serde::Serialize;

/// Tokens, and at least one [`Read`] that covers at least one of them.
#[derive(Clone, Debug, Serialize)]
pub struct Sequence {
    pub tokens: Vec<u32>,
    /// For an encoder: which text of a pair each token belongs to.
    pub token_types: Option<Vec<u32>>,
    pub reads: Vec<Read>,
}

impl Sequence {
    /// How many of a model's layers its deepest read needs.
    pub fn depth(&self, layer_count: usize) -> usize {
        self.reads.iter().map(|read| read.depth.unwrap_or(layer_count)).max().unwrap_or(0)
    }

    pub fn new(tokens: Vec<u32>, reads: Vec<Read>) -> Self {
        Self { tokens, token_types: None, reads }
    }

    /// The tokens that the reads depend on.
    pub fn computed_tokens(&self) -> &[u32] {
        let last_read = || self.reads.iter().map(|read| read.positions.end).max().unwrap_or(0);
        if self.token_types.is_some() { &self.tokens } else { &self.tokens[..last_read()] }
    }

    /// The tokens whose log-probabilities are read.
    pub(crate) fn predicted_tokens(&self) -> impl Iterator<Item = u32> {
        let of_read = |read: &'_ Read| match &read.reduction {
            Reduction::NextTokenLogProbs => self.tokens[read.positions.start + 1..=read.positions.end].to_vec(),
            Reduction::LogProbsOf(tokens) => tokens.clone(),
            _ => Vec::new(),
        };
        self.reads.iter().flat_map(of_read)
    }

    /// How many values its reads give, in a model of this width.
    pub fn value_count(&self, hidden: usize) -> usize {
        let of_read = |read: &Read| match &read.reduction {
            Reduction::Sum | Reduction::Head => hidden,
            Reduction::Each => read.positions.len() * hidden,
            Reduction::NextTokenLogProbs | Reduction::Entropy => read.positions.len(),
            Reduction::LogProbsOf(tokens) => read.positions.len() * tokens.len(),
            Reduction::Likeliest(count) => read.positions.len() * 2 * count,
        };
        self.reads.iter().map(of_read).sum()
    }
}

/// Some rows of one layer's hidden states, and what to make of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Read {
    /// How many layers come before it. `None` is all of them.
    pub(crate) depth: Option<usize>,
    /// Whether the states pass through the final norm.
    pub(crate) is_normed: bool,
    pub(crate) positions: Range<usize>,
    #[serde(flatten)]
    pub(crate) reduction: Reduction,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "reduction", content = "argument", rename_all = "snake_case")]
pub(crate) enum Reduction {
    Sum,
    Each,
    Head,
    NextTokenLogProbs,
    LogProbsOf(Vec<u32>),
    Entropy,
    Likeliest(usize),
}

impl Read {
    fn new(positions: Range<usize>, reduction: Reduction) -> Self {
        Self { depth: None, is_normed: true, positions, reduction }
    }

    /// Of the distributions from which the tokens at these positions were drawn. They start after the first.
    fn before(targets: Range<usize>, reduction: Reduction) -> Self {
        Self::new(targets.start - 1..targets.end - 1, reduction)
    }

    /// The sum of the final states at these positions: `hidden` values.
    pub fn sum(positions: Range<usize>) -> Self {
        Self::new(positions, Reduction::Sum)
    }

    pub fn state(position: usize) -> Self {
        Self::sum(position..position + 1)
    }

    /// The state at each of these positions.
    pub fn states(positions: Range<usize>) -> Self {
        Self::new(positions, Reduction::Each)
    }

    /// The outputs of the reward head that an [`crate::ExternalModel`] has.
    pub fn head(position: usize) -> Self {
        Self::new(position..position + 1, Reduction::Head)
    }

    /// The log-probability of the token at each of these positions.
    pub fn log_probs(targets: Range<usize>) -> Self {
        Self::before(targets, Reduction::NextTokenLogProbs)
    }

    pub fn entropies(targets: Range<usize>) -> Self {
        Self::before(targets, Reduction::Entropy)
    }

    /// For each position, `count` pairs of a token and its log-probability, the likeliest first.
    pub fn likeliest(targets: Range<usize>, count: usize) -> Self {
        Self::before(targets, Reduction::Likeliest(count))
    }

    /// The log-probability of each of these tokens, as the one that follows a position.
    pub fn log_probs_after(position: usize, tokens: Vec<u32>) -> Self {
        Self::new(position..position + 1, Reduction::LogProbsOf(tokens))
    }

    /// The same read, of the states after this many layers. 0 reads the embeddings.
    pub fn after_layers(self, count: usize) -> Self {
        Self { depth: Some(count), ..self }
    }

    pub fn without_final_norm(self) -> Self {
        Self { is_normed: false, ..self }
    }
}
