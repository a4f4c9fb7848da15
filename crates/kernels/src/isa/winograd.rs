//! One tile of a product in which some terms are taken two at a time, by Winograd's identity:
//!
//! ```text
//! x₀w₀ + x₁w₁ = (x₀ + w₁)(w₀ + x₁) − x₀x₁ − w₁w₀
//!             = (x₀ − w₁)(w₀ − x₁) + x₀x₁ + w₁w₀
//! ```
//!
//! A tile computes only the first term, since the others belong to a row alone and to a column alone. So a pair takes one
//! multiply-add and two additions. The two forms take turns, or inputs of one sign would make the sums drift.

use super::{CACHE_LINE, Isa, LANES, PANEL};

/// How an instruction set multiplies by the identity.
#[derive(Clone, Copy)]
pub(crate) struct Pairing {
    pub tile_rows: usize,
    pub tile_vectors: usize,
    /// A step of [`PANEL`] depths holds an even number of groups of this many. The first two depths of each are paired.
    pub group: usize,
}

impl Pairing {
    /// The first depth of each pair of a step, with 1 if it is paired by sums and -1 if by differences.
    #[inline(always)]
    pub fn pairs(self) -> impl Iterator<Item = (usize, f32)> {
        (0..PANEL / self.group).map(move |pair| (pair * self.group, if pair.is_multiple_of(2) { 1.0 } else { -1.0 }))
    }
}

/// A tile's operands, in the order in which they are read. Both have the same steps, and at least one.
pub(crate) struct PairedTile<'a> {
    /// By steps, and then by rows.
    pub rows: &'a [[f32; PANEL]],
    /// By depths, and then by vectors.
    pub columns: &'a [[f32; LANES]],
    /// By rows, and then by vectors.
    pub sums: &'a mut [[f32; LANES]],
    pub accumulate: bool,
}

impl PairedTile<'_> {
    /// The definition of [`Isa::multiply_in_pairs`].
    #[inline(always)]
    pub fn multiply<S: Isa, const ROWS: usize, const WIDE: usize>(self, isa: S) {
        const { assert!(ROWS == S::PAIRING.tile_rows && WIDE == S::PAIRING.tile_vectors) };
        let group = S::PAIRING.group;
        let groups = PANEL / group;
        let mut sums = self.load_sums::<S, ROWS, WIDE>(isa);
        for (rows, columns) in self.rows.as_chunks().0.iter().zip(self.columns.as_chunks().0.as_chunks().0) {
            let mut step = Step { isa, rows, columns, sums: &mut sums };
            let turns = groups / 2;
            let lines_per_turn = (size_of_val(rows) / CACHE_LINE).div_ceil(turns);
            let next_rows = rows.as_ptr_range().end.cast::<u8>();
            for turn in 0..turns {
                for line in 0..lines_per_turn {
                    isa.prefetch_near(next_rows.wrapping_add((turn * lines_per_turn + line) * CACHE_LINE));
                }
                step.add_group::<true>(2 * turn * group);
                step.add_group::<false>((2 * turn + 1) * group);
            }
            for depth in groups * group..PANEL {
                step.add_term(depth);
            }
        }
        self.store_sums(isa, sums);
    }

    #[inline(always)]
    pub(super) fn load_sums<S: Isa, const ROWS: usize, const WIDE: usize>(&self, isa: S) -> [[S::Vector; WIDE]; ROWS] {
        let mut sums = [[isa.splat(0.0); WIDE]; ROWS];
        if self.accumulate {
            for (sum, stored) in sums.as_flattened_mut().iter_mut().zip(&self.sums[..ROWS * WIDE]) {
                *sum = isa.load(stored);
            }
        }
        sums
    }

    #[inline(always)]
    pub(super) fn store_sums<S: Isa, const ROWS: usize, const WIDE: usize>(
        self,
        isa: S,
        sums: [[S::Vector; WIDE]; ROWS],
    ) {
        for (&sum, stored) in sums.as_flattened().iter().zip(&mut self.sums[..ROWS * WIDE]) {
            isa.store(sum, stored);
        }
    }
}

/// [`PANEL`] depths of a tile.
struct Step<'a, S: Isa, const ROWS: usize, const WIDE: usize> {
    isa: S,
    rows: &'a [[f32; PANEL]; ROWS],
    columns: &'a [[[f32; LANES]; WIDE]; PANEL],
    sums: &'a mut [[S::Vector; WIDE]; ROWS],
}

impl<S: Isa, const ROWS: usize, const WIDE: usize> Step<'_, S, ROWS, WIDE> {
    #[inline(always)]
    fn add_group<const BY_SUMS: bool>(&mut self, depth: usize) {
        let isa = self.isa;
        let even_weights = self.weights(depth);
        let odd_weights = self.weights(depth + 1);
        for (row, sums) in self.rows.iter().zip(&mut *self.sums) {
            let x0 = isa.splat(row[depth]);
            let x1 = isa.splat(row[depth + 1]);
            for (sum, (w0, w1)) in sums.iter_mut().zip(even_weights.into_iter().zip(odd_weights)) {
                let first = if BY_SUMS { isa.add(x0, w1) } else { isa.sub(x0, w1) };
                let second = if BY_SUMS { isa.add(w0, x1) } else { isa.sub(w0, x1) };
                *sum = isa.in_order(isa.mul_add(first, second, *sum));
            }
        }
        for unpaired in 2..S::PAIRING.group {
            self.add_term(depth + unpaired);
        }
    }

    #[inline(always)]
    fn add_term(&mut self, depth: usize) {
        let isa = self.isa;
        let weights = self.weights(depth);
        for (row, sums) in self.rows.iter().zip(&mut *self.sums) {
            let x = isa.splat(row[depth]);
            for (sum, w) in sums.iter_mut().zip(weights) {
                *sum = isa.in_order(isa.mul_add(x, w, *sum));
            }
        }
    }

    #[inline(always)]
    fn weights(&self, depth: usize) -> [S::Vector; WIDE] {
        let mut weights = [self.isa.splat(0.0); WIDE];
        for (weights, stored) in weights.iter_mut().zip(&self.columns[depth]) {
            *weights = self.isa.load(stored);
        }
        weights
    }
}

