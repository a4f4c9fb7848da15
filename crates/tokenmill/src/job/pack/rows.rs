//! The texts to pack, from rows of text or rows of ids.

use tokenmill_data::{Fields, Layout, Reader};
use tokenmill_record::{Record, Rejection, Warnings};
use tokenmill_text::{Tokens, TrainOn};

use super::Pack;
use super::tokenized::Tokenized;
use crate::input::Input;
use crate::job::encoding::Encoding;
use crate::options::Responses;
use crate::{Context, Result};

pub(super) enum Rows {
    Text { reader: Box<Reader>, train_on: TrainOn, takes_best_response: bool },
    Tokenized(Tokenized),
}

/// One row's.
pub(super) struct Texts {
    pub sequences: Vec<Tokens>,
    /// For each sequence. Only a document may be split under best fit.
    pub are_documents: Vec<bool>,
    pub were_packed: bool,
}

impl Rows {
    pub fn open<'a>(job: &'a Pack, input: &mut Input, context: &Context) -> Result<(Self, Encoding<'a>)> {
        let train_on = job.labels.train_on;
        if Tokenized::fits(input) {
            let encoding = Encoding::load(&job.text, context)?;
            let tokenized = Tokenized::open(input, &encoding, train_on, job.responses)?;
            return Ok((Self::Tokenized(tokenized), encoding));
        }
        let reader = input.reader(&Layout::ALL)?;
        let encoding = Encoding::load(&job.text, context)?;
        encoding.require_template(reader.text_layout)?;
        let takes_best_response = reader.layout.has_responses() && job.responses == Responses::Best;
        Ok((Self::Text { reader: reader.into(), train_on, takes_best_response }, encoding))
    }

    pub fn layout(&self) -> Option<Layout> {
        match self {
            Self::Text { reader, .. } => Some(reader.layout),
            Self::Tokenized(tokenized) => tokenized.layout,
        }
    }

    pub fn leave_out_responses(&self) -> bool {
        match self {
            Self::Text { takes_best_response, .. } => *takes_best_response,
            Self::Tokenized(tokenized) => tokenized.takes_first_response,
        }
    }

    pub fn texts(&self, fields: Fields, encoding: &Encoding, warnings: &mut Warnings) -> Result<Texts, Rejection> {
        match self {
            Self::Text { reader, train_on, takes_best_response } => {
                let mut record = encoding.record_to_learn(reader, fields, warnings)?;
                if *takes_best_response {
                    keep_best_response(&mut record, warnings);
                }
                let is_document = matches!(record, Record::Document(_));
                let sequences = encoding.tokens(record, *train_on, warnings)?;
                Ok(Texts { are_documents: vec![is_document; sequences.len()], sequences, were_packed: false })
            }
            Self::Tokenized(tokenized) => tokenized.texts(&fields, &encoding.tokenizer, warnings),
        }
    }
}

fn keep_best_response(record: &mut Record, warnings: &mut Warnings) {
    let Record::Chat(chat) = record else { return };
    let best = chat.responses.swap_remove(chat.best_or_first(warnings));
    chat.responses = vec![best];
    chat.ranks.clear();
}
