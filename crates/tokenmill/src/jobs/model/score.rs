//! `score`: a reward model's verdict on each response.

use serde::Serialize;
use serde_json::Value;
use tokenmill_data::{Fields, Record, Rejection};
use tokenmill_model::{Read, RewardHead, Sequence};
use tokenmill_text::{Overflow, Warnings};

use super::columns::{Column, Stored};
use super::embed::whole_texts;
use super::{ANY_LAYOUT, ModelJob, Readout, RowReadings, Setup, limit};
use crate::tally::Tally;
use crate::{Agreement, Context, Error, Finished, Result};

#[derive(Clone, Debug, clap::Args, Serialize)]
pub struct Score {
    #[command(flatten)]
    pub job: ModelJob,
    /// The most tokens in a conversation. 0 is no limit [default: the model's context]
    #[arg(long, value_name = "N", help_heading = "Scores")]
    pub max_length: Option<usize>,
    /// What becomes of a row that is too long
    #[arg(long, value_enum, default_value = "left", help_heading = "Scores")]
    pub overflow: Overflow,
    /// The layers that the head is applied to
    #[arg(long, value_enum, default_value_t, help_heading = "Scores")]
    pub layers: Layers,
    /// Show the accuracy for each value of this column
    #[arg(long, value_name = "COLUMN", help_heading = "Scores")]
    pub group_by: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Layers {
    #[default]
    Last,
    /// The embeddings and every layer too, as the column `layer_scores`
    All,
}

impl Score {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let mut ready = self.job.set_up(ANY_LAYOUT, context)?;
        let (setup, config) = (&ready.1, &ready.1.checkpoint.config);
        let readout = Rewards {
            head: RewardHead::load(&setup.checkpoint)?,
            cut: (limit(self.max_length.unwrap_or(config.context)), self.overflow),
            layers: (self.layers == Layers::All).then_some(config.layers() + 1),
            group_by: self.group_by.as_ref().map(|name| setup.input.column_key("--group-by", name)).transpose()?,
        };
        let mut options = serde_json::json!(self);
        if let RewardHead::Mixture(mixture) = &readout.head {
            if readout.layers.is_some() {
                return Err(Error::Usage(
                    "`--layers all` is for a linear head, and this model has a gated mixture".into(),
                ));
            }
            options["objectives"] = mixture.objective_names().into();
            ready.1.input.notes.push(format!("the objectives are {}", mixture.objective_names().join(", ")));
        }
        self.job.run("score", options, ready, &readout)
    }
}

struct Rewards {
    head: RewardHead,
    cut: (usize, Overflow),
    /// How many states a text has, where every layer is scored.
    layers: Option<usize>,
    group_by: Option<String>,
}

struct Labels {
    ranks: Vec<Option<f64>>,
    group: Option<String>,
}

impl Readout for Rewards {
    type Note = Labels;

    fn columns(&self) -> Vec<Column> {
        let column =
            |name, shape: &[Option<usize>]| Column::per_response(name, Stored::F32, shape.iter().flatten().copied());
        match &self.head {
            RewardHead::Linear(dense) => {
                let labels = Some(dense.outputs()).filter(|&labels| labels > 1);
                [column("scores", &[labels])]
                    .into_iter()
                    .chain(self.layers.map(|_| column("layer_scores", &[self.layers, labels])))
                    .collect()
            }
            RewardHead::Mixture(mixture) => {
                let objectives = Some(mixture.objective_names().len());
                vec![column("scores", &[]), column("objectives", &[objectives]), column("gates", &[objectives])]
            }
        }
    }

    fn prepare(
        &self,
        setup: &Setup,
        fields: Fields,
        warnings: &mut Warnings,
    ) -> Result<(Vec<Sequence>, Labels), Rejection> {
        let group = self.group_by.as_ref().map(|name| match fields.get(name).unwrap_or_default() {
            Value::String(text) => text.clone(),
            other => other.to_string(),
        });
        let record = setup.encoding.record(&setup.reader, fields)?;
        let ranks = if let Record::Chat(chat) = &record { chat.ranks.clone() } else { Vec::new() };
        let mut sequences =
            whole_texts(setup, record, self.cut, matches!(self.head, RewardHead::Mixture(_)), warnings)?;
        for sequence in sequences.iter_mut().filter(|_| self.layers.is_some()) {
            sequence.reads.push(Read::EveryLayer(sequence.tokens.len() - 1));
        }
        Ok((sequences, Labels { ranks, group }))
    }

    fn finish(&self, labels: Labels, readings: RowReadings, tally: &mut Tally) -> Vec<Vec<f64>> {
        let of_text = |reads: &Vec<Vec<f64>>| match &self.head {
            RewardHead::Linear(dense) => reads
                .iter()
                .map(|states| states.chunks(reads[0].len()).flat_map(|state| dense.apply(state)).collect())
                .collect(),
            RewardHead::Mixture(mixture) => {
                let mixed = mixture.apply(&reads[0], &reads[1]);
                vec![vec![mixed.score], mixed.objectives, mixed.gates]
            }
        };
        let texts: Vec<Vec<Vec<f64>>> = readings.iter().map(of_text).collect();
        let columns: Vec<Vec<f64>> =
            (0..texts[0].len()).map(|column| texts.iter().flat_map(|text| &text[column]).copied().collect()).collect();
        if columns[0].len() == texts.len() {
            tally.agreement = Agreement::of(&labels.ranks, &columns[0]);
            tally
                .agreement_by_group
                .extend(labels.group.filter(|_| tally.agreement.pairs > 0).map(|group| (group, tally.agreement)));
        }
        columns
    }
}
