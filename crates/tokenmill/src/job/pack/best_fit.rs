//! Best fit over the whole input. It needs every length before it can place anything, so the tokens wait on the disk.

use tokenmill_data::sink::Table;
use tokenmill_text::pack::{PackedRows, Padding, Sequences, best_fit};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::table::part;
use crate::account::Ledger;
use crate::output::{Output, Part};
use crate::runtime::ordered;
use crate::{Context, Count, Error, Progress, Result};

const CHUNK_TOKENS: usize = 1 << 17;

pub(super) fn spool(output: &mut Output, seq_len: u32, mut ledger: Ledger, sequences: &Sequences) -> Result<()> {
    let pieces = sequences.iter().flat_map(|sequence| sequence.chunks(seq_len as usize));
    let lengths: Vec<u32> = pieces.map(|piece| piece.len() as u32).collect();
    ledger.tally.count(Count::Splits, lengths.len() - sequences.lengths.len());
    output.scratch("spooled-tokens").append(bytemuck::cast_slice(&sequences.tokens))?;
    output.scratch("spooled-lengths").append(bytemuck::cast_slice(&lengths))?;
    output.write(Part { ledger, rows: None })
}

pub(super) fn place(
    output: &mut Output,
    table: &Table,
    seq_len: u32,
    seed: u64,
    padding: Option<Padding>,
    context: &Context,
) -> Result<()> {
    let lengths = output.read_numbers::<u32>("spooled-lengths")?;
    let spool = output.read_scratch("spooled-tokens")?;
    let placement = best_fit(&lengths, seq_len);
    let mut starts = Vec::with_capacity(lengths.len());
    let mut end = 0;
    for &length in &lengths {
        starts.push(end);
        end += u64::from(length);
    }
    // The longest pieces open the first rows, which would be a curriculum that nobody asked for.
    let mut order: Vec<u32> = (0..placement.rows() as u32).collect();
    order.sort_by_cached_key(|row| xxh3_64_with_seed(&row.to_le_bytes(), seed));

    let fill = |chunk: &[u32]| {
        context.check_stop()?;
        let mut rows = PackedRows::with_capacity(chunk.len() * seq_len as usize);
        let mut tokens = Vec::new();
        for &row in chunk {
            for piece in placement.pieces_of(row as usize) {
                tokens.resize(lengths[piece] as usize, 0u32);
                let read =
                    tokenmill_os::read_exact_at(&spool, bytemuck::cast_slice_mut(&mut tokens), 4 * starts[piece]);
                read.map_err(|error| Error::Failed(format!("the spooled tokens cannot be read back: {error}")))?;
                rows.push(&tokens);
            }
            rows.close(padding);
        }
        part(table, seq_len as usize, Ledger::default(), rows)
    };
    let chunks = order[output.tally().result_rows as usize..].chunks(CHUNK_TOKENS.div_ceil(seq_len as usize));
    ordered::map(context.threads(), chunks, fill, |part| {
        let rows = output.tally().result_rows;
        context.report(Progress { stage: "packing", share: rows as f64 / order.len() as f64, rows, tokens: 0 });
        output.write(part)
    })
}
