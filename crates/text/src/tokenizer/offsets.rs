//! The offsets that 0.23 would give some ids, where the tokenizer has changed the text in a way that can be followed.

use std::ops::Range;

use super::Offsets;
use super::composed::Composed;
use super::file::{AddedToken, File};
use super::spellings::Spellings;

pub(super) struct Aligner {
    /// The added tokens that take in the whitespace beside them, as all of Phi's do. They are sorted by id.
    stripping_tokens: Vec<StrippingToken>,
    composes: bool,
    /// The added tokens beside which only 0.23 knows the offsets.
    unsure_ids: Vec<u32>,
}

struct StrippingToken {
    id: u32,
    text: String,
    strips_left: bool,
    strips_right: bool,
}

impl Aligner {
    pub fn new(file: &File) -> Self {
        let stripping_token = |token: AddedToken| StrippingToken {
            id: token.id,
            text: token.text.into(),
            strips_left: token.strips_left,
            strips_right: token.strips_right,
        };
        let mut stripping_tokens = Vec::from_iter(file.added_tokens().filter(AddedToken::strips).map(stripping_token));
        stripping_tokens.sort_by_key(|token| token.id);
        Self {
            stripping_tokens,
            composes: matches!(file.normalizing_steps(), [step] if step["type"] == "NFC"),
            unsure_ids: unsure_ids(file),
        }
    }

    /// `None` where the tokens do not spell the text.
    pub fn offsets(&self, spellings: &Spellings, text: &str, ids: &[u32]) -> Option<Offsets> {
        if self.unsure_ids.iter().any(|id| ids.contains(id)) {
            return None;
        }
        let offsets = self.between_stripping_tokens(spellings, text, ids);
        if offsets.is_some() || !self.composes {
            return offsets;
        }
        let composed = Composed::new(text);
        let offsets = self.between_stripping_tokens(spellings, &composed.text, ids)?;
        offsets.iter().map(|bytes| (!bytes.is_empty()).then(|| composed.original(bytes))).collect()
    }

    fn between_stripping_tokens(&self, spellings: &Spellings, text: &str, ids: &[u32]) -> Option<Offsets> {
        if self.stripping_tokens.is_empty() {
            return spellings.offsets(text, ids);
        }
        let offsets_within = |bytes: Range<usize>, ids| {
            let offsets = spellings.offsets(&text[bytes.clone()], ids)?;
            Some(offsets.into_iter().map(move |own| bytes.start + own.start..bytes.start + own.end))
        };
        let mut offsets = Offsets::with_capacity(ids.len());
        let mut next_byte = 0;
        let mut next_token = 0;
        for (position, &id) in ids.iter().enumerate() {
            let Some(token) = self.stripping_token(id) else { continue };
            let bytes = token.find(text, next_byte)?;
            offsets.extend(offsets_within(next_byte..bytes.start, &ids[next_token..position])?);
            next_byte = bytes.end;
            next_token = position + 1;
            offsets.push(bytes);
        }
        offsets.extend(offsets_within(next_byte..text.len(), &ids[next_token..])?);
        Some(offsets)
    }

    fn stripping_token(&self, id: u32) -> Option<&StrippingToken> {
        let tokens = &self.stripping_tokens;
        // Added tokens mostly have the highest ids, so one comparison passes the others by.
        if id < tokens.first()?.id {
            return None;
        }
        tokens.binary_search_by_key(&id, |token| token.id).ok().map(|index| &tokens[index])
    }
}

/// A token may strip what the tokenizer has made of the whitespace, or leave what is another token's. And a space that
/// is put before each piece of a text can be taken for that of a token.
fn unsure_ids(file: &File) -> Vec<u32> {
    let steps = || file.normalizing_steps().iter().chain(file.splitting_steps());
    let adds_prefix_space = steps().any(|step| step["add_prefix_space"] == true);
    let prepends = adds_prefix_space || steps().any(|step| step["type"] == "Prepend" || step["type"] == "Metaspace");
    let has_spaced_token = file.added_tokens().any(|token| token.has_space_at_an_end());
    let is_unsure = |token: &AddedToken| {
        let strips_in_doubt = token.strips() && (token.is_normalized || adds_prefix_space || has_spaced_token);
        strips_in_doubt || prepends && token.has_space_at_an_end()
    };
    file.added_tokens().filter(is_unsure).map(|token| token.id).collect()
}

impl StrippingToken {
    /// Where it first lies from `start` on, with its whitespace.
    fn find(&self, text: &str, start: usize) -> Option<Range<usize>> {
        let (before, after) = text[start..].split_once(&self.text)?;
        let before = if self.strips_left { before.trim_end() } else { before };
        let after = if self.strips_right { after.trim_start() } else { after };
        Some(start + before.len()..text.len() - after.len())
    }
}
