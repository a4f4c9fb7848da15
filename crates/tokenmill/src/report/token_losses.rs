//! The texts with the highest loss, each token coloured by its own. That is how bad data is found.

use std::path::Path;

use serde::Serialize;
use tokenmill_data::Fields;
use tokenmill_hub::Kind;
use tokenmill_text::{IGNORE, Tokenizer};

use crate::account::wording::short;
use crate::output::Meta;
use crate::output::stored::{lists, row_index};
use crate::{Context, Error, Result};

const TEXTS_SHOWN: usize = 5;
/// Of each text, from a little before its first counted token.
const TOKENS_SHOWN: usize = 1200;
const PROMPT_TOKENS_SHOWN: usize = 200;
/// A token's shade is how many of these its loss exceeds.
const SHADES: [f64; 4] = [1.0, 2.5, 5.0, 9.0];

#[derive(Default)]
pub(super) struct TokenLosses {
    /// The highest first.
    worst: Vec<Text>,
}

struct Text {
    row: u64,
    mean_loss: f64,
    /// Each id, with its loss if it is counted.
    tokens: Vec<(u32, Option<f64>)>,
}

#[derive(Serialize)]
pub(super) struct ColouredText {
    row: u64,
    perplexity: String,
    /// Each token's text, and if it is counted its shade and loss.
    tokens: Vec<(String, Option<(usize, String)>)>,
}

impl TokenLosses {
    pub const COLUMNS: [&str; 3] = ["input_ids", "labels", "token_logprobs"];

    /// Takes a row of a result, which may have no values for each token.
    pub fn offer(&mut self, fields: &Fields) {
        let [ids, labels, log_probs] = Self::COLUMNS.map(|name| lists(fields.get(name)));
        for ((ids, labels), log_probs) in ids.iter().zip(labels).zip(log_probs) {
            let mean_loss = -log_probs.iter().sum::<f64>() / log_probs.len() as f64;
            let place = self.worst.partition_point(|text| text.mean_loss >= mean_loss);
            if place == TEXTS_SHOWN {
                continue;
            }
            let mut losses = log_probs.iter().map(|log_prob| -log_prob);
            let token =
                |(&id, label): (&f64, f64)| (id as u32, if label == f64::from(IGNORE) { None } else { losses.next() });
            let mut tokens: Vec<_> = ids.iter().zip(labels).map(token).collect();
            let prompt = tokens.iter().take_while(|(_, loss)| loss.is_none()).count();
            tokens.drain(..prompt.saturating_sub(PROMPT_TOKENS_SHOWN));
            tokens.truncate(TOKENS_SHOWN);
            self.worst.insert(place, Text { row: row_index(fields).unwrap_or(0), mean_loss, tokens });
            self.worst.truncate(TEXTS_SHOWN);
        }
    }

    /// It needs the tokenizer that the result was made with.
    pub fn coloured(&self, result: &Path, meta: &Meta, context: &Context) -> Result<Vec<ColouredText>> {
        let names = &meta.plan.model;
        let Some(name) = names.tokenizer.as_ref().filter(|_| !self.worst.is_empty()) else { return Ok(Vec::new()) };
        let tokenizer =
            Tokenizer::load(&context.hub.open(Kind::Model, name, names.tokenizer_revision.as_deref())?, &[])?;
        if Some(tokenizer.fingerprint()) != meta.plan.settings.tokenizer {
            return Err(Error::at(result, format!("the tokenizer of {name} has changed since")));
        }
        let shade = |loss: f64| (SHADES.partition_point(|&bound| bound < loss), short(loss));
        let coloured = |text: &Text| {
            let spellings = tokenizer.spellings_in_a_row(text.tokens.iter().map(|&(id, _)| id));
            let shades = text.tokens.iter().map(|(_, loss)| loss.map(shade));
            ColouredText {
                row: text.row,
                perplexity: short(text.mean_loss.exp()),
                tokens: spellings.zip(shades).collect(),
            }
        };
        Ok(self.worst.iter().map(coloured).collect())
    }
}
