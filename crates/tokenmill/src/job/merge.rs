//! `merge`: one result from its shards.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use arrow_schema::{DataType, Field, FieldRef, Schema, SchemaRef};
use tokenmill_data::Shard;
use tokenmill_data::sink::{Column, Encoded, Format, Table, first_schema, reread, with_stand_ins_of};
use tokenmill_record::quoted;

use super::pack::with_seq_lengths_for;
use crate::account::Ledger;
use crate::options::{LaterSettings, OutputOptions};
use crate::output::arrays::with_labels;
use crate::output::{
    DROPPED, Destination, META, Meta, Output, Part, RESUMED_NOTE, read_dropped, read_measures, shard_path,
};
use crate::{Context, Error, Finished, Progress, Result};

/// One result from its shards.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Merge {
    /// The shards, in any order, or the `out` that they were made with. With none, this job's own `out` names them.
    pub shards: Vec<PathBuf>,
    pub output: OutputOptions,
}

/// The result of one shard.
struct ShardFile {
    path: PathBuf,
    meta: Meta,
    shard: Shard,
}

impl Merge {
    pub fn new(shards: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self { shards: shards.into_iter().map(Into::into).collect(), output: OutputOptions::default() }
    }

    pub fn run(&self, context: &Context) -> Result<Finished> {
        let destination = Destination::claim(&self.output, None, context)?;
        let files = self.checked_files()?;
        let first = &files[0];
        let format = destination.format;
        let is_arrow = |format: Format| !format.is_text() && format != Format::Megatron;
        if format != first.meta.format && !(is_arrow(format) && is_arrow(first.meta.format)) {
            return Err(Error::Usage(format!("`--out` must have the format of {}", first.path.display())));
        }
        let table = Table { format, schema: schema(&files)?, folder_format: None };
        let mut plan = first.meta.plan.clone();
        plan.set_shard(None);
        plan.notes.extend(shared_notes(&files));
        plan.has_mixed_digests = files.iter().any(|file| file.meta.plan.unread_columns != plan.unread_columns);
        if plan.has_mixed_digests {
            plan.notes.push(
                "the shards are from different releases, so `select` cannot check which input they are from".into(),
            );
        }
        plan.reads = files.iter().map(|file| file.path.clone()).collect();
        plan.settings.merged = Some(files.iter().map(|file| (file.meta.started, file.meta.tally.digest)).collect());
        let total_rows: u64 = files.iter().map(|file| file.meta.tally.rows_read).sum();

        Output::begin(destination, plan, &table, None)?.fill(|output| {
            let mut rows = 0;
            for file in &files {
                rows += file.meta.tally.rows_read;
                let is_done_already = rows <= output.tally().rows_read;
                if is_done_already {
                    continue;
                }
                file.copy_to(output, &table)?;
                context.report(Progress { stage: "merging", share: rows as f64 / total_rows as f64, rows, tokens: 0 });
                context.check_stop()?;
            }
            Ok(())
        })
    }

    /// Every shard once, in order, all made alike.
    fn checked_files(&self) -> Result<Vec<ShardFile>> {
        let mut files: Vec<ShardFile> = self.paths()?.into_iter().map(ShardFile::open).collect::<Result<_>>()?;
        files.sort_by_key(|file| file.shard.index);
        let first = files.first().ok_or_else(|| Error::Usage("name the shards to merge".into()))?;
        // A shard of the first release would let any later settings pass.
        let has_later_settings = |file: &&ShardFile| file.meta.plan.settings.later != LaterSettings::default();
        let reference = files.iter().find(has_later_settings).unwrap_or(first);
        for file in &files {
            let differences = reference.differences(file);
            if !differences.is_empty() {
                let cause = format!("it differs from {} in {}", reference.path.display(), quoted(differences));
                return Err(Error::at(&file.path, cause));
            }
        }
        for [previous, file] in files.array_windows() {
            if file.shard == previous.shard {
                let cause = format!("shard {} is given twice, also as {}", file.shard, previous.path.display());
                return Err(Error::at(&file.path, cause));
            }
        }
        let count = first.shard.count;
        if files.len() as u64 != count {
            let is_missing = |index: &u64| files.binary_search_by_key(index, |file| file.shard.index).is_err();
            let missing = (1..=count).filter(is_missing).map(|index| Shard { index, count });
            return Err(Error::Failed(format!("these shards are missing: {}", quoted(missing))));
        }
        Ok(files)
    }

    fn paths(&self) -> Result<Vec<PathBuf>> {
        let named = if self.shards.is_empty() { self.output.out.as_slice() } else { &self.shards };
        let mut paths = Vec::new();
        for path in named {
            // A shell's `*` brings along what lies beside each shard.
            let is_sidecar =
                [META, DROPPED, ".idx", ".partial"].iter().any(|end| path.to_string_lossy().ends_with(end));
            if is_sidecar {
                continue;
            }
            if path.exists() && !self.shards.is_empty() {
                paths.push(path.clone());
            } else {
                paths.extend(shards_made_with(path)?);
            }
        }
        Ok(paths)
    }
}

