//! Packed rows as a result's columns.

use arrow_array::types::{Int8Type, Int32Type};
use arrow_schema::{DataType, Schema};
use tokenmill_data::sink::{Column, Format, Table};
use tokenmill_text::pack::PackedRows;

use crate::account::Ledger;
use crate::output::Part;
use crate::output::arrays::{field, flat, nest};
use crate::{Count, Result};

pub(super) const COLUMNS: [&str; 4] = ["input_ids", "attention_mask", "labels", "seq_lengths"];

/// A table of some of [`COLUMNS`].
pub(crate) fn table(format: Format, columns: &[&str]) -> Table {
    let field = |name: &&str| field(name, if *name == "attention_mask" { DataType::Int8 } else { DataType::Int32 }, 1);
    Table { format, schema: Schema::new(columns.iter().map(field).collect::<Vec<_>>()).into(), folder_format: None }
}

pub(crate) fn part(table: &Table, length: usize, mut ledger: Ledger, mut rows: PackedRows) -> Result<Part> {
    let mut lengths = rows.seq_lengths.iter().map(|&length| length as usize);
    for &count in &rows.counts {
        let tokens: usize = lengths.by_ref().take(count).sum();
        *ledger.tally.fills.entry((100 * tokens / length) as u32).or_default() += 1;
    }
    ledger.tally.count(Count::PackedRows, rows.widths.len());
    ledger.tally.count(Count::Padding, rows.padding);
    // Rows differ in how many sequences they hold, so a tensor of `seq_lengths` is padded with zeros.
    if table.format.is_tensors() {
        let mut lengths = rows.seq_lengths.into_iter();
        let padded =
            |(&count, &width)| Vec::from_iter(lengths.by_ref().take(count).chain(std::iter::repeat(0)).take(width));
        rows.seq_lengths = rows.counts.iter().zip(&rows.widths).flat_map(padded).collect();
        rows.counts = rows.widths.clone();
    }
    let columns = [
        nest(flat::<Int32Type>(rows.ids), rows.widths.iter().copied()),
        nest(flat::<Int8Type>(rows.mask), rows.widths.iter().copied()),
        nest(flat::<Int32Type>(rows.labels), rows.widths.iter().copied()),
        nest(flat::<Int32Type>(rows.seq_lengths), rows.counts),
    ];
    let wanted = COLUMNS.iter().zip(columns).filter(|(name, _)| table.schema.field_with_name(name).is_ok());
    Part::new(table, ledger, rows.widths.len(), wanted.map(|(_, column)| Column::Typed(column)).collect())
}
