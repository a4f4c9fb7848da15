//! The blocked matrix product, with a norm fused into its start and an [`Epilogue`] into its end.

use std::ops::Range;

use super::buffer::stride_for;
use super::matrix::{Matrix, Panel, PanelPart};
use super::norm::PaddedNorm;
use super::tasks::wanted_tasks;
use super::tensor::Tensor;
use super::winograd;
use super::workers::{Scratch, Workers};
use crate::isa::math::{add_scaled, convert};
use crate::isa::{Element, Isa, PANEL, Product, ROW_SLACK, even_part, panel_steps};

pub(super) const BLOCK_COLUMNS: usize = 256;
/// Blocks are made smaller for the sake of more tasks, but with fewer rows a block would wait for its weights.
const LEAST_BLOCK_ROWS: usize = 48;
/// An epilogue asks for its output this many rows ahead. A block's rows are runs too short for the processor to follow.
pub(super) const ROWS_AHEAD: usize = 4;

/// A product's left side.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    pub tensor: &'a Tensor,
    pub norm: Option<&'a PaddedNorm>,
    /// The tensor's row for each row of the product, unless they are the same.
    pub rows: Option<&'a [u32]>,
}

impl Operand<'_> {
    /// Whether it needs no norm, and is in the product's type.
    #[inline(always)]
    fn is_ready<A>(&self) -> bool {
        self.norm.is_none() && self.tensor.as_ref().precision.bytes() == size_of::<A>()
    }

    #[inline(always)]
    fn source_row(&self, row: usize) -> usize {
        self.rows.map_or(row, |rows| rows[row] as usize)
    }

    /// A row of an f32 tensor with its padding, and one more value of no meaning. `spare` has room for just that.
    /// After the last row, that value lies in the tensor's slack.
    #[inline(always)]
    pub fn row<'a, S: Isa>(&'a self, isa: S, row: usize, spare: &'a mut [f32]) -> &'a [f32] {
        if self.is_ready::<f32>() {
            return &self.tensor.view().rows_from(self.source_row(row))[..spare.len()];
        }
        let depth = spare.len() - 1;
        self.copy_row(isa, row, &mut spare[..depth]);
        spare
    }

    /// `target` is as wide as a row with its padding.
    #[inline(always)]
    pub fn copy_row<S: Isa, A: Element>(&self, isa: S, row: usize, target: &mut [A]) {
        let row = self.source_row(row);
        if self.is_ready::<A>() {
            target.copy_from_slice(&self.tensor.view::<A>().row(row)[..target.len()]);
        } else if let Some(norm) = self.norm {
            norm.apply(isa, self.tensor.view().row(row), target);
        } else {
            convert(isa, self.tensor.view().row(row), target);
        }
    }
}

/// What becomes of a product's sums while they are still in the cache.
pub(super) trait Epilogue: Sync {
    /// How many of the product's `columns` [`Epilogue::finish`] takes at a time: a multiple of [`PANEL`].
    fn block_columns(&self, columns: usize) -> usize {
        even_part(columns, BLOCK_COLUMNS, PANEL)
    }

    /// How many blocks of columns one task goes through, in order.
    fn blocks_per_task(&self) -> usize {
        1
    }

    /// How many tasks share the `columns` of some rows.
    fn tasks_across(&self, columns: usize) -> usize {
        columns.div_ceil(self.block_columns(columns) * self.blocks_per_task())
    }

    /// Takes the sums of one row, from `column` on, counted from the product's first column. Must be inlined.
    ///
    /// # Safety
    /// Each row and block of columns is finished once, and those of one task by one thread.
    unsafe fn finish<S: Isa>(&self, isa: S, row: usize, column: usize, sums: &mut [f32]);
}

/// Some rows of a product, with the matrix that they are multiplied by.
pub(super) struct Block<'a> {
    pub matrix: &'a Matrix,
    pub rows: Range<usize>,
}

impl<'a> Block<'a> {
    /// Cuts rows, of which there may be none, into blocks that fit the cache.
    pub fn cut<S: Isa>(matrix: &'a Matrix, rows: Range<usize>) -> impl Iterator<Item = Self> {
        Self::cut_within::<S>(matrix, rows, S::BLOCKING.rows)
    }

    fn cut_within<S: Isa>(matrix: &'a Matrix, rows: Range<usize>, most_rows: usize) -> impl Iterator<Item = Self> {
        let step = even_part(rows.len().max(1), most_rows, S::FASTEST_ROW_STEP);
        rows.clone().step_by(step).map(move |first| Self { matrix, rows: first..rows.end.min(first + step) })
    }
}

