//! The gated delta rule over a trie. A task takes one value head along one walk.

use std::ops::Range;

use super::Cpu;
use super::buffer::View;
use super::delta_chunk::{CHUNK, Chunk};
use super::norm::PaddedNorm;
use super::tasks::wanted_tasks;
use super::tensor::Tensor;
use super::workers::Workers;
use crate::isa::math::{activate, multiply_by};
use crate::isa::{Element, Isa, LANES, PANEL, vectors, vectors_mut};
use crate::{Activation, DeltaInputs, DeltaRule, DeltaShape, NormShape, Segment, Trie, Walk};

pub struct PackedDeltaRule {
    shape: DeltaShape,
    /// Of the queries, the keys and the values.
    convolutions: [Convolution; 3],
    decay_rates: Vec<f32>,
    time_step_bias: Vec<f32>,
    norm: PaddedNorm,
}

impl AsRef<DeltaShape> for PackedDeltaRule {
    fn as_ref(&self) -> &DeltaShape {
        &self.shape
    }
}

impl PackedDeltaRule {
    pub(super) fn new(rule: &DeltaRule, shape: DeltaShape) -> Self {
        let (queries, rest) = rule.convolution.split_at(shape.key_width() * shape.taps);
        let (keys, values) = rest.split_at(queries.len());
        let parts = [(queries, shape.key_dim), (keys, shape.key_dim), (values, shape.value_dim)];
        Self {
            shape,
            convolutions: parts.map(|(weights, head_dim)| Convolution::new(weights, head_dim, rule)),
            decay_rates: rule.decay_rates.clone(),
            time_step_bias: rule.time_step_bias.clone(),
            norm: PaddedNorm::new(&rule.norm, NormShape { width: shape.value_dim }),
        }
    }
}

struct Convolution {
    head_dim: usize,
    /// A head's width with its padding.
    width: usize,
    taps: usize,
    /// `[head][tap][width]`
    weights: Vec<f32>,
    activation: Activation,
}

impl Convolution {
    fn new(stored: &[f32], head_dim: usize, rule: &DeltaRule) -> Self {
        let taps = rule.shape.taps;
        let width = head_dim.next_multiple_of(PANEL);
        let mut weights = vec![0.0; stored.len() / head_dim * width];
        for (channel, stored) in stored.chunks(taps).enumerate() {
            for (tap, &weight) in stored.iter().enumerate() {
                weights[(channel / head_dim * taps + tap) * width + channel % head_dim] = weight;
            }
        }
        Self { head_dim, width, taps, weights, activation: rule.activation }
    }

    /// Copies what a head reads at these positions of a path into `window`, with zeros before the path's start.
    #[inline(always)]
    fn gather(&self, input: View<'_, f32>, head: usize, path: &[u32], positions: Range<usize>, window: &mut [f32]) {
        let history = self.taps - 1;
        for (shifted, row) in (positions.start..positions.end + history).zip(window.chunks_exact_mut(self.width)) {
            let (values, padding) = row.split_at_mut(self.head_dim);
            match shifted.checked_sub(history) {
                Some(at) => {
                    values.copy_from_slice(&input.row(path[at] as usize)[head * self.head_dim..][..self.head_dim])
                }
                None => values.fill(0.0),
            }
            padding.fill(0.0);
        }
    }

    /// A node's rows lie too far apart for the processor to see them coming.
    #[inline(always)]
    fn prefetch<S: Isa>(&self, isa: S, input: View<'_, f32>, head: usize, node: u32) {
        isa.prefetch_values(input.row(node as usize)[head * self.head_dim..].as_ptr(), self.head_dim);
    }

    /// Convolves and activates the window's position `offset`, and returns the squared length of the result.
    #[inline(always)]
    fn apply<S: Isa>(&self, isa: S, head: usize, window: &[f32], offset: usize, output: &mut [f32]) -> f32 {
        let size = self.taps * self.width;
        let weights = vectors(&self.weights[head * size..][..size]);
        let window = vectors(&window[offset * self.width..][..size]);
        let mut squares = isa.splat(0.0);
        for (index, output) in vectors_mut(output).iter_mut().enumerate() {
            let mut sum = isa.splat(0.0);
            for tap in 0..self.taps {
                let at = tap * (self.width / LANES) + index;
                sum = isa.mul_add(isa.load(&weights[at]), isa.load(&window[at]), sum);
            }
            isa.store(activate::<S, f32>(isa, self.activation, sum), output);
        }
        // An activation need not leave the padding zero.
        output[self.head_dim..].fill(0.0);
        for values in vectors(output) {
            squares = isa.mul_add(isa.load(values), isa.load(values), squares);
        }
        isa.sum_lanes(squares)
    }
}

