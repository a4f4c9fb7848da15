//! The CPU device. It checks shapes and finds memory, and leaves the arithmetic to one instruction set's kernels.

mod attention;
mod balance;
mod buffer;
mod delta_chunk;
mod delta_rule;
mod epilogues;
mod experts;
mod heads;
mod keys;
mod linear;
mod matrix;
mod narrow;
mod norm;
mod operations;
mod relative;
mod router;
mod routes;
mod softmax;
mod tasks;
mod tensor;
mod top_tokens;
mod vocabulary;
mod winograd;
mod workers;

use std::ops::Range;

use attention::PlannedNodes;
use buffer::Buffer;
use delta_rule::PackedDeltaRule;
use heads::{MAX_HEAD, Projection};
use linear::Operand;
use matrix::Matrix;
use norm::PaddedNorm;
use operations::Operations;
use rayon::prelude::*;
use routes::Routes;
use tensor::{Heads, Tensor};
use workers::Workers;

use crate::clock::HostClock;
use crate::isa::{Element, Isa};
use crate::{
    Activation, Attention, BatchLimits, Clock, DeltaInputs, DeltaRule, Device, Error, HeadSteps, Input, Logits, Nodes,
    Norm, Pick, Pool, Precision, Result, Router, ScoreTerms, Table, Weights, check,
};

/// It works on the threads of the rayon pool that each call is made in.
pub struct Cpu {
    precision: Precision,
    /// Whether weights are multiplied by [Winograd's identity](winograd).
    pub(crate) uses_winograd: bool,
    memory: Pool<Buffer<u8>>,
    /// A streamed layer takes the memory of the one before it. The allocator might give that back to the system between.
    weight_memory: Pool<Buffer<u8>>,
    operations: Box<dyn Operations>,
}

impl Cpu {
    /// `A` is the type of that precision.
    pub(crate) fn new<S: Isa, A: Element>(isa: S, precision: Precision) -> Self {
        assert_eq!(size_of::<A>(), precision.bytes());
        Self {
            precision,
            uses_winograd: false,
            memory: Pool::default(),
            weight_memory: Pool::default(),
            operations: Box::new(Workers::<S, A>::new(isa)),
        }
    }

    /// The same device with working memory of its own. Each can use what the other has made.
    fn twin(&self) -> Self {
        Self {
            memory: Pool::default(),
            weight_memory: self.weight_memory.clone(),
            operations: self.operations.twin(),
            ..*self
        }
    }
}

impl<'a> From<Input<'a, Cpu>> for Operand<'a> {
    fn from(Input { tensor, norm }: Input<'a, Cpu>) -> Self {
        Self { tensor, norm, rows: None }
    }
}

impl Device for Cpu {
    type Tensor = Tensor;
    type Heads = Heads;
    type Nodes = PlannedNodes;
    type Matrix = Matrix;
    type Table = Table;
    type Norm = PaddedNorm;
    type DeltaRule = PackedDeltaRule;
    type Routes = Routes;
    type Values = Vec<f64>;

    fn precision(&self) -> Precision {
        self.precision
    }

    fn batch_limits(&self, hidden: usize, _node_bytes: usize) -> BatchLimits {
        // Enough for every thread to have many tasks in each operation, and few enough to finish in seconds.
        let least = if hidden <= 1024 { 4096 } else { 2048 };
        let threads = rayon::current_num_threads();
        // Loading a weight from a fast disk takes as long as each core needs to multiply it by about 100 rows.
        // From the page cache, it takes as long as 150 rows on two cores. So a narrow model's sweeps are longer.
        let streaming_nodes = (1024 * threads).max(4 * least);
        BatchLimits { target_nodes: (256 * threads).max(least), most_nodes: usize::MAX, streaming_nodes }
    }

    fn load_matrix(&mut self, weights: &Weights<'_>) -> Result<Matrix> {
        if let Weights::Heads { head_dim, .. } = *weights
            && head_dim > MAX_HEAD
        {
            return Err(Error::Device(format!("head_dim is {head_dim}, over the limit of {MAX_HEAD}")));
        }
        let mut matrix = Matrix::pack(weights, weights.shape(self.precision)?, &self.weight_memory)?;
        if self.uses_winograd {
            matrix.balances = Some(self.operations.balance_columns(&matrix));
        }
        Ok(matrix)
    }

