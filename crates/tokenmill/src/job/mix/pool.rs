//! Every source's rows, converted and set aside, so that they can be drawn in any order.

use std::io::BufRead;

use tokenmill_data::sink::{Batch, RowCodec};
use tokenmill_data::{Fields, Labelled, Reader, Spill};
use tokenmill_record::{Record, Rejection, USER, Warning, Warnings};
use tokenmill_text::TrainOn;
use xxhash_rust::xxh3::xxh3_64;

use super::Mix;
use super::form::Form;
use crate::account::Tally;
use crate::input::{Cells, Chunk, Input, Pass, SurveyedColumns, Worked, json_cells};
use crate::job::encoding::{Encoding, require_good_label};
use crate::job::trl_rows::{trl_fields, warn_of_weights};
use crate::output::Destination;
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
    /// An entry is a line of JSON, and then the row's kept cells.
    contents: Spill,
    kept_codec: RowCodec,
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

struct Entry {
    contents: Vec<u8>,
    opening: u64,
    size: u64,
}

/// A run of rows as entries.
struct Prepared {
    chunk: Chunk<()>,
    rows: Vec<Entry>,
    columns: SurveyedColumns,
}

impl Worked for Prepared {}

impl Pool {
    pub fn gather(
        mix: &Mix,
        sources: &[(Input, Reader)],
        form: Form,
        encoding: Option<&Encoding>,
        kept: &SurveyedColumns,
        destination: &Destination,
    ) -> Result<Self> {
        let kept_codec = RowCodec::new(destination.format, kept.fields()?)?;
        let is_kept = |column: &str| kept.has(column);
        let mut contents = destination.spill()?;
        let mut candidates = Vec::new();
        let mut columns = SurveyedColumns::default();
        let mut unusable = Vec::new();
        let mut tally = Tally::default();
        for (source, (input, reader)) in sources.iter().enumerate() {
            let name = &mix.sources[source].name;
            let converter = Converter { mix, name, reader, form, encoding };
            let convert = |fields, warnings: &mut _| converter.convert(fields, warnings);
            let prepare = |outcomes| Prepared::of(Chunk::from_iter(outcomes), kept, &kept_codec);
            let pass = Pass { is_kept: Some(&is_kept), ..input.pass("reading") };
            let before = candidates.len();
            input.process(pass, convert, prepare, |prepared| {
                for (&row, Entry { contents: entry, opening, size }) in prepared.chunk.rows.iter().zip(prepared.rows) {
                    contents.push(&entry)?;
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
        Ok(Self { candidates, contents: contents.finish()?, kept_codec, columns, unusable, tally })
    }

    pub fn bytes(&self, candidate: usize) -> usize {
        self.contents.bytes(candidate)
    }

    /// The candidates' own columns, and their kept ones.
    pub fn read(&self, drawn: &[usize]) -> Result<(Vec<Fields>, Vec<Cells>)> {
        let mut own = Vec::new();
        let mut kept = Vec::new();
        for &candidate in drawn {
            let mut entry: Vec<u8> = self.contents.read(candidate)?;
            let line_length = entry.as_slice().skip_until(b'\n').expect("memory is readable");
            kept.push(entry.split_off(line_length));
            // It has a level more than the row that it was made from, which may have been at the limit.
            let too_deep = |error| Error::Failed(format!("row {}: {error}", self.candidates[candidate].row));
            own.push(serde_json::from_slice(&entry).map_err(too_deep)?);
        }
        Ok((own, self.kept_codec.decode(&kept)?))
    }
}

impl Prepared {
    fn of(chunk: Chunk<Converted>, kept: &SurveyedColumns, kept_codec: &RowCodec) -> Result<Self> {
        let kept_rows =
            kept_codec.encode(Batch { rows: chunk.rows.len(), columns: kept.transpose(chunk.kept).collect() })?;
        let mut columns = SurveyedColumns::default();
        let mut rows = Vec::new();
        for (Converted { fields, opening, size }, kept_row) in chunk.values.into_iter().zip(kept_rows) {
            let mut entry = serde_json::to_vec(&fields).expect("JSON serializes");
            entry.push(b'\n');
            entry.extend(kept_row);
            rows.push(Entry { contents: entry, opening, size });
            columns.add_row(json_cells(fields));
        }
        let chunk = Chunk { ledger: chunk.ledger, rows: chunk.rows, values: Vec::new(), kept: Vec::new() };
        Ok(Self { chunk, rows, columns })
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
            let texts = encoding.tokens(encoding.complete(record.clone(), warnings), TrainOn::All, warnings)?;
            size = texts.iter().map(|tokens| tokens.ids.len() as u64).sum::<u64>().max(1);
        }
        let opening = xxh3_64(opening(&record).trim().as_bytes());
        let mut fields = trl_fields(record, self.form.written_layout());
        warn_of_weights(&fields, warnings);
        if self.form.has_labels {
            if label.is_none() {
                warnings.add(Warning::NoLabel);
            }
            fields.insert("label".into(), label.into());
        }
        fields.insert(SOURCE.into(), self.name.into());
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
