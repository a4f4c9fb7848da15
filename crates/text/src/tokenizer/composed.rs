//! A text in Unicode's NFC, with the way back to its own bytes. Much Bengali, Hindi and Arabic text is not in that form.

use std::borrow::Cow;
use std::ops::Range;

use unicode_normalization_alignments::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::unicode::for_each_composable;

/// Only what lies about a character that may change is normalized.
pub(super) fn in_nfc(text: &str) -> Cow<'_, str> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for_each_composable(text, |offset, character| {
        let end = offset + character.len_utf8();
        match runs.last_mut() {
            Some(run) if run.end == offset => run.end = end,
            // It may compose with the character before it.
            _ => runs.push(text.floor_char_boundary(offset.saturating_sub(1))..end),
        }
    });
    runs.retain(|run| is_nfc_quick(text[run.clone()].chars()) != IsNormalized::Yes);
    if runs.is_empty() {
        return text.into();
    }
    let mut composed = String::with_capacity(text.len());
    let mut done = 0;
    for run in runs {
        composed += &text[done..run.start];
        done = run.end;
        composed.extend(text[run].nfc().map(|(character, _)| character));
    }
    (composed + &text[done..]).into()
}

pub(super) struct Composed {
    pub text: String,
    changes: Vec<Change>,
}

/// A character after which the two texts are out of step.
struct Change {
    composed: Range<usize>,
    /// The one character that 0.23 has it stand for, even if it was made of several.
    original: Range<usize>,
    /// Where the original text goes on.
    next: usize,
}

impl Composed {
    pub fn new(original: &str) -> Self {
        let mut composed = Self { text: String::with_capacity(original.len()), changes: Vec::new() };
        let mut start = 0;
        // Nothing composes across a space.
        for word in original.split_inclusive(' ') {
            if word.is_ascii() {
                composed.text += word;
            } else {
                composed.push(word, start);
            }
            start += word.len();
        }
        composed
    }

    fn push(&mut self, word: &str, start: usize) {
        let mut characters = word.char_indices().map(|(at, character)| start + at..start + at + character.len_utf8());
        let mut last_taken = start..start;
        // A new character takes the place of `1 - growth` old ones: of two for `é`, and of none for the second half
        // of a letter that falls apart. That half stands for the same character as the first.
        for (character, growth) in word.nfc() {
            let mut taken = characters.by_ref().take((1 - growth) as usize);
            let original = taken.next().unwrap_or(last_taken);
            last_taken = taken.last().unwrap_or(original.clone());
            let composed = self.text.len()..self.text.len() + character.len_utf8();
            self.text.push(character);
            if growth != 0 || composed.len() != original.len() {
                self.changes.push(Change { composed, original, next: last_taken.end });
            }
        }
    }

    /// The bytes of the original text that some whole characters of this one stand for.
    pub fn original(&self, bytes: &Range<usize>) -> Range<usize> {
        self.origin(bytes.start).start..self.origin(bytes.end - 1).end
    }

    fn origin(&self, byte: usize) -> Range<usize> {
        let earlier = &self.changes[..self.changes.partition_point(|change| change.composed.start <= byte)];
        let at = match earlier.last() {
            Some(change) if byte < change.composed.end => return change.original.clone(),
            Some(change) => change.next + byte - change.composed.end,
            None => byte,
        };
        at..at + 1
    }
}
