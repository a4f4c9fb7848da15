//! A model's config and tensors, checked against each other from the headers alone.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use tokenmill_hub::Repo;
use tokenmill_kernels::Float;
use xxhash_rust::xxh3::xxh3_64;

use crate::config::Config;
use crate::families::Architecture;
use crate::modules::{Module, Stored, body_modules};
use crate::spec::{FeedForward, KeySource, LinearSpec, Mixer, ModelSpec};
use crate::weights::{Quantization, WeightSource, has_adapter};
use crate::{Error, ModelFacts, Placement, Result};

/// What older checkpoints and other trainers store beside the parameters. transformers reads none of it.
const BUFFERS: [&str; 11] = [
    "._extra_state",
    "_embeddings._weight",
    "embeddings.position_ids",
    "embeddings.token_type_ids",
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    "attention.bias",
    "attention.masked_bias",
    ".attn.bias",
    ".attn.masked_bias",
];
/// Scales for rounding activations and cached keys to FP8. Here those are never rounded.
const ACTIVATION_SCALES: [&str; 5] = ["activation_scale", ".input_scale", ".input_scale_ub", ".k_scale", ".v_scale"];
const LM_CLASSES: [&str; 3] = ["ForCausalLM", "LMHeadModel", "ForConditionalGeneration"];
pub(crate) const LM_HEADS: [&str; 3] = ["lm_head", "embed_out", "language_model.lm_head"];

pub struct Checkpoint {
    pub(crate) config: Config,
    pub(crate) architecture: Architecture,
    pub(crate) weights: WeightSource,
    /// What the body's names start with.
    pub(crate) prefix: String,
    body: Vec<Module>,
    /// The names of the body's tensors.
    pub(crate) body_tensors: HashSet<String>,
    fingerprint: OnceLock<u64>,
}

impl Checkpoint {
    /// `config_repo` has the `config.json`. It is `repo` itself, unless the checkpoint was published without one.
    /// `adapter` has a PEFT adapter, which is merged into the weights as they are read.
    pub fn open(repo: Arc<Repo>, config_repo: &Repo, adapter: Option<Arc<Repo>>) -> Result<Self> {
        let config_fault = |cause| Error::Config { model: config_repo.name().into(), cause };
        let config = Config::parse(&config_repo.read("config.json")?).map_err(config_fault)?;
        let mut architecture = Architecture::of(&config).map_err(config_fault)?;
        let spec = &mut architecture.spec;
        let quantization = Quantization::parse(&config).map_err(config_fault)?;
        let named_file: Option<String> = config.get("transformers_weights").map_err(config_fault)?;
        let mut weights = WeightSource::open(repo, named_file.as_deref(), quantization, &spec.other_modules)?;
        if spec.ties_lm_head && body_prefixes(&weights, spec).is_empty() {
            let first_layer = spec.layer_prefix("", 0);
            let prefix = weights.names().find_map(|name| Some(name.split_once(&first_layer)?.0)).unwrap_or_default();
            weights.tie_embedding(format!("{prefix}{}.weight", spec.embedding.name));
        }
        let prefixes = body_prefixes(&weights, spec);
        let prefix = prefixes.into_iter().min_by_key(|prefix| prefix.len()).unwrap_or("model.").to_owned();
        choose_expert_layouts(spec, &weights, &prefix);
        if let Some(adapter) = adapter {
            weights.add_adapter(adapter, spec, &prefix)?;
            let embedding = format!("{prefix}{}.weight", spec.embedding.name);
            // Training may have added tokens.
            if weights.is_replaced(&embedding)
                && let Some(&[rows, _]) = weights.shape(&embedding)
            {
                spec.vocabulary = rows;
                spec.embedding.rows = rows;
            }
        }

        let body = body_modules(&architecture, &prefix);
        let mut body_tensors = HashSet::new();
        for module in &body {
            body_tensors.extend(module.check(&weights)?);
        }
        let checkpoint =
            Self { config, architecture, weights, prefix, body, body_tensors, fingerprint: OnceLock::new() };
        checkpoint.check_layers()?;
        Ok(checkpoint)
    }

    pub fn name(&self) -> &str {
        self.weights.repo().name()
    }

    pub fn commit(&self) -> Option<&str> {
        self.weights.repo().commit()
    }

    pub fn adapter(&self) -> Option<&Repo> {
        self.weights.adapter_repo()
    }

    pub fn facts(&self, placement: &Placement) -> ModelFacts {
        let spec = self.spec();
        let text_config = self.config.section("text_config").unwrap_or_default();
        let pad_token = [&text_config, &self.config].iter().find_map(|config| config.get("pad_token_id").ok()?);
        let names: BTreeMap<String, String> = self.config.get("id2label").ok().flatten().unwrap_or_default();
        ModelFacts {
            hidden: spec.hidden,
            layers: spec.layer_count(),
            vocabulary: spec.vocabulary,
            context: spec.context,
            hard_limit: spec.hard_limit(),
            is_encoder: spec.encoder.is_some(),
            pad_token,
            labels: (0..names.len()).map_while(|index| names.get(&index.to_string()).cloned()).collect(),
            revision: self.commit().map(String::from),
            dtype: placement.dtype(),
            device: placement.device(),
        }
    }

