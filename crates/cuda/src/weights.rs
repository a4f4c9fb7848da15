//! Weights on the device. They go there in short runs of rows, so the host never holds a copy.

use std::sync::Arc;

use half::bf16;
use rayon::prelude::*;
use tokenmill_kernels::{Linear, Norm, Precision, Result, Weights};

use crate::driver::{Buffer, Context};
use crate::program::Argument;

const RUN_VALUES: usize = 4 << 20;

pub(crate) fn bytes_of(precision: Precision) -> usize {
    if precision == Precision::Bf16 { 2 } else { 4 }
}

/// One or more linear layers, each below the last: `[outputs, depth]`.
pub(crate) struct Matrix {
    pub values: Buffer,
    /// `[outputs]` in f32, or empty.
    pub bias: Buffer,
    pub outputs: usize,
    pub depth: usize,
    pub is_gated: bool,
}

impl Matrix {
    pub fn load(context: &Arc<Context>, weights: Weights<'_>, precision: Precision) -> Result<Self> {
        let (is_gated, parts) = match weights {
            Weights::Plain(linear) => (false, vec![linear]),
            Weights::Heads { query, key, value } => (false, vec![query, key, value]),
            Weights::Gated { gate, up } => (true, vec![gate, up]),
        };
        let (outputs, depth) = (parts.iter().map(|part| part.weight.rows()).sum::<usize>(), parts[0].weight.columns());
        let (mut values, row_bytes, mut top) = (Buffer::empty(context), depth * bytes_of(precision), 0);
        values.reserve(outputs * row_bytes)?;
        for Linear { weight, .. } in &parts {
            let step = RUN_VALUES.div_ceil(depth);
            (0..weight.rows()).into_par_iter().step_by(step).try_for_each(|first| {
                let (rows, offset) = (first..weight.rows().min(first + step), (top + first) * row_bytes);
                if precision == Precision::Bf16 {
                    let mut run = vec![bf16::ZERO; rows.len() * depth];
                    weight.read_bf16(rows, &mut run)?;
                    return values.write(offset, &run);
                }
                let mut run = vec![0f32; rows.len() * depth];
                weight.read_f32(rows, &mut run)?;
                values.write(offset, &run)
            })?;
            top += weight.rows();
        }
        let bias_of = |part: &Linear| part.bias.clone().unwrap_or_else(|| vec![0.0; part.weight.rows()]);
        let has_bias = parts.iter().any(|part| part.bias.is_some());
        let bias: Vec<f32> = parts.iter().filter(|_| has_bias).flat_map(bias_of).collect();
        Ok(Self { values, bias: Buffer::of(context, &bias)?, outputs, depth, is_gated })
    }
}

/// A [`Norm`] as the kernels' `struct Norm` has it: its epsilon, whether it is centered, its weight and its bias.
pub(crate) struct DeviceNorm(Buffer);

impl DeviceNorm {
    pub fn load(context: &Arc<Context>, Norm { centered, epsilon, weight, bias }: Norm) -> Result<Self> {
        let bias = bias.unwrap_or_else(|| vec![0.0; weight.len()]);
        Buffer::of(context, &[&[epsilon, f32::from(centered)][..], &weight, &bias].concat()).map(Self)
    }

    pub fn argument(norm: Option<&Self>) -> Argument {
        norm.map_or(Argument(0), |norm| (&norm.0).into())
    }
}
