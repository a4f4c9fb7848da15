//! `pack`: rows of one length.

mod best_fit;
mod table;
mod tokenized;
mod wrapped;

pub(crate) use table::{part, table};
use tokenized::Tokenized;
use tokenmill_data::{Fields, InputOptions, Layout, Reader};
use tokenmill_record::{Record, Warning, Warnings};
use tokenmill_text::pack::{Padding, Sequences};
use tokenmill_text::{LabelOptions, Overflow, TextOptions, Tokens};
pub(crate) use wrapped::last_row;

use super::encoding::{Encoding, require_labels};
use crate::account::Ledger;
use crate::input::{Chunk, Input, Outcome, Pass, Worked};
use crate::options::{JobSettings, OutputOptions, PackSettings, Responses, Strategy};
use crate::output::{Destination, Output, Plan};
use crate::{Context, Count, Error, Finished, Result};

/// The longest row that is packed or padded.
pub(crate) const MAX_ROW_TOKENS: u32 = 1 << 24;

/// Rows of one length, packed from documents, chats or rows that have `input_ids`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pack {
    pub input: InputOptions,
    pub text: TextOptions,
    pub labels: LabelOptions,
    pub output: OutputOptions,
    /// The tokens in each row.
    pub seq_len: u32,
    /// By default it is wrapped for documents, and best fit for all else.
    pub strategy: Option<Strategy>,
    pub responses: Responses,
    /// Leave rows short, as TRL's padding-free collator needs them.
    pub no_pad: bool,
    /// The token to pad with. By default it is the tokenizer's pad token, else EOS.
    pub pad_token: Option<String>,
}

enum Rows {
    Text(Box<Reader>),
    Tokenized(Tokenized),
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
    pub fn new(input: InputOptions, text: TextOptions, seq_len: u32) -> Self {
        Self {
            input,
            text,
            labels: LabelOptions::default(),
            output: OutputOptions::default(),
            seq_len,
            strategy: None,
            responses: Responses::default(),
            no_pad: false,
            pad_token: None,
        }
    }

    pub fn run(&self, context: &Context) -> Result<Finished> {
        if !(1..=MAX_ROW_TOKENS).contains(&self.seq_len) {
            return Err(Error::Usage(format!(
                "`--seq-len {}`: expected a number from 1 to {MAX_ROW_TOKENS}",
                self.seq_len
            )));
        }
        let destination = Destination::claim(&self.output, self.input.shard, context)?;
        let mut input = Input::open(&self.input, context)?;
        let reader = if Tokenized::fits(&input) { None } else { Some(input.reader(&Layout::ALL)?) };
        let mut encoding = Encoding::load(&self.text, context)?;
        let rows = match reader {
            Some(reader) => {
                encoding.require_template(reader.layout)?;
                Rows::Text(reader.into())
            }
            None => Rows::Tokenized(Tokenized::open(&mut input, &encoding, self.labels.train_on)?),
        };
        let (layout, has_responses) = match &rows {
            Rows::Text(reader) => (Some(reader.layout), reader.layout.has_responses()),
            Rows::Tokenized(tokenized) => (tokenized.layout, tokenized.has_responses),
        };
        let strategy =
            self.strategy.unwrap_or(if layout == Some(Layout::Text) { Strategy::Wrapped } else { Strategy::Bfd });
        if strategy == Strategy::Wrapped && layout.is_some_and(|layout| layout != Layout::Text) {
            input.notes.push(
                "`--strategy wrapped` can split a chat across two rows. `--strategy bfd` keeps each chat whole".into(),
            );
        }
        let best_only = has_responses && self.responses == Responses::Best;
        if best_only {
            if let Rows::Tokenized(tokenized) = &rows {
                tokenized.require_best_first(&input.dataset.sample)?;
            }
            let which = if layout.is_some() { "best response" } else { "first response" };
            input.notes.push(format!("only each row's {which} is packed. `--responses all` packs the others too"));
        }
        let length = self.seq_len as usize;
        let mut padding = None;
        if !self.no_pad {
            padding = Some(Padding { length, token: encoding.pad_id(self.pad_token.as_deref())? });
        }

        let table = table(destination.format, &table::COLUMNS);
        let mut plan = Plan::new(self.settings(&rows, best_only), &input)?;
        plan.settings.seq_len = Some(length);
        plan.settings.strategy = Some(strategy);
        let splits_every_text = strategy == Strategy::Wrapped || layout == Some(Layout::Text);
        if splits_every_text && self.labels.overflow != Overflow::Drop {
            plan.notes.push("`--overflow` had no effect, since long texts are split across rows".into());
        }
        if self.no_pad && self.pad_token.is_some() {
            plan.notes.push("`--pad-token` had no effect with `--no-pad`".into());
        }
        encoding.describe(&mut plan);

        Output::begin(destination, plan, &table, Some(&input))?.fill(|output| {
            encoding.use_start_date(output);
            let row = |fields: Fields, warnings: &mut Warnings| {
                let (mut sequences, may_split) = match &rows {
                    Rows::Text(reader) => {
                        let mut record = encoding.record_to_learn(reader, fields, warnings)?;
                        if best_only {
                            keep_best_response(&mut record, warnings);
                        }
                        let is_document = matches!(record, Record::Document(_));
                        (encoding.tokens(record, self.labels.train_on, warnings)?, is_document)
                    }
                    Rows::Tokenized(tokenized) => tokenized.texts(&fields)?,
                };
                if best_only {
                    sequences.truncate(1);
                }
                let limit = if may_split || strategy == Strategy::Wrapped { usize::MAX } else { length };
                let mut cut = 0;
                for tokens in &mut sequences {
                    cut += tokens.fit(limit, self.labels.overflow, encoding.tokenizer.bos, warnings)?.len();
                }
                // An earlier packing may have cut off a piece that has no label.
                let is_packed = matches!(&rows, Rows::Tokenized(tokenized) if tokenized.is_packed);
                if !is_packed || sequences.iter().all(|tokens| tokens.learned.is_empty()) {
                    sequences.iter().try_for_each(require_labels)?;
                }
                Ok((sequences, cut))
            };
            let pass = Pass { skip: output.tally().rows_read, ..input.pass("tokenizing") };
            match strategy {
                Strategy::Wrapped => wrapped::place(output, &table, length, padding, context.threads(), |feed| {
                    input.process(pass, row, unplaced, feed)
                }),
                Strategy::Bfd => {
                    input.process(pass, row, unplaced, |Unplaced { ledger, sequences }| {
                        best_fit::spool(output, self.seq_len, ledger, &sequences)
                    })?;
                    best_fit::place(output, &table, self.seq_len, self.input.seed, padding, context)
                }
            }
        })
    }

    /// The length and the strategy are stored beside these, as resolved.
    fn settings(&self, rows: &Rows, best_response_only: bool) -> JobSettings {
        let reworks_ids = matches!(rows, Rows::Tokenized(tokenized) if tokenized.are_reworked());
        let Self { input: _, text: _, output: _, seq_len: _, strategy: _, responses: _, labels, no_pad, pad_token } =
            self.clone();
        JobSettings::Pack(PackSettings::Native { labels, no_pad, pad_token, best_response_only, reworks_ids })
    }
}

fn keep_best_response(record: &mut Record, warnings: &mut Warnings) {
    let Record::Chat(chat) = record else { return };
    if chat.best().is_none() && chat.responses.len() > 1 {
        warnings.add(Warning::Unranked);
    }
    let best = chat.responses.swap_remove(chat.best().unwrap_or(0));
    chat.responses = vec![best];
    chat.ranks.clear();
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
