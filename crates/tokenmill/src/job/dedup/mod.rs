//! `dedup`: the source rows, less copies and those that overlap a test set.

mod crowd;
mod near;
mod overlap;
mod search;
mod words;

use overlap::TestSets;
use tokenmill_data::{Dataset, Fields, InputOptions, Layout, Reader, Selection};
use tokenmill_record::quoted;
use xxhash_rust::xxh3::Xxh3;

use crate::input::{Chunk, Input, Pass, SurveyedColumns};
use crate::options::{JobSettings, OutputOptions};
use crate::output::{Destination, Plan, ResultTable};
use crate::{Context, Error, Finished, Result};

/// The source rows as they are, less those whose conversations equal an earlier row's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Dedup {
    pub input: InputOptions,
    /// Also drop a row whose word 5-grams have at least this Jaccard similarity with an earlier row's.
    pub near: Option<f64>,
    /// Also drop a row that shares a run of 13 words with a text in one of these.
    pub against: Vec<InputOptions>,
    /// What the notes and the dropped rows call each of `against`. By default, its source's name.
    pub against_names: Vec<String>,
    pub output: OutputOptions,
    /// Source columns to carry along. By default, all.
    pub keep: Vec<String>,
}

impl Dedup {
    pub fn new(input: InputOptions) -> Self {
        Self {
            input,
            near: None,
            against: Vec::new(),
            against_names: Vec::new(),
            output: OutputOptions::default(),
            keep: Vec::new(),
        }
    }

    pub fn run(&self, context: &Context) -> Result<Finished> {
        if let Some(near) = self.near
            && !(near > 0.0 && near <= 1.0)
        {
            return Err(Error::Usage(format!(
                "`--near {near}`: expected a similarity above 0 and at most 1, such as 0.8"
            )));
        }
        let destination = Destination::claim(&self.output, self.input.shard, context)?;
        // A row's original may lie in any shard, so each compares them all.
        let mut options = self.input.clone();
        options.shard = None;
        let mut input = Input::open(&options, context)?;
        let source_notes = input.notes.clone();
        let reader = input.reader(&Layout::ALL)?;
        let test_sets = TestSets::read(self, context)?;
        // The reader's notes are about what it leaves out, and here nothing is.
        input.notes = [source_notes, test_sets.notes.clone()].concat();
        input.notes.extend(note_on_uncompared_columns(&reader));
        let repeats = search::repeats(&input, &reader, self.near, &test_sets, destination.spill()?)?;
        input.notes.extend(repeats.note);
        let kept = SurveyedColumns::kept_or_all(&mut input, &self.keep)?;
        let table = ResultTable::of_converted(destination.format, SurveyedColumns::default(), kept)?;

        let mut plan = Plan::new(self.settings(&test_sets), &input)?;
        let mut verdicts = Xxh3::new();
        repeats.rows.iter().for_each(|(_, repeat)| verdicts.update(&[repeat.is_some().into()]));
        plan.settings.scores = Some(verdicts.digest());
        plan.reads.extend(test_sets.files.iter().cloned());
        plan.set_shard(self.input.shard);
        let mut rows = &repeats.rows[..];
        if let Some(shard) = self.input.shard {
            let share = shard.of(rows.len() as u64);
            rows = &rows[share.start as usize..share.end as usize];
            if rows.is_empty() {
                return Err(Dataset::no_rows(&input.dataset.source, Some(shard)).into());
            }
            input.dataset.selection = Selection::of_rows(rows.iter().map(|&(row, _)| row).collect());
        }

        table.begin(destination, plan, Some(&input))?.fill(|output| {
            let pass = Pass {
                skip: output.tally().rows_read,
                is_kept: Some(&|name| table.keeps(name)),
                ruled_out: &|position, row| Some(rows.get(position)?.1?.describe(row, &test_sets)),
                ..input.pass("writing")
            };
            input.process(
                pass,
                |fields, _| reader.read(fields, &mut Default::default()).map(|_| Fields::new()),
                |outcomes| table.converted_part(Chunk::from_iter(outcomes)),
                |part| output.write(part),
            )
        })
    }

    fn settings(&self, test_sets: &TestSets) -> JobSettings {
        let Self { input: _, output: _, against: _, against_names: _, near, keep } = self;
        JobSettings::Dedup { near: *near, against: test_sets.settings.clone(), keep: keep.into() }
    }
}

fn note_on_uncompared_columns(reader: &Reader) -> Option<String> {
    let unused = reader.unused_in_order();
    (!unused.is_empty()).then(|| format!("the rows are compared without {}", quoted(unused)))
}
