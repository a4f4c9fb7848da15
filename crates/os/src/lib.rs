//! What differs between Unix and Windows. This crate is no public API.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

use std::fs::File;
use std::path::PathBuf;

pub use system::{file_status, read_exact_at, symlink};

/// In seconds and nanoseconds since 1970.
pub type Time = (i64, i64);

pub struct FileStatus {
    pub modified: Time,
    /// On Unix, no program can set it back. Windows has no such time, and repeats `modified`.
    pub status_changed: Time,
    /// Tells a file from another that has taken its path.
    pub identity: u64,
}

/// Advises Linux to free the page cache's copy of what a file has on the disk. Other systems are told nothing.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub fn release_cache(file: &File) {
    #[cfg(target_os = "linux")]
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).ok();
}

/// Whether Linux can give a file's byte without waiting for the disk. Where that is not known, it is false.
#[cfg(target_os = "linux")]
pub fn is_cached(file: &File, offset: u64) -> bool {
    use rustix::io::{ReadWriteFlags, preadv2};
    preadv2(file, &mut [std::io::IoSliceMut::new(&mut [0])], offset, ReadWriteFlags::NOWAIT) == Ok(1)
}

#[cfg(not(target_os = "linux"))]
pub fn is_cached(_file: &File, _offset: u64) -> bool {
    false
}

/// Where tokenmill keeps what it can work out again.
pub fn cache_folder() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let cache = named.or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    Some(cache.join("tokenmill"))
}
