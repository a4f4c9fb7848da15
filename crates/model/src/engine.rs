//! A checkpoint loaded onto its devices.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use rayon::{ThreadPool, ThreadPoolBuilder};
use tokenmill_cuda::Cuda;
use tokenmill_kernels::{BatchLimits, Precision};

use crate::forward::{AnyModel, Model, Pending};
use crate::memory::WeightBudget;
use crate::{Batch, Checkpoint, Error, Placement, Result, Sequence, comparison};

/// A copy of the model on each device.
pub struct Engine {
    checkpoint: Arc<Checkpoint>,
    placement: Placement,
    /// What the devices had before any weights were loaded.
    free_memory: u64,
    replicas: Vec<Replica>,
    /// Those of the device with the least room, once the weights are loaded.
    limits: BatchLimits,
    is_streaming: bool,
    compared: Compared,
    /// What the user should hear of that comparison.
    comparison_note: Option<String>,
}

/// Each has threads of its own, and at least one, so that no card waits for another.
struct Replica {
    model: Mutex<Box<dyn AnyModel>>,
    pool: ThreadPool,
}

/// How much of the model the GPUs have agreed with the CPU on.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Compared {
    Nothing,
    Body,
    BodyAndLmHead,
}

impl Replica {
    fn new(model: impl AnyModel + 'static, threads: usize) -> Result<Self> {
        let pool = ThreadPoolBuilder::new().num_threads(threads.max(1)).build().map_err(Error::Threads)?;
        Ok(Self { model: Mutex::new(Box::new(model)), pool })
    }

    fn with<T: Send>(&self, work: impl FnOnce(&mut dyn AnyModel) -> T + Send) -> T {
        let model = &mut **self.model.lock().expect("no run has panicked");
        self.pool.install(|| work(model))
    }
}

fn least_limits(replicas: &[Replica]) -> BatchLimits {
    let limits = replicas.iter().map(|replica| replica.with(|model| model.batch_limits()));
    limits.min_by_key(|limits| limits.most_nodes).expect("there is a device")
}

impl Engine {
    /// It holds no layer yet. A model whose largest layer does not fit is refused before it is downloaded.
    pub fn open(checkpoint: Arc<Checkpoint>, placement: &Placement, threads: usize) -> Result<Self> {
        let free_memory = placement.free_memory()?;
        WeightBudget::new(&checkpoint, placement, false, free_memory)?;
        let mut replicas = Vec::new();
        for gpu in &placement.gpus {
            let model = Model::new(checkpoint.clone(), Cuda::new(gpu, placement.arithmetic())?)?;
            replicas.push(Replica::new(model, threads / placement.gpus.len())?);
        }
        if replicas.is_empty() {
            replicas
                .push(Replica::new(Model::new(checkpoint.clone(), placement.cpu_in(placement.precision))?, threads)?);
        }
        Ok(Self {
            checkpoint,
            placement: placement.clone(),
            free_memory,
            limits: least_limits(&replicas),
            is_streaming: false,
            replicas,
            compared: Compared::Nothing,
            comparison_note: None,
        })
    }

    /// Readies the engine for a job's reads and tokens. What is loaded already stays, as far as there is room.
    ///
    /// Returns what the user should hear of streaming and of rounding.
    pub fn prepare(&mut self, with_lm_head: bool, added_tokens: &[u32], stop: &AtomicBool) -> Result<Vec<String>> {
        let budget = WeightBudget::new(&self.checkpoint, &self.placement, with_lm_head, self.free_memory)?;
        let residency = budget.residency();
        std::thread::scope(|scope| {
            let hold = |replica| {
                scope.spawn(move || Replica::with(replica, |model| model.hold(residency, added_tokens, stop)))
            };
            let loading = Vec::from_iter(self.replicas.iter().map(hold));
            loading.into_iter().try_for_each(|thread| thread.join().expect("loading does not panic"))
        })?;
        self.limits = least_limits(&self.replicas);
        self.is_streaming = residency.is_streaming;
        self.checkpoint.weights.check_unchanged()?;
        let needed = if with_lm_head { Compared::BodyAndLmHead } else { Compared::Body };
        if !self.placement.gpus.is_empty() && self.compared < needed {
            self.comparison_note = self.compare_with_cpu(with_lm_head, stop)?;
            self.compared = needed;
        }
        Ok(budget.note().into_iter().chain(self.comparison_note.clone()).collect())
    }

