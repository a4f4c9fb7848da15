//! A trie as the attention kernel reads it.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use tokenmill_kernels::{Error, Nodes, Pooled, Result};

use crate::driver::{Address, Buffer};
use crate::memory::Memory;

/// The queries of one of attention's tasks, as attention.cu has them.
const TASK_QUERIES: usize = 64;

pub struct UploadedNodes {
    nodes: Nodes,
    pub(crate) positions: Pooled<Buffer>,
    /// Every path's nodes, end to end.
    pub(crate) path_nodes: Pooled<Buffer>,
    /// The tasks and their count for each size of group, which layers mostly share.
    tasks: RefCell<HashMap<usize, (Pooled<Buffer>, usize)>>,
}

impl AsRef<Nodes> for UploadedNodes {
    fn as_ref(&self) -> &Nodes {
        &self.nodes
    }
}

impl UploadedNodes {
    pub(crate) fn new(memory: &Memory, nodes: Nodes) -> Result<Self> {
        let path_nodes: Vec<u32> = nodes.trie().paths().iter().flat_map(|path| path.nodes()).copied().collect();
        Ok(Self {
            positions: memory.upload(nodes.positions())?,
            path_nodes: memory.upload(&path_nodes)?,
            tasks: RefCell::default(),
            nodes,
        })
    }

    /// Where attention's tasks are, and how many, if each row has `group` queries for a key head.
    pub(crate) fn tasks(&self, memory: &Memory, group: usize) -> Result<(Address, usize)> {
        let mut known = self.tasks.borrow_mut();
        let (buffer, count) = match known.entry(group) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let tasks = self.cut_into_tasks(group)?;
                entry.insert((memory.upload(&tasks)?, tasks.len()))
            }
        };
        Ok((buffer.at(0), *count))
    }

    /// Each is queries.cu's `struct Task`. The costliest come first.
    fn cut_into_tasks(&self, group: usize) -> Result<Vec<[u32; 4]>> {
        if u32::try_from(self.nodes.count() * group).is_err() {
            return Err(Error::Device("the batch has too many queries for the GPU. Lower `--max-length`".into()));
        }
        let mut tasks = Vec::new();
        let mut path_start = 0;
        for (path, rows) in self.nodes.trie().paths().iter().zip(self.nodes.rows_by_path()) {
            let queries = rows.start * group..rows.end * group;
            for first in queries.clone().step_by(TASK_QUERIES) {
                tasks.push(
                    [first, TASK_QUERIES.min(queries.end - first), path_start, path.nodes().len()]
                        .map(|number| number as u32),
                );
            }
            path_start += path.nodes().len();
        }
        tasks.sort_by_key(|&[first, ..]| Reverse(self.nodes.positions()[first as usize / group]));
        Ok(tasks)
    }
}
