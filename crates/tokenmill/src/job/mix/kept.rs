//! The columns that a mix carries along from any of its sources.

use tokenmill_data::{Reader, column_key, column_names};

use crate::input::{Input, SurveyedColumns};
use crate::{Error, Result};

/// From here on, the inputs read them.
pub(super) fn survey(keep: &[String], sources: &[(Input, Reader)]) -> Result<SurveyedColumns> {
    let mut kept = SurveyedColumns::default();
    if keep.is_empty() {
        return Ok(kept);
    }
    for (input, _) in sources {
        kept.add_all(SurveyedColumns::named_by(input, keep)?, &input.dataset.source.name)?;
    }
    // A later job would read them in place of the mix's own columns.
    kept.renames_layout_columns = keep == ["all"];
    let is_found = |name: &String| column_key(kept.columns.iter().map(|(key, _)| key), name).is_some();
    match keep.iter().find(|name| *name != "all" && !is_found(name)) {
        Some(name) => {
            let columns = sources.iter().flat_map(|(input, _)| column_names(&input.dataset.sample));
            let found = tokenmill_record::quoted(columns);
            Err(Error::Usage(format!("`--keep {name}`: no source has such a column. Found: {found}")))
        }
        None => Ok(kept),
    }
}
