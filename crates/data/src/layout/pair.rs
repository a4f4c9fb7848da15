//! Preference pairs, in each of their shapes.

use serde_json::Value;
use tokenmill_record::{ASSISTANT, Chat, Fault, Message, Rejection, USER, Warnings, is_unspaced, shell_word};

use super::Reader;
use super::columns::Columns;
use super::messages::looks_like_messages;
use super::spellings::{PAIR_CONVERSATION, PAIR_PROMPT, SYSTEM, Shape, Verdict};
use super::turns::{Turns, exchange, of_conversations, warn_of_lost_prompt};
use super::values::{is_text, number, same_name};

impl Reader {
    pub(super) fn pair(&self, row: &mut Columns, warnings: &mut Warnings) -> Result<Chat, Fault> {
        let [chosen_column, rejected_column] = [self.required[0], self.required[1]];
        // One side that is JSON may be what the model is to write.
        let is_json = |column| row.peek(column).is_some_and(|value| self.is_json_of_messages(&value));
        let are_json = is_json(chosen_column) && is_json(rejected_column);
        let read = |value| if are_json { self.turns_or_json(value) } else { self.turns(value) };
        let chosen = row.require(chosen_column, read)?;
        let rejected = row.require(rejected_column, read)?;

        if let (Some(chosen), Some(rejected)) = (chosen.whole(), rejected.whole()) {
            let prompt = row.find(&PAIR_PROMPT).and_then(|column| row.peek(column));
            if let Some(messages) = prompt.filter(|prompt| prompt.is_array())
                && let Ok(messages) = self.dialect.messages(messages.into_owned())
            {
                warn_of_lost_prompt(&messages, &chosen, warnings);
            }
            return Ok(of_conversations(vec![chosen, rejected]));
        }
        if [&chosen, &rejected].iter().any(|side| matches!(side, Turns::Messages(_)) && side.whole().is_some()) {
            let cause = "one of `chosen` and `rejected` is a whole conversation, and the other only an answer";
            return Err(Fault::new(cause));
        }
        let chat = match self.pair_prompt(row)? {
            Some(prompt) => exchange(prompt, vec![chosen, rejected], true),
            None => {
                if !chosen.messages().is_some_and(|messages| messages.iter().any(|message| message.role == USER)) {
                    refuse_unnamed_prompt(row)?;
                }
                with_shared_opening(chosen, rejected)
            }
        };
        self.after_history(row, chat)
    }

    pub(super) fn pair_prompt(&self, row: &mut Columns) -> Result<Option<Turns>, Fault> {
        if let Some(messages) = row.optional(&PAIR_CONVERSATION, |value| self.conversation(value))? {
            return Ok(Some(Turns::Messages(messages)));
        }
        row.find(&PAIR_PROMPT).map(|column| self.prompt(row, column)).transpose()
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
        let with_same_greeting = rejected.messages().filter(|messages| messages.len() > 1 && messages[0] == prompt[0]);
        if let Some(rejected) = rejected.whole().or(with_same_greeting.map(<[_]>::to_vec)) {
            return Ok(of_conversations(vec![prompt, rejected]));
        }
        let start = match rejected {
            Turns::Text(_) => prompt.len() - 1,
            Turns::Messages(_) => prompt.iter().rposition(|message| message.role == USER).map_or(0, |user| user + 1),
        };
        let responses = vec![prompt.split_off(start), rejected.into_messages(ASSISTANT)];
        Ok(Chat { prompt, responses, ..Chat::default() })
    }

    pub(super) fn judged(&self, row: &mut Columns, verdict: Verdict) -> Result<Chat, Rejection> {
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
        Ok(self.after_history(row, exchange(prompt, responses, false))?)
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
        let is_system = SYSTEM.names.iter().any(|name| same_name(name, key));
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
