//! A GPU's context and memory. All work goes to one stream of our own, so it runs in the order of the calls.

use std::sync::Arc;

use cudarc::driver::result::{self as cu, DriverError};
use cudarc::driver::sys;
use tokenmill_kernels::{Error, Result};

/// That of every address which the driver gives.
pub(crate) const ALIGNMENT: usize = 256;

pub(crate) fn check<T>(result: Result<T, DriverError>) -> Result<T> {
    result.map_err(|DriverError(code)| match code {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::Device(
            "the GPU is out of memory. Stop what else runs on it, lower `--max-length`, or use a larger card".into(),
        ),
        code => Error::Device(format!("the CUDA driver failed with {code:?}")),
    })
}

/// The GPU's primary context, which PyTorch in the same process shares, and a stream that never waits for PyTorch's.
pub(crate) struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
    pub stream: sys::CUstream,
}

// SAFETY: a context may be current on any number of threads, and the driver's calls are thread-safe.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    /// # Safety
    /// The driver has given out `device`.
    pub unsafe fn retain(device: sys::CUdevice) -> Result<Arc<Self>> {
        // SAFETY: the caller's contract.
        let handle = check(unsafe { cu::primary_ctx::retain(device) })?;
        let mut context = Self { device, handle, stream: std::ptr::null_mut() };
        context.bind()?;
        context.stream = check(cu::stream::create(cu::stream::StreamKind::NonBlocking))?;
        Ok(Arc::new(context))
    }

    /// Makes it the calling thread's context. Threads change between calls, so every use of the GPU starts here.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained for as long as `self` lives.
        check(unsafe { cu::ctx::set_current(self.handle) })
    }

    /// The pointer behind an address, which only the stream that it was made for may follow.
    pub fn pointer(&self, address: Address) -> Result<u64> {
        if address.stream != self.stream.addr() {
            return Err(Error::Device("a tensor of one GPU was given to another".into()));
        }
        Ok(address.pointer)
    }

    pub fn pointer_or_null(&self, address: Option<Address>) -> Result<u64> {
        address.map_or(Ok(0), |address| self.pointer(address))
    }

    /// Waits for all the work so far.
    pub fn synchronize(&self) -> Result<()> {
        self.bind()?;
        // SAFETY: the stream lives as long as `self`.
        check(unsafe { cu::stream::synchronize(self.stream) })
    }

    pub fn free_memory(&self) -> Result<usize> {
        self.bind().and_then(|()| check(cu::mem_get_info())).map(|(free, _)| free)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.stream.is_null() && self.bind().is_ok() {
            // SAFETY: the stream is ours, and is destroyed once.
            _ = unsafe { cu::stream::destroy(self.stream) };
        }
        // SAFETY: it was retained once, and all that was made in it holds an `Arc` of it, and so is gone.
        _ = unsafe { cu::primary_ctx::release(self.device) };
    }
}

/// A place in one GPU's memory.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    stream: usize,
    pointer: u64,
}

impl Address {
    pub fn offset(self, bytes: usize) -> Self {
        Self { pointer: self.pointer + bytes as u64, ..self }
    }
}

/// What one call of the driver has given.
struct Allocation {
    context: Arc<Context>,
    address: u64,
}

/// An allocation, or a part of one that no other buffer has.
pub(crate) struct Buffer {
    allocation: Arc<Allocation>,
    start: usize,
    bytes: usize,
}

impl Buffer {
    pub fn allocate(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        context.bind()?;
        // SAFETY: the host only ever reads the memory through copies, for which any bytes will do.
        let address = check(unsafe { cu::malloc_sync(bytes) })?;
        Ok(Self { allocation: Arc::new(Allocation { context: context.clone(), address }), start: 0, bytes })
    }

    /// As many buffers of `bytes` as it has room for. The memory is freed with the last of them.
    pub fn split(self, bytes: usize) -> Vec<Self> {
        let stride = bytes.next_multiple_of(ALIGNMENT);
        let part = |index| Self { allocation: self.allocation.clone(), start: self.start + index * stride, bytes };
        (0..self.bytes / stride).map(part).collect()
    }

    /// The address `offset` bytes in.
    pub fn at(&self, offset: usize) -> Address {
        assert!(offset <= self.bytes);
        let Allocation { context, address } = &*self.allocation;
        Address { stream: context.stream.addr(), pointer: *address }.offset(self.start + offset)
    }

    /// The address of these bytes, which must lie within it.
    pub fn range(&self, offset: usize, bytes: usize) -> Address {
        assert!(offset <= self.bytes && bytes <= self.bytes - offset);
        self.at(offset)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.context.synchronize().is_ok() {
            // SAFETY: the address is this allocation's own, and no queued work is left that could use it.
            _ = unsafe { cu::free_sync(self.address) };
        }
    }
}
