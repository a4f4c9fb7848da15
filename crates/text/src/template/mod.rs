//! Chat templates, rendered byte for byte as transformers renders them.

mod expression;
mod generation_prompt;
mod habits;
mod marks;
mod parts;
mod python;
mod rewrite;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use chrono::NaiveDateTime;
pub use expression::{Expression, MISSING_VALUE_WORDS, Purpose};
use generation_prompt::FixedPrompt;
pub(crate) use habits::TurnFrame;
use habits::{CallStyle, Style};
pub(crate) use marks::Rendered;
use marks::{Recorder, Turn};
use minijinja::{Environment, ErrorKind, Value};
use parts::Places;
pub use python::{jinja_value, strip};
use rewrite::Marks;
use serde_json::{Map, Value as Json, json};
use tokenmill_record::{
    Chat, ContentForm, DEVELOPER, Fault, Message, REASONING_KEYS, SYSTEM, TOOL_CALLS, json, quoted,
};
use xxhash_rust::xxh3::xxh3_64;

use crate::tokenizer::templates_in;
use crate::{Error, Result, TextOptions, Tokenizer};

const TRANSCRIPT: &str = include_str!("builtin/transcript.jinja");
const BUILT_IN: [(&str, &str); 5] = [
    ("chatml", include_str!("builtin/chatml.jinja")),
    ("transcript", TRANSCRIPT),
    ("starling-llama", include_str!("builtin/starling-llama.jinja")),
    ("starling-yi", include_str!("builtin/starling-yi.jinja")),
    ("starling-qwen", include_str!("builtin/starling-qwen.jinja")),
];
const PROMPTER: &str = include_str!("builtin/prompter.jinja");
/// The tokens that [`Template::prompter`] writes.
pub const PROMPTER_TOKENS: [&str; 2] = ["<|prompter|>", "<|assistant|>"];

const VARIANTS: [&str; 2] = ["default", "tool_use"];

/// What opens the name of a template that an option has chosen.
const CHOSEN: &str = "the template ";

const MAX_STEPS: u64 = 20_000_000;
/// A rendering may be this long, and this many times as long again as the messages.
const MAX_OUTPUT: (usize, usize) = (16 << 20, 8);

pub struct Template {
    pub name: String,
    environment: Environment<'static>,
    /// `default`, and `tool_use` where the model has one for conversations with tools.
    sources: BTreeMap<&'static str, String>,
    marks: BTreeMap<&'static str, Marks>,
    /// Whether it leaves BOS to the tokenizer.
    pub(crate) is_bare: bool,
    /// Whether it leaves EOS to be added as to a document.
    pub is_open_ended: bool,
    pub(crate) has_generation_prompt: bool,
    knows_developer: bool,
    wants_parts: OnceLock<bool>,
    wants_wrapped_tools: OnceLock<bool>,
    has_no_closer: OnceLock<bool>,
    encodes_results: OnceLock<bool>,
    /// For conversations without tools, and for those with.
    call_styles: [OnceLock<CallStyle>; 2],
    parted_places: [OnceLock<Places>; 2],
    frame: OnceLock<Option<TurnFrame>>,
    fixed_generation_prompt: OnceLock<Option<FixedPrompt>>,
}

