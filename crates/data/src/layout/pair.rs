//! Preference pairs, in each of their shapes.

use serde_json::Value;
use tokenmill_record::{ASSISTANT, Chat, Fault, Message, Rejection, USER, Warnings, is_unspaced, shell_word};

use super::columns::Columns;
use super::messages::looks_like_messages;
use super::spellings::{PAIR_CONVERSATION, PAIR_PROMPT, SYSTEM, Shape, Verdict};
use super::turns::{Turns, exchange};
use super::values::{is_among, is_text, number, unpacked};
use super::whole::{self, of_conversations};
use super::{Reader, transcript};

impl Reader {
    pub(super) fn pair(&self, row: &mut Columns, warnings: &mut Warnings) -> Result<Chat, Fault> {
        let [chosen_column, rejected_column] = [self.required[0], self.required[1]];
        // One side that is JSON may be what the model is to write.
        let is_json = |column| row.peek(column).is_some_and(|value| self.is_json_of_messages(&value));
        let are_json = is_json(chosen_column) && is_json(rejected_column);
        let read = |value| if are_json { self.turns_or_json(value) } else { self.turns(value) };
        let sides = [row.require(chosen_column, read)?, row.require(rejected_column, read)?];

        if let Some(chat) = self.whole_pair(row, &sides, warnings)? {
            return Ok(chat);
        }
        match self.pair_prompt(row, sides[0].messages().is_some())? {
            Some(prompt) => self.responses_to(row, prompt, sides.into(), true, warnings),
            None => self.pair_without_prompt(row, sides),
        }
    }

    /// `None` unless the sides are whole conversations, which need no prompt.
    fn whole_pair(&self, row: &Columns, sides: &[Turns; 2], warnings: &mut Warnings) -> Result<Option<Chat>, Fault> {
        let conversations = sides.each_ref().map(Turns::whole);
        if conversations.iter().all(Option::is_none) {
            return Ok(None);
        }
        let prompt = self.listed_prompt(row);
        if whole::go_on_after(&prompt, sides) {
            return Ok(None);
        }
        match (conversations, sides) {
            ([Some(chosen), Some(rejected)], _) => {
                Ok(Some(whole::in_place_of(&prompt, of_conversations(vec![chosen, rejected]), warnings)))
            }
            ([Some(_), _], [Turns::Messages(_), _]) | ([_, Some(_)], [_, Turns::Messages(_)]) => {
                Err(Fault::new("one of `chosen` and `rejected` is a whole conversation, and the other only an answer"))
            }
            // A lone string may only quote a transcript.
            _ => Ok(None),
        }
    }

    /// The prompt's messages, which stay in the row. There are none unless it is a sound list.
    fn listed_prompt(&self, row: &Columns) -> Turns {
        let prompt = row.find(&PAIR_PROMPT).and_then(|column| row.peek(column));
        let list = prompt.as_deref().map(unpacked).filter(|prompt| prompt.is_array());
        Turns::Messages(list.and_then(|list| self.dialect.messages(list.into_owned()).ok()).unwrap_or_default())
    }

    fn pair_without_prompt(&self, row: &mut Columns, sides: [Turns; 2]) -> Result<Chat, Fault> {
        if let Some(chat) = whole::after_greeting(&sides) {
            return Ok(chat);
        }
        let turns = |side: &Turns| match side {
            Turns::Text(text) if transcript::has_exchange(text) => Some(transcript::turns(text)),
            _ => None,
        };
        if let Some(conversations) = sides.iter().map(turns).collect() {
            return Ok(of_conversations(conversations));
        }
        refuse_unnamed_prompt(row)?;
        let chat = match sides {
            [Turns::Messages(chosen), Turns::Messages(rejected)] => of_conversations(vec![chosen, rejected]),
            [chosen, rejected] => with_shared_opening(chosen, rejected),
        };
        self.after_history(row, chat)
    }

    /// `convert` writes an empty list for sides that share no prompt, and a CSV file makes a string of it.
    pub(super) fn pair_prompt(&self, row: &mut Columns, has_messages: bool) -> Result<Option<Turns>, Fault> {
        if !row.renames.is_mapped("prompt")
            && let Some(messages) = row.optional(&PAIR_CONVERSATION, |value| self.conversation(value))?
        {
            return Ok(Some(Turns::Messages(messages)));
        }
        let Some(column) = row.find(&PAIR_PROMPT) else { return Ok(None) };
        if has_messages && row.peek(column).is_some_and(|prompt| *unpacked(&prompt) == Value::Array(Vec::new())) {
            return row.require(column, |_| Ok(Some(Turns::Messages(Vec::new()))));
        }
        self.prompt(row, column).map(Some)
    }

