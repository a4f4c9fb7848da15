//! The one step that turns a message in any spelling into the plain form: a role, a string and OpenAI's `tool_calls`.

mod names;
mod parts;
mod tools;

use std::sync::LazyLock;

pub(super) use names::MESSAGE_FIELDS;
use names::{
    ANSWER_FIELDS, CALL, CALL_FIELDS, CONTENT_FIELDS, FLAGS, MEDIA_FIELDS, PAIRED_ROLES, PARTS, PartKind,
    QUESTION_FIELDS, ROLE_FIELDS, ROLES, SYSTEM_FIELDS, is_label,
};
pub(super) use parts::system_prompt;
use parts::{Content, take_flag};
use serde_json::{Value, json};
use tokenmill_record::{
    ASSISTANT, CALLS_AS_CODE, Fault, Message, REASONING, REASONING_KEYS, SYSTEM, TOOL, TOOL_CALLS, USER, quoted,
};
pub(crate) use tools::is_rendered_field;
pub(super) use tools::{function_definitions, has_null_parameter, tool_definitions};

use super::values::{each, find, into_fields, is_among, is_blank, look_up, string, take, take_filled};
use crate::Fields;

static USUAL: LazyLock<Dialect> = LazyLock::new(|| Dialect::new(&[], &[]));

/// Whether a value is a message, or a list that opens with one, in a spelling that needs no flags.
pub(crate) fn looks_like_messages(value: &Value) -> bool {
    USUAL.recognises(value)
}

/// Whether an object is a message and nothing else, so that it cannot be a row.
pub(crate) fn is_bare_message(fields: &Fields) -> bool {
    let is_part_of_message = |key: &String| {
        let known = [ROLE_FIELDS, CONTENT_FIELDS, CALL_FIELDS, &["name"]];
        known.iter().any(|names| is_among(names, key)) || look_up(FLAGS, key).is_some()
    };
    let role = find(fields, ROLE_FIELDS).and_then(|(_, role)| role.as_str());
    role.is_some_and(|role| look_up(ROLES, role).is_some()) && fields.keys().all(is_part_of_message)
}

/// How a dataset spells its messages: in the known ways, unless the user has named its fields or roles.
#[derive(Clone, Debug)]
pub(super) struct Dialect {
    role_fields: Vec<String>,
    content_fields: Vec<String>,
    question_fields: Vec<String>,
    answer_fields: Vec<String>,
    /// A role in the dataset, and what it means.
    roles: Vec<(String, String)>,
}

impl Dialect {
    pub fn new(fields: &[(String, String)], roles: &[(String, String)]) -> Self {
        let names = |field: &str, known: &[&str]| match fields.iter().find(|(ours, _)| ours.eq_ignore_ascii_case(field))
        {
            Some((_, theirs)) => vec![theirs.clone()],
            None => known.iter().copied().map(String::from).collect(),
        };
        Self {
            role_fields: names("role", ROLE_FIELDS),
            content_fields: names("content", CONTENT_FIELDS),
            question_fields: names(USER, QUESTION_FIELDS),
            answer_fields: names(ASSISTANT, ANSWER_FIELDS),
            roles: roles.into(),
        }
    }

    pub fn has_role(&self, fields: &Fields) -> bool {
        find(fields, &self.role_fields).is_some()
    }

    /// Whether a value is a message, or a list that opens with one.
    pub fn recognises(&self, value: &Value) -> bool {
        match value {
            Value::Array(items) => match items.first() {
                Some(Value::Object(first)) if is_item_without_role(first) => true,
                first => first.is_some_and(|first| self.recognises(first)),
            },
            Value::Object(fields) => {
                self.has_role(fields) && (find(fields, &self.content_fields).or(find(fields, CALL_FIELDS)).is_some())
            }
            _ => false,
        }
    }

    /// One message, or a list of them. The result is never empty.
    pub fn messages(&self, value: Value) -> Result<Vec<Message>, Fault> {
        self.history(self.with_role_pairs_as_messages(value))
    }

    /// The same, where a list of two is always a question and its answer.
    pub fn history(&self, value: Value) -> Result<Vec<Message>, Fault> {
        let mut conversation = Conversation::default();
        match value {
            Value::Object(_) => self.add(value, &mut conversation)?,
            list => _ = each(list, "a list of messages", |item| self.add(item, &mut conversation))?,
        }
        Ok(conversation.messages)
    }

