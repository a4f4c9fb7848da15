//! Cutting a batch into parts that a device can work on at once.

use tokenmill_kernels::{BatchLimits, common_prefix};

use crate::Sequence;

/// A cut has its prefix computed again. So a part grows until it is this many times that prefix.
const PREFIX_MULTIPLE: usize = 64;
/// For that, it may be this many times its target, or twice the prefix.
const MAX_GROWTH: usize = 4;

/// Cuts some of the sequences into groups within the limits. Sorting them keeps those together that share the most.
pub(crate) fn cut(sequences: &[&Sequence], mut indices: Vec<usize>, limits: BatchLimits) -> Vec<Vec<usize>> {
    indices.sort_by_key(|&index| (sequences[index].computed_tokens(), &sequences[index].token_types));
    let mut groups = Vec::new();
    let mut group: Vec<usize> = Vec::new();
    let mut nodes = 0;
    for index in indices {
        let length = sequences[index].computed_tokens().len();
        let shared = group.last().map_or(0, |&last| shared_nodes(sequences[last], sequences[index]));
        let new_nodes = length - shared;
        if !group.is_empty() && new_nodes > 0 && nodes + new_nodes > most_nodes(limits, shared) {
            groups.push(std::mem::take(&mut group));
            nodes = length;
        } else {
            nodes += new_nodes;
        }
        group.push(index);
    }
    groups.push(group);
    groups
}

/// An encoder's texts share their nodes only if they are wholly equal.
fn shared_nodes(first: &Sequence, second: &Sequence) -> usize {
    let is_equal = first.tokens == second.tokens && first.token_types == second.token_types;
    if first.token_types.is_some() && !is_equal {
        return 0;
    }
    common_prefix(first.computed_tokens(), second.computed_tokens())
}

/// How large a part may be, where a cut would have `shared` nodes computed again.
fn most_nodes(limits: BatchLimits, shared: usize) -> usize {
    let largest = (MAX_GROWTH * limits.target_nodes).max(2 * shared);
    (PREFIX_MULTIPLE * shared).clamp(limits.target_nodes, largest).min(limits.most_nodes)
}

#[cfg(test)]
mod tests {
    use tokenmill_kernels::Trie;

    use super::*;
    use crate::Read;

    /// The nodes of each part, for 400 texts of 20 tokens of their own after one of `prompts` prompts.
    fn part_nodes(prompts: u32, prompt_length: usize, most_nodes: usize) -> Vec<usize> {
        let sequence = |text: u32| {
            let tokens = [vec![text % prompts; prompt_length], vec![1000 + text; 20]].concat();
            Sequence::new(tokens, vec![Read::state(prompt_length + 19)])
        };
        let sequences = Vec::from_iter((0..400).map(sequence));
        let limits = BatchLimits { target_nodes: 2048, most_nodes, streaming_nodes: 0 };
        let nodes = |group: Vec<usize>| {
            let texts = Vec::from_iter(group.iter().map(|&index| &sequences[index].tokens[..]));
            Trie::new(&texts).unwrap().tokens().len()
        };
        cut(&Vec::from_iter(&sequences), (0..400).collect(), limits).into_iter().map(nodes).collect()
    }

    #[test]
    fn texts_that_share_nothing_fill_the_target() {
        assert_eq!(part_nodes(1, 0, usize::MAX), [2040, 2040, 2040, 1880]);
    }

    #[test]
    fn a_long_prompt_stays_with_its_texts() {
        assert_eq!(part_nodes(4, 3000, usize::MAX), [3000 + 100 * 20; 4]);
        assert_eq!(part_nodes(1, 20_000, usize::MAX), [20_000 + 400 * 20]);
    }

    #[test]
    fn no_part_of_several_texts_outgrows_the_device() {
        assert_eq!(part_nodes(2, 3000, 4000), [4000; 8]);
    }
}
