//! Texts that are read at one token that stands for all of them, and at the token that follows the prompt.

use tokenmill_model::Sequence;
use tokenmill_record::{Chat, Message, Record, Rejection, Warnings};
use tokenmill_text::{Offsets, Overflow, Text, TrainOn};

use super::setup::Setup;
use crate::job::encoder_texts::EncoderTexts;
use crate::job::encoding::Encoding;

pub(super) struct WholeTexts {
    limit: usize,
    pub overflow: Overflow,
    /// Whether it finds the gating token: the first that the template writes after the last user message.
    pub finds_gating_token: bool,
    is_encoder: bool,
    /// An encoder has them, unless its rows go through a template.
    frames: Option<EncoderTexts>,
}

pub(super) struct WholeText {
    /// It has no reads yet.
    pub sequence: Sequence,
    /// The position of the token that stands for the text: the last, or an encoder's first.
    pub summary: usize,
    pub gate: Option<usize>,
}

impl WholeTexts {
    /// `usual_overflow` is the job's own default. The texts that an encoder frames are cut on the right.
    pub fn new(
        setup: &mut Setup,
        max_length: usize,
        overflow: Option<Overflow>,
        usual_overflow: Overflow,
    ) -> crate::Result<Self> {
        let is_encoder = setup.facts.is_encoder;
        let has_frames = is_encoder && setup.encoding.template.is_none();
        let texts = Self {
            limit: setup.length_limit(max_length),
            overflow: overflow.unwrap_or(if has_frames { Overflow::Right } else { usual_overflow }),
            finds_gating_token: false,
            is_encoder,
            frames: has_frames.then(|| EncoderTexts::new(&setup.encoding)).transpose()?,
        };
        if has_frames {
            setup.input.notes.extend(texts.notes_on_cutting(&setup.encoding));
        }
        Ok(texts)
    }

    /// Where an encoder's tokenizer would cut a long text otherwise, as it may have done in training.
    fn notes_on_cutting(&self, encoding: &Encoding) -> Vec<String> {
        let mut notes = Vec::new();
        let settings = &encoding.tokenizer.settings;
        if let Some(length) = settings.model_max_length.filter(|&length| length < self.limit as u64) {
            notes.push(format!(
                "the tokenizer cuts texts at {length} tokens. To do the same, pass `--max-length {length}`"
            ));
        }
        if settings.cuts_left && self.overflow == Overflow::Right {
            notes.push("the tokenizer cuts a long text on the left. To do the same, pass `--overflow left`".into());
        }
        notes
    }

    /// Each conversation with the generation prompt after it, which is what a judge continues.
    pub fn prompts(
        &self,
        encoding: &Encoding,
        record: Record,
        warnings: &mut Warnings,
    ) -> Result<Vec<WholeText>, Rejection> {
        let is_chat = matches!(record, Record::Chat(_));
        let texts = match record {
            Record::Chat(chat) => {
                let mut whole = Chat { responses: Vec::new(), ..chat.clone() };
                let prompt = |messages: Vec<&Message>| {
                    whole.prompt = messages.into_iter().cloned().collect();
                    encoding.prompt(&whole, warnings)
                };
                chat.conversations().map(prompt).collect::<Result<_, _>>()?
            }
            plain => encoding.texts(plain, TrainOn::All, warnings)?,
        };
        let whole_text = |text: Text| {
            let mut tokens = encoding.encode(&Text { ends_with_eos: false, ..text }, warnings)?;
            if is_chat && self.overflow == Overflow::Right && tokens.ids.len() > self.limit {
                return Err(Rejection::Dropped("the generation prompt is cut off"));
            }
            tokens.fit(self.limit, self.overflow, encoding.tokenizer.bos, warnings)?;
            WholeText::read_at_its_end(tokens.ids, None)
        };
        texts.into_iter().map(whole_text).collect()
    }

    pub fn texts(
        &self,
        encoding: &Encoding,
        record: Record,
        warnings: &mut Warnings,
    ) -> Result<Vec<WholeText>, Rejection> {
        if let Some(frames) = &self.frames {
            let sequences = frames.sequences(encoding, record, self.limit, self.overflow, warnings)?;
            return Ok(sequences.into_iter().map(WholeText::read_at_its_start).collect());
        }
        let gated_record = self.finds_gating_token.then(|| record.clone());
        let mut texts = Vec::new();
        for (index, text) in encoding.texts(record, TrainOn::All, warnings)?.iter().enumerate() {
            let mut gate = None;
            let mut tokens = match &gated_record {
                None => encoding.encode(text, warnings)?,
                Some(record) => {
                    let (tokens, offsets) = encoding.encode_with_offsets(text, warnings)?;
                    gate = Some(gating_position(encoding, record, index, &offsets)?);
                    tokens
                }
            };
            let removed = tokens.fit(self.limit, self.overflow, encoding.tokenizer.bos, warnings)?;
            let gate = match gate {
                Some(gate) if removed.contains(&gate) => return Err(Rejection::Dropped("the gating token is cut off")),
                Some(gate) if gate >= removed.end => Some(gate - removed.len()),
                unmoved => unmoved,
            };
            let text = WholeText::read_at_its_end(tokens.ids, gate)?;
            texts.push(if self.is_encoder { text.for_encoder() } else { text });
        }
        Ok(texts)
    }
}

impl WholeText {
    fn read_at_its_start(sequence: Sequence) -> Self {
        Self { sequence, summary: 0, gate: None }
    }

    /// A templated conversation is one sentence, of the first token type.
    fn for_encoder(self) -> Self {
        let token_types = Some(vec![0; self.sequence.tokens.len()]);
        Self::read_at_its_start(Sequence { token_types, ..self.sequence })
    }

    fn read_at_its_end(tokens: Vec<u32>, gate: Option<usize>) -> Result<Self, Rejection> {
        let summary = tokens.len().checked_sub(1).ok_or(Rejection::Dropped("a text of no tokens"))?;
        Ok(Self { sequence: Sequence::new(tokens, Vec::new()), summary, gate })
    }
}

/// In the record's text `index`, whose tokens have these offsets.
fn gating_position(encoding: &Encoding, record: &Record, index: usize, offsets: &Offsets) -> Result<usize, Rejection> {
    match record {
        Record::Chat(chat) => encoding.gating_position(&chat.conversation(index), chat, offsets),
        Record::Completion { prompt, .. } => {
            Ok(offsets.partition_point(|token| token.start < prompt.len()).saturating_sub(1))
        }
        Record::Document(_) => Err(Rejection::Dropped("no user message")),
    }
}
