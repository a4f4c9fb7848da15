//! Which rows a job takes, and in what order.

mod indices;
mod random;
mod reorder;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use arrow_schema::{DataType, Schema};
use reorder::Spool;
use serde_json::Value;
use tokenmill_record::{json, quoted};
use xxhash_rust::xxh3::xxh3_64;

use crate::source::declared::stored_value;
use crate::{Error, Fields, InputOptions, Result, Rows, Source, Unread, column, column_key, column_names};

/// Rows by their index in the source.
enum Picks {
    /// An end of `u64::MAX` is the source's own, not yet known.
    Range(Range<u64>),
    List(Vec<u64>),
}

impl Picks {
    /// How many there are, which may mean counting the source.
    fn count(&mut self, source: &Source) -> Result<u64> {
        match self {
            Self::List(rows) => Ok(rows.len() as u64),
            Self::Range(rows) => {
                let total = source.count()?;
                *rows = rows.start.min(total)..rows.end.min(total);
                Ok(rows.end - rows.start)
            }
        }
    }

    fn get(&self, position: u64) -> u64 {
        match self {
            Self::Range(rows) => rows.start + position,
            Self::List(rows) => rows[position as usize],
        }
    }

    fn gather(&self, positions: impl IntoIterator<Item = u64>) -> Self {
        Self::List(positions.into_iter().map(|position| self.get(position)).collect())
    }

    fn fingerprint(&self) -> u64 {
        match self {
            Self::Range(rows) => xxh3_64(bytemuck::cast_slice(&[rows.start, rows.end])),
            Self::List(rows) => xxh3_64(bytemuck::cast_slice(rows)),
        }
    }

    fn narrow(&mut self, part: Range<u64>) {
        match self {
            Self::Range(rows) => {
                let at = |position| rows.start.saturating_add(position).min(rows.end);
                *rows = at(part.start)..at(part.end);
            }
            Self::List(rows) => {
                rows.truncate(part.end as usize);
                rows.drain(..rows.len().min(part.start as usize));
            }
        }
    }
}

pub struct Selection {
    picks: Picks,
    /// What the user should know about it.
    pub notes: Vec<String>,
    /// A hash of the picks that a shard was cut from.
    pub unsharded_rows: Option<u64>,
    /// A hash of the file of indices, which may be a pipe and is read only once.
    pub indices_hash: Option<u64>,
    /// The picked rows, where their order is not the source's, and the columns that they lack.
    spool: Mutex<Option<(Arc<Spool>, Unread)>>,
}

impl Selection {
    /// `sample` is the source's first rows.
    pub fn new(source: &Source, options: &InputOptions, sample: &[Fields]) -> Result<Self> {
        let mut picks = match options.split.as_ref().map(|split| split.ranges(|| source.count())).transpose()? {
            None => Picks::Range(0..u64::MAX),
            Some(ranges) if ranges.len() == 1 => Picks::Range(ranges[0].clone()),
            Some(ranges) => Picks::List(ranges.into_iter().flatten().collect()),
        };
        if !options.filters.is_empty() {
            picks = Self::of_picks(picks).filter(source, &options.filters, sample)?;
        }
        let mut indices_hash = None;
        if let Some(path) = &options.indices {
            let count = picks.count(source)?;
            let bytes = std::fs::read(path).map_err(Error::io(path))?;
            indices_hash = Some(xxh3_64(&bytes));
            picks = picks.gather(indices::parse(path, &bytes, count)?);
        }
        let mut notes = Vec::new();
        if let Some(sample) = options.sample {
            let count = picks.count(source)?;
            if count < sample {
                notes.push(format!(
                    "`--sample {sample}` asks for more rows than the {count} that there are, so all are taken"
                ));
            }
            picks = picks.gather(random::torch_randperm(count, sample.min(count), options.seed));
        }
        if let Some(limit) = options.limit {
            picks.narrow(0..limit);
        }
        if options.shuffle {
            let count = picks.count(source)?;
            picks = picks.gather(random::numpy_permutation(count));
        }
        let mut unsharded_rows = None;
        if let Some(shard) = options.shard {
            if !shard.exists() {
                return Err(Error::Usage(format!(
                    "there is no shard {} of {}, counting from 1",
                    shard.index, shard.count
                )));
            }
            let count = picks.count(source)?;
            unsharded_rows = Some(picks.fingerprint());
            picks.narrow(shard.of(count));
        }
        Ok(Self { notes, unsharded_rows, indices_hash, ..Self::of_picks(picks) })
    }

    /// These rows of the source, in this order.
    pub fn of_rows(rows: Vec<u64>) -> Self {
        Self::of_picks(Picks::List(rows))
    }

    pub fn truncate(&mut self, rows: u64) {
        self.picks.narrow(0..rows);
    }

    fn of_picks(picks: Picks) -> Self {
        Self { picks, notes: Vec::new(), unsharded_rows: None, indices_hash: None, spool: Mutex::new(None) }
    }

