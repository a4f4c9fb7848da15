//! Where a PEFT adapter's tensors belong. Whole ones take the place of the base's, and the others update them.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use tokenmill_hub::Repo;

use super::adapter_config::{AdapterConfig, CONFIG_FILE};
use super::adapter_targets::endings_of;
use super::file::{Entry, WeightFile};
use super::low_rank::LastRead;
use super::token_rows::{TOKEN_ROWS, TokenRows};
use super::{LM_HEAD, PICKLE_FILE, WeightSource, is_within};
use crate::spec::{FeedForward, LinearSpec, ModelSpec};
use crate::{Error, Result};

pub(super) const WEIGHT_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// What PEFT adds to a name.
const WRAPPER: &str = "base_model.model.";
const WRAPPER_PARTS: [&str; 4] = ["base_layer", "modules_to_save", "token_adapter", "default"];
const LOW_RANK: &str = ".lora_";
/// PEFT wraps a module once for each parameter that it targets. These are in the order of the wrappers, outermost first.
const WRAPPED_PARAMETERS: [&str; 3] = ["down_proj", "gate_up_proj", "weight"];

pub(super) struct Adapter {
    pub repo: Arc<Repo>,
    pub config: AdapterConfig,
    /// Its index among the source's.
    pub file: usize,
    /// By the name of the weight that they change.
    pub updates: BTreeMap<String, Update>,
    pub token_rows: BTreeMap<String, TokenRows>,
    pub last_b: LastRead,
}

/// The low-rank tensors of one weight. They are among the source's, but not among its names.
pub(super) struct Update {
    /// The module, or the targeted parameter, as PEFT names it.
    pub target: String,
    /// The full names of `lora_A` and its like, by those last parts.
    pub tensors: BTreeMap<String, String>,
}

/// Finds the tensors that an adapter's names stand for. Those are the names in the model that transformers has loaded.
struct BaseNames<'a> {
    model: String,
    prefix: &'a str,
    /// The base's tensors, and its routers and stacks of experts as they are loaded.
    known: HashSet<String>,
}

impl<'a> BaseNames<'a> {
    fn new(source: &WeightSource, spec: &ModelSpec, prefix: &'a str) -> Self {
        let mut known: HashSet<String> = source.names().map(String::from).collect();
        for (index, layer) in spec.layers.iter().enumerate() {
            for branch in &layer.feed_forward {
                if let FeedForward::Experts(experts) = &branch.body {
                    known.extend(experts.loaded_weights().map(|name| spec.layer_prefix(prefix, index) + &name));
                }
            }
        }
        Self { model: source.repo.name().into(), prefix, known }
    }

    /// transformers may give the body another prefix as it loads it, and renames GPT-NeoX's head.
    fn find(&self, name: &str) -> Option<String> {
        let renamed = [name.to_owned(), format!("language_model.{name}"), name.replace("lm_head", "embed_out")];
        let prefixed = endings_of(name).map(|ending| format!("{}{ending}", self.prefix));
        renamed.into_iter().chain(prefixed).find(|candidate| self.known.contains(candidate))
    }

    /// What the wrapper at this `depth` around a module targets, and the weight that it updates.
    fn updated_by(&self, config: &AdapterConfig, module: &str, depth: usize) -> Option<(String, String)> {
        let parameters = WRAPPED_PARAMETERS.map(|parameter| format!("{module}.{parameter}"));
        let targeted = parameters.iter().filter(|parameter| config.targets.has_parameter(parameter));
        let mut wrapped = targeted.filter_map(|parameter| Some((parameter.clone(), self.find(parameter)?)));
        wrapped.nth(depth).or_else(|| Some((module.into(), self.find(&format!("{module}.weight"))?)))
    }
}

