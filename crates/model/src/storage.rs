//! Weight files: their headers, and reading a tensor's bytes without mapping the file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;
use serde::Deserialize;
use tokenmill_hub::{Repo, refuse_lfs_pointer};
use tokenmill_kernels::{Float, Rows};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Error, Result};

/// The safetensors format's own limit.
const MAX_HEADER: u64 = 100_000_000;

/// A tensor as its file's header describes it.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub file: String,
    pub shape: Vec<usize>,
    pub dtype: String,
    /// Where its bytes lie in a safetensors file.
    bytes: Option<Range<u64>>,
}

impl Entry {
    pub fn float(&self) -> Option<Float> {
        [("BF16", Float::Bf16), ("F16", Float::F16), ("F32", Float::F32)]
            .into_iter()
            .find_map(|(name, float)| (self.dtype == name).then_some(float))
    }
}

/// The weight files of a checkpoint: safetensors where it has them, else PyTorch's pickles.
pub(crate) fn weight_files(repo: &Repo) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    for single in ["model.safetensors", "pytorch_model.bin"] {
        let index = format!("{single}.index.json");
        if repo.has(single) {
            return Ok(vec![single.into()]);
        }
        if let Some(text) = repo.read_optional(&index)? {
            let index: Index = serde_json::from_str(&text).map_err(|error| fault(repo, &index, error))?;
            let files: std::collections::BTreeSet<_> = index.weight_map.into_values().collect();
            return Ok(files.into_iter().collect());
        }
    }
    let cause = match repo.has("adapter_config.json") {
        true => "this is a PEFT adapter. Merge it into its base model first",
        false => "there are no weights here: no model.safetensors, pytorch_model.bin or index of shards",
    };
    Err(Error::checkpoint(repo.name(), cause))
}

fn fault(repo: &Repo, file: &str, cause: impl ToString) -> Error {
    Error::checkpoint(format!("{file} of {}", repo.name()), cause)
}

/// The tensors in one file. A safetensors file that is not yet downloaded stays so.
pub(crate) fn read_header(repo: &Repo, file: &str) -> Result<Vec<(String, Entry)>> {
    if !repo.has(file) {
        return Err(tokenmill_hub::Error::NoFile { repo: repo.name().into(), file: file.into() }.into());
    }
    let head = repo.read_range(file, 0..32)?;
    refuse_lfs_pointer(&Path::new(repo.name()).join(file), &head)?;
    let entry = |shape, dtype: &dyn std::fmt::Debug, bytes| Entry {
        file: file.into(),
        shape,
        dtype: format!("{dtype:?}"),
        bytes,
    };
    if !file.ends_with(".safetensors") {
        let pickle = anamnesis::parse_pth(repo.fetch(file)?).map_err(|error| fault(repo, file, error))?;
        return Ok(pickle
            .tensor_info()
            .into_iter()
            .map(|info| (info.name, entry(info.shape, &info.dtype, None)))
            .collect());
    }

    let length = head.first_chunk().map(|&length| u64::from_le_bytes(length)).filter(|&length| length <= MAX_HEADER);
    let start = 8 + length.ok_or_else(|| fault(repo, file, "this is not a safetensors file"))?;
    let header: safetensors::tensor::Metadata = serde_json::from_slice(&repo.read_range(file, 8..start)?)
        .map_err(|error| fault(repo, file, format!("its header is damaged: {error}")))?;
    let end = start + header.data_len() as u64;
    if repo.is_local(file) && repo.read_range(file, end - 1..end)?.is_empty() {
        return Err(fault(repo, file, format!("the file is cut short: its header promises {end} bytes")));
    }
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let bytes = start + info.data_offsets.0 as u64..start + info.data_offsets.1 as u64;
        (name, entry(info.shape.clone(), &info.dtype, Some(bytes)))
    });
    Ok(tensors.collect())
}

