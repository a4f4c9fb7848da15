//! `embed`: the states that a reward head or a gate is trained on.

use serde::Serialize;
use serde_json::Value;
use tokenmill_data::{Fault, Fields, Layout, Record, Rejection, as_number};
use tokenmill_model::{Precision, Read, Sequence};
use tokenmill_text::{Overflow, TrainOn, Warnings};

use super::columns::{Column, Stored};
use super::{ANY_LAYOUT, ModelJob, Readout, RowReadings, Setup, limit, require_tokens};
use crate::tally::Tally;
use crate::{Context, Error, Finished, Result};

#[derive(Clone, Debug, clap::Args, Serialize)]
pub struct Embed {
    #[command(flatten)]
    pub job: ModelJob,
    /// The most tokens in a conversation. 0 is no limit
    #[arg(long, value_name = "N", default_value_t = 8192, help_heading = "Embeddings")]
    pub max_length: usize,
    /// What becomes of a row that is too long
    #[arg(long, value_enum, default_value_t, help_heading = "Embeddings")]
    pub overflow: Overflow,
    /// Numeric columns to write as `labels`, with NaN for null. Rows are then single conversations, and states [N, H]
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',', help_heading = "Embeddings")]
    pub labels: Vec<String>,
}

impl Embed {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let ready = self.job.set_up(ANY_LAYOUT, context)?;
        let (setup, layout) = (&ready.1, ready.1.reader.layout);
        if !self.labels.is_empty() && layout.has_responses() {
            return Err(Error::Usage(format!("`--labels` is for single conversations, and the layout is `{layout}`")));
        }
        let readout = States {
            options: self,
            labels: self.labels.iter().map(|name| setup.input.column_key("--labels", name)).collect::<Result<_>>()?,
            has_prompt: layout != Layout::Text,
            hidden: setup.checkpoint.config.geometry.hidden,
            stored: if setup.placement.precision == Precision::Bf16 { Stored::Bf16 } else { Stored::F32 },
        };
        self.job.run("embed", self, ready, &readout)
    }
}

struct States<'a> {
    options: &'a Embed,
    labels: Vec<String>,
    has_prompt: bool,
    hidden: usize,
    stored: Stored,
}

impl Readout for States<'_> {
    type Note = Vec<f64>;

    fn columns(&self) -> Vec<Column> {
        let states = |name| Column {
            per_response: self.labels.is_empty(),
            ..Column::per_response(name, self.stored, [self.hidden])
        };
        let labels =
            Column { shape: vec![self.labels.len()], may_be_nan: true, ..Column::per_row("labels", Stored::F32) };
        let optional =
            [self.has_prompt.then(|| states("prompt_embeddings")), (!self.labels.is_empty()).then_some(labels)];
        [states("embeddings")].into_iter().chain(optional.into_iter().flatten()).collect()
    }

    fn prepare(
        &self,
        setup: &Setup,
        fields: Fields,
        warnings: &mut Warnings,
    ) -> Result<(Vec<Sequence>, Vec<f64>), Rejection> {
        let label = |name: &String| match fields.get(name).unwrap_or_default() {
            Value::Null => Ok(f64::NAN),
            Value::String(text) if text.trim().is_empty() => Ok(f64::NAN),
            Value::Bool(flag) => Ok(f64::from(*flag)),
            other => as_number(other).ok_or_else(|| Fault::expected("a number", other).within(name)),
        };
        let labels = self.labels.iter().map(label).collect::<Result<_, _>>()?;
        let record = setup.encoding.record(&setup.reader, fields)?;
        let cut = (limit(self.options.max_length), self.options.overflow);
        Ok((whole_texts(setup, record, cut, self.has_prompt, warnings)?, labels))
    }

    fn finish(&self, labels: Vec<f64>, readings: RowReadings, _: &mut Tally) -> Vec<Vec<f64>> {
        let states =
            (0..readings[0].len()).map(|read| readings.iter().flat_map(|reads| &reads[read]).copied().collect());
        states.chain((!labels.is_empty()).then_some(labels)).collect()
    }
}

/// Each of the record's texts, read at its last token and then, `with_gate`, at its gating token.
pub(super) fn whole_texts(
    setup: &Setup,
    record: Record,
    (limit, overflow): (usize, Overflow),
    with_gate: bool,
    warnings: &mut Warnings,
) -> Result<Vec<Sequence>, Rejection> {
    let (encoding, gated) = (&setup.encoding, with_gate.then(|| record.clone()));
    let conversations: Vec<_> =
        if let Some(Record::Chat(chat)) = &gated { chat.conversations().collect() } else { Vec::new() };
    let mut sequences = Vec::new();
    for (index, text) in encoding.texts(record, TrainOn::All, warnings)?.iter().enumerate() {
        let (mut tokens, gate) = match &gated {
            None => (encoding.encode(text)?, None),
            Some(record) => {
                let (tokens, offsets) = encoding.encode_with_offsets(text)?;
                let gate = match record {
                    Record::Chat(chat) => encoding.gating_position(&conversations[index], chat, &offsets)?,
                    Record::Completion { prompt, .. } => {
                        offsets.partition_point(|token| token.start < prompt.len()).saturating_sub(1)
                    }
                    Record::Document(_) => return Err(Rejection::Dropped("no user message")),
                };
                (tokens, Some(gate))
            }
        };
        let removed = tokens.fit(limit, overflow, encoding.tokenizer.bos, warnings)?;
        if gate.is_some_and(|gate| removed.contains(&gate)) {
            return Err(Rejection::Dropped("the gating token is cut off"));
        }
        let gate = gate.map(|gate| if gate < removed.start { gate } else { gate - removed.len() });
        let reads = [require_tokens(&tokens.ids)?].into_iter().chain(gate).map(Read::state).collect();
        sequences.push(Sequence { tokens: tokens.ids, reads });
    }
    Ok(sequences)
}
