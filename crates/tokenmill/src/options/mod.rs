//! The options that this crate adds to those for input and text, and the form in which results store them all.

mod model;
mod settings;

use std::path::PathBuf;
use std::str::FromStr;

pub use model::{EngineChoice, EngineOptions, LayerSet, Layers, ModelJob, Pool, ReadAt};
use serde::{Deserialize, Serialize};
pub(crate) use settings::{ChoiceSettings, HuginnSettings, JobSettings, LaterSettings, PackSettings, Settings};

/// Where the result goes. By default it is handed back in memory, as [`crate::Finished::batches`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OutputOptions {
    /// Its extension picks the format. With none, it is a `datasets` folder.
    pub out: Option<PathBuf>,
    /// Replace a result that exists, or unfinished work with other settings.
    pub overwrite: bool,
}

impl OutputOptions {
    pub fn new(out: impl Into<PathBuf>) -> Self {
        Self { out: Some(out.into()), overwrite: false }
    }
}

/// How packed rows are filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Strategy {
    /// End to end, cut wherever a row is full.
    Wrapped,
    /// Best fit, longest first. Only a document that is longer than a row is split.
    Bfd,
}

/// Which responses of a pair or a ranked row are taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Responses {
    /// The chosen one, or that with the best rank or score.
    #[default]
    Best,
    All,
}

/// What `select` makes of a row that has a value for each response.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SelectedResponses {
    /// The best as `chosen`, and the worst as `rejected`.
    #[default]
    Pair,
    /// The prompt and the best, as `messages`.
    Best,
}

/// The total that a mix's weights are shares of. It includes the part that is held out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MixSize {
    /// As many rows as the sources have together.
    #[default]
    All,
    Rows(u64),
    Tokens(u64),
}

/// A number of rows, or a share of them. It parses from `100` or `5%`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Amount {
    Rows(usize),
    Percent(f64),
}

impl FromStr for Amount {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let amount = match text.strip_suffix('%') {
            Some(share) => share.parse().ok().filter(|share| (0.0..=100.0).contains(share)).map(Self::Percent),
            None => text.parse().ok().map(Self::Rows),
        };
        amount.ok_or("expected a number of rows, or a share such as 5%")
    }
}

impl Amount {
    /// A share is rounded down, but to no less than one row.
    pub(crate) fn of(self, total: usize) -> usize {
        let rows = match self {
            Self::Rows(rows) => rows,
            Self::Percent(share) => {
                let at_least = usize::from(share > 0.0);
                ((share * total as f64 / 100.0 + 1e-9) as usize).max(at_least)
            }
        };
        rows.min(total)
    }
}

/// A place in a sorted order, from 0 to 1. It parses from `0.25` or `25%`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantile(pub(crate) f64);

impl Quantile {
    /// `None` outside of 0 to 1.
    pub fn new(share: f64) -> Option<Self> {
        (0.0..=1.0).contains(&share).then_some(Self(share))
    }
}

impl FromStr for Quantile {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let share = match text.strip_suffix('%') {
            Some(percent) => percent.parse().map(|percent: f64| percent / 100.0),
            None => text.parse(),
        };
        share.ok().and_then(Self::new).ok_or("expected a quantile from 0 to 1")
    }
}
