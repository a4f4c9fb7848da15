//! `tokenizers` 1.x, for the other tokenizers, and the texts where it gives the ids that 0.23 does.

use serde_json::{Value, json};
use tokenizers::{EncodeOptions, Token};

use super::file::File;
use super::unicode::has_recent_character;
use super::vocabulary::Vocabulary;

/// The normalizers and pre-tokenizers that have older Unicode tables in 0.23. The oldest are of Unicode 8.
const DATED_STEPS: [&str; 9] =
    ["NFC", "NFD", "NFKC", "NFKD", "StripAccents", "BertNormalizer", "BertPreTokenizer", "Punctuation", "Digits"];

pub(super) struct Library {
    tokenizer: tokenizers::Tokenizer,
    has_dated_step: bool,
    /// The added tokens beside which 0.23 may find other tokens.
    doubtful_ids: Vec<u32>,
}

impl Library {
    pub fn new(file: File) -> Option<Self> {
        // 1.x would leave out a byte that the vocabulary lacks.
        if file.is_byte_level() && file.falls_back_on_bytes() {
            return None;
        }
        let added: Vec<_> = file.added_tokens().map(|token| (token.text.to_owned(), token.id)).collect();
        let steps = format!("{} {}", file.parts["normalizer"], file.parts["pre_tokenizer"]);
        let has_dated_step = DATED_STEPS.iter().any(|step| steps.contains(step));
        let doubtful_ids = doubtful_ids(&file);
        let tokenizer = tokenizers::from_json(&in_new_format(file)?).ok()?;
        let library = Self { tokenizer, has_dated_step, doubtful_ids: Vec::new() };
        let keeps_id = |(text, id): &(String, u32)| library.encode(text).is_some_and(|ids| ids.contains(id));
        added.iter().all(keeps_id).then_some(Self { doubtful_ids, ..library })
    }

    pub fn encode(&self, text: &str) -> Option<Vec<u32>> {
        self.encode_wrapped(text, false)
    }

    /// What the post-processor puts before a text, and after it.
    pub fn wrapping(&self) -> Option<(Vec<u32>, Vec<u32>)> {
        let bare = self.encode_wrapped("a", false)?;
        let wrapped = self.encode_wrapped("a", true)?;
        let start = (0..=wrapped.len()).find(|&start| wrapped[start..].starts_with(&bare))?;
        Some((wrapped[..start].into(), wrapped[start + bare.len()..].into()))
    }

    fn encode_wrapped(&self, text: &str, wrapped: bool) -> Option<Vec<u32>> {
        if self.has_dated_step && has_recent_character(text) {
            return None;
        }
        let options = EncodeOptions::default().with_add_special_tokens(wrapped).without_padding().without_truncation();
        let mut tokens = Vec::with_capacity(text.len() / 3 + 4);
        self.tokenizer.encode_into(text, &options, &mut tokens).ok()?;
        let ids = Vec::from_iter(tokens.into_iter().map(Token::id));
        (!self.doubtful_ids.iter().any(|id| ids.contains(id))).then_some(ids)
    }
}

/// Where whitespace is stripped by one added token and is part of another, 0.23 gives both, and 1.x only the first.
fn doubtful_ids(file: &File) -> Vec<u32> {
    if !file.added_tokens().any(|token| token.has_space_at_an_end()) {
        return Vec::new();
    }
    file.added_tokens().filter(|token| token.strips()).map(|token| token.id).collect()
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
    serde_json::to_string(&file).ok()
}
