//! A trie as the attention kernel reads it.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use tokenmill_kernels::{Error, Nodes, Path, Pooled, Result};

use crate::driver::{Address, Buffer};
use crate::memory::Memory;

pub struct UploadedNodes {
    nodes: Nodes,
    pub(crate) positions: Pooled<Buffer>,
    /// Those of all the trie's nodes, of which the rows may be only some.
    pub(crate) node_positions: Pooled<Buffer>,
    /// Every path's nodes, end to end.
    pub(crate) path_nodes: Pooled<Buffer>,
    /// For each size of group and of task, which layers mostly share.
    tasks: RefCell<HashMap<[usize; 2], Tasks>>,
}

struct Tasks {
    table: Pooled<Buffer>,
    count: usize,
}

impl AsRef<Nodes> for UploadedNodes {
    fn as_ref(&self) -> &Nodes {
        &self.nodes
    }
}

impl UploadedNodes {
    pub(crate) fn new(memory: &Memory, nodes: Nodes) -> Result<Self> {
        let path_nodes: Vec<u32> = nodes.trie().paths().iter().flat_map(|path| path.nodes()).copied().collect();
        let own_positions = |path: &Path| path.shared() as u32..path.nodes().len() as u32;
        let node_positions = Vec::from_iter(nodes.trie().paths().iter().flat_map(own_positions));
        Ok(Self {
            node_positions: memory.upload(&node_positions)?,
            positions: memory.upload(nodes.positions())?,
            path_nodes: memory.upload(&path_nodes)?,
            tasks: RefCell::default(),
            nodes,
        })
    }

    /// Where attention's tasks are, and how many, if each row has `group` queries for a key head.
    pub(crate) fn tasks(&self, memory: &Memory, group: usize, task_queries: usize) -> Result<(Address, usize)> {
        let mut known = self.tasks.borrow_mut();
        let Tasks { table, count } = match known.entry([group, task_queries]) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let tasks = self.cut_into_tasks(group, task_queries)?;
                entry.insert(Tasks { table: memory.upload(&tasks)?, count: tasks.len() })
            }
        };
        Ok((table.at(0), *count))
    }

    /// Each is queries.cu's `struct Task`. The costliest paths come first, and a path's tasks share its keys in the cache.
    fn cut_into_tasks(&self, group: usize, task_queries: usize) -> Result<Vec<[u32; 4]>> {
        if u32::try_from(self.nodes.count() * group).is_err() {
            return Err(Error::Device("the batch has too many queries for the GPU. Lower `--max-length`".into()));
        }
        let mut tasks = Vec::new();
        let mut path_start = 0;
        for (path, rows) in self.nodes.trie().paths().iter().zip(self.nodes.rows_by_path()) {
            let queries = rows.start * group..rows.end * group;
            for first in queries.clone().step_by(task_queries) {
                tasks.push(
                    [first, task_queries.min(queries.end - first), path_start, path.nodes().len()]
                        .map(|number| number as u32),
                );
            }
            path_start += path.nodes().len();
        }
        tasks.sort_by_key(|&[first, _, _, path_length]| Reverse((path_length, first)));
        Ok(tasks)
    }
}
