//! `merge`: one result from its shards.

use std::path::{Path, PathBuf};

use arrow_schema::{DataType, Field, Schema, SchemaRef};
use tokenmill_data::quoted;
use tokenmill_data::sink::{Column, Encoded, Format, Table, reread};

use crate::output::{DROPPED, Destination, META, Meta, Output, Part, differences, read_dropped, shard_path};
use crate::tally::{Ledger, Tally};
use crate::{Context, Error, Finished, OutputOptions, Progress, Result};

#[derive(Clone, Debug, clap::Args)]
pub struct Merge {
    /// The shards, in any order, or the --out that they were made with [default: this --out]
    #[arg(value_name = "SHARD")]
    pub shards: Vec<PathBuf>,
    #[command(flatten)]
    pub output: OutputOptions,
}

struct Shard {
    path: PathBuf,
    meta: Meta,
    place: tokenmill_data::Shard,
}

impl Merge {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let destination = Destination::claim(&self.output, None)?;
        let shards = self.checked_shards()?;
        let (first, format) = (&shards[0].meta, destination.format);
        let is_arrow = |format| !matches!(format, Format::JsonLines | Format::Csv | Format::Megatron);
        if format != first.format && !(is_arrow(format) && is_arrow(first.format)) {
            return Err(Error::Usage(format!("`--out` must have the format of {}", shards[0].path.display())));
        }
        let table = Table { format, schema: schema(&shards)?, folder_format: None };
        let mut plan = first.plan.clone();
        plan.input.iter_mut().for_each(|input| input.shard = None);
        plan.reads = shards.iter().map(|shard| shard.path.clone()).collect();
        plan.set(
            "merged",
            shards.iter().map(|shard| (shard.meta.started, shard.meta.tally.digest)).collect::<Vec<_>>(),
        );

