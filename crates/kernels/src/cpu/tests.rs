//! Every kernel that this machine has, against a naive twin in f64.

use std::ops::Range;

use fastrand::Rng;
use half::bf16;

use crate::isa::portable::Portable;
use crate::*;

type Table = Vec<Vec<f64>>;

fn kernels() -> Vec<Kernel> {
    let amx = cfg!(target_arch = "x86_64").then(|| Kernel::new("a model of amx", true, Portable::<true>));
    Kernel::available().iter().copied().chain(amx).collect()
}

/// Its values are all bf16, so that storing them in either type loses nothing.
struct Dense {
    values: Table,
    bias: Vec<f64>,
    float: Float,
}

fn numbers(random: &mut Rng, count: usize, size: f64) -> Vec<f64> {
    (0..count).map(|_| bf16::from_f64(size * (2.0 * random.f64() - 1.0)).to_f64()).collect()
}

fn narrow(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

impl Dense {
    fn new(random: &mut Rng, outputs: usize, inputs: usize) -> Self {
        let values = (0..outputs).map(|_| numbers(random, inputs, 2.0 / (inputs as f64).sqrt())).collect();
        Self { values, bias: numbers(random, outputs, 0.2), float: [Float::Bf16, Float::F32][inputs % 2] }
    }

    fn linear(&self) -> Linear<'_> {
        Linear { weight: Box::new(self), bias: Some(narrow(&self.bias)) }
    }

    fn apply(&self, input: &[f64]) -> Vec<f64> {
        self.values.iter().zip(&self.bias).map(|(row, bias)| bias + dot(row, input)).collect()
    }
}

impl Rows for &Dense {
    fn rows(&self) -> usize {
        self.values.len()
    }

    fn columns(&self) -> usize {
        self.values[0].len()
    }

