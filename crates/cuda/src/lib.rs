//! [`tokenmill_kernels::Device`] on NVIDIA GPUs. This crate is no public API.
//!
//! The driver, cuBLASLt and NVRTC are loaded when a GPU is asked for, and the kernels are compiled for that GPU then.
//! So a build needs no toolkit, and a machine with no GPU never touches this crate.
#![allow(unsafe_code)]

mod attention;
mod blas;
mod compiler;
mod delta_rule;
mod device;
mod driver;
mod events;
mod experts;
mod gpu;
mod hopper;
mod libraries;
mod memory;
mod nodes;
mod products;
mod program;
mod read_outs;
mod tables;
mod tasks;
mod transfers;
mod weights;

pub use device::Cuda;
pub use gpu::{Arithmetic, Gpu, Sizes};
