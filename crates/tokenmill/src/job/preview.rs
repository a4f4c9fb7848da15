//! `preview`: a few rows as the model will see them.

use std::fmt::Write;

use anstyle::{AnsiColor, Style};
use serde::Serialize;
use serde_json::json;
use tokenmill_data::{Fields, InputOptions, Labelled, Layout};
use tokenmill_record::{Record, Rejection, Warnings};
use tokenmill_text::{LabelOptions, Offsets, Overflow, TextOptions, Tokens};

use super::encoder_texts::EncoderTexts;
use super::encoding::{Encoding, FALSE_LABEL, NOTHING_TO_LEARN};
use crate::account::Tally;
use crate::account::wording::printable;
use crate::input::{Chunk, Input, Outcome};
use crate::{Context, Finished, Result, Summary};

const DEFAULT_ROWS: u64 = 3;
const HEADING: Style = Style::new().bold();
const FAINT: Style = Style::new().dimmed();
const LEARNED: Style = AnsiColor::Green.on_default();
const READ_OUT: Style = AnsiColor::Magenta.on_default().bold();

/// A few rows as the model will see them, as [`Finished::text`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Preview {
    /// Unless it chooses rows itself, the first three are shown.
    pub input: InputOptions,
    pub text: TextOptions,
    pub labels: LabelOptions,
    /// The most tokens in a text. By default there is no limit.
    pub max_length: Option<usize>,
}

struct ShownRow {
    texts: Vec<Shown>,
    /// Why it is not trained on. A model job would still read it.
    unlearned: Option<&'static str>,
}

#[derive(Serialize)]
struct Shown {
    /// It is empty for an encoder, whose tokens are not of one text.
    text: String,
    tokens: Vec<Token>,
}

#[derive(Serialize)]
struct Token {
    id: u32,
    text: String,
    learned: bool,
    /// What is read from the model's state here.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    read_outs: Vec<&'static str>,
}

impl Preview {
    pub fn new(input: InputOptions, text: TextOptions) -> Self {
        Self { input, text, labels: LabelOptions::default(), max_length: None }
    }

    pub fn run(&self, context: &Context) -> Result<Finished> {
        let options = &self.input;
        let mut input = Input::open(options, context)?;
        if options.limit.is_none() && options.sample.is_none() && options.indices.is_none() {
            input.dataset.selection.truncate(DEFAULT_ROWS);
        }
        let reader = input.reader(&Layout::ALL)?;
        let encoding = Encoding::load(&self.text, context)?;
        let encoder = EncoderTexts::if_framed_by_encoder(&encoding, reader.text_layout)?;
        let is_encoder = tokenmill_model::encoder_length(&encoding.repo).is_some();
        input.notes.extend(encoding.notes_on_template(reader.text_layout));

        let mut text = format!(
            "{FAINT}│ separates tokens, ⟦ ⟧ enclose what is trained on, and ‹› marks where a model job reads{FAINT:#}\n"
        );
        let mut tally = Tally::default();
        let mut rows = Vec::new();
        let row = |fields: Fields, warnings: &mut Warnings| {
            let Labelled { record, label } = reader.read_labelled(fields, warnings)?;
            let record = encoding.complete(record, warnings);
            if let Some((encoder, length)) = &encoder {
                let texts = self.show_for_encoder(&encoding, encoder, *length, record, warnings)?;
                return Ok(ShownRow { texts, unlearned: None });
            }
            let mut texts = self.show(&encoding, record, warnings)?;
            if is_encoder {
                let is_read = encoding.has_named_template_for(reader.text_layout);
                texts.iter_mut().for_each(|shown| shown.mark_for_encoder(is_read));
            }
            let unlearned = match label {
                Some(false) => Some(FALSE_LABEL),
                _ if texts.iter().any(|shown| shown.learned_count() == 0) => Some(NOTHING_TO_LEARN),
                _ => None,
            };
            Ok(ShownRow { texts, unlearned })
        };
        input.process(input.pass(""), row, Ok, |outcomes| {
            for Outcome { row, result, .. } in &outcomes {
                let heading = format!("\n{HEADING}row {row}{HEADING:#}");
                let ShownRow { texts, unlearned } = match result {
                    Ok(shown) => shown,
                    Err(dropped) => {
                        _ = writeln!(text, "{heading} is dropped: {}", dropped.reason);
                        continue;
                    }
                };
                match unlearned {
                    Some(reason) => _ = writeln!(text, "{heading} is dropped by `tokenize` and `pack`: {reason}"),
                    None => rows.push(json!({"row": row, "texts": texts})),
                }
                for (index, shown) in texts.iter().enumerate() {
                    shown.write(*row, index, texts.len(), &mut text);
                }
            }
            let if_learned = |shown: ShownRow| shown.unlearned.map_or(Ok(()), Err);
            let trained_on = outcomes.into_iter().map(|outcome| outcome.and_then(if_learned));
            tally.add(Chunk::from_iter(trained_on).ledger.tally);
            Ok(())
        })?;
        let mut summary = Summary::new("preview", input.layout, &tally, input.notes);
        let text = format!("{text}\n{summary}");
        summary.details.insert("rows".into(), rows.into());
        Ok(Finished { summary, text: Some(text), ..Finished::default() })
    }

