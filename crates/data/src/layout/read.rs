//! From a row's fields to its record.

use serde_json::Value;
use tokenmill_record::{ASSISTANT, Chat, Fault, Message, Record, Rejection, SYSTEM, USER, Warning, Warnings};

use super::columns::{ColumnUse, Columns};
use super::messages::{function_definitions, has_null_parameter, system_prompt, tool_definitions};
use super::spellings::{
    self, FUNCTIONS, LABEL, Precedence, SPELLINGS, Shape, Spelling, TEMPLATE_ARGUMENTS, TOOLS, is_layout_column,
    media_tag,
};
use super::turns::{Turns, exchange};
use super::values::{flag, is_blank, object, string, unpack};
use super::{Layout, Reader, transcript};
use crate::Fields;

/// A row's record, and KTO's verdict on its answer.
pub struct Labelled {
    pub record: Record,
    pub label: Option<bool>,
}

impl Reader {
    pub fn read(&self, fields: Fields, warnings: &mut Warnings) -> Result<Record, Rejection> {
        Ok(self.read_labelled(fields, warnings)?.record)
    }

    pub fn read_labelled(&self, fields: Fields, warnings: &mut Warnings) -> Result<Labelled, Rejection> {
        let mut row = Columns::new(fields, &self.renames, &self.settled);
        let labelled = self.read_columns(&mut row, warnings).map_err(|rejection| self.advised(rejection, &row))?;
        // The notes name only the columns that none of the first rows has used.
        if row.untouched().any(|(key, _)| !self.unused_columns.contains(key)) {
            warnings.add(Warning::LateColumn);
        }
        Ok(labelled)
    }

    /// It is empty for a row that is malformed.
    pub(super) fn column_uses(&self, fields: Fields) -> Vec<ColumnUse> {
        let mut row = Columns::new(fields, &self.renames, &self.settled);
        self.read_columns(&mut row, &mut Warnings::default()).map_or_else(|_| Vec::new(), |_| row.uses())
    }

    /// The columns that reading has no need of, now or in any later row.
    pub fn needless_columns(&self) -> impl Iterator<Item = &String> {
        self.unused_columns.iter().filter(|name| !is_layout_column(name.trim()) && !self.renames.reach_into(name))
    }

    /// A document's label is its class, and a pair has its own verdict.
    pub(super) fn takes_label(&self) -> bool {
        self.layout != Layout::Text && !self.layout.has_responses()
    }

    fn advised(&self, rejection: Rejection, row: &Columns) -> Rejection {
        let Rejection::Malformed(fault) = rejection else { return rejection };
        let of_layouts = |other| {
            format!(
                "It is in the layout `{other}`, and the job reads `{}`. Run a job for each, or join them with `mix`",
                self.layout
            )
        };
        match self.advice.clone().or_else(|| self.other_layout(row).map(of_layouts)) {
            Some(advice) => Fault { cause: format!("{}. {advice}", fault.cause), ..fault }.into(),
            None => fault.into(),
        }
    }

    /// That of a row which lacks a column of this one.
    fn other_layout(&self, row: &Columns) -> Option<Layout> {
        let is_filled = |bound| row.peek(bound).is_some_and(|value| !is_blank(&value));
        let lacks_column = self.required.iter().any(|&bound| !is_filled(bound) && !row.has_taken(bound));
        let fits = |spelling: &&Spelling| spelling.columns.iter().all(|column| row.find(column).is_some_and(is_filled));
        let others = SPELLINGS.iter().filter(|spelling| spelling.layout != self.layout);
        let mut standard = others.filter(|spelling| spelling.precedence == Precedence::Standard);
        standard.find(fits).filter(|_| lacks_column).map(|spelling| spelling.layout)
    }

