//! Splitting a text into the words that merges stay within.

use std::sync::LazyLock;

use bitcannon::{Span, regexes};
use regex::Regex;
use serde_json::Value;

use super::delimiters::Delimiters;
use super::joins::Joins;
use super::numerals;

/// A long text is split in parts, so that the working memory stays small. Each ends at the first safe place past this.
const PART_BYTES: usize = 8 << 10;

/// `bitcannon` takes these for letters under DeepSeek's pattern.
static UNASSIGNED_KANA: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("[\u{3040}\u{3097}\u{3098}]").expect("it is a sound pattern"));

pub(super) enum Splitter {
    Pattern(Pattern),
    /// Each numeral is a word, and GPT-2's pattern splits what lies between them.
    NumeralsThenGpt2,
    /// Llama 2's and Gemma's tokenizers merge a text whole. That gives the same ids as words that no token spans.
    Gaps(Joins),
    Delimiters(Delimiters),
}

/// The regular expressions that `bitcannon` runs with vector instructions.
#[derive(Clone, Copy)]
pub(super) enum Pattern {
    Gpt2,
    Llama3,
    Qwen2,
    Qwen35,
    O200k,
    Tekken,
    Kimi,
    DeepSeek,
}

/// The working memory of a split.
#[derive(Default)]
pub(super) struct Words {
    classes: Vec<u8>,
    bitmaps: Vec<u64>,
    spans: Vec<Span>,
}

impl Words {
    fn with_room_for(&mut self, text: &str) -> &mut Self {
        self.spans.resize(text.len().max(self.spans.len()), Span::default());
        self
    }
}

impl Splitter {
    pub fn of_step(step: &Value) -> Option<Self> {
        let pattern = Pattern::of_splits(std::slice::from_ref(step));
        pattern.map(Self::Pattern).or_else(|| Delimiters::of(step).map(Self::Delimiters))
    }

    /// Some steps cut only at lines, numbers or punctuation.
    pub fn cuts_between_words(&self) -> bool {
        let Self::Delimiters(delimiters) = self else { return true };
        let mut words = Vec::new();
        delimiters.split("two words", &mut words);
        words.len() > 1
    }

    /// Calls `visit` with each part of the text and its words, until that fails.
    pub fn split(
        &self,
        text: &str,
        words: &mut Words,
        mut visit: impl FnMut(&str, &[Span]) -> Option<()>,
    ) -> Option<()> {
        // A span's ends are 32 bits wide.
        u32::try_from(text.len()).ok()?;
        if matches!(self, Self::Pattern(Pattern::DeepSeek)) && UNASSIGNED_KANA.is_match(text) {
            return None;
        }
        let mut rest = text;
        while !rest.is_empty() {
            let (part, later) = rest.split_at(self.part_length(rest));
            rest = later;
            let count = match self {
                Self::Pattern(pattern) => pattern.split(part, words.with_room_for(part), 0),
                Self::NumeralsThenGpt2 => split_around_numerals(part, words.with_room_for(part)),
                Self::Gaps(joins) => joins.split(part, &mut words.with_room_for(part).spans),
                Self::Delimiters(delimiters) => {
                    delimiters.split(part, &mut words.spans);
                    words.spans.len()
                }
            };
            visit(part, &words.spans[..count])?;
        }
        Some(())
    }

    /// A part ends where a word surely does. Under each [`Pattern`], that is so at a space after a visible ASCII character.
    fn part_length(&self, text: &str) -> usize {
        let bytes = text.as_bytes();
        let mut places = PART_BYTES..bytes.len();
        let end = match self {
            Self::Pattern(_) | Self::NumeralsThenGpt2 => {
                places.find(|&at| bytes[at] == b' ' && bytes[at - 1].is_ascii_graphic())
            }
            Self::Gaps(joins) => places.find(|&at| text.is_char_boundary(at) && joins.has_gap_at(text, at)),
            Self::Delimiters(_) => None,
        };
        end.unwrap_or(bytes.len())
    }

