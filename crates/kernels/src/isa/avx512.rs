//! AVX-512, alone or with a unit for bf16 products. A vector is one register.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use half::bf16;

use super::portable::store_rounded;
use super::product::{spin_chains, spin_widened};
use super::winograd::{PairedTile, Pairing};
use super::{Blocking, Element, Isa, LANES, PANEL, Tile, amx, for_each_register};

pub(crate) const PLAIN: u8 = 0;
pub(crate) const BF16: u8 = 1;
pub(crate) const AMX: u8 = 2;

/// Each level has the instructions of those below it.
#[derive(Clone, Copy)]
pub(crate) struct Avx512<const LEVEL: u8>(());

impl<const LEVEL: u8> Avx512<LEVEL> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (LEVEL < BF16 || is_x86_feature_detected!("avx512bf16"))
            && (LEVEL < AMX || amx::is_usable());
        present.then_some(Self(()))
    }

    /// Adds the two products of each pair of bf16 values to `sum`.
    ///
    /// # Safety
    /// `LEVEL` is at least [`BF16`].
    #[inline(always)]
    unsafe fn dot_pairs(self, [a]: [__m512; 1], [b]: [__m512; 1], [sum]: [__m512; 1]) -> [__m512; 1] {
        // SAFETY: the token proves the instruction, and both types are 512 plain bits.
        unsafe { [_mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))] }
    }

    /// Multiplies in bf16. It prefetches once in each run of words, `fetch_step` bytes further on.
    ///
    /// # Safety
    /// A and B are bf16, `LEVEL` is at least [`BF16`], and the tile is valid for [`TILE_ROWS`] rows.
    #[inline(always)]
    unsafe fn multiply_pairs<A: Element, B: Element>(self, tile: Tile<A, B>, fetch_step: usize) {
        // SAFETY: every access is to one of the tile's rows, below `depth`, within the panel.
        unsafe {
            let rows = tile.rows::<TILE_ROWS>();
            let mut sums = tile.load_sums::<Self, TILE_ROWS, 2>(self, 0);
            for run in 0..tile.depth / 2 / RUN_WORDS {
                self.prefetch(tile.upcoming.wrapping_add(run * fetch_step));
                for word in (0..RUN_WORDS).map(|word| run * RUN_WORDS + word) {
                    let words = tile.b.cast::<f32>().add(word * PANEL).cast::<[f32; LANES]>();
                    let b = [self.load(&*words), self.load(&*words.add(1))];
                    for (row, sums) in rows.iter().zip(&mut sums) {
                        let a = self.splat(row.cast::<f32>().add(word).read_unaligned());
                        for (sum, b) in sums.iter_mut().zip(b) {
                            *sum = self.in_order(self.dot_pairs(a, b, *sum));
                        }
                    }
                }
            }
            tile.store_sums(self, 0, sums);
        }
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
fn with_bf16<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// No instruction, but the compiler must have the value by here, and cannot move a load across it.
#[inline]
#[target_feature(enable = "avx512f")]
fn barrier(mut value: __m512) -> __m512 {
    // SAFETY: the template is only a comment.
    unsafe { asm!("/* {0} */", inout(zmm_reg) value, options(nostack, preserves_flags)) };
    value
}

/// 16 sums in flight cover the multiplier's latency, and eight rows' addresses fit the integer registers.
const TILE_ROWS: usize = 8;
/// The words of one unrolled step, which spreads the cost of its addresses.
const RUN_WORDS: usize = 4;

impl<const LEVEL: u8> Isa for Avx512<LEVEL> {
    type Vector = [__m512; 1];

    const ROW_STEP: usize = if LEVEL == AMX { amx::ROWS } else { TILE_ROWS };
    /// In f32, tiles are 6 rows high where there are two panels, and 8 where there is one.
    const FASTEST_ROW_STEP: usize = if LEVEL == PLAIN { 24 } else { Self::ROW_STEP };
    const DEPTH_STEP: usize = if LEVEL == AMX { PANEL } else { LANES };
    const BLOCKING: Blocking = match LEVEL {
        AMX => amx::BLOCKING,
        BF16 => Blocking::VECTORS,
        _ => Blocking::PAIRS,
    };
    /// Groups of three keep the adders as busy as the multipliers.
    const PAIRING: Pairing = Pairing { tile_rows: TILE_ROWS, tile_vectors: 2, group: 3 };

    #[inline(always)]
    fn pairs_panels<A: Element>() -> bool {
        LEVEL == PLAIN || A::PER_WORD == 1
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: the token proves the instruction set of its level.
        unsafe {
            if LEVEL == AMX {
                amx::configure();
            }
            if LEVEL == PLAIN { with_avx512(work) } else { with_bf16(work) }
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        // SAFETY: the token proves the instruction set.
        [unsafe { _mm512_set1_ps(value) }]
    }

    #[inline(always)]
    fn load(self, from: &[f32; LANES]) -> Self::Vector {
        // SAFETY: the token proves the instruction set, and the array is one register long.
        [unsafe { _mm512_loadu_ps(from.as_ptr()) }]
    }

    #[inline(always)]
    fn store(self, [vector]: Self::Vector, to: &mut [f32; LANES]) {
        // SAFETY: the token proves the instruction set, and the array is one register long.
        unsafe { _mm512_storeu_ps(to.as_mut_ptr(), vector) }
    }

    #[inline(always)]
    fn store_bf16(self, vector: Self::Vector, to: &mut [bf16; LANES]) {
        if LEVEL == PLAIN {
            return store_rounded(self, vector, to);
        }
        // SAFETY: the token proves the instruction, and both types are 16 bf16 values.
        *to = unsafe { transmute::<__m256bh, [bf16; LANES]>(_mm512_cvtneps_pbh(vector[0])) };
    }

    for_each_register! {
        add(a, b) => _mm512_add_ps(a, b);
        sub(a, b) => _mm512_sub_ps(a, b);
        mul(a, b) => _mm512_mul_ps(a, b);
        div(a, b) => _mm512_div_ps(a, b);
        mul_add(a, b, c) => _mm512_fmadd_ps(a, b, c);
        max(a, b) => _mm512_max_ps(a, b);
        min(a, b) => _mm512_min_ps(a, b);
    }

    #[inline(always)]
    fn div_roughly(self, a: Self::Vector, [b]: Self::Vector) -> Self::Vector {
        // SAFETY: the token proves the instruction set.
        self.mul(a, [unsafe { _mm512_rcp14_ps(b) }])
    }

    #[inline(always)]
    fn shift_bits_left(self, [vector]: Self::Vector, bits: i32) -> Self::Vector {
        // SAFETY: the token proves the instruction set.
        [unsafe { _mm512_castsi512_ps(_mm512_sllv_epi32(_mm512_castps_si512(vector), _mm512_set1_epi32(bits))) }]
    }

    #[inline(always)]
    fn mask_bits(self, [vector]: Self::Vector, mask: u32) -> Self::Vector {
        // SAFETY: the token proves the instruction set.
        [unsafe { _mm512_and_ps(vector, _mm512_set1_ps(f32::from_bits(mask))) }]
    }

    #[inline(always)]
    fn in_order(self, [sum]: Self::Vector) -> Self::Vector {
        // SAFETY: the token proves the instruction set.
        [unsafe { barrier(sum) }]
    }

    #[inline(always)]
    fn sum_lanes(self, [vector]: Self::Vector) -> f32 {
        // SAFETY: the token proves the instruction set.
        unsafe { _mm512_reduce_add_ps(vector) }
    }

    #[inline(always)]
    fn max_lanes(self, [vector]: Self::Vector) -> f32 {
        // SAFETY: the token proves the instruction set.
        unsafe { _mm512_reduce_max_ps(vector) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    #[inline(always)]
    fn prefetch_near(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    unsafe fn multiply<A: Element, B: Element>(self, mut tile: Tile<A, B>, rows: usize) {
        // SAFETY: the caller's contract. Each arm has checked the level and the types that its kernel needs.
        unsafe {
            match (LEVEL, A::PER_WORD, B::PER_WORD) {
                (AMX, 2, 2) => amx::multiply(self, &mut amx::Hardware, tile, rows),
                (BF16, 2, 2) => {
                    let fetch_step = tile.fetch_step(TILE_ROWS, tile.depth / 2 / RUN_WORDS);
                    for _ in 0..rows.div_ceil(TILE_ROWS) {
                        self.multiply_pairs(tile.split(TILE_ROWS), fetch_step);
                    }
                }
                // This takes 10 loads for 24 multiply-adds, where one panel takes 10 for 16.
                _ if tile.beside.is_some() => tile.multiply_widened::<Self, 6, 4>(self, rows),
                _ => tile.multiply_widened::<Self, TILE_ROWS, 2>(self, rows),
            }
        }
    }

    #[inline(always)]
    fn multiply_in_pairs(self, tile: PairedTile<'_>) {
        tile.multiply::<Self, TILE_ROWS, 2>(self);
    }

    fn spin<A: Element>(self, steps: usize) -> usize {
        match (LEVEL, A::PER_WORD) {
            // SAFETY: the token proves AMX, and `enter` configures the tiles.
            (AMX, 2) => self.enter(|| unsafe { amx::spin(steps) }),
            (BF16, 2) => self.enter(
                #[inline(always)]
                || {
                    let steps = spin_chains::<Self, 16>(
                        self,
                        steps,
                        #[inline(always)]
                        // SAFETY: the level is BF16.
                        |factor, sum| unsafe { self.dot_pairs(factor, factor, sum) },
                    );
                    steps * 4 * LANES
                },
            ),
            _ => spin_widened::<Self, 16>(self, steps),
        }
    }
}
