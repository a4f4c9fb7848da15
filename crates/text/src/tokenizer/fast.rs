//! `tokenizers` 1.x, for the vocabularies and texts where it gives the ids that 0.23 does.

use std::collections::HashSet;

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tokenizers::pipeline::{EncodeOptions, Override, PipelineToken, PipelineTokenizer};

use super::file::{File, Model, Text, Vocabulary};
use super::spellings::byte_characters;

pub(super) struct Fast {
    tokenizer: PipelineTokenizer,
    /// Ids from here on stand for bytes that the vocabulary lacks.
    first_placeholder: u32,
}

impl Fast {
    pub fn new(mut file: File) -> Option<Self> {
        let added: Vec<_> = file.added_tokens().map(|token| (token.text.to_owned(), token.id)).collect();
        let first_placeholder = file.id_count();
        if file.is_byte_level()
            && let Vocabulary::Ids(vocabulary) = &mut file.model.vocab
        {
            add_missing_bytes(vocabulary, first_placeholder, &added);
        }
        let fast = Self { tokenizer: tokenizers::from_json(&in_new_format(file)?).ok()?, first_placeholder };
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

/// 1.x refuses a vocabulary that lacks a byte, where 0.23 leaves that byte out of the text.
fn add_missing_bytes(vocabulary: &mut Vec<(Text, u32)>, first_placeholder: u32, added: &[(String, u32)]) {
    let letters: HashSet<char> = vocabulary.iter().filter_map(|(token, _)| token.0.parse().ok()).collect();
    let missing = byte_characters().filter(|character| !letters.contains(character));
    let mut new = Vec::from_iter(missing.map(String::from).zip(first_placeholder..));
    if new.is_empty() {
        return;
    }
    // An added token that is not in the vocabulary would be numbered after the placeholders.
    let placeholders = new.iter().map(|(text, _)| text.as_str());
    let known: HashSet<&str> = vocabulary.iter().map(|(token, _)| &*token.0).chain(placeholders).collect();
    let unknown = Vec::from_iter(added.iter().filter(|(text, _)| !known.contains(text.as_str())).cloned());
    new.extend(unknown);
    vocabulary.extend(new.into_iter().map(|(text, id)| (Text(text.into()), id)));
}

/// The library converts the small parts, given a model with no tokens.
fn in_new_format(mut file: File) -> Option<String> {
    let mut model = std::mem::take(&mut file.model.options);
    model.insert("vocab".into(), if let Vocabulary::Ids(_) = file.model.vocab { json!({}) } else { json!([]) });
    if file.model.merges.is_some() {
        model.insert("merges".into(), json!([]));
    }
    file.parts["model"] = model.into();
    tokenizers::canonicalize_value(&mut file.parts).ok()?;
    let Some(Value::Object(options)) = file.parts.as_object_mut()?.remove("model") else { return None };
    file.model.options = options.into_iter().filter(|(key, _)| key != "vocab" && key != "merges").collect();

    let pairs = file.model.merges.and_then(as_pairs);
    let merges = pairs.as_deref().or(file.model.merges);
    serde_json::to_string(&File { model: Model { merges, ..file.model }, ..file }).ok()
}

/// Older files write a merge as `"a b"`. It is `None` for any others.
fn as_pairs(merges: &RawValue) -> Option<Box<RawValue>> {
    let joined: Vec<Text> = serde_json::from_str(merges.get()).ok()?;
    let merges = joined.iter().map(|merge| &*merge.0).filter(|merge| !merge.starts_with("#version"));
    to_raw_value(&merges.map(|merge| merge.split_once(' ')).collect::<Option<Vec<_>>>()?).ok()
}
