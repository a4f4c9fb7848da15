//! The values whose quartiles a summary shows. Quartiles do not add up, so a merge reads the values from its shards.

use std::path::Path;

use tokenmill_data::Unread;
use tokenmill_data::sink::reread_rows;

use super::meta::Meta;
use super::stored::scores;
use crate::account::TOKEN_LENGTHS;
use crate::{Error, Result};

/// The measure of one label's scores is named by the label's index, since it is the name of a file.
pub(crate) fn measure_name(column: &str, label: Option<usize>) -> String {
    match label {
        Some(label) => format!("{column}.{label}"),
        None => column.into(),
    }
}

/// What the summary calls the measure of that name.
pub(super) fn measure_title(name: &str, labels: &[String]) -> String {
    let of_label = || {
        let (column, index) = name.split_once('.')?;
        Some(format!("{column}: {}", labels.get(index.parse::<usize>().ok()?)?))
    };
    of_label().unwrap_or_else(|| name.into())
}

/// Each measure of a stored result, by name, with its values.
pub(crate) fn read_measures(result: &Path, meta: &Meta) -> Result<Vec<(String, Vec<f64>)>> {
    let measured = measured_columns(meta);
    let mut measures =
        Vec::from_iter(measured.iter().map(|&(column, label)| (measure_name(column, label), Vec::new())));
    if measures.is_empty() {
        return Ok(measures);
    }
    let unread = Unread::of(&meta.columns, |name| measured.iter().any(|&(column, _)| column == name));
    reread_rows(result, meta.format, &unread, |fields| {
        for (&(column, label), (_, values)) in measured.iter().zip(&mut measures) {
            values.extend(scores(fields.get(column), label));
        }
        Ok::<_, Error>(())
    })?;
    Ok(measures)
}

/// The columns that the result's summary has quartiles of, whole or for a label.
fn measured_columns(meta: &Meta) -> Vec<(&str, Option<usize>)> {
    let labels = &meta.plan.model.labels;
    let mut measured = Vec::new();
    for column in meta.columns.iter().filter(|column| *column != TOKEN_LENGTHS) {
        for label in std::iter::once(None).chain((0..labels.len()).map(Some)) {
            if meta.summary.statistics.contains_key(&measure_title(&measure_name(column, label), labels)) {
                measured.push((column.as_str(), label));
            }
        }
    }
    measured
}
