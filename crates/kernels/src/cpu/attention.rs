//! Attention over a trie, in tiles, with an online softmax. Its memory is linear in the length.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::buffer::stride_for;
use super::heads::MAX_HEAD;
use super::keys::{KEY_BLOCK, KeyBlocks, KeyPanels};
use super::relative::{Distances, Terms};
use super::softmax::{Query, STRIP, Strip};
use super::tensor::{Heads, Tensor};
use super::workers::Workers;
use crate::isa::math::multiply_by;
use crate::isa::{Element, Isa, LANES, PANEL, Product, ROW_SLACK, Upcoming, panel_steps, vectors, vectors_mut};
use crate::{Attention, HeadsShape, Nodes};

/// About this many queries share each block of keys while it is in the cache.
const TASK_QUERIES: usize = 192;
// `Terms` has room for no more queries in a task, or in a strip.
const _: () = assert!(TASK_QUERIES <= KEY_BLOCK && STRIP <= PANEL);

/// [`Nodes`], with their trie cut into blocks of keys.
pub struct PlannedNodes {
    nodes: Nodes,
    pub(super) key_blocks: KeyBlocks,
}

impl AsRef<Nodes> for PlannedNodes {
    fn as_ref(&self) -> &Nodes {
        &self.nodes
    }
}

impl PlannedNodes {
    pub(super) fn new(nodes: Nodes) -> Self {
        Self { key_blocks: KeyBlocks::new(nodes.trie()), nodes }
    }

    /// Cuts the rows into tasks, where each row has `group` queries for a key head.
    fn spans(&self, group: usize) -> Vec<Span> {
        let step = (TASK_QUERIES / group).max(1).next_multiple_of(8);
        let mut spans = Vec::new();
        for (path, rows) in self.nodes.rows_by_path().enumerate() {
            spans
                .extend(rows.clone().step_by(step).map(|first| Span { path, rows: first..rows.end.min(first + step) }));
        }
        spans
    }
}

/// Consecutive rows that lie on one path.
struct Span {
    path: usize,
    rows: Range<usize>,
}

/// [`crate::ScoreTerms`], with its tables packed.
pub(super) struct PackedTerms<'a> {
    pub sinks: Option<&'a Tensor>,
    pub distances: Option<Distances<'a>>,
}

