//! Classes of characters that every text is searched for, which must cost little beside tokenizing it.

use std::sync::LazyLock;

use regex_syntax::hir::{Class, HirKind};
use unicode_normalization_alignments::char::canonical_combining_class;
use unicode_normalization_alignments::{IsNormalized, is_nfc_quick};
use wide::u8x32;

pub(super) type Block = [u8; BLOCK_BYTES];

const BLOCK_BYTES: usize = 32;
/// The last of the compatibility ideographs.
const LAST_COMPOSABLE: char = '\u{2fa1d}';

/// The characters added since Unicode 8, and two that are no longer punctuation. Emoji are read alike, and left out.
static RECENT: LazyLock<Vec<bool>> = LazyLock::new(|| table(r"[[\P{Age=8.0}--\p{Emoji}]\u{166D}\u{111C9}]"));
/// A look-up is faster than [`char::is_numeric`], which may know numerals that are unassigned to `regex_syntax`.
static MAY_BE_NUMERAL: LazyLock<Vec<bool>> = LazyLock::new(|| table(r"[\p{N}\p{Unassigned}]"));
/// That of Unicode 8, which 0.23 has, and ASCII's symbols.
static PUNCTUATION: LazyLock<Vec<bool>> = LazyLock::new(|| table(r"[[\p{P}&&\p{Age=8.0}]\u{166D}\u{111C9}[:punct:]]"));

/// The characters that NFC may change, move, or compose with an earlier one, by the tables of `tokenizers` 0.23.
static COMPOSABLE: LazyLock<Vec<bool>> = LazyLock::new(|| {
    let mut table = vec![false; char::MAX as usize + 1];
    for character in '\0'..=LAST_COMPOSABLE {
        table[character as usize] =
            canonical_combining_class(character) != 0 || is_nfc_quick([character].into_iter()) != IsNormalized::Yes;
    }
    table
});

/// Whether each code point is in a pattern's class.
fn table(class: &str) -> Vec<bool> {
    let pattern = regex_syntax::parse(class).expect("it is a sound pattern");
    let HirKind::Class(Class::Unicode(class)) = pattern.kind() else { unreachable!("it is one class") };
    let mut table = vec![false; char::MAX as usize + 1];
    for range in class.iter() {
        table[range.start() as usize..=range.end() as usize].fill(true);
    }
    table
}

/// Whether it has a character that the oldest tables of `tokenizers` 0.23 may read in another way than today's.
pub(super) fn has_recent_character(text: &str) -> bool {
    let mut is_found = false;
    for_each_in(&RECENT, text, |_, _| is_found = true);
    is_found
}

pub(super) fn is_numeral(character: char) -> bool {
    MAY_BE_NUMERAL[character as usize] && character.is_numeric()
}

pub(super) fn is_punctuation(character: char) -> bool {
    PUNCTUATION[character as usize]
}

/// Calls `visit` with each character that NFC may not leave as it is, and its offset.
pub(super) fn for_each_composable(text: &str, visit: impl FnMut(usize, char)) {
    for_each_in(&COMPOSABLE, text, visit);
}

/// Calls `visit` with each character of a class that has no ASCII.
fn for_each_in(class: &LazyLock<Vec<bool>>, text: &str, mut visit: impl FnMut(usize, char)) {
    for_each_marked(text, leading_bytes, |offset, character| {
        if class[character as usize] {
            visit(offset, character);
        }
    });
}

/// Calls `visit` with the character at each bit that `marks` sets for a block of the text. The last ends in zeros.
pub(super) fn for_each_marked(text: &str, mut marks: impl FnMut(&Block) -> u32, mut visit: impl FnMut(usize, char)) {
    let (blocks, rest) = text.as_bytes().as_chunks();
    let mut last = [0; BLOCK_BYTES];
    last[..rest.len()].copy_from_slice(rest);
    for (index, block) in blocks.iter().chain([&last]).enumerate() {
        let mut starts = marks(block);
        while starts != 0 {
            let offset = index * BLOCK_BYTES + starts.trailing_zeros() as usize;
            starts &= starts - 1;
            visit(offset, text[offset..].chars().next().expect("a character starts here"));
        }
    }
}

/// A bit for each byte that is the first of a character's several.
#[inline]
pub(super) fn leading_bytes(block: &Block) -> u32 {
    u8x32::from_array(*block).simd_ge(u8x32::splat(0xc0)).to_bitmask()
}
