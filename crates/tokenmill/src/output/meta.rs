//! The files beside a result: how it was made, and which rows it lacks.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use chrono::NaiveDateTime;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokenmill_data::sink::{Format, Table};
use tokenmill_data::{InputOptions, Layout, Shard};

use super::beside;
use super::state::State;
use crate::input::Input;
use crate::tally::Tally;
use crate::{Count, DroppedRow, Error, Result, Summary};

pub(crate) const META: &str = "meta.json";
pub(crate) const DROPPED: &str = "dropped.csv";
const FORMAT_VERSION: u64 = 1;

/// A job, as far as it is known before its first row.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub command: String,
    pub input: Option<InputOptions>,
    pub input_commit: Option<String>,
    pub layout: Option<Layout>,
    /// Names and revisions, for people.
    pub model: Map<String, Value>,
    /// All that decides the result's values, apart from the shard. Work is resumed and merged only where these agree.
    pub settings: Map<String, Value>,
    #[serde(skip)]
    pub notes: Vec<String>,
    /// Files that the job reads, which its result must not replace.
    #[serde(skip)]
    pub reads: Vec<PathBuf>,
}

impl Plan {
    pub fn new(command: &str, options: impl Serialize, input: &Input) -> Result<Self> {
        let (source, mut named) = (&input.dataset.source, input.options.clone());
        // So that `report` finds the input from any folder.
        let absolute =
            |name: &String| std::path::absolute(name).map_or(name.clone(), |path| path.display().to_string());
        if source.local_paths().next().is_some() {
            named.data =
                named.data.iter().map(|name| if name == "-" { name.clone() } else { absolute(name) }).collect();
        }
        Ok(Self {
            command: command.into(),
            input: Some(named),
            input_commit: source.commit().map(String::from),
            layout: input.layout,
            model: Map::new(),
            settings: [("command", json!(command)), ("input", input.settings()?), ("options", json!(options))]
                .map(|(name, value)| (name.into(), value))
                .into_iter()
                .collect(),
            notes: input.notes.clone(),
            reads: source.local_paths().chain(input.options.indices.clone()).collect(),
        })
    }

    pub fn shard(&self) -> Option<Shard> {
        self.input.as_ref()?.shard
    }

    pub fn set(&mut self, name: &str, value: impl Serialize) {
        self.settings.insert(name.into(), json!(value));
    }

    pub fn summary(&self, tally: &Tally, output: Option<PathBuf>) -> Summary {
        let mut summary =
            Summary { output, layout: self.layout, notes: self.notes.clone(), ..Summary::new(&self.command, tally) };
        summary.dtype = self.settings.get("dtype").and_then(Value::as_str).map(String::from);
        let capacity = self.settings.get("seq_len").and_then(Value::as_f64).zip(tally.counts.get(&Count::PackedRows));
        summary.fill = capacity
            .filter(|(_, rows)| **rows > 0)
            .map(|(length, &rows)| tally.tokens() as f64 / (length * rows as f64));
        if summary.rows_written == 0 {
            summary.notes.push("every row was dropped, so the result is empty".into());
        }
        summary
    }
}

/// The names of the settings that differ.
pub(crate) fn differences(ours: &Map<String, Value>, theirs: &Map<String, Value>) -> Vec<String> {
    let names = ours.keys().chain(theirs.keys().filter(|name| !ours.contains_key(*name)));
    let of_name = |name: &String| match (ours.get(name), theirs.get(name)) {
        (Some(Value::Object(ours)), Some(Value::Object(theirs))) => differences(ours, theirs),
        (ours, theirs) => Vec::from_iter((ours != theirs).then(|| name.replace('_', "-"))),
    };
    names.flat_map(of_name).collect()
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Meta {
    format_version: u64,
    pub tokenmill_version: String,
    #[serde(flatten)]
    pub plan: Plan,
    pub started: NaiveDateTime,
    pub format: Format,
    pub columns: Vec<String>,
    pub summary: Summary,
    pub tally: Tally,
}

impl Meta {
    pub(super) fn new(plan: &Plan, state: &State, table: &Table, summary: Summary) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            tokenmill_version: env!("CARGO_PKG_VERSION").into(),
            plan: plan.clone(),
            started: state.started,
            format: table.format,
            columns: table.schema.fields().iter().map(|field| field.name().clone()).collect(),
            summary,
            tally: state.tally.clone(),
        }
    }

    /// `None` where nothing lies beside the result.
    pub fn read(result: &Path) -> Result<Option<Self>> {
        std::fs::metadata(result).map_err(Error::io(result))?;
        let path = beside(result, META);
        if !path.exists() {
            return Ok(None);
        }
        let damaged = |error| Error::at(&path, format!("it is damaged: {error}"));
        let json: Value = serde_json::from_slice(&std::fs::read(&path).map_err(Error::io(&path))?).map_err(damaged)?;
        if json["format_version"].as_u64() > Some(FORMAT_VERSION) {
            return Err(Error::at(
                &path,
                format!("tokenmill {} wrote it, and this one is too old to read it", json["tokenmill_version"]),
            ));
        }
        serde_json::from_value(json).map_err(damaged)
    }
}

pub(crate) fn read_dropped(result: &Path) -> Result<impl Iterator<Item = Result<DroppedRow>> + use<>> {
    let path = beside(result, DROPPED);
    Ok(dropped_rows(File::open(&path).map_err(Error::io(&path))?, &path))
}

pub(super) fn dropped_rows<R: Read>(file: R, path: &Path) -> impl Iterator<Item = Result<DroppedRow>> + use<R> {
    let path = path.to_owned();
    csv::Reader::from_reader(file).into_deserialize().map(move |row| row.map_err(|error| Error::at(&path, error)))
}
