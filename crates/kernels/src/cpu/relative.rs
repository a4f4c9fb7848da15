//! Attention's terms for the distance between a query and a key, as DeBERTa has them.
//!
//! A table is laid out with a column for each distance. A row's terms for consecutive positions are then a slice of
//! its product with the table. They are computed within attention's tasks, and never leave the cache.

use std::ops::Range;

use super::Cpu;
use super::buffer::{Buffer, View};
use super::keys::KEY_BLOCK;
use super::matrix::set_columns;
use super::tensor::{Heads, Tensor};
use super::workers::Workers;
use crate::isa::math::add_scaled;
use crate::isa::{Element, Isa, LANES, PANEL, Product, Upcoming, panel_steps};
use crate::{HeadsShape, Pool, RelativeScores, TensorShape};

/// The row stride of a product with a table. [`PANEL`] rows and [`KEY_BLOCK`] positions span up to a panel more of
/// distances, and the first of those may lie anywhere in a panel.
const STRIDE: usize = KEY_BLOCK + 2 * PANEL;

/// One layer's tables, with the queries and keys that they are multiplied by.
pub(super) struct Distances<'a> {
    queries: &'a Heads,
    keys: &'a Heads,
    for_queries: Option<DistancePanels>,
    for_keys: Option<DistancePanels>,
}

impl<'a> Distances<'a> {
    pub fn pack<S: Isa, A: Element>(
        workers: &mut Workers<S, A>,
        memory: &Pool<Buffer<u8>>,
        relative: &RelativeScores<'_, Cpu>,
        queries: &'a Heads,
        keys: &'a Heads,
    ) -> Self {
        // A later key is at a lesser distance, and a later query at a greater one.
        let by_query = relative.bucket_of_distance;
        let by_key = Vec::from_iter(by_query.iter().rev().copied());
        let for_queries = relative.keys.map(|table| DistancePanels::pack(workers, memory, table, &by_key));
        let for_keys = relative.queries.map(|table| DistancePanels::pack(workers, memory, table, by_query));
        Self { queries, keys, for_queries, for_keys }
    }
}

struct DistancePanels {
    /// `[head][columns / PANEL][width][PANEL]`
    tensor: Tensor,
    width: usize,
    columns: usize,
    /// The column of a row's own position.
    middle: usize,
}

impl DistancePanels {
    fn pack<S: Isa, A: Element>(
        workers: &mut Workers<S, A>,
        memory: &Pool<Buffer<u8>>,
        table: &Heads,
        buckets: &[u32],
    ) -> Self {
        let HeadsShape { rows: bucket_count, heads, head_dim, precision, .. } = *table.as_ref();
        let width = head_dim.next_multiple_of(PANEL);
        // Positions are padded, and so may go past the longest text.
        let panels_per_head = (buckets.len() + PANEL).div_ceil(PANEL);
        let shape = TensorShape { rows: heads * panels_per_head * width, width: PANEL, precision };
        let mut tensor = Tensor::new(memory, shape);
        let panels = tensor.shared::<A>();
        let table = table.tensor.view::<A>();
        workers.run(
            heads * panels_per_head,
            #[inline(always)]
            |task, _| {
                let head = task / panels_per_head;
                let first = task % panels_per_head * PANEL;
                let bucket = |column: usize| buckets[(first + column).min(buckets.len() - 1)] as usize;
                // SAFETY: each panel is one task.
                let panel = unsafe { panels.part(task * width, 0, PANEL * width) };
                set_columns(panel, 0, PANEL, |column| table.row(head * bucket_count + bucket(column)));
            },
        );
        Self { tensor, width, columns: panels_per_head * PANEL, middle: buckets.len() / 2 }
    }

    /// Multiplies up to [`PANEL`] rows, which lie at the positions `own`. Each row of the result has its terms for the
    /// positions `others`.
    #[inline(never)]
    fn multiply<'a, S: Isa, A: Element>(
        &self,
        isa: S,
        head: usize,
        rows: View<'_, A>,
        own: Range<usize>,
        others: Range<usize>,
        sums: &'a mut [f32],
    ) -> View<'a, f32> {
        let of_first_row = self.middle + others.start - own.start;
        let left = (of_first_row + 1 - own.len()) / PANEL * PANEL;
        let panels = self.tensor.view::<A>().rows_from(head * self.columns / PANEL * self.width);
        let panel = |column: usize| &panels[column * self.width..][..PANEL * self.width];
        let View { values: a, stride: a_stride } = rows;
        let rows = own.len();
        let upcoming = Upcoming::NONE;
        isa.enter(
            #[inline(always)]
            || {
                for (column, beside) in panel_steps(left..of_first_row + others.len(), S::pairs_panels::<A>()) {
                    let b = panel(column);
                    let beside = beside.map(panel);
                    let c = &mut sums[column - left..];
                    Product { rows, a, a_stride, b, beside, c, c_stride: STRIDE, accumulate: false, upcoming }.run(isa);
                }
            },
        );
        // Each row's terms start one column before those of the row above.
        View { values: &sums[of_first_row - left..], stride: STRIDE - 1 }
    }
}

