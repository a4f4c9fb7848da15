//! What a job runs in, apart from its own options. Nothing here changes a result.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tokenmill_data::Memory;
use tokenmill_hub::{Hub, Kind, Repo};
use tokenmill_model::{Checkpoint, Engine};
use tokenmill_text::Tokenizer;

use crate::{Error, Result};

#[derive(Clone, Default)]
pub struct Context {
    pub hub: Hub,
    /// By default, one for each core.
    pub threads: Option<NonZeroUsize>,
    /// Set it, and the job saves its work and ends with [`Error::Interrupted`].
    pub stop: Arc<AtomicBool>,
    pub on_progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
    /// Rows to read in place of the options' `data`, which then only names them.
    pub rows: Option<Memory>,
    /// Contexts that share this load a model once between them.
    pub loaded: Arc<Loaded>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub stage: &'static str,
    /// From 0 to 1.
    pub share: f64,
    /// What this run has done in this stage.
    pub rows: u64,
    pub tokens: u64,
}

/// The model that was last used.
#[derive(Default)]
pub struct Loaded {
    pub(crate) repo: Memo<Repo>,
    pub(crate) tokenizer: Memo<Tokenizer>,
    pub(crate) checkpoint: Memo<Checkpoint>,
    pub(crate) engine: Memo<Mutex<Engine>>,
}

/// The last value that was loaded, and what it was loaded from.
pub(crate) struct Memo<T>(Mutex<Option<(String, Arc<T>)>>);

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T> Memo<T> {
    pub fn get(&self, key: impl std::fmt::Debug, load: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let (key, mut last) = (format!("{key:?}"), self.0.lock().expect("no load has panicked"));
        // The old value goes first, since two models may not fit.
        let kept = last.take().filter(|(other, _)| *other == key);
        let entry = kept.map_or_else(|| load().map(|value| (key, Arc::new(value))), Ok)?;
        Ok(last.insert(entry).1.clone())
    }
}

impl Context {
    pub fn threads(&self) -> usize {
        self.threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get)
    }

    /// The threads that a model runs on.
    pub(crate) fn pool(&self) -> Result<rayon::ThreadPool> {
        rayon::ThreadPoolBuilder::new()
            .num_threads(self.threads())
            .build()
            .map_err(|error| Error::Failed(error.to_string()))
    }

    pub(crate) fn check_stop(&self) -> Result<()> {
        if self.stop.load(Ordering::Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }

    pub(crate) fn report(&self, progress: Progress) {
        self.on_progress.iter().for_each(|report| report(progress));
    }

    pub(crate) fn model_repo(&self, name: &str, revision: Option<&str>) -> Result<Arc<Repo>> {
        self.loaded.repo.get((name, revision), || Ok(self.hub.open(Kind::Model, name, revision)?))
    }
}
