//! safetensors and PyTorch files. Each column streams to a file of its own, and these are joined at the end.

use std::io::BufReader;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Int64Type};
use arrow_array::{Array, RecordBatch};
use arrow_schema::{DataType, Field};
use half::bf16;
use serde_json::{Map, json};

use super::staged_tensor::{Element, Tensor, copy};
use super::{Encoded, Format, Piece, Sink, Staging, Table, pickle};
use crate::nested_fields::leaf_type;
use crate::source::cells::children;
use crate::{Error, Result};

/// A metadata key for an f32 field whose values are bf16, which Arrow has no type for.
pub const STORED_AS_BF16: &str = "tokenmill.bf16";

pub(super) struct Tensors {
    format: Format,
    /// With the shape of one row.
    columns: Vec<Tensor>,
}

fn element(field: &Field) -> Option<Element> {
    let (safetensors, torch_storage, bytes) = match leaf_type(field.data_type()) {
        DataType::Float32 if field.metadata().contains_key(STORED_AS_BF16) => ("BF16", "BFloat16Storage", 2),
        DataType::Float32 => ("F32", "FloatStorage", 4),
        DataType::Float64 => ("F64", "DoubleStorage", 8),
        DataType::Int64 => ("I64", "LongStorage", 8),
        DataType::Int32 => ("I32", "IntStorage", 4),
        DataType::Int16 => ("I16", "ShortStorage", 2),
        DataType::Int8 => ("I8", "CharStorage", 1),
        DataType::Boolean => ("BOOL", "BoolStorage", 1),
        _ => return None,
    };
    Some(Element { safetensors, torch_storage, bytes })
}

impl Tensors {
    pub fn new(table: &Table) -> Result<Self> {
        let column = |(index, field): (usize, &std::sync::Arc<Field>)| {
            let name = field.name().clone();
            if name == "__metadata__" && table.format == Format::Safetensors {
                return Err(Error::Usage(format!(
                    "safetensors keeps the name `{name}` for itself. Write another format"
                )));
            }
            let refusal = || {
                let held = "f32, f64, signed integers and booleans";
                Error::Usage(format!(
                    "`{name}` is of the type {}, and a file of tensors holds {held}. Write .parquet or .jsonl",
                    field.data_type()
                ))
            };
            Ok(Tensor {
                element: element(field).ok_or_else(refusal)?,
                name,
                shape: Vec::new(),
                file: format!("tensor-{index}"),
            })
        };
        Ok(Self {
            format: table.format,
            columns: table.schema.fields().iter().enumerate().map(column).collect::<Result<_>>()?,
        })
    }

    /// The shapes of one row, as the first batch recorded them.
    fn recorded_shapes(staging: &mut Staging) -> Result<Option<Vec<Vec<usize>>>> {
        Ok(serde_json::from_reader(BufReader::new(staging.read("shapes")?)).ok())
    }
}

impl Sink for Tensors {
    fn write(&mut self, staging: &mut Staging, rows: Encoded) -> Result<()> {
        let batch = rows.into_batch();
        let recorded = Self::recorded_shapes(staging)?;
        let mut shapes = Vec::new();
        for (index, (column, array)) in self.columns.iter().zip(batch.columns()).enumerate() {
            let flat =
                flatten(array).filter(|(shape, _)| recorded.as_ref().is_none_or(|recorded| recorded[index] == *shape));
            let (shape, values) = flat.ok_or_else(|| {
                let expected = recorded.as_ref().map(|recorded| recorded[index].clone());
                Error::Output(format!(
                    "`{}` has another shape in {} than in the first, or a null, so it cannot be a tensor. Write .parquet, or pad it",
                    column.name,
                    odd_row(&batch, index, expected)
                ))
            })?;
            let mut file = staging.file(&column.file);
            match column.element.safetensors {
                "BOOL" => file.append(&values.as_boolean().values().iter().map(u8::from).collect::<Vec<_>>())?,
                "BF16" => {
                    let values = values.as_primitive::<Float32Type>().values().iter();
                    file.append(bytemuck::cast_slice(&values.map(|&value| bf16::from_f32(value)).collect::<Vec<_>>()))?;
                }
                _ => file.append(&values.to_data().buffers()[0][..values.len() * column.element.bytes])?,
            }
            shapes.push(shape);
        }
        if recorded.is_none() {
            staging.file("shapes").append(json!(shapes).to_string().as_bytes())?;
        }
        Ok(())
    }

    fn finish(&mut self, staging: &mut Staging, rows: u64) -> Result<Vec<Piece>> {
        let shapes = Self::recorded_shapes(staging)?.unwrap_or_else(|| vec![Vec::new(); self.columns.len()]);
        for (column, shape) in self.columns.iter_mut().zip(shapes) {
            column.shape = [vec![rows as usize], shape].concat();
        }
        let mut joined = staging.final_file("joined");
        if self.format == Format::Torch {
            pickle::write_archive(staging, &self.columns, joined)?;
        } else {
            // Widest elements first, so that every tensor is aligned.
            self.columns.sort_by_key(|column| std::cmp::Reverse(column.element.bytes));
            joined.append(&safetensors_header(&self.columns))?;
            for column in &self.columns {
                copy(staging, &column.file, &mut joined)?;
            }
        }
        Ok(vec![Piece::Whole("joined".into())])
    }
}

/// Names the first row whose value in `column` is not a tensor of the first row's shape.
fn odd_row(batch: &RecordBatch, column: usize, expected: Option<Vec<usize>>) -> String {
    let shape = |row| flatten(&batch.column(column).slice(row, 1)).map(|(shape, _)| shape);
    let expected = expected.or_else(|| shape(0));
    let odd = (0..batch.num_rows()).find(|&row| shape(row).is_none() || shape(row) != expected).unwrap_or(0);
    // A packed row has no index in the source.
    let indices = batch.column(0).as_primitive_opt::<Int64Type>();
    indices.map_or("a later row".into(), |indices| format!("row {}", indices.value(odd)))
}

/// The shape of each row, if they all have one, and the values in order.
fn flatten(mut array: &dyn Array) -> Option<(Vec<usize>, arrow_array::ArrayRef)> {
    let mut shape = Vec::new();
    let mut rows = 0..array.len();
    while let Some((items, item_rows)) = children(array, rows.clone()) {
        let width = item_rows.len() / rows.len().max(1);
        if rows.any(|row| {
            array.is_null(row) || children(array, row..row + 1).is_none_or(|(_, items)| items.len() != width)
        }) {
            return None;
        }
        shape.push(width);
        array = items;
        rows = item_rows;
    }
    let values = array.slice(rows.start, rows.len());
    (values.null_count() == 0).then_some((shape, values))
}

fn safetensors_header(tensors: &[Tensor]) -> Vec<u8> {
    let mut header = Map::from_iter([("__metadata__".into(), json!({"format": "pt"}))]);
    let mut end = 0;
    for Tensor { name, element, shape, .. } in tensors {
        let start = end;
        end += shape.iter().product::<usize>() * element.bytes;
        header
            .insert(name.clone(), json!({"dtype": element.safetensors, "shape": shape, "data_offsets": [start, end]}));
    }
    let mut header = json!(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    [&(header.len() as u64).to_le_bytes()[..], &header].concat()
}
