//! Which neighbouring characters a token may span, for a vocabulary that is written as SentencePiece writes it.

use super::file::File;

/// How SentencePiece writes a space.
pub(super) const SPACE: char = '▁';
/// Enough to tell the letters of Latin, Greek, Cyrillic and Arabic apart, in a table of 512 KiB.
const CLASSES: usize = 2048;
const LAST_WHITESPACE: char = '\u{3000}';

/// A bit for each pair of [`class`]es. Characters may count as joined for the sake of others in their classes, which
/// only costs a cut.
pub(super) struct Joins(Vec<[u8; CLASSES / 8]>);

impl Joins {
    /// `None` where the vocabulary does not tell.
    pub fn of(file: &File) -> Option<Self> {
        // An unknown character could fuse or vanish at a cut. With a fallback on bytes there is none, since 1.x refuses
        // a vocabulary that has only some of them.
        let has_space = file.vocabulary().any(|(token, _)| token.chars().eq([SPACE]));
        if !has_space || !file.falls_back_on_bytes() {
            return None;
        }
        // A byte belongs to many characters, so a token that merges one would join them all.
        if file.may_merge_bytes() {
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
        // `Metaspace` puts a space after an added token unless it finds one there, which a mark would hide.
        for last in file.added_tokens().filter_map(|token| token.text.chars().next_back()) {
            joins.join_to_any(last);
        }
        // An added token may strip a whole run of whitespace.
        if file.added_tokens().any(|token| token.strips()) {
            for whitespace in ('\0'..=LAST_WHITESPACE).filter(|character| character.is_whitespace()) {
                joins.join_to_any(whitespace);
            }
        }
        Some(joins)
    }

    /// Calls `visit` with each offset within the text that no token can span.
    pub fn for_each_gap(&self, text: &str, mut visit: impl FnMut(usize)) {
        let mut characters = text.char_indices();
        let Some((_, mut first)) = characters.next() else { return };
        for (offset, second) in characters {
            if !self.are_joined(first, second) {
                visit(offset);
            }
            first = second;
        }
    }

    fn are_joined(&self, first: char, second: char) -> bool {
        let second = class(second);
        self.0[class(first)][second / 8] & (1 << (second % 8)) != 0
    }

    fn join(&mut self, first: char, second: char) {
        let second = class(second);
        self.0[class(first)][second / 8] |= 1 << (second % 8);
    }

    fn join_to_any(&mut self, first: char) {
        self.0[class(first)].fill(u8::MAX);
    }
}

/// A character's row or column in the table. Both spellings of a space have the same.
fn class(character: char) -> usize {
    if character == SPACE { ' ' as usize } else { character as usize % CLASSES }
}
