//! What a job tells its user at the end.

use std::collections::BTreeMap;
use std::fmt::{self, Formatter};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tokenmill_data::Layout;
use tokenmill_model::Profile;

use crate::statistics::{counted, grouped, short};
use crate::tally::Tally;
use crate::{Agreement, Count, Statistics};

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
    pub notes: Vec<String>,
    pub counts: BTreeMap<Count, u64>,
    /// The share of a packed result that is not padding.
    pub fill: Option<f64>,
    pub statistics: BTreeMap<String, Statistics>,
    pub accuracy: Option<f64>,
    pub agreement: Option<Agreement>,
    pub agreement_by_group: BTreeMap<String, Agreement>,
    pub profile: Option<Profile>,
    pub device: Option<String>,
    pub dtype: Option<String>,
    pub seconds: f64,
    /// What only this command has to say.
    #[serde(flatten)]
    pub details: serde_json::Map<String, serde_json::Value>,
}

impl Summary {
    pub(crate) fn new(command: &str, tally: &Tally) -> Self {
        let (rows_dropped, agreement) =
            (tally.dropped.values().sum(), Some(tally.agreement).filter(|found| found.pairs > 0));
        Self {
            command: command.into(),
            rows_read: tally.rows_read,
            rows_written: tally.rows_read - rows_dropped,
            rows_dropped,
            dropped: tally.dropped.clone(),
            warnings: tally.warnings.clone(),
            counts: tally.counts.clone(),
            statistics: Statistics::of_counts(&tally.lengths)
                .map(|lengths| ("tokens".into(), lengths))
                .into_iter()
                .collect(),
            accuracy: agreement.map(Agreement::accuracy),
            agreement,
            agreement_by_group: tally.agreement_by_group.clone(),
            profile: Some(tally.profile.clone()).filter(|profile| profile.tokens > 0),
            device: (!tally.devices.is_empty()).then(|| Vec::from_iter(tally.devices.iter().cloned()).join(", ")),
            ..Self::default()
        }
    }

    /// Everything but the statistics, as lines that each have a heading.
    pub(crate) fn lines(&self) -> Vec<(&'static str, String)> {
        let kept = if self.output.is_some() { "written" } else { "kept" };
        let [read, written, dropped] = [self.rows_read, self.rows_written, self.rows_dropped].map(grouped);
        let mut lines = Vec::from_iter(self.layout.map(|layout| ("layout", layout.to_string())));
        lines.push(("rows", format!("{read} read, {written} {kept}, {dropped} dropped")));
        for (heading, counts) in [("dropped", &self.dropped), ("warning", &self.warnings)] {
            lines.extend(counts.iter().map(|(cause, &rows)| (heading, format!("{}: {cause}", counted(rows, "row")))));
        }
        let counts = self.counts.iter().map(|(&what, &count)| describe(what, count));
        let counts: Vec<String> = counts.chain(self.fill.map(|fill| format!("{:.2}% full", 100.0 * fill))).collect();
        lines.extend((!counts.is_empty()).then(|| ("counts", counts.join(", "))));
        if let Some(Profile { tokens, tokens_computed, .. }) = self.profile {
            let (saved, gain) = (grouped(tokens - tokens_computed), tokens as f64 / tokens_computed as f64);
            lines.push(("sharing", format!("{saved} of {} saved ({gain:.2}x)", counted(tokens, "token"))));
        }
        let percent =
            |found: &Agreement| format!("{:.2}% of {}", 100.0 * found.accuracy(), counted(found.pairs, "pair"));
        lines.extend(self.agreement.iter().map(|found| ("accuracy", percent(found))));
        lines.extend(
            self.agreement_by_group.iter().map(|(group, found)| ("accuracy", format!("{} in {group}", percent(found)))),
        );
        lines.extend(
            self.device.iter().zip(&self.dtype).map(|(device, dtype)| ("ran on", format!("{device} in {dtype}"))),
        );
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

/// Text from a dataset, with nothing in it that a terminal would act on.
pub(crate) fn printable(text: &str) -> String {
    let shown =
        |c: char| if c.is_control() && !"\n\t".contains(c) { c.escape_default().collect() } else { String::from(c) };
    text.chars().map(shown).collect()
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (heading, line) in self.lines() {
            writeln!(f, "{heading:<9} {}", printable(&line))?;
        }
        if let Some(first) = self.statistics.values().next() {
            let width = self.statistics.keys().map(String::len).max().unwrap_or(0);
            let cells = |cells: [String; 8]| cells.map(|cell| format!("{cell:>10}")).join(" ");
            writeln!(f, "\n{:width$} {}", "", cells(first.labelled().map(|(label, _)| label.into())))?;
            for (name, statistics) in &self.statistics {
                writeln!(f, "{name:width$} {}", cells(statistics.labelled().map(|(_, value)| short(value))))?;
            }
        }
        self.output.iter().try_for_each(|path| writeln!(f, "\nwrote {} in {:.1} s", path.display(), self.seconds))
    }
}
