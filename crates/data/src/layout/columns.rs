//! Finding a layout's columns in a row, under the dataset's own names.

use std::borrow::Cow;

use serde_json::Value;
use tokenmill_record::{Fault, quoted};

use super::spellings::{Column, Holds, INPUT};
use super::values::{is_blank, unpacked};
use crate::Fields;
use crate::fields::{column, column_key};
use crate::python_json::refuse_unreadable;

/// What `--column` says: a layout's name, and the dataset's name or path. An empty one waives the column.
#[derive(Clone, Debug, Default)]
pub(super) struct Renames(pub Vec<(String, String)>);

impl Renames {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(ours, _)| ours.eq_ignore_ascii_case(name)).map(|(_, theirs)| theirs.as_str())
    }

    pub fn is_mapped(&self, name: &str) -> bool {
        self.get(name).is_some_and(|theirs| !theirs.is_empty())
    }

    pub fn is_waived(&self, name: &str) -> bool {
        self.get(name) == Some("")
    }

    pub fn note_on_repeat(&self) -> Option<String> {
        let (ours, theirs) = self.0.iter().find(|(ours, theirs)| self.get(ours) != Some(theirs))?;
        Some(format!("`--column {ours}={theirs}` had no effect, since an earlier one maps `{ours}`"))
    }

    /// Whether one of the dataset's columns is mapped, or has a mapped path within it.
    pub fn reach_into(&self, column: &String) -> bool {
        let mut names = self.0.iter().flat_map(|(_, theirs)| [theirs, path_root(theirs)]);
        names.any(|name| column_key([column].into_iter(), name).is_some())
    }

    /// The dataset's name for one of the layout's.
    pub fn source_name<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        match self.get(name) {
            Some("") => None,
            Some(theirs) => Some(theirs),
            // A column that has been given another meaning no longer has its own.
            None if self.0.iter().any(|(_, theirs)| theirs.eq_ignore_ascii_case(name)) => None,
            None => Some(name),
        }
    }

    /// The name of `column` that the user has mapped. A mapped `input` is a prompt only where there is no other.
    fn mapped_name(&self, column: &Column) -> Option<&'static str> {
        let is_meant = |name: &str| column.names == INPUT.names || !INPUT.names.contains(&name);
        column.names.iter().copied().find(|name| self.is_mapped(name) && is_meant(name))
    }

    /// The name under which some of `rows` have `column`. With `must_be_filled`, a blank value does not count.
    pub fn bind(&self, column: &Column, rows: &[Fields], must_be_filled: bool) -> Option<&'static str> {
        let is_in_rows = |name: &&str| {
            let Some(path) = self.source_name(name) else { return false };
            let mut values = rows.iter().filter_map(|row| at_path(row, path));
            match column.holds {
                Holds::Anything if !must_be_filled => values.next().is_some(),
                holds => values.any(|value| !is_blank(&value) && holds.accepts(&value)),
            }
        };
        self.mapped_name(column).or_else(|| column.names.iter().copied().find(is_in_rows))
    }
}

/// The value of a column, or of a path such as `data.turns` or `choices[0].message`.
pub(super) fn at_path<'a>(fields: &'a Fields, path: &str) -> Option<Cow<'a, Value>> {
    if let Some(value) = column(fields, path) {
        return Some(Cow::Borrowed(value));
    }
    let (first, rest) = path.split_once(['.', '['])?;
    let mut value = Cow::Borrowed(column(fields, first)?);
    for step in steps(rest) {
        value = match value {
            Cow::Borrowed(outer) if !outer.is_string() => Cow::Borrowed(child(outer, step)?),
            outer => Cow::Owned(child(&unpacked(&outer), step)?.clone()),
        };
    }
    Some(value)
}

/// The column that a path starts from.
pub(crate) fn path_root(path: &str) -> &str {
    steps(path).next().unwrap_or(path)
}

fn steps(path: &str) -> impl Iterator<Item = &str> {
    path.split(['.', '[', ']']).filter(|step| !step.is_empty())
}

fn child<'a>(value: &'a Value, step: &str) -> Option<&'a Value> {
    match value {
        Value::Object(fields) => column(fields, step),
        Value::Array(items) => items.get(step.parse::<usize>().ok()?),
        _ => None,
    }
}

/// What one of a dataset's columns, or a path into one, was taken for.
#[derive(Clone, Debug, PartialEq)]
pub struct ColumnUse {
    pub column: String,
    /// `None` where it plays no part.
    pub meaning: Option<&'static str>,
}

/// A column, under the one of its names that a row or a dataset has.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bound {
    pub name: &'static str,
    pub meaning: &'static str,
}

