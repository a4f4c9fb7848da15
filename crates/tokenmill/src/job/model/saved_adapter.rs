//! What the files beside an adapter mean for a job, in either engine.

use std::path::Path;
use std::sync::Arc;

use tokenmill_hub::Repo;
use tokenmill_model::{adapter_base, has_adapter};
use tokenmill_text::{Settings, TextOptions, Tokenizer};

use crate::options::{EngineChoice, EngineOptions};
use crate::{Context, Result};

pub(super) struct SavedAdapter(Arc<Repo>);

impl SavedAdapter {
    pub fn find(name: &str, text: &TextOptions, options: &EngineOptions, context: &Context) -> Result<Option<Self>> {
        // A model that is loaded already, and comes with its tokenizer, may have a name that is no repository's.
        let may_have_no_files = options.engine == EngineChoice::Transformers && text.tokenizer.is_some();
        if may_have_no_files && !Path::new(name).is_dir() {
            return Ok(None);
        }
        let repo = context.model_repo(name, text.model_revision.as_deref())?;
        Ok(has_adapter(&repo).then_some(Self(repo)))
    }

    /// Saving a merged model into its adapter's folder leaves both there.
    pub fn note_on_weights_beside_it(&self) -> Result<Option<String>> {
        Ok(adapter_base(&self.0)?.is_none().then(|| {
            format!(
                "{} has an adapter beside its weights, and it was applied to them. \
                 If they have it merged in already, remove adapter_config.json",
                self.0.name()
            )
        }))
    }

    /// A trainer copies the tokenizer's pad token to the config, and saves only the tokenizer with an adapter.
    pub fn pad_token(&self, tokenizer: &Tokenizer) -> Result<Option<u32>> {
        if self.0.has("config.json") {
            return Ok(None);
        }
        Ok(Settings::load(&self.0)?.token("pad_token").and_then(|token| tokenizer.id_of(token)))
    }
}
