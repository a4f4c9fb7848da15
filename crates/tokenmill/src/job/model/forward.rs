//! The forward pass of either engine, as a job uses it.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use tokenmill_model::{Engine, ExternalModel, ModelFacts, PartLimits, Profile, Readings, Sequence};

use crate::{Error, Result};

/// As the Python package's `packing.py` has it.
const LONGEST_BRANCHED_ROW: usize = 8192;

pub(super) trait Forward: Sync {
    fn replica_count(&self) -> usize;

    /// How many nodes a batch should have.
    fn target_nodes(&self) -> usize;

    /// How many a job's last batch may have.
    fn last_batch_nodes(&self) -> usize {
        self.target_nodes()
    }

    /// Those of the parts that it cuts a batch into.
    fn part_limits(&self) -> PartLimits;

    /// It takes at least one sequence, and waits for a free replica.
    fn run(&self, sequences: Vec<&Sequence>, stop: &AtomicBool) -> Result<(Readings, Profile)>;
}

pub(super) struct Native<'a> {
    engine: &'a Engine,
    replicas: FreeReplicas,
}

impl<'a> Native<'a> {
    pub fn new(engine: &'a Engine) -> Self {
        Self { engine, replicas: FreeReplicas::new(engine.replica_count()) }
    }
}

impl Forward for Native<'_> {
    fn replica_count(&self) -> usize {
        self.engine.replica_count()
    }

    fn target_nodes(&self) -> usize {
        self.engine.target_nodes()
    }

    fn last_batch_nodes(&self) -> usize {
        self.engine.last_batch_nodes()
    }

    fn part_limits(&self) -> PartLimits {
        self.engine.part_limits()
    }

    fn run(&self, sequences: Vec<&Sequence>, stop: &AtomicBool) -> Result<(Readings, Profile)> {
        let staged = self.engine.stage(sequences)?;
        let pending = self.replicas.with_one(|replica| self.engine.start(replica, &staged, stop))?;
        Ok(pending()?)
    }
}

pub(super) struct External<'a> {
    model: &'a dyn ExternalModel,
    free: FreeReplicas,
    facts: &'a ModelFacts,
}

impl<'a> External<'a> {
    pub fn new(model: &'a dyn ExternalModel, facts: &'a ModelFacts) -> Self {
        Self { model, free: FreeReplicas::new(1), facts }
    }
}

impl Forward for External<'_> {
    fn replica_count(&self) -> usize {
        1
    }

    /// Its batches are large, so that it finds texts of like length to run together.
    fn target_nodes(&self) -> usize {
        if self.facts.device.starts_with("cpu") { 8192 } else { 65_536 }
    }

    fn part_limits(&self) -> PartLimits {
        let nodes = LONGEST_BRANCHED_ROW;
        PartLimits { target_nodes: nodes, grown_nodes: nodes, most_nodes: nodes }
    }

    fn run(&self, sequences: Vec<&Sequence>, stop: &AtomicBool) -> Result<(Readings, Profile)> {
        let is_stopped = || stop.load(std::sync::atomic::Ordering::Relaxed);
        let failure = |cause| if is_stopped() { Error::Interrupted } else { Error::Failed(cause) };
        let run = |_| if is_stopped() { Err(Error::Interrupted) } else { self.model.run(&sequences).map_err(failure) };
        let (readings, tokens_computed) = self.free.with_one(run)?;
        let tokens = sequences.iter().map(|sequence| sequence.tokens.len() as u64).sum();
        Ok((readings, Profile { tokens, tokens_computed, ..Profile::default() }))
    }
}

/// They take turns. A batch that waits for one is not overtaken, so a stop discards little finished work.
struct FreeReplicas {
    give_back: SyncSender<usize>,
    take: Mutex<Receiver<usize>>,
}

impl FreeReplicas {
    fn new(count: usize) -> Self {
        let (give_back, take) = sync_channel(count);
        for replica in 0..count {
            give_back.send(replica).expect("there is room for each");
        }
        Self { give_back, take: Mutex::new(take) }
    }

    fn with_one<T>(&self, work: impl FnOnce(usize) -> T) -> T {
        let replica = self.take.lock().expect("no wait has panicked").recv().expect("the sender lives as long");
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(replica)));
        self.give_back.send(replica).expect("the receiver lives as long");
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
