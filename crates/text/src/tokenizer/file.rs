//! The contents of `tokenizer.json`.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::bytes::{BYTE_OPENING, SPACE, fallback_byte};
use super::vocabulary::{Merges, Vocabulary};

/// The flags of an added token that say where in a text it is found.
const MATCHING_RULES: [&str; 4] = ["single_word", "lstrip", "rstrip", "normalized"];

#[derive(Deserialize, Serialize)]
pub(super) struct File<'a> {
    #[serde(borrow)]
    pub model: Model<'a>,
    /// The added tokens, the normalizer and the other small parts.
    #[serde(flatten)]
    pub parts: Value,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Model<'a> {
    #[serde(borrow)]
    pub vocab: Vocabulary<'a>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub merges: Option<Merges<'a>>,
    #[serde(flatten)]
    pub options: Map<String, Value>,
}

pub(super) struct AddedToken<'a> {
    pub text: &'a str,
    pub id: u32,
    pub is_special: bool,
    pub is_single_word: bool,
    /// Whether it is looked for in the normalized text.
    pub is_normalized: bool,
    /// Whether it takes in the whitespace before it, and after it.
    pub strips_left: bool,
    pub strips_right: bool,
}

impl AddedToken<'_> {
    pub fn strips(&self) -> bool {
        self.strips_left || self.strips_right
    }

    pub fn has_space_at_an_end(&self) -> bool {
        let is_space = |character: char| character.is_whitespace() || character == SPACE;
        self.text.starts_with(is_space) || self.text.ends_with(is_space)
    }
}

impl Model<'_> {
    pub fn is_set(&self, option: &str) -> bool {
        self.options.get(option).is_some_and(|value| !value.is_null() && value != false && value != "")
    }
}

