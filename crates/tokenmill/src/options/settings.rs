//! All that decides a result's values. Work is resumed and shards are merged only where their settings are equal.
//!
//! These types are the stored format. A new field needs `#[serde(default)]`, with a default that means what earlier
//! releases did, so that their work still compares equal.

use chrono::NaiveDateTime;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokenmill_data::{InputSettings, Layout, Shard};
use tokenmill_model::Dtype;
use tokenmill_text::{LabelOptions, Overflow, TextSettings, TrainOn};

use super::{Amount, EngineChoice, LayerSet, Layers, MixSize, ModelJob, Pool, ReadAt, SelectedResponses, Strategy};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Settings {
    #[serde(flatten)]
    pub job: JobSettings,
    pub input: InputSettings,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<TextSettings>,

    #[serde(default, skip_serializing_if = "is_default")]
    pub engine: EngineChoice,
    #[serde(default, skip_serializing_if = "is_default")]
    pub also: Vec<ModelJob>,

    // What the job has resolved its options to.
    /// Only a layout in a spelling that the first release did not know.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<Layout>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seq_len: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strategy: Option<Strategy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dtype: Option<Dtype>,

    // The fingerprints of what it reads beside the input's files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokenizer: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scores: Option<u64>,
    /// When each merged shard was begun, and the digest of its rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub merged: Option<Vec<(NaiveDateTime, u64)>>,

    #[serde(flatten)]
    pub later: LaterSettings,

    /// Only unfinished work has it here, so that the shards of one job have equal settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
}

/// The first release did not store these, so each is compared only where both sides have it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LaterSettings {
    /// Their fingerprint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows_in_memory: Option<u64>,
    /// Whether the tokenizer gives an encoder its token types.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_types: Option<bool>,
    /// Whether the tokenizer pads on the left, and whether it cuts there, for a job that follows it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left_sides: Option<[bool; 2]>,
}

impl LaterSettings {
    fn differences(&self, other: &Self) -> Vec<String> {
        fn differ<T: PartialEq>(ours: Option<T>, theirs: Option<T>) -> bool {
            ours.zip(theirs).is_some_and(|(ours, theirs)| ours != theirs)
        }
        let comparisons = [
            ("data", differ(self.rows_in_memory, other.rows_in_memory)),
            ("token types", differ(self.token_types, other.token_types)),
            ("the tokenizer's sides", differ(self.left_sides, other.left_sides)),
        ];
        comparisons.into_iter().filter(|&(_, differs)| differs).map(|(name, _)| name.into()).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "command", content = "options", rename_all = "lowercase")]
