//! `select`: the source rows that a score picks.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::Serialize;
use serde_json::Value;
use tokenmill_data::sink::{Format, reread_rows};
use tokenmill_data::{Chat, Fields, InputOptions, Layout, Record, Rejection, Selection, as_number, column, quoted};
use xxhash_rust::xxh3::xxh3_64;

use super::convert::trl_fields;
use crate::input::{Chunk, Input, JsonColumns, Outcome, Pass};
use crate::output::{Destination, META, Meta, Output, Plan, ResultTable};
use crate::statistics::{counted, short};
use crate::{Context, Error, Finished, KeepOptions, OutputOptions, Result};

/// What a result may call its column of source rows.
const INDEX_COLUMNS: [&str; 2] = ["row", "sample_indices"];

#[derive(Clone, Debug, clap::Args, Serialize)]
#[command(group(clap::ArgGroup::new("rank").args(["lowest", "highest", "around"])))]
pub struct Select {
    #[command(flatten)]
    #[serde(skip)]
    pub input: InputOptions,
    /// A result that was made from DATA
    #[arg(long, value_name = "FILE", help_heading = "Choice")]
    #[serde(skip)]
    pub scores: PathBuf,
    /// The column to go by. One with a score for each response makes pairs of the best and worst, and goes by their margin
    #[arg(long, value_name = "COLUMN", default_value = "scores", help_heading = "Choice")]
    pub by: String,
    /// The rows with the lowest values: a number, or a share such as 5%
    #[arg(long, value_name = "N", help_heading = "Choice")]
    pub lowest: Option<Amount>,
    /// The rows with the highest values
    #[arg(long, value_name = "N", help_heading = "Choice")]
    pub highest: Option<Amount>,
    /// The --count rows around this quantile, from 0 to 1
    #[arg(long, value_name = "QUANTILE", requires = "count", value_parser = quantile, help_heading = "Choice")]
    pub around: Option<f64>,
    /// How many rows --around takes
    #[arg(long, value_name = "N", requires = "around", help_heading = "Choice")]
    pub count: Option<Amount>,
    /// Only rows whose value is at least this
    #[arg(long, value_name = "X", value_parser = finite, allow_hyphen_values = true, help_heading = "Choice")]
    pub min: Option<f64>,
    /// Only rows whose value is at most this
    #[arg(long, value_name = "X", value_parser = finite, allow_hyphen_values = true, help_heading = "Choice")]
    pub max: Option<f64>,
    /// Only pairs whose best response leads the worst by at least this
    #[arg(long, value_name = "X", value_parser = finite, help_heading = "Choice")]
    pub min_margin: Option<f64>,
    #[command(flatten)]
    #[serde(skip)]
    pub output: OutputOptions,
    #[command(flatten)]
    pub keep: KeepOptions,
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
struct Scored {
    row: u64,
    value: f64,
    /// The best and worst responses, where each has a score.
    extremes: Option<(usize, usize)>,
}

impl Select {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let destination = Destination::claim(&self.output, self.input.shard)?;
        let (meta, scored) = (Meta::read(&self.scores)?, self.read_scores()?);
        let options = meta
            .as_ref()
            .and_then(|meta| meta.plan.input.as_ref())
            .map_or(self.input.clone(), |theirs| self.input.clone().read_like(theirs));
        // Ranks are over all the rows, so a shard is cut from those that are picked.
        let options = InputOptions { shard: None, ..options };
        let mut input = Input::open(&options, context)?;
        match &meta {
            Some(meta) => check_origin(&input, &self.scores, meta, scored.iter().map(|each| each.row).collect())?,
            None => input
                .notes
                .push(format!("no .{META} lies beside the scores, so nothing shows that they came from this input")),
        }
        let makes_pairs = scored.first().is_some_and(|first| first.extremes.is_some());
        if self.min_margin.is_some() && !makes_pairs {
            return Err(Error::Usage(format!(
                "`--min-margin` needs a score for each response, and `{}` has one for each row",
                self.by
            )));
        }
        let picked = self.pick(scored, &mut input)?;
        let mut rows: Vec<u64> = picked.keys().copied().collect();
        rows.sort_unstable();
        input.dataset.selection = Selection::of_rows(&input.dataset.source, rows.clone())?;

