//! Charts as plain geometry, which the page draws in SVG. Their size does not grow with the rows.

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use crate::account::wording::short;

const WIDTH: f64 = 400.0;
const HEIGHT: f64 = 170.0;
const BINS: f64 = 40.0;
const MOST_POINTS: usize = 2000;
/// The share at each end that may lie beyond an axis, so that one outlier does not flatten a chart.
const TAIL: f64 = 0.005;

#[derive(Default, Serialize)]
pub(super) struct Chart {
    x_title: String,
    y_title: String,
    x_ticks: Vec<(f64, String)>,
    y_ticks: Vec<(f64, String)>,
    /// Each bar's left edge, width, height and tooltip.
    bars: Vec<(f64, f64, f64, String)>,
    points: Vec<(f64, f64)>,
    median: Option<f64>,
}

struct Axis {
    low: f64,
    high: f64,
    size: f64,
}

impl Axis {
    fn new(low: f64, high: f64, size: f64) -> Self {
        let margin = if high > low { 0.0 } else { low.abs().max(1.0) / 2.0 };
        Self { low: low - margin, high: high + margin, size }
    }

    /// Over all but the tails of sorted values, each with its weight.
    fn spanning(values: &[(f64, u64)], size: f64) -> Self {
        let tail = (values.iter().map(|value| value.1).sum::<u64>() as f64 * TAIL) as u64;
        let past_tail = |values: &mut dyn Iterator<Item = &(f64, u64)>| {
            let mut seen = 0;
            values.copied().find(|(_, weight)| {
                seen += weight;
                seen > tail
            })
        };
        let [low, high] = [past_tail(&mut values.iter()), past_tail(&mut values.iter().rev())]
            .map(|end| end.map_or(0.0, |end| end.0));
        Self::new(low, high, size)
    }

    fn place(&self, value: f64) -> f64 {
        (((value - self.low) / (self.high - self.low)).clamp(0.0, 1.0) * self.size * 10.0).round() / 10.0
    }

    /// At multiples of 1, 2 or 5 times a power of ten.
    fn ticks(&self) -> Vec<(f64, String)> {
        let step = round_step((self.high - self.low) / 5.0);
        let label = |value: f64| match short(value + 0.0) {
            text if text.contains('e') => format!("{:e}", value as f32),
            text if text.contains('.') => text.trim_end_matches('0').trim_end_matches('.').into(),
            text => text,
        };
        let multiples = (self.low / step).ceil() as i64..=(self.high / step).floor() as i64;
        multiples.take(8).map(|multiple| (self.place(multiple as f64 * step), label(multiple as f64 * step))).collect()
    }
}

fn round_step(least: f64) -> f64 {
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].map(|factor| factor * power).into_iter().find(|&step| step >= least).unwrap_or(10.0 * power)
}

pub(super) struct Histogram {
    titles: (String, &'static str),
    axis: Axis,
    counts: Vec<u64>,
}

impl Histogram {
    /// `values` are sorted, each with how often it occurs. The end bins take in the tails.
    pub fn new(title: &str, unit: &'static str, values: &[(f64, u64)]) -> Self {
        let span = Axis::spanning(values, WIDTH);
        let step = round_step((span.high - span.low) / BINS);
        let step = if values.iter().all(|(value, _)| value.fract() == 0.0) { step.max(1.0) } else { step };
        let first = (span.low / step).floor();
        let last = (span.high / step).floor();
        let mut counts = vec![0; (last - first) as usize + 1];
        for &(value, weight) in values {
            let bin = (value / step).floor().clamp(first, last) - first;
            counts[bin as usize] += weight;
        }
        Self { titles: (title.into(), unit), axis: Axis::new(first * step, (last + 1.0) * step, WIDTH), counts }
    }

    pub fn chart(self, median: f64) -> Chart {
        let Self { titles: (x_title, unit), axis, counts } = self;
        let heights = Axis::new(0.0, counts.iter().copied().fold(5, u64::max) as f64, HEIGHT);
        let edge = |bin: usize| axis.low + (axis.high - axis.low) * bin as f64 / counts.len() as f64;
        let bar = |(bin, &count): (usize, &u64)| {
            let tooltip = format!("{} to {}: {count} {unit}", short(edge(bin)), short(edge(bin + 1)));
            (axis.place(edge(bin)), WIDTH / counts.len() as f64 - 1.0, heights.place(count as f64).max(1.0), tooltip)
        };
        let bars = counts.iter().enumerate().filter(|(_, count)| **count > 0).map(bar).collect();
        Chart {
            x_title,
            y_title: unit.into(),
            x_ticks: axis.ticks(),
            y_ticks: heights.ticks(),
            bars,
            median: Some(axis.place(median)),
            ..Chart::default()
        }
    }
}

/// About one of each `count` items. An even step could take the same response of every row.
pub(super) fn one_in<T>(count: usize, items: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
    let is_drawn = move |index: u64| xxh3_64(&index.to_le_bytes()) <= u64::MAX / count.max(1) as u64;
    items.zip(0..).filter(move |&(_, index)| is_drawn(index)).map(|(item, _)| item)
}

pub(super) fn scatter(x_title: &str, y_title: &str, points: &[(f64, f64)]) -> Option<Chart> {
    let shown: Vec<_> = one_in(points.len().div_ceil(MOST_POINTS), points.iter()).collect();
    let axis = |mut values: Vec<(f64, u64)>, size| {
        values.sort_by(|a, b| a.0.total_cmp(&b.0));
        Axis::spanning(&values, size)
    };
    let x = axis(shown.iter().map(|point| (point.0, 1)).collect(), WIDTH);
    let y = axis(shown.iter().map(|point| (point.1, 1)).collect(), HEIGHT);
    (!shown.is_empty()).then(|| Chart {
        x_title: x_title.into(),
        y_title: y_title.into(),
        x_ticks: x.ticks(),
        y_ticks: y.ticks(),
        points: shown.iter().map(|point| (x.place(point.0), y.place(point.1))).collect(),
        ..Chart::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scatter_of_many_pairs_shows_both_sides() {
        let points = [(1.0, 0.0), (50.0, 1.0)].repeat(MOST_POINTS);
        let shown = scatter("length", "score", &points).unwrap().points;
        let on_the_right = shown.iter().filter(|point| point.0 > WIDTH / 2.0).count();
        assert!(on_the_right.abs_diff(MOST_POINTS / 2) < MOST_POINTS / 10);
    }
}
