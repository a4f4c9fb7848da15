//! CSV and TSV as spreadsheets save them.
//!
//! The `csv` crate never reports a quoting error: a stray quote merges rows or loses characters in silence. So records
//! are split here, strictly.

use std::sync::Arc;

use serde_json::Value;

use super::decode::Text;
use super::{FileRows, lines};
use crate::layout::{is_layout_column, is_text_column, looks_like_messages};
use crate::row::Content;
use crate::{Error, Fault, Place, Result};

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// The header is looked for in this many records, within this many bytes.
const HEADER_RECORDS: usize = 20;
const HEADER_BYTES: usize = 1 << 16;

type Cells = Vec<Vec<u8>>;

pub(super) fn rows(mut text: Text, usual: u8, mapped: &[String], notes: &mut Vec<String>) -> Result<FileRows> {
    let head = text.read_ahead(HEADER_BYTES)?;
    let (separator, titles) = find_header(&text, &head, usual, mapped);
    let mut text = text.unread(head);
    for _ in 0..titles {
        next_record(&mut text, &[separator])?;
    }
    let Some((place, header)) = next_record(&mut text, &[separator])? else { return Ok(Box::new(std::iter::empty())) };
    if titles > 0 {
        notes.push(format!(
            "took line {} of {} for the header, and what is above it for a title",
            place.number, place.file
        ));
    }
    let header = header.map_err(|fault| Error::input(&place, fault))?;
    // A header typed as `a, b, c` shows that the space is the separator's, and not the text's.
    let is_spaced = header.len() > 1 && header[1..].iter().all(|name| name.starts_with(b" "));
    let (header, typed) = (column_names(header, &place)?, [separator, b' '][..1 + usize::from(is_spaced)].to_vec());

    Ok(lines::until_error(move || {
        let Some((place, cells)) = next_record(&mut text, &typed)? else { return Ok(None) };
        let content = match cells {
            Ok(cells) if cells.len() >= header.len() && cells[header.len()..].iter().all(Vec::is_empty) => {
                Content::Cells { header: header.clone(), cells }
            }
            Ok(cells) => Content::Broken(Fault::new(format!(
                "it has {} cells and the header has {}; text that holds {:?} or a line break needs quotes",
                cells.len(),
                header.len(),
                char::from(separator)
            ))),
            Err(fault) => Content::Broken(fault),
        };
        Ok(Some((place, content)))
    }))
}

/// A cell is a string, unless it is messages in JSON, which is how a CSV file holds them.
pub(crate) fn cell_value(column: &str, cell: &str) -> Value {
    let parsed = (cell.starts_with(['[', '{']) && !is_text_column(column)).then(|| serde_json::from_str(cell).ok());
    parsed.flatten().filter(looks_like_messages).unwrap_or_else(|| cell.into())
}

/// The separator, and how many records lie above the header.
///
/// The header is the first record that names a known column, or else the first with several cells.
fn find_header(text: &Text, head: &[u8], usual: u8, mapped: &[String]) -> (u8, usize) {
    let is_known = |cell: &&Vec<u8>| {
        let name = String::from_utf8_lossy(cell.trim_ascii());
        is_layout_column(&name) || mapped.iter().any(|mapped| mapped.eq_ignore_ascii_case(&name))
    };
    let candidates = SEPARATORS.into_iter().flat_map(|separator| {
        let mut sample = Text::in_memory(head.into(), text.reading.clone());
        let records = std::iter::from_fn(|| next_record(&mut sample, &[separator]).ok().flatten());
        let records: Vec<Cells> = records.take(HEADER_RECORDS).map(|(_, cells)| cells.unwrap_or_default()).collect();
        let filled = |cells: &Cells| cells.iter().filter(|cell| !cell.is_empty()).count();
        let mut found = Vec::new();
        for (index, cells) in records.iter().enumerate() {
            let (known, width) = (cells.iter().filter(is_known).count(), filled(cells));
            let is_steady = records[index..].iter().all(|other| other.len() == cells.len());
            // A data row may hold a word such as `text`, so what lies above a header must be narrower than it.
            let is_under_title = records[..index].iter().all(|above| filled(above) < width.max(2) || known > 1);
            if is_under_title && (known > 0 || is_steady && width > 1) {
                found.push(((known.min(2), -(index as isize), known, separator == usual, width), separator, index));
            }
        }
        found
    });
    candidates.max().map_or((usual, 0), |(_, separator, index)| (separator, index))
}

fn column_names(mut cells: Cells, place: &Place) -> Result<Arc<[String]>> {
    while cells.last().is_some_and(Vec::is_empty) {
        cells.pop();
    }
    let mut names = Vec::new();
    for (index, cell) in cells.iter().enumerate() {
        let name = str::from_utf8(cell).map_err(|_| Error::input(place, "the header is not valid UTF-8"))?.trim();
        if names.iter().any(|other| other == name) {
            return Err(Error::input(place, format!("the header names `{name}` twice")));
        }
        names.push(if name.is_empty() { format!("Unnamed: {index}") } else { name.to_owned() });
    }
    Ok(names.into())
}

/// The next record that has anything in it.
fn next_record(text: &mut Text, separator: &[u8]) -> Result<Option<(Place, Result<Cells, Fault>)>> {
    loop {
        let (place, mut raw) = (text.place(), Vec::new());
        let Some(ending) = lines::read_line(text, &place, &mut raw)? else { return Ok(None) };
        let cells = split(text, &place, raw, ending, separator)?;
        if !cells.as_ref().is_ok_and(|cells| cells.iter().all(|cell| cell.trim_ascii().is_empty())) {
            return Ok(Some((place, cells)));
        }
    }
}

/// Splits the record that opens with the line `raw`, and reads on while a quote is open.
fn split(
    text: &mut Text,
    place: &Place,
    mut raw: Vec<u8>,
    mut ending: usize,
    separator: &[u8],
) -> Result<Result<Cells, Fault>> {
    let (mut cells, mut at) = (Cells::new(), 0);
    loop {
        let mut cell = Vec::new();
        let spaces = raw[at..].iter().take_while(|&&byte| byte == b' ').count();
        if raw.get(at + spaces) == Some(&b'"') {
            at += spaces + 1;
            loop {
                let quote = memchr::memchr(b'"', &raw[at..]).map(|offset| at + offset);
                cell.extend_from_slice(&raw[at..quote.unwrap_or(raw.len())]);
                at = quote.map_or(raw.len(), |quote| quote + 1);
                match quote {
                    Some(_) if raw.get(at) != Some(&b'"') => break,
                    Some(_) => {
                        cell.push(b'"');
                        at += 1;
                    }
                    None => {
                        let unclosed = || Error::input(place, "a quote opens in this row and is never closed");
                        ending = lines::read_line(text, place, &mut raw)?.ok_or_else(unclosed)?;
                    }
                }
            }
        } else {
            let rest = &raw[at..raw.len() - ending];
            cell.extend_from_slice(&rest[..memchr::memchr(separator[0], rest).unwrap_or(rest.len())]);
            at += cell.len();
        }
        cells.push(cell);
        if at >= raw.len() - ending {
            return Ok(Ok(cells));
        }
        if raw[at] != separator[0] {
            let fault = Fault::new(format!(
                "text follows the closing quote of cell {}; a quote within a cell is written twice",
                cells.len()
            ));
            // Skipping a record of several lines could skip the good rows that a stray quote has swallowed.
            return if text.line > place.number + 1 { Err(Error::input(place, fault)) } else { Ok(Err(fault)) };
        }
        at += if raw[at..].starts_with(separator) { separator.len() } else { 1 };
    }
}
