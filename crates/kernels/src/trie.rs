//! A batch of token sequences in which each distinct prefix appears once.
//!
//! Kernels index memory by a trie's nodes. So its fields are private, and only sequences can make one.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::error::ensure;

pub fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    // Whole runs are compared as vectors, since many texts may share thousands of tokens.
    const RUN: usize = 16;
    let equal_runs = a.as_chunks::<RUN>().0.iter().zip(b.as_chunks::<RUN>().0).take_while(|(a, b)| a == b).count();
    let start = equal_runs * RUN;
    start + a[start..].iter().zip(&b[start..]).take_while(|(a, b)| a == b).count()
}

/// The order of slices, found faster.
pub fn token_order(a: &[u32], b: &[u32]) -> Ordering {
    let shared = common_prefix(a, b);
    a.get(shared).cmp(&b.get(shared))
}

/// Nodes are numbered depth first.
#[derive(Debug)]
pub struct Trie {
    tokens: Vec<u32>,
    positions: Vec<u32>,
    paths: Vec<Path>,
    path_of_sequence: Vec<usize>,
}

/// One sequence of a [`Trie`].
#[derive(Debug)]
pub struct Path {
    nodes: Vec<u32>,
    shared: usize,
}

impl Path {
    /// The node at each position.
    pub fn nodes(&self) -> &[u32] {
        &self.nodes
    }

    /// How many leading nodes are those of the path before. The rest, at least one, are new and consecutive.
    pub fn shared(&self) -> usize {
        self.shared
    }
}

impl Trie {
    fn empty(sequences: &[&[u32]]) -> Result<Self> {
        let has_tokens = !sequences.is_empty() && sequences.iter().all(|tokens| !tokens.is_empty());
        ensure!("trie", has_tokens, "a batch and each of its sequences need a token");
        let total: usize = sequences.iter().map(|tokens| tokens.len()).sum();
        ensure!("trie", i32::try_from(total).is_ok(), "{total} tokens are too many for one batch");
        let path_of_sequence = (0..sequences.len()).collect();
        Ok(Self { tokens: Vec::new(), positions: Vec::new(), paths: Vec::new(), path_of_sequence })
    }

    /// Each sequence gets nodes of its own, in their order. That is for models in which a token sees later ones.
    pub fn unshared(sequences: &[&[u32]]) -> Result<Self> {
        let mut trie = Self::empty(sequences)?;
        sequences.iter().for_each(|tokens| trie.add_path(tokens, 0));
        Ok(trie)
    }

    /// The same nodes, for other sequences. Each is given as the index of its equal among the present ones.
    pub fn for_copies(self, originals: &[usize]) -> Self {
        Self { path_of_sequence: originals.iter().map(|&original| self.path_of_sequence[original]).collect(), ..self }
    }

    pub fn new(sequences: &[&[u32]]) -> Result<Self> {
        let mut trie = Self::empty(sequences)?;
        // Once sorted, a sequence shares no more with any earlier one than with the one just before it.
        let mut order: Vec<usize> = (0..sequences.len()).collect();
        order.sort_unstable_by(|&a, &b| token_order(sequences[a], sequences[b]));
        let mut previous: &[u32] = &[];
        for index in order {
            let tokens = sequences[index];
            let shared = common_prefix(previous, tokens);
            if shared < tokens.len() {
                trie.add_path(tokens, shared);
            }
            trie.path_of_sequence[index] = trie.paths.len() - 1;
            previous = tokens;
        }
        Ok(trie)
    }

    fn add_path(&mut self, tokens: &[u32], shared: usize) {
        let mut nodes = self.paths.last().map_or(Vec::new(), |path| path.nodes[..shared].to_vec());
        nodes.extend((self.tokens.len() as u32..).take(tokens.len() - shared));
        self.tokens.extend(&tokens[shared..]);
        self.positions.extend(shared as u32..tokens.len() as u32);
        self.paths.push(Path { nodes, shared });
    }

    /// Each node's token.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Each node's position on its paths.
    pub fn positions(&self) -> &[u32] {
        &self.positions
    }

    pub fn paths(&self) -> &[Path] {
        &self.paths
    }

    /// The node at each position of one of the sequences that it was made from.
    pub fn nodes_of(&self, sequence: usize) -> &[u32] {
        &self.paths[self.path_of_sequence[sequence]].nodes
    }

