//! From a record to its texts, and from a text to its tokens.

use std::ops::Range;
use std::sync::Arc;

use chrono::{Local, NaiveDateTime};
use tokenmill_record::{Chat, Fault, Message, PromptForm, Record, Rejection, USER, Warning, Warnings};

use crate::answers::Conversation;
use crate::omissions::Guard;
use crate::template::Rendered;
use crate::writer::Writer;
use crate::{Bos, Error, Offsets, Result, Template, TextOptions, Tokenizer, Tokens, TrainOn};

/// What the model reads, before it is tokenized.
#[derive(Clone, Debug, Default)]
pub struct Text {
    pub text: String,
    /// The bytes to learn, in order. `None` is everything, with any tokens that are added.
    pub learned: Option<Vec<Range<usize>>>,
    /// Whether the tokenizer adds its BOS, as it does where no template has written one.
    pub is_plain: bool,
    pub ends_with_eos: bool,
}

/// How many tokens `--bos` has removed from the start of a text, and added to it.
struct ChangedStart {
    removed: usize,
    added: usize,
}

pub struct Encoder {
    pub tokenizer: Arc<Tokenizer>,
    pub template: Option<Template>,
    options: TextOptions,
}

impl Encoder {
    pub fn new(tokenizer: Arc<Tokenizer>, template: Option<Template>, options: &TextOptions) -> Self {
        let mut encoder = Self { tokenizer, template, options: options.clone() };
        encoder.set_time(Local::now().naive_local());
        encoder
    }

    /// Fixes what a template takes for now, unless the options give a date.
    pub fn set_time(&mut self, started: NaiveDateTime) {
        let now = self.options.date.map_or(started, NaiveDateTime::from);
        if let Some(template) = &mut self.template {
            template.set_time(now);
        }
    }

    /// Whether the model has no template, and the user has not said to do without.
    pub fn lacks_template(&self) -> bool {
        self.template.is_none() && self.options.chat_template.is_none()
    }

    pub fn missing_template(&self) -> Error {
        Error::Usage(format!(
            "{} has no chat template. Name one with `--chat-template`: a file, `chatml`, or `none` to join the texts",
            self.tokenizer.name
        ))
    }

    /// Gives a chat the system prompt of the options, and notes whether it is in the template already.
    pub fn complete(&self, mut record: Record, warnings: &mut Warnings) -> Record {
        if let Record::Chat(chat) = &mut record
            && chat.prompt_form == PromptForm::String
            && let Some(frame) = self.template.as_ref().and_then(Template::frame)
        {
            frame.recognise(chat);
        }
        if let Some(system) = &self.options.system {
            record.default_system(system, warnings);
        }
        record
    }

    /// The record's K texts, whole.
    pub fn texts(&self, record: Record, train_on: TrainOn, warnings: &mut Warnings) -> Result<Vec<Text>, Fault> {
        let plain = |text, learned| Text { text, learned, is_plain: true, ends_with_eos: !self.options.no_eos };
        let text = match record {
            Record::Chat(chat) => return self.conversations(&chat, train_on, warnings),
            Record::Document(text) => plain(text, None),
            Record::Completion { prompt, completion } => {
                if self.options.chat_template.is_some() && self.template.is_some() {
                    warnings.add(Warning::NotTemplated);
                }
                let answer = prompt.len()..prompt.len() + completion.len();
                plain(prompt + &completion, (train_on != TrainOn::All).then(|| Vec::from_iter([answer])))
            }
        };
        self.note_special_text([text.text.as_str()], warnings);
        Ok(vec![text])
    }

    pub fn conversations(&self, chat: &Chat, train_on: TrainOn, warnings: &mut Warnings) -> Result<Vec<Text>, Fault> {
        self.note_contents(chat, warnings);
        chat.conversations().map(|messages| self.conversation(&messages, chat, train_on, warnings)).collect()
    }

    /// The messages before the responses, up to where the model would begin its answer.
    pub fn prompt(&self, chat: &Chat, warnings: &mut Warnings) -> Result<Text, Rejection> {
        let messages: Vec<&Message> = chat.prompt.iter().collect();
        if messages.is_empty() {
            return Err(Rejection::Dropped("no prompt"));
        }
        self.note_contents(chat, warnings);
        let text = self.render_whole(&messages, chat, true, warnings)?.text;
        Ok(Text { text, learned: None, is_plain: self.leaves_bos(), ends_with_eos: false })
    }

