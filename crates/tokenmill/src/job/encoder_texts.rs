//! What an encoder reads: a document whole, and a prompt and its response as a pair.

use tokenmill_data::Layout;
use tokenmill_model::Sequence;
use tokenmill_record::{Message, REASONING_KEYS, Record, Rejection, TOOL_CALLS, Warning, Warnings};
use tokenmill_text::{Frame, Overflow};

use super::encoding::Encoding;
use crate::{Error, Result};

pub(super) struct EncoderTexts {
    /// Of one text, and of a pair.
    frames: [Frame; 2],
}

impl EncoderTexts {
    pub fn new(encoding: &Encoding) -> Result<Self> {
        let tokenizer = &encoding.tokenizer;
        Ok(Self {
            frames: tokenizer
                .frames()
                .map_err(|fault| Error::Failed(format!("the tokenizer of {}: {fault}", tokenizer.name)))?,
        })
    }

    /// For a job that opens no checkpoint, with the most tokens in a text. A model that is no encoder gives `None`, and
    /// must have what the layout needs.
    pub fn if_framed_by_encoder(encoding: &Encoding, layout: Layout) -> Result<Option<(Self, usize)>> {
        match encoding.encoder_length() {
            Some(length) => Ok(Some((Self::new(encoding)?, length))),
            None => encoding.require_template(layout).map(|()| None),
        }
    }

    /// They have no reads yet.
    pub fn sequences(
        &self,
        encoding: &Encoding,
        record: Record,
        limit: usize,
        overflow: Overflow,
        warnings: &mut Warnings,
    ) -> Result<Vec<Sequence>, Rejection> {
        let inputs = match record {
            Record::Document(text) => vec![vec![text]],
            Record::Completion { prompt, completion } => vec![vec![prompt, completion]],
            Record::Chat(chat) => {
                if !chat.tools.is_empty() {
                    warnings.add(Warning::NoTools);
                }
                chat.conversations().map(|messages| sides(&messages, warnings)).collect::<Result<_, _>>()?
            }
        };
        let sequence = |texts: Vec<String>| {
            encoding.note_special_text(texts.iter().map(String::as_str), warnings);
            let ids = texts.iter().map(|text| encoding.tokenizer.encode(text)).collect::<Result<Vec<_>, _>>()?;
            for (text, ids) in texts.iter().zip(&ids) {
                encoding.note_unknown_token(text, ids, warnings);
            }
            let framed = self.frames[ids.len() - 1].around(&ids, limit, overflow, warnings)?;
            if framed.ids.is_empty() {
                return Err(Rejection::Dropped("a text of no tokens"));
            }
            Ok(Sequence { tokens: framed.ids, token_types: Some(framed.types), reads: Vec::new() })
        };
        inputs.into_iter().map(sequence).collect()
    }
}

/// The last answer is the second text, and all that comes before it the first.
fn sides(messages: &[&Message], warnings: &mut Warnings) -> Result<Vec<String>, Rejection> {
    if messages.iter().any(|message| message.extra.contains_key(TOOL_CALLS)) {
        return Err(Rejection::Dropped("a tool call, which an encoder cannot read"));
    }
    if messages.iter().any(|message| REASONING_KEYS.iter().any(|key| message.extra.contains_key(*key))) {
        warnings.add(Warning::NoReasoning);
    }
    let joined =
        |messages: &[&Message]| Vec::from_iter(messages.iter().map(|message| message.content.as_str())).join("\n\n");
    Ok(match messages {
        [prompt @ .., answer] if answer.is_assistant() && !prompt.is_empty() => {
            vec![joined(prompt), answer.content.clone()]
        }
        _ => vec![joined(messages)],
    })
}
