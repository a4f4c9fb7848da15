//! A checkpoint loaded onto its devices.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use rayon::{ThreadPool, ThreadPoolBuilder};
use tokenmill_cuda::Cuda;
use tokenmill_kernels::{BatchLimits, Precision};

use crate::forward::{AnyModel, Model, Pending};
use crate::memory::{LEAST_GROWTH, WeightBudget, grown_nodes, lone_sweep_nodes};
use crate::{Batch, Checkpoint, Dtype, Error, PartLimits, Placement, Result, Sequence, comparison};

/// Fresh memory for all the weights costs at least what reading them once more does. In a virtual machine it can cost
/// ten times as much. Halfway between, neither kind of machine loses much.
const MOST_SWEEPS_OF_A_SHORT_JOB: usize = 5;

/// What a job asks of an [`Engine`].
pub struct Demand<'a> {
    pub with_lm_head: bool,
    pub added_tokens: &'a [u32],
    /// All that the engine will be given, if no other job follows.
    pub remaining_tokens: Option<u64>,
    /// How many layers its deepest read needs, if no other job follows.
    pub depth: Option<usize>,
}

/// A copy of the model on each device.
pub struct Engine {
    checkpoint: Arc<Checkpoint>,
    placement: Placement,
    /// What the devices had before any weights were loaded.
    free_memory: u64,
    replicas: Vec<Replica>,
    /// Those of the device with the least room, once the weights are loaded.
    limits: BatchLimits,
    /// For [`PartLimits`], where the CPU runs the model.
    grown_nodes: Option<usize>,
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
            grown_nodes: None,
            is_streaming: false,
            replicas,
            compared: Compared::Nothing,
            comparison_note: None,
        })
    }

    /// Readies the engine for a job's reads and tokens. What is loaded already stays, as far as there is room.
    ///
    /// Returns what the user should hear of streaming and of rounding.
    pub fn prepare(&mut self, demand: &Demand, stop: &AtomicBool) -> Result<Vec<String>> {
        let Demand { with_lm_head, added_tokens, .. } = *demand;
        let mut budget = WeightBudget::new(&self.checkpoint, &self.placement, with_lm_head, self.free_memory)?;
        budget.stop_after(demand.depth.unwrap_or(usize::MAX));
        self.checkpoint.fetch(with_lm_head, stop)?;
        let mut residency = budget.residency();
        let is_short = self.is_short(demand);
        if is_short {
            // Whole rows can take one sweep more than their tokens fill. Dropped rows or large columns can take many.
            residency.after_sweeps = MOST_SWEEPS_OF_A_SHORT_JOB + 1;
            residency.is_streaming = true;
        }
        std::thread::scope(|scope| {
            let hold = |replica| {
                scope.spawn(move || Replica::with(replica, |model| model.hold(residency, added_tokens, stop)))
            };
            let loading = Vec::from_iter(self.replicas.iter().map(hold));
            loading.into_iter().try_for_each(|thread| thread.join().expect("loading does not panic"))
        })?;
        self.limits = least_limits(&self.replicas);
        if self.placement.gpus.is_empty() {
            let (spec, free) = (self.checkpoint.spec(), self.placement.free_memory()?);
            self.grown_nodes = Some(grown_nodes(spec, self.placement.precision, self.limits.target_nodes, free));
        }
        self.is_streaming = residency.is_streaming;
        self.checkpoint.weights.check_unchanged()?;
        let needed = if with_lm_head { Compared::BodyAndLmHead } else { Compared::Body };
        if !self.placement.gpus.is_empty() && self.compared < needed {
            self.comparison_note = self.compare_with_cpu(with_lm_head, stop)?;
            self.compared = needed;
        }
        // More memory would not have made a short job faster.
        let streaming_note = budget.note().filter(|_| !is_short);
        Ok(streaming_note.into_iter().chain(self.comparison_note.clone()).collect())
    }

    /// Whether the job would use its weights too few times to gain from holding them. A user's own cap always decides.
    fn is_short(&self, demand: &Demand) -> bool {
        let most_tokens = (MOST_SWEEPS_OF_A_SHORT_JOB * self.limits.streaming_nodes) as u64;
        let has_few_tokens = demand.remaining_tokens.is_some_and(|tokens| tokens <= most_tokens);
        has_few_tokens && self.placement.gpus.is_empty() && self.placement.weight_memory.is_none()
    }

    pub fn replica_count(&self) -> usize {
        self.replicas.len()
    }

    /// How many nodes a batch should have. A larger one is cut into parts that fit every device.
    pub fn target_nodes(&self) -> usize {
        if self.is_streaming { self.limits.streaming_nodes } else { self.limits.target_nodes }
    }

    /// How many a job's last batch may have. A batch for a few last rows would load each streamed layer again.
    pub fn last_batch_nodes(&self) -> usize {
        let spares_time = self.is_streaming && self.replicas.len() == 1;
        if spares_time { lone_sweep_nodes(self.target_nodes()) } else { self.target_nodes() }
    }

    pub fn part_limits(&self) -> PartLimits {
        let BatchLimits { target_nodes, most_nodes, .. } = self.limits;
        PartLimits { target_nodes, grown_nodes: self.grown_nodes.unwrap_or(LEAST_GROWTH * target_nodes), most_nodes }
    }

    /// Does the part of a batch's work that needs no device, on the calling thread alone. It takes at least one sequence.
    pub fn stage<'a>(&self, sequences: Vec<&'a Sequence>) -> Result<Batch<'a>> {
        // Only a streamed layer gains from serving several parts.
        let sweep_nodes = if self.is_streaming { self.limits.streaming_nodes } else { 0 };
        Batch::new(sequences, self.checkpoint.spec(), self.part_limits(), sweep_nodes)
    }

    /// Gives a batch to one of the replicas. A GPU can be given the next while it works on this one.
    ///
    /// Setting `stop` ends it at the next layer.
    pub fn start(&self, replica: usize, batch: &Batch, stop: &AtomicBool) -> Result<Pending> {
        let layers = Vec::from_iter(0..self.checkpoint.spec().layer_count());
        self.replicas[replica].with(|model| model.start(batch, &layers, stop))
    }

    /// Refuses a GPU that does not give what the CPU does in f32, or in bf16 if it multiplies in FP8.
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
        let dtype = self.placement.dtype();
        let expected = on_cpu(if dtype == Dtype::Fp8 { Precision::Bf16 } else { Precision::F32 })?;
        let mut errors = Vec::new();
        for (replica, gpu) in self.replicas.iter().zip(&self.placement.gpus) {
            let (found, _) = replica.with(|model| model.start(&batch, &layers, stop))?()?;
            errors.push((comparison::largest_error(&sequences, &found, &expected), gpu));
        }
        let (error, gpu) = errors.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).expect("the model is on a GPU");

        let mut limit = comparison::tolerance(spec, &self.placement);
        // Some trained models magnify any rounding, so that a sound card is far from f32.
        let may_magnify = dtype == Dtype::Bf16 && error > limit;
        if may_magnify {
            limit += comparison::allowance(comparison::largest_error(&sequences, &on_cpu(Precision::Bf16)?, &expected));
        }
        if error > limit || error.is_nan() {
            return Err(Error::Mismatch { gpu: gpu.name.clone(), error, remedy: comparison::remedy(dtype) });
        }
        let difference = format!("by {:.1}% on a trial text, after {} of the layers", 100.0 * error, layers.len());
        if dtype == Dtype::Fp8 {
            return Ok(Some(format!("fp8 differs from bf16 {difference}")));
        }
        Ok(may_magnify.then(|| format!("bf16 differs from f32 {difference}. This model may need `--dtype f32`")))
    }
}
