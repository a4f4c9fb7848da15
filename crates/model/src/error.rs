use std::sync::atomic::{AtomicBool, Ordering};

use tokenmill_hub::Repo;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Hub(#[from] tokenmill_hub::Error),
    #[error(transparent)]
    Device(#[from] tokenmill_kernels::Error),
    #[error("config.json of {model}: {cause}")]
    Config { model: String, cause: String },
    #[error("{place}: {cause}")]
    Checkpoint { place: String, cause: String },
    #[error(
        "{model} needs {:.1} GiB for its largest layer in {precision}, and {:.1} GiB of {place} is free. {remedy}",
        *needed as f64 / GIB, *free as f64 / GIB
    )]
    Memory { model: String, precision: String, needed: u64, free: u64, place: String, remedy: &'static str },
    #[error("token {token} is outside the model's {vocabulary} embeddings. Does the tokenizer belong to this model?")]
    Token { token: u32, vocabulary: usize },
    #[error(
        "the {gpu} and the CPU disagree on a trial of this model's layers (by {error:.1e}), so the GPU is not used. \
         {remedy}"
    )]
    Mismatch { gpu: String, error: f64, remedy: &'static str },
    #[error("`{0}` needs `--engine transformers`, which the Python package has")]
    NeedsTransformers(String),
    #[error("`--dtype fp8` needs an NVIDIA GPU of sm_89 (Ada) or later, and the native engine")]
    NeedsFp8Gpu,
    #[error("the threads cannot be started: {0}")]
    Threads(rayon::ThreadPoolBuildError),
    #[error("interrupted")]
    Interrupted,
}

const GIB: f64 = (1u64 << 30) as f64;

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn checkpoint(place: impl ToString, cause: impl ToString) -> Self {
        Self::Checkpoint { place: place.to_string(), cause: cause.to_string() }
    }

    pub(crate) fn file(repo: &Repo, file: &str, cause: impl ToString) -> Self {
        Self::checkpoint(format!("{file} of {}", repo.name()), cause)
    }
}

pub(crate) fn check_stop(stop: &AtomicBool) -> Result<()> {
    if stop.load(Ordering::Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
}
