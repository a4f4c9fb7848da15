//! Weights on the GPU. Each thread reads runs of rows straight into pinned memory, so the host never holds a copy.

use std::io;
use std::ops::Range;

use bytemuck::Pod;
use rayon::prelude::*;
use tokenmill_kernels::{
    Input, Linear, MatrixShape, Narrow, Norm, NormShape, Precision, Result, StoredRows, TensorShape, Weights, check,
};

use crate::Cuda;
use crate::driver::{Address, Buffer};
use crate::memory::{Memory, Tensor};
use crate::transfers::RUN_BYTES;

/// cuBLASLt needs FP8 matrices in whole steps of this.
const FP8_STEP: usize = 16;
/// A narrower matrix, such as a delta net's gates, costs nothing and decides much.
const FP8_LEAST_OUTPUTS: usize = 64;

/// One or more linear layers, each below the last: `[outputs, inputs]`.
pub struct Matrix {
    shape: MatrixShape,
    pub(crate) values: StoredValues,
    /// `[outputs]` in f32.
    bias: Option<Buffer>,
}

pub(crate) enum StoredValues {
    /// In the device's precision.
    Wide(Buffer),
    /// As the checkpoint has them, to be widened for each product. Each has its rows one after another.
    Narrow { format: Narrow, codes: Buffer, scales: Buffer },
    /// To be multiplied as they are, with an f32 scale for each output.
    Fp8 { codes: Buffer, scales: Buffer },
}

impl AsRef<MatrixShape> for Matrix {
    fn as_ref(&self) -> &MatrixShape {
        &self.shape
    }
}

impl Matrix {
    /// A small matrix is one thread's work, so several are read at once.
    pub(crate) fn load_all(device: &mut Cuda, weights: &[Weights<'_>], may_be_fp8: bool) -> Result<Vec<Self>> {
        let mut matrices = Vec::new();
        for group in weights.chunks(rayon::current_num_threads()) {
            let Cuda { memory, precision, .. } = &*device;
            let upload = |weights| Upload::new(memory, *precision, weights, may_be_fp8);
            for upload in group.par_iter().map(upload).collect::<Result<Vec<_>>>()? {
                matrices.push(upload.finish(device)?);
            }
        }
        Ok(matrices)
    }

    pub(crate) fn load(device: &mut Cuda, weights: &Weights<'_>, may_be_fp8: bool) -> Result<Self> {
        Upload::new(&device.memory, device.precision, weights, may_be_fp8)?.finish(device)
    }

    pub(crate) fn is_fp8(&self) -> bool {
        matches!(self.values, StoredValues::Fp8 { .. })
    }

    /// The memory that a product takes for a widened copy of it.
    pub(crate) fn widened_bytes(&self) -> usize {
        match self.values {
            StoredValues::Narrow { .. } => self.shape.outputs() * self.shape.inputs * self.shape.precision.bytes(),
            StoredValues::Wide(_) | StoredValues::Fp8 { .. } => 0,
        }
    }

    /// The biases from this output on.
    pub(crate) fn bias_from(&self, output: usize) -> Option<Address> {
        self.bias.as_ref().map(|bias| bias.at(output * size_of::<f32>()))
    }

    pub(crate) fn scales_from(&self, output: usize) -> Option<Address> {
        let StoredValues::Fp8 { scales, .. } = &self.values else { return None };
        Some(scales.at(output * size_of::<f32>()))
    }
}

/// A matrix whose copy to the card has been queued.
struct Upload {
    matrix: Matrix,
    /// What an FP8 matrix is still to be rounded from.
    unrounded: Option<Tensor>,
}

impl Upload {
    fn new(memory: &Memory, precision: Precision, weights: &Weights<'_>, may_be_fp8: bool) -> Result<Self> {
        let shape = weights.shape(precision)?;
        let parts = weights.parts();
        let rows = shape.outputs();
        let has_fp8_steps = parts.iter().all(|part| part.outputs % FP8_STEP == 0 && part.inputs % FP8_STEP == 0);
        let is_fp8 = may_be_fp8 && has_fp8_steps && rows >= FP8_LEAST_OUTPUTS;
        let mut unrounded = None;
        let values = match weights.narrow() {
            Some(format) if format == Narrow::Mxfp4 || !is_fp8 => load_narrow(memory, &parts, &shape, format)?,
            _ if is_fp8 => {
                let wide = unrounded.insert(memory.tensor(TensorShape { rows, width: shape.inputs, precision })?);
                upload_parts(memory, &parts, precision, &wide.buffer)?;
                let codes = memory.allocate_matrix(rows * shape.inputs)?;
                StoredValues::Fp8 { codes, scales: memory.allocate(rows * size_of::<f32>())? }
            }
            _ => {
                let values = memory.allocate_matrix(rows * shape.inputs * precision.bytes())?;
                upload_parts(memory, &parts, precision, &values)?;
                StoredValues::Wide(values)
            }
        };
        let mut bias = None;
        if parts.iter().any(|part| part.bias.is_some()) {
            let of_part = |part: &&Linear| part.bias.clone().unwrap_or_else(|| vec![0.0; part.outputs]);
            bias = Some(memory.constant(&parts.iter().flat_map(of_part).collect::<Vec<f32>>())?);
        }
        Ok(Self { matrix: Matrix { shape, values, bias }, unrounded })
    }

