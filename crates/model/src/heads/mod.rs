//! Reward heads. They are small beside the body, so they run on the host, in f64, on the states that are read out.

mod mixture;
mod stack;

use std::collections::BTreeSet;

pub use mixture::{Mixture, MixtureOutput};
use stack::Dense;
pub use stack::Stack;

use crate::spec::{Bias, HeadActivation, HeadStep, LinearSpec};
use crate::{Checkpoint, Result};

/// The modules of the reward heads that are known, whether or not they can be run.
pub(crate) const REWARD_MODULES: [&str; 8] =
    ["score", "v_head", "value_head", "mean", "std", "regression_layer", "gating", "reward_transform_matrix"];

/// A decoder's heads, each known by its last module.
const DECODER_HEADS: [&[HeadStep]; 5] = [
    &[HeadStep::Dense("score", Bias::AsStored)],
    // Qwen's reward models.
    &[
        HeadStep::Dense("score.0", Bias::AsStored),
        HeadStep::Activation(HeadActivation::Relu),
        HeadStep::Dense("score.2", Bias::AsStored),
    ],
    // Starling's, TRL's and OpenRLHF's.
    &[HeadStep::Dense("v_head", Bias::AsStored)],
    &[HeadStep::Dense("v_head.summary", Bias::AsStored)],
    &[HeadStep::Dense("value_head", Bias::AsStored)],
];

const TOKEN_CLASSIFIERS: [&str; 2] = ["ForTokenClassification", "ForProcessRewardModel"];

pub struct RewardHead {
    pub kind: RewardKind,
    /// Whether it reads the mean of a text's states.
    pub pools_by_mean: bool,
    /// What the user should hear of it.
    pub notes: Vec<String>,
    /// The names of the tensors that it has taken.
    pub(crate) tensors: BTreeSet<String>,
}

pub enum RewardKind {
    Stack(Stack),
    Mixture(Mixture),
}

impl RewardHead {
    /// Finds the head by its tensors' names.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let encoder = checkpoint.spec().encoder.as_ref();
        // Its tensors have the names of a text classifier's, but read other states.
        let scores_tokens = TOKEN_CLASSIFIERS.iter().any(|ending| checkpoint.has_class(ending))
            || checkpoint.weights.adapter_classifies_tokens();
        if encoder.is_some() && scores_tokens {
            return Err(checkpoint.weights.fault("it is a token classifier, which gives no score for a whole text"));
        }
        let mut reader = HeadReader { checkpoint, taken: BTreeSet::new() };
        let candidates = encoder.map_or(DECODER_HEADS.to_vec(), |encoder| vec![&encoder.classifier]);
        let last_module =
            |steps: &[HeadStep]| steps.last().and_then(|step| step.module(&checkpoint.prefix)).unwrap_or_default();
        let mut notes = Vec::new();
        if scores_tokens {
            notes
                .push("it scores each token, as a process reward model does, and only the last token's is read".into());
        }
        let kind = if checkpoint.has_module("regression_layer") {
            RewardKind::Mixture(Mixture::load(&mut reader)?)
        } else if let Some(steps) = candidates.iter().find(|steps| checkpoint.has_module(&last_module(steps))) {
            let mut stack = Stack::load(&mut reader, steps)?;
            notes.extend(reader.standardize(&mut stack)?);
            RewardKind::Stack(stack)
        } else {
            let known: Vec<_> = candidates.iter().map(|steps| format!("`{}.weight`", last_module(steps))).collect();
            let is_other =
                |name: &&str| !checkpoint.body_tensors.contains(*name) && checkpoint.layer_of(name).is_none();
            let others: Vec<_> =
                checkpoint.weights.names().filter(is_other).take(6).map(|name| format!("`{name}`")).collect();
            let remedy =
                if encoder.is_some() { "" } else { ". To use a language model as a judge, pass `--tokens Yes,No`" };
            return Err(checkpoint.weights.fault(format!(
                "it has no reward head: none of {}. Beside the body it has {}{remedy}",
                known.join(", "),
                if others.is_empty() { "nothing".into() } else { others.join(", ") }
            )));
        };
        Ok(Self {
            kind,
            pools_by_mean: encoder.is_some_and(|encoder| encoder.pools_by_mean),
            notes,
            tensors: reader.taken,
        })
    }
}

/// Notes each tensor that it reads, so that the rest can be refused.
struct HeadReader<'a> {
    checkpoint: &'a Checkpoint,
    taken: BTreeSet<String>,
}

impl HeadReader<'_> {
    fn values(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.taken.insert(name.into());
        self.checkpoint.weights.values(name, shape)
    }

    /// A linear layer with as many outputs as the checkpoint gives it.
    fn dense(&mut self, name: &str, inputs: usize, bias: Bias) -> Result<Dense> {
        let weights = &self.checkpoint.weights;
        let outputs = weights.shape(&format!("{name}.weight")).and_then(<[_]>::first).map_or(1, |&rows| rows.max(1));
        let spec = match bias {
            Bias::Present => LinearSpec::new(name, outputs, inputs, true),
            Bias::Absent => LinearSpec::new(name, outputs, inputs, false),
            Bias::AsStored => self.checkpoint.head(name, outputs, inputs),
        };
        self.taken.extend(weights.check_linear(&spec)?);
        let linear = weights.linear(&spec)?;
        let mut weight = vec![0.0; outputs * inputs];
        linear.weight.read_f32(0..outputs, &mut weight).map_err(tokenmill_kernels::Error::from)?;
        Ok(Dense { weight, bias: linear.bias.unwrap_or_else(|| vec![0.0; outputs]) })
    }

    /// OpenRLHF keeps its rewards' mean and deviation in the config, or in older checkpoints as tensors.
    fn standardize(&mut self, stack: &mut Stack) -> Result<Option<String>> {
        let checkpoint = self.checkpoint;
        let fault = |cause: String| checkpoint.weights.fault(cause);
        let mut number = |name: &str| -> Result<Option<f64>> {
            let stored = if checkpoint.weights.has(name) { Some(self.values(name, &[1])?[0].into()) } else { None };
            Ok(stored.or(checkpoint.config.get(name).map_err(fault)?))
        };
        let Some((mean, deviation)) = number("mean")?.zip(number("std")?) else { return Ok(None) };
        if checkpoint.config.get("normalize_reward").map_err(fault)? == Some(false) {
            return Ok(Some(format!(
                "`normalize_reward` is off, so the mean {mean:.4} and deviation {deviation:.4} were not applied"
            )));
        }
        stack.standardize(mean, deviation);
        Ok(Some(format!(
            "the scores are standardised with the checkpoint's mean {mean:.4} and standard deviation {deviation:.4}"
        )))
    }
}
