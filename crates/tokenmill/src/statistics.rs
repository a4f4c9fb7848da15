//! Means and quantiles.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Quantiles interpolate between neighbours, as NumPy's and PyTorch's do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Statistics {
    pub count: u64,
    pub mean: f64,
    pub min: f64,
    pub q25: f64,
    pub median: f64,
    pub q75: f64,
    pub q90: f64,
    pub q99: f64,
    pub max: f64,
}

impl Statistics {
    /// Sorts the values, and is `None` if there are none.
    pub(crate) fn of(values: &mut [f64]) -> Option<Self> {
        values.sort_unstable_by(f64::total_cmp);
        Self::new(values.len() as u64, values.iter().sum(), |rank| values[rank as usize])
    }

    /// From how often each value occurs.
    pub(crate) fn of_counts(counts: &BTreeMap<u32, u64>) -> Option<Self> {
        let at = |mut rank: u64| {
            let found = counts.iter().find(|&(_, &count)| rank.checked_sub(count).map(|rest| rank = rest).is_none());
            found.map_or(0.0, |(&value, _)| value.into())
        };
        Self::new(
            counts.values().sum(),
            counts.iter().map(|(&value, &count)| f64::from(value) * count as f64).sum(),
            at,
        )
    }

    fn new(count: u64, sum: f64, at: impl Fn(u64) -> f64) -> Option<Self> {
        let last = count.checked_sub(1)?;
        let [min, q25, median, q75, q90, q99, max] = [0.0, 0.25, 0.5, 0.75, 0.9, 0.99, 1.0].map(|share| {
            let position = share * last as f64;
            let below = at(position.floor() as u64);
            below + (at(position.ceil() as u64) - below) * position.fract()
        });
        Some(Self { count, mean: sum / count as f64, min, q25, median, q75, q90, q99, max })
    }

    pub(crate) fn labelled(&self) -> [(&'static str, f64); 8] {
        let Self { mean, min, q25, median, q75, q90, q99, max, .. } = *self;
        [
            ("mean", mean),
            ("min", min),
            ("25%", q25),
            ("median", median),
            ("75%", q75),
            ("90%", q90),
            ("99%", q99),
            ("max", max),
        ]
    }
}

/// About four significant digits.
pub(crate) fn short(number: f64) -> String {
    match number.abs() {
        size if size < 1e7 && number.fract() == 0.0 => format!("{number:.0}"),
        size @ 1e-3..1e5 => format!("{number:.*}", (3 - size.log10().floor() as i32).max(0) as usize),
        _ => format!("{number:.3e}"),
    }
}

/// With commas between the thousands.
pub(crate) fn grouped(number: u64) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", grouped(number / 1000), number % 1000) }
}

/// A count with its noun, which takes an `s`.
pub(crate) fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}
