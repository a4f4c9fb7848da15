//! Reading a result back, in any format that a sink writes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, Float32Array, Int32Array, RecordBatch, make_array};
use arrow_buffer::Buffer;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use half::bf16;
use safetensors::Dtype;
use tokenmill_hub::Hub;

use super::{Encoded, Format, STORED_AS_BF16, megatron, nest};
use crate::source::cells;
use crate::{Error, Fields, InputOptions, Result, Source, Unread};

const CHUNK_BYTES: usize = 4 << 20;

/// Calls `each` with the rows of the result at `path`, as a sink of that format would take them.
pub fn reread<E: From<Error>>(
    path: &Path,
    format: Format,
    mut each: impl FnMut(Encoded) -> Result<(), E>,
) -> Result<(), E> {
    let mut each_batch = |batch| each(Encoded::Arrow(batch));
    match format {
        Format::Safetensors | Format::Torch => tensors(path, format, each_batch),
        Format::Megatron => documents(path, each_batch),
        Format::JsonLines | Format::Csv => {
            let mut file = BufReader::with_capacity(CHUNK_BYTES, File::open(path).map_err(Error::io(path))?);
            if format == Format::Csv {
                // A column's name may hold a line break.
                let mut header = csv::Reader::from_reader(&mut file);
                header.byte_headers().map_err(|error| Error::input(path.display(), error))?;
                let end = header.position().byte();
                file.seek(SeekFrom::Start(end)).map_err(Error::io(path))?;
            }
            loop {
                let text = file.fill_buf().map_err(Error::io(path))?.to_vec();
                if text.is_empty() {
                    return Ok(());
                }
                file.consume(text.len());
                each(Encoded::Text(text))?;
            }
        }
        _ => source(path)?.all_batches().try_for_each(|batch| each_batch(batch?)),
    }
}

/// Calls `each` with every row of the result at `path`. The rows may lack the `unread` columns.
pub fn reread_rows<E: From<Error>>(
    path: &Path,
    format: Format,
    unread: &Unread,
    mut each: impl FnMut(Fields) -> Result<(), E>,
) -> Result<(), E> {
    if !format.is_tensors() && format != Format::Megatron {
        return source(path)?.rows(0, unread).try_for_each(|row| {
            let row = row?;
            each(row.parse().map_err(|fault| Error::input(&row.place, fault))?)
        });
    }
    reread(path, format, |rows| {
        let batch = unread.leave_out_of(&rows.into_batch());
        (0..batch.num_rows())
            .try_for_each(|row| each(cells::row_fields(&batch, row).map_err(|f| Error::input(path.display(), f))?))
    })
}

/// The schema of the result's first batch. A text format has none.
pub fn first_schema(path: &Path, format: Format) -> Result<Option<SchemaRef>> {
    if format.is_text() {
        return Ok(None);
    }
    found(reread(path, format, |rows| Err(Stop::Found(rows.into_batch().schema()))))
}

pub fn first_row(path: &Path, format: Format) -> Result<Option<Fields>> {
    found(reread_rows(path, format, Unread::NONE, |fields| Err(Stop::Found(fields))))
}

/// Ends a reading at its first item.
enum Stop<T> {
    Found(T),
    Failed(Error),
}

