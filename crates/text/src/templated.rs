//! Prompts that someone has put through the model's template already, as many published pairs are.

use std::ops::Range;

use tokenmill_record::{Chat, Message, PromptForm};

use crate::template::{Rendered, TurnFrame};

impl TurnFrame {
    /// If the chat's strings are in this frame, it marks them so, and leaves each response only its answer.
    pub(crate) fn recognise(&self, chat: &mut Chat) {
        let Some(Message { content: prompt, .. }) = chat.prompt.last_mut() else { return };
        let has_bos = !self.bos.is_empty() && prompt.starts_with(&self.bos);
        if !has_bos && !self.openings.iter().any(|opening| prompt.trim_start().starts_with(opening)) {
            return;
        }
        let mut texts = Vec::from_iter(chat.responses.iter().map(|response| response[0].content.as_str()));
        if texts[0].contains(self.answer_header.trim_start())
            && let Some(rests) = without_prefix(&texts, prompt)
        {
            texts = rests;
        }
        let Some(header) = self.header_in_response(prompt, texts[0]) else { return };
        let Some(answers) = without_prefix(&texts, header) else { return };

        *prompt += header;
        if !has_bos {
            prompt.insert_str(0, &self.bos);
        }
        let answers = Vec::from_iter(answers.into_iter().map(|answer| self.unclosed(answer).to_owned()));
        for (response, answer) in chat.responses.iter_mut().zip(answers) {
            response[0].content = answer;
        }
        chat.prompt_form = PromptForm::Templated;
    }

    /// An answer without what ends it, which is written anew. That may be the end of any turn, and may have EOS after it.
    fn unclosed<'a>(&self, answer: &'a str) -> &'a str {
        let closers = [self.closer.trim_end(), self.closer.trim(), &self.earlier_closer];
        let without_closer = |text: &'a str| {
            closers.iter().filter(|closer| !closer.is_empty()).find_map(|closer| text.trim_end().strip_suffix(closer))
        };
        let before_eos = answer.trim_end().strip_suffix(&self.eos).unwrap_or(answer);
        without_closer(answer).or_else(|| without_closer(before_eos)).unwrap_or(answer)
    }

    /// The start of the response that is still the answer's header. `None` where the two have no header.
    fn header_in_response<'a>(&self, prompt: &str, response: &'a str) -> Option<&'a str> {
        let header = self.answer_header.trim_start();
        let last_answer = prompt.rsplit_once(header).map(|(_, after)| after);
        let last_answer =
            last_answer.filter(|after| self.question_header.is_empty() || !after.contains(&self.question_header));
        let end = match last_answer {
            Some("") => 0,
            _ if let Some(end) = end_of_opening_header(prompt, response, header) => end,
            // The response goes on with an answer that the prompt has begun.
            Some(_) => return Some(""),
            None => return None,
        };
        // A lone space is the model's to write.
        let has_space = self.header_space != " " && response[end..].starts_with(&self.header_space);
        Some(&response[..end + if has_space { self.header_space.len() } else { 0 }])
    }

    /// A recognised prompt, with its answer if `messages` end with one.
    pub(crate) fn write(&self, messages: &[&Message], generation_prompt: bool) -> Rendered {
        let mut rendered = Rendered { turns: vec![0..0; messages.len()], ..Rendered::default() };
        let has_answer = messages.last().is_some_and(|last| last.is_assistant());
        let prompt = messages.len() - 1 - usize::from(has_answer);
        rendered.text += &messages[prompt].content;
        let start = rendered.text.len();
        // A system prompt or history beside such a prompt has to be within it.
        rendered.turns[..=prompt].fill(0..start);
        if has_answer {
            let ending = if generation_prompt { &self.closer_and_generation_prompt } else { &self.closer };
            rendered.text.extend([messages[prompt + 1].content.as_str(), ending]);
            rendered.turns[prompt + 1] = start..rendered.text.len();
        }
        rendered
    }

    /// The bytes to learn of what [`Self::write`] has written.
    pub(crate) fn answer(&self, rendered: &Rendered) -> Range<usize> {
        let turn = rendered.turns.last().cloned().unwrap_or_default();
        turn.start..turn.start + rendered.text[turn].trim_end().len()
    }

    /// Where the template takes over after the last user's message in a recognised prompt.
    pub(crate) fn after_question(&self, prompt: &str) -> usize {
        let headers = [self.answer_header.as_str(), self.answer_header.trim_start()];
        headers.into_iter().find_map(|header| prompt.rfind(header)).unwrap_or(prompt.len())
    }
}

/// `None` unless every text starts with it.
fn without_prefix<'a>(texts: &[&'a str], prefix: &str) -> Option<Vec<&'a str>> {
    texts.iter().map(|text| text.strip_prefix(prefix)).collect()
}

/// Where a header ends that opens the response. It may start in the prompt.
fn end_of_opening_header(prompt: &str, response: &str, header: &str) -> Option<usize> {
    let tail = &prompt[prompt.floor_char_boundary(prompt.len().saturating_sub(header.len()))..];
    let at = format!("{tail}{response}").find(header)?;
    // A response that has other text before it only quotes it.
    if !response[..at.saturating_sub(tail.len())].trim().is_empty() {
        return None;
    }
    (at + header.len()).checked_sub(tail.len())
}
