//! What [Winograd's identity](crate::isa::winograd) needs to know of each row and each column.
//!
//! It adds inputs to weights, and the smaller would lose its bits. So each row and each column is scaled to a length near
//! 1, by a power of two. The error of a sum is then in proportion to their two lengths.

use std::array::from_fn;

use rayon::prelude::*;

use super::buffer::Buffer;
use super::matrix::{Matrix, Panel, PanelPart};
use crate::isa::{Element, Isa, LANES, PANEL, PANEL_VECTORS, vectors, vectors_mut};

/// Of one row or one column.
#[derive(Clone, Copy)]
pub(super) struct Balance {
    pub scale: f32,
    /// It is 0 where all squares are, so that a vector of zeros has sums of exactly 0.
    pub inverse_scale: f32,
    /// Its own products of paired depths, which the tiles leave in each sum. They are of the scaled values.
    pub pair_sum: f32,
}

/// The same for each column of a matrix.
pub(super) struct ColumnBalances {
    pub scales: Vec<f32>,
    pub inverse_scales: Vec<f32>,
    pub pair_sums: Vec<f32>,
}

impl Balance {
    /// `values` has a spare one at its end, so that each vector can be loaded again from one place further on.
    #[inline(always)]
    pub fn of_row<S: Isa>(isa: S, values: &[f32]) -> Self {
        let mut squares = [isa.splat(0.0); PANEL_VECTORS];
        let mut products = squares;
        let steps = vectors(values).as_chunks::<PANEL_VECTORS>().0;
        for (step, neighbours) in steps.iter().zip(vectors(&values[1..]).as_chunks::<PANEL_VECTORS>().0) {
            for index in 0..PANEL_VECTORS {
                let values = isa.load(&step[index]);
                squares[index] = isa.mul_add(values, values, squares[index]);
                products[index] = isa.mul_add(values, isa.load(&neighbours[index]), products[index]);
            }
        }
        let by_depth = lanes(isa, products);
        let pair_sum = S::PAIRING.pairs().map(|(depth, sign)| sign * by_depth[depth]).sum();
        Self::new(isa.sum_lanes(isa.add(squares[0], squares[1])), pair_sum)
    }

    #[inline(always)]
    fn new(sum_of_squares: f32, pair_sum: f32) -> Self {
        const BIAS: i32 = f32::MAX_EXP - 1;
        const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
        let power_of_two = |exponent: i32| f32::from_bits(((BIAS + exponent) as u32) << FRACTION_BITS);
        let exponent = (sum_of_squares.abs().to_bits() >> FRACTION_BITS) as i32 - BIAS;
        let length_exponent = (exponent + 1).div_euclid(2);
        let scale = power_of_two(-length_exponent);
        let inverse_scale = if sum_of_squares == 0.0 { 0.0 } else { power_of_two(length_exponent) };
        Self { scale, inverse_scale, pair_sum: pair_sum * scale * scale }
    }
}

impl ColumnBalances {
    pub fn of<S: Isa>(isa: S, matrix: &Matrix) -> Self {
        let of_panel = |spare: &mut Buffer<f32>, panel: usize| {
            let whole = PanelPart { column: panel * PANEL, depths: 0..matrix.depth };
            isa.enter(
                #[inline(always)]
                || match matrix.panel::<f32>(whole, false, spare) {
                    Panel::Bf16(weights, _) => balance_panel(isa, weights),
                    Panel::F32(weights, _) => balance_panel(isa, weights),
                },
            )
        };
        let panels = (0..matrix.columns / PANEL).into_par_iter();
        let panels: Vec<_> = panels.map_init(Buffer::default, of_panel).collect();
        let each = |field: fn(&Balance) -> f32| panels.as_flattened().iter().map(field).collect();
        Self {
            scales: each(|column| column.scale),
            inverse_scales: each(|column| column.inverse_scale),
            pair_sums: each(|column| column.pair_sum),
        }
    }
}

#[inline(always)]
fn balance_panel<S: Isa, B: Element>(isa: S, weights: &[B]) -> [Balance; PANEL] {
    let words = bytemuck::cast_slice::<B, [[f32; LANES]; PANEL_VECTORS]>(weights);
    let mut squares = [isa.splat(0.0); PANEL_VECTORS];
    let mut pair_sums = squares;
    for step in words.chunks_exact(PANEL / B::PER_WORD) {
        for half in 0..PANEL_VECTORS {
            let mut weights = [isa.splat(0.0); PANEL];
            for (depth, weight) in weights.iter_mut().enumerate() {
                *weight = B::from_words(isa, isa.load(&step[depth / B::PER_WORD][half]), depth);
                squares[half] = isa.mul_add(*weight, *weight, squares[half]);
            }
            for (depth, sign) in S::PAIRING.pairs() {
                let products = isa.mul(weights[depth], weights[depth + 1]);
                pair_sums[half] = isa.mul_add(isa.splat(sign), products, pair_sums[half]);
            }
        }
    }
    let squares = lanes(isa, squares);
    let pair_sums = lanes(isa, pair_sums);
    from_fn(|column| Balance::new(squares[column], pair_sums[column]))
}

#[inline(always)]
fn lanes<S: Isa>(isa: S, vectors: [S::Vector; PANEL_VECTORS]) -> [f32; PANEL] {
    let mut lanes = [0.0; PANEL];
    for (lanes, vector) in vectors_mut(&mut lanes).iter_mut().zip(vectors) {
        isa.store(vector, lanes);
    }
    lanes
}
