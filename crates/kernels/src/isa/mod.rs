//! Instruction sets, each behind a token that only feature detection can make.
//!
//! All of them offer one vector of 16 floats and one product. The rest of the crate is written once, over those.

#[cfg(target_arch = "x86_64")]
pub(crate) mod amx;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;

mod element;
pub(crate) mod math;
mod product;
mod widened;
pub(crate) mod winograd;

pub(crate) use element::Element;
use half::bf16;
pub(crate) use product::{Blocking, PANEL, PANEL_VECTORS, Product, ROW_SLACK, Tile, Upcoming, even_part, panel_steps};
use winograd::{PairedTile, Pairing};

pub(crate) const LANES: usize = 16;
pub(crate) const CACHE_LINE: usize = 64;

pub(crate) trait Isa: Copy + Send + Sync + 'static {
    /// Laid out as `[f32; LANES]`.
    type Vector: Copy;

    /// A product may go on to the next multiple of this many rows.
    const ROW_STEP: usize = widened::SHORT_ROWS;
    /// A product is fastest on a multiple of this many rows, which is a multiple of [`Isa::ROW_STEP`].
    const FASTEST_ROW_STEP: usize = Self::ROW_STEP;
    /// A product's depth is a multiple of this, which divides [`PANEL`].
    const DEPTH_STEP: usize = LANES;
    const BLOCKING: Blocking = Blocking::VECTORS;
    /// With 16 registers, a tile's loads leave no time for more pairs.
    const PAIRING: Pairing = Pairing { tile_rows: 4, tile_vectors: 1, group: 4 };

    /// Whether a product that takes in `A` may have two panels, which is then faster.
    #[inline(always)]
    fn pairs_panels<A: Element>() -> bool {
        false
    }

    /// Runs `work`, which must be inlined, with this instruction set enabled.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, from: &[f32; LANES]) -> Self::Vector;
    fn store(self, vector: Self::Vector, to: &mut [f32; LANES]);
    /// Rounds to nearest, ties to even.
    fn store_bf16(self, vector: Self::Vector, to: &mut [bf16; LANES]);

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a / b` to 14 bits or more, where that is faster.
    #[inline(always)]
    fn div_roughly(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.div(a, b)
    }
    /// `a * b + c`
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// A NaN in `b` comes through, so that no fault is clamped out of sight.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// It is `b` if either is NaN. So a NaN in `b` comes through, and a mask in `b` hides a NaN in `a`.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn shift_bits_left(self, vector: Self::Vector, bits: i32) -> Self::Vector;
    fn mask_bits(self, vector: Self::Vector, mask: u32) -> Self::Vector;

    /// The same sum. Where the compiler would gather an unrolled loop's loads and spill them, this makes it compute the
    /// sum before any later load.
    #[inline(always)]
    fn in_order(self, sum: Self::Vector) -> Self::Vector {
        sum
    }

    #[inline(always)]
    fn sum_lanes(self, vector: Self::Vector) -> f32 {
        fold_lanes(self, vector, |a, b| a + b)
    }

    #[inline(always)]
    fn max_lanes(self, vector: Self::Vector) -> f32 {
        fold_lanes(self, vector, |a, b| if a > b { a } else { b })
    }

    /// Asks for the cache line at `address`, which need not be valid, to be brought into L2.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// The same, into L1.
    #[inline(always)]
    fn prefetch_near(self, _address: *const u8) {}

    /// [`Isa::prefetch`] for each line of `len` values.
    #[inline(always)]
    fn prefetch_values<T>(self, start: *const T, len: usize) {
        for offset in (0..len * size_of::<T>()).step_by(CACHE_LINE) {
            self.prefetch(start.cast::<u8>().wrapping_add(offset));
        }
    }

    /// Computes `rows` rows of a product.
    ///
    /// # Safety
    /// `tile` is valid for that many rows, rounded up to a multiple of [`Isa::ROW_STEP`]. It has one panel unless
    /// [`Isa::pairs_panels`]. The call is made within [`Isa::enter`].
    unsafe fn multiply<A: Element, B: Element>(self, tile: Tile<A, B>, rows: usize);

    /// Multiplies a tile of the shape of [`Isa::PAIRING`] by [`winograd`]'s identity.
    #[inline(always)]
    fn multiply_in_pairs(self, tile: PairedTile<'_>) {
        tile.multiply::<Self, 4, 1>(self);
    }

    /// Keeps the multipliers busy from registers alone, and returns the floating-point operations done.
    fn spin<A: Element>(self, steps: usize) -> usize;
}

#[inline(always)]
fn fold_lanes<S: Isa>(isa: S, vector: S::Vector, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [0.0; LANES];
    isa.store(vector, &mut lanes);
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = combine(lanes[lane], lanes[lane + width]);
        }
    }
    lanes[0]
}

/// The whole vectors of a slice.
#[inline(always)]
pub(crate) fn vectors<T>(values: &[T]) -> &[[T; LANES]] {
    values.as_chunks().0
}

#[inline(always)]
pub(crate) fn vectors_mut<T>(values: &mut [T]) -> &mut [[T; LANES]] {
    values.as_chunks_mut().0
}

/// Implements [`Isa`] methods by applying one intrinsic to each register of a vector.
macro_rules! for_each_register {
    ($($method:ident($($argument:ident),+) => $intrinsic:ident($($operand:ident),+);)+) => {$(
        #[inline(always)]
        fn $method(self, $($argument: Self::Vector),+) -> Self::Vector {
            let mut result = self.splat(0.0);
            for register in 0..result.len() {
                // SAFETY: the token proves the instruction set.
                result[register] = unsafe { $intrinsic($($operand[register]),+) };
            }
            result
        }
    )+};
}
pub(crate) use for_each_register;
