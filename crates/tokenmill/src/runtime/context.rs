//! What a job runs in, apart from its own options. Nothing here changes a result.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokenmill_data::Memory;
use tokenmill_hub::{Hub, Kind, Repo};
use tokenmill_model::{Checkpoint, adapter_base, has_adapter};

use super::Loaded;
use crate::{Error, Result};

/// Idle threads search each other's queues for work. With hundreds on a core, that search takes nearly all of its time.
const MOST_THREADS_PER_CORE: usize = 32;

const TOKENIZER_FILES: [&str; 4] = ["tokenizer.json", "tokenizer_config.json", "vocab.txt", "chat_template.jinja"];
const MODEL_FILE_ENDINGS: [&str; 6] =
    ["config.json", "tokenizer.json", "vocab.txt", ".safetensors", "model.bin", ".index.json"];

#[derive(Clone, Default)]
pub struct Context {
    pub hub: Hub,
    /// By default, one for each core. No more than 32 for each core are started.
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

impl Context {
    pub fn threads(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        self.threads.map_or(cores, |threads| threads.get().min(MOST_THREADS_PER_CORE * cores))
    }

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
        if let Some(report) = &self.on_progress {
            report(progress);
        }
    }

    pub(crate) fn model_repo(&self, name: &str, revision: Option<&str>) -> Result<Arc<Repo>> {
        refuse_unfinished_run(self.loaded.repo(&self.hub, name, revision)?)
    }

    pub(crate) fn tokenizer_repo(&self, name: &str) -> Result<Arc<Repo>> {
        refuse_unfinished_run(self.hub.open(Kind::Model, name, None)?.into())
    }

    /// The model's own repository, or its base's where it is an adapter with no part of a tokenizer.
    pub(crate) fn repo_of_models_tokenizer(&self, name: &str, revision: Option<&str>) -> Result<Arc<Repo>> {
        let repo = self.model_repo(name, revision)?;
        if TOKENIZER_FILES.iter().any(|file| repo.has(file)) { Ok(repo) } else { self.weights_repo(repo) }
    }

    fn weights_repo(&self, repo: Arc<Repo>) -> Result<Arc<Repo>> {
        let Some(base) = adapter_base(&repo)? else { return Ok(repo) };
        let not_found = |error| Error::Failed(format!("the base model of the adapter {}: {error}", repo.name()));
        self.loaded.base_repo(&self.hub, &base).map_err(not_found)
    }

    /// `config` names another place for `config.json`.
    pub(crate) fn checkpoint(
        &self,
        name: &str,
        revision: Option<&str>,
        config: Option<&str>,
    ) -> Result<Arc<Checkpoint>> {
        let repo = self.model_repo(name, revision)?;
        let weights_repo = self.weights_repo(repo.clone())?;
        let config_repo = match config {
            Some(name) => self.loaded.config_repo(&self.hub, name)?,
            None if repo.has("config.json") => repo.clone(),
            None => weights_repo.clone(),
        };
        self.loaded.checkpoint(&weights_repo, &config_repo, has_adapter(&repo).then_some(&repo))
    }
}

/// A trainer's `output_dir` in which no final model was saved.
fn refuse_unfinished_run(repo: Arc<Repo>) -> Result<Arc<Repo>> {
    let is_of_a_model =
        |file: &String| !file.contains('/') && MODEL_FILE_ENDINGS.iter().any(|ending| file.ends_with(ending));
    let folders = repo.files().iter().filter_map(|file| Some(file.split_once('/')?.0));
    let steps = folders.filter_map(|folder| folder.strip_prefix("checkpoint-")?.parse::<u64>().ok());
    match steps.max() {
        Some(last) if !repo.files().iter().any(is_of_a_model) => Err(Error::Failed(format!(
            "{} holds no model itself, but a trainer's checkpoints. Name one of them: the last is checkpoint-{last}",
            repo.name()
        ))),
        _ => Ok(repo),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_number_of_threads_far_beyond_the_cores_is_lowered() {
        let started = |threads| Context { threads: NonZeroUsize::new(threads), ..Context::default() }.threads();
        assert_eq!(started(3), 3);
        assert_eq!(started(usize::MAX), 32 * Context::default().threads());
    }
}