pub(super) fn attend<S: Isa, A: Element>(
    workers: &mut Workers<S, A>,
    nodes: &PlannedNodes,
    queries: &Heads,
    panels: &KeyPanels,
    terms: &PackedTerms<'_>,
    attention: Attention,
    output: &mut Tensor,
) {
    let isa = workers.isa;
    let HeadsShape { kv_heads, head_dim, .. } = *queries.as_ref();
    let group = queries.as_ref().group();
    let width = head_dim.next_multiple_of(PANEL);
    let stride = stride_for(KEY_BLOCK);
    let strip_rows = STRIP / S::FASTEST_ROW_STEP * S::FASTEST_ROW_STEP;
    let output_stride = stride_for(width);
    let positions = nodes.nodes.positions();
    let spans = nodes.spans(group);
    let queries = queries.tensor.view::<A>();
    let panels = panels.view::<A>();
    let attention_output = output.shared::<A>();
    let upcoming = Upcoming::NONE;

    workers.run(
        kv_heads * spans.len(),
        #[inline(always)]
        |task, scratch| {
            let head = task / spans.len();
            let span = &spans[task % spans.len()];
            let path = nodes.nodes.trie().paths()[span.path].nodes();
            let count = span.rows.len() * group;
            let first_query = (head * positions.len() + span.rows.start) * group;
            let padded = count + STRIP.max(ROW_SLACK);
            let state_size = padded * (output_stride + LANES + 1);
            let terms_size = if terms.distances.is_some() { Terms::size(count) } else { 0 };
            let (for_terms, state) = scratch.spare.sized(terms_size + state_size).split_at_mut(terms_size);
            let (outputs, state) = state.split_at_mut(padded * output_stride);
            let (sums, maxima) = state.split_at_mut(padded * LANES);
            sums.fill(0.0);
            maxima.fill(f32::MIN);
            let sums = vectors_mut(sums);
            if let Some(sinks) = terms.sinks {
                // A sink is a first key, whose value is zero.
                let logits = &sinks.view::<f32>().row(0)[head * group..][..group];
                for query in 0..count {
                    maxima[query] = LOG2_E * logits[query % group];
                    sums[query][0] = 1.0;
                }
            }
            let scores = scratch.sums.sized(STRIP * stride);
            let weights = scratch.operand.sized(STRIP * stride);
            let positions = &positions[span.rows.clone()];
            let mut task_queries = Vec::with_capacity(count);
            for (row, &position) in span.rows.clone().zip(positions) {
                let seen = attention.seen(position as usize, path.len());
                for query_head in head * group..(head + 1) * group {
                    task_queries.push(Query { seen: seen.clone(), row, column: query_head * head_dim });
                }
            }
            let distances = terms.distances.as_ref();
            let mut relative = distances.map(|tables| Terms::new(tables, head, span.rows.start, positions, for_terms));

            for (index, runs) in nodes.key_blocks.of_path(span.path).enumerate() {
                let block_start = index * KEY_BLOCK;
                if let Some(relative) = &mut relative {
                    relative.start_block::<S, A>(isa, path, block_start);
                }
                for first in (0..count).step_by(strip_rows) {
                    let rows = strip_rows.min(count - first);
                    let strip_queries = &task_queries[first..][..rows];
                    let offset = |position: usize| position.saturating_sub(block_start).min(KEY_BLOCK);
                    let seen = offset(strip_queries[0].seen.start)..offset(strip_queries[rows - 1].seen.end);
                    if seen.is_empty() {
                        continue;
                    }
                    let covered = seen.start / PANEL * PANEL..seen.end.next_multiple_of(S::DEPTH_STEP);

                    let a = queries.rows_from(first_query + first);
                    let a_stride = queries.stride;
                    for run in runs {
                        let Some(offsets) = run.share_of(&covered) else { continue };
                        for (offset, beside) in panel_steps(offsets, S::pairs_panels::<A>()) {
                            let b = panels.keys(head, run, offset);
                            let beside = beside.map(|offset| panels.keys(head, run, offset));
                            let c = &mut scores[offset..];
                            let c_stride = stride;
                            Product { rows, a, a_stride, b, beside, c, c_stride, accumulate: false, upcoming }.run(isa);
                        }
                    }

                    if let Some(relative) = &mut relative {
                        relative.add::<S, A>(isa, first..first + rows, covered.clone(), scores, stride);
                    }

                    let strip = Strip { rows, stride, covered: covered.clone(), attention };
                    strip.cap(isa, scores);
                    strip.mask(isa, scores, strip_queries, block_start);
                    let shrinks = strip.raise_maxima(isa, scores, &mut maxima[first..][..STRIP]);
                    let is_first_block = strip_queries[0].seen.start / KEY_BLOCK == index;
                    let of_queries = scores.chunks(stride).zip(weights.chunks_mut(stride));
                    for (offset, (scores, weights)) in of_queries.take(rows).enumerate() {
                        let query = first + offset;
                        if is_first_block {
                            // These come from memory while the exponentials keep the processor busy.
                            let Query { row, column, .. } = strip_queries[offset];
                            attention_output.prefetch(isa, row, column, head_dim);
                            queries.prefetch(isa, first_query + query + strip_rows, width);
                        }
                        strip.weigh(isa, scores, maxima[query], shrinks[offset], &mut sums[query], weights);
                    }
                    let outputs = &mut outputs[first * output_stride..];
                    if !is_first_block {
                        for (output, &shrink) in outputs.chunks_mut(output_stride).zip(&shrinks[..rows]) {
                            multiply_by(isa, &mut output[..width], shrink);
                        }
                    }

                    for run in runs {
                        let Some(offsets) = run.share_of(&covered) else { continue };
                        let a = &weights[offsets.start..];
                        let a_stride = stride;
                        let accumulate = !is_first_block || offsets.start > covered.start;
                        for (left, beside) in panel_steps(0..width, S::pairs_panels::<A>()) {
                            let b = panels.values(head, run, left, offsets.clone());
                            let beside = beside.map(|left| panels.values(head, run, left, offsets.clone()));
                            let c = &mut outputs[left..];
                            let c_stride = output_stride;
                            Product { rows, a, a_stride, b, beside, c, c_stride, accumulate, upcoming }.run(isa);
                        }
                    }
                }
            }

            let mut finished = [A::zeroed(); MAX_HEAD];
            for (&Query { row, column, .. }, (output, sum)) in
                task_queries.iter().zip(outputs.chunks(output_stride).zip(&*sums))
            {
                // SAFETY: each head of each row is in one task.
                let target = unsafe { attention_output.part(row, column, head_dim) };
                let share = isa.splat(1.0 / isa.sum_lanes(isa.load(sum)));
                let whole = target.len().is_multiple_of(LANES);
                let converted = if whole { &mut *target } else { &mut finished[..width] };
                for (converted, values) in vectors_mut(converted).iter_mut().zip(vectors(output)) {
                    A::store(isa, isa.mul(isa.load(values), share), converted);
                }
                if !whole {
                    target.copy_from_slice(&finished[..head_dim]);
                }
            }
        },
    );
}
