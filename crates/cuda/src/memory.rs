//! Tensors on the GPU. All work runs in the order of the calls, so a buffer can be reused as soon as it is dropped.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use tokenmill_kernels::{HeadsShape, Pool, Pooled, Precision, Result, TensorShape};

use crate::driver::{ALIGNMENT, Address, Buffer, Context};
use crate::transfers::Transfers;

/// `[rows, width]`, with no padding.
pub struct Tensor {
    shape: TensorShape,
    pub(crate) buffer: Pooled<Buffer>,
}

impl Tensor {
    pub(crate) fn row(&self, row: usize) -> Address {
        self.buffer.at(row * self.shape.width * self.shape.precision.bytes())
    }
}

impl AsRef<TensorShape> for Tensor {
    fn as_ref(&self) -> &TensorShape {
        &self.shape
    }
}

/// `[rows, heads, padded_head(head_dim)]`
pub struct Heads {
    shape: HeadsShape,
    pub(crate) buffer: Pooled<Buffer>,
}

impl AsRef<HeadsShape> for Heads {
    fn as_ref(&self) -> &HeadsShape {
        &self.shape
    }
}

/// As attention.cu has them: the widest head that one block takes, and the columns that it takes of a wider one.
const WHOLE_HEAD: usize = 256;
const PART_OF_HEAD: usize = 128;

/// A head's width in whole tensor-core tiles, or in whole parts.
pub(crate) fn padded_head(head_dim: usize) -> usize {
    head_dim.next_multiple_of(if head_dim > WHOLE_HEAD { PART_OF_HEAD } else { 16 })
}

/// The blocks that each of attention's tasks takes.
pub(crate) fn blocks_per_task(head_dim: usize, precision: Precision) -> usize {
    if precision == Precision::Bf16 && head_dim > WHOLE_HEAD { head_dim.div_ceil(PART_OF_HEAD) } else { 1 }
}

/// The driver rounds an allocation of more than half a page up to whole pages.
const PAGE_BYTES: usize = 2 << 20;
const SLAB_BYTES: usize = 64 << 20;

pub(crate) struct Memory {
    context: Arc<Context>,
    pool: Pool<Buffer>,
    /// By the bytes of their matrices.
    slabs: Mutex<HashMap<usize, Slabs>>,
    pub transfers: Transfers,
}

/// Those for matrices of one size.
#[derive(Default)]
struct Slabs {
    taken_parts: usize,
    spare_parts: Vec<Buffer>,
}

impl Memory {
    pub fn new(context: &Arc<Context>) -> Self {
        Self {
            context: context.clone(),
            pool: Pool::default(),
            slabs: Mutex::default(),
            transfers: Transfers::new(context),
        }
    }

    pub fn free_bytes(&self) -> Result<usize> {
        Ok(self.context.free_memory()? + self.pool.free_bytes())
    }

    pub fn tensor(&self, shape: TensorShape) -> Result<Tensor> {
        Ok(Tensor { shape, buffer: self.take(&[shape.rows, shape.width, shape.precision.bytes()])? })
    }

    pub fn heads(&self, shape: HeadsShape) -> Result<Heads> {
        let sizes = [shape.rows, shape.heads, padded_head(shape.head_dim), shape.precision.bytes()];
        Ok(Heads { shape, buffer: self.take(&sizes)? })
    }

    /// Matrices of one size share slabs. Whole pages for each of a mixture's experts could take twice their bytes.
    pub fn allocate_matrix(&self, bytes: usize) -> Result<Buffer> {
        let stride = bytes.next_multiple_of(ALIGNMENT);
        if bytes <= PAGE_BYTES / 2 || bytes > SLAB_BYTES / 2 {
            return self.allocate(bytes);
        }
        let mut slabs = self.slabs.lock().expect("no holder has panicked");
        let Slabs { taken_parts, spare_parts } = slabs.entry(bytes).or_default();
        if spare_parts.is_empty() {
            // Slabs grow with the demand, so that at most a quarter as much again lies unused.
            let parts = (*taken_parts / 4).clamp(1, SLAB_BYTES / stride);
            *spare_parts = self.allocate(parts * stride).or_else(|_| self.allocate(stride))?.split(bytes);
        }
        *taken_parts += 1;
        Ok(spare_parts.pop().expect("a slab has a part"))
    }

    /// Memory for weights, which has no margin and is not reused.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Buffer::allocate(&self.context, bytes).or_else(|_| {
            // Idle buffers of other sizes may be what fills the memory.
            self.pool.clear();
            Buffer::allocate(&self.context, bytes)
        })
    }

    pub fn constant<T: Pod>(&self, values: &[T]) -> Result<Buffer> {
        let buffer = self.allocate(size_of_val(values))?;
        self.transfers.upload(&buffer, values)?;
        Ok(buffer)
    }

    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Pooled<Buffer>> {
        let buffer = self.take(&[size_of_val(values)])?;
        self.transfers.upload(&buffer, values)?;
        Ok(buffer)
    }

    /// A buffer with as many bytes as the product of `sizes`.
    pub fn take(&self, sizes: &[usize]) -> Result<Pooled<Buffer>> {
        let bytes = sizes.iter().copied().fold(1, usize::saturating_mul);
        self.pool.take(bytes, |size| self.allocate(size))
    }
}