    /// The position of the first template token after the last user message. With no template, of that message's last.
    pub fn gating_position(&self, messages: &[&Message], chat: &Chat, offsets: &Offsets) -> Result<usize, Rejection> {
        let user =
            messages.iter().rposition(|message| message.role == USER).ok_or(Rejection::Dropped("no user message"))?;
        let first_from = |byte: usize| offsets.partition_point(|token| token.start < byte);
        let position = match self.writer(chat)? {
            Writer::TurnFrame(frame) => first_from(frame.after_question(&messages[user].content)),
            Writer::Joined => {
                first_from(messages[..=user].iter().map(|message| message.content.len()).sum()).saturating_sub(1)
            }
            Writer::Template(template) => {
                let rendered = &template.render(messages, chat, false)?;
                first_from(
                    Conversation { template, tokenizer: &self.tokenizer, chat, messages, rendered }
                        .after_content(user)?,
                )
            }
        };
        if position < offsets.len() {
            Ok(position)
        } else {
            Err(Rejection::Dropped("no token after the user's message"))
        }
    }

    pub fn encode(&self, text: &Text, warnings: &mut Warnings) -> Result<Tokens, Fault> {
        if text.learned.is_some() {
            return Ok(self.encode_with_offsets(text, warnings)?.0);
        }
        let mut ids = self.tokenizer.encode(&text.text)?;
        self.note_unknown_token(&text.text, &ids, warnings);
        self.add_bos_and_eos(text, &mut ids)?;
        Ok(Tokens::all_learned(ids))
    }

    /// An added token has an empty range, at the start or end of the text.
    pub fn encode_with_offsets(&self, text: &Text, warnings: &mut Warnings) -> Result<(Tokens, Offsets), Fault> {
        let (mut ids, mut offsets) = self.tokenizer.encode_with_offsets(&text.text)?;
        self.note_unknown_token(&text.text, &ids, warnings);
        let end = text.text.len();
        let ChangedStart { removed, added } = self.add_bos_and_eos(text, &mut ids)?;
        offsets.splice(..removed, std::iter::repeat_n(0..0, added));
        let own = offsets.len();
        offsets.resize(ids.len(), end..end);
        let Some(answers) = &text.learned else { return Ok((Tokens::all_learned(ids), offsets)) };

        let mut learned: Vec<Range<usize>> = Vec::new();
        for bytes in answers {
            // A token that straddles a border belongs to the answer, and so does the EOS that is added after it.
            let first =
                if bytes.is_empty() { own } else { offsets[..own].partition_point(|token| token.end <= bytes.start) };
            let last =
                if bytes.end == end { ids.len() } else { offsets.partition_point(|token| token.start < bytes.end) };
            let first = first.max(learned.last().map_or(0, |before| before.end));
            if first < last {
                learned.push(first..last);
            }
        }
        Ok((Tokens { ids, learned }, offsets))
    }

