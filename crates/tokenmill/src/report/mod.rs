//! `report`: one self-contained page about a result. It has no script, and its template escapes every value.

mod charts;
mod scores;
mod section;
mod source;
mod token_losses;

use std::collections::BTreeMap;
use std::path::PathBuf;

use minijinja::value::Serde;
use scores::Scores;
use section::Section;
use serde_json::json;
use source::SourceRows;

use crate::account::wording::grouped;
use crate::output::{META, Meta, read_dropped, refuse_inputs, write_whole};
use crate::{Context, DroppedRow, Error, Finished, Result, Summary};

const DROPPED_SHOWN: usize = 5;
const FACTS_PER_HEADING: usize = 200;

/// One HTML page about a result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// What a job wrote.
    pub result: PathBuf,
    /// The page. By default it is the result's name with `.html` after it.
    pub out: Option<PathBuf>,
    /// Replace a page that exists.
    pub overwrite: bool,
    /// The job's input, if it has moved. The page takes texts and lengths from it.
    pub data: Vec<String>,
}

impl Report {
    pub fn new(result: impl Into<PathBuf>) -> Self {
        Self { result: result.into(), out: None, overwrite: false, data: Vec::new() }
    }

    pub fn run(&self, context: &Context) -> Result<Finished> {
        let started = std::time::Instant::now();
        let out = self.out.clone().unwrap_or_else(|| crate::output::beside(&self.result, "html"));
        if !out.extension().is_some_and(|extension| extension == "html" || extension == "htm") {
            return Err(Error::Usage(format!("{}: a report's name ends in .html", out.display())));
        }
        refuse_inputs(&out, std::slice::from_ref(&self.result))?;
        if out.exists() && !self.overwrite {
            return Err(Error::Usage(format!("{} exists. `--overwrite` replaces it", out.display())));
        }
        let meta = Meta::read(&self.result)?.ok_or_else(|| {
            Error::at(&self.result, format!("its .{META} file is missing. Is it the result of a job?"))
        })?;
        let scores = Scores::read(&self.result, &meta)?;
        let mut summary = meta.summary.clone();
        let source =
            match SourceRows::read(&self.result, &meta, &self.data, &scores.rows, &scores.shown_rows(), context) {
                Err(error) if self.data.is_empty() && !matches!(error, Error::Interrupted) => {
                    summary.notes.push(format!(
                        "the page shows no texts. Pass the job's input as `--data` to show them ({error})"
                    ));
                    SourceRows::default()
                }
                source => source?,
            };
        let coloured = scores.token_losses.coloured(&self.result, &meta, context).unwrap_or_else(|error| {
            summary.notes.push(format!("the page shows no tokens: {error}"));
            Vec::new()
        });
        let mut sections = scores.sections(&source);
        sections.extend(Section::of_counts(
            "Token lengths",
            "The tokens in each text, without padding.",
            ("tokens", "texts"),
            &meta.tally.lengths,
        ));
        sections.extend(Section::of_counts(
            "Packing fill",
            "The share of each row that is not padding.",
            ("percent full", "rows"),
            &meta.tally.fills,
        ));

        let data = meta.plan.input.iter().flat_map(|input| &input.data).map(|name| name.rsplit('/').next());
        let page = json!({
            "name": self.result.file_name().map(|name| name.to_string_lossy()),
            "meta": {"command": meta.plan.command, "started": meta.started.date(), "version": meta.tokenmill_version},
            "model": meta.plan.model.adapter.as_ref().or(meta.plan.model.name.as_ref()).or(meta.plan.model.tokenizer.as_ref()),
            "data": Vec::from_iter(data.take(3)),
            "facts": facts(&summary),
            "sections": sections,
            "galleries": scores.galleries(&source),
            "coloured": coloured,
            "dropped": self.dropped(&meta)?,
        });
        let environment = minijinja::Environment::new();
        let html = environment
            .render_named_str("page.html", include_str!("page.html"), Serde(page))
            .expect("the page's template is sound");
        write_whole(&out, &html)?;
        summary.output = Some(out);
        summary.seconds = started.elapsed().as_secs_f64();
        Ok(Finished { summary, ..Finished::default() })
    }

    /// Each reason, with its count and its first rows.
    fn dropped(&self, meta: &Meta) -> Result<Vec<(String, String, Vec<DroppedRow>)>> {
        let mut examples: BTreeMap<String, Vec<DroppedRow>> = BTreeMap::new();
        for row in read_dropped(&self.result)? {
            let row = row?;
            let shown = examples.entry(row.reason.clone()).or_default();
            if shown.len() < DROPPED_SHOWN {
                shown.push(DroppedRow { detail: format!("{:.400}", row.detail), ..row });
            }
        }
        Ok(meta
            .tally
            .dropped
            .iter()
            .map(|(reason, &rows)| (reason.clone(), grouped(rows), examples.remove(reason).unwrap_or_default()))
            .collect())
    }
}

/// The summary's lines. There may be a group for each row, and the page must not grow with those.
fn facts(summary: &Summary) -> Vec<(&'static str, String)> {
    let mut facts = Vec::new();
    for lines in summary.lines().chunk_by(|(heading, _), (next, _)| heading == next) {
        facts.extend(lines.iter().take(FACTS_PER_HEADING).map(|(heading, line)| (*heading, format!("{line:.600}"))));
        if let Some(&(heading, _)) = lines.get(FACTS_PER_HEADING) {
            let rest = grouped((lines.len() - FACTS_PER_HEADING) as u64);
            facts.push((heading, format!("and {rest} more, which are in the result's .{META} file")));
        }
    }
    facts
}
