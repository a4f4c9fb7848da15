//! `convert`: the rows in TRL's layouts.

use tokenmill_data::{Fields, InputOptions, Labelled, Layout};
use tokenmill_record::Warnings;

use super::trl_rows::{trl_fields, warn_of_weights};
use crate::input::{Chunk, Input, Pass, SurveyedColumns};
use crate::options::{JobSettings, OutputOptions};
use crate::output::{Destination, Plan, ResultTable};
use crate::{Context, Finished, Result};

const KTO_NOTE: &str = "TRL's `KTOTrainer` takes no `messages`. \
    `mix` writes labelled instructions as the `prompt` and `completion` that it needs";

/// The rows in TRL's layouts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Convert {
    pub input: InputOptions,
    pub output: OutputOptions,
    /// Source columns to copy to the result, or `all`.
    pub keep: Vec<String>,
    /// A system prompt, for the conversations that have none.
    pub system: Option<String>,
}

impl Convert {
    pub fn new(input: InputOptions) -> Self {
        Self { input, output: OutputOptions::default(), keep: Vec::new(), system: None }
    }

    pub fn run(&self, context: &Context) -> Result<Finished> {
        let destination = Destination::claim(&self.output, self.input.shard, context)?;
        let mut input = Input::open(&self.input, context)?;
        let reader = input.reader(&Layout::ALL)?;
        let kept = SurveyedColumns::kept(&mut input, &self.keep)?;
        // No trainer takes the text `False` for a label, and a CSV file has nothing but text.
        let is_text = |row: &Fields| row.get("label").is_some_and(|label| label.is_string());
        let keeps_label = kept.has("label") && !input.dataset.sample.iter().any(is_text);
        let convert = |fields, warnings: &mut Warnings| {
            let Labelled { mut record, label } = reader.read_labelled(fields, warnings)?;
            if let Some(system) = &self.system {
                record.default_system(system, warnings);
            }
            let mut fields = trl_fields(record, reader.layout);
            warn_of_weights(&fields, warnings);
            if let Some(label) = label
                && !keeps_label
            {
                fields.insert("label".into(), label.into());
            }
            Ok(fields)
        };
        let own = SurveyedColumns::converted(&input, |_, fields| convert(fields, &mut Warnings::default()))?;
        if own.has("messages") && own.has("label") {
            input.notes.push(KTO_NOTE.into());
        }
        let table = ResultTable::of_converted(destination.format, own, kept)?;
        input.notes.extend(table.note_on_kept_layout_columns());
        table.begin(destination, Plan::new(self.settings(), &input)?, Some(&input))?.fill(|output| {
            let pass = Pass {
                skip: output.tally().rows_read,
                is_kept: Some(&|name| table.keeps(name)),
                ..input.pass("converting")
            };
            input.process(
                pass,
                convert,
                |outcomes| table.converted_part(Chunk::from_iter(outcomes)),
                |part| output.write(part),
            )
        })
    }

    fn settings(&self) -> JobSettings {
        let Self { input: _, output: _, keep, system } = self;
        JobSettings::Convert { system: system.clone(), keep: keep.into() }
    }
}
