//! `linear_heads` and `attention`, which only together give something to read.

use std::sync::Arc;

use fastrand::Rng;

use super::naive::{self, Dense, Table};
use super::{assert_close, branching, download, on_every_device, upload, with_threads};
use crate::{Attention, Cpu, Device, HeadSteps, Input, Nodes, Norm, RelativeScores, ScoreTerms, Trie, Weights};

const HIDDEN: usize = 45;
const TOKENS: u32 = 16;

#[derive(Clone, Copy, PartialEq)]
enum QkNorm {
    None,
    EachHead,
    AcrossHeads,
}

struct Layer {
    kv_heads: usize,
    head_dim: usize,
    rotary_dim: usize,
    clip: Option<f32>,
    attention: Attention,
    sinks: Option<Vec<f64>>,
    /// Whether the embeddings, as queries and as keys, are also a table for the distances.
    is_relative: bool,
    embeddings: Table,
    /// Of the queries, the keys and the values.
    projections: [Dense; 3],
    norms: [Option<Norm>; 3],
}

fn angle(position: usize, pair: usize) -> f64 {
    position as f64 / 3f64.powi(pair as i32 % 7)
}

fn bucket(distance: i32) -> u32 {
    (distance / 3).rem_euclid(TOKENS as i32) as u32
}

impl Layer {
    /// One with norms has every other optional step too.
    fn new(random: &mut Rng, [heads, kv_heads, head_dim, rotary_dim]: [usize; 4], qk_norm: QkNorm) -> Self {
        let has_steps = qk_norm != QkNorm::None;
        let mut norm = |heads: usize| match qk_norm {
            QkNorm::None => None,
            QkNorm::EachHead => Some(naive::random_norm(random, head_dim)),
            QkNorm::AcrossHeads => Some(naive::random_norm(random, heads * head_dim)),
        };
        Self {
            kv_heads,
            head_dim,
            rotary_dim,
            clip: has_steps.then_some(1.5),
            attention: Attention {
                scale: (head_dim as f32).powf(-0.5),
                soft_cap: has_steps.then_some(2.0),
                window: has_steps.then_some(45),
                is_causal: true,
            },
            norms: [norm(heads), norm(kv_heads), None],
            sinks: has_steps.then(|| naive::numbers(random, heads, 3.0)),
            is_relative: false,
            embeddings: naive::table(random, TOKENS as usize, HIDDEN),
            projections: [heads, kv_heads, kv_heads].map(|count| Dense::new(random, count * head_dim, HIDDEN)),
        }
    }

    fn naive_heads(&self, part: usize, token: u32, position: usize) -> Table {
        let mut values = self.projections[part].apply(&self.embeddings[token as usize]);
        if let Some(norm) = &self.norms[part] {
            values = values.chunks(norm.weight.len()).flat_map(|run| naive::norm(norm, run)).collect();
        }
        let limit = self.clip.map_or(f64::MAX, f64::from);
        values.iter_mut().for_each(|value| *value = value.clamp(-limit, limit));
        let half = if part == 2 { 0 } else { self.rotary_dim / 2 };
        for head in values.chunks_mut(self.head_dim) {
            for pair in 0..half {
                let (sin, cos) = angle(position, pair).sin_cos();
                let turned = head[pair] * cos - head[pair + half] * sin;
                head[pair + half] = head[pair + half] * cos + head[pair] * sin;
                head[pair] = turned;
            }
        }
        values.chunks(self.head_dim).map(Vec::from).collect()
    }

