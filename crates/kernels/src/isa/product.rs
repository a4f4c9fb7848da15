//! The one matrix product: some rows of A times one or two panels of B.
//!
//! A panel is 32 columns wide and is stored as 32-bit words, `[depth / PER_WORD][32]`. A bf16 word holds two
//! neighbours along the depth, which is what both `vdpbf16ps` and AMX read.

use std::hint::black_box;
use std::ops::Range;

use super::{CACHE_LINE, Element, Isa, LANES};

/// A panel's width, and the multiple to which every depth is padded.
pub(crate) const PANEL: usize = 32;
pub(crate) const PANEL_VECTORS: usize = PANEL / LANES;

/// A product may read and write up to this many rows past those asked for, so buffers leave room.
pub(crate) const ROW_SLACK: usize = 32;

/// The most of a large product that one [`Product`] takes.
pub(crate) struct Blocking {
    pub rows: usize,
    /// Of a row of A.
    pub depth_bytes: usize,
}

impl Blocking {
    /// The inputs (384 KiB), their sums (216 KiB) and up to four panels (256 KiB) stay in a 1 MiB L2 cache. Each weight
    /// is then used for 192 rows when it has come from memory, which any server's bandwidth sustains on all cores.
    pub const VECTORS: Self = Self { rows: 192, depth_bytes: 2048 };
    /// For two f32 panels at a time, which are then multiplied in one part.
    #[cfg(target_arch = "x86_64")]
    pub const PAIRS: Self = Self { depth_bytes: super::widened::STREAMED_DEPTH * size_of::<f32>(), ..Self::VECTORS };
}

/// `c = a · b`, or `c += a · b`. Each sum runs along the depth in order, so cutting the depth changes no bit.
pub(crate) struct Product<'a, A, B> {
    pub rows: usize,
    pub a: &'a [A],
    pub a_stride: usize,
    pub b: &'a [B],
    /// A second panel of the same depth, whose sums follow the first's. It needs [`Isa::pairs_panels`].
    pub beside: Option<&'a [B]>,
    pub c: &'a mut [f32],
    pub c_stride: usize,
    pub accumulate: bool,
    pub upcoming: Upcoming<'a>,
}

/// The stored weights to fetch during a product: the panel that comes next, and the one after it in memory.
#[derive(Clone, Copy)]
pub(crate) struct Upcoming<'a>(pub [&'a [u8]; 2]);

impl Upcoming<'_> {
    pub const NONE: Self = Self([&[]; 2]);
}

/// The size that cuts `total` into the fewest parts of at most `most`, as evenly as multiples of `step` allow.
#[inline(always)]
pub(crate) fn even_part(total: usize, most: usize, step: usize) -> usize {
    total.div_ceil(total.div_ceil(most)).next_multiple_of(step)
}

/// For each product that `columns` take: the first column of its panel, and that of the panel beside it.
#[inline(always)]
pub(crate) fn panel_steps(columns: Range<usize>, in_pairs: bool) -> impl Iterator<Item = (usize, Option<usize>)> {
    let end = columns.end;
    let beside = move |column| (in_pairs && column + PANEL < end).then_some(column + PANEL);
    columns.step_by(if in_pairs { 2 * PANEL } else { PANEL }).map(move |column| (column, beside(column)))
}

impl<A: Element, B: Element> Product<'_, A, B> {
    /// Must be inlined into [`Isa::enter`].
    #[inline(always)]
    pub fn run<S: Isa>(self, isa: S) {
        let rows = self.rows.next_multiple_of(S::ROW_STEP);
        let depth = self.b.len() / PANEL;
        let columns = if self.beside.is_some() { 2 * PANEL } else { PANEL };
        assert!(self.beside.is_none_or(|beside| S::pairs_panels::<A>() && beside.len() == self.b.len()));
        assert!(rows > 0 && self.b.len().is_multiple_of(S::DEPTH_STEP * PANEL));
        assert!(self.a.len() >= (rows - 1).saturating_mul(self.a_stride).saturating_add(depth));
        assert!(self.c.len() >= (rows - 1).saturating_mul(self.c_stride).saturating_add(columns));
        let beside = self.beside.map(<[B]>::as_ptr);
        assert!(self.b.as_ptr().cast::<f32>().is_aligned() && beside.is_none_or(|b| b.cast::<f32>().is_aligned()));
        let Upcoming([next, next_beside]) = self.upcoming;
        let tile = Tile {
            a: self.a.as_ptr(),
            a_stride: self.a_stride,
            b: self.b.as_ptr(),
            beside,
            depth,
            c: self.c.as_mut_ptr(),
            c_stride: self.c_stride,
            accumulate: self.accumulate,
            // A prefetch of an unmapped address walks the page tables each time.
            upcoming: if next.is_empty() { self.b.as_ptr().cast() } else { next.as_ptr() },
            upcoming_gap: if next_beside.is_empty() { 0 } else { next_beside.as_ptr().addr() - next.as_ptr().addr() },
            lines_per_row: (next.len() / CACHE_LINE).div_ceil(rows),
        };
        // SAFETY: the assertions above cover every row, and callers run within `enter`.
        unsafe { isa.multiply(tile, self.rows) }
    }
}

