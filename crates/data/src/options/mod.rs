//! The options that say which rows a job reads.

mod slice;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
pub use slice::{Shard, Split};

use crate::Layout;

/// Which rows a job reads. The selections apply in the order of the fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InputOptions {
    /// Files, folders or globs, `-` for JSON Lines on standard input, or a Hub dataset id.
    pub data: Vec<String>,
    /// The dataset's config.
    pub config: Option<String>,
    /// A split, sliced as in `datasets`: `"train[:5%]".parse()`.
    pub split: Option<Split>,
    /// The dataset's branch, tag or commit on the Hub.
    pub revision: Option<String>,
    /// By default, it is recognised from the column names.
    pub layout: Option<Layout>,
    /// A layout's column or a message's field, and the dataset's name or path for it. An empty one says there is none.
    pub column: Vec<(String, String)>,
    /// A role in the dataset, and the role that it means.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub role: Vec<(String, String)>,
    /// Keep rows whose column equals the value, or is a list that holds it.
    #[serde(rename = "where")]
    pub filters: Vec<(String, String)>,
    /// Take the rows that this file lists, in its order.
    pub indices: Option<PathBuf>,
    /// Take this many rows at random: those that `torch.randperm` draws.
    pub sample: Option<u64>,
    /// The seed of `sample`, and of the order of best-fit rows.
    pub seed: u64,
    /// Take this many first rows.
    pub limit: Option<u64>,
    /// Shuffle as `datasets.Dataset.shuffle` does with its seed at 0.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shuffle: bool,
    /// Take one of several contiguous parts: `"1/4".parse()`.
    pub shard: Option<Shard>,
    /// Drop and list malformed rows, instead of stopping at the first.
    pub skip_bad_rows: bool,
    /// The largest row that is read.
    pub max_row_bytes: usize,
}

impl InputOptions {
    pub const DEFAULT_MAX_ROW_BYTES: usize = 64 << 20;

    /// Every row of `data`.
    pub fn new(data: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            data: data.into_iter().map(Into::into).collect(),
            config: None,
            split: None,
            revision: None,
            layout: None,
            column: Vec::new(),
            role: Vec::new(),
            filters: Vec::new(),
            indices: None,
            sample: None,
            seed: 0,
            limit: None,
            shuffle: false,
            shard: None,
            skip_bad_rows: false,
            max_row_bytes: Self::DEFAULT_MAX_ROW_BYTES,
        }
    }

    /// Where these options are silent, the data is read as `other` reads it. Its selection is not taken over.
    pub fn read_like(self, other: &Self) -> Self {
        let is_other_layout = self.layout.zip(other.layout).is_some_and(|(own, theirs)| own != theirs);
        Self {
            config: self.config.or(other.config.clone()),
            revision: self.revision.or(other.revision.clone()),
            split: self.split.or(other.split.as_ref().and_then(|split| split.name()?.parse().ok())),
            layout: self.layout.or(other.layout),
            column: if self.column.is_empty() && !is_other_layout { other.column.clone() } else { self.column },
            role: if self.role.is_empty() { other.role.clone() } else { self.role },
            max_row_bytes: self.max_row_bytes.max(other.max_row_bytes),
            ..self
        }
    }
}

/// What decides which rows are read, as a result stores it. It is the same for every shard, and wherever the files lie.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InputSettings {
    /// The source's fingerprint.
    data: u64,
    config: Option<String>,
    split: Option<Split>,
    revision: Option<String>,
    layout: Option<Layout>,
    column: Vec<(String, String)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    role: Vec<(String, String)>,
    #[serde(rename = "where")]
    filters: Vec<(String, String)>,
    /// A hash of the file.
    indices: Option<u64>,
    sample: Option<u64>,
    seed: u64,
    limit: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    shuffle: bool,
    skip_bad_rows: bool,
    max_row_bytes: usize,
}

impl InputSettings {
    /// For comparing. A branch and a commit may name the same data, and its fingerprint has the commit.
    pub fn unpinned(&self) -> Self {
        Self { revision: None, ..self.clone() }
    }

    pub fn new(options: &InputOptions, data: u64, indices: Option<u64>) -> Self {
        // Every field is named, so a new option does not compile until it is given a place here.
        let InputOptions {
            data: _,
            indices: _,
            shard: _,
            config,
            split,
            revision,
            layout,
            column,
            role,
            filters,
            sample,
            seed,
            limit,
            shuffle,
            skip_bad_rows,
            max_row_bytes,
        } = options.clone();
        Self {
            data,
            config,
            split,
            revision,
            layout,
            column,
            role,
            filters,
            indices,
            sample,
            seed,
            limit,
            shuffle,
            skip_bad_rows,
            max_row_bytes,
        }
    }
}
