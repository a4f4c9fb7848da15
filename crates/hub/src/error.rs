use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}: there is no such folder, and that is not a Hub id (owner/name)")]
    NoFolder(String),
    #[error("{repo} has no {file}")]
    NoFile { repo: String, file: String },
    #[error("{0}: there is no such file or folder, and the Hub has no such repository or revision")]
    NotFound(String),
    #[error(
        "{0} is gated, private or misspelt. If it is gated, accept its terms at https://huggingface.co/{0}, \
         then set HF_TOKEN or run `hf auth login`"
    )]
    Denied(String),
    #[error("{0} is not in the cache, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set. Unset it, or name a folder")]
    Offline(String),
    #[error("{what} is not in the cache, and the Hub cannot be reached ({cause}). Check the network, or name a folder")]
    Unreachable { what: String, cause: String },
    #[error(
        "{repo}: the Hub cannot be reached or HF_HUB_OFFLINE is set, and nothing shows that the cache has all its \
         files. If it has, name their folder: {}", snapshot.display()
    )]
    NoListing { repo: String, snapshot: PathBuf },
    #[error("{what}: {source}")]
    Hub { what: String, source: Box<dyn std::error::Error + Send + Sync> },
    #[error("{}: this is a Git LFS pointer, not the file itself. Run `git lfs pull`", .0.display())]
    LfsPointer(PathBuf),
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: std::io::Error },
}

impl Error {
    /// For `map_err`: an I/O error at `path`.
    pub(crate) fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |source| Self::Io { path: path.into(), source }
    }
}
