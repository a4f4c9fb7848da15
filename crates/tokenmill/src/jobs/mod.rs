//! The jobs. Each is a struct of its options, with a `run` method.

mod convert;
mod encoding;
mod inspect;
mod merge;
mod model;
mod modules;
pub(crate) mod pack;
mod preview;
mod select;
mod tokenize;

pub use convert::Convert;
pub(crate) use encoding::Encoding;
pub use inspect::Inspect;
pub use merge::Merge;
pub use model::{Embed, EngineOptions, Layers, Logprobs, ModelJob, Score, Similarity};
pub use modules::{Listing, Modules};
pub use pack::{Pack, Strategy};
pub use preview::Preview;
pub use select::{Amount, Choice, Select};
pub use tokenize::Tokenize;
