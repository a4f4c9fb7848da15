//! The one source of weights. Every value that reaches a device or a head is asked for here, by name and shape.

mod adapter;
mod adapter_config;
mod adapter_targets;
mod edited;
mod file;
mod hash;
mod low_rank;
mod narrow;
mod pickle;
mod tensor;
mod token_rows;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use adapter::Adapter;
pub use adapter_config::{AdapterBase, adapter_base, has_adapter};
use file::{Entry, WeightFile};
pub(crate) use narrow::Quantization;
use serde::Deserialize;
use tensor::Bytes;
use tensor::StoredTensor;
use tokenmill_hub::Repo;
use tokenmill_kernels::{Float, Linear, Norm, StoredRows};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::check_stop;
use crate::spec::{LinearSpec, NormKind, NormSpec, Storage};
use crate::{Error, Result};

const PICKLE_FILE: &str = "pytorch_model.bin";
/// In the order in which transformers looks for them.
const WEIGHT_FILES: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", PICKLE_FILE, "pytorch_model.bin.index.json"];
/// LLaMA-Factory saves a reward model's head apart, beside its weights or its adapter.
const VALUE_HEAD_FILES: [&str; 2] = ["value_head.safetensors", "value_head.bin"];
const MAX_VALUE_HEAD_BYTES: u64 = 1 << 20;
const LM_HEAD: &str = "lm_head.weight";

type Rows = Box<dyn StoredRows + Send>;

pub(crate) struct WeightSource {
    repo: Arc<Repo>,
    files: Vec<WeightFile>,
    /// Each tensor, with the index of its file.
    tensors: BTreeMap<String, (usize, Entry)>,
    quantization: Quantization,
    adapter: Option<Adapter>,
}

/// One of the equal parts of a tensor, along its first dimension.
#[derive(Clone, Copy)]
struct Share {
    index: usize,
    count: usize,
}

impl Share {
    const WHOLE: Self = Self { index: 0, count: 1 };

    fn of(spec: &LinearSpec) -> Self {
        if let Storage::Stacked { index, count, .. } = spec.storage { Self { index, count } } else { Self::WHOLE }
    }
}

impl WeightSource {
    /// Reads the headers. A safetensors file that is not yet downloaded stays so. Tensors within `other_modules` are
    /// left out, and so are the files that hold nothing else. `named_file` takes the place of the usual file or index.
    pub fn open(
        repo: Arc<Repo>,
        named_file: Option<&str>,
        quantization: Quantization,
        other_modules: &[&str],
    ) -> Result<Self> {
        if let Some(file) = adapter::WEIGHT_FILES.iter().find(|file| repo.has(file) && !has_adapter(&repo)) {
            return Err(Error::file(&repo, file, "it is a PEFT adapter, and its adapter_config.json is missing"));
        }
        let is_wanted = |tensor: &str| !is_within(&current_name(tensor), other_modules);
        let mut files = Vec::new();
        let mut tensors = BTreeMap::new();
        let mut stored_names = BTreeMap::new();
        for name in file_names(&repo, named_file, is_wanted)? {
            let (file, entries) = WeightFile::read_header(repo.clone(), name)?;
            for (stored, entry) in entries {
                let name = current_name(&stored);
                if is_within(&name, other_modules) {
                    continue;
                }
                if let Some(other) = stored_names.insert(name.clone(), stored.clone())
                    && other != stored
                {
                    return Err(file.fault(format!("`{stored}` and `{other}` are two tensors for one weight")));
                }
                tensors.insert(name, (files.len(), entry));
            }
            files.push(file);
        }
        let mut source = Self { repo: repo.clone(), files, tensors, quantization, adapter: None };
        if !source.has("v_head.summary.weight") {
            source.add_value_head(&repo)?;
        }
        Ok(source)
    }

    fn add_value_head(&mut self, repo: &Arc<Repo>) -> Result<()> {
        VALUE_HEAD_FILES.into_iter().find(|name| repo.has(name)).map_or(Ok(()), |name| self.add_file(repo, name))
    }