    /// A string takes the place of the last answer, and messages that of all that follows the last user's turn.
    pub(super) fn conversation_and_rejected(&self, row: &mut Columns) -> Result<Chat, Fault> {
        let chosen_column = self.required[0];
        let mut prompt = row.require(chosen_column, |value| self.conversation(value))?;
        let rejected = row.require(self.required[1], |value| self.turns_or_json(value))?;
        if matches!(&rejected, Turns::Text(text) if text.is_empty()) {
            return Err(Fault::new("it is empty, so the row is not a pair").within(self.required[1].name));
        }
        if !prompt.last().is_some_and(Message::is_assistant) {
            return Err(Fault::new("it must end with an assistant's turn, which is the chosen answer")
                .within(chosen_column.name));
        }
        // A string may only quote a transcript, and a conversation may open with a greeting.
        let asks_the_same = |messages: &Vec<Message>| whole::ask_the_same(&prompt, messages);
        let conversation = match &rejected {
            Turns::Text(_) => rejected.whole().filter(asks_the_same),
            Turns::Messages(messages) => {
                rejected.whole().or_else(|| Some(messages).filter(|own| asks_the_same(own)).cloned())
            }
        };
        if let Some(rejected) = conversation {
            return Ok(of_conversations(vec![prompt, rejected]));
        }
        let start = match rejected {
            Turns::Text(_) => prompt.len() - 1,
            Turns::Messages(_) => prompt.iter().rposition(|message| message.role == USER).map_or(0, |user| user + 1),
        };
        let responses = vec![prompt.split_off(start), rejected.into_messages(ASSISTANT)];
        Ok(Chat { prompt, responses, ..Chat::default() })
    }

    pub(super) fn judged(
        &self,
        row: &mut Columns,
        verdict: Verdict,
        warnings: &mut Warnings,
    ) -> Result<Chat, Rejection> {
        let prompt = self.prompt(row, self.required[0])?;
        let first = row.require(self.required[1], |value| self.turns(value))?;
        let second = row.require(self.required[2], |value| self.turns(value))?;
        let responses = match (verdict, row.require(self.required[3], number)?) {
            (Verdict::CountedFrom(start), better) if better == start => vec![first, second],
            (Verdict::CountedFrom(start), better) if better == start + 1.0 => vec![second, first],
            (Verdict::Sign, preference) if preference < 0.0 => vec![first, second],
            (Verdict::Sign, preference) if preference > 0.0 => vec![second, first],
            _ => return Err(Rejection::Dropped("a tie")),
        };
        Ok(self.responses_to(row, prompt, responses, false, warnings)?)
    }

    /// The columns of two responses, if a third says which of them is the chosen one.
    pub fn judged_columns(&self) -> Option<[&'static str; 2]> {
        matches!(self.shape, Shape::Judged(_)).then(|| [self.required[1].name, self.required[2].name])
    }
}

/// A pair with no prompt is suspect where another of its columns could be one.
fn refuse_unnamed_prompt(row: &Columns) -> Result<(), Fault> {
    if row.renames.is_waived("prompt") {
        return Ok(());
    }
    let could_be_prompt = |(key, value): &(&String, &Value)| {
        let is_system = is_among(SYSTEM.names, key);
        is_text(key, value) && !is_system || looks_like_messages(value)
    };
    let length = |(_, value): &(&String, &Value)| value.as_str().map_or(usize::MAX, str::len);
    let cause = match row.untouched().filter(could_be_prompt).max_by_key(length) {
        Some((key, _)) => format!(
            "the pair has no prompt. If `{key}` holds it, say `--column {}`, and otherwise `--column prompt=`",
            shell_word(&format!("prompt={key}"))
        ),
        None if row.is_null(&PAIR_PROMPT) => "it is null".into(),
        None => return Ok(()),
    };
    Err(Fault::new(cause).within("prompt"))
}

/// Two strings with no prompt beside them share theirs: the words that both open with.
fn with_shared_opening(mut chosen: Turns, mut rejected: Turns) -> Chat {
    let mut prompt = Turns::Messages(Vec::new());
    if let (Turns::Text(chosen), Turns::Text(rejected)) = (&mut chosen, &mut rejected) {
        let alike = chosen.bytes().zip(rejected.bytes()).take_while(|(a, b)| a == b).count();
        if let Some(shared) = end_of_words(&chosen[..chosen.floor_char_boundary(alike)]) {
            rejected.drain(..shared);
            prompt = Turns::Text(chosen.drain(..shared).collect());
        }
    }
    let is_prompt_implicit = matches!(prompt, Turns::Text(_));
    Chat { is_prompt_implicit, ..exchange(prompt, vec![chosen, rejected], false) }
}

/// Where the last word ends that is sure to be whole.
fn end_of_words(opening: &str) -> Option<usize> {
    opening.char_indices().rev().find_map(|(at, character)| match character {
        _ if character.is_ascii_whitespace() => Some(at),
        _ if is_unspaced(character) => Some(at + character.len_utf8()),
        _ => None,
    })
}
