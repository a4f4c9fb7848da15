//! Packed rows as a result's columns.

use arrow_array::cast::AsArray;
use arrow_array::types::{Int8Type, Int32Type};
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{DataType, Schema};
use tokenmill_data::sink::{Column, Format, Table};
use tokenmill_text::pack::PackedRows;

use crate::account::Ledger;
use crate::output::Part;
use crate::output::arrays::{field, flat, nest};
use crate::{Count, Result};

pub(super) const SEQ_LENGTHS: &str = "seq_lengths";
pub(super) const COLUMNS: [&str; 4] = ["input_ids", "attention_mask", "labels", SEQ_LENGTHS];

/// A table of some of [`COLUMNS`].
pub(crate) fn table(format: Format, columns: &[&str]) -> Table {
    let field = |name: &&str| field(name, if *name == "attention_mask" { DataType::Int8 } else { DataType::Int32 }, 1);
    Table { format, schema: Schema::new(columns.iter().map(field).collect::<Vec<_>>()).into(), folder_format: None }
}

pub(crate) fn part(table: &Table, length: usize, mut ledger: Ledger, rows: PackedRows) -> Result<Part> {
    let mut lengths = rows.seq_lengths.iter().map(|&length| length as usize);
    for &count in &rows.counts {
        let tokens: usize = lengths.by_ref().take(count).sum();
        *ledger.tally.fills.entry((100 * tokens / length) as u32).or_default() += 1;
    }
    ledger.tally.count(Count::PackedRows, rows.widths.len());
    ledger.tally.count(Count::Padding, rows.padding);
    let mut all_lengths = rows.seq_lengths.into_iter();
    let seq_lengths = rows.counts.iter().map(|&count| Vec::from_iter(all_lengths.by_ref().take(count)));
    let columns = [
        nest(flat::<Int32Type>(rows.ids), rows.widths.iter().copied()),
        nest(flat::<Int8Type>(rows.mask), rows.widths.iter().copied()),
        nest(flat::<Int32Type>(rows.labels), rows.widths.iter().copied()),
        seq_lengths_column(table.format, seq_lengths.zip(rows.widths.iter().copied())),
    ];
    let wanted = COLUMNS.iter().zip(columns).filter(|(name, _)| table.schema.field_with_name(name).is_ok());
    Part::new(table, ledger, rows.widths.len(), wanted.map(|(_, column)| Column::Typed(column)).collect())
}

/// Packed rows that were read from one format, as another holds them. `None` if they are not of a packed row's types.
pub(crate) fn with_seq_lengths_for(format: Format, batch: &RecordBatch) -> Option<Vec<ArrayRef>> {
    let position = batch.schema().index_of(SEQ_LENGTHS).ok()?;
    let widths = batch.column_by_name("input_ids")?.as_list_opt::<i32>()?.offsets().lengths();
    let mut rows = Vec::new();
    for (stored, width) in batch.column(position).as_list_opt::<i32>()?.iter().zip(widths) {
        let mut lengths = stored?.as_primitive_opt::<Int32Type>()?.values().to_vec();
        lengths.retain(|&length| length > 0);
        rows.push((lengths, width));
    }
    let mut columns = batch.columns().to_vec();
    columns[position] = seq_lengths_column(format, rows.into_iter());
    Some(columns)
}

/// From each row's lengths and width. Rows differ in how many sequences they hold, so a tensor is padded with zeros.
fn seq_lengths_column(format: Format, rows: impl Iterator<Item = (Vec<i32>, usize)>) -> ArrayRef {
    let mut values = Vec::new();
    let mut counts = Vec::new();
    for (mut lengths, width) in rows {
        if format.is_tensors() {
            lengths.resize(width, 0);
        }
        counts.push(lengths.len());
        values.extend(lengths);
    }
    nest(flat::<Int32Type>(values), counts)
}
