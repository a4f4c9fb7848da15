//! One file of weights. Its header is read once, and it is opened once.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use tokenmill_hub::{Repo, Stamp, refuse_lfs_pointer};
use tokenmill_kernels::Float;

use super::Share;
use super::pickle::Pickle;
use super::tensor::Bytes;
use crate::{Error, Result};

/// The safetensors format's own limit.
const MAX_HEADER: u64 = 100_000_000;
const LEADING_BYTES: usize = 256;

/// A tensor as its file's header describes it.
#[derive(Clone)]
pub(super) struct Entry {
    pub shape: Vec<usize>,
    pub dtype: String,
    place: Place,
}

#[derive(Clone)]
enum Place {
    /// A range of a safetensors file.
    Bytes(Range<u64>),
    /// An index among a pickle's tensors.
    Pickled(Arc<Pickle>, usize),
}

impl Entry {
    pub fn bytes(&self) -> usize {
        match &self.place {
            Place::Bytes(range) => (range.end - range.start) as usize,
            Place::Pickled(pickle, index) => pickle.tensors()[*index].data.len(),
        }
    }

    pub fn float(&self) -> Option<Float> {
        match self.dtype.as_str() {
            "BF16" => Some(Float::Bf16),
            "F16" => Some(Float::F16),
            "F32" => Some(Float::F32),
            _ => None,
        }
    }
}

pub(super) struct WeightFile {
    repo: Arc<Repo>,
    name: String,
    opened: OnceLock<OpenFile>,
}

pub(super) struct OpenFile {
    pub file: Arc<File>,
    pub path: PathBuf,
}

impl WeightFile {
    pub fn read_header(repo: Arc<Repo>, name: String) -> Result<(Self, Vec<(String, Entry)>)> {
        if !repo.has(&name) {
            return Err(tokenmill_hub::Error::NoFile { repo: repo.name().into(), file: name }.into());
        }
        let start = repo.read_range(&name, 0..32)?;
        refuse_lfs_pointer(&Path::new(repo.name()).join(&name), &start)?;
        let file = Self { repo, name, opened: OnceLock::new() };
        let entries = if file.name.ends_with(".safetensors") {
            file.safetensors_entries(&start)?
        } else {
            file.pickle_entries()?
        };
        Ok((file, entries))
    }

    fn safetensors_entries(&self, start: &[u8]) -> Result<Vec<(String, Entry)>> {
        let Self { repo, name, .. } = self;
        let length = start.first_chunk().map(|&length| u64::from_le_bytes(length));
        let Some(length @ ..=MAX_HEADER) = length else { return Err(self.fault("this is not a safetensors file")) };
        let data_start = 8 + length;
        let header: safetensors::tensor::Metadata = serde_json::from_slice(&repo.read_range(name, 8..data_start)?)
            .map_err(|error| self.fault(format!("its header is damaged: {error}")))?;
        let end = data_start + header.data_len() as u64;
        if repo.is_local(name) && repo.read_range(name, end - 1..end)?.is_empty() {
            return Err(self.fault(format!("the file is cut short: its header promises {end} bytes")));
        }
        let mut entries = Vec::new();
        for (name, info) in header.tensors() {
            let (first, end) = info.data_offsets;
            let place = Place::Bytes(data_start + first as u64..data_start + end as u64);
            entries.push((name, Entry { shape: info.shape.clone(), dtype: format!("{:?}", info.dtype), place }));
        }
        Ok(entries)
    }

    fn pickle_entries(&self) -> Result<Vec<(String, Entry)>> {
        let pickle = Arc::new(Pickle::parse(&self.open()?.path).map_err(|error| self.fault(error))?);
        let mut entries = Vec::new();
        for (index, tensor) in pickle.tensors().iter().enumerate() {
            let place = Place::Pickled(pickle.clone(), index);
            let entry = Entry { shape: tensor.shape.clone(), dtype: format!("{:?}", tensor.dtype), place };
            entries.push((tensor.name.clone(), entry));
        }
        Ok(entries)
    }

    /// Fetches it if need be. It then stays open, so another file that takes its name is never mixed in.
    pub fn open(&self) -> Result<&OpenFile> {
        if self.opened.get().is_none() {
            let path = self.repo.fetch(&self.name)?;
            let file = File::open(&path).map_err(|error| self.fault(error))?;
            self.opened.get_or_init(|| OpenFile { file: Arc::new(file), path });
        }
        self.check_unchanged()?;
        Ok(self.opened.get().expect("it has just been opened"))
    }

    pub fn check_unchanged(&self) -> Result<()> {
        // A file of a Hub commit has no stamp, and never changes.
        let (Some(opened), Some(listed)) = (self.opened.get(), self.repo.stamp(&self.name)) else { return Ok(()) };
        let metadata = opened.file.metadata().map_err(|error| self.fault(error))?;
        if Stamp::of(&metadata).is_written_since(listed) {
            return Err(self.fault("it changed while the job ran. Run the job again when the file is fully saved"));
        }
        Ok(())
    }

    pub fn bytes(&self, entry: &Entry, share: Share) -> Result<Bytes> {
        let opened = self.open()?;
        let size = entry.bytes() / share.count;
        let start = share.index * size;
        Ok(match &entry.place {
            Place::Bytes(range) => Bytes::File { file: opened.file.clone(), start: range.start + start as u64 },
            Place::Pickled(pickle, index) => Bytes::Memory(pickle.copy(*index, start..start + size)),
        })
    }

    /// Brings a tensor into the page cache.
    pub fn read_ahead(&self, entry: &Entry) -> Result<()> {
        const STEP: usize = 1 << 18;
        let Place::Bytes(range) = &entry.place else { return Ok(()) };
        // Its ends tell less, since they share pages with its neighbours.
        if tokenmill_os::is_cached(&self.open()?.file, range.start.midpoint(range.end)) {
            return Ok(());
        }
        let bytes = self.bytes(entry, Share::WHOLE)?;
        let mut buffer = vec![0; STEP.min(entry.bytes())];
        for offset in (0..entry.bytes()).step_by(STEP) {
            bytes.read(offset, &mut buffer[..STEP.min(entry.bytes() - offset)]).map_err(|error| self.fault(error))?;
        }
        Ok(())
    }

    pub fn leading_bytes(&self, entry: &Entry) -> Result<Vec<u8>> {
        match &entry.place {
            Place::Bytes(range) => {
                Ok(self.repo.read_range(&self.name, range.start..range.end.min(range.start + LEADING_BYTES as u64))?)
            }
            Place::Pickled(pickle, index) => {
                self.check_unchanged()?;
                Ok(pickle.tensors()[*index].data.iter().copied().take(LEADING_BYTES).collect())
            }
        }
    }

    pub fn fault(&self, cause: impl ToString) -> Error {
        Error::file(&self.repo, &self.name, cause)
    }
}
