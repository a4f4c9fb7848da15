//! The read-outs that share one pass.

use std::collections::HashSet;

use bytesize::ByteSize;
use tokenmill_data::Fields;
use tokenmill_data::sink::Format;
use tokenmill_model::{Checkpoint, check_unused_tensors};
use tokenmill_record::{Fault, Rejection, Warnings};
use tokenmill_text::TextOptions;

use super::columns::Column;
use super::read_out::{Prepared, ReadOut};
use super::setup::Setup;
use super::{Embed, Logprobs, Score, Similarity};
use crate::account::wording::counted;
use crate::input::Outcome;
use crate::options::ModelJob;
use crate::output::{Destination, IDS, ResponseCounts};
use crate::{Error, Result};

/// They are held as f64 until the row is written.
const MAX_ROW_VALUES: usize = 1 << 29;
const IGNORED_TENSORS_SHOWN: usize = 4;

/// The job's own read-out, and then those of `--also`.
pub(super) struct ReadOuts {
    pub each: Vec<Box<dyn ReadOut>>,
    pub columns: Vec<Column>,
}

/// What a first pass over the rows has found.
pub(super) struct Totals {
    pub tokens: u64,
    /// How many layers the deepest read needs.
    pub depth: usize,
    /// What the user is told of a result that has values for each token.
    pub size: Option<String>,
}

impl ReadOuts {
    pub fn with_others(own: Box<dyn ReadOut>, setup: &mut Setup) -> Result<Self> {
        let mut each = vec![own];
        for job in &setup.options.also {
            // The setup has the input and the text, so only their own defaults are taken from these.
            let input = setup.input.options.clone();
            let text = TextOptions::default();
            each.push(match job {
                ModelJob::Similarity => {
                    let limit = Similarity::DEFAULT_MAX_LENGTH;
                    setup.input.notes.push(format!(
                        "`--also similarity` has its own limit of {limit} tokens, whatever `--max-length` says"
                    ));
                    Similarity::new(input, text).read_out(setup, false)
                }
                ModelJob::Embed => Box::new(Embed::new(input, text).read_out(setup)?),
                ModelJob::Score => Box::new(Score::new(input, text).read_out(setup)?),
                ModelJob::Logprobs => Logprobs::new(input, text).read_out(setup, true)?,
            });
        }
        let columns: Vec<Column> = each.iter().flat_map(|read_out| read_out.columns()).collect();
        for (index, Column { name, .. }) in columns.iter().enumerate() {
            if columns[..index].iter().any(|earlier| earlier.name == *name) {
                return Err(Error::Usage(format!("with `--also`, two jobs would write the column `{name}`")));
            }
        }
        Ok(Self { each, columns })
    }

    pub fn unused_tensors_note(&self, checkpoint: &Checkpoint) -> Result<Option<String>> {
        let mut ignored = check_unused_tensors(checkpoint, self.each[0].head())?;
        for read_out in &self.each[1..] {
            let also_ignored: HashSet<_> = check_unused_tensors(checkpoint, read_out.head())?.into_iter().collect();
            ignored.retain(|tensor| also_ignored.contains(tensor));
        }
        let count = counted(ignored.len() as u64, "tensor");
        let first = tokenmill_record::quoted(ignored.iter().take(IGNORED_TENSORS_SHOWN));
        Ok((!ignored.is_empty()).then(|| format!("the job does not use {count} of the checkpoint, such as {first}")))
    }

    pub fn prepare(&self, setup: &Setup, fields: Fields, warnings: &mut Warnings) -> Result<Prepared<'_>, Rejection> {
        let for_others: Vec<Fields> = self.each[1..].iter().map(|_| fields.clone()).collect();
        let mut prepared = self.each[0].prepare(setup, fields, warnings)?;
        for (read_out, fields) in self.each[1..].iter().zip(for_others) {
            prepared = prepared.and(read_out.prepare(setup, fields, warnings)?);
        }
        check_vocabulary(setup, &prepared)?;
        if value_count(setup, &prepared) > MAX_ROW_VALUES {
            return Err(Rejection::Dropped("over the limit of 2^29 values for one row"));
        }
        Ok(prepared)
    }

    /// Goes over every row once, and refuses a result that its format or its disk cannot hold.
    pub fn survey(&self, setup: &Setup, destination: &Destination) -> Result<Totals> {
        let has_token_axis = self.columns.iter().any(|column| column.token_axis.is_some());
        if has_token_axis && destination.format.is_tensors() {
            return Err(Error::Usage(
                "values for each token differ in length, which a file of tensors cannot hold. Write Parquet".into(),
            ));
        }
        let has_ids_and_labels = self.columns.iter().any(|column| column.name == IDS);
        let count = |fields, warnings: &mut _| {
            let prepared = self.prepare(setup, fields, warnings)?;
            let tokens: usize = prepared.sequences.iter().map(|sequence| sequence.tokens.len()).sum();
            let mut values = value_count(setup, &prepared);
            if has_ids_and_labels {
                values += prepared.sequences[..prepared.texts].iter().map(|text| 2 * text.tokens.len()).sum::<usize>();
            }
            let depth = prepared.sequences.iter().map(|sequence| sequence.depth(setup.facts.layers)).max().unwrap_or(0);
            Ok((prepared.texts, tokens as u64, values as u64, depth))
        };
        let mut totals = Totals { tokens: 0, depth: 0, size: None };
        let mut all_values = 0;
        let mut counts = ResponseCounts::default();
        setup.input.process(setup.input.pass("checking"), count, Ok, |outcomes| {
            for Outcome { row, result, .. } in outcomes {
                let Ok((responses, tokens, values, depth)) = result else { continue };
                totals.tokens += tokens;
                totals.depth = totals.depth.max(depth);
                all_values += values;
                if destination.format.is_tensors() {
                    counts.add(row, responses)?;
                }
            }
            Ok(())
        })?;
        if has_token_axis {
            // A number takes about this many characters, with its comma.
            let bytes = all_values * if destination.format.is_text() { 12 } else { 4 };
            destination.require_room(bytes)?;
            let is_joined = destination.format == Format::Parquet;
            let joining = if is_joined { ", and twice that while its parts are joined" } else { "" };
            totals.size = Some(format!("the result takes about {}{joining}", ByteSize(bytes)));
        }
        Ok(totals)
    }
}

/// A tokenizer may have a few more ids than its model has rows, which only some texts bring out.
fn check_vocabulary(setup: &Setup, prepared: &Prepared) -> Result<(), Fault> {
    let tokenizer = &setup.encoding.tokenizer;
    let vocabulary = setup.facts.vocabulary;
    let mut tokens = prepared.sequences.iter().flat_map(|sequence| &sequence.tokens);
    match tokens.find(|&&token| token as usize >= vocabulary && !tokenizer.added.contains(&token)) {
        Some(&token) => Err(Fault::new(format!(
            "the token {:?} has the id {token}, which is outside the model's {vocabulary} embeddings. \
             Does the tokenizer belong to this model?",
            tokenizer.spelling(token)
        ))),
        None => Ok(()),
    }
}

fn value_count(setup: &Setup, prepared: &Prepared) -> usize {
    prepared.sequences.iter().map(|sequence| sequence.value_count(setup.facts.hidden)).sum()
}
