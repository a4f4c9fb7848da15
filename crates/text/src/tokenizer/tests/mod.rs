//! Ids and offsets against `tokenizers` 0.23, on vocabularies built as the common families' are.

mod characters;
mod merges;
mod offsets;
mod patterns;

use fastrand::Rng;
use serde_json::{Value, json};
use tokenizers_exact::models::TrainerWrapper;
use tokenizers_exact::models::bpe::BpeTrainer;
use tokenmill_hub::Repo;

use super::bytes::byte_characters;
use super::file::{File, special};
use super::{Fast, Tokenizer};

const PIECES: [&str; 34] = [
    "the", "The", "re", "'s", "'LL", "in", "token", "a", " ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "1", "2024",
    ".", "?!", "é", "e\u{301}", "日本", "語", "😀", "▁", "\u{a0}", "\u{4}", "\u{0}", "ſ", "<s>", "<|end|>", "<|en",
    "\u{2028}",
];
const LLAMA_3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);

fn text(random: &mut Rng, pieces: &[&str]) -> String {
    (0..random.usize(..24)).map(|_| pieces[random.usize(..pieces.len())]).collect()
}

fn byte_level(add_prefix_space: bool, use_regex: bool) -> Value {
    // Trimming is the post-processor's, and there is none.
    json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex})
}

fn isolating(pattern: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
}

fn sequence(steps: impl IntoIterator<Item = Value>) -> Value {
    json!({"type": "Sequence", "pretokenizers": Value::from_iter(steps)})
}

/// Each family's normalizer and pre-tokenizer, and whether its vocabulary has every byte.
fn families() -> Vec<(Value, Value, bool)> {
    let after = |first: Value, regex| sequence([first, byte_level(false, regex)]);
    let digits = json!({"type": "Digits", "individual_digits": true});
    let spaces = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    let falcon = sequence([
        json!({"type": "Punctuation", "behavior": "Contiguous"}),
        byte_level(false, true),
        json!({"type": "Digits", "individual_digits": false}),
        isolating("[0-9][0-9][0-9]"),
    ]);
    let [lines, letters, punctuation] = [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+"].map(isolating);
    let deep_seek_coder = sequence([lines, letters, punctuation, digits.clone(), byte_level(false, false)]);
    vec![
        (json!({"type": "NFC"}), byte_level(false, true), true),
        (Value::Null, byte_level(true, true), true),
        (Value::Null, after(digits, true), false),
        (Value::Null, after(isolating(LLAMA_3), false), true),
        (json!({"type": "NFC"}), after(isolating(&LLAMA_3.replace("{1,3}", "")), false), true),
        (json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]}), Value::Null, true),
        (Value::Null, metaspace, true),
        (spaces, Value::Null, true),
        (Value::Null, falcon, true),
        (Value::Null, deep_seek_coder, true),
    ]
}

fn train(random: &mut Rng, (normalizer, splitter, has_every_byte): (Value, Value, bool), strips: bool) -> Value {
    let is_byte_level = splitter.to_string().contains("ByteLevel");
    let model = json!({"type": "BPE", "vocab": {}, "merges": []});
    let untrained = json!({
        "version": "1.0", "added_tokens": [], "normalizer": normalizer, "pre_tokenizer": splitter, "model": model,
    });
    let mut tokenizer: tokenizers_exact::Tokenizer = untrained.to_string().parse().unwrap();
    let alphabet = if is_byte_level && has_every_byte { byte_characters().collect() } else { Default::default() };
    let mut trainer = TrainerWrapper::from(
        BpeTrainer::builder().vocab_size(380).show_progress(false).initial_alphabet(alphabet).build(),
    );
    tokenizer.train(&mut trainer, Vec::from_iter((0..300).map(|_| text(random, &PIECES[..24]))).into_iter()).unwrap();

    let mut json: Value = serde_json::from_str(&tokenizer.to_string(false).unwrap()).unwrap();
    json["model"]["byte_fallback"] = (!is_byte_level).into();
    let vocab = json["model"]["vocab"].as_object_mut().unwrap();
    if !is_byte_level {
        for byte in 0..=255 {
            vocab.insert(format!("<0x{byte:02X}>"), vocab.len().into());
        }
    }
    let text = json.to_string();
    let mut file: File = serde_json::from_str(&text).unwrap();
    file.add_tokens(&["<s>", "<|end|>"].map(special));
    json["added_tokens"] = file.parts["added_tokens"].take();
    // Older files join the two sides of a merge.
    if strips {
        for merge in json["model"]["merges"].as_array_mut().unwrap() {
            *merge = format!("{} {}", merge[0].as_str().unwrap(), merge[1].as_str().unwrap()).into();
        }
    }
    json["added_tokens"][1]["rstrip"] = strips.into();
    json
}

