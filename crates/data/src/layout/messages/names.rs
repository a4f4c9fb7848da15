//! The names that trainers and vendors use within a message. Letter case, `_` and `-` make no difference.

use tokenmill_record::{ASSISTANT, DEVELOPER, SYSTEM, TOOL, USER};

use crate::layout::values::is_among;

/// The fields of a message that `--column` can map.
pub(in crate::layout) const MESSAGE_FIELDS: [&str; 4] = ["role", "content", USER, ASSISTANT];

pub(super) const ROLE_FIELDS: &[&str] = &["role", "from"];
pub(super) const CONTENT_FIELDS: &[&str] = &["content", "value", "parts", "text", "message", "refusal"];
pub(super) const CALL_FIELDS: &[&str] = &["tool_calls", "function_call"];
/// Ollama's and OpenAI's, beside the content.
pub(super) const MEDIA_FIELDS: &[&str] = &["images", "audio"];

// The fields of an exchange, which is a question and its answer in one object.
pub(super) const QUESTION_FIELDS: &[&str] = &["human", "user", "input", "query", "prompt", "question", "instruction"];
pub(super) const ANSWER_FIELDS: &[&str] = &["assistant", "gpt", "bot", "output", "response", "answer"];
pub(super) const SYSTEM_FIELDS: &[&str] = &["system"];

/// The role of a turn whose content is a tool call in JSON. It becomes part of an assistant's turn.
pub(super) const CALL: &str = "tool_call";

pub(super) const ROLES: &[(&str, &[&str])] = &[
    (USER, &["user", "human", "prompter"]),
    (ASSISTANT, &["assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai"]),
    (SYSTEM, &["system"]),
    (DEVELOPER, &["developer"]),
    (
        TOOL,
        &[
            "tool",
            "tool_response",
            "tool_result",
            "observation",
            "observations",
            "function",
            "function_response",
            "ipython",
        ],
    ),
    (CALL, &["tool_call", "function_call"]),
];

/// Those in LangChain's `[role, content]`. Here letter case counts, since a question may be one such word.
pub(super) const PAIRED_ROLES: &[&str] = &["system", "human", "user", "ai", "assistant"];

/// Flags on a turn or a part, and the value of each that means that it is learned.
pub(super) const FLAGS: &[(bool, &[&str])] = &[
    (true, &["weight", "loss", "train", "training", "loss_mask", "loss_weight", "loss_scale", "step_loss_mask"]),
    (false, &["masked"]),
];
/// Axolotl's flags for stretches of a turn.
pub(super) const PARTIAL_FLAGS: &[&str] = &["train_detail", "training_detail"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PartKind {
    Text,
    Json,
    Reasoning,
    Call,
    Result,
    /// It steers a vendor's cache, and holds nothing.
    CacheHint,
}

/// A part's `type`, or its key where it has none. Any other part is refused by that name.
pub(super) const PARTS: &[(PartKind, &[&str])] = &[
    (PartKind::Text, &["text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text"]),
    (PartKind::Json, &["json"]),
    (PartKind::Reasoning, &["thinking", "reasoning", "reasoning_content"]),
    (PartKind::Call, &["tool_use", "tool_call", "function_call"]),
    (PartKind::Result, &["tool_result", "tool_response", "function_response", "function_call_output"]),
    (PartKind::CacheHint, &["cache_point"]),
];
pub(super) const TEXT_FIELDS: &[&str] = &["text", "value", "content", "refusal"];
pub(super) const REASONING_FIELDS: &[&str] =
    &["thinking", "reasoning", "reasoning_text", "text", "value", "content", "summary"];
pub(super) const RESULT_FIELDS: &[&str] = &["content", "output", "response", "result", "value"];

pub(super) const CALL_ID_FIELDS: &[&str] = &["call_id", "tool_use_id", "tool_call_id", "id"];
pub(super) const ARGUMENT_FIELDS: &[&str] = &["arguments", "input", "args", "parameters", "params"];
pub(super) const JSON_FIELDS: &[&str] = &["json", "value"];

/// Whether a field only names or marks a message, a call or a result, and holds none of its text.
pub(super) fn is_label(field: &str) -> bool {
    const LABELS: &[&str] = &["type", "name", "tool_name", "index", "status", "is_error", "cache_control"];
    is_among(LABELS, field) || is_among(CALL_ID_FIELDS, field)
}
