//! ArmoRM's gated mixture of objectives.

use super::HeadReader;
use super::stack::{Dense, dot};
use crate::Result;
use crate::spec::Bias;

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

/// ArmoRM: a reward for each objective from the last token, weighted by a gate that sees only the prompt.
pub struct Mixture {
    regression: Dense,
    /// `[objectives, objectives]`, applied from the right.
    transform: Vec<f32>,
    gate: Vec<Dense>,
    temperature: f64,
    logit_scale: f64,
}

pub struct MixtureOutput {
    pub score: f64,
    pub objectives: Vec<f64>,
    pub gates: Vec<f64>,
}

impl Mixture {
    pub(super) fn load(reader: &mut HeadReader) -> Result<Self> {
        let checkpoint = reader.checkpoint;
        let config = &checkpoint.config;
        let fault = |cause: String| checkpoint.weights.fault(cause);
        let hidden = checkpoint.spec().hidden;
        let regression = reader.dense("regression_layer", hidden, Bias::AsStored)?;
        let objectives = regression.outputs();
        let mut gate: Vec<Dense> = Vec::new();
        for index in 0..=config.get("gating_n_hidden").map_err(fault)?.unwrap_or(3usize) {
            let inputs = gate.last().map_or(hidden, Dense::outputs);
            gate.push(reader.dense(&format!("gating.layers.{index}"), inputs, Bias::AsStored)?);
        }
        if gate.last().map(Dense::outputs) != Some(objectives) {
            return Err(fault(format!(
                "the gate's last layer, by `gating_n_hidden`, does not give {objectives} objectives"
            )));
        }
        let scale_shape =
            checkpoint.weights.shape("gating.logit_scale").filter(|shape| shape.is_empty()).unwrap_or(&[1]);
        Ok(Self {
            transform: reader.values("reward_transform_matrix", &[objectives, objectives])?,
            temperature: config.get("gating_temperature").map_err(fault)?.unwrap_or(10.0),
            logit_scale: reader.values("gating.logit_scale", scale_shape)?[0].into(),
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

    pub fn apply(&self, last: &[f64], gating: &[f64]) -> MixtureOutput {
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
        MixtureOutput { score, objectives, gates }
    }
}
