use std::path::Path;

use tokenmill_data as data;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Data(#[from] data::Error),
    #[error(transparent)]
    Hub(#[from] tokenmill_hub::Error),
    #[error(transparent)]
    Text(#[from] tokenmill_text::Error),
    #[error(transparent)]
    Model(tokenmill_model::Error),
    /// The call is wrong, whatever the data.
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Failed(String),
    #[error("interrupted")]
    Interrupted,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<tokenmill_model::Error> for Error {
    fn from(error: tokenmill_model::Error) -> Self {
        if matches!(error, tokenmill_model::Error::Interrupted) { Self::Interrupted } else { Self::Model(error) }
    }
}

impl Error {
    pub fn is_usage(&self) -> bool {
        matches!(self, Self::Usage(_) | Self::Data(data::Error::Usage(_)) | Self::Text(tokenmill_text::Error::Usage(_)))
    }

    /// Whether the same command would fail in the same way, so that its work is not worth keeping.
    pub(crate) fn is_lasting(&self) -> bool {
        self.is_usage() || matches!(self, Self::Data(data::Error::Row { .. } | data::Error::Output(_)))
    }

    /// For `map_err`: an I/O error at `path`.
    pub(crate) fn io<E: Into<std::io::Error>>(path: &Path) -> impl Fn(E) -> Self {
        move |error| data::Error::io(path)(error).into()
    }

    pub(crate) fn at(path: &Path, cause: impl std::fmt::Display) -> Self {
        Self::Failed(format!("{}: {cause}", path.display()))
    }
}
