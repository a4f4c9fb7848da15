//! Intel AMX: bf16 products on tile registers. Its intrinsics are unstable, so the instructions are assembly.
//!
//! Every tile is 16 rows of 64 bytes. Tiles 0 to 3 hold a 32 by 32 block of sums, 4 and 5 hold A, 6 and 7 hold B.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;

use super::{Blocking, CACHE_LINE, Element, Isa, PANEL, Tile};

const TILE_ROWS: usize = 16;
pub(super) const ROWS: usize = 2 * TILE_ROWS;

/// A panel's part (36 KiB) stays in a 48 KiB L1 cache. Fewer rows would use weights faster than memory gives them.
pub(super) const BLOCKING: Blocking = Blocking { rows: 384, depth_bytes: 1152 };

/// Whether the processor has AMX and Linux lets this process use it.
pub(super) fn is_usable() -> bool {
    const AMX_BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
    __cpuid_count(7, 0).edx & AMX_BF16_AND_TILE == AMX_BF16_AND_TILE && request_permission()
}

#[cfg(target_os = "linux")]
fn request_permission() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: this request takes no pointer, and only widens the register state that the process may use.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn request_permission() -> bool {
    false
}

/// The operand of `ldtilecfg`: the palette at byte 0, each tile's bytes a row from 16, and its rows from 48.
const CONFIGURATION: [u8; 64] = {
    let mut bytes = [0; 64];
    let mut tile = 0;
    bytes[0] = 1;
    while tile < 8 {
        bytes[16 + 2 * tile] = 64;
        bytes[48 + tile] = TILE_ROWS as u8;
        tile += 1;
    }
    bytes
};

/// Shapes the calling thread's tiles.
///
/// # Safety
/// [`is_usable`] has returned true.
#[inline(always)]
pub(super) unsafe fn configure() {
    // SAFETY: the instruction exists, and reads the 64 bytes given.
    unsafe { asm!("ldtilecfg [{}]", in(reg) CONFIGURATION.as_ptr(), options(nostack, readonly, preserves_flags)) }
}

/// The four tile instructions, so that the logic above them can also run on a software model.
///
/// Every method needs configured tiles. A load or store needs 16 valid rows of 64 bytes, `stride` bytes apart.
pub(super) trait Tiles {
    unsafe fn zero<const T: usize>(&mut self);
    /// Values that are streamed do not push others out of L1.
    unsafe fn load<const T: usize, const STREAMS: bool>(&mut self, from: *const u8, stride: usize);
    unsafe fn store<const T: usize>(&mut self, to: *mut u8, stride: usize);
    unsafe fn dot<const C: usize, const A: usize, const B: usize>(&mut self);
}

pub(super) struct Hardware;

