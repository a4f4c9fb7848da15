//! `tokenmill._native`: the jobs, built from Python's keywords, and the entry point of the wheel's command.

mod caller;
mod errors;
mod jobs;
mod keywords;
mod transformers;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_pyarrow::PyArrowType;
use caller::Caller;
use errors::exception;
use keywords::Keywords;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyDict;
use serde_json::json;
use tokenmill::{Context, Finished, Loaded, Memory, ProgressBar};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(FromPyObject)]
enum RowsInMemory {
    JsonLines(PyBackedBytes),
    Table(PyArrowType<Vec<RecordBatch>>),
}

/// Keeps the last model loaded between runs.
#[pyclass(frozen)]
struct Session {
    loaded: Arc<Loaded>,
    caller: Arc<Caller>,
}

impl Drop for Session {
    /// Freeing a GPU's memory makes that card the thread's current one, which PyTorch on this thread would then use.
    fn drop(&mut self) {
        let loaded = std::mem::take(&mut self.loaded);
        _ = std::thread::spawn(|| drop(loaded)).join();
    }
}

#[pymethods]
impl Session {
    #[new]
    #[pyo3(signature = (model=None))]
    fn new(model: Option<Py<PyAny>>) -> Self {
        let caller = Arc::<Caller>::default();
        Self { loaded: transformers::loaded(model, caller.clone()).into(), caller }
    }

    #[staticmethod]
    fn for_one_job() -> Self {
        let caller = Arc::<Caller>::default();
        Self { loaded: transformers::loaded(None, caller.clone()).for_one_job().into(), caller }
    }

    /// Returns the result, and after it the held-out part of a mix.
    #[expect(clippy::too_many_arguments)]
    fn run(
        &self,
        command: &str,
        data: Vec<String>,
        keywords: Bound<'_, PyDict>,
        rows: Option<RowsInMemory>,
        threads: Option<NonZeroUsize>,
        progress: bool,
        show_progress: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Vec<Handed>> {
        let py = keywords.py();
        let job = jobs::build(command, data, Keywords::new(keywords))?;
        let rows = rows.map(|rows| match rows {
            RowsInMemory::JsonLines(bytes) => Memory::JsonLines(bytes[..].into()),
            RowsInMemory::Table(batches) => Memory::Table(batches.0),
        });
        let mut context = Context { threads, rows, loaded: self.loaded.clone(), ..Context::default() };
        let bar = progress.then(|| ProgressBar::attach(&mut context));
        let show = || match (&bar, &show_progress) {
            (Some(bar), Some(show)) => show.call1((bar.take_line(),)).map(drop),
            _ => Ok(()),
        };
        let stop = context.stop.clone();
        let mut finished = self.caller.run(py, move || job.run(&context), stop, show)?.map_err(exception)?;
        let validation = finished.validation.take().map(|validation| *validation);
        Ok([finished].into_iter().chain(validation).map(hand_over).collect())
    }
}

/// A result's batches, and JSON with its summary, text, dropped rows and metadata.
type Handed = (PyArrowType<Vec<RecordBatch>>, String);

fn hand_over(Finished { summary, text, batches, dropped, meta, .. }: Finished) -> Handed {
    let text = text.map(|text| anstream::adapter::strip_str(&text).to_string());
    let told = json!({"summary": summary, "summary_text": summary.to_string(), "text": text, "dropped": dropped, "meta": meta});
    (PyArrowType(batches), told.to_string())
}

/// Each of a command's flags, with its help.
#[pyfunction]
fn flags(command: &str) -> Vec<(String, String)> {
    tokenmill_cli::describe_flags(command)
}

/// The `tokenmill` command.
#[pyfunction]
fn main(py: Python<'_>, words: Vec<OsString>) -> PyResult<u8> {
    let caller = Arc::<Caller>::default();
    let loaded = transformers::loaded(None, caller.clone());
    // The command handles signals itself.
    caller.run(py, || tokenmill_cli::main(words, loaded), Arc::default(), || Ok(()))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Session, flags, main};
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
