//! The GPUs of this machine.

use cudarc::driver::result as cu;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use tokenmill_kernels::{Backend, Error, Geometry, Precision, Result};

use crate::backend::Gpu;
use crate::driver::{Context, check};
use crate::libraries;

/// A card that can run the kernels, with the libraries that they need.
#[derive(Clone, Debug)]
pub struct Card {
    pub name: String,
    pub(crate) device: sys::CUdevice,
    /// The compute capability, such as 90 for `sm_90`.
    pub(crate) capability: i32,
}

impl Card {
    pub fn count() -> Result<usize> {
        if !libraries::has_driver() {
            return Err(Error::Device(
                "NVIDIA's driver (libcuda.so.1) is not installed. Install it, or pass `--device cpu`".into(),
            ));
        }
        let count = cu::init().and_then(|()| cu::device::get_count());
        count.map(|count| count as usize).map_err(|error| {
            Error::Device(format!(
                "the driver finds no usable GPU ({:?}). See `nvidia-smi` and CUDA_VISIBLE_DEVICES",
                error.0
            ))
        })
    }

    pub fn open(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        if ordinal >= count {
            return Err(Error::Device(format!(
                "there is no cuda:{ordinal}. This process sees {count} GPUs, counted from 0"
            )));
        }
        let (device, mut version) = (check(cu::device::get(ordinal as i32))?, 0);
        // SAFETY: the driver has just given us the device, and `version` is a valid int.
        let (major, minor) = unsafe {
            check(sys::cuDriverGetVersion(&mut version).result())?;
            (
                check(cu::device::get_attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR))?,
                check(cu::device::get_attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR))?,
            )
        };
        let card = Self { name: check(cu::device::get_name(device))?, device, capability: 10 * major + minor };
        if card.capability < 80 {
            let Self { name, capability, .. } = card;
            return Err(Error::Device(format!(
                "the {name} is sm_{capability}, and tokenmill needs sm_80 (Ampere) or later. Pass `--device cpu`"
            )));
        }
        if version < 12_000 {
            return Err(Error::Device(format!(
                "the driver runs CUDA {}, and tokenmill needs 12 or later. Update it",
                version / 1000
            )));
        }
        libraries::require_toolkit(version / 1000).map(|()| card)
    }

    pub fn free_memory(&self) -> Result<u64> {
        Context::new(self)?.free_memory().map(|bytes| bytes as u64)
    }

    pub fn backend(&self, geometry: Geometry, precision: Precision) -> Result<Box<dyn Backend>> {
        Ok(Box::new(Gpu::new(self, geometry, precision)?))
    }
}
