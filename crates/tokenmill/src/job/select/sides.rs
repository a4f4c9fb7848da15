//! Kept columns that describe one side of a pair, in a result whose sides may be swapped.

use tokenmill_record::quoted;

use crate::input::Cells;
use crate::output::ResultTable;

/// The columns of `logprobs` that stand for a pair's two sides. TRL's trainer reads them by these names.
pub(super) const REFERENCE_COLUMNS: [&str; 2] = ["ref_chosen_logps", "ref_rejected_logps"];

pub(super) struct KeptSides<'a> {
    table: &'a ResultTable,
    /// Whether both reference columns are kept under their own names, and each can hold the other's values.
    swaps_references: bool,
}

impl<'a> KeptSides<'a> {
    pub fn new(table: &'a ResultTable) -> Self {
        let kept_type = |name| {
            let is_kept = table.kept_names().any(|kept| kept == name);
            is_kept.then(|| table.table.schema.field_with_name(name).expect("it is kept").data_type())
        };
        let [chosen, rejected] = REFERENCE_COLUMNS.map(kept_type);
        Self { table, swaps_references: chosen.is_some() && chosen == rejected }
    }

    pub fn swap(&self, kept: &mut Cells) {
        if !self.swaps_references {
            return;
        }
        for (name, _) in kept {
            if let Some(side) = REFERENCE_COLUMNS.iter().position(|column| column == name) {
                *name = REFERENCE_COLUMNS[1 - side].into();
            }
        }
    }

    /// Names the columns that seem to be of a side, and stay as they are. `source_chosen` says whose it is.
    pub fn note(&self) -> Option<String> {
        let names_a_side = |name: &&String| name.contains("chosen") || name.contains("rejected");
        let is_swapped = |name: &str| self.swaps_references && REFERENCE_COLUMNS.contains(&name);
        let misleads = |name: &&String| !name.starts_with("source_") && !is_swapped(name);
        let names = Vec::from_iter(self.table.kept_names().filter(names_a_side).filter(misleads));
        let harm = "so in a swapped pair they describe the other side";
        (!names.is_empty()).then(|| format!("`--keep` carries {} along as they are, {harm}", quoted(names)))
    }
}