    /// A small matrix lies in one huge page, and all its threads would wait while the system clears that.
    fn load_each<T: Send, E: Send>(
        &mut self,
        indices: Range<usize>,
        load: impl Fn(&mut Self, usize) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let loaders = Vec::from_iter(indices.map(|index| (self.twin(), index)));
        let loaded: Vec<_> = loaders.into_par_iter().map(|(mut twin, index)| load(&mut twin, index)).collect();
        loaded.into_iter().collect()
    }

    fn free_dropped_weights(&mut self) {
        self.weight_memory.clear();
    }

    /// The page cache holds the rows that are in use.
    fn load_table(&mut self, table: Table, _has_room: bool) -> Result<Table> {
        Ok(table)
    }

    fn load_norm(&mut self, norm: &Norm) -> Result<PaddedNorm> {
        Ok(PaddedNorm::new(norm, check::load_norm(norm)?))
    }

    fn load_delta_rule(&mut self, rule: &DeltaRule) -> Result<PackedDeltaRule> {
        Ok(PackedDeltaRule::new(rule, check::load_delta_rule(rule)?))
    }

    fn upload(&mut self, values: &[f32], width: usize) -> Result<Tensor> {
        let mut tensor = Tensor::new(&self.memory, check::upload(values, width)?);
        tensor.par_rows_mut().zip(values.par_chunks(width)).for_each(|(row, values)| row.copy_from_slice(values));
        Ok(tensor)
    }

    fn upload_nodes(&mut self, nodes: Nodes) -> Result<PlannedNodes> {
        Ok(PlannedNodes::new(nodes))
    }

    fn look_up(&mut self, table: &Table, rows: &[u32], scale: f32, sum: Option<Tensor>) -> Result<Tensor> {
        let shape = check::look_up::<Self>(table, rows, sum.as_ref())?;
        let is_added = sum.is_some();
        let mut output = sum.unwrap_or_else(|| Tensor::new(&self.memory, shape));
        let (distinct, places) = table.read_distinct(rows)?;
        output.par_rows_mut().zip(places).for_each(|(target, place)| {
            let stored = &distinct[place as usize * shape.width..];
            if is_added {
                target.iter_mut().zip(stored).for_each(|(target, stored)| *target += scale * stored);
            } else {
                target.iter_mut().zip(stored).for_each(|(target, stored)| *target = scale * stored);
            }
        });
        Ok(output)
    }

    fn gather(&mut self, tensor: &Tensor, rows: &[u32]) -> Result<Tensor> {
        let shape = check::gather::<Self>(tensor, rows)?;
        let source = tensor.view::<f32>();
        let mut gathered = Tensor::new(&self.memory, shape);
        gathered.par_rows_mut().zip(rows).for_each(|(target, &row)| {
            target.copy_from_slice(&source.row(row as usize)[..shape.width]);
        });
        Ok(gathered)
    }

    fn zeros_like(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let mut zeros = Tensor::new(&self.memory, check::zeros_like::<Self>(tensor)?);
        zeros.par_rows_mut().for_each(|row| row.fill(0.0));
        Ok(zeros)
    }

    fn scale(&mut self, tensor: &mut Tensor, factor: f32) -> Result<()> {
        check::scale::<Self>(tensor)?;
        tensor.par_rows_mut().for_each(|row| row.iter_mut().for_each(|value| *value *= factor));
        Ok(())
    }

    fn norm(&mut self, input: Input<'_, Self>, precision: Precision) -> Result<Tensor> {
        let mut output = Tensor::new(&self.memory, check::norm(self, input, precision)?);
        self.operations.norm(input.into(), &mut output);
        Ok(output)
    }

    fn add_norm(&mut self, tensor: &Tensor, norm: &PaddedNorm, scale: f32, residual: &mut Tensor) -> Result<()> {
        check::add_norm::<Self>(tensor, norm, residual)?;
        self.operations.add_norm(tensor, norm, scale, residual);
        Ok(())
    }

    fn linear(&mut self, input: Input<'_, Self>, matrix: &Matrix) -> Result<Tensor> {
        let mut output = Tensor::new(&self.memory, check::linear(self, input, matrix)?);
        self.operations.linear(input.into(), matrix, 0..matrix.columns, None, &mut output);
        Ok(output)
    }

    fn linear_add(&mut self, input: Input<'_, Self>, matrix: &Matrix, scale: f32, residual: &mut Tensor) -> Result<()> {
        check::linear_add(self, input, matrix, residual)?;
        self.operations.linear(input.into(), matrix, 0..matrix.columns, Some(scale), residual);
        Ok(())
    }

