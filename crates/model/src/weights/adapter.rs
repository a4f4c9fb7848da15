//! A PEFT adapter's tensors. Whole ones take the place of the base's, and low-rank ones are added as those are read.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use tokenmill_hub::Repo;
use tokenmill_kernels::{Float, StoredRows};

use super::adapter_config::{AdapterConfig, CONFIG_FILE};
use super::file::WeightFile;
use super::{LM_HEAD, WeightSource, is_within};
use crate::spec::{LinearSpec, RowSlice};
use crate::{Error, Result};

pub(super) const WEIGHT_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// What PEFT adds to a name.
const WRAPPER: &str = "base_model.model.";
const WRAPPER_PARTS: [&str; 3] = ["base_layer", "modules_to_save", "default"];

pub(super) struct Adapter {
    pub repo: Arc<Repo>,
    config: AdapterConfig,
    /// Its index among the source's.
    file: usize,
    /// By the name of the weight that they change.
    updates: BTreeMap<String, Update>,
}

/// The low-rank tensors of one module. They are among the source's, but not among its names.
struct Update {
    /// As PEFT names it.
    module: String,
    /// The full names of `lora_A` and its like, by those last parts.
    tensors: BTreeMap<String, String>,
}

impl WeightSource {
    /// `prefix` is the body's. `tied_embedding` is the tensor that is also the LM head, if one is.
    pub fn add_adapter(
        &mut self,
        repo: Arc<Repo>,
        prefix: &str,
        tied_embedding: Option<&String>,
        other_modules: &[&str],
    ) -> Result<()> {
        let config = AdapterConfig::of(&repo)?;
        let file_name = WEIGHT_FILES.into_iter().find(|file| repo.has(file)).unwrap_or(WEIGHT_FILES[0]);
        let (file, mut entries) = WeightFile::read_header(repo.clone(), file_name.into())?;
        entries.retain(|(name, _)| !is_within(name.trim_start_matches(WRAPPER), other_modules));
        // PEFT may save the untrained module too, beside the copy that takes its place.
        entries.retain(|(name, _)| !name.contains(".original_module."));
        let mut adapter = Adapter { repo, config, file: self.files.len(), updates: BTreeMap::new() };
        self.files.push(file);

        // The table beneath either adapted module is the tied one, so rows that were changed before training reach both.
        if let Some(embedding) = tied_embedding {
            let is_table = |name: &str| {
                let beneath = name.strip_suffix("base_layer.weight").map(|module| format!("{module}weight"));
                beneath.is_some_and(|name| name.ends_with(LM_HEAD) || name.ends_with(&embedding[prefix.len()..]))
            };
            if let Some((_, table)) = entries.iter().find(|(name, _)| is_table(name))
                && self.has_one_table(embedding)?
            {
                self.tensors.retain(|name, _| !name.ends_with(LM_HEAD));
                self.tensors.insert(embedding.clone(), (adapter.file, table.clone()));
            }
        }

        // PEFT adapts a tied pair one at a time, so the head keeps the base's table unless it is adapted itself.
        let adapts_head = entries.iter().any(|(name, _)| name.contains("lm_head."));
        if let Some(embedding) = tied_embedding.and_then(|name| self.tensors.get(name))
            && (adapts_head || !adapter.config.keeps_tying)
            && !self.names().any(|name| name.ends_with(LM_HEAD))
        {
            self.tensors.insert(LM_HEAD.into(), embedding.clone());
        }

        let mut low_rank = Vec::new();
        for (stored_name, entry) in entries {
            let parts = stored_name.trim_start_matches(WRAPPER).split('.').filter(|part| !WRAPPER_PARTS.contains(part));
            let name = Vec::from_iter(parts).join(".");
            let own_name = match name.split_once(".lora_") {
                Some((module, kind)) => {
                    low_rank.push((
                        module.to_owned(),
                        kind.trim_end_matches(".weight").to_owned(),
                        stored_name.clone(),
                    ));
                    stored_name
                }
                None => self.base_name(&name, prefix).unwrap_or(name),
            };
            self.tensors.insert(own_name, (adapter.file, entry));
        }
        for (module, kind, stored_name) in low_rank {
            let lacking = || {
                Error::file(
                    &adapter.repo,
                    file_name,
                    format!("it adapts `{module}`, which {} does not have", self.repo.name()),
                )
            };
            let weight = self.base_name(&format!("{module}.weight"), prefix).ok_or_else(lacking)?;
            adapter
                .updates
                .entry(weight)
                .or_insert(Update { module, tensors: BTreeMap::new() })
                .tensors
                .insert(kind, stored_name);
        }
        self.add_value_head(&adapter.repo)?;
        self.adapter = Some(adapter);
        Ok(())
    }

    /// transformers ties no pair that is stored with different values, whatever the config says.
    fn has_one_table(&self, embedding: &str) -> Result<bool> {
        let head = self.names().find(|name| name.ends_with(LM_HEAD));
        head.map_or(Ok(true), |head| self.are_copies(head, embedding))
    }

