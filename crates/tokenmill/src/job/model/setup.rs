//! What a model job needs, as far as it can be had without the weights.

use std::sync::Arc;

use tokenmill_data::{InputOptions, Layout, Reader};
use tokenmill_model::{Checkpoint, Dtype, ExternalModel, ExternalRequest, Kernel, ModelFacts, Placement};
use tokenmill_text::TextOptions;

use super::read_out::length_limit;
use super::saved_adapter::SavedAdapter;
use crate::input::Input;
use crate::job::encoding::{Encoding, WithoutTemplate};
use crate::options::{EngineChoice, EngineOptions, ModelJob};
use crate::{Context, Error, Result};

pub(super) struct Setup<'a> {
    pub input: Input<'a>,
    pub reader: Reader,
    pub encoding: Encoding<'a>,
    pub options: &'a EngineOptions,
    pub name: &'a str,
    pub model: Model,
    pub facts: ModelFacts,
}

#[derive(Clone)]
pub(super) enum Model {
    Native { checkpoint: Arc<Checkpoint>, placement: Placement },
    External(Arc<Box<dyn ExternalModel>>),
}

/// What a job puts on top of the body, and which rows it takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Needs {
    States,
    StatesOfPairs,
    LmHead,
    RewardHead,
}

impl Needs {
    fn of(job: ModelJob) -> Self {
        match job {
            ModelJob::Similarity => Self::StatesOfPairs,
            ModelJob::Embed => Self::States,
            ModelJob::Score => Self::RewardHead,
            ModelJob::Logprobs => Self::LmHead,
        }
    }
}

impl<'a> Setup<'a> {
    pub fn new(
        input: &'a InputOptions,
        text: &'a TextOptions,
        options: &'a EngineOptions,
        own_needs: Needs,
        context: &'a Context,
    ) -> Result<Self> {
        let needs: Vec<Needs> = options.also.iter().copied().map(Needs::of).chain([own_needs]).collect();
        let mut input = Input::open(input, context)?;
        let reader = input.reader(if needs.contains(&Needs::StatesOfPairs) { &Layout::PAIRS } else { &Layout::ALL })?;
        let name = text.model.as_deref().ok_or_else(|| Error::Usage("`--model` is required".into()))?;
        let adapter = SavedAdapter::find(name, text, options, context)?;
        let (model, mut facts) = match options.engine {
            EngineChoice::Native => {
                let checkpoint =
                    context.checkpoint(name, text.model_revision.as_deref(), options.model_config.as_deref())?;
                let placement = Placement::choose(&checkpoint, options.device, options.dtype, options.weight_memory)?;
                input.notes.extend(placement.note.clone());
                input.notes.extend(checkpoint.note_on_own_code());
                input.notes.extend(checkpoint.note_on_bases_adapter());
                let facts = checkpoint.facts(&placement);
                (Model::Native { checkpoint, placement }, facts)
            }
            EngineChoice::Transformers => {
                let model = context.loaded.external(external_request(name, text, options, &needs, context)?)?;
                let facts = model.facts().map_err(Error::Failed)?;
                (Model::External(model), facts)
            }
        };
        if facts.is_encoder && needs.iter().any(|needs| matches!(needs, Needs::StatesOfPairs | Needs::LmHead)) {
            return Err(Error::Usage(format!(
                "{name} is an encoder, which only `embed` and `score` with its own head can run"
            )));
        }

        let without_template =
            if needs == [Needs::StatesOfPairs] { WithoutTemplate::UsePrompter } else { WithoutTemplate::Refuse };
        let mut encoding = Encoding::load_with(text, without_template, context)?;
        if !facts.is_encoder {
            encoding.require_template(reader.text_layout)?;
        } else if !encoding.has_named_template_for(reader.text_layout) {
            input.notes.extend(encoding.notes_on_encoder_frames(reader.text_layout));
            encoding.remove_template();
        }
        if let Some(adapter) = adapter {
            input.notes.extend(adapter.note_on_weights_beside_it()?);
            if options.model_config.is_none() {
                facts.pad_token = adapter.pad_token(&encoding.tokenizer)?.or(facts.pad_token);
            }
        }
        let lacks_rows = encoding.tokenizer.added.iter().any(|&token| token as usize >= facts.vocabulary);
        if lacks_rows && options.engine == EngineChoice::Transformers {
            return Err(Error::Usage(format!(
                "{name} has no chat template, and no spare embeddings for the tokens that would stand in for one. \
                 Name a template with `--chat-template`"
            )));
        }
        Ok(Self { input, reader, encoding, options, name, model, facts })
    }

    /// `max_length`, where 0 is no limit. A model with learned positions has a limit of its own, and an encoder is not
    /// run past its context.
    pub fn length_limit(&self, max_length: usize) -> usize {
        let of_encoder = self.facts.is_encoder.then_some(self.facts.context);
        [self.facts.hard_limit, of_encoder].into_iter().flatten().fold(length_limit(max_length), usize::min)
    }
}

fn external_request(
    name: &str,
    text: &TextOptions,
    options: &EngineOptions,
    needs: &[Needs],
    context: &Context,
) -> Result<ExternalRequest> {
    if options.model_config.is_some() || options.weight_memory.is_some() {
        return Err(Error::Usage("`--model-config` and `--weight-memory` are not for `--engine transformers`".into()));
    }
    if options.dtype == Dtype::Fp8 {
        return Err(tokenmill_model::Error::NeedsFp8Gpu.into());
    }
    Ok(ExternalRequest {
        model: name.into(),
        revision: text.model_revision.clone(),
        dtype: options.dtype,
        device: options.device,
        cpu_has_bf16: Kernel::available()[0].has_bf16(),
        threads: context.threads.map(usize::from),
        with_lm_head: needs.contains(&Needs::LmHead),
        with_reward_head: needs.contains(&Needs::RewardHead),
    })
}