impl Template {
    /// The template that the options name, or else the model's own. `None` where it has none, or under `none`.
    pub fn choose(tokenizer: &Tokenizer, options: &TextOptions) -> Result<Option<Self>> {
        let own = &tokenizer.settings.templates;
        let choices = || quoted(own.keys().map(String::as_str).chain(BUILT_IN.map(|(name, _)| name)).chain(["none"]));
        let (name, templates) = match options.chat_template.as_deref() {
            Some("none") => return Ok(None),
            None if own.is_empty() => return Ok(None),
            None if !own.contains_key("default") => {
                return Err(Error::Usage(format!(
                    "{} has no default template. `--chat-template` takes {}",
                    tokenizer.name,
                    choices()
                )));
            }
            None => (format!("the chat template of {}", tokenizer.name), own.clone()),
            Some(name) => {
                let refusal = |cause| {
                    Error::Usage(format!("`--chat-template {name}`: {cause}. It takes a file, or {}", choices()))
                };
                let built_in = BUILT_IN.iter().find(|(other, _)| *other == name).map(|&(_, source)| source);
                let templates = match own.get(name).map(String::as_str).or(built_in) {
                    Some(source) => lone(source),
                    None if name == "default" && !Path::new(name).exists() => {
                        return Err(refusal(format!("{} has no default template", tokenizer.name)));
                    }
                    None => templates_of_file(name).map_err(refusal)?,
                };
                (format!("{CHOSEN}{name}"), templates)
            }
        };
        let sources = VARIANTS.into_iter().filter_map(|variant| Some((variant, templates.get(variant)?.clone())));
        Self::new(name, sources.collect(), tokenizer, options).map(Some)
    }

    /// The `chat_template` option that has given the template of this name. `None` for a model's own.
    pub fn option_of(name: &str) -> Option<&str> {
        name.strip_prefix(CHOSEN)
    }

    /// `<|prompter|>` prompt `<|assistant|>`, for a tokenizer that has been given [`PROMPTER_TOKENS`].
    pub fn prompter(tokenizer: &Tokenizer, options: &TextOptions) -> Result<Self> {
        Self::new(PROMPTER_TOKENS.join("…"), [("default", PROMPTER.into())].into(), tokenizer, options)
    }

    fn new(
        name: String,
        sources: BTreeMap<&'static str, String>,
        tokenizer: &Tokenizer,
        options: &TextOptions,
    ) -> Result<Self> {
        let mut environment = python::environment();
        environment.set_fuel(Some(MAX_STEPS));
        environment.add_filter(rewrite::GENERATION, Recorder::generation);
        environment.add_filter(rewrite::CAPTURED_GENERATION, Recorder::generation);
        let mut marks = BTreeMap::new();
        for (&variant, source) in &sources {
            let instrumented = rewrite::instrument(source);
            marks.insert(variant, Marks::of(&instrumented));
            environment
                .add_template_owned(variant, instrumented)
                .map_err(|error| Error::file(&name, explain(&error)))?;
        }
        let tokens = tokenizer.settings.tokens.iter().map(|(name, token)| (name.clone(), Value::from(token.as_str())));
        let arguments = options.template_arg.iter().map(|(name, text)| {
            let spelled = if ["True", "False"].contains(&text.as_str()) { text.to_lowercase() } else { text.clone() };
            (name.clone(), json::parse(&spelled).map_or_else(|_| text.as_str().into(), |value| jinja_value(&value)))
        });
        // A row's own arguments take the place of these.
        let defaults = ["documents", "tools"].map(|name| (name.to_owned(), Value::from(())));
        for (name, value) in defaults.into_iter().chain(tokens).chain(arguments) {
            environment.add_global(name, value);
        }
        let names_developer = |source: &String| source.contains("'developer'") || source.contains("\"developer\"");
        Ok(Self {
            name,
            environment,
            is_bare: sources.values().any(|source| [TRANSCRIPT, PROMPTER].contains(&source.as_str())),
            is_open_ended: sources.values().any(|source| source == TRANSCRIPT),
            has_generation_prompt: sources.values().any(|source| source.contains("add_generation_prompt")),
            knows_developer: sources.values().any(names_developer),
            sources,
            marks,
            wants_parts: OnceLock::new(),
            wants_wrapped_tools: OnceLock::new(),
            has_no_closer: OnceLock::new(),
            encodes_results: OnceLock::new(),
            call_styles: Default::default(),
            parted_places: Default::default(),
            frame: OnceLock::new(),
            fixed_generation_prompt: OnceLock::new(),
        })
    }

    /// Fixes what `strftime_now` takes for now.
    pub(crate) fn set_time(&mut self, now: NaiveDateTime) {
        self.environment.add_function("strftime_now", move |format: &str| python::strftime(now, format));
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.sources.values().any(|source| source.contains(word))
    }

