//! Which modules and parameters an `adapter_config.json` targets. PEFT leaves out the tensors of any others.

use std::collections::HashSet;

use regex::Regex;
use serde::Deserialize;

use crate::config::{self, Config};

/// How the `target_parameters` that can be read end: stacks of experts, and routers.
const PARAMETER_ENDINGS: [&str; 5] =
    ["gate_up_proj", "down_proj", "gate.weight", "router.weight", "router.proj.weight"];

pub(super) struct Targets {
    modules: Option<Names>,
    excluded_modules: Option<Names>,
    /// Empty for all of them.
    layers: Vec<usize>,
    parameters: HashSet<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

enum Names {
    Pattern(Regex),
    Endings(HashSet<String>),
}

impl Names {
    /// `None` also where only PEFT can tell: `all-linear`, and patterns that look ahead or behind.
    fn parse(config: &Config, key: &str) -> config::Result<Option<Self>> {
        Ok(match config.get::<OneOrMany<String>>(key)? {
            Some(OneOrMany::Many(endings)) => Some(Self::Endings(HashSet::from_iter(endings))),
            Some(OneOrMany::One(pattern)) if !pattern.eq_ignore_ascii_case("all-linear") => {
                Regex::new(&format!("^({pattern})$")).ok().map(Self::Pattern)
            }
            _ => None,
        })
    }

    fn has(&self, name: &str) -> bool {
        match self {
            Self::Pattern(pattern) => pattern.is_match(name),
            Self::Endings(endings) => has_ending(name, endings),
        }
    }
}

impl Targets {
    pub fn parse(config: &Config) -> config::Result<Self> {
        let parameters: Vec<String> = config.get("target_parameters")?.unwrap_or_default();
        let is_read = |parameter: &&String| PARAMETER_ENDINGS.iter().any(|ending| parameter.ends_with(ending));
        if let Some(other) = parameters.iter().find(|parameter| !is_read(parameter)) {
            return Err(format!("`target_parameters` has `{other}`. Only routers and experts' matrices are supported"));
        }
        let layers = match config.get("layers_to_transform")? {
            Some(OneOrMany::One(layer)) => vec![layer],
            Some(OneOrMany::Many(layers)) => layers,
            None => Vec::new(),
        };
        let parameters = HashSet::from_iter(parameters);
        let modules = Names::parse(config, "target_modules")?;
        Ok(Self { modules, excluded_modules: Names::parse(config, "exclude_modules")?, layers, parameters })
    }

    /// Whether `target_modules` has a module by this last part of its name. A pattern must match that part alone.
    pub fn has_last_part(&self, part: &str) -> bool {
        match &self.modules {
            Some(Names::Pattern(pattern)) => pattern.is_match(part),
            Some(Names::Endings(endings)) => has_last_part(endings, part),
            None => false,
        }
    }

    pub fn has_parameter(&self, name: &str) -> bool {
        has_ending(name, &self.parameters)
    }

    /// Whether a module within the layers is not targeted. Outside them, PEFT also adapts what is tied to a target.
    pub fn leaves_out(&self, module: &str) -> bool {
        let Some(layer) = module.split('.').find_map(|part| part.parse().ok()) else { return false };
        let is_in_other_layer = !self.layers.is_empty() && !self.layers.contains(&layer);
        let is_named_in_full = matches!(&self.modules, Some(Names::Endings(names)) if names.contains(module));
        self.excluded_modules.as_ref().is_some_and(|excluded| excluded.has(module))
            || self.modules.as_ref().is_some_and(|modules| !modules.has(module))
            || (is_in_other_layer && !is_named_in_full)
    }
}

pub(super) fn has_last_part<'a>(names: impl IntoIterator<Item = &'a String>, part: &str) -> bool {
    names.into_iter().any(|name| name.rsplit('.').next() == Some(part))
}

/// The name, and what follows each of its dots.
pub(super) fn endings_of(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| Some(name.split_once('.')?.1))
}

fn has_ending(name: &str, endings: &HashSet<String>) -> bool {
    endings_of(name).any(|ending| endings.contains(ending))
}
