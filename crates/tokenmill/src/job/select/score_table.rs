//! A result whose rows can be looked up by their source row.

use std::collections::BTreeSet;

use arrow_schema::SchemaRef;
use serde_json::Value;
use tokenmill_data::sink::{Format, first_row, first_schema, reread_rows};
use tokenmill_data::{self as data, Fields, InputOptions, Layout, Spill, SpillWriter, Unread, column_key, csv_value};
use tokenmill_record::quoted;
use xxhash_rust::xxh3::Xxh3;

use super::{Choice, Scores};
use crate::output::Meta;
use crate::output::stored::{INDEX_COLUMNS, row_index};
use crate::{Error, Result};

const NO_ROWS: &str = "it has no rows";
/// A `.pt` file has `_scores` after these.
const SUFFIXED_IN_TORCH_FILES: [&str; 2] = ["ches", "ln_ches"];

/// A result, as far as its first row and what lies beside it tell.
pub(super) struct ScoreFile<'a> {
    pub scores: &'a Scores,
    pub meta: Option<Meta>,
    pub columns: Vec<String>,
    /// `None` for a text format.
    pub schema: Option<SchemaRef>,
    /// Each is as good as a column.
    labels: Vec<Label>,
}

/// One entry along the last axis of a column.
struct Label {
    name: String,
    column: &'static str,
    index: usize,
}

pub(super) struct ScoreTable {
    /// Each source row, in rising order, with the number of its entry.
    rows: Vec<(u64, usize)>,
    values: Spill,
    pub fingerprint: u64,
    /// Of a row's values, as JSON.
    pub mean_bytes: usize,
}

impl<'a> ScoreFile<'a> {
    pub fn open(scores: &'a Scores) -> Result<Self> {
        let path = &scores.path;
        let meta = Meta::read(path)?;
        let format = Format::of(path)?;
        let schema = first_schema(path, format)?;
        let mut columns = match &meta {
            Some(meta) => meta.columns.clone(),
            None => first_row(path, format)?.ok_or_else(|| Error::at(path, NO_ROWS))?.keys().cloned().collect(),
        };
        columns.retain(|name| !INDEX_COLUMNS.contains(&name.as_str()));
        let mut labels = Vec::new();
        for (column, names) in meta.iter().flat_map(|meta| meta.plan.labelled_columns()) {
            labels.extend(names.iter().enumerate().map(|(index, name)| Label { name: name.clone(), column, index }));
        }
        labels.retain(|label| label.name != label.column);
        // `--keep` may have carried along the source's own answer under a label's name.
        columns.retain(|name| labels.iter().all(|label| label.name != *name));
        Ok(Self { scores, meta, columns, schema, labels })
    }

    /// How its source was read.
    pub fn input_options(&self) -> Option<&InputOptions> {
        self.meta.as_ref()?.plan.input.as_ref()
    }

    pub fn layout(&self) -> Option<Layout> {
        self.meta.as_ref()?.plan.layout
    }

    pub fn has_responses(&self) -> bool {
        self.layout().is_some_and(|layout| layout.has_responses())
    }

    /// Whether rows can go by it without a `--by`. Scores for several labels need one to be named.
    pub fn has_default_value(&self) -> bool {
        self.key(Choice::DEFAULT_COLUMN).is_some() && self.labels_of(Choice::DEFAULT_COLUMN).is_empty()
    }

    /// Without those that it has kept, which are the source's.
    pub fn own_columns(&self) -> impl Iterator<Item = &String> {
        self.columns.iter().filter(|name| !self.has_kept(name))
    }

