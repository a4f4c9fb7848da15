//! AVX2 with FMA. A vector is two registers.

use std::arch::x86_64::*;

use half::bf16;

use super::portable::store_rounded;
use super::product::spin_widened;
use super::winograd::{PairedTile, multiply_in_pairs_avx2};
use super::{Element, Isa, LANES, Tile, for_each_register};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(Self(()))
    }
}

#[target_feature(enable = "avx2,fma")]
fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Combines a vector's halves, again and again.
macro_rules! fold_lanes {
    ($vector:expr, $of_eight:ident, $of_four:ident) => {{
        let [low, high] = $vector;
        // SAFETY: the token proves the instruction set.
        unsafe {
            let eight = $of_eight(low, high);
            let four = $of_four(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = $of_four(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32($of_four(two, _mm_movehdup_ps(two)))
        }
    }};
}

impl Isa for Avx2 {
    type Vector = [__m256; 2];

    const FASTEST_ROW_STEP: usize = 12;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: the token proves the instruction set.
        unsafe { with_avx2(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        // SAFETY: the token proves the instruction set.
        [unsafe { _mm256_set1_ps(value) }; 2]
    }

    #[inline(always)]
    fn load(self, from: &[f32; LANES]) -> Self::Vector {
        // SAFETY: the token proves the instruction set, and each load covers half of the array.
        unsafe { [_mm256_loadu_ps(from.as_ptr()), _mm256_loadu_ps(from[8..].as_ptr())] }
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector, to: &mut [f32; LANES]) {
        // SAFETY: the token proves the instruction set, and each store covers half of the array.
        unsafe {
            _mm256_storeu_ps(to.as_mut_ptr(), vector[0]);
            _mm256_storeu_ps(to[8..].as_mut_ptr(), vector[1]);
        }
    }

    #[inline(always)]
    fn store_bf16(self, vector: Self::Vector, to: &mut [bf16; LANES]) {
        store_rounded(self, vector, to);
    }

    for_each_register! {
        add(a, b) => _mm256_add_ps(a, b);
        sub(a, b) => _mm256_sub_ps(a, b);
        mul(a, b) => _mm256_mul_ps(a, b);
        div(a, b) => _mm256_div_ps(a, b);
        mul_add(a, b, c) => _mm256_fmadd_ps(a, b, c);
        max(a, b) => _mm256_max_ps(a, b);
        min(a, b) => _mm256_min_ps(a, b);
    }

    #[inline(always)]
    fn shift_bits_left(self, [low, high]: Self::Vector, bits: i32) -> Self::Vector {
        // SAFETY: the token proves the instruction set.
        unsafe {
            let bits = _mm256_set1_epi32(bits);
            [
                _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_castps_si256(low), bits)),
                _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_castps_si256(high), bits)),
            ]
        }
    }

    #[inline(always)]
    fn mask_bits(self, [low, high]: Self::Vector, mask: u32) -> Self::Vector {
        let [mask, _] = self.splat(f32::from_bits(mask));
        // SAFETY: the token proves the instruction set.
        unsafe { [_mm256_and_ps(low, mask), _mm256_and_ps(high, mask)] }
    }

    #[inline(always)]
    fn sum_lanes(self, vector: Self::Vector) -> f32 {
        fold_lanes!(vector, _mm256_add_ps, _mm_add_ps)
    }

    #[inline(always)]
    fn max_lanes(self, vector: Self::Vector) -> f32 {
        fold_lanes!(vector, _mm256_max_ps, _mm_max_ps)
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    #[inline(always)]
    unsafe fn multiply<A: Element, B: Element>(self, tile: Tile<A, B>, rows: usize) {
        // SAFETY: the caller's contract. 6 by 16 sums take 12 of the 16 registers.
        unsafe { tile.multiply_widened::<Self, 6, 1>(self, rows) }
    }

    #[inline(always)]
    fn multiply_in_pairs(self, tile: PairedTile<'_>) {
        // SAFETY: the token proves the instruction set.
        unsafe { multiply_in_pairs_avx2(self, tile) }
    }

    fn spin<A: Element>(self, steps: usize) -> usize {
        spin_widened::<Self, 6>(self, steps)
    }
}
