//! The element-wise work that is fused into the end of each of a layer's products.

use super::buffer::Shared;
use super::linear::{BLOCK_COLUMNS, Epilogue, add_to, convert};
use super::norm::PaddedNorm;
use crate::isa::math::activate;
use crate::isa::{Element, Isa, PANEL, vectors, vectors_mut};
use crate::{Activation, Geometry};

/// Adds the sums to a table, or replaces its values with them.
pub(super) struct Write<'a> {
    pub table: Shared<'a, f32>,
    pub add: bool,
}

impl Epilogue for Write<'_> {
    #[inline(always)]
    unsafe fn finish<S: Isa>(&self, isa: S, row: usize, column: usize, sums: &mut [f32]) {
        // SAFETY: this row and these columns are finished once.
        let target = unsafe { self.table.part(row, column, sums.len()) };
        if self.add { add_to(isa, target, sums) } else { convert(isa, sums, target) }
    }
}

/// The MLP's activation, times the up projection where there is a gate.
pub(super) struct Activate<'a, A> {
    pub expanded: Shared<'a, A>,
    pub activation: Activation,
    pub gated: bool,
}

impl<A: Element> Epilogue for Activate<'_, A> {
    #[inline(always)]
    unsafe fn finish<S: Isa>(&self, isa: S, row: usize, column: usize, sums: &mut [f32]) {
        let inputs = if self.gated { 2 } else { 1 };
        // SAFETY: this row and these columns are finished once, and no other columns map to these outputs.
        let outputs = unsafe { self.expanded.part(row, column / inputs, sums.len() / inputs) };
        for (output, sums) in vectors_mut(outputs).iter_mut().zip(vectors(sums).chunks_exact(inputs)) {
            let active = activate(isa, self.activation, isa.load(&sums[0]));
            A::store(isa, if self.gated { isa.mul(active, isa.load(&sums[1])) } else { active }, output);
        }
    }
}

/// The widest head, padding included.
pub(super) const MAX_HEAD: usize = 512;

/// Clips, norms and rotates each head, and stores it where attention reads it.
pub(super) struct SplitHeads<'a, A> {
    pub geometry: Geometry,
    pub clip: Option<f32>,
    pub query_norm: Option<&'a PaddedNorm>,
    pub key_norm: Option<&'a PaddedNorm>,
    pub positions: &'a [u32],
    pub rotations: &'a [f32],
    /// `[row]`, each holding every key head and then every value head.
    pub keys_and_values: Shared<'a, A>,
    /// `[key head][row][query head of its group]`, so that the queries of one key head are consecutive.
    pub queries: Shared<'a, A>,
}

impl<A: Element> Epilogue for SplitHeads<'_, A> {
    fn block_columns(&self) -> usize {
        let width = self.geometry.head_dim.next_multiple_of(PANEL);
        (BLOCK_COLUMNS / width).max(1) * width
    }

    #[inline(always)]
    unsafe fn finish<S: Isa>(&self, isa: S, row: usize, column: usize, sums: &mut [f32]) {
        let Geometry { kv_heads, head_dim, rotary_dim, .. } = self.geometry;
        let (width, group) = (head_dim.next_multiple_of(PANEL), self.geometry.group());
        let rotation = &self.rotations[self.positions[row] as usize * rotary_dim..][..rotary_dim];
        if let Some(clip) = self.clip {
            for values in vectors_mut(sums) {
                isa.store(isa.min(isa.splat(clip), isa.max(isa.splat(-clip), isa.load(values))), values);
            }
        }
        for (head, values) in (column / width..).zip(sums.chunks_exact_mut(width)) {
            let query = head.checked_sub(2 * kv_heads);
            if head < kv_heads || query.is_some() {
                if let Some(norm) = if query.is_some() { self.query_norm } else { self.key_norm } {
                    let mut raw = [0.0; MAX_HEAD];
                    raw[..width].copy_from_slice(values);
                    norm.apply(isa, &raw, values);
                }
                rotate(isa, values, rotation);
            }
            // SAFETY: each head of each row has a place of its own, and is finished once.
            let target = unsafe {
                match query {
                    Some(q) => {
                        self.queries.part((q / group * self.positions.len() + row) * group + q % group, 0, width)
                    }
                    None => self.keys_and_values.part(row, head * width, width),
                }
            };
            convert(isa, values, target);
        }
    }
}

/// RoPE in transformers' layout, which pairs each value with the one half the rotary width on.
#[inline(always)]
fn rotate<S: Isa>(isa: S, head: &mut [f32], rotation: &[f32]) {
    let (cosines, sines) = rotation.split_at(rotation.len() / 2);
    let (first, second) = head[..rotation.len()].split_at_mut(cosines.len());
    let ((first, first_rest), (second, second_rest)) = (first.as_chunks_mut(), second.as_chunks_mut());
    let ((cosines, cosines_rest), (sines, sines_rest)) = (cosines.as_chunks(), sines.as_chunks());
    for ((first, second), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
        let (x, y, cos, sin) = (isa.load(first), isa.load(second), isa.load(cos), isa.load(sin));
        isa.store(isa.sub(isa.mul(x, cos), isa.mul(y, sin)), first);
        isa.store(isa.add(isa.mul(y, cos), isa.mul(x, sin)), second);
    }
    for ((x, y), (cos, sin)) in first_rest.iter_mut().zip(second_rest).zip(cosines_rest.iter().zip(sines_rest)) {
        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    }
}
