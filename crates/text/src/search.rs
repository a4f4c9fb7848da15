//! Searches in texts that mostly end at once, where setting up a general search would take longer than the search.

/// `text.contains(part)`, for a part that is likely to lie near the end.
pub(crate) fn holds_near_end(text: &str, part: &str) -> bool {
    const NEAR: usize = 256;
    let end = &text.as_bytes()[text.len().saturating_sub(NEAR)..];
    let Some(&first) = part.as_bytes().first() else { return true };
    memchr::memrchr_iter(first, end).any(|at| end[at..].starts_with(part.as_bytes())) || text.contains(part)
}

/// What follows `part`, which has been trimmed and is likely to open the text, or to follow a few tags.
pub(crate) fn after_first<'a>(text: &'a str, part: &str) -> Option<&'a str> {
    // Setting up a search takes time for each byte of what is sought.
    const HEAD: usize = 16;
    if let Some(rest) = text.trim_start().strip_prefix(part) {
        return Some(rest);
    }
    let from_head = &text[text.find(&part[..part.ceil_char_boundary(HEAD)])?..];
    from_head.strip_prefix(part).or_else(|| Some(from_head.split_once(part)?.1))
}

/// The bytes of the whole characters that both texts open with.
pub(crate) fn common_prefix(a: &str, b: &str) -> usize {
    a.floor_char_boundary(a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count())
}

/// How much of `header` the turn opens with, in whole words and tags: `<b>` shares nothing with `<think>`.
pub(crate) fn opening(turn: &str, header: &str) -> usize {
    let is_border = |&at: &usize| {
        let (before, after) = header.split_at(at);
        let is_in_tag = before.rfind('<') > before.rfind('>');
        let is_in_word = before.ends_with(char::is_alphanumeric) && after.starts_with(char::is_alphanumeric);
        after.is_empty() || !is_in_tag && !is_in_word
    };
    let shared = common_prefix(turn, header);
    (shared.saturating_sub(64)..=shared)
        .rev()
        .filter(|&at| header.is_char_boundary(at))
        .find(is_border)
        .unwrap_or(shared)
}

/// A stretch near the end of `text` that survives being trimmed, escaped as JSON, or stripped of tags.
pub(crate) fn telling_stretch(text: &str) -> &str {
    let text = text.trim_end();
    let end = &text[text.floor_char_boundary(text.len().saturating_sub(64))..];
    let stretches = end.split(|c: char| c.is_ascii_control() || matches!(c, '"' | '\\' | '/' | '<' | '>'));
    let longest = stretches.map(str::trim).filter(|stretch| *stretch != "think").max_by_key(|stretch| stretch.len());
    longest.filter(|stretch| !stretch.is_empty()).unwrap_or(if text.ends_with("think>") { "" } else { end.trim() })
}

#[cfg(test)]
mod tests {
    use super::after_first;

    #[test]
    fn a_part_is_found_where_a_general_search_finds_it() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut text =
            |most| String::from_iter((0..random.usize(1..most)).map(|_| random.choice(['語', '語', 'a']).unwrap()));
        for _ in 0..5000 {
            let whole = text(200);
            let part = text(12);
            assert_eq!(after_first(&whole, &part), whole.split_once(&part).map(|(_, rest)| rest), "{part} in {whole}");
        }
    }
}
