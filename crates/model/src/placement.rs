//! Where and in what type a checkpoint runs, settled before any weights are loaded.

use std::fmt;

use serde::{Deserialize, Serialize};
use tokenmill_cuda::{Arithmetic, Gpu, Sizes};
use tokenmill_kernels::{Cpu, Kernel, Precision};

use crate::spec::Mixer;
use crate::{Checkpoint, Error, ModelSpec, Result};

/// The input type of matrix products. Norms and the residual stream are f32 or wider, and so are sums, but for FP8's on
/// Hopper.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Dtype {
    /// bf16 where the hardware has it and the weights are bf16, else f32.
    #[default]
    Auto,
    F32,
    Bf16,
    /// In transformers alone.
    F16,
    /// For the layers' products, on a GPU of sm_89 or later. All else is as in bf16.
    Fp8,
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Where a model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first GPU if there is one that can be used, else the CPU.
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
    /// A copy of the model on each GPU.
    CudaAll,
    /// Apple's GPU and Intel's, in transformers alone.
    Mps,
    Xpu,
}

impl std::str::FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ordinal = || text.strip_prefix("cuda:")?.parse().ok();
        Ok(match text {
            "auto" => Self::Auto,
            "cpu" => Self::Cpu,
            "cuda" => Self::Cuda(0),
            "mps" => Self::Mps,
            "xpu" => Self::Xpu,
            "cuda:all" => Self::CudaAll,
            _ => Self::Cuda(ordinal().ok_or("expected auto, cpu, cuda, cuda:N, cuda:all, mps or xpu")?),
        })
    }
}

impl TryFrom<String> for DeviceChoice {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<DeviceChoice> for String {
    fn from(device: DeviceChoice) -> Self {
        match device {
            DeviceChoice::Auto => "auto".into(),
            DeviceChoice::Cpu => "cpu".into(),
            DeviceChoice::Cuda(ordinal) => format!("cuda:{ordinal}"),
            DeviceChoice::CudaAll => "cuda:all".into(),
            DeviceChoice::Mps => "mps".into(),
            DeviceChoice::Xpu => "xpu".into(),
        }
    }
}

pub fn has_gpu() -> bool {
    Gpu::count().is_ok_and(|count| count > 0)
}

#[derive(Clone)]
pub struct Placement {
    kernel: Kernel,
    /// It is empty where the CPU runs the model.
    pub(crate) gpus: Vec<Gpu>,
    pub precision: Precision,
    pub(crate) has_fp8_products: bool,
    /// The most bytes of weights that a device may hold.
    pub(crate) weight_memory: Option<u64>,
    /// Why a GPU that is there was passed over.
    pub note: Option<String>,
}

impl PartialEq for Placement {
    fn eq(&self, other: &Self) -> bool {
        self.kernel.name() == other.kernel.name()
            && self.gpus == other.gpus
            && self.arithmetic() == other.arithmetic()
            && self.weight_memory == other.weight_memory
    }
}

impl Placement {
    pub fn choose(
        checkpoint: &Checkpoint,
        device: DeviceChoice,
        dtype: Dtype,
        weight_memory: Option<u64>,
    ) -> Result<Self> {
        let cpu_has_bf16 = Kernel::chosen(Precision::Bf16)?.has_bf16();
        let precision = |has_bf16| match dtype {
            Dtype::Auto if has_bf16 && checkpoint.is_bf16() => Ok(Precision::Bf16),
            Dtype::Auto | Dtype::F32 => Ok(Precision::F32),
            Dtype::Bf16 | Dtype::Fp8 => Ok(Precision::Bf16),
            Dtype::F16 => Err(Error::NeedsTransformers(dtype.to_string())),
        };
        let has_fp8_products = dtype == Dtype::Fp8;
        let on_gpu = Arithmetic { precision: precision(true)?, has_fp8_products };
        let open = |ordinal| {
            let gpu = Gpu::open(ordinal)?;
            gpu.check_kernels(on_gpu, &kernel_sizes(checkpoint.spec())).map(|()| gpu)
        };
        let mut note = None;
        let gpus = match device {
            DeviceChoice::Auto if !Gpu::is_absent() => match open(0) {
                Ok(gpu) => vec![gpu],
                Err(error) if has_fp8_products => return Err(error.into()),
                Err(error) => {
                    note = Some(format!("the job ran on the CPU, because {error}"));
                    Vec::new()
                }
            },
            DeviceChoice::Auto | DeviceChoice::Cpu if has_fp8_products => return Err(Error::NeedsFp8Gpu),
            DeviceChoice::Auto | DeviceChoice::Cpu => Vec::new(),
            DeviceChoice::Mps | DeviceChoice::Xpu => return Err(Error::NeedsTransformers(device.into())),
            DeviceChoice::Cuda(ordinal) => vec![open(ordinal)?],
            DeviceChoice::CudaAll => (0..Gpu::count()?.max(1)).map(open).collect::<Result<_, _>>()?,
        };
        let precision = precision(cpu_has_bf16 || !gpus.is_empty())?;
        let kernel = Kernel::chosen(precision)?;
        Ok(Self { kernel, gpus, precision, has_fp8_products, weight_memory, note })
    }

    pub(crate) fn arithmetic(&self) -> Arithmetic {
        Arithmetic { precision: self.precision, has_fp8_products: self.has_fp8_products }
    }

    pub fn device(&self) -> String {
        if self.gpus.is_empty() {
            return format!("cpu ({})", self.kernel.name());
        }
        let names: Vec<_> = self.gpus.iter().map(|gpu| gpu.name.as_str()).collect();
        format!("cuda ({})", names.join(", "))
    }

    pub fn dtype(&self) -> Dtype {
        match self.precision {
            Precision::F32 => Dtype::F32,
            Precision::Bf16 if self.has_fp8_products => Dtype::Fp8,
            Precision::Bf16 => Dtype::Bf16,
        }
    }

    /// The bytes that the fullest device has free.
    pub(crate) fn free_memory(&self) -> Result<u64> {
        let on_gpus: Vec<u64> = self.gpus.iter().map(Gpu::free_memory).collect::<Result<_, _>>()?;
        Ok(on_gpus.into_iter().min().unwrap_or_else(free_memory))
    }

    pub(crate) fn memory_name(&self) -> String {
        self.gpus.first().map_or_else(|| "memory".into(), |gpu| format!("the {}'s memory", gpu.name))
    }

    pub(crate) fn cpu_in(&self, precision: Precision) -> Cpu {
        self.kernel.device(precision)
    }
}

fn kernel_sizes(spec: &ModelSpec) -> Sizes {
    let expert_groups = spec.mixtures().map(|experts| experts.routing.groups).max().unwrap_or(0);
    let mut sizes = Sizes { head_dims: Vec::new(), delta_rules: Vec::new(), expert_groups };
    for layer in &spec.layers {
        match &layer.mixer.body {
            Mixer::Attention(attention) => sizes.head_dims.push(attention.head_dim),
            Mixer::DeltaNet(delta_net) => sizes.delta_rules.push(delta_net.shape),
        }
    }
    sizes
}

fn free_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // A container's page cache counts as used, but gives way, so only its resident memory is taken off.
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(container)
}
