//! What a template does, found by rendering small conversations with it.

use serde_json::{Value, json};
use tokenmill_record::{ASSISTANT, Arguments, Chat, Message, SYSTEM, TOOL, TOOL_CALLS, USER, function_tool};

use super::Template;
use super::parts::Places;
use crate::search::common_prefix;

/// How a template wants its messages.
#[derive(Clone, Copy, Debug)]
pub(super) struct Style {
    pub has_parts: bool,
    /// Where a content of several parts is given as those, and not joined.
    pub parted_places: Places,
    /// Whether a tool's result that was no string is given as it was, and not as JSON text.
    pub keeps_data: bool,
    /// Whether a bare function is given as `{"type": "function", "function": …}`.
    pub wraps_tools: bool,
    pub calls: CallStyle,
}

impl Style {
    /// That of transformers' documentation.
    pub const USUAL: Self = Self {
        has_parts: false,
        parted_places: Places::NONE,
        keeps_data: false,
        wraps_tools: false,
        calls: CallStyle::USUAL,
    };
}

/// How a template wants a tool call.
#[derive(Clone, Copy, Debug)]
pub(super) struct CallStyle {
    pub arguments: Arguments,
    /// DeepSeek's write calls only where the content is `none`.
    pub has_null_content: bool,
}

impl CallStyle {
    const USUAL: Self = Self { arguments: Arguments::Object, has_null_content: false };

    /// The first style in which the template writes a call's name and arguments.
    pub fn of(template: &Template, has_tools: bool, style: Style) -> Self {
        let call = probed_call();
        let chat = probed_chat(has_tools);

        let question = Message::new(USER, "Well?");
        for arguments in [Arguments::Object, Arguments::JsonText] {
            for has_null_content in [false, true] {
                let calls = Self { arguments, has_null_content };
                let Ok(rendered) = template.render_in(Style { calls, ..style }, &[&question, &call], &chat, false)
                else {
                    continue;
                };
                if rendered.text.contains("{'key': 'probed_value'}") {
                    // It prints whatever it is given, so parsing would turn JSON into Python.
                    return Self { arguments: Arguments::AsGiven, ..calls };
                }
                if rendered.text.contains("probed_name") && rendered.text.contains("probed_value") {
                    return calls;
                }
            }
        }
        Self::USUAL
    }
}

/// Whether the template writes content only as a list of parts, as those of vision models do.
pub(super) fn wants_parts(template: &Template) -> bool {
    let question = Message::new(USER, "probed_text");
    let writes = |has_parts| {
        let style = Style { has_parts, ..Style::USUAL };
        let rendered = template.render_in(style, &[&question], &Chat::default(), false);
        rendered.is_ok_and(|rendered| rendered.text.contains(&question.content))
    };
    !writes(false) && writes(true)
}

