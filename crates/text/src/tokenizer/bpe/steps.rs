//! The normalizer and the pre-tokenizer of a byte-level tokenizer, or of one that was converted from SentencePiece.
//!
//! SentencePiece writes a space as [`SPACE`], in three bytes. Here it stays a space, so that more words are short.

use std::borrow::Cow;

use serde_json::Value;

use super::joins::Joins;
use super::patterns::{Pattern, Splitter};
use super::spelled::SpelledSteps;
use crate::tokenizer::bytes::SPACE;
use crate::tokenizer::composed::in_nfc;
use crate::tokenizer::file::File;

/// Each takes a frame of the stack.
const MOST_SPLITTERS: usize = 16;

pub(super) struct Steps {
    pub normalizer: Normalizer,
    pub spacing: Spacing,
    /// Each splits the words of the one before it.
    pub splitters: Vec<Splitter>,
    pub spelled: Option<SpelledSteps>,
}

#[derive(Clone, Copy)]
pub(super) enum Normalizer {
    None,
    Nfc,
    /// SentencePiece's, which makes both kinds of space the same.
    Spaces {
        prepends: bool,
    },
}

/// What the pre-tokenizer does to each piece between added tokens, before it splits it.
#[derive(Clone, Copy)]
pub(super) struct Spacing {
    unifies_spaces: bool,
    /// Which pieces get a space before them, if they have none.
    prefixed: Prefixed,
}

#[derive(Clone, Copy, PartialEq)]
enum Prefixed {
    None,
    First,
    All,
}

impl Steps {
    pub fn of(file: &File) -> Option<Self> {
        if file.is_byte_level() { Self::of_byte_level(file) } else { Self::of_sentence_piece(file) }
    }

    fn of_byte_level(file: &File) -> Option<Self> {
        let normalizer = match file.normalizing_steps() {
            [] => Normalizer::None,
            [step] if step["type"] == "NFC" => Normalizer::Nfc,
            _ => return None,
        };
        let steps = file.splitting_steps();
        let (earlier, rest) = steps.split_at(steps.iter().position(|step| step["type"] == "ByteLevel")?);
        let (bytes, later) = rest.split_first()?;
        let adds_prefix_space = bytes["add_prefix_space"].as_bool()?;
        if adds_prefix_space && !earlier.is_empty() {
            return None;
        }
        let prefixed = if adds_prefix_space { Prefixed::All } else { Prefixed::None };
        Some(Self {
            normalizer,
            spacing: Spacing { unifies_spaces: false, prefixed },
            splitters: splitters(earlier, bytes["use_regex"] != false)?,
            spelled: if later.is_empty() { None } else { Some(SpelledSteps::of(later)?) },
        })
    }

    fn of_sentence_piece(file: &File) -> Option<Self> {
        // A byte belongs to many characters, so a token that merges one would join them all.
        if !file.merges_texts_whole() || file.may_merge_bytes() || file.model.is_set("ignore_merges") {
            return None;
        }
        let replaces = |step: &Value| step["type"] == "Replace";
        let normalizer = match file.normalizing_steps() {
            [] => Normalizer::None,
            [step] if replaces(step) => Normalizer::Spaces { prepends: false },
            [first, second] if replaces(first) != replaces(second) => Normalizer::Spaces { prepends: true },
            _ => return None,
        };
        let spacing = match file.splitting_steps() {
            [step] if step["type"] == "Metaspace" => Spacing::of_metaspace(step)?,
            _ => Spacing { unifies_spaces: false, prefixed: Prefixed::None },
        };
        let mut joins = Joins::none();
        for (token, _) in file.vocabulary() {
            joins.add_token(with_plain_spaces(token).as_bytes());
        }
        Some(Self { normalizer, spacing, splitters: vec![Splitter::Gaps(joins)], spelled: None })
    }
}

/// The splitters for the steps before `ByteLevel`, and for that step's own use of GPT-2's pattern. With none, no word
/// could be cached, so the library is as good.
fn splitters(steps: &[Value], ends_with_gpt2: bool) -> Option<Vec<Splitter>> {
    let isolates_numerals = |step: &Value| step["type"] == "Digits" && step["individual_digits"] == true;
    let (steps, last) = match steps {
        [earlier @ .., step] if ends_with_gpt2 && isolates_numerals(step) => {
            (earlier, Some(Splitter::NumeralsThenGpt2))
        }
        _ if ends_with_gpt2 => (steps, Some(Splitter::Pattern(Pattern::Gpt2))),
        _ => (steps, None),
    };
    let mut splitters = match Pattern::of_splits(steps) {
        Some(pattern) => vec![Splitter::Pattern(pattern)],
        None => steps.iter().map(Splitter::of_step).collect::<Option<_>>()?,
    };
    splitters.extend(last);
    (1..=MOST_SPLITTERS).contains(&splitters.len()).then_some(splitters)
}

impl Normalizer {
    /// To 0.23, SentencePiece's space is none.
    pub fn leaves_as_whitespace(self, character: char) -> bool {
        character.is_whitespace() && !(character == ' ' && matches!(self, Self::Spaces { .. }))
    }

    pub fn apply(self, text: &str) -> Cow<'_, str> {
        match self {
            Self::None => text.into(),
            Self::Nfc => in_nfc(text),
            Self::Spaces { prepends } => {
                let text = with_plain_spaces(text);
                if prepends { [" ", &text].concat().into() } else { text }
            }
        }
    }
}

fn with_plain_spaces(text: &str) -> Cow<'_, str> {
    if text.contains(SPACE) { text.replace(SPACE, " ").into() } else { text.into() }
}

impl Spacing {
    fn of_metaspace(step: &Value) -> Option<Self> {
        // An older option, which 0.23 weighs against the scheme.
        if step["add_prefix_space"] == false {
            return None;
        }
        let prefixed = match step["prepend_scheme"].as_str().unwrap_or("always") {
            "always" => Prefixed::All,
            "first" => Prefixed::First,
            "never" => Prefixed::None,
            _ => return None,
        };
        Some(Self { unifies_spaces: true, prefixed })
    }

    pub fn apply(self, piece: &str, is_first: bool) -> Cow<'_, str> {
        let piece = if self.unifies_spaces { with_plain_spaces(piece) } else { piece.into() };
        let wants_space = self.prefixed == Prefixed::All || self.prefixed == Prefixed::First && is_first;
        if wants_space && !piece.starts_with(' ') { [" ", &piece].concat().into() } else { piece }
    }
}
