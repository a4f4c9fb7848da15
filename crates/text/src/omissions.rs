//! The guard that nothing of a conversation vanishes in its template, whatever the template.
//!
//! A stretch of each part is looked for in what was written for its message, which is quick and mostly finds it. A
//! part that is not found may only have been altered or moved, so it gets a marker and the conversation is rendered
//! once more. It has vanished if its marker has.

use std::collections::HashSet;
use std::sync::LazyLock;

use memchr::memmem;
use serde_json::{Value, json};
use tokenmill_record::{
    Arguments, CALLS_AS_CODE, Chat, ContentForm, Fault, KNOWN_ROLES, Message, TOOL_CALLS, Warning, Warnings,
    function_of, shell_word,
};

use crate::search::{holds_near_end, telling_stretch};
use crate::template::Rendered;
use crate::writer::Writer;

/// Digits survive every escape and change of case. A part's number follows these.
const MARKER: &str = "73190462";
const NUMBER_DIGITS: usize = 8;
/// What starts inline reasoning, and what ends it.
const OPENER: &str = "<think>";
const CLOSER: &str = "</think>";

/// A part of a message that must leave a trace.
#[derive(Clone, Copy)]
enum Part {
    Content,
    CallsAsCode,
    CallName(usize),
    CallArguments(usize),
}

pub(crate) struct Guard<'a> {
    pub messages: &'a [&'a Message],
    pub rendered: &'a Rendered,
    pub writer: Writer<'a>,
}

impl Guard<'_> {
    /// Warns of what templates leave out by design: tools, the system prompt and earlier reasoning.
    pub fn warn(&self, tools: &[Value], warnings: &mut Warnings) {
        let text = &self.rendered.text;
        // A tool's name is also in its calls.
        let ignores_tools = !tools.is_empty() && !self.writer.may_write_tools();
        if ignores_tools || !holds_in_order(text, tools.iter().filter_map(function_name)) {
            warnings.add(Warning::NoTools);
        }
        let system = self.messages.first().filter(|first| first.is_system());
        if !holds_in_order(text, system.map(|system| system.last_part())) {
            warnings.add(Warning::NoSystem);
        }
        let mut search = Search { rest: text };
        let has_reasoning = |answer: &&Message| {
            let (inline, content) = split_reasoning(answer);
            answer.reasoning().into_iter().chain(inline).all(|reasoning| search.finds_beside(reasoning, content))
        };
        if !self.messages.iter().filter(|message| message.is_assistant()).all(has_reasoning) {
            warnings.add(Warning::NoReasoning);
        }
        if !holds_in_order(text, self.messages.iter().flat_map(|message| before_reasoning(message))) {
            warnings.add(Warning::NoTextBeforeReasoning);
        }
        if !holds_in_order(text, self.messages.iter().filter_map(|message| between_reasoning(message))) {
            warnings.add(Warning::NoTextBetweenReasoning);
        }
    }

    /// Refuses the conversation if any other part has vanished.
    pub fn check(&self, chat: &Chat, generation_prompt: bool) -> Result<(), Fault> {
        let suspects = self.suspects();
        if suspects.is_empty() {
            return Ok(());
        }
        let mut marked: Vec<Message> = self.messages.iter().map(|message| markable(message)).collect();
        for (number, &(index, part)) in suspects.iter().enumerate() {
            mark(&mut marked[index], part, format!("{MARKER}{number:0NUMBER_DIGITS$}"));
        }
        let lost = match self.writer.write(&Vec::from_iter(&marked), chat, generation_prompt) {
            Ok(Rendered { text, .. }) => {
                let found = marker_numbers(&text);
                (0..suspects.len()).find(|number| !found.contains(number)).map(|number| suspects[number])
            }
            // A template that checks its input may not take the markers.
            Err(_) => {
                let mut search = Search { rest: &self.rendered.text };
                suspects.into_iter().find(|&(index, part)| !search.finds(text_of(self.messages[index], part)))
            }
        };
        lost.map_or(Ok(()), |(index, part)| Err(self.fault(index, part)))
    }

    /// The parts that are not plainly within their message's own stretch of the text.
    fn suspects(&self) -> Vec<(usize, Part)> {
        let mut suspects = Vec::new();
        for (index, &message) in self.messages.iter().enumerate() {
            if index == 0 && message.is_system() {
                continue;
            }
            let turn = &self.rendered.text[self.rendered.turns[index].clone()];
            let has_calls = !message.calls().is_empty() || message.extra.contains_key(CALLS_AS_CODE);
            let is_only_calls = has_calls && text_of(message, Part::Content).trim().is_empty();
            let stretch = telling_stretch(text_of(message, Part::Content));
            // The text and the calls may quote each other, and then either may be what is found.
            let is_in_a_call = message.calls().iter().any(|call| quotes(&call.to_string(), stretch));
            if !is_only_calls && (turn.is_empty() || !holds_near_end(turn, stretch) || is_in_a_call) {
                suspects.push((index, Part::Content));
            }
            let code = text_of(message, Part::CallsAsCode);
            if !code.is_empty() && !holds_in_order(turn, [code]) {
                suspects.push((index, Part::CallsAsCode));
            }
            let mut search = Search { rest: turn };
            for call in 0..message.calls().len() {
                for part in [Part::CallName(call), Part::CallArguments(call)] {
                    let text = text_of(message, part);
                    if !search.finds_in_turn(text) || quotes(&message.content, telling_stretch(text)) {
                        suspects.push((index, part));
                    }
                }
            }
        }
        suspects
    }

    fn fault(&self, index: usize, part: Part) -> Fault {
        let message = self.messages[index];
        let role = &message.role;
        let name = |call: usize| function_name(&message.calls()[call]).unwrap_or_default();
        let what = match part {
            Part::Content if message.calls().is_empty() => format!("message {index}, whose role is `{role}`"),
            Part::Content => format!("the text beside the tool call in message {index}"),
            Part::CallsAsCode => format!("`{CALLS_AS_CODE}` in message {index}"),
            Part::CallName(0) => format!("the tool call `{}` in message {index}", name(0)),
            Part::CallName(call) => {
                format!("the tool call `{}` in message {index}, which is not that turn's first call", name(call))
            }
            Part::CallArguments(call) => format!("the arguments of the tool call `{}` in message {index}", name(call)),
        };
        let mut remedy = self.writer.remedy().to_owned();
        if !KNOWN_ROLES.contains(&role.as_str()) {
            remedy = format!("Say what the role means, as in `--role {}`", shell_word(&format!("{role}=user")));
        }
        Fault::new(format!("{} does not write {what}. {remedy}", self.writer.name()))
    }
}

