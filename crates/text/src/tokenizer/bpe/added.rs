//! Added tokens, which are taken out of a text before it is split into words.

use std::collections::HashSet;

use aho_corasick::{AhoCorasick, MatchKind};
use regex_syntax::is_word_character;

use super::model::TokenIds;
use super::steps::Normalizer;
use crate::tokenizer::file::{AddedToken, File};

pub(super) struct AddedTokens {
    finder: AhoCorasick,
    rules: Vec<Rule>,
    /// That of the texts which are searched.
    normalizer: Normalizer,
}

struct Rule {
    id: u32,
    strips_left: bool,
    strips_right: bool,
    is_single_word: bool,
}

pub(super) enum Piece<'a> {
    Token(u32),
    /// It is never empty.
    Text {
        text: &'a str,
        is_first: bool,
    },
}

impl AddedTokens {
    /// `None` if two are spelled alike, since either could then be found.
    pub fn new(tokens: &[AddedToken], normalizer: Normalizer) -> Option<Self> {
        let spellings = Vec::from_iter(tokens.iter().map(|token| normalizer.apply(token.text)));
        if HashSet::<_>::from_iter(&spellings).len() < spellings.len() {
            return None;
        }
        let patterns = spellings.iter().map(|spelling| spelling.as_bytes());
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(patterns).ok()?;
        let rule = |token: &AddedToken| Rule {
            id: token.id,
            strips_left: token.strips_left,
            strips_right: token.strips_right,
            is_single_word: token.is_single_word,
        };
        Some(Self { finder, rules: tokens.iter().map(rule).collect(), normalizer })
    }

    /// Calls `visit` with each piece in turn, until that fails.
    pub fn split<'a>(&self, text: &'a str, mut visit: impl FnMut(Piece<'a>) -> Option<()>) -> Option<()> {
        let is_whitespace = |character| self.normalizer.leaves_as_whitespace(character);
        let mut done = 0;
        // With no pattern, the finder would still walk the text.
        let searched = if self.rules.is_empty() { "" } else { text };
        for found in self.finder.find_iter(searched) {
            let rule = &self.rules[found.pattern()];
            let after = &text[found.end()..];
            let touches_word =
                || text[..found.start()].ends_with(is_word_character) || after.starts_with(is_word_character);
            if rule.is_single_word && touches_word() {
                continue;
            }
            // 0.23 reads whitespace twice where one token has stripped it and the next is made of it.
            if found.start() < done {
                return None;
            }
            let before = &text[done..found.start()];
            let before = if rule.strips_left { before.trim_end_matches(is_whitespace) } else { before };
            if !before.is_empty() {
                visit(Piece::Text { text: before, is_first: done == 0 })?;
            }
            visit(Piece::Token(rule.id))?;
            let after = if rule.strips_right { after.trim_start_matches(is_whitespace) } else { after };
            done = text.len() - after.len();
        }
        if done < text.len() {
            visit(Piece::Text { text: &text[done..], is_first: done == 0 })?;
        }
        Some(())
    }
}

/// Whether each added token has the id that 0.23 gives it. That library goes by their order, whatever the file says.
pub(super) fn are_numbered_in_order(file: &File, token_ids: &TokenIds) -> bool {
    let mut new_ids = token_ids.len() as u32..;
    let mut texts = HashSet::new();
    let mut ids = HashSet::new();
    file.added_tokens().all(|token| {
        let id = token_ids.get(token.text).copied().or_else(|| new_ids.next());
        id == Some(token.id) && !token.text.is_empty() && texts.insert(token.text) && ids.insert(token.id)
    })
}
