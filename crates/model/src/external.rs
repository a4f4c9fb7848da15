//! A forward pass that another library runs. It is given the same sequences, and hands back the same readings.

use serde::{Deserialize, Serialize};

use crate::{DeviceChoice, Dtype, Readings, Sequence};

/// Errors are their messages.
pub trait ExternalEngine: Send + Sync {
    fn open(&self, request: &ExternalRequest) -> Result<Box<dyn ExternalModel>, String>;
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ExternalRequest {
    pub model: String,
    pub revision: Option<String>,
    pub dtype: Dtype,
    pub device: DeviceChoice,
    pub cpu_has_bf16: bool,
    /// `None` leaves it to the library.
    pub threads: Option<usize>,
    pub with_lm_head: bool,
    pub with_reward_head: bool,
}

pub trait ExternalModel: Send + Sync {
    fn facts(&self) -> Result<ModelFacts, String>;

    /// A hash of the weights as they are now.
    fn fingerprint(&self) -> Result<u64, String>;

    /// Also how many tokens it has computed.
    fn run(&self, sequences: &[&Sequence]) -> Result<(Readings, u64), String>;
}

/// What a job needs to know of a model, whichever engine runs it.
#[derive(Clone, Debug, Deserialize)]
pub struct ModelFacts {
    pub hidden: usize,
    pub layers: usize,
    pub vocabulary: usize,
    /// The most tokens that it was trained to take, and the most that it can take at all.
    pub context: usize,
    pub hard_limit: Option<usize>,
    /// Whether each token sees the whole text.
    pub is_encoder: bool,
    /// The config's, by which transformers finds a text's last token.
    pub pad_token: Option<u32>,
    /// The config's names for a classifier's outputs.
    pub labels: Vec<String>,
    pub revision: Option<String>,
    pub dtype: Dtype,
    pub device: String,
}
