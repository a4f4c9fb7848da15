//! Reusing the memory of tensors, so that a forward pass allocates nothing once it has warmed up.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A buffer serves no request that is this many times smaller, or short lists would take the large buffers.
const SIZE_CLASS: usize = 4;

/// Free buffers with their sizes in bytes, smallest first.
pub struct Pool<B>(Arc<Mutex<Vec<(usize, B)>>>);

impl<B> Default for Pool<B> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<B> Clone for Pool<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B> Pool<B> {
    /// A buffer of at least `bytes`, whose contents are left over from earlier use. `allocate` is given a size.
    pub fn take<E>(&self, bytes: usize, allocate: impl FnOnce(usize) -> Result<B, E>) -> Result<Pooled<B>, E> {
        let entry = match self.take_free(bytes) {
            Some(entry) => entry,
            None => {
                // Batches vary in size, and the margin lets the next one fit too.
                let size = bytes.saturating_add(bytes / 8);
                (size, allocate(size)?)
            }
        };
        Ok(Pooled { entry: Some(entry), pool: self.clone() })
    }

    /// A buffer of just `bytes`. If none is free, all others are given up first, so the new one can take their place.
    pub(crate) fn take_exactly(&self, bytes: usize, allocate: impl FnOnce() -> B) -> Pooled<B> {
        let mut free = self.free();
        let found = free.binary_search_by_key(&bytes, |&(size, _)| size).map(|index| free.remove(index));
        if found.is_err() {
            free.clear();
        }
        drop(free);
        Pooled { entry: Some(found.unwrap_or_else(|_| (bytes, allocate()))), pool: self.clone() }
    }

    fn take_free(&self, bytes: usize) -> Option<(usize, B)> {
        let mut free = self.free();
        let smallest_fit = free.partition_point(|&(size, _)| size < bytes);
        if free.get(smallest_fit).is_some_and(|&(size, _)| size / SIZE_CLASS <= bytes) {
            return Some(free.remove(smallest_fit));
        }
        // The new buffer replaces one that has been outgrown, so the pool does not keep every size it has seen.
        if smallest_fit > 0 && free[smallest_fit - 1].0 >= bytes / SIZE_CLASS {
            free.remove(smallest_fit - 1);
        }
        None
    }

    pub fn free_bytes(&self) -> usize {
        self.free().iter().map(|(size, _)| size).sum()
    }

    /// Gives up the buffers that are not in use.
    pub fn clear(&self) {
        self.free().clear();
    }

    fn free(&self) -> MutexGuard<'_, Vec<(usize, B)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A buffer that returns to its pool when it is dropped.
pub struct Pooled<B> {
    entry: Option<(usize, B)>,
    pool: Pool<B>,
}

impl<B> Deref for Pooled<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.entry.as_ref().expect("it is held until the drop").1
    }
}

impl<B> DerefMut for Pooled<B> {
    fn deref_mut(&mut self) -> &mut B {
        &mut self.entry.as_mut().expect("it is held until the drop").1
    }
}

impl<B> Drop for Pooled<B> {
    fn drop(&mut self) {
        if let Some(entry) = self.entry.take() {
            let mut free = self.pool.free();
            let index = free.partition_point(|&(size, _)| size < entry.0);
            free.insert(index, entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exact_request_takes_its_own_size_or_empties_the_pool() {
        let pool = Pool::default();
        drop([pool.take_exactly(8, || "first"), pool.take_exactly(9, || "second")]);
        let reused = pool.take_exactly(8, || "third");
        assert_eq!((*reused, pool.free_bytes()), ("first", 9));
        let new = pool.take_exactly(8, || "fourth");
        assert_eq!((*new, pool.free_bytes()), ("fourth", 0));
    }

    #[test]
    fn growing_batches_leave_no_trail_and_repeated_ones_allocate_nothing() {
        let pool = Pool::default();
        let allocations_of_batch = |nodes: usize| {
            let mut count = 0;
            let mut take = |bytes| {
                let buffer = pool.take(bytes, |size| {
                    count += 1;
                    Ok::<_, ()>(size)
                });
                buffer.inspect(|size| assert!(**size >= bytes)).unwrap()
            };
            drop([4, 100, 100, 270].map(|node_bytes| take(nodes * node_bytes)));
            count
        };
        for nodes in (10..=4000).step_by(10) {
            allocations_of_batch(nodes);
        }
        assert!(pool.free_bytes() < 3 * 4000 * 474);
        assert_eq!(allocations_of_batch(4000) + allocations_of_batch(3500), 0);
    }
}
