//! PEFT's `adapter_config.json`.

use std::collections::BTreeMap;
use std::sync::Arc;

use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenmill_hub::Repo;

use super::adapter_targets::{Targets, has_last_part};
use crate::config::{self, Config};
use crate::{Error, Result};

pub(super) const CONFIG_FILE: &str = "adapter_config.json";

/// The keys that are applied, or that the tensors show, or that matter only in training. Any other must be unset.
const UNDERSTOOD_KEYS: &str = "alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config \
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform loftq_config \
    lora_alpha lora_dropout megatron_core merge_weights modules_to_save peft_type peft_version qalora_group_size r \
    rank_pattern revision runtime_config target_modules target_parameters task_type trainable_token_indices use_dora \
    use_rslora";
/// The other ways to initialise an adapter change the base weights, as PEFT loads it too.
const PLAIN_INITIALISATIONS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// PEFT heeds `ensure_weight_tying` only where the config names one of these.
const TIED_MODULES: [&str; 2] = ["embed_tokens", "lm_head"];

/// The model that an adapter was trained on.
#[derive(Clone, Debug)]
pub struct AdapterBase {
    pub name: String,
    pub revision: Option<String>,
}

pub fn has_adapter(repo: &Repo) -> bool {
    repo.has(CONFIG_FILE)
}

/// `None` unless the repository holds an adapter and no weights of its own.
pub fn adapter_base(repo: &Arc<Repo>) -> Result<Option<AdapterBase>> {
    if !has_adapter(repo) || super::has_weights(repo)? {
        return Ok(None);
    }
    let base = |config: Config| {
        Ok(AdapterBase { name: config.require("base_model_name_or_path")?, revision: config.get("revision")? })
    };
    read(repo, base).map(Some)
}

fn read<T>(repo: &Repo, parse: impl FnOnce(Config) -> config::Result<T>) -> Result<T> {
    Config::parse(&repo.read(CONFIG_FILE)?).and_then(parse).map_err(|cause| Error::file(repo, CONFIG_FILE, cause))
}

pub(super) struct AdapterConfig {
    alpha: f32,
    alpha_patterns: Vec<(Regex, f32)>,
    is_rank_stabilized: bool,
    pub targets: Targets,
    trained_tokens: Option<TrainedTokens>,
    pub is_dora: bool,
    /// Whether a tied LM head follows the adapted embeddings.
    pub keeps_tying: bool,
    pub classifies_tokens: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a list of token ids, or such a list for each module")]
enum TrainedTokens {
    OfEmbedding(Vec<usize>),
    ByModule(BTreeMap<String, Vec<usize>>),
}

impl AdapterConfig {
    pub fn of(repo: &Repo) -> Result<Self> {
        read(repo, Self::parse)
    }

    fn parse(config: Config) -> config::Result<Self> {
        let method: String = config.require("peft_type")?;
        if method != "LORA" {
            return Err(format!("the PEFT method `{method}` is not supported. LoRA, rsLoRA and DoRA are"));
        }
        if let Some(Value::String(way)) = config.fields.get("init_lora_weights")
            && !PLAIN_INITIALISATIONS.contains(&way.as_str())
        {
            return Err(format!("`init_lora_weights` is `{way}`, which changes the base weights and is not supported"));
        }
        for (key, value) in &config.fields {
            let is_unset = ["null", "false", "{}", "[]"].contains(&value.to_string().as_str());
            if !is_unset && !UNDERSTOOD_KEYS.split(' ').any(|known| known == key) {
                return Err(format!("`{key}` is set, which is not supported"));
            }
        }
        let patterns = Config::new(config.get::<Map<_, _>>("alpha_pattern")?.unwrap_or_default());
        let mut alpha_patterns = Vec::new();
        for pattern in patterns.fields.keys() {
            let regex =
                Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|error| format!("`alpha_pattern`: {error}"))?;
            alpha_patterns.push((regex, patterns.require(pattern)?));
        }
        let targets = Targets::parse(&config)?;
        let saved_modules: Vec<String> = config.get("modules_to_save")?.unwrap_or_default();
        let names_tied_module =
            TIED_MODULES.iter().any(|module| targets.has_last_part(module) || has_last_part(&saved_modules, module));
        Ok(Self {
            targets,
            trained_tokens: config.get("trainable_token_indices")?,
            alpha: config.get("lora_alpha")?.unwrap_or(8.0),
            alpha_patterns,
            is_rank_stabilized: config.flag("use_rslora")?,
            is_dora: config.flag("use_dora")?,
            keeps_tying: config.flag("ensure_weight_tying")? && names_tied_module,
            classifies_tokens: config.get::<String>("task_type")?.is_some_and(|task| task == "TOKEN_CLS"),
        })
    }

    /// The tokens whose rows in a module were trained. A tied LM head that is not listed has the embedding's.
    pub fn trained_tokens(&self, module: &str) -> Option<&[usize]> {
        match self.trained_tokens.as_ref()? {
            TrainedTokens::OfEmbedding(tokens) => Some(tokens),
            TrainedTokens::ByModule(lists) => {
                let own = lists.iter().find(|(ending, _)| module.ends_with(*ending));
                own.or(lists.first_key_value()).map(|(_, tokens)| &tokens[..])
            }
        }
    }

    /// What multiplies the update of a module or a parameter.
    pub fn scale(&self, target: &str, rank: usize) -> f32 {
        let own = self.alpha_patterns.iter().find(|(pattern, _)| pattern.is_match(target));
        let alpha = own.map_or(self.alpha, |&(_, alpha)| alpha);
        alpha / if self.is_rank_stabilized { (rank as f32).sqrt() } else { rank as f32 }
    }
}