/// A [`Product`] from some row on. It is valid for `n` rows if `a` has `depth` values in each, `c` has [`PANEL`]
/// values in each for each panel, which nothing else uses, and the panels' depth is a multiple of [`Isa::DEPTH_STEP`].
#[derive(Clone, Copy)]
pub(crate) struct Tile<A, B> {
    pub a: *const A,
    pub a_stride: usize,
    pub b: *const B,
    pub beside: Option<*const B>,
    pub depth: usize,
    pub c: *mut f32,
    pub c_stride: usize,
    pub accumulate: bool,
    pub upcoming: *const u8,
    /// The bytes from the upcoming panel to the one beside it.
    pub upcoming_gap: usize,
    /// Each row's share of the upcoming panel.
    lines_per_row: usize,
}

impl<A: Element, B: Element> Tile<A, B> {
    /// Splits off the next `rows` rows.
    #[inline(always)]
    pub fn split(&mut self, rows: usize) -> Self {
        let taken = *self;
        self.upcoming = self.upcoming.wrapping_add(self.upcoming_bytes(rows));
        self.a = self.a.wrapping_add(rows * self.a_stride);
        self.c = self.c.wrapping_add(rows * self.c_stride);
        taken
    }

    #[inline(always)]
    pub(super) fn panels(&self) -> [*const B; 2] {
        [self.b, self.beside.unwrap_or(self.b)]
    }

    #[inline(always)]
    pub fn upcoming_bytes(&self, rows: usize) -> usize {
        rows * self.lines_per_row * CACHE_LINE
    }

    /// The step that spreads the fetches of `rows` rows' share of the upcoming panel over so many `steps`.
    #[inline(always)]
    pub fn fetch_step(&self, rows: usize, steps: usize) -> usize {
        self.upcoming_bytes(rows).div_ceil(steps)
    }

    /// The part of the product at these depths. It fetches the same part of the upcoming panels.
    #[inline(always)]
    pub(super) fn part(self, depths: Range<usize>) -> Self {
        Self {
            a: self.a.wrapping_add(depths.start),
            depth: depths.len(),
            accumulate: self.accumulate || depths.start > 0,
            upcoming: self.upcoming.wrapping_add(depths.start * PANEL * size_of::<B>()),
            lines_per_row: (self.lines_per_row * depths.len()).div_ceil(self.depth),
            ..self.with_panels(self.panels().map(|panel| panel.wrapping_add(depths.start * PANEL)))
        }
    }

    #[inline(always)]
    pub(super) fn with_panels<E>(self, [b, beside]: [*const E; 2]) -> Tile<A, E> {
        let Self { a, a_stride, depth, c, c_stride, accumulate, upcoming, upcoming_gap, lines_per_row, .. } = self;
        let beside = self.beside.and(Some(beside));
        Tile { a, a_stride, b, beside, depth, c, c_stride, accumulate, upcoming, upcoming_gap, lines_per_row }
    }

    /// The start of each row. Left to itself, the compiler works out each from the last, at every step.
    #[inline(always)]
    pub(super) fn rows<const ROWS: usize>(&self) -> [*const A; ROWS] {
        std::array::from_fn(|row| black_box(self.a.wrapping_add(row * self.a_stride)))
    }

    /// # Safety
    /// The tile is valid for `ROWS` rows, and `WIDE` vectors from `column` lie within its panels.
    #[inline(always)]
    pub unsafe fn load_sums<S: Isa, const ROWS: usize, const WIDE: usize>(
        self,
        isa: S,
        column: usize,
    ) -> [[S::Vector; WIDE]; ROWS] {
        let mut sums = [[isa.splat(0.0); WIDE]; ROWS];
        if self.accumulate {
            for (row, sums) in sums.iter_mut().enumerate() {
                for (index, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: within the rows and columns that the caller vouches for.
                    *sum = isa.load(unsafe { &*self.c.add(row * self.c_stride + column + index * LANES).cast() });
                }
            }
        }
        sums
    }

    /// # Safety
    /// As for [`Tile::load_sums`].
    #[inline(always)]
    pub unsafe fn store_sums<S: Isa, const ROWS: usize, const WIDE: usize>(
        self,
        isa: S,
        column: usize,
        sums: [[S::Vector; WIDE]; ROWS],
    ) {
        for (row, sums) in sums.iter().enumerate() {
            for (index, &sum) in sums.iter().enumerate() {
                // SAFETY: within the rows and columns that the caller vouches for.
                isa.store(sum, unsafe { &mut *self.c.add(row * self.c_stride + column + index * LANES).cast() });
            }
        }
    }
}

/// Runs `CHAINS` independent chains of `step`, enough to hide its latency, and returns the vector steps done.
#[inline(always)]
pub(super) fn spin_chains<S: Isa, const CHAINS: usize>(
    isa: S,
    steps: usize,
    step: impl Fn(S::Vector, S::Vector) -> S::Vector,
) -> usize {
    let mut sums = black_box([isa.splat(1.0); CHAINS]);
    let factor = black_box(isa.splat(1e-6));
    for _ in 0..steps {
        for sum in &mut sums {
            *sum = step(factor, *sum);
        }
    }
    black_box(sums);
    steps * CHAINS
}

/// [`Isa::spin`] by f32 multiply-adds.
#[inline(always)]
pub(super) fn spin_widened<S: Isa, const CHAINS: usize>(isa: S, steps: usize) -> usize {
    isa.enter(
        #[inline(always)]
        || {
            spin_chains::<S, CHAINS>(
                isa,
                steps,
                #[inline(always)]
                |factor, sum| isa.mul_add(factor, factor, sum),
            )
        },
    ) * (2 * LANES)
}
