//! The two types that a product takes in.

use std::io;
use std::ops::Range;

use half::bf16;

use super::{Isa, LANES};
use crate::StoredRows;

pub(crate) trait Element: bytemuck::Pod + Send + Sync {
    /// How many neighbours along the depth share a 32-bit word of a panel.
    const PER_WORD: usize;
    const NAN: Self;

    fn widen(self) -> f32;

    #[inline(always)]
    fn load<S: Isa>(isa: S, from: &[Self; LANES]) -> S::Vector {
        let mut lanes = [0.0; LANES];
        for (lane, value) in lanes.iter_mut().zip(from) {
            *lane = value.widen();
        }
        isa.load(&lanes)
    }

    /// The values at `depth`, from the words of a panel that hold them.
    #[inline(always)]
    fn from_words<S: Isa>(isa: S, words: S::Vector, depth: usize) -> S::Vector {
        if Self::PER_WORD == 1 {
            words
        } else if depth.is_multiple_of(2) {
            isa.shift_bits_left(words, 16)
        } else {
            isa.mask_bits(words, 0xffff_0000)
        }
    }

    fn store<S: Isa>(isa: S, vector: S::Vector, to: &mut [Self; LANES]);
    fn read(source: &dyn StoredRows, rows: Range<usize>, values: &mut [Self]) -> io::Result<()>;
}

impl Element for f32 {
    const PER_WORD: usize = 1;
    const NAN: Self = f32::NAN;

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn store<S: Isa>(isa: S, vector: S::Vector, to: &mut [Self; LANES]) {
        isa.store(vector, to);
    }

    fn read(source: &dyn StoredRows, rows: Range<usize>, values: &mut [Self]) -> io::Result<()> {
        source.read_f32(rows, values)
    }
}

impl Element for bf16 {
    const PER_WORD: usize = 2;
    const NAN: Self = bf16::NAN;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn store<S: Isa>(isa: S, vector: S::Vector, to: &mut [Self; LANES]) {
        isa.store_bf16(vector, to);
    }

    fn read(source: &dyn StoredRows, rows: Range<usize>, values: &mut [Self]) -> io::Result<()> {
        source.read_bf16(rows, values)
    }
}
