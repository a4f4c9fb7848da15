//! Our kernels, compiled by NVRTC for one GPU and one precision.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::sync::Arc;

use cudarc::driver::{result as cu, sys};
use tokenmill_kernels::{Activation, DeltaShape, Error, Precision, Result};

use crate::driver::{Address, Context, check};
use crate::memory::{Tensor, padded_head};
use crate::products::Finish;
use crate::{Gpu, compiler, delta_rule};

/// Joins files of `kernels`, after the two that all of them need.
macro_rules! source {
    ($($name:literal),*) => {
        concat!(
            include_str!("kernels/instructions.cu"),
            include_str!("kernels/runs.cu"),
            $(include_str!(concat!("kernels/", $name))),*
        )
    };
}

/// A block of a Hopper kernel has three warpgroups, and all of a multiprocessor's shared memory.
const HOPPER_THREADS: usize = 384;
const HOPPER_SHARED_BYTES: u32 = 227 << 10;

/// The widest head whose queries fit the registers.
const MAX_HEAD: usize = 512;
/// A column of the state must fit a thread's registers.
const MAX_KEY_DIM: usize = 128;
/// A value must fit a warp's registers.
const MAX_VALUE_DIM: usize = 256;

/// The kernels that are compiled together, with the sizes that they are compiled for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kernels {
    Rows,
    Fp8,
    Heads { padded_head: usize },
    DeltaRule { padded_sizes: [usize; 2] },
    HopperAttention { head_dim: usize },
    HopperProducts { is_fp8: bool },
}

impl Kernels {
    pub fn fp8(gpu: &Gpu) -> Result<Self> {
        if gpu.capability < 89 {
            let cause =
                format!("the {} is sm_{}, and `--dtype fp8` needs sm_89 (Ada) or later", gpu.name, gpu.capability);
            return Err(Error::Device(cause));
        }
        Ok(Self::Fp8)
    }

    pub fn heads(head_dim: usize) -> Result<Self> {
        if head_dim > MAX_HEAD {
            let cause = format!("head_dim is {head_dim}, over the GPU's limit of {MAX_HEAD}. Pass `--device cpu`");
            return Err(Error::Device(cause));
        }
        Ok(Self::Heads { padded_head: padded_head(head_dim) })
    }

    pub fn delta_rule(shape: DeltaShape) -> Result<Self> {
        if shape.key_dim > MAX_KEY_DIM || shape.value_dim > MAX_VALUE_DIM {
            return Err(Error::Device(format!(
                "a GPU takes delta-net keys of up to {MAX_KEY_DIM} and values of up to {MAX_VALUE_DIM}. Pass `--device cpu`"
            )));
        }
        Ok(Self::DeltaRule { padded_sizes: delta_rule::padded_sizes(shape) })
    }

    pub fn hopper_attention(head_dim: usize) -> Option<Self> {
        [64, 128, 256].contains(&head_dim).then_some(Self::HopperAttention { head_dim })
    }

    fn source(self) -> &'static str {
        match self {
            Self::Rows => source!("norms.cu", "rows.cu", "read_outs.cu", "experts.cu"),
            Self::Fp8 => source!("norms.cu", "fp8.cu"),
            Self::Heads { .. } => source!("norms.cu", "heads.cu", "queries.cu", "attention.cu"),
            Self::DeltaRule { .. } => source!("delta_inputs.cu", "delta_rule.cu"),
            Self::HopperAttention { .. } => source!("queries.cu", "hopper/instructions.cu", "hopper/attention.cu"),
            Self::HopperProducts { .. } => source!("hopper/instructions.cu", "hopper/products.cu"),
        }
    }

    fn macros(self) -> Vec<(&'static str, usize)> {
        match self {
            Self::Rows | Self::Fp8 => Vec::new(),
            Self::Heads { padded_head: head_dim } | Self::HopperAttention { head_dim } => vec![("HEAD", head_dim)],
            Self::DeltaRule { padded_sizes: [key, value] } => vec![("KEY", key), ("VALUE", value)],
            Self::HopperProducts { is_fp8 } => vec![("FP8", is_fp8.into())],
        }
    }

    fn architecture(self, gpu: &Gpu) -> String {
        match self {
            Self::HopperAttention { .. } | Self::HopperProducts { .. } => "sm_90a".into(),
            _ => format!("sm_{}", gpu.capability),
        }
    }
}

/// A kernel's argument.
pub(crate) enum Argument {
    Unsigned(usize),
    Float(f32),
    /// `None` is a null pointer.
    Pointer(Option<Address>),
    /// The kernels' `struct Activation`.
    Activation([u32; 3]),
    /// The kernels' `struct Finish`.
    Finish(Finish),
    /// Any other struct, as it lies in memory.
    Words(Vec<u64>),
}

impl From<&[u64]> for Argument {
    fn from(words: &[u64]) -> Self {
        Self::Words(words.into())
    }
}

impl From<Finish> for Argument {
    fn from(finish: Finish) -> Self {
        Self::Finish(finish)
    }
}

impl From<Activation> for Argument {
    fn from(activation: Activation) -> Self {
        Self::Activation(match activation {
            Activation::Silu => [0; 3],
            Activation::Gelu => [1, 0, 0],
            Activation::GeluTanh => [2, 0, 0],
            Activation::Relu => [3, 0, 0],
            Activation::Sigmoid => [4, 0, 0],
            Activation::ClampedSwiglu { alpha, limit } => [5, alpha.to_bits(), limit.to_bits()],
        })
    }
}

impl From<bool> for Argument {
    fn from(flag: bool) -> Self {
        Self::Unsigned(flag.into())
    }
}