pub(crate) enum JobSettings {
    Similarity {
        job: ModelJobSettings,
        max_length: usize,
        exclude_last_token: bool,
        as_script: bool,
    },
    Embed {
        job: ModelJobSettings,
        max_length: usize,
        overflow: Overflow,
        labels: Vec<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        layers: Option<LayerSet>,
        #[serde(default, skip_serializing_if = "is_default")]
        pool: Option<Pool>,
    },
    Score {
        job: ModelJobSettings,
        max_length: Option<usize>,
        overflow: Overflow,
        layers: Layers,
        group_by: Option<String>,
        /// The names of a gated mixture's objectives.
        #[serde(skip_serializing_if = "Option::is_none")]
        objectives: Option<Vec<String>>,
        #[serde(default, skip_serializing_if = "is_default")]
        read_at: ReadAt,
        #[serde(default, skip_serializing_if = "is_default")]
        tokens: Vec<String>,
    },
    Logprobs {
        job: ModelJobSettings,
        max_length: Option<usize>,
        overflow: Overflow,
        /// Whether it has those and the token counts, which the first release did not write.
        #[serde(default, skip_serializing_if = "is_default")]
        perplexities: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        train_on: Option<TrainOn>,
        #[serde(default, skip_serializing_if = "is_default")]
        per_token: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        top_k: Option<usize>,
        #[serde(default, skip_serializing_if = "is_default")]
        ifd: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        group_by: Option<String>,
    },
    Tokenize {
        labels: LabelOptions,
        max_length: Option<u32>,
        pad: bool,
        pad_token: Option<String>,
        with_text: bool,
        keep: KeepSettings,
    },
    Pack(PackSettings),
    Select {
        choice: ChoiceSettings,
        keep: KeepSettings,
        /// Whether it lists the rows that are not picked, and marks swapped pairs. The first release did neither.
        #[serde(default, skip_serializing_if = "is_default")]
        lists_all: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        with_scores: bool,
    },
    Dedup {
        near: Option<f64>,
        against: Vec<InputSettings>,
        keep: KeepSettings,
    },
    Mix {
        /// Each one's name, input and weight.
        sources: Vec<(String, InputSettings, Option<f64>)>,
        /// The sum of the digests of all their rows.
        data: u64,
        size: MixSize,
        holdout: Option<Amount>,
        seed: u64,
        system: Option<String>,
        keep: KeepSettings,
    },
    Convert {
        system: Option<String>,
        keep: KeepSettings,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeepSettings {
    keep: Vec<String>,
}

impl From<&Vec<String>> for KeepSettings {
    fn from(keep: &Vec<String>) -> Self {
        Self { keep: keep.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ModelJobSettings {
    keep: KeepSettings,
}

impl From<&Vec<String>> for ModelJobSettings {
    fn from(keep: &Vec<String>) -> Self {
        Self { keep: keep.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum PackSettings {
    Native {
        labels: LabelOptions,
        no_pad: bool,
        pad_token: Option<String>,
        /// Whether the rows have responses that are not packed.
        #[serde(default, rename = "responses", skip_serializing_if = "std::ops::Not::not")]
        best_response_only: bool,
        /// Whether tokenized rows get new labels, or are taken apart. The first release did neither.
        #[serde(default, skip_serializing_if = "is_default")]
        reworks_ids: bool,
    },
    Huginn(HuginnSettings),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct HuginnSettings {
    pub q_col: String,
    pub a_col: String,
    pub num_proc: u64,
    pub pack: bool,
    pub batch_size: u64,
    pub wrapped_packing: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ChoiceSettings {
    pub by: String,
    pub lowest: Option<Amount>,
    pub highest: Option<Amount>,
    pub around: Option<f64>,
    pub count: Option<Amount>,
    pub min: Option<f64>,
    pub max: Option<f64>,
    pub min_margin: Option<f64>,
    #[serde(rename = "if", default, skip_serializing_if = "is_default")]
    pub condition: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub responses: SelectedResponses,
    #[serde(default, skip_serializing_if = "is_default")]
    pub lower_is_better: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub drop_swapped: bool,
}

impl JobSettings {
    pub fn command(&self) -> &'static str {
        match self {
            Self::Similarity { .. } => "similarity",
            Self::Embed { .. } => "embed",
            Self::Score { .. } => "score",
            Self::Logprobs { .. } => "logprobs",
            Self::Tokenize { .. } => "tokenize",
            Self::Pack(_) => "pack",
            Self::Select { .. } => "select",
            Self::Dedup { .. } => "dedup",
            Self::Mix { .. } => "mix",
            Self::Convert { .. } => "convert",
        }
    }
}

impl Settings {
    pub fn new(job: JobSettings, input: InputSettings) -> Self {
        Self {
            job,
            input,
            text: None,
            engine: EngineChoice::default(),
            also: Vec::new(),
            layout: None,
            seq_len: None,
            strategy: None,
            dtype: None,
            tokenizer: None,
            chat_template: None,
            model: None,
            scores: None,
            merged: None,
            later: LaterSettings::default(),
            shard: None,
        }
    }

    /// The names of the settings that differ, spelled as their flags are.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let [ours, theirs] = [self, other].map(|settings| Self {
            later: LaterSettings::default(),
            input: settings.input.unpinned(),
            ..settings.clone()
        });
        let mut names = Vec::new();
        if ours != theirs {
            let [ours, theirs] =
                [ours, theirs].map(|settings| json!(settings).as_object().cloned().unwrap_or_default());
            names = differing_keys(&ours, &theirs);
        }
        names.extend(self.later.differences(&other.later));
        // `dedup` keeps a digest of its verdicts as `scores`. They follow from the other settings and the data.
        if matches!(self.job, JobSettings::Dedup { .. }) && names.iter().any(|name| name == "scores") {
            names.retain(|name| name != "scores");
            if names.is_empty() {
                names.push("data".into());
            }
        }
        names
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn differing_keys(ours: &Map<String, Value>, theirs: &Map<String, Value>) -> Vec<String> {
    let mut names = Vec::new();
    for key in ours.keys().chain(theirs.keys().filter(|key| !ours.contains_key(*key))) {
        match (ours.get(key), theirs.get(key)) {
            (Some(Value::Object(ours)), Some(Value::Object(theirs))) => names.extend(differing_keys(ours, theirs)),
            (ours, theirs) if ours != theirs => names.push(key.replace('_', "-")),
            _ => {}
        }
    }
    names
}
