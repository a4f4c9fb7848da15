//! Cutting a batch into parts that a device can work on at once.

use tokenmill_kernels::{common_prefix, token_order};

use crate::Sequence;

/// A cut has its prefix computed again. So a part grows until it is this many times that prefix.
const PREFIX_MULTIPLE: usize = 32;
/// For that, it may always be this many times one of its texts.
const TEXT_MULTIPLE: usize = 4;

/// How many nodes a part should have.
#[derive(Clone, Copy)]
pub struct PartLimits {
    pub target_nodes: usize,
    /// How far it may grow to share a prefix, unless its texts are long.
    pub grown_nodes: usize,
    /// Only a lone text may have more.
    pub most_nodes: usize,
}

/// The indices of a part's sequences, and the nodes of their trie.
#[derive(Default)]
pub(crate) struct Group {
    pub indices: Vec<usize>,
    nodes: usize,
}

/// How many nodes the parts of one batch would have in all.
pub fn computed_nodes(sequences: &[&Sequence], limits: PartLimits) -> usize {
    cut(sequences, (0..sequences.len()).collect(), limits).iter().map(|group| group.nodes).sum()
}

/// Cuts some of the sequences into groups within the limits. Sorting them keeps those together that share the most.
pub(crate) fn cut(sequences: &[&Sequence], mut indices: Vec<usize>, limits: PartLimits) -> Vec<Group> {
    indices.sort_by(|&a, &b| {
        let [a, b] = [sequences[a], sequences[b]];
        token_order(a.computed_tokens(), b.computed_tokens()).then_with(|| a.token_types.cmp(&b.token_types))
    });
    let mut groups = Vec::new();
    let mut group = Group::default();
    for index in indices {
        let length = sequences[index].computed_tokens().len();
        let shared = group.indices.last().map_or(0, |&last| shared_nodes(sequences[last], sequences[index]));
        let new_nodes = length - shared;
        if group.nodes > 0 && new_nodes > 0 && group.nodes + new_nodes > room(limits, length, shared) {
            groups.push(std::mem::take(&mut group));
            group.nodes = length;
        } else {
            group.nodes += new_nodes;
        }
        group.indices.push(index);
    }
    groups.push(group);
    groups
}

/// An encoder's texts share their nodes only if they are wholly equal.
fn shared_nodes(first: &Sequence, second: &Sequence) -> usize {
    let is_equal = || first.tokens == second.tokens && first.token_types == second.token_types;
    if first.token_types.is_some() && !is_equal() {
        return 0;
    }
    common_prefix(first.computed_tokens(), second.computed_tokens())
}

/// How large a part may grow for a text of this length, of which a cut would have `shared` nodes computed again.
fn room(limits: PartLimits, length: usize, shared: usize) -> usize {
    let largest = limits.grown_nodes.max(TEXT_MULTIPLE * length);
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
        let limits = PartLimits { target_nodes: 2048, grown_nodes: 8192, most_nodes };
        let nodes = |group: Group| {
            let texts = Vec::from_iter(group.indices.iter().map(|&index| &sequences[index].tokens[..]));
            assert_eq!(group.nodes, Trie::new(&texts).unwrap().tokens().len());
            group.nodes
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
    fn a_part_grows_with_its_prompt_as_far_as_it_may() {
        assert_eq!(part_nodes(1, 100, usize::MAX), [3200, 3200, 1900]);
        assert_eq!(part_nodes(1, 1000, usize::MAX), [8180, 1820]);
    }

    #[test]
    fn long_responses_share_their_long_prompt() {
        let sequence = |text| Sequence::new([vec![0; 9000], vec![text; 5000]].concat(), vec![Read::state(13_999)]);
        let sequences = [1, 2, 3, 4, 5, 6].map(sequence);
        let limits = PartLimits { target_nodes: 2048, grown_nodes: 8192, most_nodes: usize::MAX };
        assert_eq!(computed_nodes(&sequences.each_ref(), limits), 9000 + 6 * 5000);
    }

    #[test]
    fn no_part_of_several_texts_outgrows_the_device() {
        assert_eq!(part_nodes(2, 3000, 4000), [4000; 8]);
    }
}
