//! The options that say which rows a job reads.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Layout, Shard, Split};

const DEFAULT_MAX_ROW_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Input")]
pub struct InputOptions {
    /// Files, folders or globs, `-` for JSON Lines on standard input, or a Hub dataset id
    #[arg(value_name = "DATA", required = true)]
    pub data: Vec<String>,
    /// The dataset's config
    #[arg(long, value_name = "NAME")]
    pub config: Option<String>,
    /// A split, sliced as in `datasets`: 'train[-2000:-1000]', 'test[:5%]'
    #[arg(long)]
    pub split: Option<Split>,
    /// The dataset's branch, tag or commit on the Hub
    #[arg(long, value_name = "REV")]
    pub revision: Option<String>,
    /// Force a layout, where the column names fit several or none
    #[arg(long)]
    pub layout: Option<Layout>,
    /// Map a layout's column to yours, as in prompt=question. `prompt=` says that there is none
    #[arg(long, value_name = "NAME=YOURS", value_parser = assignment)]
    pub column: Vec<(String, String)>,
    /// Keep rows whose column equals the value, or is a list that holds it
    #[arg(long = "where", value_name = "COLUMN=VALUE", value_parser = assignment)]
    #[serde(rename = "where")]
    pub filters: Vec<(String, String)>,
    /// Take the rows that this file lists, in its order
    #[arg(long, value_name = "FILE")]
    pub indices: Option<PathBuf>,
    /// Take N rows at random: those that torch.randperm draws
    #[arg(long, value_name = "N")]
    pub sample: Option<u64>,
    /// The seed of --sample, and of the order of best-fit rows
    #[arg(long, default_value_t = 0, value_name = "S")]
    pub seed: u64,
    /// Take the first N rows
    #[arg(long, value_name = "N")]
    pub limit: Option<u64>,
    /// Take part I of N, counted from 1
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Shard>,
    /// Drop and list malformed rows, instead of stopping at the first
    #[arg(long)]
    pub skip_bad_rows: bool,
    /// The largest row that is read
    #[arg(long, value_name = "BYTES", default_value_t = DEFAULT_MAX_ROW_BYTES)]
    pub max_row_bytes: usize,
    /// Shuffle as `datasets.Dataset.shuffle` does with its seed at 0, before the shard is cut.
    #[arg(skip)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shuffle: bool,
}

impl InputOptions {
    /// Every row of `data`.
    pub fn new(data: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            data: data.into_iter().map(Into::into).collect(),
            config: None,
            split: None,
            revision: None,
            layout: None,
            column: Vec::new(),
            filters: Vec::new(),
            indices: None,
            sample: None,
            seed: 0,
            limit: None,
            shard: None,
            skip_bad_rows: false,
            max_row_bytes: DEFAULT_MAX_ROW_BYTES,
            shuffle: false,
        }
    }

    /// Where these options are silent, the data is read as `other` reads it. Its selection is not taken over.
    pub fn read_like(self, other: &Self) -> Self {
        Self {
            config: self.config.or(other.config.clone()),
            revision: self.revision.or(other.revision.clone()),
            split: self.split.or(other.split.as_ref().and_then(|split| split.name()?.parse().ok())),
            layout: self.layout.or(other.layout),
            column: if self.column.is_empty() { other.column.clone() } else { self.column },
            max_row_bytes: self.max_row_bytes.max(other.max_row_bytes),
            ..self
        }
    }
}

/// Parses `NAME=VALUE`.
pub fn assignment(text: &str) -> Result<(String, String), String> {
    let parts = text.split_once('=').filter(|(name, _)| !name.is_empty());
    parts.map(|(name, value)| (name.into(), value.into())).ok_or_else(|| "expected NAME=VALUE".into())
}
