//! The rows that an adapter has trained for single tokens. They take the place of the base's as those are read.

use std::collections::BTreeMap;

use super::adapter_config::CONFIG_FILE;
use super::edited::edited;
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
        let trained: BTreeMap<_, _> = tokens.iter().copied().zip(values.chunks(width).map(Vec::from)).collect();
        Ok(edited(base, slice, width, move |row, values| {
            if let Some(trained) = trained.get(&row) {
                values.copy_from_slice(trained);
            }
        }))
    }
}
