//! Rows in and rows out: sources, selection, layouts and sinks.
//!
//! A [`Dataset`] yields [`Row`]s, a [`Reader`] turns each into a [`Record`], and a [`sink::Sink`] writes results.

mod dataset;
mod error;
mod layout;
mod options;
mod record;
mod row;
mod selection;
pub mod sink;
mod source;

pub use dataset::Dataset;
pub use error::{Error, Fault, Place, Result, quoted};
pub use layout::{Layout, Reader, Rejection};
pub use options::{InputOptions, assignment};
pub use record::{ASSISTANT, Chat, Message, Record, SYSTEM, USER};
pub use row::{Fields, Row, as_number, column, column_key, digest};
pub use selection::{Selection, Shard, Split};
pub use source::{Memory, Rows, Source};
