//! A head whose layers follow one another.

use std::f64::consts::FRAC_1_SQRT_2;

use tokenmill_kernels::Norm;

use super::HeadReader;
use crate::Result;
use crate::spec::{HeadActivation, HeadStep};

pub struct Stack {
    steps: Vec<Step>,
    outputs: usize,
}

enum Step {
    Dense(Dense),
    Activation(HeadActivation),
    LayerNorm(Norm),
    Standardize { mean: f64, deviation: f64 },
}

impl Stack {
    pub(super) fn load(reader: &mut HeadReader, specs: &[HeadStep]) -> Result<Self> {
        let checkpoint = reader.checkpoint;
        let mut stack = Self { steps: Vec::new(), outputs: checkpoint.spec().hidden };
        for spec in specs {
            let step = match spec {
                HeadStep::Activation(activation) => Step::Activation(*activation),
                HeadStep::Norm(norm) => {
                    reader.taken.extend(norm.weight_name().into_iter().chain(norm.bias_name()));
                    Step::LayerNorm(checkpoint.weights.norm("", norm)?)
                }
                HeadStep::Dense(_, bias) | HeadStep::DenseInBody(_, bias) => {
                    let name = spec.module(&checkpoint.prefix).expect("it has parameters");
                    let dense = reader.dense(&name, stack.outputs, *bias)?;
                    stack.outputs = dense.outputs();
                    Step::Dense(dense)
                }
            };
            stack.steps.push(step);
        }
        Ok(stack)
    }

    pub(super) fn standardize(&mut self, mean: f64, deviation: f64) {
        self.steps.push(Step::Standardize { mean, deviation });
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    pub fn apply(&self, state: &[f64]) -> Vec<f64> {
        self.steps.iter().fold(state.to_vec(), |values, step| match step {
            Step::Dense(dense) => dense.apply(&values),
            Step::Activation(activation) => values.into_iter().map(|value| activate(*activation, value)).collect(),
            Step::LayerNorm(norm) => layer_norm(norm, &values),
            Step::Standardize { mean, deviation } => values.iter().map(|value| (value - mean) / deviation).collect(),
        })
    }
}

fn activate(activation: HeadActivation, x: f64) -> f64 {
    match activation {
        // Not `max`, which would hide a NaN.
        HeadActivation::Relu => x.clamp(0.0, f64::INFINITY),
        HeadActivation::Tanh => x.tanh(),
        HeadActivation::Gelu => 0.5 * x * (1.0 + libm::erf(x * FRAC_1_SQRT_2)),
        HeadActivation::Silu => x / (1.0 + (-x).exp()),
    }
}

fn layer_norm(norm: &Norm, values: &[f64]) -> Vec<f64> {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64;
    let deviation = (variance + f64::from(norm.epsilon)).sqrt();
    let bias = |index: usize| norm.bias.as_ref().map_or(0.0, |bias| bias[index].into());
    let scaled = values.iter().zip(&norm.weight).map(|(value, &weight)| (value - mean) / deviation * f64::from(weight));
    scaled.enumerate().map(|(index, value)| value + bias(index)).collect()
}

pub(super) struct Dense {
    pub weight: Vec<f32>,
    pub bias: Vec<f32>,
}

impl Dense {
    pub fn outputs(&self) -> usize {
        self.bias.len()
    }

    pub fn apply(&self, input: &[f64]) -> Vec<f64> {
        let rows = self.weight.chunks(input.len()).zip(&self.bias);
        rows.map(|(row, &bias)| f64::from(bias) + dot(row, input)).collect()
    }
}

/// Sums in eight lanes, which the compiler keeps in vectors if it sees whole chunks.
pub(super) fn dot(weights: &[f32], values: &[f64]) -> f64 {
    const LANES: usize = 8;
    let mut lanes = [0.0; LANES];
    let mut add = |weights: &[f32], values: &[f64]| {
        for ((lane, &weight), value) in lanes.iter_mut().zip(weights).zip(values) {
            *lane += f64::from(weight) * value;
        }
    };
    let (whole_weights, last_weights) = weights.as_chunks::<LANES>();
    let (whole_values, last_values) = values.as_chunks::<LANES>();
    whole_weights.iter().zip(whole_values).for_each(|(weights, values)| add(weights, values));
    add(last_weights, last_values);
    lanes.iter().sum()
}
