//! Whether a result's values belong to the rows and responses that they are joined to.

use std::collections::HashSet;

use tokenmill_data::{Fields, InputOptions, Layout, unpacked};

use super::join::Join;
use super::score_table::{ScoreFile, ScoreTable};
use crate::input::{Input, Outcome, Pass};
use crate::output::META;
use crate::output::stored::{check_origin, row_index};
use crate::{Error, Result};

/// Mapping these changes neither which responses a row has nor their order.
const PROMPT_COLUMNS: [&str; 8] = ["prompt", "instruction", "query", "input", "context", "history", "system", "tools"];

pub(super) fn check_rows(input: &mut Input, file: &ScoreFile, table: &ScoreTable) -> Result<()> {
    let path = &file.scores.path;
    if let Some(meta) = &file.meta {
        return check_origin(input, path, meta, table.rows());
    }
    let is_from_ray = file.key("dropped").is_some();
    if is_from_ray && is_numbered_by_own_column(input, table)? {
        let cause = "its `row` seems to be the input's own column of that name, which Ray has kept, and `select` joins \
                     by position. Rename that column in the input, and run the stage again";
        return Err(Error::at(path, cause));
    }
    input
        .notes
        .push(format!("no .{META} lies beside {}, so nothing shows that it came from this input", path.display()));
    Ok(())
}

/// Whether the input has a column `row` that is not each row's position, and that holds all of the table's rows.
fn is_numbered_by_own_column(input: &Input, table: &ScoreTable) -> Result<bool> {
    if !input.dataset.sample[0].contains_key("row") {
        return Ok(false);
    }
    let mut own_numbers = HashSet::new();
    let mut any_differs = false;
    let pass = Pass { lists_bad_rows: true, ..input.pass("checking") };
    let own_number = |fields: Fields, _: &mut _| Ok(row_index(&fields));
    input.process(pass, own_number, Ok, |outcomes| {
        for Outcome { row, result, .. } in outcomes {
            let Ok(Some(own)) = result else { continue };
            own_numbers.insert(own);
            any_differs |= own != row;
        }
        Ok(())
    })?;
    Ok(any_differs && table.rows().iter().all(|row| own_numbers.contains(row)))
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

/// Where a column names the better response, the source has its values in its own order, and a result has the chosen
/// response's first. `--by` must not join the two.
pub(super) fn goes_by_source_order(join: &Join, input: &Input) -> Result<bool> {
    let Some(by) = &join.by else { return Ok(false) };
    if (0..join.files.len()).all(|result| by.result_columns(result).is_empty()) {
        return Ok(true);
    }
    let is_list = |name: &&String| {
        let mut cells = input.dataset.sample.iter().filter_map(|fields| fields.get(*name));
        cells.any(|cell| unpacked(cell).is_array())
    };
    match by.source_columns().find(is_list) {
        Some(name) => Err(Error::Usage(format!(
            "{}: `{name}` is in the order of the source's columns, and a result has the chosen response first. \
             Go by one of them, and test the other with `--if`",
            by.title
        ))),
        None => Ok(false),
    }
}

fn response_mappings(options: &InputOptions) -> HashSet<(String, String)> {
    let mappings = options.column.iter().map(|(ours, theirs)| (ours.to_lowercase(), theirs.to_lowercase()));
    mappings.filter(|(ours, theirs)| ours != theirs && !PROMPT_COLUMNS.contains(&ours.as_str())).collect()
}
