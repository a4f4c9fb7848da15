//! `embed`: the states that a reward head or a gate is trained on.

use serde_json::Value;
use tokenmill_data::{Fields, InputOptions, Layout, as_boolean, as_number};
use tokenmill_model::{Dtype, Read, Readings, Sequence};
use tokenmill_record::{Fault, Rejection, Warnings};
use tokenmill_text::{Overflow, TextOptions};

use super::columns::{Cell, Column, Stored};
use super::read_out::{Prepared, ReadOut};
use super::run::run;
use super::setup::{Needs, Setup};
use super::whole_texts::{WholeText, WholeTexts};
use crate::options::{EngineOptions, JobSettings, LayerSet, OutputOptions, Pool};
use crate::output::Destination;
use crate::{Context, Error, Finished, Result};

const SENTENCE_TRANSFORMERS_NOTE: &str = "these are hidden states, without the pooling and normalisation of \
    sentence-transformers' `modules.json`. Such an encoder's embedding is mostly `layer_embeddings` under `--pool mean`, \
    with its `max_seq_length` as `--max-length`. A decoder's is mostly `embeddings`";

/// The hidden states of each conversation's last token, and of the token after its last user message.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embed {
    pub input: InputOptions,
    pub text: TextOptions,
    pub engine: EngineOptions,
    pub output: OutputOptions,
    /// Source columns to copy to the result, or `all`.
    pub keep: Vec<String>,
    /// The most tokens in a conversation. 0 is no limit.
    pub max_length: usize,
    /// By default a longer one is dropped, or for an encoder cut on the right.
    pub overflow: Option<Overflow>,
    /// Numeric columns to write as `labels`, with NaN for null. Rows are then single conversations.
    pub labels: Vec<String>,
    /// Those of `layer_embeddings`. Without the last among them, the pass stops early and gives no final states.
    pub layers: Option<LayerSet>,
    /// By default it is the token that `embeddings` is of.
    pub pool: Option<Pool>,
}

impl Embed {
    pub const DEFAULT_MAX_LENGTH: usize = 8192;

    pub fn new(input: InputOptions, text: TextOptions) -> Self {
        Self {
            input,
            text,
            engine: EngineOptions::default(),
            output: OutputOptions::default(),
            keep: Vec::new(),
            max_length: Self::DEFAULT_MAX_LENGTH,
            overflow: None,
            labels: Vec::new(),
            layers: None,
            pool: None,
        }
    }

    pub fn run(&self, context: &Context) -> Result<Finished> {
        let destination = Destination::claim(&self.output, self.input.shard, context)?;
        let mut setup = Setup::new(&self.input, &self.text, &self.engine, Needs::States, context)?;
        let read_out = self.read_out(&mut setup)?;
        let settings = self.settings(read_out.texts.overflow);
        run(setup, Box::new(read_out), settings, &self.keep, destination)
    }

    pub(super) fn read_out(&self, setup: &mut Setup) -> Result<States> {
        let layout = setup.reader.layout;
        if !self.labels.is_empty() && layout.has_responses() {
            return Err(Error::Usage(format!("`--labels` is for single conversations, and the layout is `{layout}`")));
        }
        let layer_count = setup.facts.layers;
        let depths = self.depths(layer_count)?;
        let reads_final_states = depths.is_empty() || depths.contains(&layer_count);
        if !reads_final_states {
            setup
                .input
                .notes
                .push("the pass stopped at the deepest of `--layers`. Add -1 to them for `embeddings`".into());
        }
        if setup.encoding.repo.has("modules.json") {
            setup.input.notes.push(SENTENCE_TRANSFORMERS_NOTE.into());
        }
        let mut texts = WholeTexts::new(setup, self.max_length, self.overflow, Overflow::Drop)?;
        texts.finds_gating_token = reads_final_states && layout != Layout::Text && !setup.facts.is_encoder;
        Ok(States {
            texts,
            reads_final_states,
            depths,
            layer_count,
            pool: self.pool,
            labels: self.labels.iter().map(|name| setup.input.column_key("--labels", name)).collect::<Result<_>>()?,
            hidden: setup.facts.hidden,
            stored: if setup.facts.dtype == Dtype::Bf16 { Stored::Bf16 } else { Stored::F32 },
        })
    }

    /// For each of the layers, how many come before its states.
    fn depths(&self, layer_count: usize) -> Result<Vec<usize>> {
        let count = layer_count as i64 + 1;
        let depth = |&layer: &i64| match layer {
            _ if (-count..count).contains(&layer) => Ok(layer.rem_euclid(count) as usize),
            _ => {
                Err(Error::Usage(format!("`--layers` has {layer}, and this model's states go from 0 to {layer_count}")))
            }
        };
        match &self.layers {
            Some(LayerSet::All) => Ok((0..=layer_count).collect()),
            Some(LayerSet::Listed(layers)) => layers.iter().map(depth).collect(),
            None => Ok(self.pool.map(|_| layer_count).into_iter().collect()),
        }
    }

