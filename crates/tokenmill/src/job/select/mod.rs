//! `select`: the source rows that scores or a condition pick.

mod choice;
mod formula;
mod join;
mod origin;
mod rows;
mod score_table;
mod sides;
mod verdicts;

pub use choice::{Choice, Rank, Scores};
use join::Join;
use rows::OwnColumns;
use score_table::ScoreFile;
use sides::KeptSides;
use tokenmill_data::sink::Format;
use tokenmill_data::{Dataset, Fields, InputOptions, Layout, Reader, Selection};
use tokenmill_record::{Chat, Record, Rejection, Warning, Warnings};
use verdicts::{LAYOUTS_WITH_CHOICE, Verdicts};
use xxhash_rust::xxh3::xxh3_64;

use super::trl_rows::warn_of_weights;
use crate::input::{Chunk, Input, Pass, SurveyedColumns};
use crate::options::{JobSettings, OutputOptions, SelectedResponses};
use crate::output::{Destination, IDS, Output, Plan, ResultTable};
use crate::{Context, Error, Finished, Result};

/// The source rows that scores or a condition pick, in the source's order.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Select {
    pub input: InputOptions,
    pub choice: Choice,
    pub output: OutputOptions,
    /// Source columns to copy to the result, or `all`. By default all are kept, unless responses are picked.
    pub keep: Vec<String>,
    /// Write the results' columns too.
    pub with_scores: bool,
}

impl Select {
    pub fn new(input: InputOptions, choice: Choice) -> Self {
        Self { input, choice, output: OutputOptions::default(), keep: Vec::new(), with_scores: false }
    }

    pub fn run(&self, context: &Context) -> Result<Finished> {
        let choice = &self.choice;
        choice.check()?;
        let destination = Destination::claim(&self.output, self.input.shard, context)?;
        // Work that the first release began is finished with the rows and columns that it has.
        let lists_all = destination.earlier_settings().is_none_or(|earlier| earlier.job != self.settings(false));
        let files: Vec<ScoreFile> = choice.scores.iter().map(ScoreFile::open).collect::<Result<_>>()?;
        origin::check_shards(&files)?;
        let options = self.input_options(&files);
        let mut input = Input::open(&options, context)?;
        input.notes.extend(self.note_on_inherited_options(&options, &files));
        let by = choice.goes_by(self.with_scores && !files.iter().any(ScoreFile::has_default_value));
        let join = Join::new(&mut input, files, choice.condition.as_deref(), by, self.with_scores, &destination)?;
        let mut verdicts = Verdicts::evaluate(choice, &join, &input)?;
        if input.dataset.selection.most_rows().is_none() {
            // Without a bound, the verdicts reach to the source's last row.
            let source_rows = verdicts.rows().last().map_or(0, |last| last + 1);
            input.notes.extend(join.notes_on_rows_past(source_rows));
        }
        let reader = self.response_reader(&verdicts, &mut input)?;
        if let Some(reader) = &reader {
            self.check_responses(&join, &options, reader)?;
        }
        verdicts.narrow(choice, by, &mut input)?;

        let has_own_pairs = input.layout.is_some_and(|layout| Layout::PAIRS.contains(&layout));
        let own = OwnColumns::new(&join, choice.responses, has_own_pairs && lists_all, self.with_scores)?;
        input.notes.extend(own.notes_on_labels());
        if reader.is_none() {
            input.notes.extend(own.note_on_displaced_ratings(&input.dataset.sample));
        }
        let picked = verdicts.picked_or_tied();
        input.dataset.selection = Selection::of_rows(picked.clone());
        let table = self.table(&mut input, reader.as_ref(), &own, &verdicts, destination.format)?;
        let swaps_sides = has_own_pairs && verdicts.picked().any(|(_, scored)| scored.is_swapped());
        let kept_sides = KeptSides::new(&table, swaps_sides);
        if swaps_sides {
            input.notes.extend(kept_sides.note_on_sides());
        }
        if reader.is_some() && verdicts.reorders(choice.responses) {
            let most = verdicts.picked().map(|(_, scored)| scored.count).max().unwrap_or_default();
            input.notes.extend(kept_sides.note_on_lists(&input.dataset.sample, most));
        }

        let mut plan = self.plan(&input, &join, &picked, lists_all)?;
        if let Some(file) = own.result_with_ids() {
            plan.token_origin = origin::of_ids(file, reader.is_some().then_some(choice.responses));
        } else if table.keeps(IDS) && verdicts.picked().any(|(_, scored)| scored.best > 0) {
            // The source's ids stay in its order. So, as in ranked rows, the first need not be the best.
            plan.token_origin.get_or_insert_default().layout = Some(Layout::Ranked);
        }
        let listed = if lists_all { verdicts.rows().collect() } else { picked.clone() };
        let own_rows = self.own_rows(listed, &picked);
        if own_rows.is_empty() {
            return Err(Dataset::no_rows(&input.dataset.source, self.input.shard).into());
        }
        input.dataset.selection = Selection::of_rows(own_rows);

        let is_swapped = |row| swaps_sides && verdicts.scored(row).is_swapped();
        plan.kept_columns = kept_sides.unswapped_names();
        Output::begin(destination, plan, &table.table, Some(&input))?.fill(|output| {
            let pass = Pass {
                skip: output.tally().rows_read,
                is_kept: Some(&|name| table.keeps(name)),
                ruled_out: &|_, row| verdicts.dropped(row),
                ..input.pass("selecting")
            };
            input.process_indexed(
                pass,
                |row, fields, warnings| {
                    let chat = read_chat(reader.as_ref(), fields, warnings)?;
                    let scored = verdicts.scored(row);
                    if chat.as_ref().is_some_and(|chat| scored.count > chat.responses.len()) {
                        return Err(Rejection::Dropped("more scores than responses"));
                    }
                    if chat.as_ref().is_some_and(|chat| scored.count < chat.responses.len()) {
                        warnings.add(Warning::FewerValues);
                    }
                    own.of(row, chat, scored).inspect(|fields| warn_of_weights(fields, warnings))
                },
                |mut outcomes| {
                    for outcome in outcomes.iter_mut().filter(|outcome| is_swapped(outcome.row)) {
                        kept_sides.swap(&mut outcome.kept);
                    }
                    table.converted_part(Chunk::from_iter(outcomes))
                },
                |part| output.write(part),
            )
        })
    }