        let reader =
            makes_pairs.then(|| input.reader(&[Layout::Pair, Layout::AlpacaFarm, Layout::Ranked])).transpose()?;
        let chat = |fields| match reader.as_ref().map(|reader| reader.read(fields)).transpose()? {
            Some(Record::Chat(chat)) => Ok::<_, Rejection>(chat),
            _ => Ok(Chat::default()),
        };
        let every_pair = |fields| {
            chat(fields).map(|chat| {
                trl_fields(Record::Chat(Chat { responses: vec![chat.responses.concat(); 2], ..chat }), Layout::Pair)
            })
        };
        let (own, keep) = match makes_pairs {
            true => (JsonColumns::survey(&input, every_pair)?, JsonColumns::kept(&input, &self.keep)?),
            false if self.keep.keep.is_empty() => (JsonColumns::default(), JsonColumns::survey(&input, Ok)?),
            false => (JsonColumns::default(), JsonColumns::kept(&input, &self.keep)?),
        };
        let table = ResultTable::new(destination.format, "row", own.fields(None).collect(), keep, &input)?;
        let swapped = picked.values().filter(|each| each.value > 0.0 && each.extremes == Some((1, 0))).count();
        if swapped > 0 && input.layout.is_some_and(|layout| Layout::PAIRS.contains(&layout)) {
            input.notes.push(format!("the scores swap chosen and rejected in {}", counted(swapped as u64, "pair")));
        }
        let mut plan = Plan::new("select", self, &input)?;
        plan.set("scores", xxh3_64(bytemuck::cast_slice(&rows)));
        plan.reads.push(self.scores.clone());
        if let Some(shard) = self.input.shard {
            let own = shard.of(rows.len() as u64);
            plan.input.iter_mut().for_each(|input| input.shard = Some(shard));
            input.dataset.selection =
                Selection::of_rows(&input.dataset.source, rows[own.start as usize..own.end as usize].into())?;
        }
        let pair = |outcome: Outcome<Chat>| {
            let Scored { extremes, value, .. } = picked[&outcome.row];
            outcome.and_then(|chat| {
                let Some((best, worst)) = extremes else { return Ok(Vec::new()) };
                if value == 0.0 {
                    return Err("no response scores above another");
                }
                let responses =
                    [best, worst].map(|index| chat.responses.get(index).cloned()).into_iter().collect::<Option<_>>();
                Ok(own.take(trl_fields(
                    Record::Chat(Chat { responses: responses.ok_or("more scores than responses")?, ..chat }),
                    Layout::Pair,
                )))
            })
        };
        Output::begin(destination, plan, &table.table, Some(&input))?.fill(|output| {
            let pass = Pass { skip: output.tally().rows_read, keep: Some(&table.keep), ..input.pass("selecting") };
            let part = |outcomes: Vec<_>| table.json_part(outcomes.into_iter().map(pair).collect::<Chunk<_>>());
            input.process(pass, |fields, _| chat(fields), part, |part| output.write(part))
        })
    }

    fn read_scores(&self) -> Result<Vec<Scored>> {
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
    fn pick(&self, mut scored: Vec<Scored>, input: &mut Input) -> Result<HashMap<u64, Scored>> {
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

pub(crate) fn row_index(fields: &Fields) -> Option<u64> {
    INDEX_COLUMNS.iter().find_map(|name| as_number(fields.get(*name)?)).map(|row| row as u64)
}

/// A number or a list of numbers, also where a CSV file has made it a string.
pub(crate) fn numbers(value: &Value) -> Option<Vec<f64>> {
    match value {
        Value::Array(items) => items.iter().map(as_number).collect(),
        Value::String(text) if text.starts_with('[') => serde_json::from_str(text).ok(),
        other => as_number(other).map(|number| vec![number]),
    }
}

/// Fails unless the input's `rows` are, byte for byte, those that the result was made from.
pub(crate) fn check_origin(input: &Input, result: &Path, meta: &Meta, mut rows: Vec<u64>) -> Result<()> {
    let source = &input.dataset.source;
    rows.sort_unstable();
    let is_within = rows.last().map_or(Ok(false), |&last| source.count().map(|count| last < count))?;
    if is_within && input.digest(Selection::of_rows(source, rows)?.rows(source))?.0 == meta.tally.kept_digest {
        return Ok(());
    }
    let origin = meta.plan.input.as_ref().map_or(String::new(), |input| input.data.join(", "));
    Err(Error::at(
        result,
        format!(
            "it came from another input than {}, or rows have changed since. It was made from {origin}",
            source.name
        ),
    ))
}
