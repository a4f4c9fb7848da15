//! Which experts each row goes to.

use std::ops::Range;

use crate::RoutesShape;

/// The choices of all rows, sorted by expert and then by row. A choice's place in that order is its slot.
pub struct Routes {
    shape: RoutesShape,
    /// Where each expert's slots start, and where the last one's end.
    starts: Vec<usize>,
    pub(super) row_of_slot: Vec<u32>,
    pub(super) weight_of_slot: Vec<f32>,
}

impl AsRef<RoutesShape> for Routes {
    fn as_ref(&self) -> &RoutesShape {
        &self.shape
    }
}

impl Routes {
    /// `chosen` has `top_k` different experts for each row, and `weights` has their weights.
    pub(super) fn new(shape: RoutesShape, chosen: &[u32], weights: &[f32]) -> Self {
        let mut starts = vec![0; shape.experts + 1];
        for &expert in chosen {
            starts[expert as usize + 1] += 1;
        }
        for expert in 0..shape.experts {
            starts[expert + 1] += starts[expert];
        }
        let mut next_slots = starts.clone();
        let mut row_of_slot = vec![0; chosen.len()];
        let mut weight_of_slot = vec![0.0; chosen.len()];
        for (choice, (&expert, &weight)) in chosen.iter().zip(weights).enumerate() {
            let slot = &mut next_slots[expert as usize];
            row_of_slot[*slot] = (choice / shape.top_k) as u32;
            weight_of_slot[*slot] = weight;
            *slot += 1;
        }
        Self { shape, starts, row_of_slot, weight_of_slot }
    }

    pub(super) fn slots_of(&self, expert: usize) -> Range<usize> {
        self.starts[expert]..self.starts[expert + 1]
    }
}
