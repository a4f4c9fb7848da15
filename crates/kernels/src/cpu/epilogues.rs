//! The element-wise work that is fused into the end of a product.

use super::buffer::{Shared, View};
use super::linear::{Epilogue, ROWS_AHEAD};
use crate::Activation;
use crate::isa::math::{activate, activate_gate, add_scaled, convert};
use crate::isa::{Element, Isa, vectors, vectors_mut};

/// Replaces a tensor's values with the sums, or adds a multiple of the sums to them.
pub(super) struct Write<'a> {
    pub output: Shared<'a, f32>,
    pub add_scaled: Option<f32>,
}

impl Epilogue for Write<'_> {
    #[inline(always)]
    unsafe fn finish<S: Isa>(&self, isa: S, row: usize, column: usize, sums: &mut [f32]) {
        self.output.prefetch(isa, row + ROWS_AHEAD, column, sums.len());
        // SAFETY: this row and these columns are finished once.
        let output = unsafe { self.output.part(row, column, sums.len()) };
        match self.add_scaled {
            Some(scale) => add_scaled(isa, output, scale, sums),
            None => convert(isa, sums, output),
        }
    }
}

/// The MLP's activation, times the up projection where there is a gate.
pub(super) struct Activate<'a, A> {
    pub output: Shared<'a, A>,
    pub activation: Activation,
    pub is_gated: bool,
}

impl<A: Element> Epilogue for Activate<'_, A> {
    #[inline(always)]
    unsafe fn finish<S: Isa>(&self, isa: S, row: usize, column: usize, sums: &mut [f32]) {
        let inputs = if self.is_gated { 2 } else { 1 };
        // SAFETY: this row and these columns are finished once, and no other columns map to these outputs.
        let outputs = unsafe { self.output.part(row, column / inputs, sums.len() / inputs) };
        for (output, sums) in vectors_mut(outputs).iter_mut().zip(vectors(sums).chunks_exact(inputs)) {
            let active = if self.is_gated {
                activate_gate::<S, A>(isa, self.activation, isa.load(&sums[0]), isa.load(&sums[1]))
            } else {
                activate::<S, A>(isa, self.activation, isa.load(&sums[0]))
            };
            A::store(isa, active, output);
        }
    }
}

/// The activation of the sums, times values that an earlier operation has made.
pub(super) struct Gate<'a, A, V> {
    pub output: Shared<'a, A>,
    pub activation: Activation,
    pub values: View<'a, V>,
}

impl<A: Element, V: Element> Epilogue for Gate<'_, A, V> {
    #[inline(always)]
    unsafe fn finish<S: Isa>(&self, isa: S, row: usize, column: usize, sums: &mut [f32]) {
        // SAFETY: this row and these columns are finished once.
        let outputs = unsafe { self.output.part(row, column, sums.len()) };
        let values = vectors(&self.values.row(row)[column..]);
        for ((output, sums), values) in vectors_mut(outputs).iter_mut().zip(vectors(sums)).zip(values) {
            A::store(isa, activate_gate::<S, A>(isa, self.activation, isa.load(sums), V::load(isa, values)), output);
        }
    }
}
