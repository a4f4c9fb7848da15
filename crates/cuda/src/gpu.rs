//! The GPUs of this machine.

use std::sync::Arc;

use cudarc::driver::result as cu;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use tokenmill_kernels::{DeltaShape, Error, Precision, Result};

use crate::driver::{Context, check};
use crate::program::{Kernels, Program};
use crate::{experts, libraries};

/// A GPU that can run the kernels, with the libraries that they need.
#[derive(Clone)]
pub struct Gpu {
    pub name: String,
    device: sys::CUdevice,
    /// The compute capability, such as 90 for `sm_90`.
    pub(crate) capability: i32,
    pub(crate) multiprocessors: usize,
    /// Making one takes a good part of a second, so it is made once.
    pub(crate) context: Arc<Context>,
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        self.device == other.device
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    pub precision: Precision,
    /// Whether the layers' products take in FP8. All else is then as in bf16.
    pub has_fp8_products: bool,
}

/// The sizes in a model that kernels are compiled for, or limited in.
pub struct Sizes {
    pub head_dims: Vec<usize>,
    pub delta_rules: Vec<DeltaShape>,
    pub expert_groups: usize,
}

impl Gpu {
    /// Whether there is plainly none, as against one that the driver cannot start.
    pub fn is_absent() -> bool {
        !libraries::has_driver() || cu::init().is_err_and(|error| error.0 == CUresult::CUDA_ERROR_NO_DEVICE)
    }

    pub fn count() -> Result<usize> {
        if !libraries::has_driver() {
            return Err(Error::Device(
                "NVIDIA's driver (libcuda.so.1) is not installed. Install it, or pass `--device cpu`".into(),
            ));
        }
        let count = cu::init().and_then(|()| cu::device::get_count());
        count.map(|count| count as usize).map_err(|cu::DriverError(code)| {
            let remedy = match code {
                // `cudarc` looks for `libcuda.so` before `libcuda.so.1`, so `nvidia-smi` and PyTorch may work.
                CUresult::CUDA_ERROR_STUB_LIBRARY => "Take the CUDA toolkit's `stubs` folder out of LD_LIBRARY_PATH",
                _ => "See `nvidia-smi` and CUDA_VISIBLE_DEVICES",
            };
            Error::Device(format!("the driver finds no usable GPU ({code:?}). {remedy}"))
        })
    }

    pub fn open(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        if ordinal >= count {
            return Err(Error::Device(format!(
                "there is no cuda:{ordinal}. This process sees {count} GPUs, counted from 0"
            )));
        }
        let device = check(cu::device::get(ordinal as i32))?;
        let name = check(cu::device::get_name(device))?;
        // SAFETY: the driver has just given us the device.
        let attribute = |attribute| check(unsafe { cu::device::get_attribute(device, attribute) });
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let capability = 10 * major + minor;
        if capability < 80 {
            return Err(Error::Device(format!(
                "the {name} is sm_{capability}, and tokenmill needs sm_80 (Ampere) or later. Pass `--device cpu`"
            )));
        }
        let mut version = 0;
        // SAFETY: `version` is a valid int.
        check(unsafe { sys::cuDriverGetVersion(&mut version) }.result())?;
        if version < 12_000 {
            return Err(Error::Device(format!(
                "the driver runs CUDA {}, and tokenmill needs 12 or later. Update it",
                version / 1000
            )));
        }
        libraries::require_toolkit(version / 1000)?;
        let multiprocessors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        // SAFETY: the driver gave us the device.
        let context = unsafe { Context::retain(device) }?;
        Ok(Self { name, device, capability, multiprocessors, context })
    }

    /// Whether it runs the kernels of `kernels/hopper`. No other generation has their instructions.
    pub(crate) fn has_hopper_kernels(&self, precision: Precision) -> bool {
        self.capability == 90 && precision == Precision::Bf16 && libraries::compiler_version() >= (12, 4)
    }

    /// Compiles and loads every kernel that a model needs, so that a card which cannot run it is known at once.
    pub fn check_kernels(&self, arithmetic: Arithmetic, sizes: &Sizes) -> Result<()> {
        experts::check_groups(sizes.expert_groups)?;
        let mut needed = vec![Kernels::Rows];
        if arithmetic.has_fp8_products {
            needed.push(Kernels::fp8(self)?);
        }
        let mut heads = Vec::from_iter(sizes.head_dims.iter().map(|&head_dim| Kernels::heads(head_dim)));
        if self.has_hopper_kernels(arithmetic.precision) {
            needed.push(Kernels::HopperProducts { is_fp8: false });
            needed.extend(arithmetic.has_fp8_products.then_some(Kernels::HopperProducts { is_fp8: true }));
            heads.extend(sizes.head_dims.iter().filter_map(|&head_dim| Kernels::hopper_attention(head_dim)).map(Ok));
        }
        for kernels in heads.into_iter().chain(sizes.delta_rules.iter().map(|&shape| Kernels::delta_rule(shape))) {
            let kernels = kernels?;
            if !needed.contains(&kernels) {
                needed.push(kernels);
            }
        }
        // A first compilation takes a second or two for each.
        std::thread::scope(|scope| {
            let load = |kernels| scope.spawn(move || Program::new(self, arithmetic.precision, kernels).map(drop));
            let threads = Vec::from_iter(needed.into_iter().map(load));
            threads.into_iter().try_for_each(|thread| thread.join().expect("compiling does not panic"))
        })
    }

    pub fn free_memory(&self) -> Result<u64> {
        self.context.free_memory().map(|bytes| bytes as u64)
    }
}
