//! The operations that models are made of, and their CPU implementation. This crate is no public API.
//!
//! [`Device`] is the whole border between a model and the hardware. [`Kernel::device`] opens the CPU's.
//!
//! Every sum has one fixed order that depends on a row's own values and positions alone. That is why a result is the
//! same to the bit whatever the threads, the batch or the prefixes shared.
#![allow(unsafe_code)]

mod activation;
pub mod check;
mod clock;
mod cpu;
mod device;
mod error;
mod isa;
mod kernel;
mod narrow;
mod pool;
mod routing;
mod shapes;
#[cfg(test)]
mod tests;
mod trie;
mod walk;
mod weights;

pub use activation::Activation;
pub use clock::Clock;
pub use cpu::Cpu;
pub use device::{
    Attention, BatchLimits, DeltaInputs, Device, HeadSteps, Input, Logits, Pick, RelativeScores, Router, ScoreTerms,
};
pub use error::{Error, Result};
pub use kernel::Kernel;
pub use narrow::{Narrow, power_of_two};
pub use pool::{Pool, Pooled};
pub use routing::{RouterScores, Routing};
pub use shapes::{DeltaShape, HeadsShape, MatrixLayout, MatrixShape, NormShape, Precision, RoutesShape, TensorShape};
pub use trie::{Nodes, Path, Trie, common_prefix, token_order};
pub use walk::{Segment, Walk};
pub use weights::{DeltaRule, Float, Linear, NarrowRows, Norm, StoredRows, Table, Weights};
