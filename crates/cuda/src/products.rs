//! Products with a matrix of weights, and the steps before and after them.

use std::ops::Range;

use tokenmill_kernels::{Activation, Error, Input, Narrow, Pooled, Precision, Result, TensorShape};

use crate::Cuda;
use crate::blas::{Element, Product, ProductShape};
use crate::device::threads_along;
use crate::driver::{Address, Buffer};
use crate::hopper::{self, Ending};
use crate::memory::Tensor;
use crate::program::{Kernels, arguments};
use crate::weights::{Matrix, StoredValues, UploadedNorm};

/// One side of a product.
pub(crate) struct Operand {
    pub address: Address,
    width: usize,
    element: Element,
    /// An FP8 input's scale for each row.
    scales: Option<Pooled<Buffer>>,
    /// What `address` points into, unless that is the input or the matrix itself.
    _converted: Option<Pooled<Buffer>>,
}

impl Operand {
    fn at(address: Address, width: usize, element: Element) -> Self {
        Self { address, width, element, scales: None, _converted: None }
    }

    fn owning(tensor: Tensor) -> Self {
        let TensorShape { width, precision, .. } = *tensor.as_ref();
        Self { address: tensor.row(0), width, element: precision.into(), scales: None, _converted: Some(tensor.buffer) }
    }

    pub fn row_bytes(&self) -> usize {
        self.width * self.element.bytes()
    }

    fn row(&self, row: usize) -> Address {
        self.address.offset(row * self.row_bytes())
    }

    pub fn row_scales(&self, first_row: usize) -> Option<Address> {
        self.scales.as_ref().map(|scales| scales.at(first_row * size_of::<f32>()))
    }

    /// One input serves all of a layer's experts.
    pub fn check_weights(&self, weights: &Self) -> Result<()> {
        if self.element != weights.element {
            return Err(Error::Device("only some of a layer's experts can be held in FP8. Pass `--dtype bf16`".into()));
        }
        Ok(())
    }

    /// For the sums of its rows from `row` on, with the matrix's outputs from `output` on.
    pub fn finish(&self, row: usize, matrix: &Matrix, output: usize) -> Finish {
        Finish {
            row_scales: self.row_scales(row),
            column_scales: matrix.scales_from(output),
            bias: matrix.bias_from(output),
        }
    }
}

/// What turns a product's raw sums into its outputs. The kernel that reads the sums applies it.
///
/// FP8's scales are applied here, since cuBLASLt takes one for each row and column only on some cards.
#[derive(Clone, Copy)]
pub(crate) struct Finish {
    pub row_scales: Option<Address>,
    pub column_scales: Option<Address>,
    pub bias: Option<Address>,
}

impl Finish {
    pub fn is_needed(self) -> bool {
        self.row_scales.is_some() || self.bias.is_some()
    }
}

/// The product of some rows of the input, which fills as many rows of `output` from `first_output_row` on.
pub(crate) fn product(
    input: &Operand,
    rows: Range<usize>,
    weights: &Operand,
    output: &Tensor,
    first_output_row: usize,
) -> Result<Product> {
    input.check_weights(weights)?;
    let TensorShape { width: columns, precision, .. } = *output.as_ref();
    let shape = ProductShape {
        rows: rows.len(),
        depth: weights.width,
        columns,
        input_type: input.element,
        output_type: precision.into(),
        side_by_side: 1,
    };
    let output = output.row(first_output_row);
    Ok(Product { input: input.row(rows.start), weight: weights.address, output, shape, scale: 1.0, accumulate: false })
}

impl Cuda {
    /// An f32 input after its norm.
    ///
    /// # Safety
    /// The input is f32 and as wide as its norm, and `precision` is f32 or the device's.
    pub(crate) unsafe fn normed(&mut self, input: Input<'_, Self>, precision: Precision) -> Result<Tensor> {
        let shape = input.shape();
        let normed = self.memory.tensor(TensorShape { precision, ..shape })?;
        let kernel = if precision == self.precision { "norm_rows" } else { "norm_rows_wide" };
        let arguments = arguments![input.tensor, shape.width, input.norm.map(UploadedNorm::address), &normed];
        // SAFETY: the caller's contract.
        unsafe { self.along_rows(kernel, shape, arguments)? };
        Ok(normed)
    }