    fn show(&self, encoding: &Encoding, record: Record, warnings: &mut Warnings) -> Result<Vec<Shown>, Rejection> {
        let chat = if let Record::Chat(chat) = &record { Some(chat.clone()) } else { None };
        let prompt = chat.as_ref().and_then(|chat| encoding.prompt(chat, warnings).ok());
        let prompt = prompt.and_then(|prompt| encoding.encode(&prompt, warnings).ok());
        let last_of_prompt = prompt.and_then(|prompt| prompt.ids.len().checked_sub(1));
        let mut shown = Vec::new();
        for (index, text) in encoding.texts(record, self.labels.train_on, warnings)?.into_iter().enumerate() {
            let (mut tokens, offsets) = encoding.encode_with_offsets(&text, warnings)?;
            let mut listed = list_tokens(encoding, &text.text, &tokens, &offsets);
            let gate =
                chat.as_ref().and_then(|chat| encoding.gating_position(&chat.conversation(index), chat, &offsets).ok());
            for (name, position) in [("gate", gate), ("prompt", last_of_prompt)] {
                if let Some(token) = position.and_then(|position| listed.get_mut(position)) {
                    token.read_outs.push(name);
                }
            }
            listed.drain(tokens.fit(self.limit(), self.labels.overflow, encoding.tokenizer.bos, warnings)?);
            if let Some(token) = listed.last_mut() {
                token.read_outs.push("last");
            }
            shown.push(Shown { text: text.text, tokens: listed });
        }
        Ok(shown)
    }

    /// As `score` and `embed` give them to an encoder that takes `length` tokens.
    fn show_for_encoder(
        &self,
        encoding: &Encoding,
        encoder: &EncoderTexts,
        length: usize,
        record: Record,
        warnings: &mut Warnings,
    ) -> Result<Vec<Shown>, Rejection> {
        let overflow = if self.labels.overflow == Overflow::Left { Overflow::Left } else { Overflow::Right };
        let token =
            |&id: &u32| Token { id, text: encoding.tokenizer.spelling(id), learned: false, read_outs: Vec::new() };
        let mut shown = Vec::new();
        for sequence in encoder.sequences(encoding, record, length.min(self.limit()), overflow, warnings)? {
            let mut tokens = Vec::from_iter(sequence.tokens.iter().map(token));
            tokens[0].read_outs.push("first");
            shown.push(Shown { text: String::new(), tokens });
        }
        Ok(shown)
    }

    fn limit(&self) -> usize {
        self.max_length.filter(|&limit| limit > 0).unwrap_or(usize::MAX)
    }
}

fn list_tokens(encoding: &Encoding, text: &str, tokens: &Tokens, offsets: &Offsets) -> Vec<Token> {
    let mut listed = Vec::new();
    let mut shown_up_to = 0;
    for (position, (&id, bytes)) in tokens.ids.iter().zip(offsets).enumerate() {
        // Tokens that split a character each span all of it, and only the first shows it.
        let start = bytes.start.max(shown_up_to).min(bytes.end);
        shown_up_to = bytes.end;
        // The space that SentencePiece puts before a text has the bytes of the token after it.
        let is_unknown = |at: usize| at < offsets.len() && Some(tokens.ids[at]) == encoding.tokenizer.unknown;
        let precedes_unknown = is_unknown(position + 1) && offsets[position + 1].start == bytes.start;
        let spells_its_bytes = !bytes.is_empty() && !is_unknown(position) && !precedes_unknown;
        listed.push(Token {
            id,
            text: if spells_its_bytes { text[start..bytes.end].into() } else { encoding.tokenizer.spelling(id) },
            learned: false,
            read_outs: Vec::new(),
        });
    }
    for position in tokens.learned.iter().cloned().flatten() {
        listed[position].learned = true;
    }
    listed
}

impl Shown {
    /// An encoder is read at the first token, if its jobs read this text at all.
    fn mark_for_encoder(&mut self, is_read: bool) {
        for (position, token) in self.tokens.iter_mut().enumerate() {
            token.read_outs = if is_read && position == 0 { vec!["first"] } else { Vec::new() };
        }
    }

    fn learned_count(&self) -> usize {
        self.tokens.iter().filter(|token| token.learned).count()
    }

    fn write(&self, row: u64, index: usize, count: usize, out: &mut String) {
        let tokens = &self.tokens;
        let which = if count > 1 { format!(", text {} of {count}", index + 1) } else { String::new() };
        let learned = self.learned_count();
        _ = writeln!(out, "\n{HEADING}row {row}{which}{HEADING:#}: {} tokens, {learned} learned", tokens.len());
        if !self.text.is_empty() {
            _ = writeln!(out, "{FAINT}── text{FAINT:#}\n{}", printable(&self.text));
        }
        _ = writeln!(out, "{FAINT}── tokens{FAINT:#}");
        let is_learned = |position: Option<usize>| {
            position.and_then(|position| tokens.get(position)).is_some_and(|token| token.learned)
        };
        for (position, token) in tokens.iter().enumerate() {
            let style = if token.learned { LEARNED } else { Style::new() };
            let open = if token.learned && !is_learned(position.checked_sub(1)) { "⟦" } else { "" };
            let close = if token.learned && !is_learned(Some(position + 1)) { "⟧" } else { "" };
            _ = write!(out, "{style}{open}{}{close}{style:#}", printable(&token.text).replace('\n', "↵"));
            for name in &token.read_outs {
                _ = write!(out, "{READ_OUT}‹{name} {position}›{READ_OUT:#}");
            }
            _ = write!(
                out,
                "{FAINT}│{FAINT:#}{}",
                if token.text.ends_with('\n') || position + 1 == tokens.len() { "\n" } else { "" }
            );
        }
    }
}
