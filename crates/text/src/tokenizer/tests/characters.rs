//! Each character under each step that reads Unicode's tables, against `tokenizers` 0.23.

use fastrand::Rng;
use serde_json::{Value, json};
use tokenizers_exact::pre_tokenizers::digits::Digits;
use tokenizers_exact::pre_tokenizers::punctuation::Punctuation;
use tokenizers_exact::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};
use unicode_normalization_alignments::UnicodeNormalization;

use super::{LLAMA_3, byte_level, isolating, load_both, text};
use crate::tokenizer::bytes::byte_characters;
use crate::tokenizer::composed::in_nfc;
use crate::tokenizer::unicode::{has_recent_character, is_numeral, is_punctuation};

/// Its ids show every byte of a text, and where each word ends.
fn revealing(normalizer: Value, splitter: Value) -> Value {
    let bytes = byte_level(false, false);
    let steps = if splitter.is_null() { json!([bytes]) } else { json!([splitter, bytes]) };
    let tokens = byte_characters().flat_map(|byte| [byte.to_string(), format!("{byte}</w>")]);
    let vocab = Value::from_iter(tokens.zip(0..));
    json!({
        "version": "1.0", "added_tokens": [], "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "end_of_word_suffix": "</w>"},
    })
}

#[test]
fn every_character_is_read_as_the_exact_library_reads_it() {
    let step = |name: &str| json!({"type": name});
    let bert = json!({
        "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "strip_accents": null,
        "lowercase": true,
    });
    let normalizers = ["NFC", "NFD", "NFKC", "NFKD", "StripAccents", "Lowercase"].map(step).into_iter().chain([bert]);
    let splitters = [
        step("BertPreTokenizer"),
        step("Whitespace"),
        json!({"type": "Punctuation", "behavior": "Isolated"}),
        json!({"type": "Digits", "individual_digits": true}),
        isolating(LLAMA_3),
    ];
    let normalizing = normalizers.map(|normalizer| revealing(normalizer, Value::Null));
    let splitting = splitters.map(|splitter| revealing(Value::Null, splitter));

    // The gaps are the long runs of ideographs, Hangul syllables and unused code points.
    let ranges = ['\0'..'\u{3500}', '\u{9f00}'..'\u{ad00}', '\u{f800}'..'\u{14000}', '\u{16800}'..'\u{17100}'];
    let characters = ranges.into_iter().flatten().chain('\u{1bc00}'..'\u{20100}');
    let words = characters.map(|character| format!("a{character}\u{301}\u{323} {character}a "));
    let (recent, old): (Vec<_>, Vec<_>) = words.partition(|word| has_recent_character(word));

    for json in normalizing.chain(splitting) {
        let (ours, exact) = load_both(&json);
        let about = format!("{} {}", json["normalizer"], json["pre_tokenizer"]);
        for text in old.chunks(8).chain(recent.chunks(8)).map(<[String]>::concat) {
            let expected = exact.encode_fast(&*text, false).unwrap();
            assert_eq!(ours.encode(&text).unwrap(), expected.get_ids(), "{text:?} under {about}");
        }
        let fast = ours.fast.as_ref().and_then(|fast| fast.encode("naïve 日本語 — 🥰"));
        assert!(fast.is_some(), "a common text took the slow path under {about}");
    }
}

#[test]
fn normalizing_about_some_characters_gives_the_nfc_of_the_whole() {
    let assert_same = |text: &str| {
        let whole: String = text.nfc().map(|(character, _)| character).collect();
        assert_eq!(in_nfc(text), whole, "{text:?}");
    };
    for character in char::MIN..=char::MAX {
        let parts: String = character.to_string().nfd().map(|(part, _)| part).collect();
        assert_same(&format!("{character}\u{323} {parts} a\u{345}{character}"));
    }
    let pieces = [
        "e", "é", " ", "\u{301}", "\u{323}", "\u{344}", "\u{9df}", "\u{9c7}", "\u{9be}", "\u{f73}", "\u{212b}",
        "\u{1100}", "\u{1161}", "\u{11a8}", "가", "\u{dd9}", "\u{dcf}", "\u{dca}",
    ];
    let mut random = Rng::with_seed(11);
    for _ in 0..20_000 {
        assert_same(&text(&mut random, &pieces));
    }
}

#[test]
fn digits_and_punctuation_are_those_of_the_exact_library() {
    let text = String::from_iter((char::MIN..='\u{2ffff}').flat_map(|character| ['a', character]));
    let cut_off = |step: &dyn PreTokenizer| {
        let mut words = PreTokenizedString::from(text.as_str());
        step.pre_tokenize(&mut words).unwrap();
        let words = words.get_splits(OffsetReferential::Original, OffsetType::Byte);
        String::from_iter(words.into_iter().skip(1).step_by(2).map(|(word, ..)| word))
    };
    assert_eq!(cut_off(&Digits::new(true)), String::from_iter(text.matches(is_numeral)));
    assert_eq!(cut_off(&Punctuation::default()), String::from_iter(text.matches(is_punctuation)));
}
