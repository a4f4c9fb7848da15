//! The tokens that a tokenizer puts around one text or a pair of them, for an encoder.

use serde::Deserialize;
use serde_json::Value;
use tokenizers_exact::{Encoding, PostProcessor, PostProcessorWrapper, Token};
use tokenmill_record::{Fault, Rejection, Warning, Warnings};

use super::Tokenizer;
use super::file::File;
use crate::{OVER_THE_LIMIT, Overflow};

/// Ids, each with its token type.
#[derive(Default)]
pub struct Framed {
    pub ids: Vec<u32>,
    pub types: Vec<u32>,
}

pub struct Frame(Vec<Piece>);

enum Piece {
    Token { id: u32, token_type: u32 },
    Text { index: usize, token_type: u32 },
}

impl Tokenizer {
    /// Those of one text, and of a pair.
    pub fn frames(&self) -> Result<[Frame; 2], Fault> {
        Ok([self.frame(false)?, self.frame(true)?])
    }

    pub(super) fn frame(&self, is_pair: bool) -> Result<Frame, Fault> {
        let processor: Option<PostProcessorWrapper> = serde_json::from_str(&self.post_processor).map_err(Fault::new)?;
        let text = |index: u32| {
            let mut encoding = Encoding::from_tokens(vec![Token::new(u32::MAX - index, "a".into(), (0, 1))], index);
            encoding.set_sequence_id(index as usize);
            encoding
        };
        let second = is_pair.then(|| text(1));
        let framed = match &processor {
            Some(processor) => processor.process(text(0), second, true).map_err(Fault::new)?,
            None => Encoding::merge([text(0)].into_iter().chain(second), false),
        };
        let piece = |(&id, &token_type): (&u32, &u32)| {
            let token_type = if self.settings.gives_token_types { token_type } else { 0 };
            match u32::MAX - id {
                index @ (0 | 1) => Piece::Text { index: index as usize, token_type },
                _ => Piece::Token { id, token_type },
            }
        };
        Ok(Frame(framed.get_ids().iter().zip(framed.get_type_ids()).map(piece).collect()))
    }
}

pub(super) fn can_frame(file: &File) -> bool {
    Option::<PostProcessorWrapper>::deserialize(&file.parts["post_processor"]).is_ok()
}

/// A special token that a template names and does not list. 0.23 would panic on it.
pub(super) fn unlisted_token(processor: &Value) -> Option<&str> {
    let items = |key: &str| processor[key].as_array().into_iter().flatten();
    let mut named = items("single").chain(items("pair")).filter_map(|piece| piece["SpecialToken"]["id"].as_str());
    let own = named.find(|&name| processor["special_tokens"].get(name).is_none());
    own.or_else(|| items("processors").find_map(unlisted_token))
}

impl Frame {
    /// The ids before its one text, and after it.
    pub(super) fn wrapping(&self) -> Option<(Vec<u32>, Vec<u32>)> {
        let id = |piece: &Piece| if let Piece::Token { id, .. } = piece { Some(*id) } else { None };
        let text = self.0.iter().position(|piece| id(piece).is_none())?;
        let ids = |pieces: &[Piece]| pieces.iter().map(id).collect::<Option<_>>();
        ids(&self.0[..text]).zip(ids(&self.0[text + 1..]))
    }

    /// Where the texts are too long, the longer loses tokens first, as in transformers.
    pub fn around(
        &self,
        texts: &[Vec<u32>],
        limit: usize,
        overflow: Overflow,
        warnings: &mut Warnings,
    ) -> Result<Framed, Rejection> {
        let room = limit.saturating_sub(self.0.len() - texts.len());
        let mut kept: Vec<usize> = texts.iter().map(Vec::len).collect();
        if kept.iter().sum::<usize>() > room {
            if room == 0 {
                return Err(Rejection::Dropped("the encoder's special tokens alone fill the length limit"));
            }
            if overflow == Overflow::Drop {
                return Err(Rejection::Dropped(OVER_THE_LIMIT));
            }
            warnings.add(Warning::Cut);
            kept = match kept[..] {
                [first, second] if first > second => vec![room - second.min(room / 2), second.min(room / 2)],
                [first, _] => vec![first.min(room / 2), room - first.min(room / 2)],
                _ => vec![room],
            };
        }
        let mut framed = Framed::default();
        for piece in &self.0 {
            let (ids, token_type) = match piece {
                Piece::Token { id, token_type } => (std::slice::from_ref(id), token_type),
                Piece::Text { index, token_type } => {
                    let text = &texts[*index];
                    let start = if overflow == Overflow::Left { text.len() - kept[*index] } else { 0 };
                    (&text[start..start + kept[*index]], token_type)
                }
            };
            framed.ids.extend(ids);
            framed.types.resize(framed.ids.len(), *token_type);
        }
        Ok(framed)
    }
}
