//! What became of each row, and of a run of rows.

use tokenmill_record::Warnings;

use super::Cells;
use crate::DroppedRow;
use crate::account::Ledger;

/// What a chunk of rows has come to, as far as the progress bar cares.
pub(crate) trait Worked: Send {
    fn tokens(&self) -> u64 {
        0
    }
}

pub(crate) struct Outcome<T> {
    pub row: u64,
    pub digest: u64,
    pub warnings: Warnings,
    /// The values of the source columns that are carried along.
    pub kept: Cells,
    /// About how much memory those hold.
    pub kept_bytes: usize,
    pub result: Result<T, DroppedRow>,
}

impl DroppedRow {
    pub(crate) fn new(row: u64, reason: &str, detail: String) -> Self {
        Self { row, reason: reason.into(), detail }
    }
}

impl<T> Outcome<T> {
    /// Takes the row a step further, where it may yet be dropped for a reason.
    pub fn and_then<U>(self, step: impl FnOnce(T) -> Result<U, &'static str>) -> Outcome<U> {
        let Self { row, digest, warnings, kept, kept_bytes, result } = self;
        let dropped = |reason: &str| DroppedRow::new(row, reason, String::new());
        let result = result.and_then(|value| step(value).map_err(dropped));
        Outcome { row, digest, warnings, kept, kept_bytes, result }
    }
}

/// The rows that were not dropped, and the account of them all.
pub(crate) struct Chunk<T> {
    pub ledger: Ledger,
    pub rows: Vec<i64>,
    pub values: Vec<T>,
    pub kept: Vec<Cells>,
}

impl<T> FromIterator<Outcome<T>> for Chunk<T> {
    fn from_iter<I: IntoIterator<Item = Outcome<T>>>(outcomes: I) -> Self {
        let mut chunk = Self { ledger: Ledger::default(), rows: Vec::new(), values: Vec::new(), kept: Vec::new() };
        for Outcome { row, digest, warnings, kept, result, .. } in outcomes {
            let tally = &mut chunk.ledger.tally;
            tally.rows_read += 1;
            tally.digest = tally.digest.wrapping_add(digest);
            match result {
                Ok(value) => {
                    tally.kept_digest = tally.kept_digest.wrapping_add(digest);
                    for message in warnings.messages() {
                        *tally.warnings.entry(message.into()).or_default() += 1;
                        tally.first_warned.entry(message.into()).or_insert(row);
                    }
                    chunk.rows.push(row as i64);
                    chunk.values.push(value);
                    chunk.kept.push(kept);
                }
                Err(dropped) => {
                    *tally.dropped.entry(dropped.reason.clone()).or_default() += 1;
                    chunk.ledger.dropped.push(dropped);
                }
            }
        }
        chunk
    }
}

impl<T: Send> Worked for Chunk<T> {
    fn tokens(&self) -> u64 {
        self.ledger.tally.tokens()
    }
}

impl<T: Send> Worked for Vec<Outcome<T>> {}
