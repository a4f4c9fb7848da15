//! A `Digits` step, which makes each numeral a word, followed by GPT-2's pattern.
//!
//! To start the pattern again at each numeral would be slow. Run over ASCII digits, it makes one word of a number and
//! the space before it. That word is taken apart only if it is not cached.

use wide::i8x32;

use crate::tokenizer::unicode::{Block, for_each_marked, is_numeral, leading_bytes};

/// Calls `visit` with each offset at which the pattern must start again. It may not know a numeral past ASCII. And it
/// would take the last space of `"a  1"` away from the first.
pub(super) fn for_each_restart(text: &str, mut visit: impl FnMut(usize)) {
    let mut earlier_blanks = 0;
    let marks = |block: &Block| {
        // As signed numbers, the bytes of any whitespace are no greater than a space.
        let bytes: i8x32 = bytemuck::cast(*block);
        let digits =
            (bytes.simd_gt(i8x32::splat(b'0' as i8 - 1)) & bytes.simd_lt(i8x32::splat(b'9' as i8 + 1))).to_bitmask();
        let blanks = u64::from(bytes.simd_lt(i8x32::splat(b' ' as i8 + 1)).to_bitmask()) << 32 | earlier_blanks;
        earlier_blanks = blanks >> 32;
        let after_two_blanks = ((blanks << 1 & blanks << 2) >> 32) as u32;
        digits & after_two_blanks | leading_bytes(block)
    };
    for_each_marked(text, marks, |offset, character| {
        if character.is_ascii() {
            if ends_with_whitespace_run(&text[..offset]) {
                visit(offset);
            }
        } else if is_numeral(character) {
            visit(offset);
            visit(offset + character.len_utf8());
        }
    });
}

fn ends_with_whitespace_run(text: &str) -> bool {
    text.strip_suffix(char::is_whitespace).is_some_and(|rest| rest.ends_with(char::is_whitespace))
}

/// Whether a word of the pattern's is still to be taken apart, into its bytes.
pub(super) fn is_number(word: &str) -> bool {
    word.ends_with(|last: char| last.is_ascii_digit())
}
