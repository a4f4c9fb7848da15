//! The token ids that a `logprobs` result has scored, so that a trainer can train on those very ids.

use std::collections::BTreeMap;

use arrow_array::types::Int32Type;
use arrow_schema::DataType;
use tokenmill_data::sink::Format;
use tokenmill_data::{Fields, InputOptions, Layout};
use tokenmill_record::{Rejection, Warnings};
use tokenmill_text::{TextOptions, Tokens};

use super::logprobs_read_out::scored_texts;
use super::read_out::length_limit;
use crate::input::{Chunk, Input, SurveyedColumns};
use crate::job::encoding::Encoding;
use crate::options::{JobSettings, OutputOptions};
use crate::output::arrays::{field, flat, nest};
use crate::output::{Destination, Meta, Plan, ResultTable};
use crate::{Context, Error, Finished, Result};

const PROMPTS_DIFFER: &str =
    "`--overflow left` cut a prompt differently for its two responses, which TRL cannot train on";

/// `prompt_ids`, `chosen_ids` and `rejected_ids`, in memory. It fails unless they are what the result has scored.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScoredPairs {
    /// It must select the result's rows. Where it is silent, it is read as it was for the result.
    pub input: InputOptions,
    /// The JSON that lies beside the result, or its [`Finished::meta`].
    pub meta: String,
    /// Where the tokenizer and the template are now, if they have moved.
    pub tokenizer: Option<String>,
    pub chat_template: Option<String>,
}

impl ScoredPairs {
    pub fn new(input: InputOptions, meta: impl Into<String>) -> Self {
        Self { input, meta: meta.into(), tokenizer: None, chat_template: None }
    }

    pub fn run(&self, context: &Context) -> Result<Finished> {
        let meta: Meta =
            serde_json::from_str(&self.meta).map_err(|error| Error::Usage(format!("damaged metadata: {error}")))?;
        let (JobSettings::Logprobs { overflow, train_on, .. }, Some(theirs)) =
            (&meta.plan.settings.job, &meta.plan.input)
        else {
            return Err(Error::Usage(format!(
                "the reference values must come from `logprobs`, not `{0}`. `logprobs --also {0}` gives both",
                meta.plan.command
            )));
        };
        if train_on.is_some() {
            return Err(Error::Usage(
                "the reference values were made with `--train-on`, and DPO counts other tokens".into(),
            ));
        }
        let options = self.input.clone().read_like(theirs);
        let mut input = Input::open(&options, context)?;
        let reader = input.reader(&Layout::PAIRS)?;
        input.set_unread(meta.plan.unread_columns.clone());
        let text = self.text_options(&meta);
        let mut encoding = Encoding::load(&text, context)?;
        encoding.set_time(meta.rendered_at());
        let mut plan = Plan::new(meta.plan.settings.job.clone(), &input)?;
        encoding.describe(&mut plan);
        let [ours, theirs] = [&plan.settings, &meta.plan.settings];
        if (ours.tokenizer, ours.chat_template) != (theirs.tokenizer, theirs.chat_template) {
            return Err(Error::Failed(
                "the tokenizer or the template has changed since the reference values were made".into(),
            ));
        }

        // If the job has cut any text, at its own limit or at the model's, that is the longest.
        let longest = meta.tally.lengths.keys().next_back().map_or(0, |&length| length as usize);
        let limit = length_limit(longest);
        let row = |fields: Fields, warnings: &mut Warnings| {
            let record = encoding.record(&reader, fields, warnings)?;
            split(scored_texts(&encoding, record, limit, *overflow, warnings)?)
        };
        let columns = ["prompt_ids", "chosen_ids", "rejected_ids"].map(|name| field(name, DataType::Int32, 1));
        let table = ResultTable::new(Format::Memory, "row", columns.into(), SurveyedColumns::default())?;
        let part = |mut chunk: Chunk<[Vec<u32>; 3]>| {
            for [prompt, chosen, rejected] in &chunk.values {
                chunk.ledger.tally.count_text(prompt.len() + chosen.len());
                chunk.ledger.tally.count_text(prompt.len() + rejected.len());
            }
            let column = |index: usize| {
                let lists = chunk.values.iter().map(|ids| &ids[index]);
                nest(flat::<Int32Type>(lists.clone().flatten().map(|&id| id as i32).collect()), lists.map(Vec::len))
            };
            let columns = (0..3).map(column).collect();
            table.part(chunk, columns)
        };

        let destination = Destination::claim(&OutputOptions::default(), None, context)?;
        table.begin(destination, plan, None)?.fill(|output| {
            let of_outcomes = |outcomes| part(Chunk::from_iter(outcomes));
            input.process(input.pass("tokenizing"), row, of_outcomes, |part| output.write(part))?;
            if output.tally().dropped.contains_key(PROMPTS_DIFFER) {
                return Err(Error::Failed(format!("{PROMPTS_DIFFER}. Run `logprobs` with `--overflow drop`")));
            }
            check(&meta, output.tally().kept_digest, &output.tally().lengths)
        })
    }

    fn text_options(&self, meta: &Meta) -> TextOptions {
        let names = &meta.plan.model;
        let mut options = meta.plan.settings.text.clone().map(TextOptions::from).unwrap_or_default();
        options.model = names.tokenizer.clone();
        options.model_revision = names.tokenizer_revision.clone();
        options.tokenizer = self.tokenizer.clone();
        let named = match &names.chat_template {
            None => Some("none"),
            Some(name) => tokenmill_text::Template::option_of(name),
        };
        options.chat_template = self.chat_template.clone().or(named.map(String::from));
        options
    }
}

/// TRL gives both sides one prompt.
fn split(texts: Vec<Tokens>) -> Result<[Vec<u32>; 3], Rejection> {
    let [mut chosen, mut rejected]: [Tokens; 2] = texts.try_into().expect("a pair has two texts");
    let [chosen_ids, rejected_ids] = [&mut chosen, &mut rejected].map(|side| side.ids.split_off(side.learned[0].start));
    if chosen.ids != rejected.ids {
        return Err(Rejection::Dropped(PROMPTS_DIFFER));
    }
    Ok([chosen.ids, chosen_ids, rejected_ids])
}

fn check(meta: &Meta, digest: u64, lengths: &BTreeMap<u32, u64>) -> Result<()> {
    if digest != meta.tally.kept_digest && !meta.plan.has_mixed_digests {
        return Err(Error::Failed("the reference values came from another input, or rows have changed since".into()));
    }
    if *lengths != meta.tally.lengths {
        return Err(Error::Failed("the rows no longer give the tokens that were scored. Run `logprobs` again".into()));
    }
    Ok(())
}
