//! Columns whose names and types only the data can tell: those that `--keep` carries, and those of `convert`.

use std::collections::HashMap;

use arrow_schema::{Field, Schema};
use serde::Serialize;
use serde_json::Value;
use tokenmill_data::sink::Shape;
use tokenmill_data::{self as data, Fields, InputOptions, Rejection, Selection, column_key, quoted};

use super::{Input, Outcome, Pass, Worked};
use crate::Result;

const MAX_COLUMNS: usize = 4096;

#[derive(Clone, Debug, Default, clap::Args, Serialize)]
#[command(next_help_heading = "Output")]
pub struct KeepOptions {
    /// Source columns to carry along, or `all`
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    pub keep: Vec<String>,
}

#[derive(Default)]
pub(crate) struct JsonColumns {
    columns: Vec<(String, Shape)>,
    positions: HashMap<String, usize>,
}

impl Worked for JsonColumns {}

impl JsonColumns {
    /// Finds the columns of what `convert` makes of each row. It reads every shard's rows, so that shards can be merged.
    pub fn survey(input: &Input, convert: impl Fn(Fields) -> Result<Fields, Rejection> + Sync) -> Result<Self> {
        let (source, options) = (&input.dataset.source, InputOptions { shard: None, ..input.options.clone() });
        let unsharded = input.options.shard.map(|_| Selection::new(source, &options)).transpose()?;
        let rows = unsharded.as_ref().unwrap_or(&input.dataset.selection).rows(source);
        let of_chunk = |outcomes: Vec<Outcome<Fields>>| {
            let mut columns = Self::default();
            for (name, value) in outcomes.into_iter().filter_map(|outcome| outcome.result.ok()).flatten() {
                columns.join(name, Shape::of(&value));
            }
            Ok(columns)
        };
        let mut all = Self::default();
        let join = |more: Self| {
            more.columns.into_iter().for_each(|(name, shape)| all.join(name, shape));
            let refusal = || data::Error::input(&source.name, format!("it is over the limit of {MAX_COLUMNS} columns"));
            Ok((all.columns.len() <= MAX_COLUMNS).then_some(()).ok_or_else(refusal)?)
        };
        input.process_rows(
            rows,
            Pass { lists_bad_rows: true, ..input.pass("surveying") },
            |fields, _| convert(fields),
            of_chunk,
            join,
        )?;
        Ok(all)
    }

    /// The source columns that the options name.
    pub fn kept(input: &Input, options: &KeepOptions) -> Result<Self> {
        if options.keep.is_empty() {
            return Ok(Self::default());
        }
        let all = Self::survey(input, Ok)?;
        if options.keep == ["all"] {
            return Ok(all);
        }
        let (mut kept, names) = (Self::default(), || all.columns.iter().map(|(name, _)| name));
        for name in &options.keep {
            let missing = || {
                data::Error::input(
                    &input.dataset.source.name,
                    format!("`--keep {name}`: there is no such column. Found: {}", quoted(names())),
                )
            };
            let key = column_key(names(), name).ok_or_else(missing)?;
            kept.join(key.clone(), all.columns[all.positions[key]].1.clone());
        }
        Ok(kept)
    }

    fn join(&mut self, name: String, shape: Shape) {
        let position = *self.positions.entry(name).or_insert_with_key(|name| {
            self.columns.push((name.clone(), Shape::Null));
            self.columns.len() - 1
        });
        let own = &mut self.columns[position].1;
        *own = std::mem::take(own).join(shape);
    }

    /// `declared` is the source's schema, where these columns are the source's own.
    pub fn fields(&self, declared: Option<&Schema>) -> impl Iterator<Item = Field> {
        self.columns
            .iter()
            .map(move |(name, shape)| shape.field(name, declared.and_then(|schema| schema.field_with_name(name).ok())))
    }

    pub fn copy(&self, fields: &Fields) -> Vec<Option<Value>> {
        self.columns.iter().map(|(name, _)| fields.get(name).cloned()).collect()
    }

    pub fn take(&self, mut fields: Fields) -> Vec<Option<Value>> {
        self.columns.iter().map(|(name, _)| fields.get_mut(name).map(Value::take)).collect()
    }
}
