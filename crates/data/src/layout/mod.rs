//! Recognising a dataset's layout from its columns, and reading each row as a record.
//!
//! The names are tables: those of columns in [`spellings`], and those within a message in [`messages`].

mod advice;
mod columns;
mod detect;
mod messages;
mod pair;
mod ranked;
mod read;
mod spellings;
pub mod transcript;
mod turns;
mod values;
mod whole;

use std::collections::HashSet;
use std::fmt;

pub use columns::ColumnUse;
pub(crate) use columns::path_root;
use columns::{Bound, Renames};
use messages::Dialect;
pub(crate) use messages::{is_bare_message, is_rendered_field, looks_like_messages};
pub use read::Labelled;
use serde::{Deserialize, Serialize};
use spellings::Shape;
pub use spellings::{SCORE_COLUMNS, columns_beside_prompt, is_layout_column};
pub(crate) use spellings::{is_rendered_column, is_text_column, is_within_layouts};
pub use values::{as_boolean, unpacked};

/// The shapes that rows can have, each known by its columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Layout {
    Text,
    Chat,
    Completion,
    Instruction,
    Pair,
    #[serde(alias = "alpacafarm")]
    AlpacaFarm,
    Ranked,
}

impl Layout {
    pub const ALL: [Self; 7] =
        [Self::Text, Self::Chat, Self::Completion, Self::Instruction, Self::Pair, Self::AlpacaFarm, Self::Ranked];
    pub const PAIRS: [Self; 2] = [Self::Pair, Self::AlpacaFarm];

    /// Whether a row has several responses, so that its results are lists.
    pub fn has_responses(self) -> bool {
        matches!(self, Self::Pair | Self::AlpacaFarm | Self::Ranked)
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What the user has said about how to read the rows.
#[derive(Clone, Copy)]
pub struct Mapping<'a> {
    pub layout: Option<Layout>,
    /// A layout's name for a column or a message's field, and the dataset's.
    pub columns: &'a [(String, String)],
    /// A role in the dataset, and what it means.
    pub roles: &'a [(String, String)],
    /// Whether the rows are from a CSV file, where a list can only be JSON in a string.
    pub is_csv: bool,
}

/// A layout, bound to a dataset's own names.
#[derive(Clone, Debug)]
pub struct Reader {
    pub layout: Layout,
    /// The layout that says how its rows become text. Completions that are messages are chats.
    pub text_layout: Layout,
    shape: Shape,
    /// The columns that the shape reads, in its order.
    required: Vec<Bound>,
    renames: Renames,
    dialect: Dialect,
    /// The optional columns whose meaning the first rows have settled.
    settled: Vec<Bound>,
    /// The columns that the notes say are not used.
    unused_columns: HashSet<String>,
    /// Those of them that hold pictures or sound.
    media_columns: Vec<String>,
    /// Flags that would read the first rows, where none of them can be read as it is.
    advice: Option<String>,
    /// Whether the first release knew this spelling. Work that it began on another was read as something else.
    pub is_standard: bool,
    /// What became of each column in the first rows.
    pub uses: Vec<ColumnUse>,
    /// What the user should know about how the rows are understood.
    pub notes: Vec<String>,
}
