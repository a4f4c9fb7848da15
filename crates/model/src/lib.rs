//! Checkpoints, and the one forward pass that runs them all. This crate is no public API.
//!
//! A family turns `config.json` into a [`ModelSpec`]. A job opens a [`Checkpoint`], loads it as an [`Engine`], and runs
//! batches of [`Sequence`]s, each of which says what to [`Read`] from its hidden states.

mod batch;
mod checkpoint;
mod comparison;
mod config;
mod embedding;
mod engine;
mod error;
mod external;
mod families;
mod forward;
mod heads;
mod layers;
mod memory;
mod modules;
mod parts;
mod placement;
mod profile;
mod read_outs;
mod rope;
mod sequence;
mod spec;
#[cfg(test)]
mod tests;
mod unused;
mod weights;

pub use batch::Batch;
pub use checkpoint::{Checkpoint, encoder_length};
pub use engine::{Demand, Engine};
pub use error::{Error, Result};
pub use external::{ExternalEngine, ExternalModel, ExternalRequest, ModelFacts};
pub use forward::Pending;
pub use heads::{Mixture, MixtureOutput, RewardHead, RewardKind, Stack};
pub use modules::Module;
pub use parts::{PartLimits, computed_nodes};
pub use placement::{DeviceChoice, Dtype, Placement, has_gpu};
pub use profile::{Cost, Profile, Work};
pub use read_outs::Readings;
pub use sequence::{Read, Sequence};
pub use spec::ModelSpec;
pub use tokenmill_kernels::{Kernel, Precision, common_prefix};
pub use unused::{Head, check_unused_tensors};
pub use weights::{AdapterBase, adapter_base, has_adapter};
