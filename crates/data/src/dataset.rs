//! A source with its selection: the rows that a job reads.

use arrow_schema::SchemaRef;
use tokenmill_hub::Hub;
use tokenmill_record::quoted;

use crate::classes::ClassesInUse;
use crate::source::declared::check_readable;
use crate::{
    Error, Fields, InputOptions, Layout, Mapping, Memory, Reader, Result, Rows, Selection, Shard, Source, Unread,
};

/// The columns are those of this many first rows, within this many bytes.
const SAMPLE_ROWS: usize = 100;
const SAMPLE_BYTES: usize = 4 << 20;

pub struct Dataset {
    pub source: Source,
    pub selection: Selection,
    /// The source's first sound rows. They are the same for every shard and selection, so its layout is too.
    pub sample: Vec<Fields>,
    classes: ClassesInUse,
}

impl Dataset {
    pub fn open(options: &InputOptions, memory: Option<Memory>, hub: &Hub) -> Result<Self> {
        let mut source = Source::open(options, memory, hub)?;
        let (sample, schema) = sample(&source)?;
        source.schema = schema;
        source.notes.extend(note_on_partitions(&source, &sample));
        let selection = Selection::new(&source, options, &sample)?;
        if selection.most_rows() == Some(0) {
            return Err(Self::no_rows(&source, options.shard));
        }
        Ok(Self { source, selection, sample, classes: ClassesInUse::default() })
    }

    pub fn rows(&self, unread: &Unread) -> Rows<'_> {
        self.classes.checking(self.selection.rows(&self.source, unread))
    }

    /// Settles the layout, among those that a job can use.
    pub fn reader(&self, options: &InputOptions, accepted: &[Layout]) -> Result<Reader> {
        let mapping = Mapping {
            layout: options.layout,
            columns: &options.column,
            roles: &options.role,
            is_csv: self.source.is_csv(),
        };
        let reader = Reader::detect(&self.source.name, &self.sample, mapping, accepted)?;
        let used =
            Vec::from_iter(reader.uses.iter().filter(|each| each.meaning.is_some()).map(|each| each.column.clone()));
        if let Some(schema) = &self.source.schema {
            check_readable(schema, &used).map_err(|cause| Error::input(&self.source.name, cause))?;
        }
        self.source.require_readable(used);
        Ok(reader)
    }

    /// What the indices of a `ClassLabel` stand for, in a column or in the `fields` within it. Any other value has none.
    /// From here on, a row is refused if its file names them otherwise.
    pub fn class_names(&self, column: &str, fields: &[&str]) -> Vec<String> {
        self.source.schema.as_ref().map_or(Vec::new(), |schema| self.classes.take(schema, column, fields))
    }

    /// What a table's schema says of a column under `key`.
    pub fn column_metadata(&self, column: &str, key: &str) -> Option<&String> {
        self.source.schema.as_ref()?.field_with_name(column).ok()?.metadata().get(key)
    }

    pub fn no_rows(source: &Source, shard: Option<Shard>) -> Error {
        let of_shard = shard.map(|shard| format!(" for shard {shard}. Use fewer shards")).unwrap_or_default();
        Error::input(&source.name, format!("the selection has no rows{of_shard}"))
    }
}

fn note_on_partitions(source: &Source, sample: &[Fields]) -> Option<String> {
    let mut lacking = source.partition_columns();
    lacking.retain(|name| !sample[0].contains_key(*name));
    (!lacking.is_empty()).then(|| {
        format!("the rows lack {}, which only the folders' names hold. `datasets` reads them so too", quoted(lacking))
    })
}

/// The first rows, and the schema of the very first if it is a table's.
fn sample(source: &Source) -> Result<(Vec<Fields>, Option<SchemaRef>)> {
    let mut sample = Vec::new();
    let mut schema = None;
    let mut bytes = 0;
    let mut first_fault = None;
    for row in source.rows(0, Unread::NONE).take(SAMPLE_ROWS) {
        // Damage further on is reported if the job gets there.
        let row = match row {
            Err(_) if !sample.is_empty() => break,
            row => row?,
        };
        if row.index == 0 {
            schema = row.schema();
        }
        bytes += row.bytes();
        match row.parse() {
            Ok(fields) => sample.push(fields),
            Err(fault) => _ = first_fault.get_or_insert(Error::input(row.place, fault)),
        }
        if bytes > SAMPLE_BYTES && !sample.is_empty() {
            break;
        }
    }
    if sample.is_empty() {
        return Err(first_fault.unwrap_or_else(|| Error::input(&source.name, "the input is empty: it has no rows")));
    }
    Ok((sample, schema))
}