/// The terms of one head of up to [`KEY_BLOCK`] queries, which lie on one path.
pub(super) struct Terms<'a> {
    distances: &'a Distances<'a>,
    head: usize,
    first_row: usize,
    positions: &'a [u32],
    sums: &'a mut [f32],
    /// Those of the current block's keys: `[KEY_BLOCK / PANEL][query][PANEL]`.
    of_keys: &'a mut [f32],
    /// The position at which that block starts.
    block_start: usize,
}

impl<'a> Terms<'a> {
    /// The values of memory that so many queries need.
    pub fn size(queries: usize) -> usize {
        PANEL * STRIDE + (queries + LANES) * KEY_BLOCK
    }

    /// The queries are the rows from `first_row` on.
    pub fn new(
        distances: &'a Distances<'a>,
        head: usize,
        first_row: usize,
        positions: &'a [u32],
        memory: &'a mut [f32],
    ) -> Self {
        let (sums, of_keys) = memory[..Self::size(positions.len())].split_at_mut(PANEL * STRIDE);
        Self { distances, head, first_row, positions, sums, of_keys, block_start: 0 }
    }

    /// Computes the keys' terms for the block that starts at this position of a path, whose nodes are consecutive.
    #[inline(never)]
    pub fn start_block<S: Isa, A: Element>(&mut self, isa: S, path: &[u32], start: usize) {
        self.block_start = start;
        let Some(table) = &self.distances.for_keys else { return };
        let panels = self.of_keys.chunks_mut(self.of_keys.len() / (KEY_BLOCK / PANEL));
        for (first, panel) in (start..path.len()).step_by(PANEL).zip(panels) {
            let own = first..path.len().min(first + PANEL);
            let keys = head_rows::<A>(self.distances.keys, self.head, path[first] as usize);
            for (query, positions) in runs(self.positions) {
                let padded = positions.len().next_multiple_of(LANES);
                let others = positions.start..positions.start + padded;
                let terms = table.multiply(isa, self.head, keys, own.clone(), others, self.sums);
                let panel = &mut panel[query * PANEL..][..padded * PANEL];
                isa.enter(
                    #[inline(always)]
                    || set_columns(panel, 0, own.len(), |key| terms.rows_from(key)),
                );
            }
        }
    }

    /// Adds both terms to the scores of up to [`PANEL`] queries. `offsets` are whole vectors within the block, from the
    /// start of a panel on.
    #[inline(always)]
    pub fn add<S: Isa, A: Element>(
        &mut self,
        isa: S,
        queries: Range<usize>,
        offsets: Range<usize>,
        scores: &mut [f32],
        stride: usize,
    ) {
        if let Some(table) = &self.distances.for_queries {
            let others = self.block_start + offsets.start..self.block_start + offsets.end;
            for (first, own) in runs(&self.positions[queries.clone()]) {
                let rows = head_rows::<A>(self.distances.queries, self.head, self.first_row + queries.start + first);
                let terms = table.multiply(isa, self.head, rows, own.clone(), others.clone(), self.sums);
                for (row, scores) in scores[first * stride..].chunks_mut(stride).take(own.len()).enumerate() {
                    add_scaled(isa, &mut scores[offsets.clone()], 1.0, terms.rows_from(row));
                }
            }
        }
        if self.distances.for_keys.is_some() {
            let panel_size = self.of_keys.len() / (KEY_BLOCK / PANEL);
            for (query, scores) in queries.zip(scores.chunks_mut(stride)) {
                for (panel, scores) in (offsets.start / PANEL..).zip(scores[offsets.clone()].chunks_mut(PANEL)) {
                    add_scaled(isa, scores, 1.0, &self.of_keys[panel * panel_size + query * PANEL..]);
                }
            }
        }
    }
}

/// One head of each row from `first` on.
fn head_rows<A: Element>(heads: &Heads, head: usize, first: usize) -> View<'_, A> {
    let all = heads.tensor.view::<A>();
    View { values: all.rows_from(head * heads.as_ref().rows + first), ..all }
}

/// Each run of consecutive positions, with the index of its first.
fn runs(positions: &[u32]) -> impl Iterator<Item = (usize, Range<usize>)> {
    let mut next = 0;
    positions.chunk_by(|&position, &later| later == position + 1).map(move |run| {
        let first = next;
        next += run.len();
        (first, run[0] as usize..run[0] as usize + run.len())
    })
}
