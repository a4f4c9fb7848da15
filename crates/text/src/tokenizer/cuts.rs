//! Cuts in a text that change no id, for two kinds of tokenizer that the library splits slowly.
//!
//! BPE makes only tokens of the vocabulary, so the vocabulary shows where no merge can reach across. The library takes
//! no pre-tokenizer of ours. So each cut is written into the text as a [`MARK`], which the library splits at and drops.

use std::borrow::Cow;
use std::collections::BTreeSet;

use serde_json::json;

use super::file::File;
use super::joins::{Joins, SPACE};
use super::unicode::for_each_numeral;

const MARK: char = '\0';

pub(super) enum Cuts {
    /// Between characters that no token joins. Llama 2's and Gemma's tokenizers merge a text whole, which is slow and
    /// leaves the library's word cache unused.
    Gaps(Joins),
    /// In place of a `Digits` step, after which the library starts GPT-2's pattern again at each digit. The pattern
    /// leaves a digit only with other digits and a space, so most of those cuts are needless if no merge joins one.
    Numerals,
}

impl Cuts {
    /// Rewrites the file's pre-tokenizer for marked texts, if cuts are of use to it.
    pub fn install(file: &mut File) -> Option<Self> {
        let at_marks = json!({"type": "CharDelimiterSplit", "delimiter": MARK});
        if can_cut_at_numerals(file) && is_plain_bpe(file) {
            file.parts["pre_tokenizer"]["pretokenizers"][0] = at_marks;
            return Some(Self::Numerals);
        }
        if !merges_texts_whole(file) || !is_plain_bpe(file) {
            return None;
        }
        let joins = Joins::of(file)?;
        let splitter = &mut file.parts["pre_tokenizer"];
        if splitter["type"] == "Metaspace" {
            *splitter = json!({"type": "Sequence", "pretokenizers": [splitter, at_marks]});
        } else {
            *splitter = at_marks;
        }
        Some(Self::Gaps(joins))
    }

    /// `None` for a text that has a mark of its own.
    pub fn marked<'a>(&self, text: &'a str) -> Option<Cow<'a, str>> {
        if memchr::memchr(MARK as u8, text.as_bytes()).is_some() {
            return None;
        }
        let mut marked = String::new();
        let mut copied = 0;
        let cut = |position: usize| {
            if marked.is_empty() {
                marked.reserve(text.len() + text.len() / 2);
            }
            marked.push_str(&text[copied..position]);
            marked.push(MARK);
            copied = position;
        };
        match self {
            Self::Gaps(joins) => joins.for_each_gap(text, cut),
            Self::Numerals => cut_at_numerals(text, cut),
        }
        if marked.is_empty() {
            return Some(Cow::Borrowed(text));
        }
        marked.push_str(&text[copied..]);
        Some(Cow::Owned(marked))
    }
}

/// The cuts of `Digits` that are still needed. A token may hold one byte of a longer numeral. And the pattern alone
/// would take the last space of `"a  1"` away from the first.
fn cut_at_numerals(text: &str, mut cut: impl FnMut(usize)) {
    for_each_numeral(text, |position, numeral| {
        if !numeral.is_ascii() {
            cut(position);
            cut(position + numeral.len_utf8());
        } else if ends_with_whitespace_run(&text[..position]) {
            cut(position);
        }
    });
}

fn ends_with_whitespace_run(text: &str) -> bool {
    text.strip_suffix(char::is_whitespace).is_some_and(|rest| rest.ends_with(char::is_whitespace))
}

/// Whether its ids follow from merges alone, and its added tokens are found whatever stands beside them.
fn is_plain_bpe(file: &File) -> bool {
    let other_rules = ["ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"];
    // Merges go by id, so a second spelling of one could merge in ways that no token shows.
    let mut is_taken = vec![false; file.id_count() as usize];
    let shares_an_id = file.vocabulary().any(|(_, id)| std::mem::replace(&mut is_taken[id as usize], true));
    file.model.merges.is_some()
        && !shares_an_id
        && !other_rules.into_iter().any(|option| file.model.is_set(option))
        && file.added_tokens().all(|token| !token.is_single_word && !token.text.contains(MARK))
}

fn can_cut_at_numerals(file: &File) -> bool {
    let [digits, bytes] = file.splitting_steps() else { return false };
    let isolates_digits = digits["type"] == "Digits" && digits["individual_digits"] == true;
    let splits_as_gpt2 = bytes["type"] == "ByteLevel" && bytes["use_regex"] != false;
    let changes_text = !file.parts["normalizer"].is_null() || bytes["add_prefix_space"] != false;
    if !isolates_digits || !splits_as_gpt2 || changes_text || file.model.is_set("fuse_unk") {
        return false;
    }
    // Added tokens are taken out first, so no merge makes one. Only ASCII is spelled the same in the vocabulary.
    let added = BTreeSet::from_iter(file.added_tokens().map(|token| token.text));
    let is_added = |token: &str| token.is_ascii() && added.contains(token);
    let joins_digit = |token: &str| token.len() > 1 && token.bytes().any(|byte| byte.is_ascii_digit());
    if file.vocabulary().any(|(token, _)| joins_digit(token) && !is_added(token)) {
        return false;
    }
    // No mark may fall within an added token, even after whitespace.
    let stays_whole =
        |token: &&str| Cuts::Numerals.marked(&format!("  {token}")).is_some_and(|text| !text.contains(MARK));
    added.iter().all(stays_whole)
}

/// Whether all that comes before the merges is SentencePiece's way with spaces.
pub(super) fn merges_texts_whole(file: &File) -> bool {
    let steps = file.normalizing_steps();
    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": SPACE});
    let prepend = json!({"type": "Prepend", "prepend": SPACE});
    if !steps.iter().all(|step| step.is_null() || *step == prepend || *step == replace) {
        return false;
    }
    let splitter = &file.parts["pre_tokenizer"];
    if splitter["type"] == "Metaspace" {
        return splitter["split"] == false && splitter["replacement"] == json!(SPACE);
    }
    // Gemma 3 splits at spaces, of which its normalizer has left none.
    let splits_at_spaces = splitter["pattern"] == json!({"String": " "}) && splitter["invert"] == false;
    steps.last() == Some(&replace) && (splitter.is_null() || splits_at_spaces)
}
