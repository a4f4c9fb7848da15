//! Log-probabilities, entropies and the likeliest tokens. The logits are reduced block by block, and never held.

use std::sync::Mutex;

use rayon::prelude::*;

use super::buffer::Shared;
use super::linear::{self, BLOCK_COLUMNS, Epilogue, Operand};
use super::matrix::Matrix;
use super::top_tokens::TopTokens;
use super::workers::Workers;
use crate::isa::math::{exp, multiply_by, soft_cap};
use crate::isa::{Element, Isa, vectors, vectors_mut};
use crate::{Logits, Pick};

/// The vocabulary is cut into spans of this many blocks whatever the threads, which fixes the order of summation.
const SPAN_BLOCKS: usize = 8;
const SPAN: usize = SPAN_BLOCKS * BLOCK_COLUMNS;

struct LogSumExp<'a> {
    vocabulary: usize,
    logits: Logits,
    picks: &'a [Pick],
    /// Where each row's picks start, and where the last row's end.
    first_picks: &'a [usize],
    /// The logit of each pick.
    picked: Shared<'a, f32>,
    /// For each row and span.
    running: Shared<'a, Running>,
    /// For each row, or none.
    top_tokens: &'a [Mutex<TopTokens>],
}

/// With `d` for a logit less the largest so far: that largest, the sum of `e^d`, and the sum of `d * e^d`.
#[derive(Clone, Copy)]
struct Running {
    max: f32,
    sum: f32,
    weighted: f32,
}

/// From here down, `e^d` is zero. The bound keeps the padding's `d * e^d` from being NaN.
const LEAST_DIFFERENCE: f32 = -200.0;

impl Epilogue for LogSumExp<'_> {
    fn block_columns(&self, _: usize) -> usize {
        BLOCK_COLUMNS
    }

    fn blocks_per_task(&self) -> usize {
        SPAN_BLOCKS
    }

    #[inline(always)]
    unsafe fn finish<S: Isa>(&self, isa: S, row: usize, column: usize, logits: &mut [f32]) {
        let Logits { scale, soft_cap: cap } = self.logits;
        if let Some(cap) = cap {
            for values in vectors_mut(logits) {
                isa.store(soft_cap(isa, isa.load(values), scale, cap), values);
            }
        } else if scale != 1.0 {
            multiply_by(isa, logits, scale);
        }
        if let Some(padding) = logits.get_mut(self.vocabulary - column..) {
            padding.fill(f32::NEG_INFINITY);
        }
        for pick in self.first_picks[row]..self.first_picks[row + 1] {
            if let Some(&logit) = logits.get((self.picks[pick].token as usize).wrapping_sub(column)) {
                // SAFETY: a pick lies in one row and one block, which is finished once.
                unsafe { self.picked.part(pick, 0, 1)[0] = logit };
            }
        }

        let mut block_max = isa.splat(f32::MIN);
        for values in vectors(logits) {
            block_max = isa.max(block_max, isa.load(values));
        }
        let block_max = isa.max_lanes(block_max);
        if let Some(top_tokens) = self.top_tokens.get(row) {
            let real = &logits[..logits.len().min(self.vocabulary - column)];
            top_tokens.lock().expect("no task panics").offer(real, block_max, column);
        }

        // SAFETY: a span of a row belongs to one task.
        let running = unsafe { &mut self.running.part(row, column / SPAN, 1)[0] };
        let max = running.max.max(block_max);
        let mut sum = isa.splat(0.0);
        let mut weighted = isa.splat(0.0);
        for values in vectors(logits) {
            let difference = isa.max(isa.splat(LEAST_DIFFERENCE), isa.sub(isa.load(values), isa.splat(max)));
            let power = exp(isa, difference);
            sum = isa.add(sum, power);
            weighted = isa.mul_add(difference, power, weighted);
        }
        let shift = running.max - max;
        let shrink = if shift == 0.0 { 1.0 } else { shift.exp() };
        *running = Running {
            max,
            sum: running.sum * shrink + isa.sum_lanes(sum),
            weighted: (running.weighted + running.sum * shift) * shrink + isa.sum_lanes(weighted),
        };
    }
}

/// One row's whole distribution.
struct Distribution {
    max: f64,
    log_sum: f64,
    entropy: f64,
}

impl Distribution {
    fn of(spans: &[Running]) -> Self {
        let max = spans.iter().fold(f64::MIN, |max, span| max.max(span.max.into()));
        let mut sum = 0.0;
        let mut weighted = 0.0;
        for span in spans {
            let shift = f64::from(span.max) - max;
            sum += f64::from(span.sum) * shift.exp();
            weighted += (f64::from(span.weighted) + f64::from(span.sum) * shift) * shift.exp();
        }
        Self { max, log_sum: sum.ln(), entropy: sum.ln() - weighted / sum }
    }

    fn log_prob(&self, logit: f32) -> f64 {
        f64::from(logit) - self.max - self.log_sum
    }
}

pub(super) fn log_probs<S: Isa, A: Element>(
    workers: &mut Workers<S, A>,
    input: Operand<'_>,
    lm_head: &Matrix,
    logits: Logits,
    picks: &[Pick],
    top_k: Option<usize>,
) -> Vec<f64> {
    let rows = input.tensor.as_ref().rows;
    let spans = lm_head.columns.div_ceil(SPAN);
    let first_picks: Vec<_> = (0..=rows).map(|row| picks.partition_point(|pick| (pick.row as usize) < row)).collect();
    let mut picked = vec![f32::NAN; picks.len()];
    let mut running = vec![Running { max: f32::MIN, sum: 0.0, weighted: 0.0 }; rows * spans];
    let count = top_k.unwrap_or(0);
    let top_tokens: Vec<_> = (0..if count > 0 { rows } else { 0 }).map(|_| Mutex::new(TopTokens::new(count))).collect();
    let epilogue = LogSumExp {
        vocabulary: lm_head.as_ref().outputs(),
        logits,
        picks,
        first_picks: &first_picks,
        picked: Shared::new(&mut picked, 1),
        running: Shared::new(&mut running, spans),
        top_tokens: &top_tokens,
    };
    linear::multiply(workers, input, lm_head, 0..lm_head.columns, &epilogue);

    let distributions: Vec<_> = running.par_chunks(spans).map(Distribution::of).collect();
    let log_prob = |(pick, logit): (&Pick, f32)| distributions[pick.row as usize].log_prob(logit);
    let mut values: Vec<f64> = picks.iter().zip(picked).map(log_prob).collect();
    if top_k.is_some() {
        values.resize(picks.len() + rows * (1 + 2 * count), 0.0);
        let of_rows = values[picks.len()..].par_chunks_mut(1 + 2 * count).zip(&distributions);
        of_rows.enumerate().for_each(|(row, (values, distribution))| {
            values[0] = distribution.entropy;
            let Some(top_tokens) = top_tokens.get(row) else { return };
            let mut top_tokens = top_tokens.lock().expect("no task panics");
            for (pair, &(logit, token)) in values[1..].as_chunks_mut().0.iter_mut().zip(top_tokens.finish()) {
                *pair = [token.into(), distribution.log_prob(logit)];
            }
        });
    }
    values
}