/// Looks for texts in their order, each after the last, which keeps it linear.
struct Search<'a> {
    rest: &'a str,
}

impl Search<'_> {
    fn finds(&mut self, text: &str) -> bool {
        let stretch = telling_stretch(text);
        let Some(at) = memmem::find(self.rest.as_bytes(), stretch.as_bytes()) else { return false };
        self.rest = &self.rest[at + stretch.len()..];
        true
    }

    /// The same for a text that may end as the `next` one does. It must then be found once more than that explains.
    fn finds_beside(&mut self, text: &str, next: &str) -> bool {
        let stretch = telling_stretch(text);
        stretch.is_empty() || (0..=memmem::find_iter(next.as_bytes(), stretch).count()).all(|_| self.finds(text))
    }

    /// Even an empty text is not found in a turn for which nothing was written.
    fn finds_in_turn(&mut self, text: &str) -> bool {
        !self.rest.is_empty() && self.finds(text)
    }
}

fn holds_in_order<'a>(text: &str, parts: impl IntoIterator<Item = &'a str>) -> bool {
    let mut search = Search { rest: text };
    parts.into_iter().all(|part| search.finds(part))
}

fn quotes(text: &str, stretch: &str) -> bool {
    !stretch.is_empty() && text.contains(stretch)
}

/// An answer's inline reasoning, and what follows it.
fn split_reasoning(message: &Message) -> (Option<&str>, &str) {
    static FINDER: LazyLock<memmem::Finder> = LazyLock::new(|| memmem::Finder::new(CLOSER));
    let content = &message.content;
    if message.is_assistant()
        && let Some(at) = FINDER.find(content.as_bytes())
    {
        return (Some(&content[..at]), &content[at + CLOSER.len()..]);
    }
    (None, content)
}

/// What an answer has before each `<think>` of its reasoning. Many templates keep only what follows the last.
fn before_reasoning(message: &Message) -> impl Iterator<Item = &str> {
    let before_last = split_reasoning(message).0.and_then(|reasoning| reasoning.rsplit_once(OPENER));
    before_last.into_iter().flat_map(|(before, _)| before.split(OPENER))
}

/// What an answer has from its first `</think>` to its last. Many templates keep only what follows the last.
fn between_reasoning(message: &Message) -> Option<&str> {
    let (Some(_), rest) = split_reasoning(message) else { return None };
    Some(rest.rsplit_once(CLOSER)?.0)
}

fn function_name(tool: &Value) -> Option<&str> {
    function_of(tool).get("name")?.as_str()
}

/// Of arguments, it is the last key or text. The braces of those that are JSON already are no part of that.
fn text_of(message: &Message, part: Part) -> &str {
    match part {
        Part::Content => split_reasoning(message).1,
        Part::CallsAsCode => message.extra.get(CALLS_AS_CODE).and_then(Value::as_str).unwrap_or_default(),
        Part::CallName(call) => function_name(&message.calls()[call]).unwrap_or_default(),
        Part::CallArguments(call) => match &message.calls()[call]["function"]["arguments"] {
            Value::String(json) => json.split('"').skip(1).step_by(2).last().unwrap_or(json.trim_matches(['{', '}'])),
            Value::Object(arguments) => {
                arguments.iter().next_back().map_or("", |(key, value)| value.as_str().unwrap_or(key))
            }
            _ => "",
        },
    }
}

fn mark(message: &mut Message, part: Part, marker: String) {
    let value = match part {
        Part::Content => {
            // After a number, the marker would be read as more of its digits.
            if message.form == ContentForm::Data {
                message.form = ContentForm::Text;
            }
            return message.content += &marker;
        }
        Part::CallsAsCode => &mut message.extra[CALLS_AS_CODE],
        Part::CallName(call) => &mut message.extra[TOOL_CALLS][call]["function"]["name"],
        Part::CallArguments(call) => &mut message.extra[TOOL_CALLS][call]["function"]["arguments"],
    };
    match value {
        Value::String(text) => *text += &marker,
        Value::Object(arguments) => _ = arguments.insert("marker".into(), marker.into()),
        other => *other = json!({"marker": marker}),
    }
}

/// A copy whose arguments are objects, so that a marker in them does not spoil their JSON.
fn markable(message: &Message) -> Message {
    let mut copy = message.clone();
    if let Some(calls) = copy.extra.get_mut(TOOL_CALLS) {
        *calls = message.calls_with(Arguments::Object).into();
    }
    copy
}

fn marker_numbers(text: &str) -> HashSet<usize> {
    let number = |at: usize| text.get(at + MARKER.len()..)?.get(..NUMBER_DIGITS)?.parse().ok();
    memmem::find_iter(text.as_bytes(), MARKER).filter_map(number).collect()
}
