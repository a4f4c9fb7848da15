//! What Ctrl-C and SIGTERM do.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::FAILED;

/// Most jobs have stopped by then. One that waits for a download or for standard input has not.
const PATIENCE: Duration = Duration::from_secs(1);

/// The first signal sets `stop`. A second one does not wait for the work to be saved.
pub(crate) fn stop_on_signal(stop: Arc<AtomicBool>) {
    _ = ctrlc::set_handler(move || {
        let is_second = stop.swap(true, Ordering::Relaxed);
        if is_second {
            std::process::exit(FAILED.into());
        }
        std::thread::spawn(|| {
            std::thread::sleep(PATIENCE);
            _ = writeln!(std::io::stderr(), "stopping after this step. Press Ctrl-C again to stop now");
        });
    });
}
