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

/// Up to [`KEY_BLOCK`] positions of one path.
#[derive(Clone)]
pub(super) struct Block {
    path: usize,
    positions: Range<usize>,
    /// The first of the slots that it takes in a head's panels. A slot has room for one key or one value.
    slot: usize,
}

impl Block {
    /// Its keys take this many slots, and its values as many after them.
    fn padded(&self) -> usize {
        self.positions.len().next_multiple_of(PANEL)
    }
}

/// A trie's paths, cut into blocks. Those that lie wholly in a shared prefix are stored once.
#[derive(Default)]
pub(super) struct KeyBlocks {
    distinct: Vec<Block>,
    /// Each path's blocks in order.
    pub of_path: Vec<Vec<Block>>,
    slots: usize,
}

impl KeyBlocks {
    pub fn new(trie: &Trie) -> Self {
        let mut plan = Self::default();
        for (index, path) in trie.paths().iter().enumerate() {
            let shared = path.shared() / KEY_BLOCK;
            let length = path.nodes().len();
            let mut blocks = plan.of_path.last().map_or(Vec::new(), |previous| previous[..shared].to_vec());
            for start in (shared * KEY_BLOCK..length).step_by(KEY_BLOCK) {
                let block = Block { path: index, positions: start..length.min(start + KEY_BLOCK), slot: plan.slots };
                plan.slots += 2 * block.padded();
                plan.distinct.push(block.clone());
                blocks.push(block);
            }
            plan.of_path.push(blocks);
        }
        plan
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
                // A head's blocks are neighbours in memory, where they are read and where they are written.
                let head = task / blocks.distinct.len();
                let block = &blocks.distinct[task % blocks.distinct.len()];
                let nodes = &trie.paths()[block.path].nodes()[block.positions.clone()];
                let size = block.padded() * width;
                // SAFETY: each block of each head has slots of its own, and is one task.
                let stored = unsafe { panels.part((head * slots + block.slot) * width / PANEL, 0, 2 * size) };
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
                pack_values(value_panels, &value_rows[..block.padded()], width);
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
    /// The panel of a block's keys from position `offset`, whose depth runs along the head.
    #[inline(always)]
    pub fn keys(&self, head: usize, block: &Block, offset: usize) -> &[A] {
        &self.values[(head * self.slots + block.slot + offset) * self.width..][..PANEL * self.width]
    }

    /// The panel of a block's values from column `left`, whose depth runs along `offsets`.
    #[inline(always)]
    pub fn values(&self, head: usize, block: &Block, left: usize, offsets: Range<usize>) -> &[A] {
        let start = (head * self.slots + block.slot + block.padded()) * self.width + left * block.padded();
        &self.values[start + offsets.start * PANEL..start + offsets.end * PANEL]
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