fn load(json: &Value) -> crate::Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("tokenizer.json"), json.to_string()).unwrap();
    Tokenizer::load(&Repo::folder(folder.path()).unwrap(), &[])
}

fn load_both(json: &Value) -> (Tokenizer, tokenizers_exact::Tokenizer) {
    (load(json).unwrap(), json.to_string().parse().unwrap())
}

/// The ids that tokenmill's own BPE gives, if it takes the tokenizer and the text.
fn own_ids(ours: &Tokenizer, text: &str) -> Option<Vec<u32>> {
    match &ours.fast {
        Some(Fast::Bpe(bpe)) => bpe.encode(text),
        _ => None,
    }
}

fn assert_same_ids_and_offsets(ours: &Tokenizer, exact: &tokenizers_exact::Tokenizer, text: &str, about: &str) {
    let expected = exact.encode(text, false).unwrap();
    let (ids, offsets) = ours.encode_with_offsets(text).unwrap();
    assert_eq!([&ids, &ours.encode(text).unwrap()], [expected.get_ids(); 2], "{text:?} under {about}");
    let offsets: Vec<_> = offsets.iter().map(|range| (range.start, range.end)).collect();
    assert_eq!(offsets, expected.get_offsets(), "{text:?} under {about}");
}

#[test]
fn ids_and_offsets_are_those_of_the_exact_library() {
    let mut random = Rng::with_seed(5);
    for (family, strips) in families().into_iter().flat_map(|family| [(family.clone(), false), (family, true)]) {
        let json = train(&mut random, family, strips);
        let (ours, exact) = load_both(&json);
        let mut quick = 0;
        let about = format!("{} {}", json["normalizer"], json["pre_tokenizer"]);
        for round in 0..3000 {
            let text = text(&mut random, if round % 2 == 0 { &PIECES } else { &PIECES[..21] });
            assert_same_ids_and_offsets(&ours, &exact, &text, &about);
            quick += usize::from(ours.encode_fast_with_offsets(&text).is_some());
        }
        assert!(quick > 1000, "only {quick} texts took the fast path under {about}");
    }
}

#[test]
fn long_texts_and_full_caches_change_no_id() {
    let mut random = Rng::with_seed(9);
    for family in families() {
        let json = train(&mut random, family, false);
        let (ours, exact) = load_both(&json);
        let about = format!("{} {}", json["normalizer"], json["pre_tokenizer"]);
        // A text is split in parts, but one word may be longer than a part.
        let mut texts = vec!["the".repeat(20_000), "日本é".repeat(5_000), " ".repeat(20_000) + "1"];
        texts.extend((0..4).map(|_| (0..2000).map(|_| text(&mut random, &PIECES[..30])).collect()));
        if json["pre_tokenizer"]["add_prefix_space"] == true {
            let mut word = || (0..random.usize(3..20)).map(|_| random.lowercase()).chain([' ']).collect::<String>();
            let new_words: String = (0..150_000).map(|_| word()).collect();
            texts.extend([new_words, texts[3].clone()]);
        }
        for text in texts {
            let expected = exact.encode_fast(&*text, false).unwrap();
            assert!(own_ids(&ours, &text).as_deref() == Some(expected.get_ids()), "under {about}");
        }
    }
}

#[test]
fn a_file_in_the_format_of_version_1_keeps_its_wrapping() {
    let mut random = Rng::with_seed(12);
    // 1.x cannot run the steps of the last two.
    for family in families().into_iter().rev().skip(2) {
        let mut json = train(&mut random, family, false);
        let start = json!({"SpecialToken": {"id": "<s>", "type_id": 0}});
        let text = |name| json!({"Sequence": {"id": name, "type_id": 0}});
        let listed = json!({"<s>": {"id": "<s>", "ids": [json["added_tokens"][0]["id"]], "tokens": ["<s>"]}});
        json["post_processor"] = json!({
            "type": "TemplateProcessing", "single": [start, text("A")], "pair": [text("A"), text("B")], "special_tokens": listed,
        });
        let (of_old_format, exact) = load_both(&json);
        let expected = exact.encode_fast("the token", true).unwrap();
        assert_eq!(of_old_format.encode_wrapped("the token").unwrap(), expected.get_ids());

        let mut converted = json.clone();
        tokenizers::canonicalize_value(&mut converted).unwrap();
        assert_eq!(load(&converted).unwrap().encode_wrapped("the token").unwrap(), expected.get_ids());

        json["post_processor"]["special_tokens"] = json!({});
        assert!(load(&json).err().unwrap().to_string().contains(r#"adds "<s>", but gives no id"#));
    }
}
