//! What `logprobs` reads, and the columns that it makes of that.

use std::ops::Range;

use tokenmill_data::Fields;
use tokenmill_model::{Head, Read, Readings, Sequence, common_prefix};
use tokenmill_record::{Record, Rejection, Warning, Warnings};
use tokenmill_text::{Overflow, Text, Tokens, TrainOn};

use super::columns::{Cell, Column, Stored};
use super::groups::Groups;
use super::read_out::{Prepared, ReadOut};
use super::setup::Setup;
use crate::account::{Likelihood, Tally};
use crate::job::encoding::Encoding;

pub(super) struct Likelihoods {
    pub limit: usize,
    pub overflow: Overflow,
    pub train_on: Option<TrainOn>,
    pub is_pair: bool,
    pub has_responses: bool,
    pub with_perplexities: bool,
    pub per_token: bool,
    pub top_k: Option<usize>,
    /// The one token after which `--ifd` scores the counted tokens again.
    pub ifd_opening: Option<u32>,
    pub groups: Option<Groups>,
}

/// What the model has given for one text's counted tokens.
#[derive(Default)]
struct Scored {
    log_probs: Vec<f64>,
    entropies: Vec<f64>,
    /// For each run of counted tokens, pairs of a token and its log-probability. They are too large to copy.
    likeliest: Vec<Vec<f64>>,
}

impl Scored {
    fn sum(&self) -> f64 {
        self.log_probs.iter().sum()
    }

    fn mean(&self) -> f64 {
        self.sum() / self.log_probs.len() as f64
    }

    fn likeliest_pairs(&self) -> impl Iterator<Item = [f64; 2]> {
        self.likeliest.iter().flat_map(|run| run.as_chunks().0).copied()
    }
}

impl Likelihoods {
    /// Their learned ranges are the counted tokens.
    fn texts(&self, encoding: &Encoding, record: Record, warnings: &mut Warnings) -> Result<Vec<Tokens>, Rejection> {
        let mut texts = match self.train_on {
            None => scored_texts(encoding, record, self.limit, self.overflow, warnings)?,
            Some(train_on) => encoding.tokens(record, train_on, warnings)?,
        };
        for tokens in &mut texts {
            tokens.fit(self.limit, self.overflow, encoding.tokenizer.bos, warnings)?;
            // Nothing predicts a text's first token.
            tokens.learned.retain_mut(|range| {
                range.start = range.start.max(1);
                range.start < range.end
            });
            if tokens.learned.is_empty() {
                return Err(Rejection::Dropped("nothing to learn"));
            }
        }
        Ok(texts)
    }

    /// Those of one run of counted tokens, in the order that [`Likelihoods::scored`] takes them.
    fn reads(&self, targets: &Range<usize>) -> impl Iterator<Item = Read> + use<> {
        let entropies = self.per_token.then(|| Read::entropies(targets.clone()));
        let likeliest = self.top_k.map(|count| Read::likeliest(targets.clone(), count));
        [Read::log_probs(targets.clone())].into_iter().chain(entropies).chain(likeliest)
    }

    fn scored(&self, reads: Vec<Vec<f64>>) -> Scored {
        let mut scored = Scored::default();
        let mut reads = reads.into_iter();
        while let Some(log_probs) = reads.next() {
            scored.log_probs.extend(log_probs);
            if self.per_token {
                scored.entropies.extend(reads.next().unwrap_or_default());
            }
            if self.top_k.is_some() {
                scored.likeliest.extend(reads.next());
            }
        }
        scored
    }

    /// `alone` has the reading of each text's counted tokens with no prompt.
    fn cells(&self, texts: &[Tokens], scored: &[Scored], alone: Readings) -> Vec<Cell> {
        let of_each = |value: fn(&Scored) -> f64| scored.iter().map(value).collect::<Cell>();
        let mut cells = vec![of_each(Scored::sum)];
        if self.is_pair {
            cells.extend(scored.iter().map(|side| Cell::from(vec![side.sum()])));
        }
        if self.with_perplexities {
            cells.push(of_each(|text| text.log_probs.len() as f64));
            cells.push(of_each(|text| (-text.mean()).exp().min(f32::MAX.into())));
        }
        if self.ifd_opening.is_some() {
            let ratio = |(text, reads): (&Scored, Vec<Vec<f64>>)| {
                (self.scored(reads).mean() - text.mean()).exp().min(f32::MAX.into())
            };
            cells.push(scored.iter().zip(alone).map(ratio).collect());
        }
        if self.per_token || self.top_k.is_some() {
            cells.extend(ids_and_labels(texts));
        }
        if self.per_token {
            cells.push(for_each_token(scored, |text| text.log_probs.iter().copied()));
            cells.push(for_each_token(scored, |text| text.entropies.iter().copied()));
        }
        if self.top_k.is_some() {
            cells.push(for_each_token(scored, |text| text.likeliest_pairs().map(|[token, _]| token)));
            cells.push(for_each_token(scored, |text| text.likeliest_pairs().map(|[_, log_prob]| log_prob)));
        }
        cells
    }
}

fn for_each_token<'a, I: Iterator<Item = f64>>(scored: &'a [Scored], values: impl Fn(&'a Scored) -> I) -> Cell {
    let mut cell = Cell::default();
    // A vector that grows is copied each time.
    cell.values.reserve_exact(scored.iter().map(|text| values(text).count()).sum());
    scored.iter().for_each(|text| cell.push(text.log_probs.len(), values(text)));
    cell
}

