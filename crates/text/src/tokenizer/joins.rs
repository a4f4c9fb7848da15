//! Which neighbouring characters a token may span, for a vocabulary that is written as SentencePiece writes it.

use foldhash::HashSet;

use super::file::File;

/// How SentencePiece writes a space.
pub(super) const SPACE: char = '▁';
const ASCII: usize = 128;

pub(super) struct Joins {
    /// The neighbours within some token.
    pairs: HashSet<[char; 2]>,
    /// The characters that are never parted from the next one.
    joined_to_any: HashSet<char>,
    /// What those two sets come to for ASCII, which is quicker to read.
    ascii: Box<[[bool; ASCII]; ASCII]>,
}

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
        let mut pairs = HashSet::default();
        for token in file.vocabulary().map(|(token, _)| token).chain(file.added_tokens().map(|token| token.text)) {
            let characters = token.chars().map(normalized);
            pairs.extend(characters.clone().zip(characters.skip(1)).map(<[char; 2]>::from));
        }
        // A normalizer may put a space before an added token.
        let mut joined_to_any = HashSet::from_iter([SPACE]);
        // The text after an added token gets a space unless it has one, and a cut would hide which is the case.
        joined_to_any.extend(file.added_tokens().filter_map(|token| token.text.chars().next_back()).map(normalized));
        if file.added_tokens().any(|token| token.strips) {
            joined_to_any.extend(('\0'..='\u{3000}').filter(|character| character.is_whitespace()));
        }

        let mut joins = Self { pairs, joined_to_any, ascii: Box::new([[false; ASCII]; ASCII]) };
        for first in '\0'..='\x7f' {
            for second in '\0'..='\x7f' {
                joins.ascii[first as usize][second as usize] = joins.look_up(first, second);
            }
        }
        Some(joins)
    }

    /// Calls `visit` with each offset within the text that no token can span.
    pub fn for_each_gap(&self, text: &str, mut visit: impl FnMut(usize)) {
        let mut characters = text.char_indices();
        let Some((_, mut first)) = characters.next() else { return };
        for (offset, second) in characters {
            let is_ascii = first.is_ascii() && second.is_ascii();
            let is_joined =
                if is_ascii { self.ascii[first as usize][second as usize] } else { self.look_up(first, second) };
            if !is_joined {
                visit(offset);
            }
            first = second;
        }
    }

    fn look_up(&self, first: char, second: char) -> bool {
        let pair = [first, second].map(normalized);
        self.pairs.contains(&pair) || self.joined_to_any.contains(&pair[0])
    }
}

fn normalized(character: char) -> char {
    if character == ' ' { SPACE } else { character }
}