impl File<'_> {
    pub fn added_tokens(&self) -> impl Iterator<Item = AddedToken<'_>> {
        self.parts["added_tokens"].as_array().into_iter().flatten().filter_map(|token| {
            Some(AddedToken {
                text: token["content"].as_str()?,
                id: token["id"].as_u64()? as u32,
                is_special: token["special"] == true,
                is_single_word: token["single_word"] == true,
                is_normalized: token["normalized"] == true,
                strips_left: token["lstrip"] == true,
                strips_right: token["rstrip"] == true,
            })
        })
    }

    /// The model's own tokens with their ids.
    pub fn vocabulary(&self) -> Box<dyn Iterator<Item = (&str, u32)> + '_> {
        match &self.model.vocab {
            Vocabulary::Ids(tokens) => Box::new(tokens.iter().map(|(token, id)| (&*token.0, *id))),
            Vocabulary::Scores(tokens) => Box::new(tokens.iter().map(|(token, _)| &*token.0).zip(0..)),
        }
    }

    pub fn id_count(&self) -> u32 {
        let ids = self.vocabulary().map(|(_, id)| id).chain(self.added_tokens().map(|token| token.id));
        ids.max().map_or(0, |last| last.saturating_add(1))
    }

    pub fn is_byte_level(&self) -> bool {
        self.splitting_steps().iter().any(|step| step["type"] == "ByteLevel")
    }

    /// Whether each token spells the next piece of a text. Bytes may be left out, but none is added or replaced.
    pub fn only_cuts_texts(&self) -> bool {
        let only_cuts = |step: &Value| match step["type"].as_str() {
            Some("ByteLevel") => step["add_prefix_space"] == false,
            Some("Split" | "Digits" | "Punctuation") => true,
            _ => false,
        };
        let additions = ["unk_token", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix"];
        self.is_byte_level()
            && self.normalizing_steps().is_empty()
            && self.splitting_steps().iter().all(only_cuts)
            && !additions.into_iter().any(|option| self.model.is_set(option))
    }

    /// Whether all that comes before the merges is SentencePiece's way with spaces.
    pub fn merges_texts_whole(&self) -> bool {
        let steps = self.normalizing_steps();
        let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": SPACE});
        let prepend = json!({"type": "Prepend", "prepend": SPACE});
        if !steps.iter().all(|step| *step == prepend || *step == replace) {
            return false;
        }
        let splitter = &self.parts["pre_tokenizer"];
        if splitter["type"] == "Metaspace" {
            return splitter["split"] == false && splitter["replacement"] == json!(SPACE);
        }
        // Gemma splits at spaces, of which its normalizer has left none.
        let splits_at_spaces = splitter["pattern"] == json!({"String": " "}) && splitter["invert"] == false;
        steps.last() == Some(&replace) && (splitter.is_null() || splits_at_spaces)
    }

    pub fn normalizing_steps(&self) -> &[Value] {
        steps(&self.parts["normalizer"], "normalizers")
    }

    pub fn splitting_steps(&self) -> &[Value] {
        steps(&self.parts["pre_tokenizer"], "pretokenizers")
    }

    /// Whether it writes a character that it lacks as tokens such as `<0x0A>`.
    pub fn falls_back_on_bytes(&self) -> bool {
        self.model.is_set("byte_fallback") && self.vocabulary().any(|(token, _)| fallback_byte(token).is_some())
    }

    /// Whether a longer token may hold one of those.
    pub fn may_merge_bytes(&self) -> bool {
        self.vocabulary().any(|(token, _)| token.contains(BYTE_OPENING) && fallback_byte(token).is_none())
    }

    /// The id of the token that stands for text which it has no other for. A tokenizer that knows bytes needs none.
    pub fn unknown_id(&self) -> Option<u32> {
        if self.is_byte_level() || self.falls_back_on_bytes() {
            return None;
        }
        if let Some(id) = self.model.options.get("unk_id") {
            return Some(id.as_u64()? as u32);
        }
        let unknown = self.model.options.get("unk_token")?;
        self.vocabulary().find(|(token, _)| unknown == token).map(|(_, id)| id)
    }

    /// Gives its added tokens the rules of matching that `tokens` have for them. Returns whether any has changed.
    pub fn match_tokens_like(&mut self, tokens: &[Value]) -> bool {
        let by_text: HashMap<&str, &Value> =
            tokens.iter().filter_map(|token| Some((token["content"].as_str()?, token))).collect();
        let mut has_changed = false;
        for own in self.parts.get_mut("added_tokens").and_then(Value::as_array_mut).into_iter().flatten() {
            let Some(theirs) = own["content"].as_str().and_then(|text| by_text.get(text)) else { continue };
            for rule in MATCHING_RULES {
                // Llama 2's normalizer would hide such a token after any text, and `AutoTokenizer` still finds it.
                let turns_normalized_on = rule == "normalized" && theirs[rule] == true;
                if theirs[rule].is_boolean() && theirs[rule] != own[rule] && !turns_normalized_on {
                    own[rule] = theirs[rule].clone();
                    has_changed = true;
                }
            }
        }
        has_changed
    }

    /// BPE's dropout makes ids random, so it is turned off. Returns whether it was on.
    pub fn remove_dropout(&mut self) -> bool {
        let dropout = self.model.options.get_mut("dropout").filter(|share| share.as_f64() > Some(0.0));
        dropout.map(Value::take).is_some()
    }

    /// Adds those that it lacks, as transformers would number them. Returns the ids that are new.
    /// One that asks for an `id` which another added token has is passed over.
    pub fn add_tokens(&mut self, tokens: &[Value]) -> Vec<u32> {
        let mut listed: HashSet<String> = self.added_tokens().map(|token| token.text.into()).collect();
        let taken: HashSet<u64> = self.added_tokens().map(|token| token.id.into()).collect();
        let has_taken_id = |token: &Value| token["id"].as_u64().is_some_and(|id| taken.contains(&id));
        let with_texts = tokens
            .iter()
            .filter(|token| !has_taken_id(token))
            .filter_map(|token| Some((token, token["content"].as_str()?)));
        let lacking = Vec::from_iter(with_texts.filter(|(_, text)| !text.is_empty() && listed.insert((*text).into())));
        if lacking.is_empty() {
            return Vec::new();
        }
        let known: HashMap<&str, u32> = self.vocabulary().collect();
        let first_new = self.id_count();
        let mut new_ids = Vec::new();
        let mut entries = Vec::new();
        for (token, text) in lacking {
            let id = known.get(text).copied().unwrap_or_else(|| {
                new_ids.push(first_new + new_ids.len() as u32);
                new_ids[new_ids.len() - 1]
            });
            let flag = |name: &str, default: bool| token[name].as_bool().unwrap_or(default);
            let is_special = flag("special", false);
            entries.push(json!({
                "id": id,
                "content": text,
                "special": is_special,
                "single_word": flag("single_word", false),
                "lstrip": flag("lstrip", false),
                "rstrip": flag("rstrip", false),
                "normalized": flag("normalized", !is_special),
            }));
        }
        if let Some(all) = self.parts.get_mut("added_tokens").and_then(Value::as_array_mut) {
            all.extend(entries);
        }
        new_ids
    }

    /// The text that it was read from, with what has been changed since.
    pub fn rewritten(&self, original: &str) -> serde_json::Result<String> {
        let mut whole: Value = serde_json::from_str(original)?;
        if let Some(tokens) = whole.get_mut("added_tokens") {
            *tokens = self.parts["added_tokens"].clone();
        }
        if let Some(dropout) = whole["model"].get_mut("dropout") {
            *dropout = self.model.options["dropout"].clone();
        }
        serde_json::to_string(&whole)
    }
}

/// The steps that a `Sequence` lists under `key`. Any other part is its own one step.
fn steps<'a>(part: &'a Value, key: &str) -> &'a [Value] {
    if part.is_null() {
        return &[];
    }
    part[key].as_array().map_or(std::slice::from_ref(part), Vec::as_slice)
}

/// An entry for [`File::add_tokens`].
pub(super) fn special(text: &str) -> Value {
    json!({"content": text, "special": true})
}
