//! Embedding tables. One that is on the card costs a batch only the upload of its token ids.

use tokenmill_kernels::{Float, Precision, Result, Table, TensorShape, check};

use crate::Cuda;
use crate::driver::Buffer;
use crate::memory::{Memory, Tensor};
use crate::program::arguments;
use crate::weights::upload_rows;

pub struct UploadedTable {
    table: Table,
    /// In a precision that holds its values exactly.
    on_card: Option<(Buffer, Precision)>,
}

impl AsRef<TensorShape> for UploadedTable {
    fn as_ref(&self) -> &TensorShape {
        &self.table.shape
    }
}

pub(crate) fn load(memory: &Memory, table: Table, has_room: bool) -> Result<UploadedTable> {
    if !has_room {
        return Ok(UploadedTable { table, on_card: None });
    }
    let precision = if table.stored.float() == Float::Bf16 { Precision::Bf16 } else { Precision::F32 };
    let shape = TensorShape { precision, ..table.shape };
    let values = memory.allocate(shape.rows.saturating_mul(shape.width).saturating_mul(precision.bytes()))?;
    upload_rows(memory, &*table.stored, shape, &values, 0)?;
    Ok(UploadedTable { table, on_card: Some((values, precision)) })
}

pub(crate) fn look_up(
    device: &mut Cuda,
    uploaded: &UploadedTable,
    rows: &[u32],
    scale: f32,
    sum: Option<Tensor>,
) -> Result<Tensor> {
    let shape = check::look_up::<Cuda>(uploaded, rows, sum.as_ref())?;
    let is_added = sum.is_some();
    let output = sum.map_or_else(|| device.memory.tensor(shape), Ok)?;
    let needed_rows;
    let (values, precision, rows) = match &uploaded.on_card {
        Some((values, precision)) => (values, *precision, device.memory.upload(rows)?),
        None => {
            let (values, places) = uploaded.table.read_distinct(rows)?;
            needed_rows = device.memory.upload(&values)?;
            (&*needed_rows, Precision::F32, device.memory.upload(&places)?)
        }
    };
    let is_bf16 = precision == Precision::Bf16;
    let arguments = arguments![values.at(0), shape.width, is_bf16, rows.at(0), scale, is_added, &output];
    // SAFETY: the arguments have passed their check, so the values have each of the rows.
    unsafe { device.along_rows("look_up_rows", shape, arguments)? };
    Ok(output)
}