impl Adapter {
    /// Notes which weight a tensor of an update belongs to.
    fn add_update(&mut self, stored_name: &str, base_names: &BaseNames) -> Result<(), String> {
        let name = unwrapped(stored_name);
        let (module, kind) = name.split_once(LOW_RANK).unwrap_or((name.trim_end_matches(TOKEN_ROWS), TOKEN_ROWS));
        let depth = stored_name.matches(".base_layer").count();
        let updated = base_names.updated_by(&self.config, module, depth);
        let is_parameter = updated.as_ref().is_some_and(|(target, _)| target != module);
        if !is_parameter && self.config.targets.leaves_out(module) {
            return Err(format!("it adapts `{module}`, which {CONFIG_FILE} does not target"));
        }
        let lacking = || format!("it adapts `{module}`, which {} does not have", base_names.model);
        let (target, weight) = updated.ok_or_else(lacking)?;
        if kind == TOKEN_ROWS {
            let unlisted = || format!("it has rows for `{module}`, and {CONFIG_FILE} has no `trainable_token_indices`");
            let tokens = self.config.trained_tokens(module).ok_or_else(unlisted)?.into();
            self.token_rows.insert(weight, TokenRows { tensor: stored_name.into(), tokens });
        } else {
            let update = self.updates.entry(weight).or_insert(Update { target, tensors: BTreeMap::new() });
            update.tensors.insert(kind.trim_end_matches(".weight").into(), stored_name.into());
        }
        Ok(())
    }
}

fn names_an_update(name: &str) -> bool {
    name.contains(LOW_RANK) || name.contains(TOKEN_ROWS)
}

/// A name without what PEFT and other wrappers add to it.
fn unwrapped(name: &str) -> String {
    let name = super::current_name(name);
    let parts = name.trim_start_matches(WRAPPER).split('.').filter(|part| !WRAPPER_PARTS.contains(part));
    Vec::from_iter(parts).join(".")
}

impl WeightSource {
    /// `prefix` is the body's.
    pub fn add_adapter(&mut self, repo: Arc<Repo>, spec: &ModelSpec, prefix: &str) -> Result<()> {
        let config = AdapterConfig::of(&repo)?;
        let file_name = WEIGHT_FILES.into_iter().find(|file| repo.has(file)).unwrap_or(WEIGHT_FILES[0]);
        let (file, mut entries) = WeightFile::read_header(repo.clone(), file_name.into())?;
        entries.retain(|(name, _)| !is_within(name.trim_start_matches(WRAPPER), &spec.other_modules));
        // PEFT may save the untrained module too, beside the copy that takes its place.
        entries.retain(|(name, _)| !name.contains(".original_module."));
        let mut adapter = Adapter {
            repo,
            config,
            file: self.files.len(),
            updates: BTreeMap::new(),
            token_rows: BTreeMap::new(),
            last_b: LastRead::default(),
        };
        self.files.push(file);
        let embedding = format!("{}.weight", spec.embedding.name);
        if spec.ties_lm_head {
            self.settle_tied_tables(&adapter, &entries, prefix, &embedding)?;
        }

        let mut base_names = BaseNames::new(self, spec, prefix);
        let (updates, whole): (Vec<_>, Vec<_>) = entries.into_iter().partition(|(name, _)| names_an_update(name));
        let mut replacements = Vec::new();
        for (stored_name, entry) in whole {
            let name = unwrapped(&stored_name);
            let name = base_names.find(&name).unwrap_or(name);
            base_names.known.insert(name.clone());
            self.remove_narrow_parts(&name);
            replacements.push((name, (adapter.file, entry)));
        }
        // Only now, so that the adapter's own scales are not removed with the base's.
        self.tensors.extend(replacements);
        for (stored_name, entry) in updates {
            let added = adapter.add_update(&stored_name, &base_names);
            added.map_err(|cause| Error::file(&adapter.repo, file_name, cause))?;
            self.tensors.insert(stored_name, (adapter.file, entry));
        }
        // PEFT gives a tied head the embedding's trained rows, unless it has its own.
        if spec.ties_lm_head
            && let Some(rows) = adapter.token_rows.get(&format!("{prefix}{embedding}")).cloned()
            && let Some(head) = base_names.find(LM_HEAD)
        {
            adapter.token_rows.entry(head).or_insert(rows);
        }
        // A clone may have fetched only the safetensors, and left a pointer in the pickle's place.
        if let Ok(true) = super::pickle_is_value_head(&adapter.repo) {
            self.add_file(&adapter.repo, PICKLE_FILE)?;
        }
        self.add_value_head(&adapter.repo)?;
        self.adapter = Some(adapter);
        Ok(())
    }