    fn naive(&self, sequence: &[u32]) -> Table {
        let [queries, keys, values] = [0, 1, 2].map(|part| {
            Vec::from_iter(sequence.iter().enumerate().map(|(at, &token)| self.naive_heads(part, token, at)))
        });
        let by_bucket =
            Vec::from_iter((0..TOKENS).map(|token| [0, 1].map(|part| self.naive_heads(part, token, token as usize))));
        let output = |position: usize| {
            let is_near = |at: &usize| at.abs_diff(position) < self.attention.window.unwrap_or(usize::MAX);
            let seen = (0..if self.attention.is_causal { position + 1 } else { sequence.len() }).filter(is_near);
            let mut output = Vec::new();
            for (head, query) in queries[position].iter().enumerate() {
                let kv_head = head * self.kv_heads / queries[position].len();
                let scaled = |at: usize| {
                    let mut score = naive::dot(query, &keys[at][kv_head]);
                    if self.is_relative {
                        let [as_query, as_key] = &by_bucket[bucket(position as i32 - at as i32) as usize];
                        score += naive::dot(query, &as_key[head]) + naive::dot(&keys[at][head], &as_query[head]);
                    }
                    f64::from(self.attention.scale) * score
                };
                let scores =
                    Vec::from_iter(seen.clone().map(|at| naive::soft_cap(scaled(at), self.attention.soft_cap)));
                let sink = self.sinks.iter().map(|sinks| sinks[head]);
                let total = naive::log_sum_exp(&Vec::from_iter(scores.iter().copied().chain(sink)));
                let mut sums = vec![0.0; self.head_dim];
                for (at, score) in seen.clone().zip(scores) {
                    let weight = (score - total).exp();
                    sums.iter_mut().zip(&values[at][kv_head]).for_each(|(sum, value)| *sum += weight * value);
                }
                output.extend(sums);
            }
            output
        };
        read_positions(sequence).map(output).collect()
    }

    /// Each sequence's outputs at [`read_positions`]. With `queries_all`, the other nodes have queries too.
    fn run(&self, device: &mut Cpu, sequences: &[Vec<u32>], queries_all: bool) -> Vec<Table> {
        let parts = self.projections.iter().map(Dense::linear).collect();
        let weights = Weights::Heads { parts, kv_heads: self.kv_heads, head_dim: self.head_dim };
        let matrix = device.load_matrix(&weights).unwrap();
        let norms = self.norms.each_ref().map(|norm| norm.as_ref().map(|norm| device.load_norm(norm).unwrap()));
        let make_trie = if self.attention.is_causal { Trie::new } else { Trie::unshared };
        let trie = Arc::new(make_trie(&Vec::from_iter(sequences.iter().map(Vec::as_slice))).unwrap());
        let rotation = |position| {
            let angles = (0..self.rotary_dim / 2).map(|pair| angle(position, pair));
            angles.clone().map(f64::cos).chain(angles.map(f64::sin)).collect()
        };
        let rope = upload(device, &(0..trie.depth().max(TOKENS as usize)).map(rotation).collect());
        let steps = [0, 1, 2].map(|part| HeadSteps {
            norm: norms[part].as_ref(),
            clip: self.clip,
            rope: (part < 2).then_some(&rope),
        });

        let read_nodes =
            |index: usize| Vec::from_iter(read_positions(&sequences[index]).map(|at| trie.nodes_of(index)[at]));
        let queried = if queries_all {
            Nodes::all(&trie)
        } else {
            Nodes::some(&trie, (0..sequences.len()).flat_map(read_nodes).collect()).unwrap()
        };
        let embeddings = upload(device, &self.embeddings);
        let x = device.gather(&embeddings, trie.tokens()).unwrap();
        let x_queried = device.gather(&x, queried.ids()).unwrap();
        let all = device.upload_nodes(Nodes::all(&trie)).unwrap();
        let nodes = device.upload_nodes(queried.clone()).unwrap();
        let heads = if queries_all {
            device.linear_heads(Input::plain(&x), &matrix, &all, 0, &steps).unwrap()
        } else {
            let mut heads = device.linear_heads(Input::plain(&x_queried), &matrix, &nodes, 0, &steps[..1]).unwrap();
            heads.extend(device.linear_heads(Input::plain(&x), &matrix, &all, 1, &steps[1..]).unwrap());
            heads
        };
        let tables = self.is_relative.then(|| {
            let each_token = Arc::new(Trie::new(&[&Vec::from_iter(0..TOKENS)]).unwrap());
            let each_token = device.upload_nodes(Nodes::all(&each_token)).unwrap();
            device.linear_heads(Input::plain(&embeddings), &matrix, &each_token, 0, &steps[..2]).unwrap()
        });
        let depth = trie.depth() as i32;
        let bucket_of_distance = &Vec::from_iter((1 - depth..depth).map(bucket));
        let relative = tables.as_ref().map(|tables| RelativeScores {
            keys: Some(&tables[1]),
            queries: Some(&tables[0]),
            bucket_of_distance,
        });
        let sinks = self.sinks.as_ref().map(|sinks| upload(device, &vec![sinks.clone()]));
        let output = device
            .attention(
                &nodes,
                &heads[0],
                &heads[1],
                &heads[2],
                ScoreTerms { sinks: sinks.as_ref(), relative },
                self.attention,
            )
            .unwrap();
        let output = download(device, &output);
        let row = |node| output[queried.row_of(node).unwrap() as usize].clone();
        (0..sequences.len()).map(|index| read_nodes(index).into_iter().map(row).collect()).collect()
    }
}

