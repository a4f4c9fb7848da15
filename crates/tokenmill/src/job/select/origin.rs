//! Whether a result's values belong to the rows and responses that they are joined to.

use std::collections::BTreeSet;

use tokenmill_data::{Fields, InputOptions, Layout, as_number};

use super::score_table::{ScoreFile, ScoreTable};
use crate::input::{Input, Outcome, Pass};
use crate::output::META;
use crate::output::stored::check_origin;
use crate::{Error, Result};

/// Mapping these changes neither which responses a row has nor their order.
const PROMPT_COLUMNS: [&str; 5] = ["prompt", "instruction", "input", "system", "tools"];

pub(super) fn check_rows(input: &mut Input, file: &ScoreFile, table: &ScoreTable) -> Result<()> {
    let path = &file.scores.path;
    if let Some(meta) = &file.meta {
        return check_origin(input, path, meta, table.rows());
    }
    let is_from_ray = file.key("dropped").is_some();
    if is_from_ray && has_other_row_numbers(input)? {
        let cause = "Ray has kept the input's own column `row`, and `select` joins by position. \
                     Drop that column before the stage, or join the two yourself";
        return Err(Error::at(path, cause));
    }
    input
        .notes
        .push(format!("no .{META} lies beside {}, so nothing shows that it came from this input", path.display()));
    Ok(())
}

/// Whether the input has a column `row` that is not each row's position.
fn has_other_row_numbers(input: &Input) -> Result<bool> {
    if !input.dataset.sample[0].contains_key("row") {
        return Ok(false);
    }
    let differs = |row, fields: Fields, _: &mut _| Ok(fields.get("row").and_then(as_number) != Some(row as f64));
    let mut any_differs = false;
    let pass = Pass { lists_bad_rows: true, ..input.pass("checking") };
    input.process_indexed(pass, differs, Ok, |outcomes: Vec<Outcome<bool>>| {
        any_differs |= outcomes.iter().any(|outcome| matches!(outcome.result, Ok(true)));
        Ok(())
    })?;
    Ok(any_differs)
}

/// Fails if the result has its values for other responses than `options` read, or has them in another order.
pub(super) fn check_responses(file: &ScoreFile, options: &InputOptions, layout: Layout) -> Result<()> {
    let Some(plan) = file.meta.as_ref().map(|meta| &meta.plan) else { return Ok(()) };
    let Some(scored_layout) = plan.layout.filter(|layout| layout.has_responses()) else { return Ok(()) };
    let cause = if plan.command == "select" {
        "`select` has reordered its responses. Pass the result that they were scored in".into()
    } else if scored_layout != layout {
        format!("it was made in the layout `{scored_layout}`, and the rows are read as `{layout}`")
    } else if plan.input.as_ref().is_some_and(|scored| response_mappings(scored) != response_mappings(options)) {
        "it was made with other `--column` flags than the rows are read with, so its responses may be others".into()
    } else {
        return Ok(());
    };
    Err(Error::at(&file.scores.path, cause))
}

fn response_mappings(options: &InputOptions) -> BTreeSet<&(String, String)> {
    options.column.iter().filter(|(ours, theirs)| ours != theirs && !PROMPT_COLUMNS.contains(&ours.as_str())).collect()
}
