//! Kept columns that describe a row's responses, in a result that puts those in another order.

use serde_json::Value;
use tokenmill_data::{Fields, column_names};
use tokenmill_record::quoted;

use crate::input::Cells;
use crate::output::ResultTable;

/// The columns of `logprobs` that stand for a pair's two sides.
pub(super) const REFERENCE_COLUMNS: [&str; 2] = ["ref_chosen_logps", "ref_rejected_logps"];

/// TRL's trainers read these by their names, in place of the texts or beside them.
const TRAINED_COLUMNS: [[&str; 2]; 2] = [REFERENCE_COLUMNS, ["chosen_ids", "rejected_ids"]];

pub(super) struct KeptSides<'a> {
    table: &'a ResultTable,
    /// The trained columns that are both kept under their own names, and can each hold the other's values.
    swapped: Vec<[&'static str; 2]>,
}

impl<'a> KeptSides<'a> {
    pub fn new(table: &'a ResultTable, swaps_sides: bool) -> Self {
        if !swaps_sides {
            return Self { table, swapped: Vec::new() };
        }
        let kept_type = |name| {
            let is_kept = table.kept_names().any(|kept| kept == name);
            is_kept.then(|| table.table.schema.field_with_name(name).expect("it is kept").data_type())
        };
        let can_swap = |sides: &[&'static str; 2]| {
            let [chosen, rejected] = sides.map(kept_type);
            chosen.is_some() && chosen == rejected
        };
        Self { table, swapped: TRAINED_COLUMNS.into_iter().filter(can_swap).collect() }
    }

    pub fn swap(&self, kept: &mut Cells) {
        for (name, _) in kept {
            if let Some(other) = self.other_side(name) {
                *name = other.into();
            }
        }
    }

    /// The kept columns that still have the source's values.
    pub fn unswapped_names(&self) -> Vec<String> {
        self.table.kept_names().filter(|name| self.other_side(name).is_none()).cloned().collect()
    }

    fn other_side(&self, name: &str) -> Option<&'static str> {
        self.swapped.iter().find_map(|sides| Some(sides[1 - sides.iter().position(|side| *side == name)?]))
    }

    /// Names the columns that seem to be of a side, and stay as they are. `source_chosen` says whose it is.
    pub fn note_on_sides(&self) -> Option<String> {
        let names_a_side = |name: &&String| name.contains("chosen") || name.contains("rejected") || *name == "margin";
        let misleads = |name: &&String| !name.starts_with("source_") && self.other_side(name).is_none();
        let names = Vec::from_iter(self.table.kept_names().filter(names_a_side).filter(misleads));
        let harm = "so in a swapped pair they describe the other side";
        (!names.is_empty()).then(|| format!("`--keep` carries {} along as they are, {harm}", quoted(names)))
    }

    /// Names the columns that seem to have numbers for each response. No picked row has more than `most` responses.
    pub fn note_on_lists(&self, sample: &[Fields], most: usize) -> Option<String> {
        let is_per_response = |value: &Value| {
            let has_number = |item: &Value| item.is_number() || item[0].is_number();
            let fits = |list: &Vec<Value>| list.len() <= most && list.iter().any(has_number);
            value.as_array().is_some_and(fits)
        };
        let has_lists = |name: &&String| {
            let mut values = sample.iter().filter_map(|row| row.get(*name)).filter(|value| !value.is_null()).peekable();
            values.peek().is_some() && values.all(is_per_response)
        };
        let names =
            Vec::from_iter(column_names(sample).into_iter().filter(|name| self.table.keeps(name)).filter(has_lists));
        let harm = "which is not this result's";
        (!names.is_empty())
            .then(|| format!("`--keep` carries {} along in the source's order of responses, {harm}", quoted(names)))
    }
}