pub(super) fn run<S: Isa, A: Element>(
    workers: &mut Workers<S, A>,
    trie: &Trie,
    inputs: DeltaInputs<'_, Cpu>,
    rule: &PackedDeltaRule,
    output: &mut Tensor,
) {
    let isa = workers.isa;
    let DeltaShape { value_heads, value_dim, taps, .. } = rule.shape;
    let [key_width, _, value_width] = rule.convolutions.each_ref().map(|convolution| convolution.width);
    let state_size = key_width * value_width;
    let chunk_size: usize = Chunk::sizes(key_width, value_width).iter().sum();
    let window_size = (CHUNK + taps) * key_width.max(value_width);
    let walks = Walk::plan(trie, CHUNK, wanted_tasks().div_ceil(value_heads));
    let output = output.shared::<f32>();

    workers.run(
        walks.len() * value_heads,
        #[inline(always)]
        |task, scratch| {
            let walk = &walks[task / value_heads];
            let head = task % value_heads;
            let (state, saved) = scratch.sums.sized((1 + walk.slots) * state_size).split_at_mut(state_size);
            let (window, memory) = scratch.spare.sized(window_size + chunk_size).split_at_mut(window_size);
            let mut chunk = Chunk::new(key_width, value_width, memory);

            for Segment { path, positions, load, save } in &walk.segments {
                let path = &trie.paths()[*path];
                match load {
                    Some(slot) => state.copy_from_slice(&saved[slot * state_size..][..state_size]),
                    None if positions.start == 0 => state.fill(0.0),
                    None => {}
                }
                for start in positions.clone().step_by(CHUNK) {
                    let own = start..positions.end.min(start + CHUNK);
                    fill_chunk(isa, &mut chunk, window, &inputs, rule, head, path.nodes(), own.clone());
                    chunk.compute_outputs(isa, state, own.len());
                    for position in own.start.max(path.shared())..own.end {
                        rule.norm.apply(isa, chunk.value(position - start), &mut window[..value_width]);
                        let node = path.nodes()[position] as usize;
                        // SAFETY: a node is new on one path, and each head of each path is in one task.
                        unsafe { output.part(node, head * value_dim, value_dim) }.copy_from_slice(&window[..value_dim]);
                    }
                    if own.len() == CHUNK {
                        chunk.advance(isa, state);
                    }
                }
                if let Some(slot) = save {
                    saved[slot * state_size..][..state_size].copy_from_slice(state);
                }
            }
        },
    );
}

/// Gives the chunk one value head's inputs at these positions of a path.
#[inline(always)]
#[expect(clippy::too_many_arguments)]
fn fill_chunk<S: Isa>(
    isa: S,
    chunk: &mut Chunk<'_>,
    window: &mut [f32],
    inputs: &DeltaInputs<'_, Cpu>,
    rule: &PackedDeltaRule,
    value_head: usize,
    path: &[u32],
    positions: Range<usize>,
) {
    let DeltaShape { key_heads, value_heads, key_dim, .. } = rule.shape;
    let key_head = value_head / (value_heads / key_heads);
    // Each with its head, and the length that it is scaled to.
    let parts = [
        (inputs.queries, key_head, Some((key_dim as f32).sqrt().recip())),
        (inputs.keys, key_head, Some(1.0)),
        (inputs.values, value_head, None),
    ];
    for (part, (convolution, (input, head, length))) in rule.convolutions.iter().zip(parts).enumerate() {
        let input = input.view::<f32>();
        convolution.gather(input, head, path, positions.clone(), window);
        for offset in 0..positions.len() {
            if let Some(&upcoming) = path.get(positions.end + offset) {
                convolution.prefetch(isa, input, head, upcoming);
            }
            let row = match part {
                0 => chunk.query(offset),
                1 => chunk.key(offset),
                _ => chunk.value(offset),
            };
            let squares = convolution.apply(isa, head, window, offset, row);
            if let Some(length) = length {
                multiply_by(isa, row, length / (squares + DeltaRule::LENGTH_EPSILON).sqrt());
            }
        }
    }

    let mut log_decay = 0.0;
    for (offset, &node) in path[positions].iter().enumerate() {
        let time_step = inputs.time_steps.view::<f32>().row(node as usize)[value_head];
        log_decay -= rule.decay_rates[value_head] * softplus(time_step + rule.time_step_bias[value_head]);
        chunk.log_decays[offset] = log_decay;
        chunk.betas[offset] = inputs.betas.view::<f32>().row(node as usize)[value_head];
    }
    for betas in vectors_mut(&mut chunk.betas) {
        isa.store(activate::<S, f32>(isa, Activation::Sigmoid, isa.load(betas)), betas);
    }
}

/// From PyTorch's threshold on, it equals its argument in f32.
fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}
