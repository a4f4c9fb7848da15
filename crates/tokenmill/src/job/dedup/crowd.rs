//! A second search among rows that are all nearly alike, as under one long template.
//!
//! Most of their least hashes are the template's, so bands cannot tell a copy from the others. The 5-grams that few of
//! them have can.

use std::cmp::Reverse;

use foldhash::HashMap;

/// Shingles are sorted by hash, so each row's first ones are a sample in which rows agree.
const SAMPLED_SHINGLES: usize = 64;
/// A shingle that more rows have had is taken for part of a template.
const MOST_HOLDERS: u32 = 16;

/// The sampled shingles of the rows so far, by half of their bits.
#[derive(Default)]
pub(super) struct Crowd(HashMap<u32, Holders>);

#[derive(Clone, Copy, Default)]
struct Holders {
    count: u32,
    latest: u32,
}

impl Crowd {
    /// Returns earlier rows that have some of its rare shingles. Those that have the most come first.
    pub fn add(&mut self, number: usize, shingles: &[u64]) -> Vec<usize> {
        let mut rows = Vec::new();
        for &shingle in shingles.iter().take(SAMPLED_SHINGLES) {
            let holders = self.0.entry(shingle as u32).or_default();
            if (1..=MOST_HOLDERS).contains(&holders.count) && holders.latest as usize != number {
                rows.push(holders.latest as usize);
            }
            *holders = Holders { count: holders.count.saturating_add(1), latest: number as u32 };
        }
        rows.sort_unstable();
        let mut shared = Vec::from_iter(rows.chunk_by(PartialEq::eq).map(|same| (Reverse(same.len()), same[0])));
        shared.sort_unstable();
        shared.into_iter().map(|(_, row)| row).collect()
    }
}