    /// transformers may give the body another prefix as it loads it, and renames GPT-NeoX's head. An adapter has the
    /// names of the loaded model.
    fn base_name(&self, name: &str, prefix: &str) -> Option<String> {
        let endings = std::iter::successors(Some(name), |name| Some(name.split_once('.')?.1));
        let candidates =
            [name.to_owned(), format!("language_model.{name}"), name.replace("lm_head", "embed_out")].into_iter();
        candidates.chain(endings.map(|ending| format!("{prefix}{ending}"))).find(|candidate| self.has(candidate))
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

    pub fn is_adapted(&self, weight: &str) -> bool {
        self.adapter.as_ref().is_some_and(|adapter| adapter.updates.contains_key(weight))
    }

    pub(super) fn is_low_rank(&self, name: &str) -> bool {
        name.contains(".lora_") && self.is_replaced(name)
    }

    pub(super) fn adapted_linear(&self, spec: &LinearSpec, base: Rows) -> Result<Rows> {
        let outputs = spec.stored_outputs();
        let Some(factors) = self.factors(&spec.weight_name(), ["A", "B"], [outputs, spec.inputs])? else {
            return Ok(base);
        };
        let Factors { a, b, rank, magnitudes } = factors;
        let lengths = magnitudes.map_or(Lengths::Kept, Lengths::OfRows);
        Ok(Box::new(Adapted {
            base,
            slice: spec.slice,
            width: spec.inputs,
            rank,
            coefficients: b,
            directions: a,
            lengths,
        }))
    }

    /// PEFT takes a table for a linear layer from tokens to states, so its factors are transposed here.
    pub(super) fn adapted_table(&self, name: &str, [rows, width]: [usize; 2], base: Rows) -> Result<Rows> {
        let Some(factors) = self.factors(name, ["embedding_A", "embedding_B"], [width, rows])? else { return Ok(base) };
        let Factors { a, b, rank, magnitudes } = factors;
        let coefficients = transposed(&a, rows);
        let directions = transposed(&b, rank);
        let mut adapted = Adapted { base, slice: None, width, rank, coefficients, directions, lengths: Lengths::Kept };
        if let Some(magnitudes) = magnitudes {
            let mut squares = vec![0.0; width];
            let mut values = vec![0.0; width];
            for row in 0..rows {
                adapted.read_f32(row..row + 1, &mut values).map_err(tokenmill_kernels::Error::from)?;
                squares.iter_mut().zip(&values).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
            }
            let factors = magnitudes.iter().zip(squares).map(|(magnitude, squares)| magnitude / squares.sqrt() as f32);
            adapted.lengths = Lengths::ColumnFactors(factors.collect());
        }
        Ok(Box::new(adapted))
    }

    fn factors(&self, weight: &str, [a, b]: [&str; 2], [outputs, inputs]: [usize; 2]) -> Result<Option<Factors>> {
        let Some(adapter) = &self.adapter else { return Ok(None) };
        let Some(Update { module, tensors }) = adapter.updates.get(weight) else { return Ok(None) };
        let magnitude = adapter.config.is_dora.then_some("magnitude_vector");
        if !tensors.keys().map(String::as_str).eq([a, b].into_iter().chain(magnitude)) {
            let found = Vec::from_iter(tensors.keys().map(|kind| format!("`lora_{kind}`"))).join(", ");
            return Err(self.files[adapter.file]
                .fault(format!("`{module}` has {found}, which is not what {CONFIG_FILE} implies")));
        }
        let rank = self.shape(&tensors[a]).and_then(<[_]>::first).map_or(1, |&rank| rank.max(1));
        let scale = adapter.config.scale(module, rank);
        Ok(Some(Factors {
            a: self.values(&tensors[a], &[rank, inputs])?,
            b: self.values(&tensors[b], &[outputs, rank])?.iter().map(|value| scale * value).collect(),
            rank,
            magnitudes: magnitude.map(|kind| self.values(&tensors[kind], &[outputs])).transpose()?,
        }))
    }
}

pub(super) type Rows = Box<dyn StoredRows + Send>;

/// The update is `b · a`, with the adapter's scale in `b`.
struct Factors {
    a: Vec<f32>,
    b: Vec<f32>,
    rank: usize,
    /// DoRA's.
    magnitudes: Option<Vec<f32>>,
}

fn transposed(matrix: &[f32], width: usize) -> Vec<f32> {
    (0..width).flat_map(|column| matrix[column..].iter().step_by(width).copied()).collect()
}

/// Each row is the base's, plus a combination of `rank` directions.
struct Adapted {
    base: Rows,
    slice: Option<RowSlice>,
    width: usize,
    rank: usize,
    coefficients: Vec<f32>,
    directions: Vec<f32>,
    lengths: Lengths,
}

enum Lengths {
    Kept,
    /// Each row is scaled to its length here.
    OfRows(Vec<f32>),
    ColumnFactors(Vec<f32>),
}

impl StoredRows for Adapted {
    fn float(&self) -> Float {
        Float::F32
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        let mut values = vec![0.0; rows.len() * self.width];
        self.base.read_f32(rows.clone(), &mut values)?;
        for (row, values) in rows.zip(values.chunks_mut(self.width)) {
            let row = self.slice.map_or(row, |slice| slice.stored_row(row));
            for (coefficient, direction) in
                self.coefficients[row * self.rank..].iter().zip(self.directions.chunks(self.width))
            {
                values.iter_mut().zip(direction).for_each(|(value, step)| *value += coefficient * step);
            }
            match &self.lengths {
                Lengths::Kept => {}
                Lengths::OfRows(lengths) => {
                    let length = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
                    values.iter_mut().for_each(|value| *value *= lengths[row] / length as f32);
                }
                Lengths::ColumnFactors(factors) => {
                    values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor)
                }
            }
        }
        bytes.copy_from_slice(bytemuck::cast_slice(&values));
        Ok(())
    }
}
