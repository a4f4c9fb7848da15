//! One layer's keys and values, gathered along each path of the trie into the panels that attention multiplies by.

use std::ops::Range;

use super::buffer::Table;
use super::matrix::set_columns;
use super::workers::Workers;
use crate::isa::{Element, Isa, PANEL};
use crate::{Geometry, Path};

/// Blocks start at multiples of this position on every path, so a query's sums never depend on where paths branch.
pub(super) const KEY_BLOCK: usize = 256;

/// Up to [`KEY_BLOCK`] positions of one path.
#[derive(Clone)]
pub(super) struct Block {
    path: usize,
    positions: Range<usize>,
    /// The first of the rows that it takes in a head's storage: twice its positions, padded to whole panels.
    slot: usize,
}

impl Block {
    fn padded(&self) -> usize {
        self.positions.len().next_multiple_of(PANEL)
    }
}

pub(super) struct KeyStore<A> {
    kv_heads: usize,
    width: usize,
    blocks: Vec<Block>,
    /// Each path's blocks in order. Those that lie wholly in a shared prefix are stored once.
    pub path_blocks: Vec<Vec<Block>>,
    slots: usize,
    /// Rows of [`PANEL`] values.
    panels: Table<A>,
    zeros: Table<A>,
}

impl<A: Element> KeyStore<A> {
    pub fn new(geometry: Geometry) -> Self {
        let width = geometry.head_dim.next_multiple_of(PANEL);
        let (panels, mut zeros) = (Table::new(PANEL), Table::new(width));
        zeros.resize(1);
        Self {
            kv_heads: geometry.kv_heads,
            width,
            blocks: Vec::new(),
            path_blocks: Vec::new(),
            slots: 0,
            panels,
            zeros,
        }
    }

    pub fn plan(&mut self, paths: &[Path]) {
        (self.blocks, self.path_blocks, self.slots) = (Vec::new(), Vec::new(), 0);
        for (index, path) in paths.iter().enumerate() {
            let shared = path.shared / KEY_BLOCK;
            let mut blocks = self.path_blocks.last().map_or(Vec::new(), |before| before[..shared].to_vec());
            for start in (shared * KEY_BLOCK..path.nodes.len()).step_by(KEY_BLOCK) {
                let block =
                    Block { path: index, positions: start..path.nodes.len().min(start + KEY_BLOCK), slot: self.slots };
                self.slots += 2 * block.padded();
                self.blocks.push(block.clone());
                blocks.push(block);
            }
            self.path_blocks.push(blocks);
        }
        self.panels.resize(self.kv_heads * self.slots * self.width / PANEL);
    }

    /// Packs the rows of `projected`, each of which holds a node's key heads and then its value heads.
    pub fn gather<S: Isa>(&mut self, workers: &mut Workers<S, A>, paths: &[Path], projected: &Table<A>) {
        let Self { kv_heads, width, slots, ref blocks, ref zeros, .. } = *self;
        let panels = self.panels.shared();
        workers.run(
            blocks.len() * kv_heads,
            #[inline(always)]
            |task, _| {
                let (block, head) = (&blocks[task / kv_heads], task % kv_heads);
                let (nodes, padded) = (&paths[block.path].nodes[block.positions.clone()], block.padded());
                let head_of = |position: usize, head: usize| match nodes.get(position) {
                    Some(&node) => &projected.row(node as usize)[head * width..][..width],
                    None => &zeros.row(0)[..width],
                };
                // SAFETY: each block of each head has slots of its own, and is one task.
                let stored = unsafe { panels.part((head * slots + block.slot) * width / PANEL, 0, 2 * padded * width) };
                let (keys, values) = stored.split_at_mut(padded * width);

                for (index, panel) in keys.chunks_exact_mut(PANEL * width).enumerate() {
                    let columns: [&[A]; PANEL] = std::array::from_fn(|column| head_of(index * PANEL + column, head));
                    set_columns(panel, 0, PANEL, |column| columns[column]);
                }
                for position in (0..padded).step_by(A::PER_WORD) {
                    let rows =
                        [position, position + A::PER_WORD - 1].map(|position| head_of(position, kv_heads + head));
                    for left in (0..width).step_by(PANEL) {
                        let words = &mut values[left * padded + position * PANEL..][..PANEL * A::PER_WORD];
                        interleave(words, &rows[0][left..][..PANEL], &rows[1][left..][..PANEL]);
                    }
                }
            },
        );
    }

    /// The panel of a block's keys from position `offset`, whose depth runs along the head.
    #[inline(always)]
    pub fn keys(&self, head: usize, block: &Block, offset: usize) -> &[A] {
        &self.panels.values[(head * self.slots + block.slot + offset) * self.width..][..PANEL * self.width]
    }

    /// The panel of a block's values from column `left`, whose depth runs along `offsets`.
    #[inline(always)]
    pub fn values(&self, head: usize, block: &Block, left: usize, offsets: Range<usize>) -> &[A] {
        let start = (head * self.slots + block.slot + block.padded()) * self.width + left * block.padded();
        &self.panels.values[start + offsets.start * PANEL..start + offsets.end * PANEL]
    }
}

/// Fills a panel's row of words from two neighbouring rows, or from the first alone where a word is one value.
#[inline(always)]
fn interleave<A: Element>(words: &mut [A], even: &[A], odd: &[A]) {
    if A::PER_WORD == 1 {
        return words.copy_from_slice(even);
    }
    let (even, odd) = (bytemuck::cast_slice::<A, u16>(even), bytemuck::cast_slice::<A, u16>(odd));
    for (word, (&even, &odd)) in bytemuck::cast_slice_mut::<A, u32>(words).iter_mut().zip(even.iter().zip(odd)) {
        *word = u32::from(even) | u32::from(odd) << 16;
    }
}
