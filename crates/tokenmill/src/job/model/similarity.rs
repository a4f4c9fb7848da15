//! `similarity`: how alike a pair's responses are to the model (arXiv 2410.08847).

use rapidfuzz::distance::levenshtein;
use tokenmill_data::sink::Format;
use tokenmill_data::{Fields, InputOptions, Layout, as_number};
use tokenmill_model::{Read, Readings, Sequence};
use tokenmill_record::{Chat, Record, Rejection, Warning, Warnings};
use tokenmill_text::{Overflow, Text, TextOptions};

use super::columns::{Cell, Column, Stored};
use super::read_out::{Prepared, ReadOut};
use super::run::run;
use super::setup::{Needs, Setup};
use crate::options::{EngineOptions, JobSettings, OutputOptions};
use crate::output::Destination;
use crate::{Context, Finished, Result};

const NAMES: [&str; 4] = ["ches", "ln_ches", "last_hidden_inner_product", "edit_distance"];
/// The keys of a `.pt` file, which are those of the paper's script.
const SCRIPT_NAMES: [&str; 4] =
    ["ches_scores", "ln_ches_scores", "last_hidden_embedding_inner_prods", "minus_normalized_edit_distances"];

/// CHES and other similarity scores for each preference pair.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Similarity {
    pub input: InputOptions,
    pub text: TextOptions,
    pub engine: EngineOptions,
    pub output: OutputOptions,
    /// Source columns to copy to the result, or `all`.
    pub keep: Vec<String>,
    /// Each text is cut on the right at this many tokens. 0 is no limit.
    pub max_length: usize,
    /// Leave each text's last state out of its sum, as the paper's formula does.
    pub exclude_last_token: bool,
    /// Strip leading EOS tokens and count a tie as a win, as the paper's script does.
    pub(crate) as_script: bool,
}

impl Similarity {
    pub const DEFAULT_MAX_LENGTH: usize = 512;

    pub fn new(input: InputOptions, text: TextOptions) -> Self {
        Self {
            input,
            text,
            engine: EngineOptions::default(),
            output: OutputOptions::default(),
            keep: Vec::new(),
            max_length: Self::DEFAULT_MAX_LENGTH,
            exclude_last_token: false,
            as_script: false,
        }
    }

    pub fn run(&self, context: &Context) -> Result<Finished> {
        let Self { input, text, engine, .. } = self;
        let destination = Destination::claim(&self.output, input.shard, context)?;
        let setup = Setup::new(input, text, engine, Needs::StatesOfPairs, context)?;
        let read_out = self.read_out(&setup, destination.format == Format::Torch);
        run(setup, read_out, self.settings(), &self.keep, destination)
    }

    pub(super) fn read_out(&self, setup: &Setup, has_script_names: bool) -> Box<dyn ReadOut> {
        let Self { exclude_last_token, as_script, .. } = *self;
        Box::new(Scores { limit: setup.length_limit(self.max_length), exclude_last_token, as_script, has_script_names })
    }

    fn settings(&self) -> JobSettings {
        let Self { input: _, text: _, engine: _, output: _, ref keep, max_length, exclude_last_token, as_script } =
            *self;
        JobSettings::Similarity { job: keep.into(), max_length, exclude_last_token, as_script }
    }
}

struct Scores {
    limit: usize,
    exclude_last_token: bool,
    as_script: bool,
    has_script_names: bool,
}

/// One side of a pair.
struct Side {
    response: Vec<u32>,
    /// How many states its sum has.
    summed: usize,
}

