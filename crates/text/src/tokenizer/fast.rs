//! `tokenizers` 1.x, for the vocabularies and texts where it gives the ids that 0.23 does.

use serde_json::Value;
use tokenizers::pipeline::{EncodeOptions, Override, PipelineToken, PipelineTokenizer};

use super::spellings::{byte_characters, is_byte_level};
use super::{added_tokens, id_count};

pub(super) struct Fast {
    tokenizer: PipelineTokenizer,
    /// Ids from here on stand for bytes that the vocabulary lacks.
    first_placeholder: u32,
}

impl Fast {
    pub fn new(mut json: Value) -> Option<Self> {
        let added: Vec<_> = added_tokens(&json).map(|token| (token.text.to_owned(), token.id)).collect();
        let first_placeholder = id_count(&json);
        if is_byte_level(&json) {
            // 1.x refuses a vocabulary that lacks a byte, where 0.23 leaves that byte out of the text.
            let vocab = json.get_mut("model")?.get_mut("vocab")?.as_object_mut()?;
            let mut next = first_placeholder..;
            for character in byte_characters() {
                vocab.entry(character.to_string()).or_insert_with(|| next.next().into());
            }
            // An added token that is not in the vocabulary would be numbered after the placeholders.
            if next.start > first_placeholder {
                for (text, id) in &added {
                    vocab.entry(text).or_insert((*id).into());
                }
            }
        }
        tokenizers::canonicalize_value(&mut json).ok()?;
        let canonical = serde_json::to_string(&json).ok()?;
        // Building the tokenizer then reuses this memory.
        drop(json);
        let fast = Self { tokenizer: tokenizers::from_json(&canonical).ok()?, first_placeholder };
        let keeps_id = |(text, id): &(String, u32)| fast.encode(text, false).is_some_and(|ids| ids.contains(id));
        added.iter().all(keeps_id).then_some(fast)
    }

    pub fn encode(&self, text: &str, wrapped: bool) -> Option<Vec<u32>> {
        let options = EncodeOptions {
            add_special_tokens: wrapped,
            padding: Override::Off,
            truncation: Override::Off,
            ..EncodeOptions::default()
        };
        let mut tokens = Vec::with_capacity(text.len() / 3 + 4);
        self.tokenizer.encode_into(text, &options, &mut tokens).ok()?;
        let ids: Vec<u32> = tokens.into_iter().map(PipelineToken::id).collect();
        (ids.iter().copied().fold(0, u32::max) < self.first_placeholder).then_some(ids)
    }
}
