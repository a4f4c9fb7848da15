//! Where and in what type a checkpoint runs, settled before any weights are loaded.

use serde::{Deserialize, Serialize};
use tokenmill_cuda::Card;
use tokenmill_kernels::{Backend, Float, Geometry, Kernel, Precision};

use crate::{Checkpoint, Error, Result};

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
    /// The first GPU if there is one that can be used, else the CPU.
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
        let ordinal = || text.strip_prefix("cuda:")?.parse().ok();
        Ok(match text {
            "auto" => Self::Auto,
            "cpu" => Self::Cpu,
            "cuda" => Self::Cuda(0),
            "cuda:all" => Self::CudaAll,
            _ => Self::Cuda(ordinal().ok_or("expected auto, cpu, cuda, cuda:N or cuda:all")?),
        })
    }
}

pub fn has_gpu() -> bool {
    Card::count().is_ok_and(|count| count > 0)
}

#[derive(Clone)]
pub struct Placement {
    kernel: Kernel,
    /// None, where the CPU runs it.
    pub cards: Vec<Card>,
    pub precision: Precision,
    /// Why a GPU that is there was passed over.
    pub note: Option<String>,
}

impl Placement {
    pub fn choose(checkpoint: &Checkpoint, device: Device, dtype: Dtype) -> Result<Self> {
        let (kernel, mut note) = (Kernel::chosen()?, None);
        let cards = match device {
            Device::Auto if has_gpu() => {
                Vec::from_iter(Card::open(0).map_err(|error| note = Some(format!("the CPU ran this, since {error}"))))
            }
            Device::Auto | Device::Cpu => Vec::new(),
            Device::Cuda(ordinal) => vec![Card::open(ordinal)?],
            Device::CudaAll => (0..Card::count()?.max(1)).map(Card::open).collect::<Result<_, _>>()?,
        };
        let precision = match dtype {
            Dtype::Auto if (kernel.has_bf16() || !cards.is_empty()) && checkpoint.float() == Float::Bf16 => {
                Precision::Bf16
            }
            Dtype::Auto | Dtype::F32 => Precision::F32,
            Dtype::Bf16 => Precision::Bf16,
        };
        Ok(Self { kernel, cards, precision, note })
    }

    pub fn device(&self) -> String {
        match &self.cards[..] {
            [] => format!("cpu ({})", self.kernel.name()),
            cards => format!("cuda ({})", cards.iter().map(|card| card.name.as_str()).collect::<Vec<_>>().join(", ")),
        }
    }

    pub fn dtype(&self) -> &'static str {
        if self.precision == Precision::Bf16 { "bf16" } else { "f32" }
    }

    /// Refuses a model that would not fit, before it is downloaded.
    pub fn check_memory(&self, checkpoint: &Checkpoint, with_vocabulary_head: bool) -> Result<()> {
        // The CPU keeps bf16 weights as they are, and widens them in its registers.
        let is_narrow = self.precision == Precision::Bf16 || self.cards.is_empty() && checkpoint.float() == Float::Bf16;
        let head = with_vocabulary_head.then(|| checkpoint.vocabulary_head()).transpose()?;
        let parameters: u64 =
            checkpoint.body.layers.iter().flatten().chain(&head).map(|module| module.parameters()).sum();
        let needed = parameters * if is_narrow { 2 } else { 4 };
        let on_cards = self.cards.iter().map(|card| Ok((card.free_memory()?, format!("the {}'s memory", card.name))));
        let (free, place) =
            on_cards.collect::<Result<Vec<_>>>()?.into_iter().min().unwrap_or_else(|| (free_memory(), "memory".into()));
        if needed <= free {
            return Ok(());
        }
        let remedy =
            if is_narrow { "Use a `--device` with more, or a smaller model" } else { "`--dtype bf16` halves that" };
        Err(Error::Memory { model: checkpoint.name().into(), precision: self.dtype(), needed, free, place, remedy })
    }

    pub(crate) fn cpu(&self, geometry: Geometry) -> Box<dyn Backend> {
        self.kernel.backend(geometry, self.precision)
    }
}

fn free_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // A container's page cache counts as used, but gives way, so only its resident memory is taken off.
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(container)
}