impl ReadOut for Scores {
    fn index_column(&self) -> &'static str {
        if self.has_script_names { "sample_indices" } else { "row" }
    }

    fn columns(&self) -> Vec<Column> {
        if self.has_script_names {
            SCRIPT_NAMES.map(|name| Column::per_row(name, Stored::F32)).into()
        } else {
            NAMES.map(|name| Column::per_row(name, Stored::F64)).into()
        }
    }

    fn prepare(&self, setup: &Setup, mut fields: Fields, warnings: &mut Warnings) -> Result<Prepared<'_>, Rejection> {
        let encoding = &setup.encoding;
        if self.as_script && setup.reader.layout == Layout::AlpacaFarm {
            count_tie_as_win(&mut fields, warnings);
        }
        let Record::Chat(mut chat) = encoding.record(&setup.reader, fields, warnings)? else {
            unreachable!("a pair is a chat")
        };
        move_earlier_turns_to_prompt(&mut chat, warnings)?;

        let prompt = encoding.prompt(&chat, warnings)?;
        let prompt_ids = encoding.encode(&prompt, warnings)?.ids;
        let leading_eos = prompt_ids.iter().take_while(|&&id| Some(id) == encoding.tokenizer.eos).count();
        let stripped = if self.as_script { leading_eos } else { 0 };
        let prompt_length = prompt_ids.len() - stripped;
        let limit = self.limit;
        if prompt_length == 0 {
            return Err(Rejection::Dropped("no prompt"));
        }
        if prompt_ids.len() >= limit {
            return Err(Rejection::Dropped("the prompt fills the length limit"));
        }

        let mut sequences = Vec::new();
        let mut sides = Vec::new();
        for response in &chat.responses {
            let text = Text { text: prompt.text.clone() + &response[0].content, ..prompt.clone() };
            let mut tokens = encoding.encode(&text, warnings)?;
            tokens.fit(limit, Overflow::Right, None, warnings)?;
            if tokens.ids.len() <= prompt_ids.len() {
                return Err(Rejection::Dropped("a response of no tokens"));
            }
            let ids = tokens.ids.split_off(stripped);
            let summed = prompt_length - 1..ids.len() - usize::from(self.exclude_last_token);
            sides.push(Side { response: ids[prompt_length..].into(), summed: summed.len() });
            let reads = vec![Read::sum(summed), Read::state(ids.len() - 1)];
            sequences.push(Sequence::new(ids, reads));
        }
        Ok(Prepared::new(sequences, move |readings, _| self.cells(sides, readings)))
    }
}

impl Scores {
    fn cells(&self, sides: Vec<Side>, readings: Readings) -> Vec<Cell> {
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let [chosen_sum, rejected_sum] = [0, 1].map(|side| &readings[side][0]);
        let [chosen_last, rejected_last] = [0, 1].map(|side| &readings[side][1]);
        let [chosen_count, rejected_count] = [0, 1].map(|side| sides[side].summed as f64);
        let [chosen_tokens, rejected_tokens] = [0, 1].map(|side| sides[side].response.iter().copied());

        let across = dot(chosen_sum, rejected_sum);
        let own = dot(chosen_sum, chosen_sum);
        let distance = levenshtein::normalized_distance(chosen_tokens, rejected_tokens);
        let scores = [
            across - own,
            across / (chosen_count * rejected_count) - own / (chosen_count * chosen_count),
            dot(chosen_last, rejected_last),
            if self.has_script_names { -distance } else { distance },
        ];
        scores.map(|score| vec![score].into()).into()
    }
}

fn count_tie_as_win(fields: &mut Fields, warnings: &mut Warnings) {
    if let Some(preference) = fields.get_mut("preference")
        && as_number(preference).is_some_and(|number| number != 1.0 && number != 2.0)
    {
        *preference = 2.into();
        warnings.add(Warning::Tie);
    }
}

/// Leaves each side with only its last answer.
fn move_earlier_turns_to_prompt(chat: &mut Chat, warnings: &mut Warnings) -> Result<(), Rejection> {
    let [chosen_earlier, rejected_earlier] = [0, 1].map(|side| {
        let turns = &mut chat.responses[side];
        turns.drain(..turns.len() - 1).collect::<Vec<_>>()
    });
    if chosen_earlier != rejected_earlier {
        return Err(Rejection::Dropped("the sides differ before the last answer"));
    }
    if !chat.responses.iter().all(|response| response[0].is_assistant()) {
        return Err(Rejection::Dropped("a side does not end with an answer"));
    }
    // A response is added to the prompt as text, with no template to write anything else that it has.
    if chat.responses.iter().any(|response| !response[0].calls().is_empty()) {
        return Err(Rejection::Dropped("a side ends with a tool call"));
    }
    if chat.responses.iter().any(|response| response[0].reasoning().is_some_and(|reasoning| !reasoning.is_empty())) {
        warnings.add(Warning::ReasoningNotCompared);
    }
    chat.prompt.extend(chosen_earlier);
    Ok(())
}
