//! Errors for damaged tables. The readers of Parquet and Arrow panic on some damage, which is caught here.

use std::cell::Cell;
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use super::Reading;
use crate::{Error, Result};

thread_local! {
    static IS_DECODING: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn damaged(reading: &Reading, format: &str, cause: impl Display) -> Error {
    Error::input(&reading.file, format!("the {format} file is truncated or damaged ({cause})"))
}

/// Calls the format's reader. One that has failed must not be called again.
pub(super) fn decode<T, E: Display>(reading: &Reading, format: &str, read: impl FnOnce() -> Result<T, E>) -> Result<T> {
    keep_caught_panics_quiet();
    IS_DECODING.set(true);
    let ended = panic::catch_unwind(AssertUnwindSafe(read));
    IS_DECODING.set(false);
    match ended {
        Ok(result) => result.map_err(|cause| damaged(reading, format, cause)),
        Err(_) => Err(damaged(reading, format, "its parts contradict each other")),
    }
}

fn keep_caught_panics_quiet() {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_DECODING.get() {
                report(panic);
            }
        }));
    });
}