    /// Whether the name stands anywhere in it, and not only as a part of a longer one.
    pub fn has_name(&self, name: &str) -> bool {
        let is_border = |character: char| !character.is_alphanumeric() && character != '_';
        self.sources.values().any(|source| source.split(is_border).any(|word| word == name))
    }

    pub fn fingerprint(&self) -> u64 {
        xxh3_64(format!("{:?}", self.sources).as_bytes())
    }

    pub(crate) fn frame(&self) -> Option<&TurnFrame> {
        self.frame.get_or_init(|| TurnFrame::of(self)).as_ref()
    }

    pub(crate) fn has_no_closer(&self) -> bool {
        *self.has_no_closer.get_or_init(|| habits::has_no_closer(self))
    }

    pub(crate) fn fixed_generation_prompt(&self, chat: &Chat) -> Option<&str> {
        self.fixed_generation_prompt.get_or_init(|| FixedPrompt::of(self)).as_ref()?.for_chat(chat)
    }

    /// Renders `messages`, with the tools and arguments of `chat`.
    pub(crate) fn render(
        &self,
        messages: &[&Message],
        chat: &Chat,
        generation_prompt: bool,
    ) -> Result<Rendered, Fault> {
        let has_parts = *self.wants_parts.get_or_init(|| habits::wants_parts(self));
        let mut style = Style { has_parts, ..Style::USUAL };
        let has_tools = !chat.tools.is_empty();
        if has_tools {
            style.wraps_tools = *self.wants_wrapped_tools.get_or_init(|| habits::wants_wrapped_tools(self, style));
        }
        if messages.iter().any(|message| !message.calls().is_empty()) {
            style.calls =
                *self.call_styles[usize::from(has_tools)].get_or_init(|| CallStyle::of(self, has_tools, style));
        }
        if messages.iter().any(|message| message.form == ContentForm::Data) {
            style.keeps_data = *self.encodes_results.get_or_init(|| habits::encodes_results(self));
        }
        if messages.iter().any(|message| matches!(message.form, ContentForm::Parts(_))) {
            style.parted_places =
                *self.parted_places[usize::from(has_tools)].get_or_init(|| Places::of(self, has_tools, style));
        }
        self.render_in(style, messages, chat, generation_prompt)
    }

    fn render_in(
        &self,
        style: Style,
        messages: &[&Message],
        chat: &Chat,
        generation_prompt: bool,
    ) -> Result<Rendered, Fault> {
        let variant =
            if !chat.tools.is_empty() && self.sources.contains_key("tool_use") { "tool_use" } else { "default" };
        let template = self.environment.get_template(variant).expect("every variant is compiled");
        let size = |message: &&Message| {
            message.content.len() + message.extra.values().map(|value| value.to_string().len()).sum::<usize>()
        };
        let size: usize = messages.iter().map(size).sum();

        let turns = messages
            .iter()
            .enumerate()
            .map(|(index, message)| Value::from_object(Turn { index, fields: self.fields(index, message, style) }));
        let mut context = BTreeMap::new();
        context.extend(present(&chat.template_args).map(|(name, value)| (name.as_str(), jinja_value(value))));
        context.insert("messages", turns.collect::<Vec<_>>().into());
        context.insert("add_generation_prompt", generation_prompt.into());
        if style.wraps_tools {
            context.insert("tools", chat.tools.iter().map(|tool| jinja_value(&habits::wrapped(tool))).collect());
        } else if !chat.tools.is_empty() {
            context.insert("tools", chat.tools.iter().map(jinja_value).collect());
        }
        let record = |mut context: BTreeMap<&str, Value>, brackets_blocks| {
            let expected_bytes = size + 64 * messages.len();
            let max_bytes = MAX_OUTPUT.0 + MAX_OUTPUT.1 * size;
            let recorder = Arc::new(Recorder::new(messages.len(), expected_bytes, max_bytes, brackets_blocks));
            context.insert(rewrite::RECORDER, Value::from_dyn_object(recorder.clone()));
            match template.render_captured_to(Value::from(context), &*recorder) {
                Ok(_) => Ok(recorder),
                Err(error) => Err(Fault::new(format!("{}: {}", self.name, explain(&error)))),
            }
        };
        let marks = self.marks[variant];
        if marks != Marks::Captured {
            return Ok(record(context, false)?.finish(messages, marks == Marks::Direct));
        }
        let rendered = record(context.clone(), false)?.finish(messages, false);
        let marked = record(context, true)?.bracketed_blocks(&rendered.text).ok_or_else(|| {
            Fault::new(format!("{} alters its `{{% generation %}}` blocks, so they cannot be found", self.name))
        })?;
        Ok(Rendered { marked: Some(marked), ..rendered })
    }

