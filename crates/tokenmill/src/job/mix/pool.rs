//! Every source's rows, converted and set aside, so that they can be drawn in any order.

use std::collections::BTreeSet;

use tokenmill_data::{Fields, Labelled, Reader, Spill, SpillWriter, column_key, column_names};
use tokenmill_record::{Record, Rejection, USER, Warnings};
use tokenmill_text::TrainOn;
use xxhash_rust::xxh3::xxh3_64;

use super::Mix;
use super::form::Form;
use crate::account::Tally;
use crate::input::{Chunk, Input, SurveyedColumns, Worked, json_cells};
use crate::job::encoding::{Encoding, require_good_label};
use crate::job::trl_rows::trl_fields;
use crate::output::kept_name;
use crate::{DroppedRow, Error, Result};

const SOURCE: &str = "source";

#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub source: usize,
    pub row: u64,
    /// A hash of its first user message.
    pub opening: u64,
    /// Its tokens where those are counted, and else 1.
    pub size: u64,
}

pub(super) struct Pool {
    /// Source by source. A candidate's number is also that of its entry in `contents`.
    pub candidates: Vec<Candidate>,
    contents: Spill,
    pub columns: SurveyedColumns,
    /// The rows that cannot be drawn, and the account of all that were read.
    pub unusable: Vec<DroppedRow>,
    pub tally: Tally,
}

struct Converted {
    fields: Fields,
    opening: u64,
    size: u64,
}

/// A run of rows as JSON, with their openings and sizes.
struct Prepared {
    chunk: Chunk<()>,
    rows: Vec<(Vec<u8>, u64, u64)>,
    columns: SurveyedColumns,
}

impl Worked for Prepared {}

impl Pool {
    pub fn gather(
        mix: &Mix,
        sources: &[(Input, Reader)],
        form: Form,
        encoding: Option<&Encoding>,
        mut contents: SpillWriter,
    ) -> Result<Self> {
        refuse_unknown_columns(&mix.keep, sources)?;
        let mut candidates = Vec::new();
        let mut columns = SurveyedColumns::default();
        let mut unusable = Vec::new();
        let mut tally = Tally::default();
        for (source, (input, reader)) in sources.iter().enumerate() {
            let name = &mix.sources[source].name;
            input.read_too(|column| is_kept(&mix.keep, column));
            let converter = Converter { mix, name, reader, form, encoding };
            let convert = |fields, warnings: &mut _| converter.convert(fields, warnings);
            let prepare = |outcomes| Ok(Prepared::of(Chunk::from_iter(outcomes)));
            let before = candidates.len();
            input.process(input.pass("reading"), convert, prepare, |prepared| {
                for (&row, (json, opening, size)) in prepared.chunk.rows.iter().zip(prepared.rows) {
                    contents.push(&json)?;
                    candidates.push(Candidate { source, row: row as u64, opening, size });
                }
                unusable.extend(prepared.chunk.ledger.dropped);
                tally.add(prepared.chunk.ledger.tally);
                columns.add_all(prepared.columns, name)
            })?;
            if let (true, Some(last)) = (candidates.len() == before, unusable.last()) {
                return Err(Error::Failed(format!(
                    "{name} has no row that can be mixed. {}: {}",
                    last.detail, last.reason
                )));
            }
        }
        columns.fill_template_arguments();
        Ok(Self { candidates, contents: contents.finish()?, columns, unusable, tally })
    }

    pub fn bytes(&self, candidate: usize) -> usize {
        self.contents.bytes(candidate)
    }

    pub fn fields(&self, candidate: usize) -> Result<Fields> {
        let json = self.contents.read(candidate)?;
        // It has a level more than the row that it was made from, which may have been at the limit.
        serde_json::from_slice(&json)
            .map_err(|error| Error::Failed(format!("row {}: {error}", self.candidates[candidate].row)))
    }
}

impl Prepared {
    fn of(Chunk { ledger, rows: indices, values, .. }: Chunk<Converted>) -> Self {
        let mut columns = SurveyedColumns::default();
        let mut rows = Vec::new();
        for Converted { fields, opening, size } in values {
            rows.push((serde_json::to_vec(&fields).expect("JSON serializes"), opening, size));
            columns.add_row(json_cells(fields));
        }
        Self { chunk: Chunk { ledger, rows: indices, values: Vec::new(), kept: Vec::new() }, rows, columns }
    }
}

struct Converter<'a> {
    mix: &'a Mix,
    name: &'a str,
    reader: &'a Reader,
    form: Form,
    encoding: Option<&'a Encoding<'a>>,
}

impl Converter<'_> {
    fn convert(&self, source: Fields, warnings: &mut Warnings) -> Result<Converted, Rejection> {
        let kept = source.iter().filter(|(name, _)| is_kept(&self.mix.keep, name));
        let kept = Vec::from_iter(kept.map(|(name, value)| (name.clone(), value.clone())));
        let Labelled { record, label } = self.reader.read_labelled(source, warnings)?;
        if !self.form.has_labels {
            require_good_label(label)?;
        }
        let mut record = self.form.convert(record, warnings)?;
        if let Some(system) = &self.mix.text.system {
            record.default_system(system, warnings);
        }
        let mut size = 1;
        if let Some(encoding) = self.encoding {
            let texts = encoding.tokens(encoding.complete(record.clone()), TrainOn::All, warnings)?;
            size = texts.iter().map(|tokens| tokens.ids.len() as u64).sum::<u64>().max(1);
        }
        let opening = xxh3_64(opening(&record).trim().as_bytes());
        let mut fields = trl_fields(record, self.form.written_layout());
        if self.form.has_labels {
            fields.insert("label".into(), label.into());
        }
        fields.insert(SOURCE.into(), self.name.into());
        let kept_names = BTreeSet::from_iter(kept.iter().map(|(name, _)| name.clone()));
        // A later job would read them in place of the mix's own columns.
        let renames_layout_columns = self.mix.keep == ["all"];
        for (own_name, value) in kept {
            let is_taken = |name: &str| name == "row" || fields.contains_key(name);
            let name = kept_name(&own_name, renames_layout_columns, is_taken, |name| kept_names.contains(name));
            fields.insert(name, value);
        }
        Ok(Converted { fields, opening, size })
    }
}

/// The first user message, or what stands in its place.
fn opening(record: &Record) -> &str {
    match record {
        Record::Document(text) | Record::Completion { prompt: text, .. } => text,
        Record::Chat(chat) => {
            let first = chat.messages().find(|message| message.role == USER).or(chat.messages().last());
            first.map_or("", |message| &message.content)
        }
    }
}

fn is_kept(keep: &[String], column: &str) -> bool {
    keep == ["all"] || keep.iter().any(|name| column_key([column.to_owned()].iter(), name).is_some())
}

fn refuse_unknown_columns(keep: &[String], sources: &[(Input, Reader)]) -> Result<()> {
    let columns = Vec::from_iter(sources.iter().flat_map(|(input, _)| column_names(&input.dataset.sample)));
    match keep.iter().find(|name| *name != "all" && column_key(columns.iter().copied(), name).is_none()) {
        Some(name) => {
            let found = tokenmill_record::quoted(columns);
            Err(Error::Usage(format!("`--keep {name}`: no source has such a column. Found: {found}")))
        }
        None => Ok(()),
    }
}
