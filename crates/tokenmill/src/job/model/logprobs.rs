//! `logprobs`: the log-probability of each response.

use tokenmill_data::{InputOptions, Layout};
use tokenmill_text::{Overflow, TextOptions, TrainOn};

use super::groups::Groups;
use super::logprobs_read_out::Likelihoods;
use super::read_out::ReadOut;
use super::run::run;
use super::setup::{Needs, Setup};
use crate::options::{EngineOptions, JobSettings, OutputOptions};
use crate::output::Destination;
use crate::{Context, Error, Finished, Result};

/// The log-probability of each response, as DPO's reference model gives it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Logprobs {
    pub input: InputOptions,
    pub text: TextOptions,
    pub engine: EngineOptions,
    pub output: OutputOptions,
    /// Source columns to copy to the result, or `all`.
    pub keep: Vec<String>,
    /// The most tokens in a conversation. 0 is no limit, and the default is the model's context.
    pub max_length: Option<usize>,
    pub overflow: Overflow,
    /// Count the tokens that `tokenize` labels, and not those of each response.
    pub train_on: Option<TrainOn>,
    /// Add each scored token's log-probability and entropy.
    pub per_token: bool,
    /// Add this many of the likeliest tokens in each counted token's place.
    pub top_k: Option<usize>,
    /// Add each response's perplexity, over that of its counted tokens with no prompt.
    pub ifd: bool,
    /// The summary shows the perplexity for each value of this column.
    pub group_by: Option<String>,
}

impl Logprobs {
    pub const MAX_TOP_K: usize = 4096;

    pub fn new(input: InputOptions, text: TextOptions) -> Self {
        Self {
            input,
            text,
            engine: EngineOptions::default(),
            output: OutputOptions::default(),
            keep: Vec::new(),
            max_length: None,
            overflow: Overflow::Drop,
            train_on: None,
            per_token: false,
            top_k: None,
            ifd: false,
            group_by: None,
        }
    }

    pub fn run(&self, context: &Context) -> Result<Finished> {
        let destination = Destination::claim(&self.output, self.input.shard, context)?;
        let mut setup = Setup::new(&self.input, &self.text, &self.engine, Needs::LmHead, context)?;
        if self.ifd && (setup.reader.layout == Layout::Text || self.train_on == Some(TrainOn::All)) {
            let note = "every token is counted, so there is no prompt for `--ifd` to leave out, and it says little";
            setup.input.notes.push(note.into());
        }
        // Work that the first release began is finished with the columns that it has.
        let with_perplexities =
            destination.earlier_settings().is_none_or(|earlier| earlier.job != self.settings(false));
        let read_out = self.read_out(&setup, with_perplexities)?;
        run(setup, read_out, self.settings(with_perplexities), &self.keep, destination)
    }

    pub(super) fn read_out(&self, setup: &Setup, with_perplexities: bool) -> Result<Box<dyn ReadOut>> {
        let most = setup.facts.vocabulary.min(Self::MAX_TOP_K);
        if self.top_k.is_some_and(|count| !(1..=most).contains(&count)) {
            return Err(Error::Usage(format!("`--top-k` takes a number from 1 to {most}")));
        }
        let tokenizer = &setup.encoding.tokenizer;
        let no_opening =
            || Error::Usage(format!("`--ifd` needs a BOS or an EOS token, and {} has neither", tokenizer.name));
        Ok(Box::new(Likelihoods {
            limit: setup.length_limit(self.max_length.unwrap_or(setup.facts.context)),
            overflow: self.overflow,
            train_on: self.train_on,
            is_pair: Layout::PAIRS.contains(&setup.reader.layout),
            has_responses: setup.reader.layout.has_responses(),
            with_perplexities,
            per_token: self.per_token,
            top_k: self.top_k,
            ifd_opening: self.ifd.then(|| tokenizer.bos.or(tokenizer.eos).ok_or_else(no_opening)).transpose()?,
            groups: self.group_by.as_ref().map(|name| Groups::by(name, &setup.input)).transpose()?,
        }))
    }

    fn settings(&self, perplexities: bool) -> JobSettings {
        let Self {
            input: _,
            text: _,
            engine: _,
            output: _,
            ref keep,
            max_length,
            overflow,
            train_on,
            per_token,
            top_k,
            ifd,
            ref group_by,
        } = *self;
        JobSettings::Logprobs {
            job: keep.into(),
            max_length,
            overflow,
            perplexities,
            train_on,
            per_token,
            top_k,
            ifd,
            group_by: group_by.clone(),
        }
    }
}
