//! A conversation as transformers hands it to a template, in that template's terms.

use serde_json::{Map, Value as Json};
use tokenmill_jinja::{Dict, Result, Value};
use tokenmill_record::{Chat, ContentForm, DEVELOPER, Message, REASONING_KEYS, SYSTEM, TOOL_CALLS, json};

use super::Template;
use super::habits::Style;

impl Template {
    /// Of two with one name, the later counts.
    pub(super) fn variables<'a>(
        &'a self,
        style: Style,
        messages: &[&'a Message],
        chat: &'a Chat,
        generation_prompt: bool,
    ) -> Result<Vec<(&'a str, Value<'a>)>> {
        let mut variables = Vec::with_capacity(self.defaults.len() + 4);
        variables.extend(self.strftime_now.as_deref().map(|function| ("strftime_now", Value::Function(function))));
        for (name, value) in self.defaults.iter().chain(present(&chat.template_args)) {
            variables.push((name.as_str(), Value::borrowing(value)?));
        }
        let turns = messages.iter().enumerate().map(|(index, message)| self.message(index, message, style));
        variables.push(("messages", Value::try_list(turns)?));
        variables.push(("add_generation_prompt", generation_prompt.into()));
        if !chat.tools.is_empty() {
            variables.push(("tools", Value::try_list(chat.tools.iter().map(|own| tool(own, style)))?));
        }
        Ok(variables)
    }

    /// Its label is its index.
    fn message<'a>(&self, index: usize, message: &'a Message, style: Style) -> Result<Value<'a>> {
        let role = if message.role == DEVELOPER && !self.knows_developer { SYSTEM } else { &message.role };
        let mut fields =
            vec![(Value::Str("role"), Value::Str(role)), (Value::Str("content"), content(index, message, style)?)];
        for (key, value) in present(&message.extra) {
            let value = if key == TOOL_CALLS {
                Value::try_list(message.calls_with(style.calls.arguments).iter().map(Value::copying))
            } else {
                Value::borrowing(value)
            };
            fields.push((Value::Str(key), value?));
        }
        // Templates look for reasoning under two names.
        if let Some(reasoning) = message.reasoning() {
            let missing = REASONING_KEYS[..2].iter().filter(|key| !message.extra.contains_key(**key));
            fields.extend(missing.map(|key| (Value::Str(key), Value::Str(reasoning))));
        }
        Ok(Dict::of_distinct(fields)?.with_label(index).into())
    }
}

fn content(index: usize, message: &Message, style: Style) -> Result<Value<'_>> {
    match message.form {
        _ if style.calls.has_null_content && message.content.is_empty() && !message.calls().is_empty() => {
            Ok(Value::None)
        }
        ContentForm::Parts(_) if style.parted_places.has(index, message) => parts(&message.text_parts()),
        ContentForm::Data
            if style.keeps_data
                && let Ok(data) = json::parse(&message.content) =>
        {
            Value::copying(&data)
        }
        _ if style.has_parts => parts(&[&message.content]),
        _ => Ok(Value::Str(&message.content)),
    }
}

fn parts<'a>(texts: &[&'a str]) -> Result<Value<'a>> {
    Value::try_list(texts.iter().map(|text| typed("text", Value::Str(text))))
}

/// A bare function, such as ShareGPT's, may be given the form of OpenAI's chat API.
fn tool(tool: &Json, style: Style) -> Result<Value<'_>> {
    let value = Value::borrowing(tool)?;
    let is_bare = || tool.get("name").is_some() && tool.get("function").is_none();
    if style.wraps_tools && is_bare() { typed("function", value) } else { Ok(value) }
}

/// `{"type": kind, kind: value}`
fn typed<'a>(kind: &'a str, value: Value<'a>) -> Result<Value<'a>> {
    Ok(Dict::of_distinct(vec![(Value::Str("type"), Value::Str(kind)), (Value::Str(kind), value)])?.into())
}

fn present(fields: &Map<String, Json>) -> impl Iterator<Item = (&String, &Json)> {
    fields.iter().filter(|(_, value)| !value.is_null())
}
