//! The symbols that merges start from: a word's bytes, or its characters.

use foldhash::HashMap;

use super::model::TokenIds;
use crate::tokenizer::bytes::{SPACE, byte_characters};
use crate::tokenizer::file::File;

pub(super) struct Alphabet {
    /// A byte-level vocabulary has none.
    characters: Option<HashMap<char, u32>>,
    bytes: [Option<u32>; 256],
    /// With no unknown token, 0.23 leaves out a byte that the vocabulary lacks. SmolLM2's lacks 21.
    skips_unknown_bytes: bool,
}

impl Alphabet {
    pub fn of_bytes(file: &File, token_ids: &TokenIds) -> Self {
        let mut bytes = [None; 256];
        for (id, character) in bytes.iter_mut().zip(byte_characters()) {
            *id = token_ids.get(&*character.to_string()).copied();
        }
        let has_unknown_token = file.model.options.get("unk_token").is_some_and(|token| !token.is_null());
        let skips_unknown_bytes = !has_unknown_token && !file.model.is_set("byte_fallback");
        Self { characters: None, bytes, skips_unknown_bytes }
    }

    /// Without a fallback on bytes, too many texts would need the unknown token.
    pub fn of_characters(file: &File, token_ids: &TokenIds) -> Option<Self> {
        if !file.falls_back_on_bytes() {
            return None;
        }
        let single = |(token, id): (&str, u32)| Some((token.parse().ok()?, id));
        let mut characters: HashMap<char, u32> = file.vocabulary().filter_map(single).collect();
        characters.insert(' ', *characters.get(&SPACE)?);
        let bytes = std::array::from_fn(|byte| token_ids.get(&*format!("<0x{byte:02X}>")).copied());
        Some(Self { characters: Some(characters), bytes, skips_unknown_bytes: false })
    }

    /// Characters come to stand side by side where a byte between them is left out.
    pub fn has_every_byte_of(&self, word: &str) -> bool {
        word.bytes().all(|byte| self.bytes[usize::from(byte)].is_some())
    }

    /// Appends the word's symbols. It is `None` if the word needs the unknown token.
    pub fn spell(&self, word: &str, symbols: &mut Vec<u32>) -> Option<()> {
        let Some(characters) = &self.characters else { return self.spell_bytes(word.as_bytes(), symbols) };
        for character in word.chars() {
            match characters.get(&character) {
                Some(&id) => symbols.push(id),
                None => self.spell_bytes(character.encode_utf8(&mut [0; 4]).as_bytes(), symbols)?,
            }
        }
        Some(())
    }

    pub fn spell_bytes(&self, bytes: &[u8], symbols: &mut Vec<u32>) -> Option<()> {
        for &byte in bytes {
            match self.bytes[usize::from(byte)] {
                Some(id) => symbols.push(id),
                None if self.skips_unknown_bytes => {}
                None => return None,
            }
        }
        Some(())
    }
}
