//! The steps that follow `ByteLevel`, as Falcon's do. They read each byte as the character that the vocabulary writes for
//! it. So `Digits` takes the byte 0xb2 for `²`, and cuts through the character that has it.

use serde_json::Value;

use super::delimiters::Delimiters;
use crate::tokenizer::bytes::{ByteSpelling, byte_characters};

pub(super) struct SpelledSteps {
    steps: Vec<Delimiters>,
    characters: Vec<char>,
    spelling: ByteSpelling,
}

impl SpelledSteps {
    pub fn of(steps: &[Value]) -> Option<Self> {
        let steps = steps.iter().map(Delimiters::of).collect::<Option<_>>()?;
        Some(Self { steps, characters: byte_characters().collect(), spelling: ByteSpelling::new() })
    }

    /// Calls `visit` with each piece of the word, until that fails.
    pub fn split(&self, word: &str, mut visit: impl FnMut(&[u8]) -> Option<()>) -> Option<()> {
        let spelled = String::from_iter(word.bytes().map(|byte| self.characters[usize::from(byte)]));
        // A span's ends are 32 bits wide.
        u32::try_from(spelled.len()).ok()?;
        let mut pieces = vec![spelled.as_str()];
        let mut spans = Vec::new();
        for step in &self.steps {
            for piece in std::mem::take(&mut pieces) {
                step.split(piece, &mut spans);
                pieces.extend(spans.iter().map(|span| &piece[span.range()]));
            }
        }
        let mut bytes = Vec::new();
        pieces.into_iter().try_for_each(|piece| {
            self.spelling.decode(piece, &mut bytes);
            visit(&bytes)
        })
    }
}
