//! Which neighbouring characters a token may span, for a vocabulary that is written as SentencePiece writes it.

use super::file::File;

/// How SentencePiece writes a space.
pub(super) const SPACE: char = '▁';
/// Enough to tell the letters of Latin, Greek, Cyrillic and Arabic apart, in a table of 512 KiB.
const CLASSES: usize = 2048;

/// A bit for each pair of classes. A character may count as joined for the sake of another in its class, which only
/// costs a cut.
pub(super) struct Joins(Vec<[u8; CLASSES / 8]>);

impl Joins {
    /// `None` where the vocabulary does not tell.
    pub fn of(file: &File) -> Option<Self> {
        // An unknown character could fuse or vanish at a cut, so each must be known, if only by its bytes.
        let has_space = file.vocabulary().any(|(token, _)| token.chars().eq([SPACE]));
        if !has_space || !file.falls_back_on_bytes() {
            return None;
        }
        // A byte belongs to many characters, so a token that merges one would join them all.
        if file.vocabulary().any(|(token, _)| token.len() > "<0x00>".len() && token.contains("<0x")) {
            return None;
        }
        let mut joins = Self(vec![[0; CLASSES / 8]; CLASSES]);
        for token in file.vocabulary().map(|(token, _)| token).chain(file.added_tokens().map(|token| token.text)) {
            for (first, second) in token.chars().zip(token.chars().skip(1)) {
                joins.join(first, second);
            }
        }
        // A normalizer may put a space before an added token.
        joins.join_to_any(SPACE);
        // The text after an added token gets a space unless it has one, and a cut would hide which is the case.
        for last in file.added_tokens().filter_map(|token| token.text.chars().next_back()) {
            joins.join_to_any(last);
        }
        if file.added_tokens().any(|token| token.strips) {
            for whitespace in ('\0'..='\u{3000}').filter(|character| character.is_whitespace()) {
                joins.join_to_any(whitespace);
            }
        }
        Some(joins)
    }

    /// Calls `visit` with each offset within the text that no token can span.
    pub fn for_each_gap(&self, text: &str, mut visit: impl FnMut(usize)) {
        let mut classes = text.char_indices().map(|(offset, character)| (offset, class(character)));
        let Some((_, mut first)) = classes.next() else { return };
        for (offset, second) in classes {
            if self.0[first][second / 8] & 1 << (second % 8) == 0 {
                visit(offset);
            }
            first = second;
        }
    }

    fn join(&mut self, first: char, second: char) {
        let second = class(second);
        self.0[class(first)][second / 8] |= 1 << (second % 8);
    }

    fn join_to_any(&mut self, first: char) {
        self.0[class(first)].fill(u8::MAX);
    }
}

fn class(character: char) -> usize {
    if character == SPACE { ' ' as usize } else { character as usize % CLASSES }
}
