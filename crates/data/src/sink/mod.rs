//! Where results go.
//!
//! A sink only appends to the files of a [`Staging`] folder, so a job can resume from any [`Sink::pause`] by cutting
//! them back. [`Sink::finish`] names the renames that publish the result.

mod batch;
mod column_type;
mod encode;
mod folder;
mod megatron;
mod parquet;
mod parquet_part;
mod pickle;
mod reread;
mod row_codec;
mod shape;
mod staged_schema;
mod staged_tensor;
mod staging;
mod stored_types;
mod tensors;
mod text;

use std::path::Path;
use std::sync::{Arc, Mutex};

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
pub use batch::{Batch, Column, Encoded, nest};
pub use column_type::ColumnType;
pub use reread::{first_row, first_schema, reread, reread_rows};
pub use row_codec::RowCodec;
use serde::{Deserialize, Serialize};
pub use staging::{Appender, Marks, Staging};
pub use stored_types::with_stand_ins_of;
pub use tensors::STORED_AS_BF16;
pub use text::spreadsheet_text;

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Parquet,
    JsonLines,
    Csv,
    Safetensors,
    Torch,
    Megatron,
    /// What `datasets.load_from_disk` opens.
    Folder,
    /// Record batches handed back to the caller.
    Memory,
}

impl Format {
    pub fn of(path: &Path) -> Result<Self> {
        let extension = path.extension().map(|extension| extension.to_string_lossy().to_lowercase());
        Ok(match extension.as_deref() {
            Some("parquet") => Self::Parquet,
            Some("jsonl") => Self::JsonLines,
            Some("csv") => Self::Csv,
            Some("safetensors") => Self::Safetensors,
            Some("pt") => Self::Torch,
            Some("bin") => Self::Megatron,
            // The dot in a name such as `llama-3.1-packed` starts no extension.
            Some(other)
                if other.chars().all(char::is_alphabetic) && !path.as_os_str().as_encoded_bytes().ends_with(b"/") =>
            {
                return Err(Error::Usage(format!(
                    "{}: `.{other}` is not an output format. Use one of: .parquet, .jsonl, .csv, .safetensors, .pt, .bin, \
                     and no extension for a `datasets` folder",
                    path.display()
                )));
            }
            _ => Self::Folder,
        })
    }

    pub fn is_text(self) -> bool {
        matches!(self, Self::JsonLines | Self::Csv)
    }

    /// Whether every row must have the same shape.
    pub fn is_tensors(self) -> bool {
        matches!(self, Self::Safetensors | Self::Torch)
    }
}

/// A staged file, and what it becomes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Piece {
    /// The result itself.
    Whole(String),
    /// A file beside the result, with this extension in place of the result's.
    Sibling(String, String),
    /// A file of this name within the result's folder.
    Member(String, String),
}

pub trait Sink: Send {
    fn write(&mut self, staging: &mut Staging, rows: Encoded) -> Result<()>;

    /// Leaves the staged files such that a new sink can carry on from them.
    fn pause(&mut self, _: &mut Staging) -> Result<()> {
        Ok(())
    }

    fn finish(&mut self, staging: &mut Staging, rows: u64) -> Result<Vec<Piece>>;
}

/// What a result will hold, and how.
#[derive(Clone)]
pub struct Table {
    pub format: Format,
    pub schema: SchemaRef,
    /// The `_format_type` of a folder, such as `torch`.
    pub folder_format: Option<&'static str>,
}

/// The batches of a [`Format::Memory`] result.
pub type Collected = Arc<Mutex<Vec<RecordBatch>>>;

impl Table {
    /// Fails at once if the format cannot hold the columns.
    pub fn sink(&self, collected: &Collected, threads: usize) -> Result<Box<dyn Sink>> {
        Ok(match self.format {
            Format::Parquet => Box::new(parquet::Parquet::new(self.schema.clone(), threads)?),
            Format::JsonLines => Box::new(text::Text { header: Vec::new() }),
            Format::Csv => Box::new(text::Text { header: text::csv_header(&self.schema) }),
            Format::Safetensors | Format::Torch => Box::new(tensors::Tensors::new(self)?),
            Format::Megatron => Box::new(megatron::Megatron::new(&self.schema)?),
            Format::Folder => Box::new(folder::Folder::new(self)?),
            Format::Memory => Box::new(collected.clone()),
        })
    }
}

impl Sink for Collected {
    fn write(&mut self, _: &mut Staging, rows: Encoded) -> Result<()> {
        self.lock().expect("no writer has panicked").push(rows.into_batch());
        Ok(())
    }

    fn finish(&mut self, _: &mut Staging, _: u64) -> Result<Vec<Piece>> {
        Ok(Vec::new())
    }
}
