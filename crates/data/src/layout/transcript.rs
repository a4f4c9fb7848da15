//! Conversations written as one string, in the style of Anthropic's HH data.

use std::sync::LazyLock;

use regex::Regex;
use tokenmill_record::{ASSISTANT, Message, SYSTEM, USER};

/// At the very start, the blank line may have been trimmed away.
static MARKER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?:\n\n|^\s*)(Human|Assistant): ?").expect("the pattern is valid"));

pub fn is_transcript(text: &str) -> bool {
    text.starts_with("\n\nHuman:") || text.trim_start().starts_with("Human:") && text.contains("\n\nAssistant:")
}

/// Whether a string is a transcript, perhaps after a system prompt or a greeting. An answer may only quote one.
pub(super) fn has_exchange(text: &str) -> bool {
    text.split_once("\n\nHuman:").is_some_and(|(_, rest)| rest.contains("\n\nAssistant:"))
}

/// Whether a prompt is a transcript, which it may also show by ending where an answer goes.
pub(super) fn is_transcript_prompt(text: &str) -> bool {
    is_transcript(text) || text.strip_suffix(' ').unwrap_or(text).ends_with("\n\nAssistant:")
}

/// No character is lost: text before the first marker is a turn too.
pub fn turns(text: &str) -> Vec<Message> {
    let mut turns = Vec::new();
    let mut role = None;
    let mut start = 0;
    for marker in MARKER.find_iter(text) {
        let next = if marker.as_str().contains("Human") { USER } else { ASSISTANT };
        let opening = (marker.start() > 0).then_some(if next == USER { SYSTEM } else { USER });
        if let Some(role) = role.or(opening) {
            turns.push(Message::new(role, &text[start..marker.start()]));
        }
        role = Some(next);
        start = marker.end();
    }
    turns.push(Message::new(role.unwrap_or(USER), &text[start..]));
    turns
}