    /// The length of the longest path.
    pub fn depth(&self) -> usize {
        self.paths.iter().map(|path| path.nodes.len()).max().unwrap_or(0)
    }
}

/// Some nodes of a trie, in ascending order. They are the rows of a tensor.
#[derive(Clone, Debug)]
pub struct Nodes {
    trie: Arc<Trie>,
    nodes: Vec<u32>,
    positions: Vec<u32>,
}

impl Nodes {
    pub fn all(trie: &Arc<Trie>) -> Self {
        Self { trie: trie.clone(), nodes: (0..trie.tokens.len() as u32).collect(), positions: trie.positions.clone() }
    }

    /// `nodes` may be in any order, and may repeat.
    pub fn some(trie: &Arc<Trie>, mut nodes: Vec<u32>) -> Result<Self> {
        nodes.sort_unstable();
        nodes.dedup();
        let exist = nodes.last().is_some_and(|&last| (last as usize) < trie.tokens.len());
        ensure!("nodes", exist, "expected some of the trie's {} nodes", trie.tokens.len());
        let positions = nodes.iter().map(|&node| trie.positions[node as usize]).collect();
        Ok(Self { trie: trie.clone(), nodes, positions })
    }

    pub fn trie(&self) -> &Trie {
        &self.trie
    }

    pub fn count(&self) -> usize {
        self.nodes.len()
    }

    /// Each row's node.
    pub fn ids(&self) -> &[u32] {
        &self.nodes
    }

    /// Each row's token.
    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        self.nodes.iter().map(|&node| self.trie.tokens[node as usize])
    }

    /// Each row's depth, which is its position for RoPE and for sliding windows.
    pub fn positions(&self) -> &[u32] {
        &self.positions
    }

    pub fn row_of(&self, node: u32) -> Option<u32> {
        self.nodes.binary_search(&node).ok().map(|row| row as u32)
    }

    /// For each path of the trie, the rows that hold its new nodes. Every row is in exactly one range.
    pub fn rows_by_path(&self) -> impl Iterator<Item = Range<usize>> {
        self.trie.paths.iter().map(|path| {
            let first = path.nodes[path.shared];
            let last = path.nodes[path.nodes.len() - 1];
            self.nodes.partition_point(|&node| node < first)..self.nodes.partition_point(|&node| node <= last)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn each_distinct_prefix_is_one_node() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let sequences: Vec<Vec<u32>> =
                (0..random.usize(1..8)).map(|_| (0..random.usize(1..6)).map(|_| random.u32(..2)).collect()).collect();
            let trie = Arc::new(Trie::new(&sequences.iter().map(Vec::as_slice).collect::<Vec<_>>()).unwrap());
            let prefixes: HashSet<_> =
                sequences.iter().flat_map(|tokens| (1..=tokens.len()).map(|length| &tokens[..length])).collect();
            assert_eq!(trie.tokens().len(), prefixes.len());

            let all = Nodes::all(&trie);
            for (index, tokens) in sequences.iter().enumerate() {
                let found = trie.nodes_of(index).iter().map(|&node| node as usize);
                let found: Vec<_> = found.map(|node| (trie.tokens()[node], all.positions()[node])).collect();
                assert_eq!(found, tokens.iter().copied().zip(0..).collect::<Vec<_>>());
            }
            assert!(all.rows_by_path().flatten().eq(0..all.count()));
        }
    }

    #[test]
    fn tokens_are_ordered_as_slices_are_wherever_they_part() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let shared = random.usize(..70);
            let mut tokens = |next| [vec![5; shared], vec![next; random.usize(..40)]].concat();
            let (lower, higher) = (tokens(3), tokens(1 << 8));
            assert_eq!(common_prefix(&lower, &higher), shared);
            assert_eq!(token_order(&lower, &higher), lower.cmp(&higher));
            assert_eq!(token_order(&higher, &lower), higher.cmp(&lower));
        }
    }

    #[test]
    fn nodes_that_do_not_exist_are_refused() {
        assert!(Trie::new(&[]).is_err() && Trie::new(&[&[1], &[]]).is_err());
        let trie = Arc::new(Trie::new(&[&[1, 2]]).unwrap());
        assert!(Nodes::some(&trie, vec![]).is_err() && Nodes::some(&trie, vec![0, 2]).is_err());
    }
}
