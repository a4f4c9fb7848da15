//! A text's token ids, and which of them the model is to learn.

use std::ops::Range;

use tokenmill_record::{Rejection, Warning, Warnings};

use crate::Overflow;

/// The label that PyTorch's losses skip.
pub const IGNORE: i32 = -100;

/// Why [`Overflow::Drop`] drops a row.
pub const OVER_THE_LIMIT: &str = "over the length limit";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    pub ids: Vec<u32>,
    /// Ranges of positions, in order and apart.
    pub learned: Vec<Range<usize>>,
}

impl Tokens {
    pub fn all_learned(ids: Vec<u32>) -> Self {
        Self { learned: Vec::from_iter(Some(0..ids.len())), ids }
    }

    pub fn learned_count(&self) -> usize {
        self.learned.iter().map(Range::len).sum()
    }

    /// Appends a label for each token, unshifted.
    pub fn write_labels(&self, labels: &mut Vec<i32>) {
        let start = labels.len();
        for range in &self.learned {
            labels.resize(start + range.start, IGNORE);
            labels.extend(self.ids[range.clone()].iter().map(|&id| id as i32));
        }
        labels.resize(start + self.ids.len(), IGNORE);
    }

    /// Brings it within `limit`, and returns the positions that were removed.
    pub fn fit(
        &mut self,
        limit: usize,
        overflow: Overflow,
        bos: Option<u32>,
        warnings: &mut Warnings,
    ) -> Result<Range<usize>, Rejection> {
        let length = self.ids.len();
        let removed = match overflow {
            _ if length <= limit => return Ok(length..length),
            Overflow::Drop => return Err(Rejection::Dropped(OVER_THE_LIMIT)),
            Overflow::Right => limit..length,
            Overflow::Left => {
                let kept = usize::from(limit > 1 && self.ids.first() == bos.as_ref());
                kept..kept + length - limit
            }
        };
        warnings.add(Warning::Cut);
        self.ids.drain(removed.clone());
        let moved = |position: usize| position - (position.clamp(removed.start, removed.end) - removed.start);
        self.learned.retain_mut(|range| {
            *range = moved(range.start)..moved(range.end);
            range.start < range.end
        });
        Ok(removed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_keeps_each_remaining_token_with_its_label() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let length = random.usize(1..20);
            let limit = random.usize(1..20);
            let mut learned = Vec::new();
            for position in 0..length {
                if random.bool() {
                    learned.push(position..position + 1);
                }
            }
            let whole = Tokens { ids: (7..7 + length as u32).collect(), learned };
            let labels_of = |tokens: &Tokens| {
                let mut labels = Vec::new();
                tokens.write_labels(&mut labels);
                labels
            };
            for overflow in [Overflow::Left, Overflow::Right] {
                let mut cut = whole.clone();
                cut.fit(limit, overflow, Some(7), &mut Warnings::default()).unwrap();
                let expected: Vec<i32> = cut.ids.iter().map(|&id| labels_of(&whole)[id as usize - 7]).collect();
                assert_eq!((cut.ids.len(), labels_of(&cut)), (length.min(limit), expected));
                assert!(cut.ids[0] == 7 || limit == 1);
            }
        }
    }
}
