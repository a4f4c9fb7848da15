//! A text as the hashes of its lower-cased words.

use serde_json::Value;
use tokenmill_record::is_unspaced;
use xxhash_rust::xxh3::xxh3_64;

/// Adds each word's hash. A word is a run of letters, digits and `_`, or one character of a script without spaces.
pub(super) fn add_words(text: &str, words: &mut Vec<u64>) {
    let text = text.to_lowercase();
    let mut add = |word: &str| {
        if !word.is_empty() {
            words.push(xxh3_64(word.as_bytes()));
        }
    };
    let mut start = 0;
    for (at, character) in text.char_indices() {
        let is_of_a_word = character.is_alphanumeric() || character == '_';
        if is_of_a_word && !is_unspaced(character) {
            continue;
        }
        if start < at && !is_of_a_word && is_mark_of_a_letter(character) {
            continue;
        }
        add(&text[start..at]);
        start = at + character.len_utf8();
        if is_of_a_word {
            add(&text[at..start]);
        }
    }
    add(&text[start..]);
}

/// Such as the virama, which joins the consonants of Hindi and Tamil.
fn is_mark_of_a_letter(character: char) -> bool {
    // Joiners, variation selectors and the keycap change only how a word is drawn.
    let is_for_display = matches!(character, '\u{200c}' | '\u{200d}' | '\u{fe00}'..='\u{fe0f}' | '\u{20e3}');
    !character.is_ascii() && !is_for_display && regex_syntax::is_word_character(character)
}

pub(super) fn words_of(text: &str) -> Vec<u64> {
    let mut words = Vec::new();
    add_words(text, &mut words);
    words
}

/// A value's keys and texts, apart by spaces. In JSON, an escape such as `\n` would fuse with the next word.
pub(super) fn unescaped(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(unescaped)).join(" "),
        Value::Object(fields) => fields.iter().map(|(key, value)| format!("{key} {} ", unescaped(value))).collect(),
        other => other.to_string(),
    }
}

pub(super) fn hash_of_run(words: &[u64]) -> u64 {
    xxh3_64(bytemuck::cast_slice(words))
}
