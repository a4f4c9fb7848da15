//! Dealing an operation's tasks to the threads of the current pool.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rayon::prelude::*;

/// The last thread ends at most one task after the others, so with this many each they are busy for 8/9 of the time.
const TASKS_PER_THREAD: usize = 8;
/// A thread with no task left waits this long for the others without sleeping. To wake a thread for the next operation
/// takes as long as a small task.
const LONGEST_WAIT: Duration = Duration::from_micros(500);

/// The fewest tasks that an operation should be cut into.
pub(super) fn wanted_tasks() -> usize {
    TASKS_PER_THREAD * rayon::current_num_threads()
}

/// Neighbouring tasks, which use the same rows. It has its cache lines to itself.
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: usize,
}

impl Share {
    fn take(&self) -> Option<usize> {
        // Reading first keeps idle threads from fighting over the line.
        if self.next.load(Relaxed) >= self.end {
            return None;
        }
        let index = self.next.fetch_add(1, Relaxed);
        (index < self.end).then_some(index)
    }
}

/// Runs `task` once for each index. A thread goes through its own share of them, and then helps with the others'.
pub(super) fn run_each(tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    let threads = rayon::current_num_threads().min(tasks);
    let start_of = |share: usize| share * tasks / threads;
    let share = |index| Share { next: start_of(index).into(), end: start_of(index + 1) };
    let shares = Vec::from_iter((0..threads).map(share));
    let busy_threads = AtomicUsize::new(0);
    (0..threads).into_par_iter().with_max_len(1).for_each(|own| {
        busy_threads.fetch_add(1, Relaxed);
        for share in shares[own..].iter().chain(&shares[..own]) {
            while let Some(index) = share.take() {
                task(index);
            }
        }
        busy_threads.fetch_sub(1, Relaxed);

        let idle_since = Instant::now();
        while busy_threads.load(Relaxed) > 0 && idle_since.elapsed() < LONGEST_WAIT {
            std::thread::yield_now();
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::with_threads;

    #[test]
    fn each_task_runs_once() {
        for threads in [1, 2, 3, 16] {
            for tasks in [0, 1, 2, 15, 17, 1000] {
                let runs = Vec::from_iter((0..tasks).map(|_| AtomicUsize::new(0)));
                with_threads(threads, || run_each(tasks, &|index| _ = runs[index].fetch_add(1, Relaxed)));
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1), "{tasks} tasks on {threads} threads");
            }
        }
    }

    #[test]
    #[should_panic(expected = "the last task")]
    fn a_panic_ends_the_operation() {
        with_threads(4, || run_each(100, &|index| assert!(index < 99, "the last task")));
    }
}
