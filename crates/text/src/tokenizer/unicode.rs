//! The characters on which the two versions of `tokenizers` may differ. Some of 0.23's tables are as old as Unicode 8.

use std::sync::LazyLock;

use regex_syntax::hir::{Class, HirKind};

use super::file::File;

/// The normalizers and pre-tokenizers that read those tables.
const DATED_STEPS: [&str; 9] =
    ["NFC", "NFD", "NFKC", "NFKD", "StripAccents", "BertNormalizer", "BertPreTokenizer", "Punctuation", "Digits"];

/// Those added since Unicode 8, and two that are no longer punctuation. No such step alters an emoji.
const RECENT: &str = r"[[\P{Age=8.0}--\p{Emoji}]\u{166D}\u{111C9}]";

/// ASCII is passed over in blocks of this many bytes.
const BLOCK: usize = 32;

static IS_RECENT: LazyLock<Vec<bool>> = LazyLock::new(|| {
    let pattern = regex_syntax::parse(RECENT).expect("it is a sound pattern");
    let HirKind::Class(Class::Unicode(class)) = pattern.kind() else { unreachable!("it is one class") };
    let mut table = vec![false; char::MAX as usize + 1];
    for range in class.iter() {
        table[range.start() as usize..=range.end() as usize].fill(true);
    }
    table
});

pub(super) fn has_dated_tables(file: &File) -> bool {
    let steps = format!("{} {}", file.parts["normalizer"], file.parts["pre_tokenizer"]);
    DATED_STEPS.iter().any(|step| steps.contains(step))
}

pub(super) fn has_recent_character(text: &str) -> bool {
    let mut rest = text;
    while !rest.is_empty() {
        let (block, after) = rest.split_at(rest.floor_char_boundary(BLOCK));
        if !block.is_ascii() && block.chars().any(|character| IS_RECENT[character as usize]) {
            return true;
        }
        rest = after;
    }
    false
}
