//! The operations as their formulas have them, and random arguments for them.

use std::ops::Range;

use fastrand::Rng;
use half::bf16;

use crate::{Activation, Float, Linear, Norm, StoredRows};

pub type Table = Vec<Vec<f64>>;

/// They are all bf16 values, so storing them in either type loses nothing.
pub fn numbers(random: &mut Rng, count: usize, size: f64) -> Vec<f64> {
    (0..count).map(|_| bf16::from_f64(size * (2.0 * random.f64() - 1.0)).to_f64()).collect()
}

pub fn table(random: &mut Rng, rows: usize, width: usize) -> Table {
    (0..rows).map(|_| numbers(random, width, 1.0)).collect()
}

pub fn to_f32(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

pub struct Dense {
    weight: Table,
    bias: Vec<f64>,
    float: Float,
}

impl Dense {
    pub fn new(random: &mut Rng, outputs: usize, inputs: usize) -> Self {
        let weight = (0..outputs).map(|_| numbers(random, inputs, 2.0 / (inputs as f64).sqrt())).collect();
        Self { weight, bias: numbers(random, outputs, 0.2), float: [Float::Bf16, Float::F32][inputs % 2] }
    }

    pub fn identity(width: usize) -> Self {
        let weight = (0..width).map(|row| (0..width).map(|column| f64::from(row == column)).collect()).collect();
        Self { weight, bias: vec![0.0; width], float: Float::F32 }
    }

    /// Equal runs of its outputs are multiplied by each of the sizes, and have no bias.
    pub fn with_output_sizes(mut self, sizes: &[f64]) -> Self {
        let run = self.weight.len() / sizes.len();
        for (rows, size) in self.weight.chunks_mut(run).zip(sizes) {
            rows.iter_mut().flatten().for_each(|weight| *weight *= size);
        }
        self.bias.fill(0.0);
        self
    }

    pub fn twice(self) -> Self {
        Self { weight: [&self.weight[..]; 2].concat(), bias: self.bias.repeat(2), float: self.float }
    }

    pub fn linear(&self) -> Linear<'_> {
        let bias = Some(to_f32(&self.bias));
        Linear { outputs: self.weight.len(), inputs: self.weight[0].len(), weight: Box::new(self), bias }
    }

    pub fn apply(&self, input: &[f64]) -> Vec<f64> {
        self.weight.iter().zip(&self.bias).map(|(row, bias)| bias + dot(row, input)).collect()
    }
}

impl StoredRows for &Dense {
    fn float(&self) -> Float {
        self.float
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        for (stored, value) in bytes.chunks_mut(self.float.bytes()).zip(to_f32(&self.weight[rows].concat())) {
            stored.copy_from_slice(&value.to_le_bytes()[4 - stored.len()..]);
        }
        Ok(())
    }
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// A LayerNorm with a bias where the width is odd, and else an RMSNorm.
pub fn random_norm(random: &mut Rng, width: usize) -> Norm {
    let centered = width % 2 == 1;
    let weight = numbers(random, width, 0.3).iter().map(|&offset| 1.0 + offset as f32).collect();
    Norm { centered, epsilon: 1e-3, weight, bias: centered.then(|| to_f32(&numbers(random, width, 0.3))) }
}

pub fn norm(norm: &Norm, row: &[f64]) -> Vec<f64> {
    let mean = if norm.centered { row.iter().sum::<f64>() / row.len() as f64 } else { 0.0 };
    let variance = row.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / row.len() as f64;
    let bias = |at: usize| norm.bias.as_ref().map_or(0.0, |bias| bias[at].into());
    let unit = row.iter().map(|value| (value - mean) / (variance + f64::from(norm.epsilon)).sqrt());
    unit.zip(&norm.weight).enumerate().map(|(at, (unit, &weight))| unit * f64::from(weight) + bias(at)).collect()
}

pub fn activate(activation: Activation, x: f64) -> f64 {
    let density = |t: f64| (-t * t / 2.0).exp() / std::f64::consts::TAU.sqrt();
    x * match activation {
        Activation::Sigmoid => return sigmoid(x),
        Activation::ClampedSwiglu { alpha, limit } => {
            let clamped = x.min(limit.into());
            return clamped * sigmoid(f64::from(alpha) * clamped);
        }
        Activation::Relu => f64::from(x > 0.0),
        Activation::Silu => sigmoid(x),
        Activation::Gelu => {
            0.5 + (0..200).map(|step| density((f64::from(step) + 0.5) * x / 200.0) * x / 200.0).sum::<f64>()
        }
        Activation::GeluTanh => 0.5 + 0.5 * ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh(),
    }
}

pub fn activate_gate(activation: Activation, gate: f64, up: f64) -> f64 {
    match activation {
        Activation::ClampedSwiglu { limit, .. } => {
            activate(activation, gate) * (up.clamp((-limit).into(), limit.into()) + 1.0)
        }
        _ => activate(activation, gate) * up,
    }
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn soft_cap(value: f64, cap: Option<f32>) -> f64 {
    cap.map(f64::from).map_or(value, |cap| cap * (value / cap).tanh())
}

pub fn log_sum_exp(values: &[f64]) -> f64 {
    values.iter().map(|value| value.exp()).sum::<f64>().ln()
}