    /// Fails unless the values that are used or written are for the responses that `reader` gives, in their order.
    fn check_responses(&self, join: &Join, options: &InputOptions, reader: &Reader) -> Result<()> {
        for (result, file) in join.files.iter().enumerate() {
            if self.with_scores || join.by.as_ref().is_some_and(|by| !by.result_columns(result).is_empty()) {
                origin::check_responses(file, options, reader.layout)?;
            }
        }
        origin::check_order(join, reader)
    }

    /// The input has the picked rows selected, whose values give the columns their types.
    fn table(
        &self,
        input: &mut Input,
        reader: Option<&Reader>,
        own: &OwnColumns,
        verdicts: &Verdicts,
        format: Format,
    ) -> Result<ResultTable> {
        let mut own_types = SurveyedColumns::default();
        if reader.is_some() || self.with_scores {
            own_types = SurveyedColumns::converted(input, |row, fields| {
                let chat = read_chat(reader, fields, &mut Warnings::default())?;
                own.of_any_response(row, chat, verdicts.scored(row))
            })?;
            own.keep_number_types(&mut own_types);
        }
        let mut kept = match reader {
            Some(_) => SurveyedColumns::kept(input, &self.keep)?,
            None => SurveyedColumns::kept_or_all(input, &self.keep)?,
        };
        if reader.is_some() && self.choice.responses == SelectedResponses::Best {
            kept.renames_layout_columns = self.keep == ["all"];
        } else if input.layout == Some(Layout::Ranked) && !self.keep.is_empty() {
            input.notes.push("if the source's responses are kept, read this result with `--layout pair`".into());
        }
        let table = ResultTable::of_converted(format, own_types, kept)?;
        if reader.is_some() {
            input.notes.extend(table.note_on_kept_layout_columns());
        }
        Ok(table)
    }