    /// LangChain writes a message as `[role, content]`. One of its roles shows that of all the lists of two.
    fn with_role_pairs_as_messages(&self, mut value: Value) -> Value {
        let is_pair = |item: &Value| item.as_array().is_some_and(|pair| pair.len() == 2);
        let is_role = |name: &str| PAIRED_ROLES.contains(&name) || self.roles.iter().any(|(mapped, _)| mapped == name);
        if let Value::Array(items) = &mut value
            && items.iter().any(|item| is_pair(item) && item[0].as_str().is_some_and(is_role))
        {
            for item in items.iter_mut().filter(|item| is_pair(item)) {
                *item = json!({&self.role_fields[0]: item[0].take(), &self.content_fields[0]: item[1].take()});
            }
        }
        value
    }

    fn add(&self, item: Value, conversation: &mut Conversation) -> Result<(), Fault> {
        let mut fields = match into_fields(item) {
            Ok(fields) => fields,
            Err(item @ Value::Array(_)) => {
                let [question, answer]: [String; 2] =
                    serde_json::from_value(item).map_err(|_| Fault::new("expected a question and its answer"))?;
                conversation.messages.extend([Message::new(USER, question), Message::new(ASSISTANT, answer)]);
                return Ok(());
            }
            Err(other) => return Err(Fault::expected("a message", &other)),
        };
        fields.retain(|_, value| !value.is_null());
        match take(&mut fields, &self.role_fields, |role| Ok(self.role(role_name(role)?)))? {
            Some(role) => self.add_message(role, fields, conversation),
            None if is_item_without_role(&fields) => {
                let content = Content::read(fields.into(), ASSISTANT)?;
                conversation.add(ASSISTANT.into(), content, Fields::new(), true);
                Ok(())
            }
            None => self.add_exchange(fields, conversation),
        }
    }

    fn role(&self, theirs: String) -> String {
        let mapped = self.roles.iter().find(|(name, _)| name.eq_ignore_ascii_case(&theirs));
        let role = mapped.map_or(theirs, |(_, meaning)| meaning.clone());
        look_up(ROLES, &role).map_or(role, String::from)
    }

    fn add_message(&self, role: String, mut fields: Fields, conversation: &mut Conversation) -> Result<(), Fault> {
        let read = |value| Content::read(value, &role);
        let mut content = take(&mut fields, &self.content_fields, read)?;
        // OpenAI's `refusal` stands beside an empty content.
        if content.as_ref().is_some_and(|content| content.is_empty() && content.results.is_empty()) {
            content = take(&mut fields, &self.content_fields, read)?.or(content);
        }
        let has_content = content.is_some();
        let mut content = content.unwrap_or_default();
        if !fields.is_empty() {
            add_other_fields(&mut fields, &mut content)?;
        }
        let has_other_text = REASONING_KEYS.iter().chain([&CALLS_AS_CODE]).any(|key| fields.contains_key(*key));
        if !has_content && content.calls.is_empty() && !has_other_text {
            let others = if fields.is_empty() { String::new() } else { format!("; it has {}", quoted(fields.keys())) };
            return Err(Fault::new(format!("the message has no `{}`{others}", self.content_fields[0])));
        }
        let is_call = role == CALL;
        conversation.add(if is_call { ASSISTANT.into() } else { role }, content, fields, is_call);
        Ok(())
    }

    fn add_exchange(&self, mut fields: Fields, conversation: &mut Conversation) -> Result<(), Fault> {
        if find(&fields, &self.question_fields).is_none() || find(&fields, &self.answer_fields).is_none() {
            let found = quoted(fields.keys());
            return Err(Fault::new(format!("the message has no `{}`; it has {found}", self.role_fields[0])));
        }
        if let Some(system) = take(&mut fields, SYSTEM_FIELDS, string)?.filter(|system| !system.is_empty()) {
            conversation.messages.push(Message::new(SYSTEM, system));
        }
        let question = take_filled(&mut fields, &self.question_fields, |value| Content::read(value, USER))?;
        conversation.add(USER.into(), question.unwrap_or_default(), Fields::new(), false);
        let answer = take(&mut fields, &self.answer_fields, |value| Content::read(value, ASSISTANT))?;
        let mut answer = answer.unwrap_or_default();
        fields.retain(|_, value| !is_blank(value));
        if let Some((key, _)) = find(&fields, &self.question_fields).or(find(&fields, &self.answer_fields)) {
            return Err(Fault::new("the item has more than one field for its question or its answer").within(key));
        }
        add_other_fields(&mut fields, &mut answer)?;
        conversation.add(ASSISTANT.into(), answer, fields, false);
        Ok(())
    }
}