    fn settings(&self, overflow: Overflow) -> JobSettings {
        let Self {
            input: _,
            text: _,
            engine: _,
            output: _,
            overflow: _,
            ref keep,
            max_length,
            ref labels,
            ref layers,
            pool,
        } = *self;
        JobSettings::Embed {
            job: keep.into(),
            max_length,
            overflow,
            labels: labels.clone(),
            layers: layers.clone(),
            pool,
        }
    }
}

pub(super) struct States {
    texts: WholeTexts,
    reads_final_states: bool,
    /// Those of `layer_embeddings`.
    depths: Vec<usize>,
    layer_count: usize,
    pool: Option<Pool>,
    /// The dataset's own spelling of each column.
    labels: Vec<String>,
    hidden: usize,
    stored: Stored,
}

impl States {
    /// One for each column of final states, and then one for each of the layers.
    fn sequence(&self, WholeText { sequence, summary, gate }: WholeText) -> Sequence {
        let length = sequence.tokens.len();
        let final_positions = self.reads_final_states.then_some(summary).into_iter().chain(gate);
        let of_layer = |&depth: &usize| {
            let read = match self.pool {
                None => Read::state(summary),
                Some(Pool::Last) => Read::state(length - 1),
                Some(Pool::Mean) => Read::sum(0..length),
                Some(Pool::None) => Read::states(0..length),
            };
            if depth == self.layer_count { read } else { read.after_layers(depth).without_final_norm() }
        };
        Sequence {
            reads: final_positions.map(Read::state).chain(self.depths.iter().map(of_layer)).collect(),
            ..sequence
        }
    }

    fn cells(&self, readings: Readings, lengths: Vec<usize>, labels: Vec<f64>) -> Vec<Cell> {
        let final_count = readings[0].len() - self.depths.len();
        let column = |read: usize| readings.iter().flat_map(|text| &text[read]).copied().collect();
        let mut cells: Vec<Cell> = (0..final_count).map(column).collect();
        if !self.depths.is_empty() {
            let mut of_layers = Cell::default();
            for (reads, length) in readings.into_iter().zip(lengths) {
                let divisor = if self.pool == Some(Pool::Mean) { length as f64 } else { 1.0 };
                of_layers.push(length, reads.into_iter().skip(final_count).flatten().map(|value| value / divisor));
            }
            cells.push(of_layers);
        }
        if !labels.is_empty() {
            cells.push(labels.into());
        }
        cells
    }
}

impl ReadOut for States {
    fn columns(&self) -> Vec<Column> {
        let has_labels = !self.labels.is_empty();
        let states = |name, shape| Column { per_response: !has_labels, shape, ..Column::per_row(name, self.stored) };
        let mut columns = Vec::new();
        if self.reads_final_states {
            columns.push(states("embeddings", vec![self.hidden]));
        }
        if self.texts.finds_gating_token {
            columns.push(states("prompt_embeddings", vec![self.hidden]));
        }
        if !self.depths.is_empty() {
            let token_axis = (self.pool == Some(Pool::None)).then_some(1);
            columns.push(Column { token_axis, ..states("layer_embeddings", vec![self.depths.len(), self.hidden]) });
        }
        if has_labels {
            let shape = vec![self.labels.len()];
            columns.push(Column { shape, may_be_nan: true, ..Column::per_row("labels", Stored::F32) });
        }
        columns
    }

    fn prepare(&self, setup: &Setup, fields: Fields, warnings: &mut Warnings) -> Result<Prepared<'_>, Rejection> {
        let label = |name: &String| label(fields.get(name).unwrap_or_default()).map_err(|fault| fault.within(name));
        let labels = self.labels.iter().map(label).collect::<Result<_, _>>()?;
        let record = setup.encoding.record(&setup.reader, fields, warnings)?;
        let texts = self.texts.texts(&setup.encoding, record, warnings)?;
        let sequences: Vec<Sequence> = texts.into_iter().map(|text| self.sequence(text)).collect();
        let lengths = sequences.iter().map(|sequence| sequence.tokens.len()).collect();
        Ok(Prepared::new(sequences, move |readings, _| self.cells(readings, lengths, labels)))
    }
}

/// A CSV file may have made a string of it.
fn label(value: &Value) -> Result<f64, Fault> {
    if value.is_null() || value.as_str().is_some_and(|text| text.trim().is_empty()) {
        return Ok(f64::NAN);
    }
    match as_boolean(value).map(f64::from).or_else(|| as_number(value)) {
        Some(number) if (number as f32).is_finite() => Ok(number),
        Some(_) => Err(Fault::new("it is too large for f32")),
        None => Err(Fault::expected("a number", value)),
    }
}
