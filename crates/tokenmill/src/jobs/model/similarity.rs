//! `similarity`: how alike a pair's responses are to the model (arXiv 2410.08847).

use rapidfuzz::distance::levenshtein;
use serde::Serialize;
use tokenmill_data::sink::Format;
use tokenmill_data::{Fields, Layout, Record, Rejection, as_number};
use tokenmill_model::{Read, Sequence};
use tokenmill_text::{Overflow, Text, Warning, Warnings};

use super::columns::{Column, Stored};
use super::{ModelJob, Needs, Readout, RowReadings, Setup, limit};
use crate::tally::Tally;
use crate::{Context, Finished, Result};

const NAMES: [&str; 4] = ["ches", "ln_ches", "last_hidden_inner_product", "edit_distance"];
/// The keys of a `.pt` file, which are those of the paper's script.
const SCRIPT_NAMES: [&str; 4] =
    ["ches_scores", "ln_ches_scores", "last_hidden_embedding_inner_prods", "minus_normalized_edit_distances"];

#[derive(Clone, Debug, clap::Args, Serialize)]
pub struct Similarity {
    #[command(flatten)]
    pub job: ModelJob,
    /// Each text is cut on the right at this many tokens. 0 is no limit
    #[arg(long, value_name = "N", default_value_t = 512, help_heading = "Scores")]
    pub max_length: usize,
    /// Leave each text's last state out of its sum, as the paper's formula does
    #[arg(long, help_heading = "Scores")]
    pub exclude_last_token: bool,
    /// Strip leading EOS tokens and count a tie as a win, as the paper's script does.
    #[arg(skip)]
    pub as_script: bool,
}

impl Similarity {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let ready = self
            .job
            .set_up(Needs { layouts: &Layout::PAIRS, may_use_prompter: true, vocabulary_head: false }, context)?;
        let readout = Scores { options: self, has_script_names: ready.0.format == Format::Torch };
        self.job.run("similarity", self, ready, &readout)
    }
}

struct Scores<'a> {
    options: &'a Similarity,
    has_script_names: bool,
}

struct Pair {
    responses: [Vec<u32>; 2],
    /// How many states each sum has.
    counts: [usize; 2],
}

impl Readout for Scores<'_> {
    type Note = Pair;

    fn index_column(&self) -> &'static str {
        if self.has_script_names { "sample_indices" } else { "row" }
    }

    fn columns(&self) -> Vec<Column> {
        let (names, stored) = if self.has_script_names { (SCRIPT_NAMES, Stored::F32) } else { (NAMES, Stored::F64) };
        names.map(|name| Column::per_row(name, stored)).into()
    }

    fn prepare(
        &self,
        setup: &Setup,
        mut fields: Fields,
        warnings: &mut Warnings,
    ) -> Result<(Vec<Sequence>, Pair), Rejection> {
        let (options, encoding) = (self.options, &setup.encoding);
        let is_tie =
            |value: &&mut serde_json::Value| as_number(value).is_some_and(|number| number != 1.0 && number != 2.0);
        if let Some(tie) = fields
            .get_mut("preference")
            .filter(|_| options.as_script && setup.reader.layout == Layout::AlpacaFarm)
            .filter(is_tie)
        {
            *tie = 2.into();
            warnings.add(Warning::Tie);
        }
        let Record::Chat(mut chat) = encoding.record(&setup.reader, fields)? else { unreachable!("a pair is a chat") };
        let earlier =
            Vec::from_iter(chat.responses.iter_mut().map(|side| Vec::from_iter(side.drain(..side.len() - 1))));
        if earlier[0] != earlier[1] {
            return Err(Rejection::Dropped("the sides differ before the last answer"));
        }
        if !chat.responses.iter().all(|response| response[0].is_assistant()) {
            return Err(Rejection::Dropped("a side does not end with an answer"));
        }
        chat.prompt.extend_from_slice(&earlier[0]);

        let prompt = encoding.prompt(&chat, warnings)?;
        let prompt_ids = encoding.encode(&prompt)?.ids;
        let is_stripped = |id: &&u32| options.as_script && Some(**id) == encoding.tokenizer.eos;
        let stripped = prompt_ids.iter().take_while(is_stripped).count();
        let (q, limit) = (prompt_ids.len() - stripped, limit(options.max_length));
        match prompt_ids.len() {
            _ if q == 0 => return Err(Rejection::Dropped("no prompt")),
            length if length >= limit => return Err(Rejection::Dropped("the prompt fills the length limit")),
            _ => {}
        }
        let (mut sequences, mut pair) = (Vec::new(), Pair { responses: Default::default(), counts: [0; 2] });
        for (side, response) in chat.responses.iter().enumerate() {
            let mut tokens =
                encoding.encode(&Text { text: prompt.text.clone() + &response[0].content, ..prompt.clone() })?;
            tokens.fit(limit, Overflow::Right, None, warnings)?;
            let ids = tokens
                .ids
                .get(stripped..)
                .filter(|ids| ids.len() > q)
                .ok_or(Rejection::Dropped("a response of no tokens"))?;
            let summed = q - 1..ids.len() - usize::from(options.exclude_last_token);
            (pair.responses[side], pair.counts[side]) = (ids[q..].into(), summed.len());
            sequences.push(Sequence { tokens: ids.into(), reads: vec![Read::Sum(summed), Read::state(ids.len() - 1)] });
        }
        Ok((sequences, pair))
    }

    fn finish(&self, pair: Pair, readings: RowReadings, _: &mut Tally) -> Vec<Vec<f64>> {
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let (chosen, rejected, [n_chosen, n_rejected]) =
            (&readings[0], &readings[1], pair.counts.map(|count| count as f64));
        let (across, own) = (dot(&chosen[0], &rejected[0]), dot(&chosen[0], &chosen[0]));
        let distance =
            levenshtein::normalized_distance(pair.responses[0].iter().copied(), pair.responses[1].iter().copied());
        let scores = [
            across - own,
            across / (n_chosen * n_rejected) - own / (n_chosen * n_chosen),
            dot(&chosen[1], &rejected[1]),
            if self.has_script_names { -distance } else { distance },
        ];
        scores.map(|score| vec![score]).into()
    }
}
