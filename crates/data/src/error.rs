use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Hub(#[from] tokenmill_hub::Error),
    /// The call is wrong, whatever the data.
    #[error("{0}")]
    Usage(String),
    #[error("{place}: {cause}")]
    Input { place: String, cause: String },
    #[error("{place}: {fault}. `--skip-bad-rows` drops and lists such rows")]
    Row { place: Place, fault: Fault },
    /// The rows do not fit the format asked for.
    #[error("{0}")]
    Output(String),
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: std::io::Error },
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn input(place: impl ToString, cause: impl ToString) -> Self {
        Self::Input { place: place.to_string(), cause: cause.to_string() }
    }

    /// For `map_err`: an I/O error at `path`.
    pub fn io<E: Into<std::io::Error>>(path: &Path) -> impl Fn(E) -> Self {
        move |source| Self::Io { path: path.into(), source: source.into() }
    }
}

/// Where a row lies in its file, counted from 1.
#[derive(Clone, Debug)]
pub struct Place {
    pub file: Arc<str>,
    /// `line`, or `row` in a file that has no lines.
    pub unit: &'static str,
    pub number: u64,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} {}", self.file, self.unit, self.number)
    }
}

/// What is wrong with one row.
#[derive(Clone, Debug)]
pub struct Fault {
    pub field: Option<String>,
    pub cause: String,
}

impl Fault {
    pub fn new(cause: impl ToString) -> Self {
        Self { field: None, cause: cause.to_string() }
    }

    /// The same fault, seen from the field or `[index]` that holds it.
    pub fn within(self, outer: impl fmt::Display) -> Self {
        let field = match self.field {
            None => outer.to_string(),
            Some(inner) if inner.starts_with('[') => format!("{outer}{inner}"),
            Some(inner) => format!("{outer}.{inner}"),
        };
        Self { field: Some(field), ..self }
    }

    pub fn expected(wanted: &str, found: &serde_json::Value) -> Self {
        use serde_json::Value::*;
        let found = match found {
            Null => "null",
            Bool(_) => "a boolean",
            Number(_) => "a number",
            String(text) if text.len() <= 40 => &format!("the string {text:?}"),
            String(_) => "a string",
            Array(items) if items.is_empty() => "an empty list",
            Array(_) => "a list",
            Object(_) => "an object",
        };
        Self::new(format!("expected {wanted}, found {found}"))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.field {
            Some(field) => write!(f, "field `{field}`: {}", self.cause),
            None => f.write_str(&self.cause),
        }
    }
}

/// Names for a message, as `a`, `b`, `c`.
pub fn quoted(names: impl IntoIterator<Item = impl fmt::Display>) -> String {
    const MOST: usize = 40;
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(MOST).map(|name| format!("`{:.80}`", name.to_string())).collect();
    shown.join(", ") + if names.next().is_some() { " and more" } else { "" }
}
