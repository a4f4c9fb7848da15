//! Rows in memory, and telling one set of them from another.

use std::sync::Arc;

use arrow_array::RecordBatch;
use xxhash_rust::xxh3::xxh3_64;

use super::Unread;
use super::cells::row_fields;
use crate::fields::digest;

/// A table may be a mapped file of any size, so only about this many of its rows are hashed.
const SAMPLED_ROWS: usize = 64;

/// Rows that a program hands over in place of files.
#[derive(Clone)]
pub enum Memory {
    Table(Vec<RecordBatch>),
    JsonLines(Arc<[u8]>),
}

impl Memory {
    /// That of a table does not depend on how it is cut into batches.
    pub(super) fn fingerprint(&self, unread: &Unread) -> u64 {
        let batches = match self {
            Self::JsonLines(bytes) => return xxh3_64(bytes),
            Self::Table(batches) => batches,
        };
        let count: usize = batches.iter().map(RecordBatch::num_rows).sum();
        let step = count.div_ceil(SAMPLED_ROWS).max(1);
        let mut hash = count as u64;
        let mut first: usize = 0;
        for batch in batches {
            let batch = unread.leave_out_of(batch);
            let end = first + batch.num_rows();
            for row in (first.next_multiple_of(step)..end).step_by(step) {
                // A malformed row is reported when the job gets to it.
                let fields = row_fields(&batch, row - first).unwrap_or_default();
                hash = hash.wrapping_add(digest(row as u64, &fields));
            }
            first = end;
        }
        hash
    }
}
