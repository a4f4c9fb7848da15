//! What a user should hear about rows that are written all the same.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Warning {
    Cut,
    SpecialText,
    NoTools,
    NoSystem,
    NoReasoning,
    NoTextBeforeReasoning,
    NoTextBetweenReasoning,
    Tie,
    TwoSystemPrompts,
    LateColumn,
    Templated,
    Unranked,
    EndsInPad,
    TurnsAfterAnswer,
    UnknownToken,
    ScoreCount,
    RankIsNoNumber,
    SecondText,
    LatePair,
    NotTemplated,
    NotAChat,
    FewerValues,
    PromptCounted,
    NoAccuracy,
    PromptLeftOut,
    NoRoles,
    NoPrompt,
    ReasoningNotCompared,
    WeightWritten,
    PaddedTools,
    ScoreIsNoNumber,
    SequenceLeftOut,
    ForeignId,
    NoLabel,
}

const MESSAGES: [(Warning, &str); 34] = [
    (Warning::Cut, "cut to the length limit"),
    (Warning::SpecialText, "the text of a special token is in the data, and became that token"),
    (Warning::NoTools, "the template left out the tools"),
    (Warning::NoSystem, "the template left out the system prompt"),
    (Warning::NoReasoning, "the template left out reasoning"),
    (Warning::NoTextBeforeReasoning, "an answer has text before a `<think>`, and the template left that text out"),
    (
        Warning::NoTextBetweenReasoning,
        "an answer has `</think>` twice, and the template left out the text between them",
    ),
    (Warning::Tie, "a tie was counted as a win for `output_2`"),
    (Warning::TwoSystemPrompts, "the conversation has its own system prompt, so the column's was left out"),
    (Warning::LateColumn, "a row has a value that was not read, in a column that the first rows use or leave empty"),
    (Warning::Templated, "the prompt is in the model's template already, and was not templated again"),
    (Warning::Unranked, "no response has a rank or score, so the first was taken for the best"),
    (
        Warning::EndsInPad,
        "the text ends in the pad token, so `--read-at last` and `non-pad`, which transformers does, differ",
    ),
    (Warning::TurnsAfterAnswer, "turns after the last answer were counted too. `--train-on last` leaves them out"),
    (Warning::UnknownToken, "the tokenizer cannot spell some of the text, which became its unknown token"),
    (Warning::ScoreCount, "the list of scores has more or fewer than one for each response, so it gave no ranks"),
    (Warning::RankIsNoNumber, "one of `ranks` is not a number, so its response has no rank"),
    (
        Warning::SecondText,
        "a response has two texts, such as `answer` and `response`. `convert` shows the one that is read",
    ),
    (Warning::LatePair, "only the first of two responses was packed. `--responses all` packs both"),
    (Warning::NotTemplated, "`prompt` and `completion` are strings, so they were joined without `--chat-template`"),
    (Warning::NotAChat, "the row is not a chat, so it has no place for `--system`"),
    (Warning::FewerValues, "`--by` has fewer values than the row has responses, so only the first ones were compared"),
    (Warning::PromptCounted, "a whole text parts from its prompt's tokens, so each response is counted from there"),
    (Warning::NoAccuracy, "no response has a rank or score, so the row counts in no accuracy of `--group-by`"),
    (Warning::PromptLeftOut, "the responses are whole conversations, so a turn that only the prompt has was left out"),
    (
        Warning::NoRoles,
        "turns were joined without roles. `--chat-template transcript` writes `Human:` and `Assistant:`",
    ),
    (Warning::NoPrompt, "the responses share no prompt, so all that each has counts as its response"),
    (Warning::ReasoningNotCompared, "`similarity` compares the responses' texts, without the reasoning beside them"),
    (Warning::WeightWritten, "a turn has `weight` 0, which TRL ignores. Give it the result of `tokenize` or `pack`"),
    (
        Warning::PaddedTools,
        "a tool has a null parameter, as where a table was saved as JSON. Such nulls stay, in its calls' arguments too",
    ),
    (Warning::ScoreIsNoNumber, "a score is not a number, so its response has no rank"),
    (
        Warning::SequenceLeftOut,
        "a sequence of a packed row was too long, or lost its labels to a cut, and was left out",
    ),
    (Warning::ForeignId, "an id is not in the tokenizer's vocabulary. Are the ids from another `--model`?"),
    (Warning::NoLabel, "the row has no `label`, and TRL's `KTOTrainer` fails on the null that it gets"),
];

/// The warnings of one row.
#[derive(Clone, Copy, Debug, Default)]
pub struct Warnings(u64);

const _: () = assert!(MESSAGES.len() <= u64::BITS as usize);

impl Warnings {
    pub fn add(&mut self, warning: Warning) {
        self.0 |= 1 << warning as u32;
    }

    pub fn has(self, warning: Warning) -> bool {
        self.0 & 1 << warning as u32 != 0
    }

    pub fn messages(self) -> impl Iterator<Item = &'static str> {
        MESSAGES.into_iter().filter(move |(warning, _)| self.has(*warning)).map(|(_, message)| message)
    }
}
