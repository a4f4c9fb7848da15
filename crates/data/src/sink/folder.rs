//! The folder that `datasets.save_to_disk` writes: Arrow streams, `state.json` and `dataset_info.json`.

use std::io::{self, Write};

use arrow_array::RecordBatch;
use arrow_ipc::writer::StreamWriter;
use serde_json::json;

use super::batch::retyped;
use super::{Appender, Encoded, Piece, Sink, Staging, Table, stored_types};
use crate::{Error, Result};

const SHARD_BYTES: u64 = 2_000_000_000;
const SHARD: &str = "shard-";
const END_OF_STREAM: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

pub(super) struct Folder {
    table: Table,
    writer: Option<StreamWriter<Resumed>>,
}

/// A shard that may already open with its schema, which a new writer must then not write again.
struct Resumed {
    file: Appender,
    is_muted: bool,
}

impl Write for Resumed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.is_muted { Ok(bytes.len()) } else { self.file.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Folder {
    pub fn new(table: &Table) -> Result<Self> {
        Ok(Self { table: Table { schema: stored_types::for_folder(&table.schema)?, ..table.clone() }, writer: None })
    }

    /// The writer of the last shard, or of a new one if `bytes` more would not fit there.
    fn writer(&mut self, staging: &mut Staging, bytes: u64) -> Result<&mut StreamWriter<Resumed>> {
        let shards = staging.names(SHARD);
        let last =
            shards.last().map(|name| staging.final_file(name)).filter(|file| file.length() + bytes < SHARD_BYTES);
        if last.is_none() || self.writer.is_none() {
            let file = last.unwrap_or_else(|| staging.final_file(&format!("{SHARD}{:05}", shards.len())));
            let resumed = Resumed { is_muted: file.length() > 0, file: file.clone() };
            let writer =
                self.writer.insert(StreamWriter::try_new(resumed, &self.table.schema).map_err(file.failure())?);
            writer.get_mut().is_muted = false;
        }
        Ok(self.writer.as_mut().expect("a shard is open"))
    }
}

impl Sink for Folder {
    fn write(&mut self, staging: &mut Staging, rows: Encoded) -> Result<()> {
        let schema = &self.table.schema;
        let batch = rows.into_batch();
        let columns =
            batch.columns().iter().zip(schema.fields()).map(|(array, field)| retyped(array, field.data_type()));
        let batch = columns.collect::<Result<_, _>>().and_then(|columns| RecordBatch::try_new(schema.clone(), columns));
        let batch = batch.map_err(|error| Error::Output(error.to_string()))?;
        // Twice the arrays' size leaves room for validity bitmaps and the message around them.
        let writer = self.writer(staging, 2 * batch.get_array_memory_size() as u64)?;
        writer.write(&batch).map_err(writer.get_ref().file.failure())
    }

    fn finish(&mut self, staging: &mut Staging, _: u64) -> Result<Vec<Piece>> {
        self.writer(staging, 0)?;
        let shards = staging.names(SHARD);
        let mut pieces = Vec::new();
        let mut files = Vec::new();
        let mut fingerprint = 0u64;
        for (index, shard) in shards.iter().enumerate() {
            let name = format!("data-{index:05}-of-{:05}.arrow", shards.len());
            let mut file = staging.file(shard);
            file.append(&END_OF_STREAM)?;
            fingerprint = fingerprint.rotate_left(1) ^ file.hash();
            files.push(json!({"filename": name}));
            pieces.push(Piece::Member(shard.clone(), name));
        }
        let state = json!({
            "_data_files": files,
            "_fingerprint": format!("{fingerprint:016x}"),
            "_format_columns": null,
            "_format_kwargs": {},
            "_format_type": self.table.folder_format,
            "_output_all_columns": false,
            "_split": null,
        });
        // With no `features` here, `datasets` takes them from the Arrow schema.
        let info = json!({"citation": "", "description": "", "homepage": "", "license": ""});
        for (name, content) in [("state.json", state), ("dataset_info.json", info)] {
            staging.file(name).append(format!("{content:#}\n").as_bytes())?;
            pieces.push(Piece::Member(name.into(), name.into()));
        }
        Ok(pieces)
    }
}
