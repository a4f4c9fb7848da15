//! What a result's ids were made from, and with. A file has that beside it, and a table in memory in its schema.

use std::path::PathBuf;

use arrow_array::RecordBatch;
use arrow_schema::{FieldRef, Fields, Schema, SchemaRef};
use serde::{Deserialize, Serialize};
use tokenmill_data::Layout;

use super::{Meta, Plan};
use crate::Result;
use crate::input::Input;

const IDS: &str = "input_ids";
/// In the column's metadata, which `datasets` keeps through `select` and `filter`, and not where `map` rewrites it.
const METADATA_KEY: &str = "tokenmill.origin";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TokenOrigin {
    pub layout: Option<Layout>,
    pub tokenizer: String,
    pub tokenizer_fingerprint: u64,
}

/// Tables that are joined keep the first one's metadata, which its number of rows then gives away.
#[derive(Serialize, Deserialize)]
struct Mark {
    origin: TokenOrigin,
    rows: u64,
}

impl TokenOrigin {
    /// That of each of the input's files, folders or tables that a job has written ids to, with its name.
    pub fn all_of(input: &Input) -> Result<Vec<(PathBuf, Self)>> {
        let mut origins = Vec::new();
        if !input.dataset.sample[0].contains_key(IDS) {
            return Ok(origins);
        }
        let named = input.options.data.iter().map(PathBuf::from).filter(|path| path.is_dir());
        for path in named.chain(input.dataset.source.local_paths()) {
            let origin = Meta::read(&path)?.and_then(|meta| meta.plan.origin_of_ids());
            origins.extend(origin.map(|origin| (path, origin)));
        }
        if origins.is_empty()
            && let Some(marked) = input.dataset.column_metadata(IDS, METADATA_KEY)
            && let Ok(Mark { mut origin, rows }) = serde_json::from_str(marked)
        {
            // Ranked rows are only ever refused for their layout. Any other could be wrong for some of the rows.
            if origin.layout != Some(Layout::Ranked) && rows != input.dataset.source.count()? {
                origin.layout = None;
            }
            origins.push((input.dataset.source.name.clone().into(), origin));
        }
        Ok(origins)
    }

    /// The batches have one schema. Ids that were only kept are not the job's own.
    pub(super) fn mark(plan: &Plan, batches: &mut [RecordBatch]) {
        let Some(origin) = plan.origin_of_ids().filter(|_| !plan.has_kept(IDS)) else { return };
        let mark = Mark { origin, rows: batches.iter().map(|batch| batch.num_rows() as u64).sum() };
        let marked = |field: &FieldRef| {
            let mut field = field.as_ref().clone();
            if field.name() == IDS {
                field.metadata_mut().insert(METADATA_KEY, serde_json::json!(mark).to_string());
            }
            field
        };
        let schema = batches[0].schema();
        let fields: Fields = schema.fields().iter().map(marked).collect();
        let schema: SchemaRef = Schema::new_with_metadata(fields, schema.metadata().clone()).into();
        for batch in batches {
            *batch = RecordBatch::try_new(schema.clone(), batch.columns().to_vec()).expect("the types are the same");
        }
    }
}
