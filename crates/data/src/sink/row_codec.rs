//! A row's cells as bytes, for a job that writes rows in another order than it reads them.

use std::sync::Arc;

use arrow_row::{RowConverter, SortField};
use arrow_schema::{ArrowError, Field, Schema};

use super::batch::cast_to;
use super::{Batch, Column, Format, Table};
use crate::{Cell, Error, Result};

/// The bytes hold all of a cell that the result's format will show.
pub struct RowCodec {
    table: Table,
    /// Without one, a row is the JSON text of each of its cells.
    converter: Option<RowConverter>,
}

impl RowCodec {
    pub fn new(format: Format, fields: Vec<Field>) -> Result<Self> {
        let is_typed = !format.is_text() && !fields.is_empty();
        let types = fields.iter().map(|field| SortField::new(field.data_type().clone())).collect();
        let converter = is_typed.then(|| RowConverter::new(types)).transpose().map_err(failure)?;
        let table = Table { format: Format::Memory, schema: Schema::new(fields).into(), folder_format: None };
        Ok(Self { table, converter })
    }

    /// The columns are [`Column::Cells`].
    pub fn encode(&self, batch: Batch) -> Result<Vec<Vec<u8>>> {
        if let Some(converter) = &self.converter {
            let batch = self.table.encode(batch)?.into_batch();
            let rows = converter.convert_columns(batch.columns()).map_err(failure)?;
            return Ok(rows.iter().map(|row| row.data().to_vec()).collect());
        }
        let mut rows = vec![Vec::new(); batch.rows];
        for (position, column) in batch.columns.into_iter().enumerate() {
            let Column::Cells(cells) = column else { unreachable!("a source's values are cells") };
            for (row, cell) in cells {
                rows[row].push((position, cell.into_json_text()));
            }
        }
        Ok(rows.iter().map(|row| serde_json::to_vec(row).expect("JSON serializes")).collect())
    }

    /// Each row's cells, with their columns' names.
    pub fn decode(&self, rows: &[Vec<u8>]) -> Result<Vec<Vec<(String, Cell)>>> {
        let schema = &self.table.schema;
        let name = |column: usize| schema.field(column).name().clone();
        let Some(converter) = &self.converter else {
            let cells = |row: &Vec<u8>| {
                let texts: Vec<(usize, String)> = serde_json::from_slice(row).expect("`encode` has written it");
                texts.into_iter().map(|(column, text)| (name(column), Cell::Literal(text))).collect()
            };
            return Ok(rows.iter().map(cells).collect());
        };
        let parser = converter.parser();
        let columns = converter.convert_rows(rows.iter().map(|row| parser.parse(row))).map_err(failure)?;
        // A dictionary comes back as its values.
        let batch = Arc::new(cast_to(schema, &columns).map_err(failure)?);
        let cell = |column, row| (name(column), Cell::Arrow { batch: batch.clone(), column, row });
        Ok((0..rows.len()).map(|row| (0..columns.len()).map(|column| cell(column, row)).collect()).collect())
    }
}

fn failure(error: ArrowError) -> Error {
    Error::Output(format!("the columns cannot be kept unchanged: {error}"))
}