    pub fn replica_count(&self) -> usize {
        self.replicas.len()
    }

    /// How many nodes a batch should have. A larger one is cut into parts that fit every device.
    pub fn target_nodes(&self) -> usize {
        if self.is_streaming { self.limits.streaming_nodes } else { self.limits.target_nodes }
    }

    pub fn part_limits(&self) -> BatchLimits {
        self.limits
    }

    /// Does the part of a batch's work that needs no device, on the calling thread alone. It takes at least one sequence.
    pub fn stage<'a>(&self, sequences: Vec<&'a Sequence>) -> Result<Batch<'a>> {
        // Only a streamed layer gains from serving several parts.
        let sweep_nodes = if self.is_streaming { self.limits.streaming_nodes } else { 0 };
        Batch::new(sequences, self.checkpoint.spec(), self.limits, sweep_nodes)
    }

    /// Gives a batch to one of the replicas. A GPU can be given the next while it works on this one.
    ///
    /// Setting `stop` ends it at the next layer.
    pub fn start(&self, replica: usize, batch: &Batch, stop: &AtomicBool) -> Result<Pending> {
        let layers = Vec::from_iter(0..self.checkpoint.spec().layer_count());
        self.replicas[replica].with(|model| model.start(batch, &layers, stop))
    }

    /// Refuses a GPU that does not give what the CPU does. The CPU has no FP8, so that is compared with bf16.
    fn compare_with_cpu(&self, with_lm_head: bool, stop: &AtomicBool) -> Result<Option<String>> {
        let spec = self.checkpoint.spec();
        let layers = comparison::layers(spec);
        let sequences = comparison::sequences(spec, with_lm_head);
        let batch = self.stage(sequences.iter().collect())?;
        let on_cpu = |precision| {
            let mut model = Model::new(self.checkpoint.clone(), self.placement.cpu_in(precision))?;
            let (readings, _) = self.replicas[0].pool.install(|| model.start(&batch, &layers, stop))?()?;
            Ok::<_, Error>(readings)
        };
        let expected = on_cpu(self.placement.precision)?;
        let tolerance = comparison::tolerance(spec, &self.placement);
        let mut largest_error = 0.0;
        let mut of_rounding = None;
        for (replica, gpu) in self.replicas.iter().zip(&self.placement.gpus) {
            let (found, _) = replica.with(|model| model.start(&batch, &layers, stop))?()?;
            let error = comparison::largest_error(&sequences, &found, &expected);
            // Some trained models magnify any rounding, so that two devices differ although both are right.
            if error > tolerance && of_rounding.is_none() {
                of_rounding = Some(comparison::largest_error(&sequences, &expected, &on_cpu(Precision::F32)?));
            }
            let limit = tolerance + comparison::ROUNDING_MULTIPLE * of_rounding.unwrap_or(0.0);
            if error > limit || error.is_nan() || limit.is_nan() {
                return Err(Error::Mismatch { gpu: gpu.name.clone(), error });
            }
            largest_error = error.max(largest_error);
        }
        let note = |rounded: &str, exact: &str, error: f64| {
            let percent = 100.0 * error;
            format!(
                "{rounded} differs from {exact} by {percent:.1}% on a trial text, after {} of the layers",
                layers.len()
            )
        };
        if self.placement.has_fp8_products {
            return Ok(Some(note("fp8", "bf16", largest_error)));
        }
        Ok(of_rounding.map(|error| note("bf16", "f32", error) + ". This model may need `--dtype f32`"))
    }
}
