//! The columns that a job has no need of.

use std::collections::BTreeSet;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use serde::{Deserialize, Serialize};

/// A table's reader does not decode them, and a row's digest leaves them out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unread(pub BTreeSet<String>);

impl Unread {
    pub const NONE: &'static Self = &Self(BTreeSet::new());

    /// Those of `columns` that are not wanted.
    pub fn of(columns: &[String], is_wanted: impl Fn(&str) -> bool) -> Self {
        Self(columns.iter().filter(|name| !is_wanted(name)).cloned().collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn leave_out_of(&self, batch: &RecordBatch) -> RecordBatch {
        batch.project(&self.wanted_positions(batch.schema_ref())).expect("the positions are the batch's own")
    }

    /// It is never empty, since rows with no columns could not be counted.
    pub(crate) fn wanted_positions(&self, schema: &Schema) -> Vec<usize> {
        let all = 0..schema.fields().len();
        let wanted: Vec<usize> = all.clone().filter(|&index| !self.0.contains(schema.field(index).name())).collect();
        if wanted.is_empty() { all.take(1).collect() } else { wanted }
    }
}
