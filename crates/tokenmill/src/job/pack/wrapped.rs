//! Sequences end to end. Where a row ends depends on all before it, so rows are cut in order and encoded side by side.

use tokenmill_data::sink::Table;
use tokenmill_text::pack::{PackedRows, Padding, Sequences, wrap};

use super::Unplaced;
use super::table::part;
use crate::account::Ledger;
use crate::output::Output;
use crate::runtime::ordered::{self, Feed};
use crate::{Count, Result};

/// What a chunk does to the tokens that have not yet filled a row. A checkpoint needs them as of the last chunk written.
enum Carried {
    More(Sequences),
    Only(Sequences),
}

/// `tokenize` hands over the chunks, in order.
pub(super) fn place(
    output: &mut Output,
    table: &Table,
    length: usize,
    padding: Option<Padding>,
    threads: usize,
    tokenize: impl FnOnce(Feed<Unplaced>) -> Result<()> + Send,
) -> Result<()> {
    let mut carry = output.carry().clone();
    let mut cut = |Unplaced { mut ledger, sequences }| {
        let (rows, splits) = wrap(&mut carry, &sequences, length);
        ledger.tally.count(Count::Splits, splits as usize);
        let carried = if rows.widths.is_empty() { Carried::More(sequences) } else { Carried::Only(carry.clone()) };
        (ledger, rows, carried)
    };
    let encode = |(ledger, rows, carried)| Ok((part(table, length, ledger, rows)?, carried));
    let mut write = |(part, carried)| {
        match carried {
            Carried::More(sequences) => output.carry().extend(&sequences),
            Carried::Only(sequences) => *output.carry() = sequences,
        }
        output.write(part)
    };
    if table.format.is_text() {
        ordered::map_fed(threads, |feed| tokenize(&mut |chunk| feed(cut(chunk))), encode, write)?;
    } else {
        // These formats take the columns as they are, so a second stage would only move rows to another core.
        tokenize(&mut |chunk| write(encode(cut(chunk))?))?;
    }
    let last = last_row(std::mem::take(output.carry()), PackedRows::default(), padding);
    output.write(part(table, length, Ledger::default(), last)?)
}

/// Adds what is left of a wrapped stream to `rows`.
pub(crate) fn last_row(carry: Sequences, mut rows: PackedRows, padding: Option<Padding>) -> PackedRows {
    if !carry.tokens.is_empty() {
        for sequence in carry.iter() {
            rows.push(sequence);
        }
        rows.close(padding);
    }
    rows
}
