//! A record as a row in TRL's layouts.

use serde_json::{Value, json};
use tokenmill_data::{Fields, Layout, identity};
use tokenmill_record::{ASSISTANT, Chat, Message, PromptForm, Record, Rejection, Warning, Warnings};

use crate::input::TEMPLATE_ARGUMENTS;

pub(super) fn trl_fields(record: Record, layout: Layout) -> Fields {
    let columns = match record {
        Record::Document(text) => vec![("text", text.into())],
        Record::Completion { prompt, completion } => vec![("prompt", prompt.into()), ("completion", completion.into())],
        Record::Chat(chat) => chat_columns(chat, layout),
    };
    columns.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

/// For a row of [`trl_fields`], in the columns that TRL's `SFTTrainer` learns.
pub(super) fn warn_of_weights(fields: &Fields, warnings: &mut Warnings) {
    let lists = ["messages", "completion"].into_iter().filter_map(|column| fields.get(column)?.as_array());
    if lists.flatten().any(|message| message["role"] == ASSISTANT && message["weight"] == 0) {
        warnings.add(Warning::WeightWritten);
    }
}

/// It is equal for rows that are copies: those whose conversations are, whatever their ranks.
pub(super) fn conversations_hash(mut record: Record, layout: Layout) -> [u64; 2] {
    if let Record::Chat(chat) = &mut record {
        chat.ranks.clear();
    }
    identity(&trl_fields(record, layout))
}

/// One of a chat's conversations, as a row to fine-tune on.
pub(super) fn best_as_messages(chat: Chat, best: usize) -> Result<Fields, Rejection> {
    Ok(trl_fields(Record::Chat(one_conversation(chat, best)?), Layout::Chat))
}

pub(super) fn one_conversation(mut chat: Chat, response: usize) -> Result<Chat, Rejection> {
    if looks_templated(&chat) {
        return Err(Rejection::Dropped("it is in a chat template already, so it cannot become messages"));
    }
    Ok(Chat { responses: vec![chat.responses.swap_remove(response)], ranks: Vec::new(), ..chat })
}

fn chat_columns(mut chat: Chat, layout: Layout) -> Vec<(&'static str, Value)> {
    let list = |messages: &[Message]| Value::from_iter(messages.iter().map(Message::to_json));
    let mut columns = Vec::new();
    let text = |messages: &[Message]| Value::from(messages[messages.len() - 1].content.as_str());
    let is_templated = looks_templated(&chat);
    if is_templated && chat.prompt[0].is_system() {
        columns.push(("system", chat.prompt[0].content.as_str().into()));
    }
    match layout {
        // As messages, they would be templated again.
        Layout::Pair | Layout::AlpacaFarm if is_templated => {
            columns.push(("prompt", text(&chat.prompt)));
            columns.push(("chosen", text(&chat.responses[0])));
            columns.push(("rejected", text(&chat.responses[1])));
        }
        Layout::Instruction if is_templated => {
            columns.push(("prompt", text(&chat.prompt)));
            columns.push(("completion", text(&chat.responses[0])));
        }
        Layout::Ranked if is_templated => {
            columns.push(("prompt", text(&chat.prompt)));
            columns.push(("responses", chat.responses.iter().map(|response| text(response)).collect()));
        }
        Layout::Pair | Layout::AlpacaFarm => {
            columns.push(("prompt", list(&chat.prompt)));
            columns.push(("chosen", list(&chat.responses[0])));
            columns.push(("rejected", list(&chat.responses[1])));
        }
        Layout::Ranked => {
            columns.push(("prompt", list(&chat.prompt)));
            columns.push(("responses", chat.responses.iter().map(|response| list(response)).collect()));
        }
        Layout::Completion => {
            // This layout learns nothing of its prompt, and needs no weights to say so.
            for message in &mut chat.prompt {
                message.learned = true;
            }
            columns.push(("prompt", list(&chat.prompt)));
            columns.push(("completion", list(&chat.responses[0])));
        }
        _ => columns.push(("messages", chat.conversations().flatten().map(Message::to_json).collect())),
    }
    if layout == Layout::Ranked && chat.ranks.iter().any(Option::is_some) {
        columns.push(("ranks", json!(chat.ranks)));
    }
    if !chat.tools.is_empty() {
        columns.push(("tools", chat.tools.into()));
    }
    if !chat.template_args.is_empty() {
        columns.push((TEMPLATE_ARGUMENTS, chat.template_args.into()));
    }
    columns
}

/// With no model to ask, a string is taken to be templated where it opens with a template's tag and has another.
fn looks_templated(chat: &Chat) -> bool {
    const TAGS: [&str; 7] = ["<|", "<｜", "<s>", "<bos>", "<start_of_turn>", "[INST]", "[/INST]"];
    let content = match &chat.prompt[..] {
        [question] => &question.content,
        [system, question] if system.is_system() => &question.content,
        _ => return false,
    };
    let opens_with_tag = TAGS.iter().any(|tag| content.trim_start().starts_with(tag));
    let count_tags = || TAGS.iter().map(|tag| content.matches(tag).take(2).count()).sum::<usize>();
    chat.prompt_form == PromptForm::String && opens_with_tag && count_tags() > 1
}
