//! What lies beside `tokenizer.json`: the special tokens' names, and the chat templates.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use tokenmill_hub::Repo;
use tokenmill_record::json;

use super::class_defaults;
use crate::{Error, Result};

const LISTED_TOKENS: &str = "added_tokens_decoder";

pub struct Settings {
    /// By name, such as `eos_token`.
    pub tokens: BTreeMap<String, String>,
    /// Those that the tokenizer's class supplies, for the names that the files are silent on.
    pub(super) default_tokens: BTreeMap<String, String>,
    /// The config's list of the tokens that are never split, each as `tokenizer.json` would have it.
    pub(super) listed_tokens: Vec<Value>,
    /// More such tokens, which count only if neither file lists them. They are added in this order.
    pub(super) other_tokens: Vec<Value>,
    /// By name. A lone template is `default`.
    pub templates: BTreeMap<String, String>,
    /// Its name in transformers.
    pub(super) class: Option<String>,
    /// Where transformers cuts a text, if it is asked to.
    pub model_max_length: Option<u64>,
    /// Whether a model is told which text of a pair each token is of.
    pub gives_token_types: bool,
    pub pads_left: bool,
    pub cuts_left: bool,
}

impl Settings {
    pub fn load(repo: &Repo) -> Result<Self> {
        let mut config = read_object(repo, "tokenizer_config.json")?;
        let mut older_tokens = Map::new();
        // transformers reads these older files only where the config does not list the added tokens itself.
        if !config.contains_key(LISTED_TOKENS) {
            config.extend(read_object(repo, "special_tokens_map.json")?);
            older_tokens = read_object(repo, "added_tokens.json")?;
        }
        let extra = config.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
        let named = config.iter().filter(|(name, _)| name.ends_with("_token")).chain(extra);
        let tokens = named
            .filter_map(|(name, token)| Some((name.clone(), token.get("content").unwrap_or(token).as_str()?.into())));

        let class = config.get("tokenizer_class").and_then(Value::as_str);
        let model = if class.is_none() { read_object(repo, "config.json")? } else { Map::new() };
        let class = class.or(model.get("tokenizer_class").and_then(Value::as_str));
        let mut default_tokens: BTreeMap<_, _> =
            class_defaults::of(class, model.get("model_type").and_then(Value::as_str)).collect();
        default_tokens.retain(|name, _| !config.contains_key(name));

        let gives_token_types = match config.get("model_input_names").and_then(Value::as_array) {
            Some(names) => names.iter().any(|name| name == "token_type_ids"),
            None => class_defaults::gives_token_types(class),
        };
        let [pads_left, cuts_left] =
            ["padding_side", "truncation_side"].map(|key| config.get(key).is_some_and(|side| side == "left"));
        Ok(Self {
            tokens: tokens.collect(),
            default_tokens,
            listed_tokens: listed_tokens(&config),
            other_tokens: other_tokens(&config, older_tokens),
            templates: templates(repo, &config)?,
            class: class.map(String::from),
            model_max_length: config.get("model_max_length").and_then(Value::as_u64),
            gives_token_types,
            pads_left,
            cuts_left,
        })
    }

    pub fn token(&self, name: &str) -> Option<&str> {
        self.tokens.get(name).map(String::as_str)
    }
}

/// It is empty if there is no such file.
pub(super) fn read_object(repo: &Repo, file: &str) -> Result<Map<String, Value>> {
    let Some(text) = repo.read_optional(file)? else { return Ok(Map::new()) };
    json::parse_settings(&text).map_err(|error| Error::file(format!("{file} of {}", repo.name()), error))
}

/// Files of Jinja win over the config. A vision model may have its template only in its processor's file.
fn templates(repo: &Repo, config: &Map<String, Value>) -> Result<BTreeMap<String, String>> {
    let mut templates = BTreeMap::new();
    for file in repo.files() {
        let additional = file.strip_prefix("additional_chat_templates/").and_then(|name| name.strip_suffix(".jinja"));
        if let Some(name) = additional.or((file == "chat_template.jinja").then_some("default")) {
            templates.insert(name.into(), repo.read(file)?);
        }
    }
    if templates.is_empty() {
        templates = templates_in(config);
    }
    if templates.is_empty() {
        templates = templates_in(&read_object(repo, "chat_template.json")?);
    }
    Ok(templates)
}

/// Those of a `tokenizer_config.json` or a `chat_template.json`, by name.
pub(crate) fn templates_in(config: &Map<String, Value>) -> BTreeMap<String, String> {
    let named = |name: &str, source: &Value| Some((name.to_owned(), source.as_str()?.to_owned()));
    match config.get("chat_template") {
        Some(Value::Array(list)) => {
            list.iter().filter_map(|entry| named(entry["name"].as_str()?, &entry["template"])).collect()
        }
        Some(Value::Object(by_name)) => by_name.iter().filter_map(|(name, source)| named(name, source)).collect(),
        Some(source) if source != "" => named("default", source).into_iter().collect(),
        _ => BTreeMap::new(),
    }
}

fn listed_tokens(config: &Map<String, Value>) -> Vec<Value> {
    let mut listed = Vec::from_iter(config.get(LISTED_TOKENS).and_then(Value::as_object).into_iter().flatten());
    listed.sort_by_key(|(id, _)| id.parse::<u64>().ok());
    listed.into_iter().map(|(_, token)| token.clone()).collect()
}

/// As transformers adds them: those of `added_tokens.json` by their ids, and then the special ones.
fn other_tokens(config: &Map<String, Value>, older_tokens: Map<String, Value>) -> Vec<Value> {
    let special_tokens = special_tokens(config);
    let mut older_tokens = Vec::from_iter(older_tokens);
    older_tokens.sort_by_key(|(_, id)| id.as_u64());
    let entry = |(text, id): (String, Value)| {
        let is_special = special_tokens.iter().any(|token| token["content"] == text);
        json!({"id": id, "content": text, "special": is_special})
    };
    let mut tokens = Vec::from_iter(older_tokens.into_iter().map(entry));
    tokens.extend(special_tokens);
    tokens
}

fn special_tokens(config: &Map<String, Value>) -> Vec<Value> {
    const FIRST: [&str; 7] =
        ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
    let others = config.iter().filter(|(name, _)| name.ends_with("_token") && !FIRST.contains(&name.as_str()));
    let mut tokens: Vec<&Value> =
        FIRST.iter().filter_map(|name| config.get(*name)).chain(others.map(|(_, token)| token)).collect();
    for more in ["extra_special_tokens", "additional_special_tokens"].iter().filter_map(|name| config.get(*name)) {
        tokens.extend(more.as_array().into_iter().flatten().chain(more.as_object().into_iter().flat_map(Map::values)));
    }
    let entry = |token: &Value| {
        let mut token = if token.is_object() { token.clone() } else { json!({"content": token}) };
        token["special"] = true.into();
        token
    };
    tokens.into_iter().map(entry).collect()
}