fn read_positions(sequence: &[u32]) -> impl Iterator<Item = usize> + use<> {
    (0..sequence.len()).rev().step_by(7)
}

fn cases() -> Vec<(Layer, Vec<Vec<u32>>)> {
    let mut random = Rng::with_seed(7);
    let cases = [
        ([6, 2, 12, 6], QkNorm::EachHead, 300),
        ([6, 2, 13, 12], QkNorm::AcrossHeads, 70),
        ([3, 1, 64, 64], QkNorm::None, 530),
        ([2, 2, 128, 128], QkNorm::AcrossHeads, 60),
        ([2, 1, 256, 256], QkNorm::None, 1),
    ];
    cases
        .map(|(sizes, norm, longest)| (Layer::new(&mut random, sizes, norm), branching(&mut random, TOKENS, longest)))
        .into()
}

/// Those, paths that part at many places, and layers that see in both directions.
fn all_cases() -> Vec<(Layer, Vec<Vec<u32>>)> {
    let random = &mut Rng::with_seed(8);
    let mut all = cases();
    // Each path leaves the one before it a little later, so its keys lie in many runs.
    let comb = Vec::from_iter((1..9).map(|path| [vec![1; 37 * path], vec![0; 9]].concat()));
    for window in [None, Some(70)] {
        let mut layer = Layer::new(random, [2, 1, 40, 40], QkNorm::None);
        layer.attention.window = window;
        all.push((layer, comb.clone()));
    }
    for (qk_norm, is_relative) in [(QkNorm::None, true), (QkNorm::EachHead, false)] {
        let mut layer = Layer { is_relative, ..Layer::new(random, [2, 2, 20, 20], qk_norm) };
        layer.attention.is_causal = false;
        all.push((layer, branching(random, TOKENS, 280)));
    }
    all
}

#[test]
fn it_matches_the_naive_twin() {
    for (layer, sequences) in all_cases() {
        let expected: Vec<Table> = sequences.iter().map(|sequence| layer.naive(sequence)).collect();
        on_every_device(|device, _| {
            for (found, expected) in layer.run(device, &sequences, true).iter().zip(&expected) {
                assert_close(device, &found.concat(), &expected.concat());
            }
        });
    }
}

#[test]
fn no_bit_depends_on_sharing_threads_or_the_rows_queried() {
    for (layer, sequences) in all_cases() {
        on_every_device(|device, _| {
            let alone =
                with_threads(1, || Vec::from_iter(sequences.chunks(1).flat_map(|own| layer.run(device, own, true))));
            assert_eq!(with_threads(5, || layer.run(device, &sequences, false)), alone);
        });
    }
}

#[test]
fn a_value_that_is_not_finite_reaches_only_the_queries_that_see_it() {
    for (mut layer, _) in cases() {
        for fault in [f64::NAN, f64::INFINITY] {
            layer.clip = None;
            layer.embeddings[0][0] = fault;
            // The faulty sequence sorts first, so the nodes that both share are computed on its path.
            let sequences = [&[0][..], &[1; 6]].map(|ending| [&[3, 4, 5, 6, 7, 8, 9, 10], ending].concat());
            on_every_device(|device, _| {
                let together = layer.run(device, &sequences, true);
                assert_eq!(together[1], layer.run(device, &sequences[1..], true)[0]);
                assert!(together[0][0].iter().all(|value| value.is_nan()));
                assert!(together[0][1].iter().all(|value| value.is_finite()));
            });
        }
    }
}
