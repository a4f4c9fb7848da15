//! The jobs that run a model. Each is a [`Readout`]: what to read from the states, and the columns that makes.

mod columns;
mod embed;
mod logprobs;
mod run;
mod score;
mod similarity;

use std::sync::Arc;

use columns::Column;
pub use embed::Embed;
pub use logprobs::Logprobs;
pub use score::{Layers, Score};
use serde::Serialize;
pub use similarity::Similarity;
use tokenmill_data::{Fields, InputOptions, Layout, Reader, Rejection};
use tokenmill_hub::Kind;
use tokenmill_model::{Checkpoint, Device, Dtype, Placement, Sequence};
use tokenmill_text::{TextOptions, Warnings};

use super::Encoding;
use crate::input::Input;
use crate::output::Destination;
use crate::tally::Tally;
use crate::{Context, Error, KeepOptions, OutputOptions, Result};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Model")]
pub struct EngineOptions {
    /// Where config.json is, for a checkpoint that was published without one
    #[arg(long, value_name = "MODEL")]
    pub model_config: Option<String>,
    /// The type that matrix products take in. Sums, norms and the residual stream are f32 or wider
    #[arg(long, value_enum, default_value_t)]
    pub dtype: Dtype,
    /// auto, cpu, cuda, cuda:N, or cuda:all for a copy of the model on each card
    #[arg(long, default_value = "auto")]
    pub device: Device,
}

/// The options that every model job has.
#[derive(Clone, Debug, clap::Args, Serialize)]
pub struct ModelJob {
    #[command(flatten)]
    #[serde(skip)]
    pub input: InputOptions,
    #[command(flatten)]
    #[serde(skip)]
    pub text: TextOptions,
    #[command(flatten)]
    #[serde(skip)]
    pub engine: EngineOptions,
    #[command(flatten)]
    #[serde(skip)]
    pub output: OutputOptions,
    #[command(flatten)]
    pub keep: KeepOptions,
}

/// For each of a row's sequences, the values of each of its reads.
type RowReadings = Vec<Vec<Vec<f64>>>;

trait Readout: Sync {
    /// What a row carries past the model.
    type Note: Send;

    /// The name of the column of source rows.
    fn index_column(&self) -> &'static str {
        "row"
    }

    fn columns(&self) -> Vec<Column>;

    fn prepare(
        &self,
        setup: &Setup,
        fields: Fields,
        warnings: &mut Warnings,
    ) -> Result<(Vec<Sequence>, Self::Note), Rejection>;

    /// The row's values in each column, flat.
    fn finish(&self, note: Self::Note, readings: RowReadings, tally: &mut Tally) -> Vec<Vec<f64>>;
}

/// What a job needs, as far as it can be had without the weights.
struct Setup<'a> {
    input: Input<'a>,
    reader: Reader,
    encoding: Encoding<'a>,
    checkpoint: Arc<Checkpoint>,
    placement: Placement,
    needs: Needs,
}

#[derive(Clone, Copy)]
struct Needs {
    layouts: &'static [Layout],
    may_use_prompter: bool,
    vocabulary_head: bool,
}

const ANY_LAYOUT: Needs = Needs { layouts: &Layout::ALL, may_use_prompter: false, vocabulary_head: false };

impl ModelJob {
    fn set_up<'a>(&'a self, needs: Needs, context: &'a Context) -> Result<(Destination, Setup<'a>)> {
        let (text, engine) = (&self.text, &self.engine);
        let destination = Destination::claim(&self.output, self.input.shard)?;
        let mut input = Input::open(&self.input, context)?;
        let reader = input.reader(needs.layouts)?;
        let checkpoint = open_checkpoint(
            text.model.as_deref(),
            text.model_revision.as_deref(),
            engine.model_config.as_deref(),
            context,
        )?;
        let encoding = Encoding::load(text, needs.may_use_prompter, context)?;
        encoding.require_template(reader.layout)?;
        let placement = Placement::choose(&checkpoint, engine.device, engine.dtype)?;
        input.notes.extend(placement.note.clone());
        Ok((destination, Setup { input, reader, encoding, checkpoint, placement, needs }))
    }
}

pub(super) fn open_checkpoint(
    name: Option<&str>,
    revision: Option<&str>,
    config: Option<&str>,
    context: &Context,
) -> Result<Arc<Checkpoint>> {
    let repo = context.model_repo(name.ok_or_else(|| Error::Usage("`--model` is required".into()))?, revision)?;
    context.loaded.checkpoint.get((repo.name(), repo.commit(), config), || {
        let config = config.map(|name| context.hub.open(Kind::Model, name, None)).transpose()?;
        Ok(Checkpoint::open(repo.clone(), config.as_ref().unwrap_or(&repo))?)
    })
}

/// `--max-length`, where 0 is no limit.
fn limit(max_length: usize) -> usize {
    if max_length == 0 { usize::MAX } else { max_length }
}

fn require_tokens(ids: &[u32]) -> Result<usize, Rejection> {
    ids.len().checked_sub(1).ok_or(Rejection::Dropped("a text of no tokens"))
}
