//! Attention's online softmax, over the scores of a strip of queries.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use crate::Attention;
use crate::isa::math::{bounded_exp2, exp2, soft_cap};
use crate::isa::{Element, Isa, LANES, vectors, vectors_mut};

/// The queries whose scores are held at once. Few enough to waste little above the diagonal, and one AMX tile.
pub(super) const STRIP: usize = 32;

/// One head of one row.
pub(super) struct Query {
    /// The positions that it sees. From one query of a task to the next, their start and end never decrease.
    pub seen: Range<usize>,
    /// Where its output goes.
    pub row: usize,
    pub column: usize,
}

/// The scores of up to [`STRIP`] queries against part of one block of keys.
pub(super) struct Strip {
    pub rows: usize,
    pub stride: usize,
    /// The keys that have scores, as offsets within the block.
    pub covered: Range<usize>,
    pub attention: Attention,
}

impl Strip {
    /// What turns a score, once capped, into a power of two.
    #[inline(always)]
    fn exponent_scale(&self) -> f32 {
        LOG2_E * if self.attention.soft_cap.is_some() { 1.0 } else { self.attention.scale }
    }

    #[inline(always)]
    pub fn cap<S: Isa>(&self, isa: S, scores: &mut [f32]) {
        let Some(cap) = self.attention.soft_cap else { return };
        for scores in scores.chunks_mut(self.stride).take(self.rows) {
            for values in vectors_mut(&mut scores[self.covered.clone()]) {
                isa.store(soft_cap(isa, isa.load(values), self.attention.scale, cap), values);
            }
        }
    }

    /// Hides what each query does not see, in the block whose first key has the position `block_start`.
    #[inline(always)]
    pub fn mask<S: Isa>(&self, isa: S, scores: &mut [f32], queries: &[Query], block_start: usize) {
        let seen_by_all = queries[self.rows - 1].seen.start..queries[0].seen.end;
        for offset in self.covered.clone().step_by(LANES) {
            let position = block_start + offset;
            if position < seen_by_all.start {
                for (scores, query) in scores[offset..].chunks_mut(self.stride).zip(queries) {
                    hide(isa, scores, &HIDE_BEFORE, query.seen.start.saturating_sub(position));
                }
            }
            if position + LANES > seen_by_all.end {
                for (scores, query) in scores[offset..].chunks_mut(self.stride).zip(queries) {
                    hide(isa, scores, &HIDE_FROM, query.seen.end.saturating_sub(position));
                }
            }
        }
    }

    /// Takes the scores into each query's running maximum. Returns the factors by which earlier sums shrink.
    #[inline(always)]
    pub fn raise_maxima<S: Isa>(&self, isa: S, scores: &[f32], maxima: &mut [f32]) -> [f32; STRIP] {
        // Lanes past the strip's rows keep this value, which leaves the next strip's maxima as they are.
        let mut highest = [f32::NEG_INFINITY; STRIP];
        for (highest, scores) in highest[..self.rows].iter_mut().zip(scores.chunks(self.stride)) {
            let mut max = isa.splat(f32::NEG_INFINITY);
            for values in vectors(&scores[self.covered.clone()]) {
                max = isa.max(max, isa.load(values));
            }
            *highest = isa.max_lanes(max);
        }
        let scale = isa.splat(self.exponent_scale());
        let mut shrinks = [0.0; STRIP];
        for ((shrinks, maxima), highest) in
            vectors_mut(&mut shrinks).iter_mut().zip(vectors_mut(maxima)).zip(vectors(&highest))
        {
            let earlier = isa.load(maxima);
            let raised = isa.max(isa.mul(isa.load(highest), scale), earlier);
            isa.store(raised, maxima);
            isa.store(exp2(isa, isa.sub(earlier, raised)), shrinks);
        }
        shrinks
    }

    /// Turns one query's scores into weights, and adds them to its running sum, lane by lane.
    #[inline(always)]
    pub fn weigh<S: Isa, A: Element>(
        &self,
        isa: S,
        scores: &[f32],
        maximum: f32,
        shrink: f32,
        total: &mut [f32; LANES],
        weights: &mut [A],
    ) {
        let scale = isa.splat(self.exponent_scale());
        let shift = isa.splat(-maximum);
        let mut sum = isa.mul(isa.load(total), isa.splat(shrink));
        let weights = vectors_mut(&mut weights[self.covered.clone()]);
        for (weights, scores) in weights.iter_mut().zip(vectors(&scores[self.covered.clone()])) {
            let weight = bounded_exp2::<S, A>(isa, isa.mul_add(isa.load(scores), scale, shift));
            sum = isa.add(sum, weight);
            A::store(isa, weight, weights);
        }
        isa.store(sum, total);
    }
}

/// Two vectors of bounds. A window onto them gives a vector whose lanes change from one bound to the other.
type Bounds = [[f32; LANES]; 2];
static HIDE_BEFORE: Bounds = [[f32::NEG_INFINITY; LANES], [f32::INFINITY; LANES]];
static HIDE_FROM: Bounds = [[f32::INFINITY; LANES], [f32::NEG_INFINITY; LANES]];

/// Bounds the first vector of `scores`.
#[inline(always)]
fn hide<S: Isa>(isa: S, scores: &mut [f32], bounds: &Bounds, lane: usize) {
    let scores = &mut vectors_mut(scores)[0];
    let bound = &vectors(&bounds.as_flattened()[LANES - lane.min(LANES)..])[0];
    isa.store(isa.min(isa.load(scores), isa.load(bound)), scores);
}
