//! Texts that a tokenizer changes, which must get the offsets of 0.23 without its help.

use fastrand::Rng;
use serde_json::{Value, json};

use super::{assert_same_ids_and_offsets, byte_level, families, load_both, text, train};

const WORDS: [&str; 9] = ["the", "token", "a", " ", " ", "  ", "\n", ".", "é"];
const ROUNDS: usize = 1000;

fn assert_quick_and_same(json: &Value, more_pieces: &[&str], random: &mut Rng) {
    let quick = assert_same(json, more_pieces, random);
    assert!(quick > ROUNDS * 9 / 10, "only {quick} texts took the fast path under {}", about(json));
}

/// Returns how many texts took the fast path.
fn assert_same(json: &Value, more_pieces: &[&str], random: &mut Rng) -> usize {
    let (ours, exact) = load_both(json);
    let about = about(json);
    let pieces = [&WORDS, more_pieces].concat();
    let mut quick = 0;
    for _ in 0..ROUNDS {
        let text = text(random, &pieces);
        assert_same_ids_and_offsets(&ours, &exact, &text, &about);
        quick += usize::from(ours.encode_fast_with_offsets(&text).is_some());
    }
    quick
}

fn about(json: &Value) -> String {
    format!("{} {} {}", json["normalizer"], json["pre_tokenizer"], json["added_tokens"])
}

#[test]
fn added_tokens_that_strip_whitespace() {
    let pieces = ["<|end|>", "<|end|>", "<|en", "<s>", "\u{a0}", "\u{2000}", "▁"];
    let mut random = Rng::with_seed(1);
    let composes_and_prepends = (json!({"type": "NFC"}), byte_level(true, true), true);
    for family in families().into_iter().chain([composes_and_prepends]) {
        let (_, splitter, has_every_byte) = &family;
        let is_quick = *has_every_byte && splitter["add_prefix_space"] != true;
        let mut json = train(&mut random, family, false);
        for (left, right) in [(true, false), (false, true), (true, true)] {
            json["added_tokens"][1]["lstrip"] = left.into();
            json["added_tokens"][1]["rstrip"] = right.into();
            if is_quick {
                assert_quick_and_same(&json, &pieces, &mut random);
            }

            let mut odd = json.clone();
            odd["added_tokens"][1]["normalized"] = true.into();
            assert_same(&odd, &pieces, &mut random);
            // Gemma and Pythia have whitespace among their added tokens.
            odd["added_tokens"][1]["normalized"] = false.into();
            for whitespace in ["\n\n\n", "       "] {
                odd["added_tokens"][0]["content"] = whitespace.into();
                assert_same(&odd, &[&pieces[..], &[whitespace]].concat(), &mut random);
            }
        }
    }
}

#[test]
fn text_that_is_not_in_nfc() {
    // Marks that compose or change places, letters that fall apart or are replaced, and Hangul's parts.
    let pieces = [
        "e", "\u{301}", "\u{323}", "\u{344}", "\u{9df}", "\u{9c7}", "\u{9be}", "\u{f73}", "\u{212b}", "\u{2126}",
        "\u{1100}", "\u{1161}", "\u{11a8}", "\u{f900}", "\u{2000}", "<|end|>",
    ];
    let mut random = Rng::with_seed(2);
    for family in families().into_iter().filter(|(normalizer, ..)| normalizer["type"] == "NFC") {
        for strips in [false, true] {
            assert_quick_and_same(&train(&mut random, family.clone(), strips), &pieces, &mut random);
        }
    }
}

#[test]
fn both_spellings_of_a_space() {
    let mut random = Rng::with_seed(3);
    for family in families().into_iter().filter(|(_, splitter, _)| !splitter.to_string().contains("ByteLevel")) {
        let mut json = train(&mut random, family, false);
        assert_quick_and_same(&json, &["▁", "<s>"], &mut random);

        // Gemma lists its runs of spaces as added tokens too.
        let mut run = json["added_tokens"][0].clone();
        run["id"] = json["model"]["vocab"]["▁▁"].as_u64().expect("training has merged it").into();
        run["content"] = json!("▁▁");
        run["special"] = false.into();
        json["added_tokens"].as_array_mut().unwrap().push(run);
        let is_gemmas = json["normalizer"]["type"] == "Replace";
        if is_gemmas {
            assert_quick_and_same(&json, &["▁", "<s>"], &mut random);
        } else {
            assert_same(&json, &["▁", "<s>"], &mut random);
        }
    }
}
