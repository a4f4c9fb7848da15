//! A checkpoint loaded onto its devices.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

use serde::{Deserialize, Serialize};
use tokenmill_kernels::{Float, Kernel, Precision};

use crate::decoder::{Decoder, Readings};
use crate::{Checkpoint, Error, Profile, Result, Sequence};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    /// bf16 where the hardware has it and the weights are bf16, else f32
    #[default]
    Auto,
    F32,
    Bf16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// The first GPU if there is one, else the CPU.
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
    /// A copy of the model on each GPU.
    CudaAll,
}

impl std::str::FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match text {
            "auto" => Self::Auto,
            "cpu" => Self::Cpu,
            "cuda" => Self::Cuda(0),
            "cuda:all" => Self::CudaAll,
            _ => Self::Cuda(
                text.strip_prefix("cuda:")
                    .and_then(|n| n.parse().ok())
                    .ok_or("expected auto, cpu, cuda, cuda:N or cuda:all")?,
            ),
        })
    }
}

/// Where and in what type a checkpoint will run, settled before any weights are loaded.
#[derive(Clone)]
pub struct Placement {
    kernel: Kernel,
    pub precision: Precision,
}

impl Placement {
    pub fn choose(checkpoint: &Checkpoint, _device: Device, dtype: Dtype) -> Result<Self> {
        let kernel = Kernel::chosen()?;
        let precision = match dtype {
            Dtype::Auto if kernel.has_bf16() && checkpoint.float() == Float::Bf16 => Precision::Bf16,
            Dtype::Auto | Dtype::F32 => Precision::F32,
            Dtype::Bf16 => Precision::Bf16,
        };
        Ok(Self { kernel, precision })
    }

    pub fn device(&self) -> String {
        format!("cpu ({})", self.kernel.name())
    }

    pub fn dtype(&self) -> &'static str {
        if self.precision == Precision::Bf16 { "bf16" } else { "f32" }
    }

    /// Refuses a model that would not fit, before it is downloaded.
    pub fn check_memory(&self, checkpoint: &Checkpoint, with_vocabulary_head: bool) -> Result<()> {
        let is_narrow = self.precision == Precision::Bf16 || checkpoint.float() == Float::Bf16;
        let head = with_vocabulary_head.then(|| checkpoint.vocabulary_head()).transpose()?;
        let parameters: u64 =
            checkpoint.body.layers.iter().flatten().chain(&head).map(|module| module.parameters()).sum();
        let (needed, free) = (parameters * if is_narrow { 2 } else { 4 }, free_memory());
        if needed <= free {
            return Ok(());
        }
        let remedy = if is_narrow { "Use a larger machine or a smaller model" } else { "`--dtype bf16` halves that" };
        Err(Error::Memory {
            model: checkpoint.name().into(),
            precision: self.dtype(),
            needed,
            free,
            place: "memory".into(),
            remedy,
        })
    }
}

fn free_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // A container's page cache counts as used, but gives way, so only its resident memory is taken off.
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(container)
}

/// One decoder for each device. Every call works on the threads of the rayon pool that it is made in.
pub struct Engine {
    decoders: Vec<Mutex<Decoder>>,
}

impl Engine {
    pub fn load(checkpoint: &Checkpoint, placement: &Placement, stop: &AtomicBool) -> Result<Self> {
        let backend = placement.kernel.backend(checkpoint.config.geometry, placement.precision);
        Ok(Self { decoders: vec![Mutex::new(Decoder::load(checkpoint, backend, stop)?)] })
    }

    /// Readies the engine for a job's reads and tokens. What is loaded already stays.
    pub fn prepare(&mut self, checkpoint: &Checkpoint, with_vocabulary_head: bool, added_tokens: &[u32]) -> Result<()> {
        for decoder in &mut self.decoders {
            let decoder = decoder.get_mut().expect("no run has panicked");
            decoder.embedding.set_added_tokens(added_tokens)?;
            if with_vocabulary_head {
                decoder.load_vocabulary_head(checkpoint)?;
            }
        }
        Ok(())
    }

    /// How many batches can run at once.
    pub fn lanes(&self) -> usize {
        self.decoders.len()
    }

    /// How many distinct tokens make a good batch.
    pub fn batch_nodes(&self) -> usize {
        let of = |decoder: &Mutex<Decoder>| decoder.lock().expect("no run has panicked").backend.batch_nodes();
        self.decoders.iter().map(of).min().expect("there is a device")
    }

    /// Runs one batch on one of the [`Engine::lanes`]. Setting `stop` ends it at the next layer.
    pub fn run(&self, lane: usize, sequences: &[&Sequence], stop: &AtomicBool) -> Result<(Readings, Profile)> {
        if sequences.is_empty() {
            return Ok(Default::default());
        }
        self.decoders[lane].lock().expect("no run has panicked").run(sequences, stop)
    }
}

pub fn has_gpu() -> bool {
    false
}
