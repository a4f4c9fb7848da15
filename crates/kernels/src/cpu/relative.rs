//! Attention's terms for the distance between a query and a key, as DeBERTa has them.

use std::ops::Range;

use super::Cpu;
use super::buffer::{Buffer, stride_for};
use super::matrix::set_columns;
use super::tensor::{Heads, Tensor};
use super::workers::Workers;
use crate::isa::{Element, Isa, PANEL, Product, ROW_SLACK, Upcoming};
use crate::{HeadsShape, RelativeScores};

/// A task packs the table anew, which costs little beside this many rows.
const TASK_ROWS: usize = 256;

pub(super) fn head_products<S: Isa, A: Element>(
    workers: &mut Workers<S, A>,
    heads: &Heads,
    table: &Heads,
    output: &mut Tensor,
) {
    let isa = workers.isa;
    let HeadsShape { rows: all_rows, heads: head_count, head_dim, .. } = *heads.as_ref();
    let table_rows = table.as_ref().rows;
    let width = head_dim.next_multiple_of(PANEL);
    let c_stride = stride_for(table_rows);
    let [heads, table] = [heads, table].map(|heads| heads.tensor.view::<A>());
    let a_stride = heads.stride;
    let upcoming = Upcoming::NONE;
    let zeros = Buffer::<A>::zeroed(width);
    let output = output.shared::<f32>();
    workers.run(
        all_rows.div_ceil(TASK_ROWS) * head_count,
        #[inline(always)]
        |task, scratch| {
            let head = task % head_count;
            let first_row = task / head_count * TASK_ROWS;
            let rows = TASK_ROWS.min(all_rows - first_row);
            let a = heads.rows_from(head * all_rows + first_row);
            let panel = scratch.operand.sized(PANEL * width);
            let sums = scratch.sums.sized((TASK_ROWS + ROW_SLACK) * c_stride);
            for first in (0..table_rows).step_by(PANEL) {
                set_columns(panel, 0, PANEL, |column| match first + column {
                    row if row < table_rows => table.row(head * table_rows + row),
                    _ => &zeros,
                });
                let c = &mut sums[first..];
                let b = &*panel;
                Product { rows, a, a_stride, b, beside: None, c, c_stride, accumulate: false, upcoming }.run(isa);
            }
            for (row, sums) in (first_row..first_row + rows).zip(sums.chunks(c_stride)) {
                // SAFETY: each head of each row is in one task.
                unsafe { output.part(row, head * table_rows, table_rows) }.copy_from_slice(&sums[..table_rows]);
            }
        },
    );
}

/// One head of one query.
pub(super) struct Query {
    pub row: usize,
    pub position: usize,
    pub head: usize,
}

/// `scores` are those of the keys at these positions of the query's path.
pub(super) fn add_terms(
    relative: &RelativeScores<'_, Cpu>,
    query: Query,
    path: &[u32],
    keys: Range<usize>,
    scores: &mut [f32],
) {
    let first_column = query.head * relative.buckets;
    let of_first_key = relative.bucket_of_distance.len() / 2 + query.position - keys.start;
    let buckets =
        relative.bucket_of_distance[..=of_first_key].iter().rev().map(|&bucket| first_column + bucket as usize);
    if let Some(products) = relative.of_queries {
        let own = products.view::<f32>().row(query.row);
        scores.iter_mut().zip(buckets.clone()).for_each(|(score, column)| *score += own[column]);
    }
    if let Some(products) = relative.of_keys {
        let products = products.view::<f32>();
        for ((score, column), &node) in scores.iter_mut().zip(buckets).zip(&path[keys]) {
            *score += products.row(node as usize)[column];
        }
    }
}
