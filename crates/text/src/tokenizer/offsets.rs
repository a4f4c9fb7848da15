//! The offsets that 0.23 would give some ids, where the tokenizer has changed the text in a way that can be followed.

use std::ops::Range;

use super::Offsets;
use super::composed::Composed;
use super::file::File;
use super::spellings::Spellings;

pub(super) struct Aligner {
    /// The added tokens that take in the whitespace beside them, as all of Phi's do.
    stripping: Vec<Stripping>,
    composes: bool,
}

struct Stripping {
    id: u32,
    text: String,
    left: bool,
    right: bool,
}

impl Aligner {
    pub fn new(file: &File) -> Self {
        let stripping = file.added_tokens().filter(|token| token.strips_left || token.strips_right).map(|token| {
            Stripping { id: token.id, text: token.text.into(), left: token.strips_left, right: token.strips_right }
        });
        let mut stripping = Vec::from_iter(stripping);
        stripping.sort_by_key(|token| token.id);
        Self { stripping, composes: matches!(file.normalizing_steps(), [step] if step["type"] == "NFC") }
    }

    /// `None` where the tokens do not spell the text.
    pub fn offsets(&self, spellings: &Spellings, text: &str, ids: &[u32]) -> Option<Offsets> {
        let offsets = self.between_stripping_tokens(spellings, text, ids);
        if offsets.is_some() || !self.composes {
            return offsets;
        }
        let composed = Composed::new(text);
        let offsets = self.between_stripping_tokens(spellings, &composed.text, ids)?;
        offsets.iter().map(|bytes| (!bytes.is_empty()).then(|| composed.original(bytes))).collect()
    }

    fn between_stripping_tokens(&self, spellings: &Spellings, text: &str, ids: &[u32]) -> Option<Offsets> {
        if self.stripping.is_empty() {
            return spellings.offsets(text, ids);
        }
        let mut offsets = Offsets::with_capacity(ids.len());
        let mut done = 0;
        while offsets.len() < ids.len() {
            let ids = &ids[offsets.len()..];
            let rest = &text[done..];
            let next = ids.iter().enumerate().find_map(|(position, &id)| Some((position, self.stripping(id)?)));
            let (count, token) = match next {
                Some((position, token)) => (position, token.find_in(rest)?),
                None => (ids.len(), rest.len()..rest.len()),
            };
            let mut found = spellings.offsets(&rest[..token.start], &ids[..count])?;
            if next.is_some() {
                found.push(token.clone());
            }
            offsets.extend(found.into_iter().map(|bytes| done + bytes.start..done + bytes.end));
            done += token.end;
        }
        (done == text.len()).then_some(offsets)
    }

    fn stripping(&self, id: u32) -> Option<&Stripping> {
        // Added tokens mostly have the highest ids, so one comparison passes the others by.
        if id < self.stripping.first()?.id {
            return None;
        }
        self.stripping.binary_search_by_key(&id, |token| token.id).ok().map(|index| &self.stripping[index])
    }
}

impl Stripping {
    /// Where it first lies, with its whitespace.
    fn find_in(&self, text: &str) -> Option<Range<usize>> {
        let (before, after) = text.split_once(&self.text)?;
        let before = if self.left { before.trim_end() } else { before };
        let after = if self.right { after.trim_start() } else { after };
        Some(before.len()..text.len() - after.len())
    }
}
