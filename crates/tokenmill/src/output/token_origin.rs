//! What a result's ids were made from, and with. A file has that beside it, and a table in memory in its schema.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use arrow_schema::{FieldRef, Fields, Schema, SchemaRef};
use serde::{Deserialize, Serialize};
use tokenmill_data::Layout;

use super::{Meta, Plan};
use crate::Result;
use crate::input::Input;

pub(crate) const IDS: &str = "input_ids";
const SEVERAL_TOKENIZERS: &str = "several tokenizers";
/// In the column's metadata, which `datasets` keeps through `select` and `filter`, and not where `map` rewrites it.
const METADATA_KEY: &str = "tokenmill.origin";

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct TokenOrigin {
    pub layout: Option<Layout>,
    pub tokenizer: String,
    /// `None` where only the layout is known.
    pub tokenizer_fingerprint: Option<u64>,
}

/// Tables that are joined keep the first one's metadata, which its number of rows then gives away.
#[derive(Serialize, Deserialize)]
struct Mark {
    origin: TokenOrigin,
    rows: u64,
}

/// Those of an input's rows.
#[derive(Default)]
pub(crate) struct TokenOrigins {
    /// Each file, folder or table that a job has written ids to, by its name.
    pub recorded: Vec<(PathBuf, TokenOrigin)>,
    /// Whether every row is in one of those.
    cover_all_rows: bool,
}

impl TokenOrigins {
    pub fn of(input: &Input) -> Result<Self> {
        Self::read_by(input, Meta::read)
    }

    fn read_by(input: &Input, read_meta: fn(&Path) -> Result<Option<Meta>>) -> Result<Self> {
        if !input.dataset.sample[0].contains_key(IDS) {
            return Ok(Self::default());
        }
        let source = &input.dataset.source;
        let mut recorded = Vec::new();
        let folders = input.options.data.iter().map(PathBuf::from).filter(|path| path.is_dir());
        for path in folders.chain(source.local_paths()) {
            let origin = read_meta(&path)?.and_then(|meta| meta.plan.origin_of_ids());
            recorded.extend(origin.map(|origin| (path, origin)));
        }
        if recorded.is_empty()
            && let Some(marked) = input.dataset.column_metadata(IDS, METADATA_KEY)
            && let Ok(Mark { origin, rows }) = serde_json::from_str(marked)
        {
            let recorded = vec![(source.name.clone().into(), origin)];
            return Ok(Self { recorded, cover_all_rows: rows == source.count()? });
        }
        let names: HashSet<&Path> = recorded.iter().map(|(path, _)| path.as_path()).collect();
        let cover_all_rows = source.local_paths().all(|path| path.ancestors().any(|path| names.contains(path)));
        Ok(Self { recorded, cover_all_rows })
    }

    /// The origin of the inputs' rows once they are in one result. A job that only carries ids along is not stopped by a
    /// record that cannot be read, which may be another tool's.
    pub fn passed_on<'a>(inputs: impl IntoIterator<Item = &'a Input<'a>>) -> Result<Option<TokenOrigin>> {
        let read = |input| Self::read_by(input, |path| Ok(Meta::read(path).unwrap_or_default()));
        let each: Vec<Self> = inputs.into_iter().map(read).collect::<Result<_>>()?;
        let cover_all_rows = each.iter().all(|origins| origins.cover_all_rows);
        Ok(Self { recorded: each.into_iter().flat_map(|origins| origins.recorded).collect(), cover_all_rows }.joined())
    }

    pub fn layouts(&self) -> impl Iterator<Item = Option<Layout>> {
        self.recorded.iter().map(|(_, origin)| origin.layout)
    }

    /// That of all the rows. Some ranked rows are enough, since rows are only ever refused for being ranked.
    pub fn layout(&self) -> Option<Layout> {
        if self.layouts().any(|layout| layout == Some(Layout::Ranked)) {
            return Some(Layout::Ranked);
        }
        let first = self.layouts().next()?;
        if self.cover_all_rows && self.layouts().all(|layout| layout == first) { first } else { None }
    }

    fn joined(&self) -> Option<TokenOrigin> {
        let layout = self.layout();
        let origins = || self.recorded.iter().map(|(_, origin)| origin);
        let mut known = origins().filter(|origin| origin.tokenizer_fingerprint.is_some());
        let first = known.next().or(origins().next())?;
        if known.any(|origin| origin.tokenizer_fingerprint != first.tokenizer_fingerprint) {
            return Some(TokenOrigin { layout, tokenizer: SEVERAL_TOKENIZERS.into(), tokenizer_fingerprint: Some(0) });
        }
        Some(TokenOrigin { layout, ..first.clone() })
    }
}

impl TokenOrigin {
    /// Why another tokenizer's job cannot take the ids.
    pub fn mismatch(&self) -> String {
        match &*self.tokenizer {
            SEVERAL_TOKENIZERS => format!("it was tokenized for {SEVERAL_TOKENIZERS}. Pack each of its sources apart"),
            name => format!("it was tokenized for {name:?}. Pass that as `--model`"),
        }
    }

    /// The batches have one schema.
    pub(super) fn mark(plan: &Plan, batches: &mut [RecordBatch]) {
        let Some(origin) = plan.origin_of_ids() else { return };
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
