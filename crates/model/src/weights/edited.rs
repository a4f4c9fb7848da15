//! A matrix whose rows an adapter changes as they are read.

use std::io;
use std::ops::Range;

use tokenmill_kernels::{Float, StoredRows};

use super::Rows;
use crate::spec::RowSlice;

/// `edit` takes a row's index in the whole tensor, and its values.
pub(super) fn edited(
    base: Rows,
    slice: Option<RowSlice>,
    width: usize,
    edit: impl Fn(usize, &mut [f32]) + Send + Sync + 'static,
) -> Rows {
    Box::new(Edited { base, slice, width, edit })
}

struct Edited<F> {
    base: Rows,
    slice: Option<RowSlice>,
    width: usize,
    edit: F,
}

impl<F: Fn(usize, &mut [f32]) + Sync> StoredRows for Edited<F> {
    fn float(&self) -> Float {
        Float::F32
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        let mut values = vec![0.0; rows.len() * self.width];
        self.base.read_f32(rows.clone(), &mut values)?;
        for (row, values) in rows.zip(values.chunks_mut(self.width)) {
            (self.edit)(self.slice.map_or(row, |slice| slice.stored_row(row)), values);
        }
        bytes.copy_from_slice(bytemuck::cast_slice(&values));
        Ok(())
    }
}
