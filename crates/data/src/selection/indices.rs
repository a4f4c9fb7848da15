//! The file that `--indices` names.

use std::path::Path;

use crate::{Error, Result};

const EXPECTED: &str = "`--indices` takes a text of row numbers, with no header";

/// Whole numbers, as a JSON array or apart by commas, spaces or lines. A negative one counts from the end.
pub(super) fn parse(path: &Path, bytes: &[u8], count: u64) -> Result<Vec<u64>> {
    let Ok(text) = str::from_utf8(bytes) else {
        return Err(Error::input(path.display(), format!("it is not UTF-8 text. {EXPECTED}")));
    };
    let text = text.trim_start_matches('\u{feff}');
    if has_two_columns(text) {
        let remedy = "In pandas, save it with `index=False, header=False`";
        return Err(Error::input(path.display(), format!("it is a table of two columns. {EXPECTED}. {remedy}")));
    }
    let mut indices = Vec::new();
    for (line, number) in text.lines().zip(1..) {
        for word in line.split(|c: char| c.is_whitespace() || "[],".contains(c)).filter(|word| !word.is_empty()) {
            let fault = |cause| Error::input(format!("{}, line {number}", path.display()), cause);
            let index = whole_number(word).ok_or_else(|| fault(format!("`{word}` is not a row index. {EXPECTED}")))?;
            let index = if index < 0 { count.checked_add_signed(index) } else { Some(index as u64) };
            let index = index.filter(|&index| index < count);
            indices.push(index.ok_or_else(|| fault(format!("{word} is out of range for {count} rows")))?);
        }
    }
    Ok(indices)
}

/// pandas saves a series so, with its index first.
fn has_two_columns(text: &str) -> bool {
    const SEPARATORS: [char; 2] = [',', '\t'];
    let is_two_cells = |line: &str| {
        line.split_once(SEPARATORS).is_some_and(|(_, last)| !last.is_empty() && !last.contains(SEPARATORS))
    };
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    !text.contains('[') && lines.clone().nth(1).is_some() && lines.clone().all(is_two_cells)
}

/// NumPy's `savetxt` writes 3 as `3.000000000000000000e+00`.
fn whole_number(word: &str) -> Option<i64> {
    word.parse().ok().or_else(|| word.parse().ok().filter(|float: &f64| float.fract() == 0.0).map(|float| float as i64))
}
