//! Merging a word's symbols: always the pair of the lowest rank, and the leftmost of equals.

use foldhash::{HashMap, HashMapExt};

use super::model::TokenIds;
use super::tournament::Tournament;
use crate::tokenizer::vocabulary::Merge;

pub(super) struct Merges(HashMap<(u32, u32), Merged>);

#[derive(Clone, Copy)]
struct Merged {
    rank: u32,
    id: u32,
}

const NO_MERGE: Merged = Merged { rank: Tournament::OUT, id: 0 };

/// The working memory of [`Merges::apply`]. A symbol keeps its position until it is merged into the one before it.
#[derive(Default)]
pub(super) struct Pairs {
    links: Vec<Link>,
    /// The rank of the pair that starts at each position.
    ranks: Tournament,
}

/// A symbol's neighbours, which lie outside the word at its ends, and what it would make with the next.
#[derive(Clone, Copy)]
struct Link {
    previous: usize,
    next: usize,
    merged_id: u32,
}

impl Merges {
    /// `None` if one names a token that the vocabulary lacks.
    pub fn new(merges: &[Merge], token_ids: &TokenIds) -> Option<Self> {
        let mut by_pair = HashMap::with_capacity(merges.len());
        let mut joined = String::new();
        for (Merge(left, right), rank) in merges.iter().zip(0..) {
            joined.clear();
            joined.push_str(&left.0);
            joined.push_str(&right.0);
            let pair = (*token_ids.get(&*left.0)?, *token_ids.get(&*right.0)?);
            by_pair.insert(pair, Merged { rank, id: *token_ids.get(&*joined)? });
        }
        Some(Self(by_pair))
    }

    /// Leaves the merged symbols at the front, and returns their number.
    pub fn apply(&self, symbols: &mut [u32], pairs: &mut Pairs) -> usize {
        let Pairs { links, ranks } = pairs;
        links.clear();
        ranks.start((0..symbols.len()).map(|position| {
            let merged = self.of_pair(symbols, position, position + 1);
            links.push(Link { previous: position.wrapping_sub(1), next: position + 1, merged_id: merged.id });
            merged.rank
        }));

        while let Some(position) = ranks.winner() {
            let Link { previous, next: absorbed, merged_id } = links[position];
            let next = links[absorbed].next;
            symbols[position] = merged_id;
            let with_next = self.of_pair(symbols, position, next);
            let with_previous = self.of_pair(symbols, previous, position);
            links[position] = Link { previous, next, merged_id: with_next.id };
            ranks.set(absorbed, Tournament::OUT);
            ranks.set(position, with_next.rank);
            if let Some(link) = links.get_mut(next) {
                link.previous = position;
            }
            if let Some(link) = links.get_mut(previous) {
                link.merged_id = with_previous.id;
                ranks.set(previous, with_previous.rank);
            }
        }

        let mut kept = 0;
        let mut position = 0;
        while let Some(link) = links.get(position) {
            symbols[kept] = symbols[position];
            kept += 1;
            position = link.next;
        }
        kept
    }

    #[inline(always)]
    fn of_pair(&self, symbols: &[u32], left: usize, right: usize) -> Merged {
        let (Some(&left), Some(&right)) = (symbols.get(left), symbols.get(right)) else { return NO_MERGE };
        self.0.get(&(left, right)).copied().unwrap_or(NO_MERGE)
    }
}
