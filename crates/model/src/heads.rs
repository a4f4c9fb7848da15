//! Reward heads. They are tiny beside the body, so they run in f64 on the states that the decoder reads out.

use crate::{Checkpoint, Result, layer};

/// ArmoRM's objectives, in the order of its `regression_layer`.
const ARMO_OBJECTIVES: [&str; 19] = [
    "helpsteer-helpfulness",
    "helpsteer-correctness",
    "helpsteer-coherence",
    "helpsteer-complexity",
    "helpsteer-verbosity",
    "ultrafeedback-overall_score",
    "ultrafeedback-instruction_following",
    "ultrafeedback-truthfulness",
    "ultrafeedback-honesty",
    "ultrafeedback-helpfulness",
    "beavertails-is_safe",
    "prometheus-score",
    "argilla-overall_quality",
    "argilla-judge_lm",
    "code-complexity",
    "code-style",
    "code-explanation",
    "code-instruction-following",
    "code-readability",
];

pub enum RewardHead {
    /// Sequence classification's `score`, or Starling's `v_head`.
    Linear(Dense),
    Mixture(Mixture),
}

impl RewardHead {
    /// Finds the head by its tensors' names.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let has = |name: &str| checkpoint.shape(&format!("{name}.weight")).is_some();
        if has("regression_layer") {
            return Mixture::load(checkpoint).map(Self::Mixture);
        }
        if let Some(name) = ["score", "v_head"].into_iter().find(|name| has(name)) {
            return Dense::load(checkpoint, name, checkpoint.config.geometry.hidden).map(Self::Linear);
        }
        let others: Vec<_> = checkpoint.other_tensors().take(6).map(|name| format!("`{name}`")).collect();
        Err(checkpoint.fault(format!(
            "it has no reward head: none of `score.weight`, `v_head.weight` and `regression_layer.weight`. \
             Beside the body it has {}",
            if others.is_empty() { "nothing".into() } else { others.join(", ") }
        )))
    }
}

pub struct Dense {
    weight: Vec<f32>,
    bias: Vec<f32>,
}

impl Dense {
    fn load(checkpoint: &Checkpoint, name: &str, inputs: usize) -> Result<Self> {
        let outputs =
            checkpoint.shape(&format!("{name}.weight")).and_then(|shape| shape.first()).map_or(1, |&rows| rows.max(1));
        let module = checkpoint.head_module(name, vec![outputs, inputs]);
        let bias = layer::bias(checkpoint, &module)?.unwrap_or_else(|| vec![0.0; outputs]);
        Ok(Self { weight: checkpoint.weight(&module)?.to_f32()?, bias })
    }

    pub fn outputs(&self) -> usize {
        self.bias.len()
    }

    pub fn apply(&self, input: &[f64]) -> Vec<f64> {
        let rows = self.weight.chunks(input.len()).zip(&self.bias);
        rows.map(|(row, &bias)| f64::from(bias) + dot(row, input)).collect()
    }
}

/// Sums in eight lanes, which the compiler can keep in one vector.
fn dot(weights: &[f32], values: &[f64]) -> f64 {
    let mut lanes = [0.0; 8];
    for (weights, values) in weights.chunks(8).zip(values.chunks(8)) {
        for ((lane, &weight), value) in lanes.iter_mut().zip(weights).zip(values) {
            *lane += f64::from(weight) * value;
        }
    }
    lanes.iter().sum()
}

/// ArmoRM: a reward for each objective from the last token, weighted by a gate that sees only the prompt.
pub struct Mixture {
    regression: Dense,
    /// `[objectives, objectives]`, applied from the right.
    transform: Vec<f32>,
    gate: Vec<Dense>,
    temperature: f64,
    logit_scale: f64,
}

pub struct Mixed {
    pub score: f64,
    pub objectives: Vec<f64>,
    pub gates: Vec<f64>,
}

impl Mixture {
    fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let (config, fault) = (&checkpoint.config, |cause: String| checkpoint.fault(cause));
        let regression = Dense::load(checkpoint, "regression_layer", config.geometry.hidden)?;
        let (objectives, mut gate) = (regression.outputs(), Vec::<Dense>::new());
        for index in 0..=config.raw.get("gating_n_hidden").map_err(fault)?.unwrap_or(3usize) {
            let inputs = gate.last().map_or(config.geometry.hidden, Dense::outputs);
            gate.push(Dense::load(checkpoint, &format!("gating.layers.{index}"), inputs)?);
        }
        if gate.last().map(Dense::outputs) != Some(objectives) {
            return Err(fault(format!(
                "the gate's last layer, by `gating_n_hidden`, does not give {objectives} objectives"
            )));
        }
        let scale_shape = checkpoint.shape("gating.logit_scale").filter(|shape| shape.is_empty()).unwrap_or(&[1]);
        Ok(Self {
            transform: checkpoint.tensor("reward_transform_matrix", &[objectives, objectives])?.to_f32()?,
            temperature: config.raw.get("gating_temperature").map_err(fault)?.unwrap_or(10.0),
            logit_scale: checkpoint.tensor("gating.logit_scale", scale_shape)?.to_f32()?[0].into(),
            regression,
            gate,
        })
    }

    pub fn objective_names(&self) -> Vec<String> {
        match self.regression.outputs() {
            count if count == ARMO_OBJECTIVES.len() => ARMO_OBJECTIVES.map(String::from).into(),
            count => (0..count).map(|index| format!("objective-{index}")).collect(),
        }
    }

    pub fn apply(&self, last: &[f64], gating: &[f64]) -> Mixed {
        let objectives = self.regression.apply(last);
        let logits = self.gate[1..].iter().fold(self.gate[0].apply(gating), |hidden, layer| {
            layer.apply(&hidden.iter().map(|value| value.max(0.0)).collect::<Vec<_>>())
        });
        let max = logits.iter().copied().fold(f64::MIN, f64::max);
        let weights: Vec<f64> = logits.iter().map(|logit| ((logit - max) / self.temperature).exp()).collect();
        let total: f64 = weights.iter().sum();
        let gates: Vec<f64> = weights.iter().map(|weight| weight / total * self.logit_scale).collect();
        let score =
            self.transform.chunks(gates.len()).zip(&objectives).map(|(row, reward)| reward * dot(row, &gates)).sum();
        Mixed { score, objectives, gates }
    }
}