fn ids_and_labels(texts: &[Tokens]) -> [Cell; 2] {
    let mut ids = Cell::default();
    let mut labels = Cell::default();
    for tokens in texts {
        let mut own_labels = Vec::new();
        tokens.write_labels(&mut own_labels);
        ids.push(tokens.ids.len(), tokens.ids.iter().copied().map(f64::from));
        labels.push(tokens.ids.len(), own_labels.into_iter().map(f64::from));
    }
    [ids, labels]
}

/// A text's counted tokens, after one other token alone.
fn without_prompt(tokens: &Tokens, opening: u32) -> Sequence {
    let counted = tokens.learned.iter().flat_map(|range| &tokens.ids[range.clone()]).copied();
    let ids: Vec<u32> = [opening].into_iter().chain(counted).collect();
    let reads = vec![Read::log_probs(1..ids.len())];
    Sequence::new(ids, reads)
}

impl ReadOut for Likelihoods {
    fn head(&self) -> Head<'_> {
        Head::Language
    }

    fn columns(&self) -> Vec<Column> {
        let of_text = |name, stored| Column::per_response(name, stored, []);
        let of_tokens = |name, stored, shape: Option<usize>| Column {
            per_response: self.has_responses,
            token_axis: Some(0),
            ..Column::per_response(name, stored, shape)
        };
        let mut columns = vec![of_text("logprobs", Stored::F32)];
        if self.is_pair {
            columns.extend(["ref_chosen_logps", "ref_rejected_logps"].map(|name| Column::per_row(name, Stored::F32)));
        }
        if self.with_perplexities {
            columns.extend([of_text("token_counts", Stored::I32), of_text("perplexities", Stored::F32)]);
        }
        if self.ifd_opening.is_some() {
            columns.push(of_text("ifd", Stored::F32));
        }
        if self.per_token || self.top_k.is_some() {
            columns.extend(["input_ids", "labels"].map(|name| of_tokens(name, Stored::I32, None)));
        }
        if self.per_token {
            columns.extend(["token_logprobs", "token_entropies"].map(|name| of_tokens(name, Stored::F32, None)));
        }
        if self.top_k.is_some() {
            columns.extend([
                of_tokens("top_ids", Stored::I32, self.top_k),
                of_tokens("top_logprobs", Stored::F32, self.top_k),
            ]);
        }
        columns
    }

    fn prepare(&self, setup: &Setup, fields: Fields, warnings: &mut Warnings) -> Result<Prepared<'_>, Rejection> {
        let group = self.groups.as_ref().map(|groups| groups.of(&fields));
        let record = setup.encoding.record(&setup.reader, fields, warnings)?;
        let texts = self.texts(&setup.encoding, record, warnings)?;
        let sequence = |tokens: &Tokens| {
            Sequence::new(tokens.ids.clone(), tokens.learned.iter().flat_map(|run| self.reads(run)).collect())
        };
        let mut sequences: Vec<Sequence> = texts.iter().map(sequence).collect();
        if let Some(opening) = self.ifd_opening {
            sequences.extend(texts.iter().map(|tokens| without_prompt(tokens, opening)));
        }

        let count = texts.len();
        let finish = move |mut readings: Readings, tally: &mut Tally| {
            let alone = readings.split_off(count);
            let scored: Vec<Scored> = readings.into_iter().map(|reads| self.scored(reads)).collect();
            if self.with_perplexities {
                let tokens = scored.iter().map(|text| text.log_probs.len()).sum();
                let likelihood = Likelihood::new(scored.iter().map(Scored::sum).sum(), tokens);
                tally.likelihood = Some(likelihood);
                tally.likelihood_by_group.extend(group.map(|group| (group, likelihood)));
            }
            self.cells(&texts, &scored, alone)
        };
        Ok(Prepared { texts: count, ..Prepared::new(sequences, finish) })
    }
}

/// A record's texts, each with one learned range: its response, from where the prompt and the conversations part.
pub(super) fn scored_texts(
    encoding: &Encoding,
    record: Record,
    limit: usize,
    overflow: Overflow,
    warnings: &mut Warnings,
) -> Result<Vec<Tokens>, Rejection> {
    if let Record::Chat(chat) = &record
        && chat.responses.iter().filter_map(|response| response.last()).any(|last| !last.is_assistant())
    {
        warnings.add(Warning::TurnsAfterAnswer);
    }
    let prompt = match &record {
        Record::Chat(chat) if !chat.prompt.is_empty() => encoding.prompt(chat, warnings)?,
        Record::Completion { prompt, .. } => Text { text: prompt.clone(), is_plain: true, ..Text::default() },
        _ => Text::default(),
    };
    let prompt = encoding.encode(&prompt, warnings)?.ids;
    let mut texts = encoding.tokens(record, TrainOn::All, warnings)?;
    let response_start = texts.iter().map(|tokens| common_prefix(&prompt, &tokens.ids)).min().unwrap_or(0);
    if response_start < prompt.len() {
        warnings.add(Warning::PromptCounted);
    }
    for tokens in &mut texts {
        // As labels, the response's positions follow any cut.
        let response = response_start..tokens.ids.len();
        tokens.learned = vec![response];
        tokens.fit(limit, overflow, encoding.tokenizer.bos, warnings)?;
        if tokens.learned.first().is_none_or(|response| response.start.max(1) >= response.end) {
            return Err(Rejection::Dropped("a response of no tokens"));
        }
    }
    Ok(texts)
}
