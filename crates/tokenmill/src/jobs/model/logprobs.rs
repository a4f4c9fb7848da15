//! `logprobs`: the log-probability of each response.

use serde::Serialize;
use tokenmill_data::{Fields, Layout, Record, Rejection};
use tokenmill_model::{Read, Sequence, common_prefix};
use tokenmill_text::{Overflow, Text, TrainOn, Warnings};

use super::columns::{Column, Stored};
use super::{ANY_LAYOUT, ModelJob, Needs, Readout, RowReadings, Setup, limit};
use crate::tally::Tally;
use crate::{Context, Finished, Result};

#[derive(Clone, Debug, clap::Args, Serialize)]
pub struct Logprobs {
    #[command(flatten)]
    pub job: ModelJob,
    /// The most tokens in a conversation. 0 is no limit [default: the model's context]
    #[arg(long, value_name = "N", help_heading = "Log-probabilities")]
    pub max_length: Option<usize>,
    /// What becomes of a row that is too long
    #[arg(long, value_enum, default_value_t, help_heading = "Log-probabilities")]
    pub overflow: Overflow,
}

impl Logprobs {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let ready = self.job.set_up(Needs { vocabulary_head: true, ..ANY_LAYOUT }, context)?;
        let readout = Sums {
            limit: limit(self.max_length.unwrap_or(ready.1.checkpoint.config.context)),
            overflow: self.overflow,
            is_pair: Layout::PAIRS.contains(&ready.1.reader.layout),
        };
        self.job.run("logprobs", self, ready, &readout)
    }
}

struct Sums {
    limit: usize,
    overflow: Overflow,
    is_pair: bool,
}

impl Readout for Sums {
    type Note = ();

    fn columns(&self) -> Vec<Column> {
        let sides = ["ref_chosen_logps", "ref_rejected_logps"].into_iter().filter(|_| self.is_pair);
        [Column::per_response("logprobs", Stored::F32, [])]
            .into_iter()
            .chain(sides.map(|name| Column::per_row(name, Stored::F32)))
            .collect()
    }

    fn prepare(
        &self,
        setup: &Setup,
        fields: Fields,
        warnings: &mut Warnings,
    ) -> Result<(Vec<Sequence>, ()), Rejection> {
        let encoding = &setup.encoding;
        let record = encoding.record(&setup.reader, fields)?;
        let prompt = match &record {
            Record::Chat(chat) if !chat.prompt.is_empty() => encoding.prompt(chat, warnings)?,
            Record::Completion { prompt, .. } => Text { text: prompt.clone(), is_plain: true, ..Text::default() },
            _ => Text::default(),
        };
        let (prompt, texts) = (encoding.encode(&prompt)?.ids, encoding.tokens(record, TrainOn::All, warnings)?);
        let start = texts.iter().map(|tokens| common_prefix(&prompt, &tokens.ids)).min().unwrap_or(0);
        let sequence = |mut tokens: tokenmill_text::Tokens| {
            tokens.learned = Vec::from_iter(Some(start..tokens.ids.len()));
            tokens.fit(self.limit, self.overflow, encoding.tokenizer.bos, warnings)?;
            // Nothing predicts a text's first token.
            let targets =
                tokens.learned.pop().map(|range| range.start.max(1)..range.end).filter(|range| !range.is_empty());
            Ok(Sequence {
                reads: vec![Read::LogProb(targets.ok_or(Rejection::Dropped("a response of no tokens"))?)],
                tokens: tokens.ids,
            })
        };
        Ok((texts.into_iter().map(sequence).collect::<Result<_, Rejection>>()?, ()))
    }

    fn finish(&self, (): (), readings: RowReadings, _: &mut Tally) -> Vec<Vec<f64>> {
        let sums: Vec<f64> = readings.concat().concat();
        let sides = sums.iter().filter(|_| self.is_pair).map(|&sum| vec![sum]);
        [sums.clone()].into_iter().chain(sides).collect()
    }
}
