//! JSON Lines and CSV.

use std::borrow::Cow;
use std::iter::Peekable;
use std::vec;

use arrow_json::writer::{EncoderOptions, NullableEncoder, make_encoder};
use arrow_schema::{ArrowError, Schema};
use serde_json::Value;

use super::{Batch, Column, Encoded, Piece, Sink, Staging};
use crate::{Cell, Result};

const FILE: &str = "rows";

pub(super) struct Text {
    pub header: Vec<u8>,
}

impl Sink for Text {
    fn write(&mut self, staging: &mut Staging, rows: Encoded) -> Result<()> {
        let Encoded::Text(text) = rows else { unreachable!("text formats encode to text") };
        let mut file = staging.final_file(FILE);
        if file.length() == 0 {
            file.append(&self.header)?;
        }
        file.append(&text)
    }

    fn finish(&mut self, staging: &mut Staging, _: u64) -> Result<Vec<Piece>> {
        self.write(staging, Encoded::Text(Vec::new()))?;
        Ok(vec![Piece::Whole(FILE.into())])
    }
}

/// A column that is written row by row, in order.
enum Cells<'a> {
    Typed(NullableEncoder<'a>),
    Source(Peekable<vec::IntoIter<(usize, Cell)>>),
}

impl<'a> Cells<'a> {
    fn of(schema: &'a Schema, batch: &'a mut Batch, options: &'a EncoderOptions) -> Result<Vec<Self>, ArrowError> {
        let cells = |(field, column): (_, &'a mut Column)| match column {
            Column::Typed(array) => make_encoder(field, array, options).map(Self::Typed),
            Column::Cells(cells) => Ok(Self::Source(std::mem::take(cells).into_iter().peekable())),
        };
        schema.fields().iter().zip(&mut batch.columns).map(cells).collect()
    }

    fn has(&mut self, row: usize) -> bool {
        match self {
            Self::Typed(_) => true,
            Self::Source(cells) => cells.peek().is_some_and(|(next, _)| *next == row),
        }
    }

    fn write_json(&mut self, row: usize, out: &mut Vec<u8>) {
        match self {
            Self::Typed(encoder) if encoder.is_null(row) => out.extend(b"null"),
            Self::Typed(encoder) => encoder.encode(row, out),
            Self::Source(cells) => {
                let (_, cell) = cells.next().expect("it has the row");
                out.extend(cell.into_json_text().as_bytes());
            }
        }
    }
}

pub(super) fn json_lines(schema: &Schema, mut batch: Batch) -> Result<Vec<u8>, ArrowError> {
    let options = EncoderOptions::default();
    let keys: Vec<String> =
        schema.fields().iter().map(|field| format!("{}:", Value::from(field.name().as_str()))).collect();
    let rows = batch.rows;
    let mut columns = Cells::of(schema, &mut batch, &options)?;
    let mut out = Vec::new();
    for row in 0..rows {
        out.push(b'{');
        for (key, cells) in keys.iter().zip(&mut columns) {
            if cells.has(row) {
                out.extend(key.as_bytes());
                cells.write_json(row, &mut out);
                out.push(b',');
            }
        }
        out.pop_if(|last| *last == b',');
        out.extend(b"}\n");
    }
    Ok(out)
}

/// Text as a CSV cell. What a spreadsheet would run as a formula gets an apostrophe before it.
pub fn spreadsheet_text(text: &str) -> Cow<'_, str> {
    let is_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    let is_number = text.starts_with('-') && text.parse().is_ok_and(f64::is_finite);
    if is_formula && !is_number { format!("'{text}").into() } else { text.into() }
}

pub(super) fn csv_header(schema: &Schema) -> Vec<u8> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer
        .write_record(schema.fields().iter().map(|field| spreadsheet_text(field.name()).into_owned()))
        .expect("memory takes it");
    writer.into_inner().expect("memory takes it")
}

/// Lists and objects are written as JSON.
pub(super) fn csv(schema: &Schema, mut batch: Batch) -> Result<Vec<u8>, ArrowError> {
    let options = EncoderOptions::default();
    let rows = batch.rows;
    let mut columns = Cells::of(schema, &mut batch, &options)?;
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in 0..rows {
        let cell = |cells: &mut Cells| {
            let mut json = Vec::new();
            if !cells.has(row) {
                return json;
            }
            cells.write_json(row, &mut json);
            match serde_json::from_slice::<Option<String>>(&json) {
                Ok(text) => spreadsheet_text(&text.unwrap_or_default()).into_owned().into_bytes(),
                // JSON that is no string starts as no formula does, unless it is a number.
                Err(_) if json == b"-Infinity" => b"'-Infinity".into(),
                Err(_) => json,
            }
        };
        writer.write_record(columns.iter_mut().map(cell)).expect("memory takes it");
    }
    Ok(writer.into_inner().expect("memory takes it"))
}
