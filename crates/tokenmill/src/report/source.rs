//! What the page needs from a result's input: lengths, labels and a few texts.

use std::collections::HashMap;
use std::path::Path;

use serde::Serialize;
use tokenmill_data::{InputOptions, Layout, Selection};
use tokenmill_record::{Message, Record};

use crate::input::{Input, Pass};
use crate::output::Meta;
use crate::output::stored::check_origin;
use crate::{Context, Error, Result};

/// How the stored metadata names standard input, and rows that Python has handed over.
const NAMES_WITHOUT_A_FILE: [&str; 3] = ["-", "the table", "the list of rows"];

const SHOWN_CHARACTERS: usize = 3000;

#[derive(Default)]
pub(super) struct SourceRows {
    pub facts: HashMap<u64, Facts>,
    pub texts: HashMap<u64, Texts>,
}

pub(super) struct Facts {
    pub characters: Vec<usize>,
    pub ranks: Vec<Option<f64>>,
}

#[derive(Serialize)]
pub(super) struct Texts {
    prompt: String,
    responses: Vec<(&'static str, String)>,
}

impl SourceRows {
    /// Reads the facts of `rows` and the texts of `shown`, from `data` or else from where the result was made.
    pub fn read(
        result: &Path,
        meta: &Meta,
        data: &[String],
        rows: &[u64],
        shown: &[u64],
        context: &Context,
    ) -> Result<Self> {
        let theirs = match &meta.plan.input {
            Some(theirs) if !rows.is_empty() => theirs,
            _ => return Ok(Self::default()),
        };
        if data.is_empty() && theirs.data.iter().any(|name| NAMES_WITHOUT_A_FILE.contains(&name.as_str())) {
            return Err(Error::Failed("the rows came from standard input or from a program".into()));
        }
        let options = InputOptions::new(if data.is_empty() { &theirs.data } else { data }).read_like(theirs);
        let mut input = Input::open(&options, context)?;
        check_origin(&input, result, meta, rows.to_vec())?;
        let reader = input.reader(meta.plan.layout.as_slice())?;
        let mut rows = rows.to_vec();
        rows.sort_unstable();
        rows.dedup();
        input.dataset.selection = Selection::of_rows(rows);

        let mut source = Self::default();
        let names = if Layout::PAIRS.contains(&reader.layout) { ["chosen", "rejected"] } else { ["first", "second"] };
        input.process(
            Pass { lists_bad_rows: true, ..input.pass("reading") },
            |fields, warnings| reader.read(fields, warnings),
            Ok,
            |outcomes| {
                for (row, record) in
                    outcomes.into_iter().filter_map(|outcome| Some((outcome.row, outcome.result.ok()?)))
                {
                    let (prompt, responses, ranks) = match record {
                        Record::Document(text) => (String::new(), vec![text], Vec::new()),
                        Record::Completion { prompt, completion } => (prompt, vec![completion], Vec::new()),
                        Record::Chat(chat) => (
                            transcript(&chat.prompt),
                            chat.responses.iter().map(|response| transcript(response)).collect(),
                            chat.ranks,
                        ),
                    };
                    source.facts.insert(
                        row,
                        Facts { characters: responses.iter().map(|text| text.chars().count()).collect(), ranks },
                    );
                    if responses.len() == 2 && shown.contains(&row) {
                        let responses = names.into_iter().zip(responses.iter().map(|text| shortened(text))).collect();
                        source.texts.insert(row, Texts { prompt: shortened(&prompt), responses });
                    }
                }
                Ok(())
            },
        )?;
        Ok(source)
    }
}

fn transcript(messages: &[Message]) -> String {
    let with_role = |message: &Message| format!("{}: {}", message.role, text_and_calls(message));
    match messages {
        [only] => text_and_calls(only),
        _ => Vec::from_iter(messages.iter().map(with_role)).join("\n\n"),
    }
}

fn text_and_calls(message: &Message) -> String {
    let calls = message.calls().iter().map(|call| call["function"].to_string());
    let lines = [message.content.clone()].into_iter().chain(calls);
    Vec::from_iter(lines.filter(|line| !line.is_empty())).join("\n")
}

fn shortened(text: &str) -> String {
    text.char_indices().nth(SHOWN_CHARACTERS).map_or_else(|| text.into(), |(end, _)| format!("{} […]", &text[..end]))
}
