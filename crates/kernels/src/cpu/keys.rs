//! One layer's keys and values, packed along each path of the trie into the panels that attention multiplies by.

use std::ops::Range;

use super::buffer::Buffer;
use super::heads::MAX_HEAD;
use super::matrix::set_columns;
use super::tensor::{Heads, Tensor};
use super::workers::Workers;
use crate::isa::{Element, Isa, PANEL};
use crate::{HeadsShape, Pool, TensorShape, Trie};

/// Blocks start at multiples of this position on every path, so a query's sums never depend on where paths branch.
pub(super) const KEY_BLOCK: usize = 256;

/// Consecutive positions of one path, within one block. It starts at a multiple of [`PANEL`].
#[derive(Clone)]
pub(super) struct KeyRun {
    path: usize,
    /// A later path that shares it may have fewer of them.
    positions: Range<usize>,
    /// The first of the slots that it takes in a head's panels. A slot has room for one key or one value.
    slot: usize,
    /// Its keys take this many slots, and its values as many after them.
    padded: usize,
}

impl KeyRun {
    #[inline(always)]
    fn first_offset(&self) -> usize {
        self.positions.start % KEY_BLOCK
    }

    /// Those of some offsets within its block that it has, unless there are none.
    #[inline(always)]
    pub fn share_of(&self, offsets: &Range<usize>) -> Option<Range<usize>> {
        let end = self.first_offset() + self.positions.len().next_multiple_of(PANEL);
        Some(offsets.start.max(self.first_offset())..offsets.end.min(end)).filter(|share| !share.is_empty())
    }
}

/// A trie's paths, cut into runs. The panels that lie wholly in a shared prefix are stored once.
#[derive(Default)]
pub(super) struct KeyBlocks {
    distinct: Vec<KeyRun>,
    /// Each path's runs in order.
    of_path: Vec<Vec<KeyRun>>,
    slots: usize,
}

impl KeyBlocks {
    pub fn new(trie: &Trie) -> Self {
        let mut plan = Self::default();
        for (index, path) in trie.paths().iter().enumerate() {
            let shared = path.shared() / PANEL * PANEL;
            let earlier = plan.of_path.last().into_iter().flatten();
            let mut runs = Vec::from_iter(earlier.take_while(|run| run.positions.start < shared).cloned());
            if let Some(last) = runs.last_mut() {
                last.positions.end = shared;
            }
            let mut start = shared;
            while start < path.nodes().len() {
                let end = path.nodes().len().min((start + 1).next_multiple_of(KEY_BLOCK));
                let padded = (end - start).next_multiple_of(PANEL);
                let run = KeyRun { path: index, positions: start..end, slot: plan.slots, padded };
                plan.slots += 2 * padded;
                plan.distinct.push(run.clone());
                runs.push(run);
                start = end;
            }
            plan.of_path.push(runs);
        }
        plan
    }

    /// The runs of each of a path's blocks.
    #[inline(always)]
    pub fn of_path(&self, path: usize) -> impl Iterator<Item = &[KeyRun]> {
        self.of_path[path].chunk_by(|_, later| later.first_offset() > 0)
    }
}

pub(super) struct KeyPanels {
    kv_heads: usize,
    /// A head's width with its padding.
    width: usize,
    slots: usize,
    /// Rows of [`PANEL`] values, with no gap between them.
    tensor: Tensor,
}

impl KeyPanels {
    pub fn new(memory: &Pool<Buffer<u8>>, blocks: &KeyBlocks, keys: HeadsShape) -> Self {
        let width = keys.head_dim.next_multiple_of(PANEL);
        let rows = keys.heads * blocks.slots * (width / PANEL);
        let tensor = Tensor::new(memory, TensorShape { rows, width: PANEL, precision: keys.precision });
        Self { kv_heads: keys.heads, width, slots: blocks.slots, tensor }
    }

