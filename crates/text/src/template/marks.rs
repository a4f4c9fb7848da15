//! Notes which message each stretch of a template's output was written for.

use std::ops::Range;

use tokenmill_jinja::{Dict, Observer, Value};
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

pub(super) struct Recorder {
    /// Whether each generation block is written with brackets around it.
    brackets_blocks: bool,
    turns: Vec<Range<usize>>,
    /// What was written for each answer that the template has copied. A copy carries no index.
    copied_answers: Vec<Range<usize>>,
    /// The loops that are at a message now, outermost first.
    visits: Vec<Visit>,
    /// Where each `{% generation %}` block lies, if it has gone straight to the output.
    blocks: Marked,
    /// What each has written, where they are bracketed.
    block_texts: Vec<String>,
}

struct Visit {
    /// `None` for a copied answer.
    message: Option<usize>,
    start: usize,
}

impl Recorder {
    pub fn new(messages: usize, brackets_blocks: bool) -> Self {
        Self {
            brackets_blocks,
            turns: vec![0..0; messages],
            copied_answers: Vec::new(),
            visits: Vec::new(),
            blocks: Vec::new(),
            block_texts: Vec::new(),
        }
    }

    /// Each block is taken to have gone straight to the output.
    pub fn finish(self, text: String, messages: &[&Message], has_marks: bool) -> Rendered {
        let Self { mut turns, copied_answers, blocks, .. } = self;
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
        Rendered { text, turns, marked: has_marks.then_some(blocks) }
    }

    /// Where the blocks lie in `text`, which is the same rendering without brackets. `None` if it is not.
    pub fn bracketed_blocks(&self, bracketed: &str, text: &str) -> Option<Marked> {
        let mut pieces = bracketed.split(OPENING);
        let mut plain = pieces.next()?.to_owned();
        let mut marked = Marked::new();
        for piece in pieces {
            let (number, rest) = piece.split_once(NUMBERED)?;
            let (core, rest) = rest.split_once(CLOSING)?;
            let number: usize = number.parse().ok()?;
            let (before, _, after) = around_core(self.block_texts.get(number)?);
            let start = plain.strip_suffix(before).unwrap_or(&plain).len();
            let end = plain.len() + core.len() + if rest.starts_with(after) { after.len() } else { 0 };
            let earlier_end = marked.last().map_or(0, |(_, earlier)| earlier.end);
            marked.push((self.blocks[number].0, start.max(earlier_end)..end));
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

impl Observer for Recorder {
    fn begin_pass(&mut self, item: &Dict, written: usize) -> bool {
        let is_visit = item.label.is_some() || item.field("role").and_then(Value::as_str) == Some(ASSISTANT);
        if is_visit {
            self.visits.push(Visit { message: item.label, start: written });
        }
        is_visit
    }

    fn end_pass(&mut self, written: usize) {
        let Visit { message, start } = self.visits.pop().expect("the pass has begun");
        match message {
            _ if start == written => {}
            Some(index) => self.turns[index] = start..written,
            None => self.copied_answers.push(start..written),
        }
    }

    fn generation(&mut self, text: &str, written: usize) -> Option<String> {
        let number = self.blocks.len();
        let message = self.visits.iter().find_map(|visit| visit.message);
        self.blocks.push((message, written..written + text.len()));
        if !self.brackets_blocks {
            return None;
        }
        self.block_texts.push(text.into());
        // Within the whitespace, so that trimming does as it would without them.
        let (before, core, after) = around_core(text);
        (!core.is_empty()).then(|| format!("{before}{OPENING}{number}{NUMBERED}{core}{CLOSING}{after}"))
    }
}