/// A tile of 4 rows by one vector, in groups of 4, the same to the bit. It needs every register, and the compiler would spill some.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
#[inline]
pub(super) fn multiply_in_pairs_avx2(isa: super::avx2::Avx2, tile: PairedTile<'_>) {
    let rows: &[[[f32; PANEL]; 4]] = tile.rows.as_chunks().0;
    let columns: &[[[f32; LANES]; PANEL]] = tile.columns.as_chunks().0;
    assert!(!rows.is_empty() && rows.len() == columns.len());
    let mut held = tile.load_sums::<_, 4, 1>(isa);
    let sums = held.as_flattened_mut();
    // A group takes 16 bytes of each row, and 256 of the columns. Registers 8 to 11 take the columns.
    macro_rules! paired {
        ($operation:literal, $group:literal: $($row:literal => $low:literal $high:literal),+) => {concat!(
            "vmovups ymm8, [{columns} + 256 * (", $group, ")]\n",
            "vmovups ymm10, [{columns} + 256 * (", $group, ") + 64]\n",
            "vmovups ymm9, [{columns} + 256 * (", $group, ") + 32]\n",
            "vmovups ymm11, [{columns} + 256 * (", $group, ") + 96]\n",
            $(
                "vbroadcastss ymm12, [{rows} + 16 * (", $group, ") + 128 * ", $row, "]\n",
                "vbroadcastss ymm13, [{rows} + 16 * (", $group, ") + 128 * ", $row, " + 4]\n",
                $operation, " ymm14, ymm12, ymm10\n",
                $operation, " ymm15, ymm8, ymm13\n",
                "vfmadd231ps ", $low, ", ymm14, ymm15\n",
                $operation, " ymm14, ymm12, ymm11\n",
                $operation, " ymm15, ymm9, ymm13\n",
                "vfmadd231ps ", $high, ", ymm14, ymm15\n",
            )+
        )};
    }
    macro_rules! plain {
        ($depth:literal, $group:literal: $($row:literal => $low:literal $high:literal),+) => {concat!(
            "vmovups ymm8, [{columns} + 256 * (", $group, ") + 64 * ", $depth, "]\n",
            "vmovups ymm9, [{columns} + 256 * (", $group, ") + 64 * ", $depth, " + 32]\n",
            $(
                "vbroadcastss ymm12, [{rows} + 16 * (", $group, ") + 128 * ", $row, " + 4 * ", $depth, "]\n",
                "vfmadd231ps ", $low, ", ymm12, ymm8\n",
                "vfmadd231ps ", $high, ", ymm12, ymm9\n",
            )+
        )};
    }
    macro_rules! for_each_row {
        ($lines:ident!($($arguments:tt)+)) => {
            $lines!($($arguments)+: 0 => "ymm0" "ymm1", 1 => "ymm2" "ymm3", 2 => "ymm4" "ymm5", 3 => "ymm6" "ymm7")
        };
    }
    // SAFETY: the loop reads each step of the two slices once, and they have the same number, which is not 0.
    unsafe {
        std::arch::asm!(
            "2:",
            ".irp group, 0, 2, 4, 6",
            for_each_row!(paired!("vaddps", r"\group")),
            for_each_row!(plain!(2, r"\group")),
            for_each_row!(plain!(3, r"\group")),
            for_each_row!(paired!("vsubps", r"\group + 1")),
            for_each_row!(plain!(2, r"\group + 1")),
            for_each_row!(plain!(3, r"\group + 1")),
            ".endr",
            "add {rows}, {row_step}",
            "add {columns}, {column_step}",
            "dec {steps}",
            "jnz 2b",
            rows = inout(reg) rows.as_ptr() => _,
            columns = inout(reg) columns.as_ptr() => _,
            steps = inout(reg) rows.len() => _,
            row_step = const 4 * PANEL * size_of::<f32>(),
            column_step = const LANES * PANEL * size_of::<f32>(),
            inout("ymm0") sums[0][0], inout("ymm1") sums[0][1], inout("ymm2") sums[1][0], inout("ymm3") sums[1][1],
            inout("ymm4") sums[2][0], inout("ymm5") sums[2][1], inout("ymm6") sums[3][0], inout("ymm7") sums[3][1],
            out("ymm8") _, out("ymm9") _, out("ymm10") _, out("ymm11") _,
            out("ymm12") _, out("ymm13") _, out("ymm14") _, out("ymm15") _,
            options(nostack, readonly),
        );
    }
    tile.store_sums(isa, held);
}
