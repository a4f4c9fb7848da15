//! What Python's `json` writes and a [`Value`] cannot hold: `NaN`, `Infinity` and half a surrogate pair.

use std::borrow::Cow;
use std::collections::HashMap;

use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokenmill_record::Fault;
use tokenmill_record::json::{self, replace_not_finite};

use crate::Fields;

/// The key of an object that stands for a column with a lone surrogate. It is a fault only if the column is used.
const UNREADABLE: &str = "\0unreadable";

/// `NaN` becomes null, which is what pandas means by it, and so does `Infinity`.
pub(crate) fn as_nulls(text: &str) -> Cow<'_, str> {
    if mentions_not_finite(text.as_bytes()) { replace_not_finite(text, |_| "null".into()).into() } else { text.into() }
}

fn mentions_not_finite(text: &[u8]) -> bool {
    ["NaN", "Infinity"].iter().any(|word| memchr::memmem::find(text, word.as_bytes()).is_some())
}

/// A row that is not strictly JSON.
pub(crate) fn parse(row: &str) -> Option<Fields> {
    let column = |(name, text): (String, &str)| {
        let value = match json::parse(&as_nulls(text)) {
            Ok(value) => value,
            Err(error) if error.to_string().contains("hex escape") => json!({UNREADABLE: true}),
            Err(_) => return None,
        };
        Some((name, value))
    };
    column_texts(row)?.into_iter().map(column).collect()
}

pub(crate) fn refuse_unreadable(value: &Value) -> Result<(), Fault> {
    match value.get(UNREADABLE) {
        Some(_) => Err(Fault::new("it has half of a surrogate pair, such as a lone \\ud83d, which is not text")),
        None => Ok(()),
    }
}

/// Whether parsing may have changed a column's value. [`changed_columns`] has the last word, but is slow.
pub(crate) fn may_have_changed(value: &Value, row: &[u8]) -> bool {
    fn has_null(value: &Value) -> bool {
        value.is_null()
            || value.as_array().is_some_and(|items| items.iter().any(has_null))
            || value.as_object().is_some_and(|fields| fields.values().any(has_null))
    }
    refuse_unreadable(value).is_err() || has_null(value) && mentions_not_finite(row)
}

/// The text of each column that parsing changes.
pub(crate) fn changed_columns(row: &str) -> HashMap<String, &str> {
    let columns = column_texts(row).into_iter().flatten();
    columns.filter(|(_, text)| serde_json::from_str::<Value>(text).is_err()).collect()
}

/// Each column's name and its text in the row, in their order.
fn column_texts(row: &str) -> Option<Vec<(String, &str)>> {
    // With a stand-in of the same length, every value lies where it does in the row.
    let strict = replace_not_finite(row, |token| format!("{:<width$}", 0, width = token.len()));
    let values: HashMap<String, &RawValue> = serde_json::from_str(&strict).ok()?;
    let in_row = |value: &RawValue| {
        let start = value.get().as_ptr().addr() - strict.as_ptr().addr();
        let after = &strict[start + value.get().len()..];
        row[start..row.len() - after.trim_start_matches(' ').len()].trim_end()
    };
    let mut columns: Vec<_> = values.into_iter().map(|(name, value)| (name, in_row(value))).collect();
    columns.sort_by_key(|(_, text)| text.as_ptr());
    Some(columns)
}
