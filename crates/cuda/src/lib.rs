//! [`tokenmill_kernels::Backend`] on NVIDIA GPUs.
//!
//! The driver, cuBLASLt and NVRTC are loaded when a card is asked for, and the kernels are compiled for that card then.
//! So a build needs no toolkit, and a machine with no GPU never touches this crate.
#![allow(unsafe_code)]

mod backend;
mod blas;
mod card;
mod driver;
mod libraries;
mod program;
mod weights;

pub use card::Card;