    fn plan(&self, input: &Input, join: &Join, picked: &[u64], lists_all: bool) -> Result<Plan> {
        let mut plan = Plan::new(self.settings(lists_all), input)?;
        let mut decisive = picked.to_vec();
        if lists_all {
            decisive.extend(join.fingerprints());
        }
        plan.settings.scores = Some(xxh3_64(bytemuck::cast_slice(&decisive)));
        plan.reads.extend(self.choice.scores.iter().map(|scores| scores.path.clone()));
        plan.set_shard(self.input.shard);
        Ok(plan)
    }

    /// The input is read as it was for the scores.
    fn input_options(&self, files: &[ScoreFile]) -> InputOptions {
        let mut options = self.input.clone();
        if let Some(theirs) = leading_result(files).and_then(ScoreFile::input_options) {
            options = options.read_like(theirs);
        }
        // Ranks are over all the rows, so a shard is cut from those that are picked.
        options.shard = None;
        options
    }

    fn note_on_inherited_options(&self, options: &InputOptions, files: &[ScoreFile]) -> Option<String> {
        let file = leading_result(files)?;
        let own = &self.input;
        let differs = options.layout != own.layout || options.column != own.column || options.role != own.role;
        let path = file.scores.path.display();
        differs.then(|| format!("the rows are read with the `--layout`, `--column` and `--role` that made {path}"))
    }

    /// `None` where each row has one value, and is written as it is.
    fn response_reader(&self, verdicts: &Verdicts, input: &mut Input) -> Result<Option<Reader>> {
        if verdicts.is_per_response {
            let reader = input.reader(&LAYOUTS_WITH_CHOICE).map_err(|error| {
                let message = format!("{error}. Responses are needed, since a row has several values to go by");
                if error.is_usage() { Error::Usage(message) } else { Error::Failed(message) }
            })?;
            if self.choice.drop_swapped && reader.layout == Layout::Ranked {
                return Err(Error::Usage("`--drop-swapped` needs rows with a chosen and a rejected response".into()));
            }
            if self.choice.by.as_deref() == Some("ranks") && !self.choice.lower_is_better {
                input
                    .notes
                    .push("the highest of `ranks` was taken for the best. Pass `--lower-is-better` if 1 is".into());
            }
            return Ok(Some(reader));
        }
        if let (Some(flag), Some(_)) = (self.choice.option_on_responses(), verdicts.picked().next()) {
            let by = self.choice.by.as_deref().unwrap_or(Choice::DEFAULT_COLUMN);
            return Err(Error::Usage(format!(
                "`{flag}` needs a score for each response, and `{by}` has one for each row"
            )));
        }
        if self.choice.lower_is_better {
            input.notes.push("`--lower-is-better` orders a row's responses, so it has no effect here".into());
        }
        Ok(None)
    }

    /// A shard has its share of the picked rows, and lists those that lie between them and the next shard's.
    fn own_rows(&self, mut listed: Vec<u64>, picked: &[u64]) -> Vec<u64> {
        let Some(shard) = self.input.shard else { return listed };
        let share = shard.of(picked.len() as u64);
        let border =
            |position: u64| if position == 0 { 0 } else { *picked.get(position as usize).unwrap_or(&u64::MAX) };
        listed.retain(|row| (border(share.start)..border(share.end)).contains(row));
        listed
    }

    fn settings(&self, lists_all: bool) -> JobSettings {
        let Self { input: _, output: _, choice, keep, with_scores } = self;
        JobSettings::Select { choice: choice.settings(), keep: keep.into(), lists_all, with_scores: *with_scores }
    }
}

/// The one whose way of reading the source is taken over. One for the prompt alone would hide the responses.
fn leading_result<'a>(files: &'a [ScoreFile]) -> Option<&'a ScoreFile<'a>> {
    let mut recorded = files.iter().filter(|file| file.input_options().is_some());
    let for_responses = recorded.clone().find(|file| file.has_responses());
    for_responses.or_else(|| recorded.next())
}

fn read_chat(reader: Option<&Reader>, fields: Fields, warnings: &mut Warnings) -> Result<Option<Chat>, Rejection> {
    match reader.map(|reader| reader.read(fields, warnings)).transpose()? {
        Some(Record::Chat(chat)) => Ok(Some(chat)),
        _ => Ok(None),
    }
}
