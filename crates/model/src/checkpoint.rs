//! A model's config and tensors, checked against each other from the headers alone.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use tokenmill_hub::Repo;
use tokenmill_kernels::Float;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::modules::{Body, Module, Role};
use crate::storage::{self, Entry, Tensor};
use crate::{Config, Error, Result};

/// What older checkpoints store in a layer beside its parameters.
const BUFFERS: [&str; 3] = ["rotary_emb.inv_freq", "attention.bias", "attention.masked_bias"];

pub struct Checkpoint {
    repo: Arc<Repo>,
    pub config: Config,
    files: Vec<String>,
    tensors: BTreeMap<String, Entry>,
    /// What the body's names start with.
    prefix: String,
    pub(crate) body: Body,
}

impl Checkpoint {
    /// `config_repo` has the `config.json`. It is `repo` itself, unless the checkpoint was published without one.
    pub fn open(repo: Arc<Repo>, config_repo: &Repo) -> Result<Self> {
        let config = Config::parse(&config_repo.read("config.json")?)
            .map_err(|cause| Error::Config { model: config_repo.name().into(), cause })?;
        let (files, mut tensors) = (storage::weight_files(&repo)?, BTreeMap::new());
        for file in &files {
            tensors.extend(storage::read_header(&repo, file)?);
        }
        let embedding = format!("{}.weight", Body::embedding_name(&config));
        let prefixes = tensors.keys().filter_map(|name| name.strip_suffix(&embedding));
        let prefix = prefixes.min_by_key(|prefix| prefix.len()).unwrap_or("model.").to_owned();
        let checkpoint = Self { body: Body::new(&config, &prefix), repo, config, files, tensors, prefix };
        checkpoint.check_body()?;
        Ok(checkpoint)
    }

    pub fn name(&self) -> &str {
        self.repo.name()
    }

    pub fn commit(&self) -> Option<&str> {
        self.repo.commit()
    }

    /// Where the weights lie, once they have been fetched.
    pub fn paths(&self) -> Result<Vec<PathBuf>> {
        self.files.iter().map(|file| Ok(self.repo.fetch(file)?)).collect()
    }

    /// The type in which the layers' weights are stored.
    pub fn float(&self) -> Float {
        let matrix = self.body.layers[0].iter().find(|module| module.role == Role::Up).expect("every layer has an MLP");
        self.tensors[&format!("{}.weight", matrix.name)].float().unwrap_or(Float::F32)
    }

    /// Every module that has parameters, in the model's order, with its heads last.
    pub fn modules(&self) -> Vec<Module> {
        let is_body = |name: &str| name.contains(Body::embedding_name(&self.config)) || name.starts_with(&self.prefix);
        let outside = self.tensors.iter().filter(|(name, _)| !self.prefix.is_empty() && !is_body(name));
        let mut heads: Vec<Module> = outside
            .filter_map(|(name, entry)| Some((name.strip_suffix(".weight")?, entry)))
            .filter(|(_, entry)| entry.shape.len() == 2)
            .map(|(name, entry)| self.head_module(name, entry.shape.clone()))
            .collect();
        let classes: Vec<String> = self.config.raw.get("architectures").ok().flatten().unwrap_or_default();
        if heads.is_empty() && self.config.tied && classes.iter().any(|class| class.ends_with("ForCausalLM")) {
            heads.push(self.head_module("lm_head", self.body.embedding.shape.clone()));
        }
        self.body.modules().cloned().chain(heads).collect()
    }

    /// Whether a module of [`Checkpoint::modules`] has weights of its own, unlike a tied head.
    pub fn stores(&self, module: &Module) -> bool {
        self.tensors.contains_key(&format!("{}.weight", module.name))
    }

    /// A hash of the config and of every byte of the weights, which it downloads.
    pub fn fingerprint(&self) -> Result<u64> {
        let config = serde_json::to_vec(&self.config.raw.0).expect("JSON serializes");
        self.files.iter().try_fold(xxh3_64(&config), |hash, file| {
            let path = self.repo.fetch(file)?;
            let content = storage::hash_file(&path).map_err(|error| Error::checkpoint(path.display(), error))?;
            Ok(xxh3_64_with_seed(&content.to_le_bytes(), hash))
        })
    }

    /// The module that maps states to the vocabulary.
    pub(crate) fn vocabulary_head(&self) -> Result<Module> {
        let stored = ["lm_head", "embed_out"].into_iter().find(|name| self.shape(&format!("{name}.weight")).is_some());
        let head = match stored {
            Some(name) => self.head_module(name, self.body.embedding.shape.clone()),
            None if self.config.tied => self.body.embedding.clone(),
            None => return Err(self.fault("it has no `lm_head.weight`, so it is no language model")),
        };
        self.check(&format!("{}.weight", head.name), &head.shape).map(|_| head)
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|entry| &entry.shape[..])
    }

    /// The names of the tensors outside the body.
    pub(crate) fn other_tensors(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str).filter(|name| !name.starts_with(&self.prefix))
    }

    pub(crate) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        Tensor::open(&self.repo, name, self.check(name, shape)?)
    }

    pub(crate) fn weight(&self, module: &Module) -> Result<Tensor> {
        self.tensor(&format!("{}.weight", module.name), &module.shape)
    }

    pub(crate) fn bias(&self, module: &Module) -> Result<Option<Tensor>> {
        module.bias.then(|| self.tensor(&format!("{}.bias", module.name), &module.shape[..1])).transpose()
    }

    pub(crate) fn head_module(&self, name: &str, shape: Vec<usize>) -> Module {
        Module { name: name.into(), role: Role::Head, shape, bias: self.shape(&format!("{name}.bias")).is_some() }
    }

    pub(crate) fn fault(&self, cause: impl ToString) -> Error {
        Error::checkpoint(self.name(), cause)
    }

    fn check(&self, name: &str, shape: &[usize]) -> Result<&Entry> {
        let entry = self.tensors.get(name).ok_or_else(|| self.fault(format!("the tensor `{name}` is missing")))?;
        if entry.shape != shape {
            return Err(
                self.fault(format!("`{name}` has the shape {:?}, but config.json implies {shape:?}", entry.shape))
            );
        }
        Ok(entry)
    }

    /// Every tensor that the config implies is there, and no layer holds one that we would ignore.
    fn check_body(&self) -> Result<()> {
        let mut used = HashSet::new();
        for module in self.body.modules() {
            let parts = [("weight", &module.shape[..]), ("bias", &module.shape[..1])];
            for (part, shape) in &parts[..1 + usize::from(module.bias)] {
                let name = format!("{}.{part}", module.name);
                self.check(&name, shape)?;
                used.insert(name);
            }
        }
        let layers = format!("{}layers.", self.prefix);
        let is_stray = |name: &&String| {
            let layer = name.strip_prefix(&layers).and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
            layer.is_some_and(|layer| layer < self.config.layers())
                && !used.contains(*name)
                && !BUFFERS.iter().any(|buffer| name.ends_with(buffer))
        };
        match self.tensors.keys().find(is_stray) {
            Some(name) => Err(self
                .fault(format!("`{name}` has no place in the {} that config.json describes", self.config.model_type))),
            None => Ok(()),
        }
    }
}
