//! A turn of a conversation, in the plain form that every spelling becomes.

use serde_json::{Map, Value};

use crate::json;

pub const ASSISTANT: &str = "assistant";
pub const DEVELOPER: &str = "developer";
pub const SYSTEM: &str = "system";
pub const TOOL: &str = "tool";
pub const USER: &str = "user";
pub const KNOWN_ROLES: [&str; 5] = [USER, ASSISTANT, SYSTEM, DEVELOPER, TOOL];

pub const TOOL_CALLS: &str = "tool_calls";
/// OLMo's field for calls, which it writes as Python.
pub const CALLS_AS_CODE: &str = "function_calls";
pub const REASONING: &str = "reasoning_content";
pub const REASONING_KEYS: [&str; 4] = [REASONING, "thinking", "reasoning", "tool_plan"];

#[derive(Clone, Debug)]
pub struct Message {
    pub role: String,
    pub content: String,
    pub form: ContentForm,
    /// False for a message that a flag such as `weight` turns off.
    pub learned: bool,
    /// Its other keys, such as `tool_calls`, which go to the template.
    pub extra: Map<String, Value>,
}

/// Two sides share a turn, even if only one of them has it in parts.
impl PartialEq for Message {
    fn eq(&self, other: &Self) -> bool {
        let Self { role, content, form: _, learned, extra } = self;
        (role, content, learned, extra) == (&other.role, &other.content, &other.learned, &other.extra)
    }
}

/// What a message's content was in the row. A template may write that otherwise than the same as one string.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum ContentForm {
    #[default]
    Text,
    /// Several text parts, with the bytes of each but the last.
    Parts(Vec<usize>),
    /// A tool's result that was no string. The content is its JSON.
    Data,
}

/// The form in which a tool call's arguments are handed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arguments {
    Object,
    JsonText,
    AsGiven,
}

impl Message {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), form: ContentForm::Text, learned: true, extra: Map::new() }
    }

    pub fn is_assistant(&self) -> bool {
        self.role == ASSISTANT
    }

    /// `developer` is OpenAI's newer name for it.
    pub fn is_system(&self) -> bool {
        self.role == SYSTEM || self.role == DEVELOPER
    }

    /// The content, cut where the row had it in parts.
    pub fn text_parts(&self) -> Vec<&str> {
        let mut parts = Vec::new();
        let mut rest = self.content.as_str();
        if let ContentForm::Parts(lengths) = &self.form {
            for &length in lengths {
                let Some((part, after)) = rest.split_at_checked(length) else { break };
                parts.push(part);
                rest = after;
            }
        }
        parts.push(rest);
        parts
    }

    /// The end of the content, as far as no template puts anything within it.
    pub fn last_part(&self) -> &str {
        match self.form {
            ContentForm::Parts(_) => self.text_parts().into_iter().rfind(|part| !part.trim().is_empty()).unwrap_or(""),
            _ => &self.content,
        }
    }

    /// Reasoning that stands apart from the content.
    pub fn reasoning(&self) -> Option<&str> {
        let mut texts = REASONING_KEYS.iter().filter_map(|key| self.extra.get(*key)?.as_str());
        texts.clone().find(|text| !text.is_empty()).or(texts.next())
    }

    /// Each has a `function` with a `name`.
    pub fn calls(&self) -> &[Value] {
        self.extra.get(TOOL_CALLS).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    /// Text that is no JSON object stays text: a model's broken call may be what the row is about.
    pub fn calls_with(&self, form: Arguments) -> Vec<Value> {
        let mut calls = self.calls().to_vec();
        for arguments in calls.iter_mut().filter_map(|call| call["function"].get_mut("arguments")) {
            match (form, &*arguments) {
                (Arguments::Object, Value::String(text)) if text.trim().is_empty() => *arguments = Map::new().into(),
                (Arguments::Object, Value::String(text)) => {
                    if let Ok(object @ Value::Object(_)) = json::parse(text) {
                        *arguments = object;
                    }
                }
                (Arguments::JsonText, Value::Object(_)) => *arguments = json::spaced(arguments).into(),
                _ => {}
            }
        }
        calls
    }

    pub fn to_json(&self) -> Value {
        let mut fields = Map::from_iter([
            ("role".into(), self.role.clone().into()),
            ("content".into(), self.content.clone().into()),
        ]);
        fields.extend(self.extra.clone());
        if let Some(calls) = fields.get_mut(TOOL_CALLS) {
            *calls = self.calls_with(Arguments::Object).into();
        }
        if !self.learned {
            fields.insert("weight".into(), 0.into());
        }
        fields.into()
    }
}

/// A function's definition as a tool of OpenAI's chat API.
pub fn function_tool(function: Value) -> Value {
    serde_json::json!({"type": "function", "function": function})
}

/// A tool's definition, whether it is wrapped so or bare.
pub fn function_of(tool: &Value) -> &Value {
    tool.get("function").unwrap_or(tool)
}