    /// Whether it has the column from the source.
    pub fn has_kept(&self, name: &str) -> bool {
        self.meta.as_ref().is_some_and(|meta| meta.plan.has_kept(name)) && self.columns.iter().any(|own| own == name)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> + Clone {
        self.columns.iter().chain(self.labels.iter().map(|label| &label.name))
    }

    /// Its own spelling of a column or a label.
    pub fn key(&self, name: &str) -> Option<&String> {
        let is_suffixed = SUFFIXED_IN_TORCH_FILES.iter().any(|suffixed| suffixed.eq_ignore_ascii_case(name));
        column_key(self.names(), name).or_else(|| if is_suffixed { self.suffixed_key(name) } else { None })
    }

    pub fn suffixed_key(&self, name: &str) -> Option<&String> {
        column_key(self.names(), &format!("{name}_scores"))
    }

    pub fn labels_of(&self, column: &str) -> Vec<&String> {
        self.labels.iter().filter(|label| label.column == column).map(|label| &label.name).collect()
    }

    /// Sets aside the values of the `wanted` columns and labels. Of a row that is there twice, the first counts.
    pub fn read(&self, wanted: &BTreeSet<String>, mut values: SpillWriter) -> Result<ScoreTable> {
        let path = &self.scores.path;
        let format = Format::of(path)?;
        let has_responses = self.has_responses();
        let mut rows = Vec::new();
        let mut hash = Xxh3::new();
        let mut bytes = 0;
        let has_wanted_label = |name: &str| self.labels_of(name).into_iter().any(|label| wanted.contains(label));
        let unread = Unread::of(&self.columns, |name| wanted.contains(name) || has_wanted_label(name));
        reread_rows(path, format, &unread, |mut fields| {
            let no_index = || Error::at(path, format!("it has no column `row`. Found: {}", quoted(fields.keys())));
            let row = row_index(&fields).ok_or_else(no_index)?;
            if format == Format::Csv {
                fields.values_mut().for_each(|cell| *cell = csv_value(cell).unwrap_or_else(|| cell.take()));
            }
            for label in self.labels.iter().filter(|label| wanted.contains(&label.name)) {
                let responses = fields.get(label.column).and_then(Value::as_array).into_iter().flatten();
                let mut own = Value::from_iter(responses.map(|scores| scores[label.index].clone()));
                fields.insert(
                    label.name.clone(),
                    if has_responses { own } else { own.get_mut(0).map(Value::take).into() },
                );
            }
            fields.retain(|name, _| wanted.contains(name));
            let entry = serde_json::to_vec(&fields).expect("JSON serializes");
            hash.update(&entry);
            bytes += entry.len();
            rows.push((row, values.push(&entry)?));
            Ok::<_, Error>(())
        })?;
        rows.sort_unstable();
        let mean_bytes = bytes.checked_div(rows.len()).ok_or_else(|| Error::at(path, NO_ROWS))?;
        Ok(ScoreTable { rows, values: values.finish()?, fingerprint: hash.digest(), mean_bytes })
    }
}

impl ScoreTable {
    pub fn rows(&self) -> Vec<u64> {
        self.rows.iter().map(|&(row, _)| row).collect()
    }

    /// The rows that are there again with other values, in rising order.
    pub fn contradicted_rows(&self) -> data::Result<Vec<u64>> {
        let mut contradicted = Vec::new();
        for repeats in self.rows.chunk_by(|one, next| one.0 == next.0).filter(|repeats| repeats.len() > 1) {
            let (row, first_entry) = repeats[0];
            let first: Vec<u8> = self.values.read(first_entry)?;
            for &(_, entry) in &repeats[1..] {
                if self.values.read::<u8>(entry)? != first {
                    contradicted.push(row);
                    break;
                }
            }
        }
        Ok(contradicted)
    }

    pub fn last_row(&self) -> u64 {
        self.rows.last().expect("a result has rows").0
    }

    fn entry(&self, row: u64) -> Option<usize> {
        let &(found, entry) = self.rows.get(self.rows.partition_point(|&(own, _)| own < row))?;
        (found == row).then_some(entry)
    }

    pub fn has(&self, row: u64) -> bool {
        self.entry(row).is_some()
    }

    /// It is empty for a row that the result lacks.
    pub fn values(&self, row: u64) -> data::Result<Fields> {
        let Some(entry) = self.entry(row) else { return Ok(Fields::new()) };
        Ok(serde_json::from_slice(&self.values.read(entry)?).expect("it was written as JSON"))
    }
}
