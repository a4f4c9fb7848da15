//! Each operation as a product and a kernel or two.
//!
//! The contract of every launch below rests on two facts. The operation's arguments have passed [`check`], and each
//! buffer is as large as its shape says.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use tokenmill_kernels::{
    Activation, Attention, BatchLimits, Clock, DeltaInputs, DeltaRule, Device, HeadSteps, HeadsShape, Input, Logits,
    Nodes, Norm, Pick, Precision, Result, Router, ScoreTerms, Table, TensorShape, Weights, check,
};

use crate::blas::Blas;
use crate::delta_rule::{self, UploadedDeltaRule};
use crate::events::EventClock;
use crate::experts::{self, Routes};
use crate::hopper::{self, Ending};
use crate::memory::{Heads, Memory, Tensor};
use crate::nodes::UploadedNodes;
use crate::program::{Argument, Kernels, Program, arguments};
use crate::tables::{self, UploadedTable};
use crate::transfers::Download;
use crate::weights::{Matrix, UploadedNorm};
use crate::{Arithmetic, Gpu, attention, read_outs};

/// The threads of a block, as attention.cu has them.
pub(crate) const THREADS: usize = 128;
pub(crate) const WARP: usize = 32;
/// The values that a thread moves at once, as runs.cu has it.
pub(crate) const RUN: usize = 8;

/// A product ends with a round in which some multiprocessors have no tile. With this many rows, that costs about 1%.
const TARGET_NODES: usize = 32_768;
/// An H100 multiplies a weight by about a tenth of this many rows while the next comes from the page cache.
const STREAMING_NODES: usize = 400_000;

pub struct Cuda {
    pub(crate) gpu: Gpu,
    pub(crate) precision: Precision,
    has_fp8_products: bool,
    pub(crate) memory: Memory,
    pub(crate) blas: Blas,
    pub(crate) room_for_widening: Option<usize>,
    programs: HashMap<Kernels, Program>,
}

impl Cuda {
    pub fn new(gpu: &Gpu, Arithmetic { precision, has_fp8_products }: Arithmetic) -> Result<Self> {
        Ok(Self {
            gpu: gpu.clone(),
            precision,
            has_fp8_products: has_fp8_products && precision == Precision::Bf16,
            memory: Memory::new(&gpu.context),
            blas: Blas::new(&gpu.context)?,
            room_for_widening: None,
            programs: HashMap::new(),
        })
    }

    /// They are compiled when they are first asked for.
    pub(crate) fn program(&mut self, kernels: Kernels) -> Result<&mut Program> {
        Ok(match self.programs.entry(kernels) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Program::new(&self.gpu, self.precision, kernels)?),
        })
    }

    pub(crate) fn head_kernels(&mut self, head_dim: usize) -> Result<&mut Program> {
        self.program(Kernels::heads(head_dim)?)
    }

    /// Runs a kernel that has a block for each row of `shape`.
    ///
    /// # Safety
    /// As for [`Program::launch`].
    pub(crate) unsafe fn along_rows(
        &mut self,
        kernel: &'static str,
        shape: TensorShape,
        arguments: Vec<Argument>,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.program(Kernels::Rows)?.launch(kernel, [shape.rows, 1], threads_along(shape.width), arguments) }
    }
}

/// The threads of a block that goes along a row. Each has four runs under way, which is what `NormedRow` holds.
pub(crate) fn threads_along(width: usize) -> usize {
    (width / (4 * RUN)).next_multiple_of(WARP).clamp(64, 256)
}

impl Device for Cuda {
    type Tensor = Tensor;
    type Heads = Heads;
    type Nodes = UploadedNodes;
    type Matrix = Matrix;
    type Table = UploadedTable;
    type Norm = UploadedNorm;
    type DeltaRule = UploadedDeltaRule;
    type Routes = Routes;
    type Values = Download;

    fn precision(&self) -> Precision {
        self.precision
    }

    fn batch_limits(&self, _hidden: usize, node_bytes: usize) -> BatchLimits {
        // Half of what is free is left for a row that is longer than a batch, and for logits.
        let most_nodes = (self.memory.free_bytes().unwrap_or(0) / 2 / node_bytes.max(1)).max(256);
        BatchLimits { target_nodes: most_nodes.min(TARGET_NODES), most_nodes, streaming_nodes: STREAMING_NODES }
    }

    fn load_matrix(&mut self, weights: &Weights<'_>) -> Result<Matrix> {
        Matrix::load(self, weights, self.has_fp8_products)
    }