    /// Gives the embedding and its tied LM head the tables that they have beneath the adapter.
    fn settle_tied_tables(
        &mut self,
        adapter: &Adapter,
        entries: &[(String, Entry)],
        prefix: &str,
        embedding_in_body: &str,
    ) -> Result<()> {
        let embedding = format!("{prefix}{embedding_in_body}");
        // The table beneath either adapted module is the tied one, so rows that were changed before training reach both.
        let is_table = |name: &str| {
            // Beneath trained token rows, PEFT saves each module's table, and the head's may be a trained copy.
            if name.contains(".token_adapter.") {
                return false;
            }
            let beneath = name.strip_suffix("base_layer.weight").map(|module| format!("{module}weight"));
            beneath.is_some_and(|name| name.ends_with(LM_HEAD) || name.ends_with(embedding_in_body))
        };
        if let Some((_, table)) = entries.iter().find(|(name, _)| is_table(name))
            && self.has_one_table(&embedding)?
        {
            self.tensors.retain(|name, _| !name.ends_with(LM_HEAD));
            self.tensors.insert(embedding.clone(), (adapter.file, table.clone()));
        }

        // PEFT adapts a tied pair one at a time, so the head keeps the base's table unless it is adapted itself.
        let adapts_head = entries.iter().any(|(name, _)| name.contains("lm_head."));
        if let Some(table) = self.tensors.get(&embedding)
            && (adapts_head || !adapter.config.keeps_tying)
            && !self.names().any(|name| name.ends_with(LM_HEAD))
        {
            self.tensors.insert(LM_HEAD.into(), table.clone());
        }
        Ok(())
    }

    /// transformers ties no pair that is stored with different values, whatever the config says.
    fn has_one_table(&self, embedding: &str) -> Result<bool> {
        let head = self.names().find(|name| name.ends_with(LM_HEAD));
        head.map_or(Ok(true), |head| self.are_equal(head, embedding))
    }

    pub fn adapter_classifies_tokens(&self) -> bool {
        self.adapter.as_ref().is_some_and(|adapter| adapter.config.classifies_tokens)
    }

    pub fn adapter_repo(&self) -> Option<&Repo> {
        self.adapter.as_ref().map(|adapter| &*adapter.repo)
    }

    pub(super) fn adapter_config_text(&self) -> Result<Option<String>> {
        Ok(self.adapter_repo().map(|repo| repo.read(CONFIG_FILE)).transpose()?)
    }

    pub fn is_replaced(&self, name: &str) -> bool {
        self.adapter.as_ref().zip(self.tensors.get(name)).is_some_and(|(adapter, (file, _))| *file == adapter.file)
    }

    /// The adapter's own copy of a matrix, if it has one under another name than the base's.
    pub(super) fn replacement<'a>(&self, spec: &'a LinearSpec) -> Option<&'a LinearSpec> {
        spec.loaded.as_deref().filter(|loaded| self.is_replaced(&loaded.weight_name()))
    }

    /// Whether the adapter updates a matrix, or has a [`WeightSource::replacement`] for it.
    pub fn is_changed(&self, spec: &LinearSpec) -> bool {
        let is_updated = [spec, spec.as_loaded()].iter().any(|spec| self.is_adapted(&spec.weight_name()));
        is_updated || self.replacement(spec).is_some()
    }

    pub(super) fn is_adapted(&self, weight: &str) -> bool {
        self.adapter
            .as_ref()
            .is_some_and(|adapter| adapter.updates.contains_key(weight) || adapter.token_rows.contains_key(weight))
    }

    pub(super) fn is_update(&self, name: &str) -> bool {
        names_an_update(name) && self.is_replaced(name)
    }
}
