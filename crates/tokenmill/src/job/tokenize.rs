//! `tokenize`: ids, masks and labels for each row.

use std::sync::Arc;

use arrow_array::StringArray;
use arrow_array::types::{Int8Type, Int32Type};
use arrow_schema::DataType;
use tokenmill_data::{Fields, InputOptions, Layout, Reader};
use tokenmill_record::{Rejection, Warnings};
use tokenmill_text::pack::Padding;
use tokenmill_text::{IGNORE, LabelOptions, Overflow, TextOptions, Tokens};

use super::encoding::{Encoding, require_labels};
use super::pack::MAX_ROW_TOKENS;
use crate::input::{self, Chunk, Input, Pass, SurveyedColumns};
use crate::options::{JobSettings, OutputOptions};
use crate::output::arrays::{field, flat, nest};
use crate::output::{Destination, Part, Plan, ResponseCounts, ResultTable};
use crate::{Context, Count, Error, Finished, Result};

/// Padding can make a chunk far larger than its text.
const PADDED_CHUNK_TOKENS: usize = 1 << 18;

/// Token ids, masks and labels for each row.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tokenize {
    pub input: InputOptions,
    pub text: TextOptions,
    pub labels: LabelOptions,
    pub output: OutputOptions,
    /// Source columns to copy to the result, or `all`.
    pub keep: Vec<String>,
    /// The most tokens in a text. By default there is no limit.
    pub max_length: Option<u32>,
    /// Pad each text to `max_length`.
    pub pad: bool,
    /// The token to pad with. By default it is the tokenizer's pad token, else EOS.
    pub pad_token: Option<String>,
    /// Add the rendered text, as the column `text`.
    pub with_text: bool,
}

struct Sequence {
    tokens: Tokens,
    cut: usize,
    text: Option<String>,
}

impl Tokenize {
    pub fn new(input: InputOptions, text: TextOptions) -> Self {
        Self {
            input,
            text,
            labels: LabelOptions::default(),
            output: OutputOptions::default(),
            keep: Vec::new(),
            max_length: None,
            pad: false,
            pad_token: None,
            with_text: false,
        }
    }

    pub fn run(&self, context: &Context) -> Result<Finished> {
        let limit = match self.max_length {
            None | Some(0) if self.pad => return Err(Error::Usage("`--pad` needs a `--max-length` above 0".into())),
            None | Some(0) => usize::MAX,
            Some(length @ ..=MAX_ROW_TOKENS) => length as usize,
            Some(length) => {
                return Err(Error::Usage(format!("`--max-length {length}` is over the limit of {MAX_ROW_TOKENS}")));
            }
        };
        let destination = Destination::claim(&self.output, self.input.shard, context)?;
        let mut input = Input::open(&self.input, context)?;
        let reader = input.reader(&Layout::ALL)?;
        let mut encoding = Encoding::load(&self.text, context)?;
        encoding.require_template(reader.text_layout)?;
        let mut padding = None;
        if self.pad {
            padding = Some(Padding { length: limit, token: encoding.pad_id(self.pad_token.as_deref())? });
        }

        let depth = usize::from(reader.layout.has_responses());
        let leaves = [("input_ids", DataType::Int32), ("attention_mask", DataType::Int8), ("labels", DataType::Int32)];
        let mut own = Vec::from(leaves.map(|(name, leaf)| field(name, leaf, depth + 1)));
        if self.with_text {
            own.push(field("text", DataType::Utf8, depth));
        }
        let table = ResultTable::new(destination.format, "row", own, SurveyedColumns::kept(&mut input, &self.keep)?)?;
        if destination.format.is_tensors() && reader.layout == Layout::Ranked {
            let mut counts = ResponseCounts::default();
            let count =
                |fields, warnings: &mut _| Ok(self.sequences(&encoding, &reader, limit, fields, warnings)?.len());
            input.process(input.pass("checking"), count, Ok, |outcomes| {
                outcomes
                    .into_iter()
                    .try_for_each(|each| each.result.map_or(Ok(()), |count| counts.add(each.row, count)))
            })?;
        }
        let mut plan = Plan::new(self.settings(), &input)?;
        if limit == usize::MAX && self.labels.overflow != Overflow::Drop {
            plan.notes.push("`--overflow` had no effect, since there is no `--max-length`".into());
        }
        if !self.pad && self.pad_token.is_some() {
            plan.notes.push("`--pad-token` had no effect without `--pad`".into());
        }
        encoding.describe(&mut plan);

        table.begin(destination, plan, Some(&input))?.fill(|output| {
            encoding.use_start_date(output);
            let padded_row_tokens = padding.map(|padding| {
                let responses = reader.records(&input.dataset.sample).map(|record| record.responses());
                responses.fold(1, usize::max) * padding.length
            });
            let is_full = |position, rows: usize, bytes| {
                input::is_full(position, rows, bytes)
                    || padded_row_tokens.is_some_and(|tokens| rows * tokens >= PADDED_CHUNK_TOKENS)
            };
            let pass = Pass {
                skip: output.tally().rows_read,
                is_kept: Some(&|name| table.keeps(name)),
                is_full: &is_full,
                ..input.pass("tokenizing")
            };
            input.process(
                pass,
                |fields, warnings| self.sequences(&encoding, &reader, limit, fields, warnings),
                |outcomes| self.part(&table, Chunk::from_iter(outcomes), depth, padding),
                |part| output.write(part),
            )
        })
    }

