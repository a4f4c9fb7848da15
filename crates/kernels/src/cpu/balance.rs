//! What [Winograd's identity](crate::isa::winograd) needs to know of each row and each column.
//!
//! It adds inputs to weights, and the smaller would lose its bits. So each row and each column is scaled to a length near
//! 1, by a power of two. The error of a sum is then in proportion to their two lengths.

use rayon::prelude::*;

use super::buffer::Buffer;
use super::matrix::{Matrix, Panel, PanelPart};
use crate::isa::winograd::PAIR_SIGNS;
use crate::isa::{Element, Isa, LANES, PANEL, vectors};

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
    #[inline(always)]
    pub fn of_row<S: Isa>(isa: S, values: &[f32]) -> Self {
        let mut squares = [isa.splat(0.0); 2];
        let mut products = isa.splat(0.0);
        for [first, second] in vectors(values).as_chunks().0 {
            let first = isa.load(first);
            let second = isa.load(second);
            squares = [isa.mul_add(first, first, squares[0]), isa.mul_add(second, second, squares[1])];
            products = isa.mul_add(first, second, products);
        }
        let pair_sum = isa.sum_lanes(isa.mul(products, isa.load(&PAIR_SIGNS)));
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
    pub fn of(matrix: &Matrix) -> Self {
        let panels = (0..matrix.columns / PANEL).into_par_iter();
        let of_panel = |spare: &mut Buffer<f32>, panel: usize| match matrix.panel::<f32>(
            PanelPart { column: panel * PANEL, depths: 0..matrix.depth },
            false,
            spare,
        ) {
            Panel::Bf16(weights, _) => balance_panel(weights),
            Panel::F32(weights, _) => balance_panel(weights),
        };
        let panels: Vec<_> = panels.map_init(Buffer::default, of_panel).collect();
        let each = |field: fn(&Balance) -> f32| panels.as_flattened().iter().map(field).collect();
        Self {
            scales: each(|column| column.scale),
            inverse_scales: each(|column| column.inverse_scale),
            pair_sums: each(|column| column.pair_sum),
        }
    }
}

fn balance_panel<B: Element>(weights: &[B]) -> [Balance; PANEL] {
    let mut squares = [0.0; PANEL];
    let mut pair_sums = [0.0; PANEL];
    for step in bytemuck::cast_slice::<B, [u32; PANEL]>(weights).chunks_exact(PANEL / B::PER_WORD) {
        for (depth, sign) in PAIR_SIGNS.into_iter().enumerate() {
            let first_words = &step[depth / B::PER_WORD];
            let second_words = &step[(depth + LANES) / B::PER_WORD];
            for column in 0..PANEL {
                let first = weight_in::<B>(first_words[column], depth);
                let second = weight_in::<B>(second_words[column], depth);
                squares[column] += first * first + second * second;
                pair_sums[column] += sign * first * second;
            }
        }
    }
    std::array::from_fn(|column| Balance::new(squares[column], pair_sums[column]))
}

/// The weight at `depth`, in the word of a panel that holds it.
#[inline(always)]
fn weight_in<B: Element>(word: u32, depth: usize) -> f32 {
    let shift = if B::PER_WORD == 2 && depth.is_multiple_of(2) { 16 } else { 0 };
    let mask = if B::PER_WORD == 2 { 0xffff_0000 } else { u32::MAX };
    f32::from_bits(word << shift & mask)
}