/// A row that is being read. Each value that is read is taken out of it.
pub(super) struct Columns<'a> {
    fields: Fields,
    pub renames: &'a Renames,
    /// The optional columns that the first rows have shown to be ours, whatever a later row holds in them.
    settled: &'a [Bound],
    /// The dataset's name or path for each value that has been taken, and its meaning.
    taken: Vec<(String, &'static str)>,
}

impl<'a> Columns<'a> {
    pub fn new(fields: Fields, renames: &'a Renames, settled: &'a [Bound]) -> Self {
        Self { fields, renames, settled, taken: Vec::new() }
    }

    /// The name under which this row has `column`. One whose value is not blank comes first.
    pub fn find(&self, column: &Column) -> Option<Bound> {
        if self.renames.is_waived(column.names[0]) {
            return None;
        }
        let settled =
            self.settled.iter().find(|bound| bound.meaning == column.meaning && column.names.contains(&bound.name));
        if let Some(name) = self.renames.mapped_name(column).or(settled.map(|bound| bound.name)) {
            let bound = Bound { name, meaning: column.meaning };
            return self.peek(bound).is_some_and(|value| !value.is_null()).then_some(bound);
        }
        let mut blank = None;
        for &name in column.names {
            let bound = Bound { name, meaning: column.meaning };
            let Some(value) = self.peek(bound) else { continue };
            if value.is_null() || !column.holds.accepts(&value) {
                continue;
            }
            if !is_blank(&value) {
                return Some(bound);
            }
            blank = blank.or(Some(bound));
        }
        blank
    }

    pub fn has(&self, key: &str) -> bool {
        self.fields.contains_key(key)
    }

    pub fn has_taken(&self, bound: Bound) -> bool {
        self.taken.iter().any(|&(_, meaning)| meaning == bound.meaning)
    }

    pub fn peek(&self, bound: Bound) -> Option<Cow<'_, Value>> {
        at_path(&self.fields, self.renames.source_name(bound.name)?)
    }

    /// Whether the row has the column's first name, with null for a value.
    pub fn is_null(&self, column: &Column) -> bool {
        self.peek(Bound { name: column.names[0], meaning: column.meaning }).is_some_and(|value| value.is_null())
    }

    pub fn optional<T>(
        &mut self,
        column: &Column,
        read: impl FnOnce(Value) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        self.find(column).map(|bound| self.require(bound, read)).transpose()
    }

    pub fn require<T>(&mut self, bound: Bound, read: impl FnOnce(Value) -> Result<T, Fault>) -> Result<T, Fault> {
        let path = self.renames.source_name(bound.name).unwrap_or(bound.name);
        let (key, value) = match column_key(self.fields.keys(), path).cloned() {
            Some(key) => {
                let value = self.fields[&key].take();
                (key, value)
            }
            None => match at_path(&self.fields, path) {
                Some(value) => (path.to_owned(), value.into_owned()),
                None => {
                    let cause = format!("it is missing; this row has {}", quoted(self.fields.keys()));
                    return Err(Fault::new(cause).within(path));
                }
            },
        };
        refuse_unreadable(&value).map_err(|fault| fault.within(&key))?;
        let result = read(value).map_err(|fault| fault.within(&key));
        self.taken.push((key, bound.meaning));
        result
    }

    /// The columns that hold something, and of which nothing has been taken.
    pub fn untouched(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.fields.iter().filter(|(key, value)| !is_blank(value) && !self.is_entered(key))
    }

    fn is_entered(&self, path: &str) -> bool {
        let leads_inside = |taken: &str| {
            let (start, rest) = taken.split_at_checked(path.len()).unwrap_or_default();
            start.eq_ignore_ascii_case(path) && rest.starts_with(['.', '['])
        };
        self.taken.iter().any(|(taken, _)| leads_inside(taken))
    }

    /// What has become of each column, in the row's order.
    pub fn uses(&self) -> Vec<ColumnUse> {
        let mut uses = Vec::new();
        for (key, value) in &self.fields {
            self.add_uses(key.clone(), value, &mut uses);
        }
        uses
    }

    fn add_uses(&self, path: String, value: &Value, uses: &mut Vec<ColumnUse>) {
        let same_steps = |taken: &str| steps(taken).map(str::to_lowercase).eq(steps(&path).map(str::to_lowercase));
        if let Some(&(_, meaning)) = self.taken.iter().find(|(taken, _)| same_steps(taken)) {
            uses.push(ColumnUse { column: path, meaning: Some(meaning) });
        } else if self.is_entered(&path) {
            match &*unpacked(value) {
                Value::Object(fields) => {
                    fields.iter().for_each(|(key, inner)| self.add_uses(format!("{path}.{key}"), inner, uses));
                }
                Value::Array(items) => {
                    items.iter().enumerate().for_each(|(at, item)| self.add_uses(format!("{path}[{at}]"), item, uses));
                }
                _ => {}
            }
        } else if !is_blank(value) {
            uses.push(ColumnUse { column: path, meaning: None });
        }
    }
}
