//! What a job tells its user at the end.

use std::collections::BTreeMap;
use std::fmt::{self, Formatter};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tokenmill_model::Profile;

use super::wording::{counted, grouped, printable, short};
use super::{Agreement, Count, Layout, Likelihood, Statistics, Tally};

/// The title of the statistics of the texts' lengths.
pub(crate) const TOKEN_LENGTHS: &str = "tokens";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    pub command: String,
    pub output: Option<PathBuf>,
    pub layout: Option<Layout>,
    pub rows_read: u64,
    /// The source rows that the result holds.
    pub rows_written: u64,
    pub rows_dropped: u64,
    /// Rows by reason.
    pub dropped: BTreeMap<String, u64>,
    pub warnings: BTreeMap<String, u64>,
    /// The first row that got each warning.
    #[serde(default)]
    pub first_warned: BTreeMap<String, u64>,
    pub notes: Vec<String>,
    pub counts: BTreeMap<Count, u64>,
    /// The share of a packed result that is not padding.
    pub fill: Option<f64>,
    pub statistics: BTreeMap<String, Statistics>,
    pub accuracy: Option<f64>,
    pub agreement: Option<Agreement>,
    pub agreement_by_group: BTreeMap<String, Agreement>,
    /// Of all the counted tokens together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub perplexity: Option<f64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub perplexity_by_group: BTreeMap<String, f64>,
    pub profile: Option<Profile>,
    pub device: Option<String>,
    pub dtype: Option<String>,
    pub seconds: f64,
    /// What only this command has to say.
    #[serde(flatten)]
    pub details: serde_json::Map<String, serde_json::Value>,
}

impl Summary {
    pub(crate) fn new(
        command: &str,
        layout: Option<tokenmill_data::Layout>,
        tally: &Tally,
        notes: Vec<String>,
    ) -> Self {
        let rows_dropped = tally.dropped.values().sum();
        let mut summary = Self {
            command: command.into(),
            layout: layout.and_then(Layout::of),
            rows_read: tally.rows_read,
            rows_written: tally.rows_read - rows_dropped,
            rows_dropped,
            dropped: tally.dropped.clone(),
            warnings: tally.warnings.clone(),
            first_warned: tally.first_warned.clone(),
            notes,
            counts: tally.counts.clone(),
            agreement_by_group: tally.agreement_by_group.clone(),
            perplexity: tally.likelihood.map(Likelihood::perplexity),
            perplexity_by_group: tally
                .likelihood_by_group
                .iter()
                .map(|(group, own)| (group.clone(), own.perplexity()))
                .collect(),
            ..Self::default()
        };
        if let Some(lengths) = Statistics::of_counts(&tally.lengths) {
            summary.statistics.insert(TOKEN_LENGTHS.into(), lengths);
        }
        if tally.agreement.pairs > 0 {
            summary.accuracy = Some(tally.agreement.accuracy());
            summary.agreement = Some(tally.agreement);
        }
        if tally.profile.tokens > 0 {
            summary.profile = Some(tally.profile.clone());
        }
        if !tally.devices.is_empty() {
            summary.device = Some(Vec::from_iter(tally.devices.iter().cloned()).join(", "));
        }
        summary
    }

    /// Everything but the statistics, as lines that each have a heading.
    pub(crate) fn lines(&self) -> Vec<(&'static str, String)> {
        let mut lines = Vec::new();
        if let Some(layout) = self.layout {
            lines.push(("layout", layout.to_string()));
        }
        let kept = if self.output.is_some() { "written" } else { "kept" };
        let [read, written, dropped] = [self.rows_read, self.rows_written, self.rows_dropped].map(grouped);
        lines.push(("rows", format!("{read} read, {written} {kept}, {dropped} dropped")));
        for (reason, &rows) in &self.dropped {
            lines.push(("dropped", format!("{}: {reason}", counted(rows, "row"))));
        }
        for (warning, &rows) in &self.warnings {
            let first = self.first_warned.get(warning).map(|row| format!(" (first in row {row})"));
            lines.push(("warning", format!("{}: {warning}{}", counted(rows, "row"), first.unwrap_or_default())));
        }
        let mut counts: Vec<String> = self.counts.iter().map(|(&what, &count)| describe(what, count)).collect();
        if let Some(fill) = self.fill {
            counts.push(format!("{:.2}% full", 100.0 * fill));
        }
        if !counts.is_empty() {
            lines.push(("counts", counts.join(", ")));
        }
        if let Some(Profile { tokens, tokens_computed, .. }) = self.profile {
            let saved = grouped(tokens - tokens_computed);
            let gain = tokens as f64 / tokens_computed as f64;
            lines.push(("sharing", format!("{saved} of {} saved ({gain:.2}x)", counted(tokens, "token"))));
        }
        let percent =
            |found: &Agreement| format!("{:.2}% of {}", 100.0 * found.accuracy(), counted(found.pairs, "pair"));
        if let Some(agreement) = &self.agreement {
            lines.push(("accuracy", percent(agreement)));
        }
        for (group, agreement) in &self.agreement_by_group {
            lines.push(("accuracy", format!("{} in {group}", percent(agreement))));
        }
        if let Some(perplexity) = self.perplexity {
            lines.push(("corpus", format!("a perplexity of {}", short(perplexity))));
        }
        for (group, &perplexity) in &self.perplexity_by_group {
            lines.push(("group", format!("a perplexity of {} in {group}", short(perplexity))));
        }
        if let (Some(device), Some(dtype)) = (&self.device, &self.dtype) {
            lines.push(("ran on", format!("{device} in {dtype}")));
        }
        lines.extend(self.notes.iter().map(|note| ("note", note.clone())));
        lines
    }
}

fn describe(what: Count, count: u64) -> String {
    match what {
        Count::Texts => counted(count, "text"),
        Count::Messages => counted(count, "message"),
        Count::Duplicates => counted(count, "duplicate row"),
        Count::Tokens => counted(count, "token"),
        Count::LearnedTokens => format!("{} learned", grouped(count)),
        Count::TokensCut => format!("{} cut off", grouped(count)),
        Count::Padding => format!("{} of padding", grouped(count)),
        Count::Splits => counted(count, "split"),
        Count::PackedRows => counted(count, "packed row"),
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (heading, line) in self.lines() {
            // A line break in a user's text must not pass for a heading.
            writeln!(f, "{heading:<9} {}", printable(&line).replace('\n', &format!("\n{:10}", "")))?;
        }
        if let Some(first) = self.statistics.values().next() {
            let width = self.statistics.keys().map(String::len).max().unwrap_or(0);
            let cells = |cells: [String; 8]| cells.map(|cell| format!("{cell:>10}")).join(" ");
            writeln!(f, "\n{:width$} {}", "", cells(first.labelled().map(|(label, _)| label.into())))?;
            for (name, statistics) in &self.statistics {
                writeln!(
                    f,
                    "{:width$} {}",
                    printable(name),
                    cells(statistics.labelled().map(|(_, value)| short(value)))
                )?;
            }
        }
        if let Some(path) = &self.output {
            writeln!(f, "\nwrote {} in {:.1} s", path.display(), self.seconds)?;
        }
        Ok(())
    }
}
