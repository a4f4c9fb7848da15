//! Columns whose names and types only the data can tell: those that `--keep` carries, and those of `convert`.

use std::collections::HashMap;

use arrow_schema::Field;
use tokenmill_data::sink::{Column, ColumnType};
use tokenmill_data::{Cell, Fields};

use super::Worked;
use crate::{Error, Result};

pub(crate) const TEMPLATE_ARGUMENTS: &str = "chat_template_kwargs";

/// The columns that a row has, with their values.
pub(crate) type Cells = Vec<(String, Cell)>;

/// In the order in which they were first seen.
#[derive(Default)]
pub(crate) struct SurveyedColumns {
    pub columns: Vec<(String, ColumnType)>,
    positions: HashMap<String, usize>,
    /// Whether those that a later job would read in place of the result's own get another name.
    pub renames_layout_columns: bool,
    fills_template_arguments: bool,
}

impl Worked for SurveyedColumns {}

impl SurveyedColumns {
    /// Adds the column, or widens its type to hold `more` too.
    pub fn add(&mut self, name: String, more: ColumnType) {
        match self.positions.get(&name) {
            Some(&position) => self.columns[position].1.add(more),
            None => {
                self.positions.insert(name.clone(), self.columns.len());
                self.columns.push((name, more));
            }
        }
    }

    pub fn add_row(&mut self, cells: Cells) {
        for (name, cell) in cells {
            let column_type = ColumnType::of(&name, cell);
            self.add(name, column_type);
        }
    }

    /// TRL fails on a null among a template's arguments. So if any row has some, the others get an empty object.
    pub fn fill_template_arguments(&mut self) {
        if self.has(TEMPLATE_ARGUMENTS) {
            self.add_row(vec![(TEMPLATE_ARGUMENTS.into(), Cell::Json(Fields::new().into()))]);
            self.fills_template_arguments = true;
        }
    }

    pub fn filled(&self, mut row: Fields) -> Fields {
        if self.fills_template_arguments {
            row.entry(TEMPLATE_ARGUMENTS).or_insert_with(|| Fields::new().into());
        }
        row
    }

    pub fn has(&self, name: &str) -> bool {
        self.positions.contains_key(name)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut ColumnType> {
        Some(&mut self.columns[*self.positions.get(name)?].1)
    }

    pub fn fields(&self) -> Result<Vec<Field>> {
        let field = |(name, column_type): &(String, ColumnType)| {
            let refusal = |cause| Error::Failed(format!("the column `{name}` cannot be kept unchanged: {cause}"));
            column_type.field(name).map_err(refusal)
        };
        self.columns.iter().map(field).collect()
    }

    /// From rows to columns. The work is in the values that there are, however many columns each row lacks.
    pub fn transpose(&self, rows: impl IntoIterator<Item = Cells>) -> impl Iterator<Item = Column> {
        let mut columns = vec![Vec::new(); self.columns.len()];
        for (row, cells) in rows.into_iter().enumerate() {
            for (name, cell) in cells {
                if let Some(&position) = self.positions.get(&name) {
                    columns[position].push((row, cell));
                }
            }
        }
        columns.into_iter().map(Column::Cells)
    }
}
