//! Whether each row is picked, and why not.

use std::cmp::Ordering;

use tokenmill_data::Layout;
use tokenmill_record::Rejection;

use super::formula::{JoinedRow, Numbers};
use super::join::Join;
use super::{Choice, Rank};
use crate::account::wording::{counted, short};
use crate::input::{Input, Pass};
use crate::options::{Amount, SelectedResponses};
use crate::{DroppedRow, Error, Result};

/// Those whose rows have responses to choose among.
pub(super) const LAYOUTS_WITH_CHOICE: [Layout; 3] = [Layout::Pair, Layout::AlpacaFarm, Layout::Ranked];

const NOT_SCORED: &str = "not in the scores";
const TIE: &str = "no response scores above another";

/// What `--by` gives for a row.
#[derive(Clone, Copy, Default)]
pub(super) struct Scored {
    pub count: usize,
    is_list: bool,
    pub best: usize,
    pub worst: usize,
    best_value: f64,
    margin: f64,
}

impl Scored {
    /// Of equals, the first is the best and the last the worst.
    fn new(Numbers { values, is_list }: Numbers, lower_is_better: bool) -> Self {
        let merit = |index: usize| if lower_is_better { -values[index] } else { values[index] };
        let by_merit = |a: &usize, b: &usize| compare(merit(*a), merit(*b)).then(b.cmp(a));
        let best = (0..values.len()).max_by(by_merit).expect("a row has a value");
        let worst = (0..values.len()).min_by(by_merit).expect("a row has a value");
        Self { count: values.len(), is_list, best, worst, best_value: values[best], margin: merit(best) - merit(worst) }
    }

    pub fn as_first_two(self) -> Self {
        Self { best: 0, worst: usize::from(self.count > 1), ..self }
    }

    /// For a row that is a pair.
    pub fn is_swapped(self) -> bool {
        self.best == 1
    }
}

/// Adding 0 makes -0 the equal of 0.
fn compare(a: f64, b: f64) -> Ordering {
    (a + 0.0).total_cmp(&(b + 0.0))
}

enum Verdict {
    Picked(Scored),
    PassedOver(&'static str),
    Dropped(Box<DroppedRow>),
}

pub(super) struct Verdicts {
    /// In rising order of row, each once.
    rows: Vec<(u64, Verdict)>,
    /// Whether `--by` gives a value for each response.
    pub is_per_response: bool,
}

impl Verdicts {
    /// Runs the expressions on every row.
    pub fn evaluate(choice: &Choice, join: &Join, input: &Input) -> Result<Self> {
        let judge = |joined: &JoinedRow| {
            if let Some(condition) = &join.condition
                && !condition.evaluate(joined, join.quantile.as_deref())?.is_true()
            {
                return Ok(Verdict::PassedOver("`--if` does not hold"));
            }
            let numbers = join.by.as_ref().map(|by| by.numbers(joined, join.quantile.as_deref())).transpose()?;
            let scored = numbers.map(|numbers| Scored::new(numbers, choice.lower_is_better));
            Ok::<_, Rejection>(Verdict::Picked(scored.unwrap_or_default()))
        };
        let not_scored =
            |_, row| Some(DroppedRow::new(row, NOT_SCORED, join.lacking(row)?.scores.path.display().to_string()));
        let mut rows = Vec::new();
        join.process(input, Pass { ruled_out: &not_scored, ..input.pass("choosing") }, judge, |outcome| {
            rows.push((outcome.row, outcome.result.unwrap_or_else(|dropped| Verdict::Dropped(dropped.into()))));
        })?;
        rows.sort_by_key(|&(row, _)| row);
        rows.dedup_by_key(|&mut (row, _)| row);
        let mut verdicts = Self { rows, is_per_response: false };
        // One response makes no pair, but it is its row's best.
        let has_lists = verdicts.picked().any(|(_, scored)| scored.is_list);
        let reader = || input.dataset.reader(input.options, &LAYOUTS_WITH_CHOICE);
        let is_ranked = || reader().is_ok_and(|reader| reader.layout == Layout::Ranked);
        let has_best_of_one = choice.responses == SelectedResponses::Best && has_lists && is_ranked();
        let is_per_response = has_best_of_one || verdicts.picked().any(|(_, scored)| scored.count > 1);
        verdicts.is_per_response = is_per_response;
        Ok(verdicts)
    }

