//! From records to tokens: chat templates, tokenizing, labels, truncation and packing. This crate is no public API.
//!
//! An [`Encoder`] renders a record as [`Text`]s, and turns each into [`Tokens`].

mod answers;
mod encoder;
mod error;
mod inlined_results;
mod omissions;
mod options;
pub mod pack;
mod search;
mod template;
mod templated;
mod tokenizer;
mod tokens;
mod writer;

pub use encoder::{Encoder, Text};
pub use error::{Error, Result};
pub use options::{Bos, LabelOptions, Overflow, TextOptions, TextSettings, TrainOn};
pub use template::{Expression, MISSING_VALUE_WORDS, PROMPTER_TOKENS, Purpose, Template};
pub use tokenizer::{Frame, Offsets, Settings, Tokenizer};
pub use tokens::{IGNORE, OVER_THE_LIMIT, Tokens};
