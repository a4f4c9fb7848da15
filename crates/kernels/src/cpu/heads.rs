//! From a projection's sums to heads: norms, clipping and RoPE, fused into the end of the product.

use std::ops::Range;

use super::buffer::{Shared, View};
use super::linear::{BLOCK_COLUMNS, Epilogue, ROWS_AHEAD};
use super::norm::PaddedNorm;
use super::tensor::{Heads, Tensor};
use super::workers::{TASK_ROWS, Workers};
use crate::HeadsShape;
use crate::isa::math::convert;
use crate::isa::{Element, Isa, PANEL, even_part, vectors_mut};

/// The widest head, padding included.
pub(super) const MAX_HEAD: usize = 512;

/// One projection's [`crate::HeadSteps`], and the heads that it fills.
pub(super) struct Projection<'a> {
    pub norm: Option<&'a PaddedNorm>,
    pub clip: Option<f32>,
    pub rope: Option<&'a Tensor>,
    pub output: Heads,
}

/// A [`Projection`] that all tasks can write to.
struct Part<'a, A> {
    norm_of_each_head: Option<&'a PaddedNorm>,
    norm_across_heads: Option<&'a PaddedNorm>,
    clip: Option<f32>,
    /// The table, and how many values it turns.
    rope: Option<(View<'a, f32>, usize)>,
    /// Its heads, among those of all the parts.
    heads: Range<usize>,
    group: usize,
    output: Shared<'a, A>,
}

pub(super) struct SplitHeads<'a, A> {
    head_dim: usize,
    /// A head's width with its padding.
    width: usize,
    positions: &'a [u32],
    parts: Vec<Part<'a, A>>,
}

impl<'a, A: Element> SplitHeads<'a, A> {
    pub fn new(positions: &'a [u32], projections: &'a mut [Projection<'_>]) -> Self {
        let head_dim = projections[0].output.as_ref().head_dim;
        let mut parts: Vec<Part<A>> = Vec::new();
        for projection in projections {
            let shape: HeadsShape = *projection.output.as_ref();
            let first = parts.last().map_or(0, |part| part.heads.end);
            parts.push(Part {
                norm_of_each_head: projection.norm.filter(|norm| norm.width() == head_dim),
                norm_across_heads: projection.norm.filter(|norm| norm.width() != head_dim),
                clip: projection.clip,
                rope: projection.rope.map(|table| (table.view(), table.as_ref().width)),
                heads: first..first + shape.heads,
                group: shape.group(),
                output: projection.output.tensor.shared(),
            });
        }
        Self { head_dim, width: head_dim.next_multiple_of(PANEL), positions, parts }
    }

    /// The columns of a matrix in which the first part starts at the head `first_head`.
    pub fn columns_from(&self, first_head: usize) -> Range<usize> {
        let heads: usize = self.parts.iter().map(|part| part.heads.len()).sum();
        first_head * self.width..(first_head + heads) * self.width
    }

    pub fn has_norm_across_heads(&self) -> bool {
        self.parts.iter().any(|part| part.norm_across_heads.is_some())
    }

    /// Finishes sums that a product has already written.
    pub fn finish_whole_rows<S: Isa>(&self, workers: &mut Workers<S, A>, sums: &mut Tensor) {
        let isa = workers.isa;
        let rows = self.positions.len();
        let columns = sums.as_ref().width;
        let sums = sums.shared::<f32>();
        workers.run(
            rows.div_ceil(TASK_ROWS),
            #[inline(always)]
            |task, scratch| {
                let (joined, normed) = scratch.spare.sized(2 * columns).split_at_mut(columns);
                for row in task * TASK_ROWS..rows.min((task + 1) * TASK_ROWS) {
                    // SAFETY: each row is in one task.
                    let sums = unsafe { sums.part(row, 0, columns) };
                    for part in &self.parts {
                        let Some(norm) = part.norm_across_heads else { continue };
                        // The norm takes the heads without the padding between them.
                        let heads = &mut sums[part.heads.start * self.width..part.heads.end * self.width];
                        for (head, joined) in heads.chunks(self.width).zip(joined.chunks_mut(self.head_dim)) {
                            joined.copy_from_slice(&head[..self.head_dim]);
                        }
                        norm.apply(isa, joined, normed);
                        for (head, normed) in heads.chunks_mut(self.width).zip(normed.chunks(self.head_dim)) {
                            head[..self.head_dim].copy_from_slice(normed);
                        }
                    }
                    // SAFETY: each row is finished once, in one task.
                    unsafe { self.finish(isa, row, 0, sums) }
                }
            },
        );
    }
}

impl<A: Element> Epilogue for SplitHeads<'_, A> {
    fn block_columns(&self, columns: usize) -> usize {
        even_part(columns, (BLOCK_COLUMNS / self.width).max(1) * self.width, self.width)
    }

    #[inline(always)]
    unsafe fn finish<S: Isa>(&self, isa: S, row: usize, column: usize, sums: &mut [f32]) {
        let width = self.width;
        for (head, values) in (column / width..).zip(sums.chunks_exact_mut(width)) {
            let part = self.parts.iter().find(|part| head < part.heads.end).expect("each column is in a part");
            if let Some(norm) = part.norm_of_each_head {
                let mut raw = [0.0; MAX_HEAD];
                raw[..width].copy_from_slice(values);
                norm.apply(isa, &raw, values);
            }
            if let Some(clip) = part.clip {
                for values in vectors_mut(values) {
                    isa.store(isa.min(isa.splat(clip), isa.max(isa.splat(-clip), isa.load(values))), values);
                }
            }
            if let Some((table, rotary_dim)) = &part.rope {
                rotate(isa, values, &table.row(self.positions[row] as usize)[..*rotary_dim]);
            }
            let head = head - part.heads.start;
            let output_row = (head / part.group * self.positions.len() + row) * part.group + head % part.group;
            part.output.prefetch(isa, output_row + ROWS_AHEAD * part.group, 0, width);
            // SAFETY: each head of each row has a row of its own in the output, and is finished once.
            convert(isa, values, unsafe { part.output.part(output_row, 0, width) });
        }
    }
}

/// RoPE in transformers' layout, which pairs each value with the one half the rotary width on.
#[inline(always)]
fn rotate<S: Isa>(isa: S, head: &mut [f32], rotation: &[f32]) {
    let (cosines, sines) = rotation.split_at(rotation.len() / 2);
    let (first, second) = head[..rotation.len()].split_at_mut(cosines.len());
    let (first, first_rest) = first.as_chunks_mut();
    let (second, second_rest) = second.as_chunks_mut();
    let (cosines, cosines_rest) = cosines.as_chunks();
    let (sines, sines_rest) = sines.as_chunks();
    for ((first, second), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
        let x = isa.load(first);
        let y = isa.load(second);
        let cos = isa.load(cos);
        let sin = isa.load(sin);
        isa.store(isa.sub(isa.mul(x, cos), isa.mul(y, sin)), first);
        isa.store(isa.add(isa.mul(y, cos), isa.mul(x, sin)), second);
    }
    for ((x, y), (cos, sin)) in first_rest.iter_mut().zip(second_rest).zip(cosines_rest.iter().zip(sines_rest)) {
        let turned = *x * cos - *y * sin;
        *y = *y * cos + *x * sin;
        *x = turned;
    }
}
