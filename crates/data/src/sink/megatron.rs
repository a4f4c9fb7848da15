//! Megatron's indexed dataset: the tokens in `.bin`, and their sequences and documents in `.idx`.

use std::io::{BufReader, Read};

use arrow_array::cast::AsArray;
use arrow_array::types::{Int8Type, Int32Type};
use arrow_array::{ArrayRef, ArrowPrimitiveType, RecordBatch};
use arrow_schema::Schema;

use super::{Encoded, Piece, Sink, Staging};
use crate::source::cells::children;
use crate::{Error, Result};

pub(super) const MAGIC: &[u8] = b"MMIDIDX\0\0";
const VERSION: u64 = 1;
const INT32: u8 = 4;

/// Each row is a document, whose sequences are its K texts. Padding is left out, since it would be learned.
pub(super) struct Megatron;

impl Megatron {
    pub fn new(schema: &Schema) -> Result<Self> {
        let is_implied = |name: &str| ["row", "input_ids", "attention_mask", "labels", "seq_lengths"].contains(&name);
        if schema.field_with_name("input_ids").is_err() || !schema.fields().iter().all(|field| is_implied(field.name()))
        {
            return Err(Error::Usage(
                "a .bin file holds only the token ids of `tokenize` or `pack`, and no other column".into(),
            ));
        }
        Ok(Self)
    }
}

/// The innermost lists of one row.
fn sequences<T: ArrowPrimitiveType>(column: &ArrayRef, row: usize) -> Vec<&[T::Native]> {
    let (items, rows) = children(column, row..row + 1).expect("token columns are lists");
    match items.as_primitive_opt::<T>() {
        Some(values) => vec![&values.values()[rows]],
        None => rows.flat_map(|row| sequences::<T>(items_of(column), row)).collect(),
    }
}

fn items_of(column: &ArrayRef) -> &ArrayRef {
    column.as_list::<i32>().values()
}

/// Whether the labels leave out more than the first token of each packed sequence.
fn is_masked(batch: &RecordBatch, row: usize, index: usize, ids: &[i32]) -> bool {
    let Some(labels) = batch.column_by_name("labels") else { return false };
    let packed = batch.column_by_name("seq_lengths").map_or(1, |lengths| sequences::<Int32Type>(lengths, row)[0].len());
    ids.iter().zip(sequences::<Int32Type>(labels, row)[index]).filter(|(id, label)| id != label).count() > packed
}

impl Sink for Megatron {
    fn write(&mut self, staging: &mut Staging, rows: Encoded) -> Result<()> {
        let batch = rows.into_batch();
        let mut tokens = staging.final_file("tokens");
        let [mut lengths, mut documents] = ["lengths", "documents"].map(|name| staging.file(name));
        for row in 0..batch.num_rows() {
            let masks = batch.column_by_name("attention_mask").map(|masks| sequences::<Int8Type>(masks, row));
            for (index, ids) in sequences::<Int32Type>(&batch["input_ids"], row).into_iter().enumerate() {
                let length =
                    masks.as_ref().map_or(ids.len(), |masks| masks[index].iter().filter(|&&on| on != 0).count());
                if is_masked(&batch, row, index, &ids[..length]) {
                    return Err(Error::Output(
                        "a .bin file holds no labels, and these rows have masked tokens. \
                         Pass `--train-on all`, or write another format"
                            .into(),
                    ));
                }
                tokens.append(bytemuck::cast_slice(&ids[..length]))?;
                lengths.append(&(length as i32).to_le_bytes())?;
            }
            documents.append(&(lengths.length() / 4).to_le_bytes())?;
        }
        Ok(())
    }

    fn finish(&mut self, staging: &mut Staging, rows: u64) -> Result<Vec<Piece>> {
        let mut index = staging.file("index");
        let count = staging.file("lengths").length() / 4;
        staging.file("tokens");
        index.append(
            &[MAGIC, &VERSION.to_le_bytes(), &[INT32], &count.to_le_bytes(), &(rows + 1).to_le_bytes()].concat(),
        )?;
        super::staged_tensor::copy(staging, "lengths", &mut index)?;
        let mut lengths = BufReader::new(staging.read("lengths")?);
        let mut length = [0; 4];
        let mut offset = 0u64;
        for _ in 0..count {
            index.append(&offset.to_le_bytes())?;
            lengths.read_exact(&mut length).map_err(index.failure())?;
            offset += 4 * u64::from(u32::from_le_bytes(length));
        }
        index.append(&0u64.to_le_bytes())?;
        super::staged_tensor::copy(staging, "documents", &mut index)?;
        Ok(vec![Piece::Sibling("index".into(), "idx".into()), Piece::Whole("tokens".into())])
    }
}
