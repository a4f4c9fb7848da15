//! A block of an f32 product by [Winograd's identity](crate::isa::winograd), for cores whose adders would stand idle.

use std::ops::Range;

use super::balance::{Balance, ColumnBalances};
use super::linear::{Block, Operand};
use super::matrix::{Panel, PanelPart};
use super::workers::Scratch;
use crate::isa::winograd::{ColumnStep, RowStep, TILE_ROWS};
use crate::isa::{CACHE_LINE, Element, Isa, LANES, PANEL, ROW_SLACK, Upcoming, even_part, vectors, vectors_mut};

/// This many steps of half a panel take 20 KiB, and stay in a 32 KiB L1 cache while the rows stream past them.
const RESIDENT_STEPS: usize = 10;

#[repr(align(64))]
struct Resident([ColumnStep; RESIDENT_STEPS]);

/// A block's scaled rows lie in the order in which they are read: by parts of the depth, by tiles, and by steps.
#[derive(Clone, Copy)]
struct Layout {
    tiles: usize,
    part_steps: usize,
}

/// Leaves a block's sums in `scratch.sums`. `A` is f32.
#[inline(never)]
pub(super) fn sum_block<S: Isa, A: Element>(
    isa: S,
    input: Operand<'_>,
    block: &Block<'_>,
    balances: &ColumnBalances,
    columns: Range<usize>,
    stride: usize,
    scratch: &mut Scratch<A>,
) {
    let Scratch { operand, operand_from, row_balances, sums, spare } = scratch;
    let Block { matrix, rows } = block;
    let depth = matrix.depth;
    let layout =
        Layout { tiles: rows.len().div_ceil(TILE_ROWS), part_steps: even_part(depth / PANEL, RESIDENT_STEPS, 1) };
    let part_depth = layout.part_steps * PANEL;
    let sums = sums.sized((S::BLOCKING.rows + ROW_SLACK) * stride);
    let operand = operand.sized((S::BLOCKING.rows + ROW_SLACK) * depth);
    let scaled_rows: &mut [RowStep] = bytemuck::cast_slice_mut(&mut operand[..layout.tiles * TILE_ROWS * depth]);
    let Resident(resident) = &mut Resident([[[0.0; _]; _]; _]);
    isa.enter(
        #[inline(always)]
        || {
            if operand_from.replace(rows.start) != Some(rows.start) {
                row_balances.clear();
                for (index, row) in rows.clone().enumerate() {
                    let values = spare.sized(depth);
                    input.copy_row(isa, row, values);
                    let balance = Balance::of_row(isa, values);
                    scale_row(isa, values, balance.scale, index, layout, scaled_rows);
                    row_balances.push(balance);
                }
            }

            let parts = scaled_rows.chunks(layout.tiles * layout.part_steps);
            for (start, tiles) in (0..depth).step_by(part_depth).zip(parts) {
                let resident = &mut resident[..tiles.len() / layout.tiles];
                for column in columns.clone().step_by(PANEL) {
                    let part = PanelPart { column, depths: start..depth.min(start + part_depth) };
                    let Upcoming([upcoming, _]) = matrix.upcoming(&part, PANEL, &columns, part_depth);
                    let panel = matrix.panel::<f32>(part, false, spare);
                    let (first_fetch, second_fetch) = upcoming.split_at(upcoming.len() / 2);
                    for (half, upcoming) in [first_fetch, second_fetch].into_iter().enumerate() {
                        let left = column + half * LANES;
                        let scales = isa.load(&vectors(&balances.scales[left..])[0]);
                        match panel {
                            Panel::Bf16(weights, _) => scale_columns(isa, weights, half, scales, resident),
                            Panel::F32(weights, _) => scale_columns(isa, weights, half, scales, resident),
                        }
                        let sums = &mut sums[left - columns.start..];
                        multiply_tiles(isa, tiles, resident, sums, stride, start > 0, upcoming);
                    }
                }
            }

            for (row, sums) in row_balances.iter().zip(sums.chunks_mut(stride)) {
                restore_row(isa, row, balances, columns.clone(), sums);
            }
        },
    );
}

