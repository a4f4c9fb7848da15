//! The kernels with their instruction set and element type erased, so that only this crate compiles each variant.
//!
//! The arguments have passed [`crate::check`].

use std::ops::Range;

use super::attention::{self, PackedTerms, PlannedNodes};
use super::balance::ColumnBalances;
use super::buffer::Buffer;
use super::delta_rule::{self, PackedDeltaRule};
use super::epilogues::{Activate, Gate, Write};
use super::heads::{self, Projection};
use super::keys::KeyPanels;
use super::linear::{self, Operand};
use super::matrix::Matrix;
use super::norm::{self, PaddedNorm};
use super::relative::Distances;
use super::router;
use super::routes::Routes;
use super::tensor::{Heads, Tensor};
use super::workers::Workers;
use super::{Cpu, experts, vocabulary};
use crate::isa::{Element, Isa};
use crate::{Activation, Attention, DeltaInputs, Logits, Pick, Pool, Precision, Router, ScoreTerms, TensorShape, Trie};

pub(super) trait Operations: Send {
    fn twin(&self) -> Box<dyn Operations>;

    fn balance_columns(&self, matrix: &Matrix) -> ColumnBalances;

    fn norm(&mut self, input: Operand<'_>, output: &mut Tensor);

    fn add_norm(&mut self, tensor: &Tensor, norm: &PaddedNorm, scale: f32, residual: &mut Tensor);

    /// Writes these columns of the product to `output`, or with `add_scaled` adds a multiple of them to it.
    fn linear(
        &mut self,
        input: Operand<'_>,
        matrix: &Matrix,
        columns: Range<usize>,
        add_scaled: Option<f32>,
        output: &mut Tensor,
    );

    fn linear_activation(&mut self, input: Operand<'_>, matrix: &Matrix, activation: Activation, output: &mut Tensor);

    fn linear_gate(
        &mut self,
        input: Operand<'_>,
        matrix: &Matrix,
        activation: Activation,
        values: &Tensor,
        output: &mut Tensor,
    );

    fn route(&mut self, logits: &Tensor, router: Router<'_, Cpu>) -> Routes;

    fn experts_activation(
        &mut self,
        input: Operand<'_>,
        routes: &Routes,
        experts: &[Matrix],
        activation: Activation,
        output: &mut Tensor,
    );

    fn experts_add(
        &mut self,
        activations: &Tensor,
        routes: &Routes,
        experts: &[Matrix],
        scale: f32,
        residual: &mut Tensor,
    );

    fn delta_rule(&mut self, trie: &Trie, inputs: DeltaInputs<'_, Cpu>, rule: &PackedDeltaRule, output: &mut Tensor);

    /// The projections are consecutive in the matrix, from its head `first_head` on.
    fn linear_heads(
        &mut self,
        input: Operand<'_>,
        matrix: &Matrix,
        first_head: usize,
        positions: &[u32],
        projections: &mut [Projection<'_>],
        memory: &Pool<Buffer<u8>>,
    );

    /// The heads are the queries, the keys and the values.
    fn attention(
        &mut self,
        nodes: &PlannedNodes,
        heads: [&Heads; 3],
        terms: ScoreTerms<'_, Cpu>,
        attention: Attention,
        memory: &Pool<Buffer<u8>>,
        output: &mut Tensor,
    );

    fn sum_rows(&mut self, input: Operand<'_>, lists: &[Vec<u32>]) -> Vec<f64>;

    fn log_probs(
        &mut self,
        input: Operand<'_>,
        lm_head: &Matrix,
        logits: Logits,
        picks: &[Pick],
        top_k: Option<usize>,
    ) -> Vec<f64>;
}

impl<S: Isa, A: Element> Operations for Workers<S, A> {
    fn twin(&self) -> Box<dyn Operations> {
        Box::new(Self::new(self.isa))
    }

    fn balance_columns(&self, matrix: &Matrix) -> ColumnBalances {
        ColumnBalances::of(self.isa, matrix)
    }

    fn norm(&mut self, input: Operand<'_>, output: &mut Tensor) {
        match output.as_ref().precision {
            Precision::F32 => norm::norm_rows::<S, A, f32>(self, input, output),
            Precision::Bf16 => norm::norm_rows::<S, A, A>(self, input, output),
        }
    }

    fn add_norm(&mut self, tensor: &Tensor, norm: &PaddedNorm, scale: f32, residual: &mut Tensor) {
        norm::add_norm(self, tensor, norm, scale, residual);
    }

    fn linear(
        &mut self,
        input: Operand<'_>,
        matrix: &Matrix,
        columns: Range<usize>,
        add_scaled: Option<f32>,
        output: &mut Tensor,
    ) {
        linear::multiply(self, input, matrix, columns, &Write { output: output.shared(), add_scaled });
    }

    fn linear_activation(&mut self, input: Operand<'_>, matrix: &Matrix, activation: Activation, output: &mut Tensor) {
        let is_gated = matrix.as_ref().is_gated();
        let epilogue = Activate::<A> { output: output.shared(), activation, is_gated };
        linear::multiply(self, input, matrix, 0..matrix.columns, &epilogue);
    }

    fn linear_gate(
        &mut self,
        input: Operand<'_>,
        matrix: &Matrix,
        activation: Activation,
        values: &Tensor,
        output: &mut Tensor,
    ) {
        let columns = 0..matrix.columns;
        let output = output.shared::<A>();
        match values.as_ref().precision {
            Precision::F32 => linear::multiply(
                self,
                input,
                matrix,
                columns,
                &Gate { output, activation, values: values.view::<f32>() },
            ),
            Precision::Bf16 => {
                linear::multiply(self, input, matrix, columns, &Gate { output, activation, values: values.view::<A>() })
            }
        }
    }

    fn route(&mut self, logits: &Tensor, router: Router<'_, Cpu>) -> Routes {
        router::route(self, logits, router)
    }

    fn experts_activation(
        &mut self,
        input: Operand<'_>,
        routes: &Routes,
        experts: &[Matrix],
        activation: Activation,
        output: &mut Tensor,
    ) {
        let is_gated = experts[0].as_ref().is_gated();
        experts::activate(self, input, routes, experts, &Activate { output: output.shared(), activation, is_gated });
    }

    fn experts_add(
        &mut self,
        activations: &Tensor,
        routes: &Routes,
        experts: &[Matrix],
        scale: f32,
        residual: &mut Tensor,
    ) {
        experts::add(self, activations, routes, experts, scale, residual);
    }

    fn delta_rule(&mut self, trie: &Trie, inputs: DeltaInputs<'_, Cpu>, rule: &PackedDeltaRule, output: &mut Tensor) {
        delta_rule::run(self, trie, inputs, rule, output);
    }

    fn linear_heads(
        &mut self,
        input: Operand<'_>,
        matrix: &Matrix,
        first_head: usize,
        positions: &[u32],
        projections: &mut [Projection<'_>],
        memory: &Pool<Buffer<u8>>,
    ) {
        let epilogue = heads::SplitHeads::<A>::new(positions, projections);
        let columns = epilogue.columns_from(first_head);
        if epilogue.has_norm_across_heads() {
            // No block of the product holds all the heads of a row, so they are finished in a pass of their own.
            let shape = TensorShape { rows: positions.len(), width: columns.len(), precision: Precision::F32 };
            let mut sums = Tensor::new(memory, shape);
            self.linear(input, matrix, columns, None, &mut sums);
            epilogue.finish_whole_rows(self, &mut sums);
        } else {
            linear::multiply(self, input, matrix, columns, &epilogue);
        }
    }

    fn attention(
        &mut self,
        nodes: &PlannedNodes,
        [queries, keys, values]: [&Heads; 3],
        terms: ScoreTerms<'_, Cpu>,
        attention: Attention,
        memory: &Pool<Buffer<u8>>,
        output: &mut Tensor,
    ) {
        let mut panels = KeyPanels::new(memory, &nodes.key_blocks, *keys.as_ref());
        panels.pack(self, nodes.as_ref().trie(), &nodes.key_blocks, keys, values);
        let distances = terms.relative.map(|relative| Distances::pack(self, memory, &relative, queries, keys));
        let terms = PackedTerms { sinks: terms.sinks, distances };
        attention::attend(self, nodes, queries, &panels, &terms, attention, output);
    }

    fn sum_rows(&mut self, input: Operand<'_>, lists: &[Vec<u32>]) -> Vec<f64> {
        norm::sum_rows(self.isa, input.tensor, input.norm, lists)
    }

    fn log_probs(
        &mut self,
        input: Operand<'_>,
        lm_head: &Matrix,
        logits: Logits,
        picks: &[Pick],
        top_k: Option<usize>,
    ) -> Vec<f64> {
        vocabulary::log_probs(self, input, lm_head, logits, picks, top_k)
    }
}