/// The fields of a message that mean nothing to us. A template may still read them.
pub(super) fn unknown_fields(message: &Message) -> impl Iterator<Item = &String> {
    let is_known =
        |key: &str| [TOOL_CALLS, CALLS_AS_CODE].contains(&key) || REASONING_KEYS.contains(&key) || is_label(key);
    message.extra.iter().filter(move |(key, value)| !is_known(key) && !is_blank(value)).map(|(key, _)| key)
}

/// Some datasets number their speakers.
fn role_name(role: Value) -> Result<String, Fault> {
    if role.is_number() { Ok(role.to_string()) } else { string(role) }
}

/// OpenAI's Responses API lists calls, results and reasoning between the messages.
fn is_item_without_role(fields: &Fields) -> bool {
    let kind = parts::type_of(fields).and_then(|name| look_up(PARTS, name));
    matches!(kind, Some(PartKind::Call | PartKind::Result | PartKind::Reasoning))
}

/// For the fields of a message, or of any other object that holds a turn.
pub(super) fn refuse_media(fields: &Fields) -> Result<(), Fault> {
    match fields.iter().find(|(key, value)| is_among(MEDIA_FIELDS, key) && !is_blank(value)) {
        Some((key, _)) => Err(Fault::new("only text can be read").within(key)),
        None => Ok(()),
    }
}

/// Moves a message's calls and flags into its content. What is left goes to the template as it is.
fn add_other_fields(fields: &mut Fields, content: &mut Content) -> Result<(), Fault> {
    refuse_media(fields)?;
    if let Some((in_parts, beside)) = content.reasoning.as_deref().zip(fields.get(REASONING).and_then(Value::as_str)) {
        // A copy may join the parts otherwise.
        let [in_parts, beside] = [in_parts, beside].map(|text| String::from_iter(text.split_whitespace()));
        if in_parts.is_empty() && !beside.is_empty() {
            content.reasoning = None;
        } else if !in_parts.contains(&beside) {
            let cause = "a part of the content holds other reasoning, and a turn has only one";
            return Err(Fault::new(cause).within(REASONING));
        }
    }
    while let Some(calls) = take(fields, CALL_FIELDS, tools::calls)? {
        content.calls.extend(calls);
    }
    if let Some(learned) = take_flag(fields)? {
        content.learned = Some(learned && content.learned != Some(false));
    }
    Ok(())
}

#[derive(Default)]
struct Conversation {
    messages: Vec<Message>,
}

impl Conversation {
    /// `continues` says that it is a call or reasoning, which some spellings list apart from the rest of its turn.
    fn add(&mut self, role: String, mut content: Content, mut extra: Fields, continues: bool) {
        let has_results = !content.results.is_empty();
        let first_result = self.messages.len();
        self.messages.append(&mut content.results);
        if has_results && content.is_empty() {
            if role == TOOL {
                self.messages[first_result].extra.extend(extra);
            }
            return;
        }

        let is_filled = |key: &&str| extra.get(*key).is_some_and(|value| !is_blank(value));
        let has_reasoning = content.reasoning.is_some() || REASONING_KEYS.iter().any(is_filled);
        let is_continued = role == ASSISTANT
            && !has_reasoning
            && self.messages.last().is_some_and(|last| goes_on_with(last, &content, continues));
        if is_continued {
            extra.retain(|key, value| !REASONING_KEYS.contains(&key.as_str()) || !is_blank(value));
        } else {
            self.messages.push(Message { learned: content.learned.unwrap_or(true), ..Message::new(&role, "") });
        }
        let message = self.messages.last_mut().expect("one is continued or new");
        if message.content.is_empty() {
            message.content = content.text;
            message.form = content.form;
        }
        message.extra.extend(extra);
        if let Some(reasoning) = content.reasoning {
            message.extra.insert(REASONING.into(), reasoning.into());
        }
        if !content.calls.is_empty() {
            let calls = message.extra.entry(TOOL_CALLS).or_insert(Value::Array(Vec::new()));
            calls.as_array_mut().expect("only lists are put here").extend(content.calls);
        }
    }
}

/// Whether an assistant's content, which has no reasoning, is the rest of the turn before it.
fn goes_on_with(last: &Message, content: &Content, continues: bool) -> bool {
    // As in ms-swift, the flag on the first of several calls holds for them all.
    let learned = content.learned.unwrap_or(last.learned || last.calls().is_empty());
    if !last.is_assistant() || learned != last.learned {
        return false;
    }
    let is_only_reasoning = last.content.is_empty() && last.extra.len() == 1 && last.reasoning().is_some();
    is_only_reasoning || continues && content.text.is_empty()
}
