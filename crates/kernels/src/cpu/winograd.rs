//! A block of an f32 product by [Winograd's identity](crate::isa::winograd), for cores whose adders would stand idle.

use std::ops::Range;

use bytemuck::Zeroable;
use wide::f32x4;

use super::balance::{Balance, ColumnBalances};
use super::linear::{Block, Operand};
use super::matrix::{Panel, PanelPart};
use super::workers::Scratch;
use crate::isa::winograd::{ColumnStep, GROUP, RowStep, TILE_ROWS};
use crate::isa::{CACHE_LINE, Element, Isa, LANES, PANEL, ROW_SLACK, Upcoming, even_part, vectors, vectors_mut};

/// This many steps of half a panel take 12 KiB. More would be pushed out of a 32 KiB L1 cache by the rows that stream past.
const RESIDENT_STEPS: usize = 6;

#[derive(Zeroable)]
#[repr(align(64))]
struct Resident([ColumnStep; RESIDENT_STEPS]);

/// A block's scaled rows lie in the order in which they are read: by parts of the depth, by tiles, and by steps.
#[derive(Clone, Copy)]
struct Layout {
    tiles: usize,
    part_steps: usize,
}

/// Leaves a block's sums in `scratch`, for [`row_sums`]. `A` is f32.
#[inline(never)]
pub(super) fn sum_block<S: Isa, A: Element>(
    isa: S,
    input: Operand<'_>,
    block: &Block<'_>,
    balances: &ColumnBalances,
    columns: Range<usize>,
    scratch: &mut Scratch<A>,
) {
    let Scratch { operand, operand_from, row_balances, sums, spare } = scratch;
    let Block { matrix, rows } = block;
    let depth = matrix.depth;
    let layout =
        Layout { tiles: rows.len().div_ceil(TILE_ROWS), part_steps: even_part(depth / PANEL, RESIDENT_STEPS, 1) };
    let part_depth = layout.part_steps * PANEL;
    let strip_rows = strip_rows(rows.len());
    let sums = vectors_mut(sums.sized(strip_rows * columns.len()));
    let operand = operand.sized((S::BLOCKING.rows + ROW_SLACK) * depth);
    let scaled_rows: &mut [RowStep] = bytemuck::cast_slice_mut(&mut operand[..layout.tiles * TILE_ROWS * depth]);
    let Resident(resident) = &mut Resident::zeroed();
    isa.enter(
        #[inline(always)]
        || {
            if operand_from.replace(rows.start) != Some(rows.start) {
                row_balances.clear();
                for (index, row) in rows.clone().enumerate() {
                    let values = spare.sized(depth + 1);
                    input.copy_row(isa, row, &mut values[..depth]);
                    let balance = Balance::of_row(isa, values);
                    scale_row(values, balance.scale, index, layout, scaled_rows);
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
                        let strip = &mut sums[(left - columns.start) / LANES * strip_rows..];
                        multiply_tiles(isa, tiles, resident, strip, start > 0, upcoming);
                    }
                }
            }
        },
    );
}

/// Sums lie in strips of [`LANES`] columns, so that the tiles go through them in order. An odd height keeps a row's sums
/// out of one cache set.
#[inline(always)]
fn strip_rows(rows: usize) -> usize {
    rows.next_multiple_of(TILE_ROWS) + 1
}

#[inline(always)]
fn scale_row(values: &[f32], scale: f32, row: usize, layout: Layout, scaled_rows: &mut [RowStep]) {
    let parts = scaled_rows.chunks_mut(layout.tiles * layout.part_steps);
    for (part, steps) in parts.zip(values.as_chunks::<PANEL>().0.chunks(layout.part_steps)) {
        let tile = &mut part[row / TILE_ROWS * steps.len()..];
        for (groups, values) in tile.iter_mut().zip(steps) {
            for (group, &values) in groups.iter_mut().zip(values.as_chunks::<GROUP>().0) {
                group[row % TILE_ROWS] = (f32x4::from_array(values) * scale).to_array();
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
    for (words, group) in words.chunks_exact(GROUP / B::PER_WORD).zip(resident.as_flattened_mut()) {
        for (depth, scaled) in group.iter_mut().enumerate() {
            let weights = B::from_words(isa, isa.load(&words[depth / B::PER_WORD][half]), depth);
            isa.store(isa.mul(weights, scales), scaled);
        }
    }
}

/// Each tile asks for its share of the `upcoming` weights.
#[inline(always)]
fn multiply_tiles<S: Isa>(
    isa: S,
    tiles: &[RowStep],
    columns: &[ColumnStep],
    strip: &mut [[f32; LANES]],
    accumulate: bool,
    upcoming: &[u8],
) {
    let tiles = tiles.chunks_exact(columns.len());
    let mut shares = upcoming.chunks(upcoming.len().div_ceil(tiles.len()).max(1).next_multiple_of(CACHE_LINE));
    for (tile, sums) in tiles.zip(strip.as_chunks_mut::<TILE_ROWS>().0) {
        if let Some(share) = shares.next() {
            isa.prefetch_values(share.as_ptr(), share.len());
        }
        let mut held = [isa.splat(0.0); TILE_ROWS];
        if accumulate {
            for (sum, stored) in held.iter_mut().zip(&*sums) {
                *sum = isa.load(stored);
            }
        }
        isa.multiply_in_pairs(tile, columns, &mut held);
        for (sum, stored) in held.into_iter().zip(sums) {
            isa.store(sum, stored);
        }
    }
}

/// One row of the block that was summed last, less the terms that the tiles have left in it, and without the scales.
#[inline(always)]
pub(super) fn row_sums<'a, S: Isa, A>(
    isa: S,
    row: usize,
    balances: &ColumnBalances,
    columns: Range<usize>,
    scratch: &'a mut Scratch<A>,
) -> &'a mut [f32] {
    let Scratch { row_balances, sums, spare, .. } = scratch;
    let Balance { pair_sum, inverse_scale, .. } = row_balances[row];
    let strips = vectors(sums).chunks_exact(strip_rows(row_balances.len()));
    let pair_sums = vectors(&balances.pair_sums[columns.clone()]);
    let inverse_scales = vectors(&balances.inverse_scales[columns.clone()]);
    let restored = spare.sized(columns.len());
    for (index, (restored, strip)) in vectors_mut(restored).iter_mut().zip(strips).enumerate() {
        let surplus = isa.add(isa.splat(pair_sum), isa.load(&pair_sums[index]));
        let inverse_scale = isa.mul(isa.splat(inverse_scale), isa.load(&inverse_scales[index]));
        isa.store(isa.mul(isa.sub(isa.load(&strip[row]), surplus), inverse_scale), restored);
    }
    restored
}
