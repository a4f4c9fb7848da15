//! One head's gated delta rule over one chunk, as matrix products. It is f32 in either precision, as transformers' is.
//!
//! With `d[i]` for the decay from the chunk's start to position `i`, and `S` for the state at its start:
//!
//! ```text
//! update[i] = beta[i] * (value[i] - d[i] * key[i] · S - Σ(j < i) d[i] / d[j] * (key[i] · key[j]) * update[j])
//! output[i] = d[i] * query[i] · S + Σ(j ≤ i) d[i] / d[j] * (query[i] · key[j]) * update[j]
//! next S    = d[last] * S + Σ(j) d[last] / d[j] * key[j]ᵀ update[j]
//! ```

use super::buffer::stride_for;
use super::matrix::set_columns;
use crate::isa::math::{exp, multiply_by};
use crate::isa::{Isa, LANES, PANEL, Product, ROW_SLACK, Upcoming, panel_steps, vectors, vectors_mut};

/// The positions of a chunk. Its keys make one panel.
pub(super) const CHUNK: usize = PANEL;
/// The keys' rows, and then the queries'.
const ROWS: usize = 2 * CHUNK;

/// Both widths are padded to whole panels. A state is `[value_width / PANEL][key_width][PANEL]`.
pub(super) struct Chunk<'a> {
    key_width: usize,
    value_width: usize,
    key_stride: usize,
    value_stride: usize,
    keys_and_queries: &'a mut [f32],
    /// The values, in whose place the outputs are left.
    values: &'a mut [f32],
    pub betas: [f32; CHUNK],
    /// The logarithm of `d`.
    pub log_decays: [f32; CHUNK],
    decays: [f32; CHUNK],
    /// `[key_width][CHUNK]`
    transposed_keys: &'a mut [f32],
    /// The product of each key and query with each key.
    overlaps: &'a mut [f32],
    /// The product of each key and query with the state.
    recalled: &'a mut [f32],
    /// `[value_width / PANEL][CHUNK][PANEL]`
    updates: &'a mut [f32],
}

impl<'a> Chunk<'a> {
    /// The sizes of its buffers.
    pub fn sizes(key_width: usize, value_width: usize) -> [usize; 6] {
        [
            (ROWS + ROW_SLACK) * stride_for(key_width),
            CHUNK * stride_for(value_width),
            key_width * CHUNK,
            (ROWS + ROW_SLACK) * CHUNK,
            (ROWS + ROW_SLACK) * stride_for(value_width),
            value_width * CHUNK,
        ]
    }

    pub fn new(key_width: usize, value_width: usize, mut memory: &'a mut [f32]) -> Self {
        let [keys_and_queries, values, transposed_keys, overlaps, recalled, updates] =
            Self::sizes(key_width, value_width).map(|size| memory.split_off_mut(..size).expect("there is room"));
        Self {
            key_width,
            value_width,
            key_stride: stride_for(key_width),
            value_stride: stride_for(value_width),
            keys_and_queries,
            values,
            betas: [0.0; CHUNK],
            log_decays: [0.0; CHUNK],
            decays: [0.0; CHUNK],
            transposed_keys,
            overlaps,
            recalled,
            updates,
        }
    }

    #[inline(always)]
    pub fn key(&mut self, position: usize) -> &mut [f32] {
        &mut self.keys_and_queries[position * self.key_stride..][..self.key_width]
    }

    #[inline(always)]
    pub fn query(&mut self, position: usize) -> &mut [f32] {
        self.key(CHUNK + position)
    }

    /// After [`Chunk::compute_outputs`], it is the output.
    #[inline(always)]
    pub fn value(&mut self, position: usize) -> &mut [f32] {
        &mut self.values[position * self.value_stride..][..self.value_width]
    }

    /// For the first `count` positions. Nothing that lies at a later position reaches an earlier one's output.
    #[inline(always)]
    pub fn compute_outputs<S: Isa>(&mut self, isa: S, state: &[f32], count: usize) {
        let Self { key_width, key_stride, value_stride, .. } = *self;
        let keys = &*self.keys_and_queries;
        set_columns(self.transposed_keys, 0, CHUNK, |position| &keys[position * key_stride..][..key_width]);
        for first in [0, CHUNK] {
            let a = Left { values: &keys[first * key_stride..], stride: key_stride, rows: count, depth: key_width };
            multiply(isa, a, self.transposed_keys, &mut self.overlaps[first * CHUNK..], CHUNK, false);
            multiply(isa, a, state, &mut self.recalled[first * value_stride..], value_stride, false);
        }
        self.decays = self.log_decays;
        for values in vectors_mut(&mut self.decays) {
            isa.store(exp(isa, isa.load(values)), values);
        }
        for position in 0..count {
            self.decay_overlaps(isa, position);
            self.solve(isa, position);
        }
    }