impl From<usize> for Argument {
    fn from(size: usize) -> Self {
        Self::Unsigned(size)
    }
}

impl From<f32> for Argument {
    fn from(value: f32) -> Self {
        Self::Float(value)
    }
}

impl From<Option<Address>> for Argument {
    fn from(address: Option<Address>) -> Self {
        Self::Pointer(address)
    }
}

impl From<Address> for Argument {
    fn from(address: Address) -> Self {
        Self::Pointer(Some(address))
    }
}

impl From<&Tensor> for Argument {
    fn from(tensor: &Tensor) -> Self {
        tensor.buffer.at(0).into()
    }
}

macro_rules! arguments {
    ($($value:expr),*) => { vec![$($crate::program::Argument::from($value)),*] };
}
pub(crate) use arguments;

pub(crate) struct Program {
    context: Arc<Context>,
    module: sys::CUmodule,
    functions: HashMap<&'static str, sys::CUfunction>,
}

// SAFETY: a module and its functions belong to the context, and not to a thread.
unsafe impl Send for Program {}

impl Program {
    pub fn new(gpu: &Gpu, precision: Precision, kernels: Kernels) -> Result<Self> {
        let context = &gpu.context;
        let mut options = Vec::from_iter(kernels.macros().into_iter().map(|(name, value)| format!("-D{name}={value}")));
        options.push(format!("--gpu-architecture={}", kernels.architecture(gpu)));
        options.push("--std=c++17".into());
        // Up to 13.0, NVRTC otherwise takes a generic lambda in a template for the host's.
        options.push("--device-as-default-execution-space".into());
        options.push(format!("-DBF16={}", u8::from(precision == Precision::Bf16)));
        let code = compiler::machine_code(kernels.source(), &options).map_err(|cause| {
            Error::Device(format!(
                "NVRTC cannot compile for the {} ({cause}). Update it, or pass `--device cpu`",
                gpu.name
            ))
        })?;
        context.bind()?;
        // SAFETY: `code` is a whole cubin.
        let module = check(unsafe { cu::module::load_data(code.as_ptr().cast()) })?;
        Ok(Self { context: context.clone(), module, functions: HashMap::new() })
    }

    /// # Safety
    /// The arguments match the kernel's parameters, and each buffer is as large as the kernel's comment says.
    pub unsafe fn launch(
        &mut self,
        name: &'static str,
        blocks: [usize; 2],
        threads: usize,
        arguments: Vec<Argument>,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.launch_with_shared_memory(name, blocks, threads, 0, arguments) }
    }

    /// For a kernel of a producer and two consumers.
    ///
    /// # Safety
    /// As for [`Program::launch`].
    pub unsafe fn launch_on_hopper(
        &mut self,
        name: &'static str,
        blocks: usize,
        arguments: Vec<Argument>,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.launch_with_shared_memory(name, [blocks, 1], HOPPER_THREADS, HOPPER_SHARED_BYTES, arguments) }
    }

    /// # Safety
    /// As for [`Program::launch`].
    unsafe fn launch_with_shared_memory(
        &mut self,
        name: &'static str,
        [columns, rows]: [usize; 2],
        threads: usize,
        shared_bytes: u32,
        arguments: Vec<Argument>,
    ) -> Result<()> {
        self.context.bind()?;
        let function = self.function(name, shared_bytes)?;
        let mut words: Vec<_> = arguments.into_iter().map(|argument| self.words(argument)).collect::<Result<_>>()?;
        let mut pointers: Vec<*mut c_void> = words.iter_mut().map(|words| words.as_mut_ptr().cast()).collect();
        let grid = (unsigned(columns)?, unsigned(rows)?, 1);
        let block = (unsigned(threads)?, 1, 1);
        // SAFETY: the module is loaded, and the caller vouches for the arguments, which the driver copies at once.
        check(unsafe { cu::launch_kernel(function, grid, block, shared_bytes, self.context.stream, &mut pointers) })
    }

    fn function(&mut self, name: &'static str, shared_bytes: u32) -> Result<sys::CUfunction> {
        if let Some(&function) = self.functions.get(name) {
            return Ok(function);
        }
        let c_name = CString::new(name).expect("a name has no NUL");
        // SAFETY: the module is loaded.
        let function = check(unsafe { cu::module::get_function(self.module, c_name) })?;
        let most_shared = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the driver has just given us the function.
        check(unsafe { cu::function::set_function_attribute(function, most_shared, shared_bytes as i32) })?;
        self.functions.insert(name, function);
        Ok(function)
    }

    /// The driver reads a narrower argument from the first bytes.
    fn words(&self, argument: Argument) -> Result<Vec<u64>> {
        let pointer = |address| self.context.pointer_or_null(address);
        Ok(match argument {
            Argument::Unsigned(size) => vec![unsigned(size)?.into()],
            Argument::Float(value) => vec![value.to_bits().into()],
            Argument::Pointer(address) => vec![pointer(address)?],
            Argument::Activation([kind, alpha, limit]) => bytemuck::cast::<_, [u64; 2]>([kind, alpha, limit, 0]).into(),
            Argument::Finish(Finish { row_scales, column_scales, bias }) => {
                vec![pointer(row_scales)?, pointer(column_scales)?, pointer(bias)?]
            }
            Argument::Words(words) => words,
        })
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and none of its kernels is still queued.
        _ = self.context.synchronize().map(|()| unsafe { cu::module::unload(self.module) });
    }
}

fn unsigned(size: usize) -> Result<u32> {
    u32::try_from(size).map_err(|_| Error::Device(format!("a size of {size} is too large for the GPU's kernels")))
}
