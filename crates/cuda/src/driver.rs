//! A card's context and memory. All work goes to the default stream, so it runs in the order of the calls.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::result::{self as cu, DriverError};
use cudarc::driver::sys;
use tokenmill_kernels::{Error, Result};

use crate::Card;

pub(crate) fn check<T>(result: Result<T, DriverError>) -> Result<T> {
    result.map_err(|DriverError(code)| match code {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::Device(
            "the GPU is out of memory. Stop what else runs on it, lower `--max-length`, or use a larger card".into(),
        ),
        code => Error::Device(format!("the CUDA driver failed with {code:?}")),
    })
}

/// The card's primary context, which PyTorch in the same process shares.
pub(crate) struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
}

// SAFETY: a context may be current on any number of threads, and the driver's calls are thread-safe.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    pub fn new(card: &Card) -> Result<Arc<Self>> {
        // SAFETY: a `Card` holds a device that the driver gave.
        Ok(Arc::new(Self { device: card.device, handle: check(unsafe { cu::primary_ctx::retain(card.device) })? }))
    }

    /// Makes it the calling thread's context. Threads change between calls, so every use of the card starts here.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained for as long as `self` lives.
        check(unsafe { cu::ctx::set_current(self.handle) })
    }

    pub fn free_memory(&self) -> Result<usize> {
        self.bind().and_then(|()| check(cu::mem_get_info())).map(|(free, _)| free)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and all that was made in it holds an `Arc` of it, and so is gone.
        _ = unsafe { cu::primary_ctx::release(self.device) };
    }
}

/// Device memory that grows on demand.
pub(crate) struct Buffer {
    context: Arc<Context>,
    address: u64,
    pub bytes: usize,
}

impl Buffer {
    pub fn empty(context: &Arc<Context>) -> Self {
        Self { context: context.clone(), address: 0, bytes: 0 }
    }

    pub fn of<T: Pod>(context: &Arc<Context>, values: &[T]) -> Result<Self> {
        let mut buffer = Self::empty(context);
        buffer.upload(values).map(|()| buffer)
    }

    /// The address `offset` bytes in. That of an empty buffer is null.
    pub fn at(&self, offset: usize) -> u64 {
        assert!(offset <= self.bytes);
        self.address + offset as u64
    }

    /// Makes room for `bytes`. What it held is lost if it has to grow.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.bytes {
            *self = Self::empty(&self.context);
            self.context.bind()?;
            // SAFETY: the memory is only ever read through copies, and kernels write it before they read it.
            (self.address, self.bytes) = (check(unsafe { cu::malloc_sync(bytes) })?, bytes);
        }
        Ok(())
    }

    pub fn upload<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        self.reserve(size_of_val(values))?;
        self.write(0, values)
    }

    pub fn write<T: Pod>(&self, offset: usize, values: &[T]) -> Result<()> {
        assert!(offset + size_of_val(values) <= self.bytes);
        if values.is_empty() {
            return Ok(());
        }
        self.context.bind()?;
        // SAFETY: the range lies within the buffer, and the call has read `values` when it returns.
        check(unsafe { cu::memcpy_htod_sync(self.at(offset), values) })
    }

    /// Waits for all earlier work.
    pub fn download<T: Pod>(&self, count: usize) -> Result<Vec<T>> {
        assert!(count * size_of::<T>() <= self.bytes);
        let mut values = vec![T::zeroed(); count];
        self.context.bind()?;
        // SAFETY: the range lies within the buffer, and any bytes are a valid `T`.
        check(unsafe { cu::memcpy_dtoh_sync(&mut values, self.address) }).map(|()| values)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.bytes > 0 && self.context.bind().is_ok() {
            // SAFETY: the address is this buffer's own, and no queued work is left that could use it.
            _ = cu::ctx::synchronize().and_then(|()| unsafe { cu::free_sync(self.address) });
        }
    }
}
