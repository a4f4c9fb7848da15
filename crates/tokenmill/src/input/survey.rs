//! The pass over the rows that finds their [`SurveyedColumns`].

use std::sync::atomic::{AtomicBool, Ordering};

use tokenmill_data::sink::ColumnType;
use tokenmill_data::{self as data, Cell, Fields, Selection, column_key};
use tokenmill_record::{Rejection, Warnings};

use super::{Cells, Input, MALFORMED, Outcome, Pass, SurveyedColumns, TEMPLATE_ARGUMENTS};
use crate::Result;

const MAX_COLUMNS: usize = 4096;

pub(crate) fn json_cells(fields: Fields) -> Cells {
    fields.into_iter().map(|(name, value)| (name, Cell::Json(value))).collect()
}

impl SurveyedColumns {
    /// Finds the columns of what `convert` makes of each row.
    pub fn converted(input: &Input, convert: impl Fn(u64, Fields) -> Result<Fields, Rejection> + Sync) -> Result<Self> {
        let some_lack_arguments = AtomicBool::new(false);
        let mut columns = Self::survey(input, &|_| false, |row, fields| {
            let converted = convert(row, fields)?;
            if !converted.contains_key(TEMPLATE_ARGUMENTS) {
                some_lack_arguments.store(true, Ordering::Relaxed);
            }
            Ok(converted)
        })?;
        if some_lack_arguments.into_inner() {
            columns.fill_template_arguments();
        }
        Ok(columns)
    }

    /// `source` names where they are from.
    pub fn add_all(&mut self, more: Self, source: &str) -> Result<()> {
        for (name, column_type) in more.columns {
            self.add(name, column_type);
        }
        if self.columns.len() > MAX_COLUMNS {
            return Err(data::Error::input(source, format!("it is over the limit of {MAX_COLUMNS} columns")).into());
        }
        Ok(())
    }

    pub fn all(input: &Input) -> Result<Self> {
        Self::named_by(input, &["all".into()])
    }

    /// Those that `keep` names, or else all, for a job that writes the source's own rows.
    pub fn kept_or_all(input: &mut Input, keep: &[String]) -> Result<Self> {
        if keep.is_empty() { Self::all(input) } else { Self::kept(input, keep) }
    }

    /// The source columns that `keep` names. From here on, the input reads them.
    pub fn kept(input: &mut Input, keep: &[String]) -> Result<Self> {
        if keep.is_empty() {
            return Ok(Self::default());
        }
        let found = Self::named_by(input, keep)?;
        if keep == ["all"] {
            return Ok(found);
        }
        let mut kept = Self::default();
        for name in keep {
            let key = match column_key(found.columns.iter().map(|(key, _)| key), name) {
                Some(key) => key.clone(),
                // Only rows that are not selected may have it.
                None => input.column_key("--keep", name)?,
            };
            let column_type = found.columns.iter().find(|(other, _)| *other == key).map(|(_, own)| own.clone());
            kept.add(key, column_type.unwrap_or_default());
        }
        for (key, _) in found.columns.iter().filter(|(key, _)| !kept.has(key)) {
            input.notes.push(format!("`{key}` is spelled otherwise, and was not kept. Name it too in `--keep`"));
        }
        Ok(kept)
    }

    /// The same in the source's order, where a name need not be found.
    pub fn named_by(input: &Input, keep: &[String]) -> Result<Self> {
        let keeps_all = keep == ["all"];
        let is_named = |key: &str| {
            let key = [key.to_owned()];
            keeps_all || keep.iter().any(|name| column_key(key.iter(), name).is_some())
        };
        input.read_too(is_named);
        let reader = input.reader.as_ref().filter(|_| input.options.skip_bad_rows);
        Self::survey(input, &is_named, |_, fields| {
            reader.map(|reader| reader.read(fields, &mut Warnings::default())).transpose()?;
            Ok(Fields::new())
        })
    }

    /// The source's columns that are kept, and those that `convert` makes.
    fn survey(
        input: &Input,
        is_kept: &(dyn Fn(&str) -> bool + Sync),
        convert: impl Fn(u64, Fields) -> Result<Fields, Rejection> + Sync,
    ) -> Result<Self> {
        let source = &input.dataset.source;
        // Shards can be merged only if their columns are alike, so each surveys the rows of all.
        let unsharded;
        let mut selection = &input.dataset.selection;
        if input.options.shard.is_some() {
            let mut options = input.options.clone();
            options.shard = None;
            unsharded = Selection::new(source, &options, &input.dataset.sample)?;
            selection = &unsharded;
        }

        let of_chunk = |outcomes: Vec<Outcome<Fields>>| {
            let mut columns = Self::default();
            for Outcome { kept, result, .. } in outcomes {
                let is_malformed = result.as_ref().is_err_and(|dropped| dropped.reason == MALFORMED);
                for (name, cell) in kept {
                    // What is wrong with a row that is skipped must not change the type of the others.
                    let is_suspect = is_malformed && input.is_read_by_layout(&name);
                    let column_type = if is_suspect { ColumnType::default() } else { ColumnType::of(&name, cell) };
                    columns.add(name, column_type);
                }
                columns.add_row(json_cells(result.unwrap_or_default()));
            }
            Ok(columns)
        };
        let mut all = Self::default();
        let add_to_all = |more: Self| all.add_all(more, &source.name);
        let pass = Pass { lists_bad_rows: true, is_kept: Some(is_kept), ..input.pass("surveying") };
        let unread = input.unread();
        input.process_rows(
            selection.rows(source, &unread),
            &unread,
            pass,
            |row, fields, _| convert(row, fields),
            of_chunk,
            add_to_all,
        )?;
        Ok(all)
    }
}
