//! What every layout becomes.

use serde_json::{Map, Value};

use crate::{Message, SYSTEM, Warning, Warnings};

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Document(String),
    /// A prompt and a completion that are joined with no template.
    Completion {
        prompt: String,
        completion: String,
    },
    Chat(Chat),
}

/// K conversations that open alike: one for a chat, and two for a pair, chosen first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chat {
    pub prompt: Vec<Message>,
    pub prompt_form: PromptForm,
    /// Whether the row has no prompt, and this one is the words that its two strings open with.
    pub is_prompt_implicit: bool,
    /// What follows the prompt in each conversation. Mostly that is one answer.
    pub responses: Vec<Vec<Message>>,
    /// Each response's rank, where the data gives one. The lowest is the best.
    pub ranks: Vec<Option<f64>>,
    pub tools: Vec<Value>,
    pub template_args: Map<String, Value>,
}

/// What the prompt's last message and the responses were in the row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PromptForm {
    #[default]
    Messages,
    /// Strings, which someone may have put through a chat template.
    String,
    /// Strings that are known to be in the model's template.
    Templated,
}

impl Chat {
    /// The prompt and one of the responses.
    pub fn conversation(&self, index: usize) -> Vec<&Message> {
        self.prompt.iter().chain(&self.responses[index]).collect()
    }

    pub fn conversations(&self) -> impl Iterator<Item = Vec<&Message>> {
        (0..self.responses.len()).map(|index| self.conversation(index))
    }

    /// The prompt's messages, and then those of every response.
    pub fn messages(&self) -> impl Iterator<Item = &Message> {
        self.prompt.iter().chain(self.responses.iter().flatten())
    }

    /// The response with the best rank, or the first of several. `None` where none has a rank.
    pub fn best(&self) -> Option<usize> {
        let ranked = self.ranks.iter().enumerate().filter_map(|(index, rank)| Some((index, (*rank)?)));
        // Adding 0 makes -0 equal to it.
        ranked.min_by(|(_, a), (_, b)| (a + 0.0).total_cmp(&(b + 0.0))).map(|(index, _)| index)
    }

    /// The best response. Where none has a rank it is the first, with a warning if there are others.
    pub fn best_or_first(&self, warnings: &mut Warnings) -> usize {
        let best = self.best();
        if best.is_none() && self.responses.len() > 1 {
            warnings.add(Warning::Unranked);
        }
        best.unwrap_or(0)
    }

    /// Puts a system prompt first, unless the conversations have their own.
    fn default_system(&mut self, system: &str) {
        let has_own = self.conversations().any(|messages| messages.first().is_some_and(|first| first.is_system()));
        if !has_own {
            self.prompt.insert(0, Message::new(SYSTEM, system));
        }
    }
}

impl Record {
    pub fn default_system(&mut self, system: &str, warnings: &mut Warnings) {
        match self {
            Self::Chat(chat) => chat.default_system(system),
            _ => warnings.add(Warning::NotAChat),
        }
    }

    /// K: how many texts the row stands for.
    pub fn responses(&self) -> usize {
        if let Self::Chat(chat) = self { chat.responses.len() } else { 1 }
    }
}
