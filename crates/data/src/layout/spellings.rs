//! The names that trainers, vendors and datasets give their columns, and the layout that each set of them makes.

use serde_json::Value;

use super::messages::looks_like_messages;
use super::values::{as_boolean, is_python_repr, same_name, unpacked};
use super::{Layout, path_root};
use crate::as_number;

/// A part of a row, and the names that it goes by. An earlier name wins, and a name with a dot is a path.
#[derive(Debug)]
pub(super) struct Column {
    /// What `inspect` says that it was taken for.
    pub meaning: &'static str,
    pub names: &'static [&'static str],
    pub holds: Holds,
}

/// What a column must hold for its name to count. A name such as `context` or `label` has many other uses.
#[derive(Clone, Copy, Debug)]
pub(super) enum Holds {
    Anything,
    Text,
    Number,
    Boolean,
    Messages,
    TextOrMessages,
    List,
    Objects,
    Strings,
}

impl Holds {
    pub fn accepts(self, value: &Value) -> bool {
        let text = value.as_str();
        let all_items = |is_wanted: fn(&Value) -> bool| {
            unpacked(value).as_array().is_some_and(|items| !items.is_empty() && items.iter().all(is_wanted))
        };
        match self {
            Self::Anything => true,
            Self::Text => value.is_string(),
            Self::Number => as_number(value).is_some(),
            Self::Boolean => as_boolean(value).is_some(),
            Self::Messages => Self::Objects.accepts(value) || looks_like_messages(&unpacked(value)),
            Self::TextOrMessages => value.is_string() || looks_like_messages(value),
            Self::List => unpacked(value).is_array() || text.is_some_and(is_python_repr),
            // A repr is accepted so that reading it can say what is wrong.
            Self::Objects => all_items(Value::is_object) || text.is_some_and(|text| text.starts_with("[{'")),
            Self::Strings => all_items(Value::is_string) || text.is_some_and(|text| text.starts_with("['")),
        }
    }
}

/// How a row's columns make its record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Shape {
    Document,
    Conversation,
    Completion,
    /// A prompt and its answer.
    Instruction,
    /// Chosen and rejected, with a [`PAIR_PROMPT`] unless they are whole conversations.
    Pair,
    /// A whole conversation, and what would have been a worse end to it.
    ConversationAndRejected,
    /// A prompt, two answers, and a verdict on them.
    Judged(Verdict),
    /// A prompt, and a list of answers that may have ranks or scores.
    Ranked,
    /// A list of chosen answers and a list of rejected ones, with a [`PAIR_PROMPT`].
    ChosenAndRejectedLists,
}

/// How a number says which of two answers is the better. Any other number is a tie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    /// It is the better one's number, where the first answer has this one.
    CountedFrom(f64),
    /// It is negative for the first answer, and positive for the second.
    Sign,
}

/// Which spelling wins where a dataset's columns fit several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Precedence {
    /// It wins over a standard spelling that has one response, which would leave its other response out.
    AddsResponse,
    /// TRL's, Alpaca's and ShareGPT's. Two of these that fit are a clash, unless one has more responses.
    Standard,
    /// It counts only where no standard one fits, and then the earliest wins.
    Fallback,
}

#[derive(Debug)]
pub(super) struct Spelling {
    pub layout: Layout,
    pub shape: Shape,
    pub precedence: Precedence,
    /// The columns that it needs, in the order in which its shape reads them.
    pub columns: &'static [Column],
}

const fn column(meaning: &'static str, names: &'static [&'static str], holds: Holds) -> Column {
    Column { meaning, names, holds }
}

const fn conversation(names: &'static [&'static str], holds: Holds) -> Column {
    column("the conversation", names, holds)
}

const fn prompt(names: &'static [&'static str], holds: Holds) -> Column {
    column("the prompt", names, holds)
}

const fn answer(names: &'static [&'static str], holds: Holds) -> Column {
    column("the answer", names, holds)
}

const fn chosen(names: &'static [&'static str], holds: Holds) -> Column {
    column("the chosen side", names, holds)
}

const fn rejected(names: &'static [&'static str], holds: Holds) -> Column {
    column("the rejected side", names, holds)
}

const fn responses(names: &'static [&'static str], holds: Holds) -> Column {
    column("the responses", names, holds)
}

const fn spelling(layout: Layout, shape: Shape, precedence: Precedence, columns: &'static [Column]) -> Spelling {
    Spelling { layout, shape, precedence, columns }
}

const CONVERSATIONS: &[&str] = &["messages", "conversations", "conversation", "contents"];
pub(super) const PROMPTS: &[&str] = &["instruction", "prompt", "query", "question", "problem", "input", "inputs"];
const PROMPTS_AND_CONTEXT: &[&str] =
    &["instruction", "prompt", "query", "question", "problem", "context", "messages", "input"];
