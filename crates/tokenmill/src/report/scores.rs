//! A result's scores, and what the page makes of them.

use std::path::Path;

use serde::Serialize;
use tokenmill_data::Unread;
use tokenmill_data::sink::reread_rows;

use super::charts::{one_in, scatter};
use super::section::Section;
use super::source::{SourceRows, Texts};
use super::token_losses::TokenLosses;
use crate::account::margins;
use crate::account::wording::short;
use crate::output::Meta;
use crate::output::stored::{self, INDEX_COLUMNS, row_index};
use crate::{Error, Result};

const PAIRS_SHOWN: usize = 5;
const LABELS_SHOWN: usize = 24;
/// A row's pairs grow as the square of its responses, so of more than this a sample is shown.
const MAX_MARGINS: usize = 1 << 22;

/// The names that a column may have, and what it means. The first that a result has orders its galleries.
const KNOWN: [(&[&str], &str); 8] = [
    (
        &["ln_ches", "ln_ches_scores"],
        "CHES, normalised by the responses' lengths. The higher it is, the more DPO may displace the chosen response.",
    ),
    (&["ches", "ches_scores"], "Centered hidden embedding similarity. Its size grows with the responses' lengths."),
    (
        &["last_hidden_inner_product", "last_hidden_embedding_inner_prods"],
        "The inner product of the two texts' last hidden states.",
    ),
    (
        &["edit_distance", "minus_normalized_edit_distances"],
        "The token edits between the responses, divided by the longer one's length.",
    ),
    (&["scores"], "The score of each text: a reward, a classifier's logit or a judge's log-probability."),
    (&["logprobs"], "The summed log-probability of each response."),
    (&["perplexities"], "How surprising each response is to the model. Garbled and off-topic texts lie at the top."),
    (
        &["ifd"],
        "Each response's perplexity with its prompt, divided by that without. At 1 and above, the prompt does not help.",
    ),
];

#[derive(Default)]
pub(super) struct Scores {
    pub rows: Vec<u64>,
    columns: Vec<Column>,
    pub token_losses: TokenLosses,
}

struct Column {
    title: String,
    name: &'static str,
    /// Which of each response's several scores it is.
    label: Option<usize>,
    about: &'static str,
    /// One for each row, or one for each response.
    values: Vec<Vec<f64>>,
}

#[derive(Serialize)]
pub(super) struct Gallery<'a> {
    title: &'static str,
    cards: Vec<Card<'a>>,
}

#[derive(Serialize)]
struct Card<'a> {
    row: u64,
    caption: String,
    texts: &'a Texts,
}

impl Scores {
    pub fn read(result: &Path, meta: &Meta) -> Result<Self> {
        let settings = &meta.plan.settings;
        if !["similarity", "score", "logprobs"].contains(&settings.job.command()) && settings.also.is_empty() {
            return Ok(Self::default());
        }
        let mut scores = Self::default();
        for (names, about) in KNOWN {
            let Some(&name) = names
                .iter()
                .find(|name| meta.columns.iter().any(|column| column == *name) && !meta.plan.has_kept(name))
            else {
                continue;
            };
            let column = |title, label| Column { title, name, label, about, values: Vec::new() };
            let labels = if name == "scores" { &meta.plan.model.labels[..] } else { &[] };
            let of_labels = labels.iter().take(LABELS_SHOWN).enumerate();
            scores.columns.extend(of_labels.map(|(index, label)| column(format!("{name}: {label}"), Some(index))));
            if labels.is_empty() {
                scores.columns.push(column(name.into(), None));
            }
        }
        let is_shown = |name: &str| {
            let is_score = scores.columns.iter().any(|column| column.name == name);
            is_score || INDEX_COLUMNS.contains(&name) || TokenLosses::COLUMNS.contains(&name)
        };
        reread_rows(result, meta.format, &Unread::of(&meta.columns, is_shown), |fields| {
            scores.rows.push(row_index(&fields).ok_or_else(|| Error::at(result, "it has no column `row`"))?);
            for column in &mut scores.columns {
                column.values.push(stored::scores(fields.get(column.name), column.label));
            }
            scores.token_losses.offer(&fields);
            Ok::<_, Error>(())
        })?;
        Ok(scores)
    }

