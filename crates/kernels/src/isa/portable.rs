//! Plain Rust, for processors with none of the other instruction sets.

use std::array::from_fn;

use half::bf16;

use super::product::spin_widened;
use super::widened::SHORT_ROWS;
use super::{Element, Isa, LANES, Tile};

/// Tests set `AMX_MODEL` to send bf16 products through a software model of AMX.
#[derive(Clone, Copy)]
pub(crate) struct Portable<const AMX_MODEL: bool = false>;

macro_rules! for_each_lane {
    ($($method:ident($($argument:ident),+) => $value:expr;)+) => {$(
        #[inline(always)]
        fn $method(self, $($argument: Self::Vector),+) -> Self::Vector {
            from_fn(|lane| {
                $(let $argument = $argument[lane];)+
                $value
            })
        }
    )+};
}

impl<const AMX_MODEL: bool> Isa for Portable<AMX_MODEL> {
    type Vector = [f32; LANES];

    const ROW_STEP: usize = if AMX_MODEL { 32 } else { SHORT_ROWS };
    const DEPTH_STEP: usize = if AMX_MODEL { 32 } else { LANES };

    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, from: &[f32; LANES]) -> Self::Vector {
        *from
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector, to: &mut [f32; LANES]) {
        *to = vector;
    }

    #[inline(always)]
    fn store_bf16(self, vector: Self::Vector, to: &mut [bf16; LANES]) {
        *to = vector.map(round_to_bf16);
    }

    for_each_lane! {
        add(a, b) => a + b;
        sub(a, b) => a - b;
        mul(a, b) => a * b;
        div(a, b) => a / b;
        mul_add(a, b, c) => a * b + c;
        max(a, b) => if a > b { a } else { b };
        min(a, b) => if a < b { a } else { b };
    }

    #[inline(always)]
    fn shift_bits_left(self, vector: Self::Vector, bits: i32) -> Self::Vector {
        vector.map(|lane| f32::from_bits(lane.to_bits() << bits))
    }

    #[inline(always)]
    fn mask_bits(self, vector: Self::Vector, mask: u32) -> Self::Vector {
        vector.map(|lane| f32::from_bits(lane.to_bits() & mask))
    }

    unsafe fn multiply<A: Element, B: Element>(self, tile: Tile<A, B>, rows: usize) {
        #[cfg(all(test, target_arch = "x86_64"))]
        if AMX_MODEL && A::PER_WORD == 2 && B::PER_WORD == 2 {
            // SAFETY: the caller's contract, with rows in steps of 32.
            return unsafe { super::amx::model::multiply(self, tile, rows) };
        }
        // SAFETY: the caller's contract.
        unsafe { tile.multiply_widened::<Self, SHORT_ROWS, 1>(self, rows) }
    }

    fn spin<A: Element>(self, steps: usize) -> usize {
        spin_widened::<Self, 3>(self, steps)
    }
}

/// Free of branches, so that the compiler vectorises it for each instruction set that has no conversion of its own.
#[inline(always)]
pub(crate) fn round_to_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    bf16::from_bits(((if value.is_nan() { 0x7fc0_0000 } else { rounded }) >> 16) as u16)
}

/// [`Isa::store_bf16`] by [`round_to_bf16`].
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
pub(super) fn store_rounded<S: Isa>(isa: S, vector: S::Vector, to: &mut [bf16; LANES]) {
    let mut lanes = [0.0; LANES];
    isa.store(vector, &mut lanes);
    for (to, lane) in to.iter_mut().zip(lanes) {
        *to = round_to_bf16(lane);
    }
}
