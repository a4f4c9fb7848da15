//! Weights as a checkpoint offers them: read in runs of rows, so that no back end needs a second whole copy.

use std::io;
use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    Bf16,
    F16,
    F32,
}

impl Float {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// A row-major matrix in storage.
pub trait Rows: Sync {
    fn rows(&self) -> usize;

    fn columns(&self) -> usize;

    fn float(&self) -> Float;

    /// Fills `bytes` with these rows as they are stored.
    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()>;

    fn read_f32(&self, rows: Range<usize>, values: &mut [f32]) -> io::Result<()> {
        if self.float() == Float::F32 {
            return self.read(rows, bytemuck::cast_slice_mut(values));
        }
        let mut halves = vec![0u16; values.len()];
        self.read(rows, bytemuck::cast_slice_mut(&mut halves))?;
        match self.float() {
            Float::Bf16 => bytemuck::cast_slice::<_, bf16>(&halves).convert_to_f32_slice(values),
            _ => bytemuck::cast_slice::<_, f16>(&halves).convert_to_f32_slice(values),
        }
        Ok(())
    }

    fn read_bf16(&self, rows: Range<usize>, values: &mut [bf16]) -> io::Result<()> {
        if self.float() == Float::Bf16 {
            return self.read(rows, bytemuck::cast_slice_mut(values));
        }
        let mut wide = vec![0.0; values.len()];
        self.read_f32(rows, &mut wide)?;
        values.convert_from_f32_slice(&wide);
        Ok(())
    }
}

/// `x · weightᵀ + bias`, as in `torch.nn.Linear`.
pub struct Linear<'a> {
    pub weight: Box<dyn Rows + 'a>,
    pub bias: Option<Vec<f32>>,
}

/// The layers that run as one product. A back end joins them in the layout that suits it.
pub enum Weights<'a> {
    Plain(Linear<'a>),
    Heads { query: Linear<'a>, key: Linear<'a>, value: Linear<'a> },
    Gated { gate: Linear<'a>, up: Linear<'a> },
}
