//! The files beside a result: how it was made, and which rows it lacks.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use chrono::NaiveDateTime;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenmill_data::sink::{Format, Table};

use super::plan::Plan;
use super::sidecars::{DROPPED, META, beside};
use super::state::State;
use crate::account::Tally;
use crate::{DroppedRow, Error, Result, Summary};

const FORMAT_VERSION: u64 = 1;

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

    /// The time that its template was given. A merge renders nothing, and its shards have one date.
    pub fn rendered_at(&self) -> NaiveDateTime {
        let first_shard = self.plan.settings.merged.iter().flatten().next();
        first_shard.map_or(self.started, |&(started, _)| started)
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
