//! CSV and TSV as spreadsheets save them.

mod header;
mod records;

use std::sync::Arc;

use header::{HEADER_BYTES, Header, column_names, find_header};
use records::{Cells, Separator, next_record};
use tokenmill_record::{Fault, quoted};

use super::decode::Text;
use super::row::Content;
use super::{FileRows, lines};
use crate::{Error, Place, Result};

/// `usual` is the separator that the file's extension suggests, and `mapped` has the columns that the user has named.
pub(super) fn rows(mut text: Text, usual: u8, mapped: &[String], notes: &mut Vec<String>) -> Result<FileRows> {
    let head = text.read_ahead(HEADER_BYTES)?;
    let Header { mut separator, title_records } = find_header(&text, &head, usual, mapped);
    let mut text = text.unread(head);
    let mut title = Vec::new();
    for _ in 0..title_records {
        title.extend(next_record(&mut text, separator)?.and_then(|record| record.cells.ok()));
    }
    let Some(header) = next_record(&mut text, separator)? else { return Ok(Box::new(std::iter::empty())) };
    let place = header.place;
    let header = header.cells.map_err(|fault| Error::input(&place, fault))?;
    if title_records > 0 {
        notes.push(note_on_title(&title, &header, &place));
    }
    // A header typed as `a, b, c` shows that the space is the separator's, and not the text's.
    separator.takes_a_space = header.len() > 1 && header[1..].iter().all(|name| name.starts_with(b" "));
    let names = column_names(header.clone(), &place)?;

    Ok(lines::until_error(move || {
        let Some(record) = next_record(&mut text, separator)? else { return Ok(None) };
        let content = record.cells.and_then(|cells| {
            refuse_repeat(&header, &cells)?;
            row_content(&names, cells, separator)
        });
        Ok(Some((record.place, content.unwrap_or_else(Content::Broken))))
    }))
}

/// Full rows above the header may instead be the table's own, where a later row happens to spell known names.
fn note_on_title(title: &[Cells], header: &Cells, place: &Place) -> String {
    let note = format!("took line {} of {} for the header, and what is above it for a title", place.number, place.file);
    let is_full = |cells: &Cells| cells.len() == header.len() && cells.iter().all(|cell| !cell.is_empty());
    match title.first() {
        Some(first) if title.iter().all(is_full) => {
            let names = quoted(first.iter().map(|cell| format!("{:.40}", String::from_utf8_lossy(cell))));
            format!("{note}. If the header is {names}, rows were left out: name its columns with `--column`")
        }
        _ => note,
    }
}

/// A spreadsheet may save empty cells past the last column.
fn row_content(names: &Arc<[String]>, cells: Cells, separator: Separator) -> Result<Content, Fault> {
    let fits = cells.len() >= names.len() && cells[names.len()..].iter().all(Vec::is_empty);
    if !fits {
        return Err(Fault::new(format!(
            "it has {} cells and the header has {}; text that holds {:?} or a line break needs quotes",
            cells.len(),
            names.len(),
            char::from(separator.byte)
        )));
    }
    Ok(Content::Cells { header: names.clone(), cells })
}

/// A lone cell proves nothing, since a document may be the word `text`.
fn refuse_repeat(header: &Cells, cells: &Cells) -> Result<(), Fault> {
    // A later file's byte-order mark hides the quotes of its first cell.
    let is_first_name = || String::from_utf8_lossy(&cells[0]).trim_matches(['\u{feff}', '"']).as_bytes() == header[0];
    if header.len() > 1 && cells[1..] == header[1..] && is_first_name() {
        return Err(Fault::new("it repeats the header. If files were joined, name each of them instead"));
    }
    Ok(())
}