    fn add_file(&mut self, repo: &Arc<Repo>, name: &str) -> Result<()> {
        let (file, entries) = WeightFile::read_header(repo.clone(), name.into())?;
        self.tensors.extend(entries.into_iter().map(|(name, entry)| (name, (self.files.len(), entry))));
        self.files.push(file);
        Ok(())
    }

    /// Of two tied tensors, safetensors' `save_model` keeps only the LM head.
    pub fn tie_embedding(&mut self, embedding: String) {
        if let Some(head) = self.tensors.get(LM_HEAD).cloned() {
            self.tensors.entry(embedding).or_insert(head);
        }
    }

    pub fn repo(&self) -> &Repo {
        &self.repo
    }

    pub fn fault(&self, cause: impl ToString) -> Error {
        Error::checkpoint(self.repo.name(), cause)
    }

    /// The names of all tensors, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str).filter(|name| !self.is_update(name))
    }

    /// The names of the tensors with which an adapter updates others.
    pub fn update_names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str).filter(|name| self.is_update(name))
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Whether it has a weight of that name, in any form.
    pub fn has_linear(&self, spec: &LinearSpec) -> bool {
        self.has(&spec.weight_name()) || !matches!(self.narrow_tensors(spec), Ok(None))
    }

    fn dtype(&self, name: &str) -> Option<&str> {
        Some(&self.tensors.get(name)?.1.dtype)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|(_, entry)| &entry.shape[..])
    }

    pub fn float(&self, name: &str) -> Option<Float> {
        self.tensors.get(name)?.1.float()
    }

    pub fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        match self.shape(name) {
            None => Err(self.fault(format!("the tensor `{name}` is missing"))),
            Some(found) if found == shape => Ok(()),
            Some(found) => {
                let cause = format!("`{name}` has the shape {found:?}, but config.json implies {shape:?}");
                Err(if self.is_replaced(name) {
                    self.files[self.tensors[name].0].fault(cause)
                } else {
                    self.fault(cause)
                })
            }
        }
    }

    /// Checks a linear layer's tensors, and returns their names.
    pub fn check_linear(&self, spec: &LinearSpec) -> Result<Vec<String>> {
        let mut names = match self.narrow_tensors(spec)? {
            Some(narrow) => vec![narrow.codes, narrow.scales],
            None => {
                self.check(&spec.weight_name(), &spec.weight_shape())?;
                vec![spec.weight_name()]
            }
        };
        if spec.has_bias {
            self.check(&spec.bias_name(), &spec.bias_shape())?;
            names.push(spec.bias_name());
        }
        if let Some(replacement) = self.replacement(spec) {
            names.extend(self.check_linear(replacement)?);
        }
        Ok(names)
    }

    /// The bytes of a module's codes and scales, if it is stored narrow.
    pub fn narrow_bytes(&self, spec: &LinearSpec) -> Option<u64> {
        let narrow = self.narrow_tensors(spec).ok()??;
        Some([narrow.codes, narrow.scales].iter().map(|name| self.tensors[name].1.bytes() as u64).sum())
    }

    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.check(name, shape)?;
        self.refuse_update(name)?;
        self.matrix(name, Share::WHOLE, 1, shape.iter().product())?.to_f32()
    }

    /// An embedding table, cut into rows of `row_width`.
    pub fn table(&self, name: &str, shape: [usize; 2], row_width: usize) -> Result<Rows> {
        self.check(name, &shape)?;
        if row_width != shape[1] {
            self.refuse_update(name)?;
        }
        let stored = self.matrix(name, Share::WHOLE, shape[0] * shape[1] / row_width, row_width)?;
        self.adapted_table(name, shape, self.with_token_rows(name, shape, None, Box::new(stored))?)
    }

    fn refuse_update(&self, name: &str) -> Result<()> {
        if self.is_adapted(name) {
            return Err(self.fault(format!("the adapter has an update for `{name}`, which is not supported there")));
        }
        Ok(())
    }

    /// Its weight is read when a device loads it.
    pub fn linear(&self, spec: &LinearSpec) -> Result<Linear<'static>> {
        self.check_linear(spec)?;
        let spec = self.replacement(spec).unwrap_or(spec);
        let LinearSpec { outputs, inputs, slice, .. } = *spec;
        let stored_outputs = spec.stored_outputs();
        let matrix = |name: String, rows, columns| self.matrix(&name, Share::of(spec), rows, columns);
        let base: Rows = if let Some(narrow) = self.narrow_tensors(spec)? {
            Box::new(self.narrow_matrix(spec, &narrow)?)
        } else if spec.is_transposed() {
            Box::new(matrix(spec.weight_name(), inputs, stored_outputs)?.transposed(slice, outputs)?)
        } else {
            Box::new(matrix(spec.weight_name(), stored_outputs, inputs)?.sliced(slice, outputs))
        };
        let mut bias = None;
        if spec.has_bias {
            bias = Some(matrix(spec.bias_name(), stored_outputs, 1)?.sliced(slice, outputs).to_f32()?);
        }
        let base = self.with_token_rows(&spec.weight_name(), [stored_outputs, inputs], slice, base)?;
        Ok(Linear { outputs, inputs, weight: self.adapted_linear(spec, base)?, bias })
    }

    pub fn norm(&self, prefix: &str, spec: &NormSpec) -> Result<Norm> {
        let read = |name: String| self.values(&format!("{prefix}{name}"), &[spec.width]);
        let mut weight = spec.weight_name().map(read).transpose()?.unwrap_or_else(|| vec![1.0; spec.width]);
        match spec.kind {
            NormKind::RmsPlusOne => weight.iter_mut().for_each(|weight| *weight += 1.0),
            NormKind::RmsOverRootWidth => weight.iter_mut().for_each(|weight| *weight /= (spec.width as f32).sqrt()),
            _ => {}
        }
        let centered =
            matches!(spec.kind, NormKind::Layer | NormKind::LayerWithoutBias | NormKind::LayerWithoutWeights);
        Ok(Norm { centered, epsilon: spec.epsilon, weight, bias: spec.bias_name().map(read).transpose()? })
    }

    /// The tensor's shape has been checked.
    fn matrix(&self, name: &str, share: Share, rows: usize, columns: usize) -> Result<StoredTensor> {
        let float = self.check_float(name)?;
        Ok(StoredTensor::new(self.bytes(name, share)?, float, rows, columns))
    }

    pub fn check_float(&self, name: &str) -> Result<Float> {
        let (file, entry) = &self.tensors[name];
        let not_float = || self.files[*file].fault(format!("`{name}`: it is {}, not bf16, f16 or f32", entry.dtype));
        entry.float().ok_or_else(not_float)
    }

    /// Downloads the files that hold these tensors, one after the other.
    pub fn fetch(&self, names: &[String], stop: &AtomicBool) -> Result<()> {
        for file in BTreeSet::from_iter(names.iter().map(|name| self.tensors[name].0)) {
            check_stop(stop)?;
            self.files[file].open()?;
        }
        Ok(())
    }

    fn bytes(&self, name: &str, share: Share) -> Result<Bytes> {
        let (file, entry) = &self.tensors[name];
        self.files[*file].bytes(entry, share)
    }

    /// Brings the tensors whose names start with `prefix` into the page cache.
    pub fn read_ahead(&self, prefix: &str) -> Result<()> {
        let mut tensors = self.tensors.range(prefix.to_owned()..).take_while(|(name, _)| name.starts_with(prefix));
        tensors.try_for_each(|(_, (file, entry))| self.files[*file].read_ahead(entry))
    }

    /// Whether two tensors have one shape and open with the same bytes, as two names for one parameter do. It needs
    /// no download.
    pub fn open_alike(&self, a: &str, b: &str) -> Result<bool> {
        let (Some((file_a, a)), Some((file_b, b))) = (self.tensors.get(a), self.tensors.get(b)) else {
            return Ok(false);
        };
        Ok(a.shape == b.shape && self.files[*file_a].leading_bytes(a)? == self.files[*file_b].leading_bytes(b)?)
    }

    fn are_equal(&self, a: &str, b: &str) -> Result<bool> {
        const STEP: usize = 1 << 20;
        if !self.open_alike(a, b)? {
            return Ok(false);
        }
        let length = self.tensors[a].1.bytes().min(self.tensors[b].1.bytes());
        let [first, second] = [self.bytes(a, Share::WHOLE)?, self.bytes(b, Share::WHOLE)?];
        for offset in (0..length).step_by(STEP) {
            let part = |bytes: &Bytes| {
                let mut part = vec![0; STEP.min(length - offset)];
                bytes.read(offset, &mut part).map(|()| part).map_err(|error| self.fault(error))
            };
            if part(&first)? != part(&second)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Fails if a file has been written to since its header was read.
    pub fn check_unchanged(&self) -> Result<()> {
        self.files.iter().try_for_each(WeightFile::check_unchanged)
    }

    /// Where the files lie, once they have been fetched.
    pub fn paths(&self) -> Result<Vec<PathBuf>> {
        self.files.iter().map(|file| Ok(file.open()?.path.clone())).collect()
    }

    /// A hash of every byte, which it downloads.
    pub fn hash(&self, seed: u64) -> Result<u64> {
        let mut hash = self.adapter_config_text()?.map_or(seed, |text| xxh3_64_with_seed(text.as_bytes(), seed));
        for file in &self.files {
            let file = file.open()?;
            let content = hash::of_file(&file.file, &file.path);
            let content = content.map_err(|error| Error::checkpoint(file.path.display(), error))?;
            hash = xxh3_64_with_seed(&content.to_le_bytes(), hash);
        }
        self.check_unchanged()?;
        Ok(hash)
    }
}

/// Whether a tensor lies in one of these modules, near the top of the model.
fn is_within(tensor: &str, modules: &[&str]) -> bool {
    tensor.split('.').take(3).any(|module| modules.contains(&module))
}

/// A tensor's name as transformers has it today.
fn current_name(name: &str) -> String {
    /// Those of `torch.compile` and activation checkpointing, which may wrap each layer, and TensorFlow's for a norm.
    const RENAMED: [(&str, &str); 4] = [
        ("_orig_mod.", ""),
        ("_checkpoint_wrapped_module.", ""),
        ("LayerNorm.gamma", "LayerNorm.weight"),
        ("LayerNorm.beta", "LayerNorm.bias"),
    ];
    const DDP_WRAPPER: &str = "module.";
    let name = RENAMED.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new));
    name.trim_start_matches(DDP_WRAPPER).to_owned()
}

