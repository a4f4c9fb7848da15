//! The one decoder. It runs over a trie on any back end, and reduces its states to what was asked for.

use std::sync::atomic::{AtomicBool, Ordering};

use tokenmill_kernels::{Backend, Branch, MatrixId, NormId, Projected, Trie};

use crate::batch::{Batch, Read, Sequence};
use crate::config::Wiring;
use crate::layer::{Layer, Loader};
use crate::profile::{Profile, Work};
use crate::{Checkpoint, Config, Error, Result};

/// For each sequence, the values of each of its reads.
pub type Readings = Vec<Vec<Vec<f64>>>;

pub(crate) struct Decoder {
    config: Config,
    pub backend: Box<dyn Backend>,
    layers: Vec<Layer>,
    final_norm: NormId,
    vocabulary_head: Option<MatrixId>,
    rotations: Vec<f32>,
}

/// One read of one sequence, with the nodes whose states it takes.
struct Request<'a> {
    sequence: &'a Sequence,
    read: &'a Read,
    nodes: &'a [u32],
    values: Vec<f64>,
}

impl Decoder {
    pub fn load(
        checkpoint: &Checkpoint,
        mut backend: Box<dyn Backend>,
        layers: usize,
        stop: &AtomicBool,
    ) -> Result<Self> {
        let config = checkpoint.config.clone();
        let mut loader = Loader { checkpoint, backend: &mut *backend };
        let layers = (0..layers).map(|index| check(stop).and_then(|()| loader.layer(index)));
        let layers = layers.collect::<Result<_>>()?;
        let final_norm = loader.norm(checkpoint.body.final_norm.as_ref())?;
        Ok(Self { config, backend, layers, final_norm, vocabulary_head: None, rotations: Vec::new() })
    }

    pub fn load_vocabulary_head(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        if self.vocabulary_head.is_none() {
            let mut loader = Loader { checkpoint, backend: &mut *self.backend };
            self.vocabulary_head = Some(loader.plain(&checkpoint.vocabulary_head()?)?);
        }
        Ok(())
    }

    /// Runs the first `layers` layers, or all if there are fewer.
    pub fn run(&mut self, batch: &Batch, layers: usize, stop: &AtomicBool) -> Result<(Readings, Profile)> {
        let (Batch { sequences, trie, path_of, embedded }, layers) = (batch, layers.min(self.layers.len()));
        let mut requests = Vec::new();
        for (&sequence, &path) in sequences.iter().zip(path_of) {
            let nodes = |read: &Read| &trie.paths[path].nodes[read.positions()];
            requests.extend(sequence.reads.iter().map(|read| Request {
                sequence,
                read,
                nodes: nodes(read),
                values: Vec::new(),
            }));
        }
        let mut kept: Vec<u32> = requests.iter().flat_map(|request| request.nodes).copied().collect();
        kept.sort_unstable();
        kept.dedup();
        let mut profile = Profile::new(&self.config, sequences, trie, &kept);

        profile.time(Work::Embedding, || self.begin(trie, embedded))?;
        for index in 0..layers {
            check(stop)?;
            let is_layered = |read: &Read| matches!(read, Read::EveryLayer(_));
            profile.time(Work::ReadOut, || self.read_sums(&mut requests, is_layered, |node| node))?;
            let is_last = index + 1 == layers;
            self.run_layer(index, is_last.then_some(&kept), &mut profile)?;
        }

        let row_of = |node| kept.partition_point(|&other| other < node) as u32;
        let is_sum = |read: &Read| !matches!(read, Read::LogProb(_));
        profile.time(Work::ReadOut, || self.read_sums(&mut requests, is_sum, row_of))?;
        profile.time(Work::Vocabulary, || self.read_log_probs(&mut requests, row_of))?;
        let mut values = requests.into_iter().map(|request| request.values);
        Ok((sequences.iter().map(|sequence| values.by_ref().take(sequence.reads.len()).collect()).collect(), profile))
    }