/// A worked `solution` comes before `answer`, which beside it is only the result.
const ANSWERS: &[&str] = &["output", "response", "solution", "completion", "answer", "target", "targets"];
const CHOSEN: &[&str] =
    &["chosen", "chosen_response", "response_chosen", "chosen_messages", "preferred_output", "response_j"];
const REJECTED: &[&str] =
    &["rejected", "rejected_response", "response_rejected", "rejected_messages", "non_preferred_output", "response_k"];

#[rustfmt::skip]
pub(super) const SPELLINGS: &[Spelling] = {
    use {Holds::*, Layout as L, Precedence::*, Shape as S, Verdict::*};
    &[
        spelling(L::Text, S::Document, Standard, &[column("the document", &["text"], Anything)]),
        spelling(L::Chat, S::Conversation, Standard, &[conversation(&["messages", "conversations"], Anything)]),
        spelling(L::Completion, S::Completion, Standard, &[prompt(&["prompt"], Anything), answer(&["completion"], Anything)]),
        spelling(L::Instruction, S::Instruction, Standard, &[prompt(&["instruction"], Anything), answer(&["output"], Anything)]),
        spelling(L::Instruction, S::Instruction, Standard, &[prompt(&["question"], Anything), answer(&["answer"], Anything)]),
        spelling(L::Pair, S::Pair, Standard, &[chosen(&["chosen"], Anything), rejected(&["rejected"], Anything)]),
        spelling(L::AlpacaFarm, S::Judged(CountedFrom(1.0)), Standard, &[
            prompt(&["instruction"], Anything), answer(&["output_1"], Anything), answer(&["output_2"], Anything),
            column("the verdict", &["preference"], Anything),
        ]),
        spelling(L::Ranked, S::Ranked, Standard, &[prompt(&["prompt"], Anything), responses(&["answers", "responses"], Anything)]),
        // RewardBench 2.
        spelling(L::Ranked, S::ChosenAndRejectedLists, Standard, &[chosen(&["chosen"], Strings), rejected(&["rejected"], Strings)]),

        // OpenAI, Together, and Stack Exchange's pairs.
        spelling(L::Pair, S::Pair, AddsResponse, &[chosen(CHOSEN, TextOrMessages), rejected(REJECTED, TextOrMessages)]),
        // ms-swift.
        spelling(L::Pair, S::Pair, AddsResponse, &[chosen(ANSWERS, TextOrMessages), rejected(&["rejected_response"], TextOrMessages)]),
        spelling(L::Pair, S::ConversationAndRejected, AddsResponse, &[
            chosen(CONVERSATIONS, Messages), rejected(&["rejected_response", "rejected_messages"], TextOrMessages),
        ]),

        // HelpSteer 3.
        spelling(L::Pair, S::Judged(Sign), Fallback, &[
            prompt(PROMPTS_AND_CONTEXT, TextOrMessages), answer(&["response1"], Text), answer(&["response2"], Text),
            column("the verdict", &["overall_preference"], Number),
        ]),
        // PKU-SafeRLHF.
        spelling(L::Pair, S::Judged(CountedFrom(0.0)), Fallback, &[
            prompt(PROMPTS, TextOrMessages), answer(&["response_0"], Text), answer(&["response_1"], Text),
            column("the verdict", &["better_response_id"], Number),
        ]),
        // NeMo-RL and UltraFeedback. TRL's `completions` are strings, and are the steps of one answer.
        spelling(L::Ranked, S::Ranked, Fallback, &[prompt(PROMPTS_AND_CONTEXT, TextOrMessages), responses(&["completions"], Objects)]),
        // WildChat, xtuner and Vertex AI.
        spelling(L::Chat, S::Conversation, Fallback, &[conversation(CONVERSATIONS, Messages)]),
        // ms-swift, Orca, Dolly, FLAN, MATH, torchtune and NeMo.
        spelling(L::Instruction, S::Instruction, Fallback, &[prompt(PROMPTS, TextOrMessages), answer(ANSWERS, TextOrMessages)]),
        spelling(L::Instruction, S::Instruction, Fallback, &[prompt(&["human", "user"], Text), answer(&["assistant", "gpt"], Text)]),
        // distilabel.
        spelling(L::Ranked, S::Ranked, Fallback, &[
            prompt(PROMPTS_AND_CONTEXT, TextOrMessages), responses(&["responses", "generations", "answers"], List),
        ]),
    ]
};

// The columns that a row may have, whatever its spelling. `--column NAME=` with the first name waives them all.

