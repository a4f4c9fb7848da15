//! Whether a result's values belong to the rows and responses that they are joined to.

use std::collections::HashSet;

use tokenmill_data::{Fields, InputOptions, Layout, Reader};

use super::join::Join;
use super::score_table::{ScoreFile, ScoreTable};
use crate::account::wording::counted;
use crate::input::{Input, Outcome, Pass};
use crate::options::SelectedResponses;
use crate::output::stored::{check_origin, row_index};
use crate::output::{META, TokenOrigin};
use crate::{Error, Result};

/// Mapping these changes neither which responses a row has nor their order.
const PROMPT_COLUMNS: [&str; 8] = ["prompt", "instruction", "query", "input", "context", "history", "system", "tools"];

/// Results are joined side by side, and two shards of one cut have no row in common.
pub(super) fn check_shards(files: &[ScoreFile]) -> Result<()> {
    let mut shards = files.iter().filter_map(|file| Some((&file.scores.path, file.meta.as_ref()?.plan.shard()?)));
    let Some((first_path, first)) = shards.next() else { return Ok(()) };
    match shards.find(|(_, other)| other.count == first.count && other.index != first.index) {
        Some((path, _)) => Err(Error::Usage(format!(
            "{} and {} are different shards. Join each result's shards with `tokenmill merge` first",
            first_path.display(),
            path.display()
        ))),
        None => Ok(()),
    }
}

pub(super) fn check_rows(input: &mut Input, file: &ScoreFile, table: &ScoreTable) -> Result<()> {
    let path = &file.scores.path;
    let contradicted = table.contradicted_rows()?;
    if let Some(first) = contradicted.first() {
        let rows = counted(contradicted.len() as u64, "row");
        let path = path.display();
        input
            .notes
            .push(format!("{path} has differing values for {rows}, such as row {first}. The first of each counts"));
    }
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

/// Where a verdict names the better response, that one is read first. The source's values may be in either order.
pub(super) fn check_order(join: &Join, reader: &Reader) -> Result<()> {
    let (Some(by), Some([first, second])) = (&join.by, reader.judged_columns()) else { return Ok(()) };
    let kept_columns = join
        .files
        .iter()
        .enumerate()
        .flat_map(|(result, file)| by.result_columns(result).into_iter().filter(|name| file.has_kept(name)));
    let Some(name) = by.source_columns().cloned().chain(kept_columns).next() else { return Ok(()) };
    Err(Error::Usage(format!(
        "{}: the better response is read first, and the source's `{name}` may have another order. \
         To take them as the source has them, pass `--column chosen={first} --column rejected={second}`. \
         For a model's values, pass its source as the data and its result as `--scores`",
        by.title
    )))
}

/// That of a result's ids, once they have followed any responses that are `picked`.
pub(super) fn of_ids(file: &ScoreFile, picked: Option<SelectedResponses>) -> Option<TokenOrigin> {
    let mut origin = file.meta.as_ref()?.plan.origin_of_ids()?;
    match picked {
        Some(SelectedResponses::Pair) if file.has_responses() => origin.layout = Some(Layout::Pair),
        Some(SelectedResponses::Best) if file.has_responses() => origin.layout = Some(Layout::Chat),
        _ => {}
    }
    Some(origin)
}

fn response_mappings(options: &InputOptions) -> HashSet<(String, String)> {
    let mappings = options.column.iter().map(|(ours, theirs)| (ours.to_lowercase(), theirs.to_lowercase()));
    mappings.filter(|(ours, theirs)| ours != theirs && !PROMPT_COLUMNS.contains(&ours.as_str())).collect()
}
