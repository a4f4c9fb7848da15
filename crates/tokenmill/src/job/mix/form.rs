//! The one layout that a mix is written in.

use tokenmill_data::{Fields, Labelled, Layout, Reader};
use tokenmill_record::{ASSISTANT, Chat, Message, PromptForm, Record, Rejection, USER, Warnings};

use crate::input::Input;
use crate::job::trl_rows::one_conversation;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(super) struct Form {
    pub layout: Layout,
    /// Whether every source has KTO's labels. Otherwise a row whose label is false would pass for a good one.
    pub has_labels: bool,
    /// Whether every source has its prompt apart from its completion.
    has_completions: bool,
    /// Whether every source is in the completion layout. TRL learns no prompt there, as it would in `messages`.
    is_completion_layout: bool,
}

impl Form {
    /// The richest that every source can take.
    pub fn common(sources: &[(Input, Reader)]) -> Result<Self> {
        let forms = Vec::from_iter(sources.iter().map(|(input, reader)| Self::of(input, reader)));
        let name_of = |is_text| {
            let position = forms.iter().position(|form| (form.layout == Layout::Text) == is_text)?;
            Some(&sources[position].0.dataset.source.name)
        };
        if let (Some(documents), Some(chats)) = (name_of(true), name_of(false)) {
            let cause = "and a mix has one layout. Mix each kind apart";
            return Err(Error::Usage(format!("{documents} has documents and {chats} has conversations, {cause}")));
        }
        let layout = if forms.iter().all(|form| form.layout == forms[0].layout) {
            forms[0].layout
        } else if forms.iter().all(|form| form.layout.has_responses()) {
            Layout::Ranked
        } else {
            Layout::Chat
        };
        Ok(Self {
            layout,
            has_labels: forms.iter().all(|form| form.has_labels),
            has_completions: forms.iter().all(|form| form.has_completions),
            is_completion_layout: forms.iter().all(|form| form.is_completion_layout),
        })
    }

    pub fn written_layout(self) -> Layout {
        // TRL's KTO trainer takes no `messages`.
        let is_for_kto = self.has_labels && self.has_completions;
        if is_for_kto || self.is_completion_layout { Layout::Completion } else { self.layout }
    }

    fn of(input: &Input, reader: &Reader) -> Self {
        let read = |fields: &Fields| reader.read_labelled(fields.clone(), &mut Warnings::default()).ok();
        let rows: Vec<Labelled> = input.dataset.sample.iter().filter_map(read).collect();
        let layout = match reader.layout {
            Layout::Completion if rows.iter().any(|row| matches!(row.record, Record::Chat(_))) => Layout::Chat,
            Layout::Instruction => Layout::Chat,
            Layout::AlpacaFarm => Layout::Pair,
            layout => layout,
        };
        Self {
            layout,
            has_labels: rows.iter().any(|row| row.label.is_some()),
            has_completions: matches!(reader.layout, Layout::Completion | Layout::Instruction),
            is_completion_layout: reader.layout == Layout::Completion,
        }
    }

    pub fn convert(self, record: Record, warnings: &mut Warnings) -> Result<Record, Rejection> {
        if self.layout != Layout::Chat {
            return Ok(record);
        }
        let chat = match record {
            Record::Chat(chat) => chat,
            Record::Completion { prompt, completion } => Chat {
                prompt: vec![Message::new(USER, prompt)],
                prompt_form: PromptForm::String,
                responses: vec![vec![Message::new(ASSISTANT, completion)]],
                ..Chat::default()
            },
            document => return Ok(document),
        };
        let best = chat.best_or_first(warnings);
        Ok(Record::Chat(one_conversation(chat, best)?))
    }
}
