//! The product by f32 multiply-adds, which every instruction set has. Panels in bf16 are widened on the way.

use std::mem::MaybeUninit;

use super::{Element, Isa, LANES, PANEL, PANEL_VECTORS, Tile, even_part};

/// The height of the tiles that widen, and of those that take the last rows. It is the least that keeps the multipliers
/// busy, and it leaves registers for widening.
pub(super) const SHORT_ROWS: usize = 4;

/// This much of one panel takes 20 KiB in f32, and stays in a 32 KiB L1 cache beside a tile's rows.
const RESIDENT_DEPTH: usize = 5 * PANEL;
/// Two panels stream from L2 instead. A part that fitted L1 would be so short that its sums' loads and stores counted.
pub(super) const STREAMED_DEPTH: usize = 18 * PANEL;
/// How many rows ahead of its use a streamed panel is fetched into L1.
const STREAM_LEAD: usize = 8;

/// Where a tile leaves each panel in f32, if it does.
type Widened = [Option<*mut f32>; 2];

/// Whether the panels of a tile of so many vectors stream from L2.
const fn streams(tile_vectors: usize) -> bool {
    tile_vectors > PANEL_VECTORS
}

/// The depths of one unrolled step, which spreads the cost of its addresses. A wide tile is fastest with fewer.
const fn unrolled(tile_vectors: usize) -> usize {
    if streams(tile_vectors) { 2 } else { 4 }
}

impl<A: Element, B: Element> Tile<A, B> {
    /// Multiplies in tiles of `ROWS` by `WIDE` vectors. All the rows go past one part of the panels. The first tiles
    /// widen a bf16 part for the others, a panel each, so that the multipliers have work while the stores wait for the
    /// cache.
    ///
    /// # Safety
    /// The tile is valid for `rows` rows, rounded up to a multiple of [`SHORT_ROWS`]. It has two panels just if `WIDE`
    /// vectors span two.
    #[inline(always)]
    pub unsafe fn multiply_widened<S: Isa, const ROWS: usize, const WIDE: usize>(self, isa: S, rows: usize) {
        // With these heights, no tile reaches past the next multiple of the short one.
        const { assert!(matches!((ROWS, SHORT_ROWS), (4 | 6 | 8, 4))) };
        let most_depth = if streams(WIDE) { STREAMED_DEPTH } else { RESIDENT_DEPTH };
        let step = even_part(self.depth, most_depth, PANEL);
        let mut room = [[[MaybeUninit::<S::Vector>::uninit(); PANEL_VECTORS]; STREAMED_DEPTH]; 2];
        let [first, second] = room.each_mut().map(|panel| panel.as_mut_ptr().cast::<f32>());
        for start in (0..self.depth).step_by(step) {
            let mut part = self.part(start..self.depth.min(start + step));
            let mut floats = part.panels().map(<*const B>::cast::<f32>);
            let mut done = 0;
            // SAFETY: the caller's contract. `room` holds a part, and is filled before it is read.
            unsafe {
                if B::PER_WORD == 2 {
                    done += part.multiply_next::<S, SHORT_ROWS, WIDE>(isa, [Some(first), None]);
                    if streams(WIDE) && done < rows {
                        done += part.multiply_next::<S, SHORT_ROWS, WIDE>(isa, [None, Some(second)]);
                    }
                    floats = [first.cast_const(), second.cast_const()];
                }
                let mut part = part.with_panels(floats);
                while done < rows {
                    let left = rows - done;
                    let ends_in_short_tiles = left <= SHORT_ROWS || (ROWS < left && left <= 2 * SHORT_ROWS);
                    done += if ROWS > SHORT_ROWS && ends_in_short_tiles {
                        part.multiply_next::<S, SHORT_ROWS, WIDE>(isa, [None; 2])
                    } else {
                        part.multiply_next::<S, ROWS, WIDE>(isa, [None; 2])
                    };
                }
            }
        }
    }

