//! `score`: a reward model's or a judge's verdict on each response.

use tokenmill_data::{InputOptions, Layout};
use tokenmill_model::{RewardHead, RewardKind};
use tokenmill_text::{Overflow, TextOptions};

use super::groups::Groups;
use super::run::run;
use super::score_read_out::{Rewards, Scorer};
use super::setup::{Model, Needs, Setup};
use super::whole_texts::WholeTexts;
use crate::job::encoding::needs_template;
use crate::options::{EngineOptions, JobSettings, Layers, OutputOptions, ReadAt};
use crate::output::Destination;
use crate::{Context, Error, Finished, Result};

/// A reward model's score for each response.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Score {
    pub input: InputOptions,
    pub text: TextOptions,
    pub engine: EngineOptions,
    pub output: OutputOptions,
    /// Source columns to copy to the result, or `all`.
    pub keep: Vec<String>,
    /// The most tokens in a conversation. 0 is no limit, and the default is the model's context.
    pub max_length: Option<usize>,
    /// By default, a longer one loses its start, or for an encoder its end.
    pub overflow: Option<Overflow>,
    pub layers: Layers,
    /// The summary shows the accuracy for each value of this column.
    pub group_by: Option<String>,
    pub read_at: ReadAt,
    /// They make a judge of a language model: the scores are their log-probabilities as the start of its next turn.
    pub tokens: Vec<String>,
}

impl Score {
    pub fn new(input: InputOptions, text: TextOptions) -> Self {
        Self {
            input,
            text,
            engine: EngineOptions::default(),
            output: OutputOptions::default(),
            keep: Vec::new(),
            max_length: None,
            overflow: None,
            layers: Layers::Last,
            group_by: None,
            read_at: ReadAt::Last,
            tokens: Vec::new(),
        }
    }

    pub fn run(&self, context: &Context) -> Result<Finished> {
        let destination = Destination::claim(&self.output, self.input.shard, context)?;
        let needs = if self.tokens.is_empty() { Needs::RewardHead } else { Needs::LmHead };
        let mut setup = Setup::new(&self.input, &self.text, &self.engine, needs, context)?;
        let read_out = self.read_out(&mut setup)?;
        let settings = self.settings(&read_out);
        run(setup, Box::new(read_out), settings, &self.keep, destination)
    }

    pub(super) fn read_out(&self, setup: &mut Setup) -> Result<Rewards> {
        let (scorer, labels) = self.scorer(setup)?;
        let objectives = match &scorer {
            Scorer::Head(RewardHead { kind: RewardKind::Mixture(mixture), .. }) => Some(mixture.objective_names()),
            _ => None,
        };
        if let Some(names) = &objectives {
            setup.input.notes.push(format!("the objectives are {}", names.join(", ")));
        }
        if self.layers == Layers::All && (objectives.is_some() || !self.tokens.is_empty() || setup.facts.is_encoder) {
            let refusal =
                "`--layers all` is for a decoder's linear head, and not for a gated mixture, a judge or an encoder";
            return Err(Error::Usage(refusal.into()));
        }
        if self.group_by.is_some() && labels.len() > 1 {
            let note = "`--group-by` has no effect, since accuracy needs one score for each response";
            setup.input.notes.push(note.into());
        }
        if self.group_by.is_some() && !setup.reader.layout.has_responses() {
            setup.input.notes.push("`--group-by` has no effect, since accuracy needs responses to compare".into());
        }
        let has_head = self.tokens.is_empty() && !setup.facts.is_encoder;
        if !has_head && self.read_at == ReadAt::NonPad {
            setup.input.notes.push("`--read-at` has no effect on a judge or an encoder".into());
        }
        if has_head && setup.reader.layout == Layout::Text && setup.encoding.appends_eos() {
            let note =
                "each document is scored at an EOS after it. Pass `--no-eos` if the head was trained without one";
            setup.input.notes.push(note.into());
        }
        let max_length = self.max_length.unwrap_or(setup.facts.context);
        let mut texts = WholeTexts::new(setup, max_length, self.overflow, Overflow::Left)?;
        texts.finds_gating_token = objectives.is_some();
        Ok(Rewards {
            scorer,
            labels,
            objectives,
            texts,
            read_at: self.read_at,
            scored_depths: if self.layers == Layers::All { setup.facts.layers + 1 } else { 0 },
            groups: self.group_by.as_ref().map(|name| Groups::by(name, &setup.input)).transpose()?,
        })
    }

    /// With a name for each of its scores.
    fn scorer(&self, setup: &mut Setup) -> Result<(Scorer, Vec<String>)> {
        if !self.tokens.is_empty() {
            if let Some(spaced) = self.tokens.iter().find(|token| token.starts_with(' '))
                && !self.tokens[0].starts_with(' ')
            {
                setup.input.notes.push(format!("`--tokens` has {spaced:?}, whose space is a part of the token"));
            }
            let tokenizer = &setup.encoding.tokenizer;
            let id = |token: &String| {
                let refusal =
                    || Error::Usage(format!("`--tokens` has `{token}`, which is not one token of {}", tokenizer.name));
                let opens_answer = needs_template(setup.reader.text_layout);
                let id = if opens_answer { setup.encoding.opening_id(token) } else { tokenizer.id_of(token) };
                id.ok_or_else(refusal)
            };
            return Ok((Scorer::Judge(self.tokens.iter().map(id).collect::<Result<_>>()?), self.tokens.clone()));
        }
        let named = setup.facts.labels.clone();
        let Model::Native { checkpoint, .. } = &setup.model else { return Ok((Scorer::ExternalHead, named)) };
        let head = RewardHead::load(checkpoint)?;
        setup.input.notes.extend(head.notes.clone());
        let outputs = if let RewardKind::Stack(stack) = &head.kind { stack.outputs() } else { 1 };
        // A config that an adapter's head is put on has names for another count, and transformers then has these.
        let labels =
            if named.len() == outputs { named } else { (0..outputs).map(|index| format!("LABEL_{index}")).collect() };
        Ok((Scorer::Head(head), labels))
    }

    fn settings(&self, read_out: &Rewards) -> JobSettings {
        let Self {
            input: _,
            text: _,
            engine: _,
            output: _,
            overflow: _,
            ref keep,
            max_length,
            layers,
            ref group_by,
            read_at,
            ref tokens,
        } = *self;
        JobSettings::Score {
            job: keep.into(),
            max_length,
            overflow: read_out.texts.overflow,
            layers,
            group_by: group_by.clone(),
            objectives: read_out.objectives.clone(),
            read_at,
            tokens: tokens.clone(),
        }
    }
}
