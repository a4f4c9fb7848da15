//! Claiming a result's name, and deciding what becomes of earlier work on it.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use bytesize::ByteSize;
use tokenmill_data::sink::{Format, Marks, Piece, Staging, Table};
use tokenmill_data::{Shard, SpillWriter};
use tokenmill_record::quoted;

use super::plan::Plan;
use super::publish;
use super::sidecars::{DROPPED, META, beside};
use super::state::{Found, State, WorkFolder};
use crate::account::wording::counted;
use crate::input::Input;
use crate::options::{OutputOptions, Settings};
use crate::{Context, Error, Result};

/// How the note of a resumed run opens.
pub(crate) const RESUMED_NOTE: &str = "resumed after";

pub(crate) struct Destination {
    /// `None` for a result that is handed back in memory.
    pub path: Option<PathBuf>,
    pub format: Format,
    overwrite: bool,
    pub(super) threads: usize,
    pub(super) work: WorkFolder,
    earlier: Found,
    pub(super) claimed: Instant,
}

/// What an earlier run has left, as this one finds it.
enum Earlier {
    Nothing,
    Damaged,
    /// With the names of the settings that differ.
    Changed(Vec<String>),
    Sound(Box<State>, Staging),
}

impl Destination {
    /// It comes first in a job, so that a wrong name is refused before any other work.
    pub fn claim(options: &OutputOptions, shard: Option<Shard>, context: &Context) -> Result<Self> {
        let claimed = Instant::now();
        let threads = context.threads();
        let overwrite = options.overwrite;
        let Some(out) = &options.out else {
            let work = WorkFolder::lock(tempfile::tempdir().map_err(Error::io(&std::env::temp_dir()))?.keep())?;
            return Ok(Self {
                path: None,
                format: Format::Memory,
                overwrite,
                threads,
                work,
                earlier: Found::Nothing,
                claimed,
            });
        };
        if out.file_name().is_none() || out.as_os_str() == "-" {
            return Err(Error::Usage(format!("`--out {}`: a result needs a name of its own", out.display())));
        }
        let format = Format::of(out)?;
        let path = shard_path(&out.components().collect::<PathBuf>(), format, shard);
        // This has the longest name, which the file system may refuse.
        let dropped = beside(&path, DROPPED);
        dropped.try_exists().map_err(Error::io(&dropped))?;
        let work = WorkFolder::lock(beside(&path, "partial"))?;
        let earlier = State::load(&work)?;
        let destination = Self { path: Some(path), format, overwrite, threads, work, earlier, claimed };
        if !matches!(&destination.earlier, Found::State(state) if state.ready.is_some()) {
            destination.check_free()?;
        }
        Ok(destination)
    }

    /// Those of unfinished work that is not to be replaced.
    pub fn earlier_settings(&self) -> Option<&Settings> {
        match &self.earlier {
            Found::State(state) if !self.overwrite => Some(&state.settings),
            _ => None,
        }
    }

    /// It lies on the result's disk, which is more likely to have room than the one for temporary files.
    pub fn spill(&self) -> Result<SpillWriter> {
        Ok(SpillWriter::new(&self.work.path)?)
    }

