//! Runs of words that rows share with a test set.

use std::path::PathBuf;

use foldhash::{HashMap, HashSet};
use serde_json::Value;
use tokenmill_data::{Fields, InputSettings, transcript};

use super::Dedup;
use super::words::{hash_of_run, unescaped, words_of};
use crate::account::wording::counted;
use crate::input::Input;
use crate::{Context, Error, Result};

const RUN_WORDS: usize = 13;
/// A test text that is shorter than a run counts as a whole, down to this many words.
const LEAST_WORDS: usize = 8;

/// A test set, and a row of it.
pub(super) type TestRow = (usize, u64);

#[derive(Default)]
pub(super) struct TestSets {
    pub names: Vec<String>,
    pub settings: Vec<InputSettings>,
    pub files: Vec<PathBuf>,
    pub notes: Vec<String>,
    /// The first words of every run, so that most places in a text cost one lookup.
    openings: HashSet<u64>,
    runs: HashMap<u64, TestRow>,
}

impl TestSets {
    /// They take the rules for bad rows from the job's own input.
    pub fn read(job: &Dedup, context: &Context) -> Result<Self> {
        let context = Context { rows: None, ..context.clone() };
        let mut sets = Self::default();
        for (set, options) in job.against.iter().enumerate() {
            let mut options = options.clone();
            options.skip_bad_rows |= job.input.skip_bad_rows;
            options.max_row_bytes = options.max_row_bytes.max(job.input.max_row_bytes);
            let input = Input::open(&options, &context)?;
            sets.add(&input, job.against_names.get(set).unwrap_or(&input.dataset.source.name))?;
        }
        Ok(sets)
    }

    fn add(&mut self, input: &Input, name: &str) -> Result<()> {
        let set = self.names.len();
        let mut rows = 0;
        let mut short_rows = 0;
        let mut bad_rows = Vec::new();
        let runs = |fields: Fields, _: &mut _| Ok(runs_of(&fields.into()));
        input.process(input.pass("indexing"), runs, Ok, |outcomes| {
            for outcome in outcomes {
                let Ok(runs) = outcome.result else {
                    bad_rows.push(outcome.row);
                    continue;
                };
                rows += 1;
                short_rows += u64::from(runs.is_empty());
                for (opening, run) in runs {
                    self.openings.insert(opening);
                    self.runs.entry(run).or_insert((set, outcome.row));
                }
            }
            Ok(())
        })?;
        let too_short = format!("no text of {LEAST_WORDS} words or more, so nothing can overlap");
        if short_rows == rows {
            return Err(Error::Failed(format!("{name} has {too_short} it")));
        }
        if short_rows > 0 {
            self.notes.push(format!("{name} has {} with {too_short} there", counted(short_rows, "row")));
        }
        if let Some(first) = bad_rows.first() {
            let rows = counted(bad_rows.len() as u64, "malformed row");
            self.notes.push(format!("{name} has {rows}, so nothing can overlap there. The first is row {first}"));
        }
        self.notes.extend(input.notes.iter().map(|note| format!("{name}: {note}")));
        self.names.push(name.into());
        self.settings.push(input.settings()?);
        self.files.extend(input.dataset.source.local_paths());
        Ok(())
    }

    /// The test row that the earliest shared run is from.
    pub fn overlap(&self, words: &[u64]) -> Option<TestRow> {
        if self.runs.is_empty() {
            return None;
        }
        for (start, opening) in words.windows(LEAST_WORDS).enumerate() {
            if self.openings.contains(&hash_of_run(opening)) {
                let mut runs = (LEAST_WORDS..=RUN_WORDS).filter_map(|length| words.get(start..start + length));
                if let Some(&row) = runs.find_map(|run| self.runs.get(&hash_of_run(run))) {
                    return Some(row);
                }
            }
        }
        None
    }
}

/// The hashes of each run's first words, and of the whole run.
fn runs_of(row: &Value) -> Vec<(u64, u64)> {
    let texts = long_texts(row);
    let runs = texts.iter().flat_map(|words| words.windows(RUN_WORDS.min(words.len())));
    runs.map(|run| (hash_of_run(&run[..LEAST_WORDS]), hash_of_run(run))).collect()
}

/// The words of each text in a row that has enough of them. A test set needs no layout.
fn long_texts(row: &Value) -> Vec<Vec<u64>> {
    let mut texts = Vec::new();
    for text in strings(row) {
        texts.push(words_of(text));
        // A tool's JSON is searched without its escapes, and any other message with them.
        if let Ok(json) = serde_json::from_str(text) {
            texts.push(words_of(&unescaped(&json)));
            texts.extend(strings(&json).into_iter().map(words_of));
        }
        // A short turn counts only as a text of its own.
        if transcript::is_transcript(text) {
            texts.extend(transcript::turns(text).iter().map(|turn| words_of(&turn.content)));
        }
    }
    texts.retain(|words| words.len() >= LEAST_WORDS);
    texts
}

/// At any depth.
fn strings(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().flat_map(strings).collect(),
        Value::Object(fields) => fields.values().flat_map(strings).collect(),
        Value::String(text) => vec![text],
        _ => Vec::new(),
    }
}
