//! Which candidates a mix has, how often, and in what order. Every order is a sort by a seeded hash.

use std::collections::{HashMap, HashSet};

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::pool::Candidate;
use crate::account::wording::{counted, grouped};
use crate::options::Amount;
use crate::{Error, Result};

/// Memory holds a few numbers for each.
const MAX_ROWS: u64 = 2_000_000_000;

/// What one source gives to a mix.
#[derive(Serialize)]
pub(super) struct Contribution {
    pub name: String,
    /// The rows that it could give.
    pub available: u64,
    pub rows: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<u64>,
    /// How often a row of it is in the mix, on average.
    pub epochs: f64,
}

impl Contribution {
    pub fn describe(&self) -> String {
        let Self { name, available, rows, tokens, epochs } = self;
        let tokens = tokens.map(|tokens| format!(" with {}", counted(tokens, "token"))).unwrap_or_default();
        let repeats = if rows > available { format!(", so its rows repeat {epochs:.2} times") } else { String::new() };
        format!("{name} gives {}{tokens} from its {}{repeats}", counted(*rows, "row"), grouped(*available))
    }
}

/// Whole shares that add up to `total`. The largest remainders are rounded up.
pub(super) fn shares(weights: &[f64], total: u64) -> Vec<u64> {
    let sum: f64 = weights.iter().sum();
    let exact = Vec::from_iter(weights.iter().map(|weight| weight / sum * total as f64));
    let mut shares = Vec::from_iter(exact.iter().map(|&share| share as u64));
    let mut by_remainder = Vec::from_iter(0..weights.len());
    by_remainder.sort_by(|&a, &b| exact[b].fract().total_cmp(&exact[a].fract()));
    let missing = total.saturating_sub(shares.iter().sum());
    for source in by_remainder.into_iter().take(missing as usize) {
        shares[source] += 1;
    }
    shares
}

fn random(seed: u64, words: [u64; 2]) -> u64 {
    xxh3_64_with_seed(bytemuck::cast_slice(&words), seed)
}

/// The mix, shuffled. A source gives each row that brings it nearer to its share, and all before any again.
pub(super) fn draw(candidates: &[Candidate], shares: &[u64], seed: u64) -> Result<Vec<usize>> {
    let sources = || candidates.chunk_by(|a, b| a.source == b.source).zip(shares);
    let rows_of = |(own, &share): (&[Candidate], &u64)| {
        share as f64 * own.len() as f64 / own.iter().map(|candidate| candidate.size).sum::<u64>() as f64
    };
    if sources().map(rows_of).sum::<f64>() > MAX_ROWS as f64 {
        return Err(Error::Usage(format!("the mix would be over the limit of {} rows", grouped(MAX_ROWS))));
    }
    let mut drawn = Vec::new();
    let mut first = 0;
    for (own, &share) in sources() {
        let mut order = Vec::from_iter(first..first + own.len());
        order.sort_by_cached_key(|&number| random(seed, [0, number as u64]));
        let mut size = 0;
        let mut has_given_all = true;
        while has_given_all {
            for &number in &order {
                if size + candidates[number].size / 2 >= share {
                    has_given_all = false;
                    continue;
                }
                size += candidates[number].size;
                drawn.push((random(seed, [1, drawn.len() as u64]), number));
            }
        }
        first += own.len();
    }
    if drawn.is_empty() {
        return Err(Error::Usage("the mix is too small for a single row".into()));
    }
    drawn.sort_unstable();
    Ok(drawn.into_iter().map(|(_, number)| number).collect())
}

/// Takes about `amount` out of the mix. Rows that open alike go together, so that no prompt is on both sides.
pub(super) fn hold_out(
    mix: &mut Vec<usize>,
    candidates: &[Candidate],
    amount: Amount,
    seed: u64,
) -> Result<Vec<usize>> {
    let mut sizes: HashMap<u64, usize> = HashMap::new();
    for &number in mix.iter() {
        *sizes.entry(candidates[number].opening).or_default() += 1;
    }
    let mut groups = Vec::from_iter(sizes);
    groups.sort_by_cached_key(|&(opening, _)| (random(seed, [2, opening]), opening));
    let mut room = amount.of(mix.len());
    let mut held = HashSet::new();
    for (opening, size) in groups {
        if size <= room {
            room -= size;
            held.insert(opening);
        }
    }
    let total = counted(mix.len() as u64, "row");
    let validation = Vec::from_iter(mix.extract_if(.., |number| held.contains(&candidates[*number].opening)));
    if validation.is_empty() || mix.is_empty() {
        let cause = "rows with the same first user message stay together, and each side needs some";
        return Err(Error::Usage(format!("`--holdout` cannot split these {total}: {cause}")));
    }
    Ok(validation)
}
