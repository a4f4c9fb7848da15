//! The groups of rows that `--group-by` makes.

use serde_json::Value;
use tokenmill_data::Fields;

use crate::Result;
use crate::input::Input;

pub(super) struct Groups {
    column: String,
    /// What the indices in a `ClassLabel` column stand for.
    class_names: Vec<String>,
}

impl Groups {
    pub fn by(name: &str, input: &Input) -> Result<Self> {
        let column = input.column_key("--group-by", name)?;
        Ok(Self { class_names: input.dataset.class_names(&column, &[]), column })
    }

    /// The name of a row's group.
    pub fn of(&self, fields: &Fields) -> String {
        match fields.get(&self.column).unwrap_or_default() {
            Value::String(text) => text.clone(),
            value if let Some(name) = value.as_u64().and_then(|index| self.class_names.get(index as usize)) => {
                name.clone()
            }
            other => tokenmill_record::json::compact(other),
        }
    }
}
