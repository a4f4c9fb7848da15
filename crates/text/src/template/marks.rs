//! Takes a template's output, and notes which message each stretch of it was written for.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use minijinja::value::{Enumerator, Object, from_args};
use minijinja::{Error, State, Value};
use tokenmill_record::{ASSISTANT, Message};

use crate::search::{holds_near_end, telling_stretch};

// Noncharacters, which no text holds. A block's number stands between the first two.
const OPENING: char = '\u{fdd0}';
const NUMBERED: char = '\u{fdd1}';
const CLOSING: char = '\u{fdd2}';

pub(crate) type Marked = Vec<(Option<usize>, Range<usize>)>;

#[derive(Debug, Default)]
pub(crate) struct Rendered {
    pub text: String,
    /// What the loop over the messages wrote for each. Empty where it wrote nothing, or not straight to the output.
    pub turns: Vec<Range<usize>>,
    /// The `{% generation %}` blocks, each with its message where that is known. `None` if the template has none.
    pub marked: Option<Marked>,
}

/// A message that knows its place.
#[derive(Debug)]
pub(super) struct Turn {
    pub index: usize,
    pub fields: Vec<(Value, Value)>,
}

impl Object for Turn {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        self.fields.iter().find(|(name, _)| name.as_str() == Some(key)).map(|(_, value)| value.clone())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.fields.iter().map(|(name, _)| name.clone()).collect())
    }
}

#[derive(Debug)]
pub(super) struct Recorder {
    max_bytes: usize,
    /// Whether each generation block is written with brackets around it.
    brackets_blocks: bool,
    record: Mutex<Record>,
}

#[derive(Debug, Default)]
struct Record {
    output: Vec<u8>,
    turns: Vec<Range<usize>>,
    /// What was written for each answer that the template has copied. A copy carries no index.
    copied_answers: Vec<Range<usize>>,
    /// The loops that are at a message now, outermost first.
    visits: Vec<Visit>,
    blocks: Vec<Block>,
}

/// What a `{% generation %}` block has written.
#[derive(Debug)]
struct Block {
    message: Option<usize>,
    /// The length of the output before it.
    start: usize,
    text: String,
}

#[derive(Debug)]
struct Visit {
    loop_id: u32,
    /// `None` for a copied answer.
    message: Option<usize>,
    start: usize,
}

impl Recorder {
    pub fn new(messages: usize, expected_bytes: usize, max_bytes: usize, brackets_blocks: bool) -> Self {
        let record =
            Record { output: Vec::with_capacity(expected_bytes), turns: vec![0..0; messages], ..Record::default() };
        Self { max_bytes, brackets_blocks, record: Mutex::new(record) }
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().expect("no rendering has panicked")
    }

    /// The filter that stands for a `{% generation %}` block.
    pub fn generation(text: String, recorder: &Value) -> String {
        let Some(recorder) = recorder.downcast_object_ref::<Self>() else { return text };
        let mut record = recorder.record();
        let number = record.blocks.len();
        let message = record.visits.iter().find_map(|visit| visit.message);
        let block = Block { message, start: record.output.len(), text: text.clone() };
        record.blocks.push(block);
        if !recorder.brackets_blocks || text.trim().is_empty() {
            return text;
        }
        // Within the whitespace, so that trimming does as it would without them.
        let (before, core, after) = around_core(&text);
        format!("{before}{OPENING}{number}{NUMBERED}{core}{CLOSING}{after}")
    }

    /// Each block is taken to have gone straight to the output.
    pub fn finish(&self, messages: &[&Message], has_marks: bool) -> Rendered {
        let Record { output, mut turns, copied_answers, blocks, .. } = std::mem::take(&mut *self.record());
        let text = String::from_utf8(output).expect("templates write strings");
        let is_unplaced = |&index: &usize| turns[index].is_empty() && messages[index].is_assistant();
        let unplaced = Vec::from_iter((0..turns.len()).filter(is_unplaced));
        // The copies are in the answers' order, unless the template has merged some, or has examples of its own.
        let is_copy = |(&index, turn): (&usize, &Range<usize>)| {
            holds_near_end(&text[turn.clone()], telling_stretch(messages[index].last_part()))
        };
        if unplaced.len() == copied_answers.len() && unplaced.iter().zip(&copied_answers).all(is_copy) {
            for (index, turn) in unplaced.into_iter().zip(copied_answers) {
                turns[index] = turn;
            }
        }
        let place = |block: Block| (block.message, block.start..block.start + block.text.len());
        Rendered { text, turns, marked: has_marks.then(|| blocks.into_iter().map(place).collect()) }
    }

    /// Where the bracketed blocks lie in `text`, which is the same rendering without brackets. `None` if it is not.
    pub fn bracketed_blocks(&self, text: &str) -> Option<Marked> {
        let Record { output, blocks, .. } = std::mem::take(&mut *self.record());
        let bracketed = String::from_utf8(output).expect("templates write strings");
        let mut pieces = bracketed.split(OPENING);
        let mut plain = pieces.next()?.to_owned();
        let mut marked = Marked::new();
        for piece in pieces {
            let (number, rest) = piece.split_once(NUMBERED)?;
            let (core, rest) = rest.split_once(CLOSING)?;
            let block = blocks.get(number.parse::<usize>().ok()?)?;
            let (before, _, after) = around_core(&block.text);
            let start = plain.strip_suffix(before).unwrap_or(&plain).len();
            let end = plain.len() + core.len() + if rest.starts_with(after) { after.len() } else { 0 };
            let earlier_end = marked.last().map_or(0, |(_, earlier)| earlier.end);
            marked.push((block.message, start.max(earlier_end)..end));
            plain.extend([core, rest]);
        }
        (plain == text).then_some(marked)
    }
}

/// A text's leading whitespace, its core, and its trailing whitespace.
fn around_core(text: &str) -> (&str, &str, &str) {
    let (before, rest) = text.split_at(text.len() - text.trim_start().len());
    let (core, after) = rest.split_at(rest.trim_end().len());
    (before, core, after)
}

impl Object for Recorder {
    /// Called with a loop's item as each pass begins, and with `none` after the last.
    fn call(self: &Arc<Self>, _: &mut State, arguments: &[Value]) -> Result<Value, Error> {
        let (loop_id, item): (u32, &Value) = from_args(arguments)?;
        let record = &mut *self.record();
        let now = record.output.len();
        if let Some(visit) = record.visits.pop_if(|visit| visit.loop_id == loop_id).filter(|visit| visit.start < now) {
            match visit.message {
                Some(index) => record.turns[index] = visit.start..now,
                None => record.copied_answers.push(visit.start..now),
            }
        }
        let message = item.downcast_object_ref::<Turn>().map(|turn| turn.index);
        if message.is_some() || item.get_attr("role").is_ok_and(|role| role.as_str() == Some(ASSISTANT)) {
            record.visits.push(Visit { loop_id, message, start: now });
        }
        Ok(Value::UNDEFINED)
    }
}

impl io::Write for &Recorder {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let output = &mut self.record().output;
        if output.len() + bytes.len() > self.max_bytes {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        output.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
