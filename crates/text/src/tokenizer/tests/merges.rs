//! Random vocabularies, against `tokenizers` 0.23. Their merges join what a trained one's would not.

use fastrand::Rng;
use serde_json::{Value, json};

use super::{LLAMA_3, assert_same_ids_and_offsets, byte_level, isolating, load_both, own_ids, text};
use crate::tokenizer::bytes::byte_characters;
use crate::tokenizer::file::File;

/// A BPE vocabulary of single characters, and of random merges of those in `merging`. Few tokens make many merges.
fn randomly_merged(
    random: &mut Rng,
    alphabet: Vec<String>,
    merging: &[&str],
    may_join: fn(&str, &str) -> bool,
) -> Value {
    let mut tokens = alphabet;
    let mut sides = Vec::from_iter(merging.iter().map(|side| side.to_string()));
    let mut merges = Vec::new();
    for _ in 0..80 {
        // Most sides are short, so that most merges can happen.
        let count = if random.bool() { merging.len() } else { sides.len() };
        let left = sides[random.usize(..count)].clone();
        let right = sides[random.usize(..count)].clone();
        let merged = format!("{left}{right}");
        if !may_join(&left, &right) {
            continue;
        }
        merges.push([left, right]);
        if !tokens.contains(&merged) {
            tokens.push(merged.clone());
            sides.push(merged);
        }
    }
    // In a converted vocabulary, a token may rank before its parts.
    if random.bool() {
        random.shuffle(&mut merges);
    }
    json!({"type": "BPE", "vocab": Value::from_iter(tokens.into_iter().zip(0..)), "merges": merges})
}

/// Adds a random few of `added` to a tokenizer, compares it on random texts, and returns whether our BPE took each.
fn compare(random: &mut Rng, mut json: Value, added: &[&str], pieces: &[&str]) -> bool {
    json["version"] = "1.0".into();
    json["added_tokens"] = json!([]);
    let mut entries = Vec::new();
    let strips_right = random.u8(..4) == 0;
    // 0.23 reads a space twice, or panics, where one added token strips it and another starts with it.
    for text in added.iter().filter(|text| !strips_right || !text.starts_with(char::is_whitespace)) {
        let mut one_in = |count| random.u8(..count) == 0;
        if one_in(3) {
            entries.push(json!({
                "content": text, "normalized": one_in(3), "lstrip": one_in(6), "rstrip": strips_right,
                "single_word": one_in(12) && !text.trim().is_empty(),
            }));
        }
    }
    let written = json.to_string();
    let mut file: File = serde_json::from_str(&written).unwrap();
    file.add_tokens(&entries);
    json["added_tokens"] = file.parts["added_tokens"].clone();
    let (ours, exact) = load_both(&json);
    let mut took_each = true;
    for _ in 0..150 {
        let text = text(random, pieces);
        let expected = exact.encode_fast(&*text, false).unwrap();
        assert_eq!(ours.encode(&text).unwrap(), expected.get_ids(), "{text:?} under {json}");
        took_each &= own_ids(&ours, &text).is_some();
    }
    took_each
}

#[test]
fn words_that_no_token_spans_give_the_ids_of_a_whole_text() {
    let mut random = Rng::with_seed(6);
    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let prepend = json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]});
    let metaspace = |scheme| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    let at_spaces =
        json!({"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": false});
    let families = [
        (prepend.clone(), Value::Null),
        (replace.clone(), Value::Null),
        (replace.clone(), at_spaces),
        (replace, metaspace("first")),
        (prepend, metaspace("first")),
        (Value::Null, metaspace("first")),
        (Value::Null, metaspace("always")),
        (Value::Null, metaspace("never")),
        (Value::Null, json!({"type": "Metaspace", "replacement": "▁", "split": false})),
    ];
    // Some vocabularies keep to words, some join whatever characters they have, and some join bytes too.
    let rules: [fn(&str, &str) -> bool; 3] = [
        |left, right| !format!("{left}{right}").trim_start_matches('▁').contains(['▁', '<', '\n']),
        |left, right| left != "<0x97>" && right != "<0x97>",
        |_, _| true,
    ];
    let alphabet = ["a", "b", "é", "▁", "\n", "語", ">"];
    let merging = ["a", "b", "é", "▁", "▁", "\n", "語", ">", "<0x97>"];
    let pieces =
        ["a", "b", "é", "×", "語", ">", " ", " ", " ", "▁", "\n", "\u{a0}", "\u{3000}", "<s>", "a b", "ab ", "ba"];
    for (normalizer, splitter) in families {
        let mut taken = 0;
        for may_join in rules.repeat(12) {
            let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
            let tokens = alphabet.map(String::from).into_iter().chain(bytes).collect();
            let mut model = randomly_merged(&mut random, tokens, &merging, may_join);
            model["byte_fallback"] = true.into();
            let json = json!({"normalizer": normalizer, "pre_tokenizer": splitter, "model": model});
            taken += usize::from(compare(&mut random, json, &["<s>", "a b", " ×", "\n\n", "語é"], &pieces));
        }
        assert!(taken >= 20, "only {taken} tokenizers were taken under {normalizer} {splitter}");
    }
}

