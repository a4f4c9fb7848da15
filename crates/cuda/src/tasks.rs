//! Cutting attention's queries into tasks, and dealing those out to the blocks of Hopper's kernel.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use bytemuck::{Pod, Zeroable};
use tokenmill_kernels::{Attention, Error, Nodes, Result};

/// What an item costs besides its tiles, and what a tile costs, in one unit.
const ITEM_COST: usize = 1;
const TILE_COST: usize = 3;

/// queries.cu's `struct Task`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Task {
    first: u32,
    count: u32,
    path_start: u32,
    length: u32,
}

/// hopper/attention.cu's `struct Item`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Item {
    task: Task,
    kv_head: u32,
    first_key: u32,
    last_key: u32,
    padding: u32,
}

/// Each row has `group` queries for a key head. A path's tasks stay together, so that they share its keys in the cache.
/// The longest path comes first, and its last queries.
pub(crate) fn cut(nodes: &Nodes, group: usize, task_queries: usize) -> Result<Vec<Task>> {
    if u32::try_from(nodes.count() * group).is_err() {
        return Err(Error::Device("the batch has too many queries for the GPU. Lower `--max-length`".into()));
    }
    let mut tasks = Vec::new();
    let mut path_start = 0;
    for (path, rows) in nodes.trie().paths().iter().zip(nodes.rows_by_path()) {
        let queries = rows.start * group..rows.end * group;
        let length = path.nodes().len() as u32;
        for first in queries.clone().step_by(task_queries) {
            let count = task_queries.min(queries.end - first) as u32;
            tasks.push(Task { first: first as u32, count, path_start, length });
        }
        path_start += length;
    }
    tasks.sort_by_key(|task| Reverse((task.length, task.first)));
    Ok(tasks)
}

/// All that decides which block takes which items.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Deal {
    pub group: usize,
    pub kv_heads: usize,
    pub task_queries: usize,
    pub tile_keys: usize,
    pub attention: Attention,
    pub most_blocks: usize,
}

impl Deal {
    /// Each block's items, of which it has at least one. The next item goes to the block that would be free first.
    pub fn items(self, nodes: &Nodes) -> Result<Vec<Vec<Item>>> {
        let tasks = cut(nodes, self.group, self.task_queries)?;
        let mut items = vec![Vec::new(); self.most_blocks.min(tasks.len() * self.kv_heads)];
        let mut loads = BinaryHeap::from_iter((0..items.len()).map(|block| Reverse((0, block))));
        for task in tasks {
            let position = |query: u32| nodes.positions()[query as usize / self.group] as usize;
            let seen = |query: u32| self.attention.seen(position(query), task.length as usize);
            let keys = seen(task.first).start / self.tile_keys * self.tile_keys..seen(task.first + task.count - 1).end;
            let (first_key, last_key) = (keys.start as u32, keys.end as u32 - 1);
            for kv_head in 0..self.kv_heads as u32 {
                let Reverse((load, block)) = &mut *loads.peek_mut().expect("where there are items, there are blocks");
                items[*block].push(Item { task, kv_head, first_key, last_key, padding: 0 });
                *load += ITEM_COST + TILE_COST * keys.len().div_ceil(self.tile_keys);
            }
        }
        Ok(items)
    }
}
