//! `tokenize`: ids, masks and labels for each row.

use std::num::NonZeroUsize;
use std::sync::Arc;

use arrow_array::StringArray;
use arrow_array::types::{Int8Type, Int32Type};
use arrow_schema::DataType;
use serde::Serialize;
use tokenmill_data::{Fields, InputOptions, Layout, Rejection};
use tokenmill_text::{IGNORE, LabelOptions, TextOptions, Tokens, Warnings};

use super::encoding::{Encoding, require_labels};
use crate::arrays::{field, flat, nest};
use crate::input::{self, Chunk, Input, JsonColumns, Pass};
use crate::output::{Destination, Output, Part, Plan, ResultTable};
use crate::{Context, Count, Error, Finished, KeepOptions, OutputOptions, Result};

/// Padding can make a chunk far larger than its text.
const PADDED_CHUNK_TOKENS: usize = 1 << 18;

#[derive(Clone, Debug, clap::Args, Serialize)]
pub struct Tokenize {
    #[command(flatten)]
    #[serde(skip)]
    pub input: InputOptions,
    #[command(flatten)]
    #[serde(skip)]
    pub text: TextOptions,
    #[command(flatten)]
    pub labels: LabelOptions,
    /// The most tokens in a text [default: no limit]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=1 << 24))]
    pub max_length: Option<u32>,
    /// Pad each text to --max-length
    #[arg(long, requires = "max_length")]
    pub pad: bool,
    /// The token to pad with [default: the tokenizer's pad token, else EOS]
    #[arg(long, value_name = "TOKEN")]
    pub pad_token: Option<String>,
    /// Add the rendered text, as the column `text`
    #[arg(long)]
    pub with_text: bool,
    #[command(flatten)]
    #[serde(skip)]
    pub output: OutputOptions,
    #[command(flatten)]
    pub keep: KeepOptions,
}

struct Sequence {
    tokens: Tokens,
    cut: usize,
    text: Option<String>,
}

impl Tokenize {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let destination = Destination::claim(&self.output, self.input.shard)?;
        let mut input = Input::open(&self.input, context)?;
        let reader = input.reader(&Layout::ALL)?;
        let mut encoding = Encoding::load(&self.text, false, context)?;
        encoding.require_template(reader.layout)?;
        let limit = self.max_length.and_then(|length| NonZeroUsize::new(length as usize)).map(NonZeroUsize::get);
        if self.pad && limit.is_none() {
            return Err(Error::Usage("`--pad` needs a `--max-length` above 0".into()));
        }
        let padding = limit
            .filter(|_| self.pad)
            .map(|length| encoding.pad_id(self.pad_token.as_deref()).map(|id| (length, id)))
            .transpose()?;

        let depth = usize::from(reader.layout.has_responses());
        let leaves = [("input_ids", DataType::Int32), ("attention_mask", DataType::Int8), ("labels", DataType::Int32)];
        let own = leaves.into_iter().map(|(name, leaf)| field(name, leaf, depth + 1));
        let own = own.chain(self.with_text.then(|| field("text", DataType::Utf8, depth))).collect();
        let table = ResultTable::new(destination.format, "row", own, JsonColumns::kept(&input, &self.keep)?, &input)?;
        let mut plan = Plan::new("tokenize", self, &input)?;
        encoding.describe(&mut plan);

        Output::begin(destination, plan, &table.table, Some(&input))?.fill(|output| {
            encoding.follow(output);
            let row = |fields: Fields, warnings: &mut Warnings| {
                let texts = encoding.texts(encoding.record(&reader, fields)?, self.labels.train_on, warnings)?;
                let sequence = |text| {
                    let mut tokens = encoding.encode(&text)?;
                    let cut = tokens.fit(
                        limit.unwrap_or(usize::MAX),
                        self.labels.overflow,
                        encoding.tokenizer.bos,
                        warnings,
                    )?;
                    require_labels(&tokens)?;
                    Ok(Sequence { tokens, cut: cut.len(), text: self.with_text.then_some(text.text) })
                };
                texts.into_iter().map(sequence).collect::<Result<Vec<_>, Rejection>>()
            };
            let is_full = |position, rows: usize, bytes| {
                input::is_full(position, rows, bytes)
                    || padding.is_some_and(|(length, _)| rows * length >= PADDED_CHUNK_TOKENS)
            };
            let pass = Pass {
                skip: output.tally().rows_read,
                keep: Some(&table.keep),
                is_full: &is_full,
                ..input.pass("tokenizing")
            };
            input.process(
                pass,
                row,
                |outcomes| self.part(&table, Chunk::from_iter(outcomes), depth, padding),
                |part| output.write(part),
            )
        })
    }

    fn part(
        &self,
        table: &ResultTable,
        mut chunk: Chunk<Vec<Sequence>>,
        depth: usize,
        padding: Option<(usize, u32)>,
    ) -> Result<Part> {
        let width = |sequence: &Sequence| padding.map_or(sequence.tokens.ids.len(), |(length, _)| length);
        let (sequences, tally) = (chunk.values.iter().flatten(), &mut chunk.ledger.tally);
        let total = sequences.clone().map(width).sum();
        let (mut ids, mut mask, mut labels) =
            (Vec::with_capacity(total), Vec::with_capacity(total), Vec::with_capacity(total));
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
            if let Some((_, pad)) = padding {
                tally.count(Count::Padding, end - ids.len());
                ids.resize(end, pad as i32);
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