    /// A row may have the `unread` columns all the same.
    pub fn rows<'a>(&'a self, source: &'a Source, unread: &Unread) -> Rows<'a> {
        match &self.picks {
            Picks::Range(rows) => Box::new(source.rows(rows.start, unread).take((rows.end - rows.start) as usize)),
            Picks::List(rows) if rows.is_sorted_by(|a, b| a < b) => source.listed(rows, unread),
            Picks::List(rows) => match self.spool(source, rows, unread) {
                Ok(spool) => Box::new(rows.iter().map(move |&row| spool.read(row))),
                Err(error) => Box::new([Err(error)].into_iter()),
            },
        }
    }

    fn spool(&self, source: &Source, rows: &[u64], unread: &Unread) -> Result<Arc<Spool>> {
        let mut last = self.spool.lock().expect("no reader has panicked");
        if let Some((spool, lacking)) = &*last
            && lacking.0.is_subset(&unread.0)
        {
            return Ok(spool.clone());
        }
        let mut ascending = rows.to_vec();
        ascending.sort_unstable();
        ascending.dedup();
        let spool = Arc::new(Spool::write(source.listed(&ascending, unread))?);
        *last = Some((spool.clone(), unread.clone()));
        Ok(spool)
    }

    /// The most rows that it can yield, where that is known.
    pub fn most_rows(&self) -> Option<u64> {
        match &self.picks {
            Picks::Range(rows) => (rows.end < u64::MAX).then(|| rows.end - rows.start),
            Picks::List(rows) => Some(rows.len() as u64),
        }
    }

    /// A row that cannot be parsed passes, so that the job reports it.
    fn filter(&self, source: &Source, filters: &[(String, String)], sample: &[Fields]) -> Result<Picks> {
        let names = column_names(sample);
        let is_filtered = |key: &String| filters.iter().any(|(name, _)| column_key([key].into_iter(), name).is_some());
        let unread = Unread(names.iter().copied().filter(|key| !is_filtered(key)).cloned().collect());
        // Each file has its own types and classes.
        let mut schema = None;
        let mut stored_filters = filters.to_vec();
        let has_csv = source.has_csv();
        let mut rows = Vec::new();
        let mut found = vec![Found::default(); filters.len()];
        for row in self.rows(source, &unread) {
            let row = row?;
            if row.schema().as_ref().map(Arc::as_ptr) != schema.as_ref().map(Arc::as_ptr) {
                schema = row.schema();
                stored_filters = as_stored(filters, schema.as_deref());
            }
            let mut passes = true;
            if let Ok(fields) = row.parse() {
                for ((name, wanted), found) in stored_filters.iter().zip(&mut found) {
                    let value = column(&fields, name);
                    let is_spelled = has_csv && value.and_then(Value::as_str).is_some_and(|cell| spells(cell, wanted));
                    let is_match = is_spelled || value.is_some_and(|value| holds(value, wanted));
                    found.column |= value.is_some();
                    found.value |= is_match;
                    passes &= is_match;
                }
            }
            if passes {
                rows.push(row.index);
            }
        }
        let cause = if let Some(at) = found.iter().position(|found| !found.column) {
            format!("`--where` names no column: `{}` is not among {}", filters[at].0, quoted(names))
        } else if let Some(at) = found.iter().position(|found| !found.value && rows.is_empty()) {
            let (name, wanted) = &filters[at];
            format!("the selection has no rows, since no row's `{name}` has the value `{wanted}`")
        } else {
            return Ok(Picks::List(rows));
        };
        Err(Error::input(&source.name, cause))
    }
}

/// What some row has of a filter.
#[derive(Clone, Default)]
struct Found {
    column: bool,
    value: bool,
}

/// The filters, with each value as its column would hold it.
fn as_stored(filters: &[(String, String)], schema: Option<&Schema>) -> Vec<(String, String)> {
    let mut filters = filters.to_vec();
    let Some(schema) = schema else { return filters };
    for (name, wanted) in &mut filters {
        let Some(key) = column_key(schema.fields().iter().map(|field| field.name()), name) else { continue };
        let holds_f32 = schema.field_with_name(key).is_ok_and(|field| *field.data_type() == DataType::Float32);
        match wanted.parse::<f32>() {
            Ok(nearest) if holds_f32 => *wanted = f64::from(nearest).to_string(),
            // In a `ClassLabel` column, a number is always an index.
            Err(_) if let Some(stored) = stored_value(schema, key, wanted) => {
                *wanted = stored.as_str().map_or_else(|| stored.to_string(), String::from);
            }
            _ => {}
        }
    }
    filters
}

/// Whether a CSV cell is the value as pandas writes it: `2.0` in a column that has a gap, or `True`.
fn spells(cell: &str, wanted: &str) -> bool {
    let is_switch = ["true", "false"].iter().any(|switch| wanted.eq_ignore_ascii_case(switch));
    cell.strip_suffix(".0") == Some(wanted) || is_switch && cell.eq_ignore_ascii_case(wanted)
}

fn holds(value: &Value, wanted: &str) -> bool {
    match value {
        // A CSV file holds a list as JSON.
        Value::String(text) if text != wanted && text.starts_with('[') => {
            json::parse(text).is_ok_and(|list| holds(&list, wanted))
        }
        Value::String(text) => text == wanted,
        Value::Array(items) => items.iter().any(|item| holds(item, wanted)),
        Value::Number(number) if number.is_f64() || wanted.contains('.') => wanted.parse().ok() == number.as_f64(),
        other => json::compact(other).eq_ignore_ascii_case(wanted),
    }
}
