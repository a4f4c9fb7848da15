//! Checkpoints, and one decoder that every supported architecture is a setting of.
//!
//! A job opens a [`Checkpoint`], loads it as an [`Engine`], and runs batches of [`Sequence`]s, each of which says what
//! to [`Read`] from its states.

mod batch;
mod checkpoint;
mod config;
mod decoder;
mod embedding;
mod engine;
mod error;
mod heads;
mod layer;
mod modules;
mod placement;
mod profile;
mod rope;
mod storage;

pub use batch::{Batch, Read, Sequence, common_prefix, count_nodes};
pub use checkpoint::Checkpoint;
pub use config::Config;
pub use decoder::Readings;
pub use engine::Engine;
pub use error::{Error, Result};
pub use heads::{Dense, Mixed, Mixture, RewardHead};
pub use modules::{Module, Role};
pub use placement::{Device, Dtype, Placement, has_gpu};
pub use profile::{Cost, Profile, Work};
pub use tokenmill_kernels::{Kernel, Precision};
