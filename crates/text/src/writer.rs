//! The three ways in which messages become one text.

use tokenmill_record::{Chat, Fault, Message};

use crate::Template;
use crate::template::{Rendered, TurnFrame};

#[derive(Clone, Copy)]
pub(crate) enum Writer<'a> {
    Template(&'a Template),
    /// The prompt is in the template already.
    TurnFrame(&'a TurnFrame),
    /// The contents, with nothing between them.
    Joined,
}

impl<'a> Writer<'a> {
    pub fn name(self) -> &'a str {
        match self {
            Self::Template(template) => &template.name,
            Self::TurnFrame(_) => "a prompt that is templated already",
            Self::Joined => "`--chat-template none`",
        }
    }

    /// What the user can do about a turn that it leaves out.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::TurnFrame(_) => "Put the earlier turns in the prompt, or leave them out with `--column history=`",
            _ => "Name a template that does with `--chat-template`",
        }
    }

    pub fn may_write_tools(self) -> bool {
        match self {
            Self::Template(template) => template.mentions("tools"),
            Self::TurnFrame(_) => true,
            Self::Joined => false,
        }
    }

    pub fn write(self, messages: &[&Message], chat: &Chat, generation_prompt: bool) -> Result<Rendered, Fault> {
        match self {
            Self::Template(template) => template.render(messages, chat, generation_prompt),
            Self::TurnFrame(frame) => Ok(frame.write(messages, generation_prompt)),
            Self::Joined => {
                let mut rendered = Rendered::default();
                for message in messages {
                    let start = rendered.text.len();
                    rendered.text += &message.content;
                    rendered.turns.push(start..rendered.text.len());
                }
                Ok(rendered)
            }
        }
    }
}
