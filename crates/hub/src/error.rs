use std::path::PathBuf;

use hf_hub::HFError;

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
    #[error("{0} is not in the cache, and HF_HUB_OFFLINE is set. Unset it, or name a folder")]
    Offline(String),
    #[error("{what} is not in the cache, and the Hub cannot be reached ({cause}). Check the network, or name a folder")]
    Unreachable { what: String, cause: String },
    #[error("{what}: {source}")]
    Hub { what: String, source: Box<HFError> },
    #[error("{}: this is a Git LFS pointer, not the file itself. Run `git lfs pull`", .0.display())]
    LfsPointer(PathBuf),
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: std::io::Error },
}

impl Error {
    /// `repo` is the repository's path on the Hub's site, and `what` the thing that was asked for.
    pub(crate) fn from_hub(error: HFError, repo: &str, what: &str) -> Self {
        let what = what.to_owned();
        match error {
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => Self::Denied(repo.into()),
            HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } => Self::NotFound(what),
            HFError::Http { context } if context.status.is_server_error() => {
                Self::Unreachable { what, cause: context.status.to_string() }
            }
            HFError::Request { source, .. } => {
                let causes = std::iter::successors(Some(&source as &dyn std::error::Error), |error| error.source());
                Self::Unreachable { what, cause: causes.last().map(ToString::to_string).unwrap_or_default() }
            }
            source => Self::Hub { what, source: Box::new(source) },
        }
    }
}
