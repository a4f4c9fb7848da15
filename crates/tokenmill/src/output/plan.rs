//! A job, as far as it is known before its first row.

use std::collections::HashSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tokenmill_data::{InputOptions, Layout, Shard, Unread};
use tokenmill_text::OVER_THE_LIMIT;

use super::token_origin::{IDS, TokenOrigin, TokenOrigins};
use crate::account::Tally;
use crate::input::Input;
use crate::options::{JobSettings, LaterSettings, Settings};
use crate::{Count, Result, Summary};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub command: String,
    pub input: Option<InputOptions>,
    pub input_commit: Option<String>,
    pub layout: Option<Layout>,
    /// The source's columns that were not read, and that the digests leave out.
    #[serde(default, skip_serializing_if = "Unread::is_empty")]
    pub unread_columns: Unread,
    /// Whether merged shards differ in those, so that their digests add up to nothing that could be checked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_mixed_digests: bool,
    /// In a shard, a hash of the numbers of all the shards' rows. A change to the input can move the cuts between shards,
    /// and lie outside the samples that its fingerprint takes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsharded_rows: Option<u64>,
    /// The result's columns that `--keep` has carried from the source.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kept_columns: Vec<String>,
    /// Of the ids that a job passes on, and has not made itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_origin: Option<TokenOrigin>,
    pub model: ModelNames,
    pub settings: Settings,
    /// [`tokenmill_data::Reader::text_layout`].
    #[serde(skip)]
    pub text_layout: Option<Layout>,
    /// The commit that `--model-revision` would pin.
    #[serde(skip)]
    pub model_commit: Option<String>,
    #[serde(skip)]
    pub notes: Vec<String>,
    /// For [`Summary::details`].
    #[serde(skip)]
    pub details: serde_json::Map<String, serde_json::Value>,
    /// Files that the job reads, which its result must not replace.
    #[serde(skip)]
    pub reads: Vec<PathBuf>,
}

/// Names and revisions, for people. It is their fingerprints in the settings that are compared.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ModelNames {
    pub tokenizer: Option<String>,
    pub tokenizer_revision: Option<String>,
    pub chat_template: Option<String>,
    /// Whether the template writes today's date.
    pub writes_date: Option<bool>,
    pub name: Option<String>,
    pub revision: Option<String>,
    /// A PEFT adapter that was merged into it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter_revision: Option<String>,
    /// What each of a text's `scores` is for, where it has several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    /// What a student's tokenizer must have: [`tokenmill_text::Tokenizer::vocabulary_checksum`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vocabulary: Option<(u32, u64)>,
}

impl Plan {
    pub fn new(job: JobSettings, input: &Input) -> Result<Self> {
        let source = &input.dataset.source;
        let mut options = input.options.clone();
        // With whole paths, `report` finds the input from any folder.
        if source.local_paths().next().is_some() {
            for name in options.data.iter_mut().filter(|name| *name != "-") {
                if let Ok(path) = std::path::absolute(&name) {
                    *name = path.display().to_string();
                }
            }
        }
        Ok(Self {
            command: job.command().into(),
            input: Some(options),
            input_commit: source.commit().map(String::from),
            layout: input.layout,
            unread_columns: input.unread(),
            has_mixed_digests: false,
            unsharded_rows: input.dataset.selection.unsharded_rows,
            kept_columns: Vec::new(),
            token_origin: TokenOrigins::passed_on([input])?,
            model: ModelNames::default(),
            settings: Settings {
                layout: input.new_layout,
                later: LaterSettings {
                    rows_in_memory: source.memory_fingerprint(&input.unread()),
                    ..Default::default()
                },
                ..Settings::new(job, input.settings()?)
            },
            text_layout: input.text_layout(),
            model_commit: None,
            notes: input.notes.clone(),
            details: serde_json::Map::new(),
            reads: source.local_paths().chain(input.options.indices.clone()).collect(),
        })
    }

    /// Whether a column is the source's, and not the job's own.
    pub fn has_kept(&self, column: &str) -> bool {
        self.kept_columns.iter().any(|kept| kept == column)
    }

    pub fn origin_of_ids(&self) -> Option<TokenOrigin> {
        let tokenizer_fingerprint = match self.settings.tokenizer {
            Some(fingerprint) if !self.has_kept(IDS) => fingerprint,
            _ => return self.token_origin.clone(),
        };
        // A packed row has no responses to choose from.
        let were_responses = self.settings.seq_len.is_some() && self.layout.is_some_and(Layout::has_responses);
        Some(TokenOrigin {
            layout: if were_responses { Some(Layout::Chat) } else { self.layout },
            tokenizer: self.model.tokenizer.clone().unwrap_or_default(),
            tokenizer_fingerprint: Some(tokenizer_fingerprint),
        })
    }

    /// The commit that `--revision` would pin. That flag is for all of several datasets.
    pub fn lone_input_commit(&self) -> Option<&String> {
        if self.input.as_ref()?.data.len() == 1 { self.input_commit.as_ref() } else { None }
    }

    pub fn shard(&self) -> Option<Shard> {
        self.input.as_ref()?.shard
    }

    pub fn set_shard(&mut self, shard: Option<Shard>) {
        if let Some(input) = &mut self.input {
            input.shard = shard;
        }
    }

    /// The result's columns whose last axis has names, with those names.
    pub fn labelled_columns(&self) -> Vec<(&'static str, &[String])> {
        let mut columns = vec![("scores", &self.model.labels[..])];
        if let JobSettings::Score { objectives: Some(objectives), .. } = &self.settings.job {
            columns.push(("objectives", objectives));
        }
        columns
    }

    pub fn summary(&self, tally: &Tally, output: Option<PathBuf>) -> Summary {
        let mut summary = Summary::new(&self.command, self.layout, tally, self.notes.clone());
        summary.output = output;
        summary.details = self.details.clone();
        summary.dtype = self.settings.dtype.map(|dtype| dtype.to_string());
        if let Some(seq_len) = self.settings.seq_len
            && let Some(&rows @ 1..) = tally.counts.get(&Count::PackedRows)
        {
            summary.fill = Some(tally.tokens() as f64 / (seq_len as f64 * rows as f64));
        }
        if !self.model.labels.is_empty() {
            summary.notes.push(format!("the scores are for {}", self.model.labels.join(", ")));
            summary.details.insert("labels".into(), self.model.labels.clone().into());
        }
        if summary.dropped.contains_key(OVER_THE_LIMIT) {
            let limit = if self.settings.seq_len.is_some() { "`--seq-len`" } else { "`--max-length`" };
            let remedy = "`--overflow right` cuts a longer text instead";
            let exception = if self.settings.model.is_some() { ", unless the model's own is lower" } else { "" };
            summary.notes.push(format!("{limit} is the length limit{exception}. {remedy}"));
            if !self.settings.also.is_empty() {
                summary
                    .notes
                    .push("a job of `--also` has its default limit and overflow, whatever those flags say".into());
            }
        }
        if summary.rows_written == 0 {
            summary.notes.push("every row was dropped, so the result is empty".into());
        }
        // A merge has its shards' notes, which these may repeat.
        let mut seen = HashSet::new();
        summary.notes.retain(|note| seen.insert(note.clone()));
        summary
    }
}
