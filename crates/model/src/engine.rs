//! A checkpoint loaded onto its devices.

use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard};

use tokenmill_kernels::Precision;

use crate::decoder::{Decoder, Readings};
use crate::embedding::Embedding;
use crate::{Batch, Checkpoint, Error, Placement, Profile, Read, Result, Sequence};

/// The layers that a GPU and the CPU both run before the GPU is trusted. The last layer of a pass differs from the rest.
const PROOF_LAYERS: usize = 2;

/// One decoder for each device. Every call works on the threads of the rayon pool that it is made in.
pub struct Engine {
    placement: Placement,
    embedding: Embedding,
    decoders: Vec<Mutex<Decoder>>,
    /// Whether the GPUs have agreed with the CPU, and if so whether on log-probabilities too.
    proven: Option<bool>,
}

impl Engine {
    pub fn load(checkpoint: &Checkpoint, placement: &Placement, stop: &AtomicBool) -> Result<Self> {
        let config = &checkpoint.config;
        let on_cards = placement.cards.iter().map(|card| card.backend(config.geometry, placement.precision));
        let backends = on_cards.chain(placement.cards.is_empty().then(|| Ok(placement.cpu(config.geometry))));
        let decoders =
            backends.map(|backend| Decoder::load(checkpoint, backend?, config.layers(), stop).map(Mutex::new));
        let embedding = Embedding::new(checkpoint.weight(&checkpoint.body.embedding)?, config.embedding_scale);
        Ok(Self { placement: placement.clone(), embedding, decoders: decoders.collect::<Result<_>>()?, proven: None })
    }

    /// Readies the engine for a job's reads and tokens. What is loaded already stays.
    pub fn prepare(&mut self, checkpoint: &Checkpoint, with_vocabulary_head: bool, added_tokens: &[u32]) -> Result<()> {
        self.embedding.set_added_tokens(added_tokens)?;
        if with_vocabulary_head {
            (0..self.lanes()).try_for_each(|lane| self.decoder(lane).load_vocabulary_head(checkpoint))?;
        }
        if !self.placement.cards.is_empty() && self.proven < Some(with_vocabulary_head) {
            self.prove(checkpoint, with_vocabulary_head)?;
            self.proven = Some(with_vocabulary_head);
        }
        Ok(())
    }

    /// How many batches can run at once.
    pub fn lanes(&self) -> usize {
        self.decoders.len()
    }

    /// How many distinct tokens make a good batch.
    pub fn batch_nodes(&self) -> usize {
        (0..self.lanes()).map(|lane| self.decoder(lane).backend.batch_nodes()).min().expect("there is a device")
    }

    /// Does the part of a batch's work that needs no device, on the calling thread alone.
    pub fn stage<'a>(&self, sequences: Vec<&'a Sequence>) -> Result<Batch<'a>> {
        Batch::new(sequences, &self.embedding)
    }

    /// Runs a batch on one of the [`Engine::lanes`]. Setting `stop` ends it at the next layer.
    pub fn run(&self, lane: usize, batch: &Batch, stop: &AtomicBool) -> Result<(Readings, Profile)> {
        if batch.sequences.is_empty() {
            Ok(Default::default())
        } else {
            self.decoder(lane).run(batch, usize::MAX, stop)
        }
    }

    fn decoder(&self, lane: usize) -> MutexGuard<'_, Decoder> {
        self.decoders[lane].lock().expect("no run has panicked")
    }

    /// Refuses a GPU whose first layers do not give what the CPU's do, on two sequences that share a prefix.
    fn prove(&self, checkpoint: &Checkpoint, with_vocabulary_head: bool) -> Result<()> {
        let (config, stop) = (&checkpoint.config, AtomicBool::new(false));
        let sequences = [(90, 5), (70, 11)].map(|(length, turn): (usize, usize)| {
            let token = |at: usize| ((at * if at < 40 { 7 } else { turn } + 300) % config.vocabulary) as u32;
            let reads = [Read::state(length - 1), Read::Sum(30..length)].into_iter();
            let reads = reads.chain(with_vocabulary_head.then_some(Read::LogProb(length - 8..length)));
            Sequence { tokens: (0..length).map(token).collect(), reads: reads.collect() }
        });
        let (batch, layers) = (self.stage(sequences.iter().collect())?, PROOF_LAYERS.min(config.layers()));
        let mut twin = Decoder::load(checkpoint, self.placement.cpu(config.geometry), layers, &stop)?;
        if with_vocabulary_head {
            twin.load_vocabulary_head(checkpoint)?;
        }
        let expected = twin.run(&batch, layers, &stop)?.0.concat();
        let tolerance = if self.placement.precision == Precision::Bf16 { 5e-2 } else { 1e-3 };
        for (lane, card) in self.placement.cards.iter().enumerate() {
            for (found, expected) in self.decoder(lane).run(&batch, layers, &stop)?.0.concat().iter().zip(&expected) {
                let squares = |(off, size): (f64, f64), (found, expected): (&f64, &f64)| {
                    (off + (found - expected).powi(2), size + expected.powi(2))
                };
                let (off, size) = found.iter().zip(expected).fold((0.0, f64::MIN_POSITIVE), squares);
                let error = (off / size).sqrt();
                if error > tolerance || error.is_nan() {
                    return Err(Error::Mismatch { card: card.name.clone(), error });
                }
            }
        }
        Ok(())
    }
}
