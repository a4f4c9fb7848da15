//! Finding the separator and the header, which may have a title above it.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use super::records::{Cells, CsvRecord, Separator, next_record};
use crate::layout::is_layout_column;
use crate::source::decode::Text;
use crate::{Error, Place, Result};

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// The header is looked for in this many records, within this many bytes.
const HEADER_RECORDS: usize = 20;
pub(super) const HEADER_BYTES: usize = 1 << 16;

pub(super) struct Header {
    pub separator: Separator,
    /// How many records lie above it.
    pub title_records: usize,
}

struct Record {
    /// It has none if the separator cannot split it.
    cells: Cells,
    line: u64,
    /// Those that its quoted cells go on over.
    later_lines: Range<u64>,
}

/// A record that could be the header. The greatest is taken, so the fields are in the order of their weight.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    /// Two known names are proof enough. Among records that have as many, the earliest wins.
    known_names_up_to_two: usize,
    index: Reverse<usize>,
    known_names: usize,
    has_usual_separator: bool,
    filled_cells: usize,
    separator: u8,
}

/// The header is the first record that names a known column, or else the first with several cells.
pub(super) fn find_header(text: &Text, head: &[u8], usual: u8, mapped: &[String]) -> Header {
    let is_known = |cell: &&Vec<u8>| {
        let name = String::from_utf8_lossy(cell.trim_ascii());
        is_layout_column(&name) || mapped.iter().any(|mapped| mapped.eq_ignore_ascii_case(&name))
    };
    let count_known = |cells: &Cells| cells.iter().filter(is_known).count();
    let count_filled = |cells: &Cells| cells.iter().filter(|cell| !cell.is_empty()).count();
    let readings =
        SEPARATORS.map(|separator| first_records(Text::in_memory(head.into(), text.reading.clone()), separator));
    // A cell may hold a table of its own, such as one in Markdown.
    let is_within_a_cell = |line| readings.iter().flatten().any(|record| record.later_lines.contains(&line));

    let is_plain = |records: &Vec<Record>| is_table_from_the_top(records) && count_known(&records[0].cells) > 0;
    let plain_separator = readings.iter().position(is_plain).map(|position| SEPARATORS[position]);

    let mut candidates = Vec::new();
    for (separator, records) in SEPARATORS.into_iter().zip(&readings) {
        for (index, Record { cells, line, .. }) in records.iter().enumerate() {
            let known_names = count_known(cells);
            let filled_cells = count_filled(cells);
            let is_wide = filled_cells > 1 || index == 0 && has_unnamed_index(records);
            let starts_a_table = is_wide && records[index..].iter().all(|below| below.cells.len() == cells.len());
            // A data row may hold a word such as `text`, so what lies above a header must be narrower than it.
            let is_under_title = records[..index].iter().all(|above| count_filled(&above.cells) < filled_cells.max(2));
            // Under a first line that is a header itself, only plainer names show that line to be labels for people.
            let has_plainer_names = known_names == filled_cells || index == 1 && 2 * known_names > filled_cells;
            let is_data = index > 0 && plain_separator.is_some_and(|plain| plain != separator || !has_plainer_names);
            if is_data || is_within_a_cell(*line) {
                continue;
            }
            if known_names > 1 || is_under_title && (known_names == 1 || starts_a_table) {
                candidates.push(Candidate {
                    known_names_up_to_two: known_names.min(2),
                    index: Reverse(index),
                    known_names,
                    has_usual_separator: separator == usual,
                    filled_cells,
                    separator,
                });
            }
        }
    }
    match candidates.into_iter().max() {
        Some(Candidate { separator, index: Reverse(index), .. }) => {
            Header { separator: Separator::new(separator), title_records: index }
        }
        None => Header { separator: Separator::new(usual), title_records: 0 },
    }
}

/// Whether the first record names every column, though pandas' index has no name, and the others are as wide.
fn is_table_from_the_top(records: &[Record]) -> bool {
    let [Record { cells: header, .. }, second, later @ ..] = records else { return false };
    // The last may have been cut short, where the search ends.
    let whole = &later[..later.len().saturating_sub(1)];
    let names_all = header.len() > 1 && header[1..].iter().all(|name| !name.is_empty());
    names_all && std::iter::once(second).chain(whole).all(|record| record.cells.len() == header.len())
}

/// Whether the first column is pandas' index: no name, and numbers beneath.
fn has_unnamed_index(records: &[Record]) -> bool {
    let is_number = |cell: &Vec<u8>| !cell.is_empty() && cell.iter().all(u8::is_ascii_digit);
    let [header, rows @ ..] = records else { return false };
    header.cells.first().is_some_and(Vec::is_empty) && rows.iter().all(|row| row.cells.first().is_some_and(is_number))
}

fn first_records(mut text: Text, separator: u8) -> Vec<Record> {
    let mut records = Vec::new();
    while records.len() < HEADER_RECORDS
        && let Ok(Some(CsvRecord { place, cells })) = next_record(&mut text, Separator::new(separator))
    {
        let line = place.number;
        records.push(Record { cells: cells.unwrap_or_default(), line, later_lines: line + 1..text.line });
    }
    records
}

pub(super) fn column_names(mut cells: Cells, place: &Place) -> Result<Arc<[String]>> {
    while cells.last().is_some_and(Vec::is_empty) {
        cells.pop();
    }
    let mut names = Vec::new();
    let mut seen = HashSet::new();
    for (index, cell) in cells.iter().enumerate() {
        let name = str::from_utf8(cell).map_err(|_| Error::input(place, "the header is not valid UTF-8"))?.trim();
        let name = if name.is_empty() { format!("Unnamed: {index}") } else { name.to_owned() };
        if !seen.insert(name.clone()) {
            return Err(Error::input(place, format!("the header names `{name}` twice")));
        }
        names.push(name);
    }
    Ok(names.into())
}