/// Whether the template writes a tool's result as JSON, as Llama 3.1's does. JSON text would be encoded twice.
pub(super) fn encodes_results(template: &Template) -> bool {
    let question = Message::new(USER, "Well?");
    let result = Message::new(TOOL, "probed\"text");
    let rendered = template.render(&[&question, &probed_call(), &result], &Chat::default(), false);
    rendered.is_ok_and(|rendered| rendered.text.contains(r#"probed\"text"#))
}

/// Whether an answer's turn ends with its text, as in GLM's template. The next turn's opening token then ends it.
pub(super) fn has_no_closer(template: &Template) -> bool {
    let question = Message::new(USER, "Well?");
    let answer = Message::new(ASSISTANT, "probed_text");
    let rendered = template.render(&[&question, &answer, &question], &Chat::default(), false);
    rendered.is_ok_and(|rendered| rendered.text[rendered.turns[1].clone()].trim_end().ends_with(&answer.content))
}

/// Whether the template fails on a bare function, as Gemma 4's and gpt-oss's do, and takes one that is wrapped.
pub(super) fn wants_wrapped_tools(template: &Template, style: Style) -> bool {
    let question = Message::new(USER, "Well?");
    let chat = Chat { tools: vec![probed_tool()], ..Chat::default() };
    let renders = |wraps_tools| template.render_in(Style { wraps_tools, ..style }, &[&question], &chat, false).is_ok();
    !renders(false) && renders(true)
}

pub(super) fn probed_call() -> Message {
    let function = json!({"name": "probed_name", "arguments": {"key": "probed_value"}});
    let mut call = Message::new(ASSISTANT, "");
    call.extra.insert(TOOL_CALLS.into(), json!([{"type": "function", "id": "call12345", "function": function}]));
    call
}

pub(super) fn probed_chat(has_tools: bool) -> Chat {
    Chat { tools: Vec::from_iter(has_tools.then(|| function_tool(probed_tool()))), ..Chat::default() }
}

fn probed_tool() -> Value {
    json!({"name": "tool", "description": "A tool", "parameters": {"type": "object", "properties": {}}})
}

/// Those that a [`TurnFrame`] has, even where the template does not write them.
pub(super) const FRAME_TOKENS: [&str; 2] = ["bos_token", "eos_token"];

/// What a template writes around its turns, by which a text that has been through it is known.
#[derive(Debug)]
pub(crate) struct TurnFrame {
    /// The BOS that it writes, or nothing.
    pub bos: String,
    pub eos: String,
    /// The first tag after the BOS, with a system prompt and without.
    pub openings: Vec<String>,
    /// What stands between a user's message and its answer, without the whitespace after it.
    pub answer_header: String,
    /// That whitespace.
    pub header_space: String,
    /// What stands between an answer and the user's next message, without the whitespace around it.
    pub question_header: String,
    /// What follows the last answer.
    pub closer: String,
    /// The tag that ends an earlier answer, or nothing.
    pub earlier_closer: String,
    /// What follows the last answer where another is to follow.
    pub closer_and_generation_prompt: String,
}

impl TurnFrame {
    /// `None` for a template whose turns have no marks that text could be told by.
    pub(super) fn of(template: &Template) -> Option<Self> {
        let [system, question, answer, follow_up] =
            [(SYSTEM, "PROBED0"), (USER, "PROBED1"), (ASSISTANT, "PROBED2"), (USER, "PROBED3")]
                .map(|(role, content)| Message::new(role, content));
        let render = |messages: &[&Message], generation_prompt| {
            template.render(messages, &Chat::default(), generation_prompt).ok().map(|rendered| rendered.text)
        };
        let asked = render(&[&question], true)?;
        let answered = render(&[&question, &answer], false)?;
        let followed_up = render(&[&question, &answer, &follow_up], false)?;

        // The last turn may open with reasoning, and the generation prompt may too.
        let (_, generation_prompt) = asked.split_once(&question.content)?;
        let (_, rest) = followed_up.split_once(&question.content)?;
        let (earlier_header, rest) = rest.split_once(&answer.content)?;
        let (question_header, _) = rest.split_once(&follow_up.content)?;
        let mut header = earlier_header;
        if !generation_prompt.trim().is_empty() {
            header = &header[..common_prefix(header, generation_prompt)];
        }
        let answer_header = header.trim_end().to_owned();
        let (_, closer) = answered.split_once(&answer.content)?;
        let asked_again = render(&[&question, &answer], true).unwrap_or_else(|| answered.clone());
        let (_, closer_and_generation_prompt) = asked_again.split_once(&answer.content)?;

        let [bos, eos] = FRAME_TOKENS.map(|name| template.defaults.get(name).and_then(Value::as_str).map(String::from));
        let bos = bos.filter(|bos| template.mentions("bos_token") && asked.starts_with(bos));
        let bos = &bos.unwrap_or_default();
        // Where answers have no closer, that tag opens the next turn.
        let next_tag = question_header.trim().split_inclusive('>').next();
        let earlier_closer = next_tag.filter(|tag| tag.starts_with('<') && !closer.trim().is_empty());
        let opening = |text: &str| {
            let text = text.strip_prefix(bos).unwrap_or(text).trim_start();
            let tag = text.split_inclusive(['>', ']', ':']).next()?;
            (!tag.contains("PROBED")).then(|| tag.to_owned())
        };
        let texts = [Some(asked.clone()), render(&[&system, &question], true)];
        let openings = texts.iter().flatten().filter_map(|text| opening(text)).collect();
        (!answer_header.trim().is_empty()).then(|| Self {
            bos: bos.into(),
            eos: eos.unwrap_or_default(),
            openings,
            header_space: header[answer_header.len()..].into(),
            answer_header,
            question_header: question_header.trim().into(),
            closer: closer.into(),
            earlier_closer: earlier_closer.unwrap_or_default().into(),
            closer_and_generation_prompt: closer_and_generation_prompt.into(),
        })
    }
}
