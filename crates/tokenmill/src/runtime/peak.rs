//! The processor's limit, which a job's [`crate::Summary::profile`] can be held against.

use serde::Serialize;
use tokenmill_model::{Kernel, Precision};

use super::Context;
use crate::Result;

/// Floating-point operations a second on all threads, with no memory traffic.
#[derive(Clone, Debug, Serialize)]
pub struct Peak {
    pub kernel: &'static str,
    pub threads: usize,
    pub f32: f64,
    pub bf16: f64,
}

impl Peak {
    pub fn measure(context: &Context) -> Result<Self> {
        let kernel = Kernel::chosen(Precision::Bf16).map_err(tokenmill_model::Error::from)?;
        let pool = context.pool()?;
        let [f32, bf16] = [Precision::F32, Precision::Bf16].map(|precision| pool.install(|| kernel.peak(precision)));
        Ok(Self { kernel: kernel.name(), threads: context.threads(), f32, bf16 })
    }
}
