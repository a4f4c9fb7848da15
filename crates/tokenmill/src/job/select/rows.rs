//! The columns that `select` makes for a row: its best and worst responses, and its scores.

use serde_json::Value;
use tokenmill_data::{Fields, Layout, SCORE_COLUMNS, column};
use tokenmill_record::{Chat, Record, Rejection, quoted};

use super::join::Join;
use super::score_table::ScoreFile;
use super::sides::REFERENCE_COLUMNS;
use super::verdicts::Scored;
use crate::input::SurveyedColumns;
use crate::job::trl_rows::{best_as_messages, trl_fields};
use crate::options::SelectedResponses;
use crate::output::IDS;
use crate::{Error, Result};

pub(super) struct OwnColumns<'a> {
    join: &'a Join<'a>,
    responses: SelectedResponses,
    marks_swapped: bool,
    /// For each result, the columns that are written and the names that they get.
    scores: Vec<Vec<(&'a String, String)>>,
}

impl<'a> OwnColumns<'a> {
    pub fn new(
        join: &'a Join<'a>,
        responses: SelectedResponses,
        marks_swapped: bool,
        with_scores: bool,
    ) -> Result<Self> {
        let mut scores: Vec<Vec<(&String, String)>> = Vec::new();
        for file in join.files.iter().filter(|_| with_scores) {
            let prefix = file.scores.name.as_ref().map(|name| format!("{name}_")).unwrap_or_default();
            let names = Vec::from_iter(file.own_columns().map(|column| (column, format!("{prefix}{column}"))));
            let is_taken = |name: &&String| scores.iter().flatten().any(|(_, earlier)| earlier == *name);
            if let Some(name) = names.iter().map(|(_, name)| name).find(is_taken) {
                let cause = format!("several results have `{name}`. Name each, as in `--scores NAME=FILE`");
                return Err(Error::Usage(format!("`--with-scores`: {cause}")));
            }
            scores.push(names);
        }
        Ok(Self { join, responses, marks_swapped, scores })
    }

    /// `chat` is `None` for a row that is written as it is.
    pub fn of(&self, row: u64, chat: Option<Chat>, scored: Scored) -> Result<Fields, Rejection> {
        let response_count = chat.as_ref().map(|chat| chat.responses.len());
        self.fields(row, chat, response_count, scored)
    }

    /// Values whose types fit every response, so that the columns do not depend on the scores.
    pub fn of_any_response(&self, row: u64, chat: Option<Chat>, scored: Scored) -> Result<Fields, Rejection> {
        let response_count = chat.as_ref().map(|chat| chat.responses.len());
        let chat = chat.map(|chat| Chat { responses: vec![chat.responses.concat(); 2], ..chat });
        self.fields(row, chat, response_count, scored.as_first_two())
    }

    fn fields(
        &self,
        row: u64,
        chat: Option<Chat>,
        response_count: Option<usize>,
        scored: Scored,
    ) -> Result<Fields, Rejection> {
        let mut fields = chat.map(|chat| self.responses(chat, scored)).transpose()?.unwrap_or_default();
        if self.marks_swapped {
            fields.insert("swapped".into(), scored.is_swapped().into());
        }
        if self.scores.is_empty() {
            return Ok(fields);
        }
        let results = self.join.whole_results(row)?.into_iter().zip(&self.join.files);
        for ((mut values, file), names) in results.zip(&self.scores) {
            // A result for the prompt alone may have a list that is as long by chance.
            if let Some(count) = response_count
                && file.layout().is_none_or(|layout| layout.has_responses())
            {
                self.follow_responses(&mut values, count, scored);
            }
            for (column, name) in names {
                fields.entry(name).or_insert_with(|| values.remove(*column).unwrap_or_default());
            }
        }
        Ok(fields)
    }

    /// The results' values pass through JSON, which would make all their numbers 64 bits wide.
    pub fn keep_number_types(&self, surveyed: &mut SurveyedColumns) {
        for (file, names) in self.join.files.iter().zip(&self.scores) {
            let Some(schema) = &file.schema else { continue };
            for (column, name) in names {
                if let (Ok(field), Some(column_type)) = (schema.field_with_name(column), surveyed.get_mut(name)) {
                    column_type.keep_numbers_of(field.data_type());
                }
            }
        }
    }

    /// The one whose ids are written under their own name.
    pub fn result_with_ids(&self) -> Option<&ScoreFile<'a>> {
        let result = self.scores.iter().position(|names| names.iter().any(|(_, name)| name == IDS))?;
        Some(&self.join.files[result])
    }

    /// The names of a classifier's labels lie beside its result, and are not copied with its values.
    pub fn notes_on_labels(&self) -> Vec<String> {
        let mut notes = Vec::new();
        for (file, names) in self.join.files.iter().zip(&self.scores) {
            for (column, name) in names {
                let labels = file.labels_of(column);
                if !labels.is_empty() {
                    notes.push(format!("`{name}` has a value for each of {}", quoted(labels)));
                }
            }
        }
        notes
    }

    /// For rows that are written as they are. The ranked layout takes its order from `scores` before these.
    pub fn note_on_displaced_ratings(&self, sample: &[Fields]) -> Option<String> {
        self.scores.iter().flatten().find(|(_, name)| name == "scores")?;
        let has_list = |name: &&str| sample.iter().any(|row| column(row, name).is_some_and(Value::is_array));
        let own = SCORE_COLUMNS.iter().copied().filter(|name| *name != "scores").find(has_list)?;
        Some(format!(
            "a later job ranks the responses by the new `scores`, and not by `{own}`. \
             `--scores NAME=FILE` gives the column another name"
        ))
    }

    fn responses(&self, chat: Chat, scored: Scored) -> Result<Fields, Rejection> {
        if self.responses == SelectedResponses::Best {
            return best_as_messages(chat, scored.best);
        }
        let responses = vec![chat.responses[scored.best].clone(), chat.responses[scored.worst].clone()];
        Ok(trl_fields(Record::Chat(Chat { responses, ..chat }), Layout::Pair))
    }

    /// A value for each response would otherwise come to stand beside another response.
    fn follow_responses(&self, values: &mut Fields, response_count: usize, scored: Scored) {
        // `--by` may have values for only the first responses.
        let lengths = [response_count, scored.count];
        for value in values.values_mut() {
            if value.as_array().is_some_and(|list| lengths.contains(&list.len()) && scored.worst < list.len()) {
                *value = match self.responses {
                    SelectedResponses::Best => value[scored.best].take(),
                    SelectedResponses::Pair => Value::from([value[scored.best].take(), value[scored.worst].take()]),
                };
            }
        }
        if let [Some(chosen), Some(rejected)] = REFERENCE_COLUMNS.map(|side| values.get(side).cloned())
            && scored.is_swapped()
        {
            values.extend(REFERENCE_COLUMNS.map(String::from).into_iter().zip([rejected, chosen]));
        }
    }
}
