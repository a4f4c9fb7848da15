#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Hub(#[from] tokenmill_hub::Error),
    /// The call is wrong, whatever the data.
    #[error("{0}")]
    Usage(String),
    #[error("{file}: {cause}")]
    File { file: String, cause: String },
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn file(file: impl ToString, cause: impl ToString) -> Self {
        Self::File { file: file.to_string(), cause: cause.to_string() }
    }
}
