//! The bytes that each token stands for, from which offsets follow wherever the normalizer changes nothing.

use std::collections::HashMap;

use super::Offsets;
use super::bytes::{ByteSpelling, SPACE, fallback_byte};
use super::file::File;

const MAX_IDS: u32 = 1 << 24;
/// The table is larger than the fast caches. A loop that only reads this many tails waits for them all at once.
const GATHERED: usize = 128;
/// A mask for each length.
const LAST_BYTES: [u128; 16] = {
    let mut masks = [0; 16];
    let mut length = 0;
    while length < 16 {
        masks[length] = !(u128::MAX >> (8 * length));
        length += 1;
    }
    masks
};

pub(super) struct Spellings {
    tails: Vec<Tail>,
    /// The spellings that no tail has room for.
    long: HashMap<u32, Box<[u8]>>,
    /// Each token's length, where tokens are always pieces of the text. Unlike the tails, it stays in a fast cache.
    lengths: Option<Vec<u16>>,
    /// Whether a space in a token may be [`SPACE`] in the text, and the other way round.
    takes_either_space: bool,
}

/// A length in the first byte, and a short spelling in the last ones. So one read of memory checks a token.
#[derive(Clone, Copy, Default)]
#[repr(align(16))]
struct Tail([u8; 16]);

impl Tail {
    fn new(spelling: &[u8]) -> Option<Self> {
        let mut bytes = [0; 16];
        bytes[0] = u8::try_from(spelling.len()).ok().filter(|length| (1..16).contains(length))?;
        bytes[16 - spelling.len()..].copy_from_slice(spelling);
        Some(Self(bytes))
    }

    /// It is 0 where the spelling is not short.
    fn length(&self) -> usize {
        self.0[0].into()
    }

    /// Comparing two numbers is several times as fast as a call of `memcmp`.
    fn ends(&self, text: &[u8]) -> bool {
        let Some(&end) = text.last_chunk() else { return false };
        let difference = u128::from_le_bytes(self.0) ^ u128::from_le_bytes(end);
        self.length() > 0 && difference & LAST_BYTES[self.length() % 16] == 0
    }
}

impl Spellings {
    pub fn new(file: &File) -> Option<Self> {
        let count = Some(file.id_count()).filter(|count| (1..=MAX_IDS).contains(count))?;
        let mut spellings = Self {
            tails: vec![Tail::default(); count as usize],
            long: HashMap::new(),
            lengths: file.only_cuts_texts().then(|| vec![0; count as usize]),
            takes_either_space: file.merges_texts_whole(),
        };
        let byte_spelling = ByteSpelling::new();
        let is_byte_level = file.is_byte_level();
        let mut bytes = Vec::new();
        for (token, id) in file.vocabulary() {
            bytes.clear();
            if is_byte_level {
                byte_spelling.decode(token, &mut bytes);
            } else if let Some(byte) = fallback_byte(token) {
                bytes.push(byte);
            } else {
                bytes.extend(token.replace('▁', " ").bytes());
            }
            spellings.set(id, &bytes);
        }
        for token in file.added_tokens() {
            spellings.set(token.id, token.text.as_bytes());
        }
        Some(spellings)
    }

    fn set(&mut self, id: u32, spelling: &[u8]) {
        if let Some(lengths) = &mut self.lengths {
            // An added token may give an id a second spelling, and then one length does not do.
            let known = &mut lengths[id as usize];
            match u16::try_from(spelling.len()) {
                Ok(length) if *known == 0 || *known == length => *known = length,
                _ => self.lengths = None,
            }
        }
        let tail = Tail::new(spelling);
        if tail.is_none() {
            self.long.insert(id, spelling.into());
        }
        self.tails[id as usize] = tail.unwrap_or_default();
    }

    pub fn get(&self, id: u32) -> Option<&[u8]> {
        let tail = self.tails.get(id as usize)?;
        match tail.length() {
            0 => self.long.get(&id).map(|spelling| &**spelling),
            length => Some(&tail.0[16 - length..]),
        }
    }

    /// `None` where the tokens do not spell the text. As in 0.23, part of a character covers all of it.
    pub fn offsets(&self, text: &str, ids: &[u32]) -> Option<Offsets> {
        let mut offsets = match &self.lengths {
            Some(lengths) => offsets_by_length(text, ids, lengths)?,
            None => self.offsets_by_spelling(text, ids)?,
        };
        if !text.is_ascii() {
            for offset in &mut offsets {
                *offset = text.floor_char_boundary(offset.start)..text.ceil_char_boundary(offset.end);
            }
        }
        Some(offsets)
    }

    fn offsets_by_spelling(&self, text: &str, ids: &[u32]) -> Option<Offsets> {
        // From the right, so that a space that the tokenizer puts before a text is the one left over.
        let mut offsets = vec![0..0; ids.len()];
        let mut rest = text.as_bytes();
        let mut tails = [Tail::default(); GATHERED];
        for (offsets, ids) in offsets.rchunks_mut(GATHERED).zip(ids.rchunks(GATHERED)) {
            for (tail, &id) in tails.iter_mut().zip(ids) {
                *tail = *self.tails.get(id as usize)?;
            }
            for ((offset, &id), tail) in offsets.iter_mut().zip(ids).zip(&tails).rev() {
                let end = rest.len();
                let length = if tail.ends(rest) { tail.length() } else { self.length_at_end(rest, id)? };
                rest = &rest[..end - length];
                *offset = rest.len()..end.max(rest.len() + 1).min(text.len());
            }
        }
        rest.is_empty().then_some(offsets)
    }

    /// How many bytes at the end of `text` the token stands for.
    #[cold]
    fn length_at_end(&self, text: &[u8], id: u32) -> Option<usize> {
        let spelling = self.get(id)?;
        if text.ends_with(spelling) {
            return Some(spelling.len());
        }
        if self.takes_either_space {
            return length_with_any_spaces(text, spelling);
        }
        text.ends_with(spelling.strip_prefix(b" ")?).then(|| spelling.len() - 1)
    }
}

/// How many bytes at the end of `text` the spelling stands for, with either kind of space for each of its own.
fn length_with_any_spaces(text: &[u8], mut spelling: &[u8]) -> Option<usize> {
    let mut rest = text;
    while let Some((&last, before)) = spelling.split_last() {
        if let Some(shorter_spelling) = without_last_space(spelling)
            && let Some(shorter_rest) = without_last_space(rest)
        {
            spelling = shorter_spelling;
            rest = shorter_rest;
        } else if spelling == b" " {
            // The tokenizer has put this one before the text.
            break;
        } else {
            spelling = before;
            rest = rest.strip_suffix(&[last])?;
        }
    }
    Some(text.len() - rest.len())
}

fn without_last_space(bytes: &[u8]) -> Option<&[u8]> {
    bytes.strip_suffix(b" ").or_else(|| bytes.strip_suffix(SPACE.encode_utf8(&mut [0; 4]).as_bytes()))
}

/// Pieces of a text whose lengths add up to its own have left nothing out.
fn offsets_by_length(text: &str, ids: &[u32], lengths: &[u16]) -> Option<Offsets> {
    let mut offsets = vec![0..0; ids.len()];
    let mut start = 0;
    for (offset, &id) in offsets.iter_mut().zip(ids) {
        let end = start + usize::from(*lengths.get(id as usize)?);
        *offset = start..end;
        start = end;
    }
    (start == text.len()).then_some(offsets)
}