    /// What is still to be split off a word of [`Splitter::split`]. That is done only for a word that is not cached.
    pub fn subwords<'a>(&self, word: &'a str) -> impl Iterator<Item = &'a str> {
        let is_number = matches!(self, Self::NumeralsThenGpt2) && numerals::is_number(word);
        let length = if is_number { 1 } else { word.len() };
        (0..word.len()).step_by(length).map(move |start| &word[start..start + length])
    }
}

fn split_around_numerals(text: &str, words: &mut Words) -> usize {
    let mut count = 0;
    let mut done = 0;
    let mut split_up_to = |end: usize| {
        let found = Pattern::Gpt2.split(&text[done..end], words, count);
        if done > 0 {
            for span in &mut words.spans[count..count + found] {
                *span = Span::new(span.start + done as u32, span.end + done as u32);
            }
        }
        count += found;
        done = end;
    };
    numerals::for_each_restart(text, &mut split_up_to);
    split_up_to(text.len());
    count
}

impl Pattern {
    /// The pattern that some `Split` steps amount to.
    pub fn of_splits(steps: &[Value]) -> Option<Self> {
        let expressions: Vec<String> = steps.iter().map(expression).collect::<Option<_>>()?;
        let qwen_2 = regexes::CL100K.replace("{1,3}", "");
        let known: [(&[&str], Self); _] = [
            (&[regexes::GPT2], Self::Gpt2),
            (&[regexes::CL100K], Self::Llama3),
            (&[&qwen_2], Self::Qwen2),
            (&[regexes::QWEN35], Self::Qwen35),
            (&[regexes::O200K], Self::O200k),
            (&[regexes::TEKKEN], Self::Tekken),
            (&[regexes::KIMI_K2], Self::Kimi),
            (regexes::DEEPSEEK, Self::DeepSeek),
        ];
        let (_, pattern) = known.into_iter().find(|(known, _)| *known == expressions)?;
        let isolates = |step: &Value| step["behavior"] == "Isolated" && step["invert"] == false;
        // Converters from tiktoken remove what does not match. A single pattern leaves nothing of that kind.
        let keeps_matches = |step: &Value| step["behavior"] == "Removed" && step["invert"] == true;
        (steps.iter().all(isolates) || matches!(steps, [step] if keeps_matches(step))).then_some(pattern)
    }

    /// Writes the spans from `first_span` on, and returns their number.
    fn split(self, text: &str, words: &mut Words, first_span: usize) -> usize {
        let text = text.as_bytes();
        let blocks = text.len().div_ceil(64);
        words.classes.resize(text.len().max(words.classes.len()), 0);
        words.bitmaps.resize((4 * blocks).max(words.bitmaps.len()), 0);
        let classes = &mut words.classes[..text.len()];
        bitcannon::classify::classify(text, classes);
        let (starts, rest) = words.bitmaps.split_at_mut(blocks);
        let (flags, later) = rest.split_at_mut(blocks);
        let spans = &mut words.spans[first_span..];
        match self {
            Self::Gpt2 => bitcannon::bitcannon_byte_level(text, classes, starts, flags, spans),
            Self::Llama3 => bitcannon::bitcannon_cl100k(text, classes, starts, flags, spans),
            Self::Qwen2 => bitcannon::bitcannon_qwen(text, classes, starts, flags, spans),
            Self::Qwen35 => bitcannon::bitcannon_qwen35(text, classes, starts, spans),
            Self::O200k => bitcannon::bitcannon_o200k(text, classes, starts, flags, later, spans),
            Self::Tekken => bitcannon::bitcannon_tekken(text, classes, starts, flags, later, spans),
            Self::Kimi => bitcannon::bitcannon_kimi(text, classes, starts, flags, later, spans),
            Self::DeepSeek => bitcannon::bitcannon_deepseek(text, classes, starts, spans),
        }
    }
}

/// DeepSeek's file has line ends where the others have their escapes.
fn expression(step: &Value) -> Option<String> {
    let expression = step["pattern"]["Regex"].as_str()?;
    (step["type"] == "Split").then(|| expression.replace("\r\n", r"\r\n"))
}