    fn writer(&self, chat: &Chat) -> Result<Writer<'_>, Fault> {
        match &self.template {
            None if self.lacks_template() => Err(Fault::new(self.missing_template())),
            None => Ok(Writer::Joined),
            Some(template) if chat.prompt_form == PromptForm::Templated => {
                Ok(Writer::TurnFrame(template.frame().expect("the frame has recognised the prompt")))
            }
            Some(template) => Ok(Writer::Template(template)),
        }
    }

    fn conversation(
        &self,
        messages: &[&Message],
        chat: &Chat,
        train_on: TrainOn,
        warnings: &mut Warnings,
    ) -> Result<Text, Fault> {
        let mut wanted: Vec<usize> = (0..messages.len()).filter(|&index| messages[index].is_assistant()).collect();
        if train_on == TrainOn::Last {
            wanted.drain(..wanted.len().saturating_sub(1));
        }
        wanted.retain(|&index| messages[index].learned);
        let wanted = (train_on != TrainOn::All).then_some(&wanted[..]);
        let rendered = self.render_whole(messages, chat, false, warnings)?;
        let learned = match (wanted, self.writer(chat)?) {
            (None, _) => None,
            (Some(wanted), Writer::Joined) => Some(wanted.iter().map(|&index| rendered.turns[index].clone()).collect()),
            (Some(_), Writer::TurnFrame(frame)) => Some(Vec::from_iter([frame.answer(&rendered)])),
            (Some(wanted), Writer::Template(template)) => {
                let tokenizer = &self.tokenizer;
                Some(Conversation { template, tokenizer, chat, messages, rendered: &rendered }.answers(wanted)?)
            }
        };
        let is_open_ended = self.template.as_ref().is_none_or(|template| template.is_open_ended);
        let ends_with_eos = is_open_ended && !self.options.no_eos;
        Ok(Text { text: rendered.text, learned, is_plain: self.leaves_bos(), ends_with_eos })
    }

    /// Renders the messages, and makes sure that nothing of them vanishes unsaid.
    fn render_whole(
        &self,
        messages: &[&Message],
        chat: &Chat,
        generation_prompt: bool,
        warnings: &mut Warnings,
    ) -> Result<Rendered, Fault> {
        let writer = self.writer(chat)?;
        let rendered = writer.write(messages, chat, generation_prompt)?;
        let guard = Guard { messages, rendered: &rendered, writer };
        guard.warn(&chat.tools, warnings);
        guard.check(chat, generation_prompt)?;
        Ok(rendered)
    }

    fn leaves_bos(&self) -> bool {
        self.template.as_ref().is_none_or(|template| template.is_bare)
    }

    fn note_contents(&self, chat: &Chat, warnings: &mut Warnings) {
        if self.template.is_none() && chat.prompt_form == PromptForm::Messages && !chat.prompt.is_empty() {
            warnings.add(Warning::NoRoles);
        }
        if chat.prompt_form == PromptForm::Templated {
            warnings.add(Warning::Templated);
            self.note_special_text(chat.responses.iter().flatten().map(|answer| answer.content.as_str()), warnings);
        } else {
            self.note_special_text(chat.messages().map(|message| message.content.as_str()), warnings);
        }
    }

    pub fn note_special_text<'a>(&self, contents: impl IntoIterator<Item = &'a str>, warnings: &mut Warnings) {
        if contents.into_iter().any(|content| self.tokenizer.find_special(content).is_some()) {
            warnings.add(Warning::SpecialText);
        }
    }

    pub fn note_unknown_token(&self, text: &str, ids: &[u32], warnings: &mut Warnings) {
        let Some(unknown) = self.tokenizer.unknown else { return };
        let count = ids.iter().filter(|&&id| id == unknown).count();
        // Some corpora, such as WikiText, have that token written out.
        if count > 0 && count > text.matches(&self.tokenizer.spelling(unknown)).count() {
            warnings.add(Warning::UnknownToken);
        }
    }

    pub fn note_on_missing_bos(&self) -> Option<String> {
        let has_no_effect = self.options.bos == Bos::Add && self.tokenizer.prefix.is_empty();
        has_no_effect.then(|| format!("`--bos add` had no effect, since {} adds no BOS", self.tokenizer.name))
    }

    /// For a template that was written for another vocabulary, such as ChatML on a base model.
    pub fn note_on_foreign_template(&self) -> Option<String> {
        let written = &self.template.as_ref()?.frame()?.closer;
        let closer = written.trim();
        let ends_turn = |id| {
            let token = self.tokenizer.spelling(id);
            token.trim() == closer || self.tokenizer.find_special(&token).is_some()
        };
        // Whether a token is found can depend on what it follows.
        let has_a_token =
            closer.is_empty() || self.tokenizer.encode(&format!("a{written}")).ok()?.into_iter().any(ends_turn);
        (!has_a_token).then(|| {
            format!(
                "the template ends an answer with `{closer}`, which is no token of {}. \
                 It is spelled in pieces, and no EOS follows it",
                self.tokenizer.name
            )
        })
    }

    /// The id of a word that is one token, at the start of an answer. SentencePiece puts a space before a lone word,
    /// which it may not do after a header that ends in a newline.
    pub fn opening_id(&self, word: &str) -> Option<u32> {
        if let Some(frame) = self.template.as_ref().and_then(Template::frame)
            && frame.header_space.ends_with('\n')
        {
            let header = format!("{}{}", frame.answer_header, frame.header_space);
            let header_ids = self.tokenizer.encode(&header).ok()?;
            if let Some(&[id]) = self.tokenizer.encode(&(header + word)).ok()?.strip_prefix(&header_ids[..]) {
                return Some(id);
            }
        }
        self.tokenizer.id_of(word)
    }

    /// Whether a document gets an EOS that the tokenizer alone would not give it.
    pub fn appends_eos(&self) -> bool {
        !self.options.no_eos && self.tokenizer.suffix.is_empty()
    }

    fn add_bos_and_eos(&self, text: &Text, ids: &mut Vec<u32>) -> Result<ChangedStart, Fault> {
        let tokenizer = &self.tokenizer;
        let prefix = &self.tokenizer.prefix[..];
        let (removed, added) = match self.options.bos {
            Bos::Auto if text.is_plain && !ids.starts_with(prefix) => (0, prefix),
            Bos::Auto => (0, &[][..]),
            Bos::Add => (0, prefix),
            Bos::None => {
                // Some models call the token that opens every turn their BOS. That one stays.
                let is_written =
                    !prefix.is_empty() || self.template.as_ref().is_some_and(|template| template.mentions("bos_token"));
                (usize::from(is_written && tokenizer.bos.is_some_and(|bos| ids.first() == Some(&bos))), &[][..])
            }
        };
        let own = ids.len() - removed;
        ids.splice(..removed, added.iter().copied());
        if text.ends_with_eos {
            // What the tokenizer appends ends a text, even if that is not named EOS, as in BERT or Qwen3-Embedding.
            let eos = tokenizer
                .suffix
                .last()
                .copied()
                .or(tokenizer.eos)
                .ok_or_else(|| Fault::new(format!("{} names no EOS token. Pass `--no-eos`", tokenizer.name)))?;
            ids.extend(tokenizer.suffix.iter().filter(|&&id| id != eos));
            if own == 0 || ids.last() != Some(&eos) {
                ids.push(eos);
            }
        }
        Ok(ChangedStart { removed, added: added.len() })
    }
}