    pub fn pack<S: Isa, A: Element>(
        &mut self,
        workers: &mut Workers<S, A>,
        trie: &Trie,
        blocks: &KeyBlocks,
        keys: &Heads,
        values: &Heads,
    ) {
        let Self { kv_heads, width, slots, .. } = *self;
        let panels = self.tensor.shared::<A>();
        let node_count = trie.tokens().len();
        let keys = keys.tensor.view::<A>();
        let values = values.tensor.view::<A>();
        // Panels are written in 32-bit words, which a buffer is aligned for.
        let zeros = Buffer::<A>::zeroed(MAX_HEAD);
        let mut nans = Buffer::<A>::zeroed(MAX_HEAD);
        nans.fill(A::NAN);
        workers.run(
            blocks.distinct.len() * kv_heads,
            #[inline(always)]
            |task, _| {
                // A head's runs are neighbours in memory, where they are read and where they are written.
                let head = task / blocks.distinct.len();
                let run = &blocks.distinct[task % blocks.distinct.len()];
                let nodes = &trie.paths()[run.path].nodes()[run.positions.clone()];
                let size = run.padded * width;
                // SAFETY: each run of each head has slots of its own, and is one task.
                let stored = unsafe { panels.part((head * slots + run.slot) * width / PANEL, 0, 2 * size) };
                let (key_panels, value_panels) = stored.split_at_mut(size);

                let mut key_rows = [&zeros[..width]; KEY_BLOCK];
                let mut value_rows = key_rows;
                for (offset, &node) in nodes.iter().enumerate() {
                    let row = head * node_count + node as usize;
                    let value = &values.row(row)[..width];
                    // A masked value has the weight 0, but 0 times NaN would still reach the queries before it, which
                    // other sequences may share. So the fault moves to the key, where the mask hides it.
                    if are_finite(value) {
                        key_rows[offset] = &keys.row(row)[..width];
                        value_rows[offset] = value;
                    } else {
                        key_rows[offset] = &nans[..width];
                    }
                }
                for (panel, rows) in key_panels.chunks_exact_mut(PANEL * width).zip(key_rows.chunks_exact(PANEL)) {
                    set_columns(panel, 0, PANEL, |column| rows[column]);
                }
                pack_values(value_panels, &value_rows[..run.padded], width);
            },
        );
    }

    pub fn view<A: Element>(&self) -> PanelView<'_, A> {
        PanelView { values: self.tensor.view().values, width: self.width, slots: self.slots }
    }
}

pub(super) struct PanelView<'a, A> {
    values: &'a [A],
    width: usize,
    slots: usize,
}

impl<A> PanelView<'_, A> {
    /// The panel of a run's keys from this offset within its block. Its depth runs along the head.
    #[inline(always)]
    pub fn keys(&self, head: usize, run: &KeyRun, offset: usize) -> &[A] {
        let slot = head * self.slots + run.slot + offset - run.first_offset();
        &self.values[slot * self.width..][..PANEL * self.width]
    }

    /// The panel of a run's values from column `left`. Its depth runs along these offsets within its block.
    #[inline(always)]
    pub fn values(&self, head: usize, run: &KeyRun, left: usize, offsets: Range<usize>) -> &[A] {
        let start = (head * self.slots + run.slot + run.padded) * self.width + left * run.padded;
        &self.values[start + (offsets.start - run.first_offset()) * PANEL..][..offsets.len() * PANEL]
    }
}

/// It has no early exit, so that the compiler turns it into vectors.
#[inline(always)]
fn are_finite<A: Element>(values: &[A]) -> bool {
    let largest = values.iter().fold(0, |largest, value| largest.max(value.widen().abs().to_bits()));
    largest < f32::INFINITY.to_bits()
}

#[inline(always)]
fn pack_values<A: Element>(panels: &mut [A], rows: &[&[A]], width: usize) {
    for position in (0..rows.len()).step_by(A::PER_WORD) {
        let even = rows[position];
        let odd = rows[position + A::PER_WORD - 1];
        for left in (0..width).step_by(PANEL) {
            let words = &mut panels[left * rows.len() + position * PANEL..][..PANEL * A::PER_WORD];
            interleave(words, &even[left..][..PANEL], &odd[left..][..PANEL]);
        }
    }
}

/// Fills a panel's row of words from two neighbouring rows, or from the first alone where a word is one value.
#[inline(always)]
fn interleave<A: Element>(words: &mut [A], even: &[A], odd: &[A]) {
    if A::PER_WORD == 1 {
        return words.copy_from_slice(even);
    }
    // Through copies, the compiler sees that the three do not overlap.
    let [even, odd] = [even, odd].map(|row| bytemuck::cast_slice::<A, [u16; PANEL]>(row)[0]);
    let pairs: [u32; PANEL] = std::array::from_fn(|column| u32::from(even[column]) | u32::from(odd[column]) << 16);
    words.copy_from_slice(bytemuck::cast_slice(&pairs));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stores_less_than_a_panel_of_its_prefix_again() {
        let sequences = Vec::from_iter((0..100).map(|own| [vec![0; 250], vec![own + 1; 4]].concat()));
        let trie = Trie::new(&Vec::from_iter(sequences.iter().map(Vec::as_slice))).unwrap();
        assert_eq!(KeyBlocks::new(&trie).slots, 2 * (256 + 99 * PANEL));
    }
}