    pub fn sections(&self, source: &SourceRows) -> Vec<Section> {
        let mut sections = Vec::new();
        for Column { title: name, about, values, .. } in &self.columns {
            let is_per_response = values.iter().any(|values| values.len() > 1);
            let Some(mut section) =
                Section::of_values(name, about, if is_per_response { "responses" } else { "rows" }, values.concat())
            else {
                continue;
            };
            let facts =
                || self.rows.iter().zip(values).filter_map(|(row, values)| Some((source.facts.get(row)?, values)));
            let points = facts().flat_map(|(facts, values)| {
                facts.characters.iter().map(|&length| length as f64).zip(values.iter().copied())
            });
            let axis = if is_per_response {
                "characters in the response"
            } else {
                "characters in the first response, or the document"
            };
            section.charts.extend(scatter(axis, name, &points.collect::<Vec<_>>()));
            sections.push(section);
            // A lower one is the better, so a margin would read the wrong way round.
            if ["perplexities", "ifd"].contains(&name.as_str()) {
                continue;
            }
            let (unit, margins) = sampled(|| facts().flat_map(|(facts, values)| margins(&facts.ranks, values)));
            let about = "The preferred response's value minus the other's. Above 0, the preferred one has more.";
            sections.extend(Section::of_values(&format!("margin of {name}"), about, unit, margins));
        }
        sections
    }

    pub fn shown_rows(&self) -> Vec<u64> {
        self.extremes().concat().into_iter().map(|(row, _)| row).collect()
    }

    /// The rows at each end of the leading column, with the values that put them there.
    fn extremes(&self) -> [Vec<(u64, &[f64])>; 2] {
        let key = |values: &[f64]| values[0] - values.get(1).unwrap_or(&0.0);
        let values = self.columns.first().into_iter().flat_map(|column| column.values.iter().map(Vec::as_slice));
        // Beside pairs, a lone response leads no other.
        let width = if values.clone().any(|values| values.len() == 2) { 2 } else { 1 };
        let mut rows: Vec<_> =
            self.rows.iter().copied().zip(values).filter(|(_, values)| values.len() == width).collect();
        rows.sort_by(|a, b| key(b.1).total_cmp(&key(a.1)));
        let shown = PAIRS_SHOWN.min(rows.len().div_ceil(2));
        [rows[..shown].into(), rows[shown..].iter().rev().take(shown).copied().collect()]
    }

    pub fn galleries<'a>(&self, source: &'a SourceRows) -> Vec<Gallery<'a>> {
        let Some(Column { title: name, .. }) = self.columns.first() else { return Vec::new() };
        let titles = if name.starts_with("ln_ches") {
            ["The most similar pairs", "The least similar pairs"]
        } else {
            ["Where the first response leads by most", "Where the first response leads by least"]
        };
        let card = |(row, values): (u64, &[f64])| {
            let caption =
                format!("{name} {}", values.iter().map(|&value| short(value)).collect::<Vec<_>>().join(" against "));
            Some(Card { row, caption, texts: source.texts.get(&row)? })
        };
        let galleries = titles
            .into_iter()
            .zip(self.extremes())
            .map(|(title, rows)| Gallery { title, cards: rows.into_iter().filter_map(card).collect() });
        galleries.filter(|gallery| !gallery.cards.is_empty()).collect()
    }
}

/// All the margins, or about [`MAX_MARGINS`] of them, and what the page calls them.
fn sampled<I: Iterator<Item = f64>>(margins: impl Fn() -> I) -> (&'static str, Vec<f64>) {
    let share = margins().count().div_ceil(MAX_MARGINS);
    (if share > 1 { "sampled pairs" } else { "pairs" }, one_in(share, margins()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_margins_are_sampled_from_all_of_a_rows_pairs_alike() {
        let of_rows = |rows| sampled(|| std::iter::repeat_n([1.0, 2.0, 6.0], rows).flatten());
        assert_eq!(of_rows(1), ("pairs", vec![1.0, 2.0, 6.0]));
        let (unit, margins) = of_rows(MAX_MARGINS);
        assert_eq!(unit, "sampled pairs");
        assert!(margins.len().abs_diff(MAX_MARGINS) < MAX_MARGINS / 100);
        assert!((margins.iter().sum::<f64>() / margins.len() as f64 - 3.0).abs() < 0.01);
    }
}
