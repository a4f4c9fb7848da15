//! Megatron's indexed dataset: the tokens in `.bin`, and their sequences and documents in `.idx`.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{BufReader, Read};
use std::iter::successors;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int8Type, Int32Type};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, RecordBatch};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{DataType, Field, Schema};

use super::{Encoded, Piece, Sink, Staging};
use crate::nested_fields::{item_type, leaf_type};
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
        let mut lists = schema.fields().iter().filter(|field| field.name() != "row");
        if let Some(field) = lists.find(|field| !fits(field)) {
            return Err(Error::Usage(format!("for a .bin file, `{}` must hold lists of whole numbers", field.name())));
        }
        Ok(Self)
    }
}

/// Whether a column holds lists of whole numbers. Those of the mask may be switches.
fn fits(field: &Field) -> bool {
    let innermost = item_type(field.data_type()).map(leaf_type);
    innermost.is_some_and(|item| item.is_integer() || *item == DataType::Boolean && field.name() == "attention_mask")
}

/// The same nesting of lists around another type.
fn as_lists_of(own: &DataType, leaf: &DataType) -> DataType {
    item_type(own).map_or_else(|| leaf.clone(), |item| DataType::new_list(as_lists_of(item, leaf), true))
}

/// A column that another job has only kept may have other types than `tokenize` gives it.
fn column<T: ArrowPrimitiveType>(batch: &RecordBatch, name: &str) -> Result<Option<ArrayRef>> {
    let Some(own) = batch.column_by_name(name) else { return Ok(None) };
    let unfit = |cause: &dyn Display| Error::Output(format!("`{name}` does not fit a .bin file: {cause}"));
    let wanted = as_lists_of(own.data_type(), &T::DATA_TYPE);
    let options = CastOptions { safe: false, ..CastOptions::default() };
    let column = cast_with_options(own, &wanted, &options).map_err(|error| unfit(&error))?;
    let mut levels = successors(Some((&*column, 0..column.len())), |(level, rows)| children(*level, rows.clone()));
    if levels.any(|(level, rows)| level.slice(rows.start, rows.len()).null_count() > 0) {
        return Err(unfit(&"it has a null"));
    }
    Ok(Some(column))
}

/// The innermost lists of one row.
fn sequences<T: ArrowPrimitiveType>(column: &dyn Array, row: usize) -> Vec<&[T::Native]> {
    let (items, rows) = children(column, row..row + 1).expect("token columns are lists");
    match items.as_primitive_opt::<T>() {
        Some(values) => vec![&values.values()[rows]],
        None => rows.flat_map(|row| sequences::<T>(items, row)).collect(),
    }
}

/// The same for a column that has a value for each of the `ids`.
fn beside<'a, T: ArrowPrimitiveType>(
    ids: &[&[i32]],
    column: &'a dyn Array,
    row: usize,
) -> Result<Vec<&'a [T::Native]>> {
    let own = sequences::<T>(column, row);
    if own.iter().map(|own| own.len()).eq(ids.iter().map(|ids| ids.len())) {
        return Ok(own);
    }
    Err(Error::Output("`attention_mask` and `labels` must be as long as `input_ids`".into()))
}

/// Padding may lie on either side.
fn unpadded<'a>(values: &'a [i32], mask: Option<&[i8]>) -> Cow<'a, [i32]> {
    match mask {
        Some(mask) if mask.contains(&0) => {
            values.iter().zip(mask).filter(|&(_, &is_on)| is_on != 0).map(|(&value, _)| value).collect()
        }
        _ => values.into(),
    }
}

/// The first token of each packed sequence has no label, and does not count.
fn has_masked_token(ids: &[i32], labels: &[i32], seq_lengths: &[i32]) -> bool {
    let mut starts = seq_lengths.iter().scan(0, |start, &length| {
        *start += i64::from(length);
        Some(*start)
    });
    let mut masked = (1..labels.len()).filter(|&position| labels[position] != ids[position]);
    masked.any(|position| !starts.any(|start| start == position as i64))
}

impl Sink for Megatron {
    fn write(&mut self, staging: &mut Staging, rows: Encoded) -> Result<()> {
        let batch = rows.into_batch();
        let ids = column::<Int32Type>(&batch, "input_ids")?.expect("the schema has been checked");
        let masks = column::<Int8Type>(&batch, "attention_mask")?;
        let labels = column::<Int32Type>(&batch, "labels")?;
        let seq_lengths = column::<Int32Type>(&batch, "seq_lengths")?;
        let mut tokens = staging.final_file("tokens");
        let [mut lengths, mut documents] = ["lengths", "documents"].map(|name| staging.file(name));
        for row in 0..batch.num_rows() {
            let ids = sequences::<Int32Type>(&ids, row);
            let masks = masks.as_ref().map(|masks| beside::<Int8Type>(&ids, masks, row)).transpose()?;
            let labels = labels.as_ref().map(|labels| beside::<Int32Type>(&ids, labels, row)).transpose()?;
            let packed = seq_lengths.as_ref().map(|lengths| sequences::<Int32Type>(lengths, row).concat());
            for (index, ids) in ids.iter().enumerate() {
                let mask = masks.as_ref().map(|masks| masks[index]);
                let ids = unpadded(ids, mask);
                let labels = labels.as_ref().map(|labels| unpadded(labels[index], mask)).unwrap_or_default();
                if let Some(id) = ids.iter().find(|&&id| id < 0) {
                    return Err(Error::Output(format!("`input_ids` does not fit a .bin file: {id} is not a token id")));
                }
                if has_masked_token(&ids, &labels, packed.as_deref().unwrap_or_default()) {
                    return Err(Error::Output(
                        "a .bin file holds no labels, and these rows have masked tokens. \
                         Pass `--train-on all`, or write another format"
                            .into(),
                    ));
                }
                tokens.append(bytemuck::cast_slice(&ids))?;
                lengths.append(&(ids.len() as i32).to_le_bytes())?;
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
