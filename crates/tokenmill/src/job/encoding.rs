//! The tokenizer and template that a job's options name.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chrono::NaiveDateTime;
use tokenmill_data::{Fields, Layout, Reader};
use tokenmill_hub::Repo;
use tokenmill_record::{Record, Rejection, Warnings};
use tokenmill_text::{Bos, Encoder, PROMPTER_TOKENS, Template, TextOptions, Tokens, TrainOn};

use crate::output::{Output, Plan};
use crate::{Context, Error, Result};

/// Why a row is not trained on.
pub(crate) const FALSE_LABEL: &str = "its label is false";
pub(crate) const NOTHING_TO_LEARN: &str = "nothing to learn";

pub(crate) struct Encoding<'a> {
    encoder: Encoder,
    options: &'a TextOptions,
    pub repo: Arc<Repo>,
}

impl Deref for Encoding<'_> {
    type Target = Encoder;

    fn deref(&self) -> &Encoder {
        &self.encoder
    }
}

/// What becomes of chats if the model has no template and the options name none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WithoutTemplate {
    Refuse,
    /// They get [`Template::prompter`].
    UsePrompter,
}

impl<'a> Encoding<'a> {
    pub fn load(options: &'a TextOptions, context: &Context) -> Result<Self> {
        Self::load_with(options, WithoutTemplate::Refuse, context)
    }

    pub fn load_with(options: &'a TextOptions, without_template: WithoutTemplate, context: &Context) -> Result<Self> {
        let repo = match (&options.tokenizer, &options.model) {
            (Some(tokenizer), _) => context.tokenizer_repo(tokenizer)?,
            (None, Some(model)) => context.repo_of_models_tokenizer(model, options.model_revision.as_deref())?,
            (None, None) => return Err(Error::Usage("`--model` or `--tokenizer` is required".into())),
        };
        let needs_prompter = without_template == WithoutTemplate::UsePrompter
            && options.chat_template.is_none()
            && tokenmill_text::Settings::load(&repo)?.templates.is_empty();
        let added_tokens = if needs_prompter { &PROMPTER_TOKENS[..] } else { &[] };
        let tokenizer = context.loaded.tokenizer(&repo, added_tokens)?;
        let template = if needs_prompter {
            Some(Template::prompter(&tokenizer, options)?)
        } else {
            Template::choose(&tokenizer, options)?
        };
        Ok(Self { encoder: Encoder::new(tokenizer, template, options), options, repo })
    }

    /// Fails at once where every row of the layout would.
    pub fn require_template(&self, layout: Layout) -> Result<()> {
        if needs_template(layout) && self.lacks_template() { Err(self.missing_template().into()) } else { Ok(()) }
    }

    pub fn notes_on_template(&self, layout: Layout) -> Vec<String> {
        let TextOptions { chat_template, template_arg, no_eos, .. } = self.options;
        if layout == Layout::Text {
            let is_unused = chat_template.as_ref().is_some_and(|name| name != "none") || !template_arg.is_empty();
            return Vec::from_iter(is_unused.then(|| "documents are not templated, so no template was used".into()));
        }
        let is_read = |name: &str| self.template.as_ref().is_some_and(|template| template.has_name(name));
        let unread = template_arg.iter().filter(|(name, _)| !is_read(name));
        let of_arguments =
            unread.map(|(name, _)| format!("the template has no variable `{name}`, so it had no effect"));
        let of_template = if needs_template(layout) { self.note_on_foreign_template() } else { None };
        let mut notes = Vec::from_iter(of_template.into_iter().chain(of_arguments));
        for (name, _) in
            template_arg.iter().filter(|(name, _)| ["messages", "add_generation_prompt"].contains(&&**name))
        {
            notes.push(format!("the job sets `{name}` itself, so that argument had no effect"));
        }
        if *no_eos && needs_template(layout) && self.template.as_ref().is_some_and(|template| !template.is_open_ended) {
            notes.push("`--no-eos` had no effect, since only the template says how a chat ends".into());
        }
        notes
    }

    /// An encoder's rows go through a template only if the options name one.
    pub fn has_named_template_for(&self, layout: Layout) -> bool {
        needs_template(layout) && self.template.is_some() && self.options.chat_template.is_some()
    }

