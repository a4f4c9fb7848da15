//! The pass that finds, for each row, the earlier row or test row that it repeats.

use std::borrow::Cow;
use std::collections::HashMap;

use tokenmill_data::{Reader, SpillWriter};
use tokenmill_record::{Arguments, Record, TOOL};

use super::near::{MinHash, Sketch, Sketches};
use super::overlap::{TestRow, TestSets};
use super::words::{add_words, unescaped, words_of};
use crate::account::wording::counted;
use crate::input::Input;
use crate::job::trl_rows::conversations_hash;
use crate::{DroppedRow, Result};

#[derive(Clone, Copy)]
pub(super) enum Repeat {
    Copy { of: u64 },
    NearCopy { of: u64, similarity: f32 },
    Overlap(TestRow),
}

impl Repeat {
    pub fn describe(self, row: u64, test_sets: &TestSets) -> DroppedRow {
        match self {
            Self::Copy { of } => DroppedRow::new(row, "a copy of an earlier row", format!("row {of}")),
            Self::NearCopy { of, similarity } => {
                let detail = format!("row {of}, with a similarity of {similarity:.3}");
                DroppedRow::new(row, "a near copy of an earlier row", detail)
            }
            Self::Overlap((set, test_row)) => {
                DroppedRow::new(row, "it overlaps a test set", format!("row {test_row} of {}", test_sets.names[set]))
            }
        }
    }
}

struct Traits {
    hash: [u64; 2],
    sketch: Option<Sketch>,
    overlap: Option<TestRow>,
}

pub(super) struct Repeats {
    /// Each selected row, in order, with what it repeats.
    pub rows: Vec<(u64, Option<Repeat>)>,
    pub note: Option<String>,
}

pub(super) fn repeats(
    input: &Input,
    reader: &Reader,
    near: Option<f64>,
    test_sets: &TestSets,
    spill: SpillWriter,
) -> Result<Repeats> {
    let min_hash = near.map(MinHash::new);
    let mut sketches = min_hash.as_ref().map(|min_hash| Sketches::new(min_hash, spill));
    let mut sketched_positions = Vec::new();
    let mut first_rows = HashMap::new();
    let mut rows = Vec::new();
    let traits =
        |fields, warnings: &mut _| Ok(Traits::of(reader.read(fields, warnings)?, reader, min_hash.as_ref(), test_sets));
    input.process(input.pass("comparing"), traits, Ok, |outcomes| {
        for outcome in outcomes {
            let mut repeat = None;
            if let Ok(Traits { hash, sketch, overlap }) = outcome.result {
                repeat = overlap.map(Repeat::Overlap);
                if let Some(&of) = first_rows.get(&hash) {
                    repeat.get_or_insert(Repeat::Copy { of });
                } else {
                    first_rows.insert(hash, outcome.row);
                    if let (Some(sketches), Some(sketch)) = (&mut sketches, sketch) {
                        sketches.push(sketch)?;
                        sketched_positions.push(rows.len());
                    }
                }
            }
            rows.push((outcome.row, repeat));
        }
        Ok(())
    })?;
    drop(first_rows);
    let Some(sketches) = sketches else { return Ok(Repeats { rows, note: None }) };
    let near_copies = sketches.near_copies(input.context)?;
    for copy in near_copies.found {
        let (of, _) = rows[sketched_positions[copy.of]];
        let (_, repeat) = &mut rows[sketched_positions[copy.number]];
        repeat.get_or_insert(Repeat::NearCopy { of, similarity: copy.similarity as f32 });
    }
    Ok(Repeats { rows, note: note_on_unsure_rows(near_copies.unsure_rows) })
}

fn note_on_unsure_rows(count: u64) -> Option<String> {
    let cause = "came close to too many others to be compared with each, as under one long template";
    (count > 0).then(|| format!("{} {cause}. So `--near` may have missed some copies", counted(count, "row")))
}

impl Traits {
    fn of(record: Record, reader: &Reader, min_hash: Option<&MinHash>, test_sets: &TestSets) -> Self {
        let mut words = Vec::new();
        let mut overlap = None;
        if min_hash.is_some() || !test_sets.names.is_empty() {
            for (text, is_system_prompt) in texts(&record) {
                let start = words.len();
                add_words(&text, &mut words);
                overlap = overlap.or_else(|| test_sets.overlap(&words[start..]));
                // Many chats share one, which makes none of them a copy.
                if is_system_prompt {
                    words.truncate(start);
                }
            }
        }
        if overlap.is_none() && !test_sets.names.is_empty() {
            overlap = texts_across_the_prompt(&record).iter().find_map(|text| test_sets.overlap(&words_of(text)));
        }
        let sketch = min_hash.and_then(|min_hash| min_hash.sketch(&words));
        Self { hash: conversations_hash(record, reader.layout), sketch, overlap }
    }
}

/// Each text in a record, and whether it is a system prompt.
fn texts(record: &Record) -> Vec<(Cow<'_, str>, bool)> {
    let chat = match record {
        Record::Document(text) => return vec![(text.into(), false)],
        Record::Completion { prompt, completion } => return vec![(prompt.into(), false), (completion.into(), false)],
        Record::Chat(chat) => chat,
    };
    let mut texts = Vec::new();
    for message in chat.messages() {
        texts.extend(message.reasoning().map(|reasoning| (reasoning.into(), false)));
        let result = if message.role == TOOL { serde_json::from_str(&message.content).ok() } else { None };
        let content = result.map_or(message.content.as_str().into(), |result| unescaped(&result).into());
        texts.push((content, message.is_system()));
        let calls = message.calls_with(Arguments::Object);
        texts.extend(calls.iter().map(|call| (unescaped(&call["function"]).into(), false)));
    }
    texts
}

/// The texts that are one string to the model or in the row, though the record has their prompt apart.
fn texts_across_the_prompt(record: &Record) -> Vec<String> {
    match record {
        Record::Completion { prompt, completion } => vec![format!("{prompt}{completion}")],
        Record::Chat(chat) if chat.is_prompt_implicit => {
            let opening = chat.prompt.last().map_or("", |message| &message.content);
            chat.responses.iter().flatten().map(|rest| format!("{opening}{}", rest.content)).collect()
        }
        _ => Vec::new(),
    }
}