impl<T> From<Error> for Stop<T> {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

fn found<T>(reading: Result<(), Stop<T>>) -> Result<Option<T>> {
    match reading {
        Ok(()) => Ok(None),
        Err(Stop::Found(item)) => Ok(Some(item)),
        Err(Stop::Failed(error)) => Err(error),
    }
}

fn source(path: &Path) -> Result<Source> {
    let options = InputOptions { max_row_bytes: usize::MAX, ..InputOptions::new([path.to_string_lossy()]) };
    Source::open(&options, None, &Hub::default())
}

struct StoredTensor {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    /// Where its values lie in the file.
    start: u64,
}

fn tensors<E: From<Error>>(
    path: &Path,
    format: Format,
    mut each: impl FnMut(RecordBatch) -> Result<(), E>,
) -> Result<(), E> {
    let damaged = |cause: &dyn ToString| Error::input(path.display(), cause.to_string());
    let file = File::open(path).map_err(Error::io(path))?;
    let mut stored = Vec::new();
    if format == Format::Torch {
        let mut archive = zip::ZipArchive::new(&file).map_err(|error| damaged(&error))?;
        for (key, info) in
            anamnesis::parse_pth(path).map_err(|error| damaged(&error))?.tensor_info().into_iter().enumerate()
        {
            let entry = archive.by_name(&format!("archive/data/{key}")).map_err(|error| damaged(&error))?;
            let dtype = info.dtype.to_safetensors_dtype().map_err(|error| damaged(&error))?;
            let start = entry.data_start().unwrap_or_default();
            stored.push(StoredTensor { name: info.name, dtype, shape: info.shape, start });
        }
    } else {
        let mut length = [0; 8];
        (&file).read_exact(&mut length).map_err(|error| damaged(&error))?;
        let header = BufReader::new((&file).take(u64::from_le_bytes(length)));
        let header: safetensors::tensor::Metadata = serde_json::from_reader(header).map_err(|error| damaged(&error))?;
        for name in header.offset_keys() {
            let info = header.info(&name).expect("the header has its own keys");
            let start = 8 + u64::from_le_bytes(length) + info.data_offsets.0 as u64;
            stored.push(StoredTensor { name, dtype: info.dtype, shape: info.shape.clone(), start });
        }
    }

    let row_bytes = |dtype: Dtype, shape: &[usize]| shape.iter().skip(1).product::<usize>() * dtype.bitsize() / 8;
    let total = stored.first().and_then(|tensor| tensor.shape.first().copied()).unwrap_or(0);
    let step =
        (CHUNK_BYTES / stored.iter().map(|tensor| row_bytes(tensor.dtype, &tensor.shape)).sum::<usize>().max(1)).max(1);
    // A file with no rows gives one empty batch, which has its types.
    for first in (0..total.max(1)).step_by(step) {
        let rows = step.min(total - first);
        let mut fields = Vec::new();
        let mut columns = Vec::new();
        for StoredTensor { name, dtype, shape, start } in &stored {
            let mut bytes = vec![0; rows * row_bytes(*dtype, shape)];
            tokenmill_os::read_exact_at(&file, &mut bytes, start + (first * row_bytes(*dtype, shape)) as u64)
                .map_err(|error| damaged(&error))?;
            let mut column =
                values(*dtype, &bytes).ok_or_else(|| damaged(&format!("`{name}` has a type that no job writes")))?;
            for axis in (1..shape.len()).rev() {
                column =
                    nest(column, std::iter::repeat_n(shape[axis], rows * shape[1..axis].iter().product::<usize>()));
            }
            let metadata = (*dtype == Dtype::BF16).then(|| (STORED_AS_BF16.to_owned(), String::new()));
            fields.push(Field::new(name, column.data_type().clone(), true).with_metadata(HashMap::from_iter(metadata)));
            columns.push(column);
        }
        each(RecordBatch::try_new(Schema::new(fields).into(), columns).map_err(|error| damaged(&error))?)?;
    }
    Ok(())
}

fn values(dtype: Dtype, bytes: &[u8]) -> Option<ArrayRef> {
    let data_type = match dtype {
        Dtype::BOOL => return Some(Arc::new(BooleanArray::from_iter(bytes.iter().map(|&byte| byte != 0)))),
        Dtype::BF16 => {
            let values = bytes.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32());
            return Some(Arc::new(Float32Array::from_iter_values(values)));
        }
        Dtype::F32 => DataType::Float32,
        Dtype::F64 => DataType::Float64,
        Dtype::I64 => DataType::Int64,
        Dtype::I32 => DataType::Int32,
        Dtype::I16 => DataType::Int16,
        Dtype::I8 => DataType::Int8,
        _ => return None,
    };
    let empty = arrow_array::new_empty_array(&data_type).to_data().into_builder();
    empty
        .len(bytes.len() * 8 / dtype.bitsize())
        .buffers(vec![Buffer::from_slice_ref(bytes)])
        .build()
        .ok()
        .map(make_array)
}

/// Megatron's documents, each as a list of its sequences.
fn documents<E: From<Error>>(path: &Path, mut each: impl FnMut(RecordBatch) -> Result<(), E>) -> Result<(), E> {
    let index_path = path.with_extension("idx");
    let index = std::fs::read(&index_path).map_err(Error::io(&index_path))?;
    let parts = || {
        let (counts, rest) = index.strip_prefix(megatron::MAGIC)?.get(9..)?.split_at_checked(16)?;
        let sequences = usize::from_le_bytes(*counts.first_chunk()?);
        Some((
            rest.get(..sequences.checked_mul(4)?)?.as_chunks().0,
            rest.get(sequences.checked_mul(12)?..)?.as_chunks().0,
        ))
    };
    let damaged = || Error::input(index_path.display(), "the index is damaged");
    let (lengths, starts) = parts().ok_or_else(damaged)?;
    let mut tokens = File::open(path).map_err(Error::io(path))?;
    let starts: Vec<usize> = starts.iter().map(|&bytes| usize::from_le_bytes(bytes)).collect();
    for first in (0..starts.len().saturating_sub(1)).step_by(256) {
        let starts = &starts[first..starts.len().min(first + 257)];
        if !starts.is_sorted() {
            return Err(damaged().into());
        }
        let lengths = lengths.get(starts[0]..starts[starts.len() - 1]).ok_or_else(damaged)?;
        let lengths = lengths.iter().map(|&bytes| u32::from_le_bytes(bytes) as usize);
        let mut ids = vec![0i32; lengths.clone().sum()];
        tokens.read_exact(bytemuck::cast_slice_mut(&mut ids)).map_err(Error::io(path))?;
        let column =
            nest(nest(Arc::new(Int32Array::from(ids)), lengths), starts.windows(2).map(|pair| pair[1] - pair[0]));
        each(RecordBatch::try_from_iter([("input_ids", column)]).expect("one column makes a batch"))?;
    }
    Ok(())
}
