//! The options that say which rows `select` picks.

use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::options::{Amount, ChoiceSettings, Quantile, SelectedResponses};
use crate::{Error, Result};

/// Which rows are picked. The condition and the bounds apply first, and the rank to the rows that are left.
///
/// An expression is Jinja's, over the columns of the source and of the results, and `quantile('COLUMN', Q)`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Choice {
    /// They are joined on `row`.
    pub scores: Vec<Scores>,
    /// Only rows for which this expression holds.
    pub condition: Option<String>,
    /// The column or expression to go by. It is `scores` by default, where the other options need a value.
    pub by: Option<String>,
    pub rank: Rank,
    /// Only rows whose value is at least this. A pair's value is its margin.
    pub min: Option<f64>,
    /// Only rows whose value is at most this.
    pub max: Option<f64>,
    /// Only rows whose best response leads the worst by at least this.
    pub min_margin: Option<f64>,
    pub responses: SelectedResponses,
    /// Whether the response with the lowest value is the best.
    pub lower_is_better: bool,
    /// Drop a pair whose rejected response scores best, instead of swapping its sides.
    pub drop_swapped: bool,
}

/// A result that was made from the job's input.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scores {
    pub path: PathBuf,
    /// With the name `policy`, an expression has its columns as `policy.logprobs` and so on.
    pub name: Option<String>,
}

impl Scores {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), name: None }
    }

    pub fn named(name: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), name: Some(name.into()) }
    }

    /// From `FILE` or `NAME=FILE`. A file that has a `=` in its own name is taken as that file.
    pub fn parse(word: &Path) -> Self {
        match word.to_str().and_then(|text| text.split_once('=')) {
            Some((name, path)) if is_name(name) && !word.exists() => Self::named(name, path),
            _ => Self::new(word),
        }
    }
}

fn is_name(text: &str) -> bool {
    text.starts_with(|first: char| !first.is_numeric())
        && text.chars().all(|each| each.is_alphanumeric() || each == '_')
}

/// A part of the rows, in the order of their values.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Rank {
    #[default]
    All,
    Lowest(Amount),
    Highest(Amount),
    Around(Quantile, Amount),
}

impl Rank {
    /// Which of `total` rows, sorted by rising value, are taken.
    pub(super) fn of(self, total: usize) -> Range<usize> {
        match self {
            Self::All => 0..total,
            Self::Lowest(amount) => 0..amount.of(total),
            Self::Highest(amount) => total - amount.of(total)..total,
            Self::Around(Quantile(quantile), amount) => {
                let count = amount.of(total);
                let middle = (quantile * total.saturating_sub(1) as f64).round_ties_even() as usize;
                let start = middle.saturating_sub(count / 2).min(total - count);
                start..start + count
            }
        }
    }
}

impl Choice {
    pub const DEFAULT_COLUMN: &str = "scores";

    /// Every row that all these results have.
    pub fn new(scores: impl IntoIterator<Item = Scores>) -> Self {
        Self { scores: scores.into_iter().collect(), ..Self::default() }
    }

    /// Asks for this outright. So the responses are picked among even beside a condition, which alone only filters.
    pub fn pick_responses(&mut self, responses: SelectedResponses) {
        self.responses = responses;
        self.by.get_or_insert_with(|| Self::DEFAULT_COLUMN.into());
    }

    pub(super) fn check(&self) -> Result<()> {
        for (flag, bound) in [("--min", self.min), ("--max", self.max), ("--min-margin", self.min_margin)] {
            if let Some(bound) = bound
                && !bound.is_finite()
            {
                return Err(Error::Usage(format!("`{flag} {bound}`: expected a number")));
            }
        }
        if self.scores.is_empty() && self.condition.is_none() && self.by.is_none() {
            return Err(Error::Usage("say which rows to pick, with `--scores`, `--if` or `--by`".into()));
        }
        let names = Vec::from_iter(self.scores.iter().filter_map(|scores| scores.name.as_ref()));
        for (index, name) in names.iter().enumerate() {
            if !is_name(name) || names[..index].contains(name) {
                let cause = "each result needs a name of its own, made of letters, digits and `_`";
                return Err(Error::Usage(format!("`--scores {name}=…`: {cause}")));
            }
        }
        Ok(())
    }

    /// The first option that needs a value for each response.
    pub(super) fn option_on_responses(&self) -> Option<&'static str> {
        let options = [
            ("--min-margin", self.min_margin.is_some()),
            ("--responses best", self.responses == SelectedResponses::Best),
            ("--drop-swapped", self.drop_swapped),
        ];
        options.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }

    /// `None` where the rows are only filtered, or only joined with their scores.
    pub(super) fn goes_by(&self, is_only_joined: bool) -> Option<&str> {
        let is_bounded = self.min.is_some() || self.max.is_some();
        let needs_value =
            self.rank != Rank::All || is_bounded || self.lower_is_better || self.option_on_responses().is_some();
        let has_other_purpose = self.condition.is_some() || is_only_joined;
        match &self.by {
            Some(by) => Some(by),
            None if needs_value || !has_other_purpose => Some(Self::DEFAULT_COLUMN),
            None => None,
        }
    }

    pub(super) fn settings(&self) -> ChoiceSettings {
        let Self { scores: _, condition, by, rank, min, max, min_margin, responses, lower_is_better, drop_swapped } =
            self.clone();
        let by = by.unwrap_or_else(|| Self::DEFAULT_COLUMN.into());
        let bounds = ChoiceSettings {
            by,
            min,
            max,
            min_margin,
            condition,
            responses,
            lower_is_better,
            drop_swapped,
            ..ChoiceSettings::default()
        };
        match rank {
            Rank::All => bounds,
            Rank::Lowest(amount) => ChoiceSettings { lowest: Some(amount), ..bounds },
            Rank::Highest(amount) => ChoiceSettings { highest: Some(amount), ..bounds },
            Rank::Around(Quantile(quantile), amount) => {
                ChoiceSettings { around: Some(quantile), count: Some(amount), ..bounds }
            }
        }
    }
}
