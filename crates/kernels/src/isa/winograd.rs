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

/// [`PANEL`] depths of a tile's rows.
pub(crate) type RowStep = [[f32; PANEL]; TILE_ROWS];
/// The same depths of its columns.
pub(crate) type ColumnStep = [[f32; LANES]; PANEL];

/// How a depth in the first half of a step is paired with the one in the second: by sums, by differences, or not at all.
pub(crate) const PAIR_SIGNS: [f32; LANES] = [1., 0., -1., 0., 1., 0., -1., 0., 1., 0., -1., 0., 1., 0., -1., 0.];

/// The definition of [`Isa::multiply_in_pairs`].
#[inline(always)]
pub(crate) fn multiply_in_pairs<S: Isa>(
    isa: S,
    rows: &[RowStep],
    columns: &[ColumnStep],
    sums: &mut [S::Vector; TILE_ROWS],
) {
    for (rows, columns) in rows.iter().zip(columns) {
        for (depth, sign) in PAIR_SIGNS.into_iter().enumerate() {
            let w0 = isa.load(&columns[depth]);
            let w1 = isa.load(&columns[depth + LANES]);
            for (row, sum) in rows.iter().zip(&mut *sums) {
                let x0 = isa.splat(row[depth]);
                let x1 = isa.splat(row[depth + LANES]);
                *sum = match sign {
                    1.0 => isa.mul_add(isa.add(x0, w1), isa.add(w0, x1), *sum),
                    -1.0 => isa.mul_add(isa.sub(x0, w1), isa.sub(w0, x1), *sum),
                    _ => isa.mul_add(x1, w1, isa.mul_add(x0, w0, *sum)),
                };
            }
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
    // Rows' values are 4 bytes apart and the rows 128. Columns' depths are 64 apart. Registers 8 to 11 take the columns.
    macro_rules! paired {
        ($operation:literal, $depth:literal: $($row:literal => $low:literal $high:literal),+) => {concat!(
            "vmovups ymm8, [{columns} + 64 * (", $depth, ")]\n",
            "vmovups ymm10, [{columns} + 64 * (", $depth, " + 16)]\n",
            "vmovups ymm9, [{columns} + 64 * (", $depth, ") + 32]\n",
            "vmovups ymm11, [{columns} + 64 * (", $depth, " + 16) + 32]\n",
            $(
                "vbroadcastss ymm12, [{rows} + 128 * ", $row, " + 4 * (", $depth, ")]\n",
                "vbroadcastss ymm13, [{rows} + 128 * ", $row, " + 4 * (", $depth, " + 16)]\n",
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
        ($depth:literal: $($row:literal => $low:literal $high:literal),+) => {concat!(
            "vmovups ymm8, [{columns} + 64 * (", $depth, ")]\n",
            "vmovups ymm9, [{columns} + 64 * (", $depth, ") + 32]\n",
            $(
                "vbroadcastss ymm12, [{rows} + 128 * ", $row, " + 4 * (", $depth, ")]\n",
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
            ".irp depth, 0, 4, 8, 12",
            for_each_row!(paired!("vaddps", r"\depth")),
            for_each_row!(plain!(r"\depth + 1")),
            for_each_row!(plain!(r"\depth + 17")),
            for_each_row!(paired!("vsubps", r"\depth + 2")),
            for_each_row!(plain!(r"\depth + 3")),
            for_each_row!(plain!(r"\depth + 19")),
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