    /// Refuses a result of about this size that the disk has no room for.
    pub fn require_room(&self, bytes: u64) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let free = fs4::available_space(&self.work.path).map_err(Error::io(&self.work.path))?;
        let written = self
            .work
            .files()
            .read_dir()
            .into_iter()
            .flatten()
            .filter_map(|file| Some(file.ok()?.metadata().ok()?.len()));
        if bytes <= free + written.sum::<u64>() {
            return Ok(());
        }
        Err(Error::at(
            path,
            format!("the result will take about {}, and its disk has {} free", ByteSize(bytes), ByteSize(free)),
        ))
    }

    /// What a Megatron result has beside it.
    fn index_path(&self) -> Option<PathBuf> {
        match &self.path {
            Some(path) if self.format == Format::Megatron => Some(path.with_extension("idx")),
            _ => None,
        }
    }

    pub(super) fn check_free(&self) -> Result<()> {
        // Once publishing has begun, an index is our own.
        let index = if publish::has_begun(&self.work) { None } else { self.index_path() };
        let Some(path) = self.path.iter().chain(&index).find(|path| path.exists()) else { return Ok(()) };
        let is_empty_folder = path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        let is_a_result =
            if self.format == Format::Folder { path.join("dataset_info.json").exists() } else { path.is_file() };
        let path = path.display();
        if is_empty_folder || is_a_result && self.overwrite {
            Ok(())
        } else if is_a_result {
            Err(Error::Usage(format!("{path} exists. `--overwrite` replaces it")))
        } else {
            Err(Error::Usage(format!("{path} exists and is not a result of this format, so it is not replaced")))
        }
    }

    /// Fails if the result, or a file beside it, would take the place of one that the job reads.
    pub fn spare_inputs(&self, plan: &Plan) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let mut written =
            [path.clone(), beside(path, META), beside(path, DROPPED)].into_iter().chain(self.index_path());
        written.try_for_each(|written| refuse_inputs(&written, &plan.reads))
    }

    /// Takes up the earlier work, or clears it away. Work that had begun to appear is first published whole.
    pub(super) fn resume(&mut self, plan: &mut Plan, table: &Table, input: Option<&Input>) -> Result<(State, Staging)> {
        self.spare_inputs(plan)?;
        let half_published = self.half_published();
        let remedy = self.way_to_finish(plan);
        let settings = Settings { shard: plan.shard(), ..plan.settings.clone() };
        match self.earlier_work(&settings, table, input)? {
            Earlier::Nothing => {}
            Earlier::Damaged => {
                plan.notes.push("the work of an earlier run was damaged, so the job started afresh".into())
            }
            Earlier::Changed(_) if self.overwrite => {}
            Earlier::Changed(changed) => {
                return Err(Error::Failed(format!(
                    "{} holds unfinished work, and since then these have changed: {}. \
                     {remedy} to finish it, or pass `--overwrite` to start afresh",
                    self.work.path.display(),
                    quoted(changed)
                )));
            }
            Earlier::Sound(state, staging) => {
                plan.notes.push(format!("{RESUMED_NOTE} {}", counted(state.tally.rows_read, "row")));
                if let Some(input) = input {
                    input.set_unread(state.unread.clone());
                    plan.unread_columns = state.unread.clone();
                }
                return Ok((*state, staging));
            }
        }
        self.check_free()?;
        // The user's own files of the replaced folder may lie among that work.
        if let (Some(pieces), Some(path)) = (half_published, &self.path) {
            publish::publish(self, &pieces, path)?;
        }
        self.work.clear()?;
        let mut staging = Staging::restore(&self.work.files(), &Marks::new())?.expect("no marks can fail to match");
        table.stage_schema(&mut staging)?;
        Ok((State::new(settings, plan), staging))
    }

    fn way_to_finish(&self, plan: &Plan) -> String {
        let flags =
            if let Found::State(state) = &self.earlier { state.flags_for_own_commits(plan) } else { Vec::new() };
        if flags.is_empty() {
            "Run the earlier command".into()
        } else {
            format!("Run the earlier command with `{}`", flags.join(" "))
        }
    }

    /// The pieces of a result whose run was killed while it made them appear.
    fn half_published(&self) -> Option<Vec<Piece>> {
        match &self.earlier {
            Found::State(state) if publish::has_begun(&self.work) => Some(state.ready.as_ref()?.0.clone()),
            _ => None,
        }
    }

    fn earlier_work(&mut self, settings: &Settings, table: &Table, input: Option<&Input>) -> Result<Earlier> {
        let state = match std::mem::replace(&mut self.earlier, Found::Nothing) {
            Found::Nothing => return Ok(Earlier::Nothing),
            Found::Damaged => return Ok(Earlier::Damaged),
            Found::State(state) => state,
        };
        let changed = state.settings.differences(settings);
        if !changed.is_empty() {
            return Ok(Earlier::Changed(changed));
        }
        let changed_data = Earlier::Changed(vec!["data".into()]);
        if let Some(input) = input
            && !has_read_the_same_rows(&state, input)?
        {
            return Ok(changed_data);
        }
        let Some(mut staging) = self.restore(&state)? else { return Ok(Earlier::Damaged) };
        Ok(if table.fits_staged_schema(&mut staging)? { Earlier::Sound(state, staging) } else { changed_data })
    }

    fn restore(&self, state: &State) -> Result<Option<Staging>> {
        if let (Some((pieces, _)), Some(path)) = (&state.ready, &self.path)
            && publish::has_begun(&self.work)
        {
            if publish::is_lost(&self.work, pieces, path)? {
                return Ok(None);
            }
            // Some of the staged files have been moved, and no more are written. So an empty folder stands in.
            return Ok(Staging::restore(&self.work.path.join("spare"), &Marks::new())?);
        }
        Ok(Staging::restore(&self.work.files(), &state.marks)?)
    }
}

fn has_read_the_same_rows(state: &State, input: &Input) -> Result<bool> {
    let rows = state.tally.rows_read;
    if rows == 0 {
        return Ok(true);
    }
    let (digest, found) =
        input.digest(Box::new(input.dataset.rows(&state.unread).take(rows as usize)), &state.unread)?;
    Ok(digest == state.tally.digest && found == rows)
}

pub(crate) fn shard_path(path: &Path, format: Format, shard: Option<impl std::fmt::Display>) -> PathBuf {
    let Some(shard) = shard else { return path.into() };
    let is_folder = format == Format::Folder;
    let stem = if is_folder { path.file_name() } else { path.file_stem() };
    let extension = if is_folder { None } else { path.extension() };
    let mut name = OsString::from(stem.unwrap_or_default());
    name.push(format!("-{shard}"));
    path.with_file_name(name).with_added_extension(extension.unwrap_or_default())
}

pub(crate) fn refuse_inputs(result: &Path, inputs: &[PathBuf]) -> Result<()> {
    let Ok(real) = result.canonicalize() else { return Ok(()) };
    let is_replaced = |path: &Path| path.canonicalize().is_ok_and(|path| path.starts_with(&real));
    // A folder's files may be links to another place, as under DVC.
    match inputs.iter().find(|input| is_replaced(input) || input.parent().is_some_and(is_replaced)) {
        Some(input) => Err(Error::Usage(format!("{} is an input, and an input is never replaced", input.display()))),
        None => Ok(()),
    }
}

/// Writes a small file that appears whole or not at all.
pub(crate) fn write_whole(path: &Path, content: &str) -> Result<()> {
    let mut work = WorkFolder::lock(beside(path, "partial"))?;
    work.is_worth_keeping = false;
    let staged = work.files();
    let write = || {
        let mut file = std::fs::File::create(&staged)?;
        file.write_all(content.as_bytes())?;
        file.sync_data()?;
        std::fs::rename(&staged, path)
    };
    write().map_err(Error::io(path))
}