    fn linear_activation(&mut self, input: Input<'_, Self>, matrix: &Matrix, activation: Activation) -> Result<Tensor> {
        let mut output = Tensor::new(&self.memory, check::linear_activation(self, input, matrix)?);
        self.operations.linear_activation(input.into(), matrix, activation, &mut output);
        Ok(output)
    }

    fn linear_gate(
        &mut self,
        input: Input<'_, Self>,
        matrix: &Matrix,
        activation: Activation,
        values: &Tensor,
    ) -> Result<Tensor> {
        let mut output = Tensor::new(&self.memory, check::linear_gate(self, input, matrix, values)?);
        self.operations.linear_gate(input.into(), matrix, activation, values, &mut output);
        Ok(output)
    }

    fn route(&mut self, logits: &Tensor, router: Router<'_, Self>) -> Result<Routes> {
        check::route(logits, &router)?;
        Ok(self.operations.route(logits, router))
    }

    fn experts_activation(
        &mut self,
        input: Input<'_, Self>,
        routes: &Routes,
        experts: &[Matrix],
        activation: Activation,
    ) -> Result<Tensor> {
        let mut output = Tensor::new(&self.memory, check::experts_activation(self, input, routes.as_ref(), experts)?);
        self.operations.experts_activation(input.into(), routes, experts, activation, &mut output);
        Ok(output)
    }

    fn experts_add(
        &mut self,
        activations: &Tensor,
        routes: &Routes,
        experts: &[Matrix],
        scale: f32,
        residual: &mut Tensor,
    ) -> Result<()> {
        check::experts_add(self, activations, routes.as_ref(), experts, residual)?;
        self.operations.experts_add(activations, routes, experts, scale, residual);
        Ok(())
    }

    fn linear_heads(
        &mut self,
        input: Input<'_, Self>,
        matrix: &Matrix,
        nodes: &PlannedNodes,
        first_part: usize,
        steps: &[HeadSteps<'_, Self>],
    ) -> Result<Vec<Heads>> {
        let shapes = check::linear_heads(self, input, matrix, nodes, first_part, steps)?;
        let first_head = shapes[..first_part].iter().map(|shape| shape.heads).sum();
        let mut projections = Vec::new();
        for (&HeadSteps { norm, clip, rope }, &shape) in steps.iter().zip(&shapes[first_part..]) {
            projections.push(Projection { norm, clip, rope, output: Heads::new(&self.memory, shape) });
        }
        let positions = nodes.as_ref().positions();
        self.operations.linear_heads(input.into(), matrix, first_head, positions, &mut projections, &self.memory);
        Ok(projections.into_iter().map(|projection| projection.output).collect())
    }

    fn attention(
        &mut self,
        nodes: &PlannedNodes,
        queries: &Heads,
        keys: &Heads,
        values: &Heads,
        terms: ScoreTerms<'_, Self>,
        attention: Attention,
    ) -> Result<Tensor> {
        let shape = check::attention(self, nodes, [queries, keys, values], &terms, attention)?;
        let mut output = Tensor::new(&self.memory, shape);
        self.operations.attention(nodes, [queries, keys, values], terms, attention, &self.memory, &mut output);
        Ok(output)
    }

    fn delta_rule(
        &mut self,
        nodes: &PlannedNodes,
        inputs: DeltaInputs<'_, Self>,
        rule: &PackedDeltaRule,
    ) -> Result<Tensor> {
        let mut output = Tensor::new(&self.memory, check::delta_rule(nodes, &inputs, rule)?);
        self.operations.delta_rule(nodes.as_ref().trie(), inputs, rule, &mut output);
        Ok(output)
    }

    fn sum_rows(&mut self, input: Input<'_, Self>, lists: &[Vec<u32>]) -> Result<Vec<f64>> {
        check::sum_rows(input, lists)?;
        Ok(self.operations.sum_rows(input.into(), lists))
    }

    fn log_probs(
        &mut self,
        input: Input<'_, Self>,
        lm_head: &Matrix,
        logits: Logits,
        picks: &[Pick],
        top_k: Option<usize>,
    ) -> Result<Vec<f64>> {
        check::log_probs(self, input, lm_head, picks, top_k)?;
        Ok(self.operations.log_probs(input.into(), lm_head, logits, picks, top_k))
    }

    fn read(values: Vec<f64>) -> Result<Vec<f64>> {
        Ok(values)
    }

    fn clock(&self) -> Box<dyn Clock> {
        Box::new(HostClock::default())
    }
}
