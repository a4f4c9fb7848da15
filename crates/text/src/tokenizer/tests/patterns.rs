//! Words against those of 0.23, which runs each step over the whole text and each pattern as a regular expression.

use std::collections::BTreeSet;

use bitcannon::regexes;
use fastrand::Rng;
use serde_json::{Value, json};
use tokenizers_exact::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, PreTokenizerWrapper};

use super::{
    LLAMA_3, assert_same_ids_and_offsets, byte_characters, byte_level, isolating, load_both, own_ids, sequence, text,
};

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
/// Something of each class that the patterns tell apart.
const PIECES: [&str; 31] = [
    "a", "s", "ll", "A", "S", "RE", "ſ", "ǅ", "ʰ", "語", "の", "क", "\u{93f}", "\u{301}", "'", "'", "1", "123", "²",
    " ", " ", "\n", "\r", "\t", "\u{a0}", "\u{85}", "/", ".", "😀", "\u{200d}", "\u{4}",
];

/// The pattern of gpt-oss, or of Mistral's Tekken, which has no contractions and splits each digit off.
fn cased_words(contraction: &str, digits: &str) -> String {
    let opener = r"[^\r\n\p{L}\p{N}]?";
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
    let words = format!("{opener}{upper}*{lower}+{contraction}|{opener}{upper}+{lower}*{contraction}");
    format!(r"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+")
}

/// Each word of the texts is one token, so the ids differ wherever the words do.
fn model_of_whole_words(splitter: &Value, texts: &[String]) -> Value {
    let splitter: PreTokenizerWrapper = serde_json::from_str(&splitter.to_string()).unwrap();
    let mut tokens = BTreeSet::from_iter(byte_characters().map(String::from));
    for text in texts {
        let mut words = PreTokenizedString::from(text.as_str());
        splitter.pre_tokenize(&mut words).unwrap();
        let words = words.get_splits(OffsetReferential::Original, OffsetType::Byte);
        tokens.extend(words.into_iter().map(|(word, ..)| word.to_owned()));
    }
    let vocab = Value::from_iter(tokens.into_iter().zip(0..));
    json!({"type": "BPE", "vocab": vocab, "merges": [], "ignore_merges": true})
}

#[test]
fn each_pattern_splits_as_its_regular_expression_does() {
    let qwen_2 = LLAMA_3.replace("{1,3}", "");
    let qwen_3_5 = qwen_2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}");
    let gpt_oss = cased_words(&format!("{CONTRACTION}?"), r"\p{N}{1,3}");
    let splits = [
        isolating(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"),
        isolating(LLAMA_3),
        isolating(&qwen_2),
        isolating(&qwen_3_5),
        isolating(&gpt_oss),
        isolating(&cased_words("", r"\p{N}")),
        isolating(regexes::KIMI_K2),
        // Converters from tiktoken write a pattern this way.
        json!({"type": "Split", "pattern": {"Regex": LLAMA_3}, "behavior": "Removed", "invert": true}),
    ];
    let bytes = byte_level(false, false);
    let mut random = Rng::with_seed(8);
    let deep_seek = Vec::from_iter(regexes::DEEPSEEK.iter().map(|step| isolating(&step.replace(r"\r\n", "\r\n"))));
    for steps in splits.map(|split| vec![split]).into_iter().chain([deep_seek]) {
        // The machines take 64 bytes at a time, so the texts are longer, and some have long runs.
        let mut long_text = || {
            let run = PIECES[random.usize(..PIECES.len())].repeat(random.usize(..70));
            [text(&mut random, &PIECES), text(&mut random, &PIECES), run, text(&mut random, &PIECES)].concat()
        };
        let mut texts = Vec::from_iter((0..500).map(|_| long_text()));
        texts.push(texts.concat());
        let unassigned = String::from("あ\u{3097}あ あ\u{3040}ー");
        let splitter = sequence(steps.into_iter().chain([bytes.clone()]));
        let model = model_of_whole_words(&splitter, &[&texts[..], std::slice::from_ref(&unassigned)].concat());
        let (ours, exact) =
            load_both(&json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": splitter, "model": model}));
        assert_eq!(ours.encode(&unassigned).unwrap(), exact.encode_fast(&*unassigned, false).unwrap().get_ids());
        for text in &texts {
            let expected = exact.encode_fast(text.as_str(), false).unwrap();
            assert_eq!(own_ids(&ours, text).as_deref(), Some(expected.get_ids()), "{text:?} under {splitter}");
        }
    }
}

fn random_step(random: &mut Rng) -> Value {
    let behaviors = ["Isolated", "Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext"];
    let behavior = random.choice(behaviors);
    // Some match the empty text, and some look at the ends of the piece that they are given.
    let expressions =
        [LLAMA_3, r"\s?\p{L}+", r"[\r\n]", r"\s+$", r"^.", r"\p{N}{1,3}", r"(?=(\d{3})+(?!\d))", r"s*", r"\b"];
    let pattern = match random.usize(..6) {
        0 => return json!({"type": "Digits", "individual_digits": random.bool()}),
        1 => return json!({"type": "Punctuation", "behavior": behavior}),
        2 => json!({"String": random.choice([" ", ".", "ll", "語", ""])}),
        _ => json!({"Regex": random.choice(expressions)}),
    };
    json!({"type": "Split", "pattern": pattern, "behavior": behavior, "invert": random.usize(..4) == 0})
}

#[test]
fn any_steps_around_the_bytes_split_as_they_do_in_the_exact_library() {
    let mut random = Rng::with_seed(14);
    for _ in 0..400 {
        let mut steps = Vec::from_iter((0..random.usize(..4)).map(|_| random_step(&mut random)));
        steps.push(byte_level(steps.is_empty() && random.bool(), steps.is_empty() || random.bool()));
        let later_steps = random.choice([0, 0, 1, 2]).unwrap();
        steps.extend((0..later_steps).map(|_| random_step(&mut random)));
        let splitter = sequence(steps);
        let mut texts = Vec::from_iter((0..40).map(|_| text(&mut random, &PIECES)));
        texts.push(texts.concat());
        let model = model_of_whole_words(&splitter, &texts);
        let (ours, exact) =
            load_both(&json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": splitter, "model": model}));
        for text in &texts {
            assert!(own_ids(&ours, text).is_some(), "{text:?} under {splitter}");
            assert_same_ids_and_offsets(&ours, &exact, text, &splitter.to_string());
        }
    }
}