    /// Applies the bounds and the rank, and says in the input's notes what is left.
    pub fn narrow(&mut self, choice: &Choice, by: Option<&str>, input: &mut Input) -> Result<()> {
        let makes_pairs = self.is_per_response && choice.responses == SelectedResponses::Pair;
        let value = |scored: Scored| if makes_pairs { scored.margin } else { scored.best_value };
        let bounds = choice.min.unwrap_or(f64::MIN)..=choice.max.unwrap_or(f64::MAX);
        let mut left = Vec::new();
        for (position, (_, verdict)) in self.rows.iter_mut().enumerate() {
            let Verdict::Picked(scored) = *verdict else { continue };
            if makes_pairs && scored.margin == 0.0 {
                *verdict = Verdict::PassedOver(TIE);
            } else if choice.drop_swapped && scored.is_swapped() {
                *verdict = Verdict::PassedOver("the scores prefer its rejected response");
            } else if choice.min_margin.is_some_and(|least| scored.margin < least) {
                *verdict = Verdict::PassedOver("its margin is below `--min-margin`");
            } else if !bounds.contains(&value(scored)) {
                *verdict = Verdict::PassedOver("its value is beyond `--min` or `--max`");
            } else {
                left.push((value(scored), position));
            }
        }
        left.sort_by(|a, b| compare(a.0, b.0));
        let taken = choice.rank.of(left.len());
        if let Rank::Lowest(Amount::Rows(count)) | Rank::Highest(Amount::Rows(count)) = choice.rank
            && count > left.len()
        {
            input.notes.push(format!("there are fewer than {count} rows to pick from. A share is written as in 90%"));
        }
        let has_bounds = choice.min.is_some() || choice.max.is_some() || choice.condition.is_some();
        if matches!(choice.rank, Rank::All) && !has_bounds && !self.is_per_response {
            input.notes.push("nothing was filtered. `--lowest`, `--highest`, `--min` and `--max` pick rows".into());
        }
        for &(_, position) in left[..taken.start].iter().chain(&left[taken.end..]) {
            self.rows[position].1 = Verdict::PassedOver("not at the rank that was asked for");
        }

        let total = counted(self.rows.len() as u64, "row");
        let picked = &left[taken];
        let (Some(&(low, _)), Some(&(high, _))) = (picked.first(), picked.last()) else {
            let DroppedRow { row, reason, detail } = self.dropped(self.rows[0].0).expect("no row is picked");
            let detail = if detail.is_empty() { detail } else { format!(" ({detail})") };
            return Err(Error::Failed(format!(
                "none of the {total} passes, so nothing is selected. Row {row}: {reason}{detail}"
            )));
        };
        if let Some(by) = by {
            let what = if makes_pairs { "margins".into() } else { format!("`{by}`") };
            input.notes.push(format!(
                "picked {} of {total}, with {what} from {} to {}",
                picked.len(),
                short(low),
                short(high)
            ));
        }
        let swapped = self.picked().filter(|(_, scored)| scored.is_swapped()).count() as u64;
        if swapped > 0 && input.layout.is_some_and(|layout| Layout::PAIRS.contains(&layout)) {
            let pairs = counted(swapped, "pair");
            input.notes.push(format!(
                "the scores swap chosen and rejected in {pairs}. `swapped` marks them, and `--drop-swapped` drops them"
            ));
        }
        Ok(())
    }

    pub fn rows(&self) -> impl Iterator<Item = u64> {
        self.rows.iter().map(|&(row, _)| row)
    }

    pub fn picked(&self) -> impl Iterator<Item = (u64, Scored)> {
        self.rows.iter().filter_map(|(row, verdict)| match verdict {
            Verdict::Picked(scored) => Some((*row, *scored)),
            _ => None,
        })
    }

    /// Whether any row is written with other responses than its own, or in another order.
    pub fn reorders(&self, responses: SelectedResponses) -> bool {
        let is_changed = |scored: Scored| scored.count > 2 || scored.is_swapped();
        responses == SelectedResponses::Best || self.picked().any(|(_, scored)| is_changed(scored))
    }

    /// The rows that are picked, and those that would be if they could make a pair. Shards are cut from these.
    pub fn picked_or_tied(&self) -> Vec<u64> {
        let counts = |(_, verdict): &&(u64, Verdict)| matches!(verdict, Verdict::Picked(_) | Verdict::PassedOver(TIE));
        self.rows.iter().filter(counts).map(|&(row, _)| row).collect()
    }

    fn of(&self, row: u64) -> &Verdict {
        &self.rows[self.rows.partition_point(|&(own, _)| own < row)].1
    }

    pub fn scored(&self, row: u64) -> Scored {
        if let Verdict::Picked(scored) = self.of(row) { *scored } else { Scored::default() }
    }

    pub fn dropped(&self, row: u64) -> Option<DroppedRow> {
        match self.of(row) {
            Verdict::Picked(_) => None,
            Verdict::PassedOver(reason) => Some(DroppedRow::new(row, reason, String::new())),
            Verdict::Dropped(dropped) => Some((**dropped).clone()),
        }
    }
}
