//! The plain types that every stage shares: a row's record, its warnings, and the reasons why a row can have none.
//! This crate is no public API.

mod fault;
pub mod json;
mod message;
mod record;
mod script;
mod warnings;

pub use fault::{Fault, Rejection, quoted, shell_word};
pub use message::{
    ASSISTANT, Arguments, CALLS_AS_CODE, ContentForm, DEVELOPER, KNOWN_ROLES, Message, REASONING, REASONING_KEYS,
    SYSTEM, TOOL, TOOL_CALLS, USER, function_of, function_tool,
};
pub use record::{Chat, PromptForm, Record};
pub use script::is_unspaced;
pub use warnings::{Warning, Warnings};