#[inline(always)]
fn scale_row<S: Isa>(isa: S, values: &[f32], scale: f32, row: usize, layout: Layout, scaled_rows: &mut [RowStep]) {
    let parts = scaled_rows.chunks_mut(layout.tiles * layout.part_steps);
    for (part, steps) in parts.zip(values.as_chunks::<PANEL>().0.chunks(layout.part_steps)) {
        let tile = &mut part[row / TILE_ROWS * steps.len()..];
        for (scaled, values) in tile.iter_mut().zip(steps) {
            for (scaled, values) in vectors_mut(&mut scaled[row % TILE_ROWS]).iter_mut().zip(vectors(values)) {
                isa.store(isa.mul(isa.load(values), isa.splat(scale)), scaled);
            }
        }
    }
}

/// Fills `resident` with one half of a panel's columns, in f32 and scaled.
#[inline(always)]
fn scale_columns<S: Isa, B: Element>(
    isa: S,
    weights: &[B],
    half: usize,
    scales: S::Vector,
    resident: &mut [ColumnStep],
) {
    let words = bytemuck::cast_slice::<B, [[f32; LANES]; PANEL / LANES]>(weights);
    for (words, depths) in words.iter().zip(resident.as_flattened_mut().chunks_exact_mut(B::PER_WORD)) {
        let words = isa.load(&words[half]);
        if let [even, odd] = depths {
            isa.store(isa.mul(isa.shift_bits_left(words, 16), scales), even);
            isa.store(isa.mul(isa.mask_bits(words, 0xffff_0000), scales), odd);
        } else {
            isa.store(isa.mul(words, scales), &mut depths[0]);
        }
    }
}

/// Each tile asks for its share of the `upcoming` weights.
#[inline(always)]
fn multiply_tiles<S: Isa>(
    isa: S,
    tiles: &[RowStep],
    columns: &[ColumnStep],
    sums: &mut [f32],
    stride: usize,
    accumulate: bool,
    upcoming: &[u8],
) {
    let tiles = tiles.chunks_exact(columns.len());
    let mut shares = upcoming.chunks(upcoming.len().div_ceil(tiles.len()).max(1).next_multiple_of(CACHE_LINE));
    for (tile, sums) in tiles.zip(sums.chunks_mut(TILE_ROWS * stride)) {
        if let Some(share) = shares.next() {
            isa.prefetch_values(share.as_ptr(), share.len());
        }
        let mut held = [isa.splat(0.0); TILE_ROWS];
        if accumulate {
            for (row, sum) in held.iter_mut().enumerate() {
                *sum = isa.load(&vectors(&sums[row * stride..])[0]);
            }
        }
        isa.multiply_in_pairs(tile, columns, &mut held);
        for (row, sum) in held.into_iter().enumerate() {
            isa.store(sum, &mut vectors_mut(&mut sums[row * stride..])[0]);
        }
    }
}

/// Takes off the terms that the tiles have left in the sums, and undoes the scales.
#[inline(always)]
fn restore_row<S: Isa>(isa: S, row: &Balance, balances: &ColumnBalances, columns: Range<usize>, sums: &mut [f32]) {
    let pair_sums = vectors(&balances.pair_sums[columns.clone()]);
    let inverse_scales = vectors(&balances.inverse_scales[columns]);
    for ((sums, pair_sums), inverse_scales) in vectors_mut(sums).iter_mut().zip(pair_sums).zip(inverse_scales) {
        let surplus = isa.add(isa.splat(row.pair_sum), isa.load(pair_sums));
        let inverse_scale = isa.mul(isa.splat(row.inverse_scale), isa.load(inverse_scales));
        isa.store(isa.mul(isa.sub(isa.load(sums), surplus), inverse_scale), sums);
    }
}
