//! Our kernels, compiled by NVRTC for one card, one head size and one type.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::sync::Arc;

use cudarc::driver::{result as cu, sys};
use cudarc::nvrtc::{result as nvrtc, sys as nvrtc_sys};
use tokenmill_kernels::{Error, Precision, Result};

use crate::Card;
use crate::driver::{Buffer, Context, check};

const SOURCE: &str = concat!(
    include_str!("kernels/instructions.cu"),
    include_str!("kernels/rows.cu"),
    include_str!("kernels/heads.cu"),
    include_str!("kernels/attention.cu"),
);

/// A kernel's argument, in the low bytes of a word. Sizes are `unsigned`, and an absent buffer is a null pointer.
pub(crate) struct Argument(pub u64);

impl From<usize> for Argument {
    fn from(size: usize) -> Self {
        Self(u32::try_from(size).expect("a size fits 32 bits").into())
    }
}

impl From<f32> for Argument {
    fn from(value: f32) -> Self {
        Self(value.to_bits().into())
    }
}

impl From<&Buffer> for Argument {
    fn from(buffer: &Buffer) -> Self {
        Self(buffer.at(0))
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
    pub fn new(card: &Card, context: &Arc<Context>, head: usize, precision: Precision) -> Result<Self> {
        let is_bf16 = u8::from(precision == Precision::Bf16);
        let options = [
            format!("--gpu-architecture=sm_{}", card.capability),
            "--std=c++17".into(),
            format!("-DHEAD={head}"),
            format!("-DBF16={is_bf16}"),
        ];
        let code = compile(&options).map_err(|cause| {
            Error::Device(format!(
                "NVRTC cannot compile for the {} ({cause}). Update it, or pass `--device cpu`",
                card.name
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
        blocks: (usize, usize),
        threads: usize,
        mut arguments: Vec<Argument>,
    ) -> Result<()> {
        self.context.bind()?;
        let mut pointers: Vec<*mut c_void> =
            arguments.iter_mut().map(|argument| (&raw mut argument.0).cast()).collect();
        // SAFETY: the module is loaded, and the caller vouches for the arguments, which the driver copies at once.
        unsafe {
            if !self.functions.contains_key(name) {
                self.functions.insert(
                    name,
                    check(cu::module::get_function(self.module, CString::new(name).expect("a name has no NUL")))?,
                );
            }
            let (grid, block) = ((blocks.0 as u32, blocks.1 as u32, 1), (threads as u32, 1, 1));
            check(cu::launch_kernel(self.functions[name], grid, block, 0, cu::stream::null(), &mut pointers))
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and none of its kernels is still queued.
        _ = self
            .context
            .bind()
            .map(|()| cu::ctx::synchronize().and_then(|()| unsafe { cu::module::unload(self.module) }));
    }
}

/// Machine code and not PTX, which a driver older than the compiler would refuse.
fn compile(options: &[String]) -> Result<Vec<u8>, String> {
    let source = CString::new(SOURCE).expect("the source has no NUL");
    let program = nvrtc::create_program(&source, Some(c"tokenmill.cu")).map_err(|error| format!("{:?}", error.0))?;
    // SAFETY: the program lives until the last call, the log ends with a NUL, and `code` has the size that NVRTC gave.
    unsafe {
        let mut size = 0;
        let code = nvrtc::compile_program(program, options).and_then(|()| {
            nvrtc_sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut code = vec![0u8; size];
            nvrtc_sys::nvrtcGetCUBIN(program, code.as_mut_ptr().cast()).result().map(|()| code)
        });
        let log = |log: Vec<_>| CStr::from_ptr(log.as_ptr()).to_string_lossy().trim().to_owned();
        let code = code
            .map_err(|error| format!("{:?} {}", error.0, nvrtc::get_program_log(program).map(log).unwrap_or_default()));
        _ = nvrtc::destroy_program(program);
        code
    }
}