fn file_names(repo: &Repo, named_file: Option<&str>, is_wanted: impl Fn(&str) -> bool) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let Some(name) = named_file.or_else(|| WEIGHT_FILES.into_iter().find(|name| repo.has(name))) else {
        let cause = "there are no weights here: no model.safetensors, pytorch_model.bin or index of shards";
        return Err(Error::checkpoint(repo.name(), cause));
    };
    if !name.ends_with(".index.json") {
        return Ok([name.into()].into());
    }
    let index: Index = serde_json::from_str(&repo.read(name)?).map_err(|error| Error::file(repo, name, error))?;
    Ok(index.weight_map.into_iter().filter(|(tensor, _)| is_wanted(tensor)).map(|(_, file)| file).collect())
}

fn has_weights(repo: &Arc<Repo>) -> Result<bool> {
    let has_other_file = WEIGHT_FILES.iter().any(|&name| name != PICKLE_FILE && repo.has(name));
    Ok(has_other_file || (repo.has(PICKLE_FILE) && !pickle_is_value_head(repo)?))
}

/// Beside an adapter, TRL saves nothing but a value head under the name of a model's weights.
fn pickle_is_value_head(repo: &Arc<Repo>) -> Result<bool> {
    // A pickle's names cannot be read without downloading all of it.
    let is_large = repo.listed_size(PICKLE_FILE).is_some_and(|bytes| bytes > MAX_VALUE_HEAD_BYTES);
    if !repo.has(PICKLE_FILE) || is_large {
        return Ok(false);
    }
    let (_, entries) = WeightFile::read_header(repo.clone(), PICKLE_FILE.into())?;
    Ok(entries.iter().all(|(name, _)| name.starts_with("v_head.")))
}
