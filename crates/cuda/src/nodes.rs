//! A trie as the attention kernel reads it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use tokenmill_kernels::{Nodes, Pooled, Result};

use crate::driver::{Address, Buffer};
use crate::memory::Memory;
use crate::tasks::{self, Deal};

/// The queries of a task, as attention.cu has them.
const TASK_QUERIES: usize = 64;

pub struct UploadedNodes {
    nodes: Nodes,
    pub(crate) positions: Pooled<Buffer>,
    /// Those of all the trie's nodes, of which the rows may be only some.
    pub(crate) node_positions: Pooled<Buffer>,
    /// Every path's nodes, end to end.
    pub(crate) path_nodes: Pooled<Buffer>,
    /// For each size of group. Layers mostly share these, and the schedules.
    tasks: RefCell<HashMap<usize, (Pooled<Buffer>, usize)>>,
    schedules: RefCell<Vec<(Deal, Arc<Schedule>)>>,
}

/// The items of the blocks of Hopper's attention, one block's after another's.
pub(crate) struct Schedule {
    pub items: Pooled<Buffer>,
    /// Where each block's start, and where the last one's end.
    pub starts: Pooled<Buffer>,
    pub blocks: usize,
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
            node_positions: memory.upload(nodes.trie().positions())?,
            positions: memory.upload(nodes.positions())?,
            path_nodes: memory.upload(&path_nodes)?,
            tasks: RefCell::default(),
            schedules: RefCell::default(),
            nodes,
        })
    }

    /// Where attention's tasks are, and how many, if each row has `group` queries for a key head.
    pub(crate) fn tasks(&self, memory: &Memory, group: usize) -> Result<(Address, usize)> {
        let mut known = self.tasks.borrow_mut();
        let (table, count) = match known.entry(group) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let tasks = tasks::cut(&self.nodes, group, TASK_QUERIES)?;
                entry.insert((memory.upload(&tasks)?, tasks.len()))
            }
        };
        Ok((table.at(0), *count))
    }

    pub(crate) fn schedule(&self, memory: &Memory, deal: Deal) -> Result<Arc<Schedule>> {
        let mut known = self.schedules.borrow_mut();
        if let Some((_, schedule)) = known.iter().find(|(other, _)| *other == deal) {
            return Ok(schedule.clone());
        }
        let items = deal.items(&self.nodes)?;
        let mut starts = vec![0];
        for own in &items {
            starts.push(starts[starts.len() - 1] + own.len() as u32);
        }
        let schedule = Arc::new(Schedule {
            items: memory.upload(&items.concat())?,
            starts: memory.upload(&starts)?,
            blocks: items.len(),
        });
        known.push((deal, schedule.clone()));
        Ok(schedule)
    }
}
