//! Python's operations on strings, where Rust's differ.

use std::borrow::Cow;
use std::iter::from_fn;

use crate::operators::find;
use crate::{Budget, Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Left,
    Right,
    Both,
}

/// Python also counts the four separator controls.
pub fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

pub(super) fn is_cased(character: char) -> bool {
    character.is_lowercase() || character.is_uppercase()
}

pub(super) fn is_lower(text: &str) -> bool {
    text.chars().any(is_cased) && !text.chars().any(char::is_uppercase)
}

pub(super) fn is_upper(text: &str) -> bool {
    text.chars().any(is_cased) && !text.chars().any(char::is_lowercase)
}

pub(super) fn strip<'t>(text: &'t str, side: Side, characters: Option<&str>, budget: &Budget) -> Result<&'t str> {
    // Each character is paid for as it goes, since a long text may be all of a long set.
    let mut paid = Ok(());
    let mut is_stripped = |character: char| {
        paid = budget.new_bytes(1 + characters.map_or(0, str::len));
        paid.is_ok() && characters.map_or_else(|| is_space(character), |set| set.contains(character))
    };
    let text = if side == Side::Right { text } else { text.trim_start_matches(&mut is_stripped) };
    let text = if side == Side::Left { text } else { text.trim_end_matches(&mut is_stripped) };
    paid.map(|()| text)
}

/// The pieces come in their order from the side.
pub(super) fn split<'t>(
    text: &'t str,
    separator: Option<&'t str>,
    limit: usize,
    from: Side,
) -> Result<Box<dyn Iterator<Item = &'t str> + 't>> {
    let most = limit.saturating_add(1);
    Ok(match separator {
        Some("") => return Err(Error::invalid("the separator is empty")),
        Some(separator) if find(text, separator).is_none() => Box::new(std::iter::once(text)),
        Some(separator) if from == Side::Left => Box::new(text.splitn(most, separator)),
        Some(separator) => Box::new(text.rsplitn(most, separator)),
        None => Box::new(words(text, limit, from)),
    })
}

/// Up to `limit` words from one side, and then all the rest.
fn words(mut rest: &str, mut limit: usize, from: Side) -> impl Iterator<Item = &str> {
    from_fn(move || {
        rest = if from == Side::Left { rest.trim_start_matches(is_space) } else { rest.trim_end_matches(is_space) };
        let next = match from {
            _ if limit == 0 => None,
            Side::Left => rest.split_once(is_space),
            _ => rest.rsplit_once(is_space).map(|(rest, word)| (word, rest)),
        };
        let word;
        (word, rest) = next.unwrap_or((rest, ""));
        limit = limit.saturating_sub(1);
        (!word.is_empty()).then_some(word)
    })
}

pub(super) fn lines(mut rest: &str, keeps_ends: bool) -> impl Iterator<Item = &str> {
    const BREAKS: [char; 10] = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    from_fn(move || {
        if rest.is_empty() {
            return None;
        }
        let end = rest.find(BREAKS).unwrap_or(rest.len());
        let next = if rest[end..].starts_with("\r\n") { end + 2 } else { rest.ceil_char_boundary(end + 1) };
        let line = &rest[..if keeps_ends { next } else { end }];
        rest = &rest[next..];
        Some(line)
    })
}

pub(super) fn replace<'t>(text: &'t str, old: &str, new: &str, limit: usize, budget: &Budget) -> Result<Cow<'t, str>> {
    if find(text, old).is_none() {
        return Ok(text.into());
    }
    let count = text.matches(old).take(limit).count();
    budget.new_bytes(count.saturating_mul(new.len() + 1).saturating_add(text.len()))?;
    Ok(text.replacen(old, new, limit).into())
}

/// `side` is where the fill goes.
pub(super) fn pad(text: &str, side: Side, width: i64, fill: char, budget: &Budget) -> Result<String> {
    let width = usize::try_from(width).unwrap_or(0);
    let margin = width.saturating_sub(text.chars().count());
    budget.new_bytes(margin.saturating_mul(fill.len_utf8()))?;
    let left = match side {
        Side::Left => margin,
        Side::Right => 0,
        // An odd margin is wider on the left only in an odd width.
        Side::Both => margin / 2 + (margin & width & 1),
    };
    let fill = fill.to_string();
    Ok(fill.repeat(left) + text + &fill.repeat(margin - left))
}

pub(super) fn expand_tabs(text: &str, tab: usize) -> String {
    let mut expanded = String::new();
    let mut column = 0;
    for character in text.chars() {
        if character == '\t' {
            let spaces = if tab == 0 { 0 } else { tab - column % tab };
            expanded += &" ".repeat(spaces);
            column += spaces;
        } else {
            expanded.push(character);
            column = if matches!(character, '\n' | '\r') { 0 } else { column + 1 };
        }
    }
    expanded
}

pub(super) fn title(text: &str) -> String {
    let mut titled = String::new();
    let mut is_in_word = false;
    for character in text.chars() {
        push_in_case(character, !is_in_word, &mut titled);
        is_in_word = is_cased(character);
    }
    titled
}

pub(super) fn swap_case(text: &str) -> String {
    let mut swapped = String::new();
    text.chars().for_each(|character| push_in_case(character, !character.is_uppercase(), &mut swapped));
    swapped
}

fn push_in_case(character: char, is_upper: bool, text: &mut String) {
    if is_upper { text.extend(character.to_uppercase()) } else { text.extend(character.to_lowercase()) }
}
