//! `pack`: rows of one length.

mod best_fit;
mod rows;
mod table;
mod tokenized;
mod wrapped;

use rows::{Rows, Texts};
pub(crate) use table::{part, table, with_seq_lengths_for};
use tokenmill_data::{Fields, InputOptions, Layout};
use tokenmill_record::{Rejection, Warning, Warnings};
use tokenmill_text::pack::{Padding, Sequences};
use tokenmill_text::{LabelOptions, Overflow, TextOptions, Tokens};
pub(crate) use wrapped::last_row;

use super::encoding::{NOTHING_TO_LEARN, require_labels};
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
        let (rows, mut encoding) = Rows::open(self, &mut input, context)?;
        let default_strategy = match rows.layout() {
            Some(Layout::Text) => Strategy::Wrapped,
            Some(_) => Strategy::Bfd,
            // The first release went by the last of several files.
            None => destination.earlier_settings().and_then(|earlier| earlier.strategy).unwrap_or(Strategy::Bfd),
        };
        let strategy = self.strategy.unwrap_or(default_strategy);
        let length = self.seq_len as usize;
        let mut padding = None;
        if !self.no_pad {
            padding = Some(Padding { length, token: encoding.pad_id(self.pad_token.as_deref())? });
        }

        let table = table(destination.format, &table::COLUMNS);
        let mut plan = Plan::new(self.settings(&rows), &input)?;
        plan.settings.seq_len = Some(length);
        plan.settings.strategy = Some(strategy);
        plan.notes.extend(self.notes(&rows, strategy));
        encoding.describe(&mut plan);

        Output::begin(destination, plan, &table, Some(&input))?.fill(|output| {
            encoding.use_start_date(output);
            let row = |fields: Fields, warnings: &mut Warnings| {
                let Texts { mut sequences, are_documents, were_packed } = rows.texts(fields, &encoding, warnings)?;
                let fit = |index: usize, tokens: &mut Tokens, warnings: &mut Warnings| {
                    let may_split = are_documents[index] || strategy == Strategy::Wrapped;
                    let limit = if may_split { usize::MAX } else { length };
                    // An earlier packing may have cut off a piece that has no label.
                    let needs_labels = !were_packed || !tokens.learned.is_empty();
                    let cut = tokens.fit(limit, self.labels.overflow, encoding.tokenizer.bos, warnings)?;
                    if needs_labels {
                        require_labels(tokens)?;
                    }
                    Ok(cut.len())
                };
                let cut = if were_packed {
                    keep_those_that_fit(&mut sequences, fit, warnings)?
                } else {
                    let cuts = sequences.iter_mut().enumerate().map(|(index, tokens)| fit(index, tokens, warnings));
                    cuts.sum::<Result<_, _>>()?
                };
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

    fn notes(&self, rows: &Rows, strategy: Strategy) -> Vec<String> {
        let layout = rows.layout();
        let mut notes = Vec::new();
        if strategy == Strategy::Wrapped && layout.is_some_and(|layout| layout != Layout::Text) {
            notes.push(
                "`--strategy wrapped` can split a chat across two rows. `--strategy bfd` keeps each chat whole".into(),
            );
        }
        if rows.leave_out_responses() {
            let which = if layout.is_some() { "best response" } else { "first response" };
            notes.push(format!("only each row's {which} is packed. `--responses all` packs the others too"));
        }
        let splits_every_text = strategy == Strategy::Wrapped || layout == Some(Layout::Text);
        if splits_every_text && self.labels.overflow != Overflow::Drop {
            notes.push("`--overflow` had no effect, since long texts are split across rows".into());
        }
        if self.no_pad && self.pad_token.is_some() {
            notes.push("`--pad-token` had no effect with `--no-pad`".into());
        }
        notes
    }

    /// The length and the strategy are stored beside these, as resolved.
    fn settings(&self, rows: &Rows) -> JobSettings {
        let best_response_only = rows.leave_out_responses();
        let reworks_ids = matches!(rows, Rows::Tokenized(tokenized) if tokenized.are_reworked);
        let Self { input: _, text: _, output: _, seq_len: _, strategy: _, responses: _, labels, no_pad, pad_token } =
            self.clone();
        JobSettings::Pack(PackSettings::Native { labels, no_pad, pad_token, best_response_only, reworks_ids })
    }
}

/// The sequences of a packed row have nothing to do with each other, so the row is dropped only if none is left to learn.
/// Returns how many tokens it has lost.
fn keep_those_that_fit(
    sequences: &mut Vec<Tokens>,
    fit: impl Fn(usize, &mut Tokens, &mut Warnings) -> Result<usize, Rejection>,
    warnings: &mut Warnings,
) -> Result<usize, Rejection> {
    let mut lost = 0;
    let mut first_rejection = None;
    for (index, mut tokens) in std::mem::take(sequences).into_iter().enumerate() {
        let length = tokens.ids.len();
        match fit(index, &mut tokens, warnings) {
            Ok(cut) => {
                lost += cut;
                sequences.push(tokens);
            }
            Err(rejection) => {
                lost += length;
                first_rejection.get_or_insert(rejection);
            }
        }
    }
    if sequences.iter().all(|tokens| tokens.learned.is_empty()) {
        return Err(first_rejection.unwrap_or(Rejection::Dropped(NOTHING_TO_LEARN)));
    }
    if first_rejection.is_some() {
        warnings.add(Warning::SequenceLeftOut);
    }
    Ok(lost)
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
