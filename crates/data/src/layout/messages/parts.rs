//! A message's content: a string, or parts that hold text, reasoning, tool calls and their results.

use serde_json::Value;
use tokenmill_record::{ContentForm, Fault, Message, TOOL, json, quoted};

use super::names::{
    CALL, CALL_ID_FIELDS, FLAGS, JSON_FIELDS, PARTIAL_FLAGS, PARTS, PartKind, REASONING_FIELDS, RESULT_FIELDS,
    TEXT_FIELDS, is_label,
};
use super::{looks_like_messages, tools};
use crate::Fields;
use crate::fields::parse_json;
use crate::layout::values::{
    each, find, flag, into_fields, is_blank, is_python_repr, look_up, string, take, take_filled, unpack, unpacked,
};

const PARTLY_LEARNED: &str = "it marks only a part of the turn for training, and tokenmill trains on whole turns";

#[derive(Default)]
pub(super) struct Content {
    pub text: String,
    pub form: ContentForm,
    /// Where the last text part starts, once there is one.
    last_part: Option<usize>,
    pub reasoning: Option<String>,
    pub calls: Vec<Value>,
    /// Each becomes a turn of its own, before the rest.
    pub results: Vec<Message>,
    /// What the flags say, where there are any.
    pub learned: Option<bool>,
}

impl Content {
    pub fn read(value: Value, role: &str) -> Result<Self, Fault> {
        let mut content = Self::default();
        match value {
            Value::String(text) if role == CALL => content.add_written_calls(&text)?,
            Value::String(text) => content.text = text,
            calls if role == CALL && !are_parts(&calls) => content.calls = tools::calls(calls)?,
            data if role == TOOL && (!are_parts(&data) || is_blank(&data)) => {
                content.text = json::spaced(&data);
                content.form = ContentForm::Data;
            }
            Value::Array(parts) if parts.is_empty() => {}
            Value::Array(_) => _ = each(value, "parts", |part| content.add_part(part))?,
            Value::Object(_) => content.add_part(value)?,
            other => return Err(Fault::expected("a string or parts", &other)),
        }
        Ok(content)
    }

    /// Whether it holds nothing but results.
    pub fn is_empty(&self) -> bool {
        self.text.is_empty() && self.reasoning.is_none() && self.calls.is_empty()
    }

    /// ShareGPT's calls are JSON, which LLaMA-Factory lets follow reasoning and stand in tags.
    fn add_written_calls(&mut self, text: &str) -> Result<(), Fault> {
        let mut rest = text.trim_start();
        if let Some((reasoning, after)) = rest.strip_prefix("<think>").and_then(|rest| rest.split_once("</think>")) {
            self.reasoning = Some(reasoning.trim_matches('\n').into());
            rest = after.trim_start();
        }
        let mut written = vec![rest];
        if !rest.starts_with(['{', '['])
            && let Some((before, tagged)) = rest.split_once("<tool_call>")
        {
            self.text = before.trim_end().into();
            written =
                tagged.split("<tool_call>").map(|call| call.trim_end().trim_end_matches("</tool_call>")).collect();
        }
        for call in written {
            self.calls.extend(tools::calls(parse_json(call)?)?);
        }
        if self.calls.is_empty() { Err(Fault::new("expected a tool call, and found none")) } else { Ok(()) }
    }

    fn add_text(&mut self, part: &str) {
        if let Some(start) = self.last_part.replace(self.text.len()) {
            let length = self.text.len() - start;
            match &mut self.form {
                ContentForm::Parts(lengths) => lengths.push(length),
                form => *form = ContentForm::Parts(vec![length]),
            }
        }
        self.text += part;
    }

    fn add_part(&mut self, part: Value) -> Result<(), Fault> {
        let mut fields = match into_fields(part) {
            Ok(fields) => fields,
            Err(other) => return string(other).map(|text| self.add_text(&text)),
        };
        fields.retain(|_, value| !value.is_null());
        if let Some(learned) = take_flag(&mut fields)? {
            let follows_other_parts = self.learned.is_none() && !self.is_empty();
            if self.learned == Some(!learned) || follows_other_parts && !learned {
                return Err(Fault::new(PARTLY_LEARNED));
            }
            self.learned = Some(learned);
        } else if self.learned == Some(false) {
            return Err(Fault::new(PARTLY_LEARNED));
        }

        let is_thought = fields.get("thought") == Some(&Value::Bool(true));
        let (kind, body) = open(fields)?;
        match kind {
            PartKind::Text if !is_thought => self.add_text(&text_in(body, TEXT_FIELDS)?),
            PartKind::Text | PartKind::Reasoning => {
                *self.reasoning.get_or_insert_default() += &text_in(body, REASONING_FIELDS)?;
            }
            PartKind::Json => self.add_text(&json::spaced(&body)),
            PartKind::Call => match body.get("value") {
                Some(written) => self.calls.extend(tools::calls(written.clone())?),
                None => self.calls.extend(tools::calls(body)?),
            },
            PartKind::Result if !self.calls.is_empty() => {
                return Err(Fault::new("a tool's result follows a call within one turn. Give it a turn of its own"));
            }
            PartKind::Result => self.results.push(result(body)?),
            PartKind::CacheHint => {}
        }
        Ok(())
    }
}

pub(super) fn type_of(fields: &Fields) -> Option<&str> {
    find(fields, &["type"])?.1.as_str()
}

