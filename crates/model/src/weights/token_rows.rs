//! The rows that an adapter has trained for single tokens. They take the place of the base's as those are read.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use tokenmill_kernels::{Float, StoredRows};

use super::adapter_config::CONFIG_FILE;
use super::{Rows, WeightSource};
use crate::spec::RowSlice;
use crate::{Error, Result};

/// What PEFT calls such rows, though they are no differences.
pub(super) const TOKEN_ROWS: &str = ".trainable_tokens_delta";

#[derive(Clone)]
pub(super) struct TokenRows {
    /// It is among the source's tensors, but not among its names.
    pub tensor: String,
    /// The token of each of its rows.
    pub tokens: Vec<usize>,
}

impl WeightSource {
    pub(super) fn with_token_rows(
        &self,
        weight: &str,
        [rows, width]: [usize; 2],
        slice: Option<RowSlice>,
        base: Rows,
    ) -> Result<Rows> {
        let Some(adapter) = &self.adapter else { return Ok(base) };
        let Some(TokenRows { tensor, tokens }) = adapter.token_rows.get(weight) else { return Ok(base) };
        if let Some(token) = tokens.iter().find(|&&token| token >= rows) {
            let cause = format!("`trainable_token_indices` has {token}, and `{weight}` has only {rows} rows");
            return Err(Error::file(&adapter.repo, CONFIG_FILE, cause));
        }
        let values = self.values(tensor, &[tokens.len(), width])?;
        let trained = tokens.iter().copied().zip(values.chunks(width).map(Vec::from)).collect();
        Ok(Box::new(WithTokenRows { base, slice, width, trained }))
    }
}

struct WithTokenRows {
    base: Rows,
    slice: Option<RowSlice>,
    width: usize,
    trained: BTreeMap<usize, Vec<f32>>,
}

impl StoredRows for WithTokenRows {
    fn float(&self) -> Float {
        Float::F32
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        let mut values = vec![0.0; rows.len() * self.width];
        self.base.read_f32(rows.clone(), &mut values)?;
        for (row, values) in rows.zip(values.chunks_mut(self.width)) {
            if let Some(trained) = self.trained.get(&self.slice.map_or(row, |slice| slice.stored_row(row))) {
                values.copy_from_slice(trained);
            }
        }
        bytes.copy_from_slice(bytemuck::cast_slice(&values));
        Ok(())
    }
}