    fn load_matrices(&mut self, weights: &[Weights<'_>]) -> Result<Vec<Matrix>> {
        Matrix::load_all(self, weights, self.has_fp8_products)
    }

    fn load_sensitive_matrix(&mut self, weights: &Weights<'_>) -> Result<Matrix> {
        Matrix::load(self, weights, false)
    }

    fn load_table(&mut self, table: Table, has_room: bool) -> Result<UploadedTable> {
        tables::load(&self.memory, table, has_room)
    }

    fn load_norm(&mut self, norm: &Norm) -> Result<UploadedNorm> {
        UploadedNorm::load(&self.memory, norm)
    }

    fn load_delta_rule(&mut self, rule: &DeltaRule) -> Result<UploadedDeltaRule> {
        delta_rule::load(self, rule)
    }

    fn upload(&mut self, values: &[f32], width: usize) -> Result<Tensor> {
        let tensor = self.memory.tensor(check::upload(values, width)?)?;
        self.memory.transfers.upload(&tensor.buffer, values)?;
        Ok(tensor)
    }

    fn upload_nodes(&mut self, nodes: Nodes) -> Result<UploadedNodes> {
        UploadedNodes::new(&self.memory, nodes)
    }

    fn look_up(&mut self, table: &UploadedTable, rows: &[u32], scale: f32, sum: Option<Tensor>) -> Result<Tensor> {
        tables::look_up(self, table, rows, scale, sum)
    }

    fn gather(&mut self, tensor: &Tensor, rows: &[u32]) -> Result<Tensor> {
        let shape = check::gather::<Self>(tensor, rows)?;
        let rows = self.memory.upload(rows)?;
        let gathered = self.memory.tensor(shape)?;
        let arguments = arguments![tensor, shape.width * shape.precision.bytes(), None, rows.at(0), &gathered, None];
        // SAFETY: the module's contract.
        unsafe { self.along_rows("gather_rows", shape, arguments)? };
        Ok(gathered)
    }

    fn zeros_like(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let shape = check::zeros_like::<Self>(tensor)?;
        let zeros = self.memory.tensor(shape)?;
        // SAFETY: the module's contract.
        unsafe { self.along_rows("zero_rows", shape, arguments![&zeros, shape.width])? };
        Ok(zeros)
    }

    fn scale(&mut self, tensor: &mut Tensor, factor: f32) -> Result<()> {
        let shape = check::scale::<Self>(tensor)?;
        // SAFETY: the module's contract.
        unsafe { self.along_rows("scale_rows", shape, arguments![&*tensor, shape.width, factor]) }
    }

    fn norm(&mut self, input: Input<'_, Self>, precision: Precision) -> Result<Tensor> {
        check::norm(self, input, precision)?;
        // SAFETY: the module's contract.
        unsafe { self.normed(input, precision) }
    }

    fn add_norm(&mut self, tensor: &Tensor, norm: &UploadedNorm, scale: f32, residual: &mut Tensor) -> Result<()> {
        let shape = check::add_norm::<Self>(tensor, norm, residual)?;
        let arguments = arguments![tensor, shape.width, norm.address(), scale, &*residual];
        // SAFETY: the module's contract.
        unsafe { self.along_rows("add_normed_rows", shape, arguments) }
    }

    fn linear(&mut self, input: Input<'_, Self>, matrix: &Matrix) -> Result<Tensor> {
        let shape = check::linear(self, input, matrix)?;
        // SAFETY: the module's contract.
        unsafe {
            let (mut output, operand) = self.multiply(input, matrix, 0..shape.width, Precision::F32)?;
            self.finish_sums(&mut output, 0..shape.rows, operand.finish(0, matrix, 0))?;
            Ok(output)
        }
    }

    fn linear_add(&mut self, input: Input<'_, Self>, matrix: &Matrix, scale: f32, residual: &mut Tensor) -> Result<()> {
        check::linear_add(self, input, matrix, residual)?;
        // SAFETY: the module's contract.
        unsafe { self.multiply_add(input, matrix, scale, residual) }
    }

    fn linear_activation(&mut self, input: Input<'_, Self>, matrix: &Matrix, activation: Activation) -> Result<Tensor> {
        let shape = check::linear_activation(self, input, matrix)?;
        let mut output = self.memory.tensor(shape)?;
        // SAFETY: the module's contract.
        unsafe {
            if matrix.as_ref().is_gated() && hopper::takes(self, matrix) {
                hopper::multiply(self, input, matrix, Ending::Gate(activation), &mut output)?;
                return Ok(output);
            }
            let (sums, operand) = self.multiply(input, matrix, 0..matrix.as_ref().outputs(), self.precision)?;
            self.activate(matrix, activation, (&sums, &operand), &mut output, 0..shape.rows)?;
        }
        Ok(output)
    }

    fn linear_gate(
        &mut self,
        input: Input<'_, Self>,
        matrix: &Matrix,
        activation: Activation,
        values: &Tensor,
    ) -> Result<Tensor> {
        let shape = check::linear_gate(self, input, matrix, values)?;
        let are_wide = values.as_ref().precision == Precision::F32;
        // SAFETY: the module's contract.
        unsafe {
            let (sums, operand) = self.multiply(input, matrix, 0..shape.width, self.precision)?;
            let arguments = arguments![&sums, shape.width, operand.finish(0, matrix, 0), activation, values, are_wide];
            self.along_rows("gate_values", shape, arguments)?;
            Ok(sums)
        }
    }

    fn route(&mut self, logits: &Tensor, router: Router<'_, Self>) -> Result<Routes> {
        experts::route(self, logits, router)
    }

    fn experts_activation(
        &mut self,
        input: Input<'_, Self>,
        routes: &Routes,
        experts: &[Matrix],
        activation: Activation,
    ) -> Result<Tensor> {
        experts::activate(self, input, routes, experts, activation)
    }

    fn experts_add(
        &mut self,
        activations: &Tensor,
        routes: &Routes,
        experts: &[Matrix],
        scale: f32,
        residual: &mut Tensor,
    ) -> Result<()> {
        experts::add(self, activations, routes, experts, scale, residual)
    }

    fn linear_heads(
        &mut self,
        input: Input<'_, Self>,
        matrix: &Matrix,
        nodes: &UploadedNodes,
        first_part: usize,
        steps: &[HeadSteps<'_, Self>],
    ) -> Result<Vec<Heads>> {
        let shapes = check::linear_heads(self, input, matrix, nodes, first_part, steps)?;
        let width_of = |shapes: &[HeadsShape]| shapes.iter().map(|shape| shape.heads * shape.head_dim).sum::<usize>();
        let outputs = width_of(&shapes[..first_part])..width_of(&shapes);
        // SAFETY: the module's contract.
        let (sums, operand) = unsafe { self.multiply(input, matrix, outputs.clone(), self.precision)? };

        let mut parts = Vec::new();
        let mut column = 0;
        for (steps, &shape) in steps.iter().zip(&shapes[first_part..]) {
            let heads = self.memory.heads(shape)?;
            let rotary_dim = steps.rope.map_or(0, |table| table.as_ref().width);
            let is_in_runs = shape.head_dim.is_multiple_of(RUN) && rotary_dim.is_multiple_of(2 * RUN);
            let kernel = if is_in_runs { "split_heads" } else { "split_odd_heads" };
            let arguments = arguments![
                sums.buffer.at(column * self.precision.bytes()),
                shape.rows,
                outputs.len(),
                operand.finish(0, matrix, outputs.start + column),
                shape.heads,
                shape.head_dim,
                steps.norm.map(UploadedNorm::address),
                steps.clip.is_some(),
                steps.clip.unwrap_or_default(),
                steps.rope.map(|table| table.buffer.at(0)),
                rotary_dim,
                nodes.positions.at(0),
                heads.buffer.at(0)
            ];
            let blocks = [shape.rows.div_ceil(THREADS / WARP), 1];
            // SAFETY: the module's contract. This part's sums start at `column` of each row.
            unsafe { self.head_kernels(shape.head_dim)?.launch(kernel, blocks, THREADS, arguments)? };
            column += shape.heads * shape.head_dim;
            parts.push(heads);
        }
        Ok(parts)
    }

    fn attention(
        &mut self,
        nodes: &UploadedNodes,
        queries: &Heads,
        keys: &Heads,
        values: &Heads,
        terms: ScoreTerms<'_, Self>,
        attention: Attention,
    ) -> Result<Tensor> {
        attention::run(self, nodes, [queries, keys, values], terms, attention)
    }

    fn delta_rule(
        &mut self,
        nodes: &UploadedNodes,
        inputs: DeltaInputs<'_, Self>,
        rule: &UploadedDeltaRule,
    ) -> Result<Tensor> {
        delta_rule::run(self, nodes, inputs, rule)
    }

    fn sum_rows(&mut self, input: Input<'_, Self>, lists: &[Vec<u32>]) -> Result<Download> {
        read_outs::sum_rows(self, input, lists)
    }

    fn log_probs(
        &mut self,
        input: Input<'_, Self>,
        lm_head: &Matrix,
        logits: Logits,
        picks: &[Pick],
        top_k: Option<usize>,
    ) -> Result<Download> {
        read_outs::log_probs(self, input, lm_head, logits, picks, top_k)
    }

    fn read(values: Download) -> Result<Vec<f64>> {
        values.wait()
    }

    fn clock(&self) -> Box<dyn Clock> {
        Box::new(EventClock::new(&self.gpu.context))
    }
}
