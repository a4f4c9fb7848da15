//! Byte-pair encoding, for the tokenizers of today's language models. It gives the ids of `tokenizers` 0.23, or none.
//!
//! ```text
//! text → added tokens → normalizer → normalized added tokens → words → word cache → symbols → merges → ids
//! ```

mod added;
mod alphabet;
mod cache;
mod joins;
mod merges;
mod model;
mod numerals;
mod patterns;
mod steps;
mod tournament;

use std::cell::RefCell;

use added::{AddedTokens, Piece};
use cache::WordCache;
use model::{Model, Workspace};
use patterns::Words;
use steps::{Normalizer, Steps};
use thread_local::ThreadLocal;

use super::file::File;

pub(super) struct Bpe {
    steps: Steps,
    raw_tokens: AddedTokens,
    normalized_tokens: AddedTokens,
    model: Model,
    scratch: ThreadLocal<RefCell<Scratch>>,
}

/// What a thread keeps from one text to the next.
#[derive(Default)]
struct Scratch {
    words: Words,
    cache: WordCache,
    merging: Workspace,
}

impl Bpe {
    /// `None` for a tokenizer that has a step or an option which is not known here.
    pub fn new(file: &File) -> Option<Self> {
        if file.parts["version"] != "1.0" {
            return None;
        }
        let steps = Steps::of(file)?;
        let token_ids = model::token_ids(file)?;
        if !added::are_numbered_in_order(file, &token_ids) {
            return None;
        }
        let (normalized, raw): (Vec<_>, Vec<_>) = file.added_tokens().partition(|token| token.is_normalized);
        Some(Self {
            raw_tokens: AddedTokens::new(&raw, Normalizer::None)?,
            normalized_tokens: AddedTokens::new(&normalized, steps.normalizer)?,
            model: Model::new(file, &token_ids)?,
            steps,
            scratch: ThreadLocal::new(),
        })
    }

    /// `None` for a text that needs the unknown token, and for a few that 0.23 reads oddly.
    pub fn encode(&self, text: &str) -> Option<Vec<u32>> {
        let scratch = &mut *self.scratch.get_or_default().borrow_mut();
        let mut ids = Vec::with_capacity(text.len() / 3 + 8);
        self.raw_tokens.split(text, |piece| match piece {
            Piece::Token(id) => {
                ids.push(id);
                Some(())
            }
            Piece::Text { text, is_first } => self.encode_raw(text, is_first, scratch, &mut ids),
        })?;
        Some(ids)
    }

    fn encode_raw(&self, raw: &str, is_raw_first: bool, scratch: &mut Scratch, ids: &mut Vec<u32>) -> Option<()> {
        self.normalized_tokens.split(&self.steps.normalizer.apply(raw), |piece| match piece {
            Piece::Token(id) => {
                ids.push(id);
                Some(())
            }
            Piece::Text { text, is_first } => {
                self.encode_words(&self.steps.spacing.apply(text, is_raw_first && is_first), scratch, ids)
            }
        })
    }

    fn encode_words(&self, text: &str, scratch: &mut Scratch, ids: &mut Vec<u32>) -> Option<()> {
        let Scratch { words, cache, merging } = scratch;
        let splitter = &self.steps.splitter;
        splitter.split(text, words, |part, spans| {
            cache.encode(part, spans, ids, |word, ids| {
                splitter.subwords(word).try_for_each(|word| self.model.encode(word, merging, ids))
            })
        })
    }
}
