//! Files with a row on each line.

use super::FileRows;
use super::decode::Text;
use super::row::Content;
use crate::{Place, Result};

/// A blank line is not a row.
pub(super) fn rows(mut text: Text, content: fn(Vec<u8>) -> Content) -> FileRows {
    until_error(move || {
        loop {
            let place = text.place();
            let mut line = Vec::new();
            let Some(ending) = read_line(&mut text, &place, &mut line)? else { return Ok(None) };
            line.truncate(line.len() - ending);
            if !line.trim_ascii().is_empty() {
                return Ok(Some((place, content(line))));
            }
        }
    })
}

/// Calls `next` until it has no more or has failed.
pub(super) fn until_error<T>(
    mut next: impl FnMut() -> Result<Option<T>> + Send + 'static,
) -> Box<dyn Iterator<Item = Result<T>> + Send> {
    let mut failed = false;
    Box::new(std::iter::from_fn(move || {
        let row = if failed { None } else { next().transpose() };
        failed = !matches!(row, Some(Ok(_)));
        row
    }))
}

/// Appends a line to the row that starts at `place`. Returns the length of its LF, CRLF or CR, or `None` at the end.
pub(super) fn read_line(text: &mut Text, place: &Place, row: &mut Vec<u8>) -> Result<Option<usize>> {
    let start = row.len();
    let limit = text.reading.max_row_bytes;
    loop {
        let buffer = text.peek()?;
        if buffer.is_empty() {
            return Ok((row.len() > start).then_some(0));
        }
        let end = memchr::memchr2(b'\n', b'\r', buffer);
        if row.len() + end.unwrap_or(buffer.len()) > limit {
            return Err(text.reading.too_long(place));
        }
        let taken = end.map_or(buffer.len(), |end| end + 1);
        row.extend_from_slice(&buffer[..taken]);
        text.consume(taken);
        if end.is_some() {
            text.line += 1;
            let is_pair = row.ends_with(b"\r") && text.peek()?.starts_with(b"\n");
            if is_pair {
                row.push(b'\n');
                text.consume(1);
            }
            return Ok(Some(1 + usize::from(is_pair)));
        }
    }
}
