//! Which rows a column of scores picks.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::PathBuf;
use std::str::FromStr;

use serde::Serialize;
use tokenmill_data::sink::{Format, reread_rows};
use tokenmill_data::{column, quoted};

use crate::input::Input;
use crate::statistics::{counted, short};
use crate::stored::{numbers, row_index};
use crate::{Error, Result};

#[derive(Clone, Debug, clap::Args, Serialize)]
#[command(next_help_heading = "Choice")]
#[command(group(clap::ArgGroup::new("rank").args(["lowest", "highest", "around"])))]
pub struct Choice {
    /// A result that was made from DATA
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub scores: PathBuf,
    /// The column to go by. One with a score for each response pairs the best and worst, and goes by their margin
    #[arg(long, value_name = "COLUMN", default_value = "scores")]
    pub by: String,
    /// The rows with the lowest values: a number, or a share such as 5%
    #[arg(long, value_name = "N")]
    pub lowest: Option<Amount>,
    /// The rows with the highest values
    #[arg(long, value_name = "N")]
    pub highest: Option<Amount>,
    /// The --count rows around this quantile, from 0 to 1
    #[arg(long, value_name = "QUANTILE", requires = "count", value_parser = quantile)]
    pub around: Option<f64>,
    /// How many rows --around takes
    #[arg(long, value_name = "N", requires = "around")]
    pub count: Option<Amount>,
    /// Only rows whose value is at least this
    #[arg(long, value_name = "X", value_parser = finite, allow_hyphen_values = true)]
    pub min: Option<f64>,
    /// Only rows whose value is at most this
    #[arg(long, value_name = "X", value_parser = finite, allow_hyphen_values = true)]
    pub max: Option<f64>,
    /// Only pairs whose best response leads the worst by at least this
    #[arg(long, value_name = "X", value_parser = finite)]
    pub min_margin: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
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
    fn of(self, total: usize) -> usize {
        match self {
            Self::Rows(rows) => rows.min(total),
            Self::Percent(share) => {
                ((share * total as f64 / 100.0 + 1e-9) as usize).max(usize::from(share > 0.0)).min(total)
            }
        }
    }
}

fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("expected a number")
}

fn quantile(text: &str) -> Result<f64, &'static str> {
    let share = text
        .strip_suffix('%')
        .map_or(text.parse().ok(), |percent| percent.parse().ok().map(|percent: f64| percent / 100.0));
    share.filter(|share| (0.0..=1.0).contains(share)).ok_or("expected a quantile from 0 to 1")
}

#[derive(Clone, Copy)]
pub(super) struct Scored {
    pub row: u64,
    pub value: f64,
    /// The best and worst responses, where each has a score.
    pub extremes: Option<(usize, usize)>,
}

impl Choice {
    pub(super) fn read_scores(&self) -> Result<Vec<Scored>> {
        let mut rows = Vec::new();
        reread_rows(&self.scores, Format::of(&self.scores)?, |fields| {
            let missing = |what: &str| {
                Error::at(&self.scores, format!("it has no column {what}. Found: {}", quoted(fields.keys())))
            };
            let row = row_index(&fields).ok_or_else(|| missing("`row`"))?;
            let value = column(&fields, &self.by).or_else(|| fields.get(&format!("{}_scores", self.by)));
            let scores = numbers(value.ok_or_else(|| missing(&format!("`{}` for `--by`", self.by)))?);
            let refusal = || {
                Error::at(&self.scores, format!("`{}` of row {row} is neither a number nor a list of them", self.by))
            };
            rows.push((row, scores.filter(|scores| !scores.is_empty()).ok_or_else(refusal)?));
            Ok::<_, Error>(())
        })?;
        let makes_pairs = rows.iter().any(|(_, scores)| scores.len() > 1);
        let scored = |(row, scores): (u64, Vec<f64>)| {
            let by_score = |a: &usize, b: &usize| scores[*a].total_cmp(&scores[*b]).then(b.cmp(a));
            let extremes =
                (0..scores.len()).max_by(by_score).zip((0..scores.len()).min_by(by_score)).filter(|_| makes_pairs);
            Scored { row, value: extremes.map_or(scores[0], |(best, worst)| scores[best] - scores[worst]), extremes }
        };
        Ok(rows.into_iter().map(scored).collect())
    }

    /// The rows that are taken, and those that can make no pair, which are to be listed.
    pub(super) fn pick(&self, mut scored: Vec<Scored>, input: &mut Input) -> Result<HashMap<u64, Scored>> {
        let mut offered: HashSet<u64> = input.dataset.rows().map(|row| Ok(row?.index)).collect::<Result<_>>()?;
        scored.retain(|each| offered.remove(&each.row));
        let total = scored.len() as u64;
        let (least, most) =
            (self.min.into_iter().chain(self.min_margin).fold(f64::MIN, f64::max), self.max.unwrap_or(f64::MAX));
        let tied: Vec<Scored> = scored.extract_if(.., |each| each.extremes.is_some() && each.value == 0.0).collect();
        scored.retain(|each| (least..=most).contains(&each.value));
        scored.sort_by(|a, b| a.value.total_cmp(&b.value));
        let picked = &scored[self.ranks(scored.len())];
        let (Some(low), Some(high)) = (picked.first(), picked.last()) else {
            return Err(Error::Failed(format!(
                "none of the {} passes, so nothing is selected",
                counted(total, "scored row")
            )));
        };
        let what = if low.extremes.is_some() { "margins".into() } else { format!("`{}`", self.by) };
        input.notes.push(format!(
            "picked {} of {}, with {what} from {} to {}",
            picked.len(),
            counted(total, "scored row"),
            short(low.value),
            short(high.value)
        ));
        Ok(picked.iter().chain(&tied).map(|each| (each.row, *each)).collect())
    }

    /// Which of `total` rows, sorted by rising value, are taken.
    fn ranks(&self, total: usize) -> Range<usize> {
        match (self.lowest, self.highest, self.around.zip(self.count)) {
            (Some(amount), ..) => 0..amount.of(total),
            (_, Some(amount), _) => total - amount.of(total)..total,
            (_, _, Some((quantile, amount))) => {
                let (count, middle) =
                    (amount.of(total), (quantile * total.saturating_sub(1) as f64).round_ties_even() as usize);
                let start = middle.saturating_sub(count / 2).min(total - count);
                start..start + count
            }
            _ => 0..total,
        }
    }
}