    /// One for each of a row's responses.
    fn sequences(
        &self,
        encoding: &Encoding,
        reader: &Reader,
        limit: usize,
        fields: Fields,
        warnings: &mut Warnings,
    ) -> Result<Vec<Sequence>, Rejection> {
        let record = encoding.record_to_learn(reader, fields, warnings)?;
        let texts = encoding.texts(record, self.labels.train_on, warnings)?;
        let sequence = |text| {
            let mut tokens = encoding.encode(&text, warnings)?;
            let cut = tokens.fit(limit, self.labels.overflow, encoding.tokenizer.bos, warnings)?;
            require_labels(&tokens)?;
            Ok(Sequence { tokens, cut: cut.len(), text: self.with_text.then_some(text.text) })
        };
        texts.into_iter().map(sequence).collect()
    }

    fn settings(&self) -> JobSettings {
        let Self { input: _, text: _, output: _, labels, keep, max_length, pad, pad_token, with_text } = self.clone();
        JobSettings::Tokenize { labels, max_length, pad, pad_token, with_text, keep: (&keep).into() }
    }

    fn part(
        &self,
        table: &ResultTable,
        mut chunk: Chunk<Vec<Sequence>>,
        depth: usize,
        padding: Option<Padding>,
    ) -> Result<Part> {
        let width = |sequence: &Sequence| padding.map_or(sequence.tokens.ids.len(), |padding| padding.length);
        let sequences = chunk.values.iter().flatten();
        let tally = &mut chunk.ledger.tally;
        let total = sequences.clone().map(width).sum();
        let mut ids = Vec::with_capacity(total);
        let mut mask = Vec::with_capacity(total);
        let mut labels = Vec::with_capacity(total);
        for sequence @ Sequence { tokens, cut, .. } in sequences.clone() {
            tally.count_text(tokens.ids.len());
            tally.count(Count::LearnedTokens, tokens.learned_count());
            if *cut > 0 {
                tally.count(Count::TokensCut, *cut);
            }
            let end = ids.len() + width(sequence);
            ids.extend(tokens.ids.iter().map(|&id| id as i32));
            mask.resize(ids.len(), 1);
            tokens.write_labels(&mut labels);
            if let Some(padding) = padding {
                tally.count(Count::Padding, end - ids.len());
                ids.resize(end, padding.token as i32);
                mask.resize(end, 0);
                labels.resize(end, IGNORE);
            }
        }
        let columns = [flat::<Int32Type>(ids), flat::<Int8Type>(mask), flat::<Int32Type>(labels)];
        let mut columns = Vec::from(columns.map(|values| nest(values, sequences.clone().map(width))));
        if self.with_text {
            columns.push(Arc::new(StringArray::from_iter(sequences.map(|sequence| sequence.text.as_ref()))));
        }
        let by_row = |column| if depth == 0 { column } else { nest(column, chunk.values.iter().map(Vec::len)) };
        let columns = columns.into_iter().map(by_row).collect();
        table.part(chunk, columns)
    }
}
