//! Sequences, arranged into tries.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tokenmill_kernels::Trie;

use crate::memory::lone_sweep_nodes;
use crate::parts::{Group, PartLimits};
use crate::{Error, ModelSpec, Result, Sequence, parts};

/// Sequences that are ready for a device. Those of several read-outs can share one.
pub struct Batch<'a> {
    pub(crate) sequences: Vec<&'a Sequence>,
    /// The parts of a sweep all go through a layer before any goes on to the next.
    pub(crate) sweeps: Vec<Vec<Part>>,
}

/// Sequences that share one trie.
pub(crate) struct Part {
    /// Their indices in the batch, in the trie's order of sequences.
    pub sequences: Vec<usize>,
    pub trie: Arc<Trie>,
    /// Each node's, for an encoder.
    pub token_types: Vec<u32>,
    /// That of one of the texts. RoPE treats the others alike.
    pub text_length: usize,
}

impl Part {
    fn node_count(&self) -> usize {
        self.trie.tokens().len()
    }
}

impl<'a> Batch<'a> {
    /// A sweep takes one part, and then more until it has `sweep_nodes`. A batch a little over that is one sweep.
    pub(crate) fn new(
        sequences: Vec<&'a Sequence>,
        spec: &ModelSpec,
        limits: PartLimits,
        sweep_nodes: usize,
    ) -> Result<Self> {
        let vocabulary = spec.vocabulary;
        for token in sequences.iter().flat_map(|sequence| sequence.predicted_tokens()) {
            if token as usize >= vocabulary {
                return Err(Error::Token { token, vocabulary });
            }
        }
        // Texts with different frequencies have different states even where their tokens are the same.
        let ropes = Vec::from_iter(spec.attentions().filter_map(|attention| attention.rope.as_ref()));
        let mut by_length: BTreeMap<Option<usize>, Vec<usize>> = BTreeMap::new();
        for (index, sequence) in sequences.iter().enumerate() {
            let shortest_alike = ropes.iter().map(|rope| rope.shortest_alike(sequence.tokens.len())).max();
            by_length.entry(shortest_alike).or_default().push(index);
        }

        let mut parts = Vec::new();
        for alike in by_length.into_values() {
            for Group { indices: group, .. } in parts::cut(&sequences, alike, limits) {
                let members = Vec::from_iter(group.iter().map(|&index| sequences[index]));
                let text_length = members[0].tokens.len();
                let (trie, token_types) = match spec.encoder {
                    Some(_) => whole_texts(&members)?,
                    None => {
                        (Trie::new(&Vec::from_iter(members.iter().map(|each| each.computed_tokens())))?, Vec::new())
                    }
                };
                parts.push(Part { trie: Arc::new(trie), token_types, text_length, sequences: group });
            }
        }
        Ok(Self { sequences, sweeps: sweeps(parts, sweep_nodes) })
    }

    /// Before any are shared.
    pub(crate) fn token_count(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.tokens.len()).sum()
    }

    pub(crate) fn node_count(&self) -> usize {
        self.sweeps.iter().flatten().map(Part::node_count).sum()
    }
}

fn sweeps(parts: Vec<Part>, sweep_nodes: usize) -> Vec<Vec<Part>> {
    if parts.iter().map(Part::node_count).sum::<usize>() <= lone_sweep_nodes(sweep_nodes) {
        return vec![parts];
    }
    let mut sweeps: Vec<Vec<Part>> = Vec::new();
    for part in parts {
        match sweeps.last_mut() {
            Some(sweep) if sweep.iter().map(Part::node_count).sum::<usize>() < sweep_nodes => sweep.push(part),
            _ => sweeps.push(vec![part]),
        }
    }
    sweeps
}

/// An encoder's trie, and each node's token type. Only texts that are wholly equal share their nodes.
fn whole_texts(sequences: &[&Sequence]) -> Result<(Trie, Vec<u32>)> {
    let mut distinct: Vec<&[u32]> = Vec::new();
    let mut token_types = Vec::new();
    let mut seen = HashMap::new();
    let mut originals = Vec::new();
    for sequence in sequences {
        let original = *seen.entry((&sequence.tokens, &sequence.token_types)).or_insert(distinct.len());
        if original == distinct.len() {
            distinct.push(&sequence.tokens);
            token_types.extend(sequence.token_types.iter().flatten());
        }
        originals.push(original);
    }
    Ok((Trie::unshared(&distinct)?.for_copies(&originals), token_types))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_grows_only_to_be_the_only_one() {
        let part = |_| {
            let trie = Arc::new(Trie::new(&[&[1; 10]]).unwrap());
            Part { sequences: vec![0], trie, token_types: Vec::new(), text_length: 10 }
        };
        let lengths = |parts, nodes| Vec::from_iter(sweeps((0..parts).map(part).collect(), nodes).iter().map(Vec::len));
        assert_eq!(lengths(5, 40), [5]);
        assert_eq!(lengths(6, 40), [4, 2]);
        assert_eq!(lengths(3, 0), [1, 1, 1]);
    }
}
