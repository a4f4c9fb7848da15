//! `tokenmill._native`. Python spells a job as a command line, so both have one parser and the same messages.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use arrow_array::RecordBatch;
use arrow_pyarrow::PyArrowType;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use serde_json::json;
use tokenmill::{Command, Context, Finished, Loaded, Memory};
use tokenmill_cli::Bar;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

pyo3::import_exception!(tokenmill._errors, Error);
pyo3::import_exception!(tokenmill._errors, UsageError);

fn exception(error: tokenmill::Error) -> PyErr {
    if error.is_usage() { UsageError::new_err(error.to_string()) } else { Error::new_err(error.to_string()) }
}

#[derive(FromPyObject)]
enum Rows {
    JsonLines(PyBackedBytes),
    Table(PyArrowType<Vec<RecordBatch>>),
}

/// Keeps the last model loaded between runs.
#[pyclass(frozen)]
#[derive(Default)]
struct Session(Arc<Loaded>);

impl Drop for Session {
    /// Freeing a GPU's memory makes that card the thread's current one, which PyTorch on this thread would then use.
    fn drop(&mut self) {
        let loaded = std::mem::take(&mut self.0);
        _ = std::thread::spawn(|| drop(loaded)).join();
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Returns the result's batches, and JSON with its summary, text and dropped rows.
    fn run(
        &self,
        py: Python<'_>,
        words: Vec<OsString>,
        rows: Option<Rows>,
        threads: Option<NonZeroUsize>,
        progress: bool,
    ) -> PyResult<(PyArrowType<Vec<RecordBatch>>, String)> {
        let command = Command::from_words(words).map_err(exception)?;
        let rows = rows.map(|rows| match rows {
            Rows::JsonLines(bytes) => Memory::JsonLines(bytes[..].into()),
            Rows::Table(batches) => Memory::Table(batches.0),
        });
        let mut context = Context { threads, rows, loaded: self.0.clone(), ..Context::default() };
        let _bar = progress.then(|| Bar::attach(&mut context));
        let Finished { summary, text, batches, dropped, .. } = interruptible(py, command, context)?;
        let text =
            text.map(|text| anstream::adapter::strip_str(&text).to_string()).unwrap_or_else(|| summary.to_string());
        Ok((PyArrowType(batches), json!({"summary": summary, "text": text, "dropped": dropped}).to_string()))
    }
}

/// Runs the job on a thread of its own, since only this one can hear Python's signals.
fn interruptible(py: Python<'_>, command: Command, context: Context) -> PyResult<Finished> {
    let (stop, (running, ended)) = (context.stop.clone(), mpsc::channel::<()>());
    let job = std::thread::spawn(move || {
        let _running = running;
        command.run(&context)
    });
    let (ended, mut signalled) = (Mutex::new(ended), Ok(()));
    let wait = || ended.lock().expect("only this thread waits").recv_timeout(SIGNAL_INTERVAL);
    while py.detach(wait) == Err(mpsc::RecvTimeoutError::Timeout) {
        if let Err(signal) = py.check_signals() {
            // A second signal does not wait for the work to be saved.
            if stop.swap(true, Ordering::Relaxed) {
                return Err(signal);
            }
            signalled = Err(signal);
        }
    }
    let finished = py.detach(|| job.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    signalled.and(finished.map_err(exception))
}

/// The `tokenmill` command.
#[pyfunction]
fn main(py: Python<'_>, words: Vec<OsString>) -> u8 {
    py.detach(|| tokenmill_cli::main(words))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Session, main};
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
