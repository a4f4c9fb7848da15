//! Reading a stored result's rows, and tying them to their source.

use std::path::Path;

use serde_json::Value;
use tokenmill_data::{Fields, Selection, as_number};

use super::meta::Meta;
use crate::input::Input;
use crate::{Error, Result};

/// What a result may call its column of source rows.
pub(crate) const INDEX_COLUMNS: [&str; 2] = ["row", "sample_indices"];

pub(crate) fn row_index(fields: &Fields) -> Option<u64> {
    INDEX_COLUMNS.iter().find_map(|name| as_number(fields.get(*name)?)).map(|row| row as u64)
}

/// A number or a list of numbers, also where a CSV file has made it a string.
pub(crate) fn numbers(value: &Value) -> Option<Vec<f64>> {
    match value {
        Value::Array(items) => items.iter().map(as_number).collect(),
        Value::String(text) if text.starts_with('[') => serde_json::from_str(text).ok(),
        other => as_number(other).map(|number| vec![number]),
    }
}

/// One list of numbers or several, also where a CSV file has made them a string.
pub(crate) fn lists(value: Option<&Value>) -> Vec<Vec<f64>> {
    match value {
        Some(Value::String(text)) => lists(serde_json::from_str(text).ok().filter(Value::is_array).as_ref()),
        Some(Value::Array(items)) if items.first().is_some_and(Value::is_array) => {
            items.iter().filter_map(numbers).collect()
        }
        Some(list @ Value::Array(_)) => numbers(list).into_iter().collect(),
        _ => Vec::new(),
    }
}

/// A row's score or its responses' scores. Where each has one for every label, `label` picks among them.
pub(crate) fn scores(value: Option<&Value>, label: Option<usize>) -> Vec<f64> {
    match label {
        Some(label) => lists(value).iter().filter_map(|scores| scores.get(label).copied()).collect(),
        None => value.and_then(numbers).unwrap_or_default(),
    }
}

/// Fails unless the input's `rows` are, value for value, those that the result was made from.
pub(crate) fn check_origin(input: &Input, result: &Path, meta: &Meta, mut rows: Vec<u64>) -> Result<()> {
    let source = &input.dataset.source;
    rows.sort_unstable();
    let all_exist = match rows.last() {
        Some(&last) => last < source.count()?,
        None => false,
    };
    if all_exist {
        let unread = &meta.plan.unread_columns;
        let (digest, _) = input.digest(Selection::of_rows(rows).rows(source, unread), unread)?;
        if digest == meta.tally.kept_digest || meta.plan.has_mixed_digests {
            return Ok(());
        }
    }
    let origin = meta.plan.input.as_ref().map_or(String::new(), |input| input.data.join(", "));
    Err(Error::at(
        result,
        format!(
            "it came from another input than {}, or rows have changed since. It was made from {origin}",
            source.name
        ),
    ))
}
