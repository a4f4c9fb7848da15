//! The `ClassLabel` names that a job has taken from its first file, and which must then hold for every row.

use std::sync::{Arc, Mutex};

use arrow_schema::{Schema, SchemaRef};
use tokenmill_record::quoted;

use crate::{Error, Result, Row, Rows, class_names};

#[derive(Default)]
pub(crate) struct ClassesInUse(Mutex<Vec<Classes>>);

#[derive(Clone)]
struct Classes {
    column: String,
    fields: Vec<String>,
    names: Vec<String>,
}

impl ClassesInUse {
    pub fn take(&self, schema: &Schema, column: &str, fields: &[&str]) -> Vec<String> {
        let names = class_names(schema, column, fields.iter().copied());
        if !names.is_empty() {
            let fields = fields.iter().map(ToString::to_string).collect();
            let classes = Classes { column: column.into(), fields, names: names.clone() };
            self.0.lock().expect("no holder has panicked").push(classes);
        }
        names
    }

    /// A row whose file has other names for the same indices becomes an error.
    pub fn checking<'a>(&self, rows: Rows<'a>) -> Rows<'a> {
        let in_use = self.0.lock().expect("no holder has panicked").clone();
        if in_use.is_empty() {
            return rows;
        }
        let mut last_checked: Option<SchemaRef> = None;
        Box::new(rows.map(move |row| {
            let row = row?;
            if let Some(schema) = row.schema()
                && !last_checked.as_ref().is_some_and(|last| Arc::ptr_eq(last, &schema))
            {
                in_use.iter().try_for_each(|classes| classes.check(&schema, &row))?;
                last_checked = Some(schema);
            }
            Ok(row)
        }))
    }
}

impl Classes {
    fn check(&self, schema: &Schema, row: &Row) -> Result<()> {
        let Self { column, fields, names } = self;
        let own = class_names(schema, column, fields.iter().map(String::as_str));
        if own.iter().zip(names).all(|(own, first)| own == first) {
            return Ok(());
        }
        let difference =
            format!("`{column}` has the classes {} here, and {} in the first file", quoted(&own), quoted(names));
        Err(Error::input(&row.place.file, format!("{difference}. Cast the files to one `ClassLabel`")))
    }
}
