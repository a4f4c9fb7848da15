//! The columns that a mix carries along from any of its sources.

use tokenmill_data::sink::ColumnType;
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
    for name in keep.iter().filter(|name| *name != "all") {
        if column_key(kept.columns.iter().map(|(key, _)| key), name).is_some() {
            continue;
        }
        // Only rows that are not selected may have it.
        let Some(key) = sources.iter().find_map(|(input, _)| input.find_column(name).transpose()).transpose()? else {
            let columns = sources.iter().flat_map(|(input, _)| column_names(&input.dataset.sample));
            let found = tokenmill_record::quoted(columns);
            return Err(Error::Usage(format!("`--keep {name}`: no source has such a column. Found: {found}")));
        };
        kept.add(key, ColumnType::default());
    }
    Ok(kept)
}