pub(super) fn multiply<S: Isa, A: Element>(
    workers: &mut Workers<S, A>,
    input: Operand<'_>,
    matrix: &Matrix,
    columns: Range<usize>,
    epilogue: &impl Epilogue,
) {
    let rows = input.tensor.as_ref().rows;
    let tasks_per_block = epilogue.tasks_across(columns.len());
    let wanted_blocks = wanted_tasks().div_ceil(tasks_per_block);
    let most_rows = (rows / wanted_blocks).clamp(LEAST_BLOCK_ROWS, S::BLOCKING.rows);
    let blocks: Vec<_> = Block::cut_within::<S>(matrix, 0..rows, most_rows).collect();
    multiply_blocks(workers, input, &Vec::from_iter(blocks.chunks(1)), columns, epilogue);
}

/// A task takes some columns of one chain, and goes through its blocks in order. No two blocks share a row.
pub(super) fn multiply_blocks<S: Isa, A: Element>(
    workers: &mut Workers<S, A>,
    input: Operand<'_>,
    chains: &[&[Block<'_>]],
    columns: Range<usize>,
    epilogue: &impl Epilogue,
) {
    let isa = workers.isa;
    let block_columns = epilogue.block_columns(columns.len());
    let task_columns = block_columns * epilogue.blocks_per_task();
    let tasks_per_chain = epilogue.tasks_across(columns.len());
    let stride = stride_for(block_columns);
    workers.run(
        chains.len() * tasks_per_chain,
        #[inline(always)]
        |task, scratch| {
            let first_column = columns.start + task % tasks_per_chain * task_columns;
            for block in chains[task / tasks_per_chain] {
                for left in (first_column..columns.end.min(first_column + task_columns)).step_by(block_columns) {
                    let right = columns.end.min(left + block_columns);
                    let balances = if A::PER_WORD == 1 { block.matrix.balances.as_ref() } else { None };
                    match balances {
                        Some(balances) => winograd::sum_block(isa, input, block, balances, left..right, scratch),
                        None => sum_block(isa, input, block, left..right, stride, scratch),
                    }
                    for (index, row) in block.rows.clone().enumerate() {
                        let sums = match balances {
                            Some(balances) => winograd::row_sums(isa, index, balances, left..right, scratch),
                            None => &mut scratch.sums[index * stride..][..right - left],
                        };
                        if let Some(bias) = &block.matrix.bias {
                            add_scaled(isa, sums, 1.0, &bias[left..right]);
                        }
                        // SAFETY: tasks divide the rows and columns between them, and each runs on one thread.
                        unsafe { epilogue.finish(isa, row, left - columns.start, sums) }
                    }
                }
            }
        },
    );
}

/// Leaves a block's sums in `scratch.sums`. It is not inlined, so that all epilogues share one copy of the kernels.
#[inline(never)]
fn sum_block<S: Isa, A: Element>(
    isa: S,
    input: Operand<'_>,
    block: &Block<'_>,
    columns: Range<usize>,
    c_stride: usize,
    scratch: &mut Scratch<A>,
) {
    let Scratch { operand, operand_from, sums, spare, .. } = scratch;
    let depth = block.matrix.depth;
    let a_stride = stride_for(depth);
    let block_depth = even_part(depth, S::BLOCKING.depth_bytes / size_of::<A>(), PANEL);
    let rows = block.rows.len();
    let sums = sums.sized((S::BLOCKING.rows + ROW_SLACK) * c_stride);
    isa.enter(
        #[inline(always)]
        || {
            let a = if input.is_ready::<A>() && input.rows.is_none() {
                input.tensor.view::<A>().rows_from(block.rows.start)
            } else {
                let operand = operand.sized((S::BLOCKING.rows + ROW_SLACK) * a_stride);
                if operand_from.replace(block.rows.start) != Some(block.rows.start) {
                    for (row, target) in block.rows.clone().zip(operand.chunks_mut(a_stride)) {
                        input.copy_row(isa, row, &mut target[..depth]);
                    }
                }
                &*operand
            };

            for start in (0..depth).step_by(block_depth) {
                for (column, beside) in panel_steps(columns.clone(), S::pairs_panels::<A>()) {
                    let part = PanelPart { column, depths: start..depth.min(start + block_depth) };
                    let width = if beside.is_some() { 2 * PANEL } else { PANEL };
                    let upcoming = block.matrix.upcoming(&part, width, &columns, block_depth);
                    let a = &a[start..];
                    let c = &mut sums[column - columns.start..];
                    let accumulate = start > 0;
                    match block.matrix.panel::<A>(part, beside.is_some(), spare) {
                        Panel::Bf16(b, beside) => {
                            Product { rows, a, a_stride, b, beside, c, c_stride, accumulate, upcoming }.run(isa)
                        }
                        Panel::F32(b, beside) => {
                            Product { rows, a, a_stride, b, beside, c, c_stride, accumulate, upcoming }.run(isa)
                        }
                    }
                }
            }
        },
    );
}