    /// Splits off the next `ROWS` rows and multiplies them. It returns their number.
    ///
    /// # Safety
    /// The tile is valid for that many, and has two panels just if `WIDE` vectors span two. `widened` has room for them.
    #[inline(always)]
    unsafe fn multiply_next<S: Isa, const ROWS: usize, const WIDE: usize>(
        &mut self,
        isa: S,
        widened: Widened,
    ) -> usize {
        if !streams(WIDE) {
            isa.prefetch_values(self.upcoming, self.upcoming_bytes(ROWS));
        }
        let tile = self.split(ROWS);
        for column in (0..PANEL).step_by(WIDE * LANES) {
            // SAFETY: the caller's contract, and the columns lie within the panels.
            unsafe { tile.multiply_in_registers::<S, ROWS, WIDE>(isa, column, widened) }
        }
        ROWS
    }

    /// Where the panels stream, each unrolled step asks for a little of the upcoming ones, in turn. A burst of
    /// prefetches would fill the queue that its own loads need.
    ///
    /// # Safety
    /// As for [`Tile::load_sums`], and `widened` has room for the panels.
    #[inline(always)]
    unsafe fn multiply_in_registers<S: Isa, const ROWS: usize, const WIDE: usize>(
        self,
        isa: S,
        column: usize,
        widened: Widened,
    ) {
        let runs = self.depth / unrolled(WIDE);
        let fetch_step = self.fetch_step(ROWS, runs / 2);
        let mut upcoming = [self.upcoming, self.upcoming.wrapping_add(self.upcoming_gap)];
        // SAFETY: every access is to one of `ROWS` rows, below `depth`, in the columns that the caller vouches for.
        unsafe {
            let mut sums = self.load_sums::<S, ROWS, WIDE>(isa, column);
            let rows = self.rows::<ROWS>();
            for run in 0..runs {
                if streams(WIDE) {
                    isa.prefetch(upcoming[0]);
                    upcoming = [upcoming[1], upcoming[0].wrapping_add(fetch_step)];
                }
                for depth in (0..unrolled(WIDE)).map(|offset| run * unrolled(WIDE) + offset) {
                    let b = self.load_weights::<S, WIDE>(isa, depth, column, widened);
                    for (row, sums) in rows.iter().zip(&mut sums) {
                        let a = isa.splat((*row.add(depth)).widen());
                        for (sum, b) in sums.iter_mut().zip(b) {
                            *sum = isa.in_order(isa.mul_add(a, b, *sum));
                        }
                    }
                }
            }
            self.store_sums(isa, column, sums);
        }
    }

    /// The weights at one depth. They are also written to `widened`.
    ///
    /// # Safety
    /// The panels have this depth and `WIDE` vectors from `column`, and `widened` has room for them.
    #[inline(always)]
    unsafe fn load_weights<S: Isa, const WIDE: usize>(
        self,
        isa: S,
        depth: usize,
        column: usize,
        widened: Widened,
    ) -> [S::Vector; WIDE] {
        let is_first_of_word = depth.is_multiple_of(B::PER_WORD);
        let mut weights = [isa.splat(0.0); WIDE];
        for (index, weights) in weights.iter_mut().enumerate() {
            let panel = index / PANEL_VECTORS;
            let left = column + index % PANEL_VECTORS * LANES;
            // SAFETY: the caller's contract, and panels are aligned for words.
            unsafe {
                let words = self.panels()[panel].cast::<f32>().add(depth / B::PER_WORD * PANEL + left);
                *weights = isa.load(&*words.cast());
                if streams(WIDE) && is_first_of_word {
                    isa.prefetch_near(words.wrapping_add(STREAM_LEAD * PANEL).cast());
                }
                *weights = B::from_words(isa, *weights, depth);
                if let Some(widened) = widened[panel] {
                    let target = widened.add(depth * PANEL + left);
                    if streams(WIDE) {
                        // Stores that miss L1 would wait one after another.
                        isa.prefetch_near(target.wrapping_add(STREAM_LEAD * PANEL).cast());
                    }
                    target.cast::<S::Vector>().write(*weights);
                }
            }
        }
        weights
    }
}
