//! The grouped products of a mixture of experts. All experts' blocks are tasks of one parallel loop.

use super::buffer::Shared;
use super::epilogues::Activate;
use super::linear::{self, BLOCK_COLUMNS, Block, Epilogue, Operand, ROWS_AHEAD};
use super::matrix::Matrix;
use super::routes::Routes;
use super::tensor::Tensor;
use super::workers::Workers;
use crate::RoutesShape;
use crate::isa::math::add_scaled;
use crate::isa::{Element, Isa, PANEL};

// Cutting the residual's rows into parts cuts every expert's block, and each part reads all the weights again. So there
// are fewer and larger tasks than in a dense product.
const LEAST_ROWS_PER_EXPERT: usize = 96;
const CHAINS_PER_THREAD: usize = 4;

pub(super) fn activate<S: Isa, A: Element>(
    workers: &mut Workers<S, A>,
    input: Operand<'_>,
    routes: &Routes,
    experts: &[Matrix],
    epilogue: &Activate<'_, A>,
) {
    let of_expert = |(expert, matrix)| Block::cut::<S>(matrix, routes.slots_of(expert));
    let blocks: Vec<_> = experts.iter().enumerate().flat_map(of_expert).collect();
    let input = Operand { rows: Some(&routes.row_of_slot), ..input };
    linear::multiply_blocks(workers, input, &Vec::from_iter(blocks.chunks(1)), 0..experts[0].columns, epilogue);
}

/// A task owns some rows and columns of the residual, and goes through the experts in order. So their outputs are
/// added in one order, and are never stored.
pub(super) fn add<S: Isa, A: Element>(
    workers: &mut Workers<S, A>,
    activations: &Tensor,
    routes: &Routes,
    experts: &[Matrix],
    scale: f32,
    residual: &mut Tensor,
) {
    let shape @ RoutesShape { rows, .. } = *routes.as_ref();
    let columns = experts[0].columns;
    let threads = rayon::current_num_threads();
    let block_columns = (columns / (2 * threads)).next_multiple_of(PANEL).clamp(2 * PANEL, BLOCK_COLUMNS);
    let wanted_parts = (CHAINS_PER_THREAD * threads).div_ceil(columns.div_ceil(block_columns));
    let parts = wanted_parts.min(shape.slots().div_ceil(experts.len() * LEAST_ROWS_PER_EXPERT));
    let part_rows = rows.div_ceil(parts);

    let mut chains = Vec::new();
    for first_row in (0..rows).step_by(part_rows) {
        let mut chain = Vec::new();
        for (expert, matrix) in experts.iter().enumerate() {
            let slots = routes.slots_of(expert);
            let rows = &routes.row_of_slot[slots.clone()];
            let slot_of = |row: usize| slots.start + rows.partition_point(|&other| (other as usize) < row);
            chain.extend(Block::cut::<S>(matrix, slot_of(first_row)..slot_of(first_row + part_rows)));
        }
        chains.push(chain);
    }
    let input = Operand { tensor: activations, norm: None, rows: None };
    let epilogue = AddToRows { residual: residual.shared(), routes, scale, block_columns };
    linear::multiply_blocks(workers, input, &Vec::from_iter(chains.iter().map(Vec::as_slice)), 0..columns, &epilogue);
}

struct AddToRows<'a> {
    residual: Shared<'a, f32>,
    routes: &'a Routes,
    scale: f32,
    block_columns: usize,
}

impl Epilogue for AddToRows<'_> {
    fn block_columns(&self, _: usize) -> usize {
        self.block_columns
    }

    #[inline(always)]
    unsafe fn finish<S: Isa>(&self, isa: S, slot: usize, column: usize, sums: &mut [f32]) {
        if let Some(&ahead) = self.routes.row_of_slot.get(slot + ROWS_AHEAD) {
            self.residual.prefetch(isa, ahead as usize, column, sums.len());
        }
        let row = self.routes.row_of_slot[slot] as usize;
        // SAFETY: all of a row's slots are in one chain, so these columns of it belong to one task.
        let residual = unsafe { self.residual.part(row, column, sums.len()) };
        add_scaled(isa, residual, self.scale * self.routes.weight_of_slot[slot], sums);
    }
}
