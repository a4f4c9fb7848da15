//! Prompts and answers, which a column may hold as a string, a transcript or messages.

use serde_json::Value;
use tokenmill_record::{ASSISTANT, Chat, ContentForm, DEVELOPER, Fault, Message, PromptForm, SYSTEM, USER, Warnings};

use super::columns::{Bound, Columns};
use super::spellings::{HISTORY, INPUT, Shape};
use super::values::{is_blank, string, unpack, unpacked};
use super::{Reader, transcript, whole};

#[derive(Clone)]
pub(super) enum Turns {
    Text(String),
    Messages(Vec<Message>),
}

impl Turns {
    pub fn into_messages(self, role: &str) -> Vec<Message> {
        match self {
            Self::Text(text) => vec![Message::new(role, text)],
            Self::Messages(messages) => messages,
        }
    }

    /// The conversation that it holds from its start, if it does.
    pub fn whole(&self) -> Option<Vec<Message>> {
        match self {
            Self::Text(text) => transcript::is_transcript(text).then(|| transcript::turns(text)),
            Self::Messages(messages) => {
                [USER, SYSTEM, DEVELOPER].contains(&messages[0].role.as_str()).then(|| messages.clone())
            }
        }
    }

    /// Whether it says no more than a string would, as an answer.
    fn is_only_text(&self) -> bool {
        match self.messages() {
            None => true,
            Some([answer]) => {
                answer.is_assistant() && answer.learned && answer.extra.is_empty() && answer.form == ContentForm::Text
            }
            Some(_) => false,
        }
    }

    pub fn messages(&self) -> Option<&[Message]> {
        if let Self::Messages(messages) = self { Some(messages) } else { None }
    }

    /// The same, as a prompt whose earlier answers are only context.
    pub fn unlearned(mut self) -> Self {
        if let Self::Messages(messages) = &mut self {
            for message in messages.iter_mut().filter(|message| message.is_assistant()) {
                message.learned = false;
            }
        }
        self
    }
}

impl Reader {
    pub(super) fn turns(&self, value: Value) -> Result<Turns, Fault> {
        match value {
            Value::String(ref text) if is_repr_of_messages(text) => self.turns(unpack(value)?),
            Value::String(text) => Ok(Turns::Text(text)),
            Value::Array(_) | Value::Object(_) => self.dialect.messages(value).map(Turns::Messages),
            other => Err(Fault::expected("a string or messages", &other)),
        }
    }

    /// Whether it is a string of JSON that holds a list of messages, as tables often have them.
    pub(super) fn is_json_of_messages(&self, value: &Value) -> bool {
        let is_list = value.as_str().is_some_and(|text| text.starts_with('['));
        is_list && self.dialect.recognises(&unpacked(value))
    }

    pub(super) fn turns_or_json(&self, value: Value) -> Result<Turns, Fault> {
        self.turns(if self.is_json_of_messages(&value) { unpack(value)? } else { value })
    }

    /// After a prompt that is text, JSON is what the model is to write.
    pub(super) fn answer_to(&self, prompt: &mut Turns, value: Value) -> Result<Turns, Fault> {
        let answer = match prompt {
            Turns::Text(_) => self.turns(value)?,
            Turns::Messages(_) => self.turns_or_json(value)?,
        };
        Ok(whole::without_prompt(answer, prompt))
    }

    /// A prompt column, with the `input` that follows an instruction.
    pub(super) fn prompt(&self, row: &mut Columns, column: Bound) -> Result<Turns, Fault> {
        let mut prompt = row.require(column, |value| self.turns_or_json(value))?;
        if let Turns::Text(text) = &mut prompt
            && (self.shape == Shape::Instruction || column.name == "instruction")
            && let Some(input) = row.optional(&INPUT, string)?.filter(|input| !input.is_empty())
        {
            text.extend(["\n", &input]);
        }
        Ok(prompt)
    }

    /// A prompt and several responses, which may be whole conversations that open with a greeting.
    pub(super) fn responses_to(
        &self,
        row: &mut Columns,
        prompt: Turns,
        responses: Vec<Turns>,
        may_be_transcript: bool,
        warnings: &mut Warnings,
    ) -> Result<Chat, Fault> {
        match whole::after_greeting(&responses).filter(|chat| whole::repeats(chat.conversation(0), &prompt)) {
            Some(chat) => Ok(whole::in_place_of(&prompt, chat, warnings)),
            None => self.after_history(row, exchange(prompt, responses, may_be_transcript)),
        }
    }

    /// Puts the row's `history` before the prompt, but after a system prompt.
    pub(super) fn after_history(&self, row: &mut Columns, mut chat: Chat) -> Result<Chat, Fault> {
        let read = |value| match unpack(value)? {
            blank if is_blank(&blank) => Ok(Vec::new()),
            turns => self.dialect.history(turns),
        };
        if let Some(history) = row.optional(&HISTORY, read)? {
            let start = usize::from(chat.prompt.first().is_some_and(Message::is_system));
            chat.prompt.splice(start..start, history);
        }
        Ok(chat)
    }
}

/// Outside a list, one of a message's keys is not enough, since an answer may be any dict.
fn is_repr_of_messages(text: &str) -> bool {
    let keys = [("{'role': ", "'content': "), ("{'content': ", "'role': "), ("{'from': ", "'value': ")];
    keys.iter().any(|(opening, other)| match text.strip_prefix('[') {
        Some(items) => items.starts_with(opening),
        None => text.starts_with(opening) && text.contains(other),
    })
}

/// A prompt and its responses.
pub(super) fn exchange(prompt: Turns, mut responses: Vec<Turns>, may_be_transcript: bool) -> Chat {
    let mut prompt_form = PromptForm::Messages;
    let mut prompt = match prompt {
        Turns::Text(text) if may_be_transcript && transcript::is_transcript_prompt(&text) => {
            // The marker takes one following space with it, also where that opens the answer.
            for response in &mut responses {
                if text.ends_with("\n\nAssistant:")
                    && let Turns::Text(answer) = response
                    && answer.starts_with(' ')
                {
                    answer.remove(0);
                }
            }
            let mut turns = transcript::turns(&text);
            turns.pop_if(|last| last.is_assistant() && last.content.is_empty());
            turns
        }
        Turns::Text(text) => {
            if responses.iter().all(Turns::is_only_text) {
                prompt_form = PromptForm::String;
            }
            vec![Message::new(USER, text)]
        }
        Turns::Messages(messages) => messages,
    };
    let responses: Vec<_> = responses.into_iter().map(|response| response.into_messages(ASSISTANT)).collect();
    // The column of the prompt may hold the whole conversation with one of the responses.
    prompt.pop_if(|last| {
        let is_last = |answer: &Message| {
            last.content == answer.content && last.calls() == answer.calls() && last.reasoning() == answer.reasoning()
        };
        last.is_assistant() && responses.iter().any(|response| matches!(&response[..], [answer] if is_last(answer)))
    });
    Chat { prompt, prompt_form, responses, ..Chat::default() }
}
