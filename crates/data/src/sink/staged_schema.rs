//! The columns that unfinished work was begun with. Rows that it has not yet reached can change their types.

use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;

use super::{Staging, Table};
use crate::{Error, Result};

const SCHEMA: &str = "schema";

impl Table {
    pub fn stage_schema(&self, staging: &mut Staging) -> Result<()> {
        let file = staging.file(SCHEMA);
        StreamWriter::try_new(file.clone(), &self.schema).and_then(|mut writer| writer.finish()).map_err(file.failure())
    }

    /// The first release staged no schema, so its work fits any table.
    pub fn fits_staged_schema(&self, staging: &mut Staging) -> Result<bool> {
        if staging.names(SCHEMA).is_empty() {
            return Ok(true);
        }
        let reader = StreamReader::try_new(staging.read(SCHEMA)?, None);
        let staged = reader.map_err(|error| Error::input(staging.path(SCHEMA).display(), error))?.schema();
        Ok(staged.fields() == self.schema.fields())
    }
}
