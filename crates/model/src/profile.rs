//! Where a run's arithmetic and time went.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tokenmill_kernels::Trie;

use crate::config::Wiring;
use crate::{Config, Read, Sequence};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Embedding,
    Projections,
    Attention,
    Mlp,
    Vocabulary,
    ReadOut,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Cost {
    /// Useful floating-point operations: none for padding, masked scores or shared tokens.
    pub flops: f64,
    pub seconds: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Profile {
    pub tokens: u64,
    /// What is left of `tokens` once prefixes are shared.
    pub tokens_computed: u64,
    pub work: BTreeMap<Work, Cost>,
}

impl Profile {
    /// Counts the arithmetic of a batch whose last layer is cut to `kept`.
    pub(crate) fn new(config: &Config, sequences: &[&Sequence], trie: &Trie, kept: &[u32]) -> Self {
        let (geometry, nodes) = (config.geometry, trie.tokens.len() as f64);
        let [hidden, intermediate, head_dim] =
            [geometry.hidden, geometry.intermediate, geometry.head_dim].map(|n| n as f64);
        let (queries, keys) = (geometry.heads as f64 * head_dim, geometry.kv_heads as f64 * head_dim);
        let rows = nodes * (config.layers() - 1) as f64 + kept.len() as f64;
        let mlp_matrices = if matches!(config.wiring, Wiring::NeoX { .. }) { 2.0 } else { 3.0 };

        let scores = config.windows.iter().enumerate().map(|(layer, window)| {
            let seen = |position: u32| (position as usize + 1).min(window.unwrap_or(usize::MAX));
            match layer + 1 < config.layers() {
                true => trie.positions.iter().map(|&position| seen(position)).sum::<usize>(),
                false => kept.iter().map(|&node| seen(trie.positions[node as usize])).sum(),
            }
        });
        let has_head =
            sequences.iter().flat_map(|sequence| &sequence.reads).any(|read| matches!(read, Read::LogProb(_)));
        let multiply_adds = [
            (Work::Projections, 2.0 * hidden * (rows * queries + nodes * config.layers() as f64 * keys)),
            (Work::Attention, 2.0 * queries * scores.sum::<usize>() as f64),
            (Work::Mlp, mlp_matrices * rows * hidden * intermediate),
            (Work::Vocabulary, if has_head { (kept.len() * config.vocabulary) as f64 * hidden } else { 0.0 }),
        ];
        Self {
            tokens: sequences.iter().map(|sequence| sequence.tokens.len() as u64).sum(),
            tokens_computed: trie.tokens.len() as u64,
            work: multiply_adds.map(|(work, count)| (work, Cost { flops: 2.0 * count, seconds: 0.0 })).into(),
        }
    }

    pub(crate) fn time<T>(&mut self, work: Work, run: impl FnOnce() -> T) -> T {
        let (start, result) = (Instant::now(), run());
        self.work.entry(work).or_default().seconds += start.elapsed().as_secs_f64();
        result
    }

    pub fn add(&mut self, other: &Self) {
        self.tokens += other.tokens;
        self.tokens_computed += other.tokens_computed;
        for (&work, cost) in &other.work {
            let total = self.work.entry(work).or_default();
            total.flops += cost.flops;
            total.seconds += cost.seconds;
        }
    }
}
