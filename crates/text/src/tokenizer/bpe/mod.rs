//! Byte-pair encoding, for the tokenizers of today's language models. It gives the ids of `tokenizers` 0.23, or none.
//!
//! ```text
//! text → added tokens → normalizer → normalized added tokens → words → word cache → symbols → merges → ids
//! ```

mod added;
mod alphabet;
mod cache;
mod delimiters;
mod joins;
mod merges;
mod model;
mod numerals;
mod patterns;
mod recent;
mod spelled;
mod steps;
mod tournament;

use std::cell::RefCell;

use added::{AddedTokens, Piece};
use cache::WordCache;
use model::{Model, Workspace};
use patterns::{Splitter, Words};
use recent::RecentPieces;
use steps::{Normalizer, Steps};
use thread_local::ThreadLocal;

use super::file::File;

pub(super) struct Bpe {
    steps: Steps,
    raw_tokens: AddedTokens,
    normalized_tokens: AddedTokens,
    model: Model,
    recent: ThreadLocal<RefCell<RecentPieces>>,
    scratch: ThreadLocal<RefCell<Scratch>>,
}

/// What a thread keeps from one text to the next.
struct Scratch {
    stages: Vec<Stage>,
    merging: Workspace,
}

/// The working memory of one splitter.
struct Stage {
    words: Words,
    /// The splitters after the one that makes words have none, since they see only the words that are new.
    cache: Option<WordCache>,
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
            recent: ThreadLocal::new(),
            scratch: ThreadLocal::new(),
        })
    }

    /// `None` for a text that needs the unknown token, and for a few that 0.23 reads oddly.
    pub fn encode(&self, text: &str) -> Option<Vec<u32>> {
        let scratch = &mut *self.scratch.get_or(|| self.new_scratch().into()).borrow_mut();
        let mut recent = self.recent.get_or(|| RecentPieces::none().into()).borrow_mut();
        let mut ids = Vec::with_capacity(text.len() / 3 + 8);
        self.raw_tokens.split(text, |piece| match piece {
            Piece::Token(id) => {
                ids.push(id);
                Some(())
            }
            // The first may be spaced otherwise than the rest, and is mostly a whole document.
            Piece::Text { text, is_first: true } => self.encode_raw(text, true, scratch, &mut ids),
            Piece::Text { text, .. } => recent.encode(text, &mut ids, |ids| self.encode_raw(text, false, scratch, ids)),
        })?;
        Some(ids)
    }

    fn new_scratch(&self) -> Scratch {
        let splitters = &self.steps.splitters;
        let last_cached = splitters.iter().position(Splitter::cuts_between_words).unwrap_or(splitters.len());
        let stage = |index| Stage { words: Words::default(), cache: (index <= last_cached).then(WordCache::default) };
        Scratch { stages: (0..splitters.len()).map(stage).collect(), merging: Workspace::default() }
    }

    fn encode_raw(&self, raw: &str, is_raw_first: bool, scratch: &mut Scratch, ids: &mut Vec<u32>) -> Option<()> {
        self.normalized_tokens.split(&self.steps.normalizer.apply(raw), |piece| match piece {
            Piece::Token(id) => {
                ids.push(id);
                Some(())
            }
            Piece::Text { text, is_first } => {
                let text = self.steps.spacing.apply(text, is_raw_first && is_first);
                self.encode_split(&text, &self.steps.splitters, &mut scratch.stages, &mut scratch.merging, ids)
            }
        })
    }

    /// Splits the text by the first splitter, and each piece by the rest. What no splitter is left for is merged.
    fn encode_split(
        &self,
        text: &str,
        splitters: &[Splitter],
        stages: &mut [Stage],
        merging: &mut Workspace,
        ids: &mut Vec<u32>,
    ) -> Option<()> {
        let ([splitter, later_splitters @ ..], [stage, later_stages @ ..]) = (splitters, stages) else {
            return self.encode_word(text, merging, ids);
        };
        let mut encode_piece = |piece: &str, ids: &mut Vec<u32>| {
            let encode = |word| self.encode_split(word, later_splitters, later_stages, merging, ids);
            splitter.subwords(piece).try_for_each(encode)
        };
        splitter.split(text, &mut stage.words, |part, spans| match &mut stage.cache {
            Some(cache) => cache.encode(part, spans, ids, &mut encode_piece),
            None => spans.iter().try_for_each(|span| encode_piece(&part[span.range()], ids)),
        })
    }

    fn encode_word(&self, word: &str, merging: &mut Workspace, ids: &mut Vec<u32>) -> Option<()> {
        match &self.steps.spelled {
            Some(steps) => steps.split(word, |piece| self.model.encode_bytes(piece, merging, ids)),
            None => self.model.encode(word, merging, ids),
        }
    }
}
