//! `inspect`: what a dataset holds, as tokenmill understands it.

use std::collections::HashSet;

use serde_json::json;
use tokenmill_data::{ColumnUse, Fields, InputOptions, Labelled, Layout, column_names};
use tokenmill_record::{Record, Warnings, quoted};
use tokenmill_text::{Overflow, TextOptions, TrainOn};

use super::encoder_texts::EncoderTexts;
use super::encoding::{Encoding, FALSE_LABEL, NOTHING_TO_LEARN, require_good_label, require_labels};
use super::trl_rows::conversations_hash;
use crate::account::Tally;
use crate::account::wording::printable;
use crate::input::{Chunk, Input, MALFORMED, Pass};
use crate::{Context, Count, Finished, Result, Summary};

const BAD_ROWS_SHOWN: usize = 10;
const COLUMNS_SHOWN: usize = 40;

/// A dataset's layout, counts, bad rows and duplicates, as [`Finished::text`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspect {
    pub input: InputOptions,
    /// With a model or a tokenizer, it counts tokens too.
    pub text: TextOptions,
}

struct Seen {
    /// Of the record, so that rows which differ only in other columns are duplicates.
    hash: [u64; 2],
    tally: Tally,
}

impl Inspect {
    pub fn new(input: InputOptions) -> Self {
        Self { input, text: TextOptions::default() }
    }

    pub fn run(&self, context: &Context) -> Result<Finished> {
        let mut input = Input::open(&self.input, context)?;
        let reader = input.reader(&Layout::ALL)?;
        let has_model = self.text.model.is_some() || self.text.tokenizer.is_some();
        let encoding = has_model.then(|| Encoding::load(&self.text, context)).transpose()?;
        let encoder = match &encoding {
            Some(encoding) => EncoderTexts::if_framed_by_encoder(encoding, reader.text_layout)?,
            None => None,
        };

        let row = |fields: Fields, warnings: &mut Warnings| {
            let Labelled { record, label } = reader.read_labelled(fields, warnings)?;
            let mut tally = Tally::default();
            tally.count(Count::Texts, record.responses());
            if let Record::Chat(chat) = &record {
                tally.count(Count::Messages, chat.messages().count());
            }
            if let (Some(encoding), Some((encoder, _))) = (&encoding, &encoder) {
                let record = encoding.complete(record.clone(), warnings);
                for sequence in encoder.sequences(encoding, record, usize::MAX, Overflow::Drop, warnings)? {
                    tally.count_text(sequence.tokens.len());
                }
            } else if let Some(encoding) = &encoding {
                require_good_label(label)?;
                let record = encoding.complete(record.clone(), warnings);
                for tokens in encoding.tokens(record, TrainOn::Assistant, warnings)? {
                    require_labels(&tokens)?;
                    tally.count_text(tokens.ids.len());
                    tally.count(Count::LearnedTokens, tokens.learned_count());
                }
            }
            Ok(Seen { hash: conversations_hash(record, reader.layout), tally })
        };
        let mut tally = Tally::default();
        let mut hashes = HashSet::new();
        let mut bad_rows = Vec::new();
        let pass = Pass { lists_bad_rows: true, ..input.pass("reading") };
        input.process(
            pass,
            row,
            |outcomes| Ok(Chunk::from_iter(outcomes)),
            |chunk| {
                tally.add(chunk.ledger.tally);
                for seen in chunk.values {
                    tally.add(seen.tally);
                    tally.count(Count::Duplicates, usize::from(!hashes.insert(seen.hash)));
                }
                let malformed = chunk.ledger.dropped.into_iter().filter(|row| row.reason == MALFORMED);
                bad_rows.extend(malformed.take(BAD_ROWS_SHOWN - bad_rows.len()));
                Ok(())
            },
        )?;

        for reason in [FALSE_LABEL, NOTHING_TO_LEARN].into_iter().filter(|reason| tally.dropped.contains_key(*reason)) {
            input.notes.push(format!(
                "\"{reason}\" keeps a row out of `tokenize` and `pack`, and not out of `score` or `embed`"
            ));
        }
        let columns = column_names(&input.dataset.sample);
        let mut summary = Summary::new("inspect", input.layout, &tally, input.notes.clone());
        let listed: String = bad_rows.iter().map(|row| format!("bad row   {}\n", row.detail)).collect();
        let text = printable(&format!("{}{listed}{summary}", describe_columns(&columns, &reader.uses)));
        let uses = reader.uses.iter().map(|each| (each.column.clone(), json!(each.meaning)));
        summary.details.insert("column_uses".into(), uses.collect());
        summary.details.extend([("columns".into(), json!(columns)), ("bad_rows".into(), json!(bad_rows))]);
        Ok(Finished { summary, text: Some(text), ..Finished::default() })
    }
}

fn describe_columns(columns: &[&String], uses: &[ColumnUse]) -> String {
    let mut text = format!("columns   {}\n", quoted(columns));
    let (used, unused): (Vec<_>, Vec<_>) = uses.iter().partition(|each| each.meaning.is_some());
    for ColumnUse { column, meaning } in used.into_iter().chain(unused).take(COLUMNS_SHOWN) {
        text += &format!("          {}: {}\n", quoted([column]), meaning.unwrap_or("not used"));
    }
    text
}
