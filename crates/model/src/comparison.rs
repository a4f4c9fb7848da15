//! Before a GPU is trusted, it and the CPU run one layer of each kind that the model has, with each kind of read.

use std::collections::HashSet;

use tokenmill_kernels::Precision;

use crate::sequence::Reduction;
use crate::spec::{KeySource, Mixer};
use crate::{Dtype, ModelSpec, Placement, Read, Readings, Sequence};

/// The first of each kind, in their order.
pub(crate) fn layers(spec: &ModelSpec) -> Vec<usize> {
    let mut kinds = HashSet::new();
    let mut layers =
        Vec::from_iter((0..spec.layer_count()).filter(|&index| kinds.insert(format!("{:?}", spec.layers[index]))));
    for index in layers.clone() {
        if let Mixer::Attention(attention) = &spec.layers[index].mixer.body
            && let KeySource::Layer(source) = attention.key_source
        {
            layers.push(source);
        }
    }
    // The last layer of a pass computes fewer rows, so there are at least two.
    if layers.len() == 1 {
        layers.push(spec.layer_count() - 1);
    }
    layers.sort_unstable();
    layers.dedup();
    layers
}

/// Two sequences that share their first 40 tokens. The first is longer than any kernel's tile of keys or of rows.
pub(crate) fn sequences(spec: &ModelSpec, with_lm_head: bool) -> [Sequence; 2] {
    [(140, 5), (60, 11)].map(|(length, own_step)| {
        let length = spec.hard_limit().map_or(length, |limit| limit.min(length));
        let token = |position: usize| {
            let step = if position < 40 { 7 } else { own_step };
            ((300 + position * step) % spec.vocabulary) as u32
        };
        let end = length - length.div_ceil(16)..length;
        let inner_states = Read::states(end.clone()).after_layers(1).without_final_norm();
        let mut reads = vec![Read::state(length - 1), Read::sum(length / 3..length), inner_states];
        if with_lm_head {
            reads.push(Read::log_probs(end.clone()));
            reads.push(Read::entropies(end.clone()));
            reads.push(Read::likeliest(end, spec.vocabulary.min(2)));
            reads.push(Read::log_probs_after(length - 1, vec![token(0), token(1)]));
        }
        let token_types = spec.encoder.as_ref().map(|_| vec![0; length]);
        Sequence { tokens: (0..length).map(token).collect(), token_types, reads }
    })
}

pub(crate) fn tolerance(spec: &ModelSpec, placement: &Placement) -> f64 {
    let of_rounding = match placement.precision {
        Precision::F32 => return 1e-3,
        Precision::Bf16 if placement.has_fp8_products => 0.3,
        Precision::Bf16 => 0.05,
    };
    // Rounding may send a token to another expert.
    if spec.mixtures().next().is_some() { of_rounding + 0.2 } else { of_rounding }
}

/// What bf16 may differ by besides, where it differs by `on_cpu` there. The cap keeps a faulty card from hiding behind that.
pub(crate) fn allowance(on_cpu: f64) -> f64 {
    if on_cpu.is_nan() { 0.0 } else { (2.0 * on_cpu).min(0.5) }
}

pub(crate) fn remedy(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::Fp8 => "FP8 may be too coarse for this model. Pass `--dtype bf16`",
        Dtype::Bf16 => "Pass `--dtype f32` or `--device cpu`, and please report this",
        _ => "Pass `--device cpu`, and please report this",
    }
}

/// The largest relative error of any read. It is NaN if one is.
pub(crate) fn largest_error(sequences: &[Sequence], found: &Readings, expected: &Readings) -> f64 {
    let reads = sequences.iter().flat_map(|sequence| &sequence.reads);
    let errors = reads.zip(found.iter().flatten().zip(expected.iter().flatten())).map(|(read, (found, expected))| {
        // Tokens that are about as likely may change places, so only their log-probabilities are compared.
        let step = if matches!(read.reduction, Reduction::Likeliest(_)) { 2 } else { 1 };
        let pairs = found.iter().zip(expected).skip(step - 1).step_by(step);
        let squared_error: f64 = pairs.clone().map(|(found, expected)| (found - expected).powi(2)).sum();
        let squared_size: f64 = pairs.map(|(_, expected)| expected.powi(2)).sum();
        // A model that is sure of a token gives it values near 0, whose own size is no measure.
        let is_of_states = matches!(read.reduction, Reduction::Sum | Reduction::Each);
        let least_size = if is_of_states { f64::MIN_POSITIVE } else { (found.len() / step) as f64 };
        (squared_error / squared_size.max(least_size)).sqrt().abs()
    });
    errors.max_by(f64::total_cmp).unwrap_or(0.0)
}
