//! Jinja as transformers runs it: Jinja2's sandbox, with Python's values. This crate is no public API.
//!
//! minijinja parses the source. `compile` turns its tree into one in which each variable is a slot and each filter a
//! function, and `render` walks that. A [`Value`] borrows its text, so a message is copied only to the output.

mod arguments;
mod budget;
mod builtins;
mod compile;
mod error;
pub mod operators;
mod program;
mod render;
mod tree;
mod value;

pub use arguments::Arguments;
pub use budget::{Budget, MAX_STEPS};
pub use builtins::{Filter, Function, is_global, is_space};
pub use error::{Cause, Error, Result};
pub use program::{Expression, GenerationBlocks, Observer, Section, Template};
pub use value::{Dict, Number, Value};