// The compiler never allocates tile registers, and keeps `asm!` blocks that are not `pure` in order.
impl Tiles for Hardware {
    #[inline(always)]
    unsafe fn zero<const T: usize>(&mut self) {
        // SAFETY: the trait's contract.
        unsafe { asm!("tilezero tmm{}", const T, options(nostack, nomem, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn load<const T: usize, const STREAMS: bool>(&mut self, from: *const u8, stride: usize) {
        // SAFETY: the trait's contract.
        unsafe {
            if STREAMS {
                asm!("tileloaddt1 tmm{}, [{} + {} * 1]", const T, in(reg) from, in(reg) stride,
                    options(nostack, readonly, preserves_flags));
            } else {
                asm!("tileloadd tmm{}, [{} + {} * 1]", const T, in(reg) from, in(reg) stride,
                    options(nostack, readonly, preserves_flags));
            }
        }
    }

    #[inline(always)]
    unsafe fn store<const T: usize>(&mut self, to: *mut u8, stride: usize) {
        // SAFETY: the trait's contract.
        unsafe {
            asm!("tilestored [{} + {} * 1], tmm{}", in(reg) to, in(reg) stride, const T,
                options(nostack, preserves_flags));
        }
    }

    #[inline(always)]
    unsafe fn dot<const C: usize, const A: usize, const B: usize>(&mut self) {
        // SAFETY: the trait's contract.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const C, const A, const B, options(nostack, nomem, preserves_flags));
        }
    }
}

/// # Safety
/// The tiles are configured, both types are bf16, and `tile` is valid for `rows` rows, rounded up to [`ROWS`].
#[inline(always)]
pub(super) unsafe fn multiply<A: Element, B: Element>(
    isa: impl Isa,
    tiles: &mut impl Tiles,
    mut tile: Tile<A, B>,
    rows: usize,
) {
    // L2 cannot feed both sides at the multiplier's rate. So one side stays in L1, and the other streams past it.
    // SAFETY: the caller's contract.
    unsafe {
        if rows <= ROWS {
            return multiply_block::<false, true, A, B>(isa, tiles, tile);
        }
        for _ in 0..rows.div_ceil(ROWS) {
            multiply_block::<true, false, A, B>(isa, tiles, tile.split(ROWS));
        }
    }
}

/// # Safety
/// As for [`multiply`], with [`ROWS`] rows.
#[inline(always)]
unsafe fn multiply_block<const STREAMS_A: bool, const STREAMS_B: bool, A: Element, B: Element>(
    isa: impl Isa,
    tiles: &mut impl Tiles,
    tile: Tile<A, B>,
) {
    let a_stride = tile.a_stride * 2;
    let b_stride = PANEL * 4;
    let c_stride = tile.c_stride * 4;
    let steps = tile.depth / PANEL;
    // A burst of prefetches would take longer than the whole block's products.
    let fetch_step = tile.fetch_step(ROWS, steps).next_multiple_of(CACHE_LINE);
    // SAFETY: A is read in 32 rows and B in 16 rows of words, 32 deep at a time, and the depth is a multiple of 32.
    unsafe {
        let top = tile.c.cast::<u8>();
        let bottom = tile.c.cast::<u8>().add(TILE_ROWS * c_stride);
        if tile.accumulate {
            tiles.load::<0, false>(top, c_stride);
            tiles.load::<1, false>(top.add(64), c_stride);
            tiles.load::<2, false>(bottom, c_stride);
            tiles.load::<3, false>(bottom.add(64), c_stride);
        } else {
            tiles.zero::<0>();
            tiles.zero::<1>();
            tiles.zero::<2>();
            tiles.zero::<3>();
        }
        for step in 0..steps {
            let a = tile.a.add(step * PANEL).cast::<u8>();
            let b = tile.b.add(step * PANEL * PANEL).cast::<u8>();
            // Tile registers are not renamed, so each load comes as late as it can and overlaps a product.
            tiles.load::<4, STREAMS_A>(a, a_stride);
            tiles.load::<6, STREAMS_B>(b, b_stride);
            tiles.dot::<0, 4, 6>();
            tiles.load::<7, STREAMS_B>(b.add(64), b_stride);
            tiles.dot::<1, 4, 7>();
            tiles.load::<5, STREAMS_A>(a.add(TILE_ROWS * a_stride), a_stride);
            tiles.dot::<2, 5, 6>();
            tiles.dot::<3, 5, 7>();
            isa.prefetch_values(tile.upcoming.wrapping_add(step * fetch_step), fetch_step);
        }
        tiles.store::<0>(top, c_stride);
        tiles.store::<1>(top.add(64), c_stride);
        tiles.store::<2>(bottom, c_stride);
        tiles.store::<3>(bottom.add(64), c_stride);
    }
}

/// # Safety
/// The tiles are configured.
pub(super) unsafe fn spin(steps: usize) -> usize {
    for _ in 0..steps {
        // SAFETY: the tiles are configured, and no memory is touched.
        unsafe {
            Hardware.dot::<0, 4, 6>();
            Hardware.dot::<1, 4, 7>();
            Hardware.dot::<2, 5, 6>();
            Hardware.dot::<3, 5, 7>();
        }
    }
    steps * 2 * ROWS * PANEL * PANEL
}

/// The instructions as Intel's manual defines them, under an otherwise portable instruction set.
#[cfg(test)]
pub(crate) mod model {
    use half::bf16;

    use super::{CONFIGURATION, Element, TILE_ROWS, Tile, Tiles};
    use crate::isa::Isa;

    struct Model([[[u32; 16]; TILE_ROWS]; 8]);

    fn shape(tile: usize) -> (usize, usize) {
        (CONFIGURATION[48 + tile].into(), CONFIGURATION[16 + 2 * tile].into())
    }

    impl Tiles for Model {
        unsafe fn zero<const T: usize>(&mut self) {
            self.0[T] = Default::default();
        }

        unsafe fn load<const T: usize, const STREAMS: bool>(&mut self, from: *const u8, stride: usize) {
            let (rows, bytes) = shape(T);
            for row in 0..rows {
                // SAFETY: the trait's contract.
                unsafe { from.add(row * stride).copy_to(self.0[T][row].as_mut_ptr().cast(), bytes) }
            }
        }

        unsafe fn store<const T: usize>(&mut self, to: *mut u8, stride: usize) {
            let (rows, bytes) = shape(T);
            for row in 0..rows {
                // SAFETY: the trait's contract.
                unsafe { to.add(row * stride).copy_from(self.0[T][row].as_ptr().cast(), bytes) }
            }
        }

        unsafe fn dot<const C: usize, const A: usize, const B: usize>(&mut self) {
            let half = |word: u32, index: usize| bf16::from_bits((word >> (16 * index)) as u16).to_f32();
            for row in 0..shape(C).0 {
                for column in 0..shape(C).1 / 4 {
                    let [even, odd] = [0, 1].map(|index| {
                        let term = |k: usize| half(self.0[A][row][k], index) * half(self.0[B][k][column], index);
                        (0..shape(A).1 / 4).map(term).sum::<f32>()
                    });
                    self.0[C][row][column] = (f32::from_bits(self.0[C][row][column]) + (even + odd)).to_bits();
                }
            }
        }
    }

    /// # Safety
    /// Both types are bf16, and `tile` is valid for `rows` rows, a multiple of [`super::ROWS`].
    pub(crate) unsafe fn multiply<A: Element, B: Element>(isa: impl Isa, tile: Tile<A, B>, rows: usize) {
        // Registers start as NaN, so that a tile used before it is written shows.
        let mut model = Model([[[u32::MAX; 16]; TILE_ROWS]; 8]);
        // SAFETY: the caller's contract.
        unsafe { super::multiply(isa, &mut model, tile, rows) }
    }
}