    /// The input after its norm, in f32 or in the device's precision.
    ///
    /// # Safety
    /// The input has passed a check.
    pub(crate) unsafe fn operand(&mut self, input: Input<'_, Self>, precision: Precision) -> Result<Operand> {
        let shape = input.shape();
        if input.norm.is_none() && shape.precision == precision {
            return Ok(Operand::at(input.tensor.row(0), shape.width, precision.into()));
        }
        // SAFETY: the check has shown that such an input is f32, and as wide as its norm.
        unsafe { self.normed(input, precision) }.map(Operand::owning)
    }

    /// The input after its norm, in the type that it is multiplied by this matrix in.
    ///
    /// # Safety
    /// The input and the matrix have passed a check.
    pub(crate) unsafe fn operand_for(&mut self, input: Input<'_, Self>, matrix: &Matrix) -> Result<Operand> {
        if !matrix.is_fp8() {
            // SAFETY: the caller's contract.
            return unsafe { self.operand(input, self.precision) };
        }
        let TensorShape { rows, width, .. } = input.shape();
        let codes = self.memory.take(&[rows, width])?;
        let scales = self.memory.take(&[rows, size_of::<f32>()])?;
        // SAFETY: the caller's contract. The input is as wide as an FP8 matrix, and both outputs have its rows.
        unsafe { self.quantize(input, &codes, &scales)? };
        Ok(Operand {
            address: codes.at(0),
            width,
            element: Element::Fp8,
            scales: Some(scales),
            _converted: Some(codes),
        })
    }

    /// Rounds the input after its norm to FP8, with a scale for each row.
    ///
    /// # Safety
    /// The input has passed a check, its width is a multiple of 16, and both buffers have room for its rows.
    pub(crate) unsafe fn quantize(&mut self, input: Input<'_, Self>, codes: &Buffer, scales: &Buffer) -> Result<()> {
        let TensorShape { rows, width, precision } = input.shape();
        let kernel = if precision == Precision::F32 { "quantize_wide_rows" } else { "quantize_rows" };
        let arguments =
            arguments![input.tensor, width, input.norm.map(UploadedNorm::address), codes.at(0), scales.at(0)];
        // SAFETY: the caller's contract.
        unsafe { self.program(Kernels::Fp8)?.launch(kernel, [rows, 1], threads_along(width), arguments) }
    }

    /// The `count` rows of an operand that `rows` names.
    ///
    /// # Safety
    /// `rows` has that many indices, and the operand has those rows.
    pub(crate) unsafe fn gather_operand(&mut self, operand: &Operand, rows: Address, count: usize) -> Result<Operand> {
        let bytes = operand.row_bytes();
        let values = self.memory.take(&[count, bytes])?;
        let scales = operand.scales.as_ref().map(|_| self.memory.take(&[count, size_of::<f32>()])).transpose()?;
        let out_scales = scales.as_ref().map(|scales| scales.at(0));
        let arguments = arguments![operand.address, bytes, operand.row_scales(0), rows, values.at(0), out_scales];
        // SAFETY: the caller's contract. The width of FP8 codes is even.
        unsafe { self.program(Kernels::Rows)?.launch("gather_rows", [count, 1], threads_along(bytes / 2), arguments)? };
        Ok(Operand { address: values.at(0), scales, _converted: Some(values), ..*operand })
    }

    /// The weights of some outputs. Narrow ones are widened for as long as the result lives.
    ///
    /// # Safety
    /// The matrix has passed a check, and has these outputs.
    pub(crate) unsafe fn weights(&mut self, matrix: &Matrix, outputs: Range<usize>) -> Result<Operand> {
        let width = matrix.as_ref().inputs;
        let precision = self.precision;
        let as_stored = |values: &Buffer, element: Element| {
            Ok(Operand::at(values.at(outputs.start * width * element.bytes()), width, element))
        };
        match &matrix.values {
            StoredValues::Wide(values) => as_stored(values, precision.into()),
            StoredValues::Fp8 { codes, .. } => as_stored(codes, Element::Fp8),
            StoredValues::Narrow { format, codes, scales } => {
                let shape = TensorShape { rows: outputs.len(), width, precision };
                let widened = self.memory.tensor(shape)?;
                let codes = codes.at(outputs.start * format.code_bytes(width));
                let scales = scales.at(outputs.start * format.scale_bytes(width));
                let kernel = if *format == Narrow::Mxfp4 { "widen_mxfp4" } else { "widen_fp8" };
                // SAFETY: the caller's contract, and each output has a row of codes and one of scales.
                unsafe { self.along_rows(kernel, shape, arguments![codes, width, scales, format.group(), &widened])? };
                Ok(Operand::owning(widened))
            }
        }
    }

