//! A row's cells as bytes, for a job that writes rows in another order than it reads them.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_row::{RowConverter, SortField};
use arrow_schema::{ArrowError, Field, FieldRef, Schema};

use super::encode::to_arrow;
use super::{Batch, Column, Format};
use crate::{Cell, Error, Result};

/// A cell opens with its column's position and its own length.
type CellHeader = [usize; 2];

/// The bytes hold all of a cell that the result's format will show, and nothing for a column that the row lacks.
pub struct RowCodec {
    columns: Vec<ColumnCodec>,
}

struct ColumnCodec {
    field: FieldRef,
    /// Without one, a cell is its JSON text.
    converter: Option<RowConverter>,
}

impl RowCodec {
    pub fn new(format: Format, fields: Vec<Field>) -> Result<Self> {
        let column = |field: Field| {
            let converter =
                (!format.is_text()).then(|| RowConverter::new(vec![SortField::new(field.data_type().clone())]));
            let converter = converter.transpose().map_err(failure(&field))?;
            Ok(ColumnCodec { field: field.into(), converter })
        };
        Ok(Self { columns: fields.into_iter().map(column).collect::<Result<_>>()? })
    }

    /// The columns are [`Column::Cells`].
    pub fn encode(&self, batch: Batch) -> Result<Vec<Vec<u8>>> {
        let mut encoded = vec![Vec::new(); batch.rows];
        for (position, (codec, column)) in self.columns.iter().zip(batch.columns).enumerate() {
            let Column::Cells(cells) = column else { unreachable!("a source's values are cells") };
            if cells.is_empty() {
                continue;
            }
            let (rows, cells): (Vec<_>, Vec<_>) = cells.into_iter().unzip();
            for (row, cell) in rows.into_iter().zip(codec.encode(cells).map_err(failure(&codec.field))?) {
                let header: CellHeader = [position, cell.len()];
                encoded[row].extend(bytemuck::bytes_of(&header));
                encoded[row].extend(cell);
            }
        }
        Ok(encoded)
    }

    /// Each row's cells, with their columns' names.
    pub fn decode(&self, encoded: &[Vec<u8>]) -> Result<Vec<Vec<(String, Cell)>>> {
        let mut columns: BTreeMap<usize, (Vec<usize>, Vec<&[u8]>)> = BTreeMap::new();
        for (row, bytes) in encoded.iter().enumerate() {
            let mut rest = &bytes[..];
            while let Some(header) = rest.split_off(..size_of::<CellHeader>()) {
                let [position, length]: CellHeader = bytemuck::pod_read_unaligned(header);
                let (rows, cells) = columns.entry(position).or_default();
                rows.push(row);
                cells.push(rest.split_off(..length).expect("`encode` has written it"));
            }
        }
        let mut decoded = vec![Vec::new(); encoded.len()];
        for (position, (rows, cells)) in columns {
            let codec = &self.columns[position];
            for (row, cell) in rows.into_iter().zip(codec.decode(&cells).map_err(failure(&codec.field))?) {
                decoded[row].push((codec.field.name().clone(), cell));
            }
        }
        Ok(decoded)
    }
}

impl ColumnCodec {
    fn encode(&self, cells: Vec<Cell>) -> Result<Vec<Vec<u8>>, ArrowError> {
        let Some(converter) = &self.converter else {
            return Ok(cells.into_iter().map(|cell| cell.into_json_text().into()).collect());
        };
        let count = cells.len();
        let array = to_arrow(&self.field, cells.into_iter().enumerate().collect(), count)?;
        Ok(converter.convert_columns(&[array])?.iter().map(|cell| cell.data().to_vec()).collect())
    }

    fn decode(&self, cells: &[&[u8]]) -> Result<Vec<Cell>, ArrowError> {
        let Some(converter) = &self.converter else {
            return Ok(cells.iter().map(|text| Cell::Literal(String::from_utf8_lossy(text).into())).collect());
        };
        let parser = converter.parser();
        let column = converter.convert_rows(cells.iter().map(|cell| parser.parse(cell)))?;
        let batch = Arc::new(RecordBatch::try_new(Schema::new([self.field.clone()]).into(), column)?);
        Ok((0..cells.len()).map(|row| Cell::Arrow { batch: batch.clone(), column: 0, row }).collect())
    }
}

fn failure(field: &Field) -> impl Fn(ArrowError) -> Error {
    move |error| Error::Output(format!("the column `{}` cannot be kept unchanged: {error}", field.name()))
}