/// A hash of every byte of a file, read on all threads.
pub(crate) fn hash_file(path: &Path) -> io::Result<u64> {
    const CHUNK: u64 = 1 << 19;
    let file = File::open(path)?;
    let length = file.metadata()?.len();
    let hash_chunk = |buffer: &mut Vec<u8>, index: u64| {
        let buffer = &mut buffer[..CHUNK.min(length - index * CHUNK) as usize];
        file.read_exact_at(buffer, index * CHUNK).map(|()| xxh3_64_with_seed(buffer, index))
    };
    let hashes = (0..length.div_ceil(CHUNK)).into_par_iter().map_init(|| vec![0; CHUNK as usize], hash_chunk);
    hashes.try_reduce(|| 0, |a, b| Ok(a.wrapping_add(b)))
}

enum Source {
    File { file: File, start: u64 },
    Memory(Vec<u8>),
}

/// An open tensor, seen as a matrix whose rows are its first dimension.
#[derive(Clone)]
pub(crate) struct Tensor {
    source: Arc<Source>,
    float: Float,
    rows: usize,
    columns: usize,
    /// Rows come in runs of `run`, one run in every `stride` stored rows, from stored row `first` on.
    run: usize,
    stride: usize,
    first: usize,
}

impl Tensor {
    pub fn open(repo: &Repo, name: &str, entry: &Entry) -> Result<Self> {
        let fail = |cause: &dyn ToString| fault(repo, &entry.file, format!("`{name}`: {}", cause.to_string()));
        let float = entry.float().ok_or_else(|| fail(&format!("it is {}, not bf16, f16 or f32", entry.dtype)))?;
        let path = repo.fetch(&entry.file)?;
        let source = match &entry.bytes {
            Some(bytes) => Source::File { file: File::open(&path).map_err(|error| fail(&error))?, start: bytes.start },
            // The pickle is mapped anew for each tensor, so that its pages never all count against the process.
            None => {
                let pickle = anamnesis::parse_pth(&path).map_err(|error| fail(&error))?;
                let tensor =
                    pickle.tensors().map_err(|error| fail(&error))?.into_iter().find(|tensor| tensor.name == name);
                Source::Memory(tensor.ok_or_else(|| fail(&"the file has changed"))?.data.into_owned())
            }
        };
        let (rows, columns) = (entry.shape.first().copied().unwrap_or(1), entry.shape.iter().skip(1).product());
        Ok(Self { source: Arc::new(source), float, rows, columns, run: rows, stride: rows, first: 0 })
    }

    /// Part `part` of `parts` whose rows take turns in runs of `run`.
    pub fn interleaved(&self, part: usize, parts: usize, run: usize) -> Self {
        Self { rows: self.rows / parts, run, stride: parts * run, first: part * run, ..self.clone() }
    }

    pub fn to_f32(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.rows * self.columns];
        self.read_f32(0..self.rows, &mut values).map_err(tokenmill_kernels::Error::from)?;
        Ok(values)
    }
}

impl Rows for Tensor {
    fn rows(&self) -> usize {
        self.rows
    }

    fn columns(&self) -> usize {
        self.columns
    }

    fn float(&self) -> Float {
        self.float
    }

    fn read(&self, mut rows: Range<usize>, mut bytes: &mut [u8]) -> io::Result<()> {
        let row_bytes = self.columns * self.float.bytes();
        while !rows.is_empty() {
            let count = rows.len().min(self.run - rows.start % self.run);
            let offset = (self.first + rows.start / self.run * self.stride + rows.start % self.run) * row_bytes;
            let part = bytes.split_off_mut(..count * row_bytes).expect("the buffer fits the rows");
            match &*self.source {
                Source::File { file, start } => file.read_exact_at(part, start + offset as u64)?,
                Source::Memory(stored) => part.copy_from_slice(&stored[offset..][..part.len()]),
            }
            rows.start += count;
        }
        Ok(())
    }
}
