//! A result's columns: `row`, the job's own, and the source's that are carried along.

use std::collections::{HashMap, HashSet};

use arrow_array::ArrayRef;
use arrow_array::types::Int64Type;
use arrow_schema::{DataType, Field, Schema};
use tokenmill_data::sink::{Batch, Column, ColumnType, Encoded, Format, Table};
use tokenmill_data::{Fields, is_layout_column};
use tokenmill_record::quoted;

use super::arrays::flat;
use super::{Destination, Output, Plan};
use crate::account::Ledger;
use crate::account::wording::counted;
use crate::input::{Chunk, Input, SurveyedColumns, Worked, json_cells};
use crate::{Error, Result};

/// Some of a result's rows, with the account of the source rows behind them.
pub(crate) struct Part {
    pub ledger: Ledger,
    pub rows: Option<Encoded>,
}

impl Part {
    pub fn new(table: &Table, mut ledger: Ledger, rows: usize, columns: Vec<Column>) -> Result<Self> {
        ledger.tally.result_rows += rows as u64;
        Ok(Self { ledger, rows: (rows > 0).then(|| table.encode(Batch { rows, columns })).transpose()? })
    }
}

impl Worked for Part {
    fn tokens(&self) -> u64 {
        self.ledger.tally.tokens()
    }
}

/// A table with one row for each source row that is not dropped.
pub(crate) struct ResultTable {
    pub table: Table,
    /// The job's own columns, where only the data can tell their types.
    converted: SurveyedColumns,
    kept: SurveyedColumns,
}

impl ResultTable {
    /// `index` names the column of source rows. A kept column whose name is taken gets `source_` before it.
    pub fn new(format: Format, index: &str, own: Vec<Field>, kept: SurveyedColumns) -> Result<Self> {
        let mut fields = [vec![Field::new(index, DataType::Int64, true)], own].concat();
        let first_kept = fields.len();
        let mut taken: HashSet<String> = fields.iter().map(|field| field.name().clone()).collect();
        for field in kept.fields()? {
            let name = kept_name(field.name(), &kept, &taken);
            taken.insert(name.clone());
            fields.push(field.with_name(name));
        }
        let names = fields[first_kept..].iter().map(|field| field.name().as_str());
        let metadata = ColumnType::metadata(names.zip(kept.columns.iter().map(|(_, column_type)| column_type)));
        let schema = Schema::new_with_metadata(fields, HashMap::from_iter(metadata));
        let table = Table { format, schema: schema.into(), folder_format: None };
        Ok(Self { table, converted: SurveyedColumns::default(), kept })
    }

    /// For a job whose own columns are JSON.
    pub fn of_converted(format: Format, converted: SurveyedColumns, kept: SurveyedColumns) -> Result<Self> {
        let own = converted.fields()?;
        Ok(Self { converted, ..Self::new(format, "row", own, kept)? })
    }

    /// Begins the result, whose metadata then tells the kept columns from the job's own.
    pub fn begin(&self, destination: Destination, mut plan: Plan, input: Option<&Input>) -> Result<Output> {
        plan.kept_columns = self.kept_names().cloned().collect();
        Output::begin(destination, plan, &self.table, input)
    }

    /// The names that the kept columns are written under.
    pub fn kept_names(&self) -> impl Iterator<Item = &String> {
        let fields = self.table.schema.fields();
        fields[fields.len() - self.kept.columns.len()..].iter().map(|field| field.name())
    }

    /// For a result that is a dataset itself. KTO's `label` is meant to be read again.
    pub fn note_on_kept_layout_columns(&self) -> Option<String> {
        let names = Vec::from_iter(self.kept_names().filter(|name| is_layout_column(name) && *name != "label"));
        let harm = "A later job may read a kept column as part of the conversation, or in its place";
        (!names.is_empty()).then(|| format!("`--keep` carries {} along. {harm}", quoted(names)))
    }

    pub fn keeps(&self, column: &str) -> bool {
        self.kept.has(column)
    }

    pub fn part<T>(&self, chunk: Chunk<T>, own: Vec<ArrayRef>) -> Result<Part> {
        self.with_own(chunk, own.into_iter().map(Column::Typed))
    }

    pub fn converted_part(&self, mut chunk: Chunk<Fields>) -> Result<Part> {
        let rows = std::mem::take(&mut chunk.values).into_iter().map(|row| json_cells(self.converted.filled(row)));
        self.with_own(chunk, self.converted.transpose(rows))
    }

    fn with_own<T>(&self, chunk: Chunk<T>, own: impl Iterator<Item = Column>) -> Result<Part> {
        let rows = chunk.rows.len();
        let index = Column::Typed(flat::<Int64Type>(chunk.rows));
        let columns = [index].into_iter().chain(own).chain(self.kept.transpose(chunk.kept)).collect();
        Part::new(&self.table, chunk.ledger, rows, columns)
    }
}

/// The name that a kept column is written under. A new name is never that of another kept column.
fn kept_name(own_name: &str, kept: &SurveyedColumns, taken: &HashSet<String>) -> String {
    let mut name = own_name.to_owned();
    if kept.renames_layout_columns && is_layout_column(&name) {
        name.insert_str(0, "source_");
    }
    while taken.contains(&name) || name != own_name && kept.has(&name) {
        name.insert_str(0, "source_");
    }
    name
}

/// Finds, before any work is done, the row that would keep a result from being tensors.
#[derive(Default)]
pub(crate) struct ResponseCounts {
    /// The first row, and its number of responses.
    first: Option<(u64, usize)>,
}

impl ResponseCounts {
    pub fn add(&mut self, row: u64, count: usize) -> Result<()> {
        let (first_row, expected) = *self.first.get_or_insert((row, count));
        if count == expected {
            return Ok(());
        }
        Err(Error::Failed(format!(
            "row {row} has {} and row {first_row} has {expected}, but a tensor's rows have one shape. Write .parquet",
            counted(count as u64, "response")
        )))
    }
}
