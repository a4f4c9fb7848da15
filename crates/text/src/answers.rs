//! Finding each assistant turn in a rendered conversation, whatever the template.
//!
//! `{% generation %}` marks decide where there are some. Otherwise a turn is what the template's loop wrote for that
//! message, less the generation prompt before it and the whitespace after it. Nothing is searched for in the whole
//! text, so an answer that also occurs in the prompt, or a marker that a user typed, cannot mislead it.

use std::collections::hash_map::{Entry, HashMap};
use std::ops::Range;

use tokenmill_record::{ASSISTANT, Chat, Fault, Message};

use crate::search::{after_first, holds_near_end, opening};
use crate::template::Rendered;
use crate::{Template, Tokenizer, inlined_results};

/// A text that no template alters and no row holds.
pub(crate) const PROBE: &str = "\u{f8ff}probe\u{f8ff}";

pub(crate) struct Conversation<'a> {
    pub template: &'a Template,
    pub tokenizer: &'a Tokenizer,
    pub chat: &'a Chat,
    pub messages: &'a [&'a Message],
    pub rendered: &'a Rendered,
}

impl Conversation<'_> {
    /// The bytes to learn of the messages at `wanted`, which are in order.
    pub fn answers(&self, wanted: &[usize]) -> Result<Vec<Range<usize>>, Fault> {
        if let Some(marked) = &self.rendered.marked {
            return self.marked_answers(marked, wanted);
        }
        let inlined_results = inlined_results::find(self, wanted)?;
        let mut headers = HashMap::new();
        let mut answers = Vec::new();
        let mut passed = 0;
        for &index in wanted {
            if !self.holds_content(index) {
                answers.push(self.by_prefixes(index)?);
                continue;
            }
            // A turn that follows a tool's result may open otherwise than one that follows a user.
            if let Entry::Vacant(unknown) = headers.entry(self.role_before(index)) {
                unknown.insert(self.header(index)?);
            }
            // It may also open as an earlier one does, whether or not that one is learned.
            for earlier in (passed..index).filter(|&earlier| self.messages[earlier].is_assistant()) {
                if let Entry::Vacant(unknown) = headers.entry(self.role_before(earlier))
                    && self.holds_content(earlier)
                    && let Ok(header) = self.header(earlier)
                {
                    unknown.insert(header);
                }
            }
            passed = index;
            let turn = self.rendered.turns[index].clone();
            // The header of a turn that opens the chat is only a guess, since no generation prompt comes before it.
            let known = headers.iter().filter(|(earlier_role, _)| earlier_role.is_some() || index == 0);
            let openings = known.map(|(_, header)| opening(&self.rendered.text[turn.clone()], header));
            let start = turn.start + openings.max().unwrap_or(0);
            match inlined_results.get(&index) {
                None => answers.push(start..self.end(index, start)),
                Some(results) if results.start <= start && !self.messages[index].calls().is_empty() => {
                    return Err(self.not_found(index));
                }
                Some(results) => {
                    let parts = [start..results.start, results.end..turn.end].map(|part| self.trimmed(part));
                    answers.extend(parts.into_iter().filter(|part| !part.is_empty()));
                }
            }
        }
        Ok(answers)
    }

    /// Where the template takes over after the message at `index`.
    pub fn after_content(&self, index: usize) -> Result<usize, Fault> {
        let probed =
            self.render_with(index, format!("{}{PROBE}", self.messages[index].content), self.messages.len())?;
        let rest =
            probed.text.rsplit_once(PROBE).map(|(_, rest)| rest).filter(|rest| self.rendered.text.ends_with(rest));
        rest.map(|rest| self.rendered.text.len() - rest.len()).ok_or_else(|| self.not_found(index))
    }

    fn marked_answers(
        &self,
        marked: &[(Option<usize>, Range<usize>)],
        wanted: &[usize],
    ) -> Result<Vec<Range<usize>>, Fault> {
        let answers: Vec<usize> =
            (0..self.messages.len()).filter(|&index| self.messages[index].is_assistant()).collect();
        if wanted == answers {
            return Ok(marked.iter().map(|(_, range)| range.clone()).collect());
        }
        let mut ranges = Vec::new();
        let last_in_loop = marked.iter().rposition(|(message, _)| message.is_some());
        for (position, (message, range)) in marked.iter().enumerate() {
            let message = match message {
                Some(_) => *message,
                None if marked.len() == answers.len() => Some(answers[position]),
                // After the loop, a template closes the conversation's last turn.
                None if last_in_loop.is_some_and(|last| position > last) => Some(self.messages.len() - 1),
                None => None,
            };
            let Some(index) = message else {
                return Err(Fault::new(format!(
                    "only some answers are to be learned, and the marks of {} do not show which is which",
                    self.template.name
                )));
            };
            // A mark in another role's turn closes the answer before it.
            let answer = answers[..answers.partition_point(|&answer| answer <= index)].last();
            if answer.is_some_and(|answer| wanted.binary_search(answer).is_ok()) {
                ranges.push(range.clone());
            }
        }
        Ok(ranges)
    }

    fn role_before(&self, index: usize) -> Option<&str> {
        index.checked_sub(1).map(|before| &*self.messages[before].role)
    }

    fn holds_content(&self, index: usize) -> bool {
        let turn = &self.rendered.text[self.rendered.turns[index].clone()];
        let message = self.messages[index];
        let last_word = message.last_part().rsplit(|c: char| !c.is_alphanumeric()).find(|word| !word.is_empty());
        let may_be_left_out = || !message.extra.is_empty() || message.content.contains("</think>");
        !turn.is_empty() && (holds_near_end(turn, last_word.unwrap_or_default()) || may_be_left_out())
    }

    /// What is written for the turn at `index` before the model has its say.
    fn header(&self, index: usize) -> Result<String, Fault> {
        let start = self.rendered.turns[index].start;
        if !self.has_generation_prompt(index) {
            let probe = |count| self.render_with(index, PROBE.into(), count);
            // A template may refuse a chat's first messages alone, as Qwen3.5's does before a user has spoken.
            let probed = probe(index + 1).or_else(|_| probe(self.messages.len()))?;
            let header = probed.text[probed.turns[index].clone()].split_once(PROBE).map(|(header, _)| header);
            // A lone space, as in Llama 2, is the model's to write.
            return Ok(header.filter(|header| !header.trim().is_empty()).unwrap_or_default().into());
        }
        if let Some(header) = self.template.fixed_generation_prompt(self.chat)
            && self.rendered.text[start..].starts_with(header)
        {
            return Ok(header.into());
        }
        let Ok(prompt) = self.render(index, true) else {
            let prompt = self.render(self.messages.len(), true)?;
            return Ok(prompt[opening(&prompt, &self.rendered.text)..].into());
        };
        match prompt.strip_prefix(&self.rendered.text[..start]) {
            Some(header) => Ok(header.into()),
            None => Ok(prompt[opening(&prompt, &self.render(index, false)?)..].into()),
        }
    }

    /// Leaves out the whitespace at the end of a range.
    fn trimmed(&self, range: Range<usize>) -> Range<usize> {
        range.start..range.start + self.rendered.text.get(range).unwrap_or_default().trim_end().len()
    }

    /// What ends a turn's `body` after its content. It is `None` where that cannot be told.
    fn closer<'a>(&self, message: &Message, body: &'a str) -> Option<&'a str> {
        let content = message.content.trim();
        // After a call or reasoning, what follows the content is more than a closer.
        let found = if message.extra.is_empty() { after_first(body, content) } else { None };
        if !self.template.has_no_closer() {
            return found;
        }
        let is_empty = if found.is_some() && !content.is_empty() {
            // A short answer is also found earlier, as `hi` is within `</think>`.
            body.ends_with(content)
        } else {
            !self.tokenizer.ends_with_special(body)
        };
        if is_empty { Some("") } else { found }
    }

    fn end(&self, index: usize, start: usize) -> usize {
        let text = &self.rendered.text;
        let turns = &self.rendered.turns;
        let message = self.messages[index];
        let end = turns[index].end;
        let body = &text[self.trimmed(start..end)];
        let closer = self.closer(message, body);
        let eos = self.tokenizer.settings.token("eos_token").filter(|eos| !eos.is_empty());
        match closer {
            // Some templates close the whole conversation, after its last turn's own closer.
            _ if index + 1 == turns.len() && eos == Some(text[end..].trim()) => text.trim_end().len(),
            // The turn has no closer of its own, so the token that opens the next one ends it.
            Some("") => match self.tokenizer.find_special(&text[end..text.ceil_char_boundary(end + 64)]) {
                Some(next) if text[end..end + next.start].trim().is_empty() => end + next.end,
                _ => end,
            },
            // What follows EOS opens the next turn.
            Some(closer) if let Some((_, rest)) = eos.and_then(|eos| closer.split_once(eos)) => {
                start + body.len() - rest.len()
            }
            _ => start + body.len(),
        }
    }

    /// For a template that writes its turns by way of a variable or a macro. It costs two renderings for each turn.
    fn by_prefixes(&self, index: usize) -> Result<Range<usize>, Fault> {
        let text = &self.rendered.text;
        let through = self.render(index + 1, false)?;
        let before = if self.has_generation_prompt(index) {
            self.render(index, true)?
        } else {
            self.render_with(index, PROBE.into(), index + 1)?.text.split(PROBE).take(1).collect()
        };
        let start = opening(text, &before);
        let end = through.trim_end().len();
        // A template that merges two answers may write the calls of the first after the text of the second.
        let follows_calls = index.checked_sub(1).is_some_and(|before| {
            let before = self.messages[before];
            !before.learned && !before.calls().is_empty()
        });
        let has_moved_calls = follows_calls && !text.starts_with(self.render(index, false)?.trim_end());
        let is_placed = start < end && (index == 0 || start > 0);
        let is_sound = text.starts_with(through.trim_end()) && is_placed && !has_moved_calls;
        if is_sound { Ok(start..end) } else { Err(self.not_found(index)) }
    }

    fn has_generation_prompt(&self, index: usize) -> bool {
        index > 0 && self.template.has_generation_prompt
    }

    fn render(&self, count: usize, generation_prompt: bool) -> Result<String, Fault> {
        Ok(self.template.render(&self.messages[..count], self.chat, generation_prompt)?.text)
    }

    /// Renders the first `count` messages, with other content at `index`.
    fn render_with(&self, index: usize, content: String, count: usize) -> Result<Rendered, Fault> {
        let changed = Message::new(&self.messages[index].role, content);
        let mut messages = self.messages[..count].to_vec();
        messages[index] = &changed;
        self.template.render(&messages, self.chat, false)
    }

    fn not_found(&self, index: usize) -> Fault {
        let remedy = match self.messages[index].role.as_str() {
            ASSISTANT => "Put `{% generation %}` marks around the answers in a copy of it, or pass `--train-on all`",
            _ => "Name another with `--chat-template`",
        };
        Fault::new(format!("message {index} cannot be found in what {} writes. {remedy}", self.template.name))
    }
}