    /// The raw sums of every row of the input and some of the matrix's outputs, and the operand that finishes them.
    ///
    /// # Safety
    /// The input and the matrix have passed a check, and the matrix has these outputs.
    pub(crate) unsafe fn multiply(
        &mut self,
        input: Input<'_, Self>,
        matrix: &Matrix,
        outputs: Range<usize>,
        precision: Precision,
    ) -> Result<(Tensor, Operand)> {
        let rows = input.shape().rows;
        let sums = self.memory.tensor(TensorShape { rows, width: outputs.len(), precision })?;
        // SAFETY: the caller's contract.
        unsafe {
            let operand = self.operand_for(input, matrix)?;
            let weights = self.weights(matrix, outputs)?;
            self.blas.multiply(product(&operand, 0..rows, &weights, &sums, 0)?)?;
            Ok((sums, operand))
        }
    }

    /// `residual += scale * matrix(input)`
    ///
    /// # Safety
    /// The arguments have passed their check.
    pub(crate) unsafe fn multiply_add(
        &mut self,
        input: Input<'_, Self>,
        matrix: &Matrix,
        scale: f32,
        residual: &mut Tensor,
    ) -> Result<()> {
        let shape @ TensorShape { rows, width, .. } = *residual.as_ref();
        // SAFETY: the caller's contract. The residual is borrowed mutably, so it is not the input.
        unsafe {
            if matrix.is_fp8() && hopper::takes(self, matrix) {
                return hopper::multiply(self, input, matrix, Ending::Add { scale }, residual);
            }
            if matrix.is_fp8() {
                let (sums, operand) = self.multiply(input, matrix, 0..width, self.precision)?;
                return self.along_rows(
                    "add_sums",
                    shape,
                    arguments![&sums, width, operand.finish(0, matrix, 0), scale, &*residual],
                );
            }
            // The product itself adds to the residual. That moves as few bytes as an add within the next norm would.
            let operand = self.operand(input, self.precision)?;
            let weights = self.weights(matrix, 0..width)?;
            self.blas.multiply(Product {
                scale,
                accumulate: true,
                ..product(&operand, 0..rows, &weights, residual, 0)?
            })?;
            let Some(bias) = matrix.bias_from(0) else { return Ok(()) };
            self.along_rows("add_bias", shape, arguments![&*residual, width, bias, scale])
        }
    }

    /// # Safety
    /// The sums are in f32 or in the device's precision and have these rows, and `finish` is for them.
    pub(crate) unsafe fn finish_sums(&mut self, sums: &mut Tensor, rows: Range<usize>, finish: Finish) -> Result<()> {
        if !finish.is_needed() {
            return Ok(());
        }
        let shape = TensorShape { rows: rows.len(), ..*sums.as_ref() };
        let kernel = if shape.precision == self.precision { "finish_sums" } else { "finish_wide_sums" };
        // SAFETY: the caller's contract.
        unsafe { self.along_rows(kernel, shape, arguments![sums.row(rows.start), shape.width, finish]) }
    }

    /// Finishes these rows of a matrix's sums, and activates them.
    ///
    /// # Safety
    /// Both tensors have these rows, in the device's precision, and the widths that the matrix implies.
    pub(crate) unsafe fn activate(
        &mut self,
        matrix: &Matrix,
        activation: Activation,
        (sums, operand): (&Tensor, &Operand),
        output: &mut Tensor,
        rows: Range<usize>,
    ) -> Result<()> {
        let shape = TensorShape { rows: rows.len(), ..*output.as_ref() };
        let finish = operand.finish(rows.start, matrix, 0);
        let arguments = arguments![
            sums.row(rows.start),
            shape.width,
            matrix.as_ref().is_gated(),
            finish,
            activation,
            output.row(rows.start)
        ];
        // SAFETY: the caller's contract.
        unsafe { self.along_rows("activate", shape, arguments) }
    }
}
