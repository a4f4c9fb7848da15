//! A pre-tokenizer's step that has no machine in `bitcannon`: any regular expression, digits or punctuation.

use std::ops::Range;

use bitcannon::Span;
use memchr::memmem;
use serde::Deserialize;
use serde_json::Value;
use tokenizers_exact::pre_tokenizers::split::SplitPattern;
use tokenizers_exact::utils::SysRegex;
use tokenizers_exact::{PreTokenizerWrapper, SplitDelimiterBehavior as Behavior};

use crate::tokenizer::unicode::{is_numeral, is_punctuation};

pub(super) struct Delimiters {
    finder: Finder,
    behavior: Behavior,
    /// Whether the delimiters are what lies between the matches.
    is_inverted: bool,
}

enum Finder {
    /// The engine is that of 0.23, since engines differ in their syntax and their Unicode tables.
    Regex(SysRegex),
    Literal(Box<memmem::Finder<'static>>),
    Class(fn(char) -> bool),
}

impl Delimiters {
    pub fn of(step: &Value) -> Option<Self> {
        let of_class = |class, behavior| Self { finder: Finder::Class(class), behavior, is_inverted: false };
        Some(match PreTokenizerWrapper::deserialize(step).ok()? {
            PreTokenizerWrapper::Split(split) => {
                let finder = match &split.pattern {
                    SplitPattern::String(literal) if !literal.is_empty() => {
                        Finder::Literal(memmem::Finder::new(literal).into_owned().into())
                    }
                    _ => Finder::Regex(split.regex),
                };
                Self { finder, behavior: split.behavior, is_inverted: split.invert }
            }
            PreTokenizerWrapper::Digits(digits) if digits.individual_digits => of_class(is_numeral, Behavior::Isolated),
            PreTokenizerWrapper::Digits(_) => of_class(is_numeral, Behavior::Contiguous),
            PreTokenizerWrapper::Punctuation(punctuation) => of_class(is_punctuation, punctuation.behavior),
            _ => return None,
        })
    }

    /// Replaces `words` with those of the text.
    pub fn split(&self, text: &str, words: &mut Vec<Span>) {
        words.clear();
        let mut follows_delimiter = false;
        self.for_each_piece(text, |bytes, is_match| {
            let is_delimiter = is_match != self.is_inverted;
            let continues_word = match self.behavior {
                Behavior::Removed if is_delimiter => return,
                Behavior::Removed | Behavior::Isolated => false,
                Behavior::Contiguous => is_delimiter == follows_delimiter,
                Behavior::MergedWithPrevious => is_delimiter && !follows_delimiter,
                Behavior::MergedWithNext => follows_delimiter && !is_delimiter,
            };
            match words.last_mut() {
                Some(word) if continues_word => word.end = bytes.end as u32,
                _ => words.push(Span::new(bytes.start as u32, bytes.end as u32)),
            }
            follows_delimiter = is_delimiter;
        });
        // A match may be empty, as that of a look-ahead is.
        words.retain(|word| word.start < word.end);
    }

    /// Calls `visit` with each match and each gap between matches, in order, and with whether it is a match.
    fn for_each_piece(&self, text: &str, mut visit: impl FnMut(Range<usize>, bool)) {
        let mut done = 0;
        let visit_match = |(start, end)| {
            if done < start {
                visit(done..start, false);
            }
            visit(start..end, true);
            done = end;
        };
        match &self.finder {
            Finder::Regex(regex) => regex.find_iter(text).for_each(visit_match),
            Finder::Literal(finder) => {
                let length = finder.needle().len();
                finder.find_iter(text.as_bytes()).map(|start| (start, start + length)).for_each(visit_match);
            }
            Finder::Class(class) => {
                text.match_indices(class).map(|(start, found)| (start, start + found.len())).for_each(visit_match);
            }
        }
        if done < text.len() {
            visit(done..text.len(), false);
        }
    }
}