        Output::begin(destination, plan, &table, None)?.fill(|output| {
            let mut rows = 0;
            for Shard { path, meta, .. } in &shards {
                rows += meta.tally.rows_read;
                if rows <= output.tally().rows_read {
                    continue;
                }
                // A shard is written as one step, since the work can be resumed only between two of them.
                let (mut found, mut is_quoted) = (0, false);
                reread(path, meta.format, |encoded| match encoded {
                    Encoded::Text(ref text) => {
                        for &byte in text {
                            is_quoted ^= byte == b'"' && format == Format::Csv;
                            found += u64::from(byte == b'\n' && !is_quoted);
                        }
                        output.write_unsettled(encoded)
                    }
                    Encoded::Arrow(batch) => {
                        found += batch.num_rows() as u64;
                        let columns = batch.columns().iter().cloned().map(Column::Typed).collect();
                        Part::new(&table, Ledger::default(), batch.num_rows(), columns)?
                            .rows
                            .map_or(Ok(()), |rows| output.write_unsettled(rows))
                    }
                })?;
                if found != meta.tally.result_rows {
                    return Err(Error::at(
                        path,
                        format!("it has {found} rows, and was written with {}", meta.tally.result_rows),
                    ));
                }
                let ledger = Ledger {
                    tally: Tally::clone(&meta.tally),
                    dropped: read_dropped(path)?.collect::<Result<_>>()?,
                    measures: Vec::new(),
                };
                output.write(Part { ledger, rows: None })?;
                let total: u64 = shards.iter().map(|shard| shard.meta.tally.rows_read).sum();
                context.report(Progress { stage: "merging", share: rows as f64 / total as f64, rows, tokens: 0 });
                context.check_stop()?;
            }
            Ok(())
        })
    }

    /// Every shard once, in order, all made alike.
    fn checked_shards(&self) -> Result<Vec<Shard>> {
        let mut shards: Vec<Shard> = self.paths()?.into_iter().map(Shard::open).collect::<Result<_>>()?;
        shards.sort_by_key(|shard| shard.place.index);
        let first = shards.first().ok_or_else(|| Error::Usage("name the shards to merge".into()))?;
        for (before, shard) in shards.iter().zip(&shards[1..]) {
            let mut changed = differences(&first.meta.plan.settings, &shard.meta.plan.settings);
            changed.extend((shard.place.count != first.place.count).then(|| "the number of shards".into()));
            changed.extend((shard.meta.format != first.meta.format).then(|| "the format".into()));
            let dates_itself = first.meta.plan.model.get("writes_date").is_some_and(|writes| *writes == true)
                && first.meta.plan.settings["text"]["date"].is_null();
            changed.extend(
                (dates_itself && shard.meta.started.date() != first.meta.started.date()).then(|| "date".into()),
            );
            if !changed.is_empty() {
                return Err(Error::at(
                    &shard.path,
                    format!("it differs from {} in {}", first.path.display(), quoted(changed)),
                ));
            }
            if shard.place == before.place {
                return Err(Error::at(
                    &shard.path,
                    format!("shard {} is given twice, also as {}", shard.place, before.path.display()),
                ));
            }
        }
        let all = (1..=first.place.count).map(|index| tokenmill_data::Shard { index, ..first.place });
        let mut missing = all
            .filter(|place| shards.binary_search_by_key(&place.index, |shard| shard.place.index).is_err())
            .peekable();
        if missing.peek().is_some() {
            Err(Error::Failed(format!("these shards are missing: {}", quoted(missing))))
        } else {
            Ok(shards)
        }
    }

    fn paths(&self) -> Result<Vec<PathBuf>> {
        let named = if self.shards.is_empty() { self.output.out.as_slice() } else { &self.shards };
        // A shell's `*` brings along what lies beside each shard.
        let is_sidecar = |path: &&PathBuf| {
            [META, DROPPED, ".idx", ".partial"].iter().any(|end| path.to_string_lossy().ends_with(end))
        };
        let mut paths = Vec::new();
        for path in named.iter().filter(|path| !is_sidecar(path)) {
            if path.exists() && !self.shards.is_empty() {
                paths.push(path.clone());
                continue;
            }
            let escaped = PathBuf::from(glob::Pattern::escape(&path.to_string_lossy()));
            let pattern = shard_path(&escaped, Format::of(path)?, Some("?????-of-?????"));
            let found = Vec::from_iter(glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten());
            if found.is_empty() {
                return Err(Error::at(path, "there is no such shard, and none was made with this `--out`"));
            }
            paths.extend(found);
        }
        Ok(paths)
    }
}

impl Shard {
    fn open(path: PathBuf) -> Result<Self> {
        let meta = Meta::read(&path)?
            .ok_or_else(|| Error::at(&path, format!("no .{META} lies beside it, so it cannot be checked")))?;
        let place = meta.plan.shard().ok_or_else(|| Error::at(&path, "it was not made with `--shard`"))?;
        Ok(Self { path, meta, place })
    }
}

/// That of the first batch of any shard. Text formats need only the names.
fn schema(shards: &[Shard]) -> Result<SchemaRef> {
    let mut found = None;
    if let Some(shard) = shards.iter().find(|shard| shard.meta.tally.result_rows > 0) {
        found = first_schema(&shard.path, shard.meta.format)?;
    }
    let names = shards[0].meta.columns.iter().map(|name| Field::new(name, DataType::Null, true));
    Ok(found.unwrap_or_else(|| Schema::new(names.collect::<Vec<_>>()).into()))
}

fn first_schema(path: &Path, format: Format) -> Result<Option<SchemaRef>> {
    let mut schema = None;
    let stopped = reread(path, format, |encoded| {
        schema = if let Encoded::Arrow(batch) = encoded { Some(batch.schema()) } else { None };
        Err(Error::Interrupted)
    });
    if matches!(stopped, Err(Error::Interrupted)) { Ok(schema) } else { stopped.map(|()| schema) }
}
