//! A block of an f32 product by [Winograd's identity](crate::isa::winograd), for cores whose adders would stand idle.

use std::ops::Range;

use super::balance::{Balance, ColumnBalances};
use super::linear::{Block, Operand};
use super::matrix::{Panel, PanelPart};
use super::workers::Scratch;
use crate::isa::winograd::PairedTile;
use crate::isa::{
    CACHE_LINE, Element, Isa, LANES, PANEL, PANEL_VECTORS, ROW_SLACK, Upcoming, even_part, vectors, vectors_mut,
};

/// This much of a strip takes 12 KiB for each of its vectors. More would be pushed out of L1 by the rows that stream past.
const RESIDENT_DEPTH: usize = 6 * PANEL;

/// A block's scaled rows lie in the order in which they are read: by parts of the depth, and then by tiles.
#[derive(Clone, Copy)]
struct Layout {
    /// With those that fill the last tile.
    rows: usize,
    part_depth: usize,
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
    let part_depth = even_part(depth, RESIDENT_DEPTH, PANEL);
    let layout = Layout { rows: rows.len().next_multiple_of(S::PAIRING.tile_rows), part_depth };
    let strip_width = S::PAIRING.tile_vectors * LANES;
    let strip_rows = strip_rows::<S>(rows.len());
    let sums = sums.sized(strip_rows * columns.len() + part_depth * strip_width);
    let (sums, resident) = sums.split_at_mut(strip_rows * columns.len());
    let operand = operand.sized((S::BLOCKING.rows + ROW_SLACK) * depth);
    let scaled_rows: &mut [[f32; PANEL]] = bytemuck::cast_slice_mut(&mut operand[..layout.rows * depth]);
    isa.enter(
        #[inline(always)]
        || {
            if operand_from.replace(rows.start) != Some(rows.start) {
                row_balances.clear();
                for (index, row) in rows.clone().enumerate() {
                    let values = input.row(isa, row, spare.sized(depth + 1));
                    let balance = Balance::of_row(isa, values);
                    scale_row(isa, values, balance.scale, index, layout, scaled_rows);
                    row_balances.push(balance);
                }
            }

            let parts = scaled_rows.chunks(layout.rows * part_depth / PANEL);
            for (start, tiles) in (0..depth).step_by(part_depth).zip(parts) {
                let depths = start..depth.min(start + part_depth);
                let resident = vectors_mut(&mut resident[..depths.len() * strip_width]);
                for column in columns.clone().step_by(PANEL) {
                    let part = PanelPart { column, depths: depths.clone() };
                    let Upcoming([upcoming, _]) = matrix.upcoming(&part, PANEL, &columns, part_depth);
                    let panel = matrix.panel::<f32>(part, false, spare);
                    for offset in (0..PANEL).step_by(strip_width) {
                        let scales = &balances.scales[column + offset..];
                        match panel {
                            Panel::Bf16(weights, _) => scale_columns(isa, weights, offset, scales, resident),
                            Panel::F32(weights, _) => scale_columns(isa, weights, offset, scales, resident),
                        }
                        let strip = vectors_mut(&mut sums[(column + offset - columns.start) * strip_rows..]);
                        let share = upcoming.len() / PANEL;
                        let upcoming = &upcoming[offset * share..][..strip_width * share];
                        multiply_tiles(isa, tiles, resident, strip, start > 0, upcoming);
                    }
                }
            }
        },
    );
}

/// Sums lie in strips as wide as a tile, so that the tiles go through them in order. An odd height keeps a row's sums
/// out of one cache set.
#[inline(always)]
fn strip_rows<S: Isa>(rows: usize) -> usize {
    rows.next_multiple_of(S::PAIRING.tile_rows) + 1
}

#[inline(always)]
fn scale_row<S: Isa>(isa: S, values: &[f32], scale: f32, row: usize, layout: Layout, scaled_rows: &mut [[f32; PANEL]]) {
    let tile_rows = S::PAIRING.tile_rows;
    let part_steps = layout.part_depth / PANEL;
    let parts = scaled_rows.chunks_mut(layout.rows * part_steps);
    for (part, steps) in parts.zip(values.as_chunks::<PANEL>().0.chunks(part_steps)) {
        let tile = &mut part[row / tile_rows * tile_rows * steps.len()..];
        for (of_rows, values) in tile.chunks_exact_mut(tile_rows).zip(steps) {
            for (scaled, values) in vectors_mut(&mut of_rows[row % tile_rows]).iter_mut().zip(vectors(values)) {
                isa.store(isa.mul(isa.load(values), isa.splat(scale)), scaled);
            }
        }
    }
}

/// Fills `resident` with a strip of a panel from the column `offset` on, in f32 and scaled.
#[inline(always)]
fn scale_columns<S: Isa, B: Element>(
    isa: S,
    weights: &[B],
    offset: usize,
    scales: &[f32],
    resident: &mut [[f32; LANES]],
) {
    let wide = S::PAIRING.tile_vectors;
    let words = bytemuck::cast_slice::<B, [[f32; LANES]; PANEL_VECTORS]>(weights);
    let scales = &vectors(scales)[..wide];
    for (words, scaled) in words.iter().zip(resident.chunks_exact_mut(B::PER_WORD * wide)) {
        for (vector, scales) in scales.iter().enumerate() {
            let words = isa.load(&words[offset / LANES + vector]);
            for depth in 0..B::PER_WORD {
                let weights = B::from_words(isa, words, depth);
                isa.store(isa.mul(weights, isa.load(scales)), &mut scaled[depth * wide + vector]);
            }
        }
    }
}

/// Each tile asks for its share of the `upcoming` weights.
#[inline(always)]
fn multiply_tiles<S: Isa>(
    isa: S,
    tiles: &[[f32; PANEL]],
    columns: &[[f32; LANES]],
    strip: &mut [[f32; LANES]],
    accumulate: bool,
    upcoming: &[u8],
) {
    let shape = S::PAIRING;
    let tiles = tiles.chunks_exact(columns.len() / shape.tile_vectors / PANEL * shape.tile_rows);
    let mut shares = upcoming.chunks(upcoming.len().div_ceil(tiles.len()).max(1).next_multiple_of(CACHE_LINE));
    for (rows, sums) in tiles.zip(strip.chunks_exact_mut(shape.tile_rows * shape.tile_vectors)) {
        if let Some(share) = shares.next() {
            isa.prefetch_values(share.as_ptr(), share.len());
        }
        isa.multiply_in_pairs(PairedTile { rows, columns, sums, accumulate });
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
    let wide = S::PAIRING.tile_vectors;
    let strip_rows = strip_rows::<S>(row_balances.len());
    let sums = vectors(sums);
    let pair_sums = vectors(&balances.pair_sums[columns.clone()]);
    let inverse_scales = vectors(&balances.inverse_scales[columns.clone()]);
    let restored = spare.sized(columns.len());
    for (index, restored) in vectors_mut(restored).iter_mut().enumerate() {
        let sum = isa.load(&sums[(index / wide * strip_rows + row) * wide + index % wide]);
        let surplus = isa.add(isa.splat(pair_sum), isa.load(&pair_sums[index]));
        let inverse_scale = isa.mul(isa.splat(inverse_scale), isa.load(&inverse_scales[index]));
        isa.store(isa.mul(isa.sub(sum, surplus), inverse_scale), restored);
    }
    restored
}
