//! What a job asks of the model, and the trie that computes each shared prefix once.

use std::ops::Range;

use tokenmill_kernels::{Path, Trie};

use crate::Result;
use crate::embedding::Embedding;

/// Something to read from a sequence's final hidden states.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Read {
    /// The sum of the states at these positions: `hidden` values.
    Sum(Range<usize>),
    /// The summed log-probability of the tokens at these positions, which start after the first: one value.
    LogProb(Range<usize>),
    /// A position's state after the embedding and after each layer, each through the final norm:
    /// `(layers + 1) * hidden` values.
    EveryLayer(usize),
}

impl Read {
    pub fn state(position: usize) -> Self {
        Self::Sum(position..position + 1)
    }

    /// The positions whose states it needs.
    pub(crate) fn positions(&self) -> Range<usize> {
        match self {
            Self::Sum(positions) => positions.clone(),
            Self::LogProb(targets) => targets.start - 1..targets.end - 1,
            Self::EveryLayer(position) => *position..position + 1,
        }
    }
}

/// Tokens, and at least one [`Read`] that covers at least one of them.
#[derive(Clone, Debug)]
pub struct Sequence {
    pub tokens: Vec<u32>,
    pub reads: Vec<Read>,
}

impl Sequence {
    /// The tokens up to the last that any read depends on.
    fn needed(&self) -> &[u32] {
        &self.tokens[..self.reads.iter().map(|read| read.positions().end).max().unwrap_or(0)]
    }
}

pub fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// The number of distinct prefixes, which is the number of tokens that the decoder computes.
pub fn count_nodes(sequences: &[Sequence]) -> usize {
    let mut sorted: Vec<&[u32]> = sequences.iter().map(Sequence::needed).collect();
    sorted.sort_unstable();
    let shared: usize = sorted.windows(2).map(|pair| common_prefix(pair[0], pair[1])).sum();
    sorted.iter().map(|tokens| tokens.len()).sum::<usize>() - shared
}

/// Sequences that are ready for a device.
pub struct Batch<'a> {
    pub(crate) sequences: Vec<&'a Sequence>,
    pub(crate) trie: Trie,
    /// Each sequence's path in the trie.
    pub(crate) path_of: Vec<usize>,
    /// `[nodes, hidden]`
    pub(crate) embedded: Vec<f32>,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(sequences: Vec<&'a Sequence>, embedding: &Embedding) -> Result<Self> {
        let (trie, path_of) = build_trie(&sequences);
        Ok(Self { embedded: embedding.look_up(&trie.tokens)?, sequences, trie, path_of })
    }
}

fn build_trie(sequences: &[&Sequence]) -> (Trie, Vec<usize>) {
    let mut order: Vec<usize> = (0..sequences.len()).collect();
    // Once sorted, a sequence shares no more with any earlier one than with the one just before it.
    order.sort_unstable_by_key(|&index| sequences[index].needed());
    let (mut trie, mut path_of, mut before) = (Trie::default(), vec![0; sequences.len()], &[][..]);
    for index in order {
        let tokens = sequences[index].needed();
        let shared = common_prefix(before, tokens);
        if shared < tokens.len() {
            let mut nodes = trie.paths.last().map_or(Vec::new(), |path| path.nodes[..shared].to_vec());
            nodes.extend((trie.tokens.len() as u32..).take(tokens.len() - shared));
            trie.tokens.extend(&tokens[shared..]);
            trie.positions.extend(shared as u32..tokens.len() as u32);
            trie.paths.push(Path { nodes, shared });
        }
        (path_of[index], before) = (trie.paths.len() - 1, tokens);
    }
    (trie, path_of)
}
