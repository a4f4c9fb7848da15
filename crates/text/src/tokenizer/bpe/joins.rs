//! Which neighbouring characters a token may span. Merges make only tokens, so none reaches across any other pair.

use std::ops::Range;

use bitcannon::Span;

/// Enough to tell the letters of Latin, Greek, Cyrillic and Arabic apart, in a table of 512 KiB.
const CLASSES: usize = 2048;
/// The values that a later byte of a character can have.
const CONTINUATIONS: usize = 64;

/// A bit for each pair of [`class`]es. Characters may count as joined for the sake of others in their classes, which
/// only makes a word longer.
pub(super) struct Joins(Box<[[u8; CLASSES / 8]; CLASSES]>);

impl Joins {
    pub fn none() -> Self {
        Self(vec![[0; CLASSES / 8]; CLASSES].try_into().expect("it has that length"))
    }

    /// Joins the characters of a token, which may start or end within one.
    pub fn add_token(&mut self, token: &[u8]) {
        for boundary in (1..token.len()).filter(|&at| !is_continuation(token[at])) {
            let (before, after) = token.split_at(boundary);
            let seconds = classes_starting(after);
            for first in classes_ending(before) {
                let row = &mut self.0[first];
                match seconds.len() {
                    1 => row[seconds.start / 8] |= 1 << (seconds.start % 8),
                    _ => row[seconds.start / 8..seconds.end / 8].fill(u8::MAX),
                }
            }
        }
    }

    /// Writes the runs of joined characters, and returns their number. `spans` has room for each character.
    pub fn split(&self, text: &str, spans: &mut [Span]) -> usize {
        let mut characters = text.char_indices();
        let Some((_, first)) = characters.next() else { return 0 };
        let mut first = class(first);
        let mut last_span = 0;
        // Where a word ends cannot be predicted, so each character writes an end, and a gap only moves on.
        for (offset, second) in characters {
            let second = class(second);
            spans[last_span].end = offset as u32;
            last_span += usize::from(!self.are_joined(first, second));
            first = second;
        }
        spans[last_span].end = text.len() as u32;
        let mut start = 0;
        for span in &mut spans[..=last_span] {
            span.start = start;
            start = span.end;
        }
        last_span + 1
    }

    pub fn has_gap_at(&self, text: &str, offset: usize) -> bool {
        let (before, after) = text.split_at(offset);
        let neighbours = before.chars().next_back().zip(after.chars().next());
        neighbours.is_none_or(|(first, second)| !self.are_joined(class(first), class(second)))
    }

    fn are_joined(&self, first: usize, second: usize) -> bool {
        self.0[first][second / 8] & (1 << (second % 8)) != 0
    }
}

/// A character's row or column in the table: the bits of its last byte, and five of the byte before.
fn class(character: char) -> usize {
    character as usize % CLASSES
}

fn class_of_last_bytes(before: u8, last: u8) -> usize {
    usize::from(before & 0x1f) * CONTINUATIONS + usize::from(last) % CONTINUATIONS
}

/// The classes of the characters that `bytes` can end with.
fn classes_ending(bytes: &[u8]) -> impl Iterator<Item = usize> {
    let (first, step) = match *bytes {
        [.., last] if last.is_ascii() => (usize::from(last), CLASSES),
        [.., before, last] => (class_of_last_bytes(before, last), CLASSES),
        [last] => (class_of_last_bytes(0, last), CONTINUATIONS),
        [] => (0, 1),
    };
    (first..CLASSES).step_by(step)
}

/// The classes of the characters that `bytes` can start with.
fn classes_starting(bytes: &[u8]) -> Range<usize> {
    let length = bytes[0].leading_ones().max(1) as usize;
    let (first, count) = match bytes[..length.min(bytes.len())] {
        [only] if length == 1 => (usize::from(only), 1),
        [.., before, last] if bytes.len() >= length => (class_of_last_bytes(before, last), 1),
        [.., before] if bytes.len() == length - 1 => (class_of_last_bytes(before, 0), CONTINUATIONS),
        _ => (0, CLASSES),
    };
    first..first + count
}

fn is_continuation(byte: u8) -> bool {
    byte.leading_ones() == 1
}
