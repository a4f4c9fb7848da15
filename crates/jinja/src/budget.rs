//! A template comes with a model, and may be anyone's. So one budget bounds both its time and its memory.

use std::cell::Cell;

use crate::{Cause, Result, Value};

pub const MAX_STEPS: usize = 20_000_000;

// Costs are in units, of which a new byte takes one.
const STEP: usize = 64;
pub(crate) const ITEM: usize = 32;
const BYTES_READ_FOR_A_UNIT: usize = 8;
/// Escapes make a value's text longer than the value.
const SPELLING_FACTOR: usize = 4;

/// What is left to one rendering. Whatever may be much larger than its inputs is paid for before it is made.
pub struct Budget(Cell<usize>);

impl Budget {
    pub(crate) fn new() -> Self {
        Self(Cell::new(MAX_STEPS * STEP))
    }

    #[inline]
    fn spend(&self, units: usize) -> Result<()> {
        self.0.set(self.0.get().checked_sub(units).ok_or(Cause::OutOfSteps)?);
        Ok(())
    }

    #[inline]
    pub fn steps(&self, count: usize) -> Result<()> {
        self.spend(count.saturating_mul(STEP))
    }

    #[inline]
    pub(crate) fn items(&self, count: usize) -> Result<()> {
        self.spend(count.saturating_mul(ITEM))
    }

    #[inline]
    pub(crate) fn new_bytes(&self, count: usize) -> Result<()> {
        self.spend(count)
    }

    #[inline]
    pub(crate) fn read_bytes(&self, count: usize) -> Result<()> {
        self.spend(count / BYTES_READ_FOR_A_UNIT)
    }

    /// For a walk through all of a value.
    pub(crate) fn visit(&self, value: &Value) -> Result<()> {
        self.spend(value.weight())
    }

    /// For writing a value out, as Python or as JSON.
    pub(crate) fn spell(&self, value: &Value) -> Result<()> {
        self.spend(value.weight().saturating_mul(SPELLING_FACTOR))
    }
}
