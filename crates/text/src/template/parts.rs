//! Where a template writes a content of several text parts. It may trim or separate them, so joining them differs.

use serde_json::json;
use tokenmill_record::{ASSISTANT, ContentForm, Message, SYSTEM, TOOL, USER};

use super::Template;
use super::habits::{Style, probed_call, probed_chat};

/// The kinds of message that templates treat apart.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    FirstSystem,
    Question,
    Answer,
    Call,
    Result,
}

impl Place {
    const ALL: [Self; 5] = [Self::FirstSystem, Self::Question, Self::Answer, Self::Call, Self::Result];

    fn of(index: usize, message: &Message) -> Option<Self> {
        match message.role.as_str() {
            SYSTEM if index == 0 => Some(Self::FirstSystem),
            USER => Some(Self::Question),
            ASSISTANT if message.calls().is_empty() => Some(Self::Answer),
            ASSISTANT => Some(Self::Call),
            TOOL => Some(Self::Result),
            _ => None,
        }
    }
}

/// Whether parts stay apart, for each [`Place`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Places([bool; Place::ALL.len()]);

impl Places {
    pub const NONE: Self = Self([false; _]);

    /// Those where the template writes every part of whatever it would write as one string.
    pub fn of(template: &Template, has_tools: bool, style: Style) -> Self {
        let chat = probed_chat(has_tools);
        let conversations = probes();
        Self(Place::ALL.map(|place| {
            let parted_places = Self(Place::ALL.map(|other| other == place));
            let mut is_written = false;
            for messages in &conversations {
                let render = |style| template.render_in(style, &Vec::from_iter(messages), &chat, false);
                let Ok(joined) = render(style) else { continue };
                let parted = render(Style { parted_places, ..style }).map(|rendered| rendered.text).unwrap_or_default();
                let is_dump = parted.contains("'type': 'text'") || parted.contains(r#""type": "text""#);
                for (index, message) in messages.iter().enumerate() {
                    if !parted_places.has(index, message) || !joined.text.contains(&message.content) {
                        continue;
                    }
                    if is_dump || !message.text_parts().into_iter().all(|part| parted.contains(part)) {
                        return false;
                    }
                    is_written = true;
                }
            }
            is_written
        }))
    }

    pub fn has(self, index: usize, message: &Message) -> bool {
        Place::of(index, message).is_some_and(|place| self.0[place as usize])
    }
}

/// Conversations whose messages each have two parts of their own.
fn probes() -> [Vec<Message>; 3] {
    let turn = |role| Message::new(role, "");
    let mut result = turn(TOOL);
    result.extra.insert("tool_call_id".into(), json!("call12345"));
    let mut conversations = [
        vec![turn(USER), turn(ASSISTANT)],
        vec![turn(SYSTEM), turn(USER), turn(ASSISTANT), turn(USER), turn(ASSISTANT)],
        vec![turn(USER), probed_call(), result, turn(ASSISTANT)],
    ];
    for (index, message) in conversations.iter_mut().flat_map(|messages| messages.iter_mut().enumerate()) {
        let first = format!("probed_first{index}");
        message.form = ContentForm::Parts(vec![first.len()]);
        message.content = format!("{first}probed_second{index}");
    }
    conversations
}
