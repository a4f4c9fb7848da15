//! The table of each distinct RoPE on a device, as far as the longest text so far.

use tokenmill_kernels::Device;

use crate::Result;
use crate::rope::Rope;

/// Only dynamic scaling needs more, since it has a table for each length of a long text.
const MOST_TABLES: usize = 8;

pub(super) struct RopeTables<D: Device>(Vec<(Rope, D::Tensor)>);

impl<D: Device> Default for RopeTables<D> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<D: Device> RopeTables<D> {
    pub fn get(&mut self, device: &mut D, ropes: [Rope; 2], positions: usize) -> Result<[&D::Tensor; 2]> {
        if self.0.len() > MOST_TABLES {
            self.0.clear();
        }
        self.0.retain(|(rope, table)| !ropes.contains(rope) || table.as_ref().rows >= positions);
        let mut indices = [0; 2];
        for (index, rope) in indices.iter_mut().zip(ropes) {
            *index = self.0.iter().position(|(other, _)| *other == rope).unwrap_or(self.0.len());
            if *index == self.0.len() {
                let table = device.upload(&rope.table(positions.next_power_of_two()), rope.width())?;
                self.0.push((rope, table));
            }
        }
        Ok(indices.map(|index| &self.0[index].1))
    }
}