    /// For an encoder whose rows go through no template.
    pub fn notes_on_encoder_frames(&self, layout: Layout) -> Vec<String> {
        let mut notes = Vec::new();
        if self.options.chat_template.is_some() || self.options.bos != Bos::Auto || self.options.no_eos {
            notes.push("an encoder frames its own texts, so `--chat-template`, `--bos` and `--no-eos` had no effect");
        }
        if needs_template(layout) && self.template.is_some() {
            notes.push(
                "the encoder read sentence pairs, and not its tokenizer's chat template. \
                 If it was trained with that, pass `--chat-template default`",
            );
        }
        notes.into_iter().map(String::from).collect()
    }

    /// For a job that will not use it. Its result then names none, and is not joined to one that has used it.
    pub fn remove_template(&mut self) {
        self.encoder.template = None;
    }

    /// The most tokens in a text, if the tokenizer is an encoder's and the options ask for no other framing.
    pub fn encoder_length(&self) -> Option<usize> {
        let has_own_framing = self.lacks_template() && !self.options.no_eos && self.options.bos == Bos::Auto;
        if has_own_framing { tokenmill_model::encoder_length(&self.repo) } else { None }
    }

    pub fn describe(&self, plan: &mut Plan) {
        let template = self.template.as_ref();
        plan.settings.text = Some(self.options.into());
        plan.settings.tokenizer = Some(self.tokenizer.fingerprint());
        plan.settings.chat_template = template.map(Template::fingerprint);
        plan.model.tokenizer = Some(self.repo.name().into());
        plan.model.tokenizer_revision = self.repo.commit().map(String::from);
        if self.options.model.as_deref() == Some(self.repo.name()) {
            plan.model_commit = plan.model.tokenizer_revision.clone();
        }
        plan.model.chat_template = template.map(|template| template.name.clone());
        plan.model.writes_date = Some(template.is_some_and(|template| template.mentions("strftime_now")));
        plan.notes.extend(plan.text_layout.into_iter().flat_map(|layout| self.notes_on_template(layout)));
        plan.notes.extend(self.note_on_missing_bos());
        let is_folder = self.options.model.as_ref().is_some_and(|model| Path::new(model).is_dir());
        if is_folder && self.options.model_revision.is_some() {
            plan.notes.push("`--model-revision` had no effect, since the model is a folder".into());
        }
        plan.reads.extend(self.options.chat_template.as_ref().map(PathBuf::from));
    }

    /// Gives the template the date of the job's first run.
    pub fn use_start_date(&mut self, output: &Output) {
        self.set_time(output.started());
    }

    pub fn set_time(&mut self, started: NaiveDateTime) {
        self.encoder.set_time(started);
    }

    pub fn record(&self, reader: &Reader, fields: Fields, warnings: &mut Warnings) -> Result<Record, Rejection> {
        Ok(self.complete(reader.read(fields, warnings)?, warnings))
    }

    /// The record of a row that is to be trained on.
    pub fn record_to_learn(
        &self,
        reader: &Reader,
        fields: Fields,
        warnings: &mut Warnings,
    ) -> Result<Record, Rejection> {
        let labelled = reader.read_labelled(fields, warnings)?;
        require_good_label(labelled.label)?;
        Ok(self.complete(labelled.record, warnings))
    }

    /// The record's K texts, as tokens with their labels.
    pub fn tokens(&self, record: Record, train_on: TrainOn, warnings: &mut Warnings) -> Result<Vec<Tokens>, Rejection> {
        self.texts(record, train_on, warnings)?.iter().map(|text| Ok(self.encode(text, warnings)?)).collect()
    }

    /// The token that `--pad-token` names, else the tokenizer's pad, else EOS.
    pub fn pad_id(&self, named: Option<&str>) -> Result<u32> {
        let tokenizer = &self.tokenizer;
        let refusal = |cause: String| Error::Usage(format!("{} {cause}", tokenizer.name));
        match named {
            Some(token) => tokenizer.id_of(token).ok_or_else(|| refusal(format!("has no token `{token}` to pad with"))),
            None => tokenizer
                .named("pad_token")
                .or(tokenizer.eos)
                .ok_or_else(|| refusal("has no pad token. Name one with `--pad-token`".into())),
        }
    }
}

pub(crate) fn needs_template(layout: Layout) -> bool {
    !matches!(layout, Layout::Text | Layout::Completion)
}

pub(crate) fn require_good_label(label: Option<bool>) -> Result<(), Rejection> {
    if label == Some(false) { Err(Rejection::Dropped(FALSE_LABEL)) } else { Ok(()) }
}

pub(crate) fn require_labels(tokens: &Tokens) -> Result<(), Rejection> {
    if tokens.learned_count() == 0 { Err(Rejection::Dropped(NOTHING_TO_LEARN)) } else { Ok(()) }
}
