//! The one forward pass. It runs any spec over a batch, on any device.
//!
//! Within a sweep, layers are the outer loop and parts the inner one. So a layer that the device has no room to hold is
//! loaded once for many parts.

mod feed_forward;
mod layer;
mod mixers;
mod rope_tables;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokenmill_kernels::{BatchLimits, Device};

use self::layer::{Pass, State};
use self::rope_tables::RopeTables;
use crate::batch::Part;
use crate::embedding::Embedding;
use crate::error::check_stop;
use crate::layers::{Layer, Loader};
use crate::memory::{self, Residency};
use crate::profile::{Profile, Timeline, Work};
use crate::read_outs::{FinalLayers, ReadOuts, Readings, Started};
use crate::{Batch, Checkpoint, Result};

/// A batch that the device has been given. Calling it waits for the values, and needs the device no longer.
pub type Pending = Box<dyn FnOnce() -> Result<(Readings, Profile)> + Send>;

/// A [`Model`] with its device's type erased.
pub(crate) trait AnyModel: Send {
    /// Loads and frees weights until the device holds these, as far as they are due.
    fn hold(&mut self, residency: Residency, added_tokens: &[u32], stop: &AtomicBool) -> Result<()>;

    fn batch_limits(&self) -> BatchLimits;

    /// Runs the batch through these layers, which for a job are all. Setting `stop` ends it at the next one.
    fn start(&mut self, batch: &Batch, layers: &[usize], stop: &AtomicBool) -> Result<Pending>;
}

pub(crate) struct Model<D: Device> {
    checkpoint: Arc<Checkpoint>,
    device: D,
    residency: Residency,
    /// Since the residency was set.
    sweeps: usize,
    /// The first layers. The others are loaded for each sweep.
    held_layers: Vec<Layer<D>>,
    held_lm_head: Option<D::Matrix>,
    embedding: Embedding<D>,
    embedding_norm: Option<D::Norm>,
    final_norm: Option<D::Norm>,
    rope_tables: RopeTables<D>,
}

/// One part of a batch, on its way through the layers.
struct Run<'a, D: Device> {
    state: State<D>,
    read_outs: ReadOuts<'a, D>,
    /// The depth of the last layer that needs every node as its input.
    narrows_at: usize,
}

impl<D: Device> Model<D> {
    /// It holds no layer yet.
    pub fn new(checkpoint: Arc<Checkpoint>, mut device: D) -> Result<Self> {
        let mut loader = Loader { device: &mut device, checkpoint: &checkpoint, prefix: &checkpoint.prefix };
        let embedding_norm = loader.optional_norm(&checkpoint.spec().embedding_norm)?;
        let final_norm = loader.optional_norm(&checkpoint.spec().final_norm)?;
        Ok(Self {
            embedding: Embedding::load(&mut device, &checkpoint, &[], false)?,
            checkpoint,
            device,
            residency: Residency::NOTHING,
            sweeps: 0,
            held_layers: Vec::new(),
            held_lm_head: None,
            embedding_norm,
            final_norm,
            rope_tables: RopeTables::default(),
        })
    }

    /// Loads those that are due, and are not there yet.
    fn load_held_weights(&mut self, stop: &AtomicBool) -> Result<()> {
        if self.sweeps < self.residency.after_sweeps {
            return Ok(());
        }
        let missing = self.held_layers.len()..self.residency.layers;
        self.held_layers.extend(Layer::load_all(&mut self.device, &self.checkpoint, missing, stop)?);
        if self.residency.lm_head && self.held_lm_head.is_none() {
            self.held_lm_head = Some(self.load_lm_head()?);
        }
        Ok(())
    }

    fn load_lm_head(&mut self) -> Result<D::Matrix> {
        Loader { device: &mut self.device, checkpoint: &self.checkpoint, prefix: "" }
            .sensitive_linear(&self.checkpoint.lm_head()?)
    }

    fn start_sweep(
        &mut self,
        batch: &Batch,
        parts: &[Part],
        layers: &[usize],
        timeline: &mut Timeline,
        stop: &AtomicBool,
    ) -> Result<Vec<Started<D>>> {
        let spec = self.checkpoint.spec();
        let mut runs = Vec::new();
        for part in parts {
            let read_outs = ReadOuts::new(batch, part, layers.len());
            let needs_all = |&index: &usize| spec.layers[index].mixer.body.needs_other_rows();
            let narrows_at = layers[..read_outs.depth].iter().rposition(needs_all).unwrap_or(0);
            let read_late = read_outs.nodes_from(read_outs.depth.min(narrows_at + 1))?;
            let state = timeline.time(Work::Embedding, 0.0, || {
                State::new(&mut self.device, spec, &self.embedding, self.embedding_norm.as_ref(), part, read_late)
            })?;
            runs.push(Run { state, read_outs, narrows_at });
        }

        self.start_reads(0, &mut runs, timeline)?;
        for depth in 0..runs.iter().map(|run| run.read_outs.depth).max().unwrap_or(0) {
            self.run_layer(layers, depth, &mut runs, timeline, stop)?;
            self.start_reads(depth + 1, &mut runs, timeline)?;
        }
        Ok(runs.into_iter().flat_map(|run| run.read_outs.started).collect())
    }

