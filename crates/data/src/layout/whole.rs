//! Telling responses that are whole conversations from those that go on after their prompt.

use std::collections::HashSet;

use tokenmill_record::{Chat, Message, USER, Warning, Warnings};

use super::transcript;
use super::turns::Turns;

/// The turns that whole conversations share are their prompt.
pub(super) fn of_conversations(mut conversations: Vec<Vec<Message>>) -> Chat {
    let first = &conversations[0];
    let shared_with =
        |other: &Vec<Message>| first.iter().zip(other).take_while(|(a, b)| a == b).count().min(other.len() - 1);
    let shared = conversations.iter().map(shared_with).min().unwrap_or(0);
    let responses = conversations.iter_mut().map(|messages| messages.split_off(shared)).collect();
    Chat { prompt: conversations.swap_remove(0), responses, ..Chat::default() }
}

/// Responses that open with the assistant can be whole only if they share a user's turn.
pub(super) fn after_greeting(responses: &[Turns]) -> Option<Chat> {
    let conversation = |response: &Turns| Some(response.messages().filter(|own| has_question(own))?.to_vec());
    let chat = of_conversations(responses.iter().map(conversation).collect::<Option<_>>()?);
    has_question(&chat.prompt).then_some(chat)
}

/// Whether a response has the prompt within it. A string may be any of its questions.
pub(super) fn repeats<'a>(response: impl IntoIterator<Item = &'a Message>, prompt: &Turns) -> bool {
    let response = dialogue(response);
    match prompt {
        Turns::Text(text) => response.contains(&(USER, text.trim())),
        Turns::Messages(messages) => {
            let prompt = dialogue(messages);
            !prompt.is_empty() && response.starts_with(&prompt)
        }
    }
}

/// Whether the responses go on after the prompt, as in TRL, even if some open with a user's turn.
pub(super) fn go_on_after(prompt: &Turns, responses: &[Turns]) -> bool {
    let Some(last) = prompt.messages().and_then(<[_]>::last) else { return false };
    let Some(responses) = responses.iter().map(Turns::messages).collect::<Option<Vec<_>>>() else {
        return false;
    };
    let starts_afresh = responses.iter().any(|response| response[0].is_system() || repeats(*response, prompt));
    // The prompt's question may only be worded otherwise.
    let all_ask_again = last.role == USER && responses.iter().all(|response| response[0].role == USER);
    !starts_afresh && !all_ask_again
}

/// Whole conversations win over a prompt, and the user hears of what only that has.
pub(super) fn in_place_of(prompt: &Turns, chat: Chat, warnings: &mut Warnings) -> Chat {
    let is_complete = match prompt {
        Turns::Text(text) if transcript::is_transcript_prompt(text) => has_all(&chat, &transcript::turns(text)),
        Turns::Text(text) => repeats(chat.conversation(0), prompt) || has_the_words(&chat, text),
        Turns::Messages(messages) => has_all(&chat, messages),
    };
    if !is_complete {
        warnings.add(Warning::PromptLeftOut);
    }
    chat
}

fn has_all(chat: &Chat, messages: &[Message]) -> bool {
    let contents: HashSet<&str> = chat.messages().map(|message| message.content.trim()).chain([""]).collect();
    messages.iter().all(|message| contents.contains(message.content.trim()))
}

/// A conversation may join an instruction and its input otherwise, or add to them.
fn has_the_words(chat: &Chat, text: &str) -> bool {
    fn words(text: &str) -> impl Iterator<Item = &str> {
        text.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty())
    }
    let own: HashSet<&str> = chat.conversation(0).into_iter().flat_map(|message| words(&message.content)).collect();
    words(text).all(|word| own.contains(word))
}

/// A lone answer, less the prompt where it opens with that. A system prompt that only the answer has moves to the prompt.
pub(super) fn without_prompt(mut answer: Turns, prompt: &mut Turns) -> Turns {
    let Turns::Messages(messages) = &mut answer else { return answer };
    if !has_question(messages) {
        return answer;
    }
    let mut asked = prompt.clone().into_messages(USER);
    let repeated = match (asked.first().is_some_and(Message::is_system), messages[0].is_system()) {
        (true, false) => &asked[1..],
        (false, true) => {
            asked.insert(0, messages[0].clone());
            &asked
        }
        _ => &asked,
    };
    let is_repeated = messages.iter().zip(repeated).all(|(own, asked)| said(own) == said(asked));
    if has_question(repeated) && messages.len() > repeated.len() && is_repeated {
        messages.drain(..repeated.len());
        *prompt = Turns::Messages(asked);
    }
    answer
}

/// Whether two conversations open with the same question.
pub(super) fn ask_the_same(ours: &[Message], theirs: &[Message]) -> bool {
    dialogue(ours).first().is_some_and(|question| dialogue(theirs).first() == Some(question))
}

/// What is said from the first question on. Copies of a prompt often differ in its system prompt, flags or spaces.
fn dialogue<'a>(messages: impl IntoIterator<Item = &'a Message>) -> Vec<(&'a str, &'a str)> {
    let from_question = messages.into_iter().skip_while(|message| message.role != USER);
    from_question.filter(|message| !message.is_system()).map(said).collect()
}

fn has_question(messages: &[Message]) -> bool {
    messages.iter().any(|message| message.role == USER)
}

fn said(message: &Message) -> (&str, &str) {
    (&message.role, message.content.trim())
}
