//! What `score` reads, and the columns that it makes of that.

use tokenmill_data::{Fields, Layout};
use tokenmill_model::{Head, Read, Readings, RewardHead, RewardKind, Sequence};
use tokenmill_record::{Record, Rejection, Warning, Warnings};

use super::columns::{Cell, Column, Stored};
use super::groups::Groups;
use super::read_out::{Prepared, ReadOut};
use super::setup::Setup;
use super::whole_texts::{WholeText, WholeTexts};
use crate::Agreement;
use crate::account::Tally;
use crate::options::ReadAt;

pub(super) enum Scorer {
    Head(RewardHead),
    /// The engine applies it.
    ExternalHead,
    /// The tokens whose log-probabilities are the scores.
    Judge(Vec<u32>),
}

pub(super) struct Rewards {
    pub scorer: Scorer,
    /// One for each of a text's scores.
    pub labels: Vec<String>,
    /// A gated mixture's.
    pub objectives: Option<Vec<String>>,
    pub texts: WholeTexts,
    pub read_at: ReadAt,
    /// How many entries a text has in `layer_scores`: none, or one for the embeddings and one for each layer.
    pub scored_depths: usize,
    pub groups: Option<Groups>,
}

impl Rewards {
    /// The read that is scored comes first. That of the gate, or those of the layers, follow it.
    fn sequence(&self, setup: &Setup, text: WholeText, warnings: &mut Warnings) -> Sequence {
        let WholeText { sequence, summary, gate } = text;
        let mut position = summary;
        if !setup.facts.is_encoder && !matches!(self.scorer, Scorer::Judge(_)) {
            let non_pad = sequence.tokens.iter().rposition(|&token| Some(token) != setup.facts.pad_token).unwrap_or(0);
            if non_pad != summary {
                warnings.add(Warning::EndsInPad);
            }
            if self.read_at == ReadAt::NonPad {
                position = non_pad;
            }
        }
        let scored = match &self.scorer {
            Scorer::Head(head) if head.pools_by_mean => Read::sum(0..sequence.tokens.len()),
            Scorer::Head(_) => Read::state(position),
            Scorer::ExternalHead => Read::head(position),
            Scorer::Judge(tokens) => Read::log_probs_after(position, tokens.clone()),
        };
        let of_layers = (0..self.scored_depths).map(|layers| scored.clone().after_layers(layers));
        let reads = [scored.clone()].into_iter().chain(gate.map(Read::state)).chain(of_layers).collect();
        Sequence { reads, ..sequence }
    }

    /// One text's entry in each column.
    fn score_text(&self, mut reads: Vec<Vec<f64>>, length: usize) -> Vec<Vec<f64>> {
        if let Scorer::Head(RewardHead { kind, pools_by_mean, .. }) = &self.scorer {
            if *pools_by_mean {
                reads[0].iter_mut().for_each(|sum| *sum /= length as f64);
            }
            match kind {
                RewardKind::Stack(stack) => reads.iter_mut().for_each(|state| *state = stack.apply(state)),
                RewardKind::Mixture(mixture) => {
                    let output = mixture.apply(&reads[0], &reads[1]);
                    return vec![vec![output.score], output.objectives, output.gates];
                }
            }
        }
        let mut entries = vec![reads.remove(0)];
        if self.scored_depths > 0 {
            entries.push(reads.concat());
        }
        entries
    }
}

impl ReadOut for Rewards {
    fn head(&self) -> Head<'_> {
        match &self.scorer {
            Scorer::Head(head) => Head::Reward(head),
            Scorer::ExternalHead => Head::None,
            Scorer::Judge(_) => Head::Language,
        }
    }

    fn columns(&self) -> Vec<Column> {
        let column = |name, shape: Vec<usize>| Column::per_response(name, Stored::F32, shape);
        // A head with one label gives a number, and not a list of one.
        let labels = if self.labels.len() > 1 { self.labels.clone() } else { Vec::new() };
        let score_shape = if labels.is_empty() { Vec::new() } else { vec![labels.len()] };
        let mut columns = vec![Column { labels, ..column("scores", score_shape.clone()) }];
        if let Some(objectives) = &self.objectives {
            columns.extend(["objectives", "gates"].map(|name| column(name, vec![objectives.len()])));
        }
        if self.scored_depths > 0 {
            columns.push(column("layer_scores", [vec![self.scored_depths], score_shape].concat()));
        }
        columns
    }

    fn prepare(&self, setup: &Setup, fields: Fields, warnings: &mut Warnings) -> Result<Prepared<'_>, Rejection> {
        let group = self.groups.as_ref().map(|groups| groups.of(&fields));
        let record = setup.encoding.record(&setup.reader, fields, warnings)?;
        let ranks = if let Record::Chat(chat) = &record { chat.ranks.clone() } else { Vec::new() };
        if group.is_some() && setup.reader.layout == Layout::Ranked && ranks.iter().all(Option::is_none) {
            warnings.add(Warning::NoAccuracy);
        }
        let texts = match self.scorer {
            Scorer::Judge(_) => self.texts.prompts(&setup.encoding, record, warnings)?,
            _ => self.texts.texts(&setup.encoding, record, warnings)?,
        };
        let sequences: Vec<Sequence> = texts.into_iter().map(|text| self.sequence(setup, text, warnings)).collect();
        let lengths: Vec<usize> = sequences.iter().map(|sequence| sequence.tokens.len()).collect();

        let finish = move |readings: Readings, tally: &mut Tally| {
            let texts: Vec<_> =
                readings.into_iter().zip(lengths).map(|(reads, length)| self.score_text(reads, length)).collect();
            let column = |index: usize| texts.iter().flat_map(|entries| &entries[index]).copied().collect();
            let cells: Vec<Cell> = (0..texts[0].len()).map(column).collect();
            if self.labels.len() == 1 {
                tally.agreement = Agreement::of(&ranks, &cells[0].values);
            }
            if let Some(group) = group
                && tally.agreement.pairs > 0
            {
                tally.agreement_by_group.insert(group, tally.agreement);
            }
            cells
        };
        Ok(Prepared::new(sequences, finish))
    }
}
