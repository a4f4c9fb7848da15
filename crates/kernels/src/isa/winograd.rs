//! One tile of a product in which half of the terms are taken two at a time, by Winograd's identity:
//!
//! ```text
//! x₀w₀ + x₁w₁ = (x₀ + w₁)(w₀ + x₁) − x₀x₁ − w₁w₀
//!             = (x₀ − w₁)(w₀ − x₁) + x₀x₁ + w₁w₀
//! ```
//!
//! A tile computes only the first term, since the others belong to a row alone and to a column alone. So four terms take
//! three multiply-adds and two additions. The two forms take turns, or inputs of one sign would make the sums drift.

use super::{Isa, LANES, PANEL};

pub(crate) const TILE_ROWS: usize = 4;
/// Depths come in groups of this many, of which the first two are paired.
pub(crate) const GROUP: usize = 4;

/// [`PANEL`] depths of a tile's rows. Each group fills a cache line.
pub(crate) type RowStep = [[[f32; GROUP]; TILE_ROWS]; PANEL / GROUP];
/// The same depths of its columns.
pub(crate) type ColumnStep = [[[f32; LANES]; GROUP]; PANEL / GROUP];

/// 1 for a group that is paired by sums, and -1 for one that is paired by differences.
#[inline(always)]
pub(crate) fn pair_sign(group: usize) -> f32 {
    if group.is_multiple_of(2) { 1.0 } else { -1.0 }
}

/// The definition of [`Isa::multiply_in_pairs`].
#[inline(always)]
pub(crate) fn multiply_in_pairs<S: Isa>(
    isa: S,
    rows: &[RowStep],
    columns: &[ColumnStep],
    sums: &mut [S::Vector; TILE_ROWS],
) {
    for (group, (rows, columns)) in rows.as_flattened().iter().zip(columns.as_flattened()).enumerate() {
        let sign = isa.splat(pair_sign(group));
        let [w0, w1, w2, w3] = columns.each_ref().map(|weights| isa.load(weights));
        for (row, sum) in rows.iter().zip(&mut *sums) {
            let [x0, x1, x2, x3] = row.map(|value| isa.splat(value));
            // A product with the sign is exact, so each factor is rounded as a sum or a difference is.
            *sum = isa.mul_add(isa.mul_add(sign, w1, x0), isa.mul_add(sign, x1, w0), *sum);
            *sum = isa.mul_add(x2, w2, *sum);
            *sum = isa.mul_add(x3, w3, *sum);
        }
    }
}

/// The same, to the bit. It needs every register, and the compiler would spill some.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
#[inline]
pub(super) fn multiply_in_pairs_avx2(
    rows: &[RowStep],
    columns: &[ColumnStep],
    sums: &mut [[std::arch::x86_64::__m256; 2]; TILE_ROWS],
) {
    assert!(!rows.is_empty() && rows.len() == columns.len());
    // A group takes 64 bytes of the rows, 16 for each, and 256 of the columns. Registers 8 to 11 take the columns.
    macro_rules! paired {
        ($operation:literal, $group:literal: $($row:literal => $low:literal $high:literal),+) => {concat!(
            "vmovups ymm8, [{columns} + 256 * (", $group, ")]\n",
            "vmovups ymm10, [{columns} + 256 * (", $group, ") + 64]\n",
            "vmovups ymm9, [{columns} + 256 * (", $group, ") + 32]\n",
            "vmovups ymm11, [{columns} + 256 * (", $group, ") + 96]\n",
            $(
                "vbroadcastss ymm12, [{rows} + 64 * (", $group, ") + 16 * ", $row, "]\n",
                "vbroadcastss ymm13, [{rows} + 64 * (", $group, ") + 16 * ", $row, " + 4]\n",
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
                "vbroadcastss ymm12, [{rows} + 64 * (", $group, ") + 16 * ", $row, " + 4 * ", $depth, "]\n",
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
            row_step = const size_of::<RowStep>(),
            column_step = const size_of::<ColumnStep>(),
            inout("ymm0") sums[0][0], inout("ymm1") sums[0][1], inout("ymm2") sums[1][0], inout("ymm3") sums[1][1],
            inout("ymm4") sums[2][0], inout("ymm5") sums[2][1], inout("ymm6") sums[3][0], inout("ymm7") sums[3][1],
            out("ymm8") _, out("ymm9") _, out("ymm10") _, out("ymm11") _,
            out("ymm12") _, out("ymm13") _, out("ymm14") _, out("ymm15") _,
            options(nostack, readonly),
        );
    }
}