#[test]
fn each_numeral_is_a_word() {
    let mut random = Rng::with_seed(7);
    let splitter = json!({"type": "Sequence", "pretokenizers": [
        {"type": "Digits", "individual_digits": true},
        byte_level(false, true),
    ]});
    // A space, a line feed, and the bytes of `²` and of a no-break space.
    let merging = ["a", "'", "s", "1", "Ġ", "Ġ", "Ċ", "Â", "²", "ł"];
    let rules: [fn(&str, &str) -> bool; 2] = [|left, right| left != "1" && right != "1", |_, _| true];
    // U+11DE0 is a digit to Rust, and too new to be one to the pattern.
    let pieces = [
        "a",
        "'s",
        "1",
        "12",
        "²",
        "\u{11de0}",
        " ",
        " ",
        " ",
        "\n",
        "\u{a0}",
        "<1>",
        ".",
        "long enough to fill a block",
    ];
    let mut taken = 0;
    for may_join in rules.repeat(60) {
        let model = randomly_merged(&mut random, byte_characters().map(String::from).collect(), &merging, may_join);
        let json = json!({"pre_tokenizer": splitter, "model": model});
        taken += usize::from(compare(&mut random, json, &["<1>", "  ", " 1", "a²"], &pieces));
    }
    assert!(taken >= 100, "only {taken} tokenizers were taken");
}

#[test]
fn tokens_may_hold_parts_of_characters() {
    let mut random = Rng::with_seed(10);
    let splitter = json!({"type": "Sequence", "pretokenizers": [isolating(LLAMA_3), byte_level(false, false)]});
    // Characters of each length, some of which share bytes. The last is a byte that a vocabulary may lack.
    let pieces = ["a", " ", "é", "é", "©", "中", "中", "丩", "語", "語", "𠀭", "\u{a0}", "😀", "!", "\u{4}"];
    let spelled = Vec::from_iter(byte_characters().map(String::from));
    for round in 0..300 {
        let few = Vec::from_iter((0..3).map(|_| pieces[random.usize(..pieces.len() - 1)]));
        let merging = Vec::from_iter(few.concat().bytes().map(|byte| &*spelled[usize::from(byte)]));
        let mut alphabet = spelled.clone();
        if round % 3 == 0 {
            alphabet.remove(4);
        }
        let mut model = randomly_merged(&mut random, alphabet, &merging, |_, _| true);
        model["ignore_merges"] = random.bool().into();
        let json = json!({"pre_tokenizer": splitter, "model": model});
        assert!(compare(&mut random, json, &[], &[&pieces[..], &few.repeat(8)].concat()));
    }
}

#[test]
fn odd_tokenizers_keep_their_ids_and_offsets() {
    let added = |text: &str, id: usize| {
        json!([{
            "id": id, "content": text, "special": false, "normalized": true, "single_word": false, "lstrip": false,
            "rstrip": false,
        }])
    };
    let numbered = |tokens: &[&str]| {
        let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
        Value::from_iter(tokens.iter().map(|token| token.to_string()).chain(bytes).zip(0..))
    };
    let bytes = byte_level(false, true);
    let digits = json!({"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": true}, bytes]});
    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let prepend = json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "x"}, replace]});

    let lacks_a_byte = json!({
        "pre_tokenizer": bytes, "added_tokens": [],
        "model": {"vocab": numbered(&["a"]), "merges": [], "byte_fallback": true},
    });
    let fuses_unknown_digits = json!({
        "pre_tokenizer": digits, "added_tokens": [],
        "model": {"vocab": {"a": 0, "?": 1}, "merges": [], "unk_token": "?", "fuse_unk": true},
    });
    let adds_a_merged_spelling = json!({
        "pre_tokenizer": digits, "added_tokens": added("Ġ1", 3),
        "model": {"vocab": {"a": 0, "Ġ": 1, "1": 2, "Ġ1": 3}, "merges": [["Ġ", "1"]]},
    });
    let prepends_a_letter = json!({
        "normalizer": prepend, "added_tokens": added(" y", 257),
        "model": {"vocab": numbered(&["▁"]), "merges": [], "byte_fallback": true},
    });
    let mut spells_an_id_twice = json!({
        "normalizer": replace, "added_tokens": [],
        "model": {"vocab": numbered(&["▁", "a", "b", "ab"]), "merges": [["a", "b"]], "byte_fallback": true},
    });
    spells_an_id_twice["model"]["vocab"]["c"] = 2.into();
    let cuts_within_a_character = json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [bytes, {"type": "Digits", "individual_digits": true}]},
        "added_tokens": [], "model": {"vocab": {"a": 0, "Ã": 1, "¼": 2, "Ã¼": 3}, "merges": [["Ã", "¼"]]},
    });
    // In both, the tokens' lengths add up to the text's by chance.
    let respells_a_token = json!({
        "pre_tokenizer": bytes, "added_tokens": added("Ġ", 1),
        "model": {"vocab": {"a": 0, "Ġ": 1}, "merges": []},
    });
    let writes_unknown_bytes = json!({
        "pre_tokenizer": bytes, "added_tokens": [],
        "model": {"vocab": {"a": 0, "??": 1}, "merges": [], "unk_token": "??", "fuse_unk": true},
    });
    let misnumbers_an_added_token = json!({
        "pre_tokenizer": bytes, "added_tokens": added("<s>", 7),
        "model": {"vocab": {"a": 0}, "merges": []},
    });
    let cases = [
        (misnumbers_an_added_token, "a<s>"),
        (respells_a_token, "a a\u{4}"),
        (writes_unknown_bytes, "a7a777a"),
        (cuts_within_a_character, "aü"),
        (spells_an_id_twice, "ac ac"),
        (lacks_a_byte, "a\u{4}a"),
        (fuses_unknown_digits, "a77"),
        (adds_a_merged_spelling, "a 1"),
        (prepends_a_letter, "ax y"),
    ];
    for (mut json, text) in cases {
        json["version"] = "1.0".into();
        json["model"]["type"] = "BPE".into();
        let (ours, exact) = load_both(&json);
        assert_same_ids_and_offsets(&ours, &exact, text, &json.to_string());
    }
}
