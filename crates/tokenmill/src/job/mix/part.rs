//! Writing a mix, or the part of it that is held out.

use super::pool::Pool;
use crate::account::{Ledger, Tally};
use crate::input::Chunk;
use crate::output::{Complete, Destination, Part, Plan, ResultTable};
use crate::runtime::ordered;
use crate::{Context, DroppedRow, Progress, Result};

const CHUNK_ROWS: usize = 128;
const CHUNK_BYTES: usize = 4 << 20;
const LISTED_ROWS: usize = 4096;

pub(super) struct MixWriter<'a> {
    pub pool: &'a Pool,
    pub table: &'a ResultTable,
    pub context: &'a Context,
}

impl MixWriter<'_> {
    /// `account` is of the source rows that are in `drawn`, and `dropped` are all the others.
    pub fn write(
        &self,
        destination: Destination,
        plan: Plan,
        drawn: &[usize],
        account: Tally,
        dropped: impl Iterator<Item = DroppedRow>,
    ) -> Result<Complete> {
        self.table.begin(destination, plan, None)?.complete(|output| {
            let used = account.rows_read;
            if output.tally().rows_read == 0 {
                output.write(Part { ledger: Ledger { tally: account, ..Ledger::default() }, rows: None })?;
            }
            let mut dropped = dropped.skip((output.tally().rows_read - used) as usize).peekable();
            while dropped.peek().is_some() {
                let mut ledger = Ledger { dropped: dropped.by_ref().take(LISTED_ROWS).collect(), ..Ledger::default() };
                for row in &ledger.dropped {
                    ledger.tally.rows_read += 1;
                    *ledger.tally.dropped.entry(row.reason.clone()).or_default() += 1;
                }
                output.write(Part { ledger, rows: None })?;
            }
            let chunks = self.chunks(&drawn[output.tally().result_rows as usize..]);
            ordered::map(
                self.context.threads(),
                chunks,
                |chunk| self.part(chunk),
                |part| {
                    let rows = output.tally().result_rows;
                    self.context.report(Progress {
                        stage: "mixing",
                        share: rows as f64 / drawn.len() as f64,
                        rows,
                        tokens: 0,
                    });
                    output.write(part)
                },
            )
        })
    }

    fn chunks<'a>(&self, mut drawn: &'a [usize]) -> impl Iterator<Item = &'a [usize]> {
        std::iter::from_fn(move || {
            let mut rows = 0;
            let mut bytes = 0;
            while rows < CHUNK_ROWS.min(drawn.len()) && bytes < CHUNK_BYTES {
                bytes += self.pool.bytes(drawn[rows]);
                rows += 1;
            }
            if rows == 0 { None } else { drawn.split_off(..rows) }
        })
    }

    fn part(&self, drawn: &[usize]) -> Result<Part> {
        self.context.check_stop()?;
        let rows = drawn.iter().map(|&number| self.pool.candidates[number].row as i64).collect();
        let (values, kept) = self.pool.read(drawn)?;
        self.table.converted_part(Chunk { ledger: Ledger::default(), rows, values, kept })
    }
}