    fn read_columns(&self, row: &mut Columns, warnings: &mut Warnings) -> Result<Labelled, Rejection> {
        let mut record = match self.shape {
            Shape::Document => Record::Document(row.require(self.required[0], string)?),
            Shape::Conversation => Record::Chat(self.chat(row)?),
            Shape::Completion => self.completion(row)?,
            Shape::Instruction => Record::Chat(self.instruction(row)?),
            Shape::Pair => Record::Chat(self.pair(row, warnings)?),
            Shape::ConversationAndRejected => Record::Chat(self.conversation_and_rejected(row)?),
            Shape::Judged(verdict) => Record::Chat(self.judged(row, verdict, warnings)?),
            Shape::Ranked => Record::Chat(self.ranked(row, warnings)?),
            Shape::ChosenAndRejectedLists => Record::Chat(self.chosen_and_rejected_lists(row, warnings)?),
        };
        if let Record::Chat(chat) = &mut record {
            if Layout::PAIRS.contains(&self.layout) {
                chat.ranks = vec![Some(1.0), Some(2.0)];
            }
            if self.layout.has_responses() && chat.prompt.is_empty() {
                warnings.add(Warning::NoPrompt);
            }
            add_system_prompt(row, chat, warnings)?;
            chat.tools = row.optional(&TOOLS, tool_definitions)?.unwrap_or_default();
            if chat.tools.is_empty() {
                chat.tools = row.optional(&FUNCTIONS, function_definitions)?.unwrap_or_default();
            }
            if chat.tools.iter().any(has_null_parameter) {
                warnings.add(Warning::PaddedTools);
            }
            chat.template_args = row.optional(&TEMPLATE_ARGUMENTS, object)?.unwrap_or_default();
            self.refuse_media(row, chat)?;
        }
        let mut label = None;
        if self.takes_label() {
            label = row.optional(&LABEL, |value| (!is_blank(&value)).then(|| flag(value)).transpose())?.flatten();
        }
        Ok(Labelled { record, label })
    }

    /// The messages in a column that can hold nothing else.
    pub(super) fn conversation(&self, value: Value) -> Result<Vec<Message>, Fault> {
        match unpack(value)? {
            Value::String(text) if transcript::is_transcript(&text) => Ok(transcript::turns(&text)),
            other => self.dialect.messages(other),
        }
    }

    /// LLaMA-Factory, ms-swift and LLaVA put a tag in the text for each file that a column lists.
    fn refuse_media(&self, row: &Columns, chat: &Chat) -> Result<(), Fault> {
        let undecoded = self.media_columns.iter().filter(|key| !row.has(key));
        for key in row.untouched().map(|(key, _)| key).chain(undecoded) {
            if let Some(tag) = media_tag(key)
                && chat.messages().any(|message| message.content.contains(tag))
            {
                return Err(Fault::new(format!("the text has a `{tag}` for it, and only text can be read")).within(key));
            }
        }
        Ok(())
    }

    fn chat(&self, row: &mut Columns) -> Result<Chat, Fault> {
        let mut prompt = row.require(self.required[0], |value| self.conversation(value))?;
        let last_answer = prompt.iter().rposition(Message::is_assistant).unwrap_or(prompt.len());
        Ok(Chat { responses: vec![prompt.split_off(last_answer)], prompt, ..Chat::default() })
    }

    fn completion(&self, row: &mut Columns) -> Result<Record, Fault> {
        let mut prompt = row.require(self.required[0], |value| self.turns_or_json(value))?;
        let completion = row.require(self.required[1], |value| self.answer_to(&mut prompt, value))?;
        Ok(match (prompt, completion) {
            (Turns::Text(prompt), Turns::Text(completion)) => Record::Completion { prompt, completion },
            (prompt, completion) => Record::Chat(Chat {
                prompt: prompt.unlearned().into_messages(USER),
                responses: vec![completion.into_messages(ASSISTANT)],
                ..Chat::default()
            }),
        })
    }

    fn instruction(&self, row: &mut Columns) -> Result<Chat, Fault> {
        let mut prompt = self.prompt(row, self.required[0])?.unlearned();
        let answer = row.require(self.required[1], |value| self.answer_to(&mut prompt, value))?;
        // An instruction is taken as it stands, even where it quotes a transcript.
        self.after_history(row, exchange(prompt, vec![answer], false))
    }
}

fn add_system_prompt(row: &mut Columns, chat: &mut Chat, warnings: &mut Warnings) -> Result<(), Fault> {
    let Some(system) = row.optional(&spellings::SYSTEM, system_prompt)?.filter(|system| !system.is_empty()) else {
        return Ok(());
    };
    let first = chat.prompt.first().or_else(|| chat.responses.iter().find_map(|response| response.first()));
    match first.filter(|first| first.role == SYSTEM) {
        Some(own) if own.content.contains(system.trim()) => {}
        Some(_) => warnings.add(Warning::TwoSystemPrompts),
        None => chat.prompt.insert(0, Message::new(SYSTEM, system)),
    }
    Ok(())
}