    fn float(&self) -> Float {
        self.float
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        for (stored, value) in bytes.chunks_mut(self.float.bytes()).zip(narrow(&self.values[rows].concat())) {
            stored.copy_from_slice(&value.to_le_bytes()[4 - stored.len()..]);
        }
        Ok(())
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn normed(norm: &Norm, row: &[f64]) -> Vec<f64> {
    let mean = if norm.centered { row.iter().sum::<f64>() / row.len() as f64 } else { 0.0 };
    let variance = row.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / row.len() as f64;
    let bias = |at: usize| norm.bias.as_ref().map_or(0.0, |bias| bias[at].into());
    let unit = row.iter().map(|value| (value - mean) / (variance + f64::from(norm.epsilon)).sqrt());
    unit.zip(&norm.weight).enumerate().map(|(at, (unit, &weight))| unit * f64::from(weight) + bias(at)).collect()
}

fn activated(activation: Activation, x: f64) -> f64 {
    let density = |t: f64| (-t * t / 2.0).exp() / std::f64::consts::TAU.sqrt();
    x * match activation {
        Activation::Silu => 1.0 / (1.0 + (-x).exp()),
        Activation::Gelu => {
            0.5 + (0..200).map(|step| density((f64::from(step) + 0.5) * x / 200.0) * x / 200.0).sum::<f64>()
        }
        Activation::GeluTanh => 0.5 + 0.5 * ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh(),
    }
}

fn capped(value: f64, cap: Option<f32>) -> f64 {
    cap.map(f64::from).map_or(value, |cap| cap * (value / cap).tanh())
}

fn log_sum_exp(values: &[f64]) -> f64 {
    values.iter().map(|value| value.exp()).sum::<f64>().ln()
}

/// One layer and a vocabulary head. Where it is `ornate`, it has every optional step.
struct Layer {
    geometry: Geometry,
    is_ornate: bool,
    activation: Activation,
    attention: Attention,
    embeddings: Table,
    norm: Norm,
    head_norm: Norm,
    /// Query, key, value, output, gate, up, down and vocabulary.
    dense: [Dense; 8],
}

/// The sum of a sequence's states at every third position, and the log-probability of a token at its last.
type Reading = (Vec<f64>, f64);

const CLIP: f32 = 1.5;
const VOCABULARY: usize = 2100;

fn target(sequence: &[u32]) -> usize {
    sequence.len() * 701 % VOCABULARY
}

fn read_positions(sequence: &[u32]) -> impl Iterator<Item = usize> + use<> {
    (0..sequence.len()).rev().step_by(3).rev()
}

fn angle(position: usize, pair: usize) -> f64 {
    position as f64 / 3f64.powi(pair as i32 % 7)
}

impl Layer {
    fn new(random: &mut Rng, geometry: Geometry, activation: Activation, is_ornate: bool) -> Self {
        let Geometry { hidden, intermediate, heads, kv_heads, head_dim, .. } = geometry;
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let mut norm = |width| {
            let weight = numbers(random, width, 0.3).iter().map(|&offset| 1.0 + offset as f32).collect();
            Norm {
                centered: is_ornate,
                epsilon: 1e-3,
                weight,
                bias: is_ornate.then(|| narrow(&numbers(random, width, 0.3))),
            }
        };
        let (norm, head_norm) = (norm(hidden), norm(head_dim));
        let outputs = [queries, keys, keys, hidden, intermediate, intermediate, hidden, VOCABULARY];
        let inputs = [hidden, hidden, hidden, queries, hidden, hidden, intermediate, hidden];
        let attention = Attention {
            scale: (head_dim as f32).powf(-0.5),
            soft_cap: is_ornate.then_some(2.0),
            window: is_ornate.then_some(45),
        };
        let embeddings = (0..16).map(|_| numbers(random, hidden, 1.0)).collect();
        let dense = std::array::from_fn(|index| Dense::new(random, outputs[index], inputs[index]));
        Self { geometry, is_ornate, activation, attention, embeddings, norm, head_norm, dense }
    }

    fn naive(&self, sequence: &[u32]) -> Reading {
        let ([query, key, value, output, gate, up, down, vocabulary], Geometry { head_dim, rotary_dim, .. }) =
            (&self.dense, self.geometry);
        let heads = |dense: &Dense, position: usize, rotates: bool| -> Table {
            let head = |raw: &[f64]| {
                let limit = if self.is_ornate { CLIP.into() } else { f64::MAX };
                let mut head: Vec<f64> = raw.iter().map(|value| value.clamp(-limit, limit)).collect();
                if rotates && self.is_ornate {
                    head = normed(&self.head_norm, &head);
                }
                for pair in (0..rotary_dim / 2).filter(|_| rotates) {
                    let ((sin, cos), x, y) = (angle(position, pair).sin_cos(), head[pair], head[pair + rotary_dim / 2]);
                    (head[pair], head[pair + rotary_dim / 2]) = (x * cos - y * sin, y * cos + x * sin);
                }
                head
            };
            dense
                .apply(&normed(&self.norm, &self.embeddings[sequence[position] as usize]))
                .chunks(head_dim)
                .map(head)
                .collect()
        };
        let (keys, values): (Vec<_>, Vec<_>) =
            (0..sequence.len()).map(|at| (heads(key, at, true), heads(value, at, false))).unzip();
        let joined = |stream: &[f64], branch: Vec<f64>| -> Vec<f64> {
            let branch = if self.is_ornate { normed(&self.norm, &branch) } else { branch };
            stream.iter().zip(branch).map(|(a, b)| a + b).collect()
        };
        let state = |position: usize| {
            let seen = (position + 1).saturating_sub(self.attention.window.unwrap_or(usize::MAX))..position + 1;
            let mut mixed = Vec::new();
            for (head, query) in heads(query, position, true).iter().enumerate() {
                let shared = head / self.geometry.group();
                let score = |at: usize| {
                    capped(f64::from(self.attention.scale) * dot(query, &keys[at][shared]), self.attention.soft_cap)
                };
                let scores: Vec<f64> = seen.clone().map(score).collect();
                let total = log_sum_exp(&scores);
                let weights: Vec<f64> = scores.iter().map(|score| (score - total).exp()).collect();
                mixed.extend((0..head_dim).map(|i| {
                    seen.clone().zip(&weights).map(|(at, weight)| weight * values[at][shared][i]).sum::<f64>()
                }));
            }
            let stream = joined(&self.embeddings[sequence[position] as usize], output.apply(&mixed));
            let input = normed(&self.norm, &stream);
            let expanded = gate.apply(&input).into_iter().zip(up.apply(&input));
            let expanded: Vec<f64> = expanded
                .map(|(gate, up)| activated(self.activation, gate) * if self.is_gated() { up } else { 1.0 })
                .collect();
            normed(&self.norm, &joined(&stream, down.apply(&expanded)))
        };
        let states: Table = read_positions(sequence).map(state).collect();
        let logits: Vec<f64> = vocabulary
            .values
            .iter()
            .map(|row| capped(dot(row, &states[states.len() - 1]), self.attention.soft_cap))
            .collect();
        let sum = (0..self.geometry.hidden).map(|i| states.iter().map(|state| state[i]).sum()).collect();
        (sum, logits[target(sequence)] - log_sum_exp(&logits))
    }

    fn is_gated(&self) -> bool {
        self.activation != Activation::Gelu
    }

    /// Each sequence shares its first `shared` tokens with the one before. `narrows` cuts the rows to those read.
    fn run(&self, backend: &mut dyn Backend, sequences: &[(usize, Vec<u32>)], narrows: bool) -> Result<Vec<Reading>> {
        let [query, key, value, output, gate, up, down, vocabulary] = self.dense.each_ref().map(Dense::linear);
        let expansion = if self.is_gated() { Weights::Gated { gate, up } } else { Weights::Plain(gate) };
        let vocabulary = Weights::Plain(Linear { bias: None, ..vocabulary });
        let all =
            [Weights::Heads { query, key, value }, Weights::Plain(output), expansion, Weights::Plain(down), vocabulary];
        let [heads, output, expansion, down, vocabulary] = all.map(|weights| backend.load_matrix(weights).unwrap());
        let [norm, head_norm] = [&self.norm, &self.head_norm].map(|norm| backend.load_norm(norm.clone()).unwrap());
        let (after, head_norm) = (self.is_ornate.then_some(norm), self.is_ornate.then_some(head_norm));
        let steps = HeadSteps { clip: self.is_ornate.then_some(CLIP), query_norm: head_norm, key_norm: head_norm };

        let (mut trie, mut lists) = (Trie::default(), Vec::<Vec<u32>>::new());
        for &(shared, ref sequence) in sequences {
            let mut nodes = trie.paths.last().map_or(Vec::new(), |path| path.nodes[..shared].to_vec());
            nodes.extend((trie.tokens.len() as u32..).take(sequence.len() - shared));
            trie.tokens.extend(&sequence[shared..]);
            trie.positions.extend(shared as u32..sequence.len() as u32);
            lists.push(read_positions(sequence).map(|position| nodes[position]).collect());
            trie.paths.push(Path { nodes, shared });
        }
        let embeddings: Vec<f32> =
            trie.tokens.iter().flat_map(|&token| narrow(&self.embeddings[token as usize])).collect();
        let pairs = 0..self.geometry.rotary_dim / 2;
        let rotation = |position| {
            [f64::cos, f64::sin].map(|turn| pairs.clone().map(move |pair| turn(angle(position, pair)) as f32))
        };
        backend.begin(&trie, &embeddings, &Vec::from_iter((0..trie.tokens.len()).flat_map(rotation).flatten()))?;
        if narrows {
            let kept = Vec::from_iter(std::collections::BTreeSet::from_iter(lists.concat()));
            backend.project(norm, heads, steps, Projected::KeysAndValues)?;
            backend.keep(&kept)?;
            lists.iter_mut().flatten().for_each(|node| *node = kept.binary_search(node).unwrap() as u32);
        }
        backend.project(norm, heads, steps, if narrows { Projected::Queries } else { Projected::All })?;
        backend.attend(self.attention)?;
        backend.merge(Branch::Attention, output, after)?;
        backend.expand(norm, expansion, self.activation)?;
        backend.merge(Branch::Mlp, down, after)?;
        let picks = Vec::from_iter(
            lists.iter().zip(sequences).map(|(rows, (_, sequence))| (rows[rows.len() - 1], target(sequence) as u32)),
        );
        let log_probs = backend.log_probs(norm, vocabulary, self.attention.soft_cap, &picks)?;
        Ok(backend.sums(norm, &lists)?.into_iter().zip(log_probs).collect())
    }
}

/// Sequences that branch at random depths, some of them past a block of keys.
fn branching(random: &mut Rng, longest: usize) -> Vec<(usize, Vec<u32>)> {
    let mut sequences: Vec<(usize, Vec<u32>)> = vec![(0, (0..longest).map(|_| random.u32(..16)).collect())];
    for index in 0..3 {
        let before = &sequences[index].1;
        let shared = random.usize(before.len() * (2 - index) / 3..=before.len());
        sequences.push((
            shared,
            before[..shared].iter().copied().chain((0..random.usize(1..40)).map(|_| random.u32(..16))).collect(),
        ));
    }
    sequences
}

fn cases() -> impl Iterator<Item = (Layer, Vec<(usize, Vec<u32>)>)> {
    let geometry = |hidden, intermediate, heads, kv_heads, head_dim, rotary_dim| Geometry {
        hidden,
        intermediate,
        heads,
        kv_heads,
        head_dim,
        rotary_dim,
    };
    let shapes = [
        (geometry(45, 70, 6, 2, 12, 6), Activation::Gelu, true, 300),
        (geometry(64, 1100, 3, 1, 64, 64), Activation::Silu, false, 530),
        (geometry(1058, 33, 2, 2, 128, 128), Activation::GeluTanh, true, 60),
        (geometry(32, 32, 2, 1, 256, 256), Activation::Silu, false, 1),
    ];
    let mut random = Rng::with_seed(7);
    shapes.into_iter().map(move |(geometry, activation, is_ornate, longest)| {
        (Layer::new(&mut random, geometry, activation, is_ornate), branching(&mut random, longest))
    })
}

fn settings() -> impl Iterator<Item = (Kernel, Precision)> {
    kernels().into_iter().flat_map(|kernel| [(kernel, Precision::F32), (kernel, Precision::Bf16)])
}

#[test]
fn every_kernel_matches_the_naive_twin() {
    for (layer, sequences) in cases() {
        let expected: Vec<Reading> = sequences.iter().map(|(_, sequence)| layer.naive(sequence)).collect();
        for (kernel, precision) in settings() {
            let found = layer.run(&mut *kernel.backend(layer.geometry, precision), &sequences, false).unwrap();
            for ((sum, log_prob), (expected_sum, expected_log_prob)) in found.iter().zip(&expected) {
                let off: Vec<f64> = sum.iter().zip(expected_sum).map(|(a, b)| a - b).collect();
                let errors = [
                    (dot(&off, &off) / dot(expected_sum, expected_sum)).sqrt(),
                    (log_prob / expected_log_prob - 1.0).abs(),
                ];
                let tolerance = if precision == Precision::F32 { 1e-5 } else { 1e-2 };
                assert!(
                    errors.iter().all(|&error| error < tolerance),
                    "{} {precision:?} {:?}: {errors:?}",
                    kernel.name(),
                    layer.geometry
                );
            }
        }
    }
}

#[test]
fn no_bit_depends_on_sharing_threads_or_the_rows_kept() {
    let [one, five] = [1, 5].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    for (layer, sequences) in cases() {
        for (kernel, precision) in settings() {
            let run = |sequences: &[_], narrows| {
                layer.run(&mut *kernel.backend(layer.geometry, precision), sequences, narrows).unwrap()
            };
            let alone = Vec::from_iter(
                sequences.iter().flat_map(|(_, sequence)| one.install(|| run(&[(0, sequence.clone())], false))),
            );
            assert_eq!(
                five.install(|| run(&sequences, true)),
                alone,
                "{} {precision:?} {:?}",
                kernel.name(),
                layer.geometry
            );
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn the_start_up_check_passes_the_model_of_amx() {
    assert!(crate::kernel::products_agree(Portable::<true>, Portable::<false>));
}