    fn run_layer(
        &mut self,
        layers: &[usize],
        depth: usize,
        runs: &mut [Run<D>],
        timeline: &mut Timeline,
        stop: &AtomicBool,
    ) -> Result<()> {
        // A layer that could be held is still in the page cache after its first sweep.
        let first_uncached = if self.sweeps == 0 { self.held_layers.len() } else { self.residency.layers };
        let Self { checkpoint, device, held_layers, embedding, rope_tables, .. } = self;
        let index = layers[depth];
        let streamed;
        let layer = match held_layers.get(index) {
            Some(layer) => layer,
            None => {
                streamed = Layer::load(device, checkpoint, index)?;
                &streamed
            }
        };
        // This layer has taken what it can use of the last one's memory.
        device.free_dropped_weights();
        let goes_on = runs.iter().any(|run| depth + 1 < run.read_outs.depth);
        std::thread::scope(|scope| {
            if goes_on && layers[depth + 1] >= first_uncached {
                // A fault here shows again when the layer is loaded.
                scope.spawn(|| checkpoint.weights.read_ahead(&checkpoint.layer_prefix(layers[depth + 1])));
            }
            for Run { state, narrows_at, .. } in runs.iter_mut().filter(|run| depth < run.read_outs.depth) {
                check_stop(stop)?;
                state.is_narrow = depth >= *narrows_at;
                Pass { device, rope_tables, timeline, embedding, index }.layer(layer, state)?;
            }
            Ok(())
        })
    }

    /// Starts the reads of the states after `depth` layers.
    fn start_reads(&mut self, depth: usize, runs: &mut [Run<D>], timeline: &mut Timeline) -> Result<()> {
        let mut streamed = None;
        if self.held_lm_head.is_none() && runs.iter().any(|run| run.read_outs.needs_lm_head(depth)) {
            streamed = Some(self.load_lm_head()?);
        }
        let lm_head = self.held_lm_head.as_ref().or(streamed.as_ref());
        let final_layers =
            FinalLayers { norm: self.final_norm.as_ref(), lm_head, logits: self.checkpoint.spec().logits };
        for Run { state, read_outs, .. } in runs {
            read_outs.start(&mut self.device, timeline, &final_layers, depth, &state.x, state.outputs().as_ref())?;
        }
        Ok(())
    }
}

impl<D: Device> AnyModel for Model<D> {
    fn hold(&mut self, residency: Residency, added_tokens: &[u32], stop: &AtomicBool) -> Result<()> {
        self.held_layers.truncate(residency.layers);
        if residency.is_streaming {
            self.held_lm_head = None;
        }
        if self.embedding.loaded_for != (added_tokens.into(), residency.embedding) {
            // The old tables go first, since two may not fit.
            self.embedding = Embedding::load(&mut self.device, &self.checkpoint, &[], false)?;
            self.embedding = Embedding::load(&mut self.device, &self.checkpoint, added_tokens, residency.embedding)?;
        }
        self.residency = residency;
        self.sweeps = 0;
        self.load_held_weights(stop)
    }

    fn batch_limits(&self) -> BatchLimits {
        memory::batch_limits(&self.device, self.checkpoint.spec())
    }

    fn start(&mut self, batch: &Batch, layers: &[usize], stop: &AtomicBool) -> Result<Pending> {
        let mut timeline = Timeline::new(self.device.clock(), batch.token_count(), batch.node_count());
        let mut started = Vec::new();
        for parts in &batch.sweeps {
            self.load_held_weights(stop)?;
            started.extend(self.start_sweep(batch, parts, layers, &mut timeline, stop)?);
            self.sweeps += 1;
        }
        // Embeddings and streamed layers have just been read from the checkpoint's files.
        self.checkpoint.weights.check_unchanged()?;

        let mut readings: Readings =
            batch.sequences.iter().map(|sequence| vec![Vec::new(); sequence.reads.len()]).collect();
        Ok(Box::new(move || {
            started.into_iter().try_for_each(|reduction| reduction.finish(&mut readings))?;
            Ok((readings, timeline.finish()?))
        }))
    }
}
