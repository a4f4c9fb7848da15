//! The operations that a decoder is made of, and their CPU implementation.
//!
//! [`Backend`] is the whole border between a model and a device. [`Kernel::backend`] opens the CPU's.
//!
//! Every sum has one fixed order that depends on a row's own values and positions alone. That is why a result is the
//! same to the bit whatever the threads, the batch or the prefixes shared.
#![allow(unsafe_code)]

mod backend;
mod cpu;
mod isa;
mod kernel;
mod weights;

pub use backend::{
    Activation, Attention, Backend, Branch, Error, Geometry, HeadSteps, MatrixId, Norm, NormId, Path, Precision,
    Projected, Result, Trie,
};
pub use kernel::Kernel;
pub use weights::{Float, Linear, Rows, Weights};
