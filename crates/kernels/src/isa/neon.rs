//! Arm NEON. A vector is four registers.

use std::arch::aarch64::*;

use half::bf16;

use super::portable::store_rounded;
use super::product::spin_widened;
use super::{Element, Isa, LANES, Tile, for_each_register};

#[derive(Clone, Copy)]
pub(crate) struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

/// Unlike `vminq_f32`, it gives `b` if either is NaN.
///
/// # Safety
/// The processor has NEON.
#[inline(always)]
unsafe fn min_or_second(a: float32x4_t, b: float32x4_t) -> float32x4_t {
    // SAFETY: the caller's contract.
    unsafe { vbslq_f32(vcltq_f32(a, b), a, b) }
}

impl Isa for Neon {
    type Vector = [float32x4_t; 4];

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        // SAFETY: the token proves the instruction set.
        [unsafe { vdupq_n_f32(value) }; 4]
    }

    #[inline(always)]
    fn load(self, from: &[f32; LANES]) -> Self::Vector {
        // SAFETY: the token proves the instruction set, and the array is four registers long.
        [0, 4, 8, 12].map(|lane| unsafe { vld1q_f32(from.as_ptr().add(lane)) })
    }

    /// One store of all four would need them in consecutive registers, which makes a product spill its sums.
    #[inline(always)]
    fn store(self, vector: Self::Vector, to: &mut [f32; LANES]) {
        for (part, to) in vector.into_iter().zip(to.as_chunks_mut::<4>().0) {
            // SAFETY: the token proves the instruction set, and the array is one register long.
            unsafe { vst1q_f32(to.as_mut_ptr(), part) }
        }
    }

    #[inline(always)]
    fn store_bf16(self, vector: Self::Vector, to: &mut [bf16; LANES]) {
        store_rounded(self, vector, to);
    }

    for_each_register! {
        add(a, b) => vaddq_f32(a, b);
        sub(a, b) => vsubq_f32(a, b);
        mul(a, b) => vmulq_f32(a, b);
        div(a, b) => vdivq_f32(a, b);
        mul_add(a, b, c) => vfmaq_f32(c, a, b);
        max(a, b) => vmaxq_f32(a, b);
        min(a, b) => min_or_second(a, b);
    }

    #[inline(always)]
    fn shift_bits_left(self, vector: Self::Vector, bits: i32) -> Self::Vector {
        // SAFETY: the token proves the instruction set.
        vector.map(|part| unsafe { vreinterpretq_f32_u32(vshlq_u32(vreinterpretq_u32_f32(part), vdupq_n_s32(bits))) })
    }

    #[inline(always)]
    fn mask_bits(self, vector: Self::Vector, mask: u32) -> Self::Vector {
        // SAFETY: the token proves the instruction set.
        vector.map(|part| unsafe { vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(part), vdupq_n_u32(mask))) })
    }

    #[inline(always)]
    unsafe fn multiply<A: Element, B: Element>(self, tile: Tile<A, B>, rows: usize) {
        // SAFETY: the caller's contract. 4 by 16 sums take 16 of the 32 registers.
        unsafe { tile.multiply_widened::<Self, 4, 1>(self, rows) }
    }

    fn spin<A: Element>(self, steps: usize) -> usize {
        spin_widened::<Self, 6>(self, steps)
    }
}
