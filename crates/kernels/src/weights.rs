//! Weights as a model offers them to a device. They are read in runs of rows, so no device needs a second whole copy.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;

use crate::error::ensure;
use crate::{Activation, DeltaShape, MatrixLayout, MatrixShape, Narrow, Precision, Result, TensorShape};

/// With no size above this, no product of two sizes overflows.
const MAX_SIZE: usize = 1 << 28;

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

/// The rows of a matrix in storage.
pub trait StoredRows: Sync {
    fn float(&self) -> Float;

    /// Its codes and scales, if it is stored narrow. The other methods then give the widened values.
    fn narrow(&self) -> Option<&dyn NarrowRows> {
        None
    }

    /// Fills `bytes` with these rows, in the type that [`StoredRows::float`] names.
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

pub trait NarrowRows {
    fn format(&self) -> Narrow;

    /// Fills `codes` and `scales` with those of these rows, row after row.
    fn read_narrow(&self, rows: Range<usize>, codes: &mut [u8], scales: &mut [u8]) -> io::Result<()>;
}

/// `x · weightᵀ + bias`, as in `torch.nn.Linear`.
pub struct Linear<'a> {
    pub outputs: usize,
    pub inputs: usize,
    /// `[outputs, inputs]`
    pub weight: Box<dyn StoredRows + 'a>,
    pub bias: Option<Vec<f32>>,
}

/// The linear layers that run as one product. A device joins them in the layout that suits it.
pub enum Weights<'a> {
    Plain(Linear<'a>),
    Gated {
        gate: Linear<'a>,
        up: Linear<'a>,
    },
    /// Projections to heads, such as an attention's queries, keys and values.
    Heads {
        parts: Vec<Linear<'a>>,
        kv_heads: usize,
        head_dim: usize,
    },
}

impl<'a> Weights<'a> {
    pub fn parts(&self) -> Vec<&Linear<'a>> {
        match self {
            Self::Plain(linear) => vec![linear],
            Self::Gated { gate, up } => vec![gate, up],
            Self::Heads { parts, .. } => parts.iter().collect(),
        }
    }

    /// The format in which a device can keep them narrow.
    pub fn narrow(&self) -> Option<Narrow> {
        let formats: Option<Vec<_>> = self.parts().iter().map(|part| Some(part.weight.narrow()?.format())).collect();
        let formats = formats?;
        let first = *formats.first()?;
        let is_aligned = first.group() > 0 && first.group().is_multiple_of(Narrow::GROUP_STEP);
        (is_aligned && formats.iter().all(|&format| format == first)).then_some(first)
    }

    /// Checks that the layers can be joined, for a device of this precision.
    pub fn shape(&self, precision: Precision) -> Result<MatrixShape> {
        const OPERATION: &str = "load_matrix";
        let parts = self.parts();
        ensure!(OPERATION, !parts.is_empty(), "it has no parts");
        let inputs = parts[0].inputs;
        for part in &parts {
            let is_usable = [part.outputs, part.inputs].iter().all(|size| (1..=MAX_SIZE / parts.len()).contains(size));
            ensure!(OPERATION, is_usable, "{} by {} is no usable size", part.outputs, part.inputs);
            ensure!(OPERATION, part.inputs == inputs, "its parts take {inputs} and {} inputs", part.inputs);
            if let Some(bias) = &part.bias {
                ensure!(OPERATION, bias.len() == part.outputs, "{} biases for {} outputs", bias.len(), part.outputs);
            }
        }
        let layout = match *self {
            Self::Plain(ref linear) => MatrixLayout::Plain { outputs: linear.outputs },
            Self::Gated { ref gate, ref up } => {
                ensure!(OPERATION, gate.outputs == up.outputs, "{} gates for {} outputs", gate.outputs, up.outputs);
                MatrixLayout::Gated { outputs: up.outputs }
            }
            Self::Heads { kv_heads, head_dim, .. } => {
                for part in &parts {
                    let divides = part.outputs.is_multiple_of(kv_heads.saturating_mul(head_dim));
                    ensure!(OPERATION, divides, "{} outputs for {kv_heads} key heads of {head_dim}", part.outputs);
                }
                let part_heads = parts.iter().map(|part| part.outputs / head_dim).collect();
                MatrixLayout::Heads { part_heads, kv_heads, head_dim }
            }
        };
        Ok(MatrixShape { inputs, layout, precision })
    }
}

/// Embeddings: a row for each token or position.
#[derive(Clone)]
pub struct Table {
    /// As it is read, in f32.
    pub shape: TensorShape,
    pub stored: Arc<dyn StoredRows + Send>,
}

impl AsRef<TensorShape> for Table {
    fn as_ref(&self) -> &TensorShape {
        &self.shape
    }
}

impl Table {
    /// The values of the distinct `rows`, and each row's place among those. Most of a batch's tokens are repeats.
    pub fn read_distinct(&self, rows: &[u32]) -> io::Result<(Vec<f32>, Vec<u32>)> {
        let mut distinct = rows.to_vec();
        distinct.par_sort_unstable();
        distinct.dedup();
        let mut values = vec![0.0; distinct.len() * self.shape.width];
        let read = |(values, &row): (&mut [f32], &u32)| self.stored.read_f32(row as usize..row as usize + 1, values);
        values.par_chunks_mut(self.shape.width).zip(&distinct).try_for_each(read)?;
        let places = rows.par_iter().map(|row| distinct.partition_point(|other| other < row) as u32).collect();
        Ok((values, places))
    }
}

/// RMSNorm, or LayerNorm if `centered`.
#[derive(Clone, Debug)]
pub struct Norm {
    pub centered: bool,
    pub epsilon: f32,
    pub weight: Vec<f32>,
    pub bias: Option<Vec<f32>>,
}

/// What a gated delta net does between its projections (arXiv 2412.06464).
///
/// The queries, keys and values pass through a causal convolution and the activation. Each head's query and key are
/// then scaled to the lengths `key_dim^-0.5` and 1. At each position, a value head's state `S` becomes
/// `decay * S + sigmoid(beta) * keyᵀ (value - key · decay * S)`, and its output is `norm(query · S)`.
#[derive(Clone, Debug)]
pub struct DeltaRule {
    pub shape: DeltaShape,
    /// `[channels, taps]`. The last tap is for a node's own position.
    pub convolution: Vec<f32>,
    pub activation: Activation,
    /// For each value head: `decay = exp(-decay_rate * softplus(time_step + time_step_bias))`.
    pub decay_rates: Vec<f32>,
    pub time_step_bias: Vec<f32>,
    /// As wide as one value head.
    pub norm: Norm,
}

impl DeltaRule {
    /// What is added to the squared length of a query or a key.
    pub const LENGTH_EPSILON: f32 = 1e-6;
}