    fn finish(self, device: &mut Cuda) -> Result<Matrix> {
        if let (Some(wide), StoredValues::Fp8 { codes, scales }) = (&self.unrounded, &self.matrix.values) {
            // SAFETY: the width is in whole steps, and both buffers were sized for these rows.
            unsafe { device.quantize(Input::plain(wide), codes, scales)? };
        }
        Ok(self.matrix)
    }
}

fn load_narrow(memory: &Memory, parts: &[&Linear], shape: &MatrixShape, format: Narrow) -> Result<StoredValues> {
    let code_bytes = format.code_bytes(shape.inputs);
    let scale_bytes = format.scale_bytes(shape.inputs);
    let codes = memory.allocate_matrix(shape.outputs() * code_bytes)?;
    let mut scales = vec![0u8; shape.outputs() * scale_bytes];
    let step = (RUN_BYTES / code_bytes).max(1);
    let mut first_output = 0;
    for part in parts {
        let own_scales = &mut scales[first_output * scale_bytes..][..part.outputs * scale_bytes];
        own_scales.par_chunks_mut(step * scale_bytes).enumerate().try_for_each(|(run, scales)| {
            let rows = run * step..part.outputs.min((run + 1) * step);
            let stored = part.weight.narrow().expect("each part of a narrow matrix is narrow");
            let first = (first_output + rows.start) * code_bytes;
            memory
                .transfers
                .upload_with(&codes, first, rows.len() * code_bytes, |codes| stored.read_narrow(rows, codes, scales))
        })?;
        first_output += part.outputs;
    }
    Ok(StoredValues::Narrow { format, codes, scales: memory.constant(&scales)? })
}

fn upload_parts(memory: &Memory, parts: &[&Linear], precision: Precision, target: &Buffer) -> Result<()> {
    parts.par_iter().enumerate().try_for_each(|(index, part)| {
        let first_row = parts[..index].iter().map(|earlier| earlier.outputs).sum();
        let shape = TensorShape { rows: part.outputs, width: part.inputs, precision };
        upload_rows(memory, &*part.weight, shape, target, first_row)
    })
}

/// Writes all the stored rows into `target`, from its row `first_row` on.
pub(crate) fn upload_rows(
    memory: &Memory,
    stored: &dyn StoredRows,
    shape: TensorShape,
    target: &Buffer,
    first_row: usize,
) -> Result<()> {
    fn in_runs<T: Pod>(
        memory: &Memory,
        shape: TensorShape,
        target: &Buffer,
        first_row: usize,
        read: impl Fn(Range<usize>, &mut [T]) -> io::Result<()> + Sync,
    ) -> Result<()> {
        let step = (RUN_BYTES / size_of::<T>() / shape.width).max(1);
        (0..shape.rows).into_par_iter().step_by(step).try_for_each(|first| {
            let rows = first..shape.rows.min(first + step);
            let count = rows.len() * shape.width;
            memory.transfers.upload_with(target, (first_row + first) * shape.width, count, |run| read(rows, run))
        })
    }
    match shape.precision {
        Precision::Bf16 => in_runs(memory, shape, target, first_row, |rows, run| stored.read_bf16(rows, run)),
        Precision::F32 => in_runs(memory, shape, target, first_row, |rows, run| stored.read_f32(rows, run)),
    }
}

/// A [`Norm`] as the kernels have it: their `struct NormParameters`, the weight, and any bias.
pub struct UploadedNorm {
    shape: NormShape,
    parameters: Buffer,
}

impl AsRef<NormShape> for UploadedNorm {
    fn as_ref(&self) -> &NormShape {
        &self.shape
    }
}

impl UploadedNorm {
    pub(crate) fn load(memory: &Memory, norm: &Norm) -> Result<Self> {
        let shape = check::load_norm(norm)?;
        let mut words =
            vec![norm.epsilon.to_bits(), norm.centered.into(), norm.bias.is_some().into(), shape.width as u32];
        words.extend(norm.weight.iter().chain(norm.bias.iter().flatten()).map(|value| value.to_bits()));
        Ok(Self { shape, parameters: memory.constant(&words)? })
    }

    pub(crate) fn address(&self) -> Address {
        self.parameters.at(0)
    }
}
