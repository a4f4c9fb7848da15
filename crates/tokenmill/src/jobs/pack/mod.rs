//! `pack`: rows of one length.

mod best_fit;
mod table;
mod tokenized;

use serde::Serialize;
pub(crate) use table::{part, table};
use tokenmill_data::{Fields, InputOptions, Layout, Record};
use tokenmill_text::pack::{Rows, Sequences, wrap};
use tokenmill_text::{LabelOptions, TextOptions, Tokens, Warnings};

use super::encoding::{Encoding, require_labels};
use crate::input::{Chunk, Input, Outcome, Pass, Worked};
use crate::output::{Destination, Output, Plan};
use crate::tally::Ledger;
use crate::{Context, Count, Finished, OutputOptions, Result};

#[derive(Clone, Debug, clap::Args, Serialize)]
pub struct Pack {
    #[command(flatten)]
    #[serde(skip)]
    pub input: InputOptions,
    #[command(flatten)]
    #[serde(skip)]
    pub text: TextOptions,
    #[command(flatten)]
    pub labels: LabelOptions,
    /// The tokens in each row
    #[arg(long, value_name = "L", value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    #[serde(skip)]
    pub seq_len: u32,
    /// How rows are filled [default: wrapped for documents, else bfd]
    #[arg(long)]
    #[serde(skip)]
    pub strategy: Option<Strategy>,
    /// Leave rows short, as TRL's padding-free collator needs them
    #[arg(long)]
    pub no_pad: bool,
    /// The token to pad with [default: the tokenizer's pad token, else EOS]
    #[arg(long, value_name = "TOKEN")]
    pub pad_token: Option<String>,
    #[command(flatten)]
    #[serde(skip)]
    pub output: OutputOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// End to end, cut every L tokens
    Wrapped,
    /// Best fit, longest first. Only a document over L is split
    Bfd,
}

/// A chunk's sequences, before they are placed in rows.
struct Unplaced {
    ledger: Ledger,
    sequences: Sequences,
}

impl Worked for Unplaced {
    fn tokens(&self) -> u64 {
        self.sequences.tokens.len() as u64
    }
}

impl Pack {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let destination = Destination::claim(&self.output, self.input.shard)?;
        let mut input = Input::open(&self.input, context)?;
        let is_tokenized = self.input.layout.is_none() && input.dataset.sample[0].contains_key("input_ids");
        let reader = (!is_tokenized).then(|| input.reader(&Layout::ALL)).transpose()?;
        let mut encoding = Encoding::load(&self.text, false, context)?;
        reader.iter().try_for_each(|reader| encoding.require_template(reader.layout))?;
        let layout = if is_tokenized { tokenized::layout(&input, &encoding)? } else { input.layout };
        let strategy =
            self.strategy.unwrap_or(if layout == Some(Layout::Text) { Strategy::Wrapped } else { Strategy::Bfd });
        if strategy == Strategy::Wrapped && layout.is_some_and(|layout| layout != Layout::Text) {
            input
                .notes
                .push("`wrapped` parts answers from their prompts where a row ends, which `bfd` never does".into());
        }
        let length = self.seq_len as usize;
        let padding =
            (!self.no_pad).then(|| encoding.pad_id(self.pad_token.as_deref()).map(|id| (length, id))).transpose()?;

        let (table, mut plan) = (table(destination.format, &table::COLUMNS), Plan::new("pack", self, &input)?);
        plan.set("seq_len", length);
        plan.set("strategy", strategy);
        plan.notes.extend(is_tokenized.then(|| "the rows have `input_ids`, which were packed as they are".into()));
        encoding.describe(&mut plan);

        Output::begin(destination, plan, &table, Some(&input))?.fill(|output| {
            encoding.follow(output);
            let row = |fields: Fields, warnings: &mut Warnings| {
                let (mut sequences, may_split) = match &reader {
                    Some(reader) => {
                        let record = encoding.record(reader, fields)?;
                        let is_document = matches!(record, Record::Document(_));
                        (encoding.tokens(record, self.labels.train_on, warnings)?, is_document)
                    }
                    None => tokenized::read(&fields)?,
                };
                let (limit, mut cut) =
                    (if may_split || strategy == Strategy::Wrapped { usize::MAX } else { length }, 0);
                for tokens in &mut sequences {
                    cut += tokens.fit(limit, self.labels.overflow, encoding.tokenizer.bos, warnings)?.len();
                    require_labels(tokens)?;
                }
                Ok((sequences, cut))
            };
            let pass = Pass { skip: output.tally().rows_read, ..input.pass("tokenizing") };
            input.process(pass, row, unplaced, |Unplaced { mut ledger, sequences }| match strategy {
                Strategy::Wrapped => {
                    let (rows, splits) = wrap(output.carry(), &sequences, length);
                    ledger.tally.count(Count::Splits, splits as usize);
                    output.write(part(&table, length, ledger, rows)?)
                }
                Strategy::Bfd => self.spool(output, ledger, &sequences),
            })?;
            match strategy {
                Strategy::Wrapped => {
                    let last = last_row(std::mem::take(output.carry()), Rows::default(), padding);
                    output.write(part(&table, length, Ledger::default(), last)?)
                }
                Strategy::Bfd => self.place(output, &table, padding, context),
            }
        })
    }
}

fn unplaced(outcomes: Vec<Outcome<(Vec<Tokens>, usize)>>) -> Result<Unplaced> {
    let Chunk { mut ledger, values, .. } = Chunk::from_iter(outcomes);
    let total = values.iter().flat_map(|(texts, _)| texts).map(|tokens| tokens.ids.len()).sum();
    let mut sequences = Sequences { tokens: Vec::with_capacity(total), lengths: Vec::new() };
    for (texts, cut) in values {
        for tokens in texts {
            ledger.tally.count_text(tokens.ids.len());
            sequences.push(&tokens);
        }
        if cut > 0 {
            ledger.tally.count(Count::TokensCut, cut);
        }
    }
    Ok(Unplaced { ledger, sequences })
}

/// Adds what is left of a wrapped stream to `rows`.
pub(crate) fn last_row(carry: Sequences, mut rows: Rows, padding: Option<(usize, u32)>) -> Rows {
    if !carry.tokens.is_empty() {
        carry.iter().for_each(|sequence| rows.push(sequence));
        rows.close(padding);
    }
    rows
}