    pub fn model_type(&self) -> &'static str {
        self.architecture.model_type
    }

    pub fn spec(&self) -> &ModelSpec {
        &self.architecture.spec
    }

    /// Such code may attend or pool in another way than the architecture that the config names.
    pub fn note_on_own_code(&self) -> Option<String> {
        let classes = self.config.section("auto_map").ok()?.fields;
        let (_, class) = classes.iter().find(|(loader, _)| loader.starts_with("AutoModel"))?;
        Some(format!(
            "{} has code of its own (`{}`), which is not run. Its layers are run as transformers' {} has them",
            self.name(),
            class.as_str()?,
            self.architecture.class
        ))
    }

    /// Only one adapter is applied, as in transformers. PEFT's own loader would apply the base's too.
    pub fn note_on_bases_adapter(&self) -> Option<String> {
        let base = self.weights.repo();
        let has_two = has_adapter(base) && self.weights.adapter_repo()?.name() != base.name();
        has_two.then(|| format!("the base {} has an adapter of its own, which was not applied", base.name()))
    }

    /// Checks the types of the weights that a job uses, and downloads them. A streamed layer is first read only when
    /// the job's output has begun.
    pub(crate) fn fetch(&self, with_lm_head: bool, stop: &AtomicBool) -> Result<()> {
        let lm_head = with_lm_head.then(|| self.lm_head()).transpose()?.map(Module::linear);
        let mut names = Vec::from_iter(self.weights.update_names().map(String::from));
        let mut coded = HashSet::new();
        for module in self.body.iter().chain(&lm_head) {
            names.extend(module.check(&self.weights)?);
            if let Stored::Linear(spec) = &module.stored {
                coded.extend(self.weights.coded_tensors(spec)?);
            }
        }
        for name in names.iter().filter(|&name| !coded.contains(name)) {
            self.weights.check_float(name)?;
        }
        self.weights.fetch(&names, stop)
    }

    /// Where the weights lie, once they have been fetched.
    pub fn paths(&self) -> Result<Vec<PathBuf>> {
        self.weights.paths()
    }

    /// A hash of the config and of every byte of the weights, which it downloads.
    pub fn fingerprint(&self) -> Result<u64> {
        if let Some(&known) = self.fingerprint.get() {
            return Ok(known);
        }
        let config = serde_json::to_vec(&self.config.fields).expect("JSON serializes");
        let fingerprint = self.weights.hash(xxh3_64(&config))?;
        Ok(*self.fingerprint.get_or_init(|| fingerprint))
    }

    /// Every module that has parameters, in the model's order, with its heads last.
    pub fn modules(&self) -> Vec<Module> {
        let spec = self.spec();
        let mut heads = Vec::new();
        for name in self.weights.names() {
            let is_pooler = spec.encoder.is_some() && name.contains("pooler.");
            let is_body = self.is_in_body(name) && !is_pooler || name.contains(spec.embedding.name);
            if !is_body
                && let Some(module) = name.strip_suffix(".weight")
                && let Some(&[outputs, inputs]) = self.weights.shape(name)
            {
                heads.push(self.head(module, outputs, inputs));
            }
        }
        if heads.is_empty() && spec.ties_lm_head && LM_CLASSES.iter().any(|ending| self.has_class(ending)) {
            heads.push(self.head("lm_head", spec.vocabulary, spec.hidden));
        }
        self.body.iter().cloned().chain(heads.into_iter().map(Module::linear)).collect()
    }

    /// Whether a module of [`Checkpoint::modules`] has weights of its own, unlike a tied head.
    pub fn stores(&self, module: &Module) -> bool {
        module.check(&self.weights).is_ok()
    }

    /// Whether the name of the class that saved it ends so.
    pub(crate) fn has_class(&self, ending: &str) -> bool {
        let classes: Vec<String> = self.config.get("architectures").ok().flatten().unwrap_or_default();
        classes.iter().any(|class| class.ends_with(ending))
    }

    pub(crate) fn has_module(&self, name: &str) -> bool {
        self.weights.has(&format!("{name}.weight"))
    }

    pub(crate) fn embedding(&self) -> &Module {
        &self.body[0]
    }

    /// The matrices of the layers, each with the index of its layer.
    pub(crate) fn layer_matrices(&self) -> impl Iterator<Item = (usize, &LinearSpec)> {
        self.body.iter().filter_map(|module| match &module.stored {
            Stored::Linear(spec) => Some((self.layer_of(&module.name)?, spec)),
            Stored::Plain(_) => None,
        })
    }

    pub(crate) fn is_in_body(&self, name: &str) -> bool {
        if !self.prefix.is_empty() {
            return name.starts_with(&self.prefix) && !LM_HEADS.iter().any(|head| name.starts_with(head));
        }
        let first_part = name.split('.').next();
        self.body.iter().any(|module| module.name.split('.').next() == first_part)
    }

    pub(crate) fn layer_prefix(&self, index: usize) -> String {
        self.spec().layer_prefix(&self.prefix, index)
    }

    /// The index in a tensor's name, if it is one of a layer.
    pub(crate) fn layer_of(&self, name: &str) -> Option<usize> {
        let rest = name.strip_prefix(&self.prefix)?.strip_prefix(self.spec().layers_name)?.strip_prefix('.')?;
        rest.split('.').next()?.parse().ok()
    }

    /// Whether the layers' matrices are stored in bf16, or in something narrower.
    pub(crate) fn is_bf16(&self) -> bool {
        let is_bf16 = |spec: &LinearSpec| self.weights.float(&spec.weight_name()) == Some(Float::Bf16);
        self.layer_matrices().next().is_some_and(|(_, spec)| is_bf16(spec) || self.weights.narrow_bytes(spec).is_some())
    }

    /// A linear layer outside the body, with a bias if the checkpoint has one for it.
    pub(crate) fn head(&self, name: &str, outputs: usize, inputs: usize) -> LinearSpec {
        LinearSpec::new(name, outputs, inputs, self.weights.shape(&format!("{name}.bias")).is_some())
    }

    pub(crate) fn lm_head(&self) -> Result<LinearSpec> {
        let spec = self.spec();
        if spec.encoder.is_some() {
            return Err(self.weights.fault("it is an encoder, which gives no probabilities for a next token"));
        }
        // A class that holds the model puts its name before every tensor's, as in `policy.model.` and `policy.lm_head`.
        let wrapper = self.prefix.trim_end_matches('.').rsplit_once('.').map(|(wrapper, _)| wrapper);
        let wrapped = wrapper.map(|wrapper| format!("{wrapper}.lm_head"));
        let name = match LM_HEADS.into_iter().chain(wrapped.as_deref()).find(|name| self.has_module(name)) {
            Some(name) => name,
            None if spec.ties_lm_head => &self.embedding().name,
            None => return Err(self.weights.fault("it has no `lm_head.weight`, so it is not a language model")),
        };
        let head = self.head(name, spec.vocabulary, spec.hidden);
        self.weights.check_linear(&head)?;
        Ok(head)
    }

    pub(crate) fn unused_tensor(&self, name: &str) -> Error {
        let class = self.architecture.class;
        self.weights.fault(format!("the checkpoint has a tensor `{name}` that the {class} architecture does not use"))
    }

    /// No layer holds a tensor that would be left out.
    fn check_layers(&self) -> Result<()> {
        for name in self.weights.names() {
            let is_in_a_layer = self.layer_of(name).is_some_and(|layer| layer < self.spec().layer_count());
            if is_in_a_layer && !self.body_tensors.contains(name) && !self.is_never_read(name) {
                return Err(self.unused_tensor(name));
            }
        }
        Ok(())
    }

    /// Whether a tensor is known to have no part in the values.
    pub(crate) fn is_never_read(&self, name: &str) -> bool {
        BUFFERS.iter().chain(&ACTIVATION_SCALES).any(|ending| name.ends_with(ending)) || self.is_of_unused_keys(name)
    }

    fn is_of_unused_keys(&self, name: &str) -> bool {
        let Some(index) = self.layer_of(name) else { return false };
        let Some(Mixer::Attention(attention)) = self.spec().layers.get(index).map(|layer| &layer.mixer.body) else {
            return false;
        };
        let mut modules = vec![attention.key.name.as_str(), &attention.value.name];
        modules.extend(attention.key_norm.as_ref().map(|norm| norm.name));
        let is_within = |module: &&str| name.starts_with(&format!("{}{module}.", self.layer_prefix(index)));
        matches!(attention.key_source, KeySource::Layer(_)) && modules.iter().any(is_within)
    }
}

/// The most tokens that it takes, if the repository's config is that of an encoder which can be run.
pub fn encoder_length(repo: &Repo) -> Option<usize> {
    let config = Config::parse(&repo.read("config.json").ok()?).ok()?;
    let spec = Architecture::of(&config).ok()?.spec;
    spec.encoder.is_some().then(|| spec.context.min(spec.hard_limit().unwrap_or(usize::MAX)))
}

fn choose_expert_layouts(spec: &mut ModelSpec, weights: &WeightSource, prefix: &str) {
    for index in 0..spec.layers.len() {
        let prefix = spec.layer_prefix(prefix, index);
        for branch in &mut spec.layers[index].feed_forward {
            if let FeedForward::Experts(experts) = &mut branch.body {
                experts.choose_layout(|linear| weights.has_linear(&linear.within(&prefix)));
            }
        }
    }
}

/// What stands before the embedding's name. A checkpoint may hold its body under two prefixes.
pub(crate) fn body_prefixes<'a>(weights: &'a WeightSource, spec: &ModelSpec) -> Vec<&'a str> {
    let embedding = format!("{}.weight", spec.embedding.name);
    weights.names().filter_map(|name| name.strip_suffix(&embedding)).collect()
}
