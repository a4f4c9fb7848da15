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
mod profile;
mod rope;
mod storage;

pub use batch::{Read, Sequence, common_prefix, count_nodes};
pub use checkpoint::Checkpoint;
pub use config::Config;
pub use decoder::Readings;
pub use engine::{Device, Dtype, Engine, Placement, has_gpu};
pub use error::{Error, Result};
pub use heads::{Dense, Mixed, Mixture, RewardHead};
pub use modules::{Module, Role};
pub use profile::{Cost, Profile, Work};
pub use tokenmill_kernels::{Kernel, Precision};
