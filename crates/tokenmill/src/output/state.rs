//! The work folder, `OUT.partial`, and the state in it from which a job resumes.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use chrono::{Local, NaiveDateTime};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokenmill_data::Unread;
use tokenmill_data::sink::{Marks, Piece};
use tokenmill_os::file_status;
use tokenmill_text::pack::Sequences;
use xxhash_rust::xxh3::xxh3_64;

use super::Plan;
use crate::account::Tally;
use crate::options::Settings;
use crate::{Error, Result, Summary};

const VERSION: u64 = 1;
const STATE: &str = "checkpoint";
const LOCK: &str = "lock";

/// Held by one run at a time, and removed with its holder unless it is worth keeping.
pub(super) struct WorkFolder {
    pub path: PathBuf,
    pub is_worth_keeping: bool,
    _lock: File,
}

impl WorkFolder {
    pub fn lock(path: PathBuf) -> Result<Self> {
        let lock_path = path.join(LOCK);
        if fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_some()) && !lock_path.exists() {
            return Err(Error::at(
                &path,
                "tokenmill needs this folder for its unfinished work, but it holds other files. Move it, or change `--out`",
            ));
        }
        fs::create_dir_all(&path).map_err(Error::io(&path))?;
        let lock = File::create(&lock_path).map_err(Error::io(&lock_path))?;
        // A run that has just ended may have removed the file that we opened.
        let is_current = || match (fs::metadata(&lock_path), lock.metadata()) {
            (Ok(at_path), Ok(opened)) => file_status(&at_path).identity == file_status(&opened).identity,
            _ => false,
        };
        match lock.try_lock() {
            Ok(()) if is_current() => Ok(Self { is_worth_keeping: path.join(STATE).exists(), path, _lock: lock }),
            Ok(()) | Err(TryLockError::WouldBlock) => Err(Error::at(&path, "another run is writing this result")),
            Err(TryLockError::Error(error)) => Err(Error::io(&lock_path)(error)),
        }
    }

    pub fn files(&self) -> PathBuf {
        self.path.join("files")
    }

    /// Forgets all work. The state goes first and the lock stays, so a kill on the way leaves nothing that misleads.
    pub fn clear(&mut self) -> Result<()> {
        self.is_worth_keeping = false;
        remove(&self.path.join(STATE))?;
        let entries = fs::read_dir(&self.path).map_err(Error::io(&self.path))?.flatten();
        entries.filter(|entry| entry.file_name() != LOCK).try_for_each(|entry| remove(&entry.path()))
    }
}

impl Drop for WorkFolder {
    fn drop(&mut self) {
        if !self.is_worth_keeping {
            _ = self.clear().and_then(|()| remove(&self.path));
        }
    }
}

fn remove(path: &Path) -> Result<()> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    removed.or_else(|error| if path.exists() { Err(Error::io(path)(error)) } else { Ok(()) })
}

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    version: u64,
    pub settings: Settings,
    pub started: NaiveDateTime,
    /// Those of the Hub's dataset and model, whose branches may move on before the job is resumed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_commit: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model_commit: Option<String>,
    pub tally: Tally,
    /// The columns that the tally's digests leave out.
    #[serde(default, skip_serializing_if = "Unread::is_empty")]
    pub unread: Unread,
    pub marks: Marks,
    pub carry: Sequences,
    /// Set once every file is complete.
    pub ready: Option<(Vec<Piece>, Summary)>,
}

pub(super) enum Found {
    Nothing,
    Damaged,
    State(Box<State>),
}

impl State {
    pub fn new(settings: Settings, plan: &Plan) -> Self {
        Self {
            version: VERSION,
            settings,
            input_commit: plan.lone_input_commit().cloned(),
            model_commit: plan.model_commit.clone(),
            unread: plan.unread_columns.clone(),
            started: Local::now().naive_local(),
            tally: Tally::default(),
            marks: Marks::new(),
            carry: Sequences::default(),
            ready: None,
        }
    }

    /// The flags that would give `plan` the commits that this work was begun with.
    pub fn flags_for_own_commits(&self, plan: &Plan) -> Vec<String> {
        let commits = [
            ("--revision", &self.input_commit, plan.lone_input_commit()),
            ("--model-revision", &self.model_commit, plan.model_commit.as_ref()),
        ];
        let mut flags = Vec::new();
        for (flag, ours, theirs) in commits {
            if let (Some(ours), Some(theirs)) = (ours, theirs)
                && ours != theirs
            {
                flags.push(format!("{flag} {ours}"));
            }
        }
        flags
    }

    pub fn load(work: &WorkFolder) -> Result<Found> {
        let path = work.path.join(STATE);
        if !path.exists() {
            return Ok(Found::Nothing);
        }
        let bytes = fs::read(&path).map_err(Error::io(&path))?;
        let Some(json) = unseal(&bytes) else { return Ok(Found::Damaged) };
        if json["version"].as_u64() > Some(VERSION) {
            return Err(Error::at(&work.path, "a newer version of tokenmill began this work"));
        }
        Ok(serde_json::from_value(json).map_or(Found::Damaged, Found::State))
    }

    /// A line with a hash, then JSON. It replaces the old state in one step.
    pub fn save(&self, work: &WorkFolder) -> Result<()> {
        let json = json!(self).to_string();
        let next = work.path.join("next");
        let write = || {
            let mut file = File::create(&next)?;
            file.write_all((seal(json.as_bytes()) + &json).as_bytes())?;
            file.sync_data()?;
            fs::rename(&next, work.path.join(STATE))
        };
        write().map_err(Error::io(&next))
    }
}

/// `None` unless the first line is the hash of the rest.
fn unseal(bytes: &[u8]) -> Option<Value> {
    let (hash_line, json) = bytes.split_at_checked(17)?;
    if hash_line == seal(json).as_bytes() { serde_json::from_slice(json).ok() } else { None }
}

fn seal(json: &[u8]) -> String {
    format!("{:016x}\n", xxh3_64(json))
}
