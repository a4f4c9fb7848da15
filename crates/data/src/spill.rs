//! Entries set aside in a nameless file, so that memory holds only where each ends. A kill leaves nothing behind.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use crate::{Error, Result};

pub struct SpillWriter {
    file: BufWriter<File>,
    folder: PathBuf,
    ends: Vec<u64>,
}

/// Any thread can read any entry.
pub struct Spill {
    file: File,
    folder: PathBuf,
    ends: Vec<u64>,
}

impl SpillWriter {
    pub fn new(folder: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).map_err(Error::io(folder))?;
        Ok(Self { file: BufWriter::with_capacity(1 << 18, file), folder: folder.into(), ends: Vec::new() })
    }

    /// Returns the entry's number, counted from 0.
    pub fn push(&mut self, entry: &[u8]) -> Result<usize> {
        self.file.write_all(entry).map_err(Error::io(&self.folder))?;
        self.ends.push(self.ends.last().unwrap_or(&0) + entry.len() as u64);
        Ok(self.ends.len() - 1)
    }

    pub fn finish(self) -> Result<Spill> {
        let Self { file, folder, ends } = self;
        Ok(Spill { file: file.into_inner().map_err(Error::io(&folder))?, folder, ends })
    }
}

impl Spill {
    pub fn bytes(&self, number: usize) -> usize {
        (self.ends[number] - self.start(number)) as usize
    }

    fn start(&self, number: usize) -> u64 {
        number.checked_sub(1).map_or(0, |before| self.ends[before])
    }

    pub fn read<T: bytemuck::Pod>(&self, number: usize) -> Result<Vec<T>> {
        let mut entry = vec![T::zeroed(); self.bytes(number) / size_of::<T>()];
        tokenmill_os::read_exact_at(&self.file, bytemuck::cast_slice_mut(&mut entry), self.start(number))
            .map_err(Error::io(&self.folder))?;
        Ok(entry)
    }
}
