//! Chat templates, rendered byte for byte as transformers renders them.

mod expression;
mod generation_prompt;
mod habits;
mod marks;
mod parts;
mod variables;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::sync::OnceLock;

use chrono::NaiveDateTime;
pub use expression::{Expression, MISSING_VALUE_WORDS, Purpose};
use generation_prompt::FixedPrompt;
pub(crate) use habits::TurnFrame;
use habits::{CallStyle, FRAME_TOKENS, Style};
use marks::Recorder;
pub(crate) use marks::Rendered;
use parts::Places;
use serde_json::{Map, Value as Json};
use tokenmill_jinja::{self as jinja, Cause, Function, GenerationBlocks, MAX_STEPS};
use tokenmill_record::{Chat, ContentForm, Fault, Message, json, quoted};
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

/// A rendering may be this long, and this many times as long again as the conversation with its tools and arguments.
const MAX_OUTPUT: (usize, usize) = (16 << 20, 8);

pub struct Template {
    pub name: String,
    /// `default`, and `tool_use` where the model has one for conversations with tools.
    sources: BTreeMap<&'static str, String>,
    compiled: BTreeMap<&'static str, jinja::Template>,
    /// The special tokens and the options' arguments. A row's own arguments take their place.
    defaults: Map<String, Json>,
    strftime_now: Option<Box<Function>>,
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
        let mut compiled = BTreeMap::new();
        for (&variant, source) in &sources {
            compiled
                .insert(variant, jinja::Template::new(source).map_err(|error| Error::file(&name, explain(&error)))?);
        }
        let absent = ["documents", "tools"].map(|name| (name.to_owned(), Json::Null));
        let tokens = tokenizer.settings.tokens.iter().map(|(name, token)| (name.clone(), token.as_str().into()));
        let arguments = options.template_arg.iter().map(|(name, text)| {
            let spelled = if ["True", "False"].contains(&text.as_str()) { text.to_lowercase() } else { text.clone() };
            (name.clone(), json::parse(&spelled).unwrap_or_else(|_| text.as_str().into()))
        });
        let is_used = |name: &str| FRAME_TOKENS.contains(&name) || compiled.values().any(|own| own.has_variable(name));
        let defaults = absent.into_iter().chain(tokens).chain(arguments).filter(|(name, _)| is_used(name)).collect();
        let names_developer = |source: &String| source.contains("'developer'") || source.contains("\"developer\"");
        Ok(Self {
            name,
            is_bare: sources.values().any(|source| [TRANSCRIPT, PROMPTER].contains(&source.as_str())),
            is_open_ended: sources.values().any(|source| source == TRANSCRIPT),
            has_generation_prompt: sources.values().any(|source| source.contains("add_generation_prompt")),
            knows_developer: sources.values().any(names_developer),
            sources,
            compiled,
            defaults,
            strftime_now: None,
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
        self.strftime_now = Some(Box::new(move |arguments| {
            let format = arguments.bind(["format"])?[0].to_str()?;
            let mut text = String::new();
            let refusal = |_| jinja::Error::invalid(format!("`{format}` is not a date format"));
            write!(text, "{}", now.format(format)).map_err(refusal)?;
            Ok(text.into())
        }));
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
        let for_tools = if chat.tools.is_empty() { None } else { self.compiled.get("tool_use") };
        let template = for_tools.unwrap_or_else(|| &self.compiled["default"]);
        let record = |brackets_blocks| {
            let variables = self.variables(style, messages, chat, generation_prompt)?;
            let size: usize = variables.iter().map(|(_, value)| value.weight()).sum();
            let output = String::with_capacity(size + 256);
            let mut recorder = Recorder::new(messages.len(), brackets_blocks);
            let text = template.render(variables, output, MAX_OUTPUT.0 + MAX_OUTPUT.1 * size, &mut recorder)?;
            Ok((text, recorder))
        };
        let fault = |error| Fault::new(format!("{}: {}", self.name, explain(&error)));
        let (text, recorder) = record(false).map_err(fault)?;
        let rendered = recorder.finish(text, messages, template.generation_blocks == GenerationBlocks::Direct);
        if template.generation_blocks != GenerationBlocks::Captured {
            return Ok(rendered);
        }
        let (bracketed, recorder) = record(true).map_err(fault)?;
        let marked = recorder.bracketed_blocks(&bracketed, &rendered.text).ok_or_else(|| {
            Fault::new(format!("{} alters its `{{% generation %}}` blocks, so they cannot be found", self.name))
        })?;
        Ok(Rendered { marked: Some(marked), ..rendered })
    }
}

fn explain(error: &jinja::Error) -> String {
    let line = error.line().map(|line| format!(" (its line {line})")).unwrap_or_default();
    match error.cause() {
        Cause::OutOfSteps => format!("it is over the limit of {MAX_STEPS} steps for one conversation"),
        Cause::OutputTooLong => {
            format!(
                "its output is over the limit of {} MiB and {} times the conversation",
                MAX_OUTPUT.0 >> 20,
                MAX_OUTPUT.1
            )
        }
        Cause::Invalid(detail) => format!("{detail}{line}"),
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