/// Those that every shard has on its rows, and not on how its run went.
fn shared_notes(files: &[ShardFile]) -> impl Iterator<Item = String> {
    let is_shared = |note: &&String| files.iter().all(|file| file.meta.summary.notes.contains(note));
    files[0].meta.summary.notes.iter().filter(is_shared).filter(|note| !note.starts_with(RESUMED_NOTE)).cloned()
}

/// The files that jobs with `--shard` and this `--out` have written.
fn shards_made_with(out: &Path) -> Result<Vec<PathBuf>> {
    let escaped = PathBuf::from(glob::Pattern::escape(&out.to_string_lossy()));
    let pattern = shard_path(&escaped, Format::of(out)?, Some("?????-of-?????"));
    let matches = glob::glob(&pattern.to_string_lossy()).expect("an escaped path is a valid pattern");
    let found: Vec<PathBuf> = matches.filter_map(Result::ok).collect();
    if found.is_empty() {
        return Err(Error::at(out, "there is no such shard, and none was made with this `--out`"));
    }
    Ok(found)
}

impl ShardFile {
    fn open(path: PathBuf) -> Result<Self> {
        let meta = Meta::read(&path)?
            .ok_or_else(|| Error::at(&path, format!("its .{META} file is missing, so it cannot be checked")))?;
        let shard = meta.plan.shard().ok_or_else(|| Error::at(&path, "it was not made with `--shard`"))?;
        Ok(Self { path, meta, shard })
    }

    /// What keeps the two from being parts of one result.
    fn differences(&self, other: &Self) -> Vec<String> {
        let plan = &self.meta.plan;
        let mut differences = plan.settings.differences(&other.meta.plan.settings);
        if self.shard.count != other.shard.count {
            differences.push("the number of shards".into());
        }
        if self.meta.format != other.meta.format {
            differences.push("the format".into());
        }
        if let (Some(ours), Some(theirs)) = (plan.unsharded_rows, other.meta.plan.unsharded_rows)
            && ours != theirs
            && differences.is_empty()
        {
            differences.push("data".into());
        }
        let date_is_given = plan.settings.text.as_ref().is_some_and(|text| text.date.is_some());
        let writes_start_date = plan.model.writes_date == Some(true) && !date_is_given;
        if writes_start_date && self.meta.started.date() != other.meta.started.date() {
            differences.push("date".into());
        }
        differences
    }

    /// A shard is written as one step, since the work can be resumed only between two of them.
    fn copy_to(&self, output: &mut Output, table: &Table) -> Result<()> {
        let Self { path, meta, .. } = self;
        let mut rows = 0;
        let mut lines = LineCounter { is_csv: table.format == Format::Csv, is_in_quotes: false };
        reread(path, meta.format, |encoded| match encoded {
            Encoded::Text(ref text) => {
                rows += lines.count(text);
                output.write_unsettled(encoded)
            }
            Encoded::Arrow(batch) => {
                let batch = with_stand_ins_of(&table.schema, batch)?;
                rows += batch.num_rows() as u64;
                let mut arrays = batch.columns().to_vec();
                if meta.plan.settings.seq_len.is_some() {
                    arrays = with_seq_lengths_for(table.format, &batch).unwrap_or(arrays);
                }
                let columns = arrays.into_iter().map(Column::Typed).collect();
                match Part::new(table, Ledger::default(), batch.num_rows(), columns)?.rows {
                    Some(encoded) => output.write_unsettled(encoded),
                    None => Ok(()),
                }
            }
        })?;
        if rows != meta.tally.result_rows {
            return Err(Error::at(
                path,
                format!("it has {rows} rows, and was written with {}", meta.tally.result_rows),
            ));
        }
        let dropped = read_dropped(path)?.collect::<Result<_>>()?;
        let measures = read_measures(path, meta)?;
        output.write(Part { ledger: Ledger { tally: meta.tally.clone(), dropped, measures }, rows: None })
    }
}

/// Counts the rows of a text that comes in pieces. A line break within a CSV file's quotes ends no row.
struct LineCounter {
    is_csv: bool,
    is_in_quotes: bool,
}

impl LineCounter {
    fn count(&mut self, text: &[u8]) -> u64 {
        let mut rows = 0;
        for &byte in text {
            match byte {
                b'"' if self.is_csv => self.is_in_quotes = !self.is_in_quotes,
                b'\n' if !self.is_in_quotes => rows += 1,
                _ => {}
            }
        }
        rows
    }
}

/// That of the first batch of any shard. Text formats need only the names.
fn schema(files: &[ShardFile]) -> Result<SchemaRef> {
    let ShardFile { path, meta, .. } = files.iter().find(|file| file.meta.tally.result_rows > 0).unwrap_or(&files[0]);
    let Some(schema) = first_schema(path, meta.format)? else {
        let fields = Vec::from_iter(meta.columns.iter().map(|name| Field::new(name, DataType::Null, true)));
        return Ok(Schema::new(fields).into());
    };
    if !meta.format.is_tensors() {
        return Ok(schema);
    }
    // A file of tensors has no place for the names of labels, and a table has.
    let labels: HashMap<&str, &[String]> = meta.plan.labelled_columns().into_iter().collect();
    let labelled = |field: &FieldRef| {
        with_labels(Field::clone(field), labels.get(field.name().as_str()).copied().unwrap_or_default())
    };
    Ok(Schema::new(Vec::from_iter(schema.fields().iter().map(labelled))).into())
}
