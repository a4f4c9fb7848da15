//! A folder of files that only grow, and that can be cut back to an earlier moment.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;

use tokenmill_os::release_cache;
use xxhash_rust::xxh3::Xxh3;

use crate::{Error, Result};

/// Each file's length and hash.
pub type Marks = BTreeMap<String, (u64, u64)>;

/// Each time a file has grown by this much it is synced in the background, so a commit has little to wait for.
const WRITE_BACK_BYTES: u64 = 4 << 20;

pub struct Staging {
    folder: PathBuf,
    files: BTreeMap<String, Appender>,
}

impl Staging {
    /// Cuts the folder back to `marks`, or returns `None` if a file no longer matches its mark.
    pub fn restore(folder: &Path, marks: &Marks) -> Result<Option<Self>> {
        fs::create_dir_all(folder).map_err(Error::io(folder))?;
        for entry in fs::read_dir(folder).map_err(Error::io(folder))? {
            let entry = entry.map_err(Error::io(folder))?;
            if !marks.contains_key(&*entry.file_name().to_string_lossy()) {
                fs::remove_file(entry.path()).map_err(Error::io(&entry.path()))?;
            }
        }
        let mut staging = Self { folder: folder.into(), files: BTreeMap::new() };
        for (name, &(length, hash)) in marks {
            let path = staging.path(name);
            let appender = staging.file(name);
            let mut state = appender.state();
            let Ok(file) = File::options().read(true).write(true).open(&path) else { return Ok(None) };
            state.length = io::copy(&mut (&file).take(length), &mut state.hash).map_err(Error::io(&path))?;
            if (state.length, state.hash.digest()) != (length, hash) {
                return Ok(None);
            }
            file.set_len(length).map_err(Error::io(&path))?;
        }
        Ok(Some(staging))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn file(&mut self, name: &str) -> Appender {
        let path = self.path(name);
        let new = || {
            let state = State {
                writer: None,
                length: 0,
                hash: Xxh3::new(),
                written_back: 0,
                write_back: None,
                stays_cached: true,
            };
            Appender { path: path.into(), state: Arc::new(Mutex::new(state)) }
        };
        self.files.entry(name.into()).or_insert_with(new).clone()
    }

    /// One that is published as it is, so the job never reads it. It leaves the page cache as it reaches the disk. Its
    /// pages then serve its next writes, and do not push out the input or a model's weights.
    pub(super) fn final_file(&mut self, name: &str) -> Appender {
        let file = self.file(name);
        file.state().stays_cached = false;
        file
    }

    /// The files whose names start with `prefix`, sorted.
    pub fn names(&self, prefix: &str) -> Vec<String> {
        self.files.keys().filter(|name| name.starts_with(prefix)).cloned().collect()
    }

    /// Opens a file to read what has been appended so far.
    pub fn read(&mut self, name: &str) -> Result<File> {
        let mut file = self.file(name);
        file.append(&[])?;
        file.flush().and_then(|()| File::open(&file.path)).map_err(Error::io(&file.path))
    }

    /// Puts everything on the disk, and returns the marks that [`Staging::restore`] comes back to.
    pub fn commit(&mut self) -> Result<Marks> {
        let mark = |(name, file): (&String, &Appender)| {
            let mut state = file.state();
            if state.length == 0 {
                state.writer(&file.path).map_err(Error::io(&file.path))?;
            }
            state.close().map_err(Error::io(&file.path))?;
            Ok((name.clone(), (state.length, state.hash.digest())))
        };
        self.files.iter().map(mark).collect()
    }
}

/// A handle on one staged file.
#[derive(Clone)]
pub struct Appender {
    pub(super) path: Arc<Path>,
    state: Arc<Mutex<State>>,
}

struct State {
    /// Open from a write until the next commit, since a long job stages more files than a process may hold open.
    writer: Option<BufWriter<File>>,
    length: u64,
    hash: Xxh3,
    written_back: u64,
    write_back: Option<JoinHandle<io::Result<()>>>,
    stays_cached: bool,
}

impl State {
    fn writer(&mut self, path: &Path) -> io::Result<&mut BufWriter<File>> {
        let writer = match self.writer.take() {
            Some(writer) => writer,
            None => BufWriter::with_capacity(1 << 16, File::options().create(true).append(true).open(path)?),
        };
        Ok(self.writer.insert(writer))
    }

    fn await_write_back(&mut self) -> io::Result<()> {
        self.write_back.take().map_or(Ok(()), |thread| thread.join().expect("a sync does not panic"))
    }

    fn close(&mut self) -> io::Result<()> {
        self.await_write_back()?;
        self.writer.take().map_or(Ok(()), |writer| writer.into_inner()?.sync_data())
    }
}

impl Appender {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no writer has panicked")
    }

    pub fn length(&self) -> u64 {
        self.state().length
    }

    pub(super) fn hash(&self) -> u64 {
        self.state().hash.digest()
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.write(bytes).map(drop).map_err(Error::io(&self.path))
    }

    /// For `map_err`: a library's failure to write this file.
    pub(super) fn failure<E: std::error::Error>(&self) -> impl Fn(E) -> Error + use<E> {
        let path = self.path.clone();
        move |error| Error::Io { path: path.to_path_buf(), source: io::Error::other(error.to_string()) }
    }
}

impl Write for Appender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut state = self.state();
        state.writer(&self.path)?.write_all(bytes)?;
        state.hash.update(bytes);
        state.length += bytes.len() as u64;
        if state.length - state.written_back > WRITE_BACK_BYTES
            && state.write_back.as_ref().is_none_or(JoinHandle::is_finished)
        {
            state.await_write_back()?;
            let file = state.writer(&self.path)?.get_ref().try_clone()?;
            let stays_cached = state.stays_cached;
            state.written_back = state.length;
            state.write_back = Some(std::thread::spawn(move || {
                file.sync_data()?;
                if !stays_cached {
                    release_cache(&file);
                }
                Ok(())
            }));
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.state().writer.as_mut().map_or(Ok(()), Write::flush)
    }
}