    /// A message as transformers hands it over, in this template's terms.
    fn fields(&self, index: usize, message: &Message, style: Style) -> Vec<(Value, Value)> {
        let role = if message.role == DEVELOPER && !self.knows_developer { SYSTEM } else { &message.role };
        let mut fields = vec![("role".into(), role.into()), ("content".into(), content(index, message, style))];
        for (key, value) in present(&message.extra) {
            let value = if key == TOOL_CALLS {
                message.calls_with(style.calls.arguments).iter().map(jinja_value).collect()
            } else {
                jinja_value(value)
            };
            fields.push((key.as_str().into(), value));
        }
        // Templates look for reasoning under two names.
        if let Some(reasoning) = message.reasoning() {
            let missing = REASONING_KEYS[..2].iter().filter(|key| !message.extra.contains_key(**key));
            fields.extend(missing.map(|&key| (key.into(), reasoning.into())));
        }
        fields
    }
}

fn content(index: usize, message: &Message, style: Style) -> Value {
    let parts = |texts: &[&str]| texts.iter().map(|text| jinja_value(&json!({"type": "text", "text": text}))).collect();
    match message.form {
        _ if style.calls.has_null_content && message.content.is_empty() && !message.calls().is_empty() => {
            Value::from(())
        }
        ContentForm::Parts(_) if style.parted_places.has(index, message) => parts(&message.text_parts()),
        ContentForm::Data
            if style.keeps_data
                && let Ok(data) = json::parse(&message.content) =>
        {
            jinja_value(&data)
        }
        _ if style.has_parts => parts(&[&message.content]),
        _ => message.content.as_str().into(),
    }
}

fn present(fields: &Map<String, Json>) -> impl Iterator<Item = (&String, &Json)> {
    fields.iter().filter(|(_, value)| !value.is_null())
}

fn explain(error: &minijinja::Error) -> String {
    let line = error.line().map(|line| format!(" (its line {line})")).unwrap_or_default();
    match error.kind() {
        ErrorKind::OutOfFuel => format!("it is over the limit of {MAX_STEPS} steps for one conversation"),
        ErrorKind::WriteFailure => {
            format!(
                "its output is over the limit of {} MiB and {} times the conversation",
                MAX_OUTPUT.0 >> 20,
                MAX_OUTPUT.1
            )
        }
        kind => format!("{}{line}", error.detail().map_or_else(|| kind.to_string(), str::to_owned)),
    }
}

fn lone(source: &str) -> BTreeMap<String, String> {
    [("default".into(), source.into())].into()
}

/// The file is Jinja, or another model's `tokenizer_config.json` or `chat_template.json`.
fn templates_of_file(path: &str) -> Result<BTreeMap<String, String>, String> {
    let text = std::fs::read_to_string(path).map_err(|error| error.to_string())?;
    let text = text.trim_start_matches('\u{feff}');
    let Ok(config) = json::parse_settings(text) else { return Ok(lone(text)) };
    let templates = templates_in(&config);
    if !templates.contains_key("default") {
        return Err("it is JSON, and has no default `chat_template`".into());
    }
    Ok(templates)
}