    #[inline(always)]
    fn decay_overlaps<S: Isa>(&mut self, isa: S, position: usize) {
        let own = isa.splat(self.log_decays[position]);
        for (index, earlier) in vectors(&self.log_decays).iter().enumerate().take(position / LANES + 1) {
            let decay = exp(isa, isa.sub(own, isa.load(earlier)));
            for row in [position, CHUNK + position] {
                let overlaps = &mut vectors_mut(&mut self.overlaps[row * CHUNK..])[index];
                isa.store(isa.mul(isa.load(overlaps), decay), overlaps);
            }
        }
    }

    /// One step of the forward substitution, which gives a position its update and its output.
    #[inline(always)]
    fn solve<S: Isa>(&mut self, isa: S, position: usize) {
        const WIDE: usize = PANEL / LANES;
        let decay = isa.splat(self.decays[position]);
        let beta = isa.splat(self.betas[position]);
        let of_key = &self.overlaps[position * CHUNK..][..=position];
        let of_query = &self.overlaps[(CHUNK + position) * CHUNK..][..=position];
        for (panel, updates) in self.updates.chunks_exact_mut(CHUNK * PANEL).enumerate() {
            let updates = vectors_mut(updates).as_chunks_mut::<WIDE>().0;
            let place = |row: usize| row * self.value_stride + panel * PANEL;
            let mut predicted = [isa.splat(0.0); WIDE];
            let mut output = predicted;
            for half in 0..WIDE {
                predicted[half] = isa.mul(decay, isa.load(&vectors(&self.recalled[place(position)..])[half]));
                output[half] = isa.mul(decay, isa.load(&vectors(&self.recalled[place(CHUNK + position)..])[half]));
            }
            for ((update, &of_key), &of_query) in updates[..position].iter().zip(of_key).zip(of_query) {
                for half in 0..WIDE {
                    let update = isa.load(&update[half]);
                    predicted[half] = isa.mul_add(isa.splat(of_key), update, predicted[half]);
                    output[half] = isa.mul_add(isa.splat(of_query), update, output[half]);
                }
            }
            let values = vectors_mut(&mut self.values[place(position)..]);
            for half in 0..WIDE {
                let update = isa.mul(beta, isa.sub(isa.load(&values[half]), predicted[half]));
                isa.store(update, &mut updates[position][half]);
                isa.store(isa.mul_add(isa.splat(of_query[position]), update, output[half]), &mut values[half]);
            }
        }
    }

    /// Takes the state past a whole chunk whose outputs have been computed.
    #[inline(always)]
    pub fn advance<S: Isa>(&mut self, isa: S, state: &mut [f32]) {
        let last = self.log_decays[CHUNK - 1];
        let mut remaining = self.log_decays;
        for values in vectors_mut(&mut remaining) {
            isa.store(exp(isa, isa.sub(isa.splat(last), isa.load(values))), values);
        }
        let a = Left { values: self.transposed_keys, stride: CHUNK, rows: self.key_width, depth: CHUNK };
        let panels = state.chunks_exact_mut(self.key_width * PANEL).zip(self.updates.chunks_exact_mut(CHUNK * PANEL));
        for (state, updates) in panels {
            for (update, decay) in updates.chunks_exact_mut(PANEL).zip(remaining) {
                multiply_by(isa, update, decay);
            }
            multiply_by(isa, state, self.decays[CHUNK - 1]);
            multiply(isa, a, updates, state, PANEL, true);
        }
    }
}

/// A product's left side.
#[derive(Clone, Copy)]
struct Left<'a> {
    values: &'a [f32],
    stride: usize,
    rows: usize,
    depth: usize,
}

/// It is not inlined, so that its callers share one copy of the kernel.
#[inline(never)]
fn multiply<S: Isa>(isa: S, left: Left<'_>, panels: &[f32], sums: &mut [f32], c_stride: usize, accumulate: bool) {
    let Left { values: a, stride: a_stride, rows, depth } = left;
    isa.enter(
        #[inline(always)]
        || {
            let panel = |column: usize| &panels[column * depth..][..PANEL * depth];
            for (column, beside) in panel_steps(0..panels.len() / depth, S::pairs_panels::<f32>()) {
                let b = panel(column);
                let beside = beside.map(panel);
                let c = &mut sums[column..];
                Product { rows, a, a_stride, b, beside, c, c_stride, accumulate, upcoming: Upcoming::NONE }.run(isa);
            }
        },
    );
}
