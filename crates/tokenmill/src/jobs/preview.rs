//! `preview`: a few rows as the model will see them.

use std::fmt::Write;

use anstyle::{AnsiColor, Style};
use serde::Serialize;
use serde_json::json;
use tokenmill_data::{Fields, InputOptions, Layout, Record, Rejection};
use tokenmill_text::{LabelOptions, TextOptions, Warnings};

use super::encoding::{Encoding, require_labels};
use crate::input::{Chunk, Input, Pass};
use crate::summary::printable;
use crate::tally::Tally;
use crate::{Context, Finished, Result, Summary};

const DEFAULT_ROWS: u64 = 3;
const HEADING: Style = Style::new().bold();
const FAINT: Style = Style::new().dimmed();
const LEARNED: Style = AnsiColor::Green.on_default();
const READ_OUT: Style = AnsiColor::Magenta.on_default().bold();

#[derive(Clone, Debug, clap::Args)]
pub struct Preview {
    #[command(flatten)]
    pub input: InputOptions,
    #[command(flatten)]
    pub text: TextOptions,
    #[command(flatten)]
    pub labels: LabelOptions,
    /// The most tokens in a text [default: no limit]
    #[arg(long, value_name = "N")]
    pub max_length: Option<usize>,
}

#[derive(Serialize)]
struct Shown {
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
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let is_chosen = self.input.sample.is_some() || self.input.indices.is_some();
        let options =
            InputOptions { limit: self.input.limit.or((!is_chosen).then_some(DEFAULT_ROWS)), ..self.input.clone() };
        let mut input = Input::open(&options, context)?;
        let reader = input.reader(&Layout::ALL)?;
        let encoding = Encoding::load(&self.text, false, context)?;
        encoding.require_template(reader.layout)?;

        let mut text = format!(
            "{FAINT}│ parts tokens, ⟦ ⟧ hold what is learned, and ‹› follows a token whose state is read{FAINT:#}\n"
        );
        let (mut tally, mut rows) = (Tally::default(), Vec::new());
        let row =
            |fields: Fields, warnings: &mut Warnings| self.show(&encoding, encoding.record(&reader, fields)?, warnings);
        input.process(Pass { stage: "", ..input.pass("") }, row, Ok, |outcomes| {
            for outcome in &outcomes {
                match &outcome.result {
                    Ok(texts) => {
                        texts
                            .iter()
                            .enumerate()
                            .for_each(|(index, shown)| shown.write(outcome.row, index, texts.len(), &mut text));
                        rows.push(json!({"row": outcome.row, "texts": texts}));
                    }
                    Err(dropped) => {
                        text += &format!("\n{HEADING}row {}{HEADING:#} is dropped: {}\n", outcome.row, dropped.reason)
                    }
                }
            }
            tally.add(Chunk::from_iter(outcomes).ledger.tally);
            Ok(())
        })?;
        let mut summary = Summary { layout: input.layout, notes: input.notes, ..Summary::new("preview", &tally) };
        let text = format!("{text}\n{summary}");
        summary.details.insert("rows".into(), rows.into());
        Ok(Finished { summary, text: Some(text), ..Finished::default() })
    }

    fn show(&self, encoding: &Encoding, record: Record, warnings: &mut Warnings) -> Result<Vec<Shown>, Rejection> {
        let chat = if let Record::Chat(chat) = &record { Some(chat.clone()) } else { None };
        let prompt = chat.as_ref().and_then(|chat| encoding.encode(&encoding.prompt(chat, warnings).ok()?).ok());
        let mut conversations = chat.iter().flat_map(|chat| chat.conversations().map(move |messages| (messages, chat)));
        let mut shown = Vec::new();
        for text in encoding.texts(record, self.labels.train_on, warnings)? {
            let ((mut tokens, offsets), mut end) = (encoding.encode_with_offsets(&text)?, 0);
            let token = |(position, (&id, bytes)): (usize, (&u32, &std::ops::Range<usize>))| {
                let own = &text.text[bytes.start.max(end).min(bytes.end)..bytes.end];
                end = bytes.end;
                let learned = tokens.learned.iter().any(|range| range.contains(&position));
                Token {
                    id,
                    text: if bytes.is_empty() { encoding.tokenizer.spelling(id) } else { own.into() },
                    learned,
                    read_outs: Vec::new(),
                }
            };
            let mut listed: Vec<Token> = tokens.ids.iter().zip(&offsets).enumerate().map(token).collect();
            let gate = conversations
                .next()
                .and_then(|(messages, chat)| encoding.gating_position(&messages, chat, &offsets).ok());
            for (name, position) in
                [("gate", gate), ("prompt", prompt.as_ref().and_then(|prompt| prompt.ids.len().checked_sub(1)))]
            {
                position
                    .and_then(|position| listed.get_mut(position))
                    .into_iter()
                    .for_each(|token| token.read_outs.push(name));
            }
            let limit = self.max_length.filter(|&limit| limit > 0).unwrap_or(usize::MAX);
            listed.drain(tokens.fit(limit, self.labels.overflow, encoding.tokenizer.bos, warnings)?);
            require_labels(&tokens)?;
            listed.last_mut().into_iter().for_each(|token| token.read_outs.push("last"));
            shown.push(Shown { text: text.text, tokens: listed });
        }
        Ok(shown)
    }
}

impl Shown {
    fn write(&self, row: u64, index: usize, count: usize, out: &mut String) {
        let (tokens, which) =
            (&self.tokens, if count > 1 { format!(", text {} of {count}", index + 1) } else { String::new() });
        let learned = tokens.iter().filter(|token| token.learned).count();
        _ = writeln!(out, "\n{HEADING}row {row}{which}{HEADING:#}: {} tokens, {learned} learned", tokens.len());
        _ = writeln!(out, "{FAINT}── text{FAINT:#}\n{}\n{FAINT}── tokens{FAINT:#}", printable(&self.text));
        let is_learned = |position: Option<usize>| {
            position.and_then(|position| tokens.get(position)).is_some_and(|token| token.learned)
        };
        for (position, token) in tokens.iter().enumerate() {
            let style = if token.learned { LEARNED } else { Style::new() };
            let open = if token.learned && !is_learned(position.checked_sub(1)) { "⟦" } else { "" };
            let close = if token.learned && !is_learned(Some(position + 1)) { "⟧" } else { "" };
            _ = write!(out, "{style}{open}{}{close}{style:#}", printable(&token.text).replace('\n', "↵"));
            token.read_outs.iter().for_each(|name| _ = write!(out, "{READ_OUT}‹{name} {position}›{READ_OUT:#}"));
            _ = write!(
                out,
                "{FAINT}│{FAINT:#}{}",
                if token.text.ends_with('\n') || position + 1 == tokens.len() { "\n" } else { "" }
            );
        }
    }
}
