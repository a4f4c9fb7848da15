//! Searches in texts that mostly end at once, where setting up a general search would take longer than the search.

/// `text.contains(part)`, for a part that is likely to lie near the end.
pub(crate) fn holds_near_end(text: &str, part: &str) -> bool {
    const NEAR: usize = 256;
    let end = &text.as_bytes()[text.len().saturating_sub(NEAR)..];
    let Some(&first) = part.as_bytes().first() else { return true };
    memchr::memrchr_iter(first, end).any(|at| end[at..].starts_with(part.as_bytes())) || text.contains(part)
}

/// What follows `part`, which has been trimmed and is likely to open the text.
pub(crate) fn after_first<'a>(text: &'a str, part: &str) -> Option<&'a str> {
    text.trim_start().strip_prefix(part).or_else(|| Some(text.split_once(part)?.1))
}

/// The bytes of the whole characters that both texts open with.
pub(crate) fn common_prefix(a: &str, b: &str) -> usize {
    a.floor_char_boundary(a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count())
}
