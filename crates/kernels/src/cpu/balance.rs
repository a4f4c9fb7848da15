//! What [Winograd's identity](crate::isa::winograd) needs to know of each row and each column.
//!
//! It adds inputs to weights, and the smaller would lose its bits. So each row and each column is scaled to a length near
//! 1, by a power of two. The error of a sum is then in proportion to their two lengths.

use std::array::from_fn;

use rayon::prelude::*;

use super::buffer::Buffer;
use super::matrix::{Matrix, Panel, PanelPart};
use crate::isa::portable::Portable;
use crate::isa::winograd::{GROUP, pair_sign};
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
    /// `values` has a spare one at its end, so that each vector can be loaded again from one place further on.
    #[inline(always)]
    pub fn of_row<S: Isa>(isa: S, values: &[f32]) -> Self {
        let mut squares = isa.splat(0.0);
        let mut products = isa.splat(0.0);
        for (values, neighbours) in vectors(values).iter().zip(vectors(&values[1..])) {
            let values = isa.load(values);
            squares = isa.mul_add(values, values, squares);
            products = isa.mul_add(values, isa.load(neighbours), products);
        }
        let mut lanes = [0.0; LANES];
        isa.store(products, &mut lanes);
        let pair_sum = (0..LANES / GROUP).map(|group| pair_sign(group) * lanes[group * GROUP]).sum();
        Self::new(isa.sum_lanes(squares), pair_sum)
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
    let isa = Portable::<false>;
    let words = bytemuck::cast_slice::<B, [[f32; LANES]; PANEL / LANES]>(weights);
    let mut squares = [[0.0; LANES]; PANEL / LANES];
    let mut pair_sums = squares;
    for (group, words) in words.chunks_exact(GROUP / B::PER_WORD).enumerate() {
        for half in 0..PANEL / LANES {
            let weights: [_; GROUP] = from_fn(|depth| B::from_words(isa, words[depth / B::PER_WORD][half], depth));
            squares[half] = weights.into_iter().fold(squares[half], |sum, weight| isa.mul_add(weight, weight, sum));
            let products = isa.mul(weights[0], weights[1]);
            pair_sums[half] = isa.mul_add(isa.splat(pair_sign(group)), products, pair_sums[half]);
        }
    }
    from_fn(|column| Balance::new(squares.as_flattened()[column], pair_sums.as_flattened()[column]))
}