    fn begin(&mut self, trie: &Trie, embedded: &[f32]) -> Result<()> {
        let depth = trie.paths.iter().map(|path| path.nodes.len()).max().unwrap_or(0);
        self.config.rope.extend(&mut self.rotations, depth);
        Ok(self.backend.begin(trie, embedded, &self.rotations[..depth * self.config.geometry.rotary_dim])?)
    }

    /// Where `kept` is given, the other nodes give only their keys and values.
    fn run_layer(&mut self, index: usize, kept: Option<&[u32]>, profile: &mut Profile) -> Result<()> {
        let (layer, backend, activation) = (&self.layers[index], &mut *self.backend, self.config.activation);
        let project = |backend: &mut dyn Backend, part| {
            backend.project(layer.before_attention, layer.heads, layer.head_steps, part)
        };
        profile.time(Work::Projections, || match kept {
            None => project(backend, Projected::All),
            Some(kept) => {
                project(backend, Projected::KeysAndValues)?;
                backend.keep(kept)?;
                project(backend, Projected::Queries)
            }
        })?;
        profile.time(Work::Attention, || backend.attend(layer.attention))?;

        let is_parallel = self.config.wiring == Wiring::NeoX { parallel: true };
        if is_parallel {
            profile.time(Work::Mlp, || backend.expand(layer.before_mlp, layer.expansion, activation))?;
        }
        profile.time(Work::Projections, || {
            backend.merge(Branch::Attention, layer.attention_output, layer.after_attention)
        })?;
        if !is_parallel {
            profile.time(Work::Mlp, || backend.expand(layer.before_mlp, layer.expansion, activation))?;
        }
        Ok(profile.time(Work::Mlp, || backend.merge(Branch::Mlp, layer.contraction, layer.after_mlp))?)
    }

    /// Appends to each wanted request the sum of its states as they are now.
    fn read_sums(
        &mut self,
        requests: &mut [Request],
        wanted: impl Fn(&Read) -> bool,
        row_of: impl Fn(u32) -> u32,
    ) -> Result<()> {
        let requests: Vec<_> = requests.iter_mut().filter(|request| wanted(request.read)).collect();
        if !requests.is_empty() {
            let lists: Vec<_> =
                requests.iter().map(|request| request.nodes.iter().map(|&node| row_of(node)).collect()).collect();
            for (request, sum) in requests.into_iter().zip(self.backend.sums(self.final_norm, &lists)?) {
                request.values.extend(sum);
            }
        }
        Ok(())
    }

    fn read_log_probs(&mut self, requests: &mut [Request], row_of: impl Fn(u32) -> u32) -> Result<()> {
        let picks_of = |request: &Request| -> Option<Vec<(u32, u32)>> {
            let Read::LogProb(targets) = request.read else { return None };
            Some(
                request
                    .nodes
                    .iter()
                    .map(|&node| row_of(node))
                    .zip(request.sequence.tokens[targets.clone()].to_vec())
                    .collect(),
            )
        };
        let mut picks: Vec<_> = requests.iter().filter_map(picks_of).flatten().collect();
        if picks.is_empty() {
            return Ok(());
        }
        picks.sort_unstable();
        picks.dedup();
        if let Some(&(_, token)) = picks.iter().find(|(_, token)| *token as usize >= self.config.vocabulary) {
            return Err(Error::Token { token, vocabulary: self.config.vocabulary });
        }
        let head = self.vocabulary_head.expect("the job has loaded the vocabulary head");
        let log_probs = self.backend.log_probs(self.final_norm, head, self.config.logit_cap, &picks)?;
        for request in requests {
            if let Some(own) = picks_of(request) {
                request
                    .values
                    .push(own.iter().map(|pick| log_probs[picks.partition_point(|other| other < pick)]).sum());
            }
        }
        Ok(())
    }
}

fn check(stop: &AtomicBool) -> Result<()> {
    if stop.load(Ordering::Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
}
