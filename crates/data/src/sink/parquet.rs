//! Parquet. A file cannot be reopened, so each pause closes a part, and the parts are joined without re-encoding.

use arrow_schema::SchemaRef;
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, ZstdLevel};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::properties::WriterProperties;

use super::{Appender, Encoded, Piece, Sink, Staging};
use crate::Result;

/// A row group is held in memory until it is written, so this bounds the sink's memory.
const GROUP_BYTES: usize = 8 << 20;
const PART: &str = "part-";

pub(super) struct Parquet {
    schema: SchemaRef,
    part: Option<(ArrowWriter<Appender>, Appender)>,
}

impl Parquet {
    pub fn new(schema: SchemaRef) -> Self {
        Self { schema, part: None }
    }

    fn writer(&self, file: &Appender) -> Result<ArrowWriter<Appender>> {
        let properties = WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default())).build();
        ArrowWriter::try_new(file.clone(), self.schema.clone(), Some(properties)).map_err(file.failure())
    }
}

impl Sink for Parquet {
    fn write(&mut self, staging: &mut Staging, rows: Encoded) -> Result<()> {
        if self.part.is_none() {
            let file = staging.file(&format!("{PART}{:08}", staging.names(PART).len()));
            self.part = Some((self.writer(&file)?, file));
        }
        let (writer, file) = self.part.as_mut().expect("a part is open");
        writer.write(&rows.into_batch()).map_err(file.failure())?;
        if writer.memory_size() > GROUP_BYTES {
            writer.flush().map_err(file.failure())?;
        }
        Ok(())
    }

    fn pause(&mut self) -> Result<()> {
        self.part.take().map_or(Ok(()), |(writer, file)| writer.close().map(drop).map_err(file.failure()))
    }

    fn finish(&mut self, staging: &mut Staging, _: u64) -> Result<Vec<Piece>> {
        self.pause()?;
        let parts = staging.names(PART);
        if let [only] = &parts[..] {
            return Ok(vec![Piece::Whole(only.clone())]);
        }
        let joined = staging.file("joined");
        let (mut writer, _) = self.writer(&joined)?.into_serialized_writer().map_err(joined.failure())?;
        for part in parts {
            let part = staging.read(&part)?;
            let mut copy = || {
                for group in ParquetMetaDataReader::new().parse_and_finish(&part)?.row_groups() {
                    let mut copy = writer.next_row_group()?;
                    for column in group.columns() {
                        let chunk = ColumnCloseResult {
                            bytes_written: column.compressed_size() as u64,
                            rows_written: group.num_rows() as u64,
                            metadata: column.clone(),
                            bloom_filter: None,
                            column_index: None,
                            offset_index: None,
                        };
                        copy.append_column(&part, chunk)?;
                    }
                    copy.close()?;
                }
                Ok::<_, ParquetError>(())
            };
            copy().map_err(joined.failure())?;
        }
        writer.close().map_err(joined.failure())?;
        Ok(vec![Piece::Whole("joined".into())])
    }
}
