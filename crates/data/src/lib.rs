//! Rows in and rows out: sources, selection, layouts and sinks. This crate is no public API.
//!
//! A [`Dataset`] yields [`Row`]s, a [`Reader`] turns each into a record, and a [`sink::Sink`] writes results.

mod cell;
mod classes;
mod dataset;
mod error;
mod fields;
mod layout;
mod nested_fields;
mod options;
mod python_json;
mod selection;
pub mod sink;
mod source;
mod spill;

pub use cell::Cell;
pub use dataset::Dataset;
pub use error::{Error, Place, Result};
pub use fields::{Fields, as_number, column, column_key, column_names, csv_value, identity};
pub use layout::{
    ColumnUse, Labelled, Layout, Mapping, Reader, SCORE_COLUMNS, as_boolean, columns_beside_prompt, is_layout_column,
    transcript, unpacked,
};
pub use options::{InputOptions, InputSettings, Shard, Split};
pub use selection::Selection;
pub use source::declared::class_names;
pub use source::file_names::splits_by_name;
pub use source::{Memory, Row, Rows, Source, Unread};
pub use spill::{Spill, SpillWriter};