/// A part's kind and what it holds. Its `type` names the kind, or else the key that it is held under.
fn open(mut fields: Fields) -> Result<(PartKind, Value), Fault> {
    let named = |name: &str| look_up(PARTS, name);
    if let Some(name) = type_of(&fields) {
        let kind = named(name).ok_or_else(|| Fault::new(format!("a part of type `{name}` is not text")))?;
        if kind == PartKind::Json {
            return Ok((kind, take_body(&mut fields, JSON_FIELDS, Ok)?.unwrap_or_default()));
        }
        return Ok((kind, fields.into()));
    }
    // Gemini signs its parts, and marks those that are reasoning.
    fields.retain(|key, _| !key.starts_with("thought"));
    match fields.keys().find(|key| named(key).is_none()) {
        Some(unknown) => Err(Fault::new(format!("a part with `{unknown}` is not text"))),
        None if fields.len() != 1 => Err(Fault::new(format!("expected one part, found {}", quoted(fields.keys())))),
        None => {
            let (key, body) = fields.into_iter().next().expect("there is one");
            Ok((named(&key).expect("every key is known"), body))
        }
    }
}

/// Whether a value is parts, and not a tool's data.
fn are_parts(value: &Value) -> bool {
    let is_part = |item: &Value| {
        let Some(fields) = item.as_object() else { return false };
        let mut present = fields.iter().filter(|(_, value)| !value.is_null());
        match type_of(fields) {
            Some(name) => look_up(PARTS, name).is_some() || is_media(name),
            None => {
                present.clone().count() == 1 && present.all(|(key, _)| look_up(PARTS, key).is_some() || is_media(key))
            }
        }
    };
    value.as_array().is_some_and(|items| items.iter().all(is_part))
}

fn is_media(name: &str) -> bool {
    let media = ["image", "image_url", "input_image", "audio", "input_audio", "video", "document", "inline_data"];
    look_up(&[((), &media)], name).is_some()
}

/// The text that a part holds under one of `names`, however deep the vendor has put it.
fn text_in(body: Value, names: &[&str]) -> Result<String, Fault> {
    match body {
        Value::Object(mut fields) => {
            if find(&fields, names).is_none() {
                return Err(Fault::new(format!("the part has no `{}`", names[0])));
            }
            fields.retain(|_, value| !is_blank(value));
            Ok(take(&mut fields, names, |inner| text_in(inner, names))?.unwrap_or_default())
        }
        Value::Array(_) => Ok(each(body, "text", |item| text_in(item, names))?.concat()),
        other => string(other),
    }
}

fn result(body: Value) -> Result<Message, Fault> {
    let Value::Object(mut fields) = body else { return Ok(Message::new(TOOL, string(body)?)) };
    // Within a part, an empty list is one of parts, and no data.
    let read = |value: Value| match value {
        Value::Array(parts) if parts.is_empty() => Ok(Content::default()),
        other => Content::read(other, TOOL),
    };
    let content = take_body(&mut fields, RESULT_FIELDS, read)?.unwrap_or_default();
    let mut message = Message::new(TOOL, only_text(content)?);
    if let Some(name) = fields.shift_remove("name") {
        message.extra.insert("name".into(), name);
    }
    if let Some(id) = take(&mut fields, CALL_ID_FIELDS, Ok)? {
        message.extra.insert("tool_call_id".into(), id);
    }
    Ok(message)
}

/// Removes what a part or a call holds under one of `names`. It may hold nothing, but not under another name.
pub(super) fn take_body<T>(
    fields: &mut Fields,
    names: &[&str],
    read: impl FnOnce(Value) -> Result<T, Fault>,
) -> Result<Option<T>, Fault> {
    let body = take_filled(fields, names, read)?;
    if body.is_none()
        && let Some((key, _)) = fields.iter().find(|(key, value)| !is_label(key) && !is_blank(value))
    {
        return Err(Fault::new(format!("it has no `{}`, and `{key}` is not read", names[0])));
    }
    Ok(body)
}

fn only_text(content: Content) -> Result<String, Fault> {
    if content.reasoning.is_some() || !content.calls.is_empty() || !content.results.is_empty() {
        return Err(Fault::new("expected text here"));
    }
    Ok(content.text)
}

/// A column's system prompt: a string, parts, or a message that holds them.
pub(in crate::layout) fn system_prompt(value: Value) -> Result<String, Fault> {
    let is_structured = |value: &Value| {
        !is_blank(value) && (are_parts(value) || looks_like_messages(value) || are_parts(&value["parts"]))
    };
    let is_repr = |text: &str| is_python_repr(text) && (text.contains("{'text': ") || text.contains("'type': 'text'"));
    let content = match value {
        Value::String(ref text) if !is_repr(text) && !is_structured(&unpacked(&value)) => value,
        structured => match unpack(structured)? {
            Value::Object(mut fields) if find(&fields, &["parts", "role"]).is_some() => {
                take(&mut fields, &["parts", "content"], Ok)?.unwrap_or_default()
            }
            parts => parts,
        },
    };
    only_text(Content::read(content, "")?)
}

/// Whether a turn or part is learned, if any flag says. One that says no wins.
pub(super) fn take_flag(fields: &mut Fields) -> Result<Option<bool>, Fault> {
    if let Some((key, _)) = find(fields, PARTIAL_FLAGS).filter(|(_, stretches)| !is_blank(stretches)) {
        return Err(Fault::new(PARTLY_LEARNED).within(key));
    }
    let mut learned = None;
    for &(means_learned, names) in FLAGS {
        while let Some(is_set) = take(fields, names, flag)? {
            learned = Some(learned.unwrap_or(true) && is_set == means_learned);
        }
    }
    Ok(learned)
}
