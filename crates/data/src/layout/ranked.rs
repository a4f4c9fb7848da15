//! A prompt with any number of responses.

use serde_json::Value;
use tokenmill_record::{ASSISTANT, Chat, Fault, REASONING, TOOL_CALLS, Warning, Warnings};

use super::Reader;
use super::columns::Columns;
use super::messages::refuse_media;
use super::spellings::{RANKS, SCORES};
use super::turns::Turns;
use super::values::{each, find, into_fields, is_among, is_blank, number, take, unpack, unpacked};
use super::whole::{self, of_conversations};
use crate::{Fields, as_number};

const MAX_RESPONSES: usize = 1024;

// The fields of a response that is an object.
const ANSWER: &[&str] = &["answer", "response", "text", "completion", "output", "content"];
/// A response's `reasoning` is mostly its judge's.
const BESIDE_ANSWER: &[&str] = &[TOOL_CALLS, REASONING, "thinking"];
const RANK: &[&str] = &["rank"];
const SCORE: &[&str] = &["overall_score", "score", "rating", "reward"];

struct Response {
    turns: Turns,
    rank: Option<f64>,
    /// As it is written, which may be no number.
    score: Value,
    has_second_text: bool,
}

impl Reader {
    pub(super) fn ranked(&self, row: &mut Columns, warnings: &mut Warnings) -> Result<Chat, Fault> {
        let prompt = self.prompt(row, self.required[0])?;
        let responses = row.require(self.required[1], |value| self.responses(value))?;
        let ranks = ranks(row, &responses, warnings)?;
        if responses.iter().any(|response| response.has_second_text) {
            warnings.add(Warning::SecondText);
        }
        let responses = Vec::from_iter(responses.into_iter().map(|response| response.turns));
        let conversation = |response: &Turns| response.messages().and_then(|_| response.whole());
        let chat = match responses.iter().map(conversation).collect() {
            Some(conversations) if !whole::go_on_after(&prompt, &responses) => {
                whole::in_place_of(&prompt, of_conversations(conversations), warnings)
            }
            _ => self.responses_to(row, prompt, responses, true, warnings)?,
        };
        Ok(Chat { ranks, ..chat })
    }

    pub(super) fn chosen_and_rejected_lists(&self, row: &mut Columns, warnings: &mut Warnings) -> Result<Chat, Fault> {
        let chosen = row.require(self.required[0], |value| self.responses(value))?;
        let rejected = row.require(self.required[1], |value| self.responses(value))?;
        check_count(chosen.len() + rejected.len())?;
        let prompt = self.pair_prompt(row, false)?.ok_or_else(|| Fault::new("it is missing").within("prompt"))?;
        let ranks = [vec![Some(1.0); chosen.len()], vec![Some(2.0); rejected.len()]].concat();
        let turns = chosen.into_iter().chain(rejected).map(|response| response.turns).collect();
        Ok(Chat { ranks, ..self.responses_to(row, prompt, turns, true, warnings)? })
    }

    fn responses(&self, value: Value) -> Result<Vec<Response>, Fault> {
        let list = unpack(value)?;
        check_count(list.as_array().map_or(0, Vec::len))?;
        each(list, "a list of responses", |item| self.response(item))
    }

    fn response(&self, value: Value) -> Result<Response, Fault> {
        let is_message = self.dialect.recognises(&value);
        let mut fields = match into_fields(value) {
            Ok(fields) => fields,
            Err(other) => {
                return Ok(Response {
                    turns: self.turns(other)?,
                    rank: None,
                    score: Value::Null,
                    has_second_text: false,
                });
            }
        };
        refuse_media(&fields)?;
        let rank = take(&mut fields, RANK, number)?;
        let score = find(&fields, SCORE).map(|(_, score)| score.clone()).unwrap_or_default();
        let read = find(&fields, ANSWER).map(|(key, _)| key);
        let is_other_text =
            |(key, value): (&String, &Value)| Some(key) != read && is_among(ANSWER, key) && !is_blank(value);
        let has_second_text = fields.iter().any(is_other_text);
        let turns = if is_message && self.dialect.has_role(&fields) {
            self.turns(fields.into())?
        } else if find(&fields, BESIDE_ANSWER).is_some() {
            let content = take(&mut fields, ANSWER, Ok)?;
            let mut message =
                Fields::from_iter([("role".into(), ASSISTANT.into()), ("content".into(), content.into())]);
            message.extend(fields.into_iter().filter(|(key, _)| is_among(BESIDE_ANSWER, key)));
            self.turns(message.into())?
        } else {
            take(&mut fields, ANSWER, |answer| self.turns(answer))?.ok_or_else(|| Fault::new("it has no `answer`"))?
        };
        Ok(Response { turns, rank, score, has_second_text })
    }
}

fn check_count(responses: usize) -> Result<(), Fault> {
    if responses > MAX_RESPONSES {
        return Err(Fault::new(format!("{responses} responses are over the limit of {MAX_RESPONSES} a row")));
    }
    Ok(())
}

/// Ranks win over scores, and a column of either over the responses' own.
fn ranks(row: &mut Columns, responses: &[Response], warnings: &mut Warnings) -> Result<Vec<Option<f64>>, Fault> {
    let read = |value| match unpack(value)? {
        Value::Null => Ok(None),
        Value::Array(ranks) if ranks.len() == responses.len() => Ok(Some(ranks)),
        other => Err(Fault::expected("one rank for each response", &other)),
    };
    if let Some(ranks) = row.optional(&RANKS, read)?.flatten() {
        return Ok(numbers(&ranks, Warning::RankIsNoNumber, warnings));
    }
    if responses.iter().any(|response| response.rank.is_some()) {
        return Ok(responses.iter().map(|response| response.rank).collect());
    }

    let mut scores = Vec::from_iter(responses.iter().map(|response| response.score.clone()));
    if let Some(column) = row.find(&SCORES)
        && row.peek(column).is_some_and(|value| unpacked(&value).as_array().is_some_and(|list| !list.is_empty()))
    {
        match row.require(column, unpack)? {
            Value::Array(listed) if listed.iter().all(is_blank) => {}
            Value::Array(listed) if listed.len() == responses.len() => scores = listed,
            _ => warnings.add(Warning::ScoreCount),
        }
    }
    let scores = numbers(&scores, Warning::ScoreIsNoNumber, warnings);
    let rank_of = |score: f64| 1.0 + scores.iter().flatten().filter(|&&other| other > score).count() as f64;
    Ok(scores.iter().map(|score| score.map(rank_of)).collect())
}

fn numbers(values: &[Value], if_no_number: Warning, warnings: &mut Warnings) -> Vec<Option<f64>> {
    if values.iter().any(|value| !is_blank(value) && as_number(value).is_none()) {
        warnings.add(if_no_number);
    }
    values.iter().map(as_number).collect()
}
