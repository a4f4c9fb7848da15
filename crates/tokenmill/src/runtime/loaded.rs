//! Keeping a model loaded from one job to the next, for as long as its files stay the same.

use std::path::Path;
use std::sync::{Arc, Mutex};

use tokenmill_hub::{Hub, Kind, Repo, Version};
use tokenmill_model::{
    AdapterBase, Checkpoint, Engine, ExternalEngine, ExternalModel, ExternalRequest, Placement, adapter_base,
};
use tokenmill_text::Tokenizer;

use crate::{Error, Result};

/// The model that was last used. If its folder has been saved again since, the next job loads it anew.
#[derive(Default)]
pub struct Loaded {
    repo: RepoMemo,
    config_repo: RepoMemo,
    base_repo: RepoMemo,
    tokenizer: TokenizerMemo,
    /// It is kept beside the other, since jobs that add tokens may take turns with those that do not.
    tokenizer_with_added_tokens: TokenizerMemo,
    checkpoint: Memo<Vec<Version>, Checkpoint>,
    engine: Memo<EngineKey, Mutex<Engine>>,
    transformers: Option<Box<dyn ExternalEngine>>,
    external: Memo<(ExternalRequest, Vec<Version>), Box<dyn ExternalModel>>,
    pub(crate) is_for_one_job: bool,
}

/// By name and revision.
type RepoMemo = Memo<(String, Option<String>), Repo>;

/// By its files and the added tokens.
type TokenizerMemo = Memo<(Version, &'static [&'static str]), Tokenizer>;

#[derive(PartialEq)]
struct EngineKey {
    /// The engine holds its checkpoint, so no other can come to have this address.
    checkpoint_address: usize,
    placement: Placement,
    threads: usize,
    /// A forked child does not have its parent's threads.
    process: u32,
}

impl Loaded {
    /// With what runs [`crate::job::EngineChoice::Transformers`].
    #[doc(hidden)]
    pub fn with_transformers(engine: Box<dyn ExternalEngine>) -> Self {
        Self { transformers: Some(engine), ..Self::default() }
    }

    /// Says that no later job will use the model. A short job then holds one layer at a time.
    pub fn for_one_job(self) -> Self {
        Self { is_for_one_job: true, ..self }
    }

    pub(crate) fn external(&self, request: ExternalRequest) -> Result<Arc<Box<dyn ExternalModel>>> {
        let engine = self.transformers.as_ref().ok_or_else(|| {
            Error::Usage("`--engine transformers` needs the Python package, or the command that it installs".into())
        })?;
        let versions = folder_versions(&request.model)?;
        self.external.get((request.clone(), versions), || engine.open(&request).map_err(Error::Failed))
    }

    pub(crate) fn base_repo(&self, hub: &Hub, base: &AdapterBase) -> Result<Arc<Repo>> {
        self.base_repo.open(hub, &base.name, base.revision.as_deref())
    }

    pub(crate) fn repo(&self, hub: &Hub, name: &str, revision: Option<&str>) -> Result<Arc<Repo>> {
        self.repo.open(hub, name, revision)
    }

    pub(crate) fn config_repo(&self, hub: &Hub, name: &str) -> Result<Arc<Repo>> {
        self.config_repo.open(hub, name, None)
    }

    pub(crate) fn tokenizer(&self, repo: &Repo, added_tokens: &'static [&'static str]) -> Result<Arc<Tokenizer>> {
        let memo = if added_tokens.is_empty() { &self.tokenizer } else { &self.tokenizer_with_added_tokens };
        memo.get((repo.model_version(), added_tokens), || Ok(Tokenizer::load(repo, added_tokens)?))
    }

    pub(crate) fn checkpoint(
        &self,
        repo: &Arc<Repo>,
        config_repo: &Repo,
        adapter: Option<&Arc<Repo>>,
    ) -> Result<Arc<Checkpoint>> {
        let mut key = vec![repo.model_version(), config_repo.model_version()];
        key.extend(adapter.map(|adapter| adapter.model_version()));
        self.checkpoint.get(key, || Ok(Checkpoint::open(repo.clone(), config_repo, adapter.cloned())?))
    }

    pub(crate) fn engine(
        &self,
        checkpoint: &Arc<Checkpoint>,
        placement: &Placement,
        threads: usize,
        load: impl FnOnce() -> Result<Engine>,
    ) -> Result<Arc<Mutex<Engine>>> {
        let key = EngineKey {
            checkpoint_address: Arc::as_ptr(checkpoint).addr(),
            placement: placement.clone(),
            threads,
            process: std::process::id(),
        };
        self.engine.get(key, || load().map(Mutex::new))
    }
}

/// Those of a model's folder, and of its base's if it is an adapter. A name on the Hub has none.
fn folder_versions(model: &str) -> Result<Vec<Version>> {
    if !Path::new(model).is_dir() {
        return Ok(Vec::new());
    }
    let repo = Arc::new(Repo::folder(Path::new(model))?);
    let mut versions = vec![repo.model_version()];
    if let Some(base) = adapter_base(&repo)?
        && Path::new(&base.name).is_dir()
    {
        versions.push(Repo::folder(Path::new(&base.name))?.model_version());
    }
    Ok(versions)
}

/// The last value that was loaded, and what it was loaded from.
struct Memo<K, T>(Mutex<Option<(K, Arc<T>)>>);

impl<K, T> Default for Memo<K, T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<K: PartialEq, T> Memo<K, T> {
    fn get(&self, key: K, load: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut last = self.0.lock().expect("no load has panicked");
        if let Some((last_key, value)) = &*last
            && *last_key == key
        {
            return Ok(value.clone());
        }
        // The old value goes first, since two models may not fit.
        *last = None;
        let value = Arc::new(load()?);
        *last = Some((key, value.clone()));
        Ok(value)
    }
}

impl RepoMemo {
    /// A Hub repository stays pinned to its commit. A folder is listed again, for as long as it exists.
    fn open(&self, hub: &Hub, name: &str, revision: Option<&str>) -> Result<Arc<Repo>> {
        if Path::new(name).is_dir() {
            *self.0.lock().expect("no load has panicked") = None;
        }
        self.get((name.into(), revision.map(String::from)), || Ok(hub.open(Kind::Model, name, revision)?))
    }
}
