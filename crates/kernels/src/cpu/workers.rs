//! Running an operation's tasks on all threads, each with memory of its own.

use std::sync::Mutex;

use super::balance::Balance;
use super::buffer::Buffer;
use super::tasks;
use crate::isa::Isa;

/// The rows in one task of an operation that goes row by row.
pub(super) const TASK_ROWS: usize = 32;

/// One thread's working memory.
pub(super) struct Scratch<A> {
    /// The left side of a product: normed rows, or attention's weights.
    pub operand: Buffer<A>,
    /// The first row of the block that `operand` holds, if any.
    pub operand_from: Option<usize>,
    /// Of those rows, if they were scaled.
    pub row_balances: Vec<Balance>,
    pub sums: Buffer<f32>,
    pub spare: Buffer<f32>,
}

pub(super) struct Workers<S, A> {
    pub isa: S,
    scratch: Vec<Mutex<Scratch<A>>>,
}

impl<S: Isa, A: Send> Workers<S, A> {
    pub fn new(isa: S) -> Self {
        Self { isa, scratch: Vec::new() }
    }

    /// Runs `task`, which must be inlined, for each index.
    #[inline(always)]
    pub fn run(&mut self, count: usize, task: impl Fn(usize, &mut Scratch<A>) + Sync) {
        self.scratch.resize_with(rayon::current_num_threads(), || {
            let scratch = Scratch {
                operand: Buffer::default(),
                operand_from: None,
                row_balances: Vec::new(),
                sums: Buffer::default(),
                spare: Buffer::default(),
            };
            Mutex::new(scratch)
        });
        for scratch in &mut self.scratch {
            scratch.get_mut().expect("no task panics").operand_from = None;
        }
        tasks::run_each(count, &|index| {
            let mut scratch = self.scratch[rayon::current_thread_index().unwrap_or(0)].lock().expect("no task panics");
            self.isa.enter(
                #[inline(always)]
                || task(index, &mut scratch),
            );
        });
    }
}
