//! The renames that make a sealed result appear. A run that was killed among them does the rest when it is run again.

use std::fs;
use std::path::{Path, PathBuf};

use tokenmill_data::sink::Piece;

use super::Destination;
use super::sidecars::{DROPPED, META, beside};
use super::state::WorkFolder;
use crate::{Error, Result};

/// Where a folder is put together, and what a replaced result is moved into.
const ASSEMBLY: &str = "assembly";

/// From here on, a staged file that is missing has been moved to its place.
pub(super) fn has_begun(work: &WorkFolder) -> bool {
    work.path.join(ASSEMBLY).exists()
}

/// Whether the result has appeared and has been removed since.
pub(super) fn is_lost(work: &WorkFolder, pieces: &[Piece], result: &Path) -> Result<bool> {
    Ok(!assemble(work, pieces)?.exists() && !result.exists())
}

pub(super) fn publish(destination: &Destination, pieces: &[Piece], result: &Path) -> Result<()> {
    // The old result goes first and the new one comes last, so neither is ever seen with the other's account.
    let Some(whole) = make_way(destination, pieces, result)? else { return Ok(()) };
    let files = destination.work.files();
    for piece in pieces {
        if let Piece::Sibling(name, extension) = piece {
            rename(&files.join(name), &result.with_extension(extension))?;
        }
    }
    for name in [DROPPED, META] {
        rename(&files.join(name), &beside(result, name))?;
    }
    rename(&whole, result)
}

/// Moves the old result away, and returns where the new one waits. That is `None` if it has appeared already.
pub(super) fn make_way(destination: &Destination, pieces: &[Piece], result: &Path) -> Result<Option<PathBuf>> {
    let whole = assemble(&destination.work, pieces)?;
    if !whole.exists() {
        return Ok(None);
    }
    // Something may have come to lie there while the job ran.
    destination.check_free()?;
    let replaced = destination.work.path.join(ASSEMBLY).join("replaced");
    rename(result, &replaced)?;
    if replaced.is_dir() && !replaced.is_symlink() {
        carry_over(&replaced, &whole)?;
    }
    Ok(Some(whole))
}

/// Returns the file or the folder that becomes the result.
fn assemble(work: &WorkFolder, pieces: &[Piece]) -> Result<PathBuf> {
    let assembly = work.path.join(ASSEMBLY);
    let files = work.files();
    let mut whole = assembly.join("folder");
    fs::create_dir_all(&assembly).map_err(Error::io(&assembly))?;
    for piece in pieces {
        match piece {
            Piece::Whole(name) => whole = files.join(name),
            Piece::Member(name, member) if files.join(name).exists() => {
                fs::create_dir_all(&whole).map_err(Error::io(&whole))?;
                rename(&files.join(name), &whole.join(member))?;
            }
            Piece::Member(..) | Piece::Sibling(..) => {}
        }
    }
    Ok(whole)
}

/// What a user has put into a result's folder stays there, as it does under `save_to_disk`.
fn carry_over(old: &Path, new: &Path) -> Result<()> {
    for entry in fs::read_dir(old).map_err(Error::io(old))? {
        let name = entry.map_err(Error::io(old))?.file_name();
        let holds_old_rows = name.to_str().is_some_and(is_file_of_rows);
        if !holds_old_rows && !new.join(&name).exists() {
            rename(&old.join(&name), &new.join(&name))?;
        }
    }
    Ok(())
}

/// A shard, or what `Dataset.map` has cached beside the shards.
fn is_file_of_rows(name: &str) -> bool {
    name.ends_with(".arrow") && (name.starts_with("data-") || name.starts_with("cache-"))
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    if from.exists() || from.is_symlink() { fs::rename(from, to).map_err(Error::io(to)) } else { Ok(()) }
}