pub(super) const PAIR_CONVERSATION: Column = prompt(&["conversations"], Holds::Anything);
pub(super) const PAIR_PROMPT: Column = prompt(
    &["prompt", "query", "instruction", "question", "problem", "input.messages", "messages", "context", "input"],
    Holds::Anything,
);
pub(super) const INPUT: Column = column("the prompt's second line", &["input", "context"], Holds::Text);
pub(super) const HISTORY: Column = column("earlier turns", &["history", "chat_history"], Holds::List);
pub(super) const SYSTEM: Column = column(
    "the system prompt",
    &["system", "system_prompt", "system_message", "system_instruction", "systemInstruction"],
    Holds::Anything,
);
pub(super) const TOOLS: Column = column("the tools", &["tools", "input.tools", "toolConfig.tools"], Holds::Anything);
pub(super) const FUNCTIONS: Column = column("the tools", &["functions"], Holds::Objects);
pub(super) const TEMPLATE_ARGUMENTS: Column =
    column("the template's arguments", &["chat_template_kwargs"], Holds::Anything);
pub(super) const RANKS: Column = column("the responses' ranks", &["ranks"], Holds::Anything);
pub(super) const SCORES: Column = column("the responses' scores", &["scores", "ratings", "rewards"], Holds::List);
pub(super) const LABEL: Column = column("whether the answer is good", &["label", "kto_tag"], Holds::Boolean);

/// Those whose names have other uses, so that the first rows settle whether they are ours.
pub(super) const AMBIGUOUS: [&Column; 5] = [&INPUT, &HISTORY, &FUNCTIONS, &SCORES, &LABEL];
const OPTIONAL: [&Column; 10] =
    [&PAIR_PROMPT, &INPUT, &HISTORY, &SYSTEM, &TOOLS, &FUNCTIONS, &TEMPLATE_ARGUMENTS, &RANKS, &SCORES, &LABEL];

/// Columns of files, and the tag that stands for one of them in a message.
const MEDIA: [(&str, &str); 6] = [
    ("images", "<image>"),
    ("image", "<image>"),
    ("videos", "<video>"),
    ("video", "<video>"),
    ("audios", "<audio>"),
    ("audio", "<audio>"),
];

pub(super) fn media_tag(column: &str) -> Option<&'static str> {
    MEDIA.iter().find(|(name, _)| same_name(name, column)).map(|&(_, tag)| tag)
}

fn names_in(spellings: impl Iterator<Item = &'static Spelling>) -> impl Iterator<Item = &'static str> {
    spellings.flat_map(|spelling| spelling.columns).chain(OPTIONAL).flat_map(|column| column.names).copied()
}

pub fn is_layout_column(name: &str) -> bool {
    names_in(SPELLINGS.iter()).any(|known| known.eq_ignore_ascii_case(name))
}

/// Whether a layout may read the column, or a path within it.
pub(crate) fn is_within_layouts(column: &str) -> bool {
    names_in(SPELLINGS.iter()).any(|known| path_root(known).eq_ignore_ascii_case(column))
}

/// The names of a list of scores, in the order in which the ranked layout looks for them.
pub const SCORE_COLUMNS: &[&str] = SCORES.names;

/// The columns that add to a prompt, such as the system prompt, as `--column` names them. A column is listed if it is
/// present under any of its names.
pub fn columns_beside_prompt(is_present: impl Fn(&str) -> bool) -> impl Iterator<Item = &'static str> {
    let columns = [&SYSTEM, &HISTORY, &TOOLS, &FUNCTIONS, &TEMPLATE_ARGUMENTS].into_iter();
    columns.filter(move |column| column.names.iter().any(|name| is_present(name))).map(|column| column.names[0])
}

/// One name for each column that `--column` can map, for a message that lists them.
pub(super) fn standard_names() -> impl Iterator<Item = &'static str> {
    let standard = SPELLINGS.iter().filter(|spelling| spelling.precedence == Precedence::Standard);
    standard.flat_map(|spelling| spelling.columns).chain(OPTIONAL).map(|column| column.names[0])
}

/// Whether a template writes the column's values as they stand.
pub(crate) fn is_rendered_column(name: &str) -> bool {
    let mut names = [&TOOLS, &FUNCTIONS, &TEMPLATE_ARGUMENTS].into_iter().flat_map(|column| column.names);
    names.any(|known| known.eq_ignore_ascii_case(name))
}

/// Whether the column is mostly free text, which stays text even where it is JSON.
pub(crate) fn is_text_column(name: &str) -> bool {
    let columns = ["text", "instruction", "input", "output_1", "output_2", "question", "system"];
    let answers = ANSWERS.iter().filter(|&&name| name != "completion");
    columns.iter().chain(answers).any(|column| column.eq_ignore_ascii_case(name))
}
