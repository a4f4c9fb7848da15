//! Memory for the kernels: aligned, reused from batch to batch, and writable by many tasks at once.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};

use crate::isa::{Isa, PANEL};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// Values that start on a cache line. A buffer only grows, and starts as zeros when it does.
pub(super) struct Buffer<T> {
    lines: Vec<CacheLine>,
    element: PhantomData<T>,
}

impl<T> Default for Buffer<T> {
    fn default() -> Self {
        Self { lines: Vec::new(), element: PhantomData }
    }
}

impl<T: Pod> Buffer<T> {
    pub fn zeroed(len: usize) -> Self {
        let lines: Vec<CacheLine> = bytemuck::zeroed_vec((len * size_of::<T>()).div_ceil(64));
        #[cfg(target_os = "linux")]
        ask_for_huge_pages(&lines);
        Self { lines, element: PhantomData }
    }

    /// The first `len` values, whose contents are left over from earlier use.
    pub fn sized(&mut self, len: usize) -> &mut [T] {
        if self.len() < len {
            self.lines = Vec::new();
            *self = Self::zeroed(len + len / 8);
        }
        &mut self[..len]
    }
}

/// Covers a buffer of 256 KiB or more with huge pages. The allocator asks for none: small allocations would use a part of
/// each, and the system clears it whole.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages(lines: &[CacheLine]) {
    const HUGE_PAGE: usize = 2 << 20;
    if size_of_val(lines) < 256 << 10 {
        return;
    }
    // Whole pages let neighbours join into one mapping. A mixture has enough matrices to near `vm.max_map_count`.
    let std::ops::Range { start, end } = lines.as_ptr_range();
    let start = start.map_addr(|address| address / HUGE_PAGE * HUGE_PAGE);
    // The next buffer is likely to follow. The allocator writes to its start before we could ask, which rules a page out.
    let bytes = end.addr().next_multiple_of(HUGE_PAGE) + 4 * HUGE_PAGE - start.addr();
    // SAFETY: this advice changes no contents and no access, also beyond the buffer. A refusal only costs speed.
    unsafe { libc::madvise(start.cast_mut().cast(), bytes, libc::MADV_HUGEPAGE) };
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.lines)
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.lines)
    }
}

/// The distance between rows of `width` values. Strides near a power of two would put a tile's rows in one cache set.
pub(super) fn stride_for(width: usize) -> usize {
    let width = width.next_multiple_of(PANEL);
    if width.is_multiple_of(256) { width + PANEL } else { width }
}

/// Rows that start `stride` values apart.
#[derive(Clone, Copy)]
pub(super) struct View<'a, T> {
    pub values: &'a [T],
    pub stride: usize,
}

impl<'a, T> View<'a, T> {
    /// A row with its padding.
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [T] {
        &self.values[row * self.stride..][..self.stride]
    }

    /// Asks for the start of a row, which may lie past the end.
    #[inline(always)]
    pub fn prefetch(&self, isa: impl Isa, row: usize, len: usize) {
        isa.prefetch_values(self.values.as_ptr().wrapping_add(row * self.stride), len);
    }

    /// Everything from the start of a row on.
    #[inline(always)]
    pub fn rows_from(&self, row: usize) -> &'a [T] {
        &self.values[row * self.stride..]
    }
}

/// Rows that tasks write to at once, each in its own places.
pub(super) struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the values are `Send`, and the contract of `part` keeps threads apart.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(values: &'a mut [T], stride: usize) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), stride, borrow: PhantomData }
    }

    /// Asks for part of a row, which may lie past the end.
    #[inline(always)]
    pub fn prefetch(&self, isa: impl Isa, row: usize, column: usize, len: usize) {
        isa.prefetch_values(self.start.wrapping_add(row * self.stride + column), len);
    }

    /// # Safety
    /// While the result lives, nothing else uses these values.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn part(&self, row: usize, column: usize, len: usize) -> &mut [T] {
        let offset = row * self.stride + column;
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's contract.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), len) }
    }
}
