//! An expression, with each of its names tied to a column of the source or of a result.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use serde_json::Value as Json;
use tokenmill_data::{Fields, class_names, column, column_key, column_names, csv_value};
use tokenmill_jinja::{self as jinja, Dict, Function, Value, is_global};
use tokenmill_record::{Fault, Rejection, quoted};
use tokenmill_text::{Expression, MISSING_VALUE_WORDS, Purpose};

use super::score_table::ScoreFile;
use crate::input::{Input, SurveyedColumns};
use crate::{Error, Result};

pub(super) const QUANTILE: &str = "quantile";
const WHOLE_COLUMN: &str = "__column";
const NO_VALUE: &str = "a value that the expression needs is null";
const DICT_METHODS: [&str; 4] = ["get", "items", "keys", "values"];

enum Binding {
    Row,
    Quantile,
    Source {
        column: String,
        is_spelled_value: bool,
    },
    Column {
        result: usize,
        column: String,
    },
    /// A named result, with each attribute that is read and the column that it stands for.
    Result {
        result: usize,
        columns: BTreeMap<String, String>,
    },
}

impl Binding {
    /// `has_null` is set if a column that it reads is null or missing.
    fn value<'a>(
        &'a self,
        joined: &JoinedRow<'a>,
        quantile: Option<&'a Function>,
        has_null: &Cell<bool>,
    ) -> jinja::Result<Value<'a>> {
        let noted = |value: Value<'a>| {
            has_null.update(|earlier| earlier || value.is_none());
            value
        };
        let cell = |json: Option<&'a Json>| json.map_or(Ok(Value::None), Value::borrowing).map(noted);
        match self {
            Self::Row => Ok(i128::from(joined.row).into()),
            Self::Quantile => Ok(quantile.map(Value::Function).unwrap_or_default()),
            Self::Source { column: key, is_spelled_value } => {
                let json = column(joined.source, key);
                let spelled = if *is_spelled_value { json.and_then(csv_value) } else { None };
                spelled.map_or_else(|| cell(json), |spelled| Value::copying(&spelled).map(noted))
            }
            Self::Column { result, column } => cell(joined.results[*result].get(column)),
            Self::Result { result, columns } => {
                let entry = |(name, column): (&'a String, _)| {
                    Ok((Value::Str(name), cell(joined.results[*result].get(column))?))
                };
                Ok(Dict::of_distinct(columns.iter().map(entry).collect::<jinja::Result<_>>()?)?.into())
            }
        }
    }
}

pub(super) struct Formula {
    /// The option and its value, for messages.
    pub title: String,
    expression: Expression,
    bindings: BTreeMap<String, Binding>,
}

/// One row of the source, and its values in each result.
pub(super) struct JoinedRow<'a> {
    pub row: u64,
    pub source: &'a Fields,
    pub results: &'a [Fields],
}

/// The names that expressions can use.
pub(super) struct Scope<'a> {
    pub input: &'a Input<'a>,
    pub results: &'a [ScoreFile<'a>],
}

impl Scope<'_> {
    /// A column's name is taken as that column, even where it would read as an expression: `reward-model`.
    pub fn compile(&self, flag: &str, source: &str, purpose: Purpose) -> Result<Formula> {
        let title = format!("`{flag} {source:.200}`");
        let refusal = |cause| Error::Usage(format!("{title}: {cause}"));
        let class_names = &|path: &str| self.class_names(path).unwrap_or_default();
        if let Some(binding) = self.column(source).map_err(refusal)? {
            let expression = Expression::new(WHOLE_COLUMN, purpose, class_names).expect("a name is an expression");
            return Ok(Formula { title, expression, bindings: [(WHOLE_COLUMN.into(), binding)].into() });
        }
        let expression = Expression::new(source, purpose, class_names).map_err(refusal)?;
        let mut names = self.results.iter().flat_map(ScoreFile::names);
        if let Some(name) = names.find(|name| expression.constants.contains(*name)) {
            let remedy = format!("For the result's, pass `--scores NAME=FILE` and write `NAME['{name}']`");
            return Err(refusal(format!("`{name}` is a constant in Jinja, and also a name in a result. {remedy}")));
        }
        let mut attributes: BTreeMap<String, Vec<Option<String>>> = BTreeMap::new();
        for variable in &expression.variables {
            let mut parts = variable.split('.').map(String::from);
            attributes.entry(parts.next().expect("a split has a part")).or_default().push(parts.next());
        }
        let mut bindings = BTreeMap::new();
        for (name, attributes) in attributes {
            let binding = if let Some(result) = self.result_named(&name) {
                self.whole_result(result, attributes).map_err(refusal)?
            } else if name == QUANTILE {
                Binding::Quantile
            } else if let Some(binding) = self.column(&name).map_err(refusal)? {
                binding
            } else if is_global(&name) {
                continue;
            } else if let Some(column) = self.late_column(&name)? {
                Binding::Source { column, is_spelled_value: self.input.dataset.source.is_csv() }
            } else {
                return Err(refusal(self.unknown(&name)));
            };
            bindings.insert(name, binding);
        }
        Ok(Formula { title, expression, bindings })
    }

    /// Those whose indices lie at a path such as `meta.label` or `policy.label`.
    fn class_names(&self, path: &str) -> Option<Vec<String>> {
        let mut fields = path.split('.');
        let name = fields.next()?;
        let (schema, column) = match self.result_named(name) {
            Some(result) => (self.results[result].schema.as_ref(), self.results[result].key(fields.next()?)?.clone()),
            None => match self.column(name).ok()?? {
                Binding::Source { column, .. } => {
                    return Some(self.input.dataset.class_names(&column, &Vec::from_iter(fields)));
                }
                Binding::Column { result, column } => (self.results[result].schema.as_ref(), column),
                _ => return None,
            },
        };
        Some(class_names(schema?, &column, fields))
    }

    fn result_named(&self, name: &str) -> Option<usize> {
        self.results.iter().position(|file| file.scores.name.as_deref() == Some(name))
    }

    /// A result without a name comes before those with one, and the source comes last.
    fn column(&self, name: &str) -> Result<Option<Binding>, String> {
        if name == "row" {
            return Ok(Some(Binding::Row));
        }
        let sample = &self.input.dataset.sample;
        let source_key = column_key(sample.iter().flat_map(Fields::keys), name);
        for is_named in [false, true] {
            let files = self.results.iter().enumerate().filter(|(_, file)| file.scores.name.is_some() == is_named);
            let found = files.filter_map(|(result, file)| Some((result, file.key(name)?)));
            // A copy that `--keep` has made may have lost its type to the result's format.
            let own = found.filter(|&(result, key)| source_key != Some(key) || !self.results[result].has_kept(key));
            if let Some(binding) = only_column(own)? {
                return Ok(Some(binding));
            }
        }
        let Some(key) = source_key else {
            // As the first release had it, `reward` may stand for `reward_scores`.
            let files = self.results.iter().enumerate();
            return only_column(files.filter_map(|(result, file)| Some((result, file.suffixed_key(name)?))));
        };
        let cells = Vec::from_iter(sample.iter().filter_map(|fields| fields.get(key)));
        let is_spelled_value = self.input.dataset.source.is_csv() && spell_values(&cells);
        Ok(Some(Binding::Source { column: key.clone(), is_spelled_value }))
    }

    /// One that none of the first rows has.
    fn late_column(&self, name: &str) -> Result<Option<String>> {
        let all = SurveyedColumns::all(self.input)?;
        Ok(column_key(all.columns.iter().map(|(key, _)| key), name).cloned())
    }

    fn whole_result(&self, result: usize, attributes: Vec<Option<String>>) -> Result<Binding, String> {
        let file = &self.results[result];
        let mut columns = BTreeMap::new();
        for attribute in attributes {
            let Some(attribute) = attribute else {
                columns.extend(file.names().map(|name| (name.clone(), name.clone())));
                continue;
            };
            let unknown = || self.unknown(&format!("{}.{attribute}", file.scores.name.as_deref().unwrap_or_default()));
            let column = file.key(&attribute).ok_or_else(unknown)?;
            columns.insert(attribute, column.clone());
        }
        Ok(Binding::Result { result, columns })
    }

    fn unknown(&self, name: &str) -> String {
        let mut known = Vec::new();
        for file in self.results {
            let prefix = file.scores.name.as_ref().map(|name| format!("{name}.")).unwrap_or_default();
            let names = quoted(file.names().map(|column| format!("{prefix}{column}")));
            known.push(format!("{} has {names}", file.scores.path.display()));
        }
        let dataset = &self.input.dataset;
        known.push(format!("{} has {}", dataset.source.name, quoted(column_names(&dataset.sample))));
        format!("there is no column `{name}`. {}", known.join("; "))
    }
}

impl Formula {
    pub fn is_column(&self) -> bool {
        self.bindings.contains_key(WHOLE_COLUMN)
    }

    pub fn is_item(&self) -> bool {
        self.expression.is_item
    }

    pub fn source_columns(&self) -> impl Iterator<Item = &String> {
        self.bindings.values().filter_map(|binding| match binding {
            Binding::Source { column, .. } => Some(column),
            _ => None,
        })
    }

    pub fn result_columns(&self, of: usize) -> BTreeSet<String> {
        let mut wanted = BTreeSet::new();
        for binding in self.bindings.values() {
            match binding {
                Binding::Column { result, column } if *result == of => _ = wanted.insert(column.clone()),
                Binding::Result { result, columns } if *result == of => {
                    wanted.extend(columns.values().cloned());
                }
                _ => {}
            }
        }
        wanted
    }

    /// A row is dropped where a null keeps it from having a value, and malformed where anything else does.
    pub fn evaluate<'a>(
        &'a self,
        joined: &JoinedRow<'a>,
        quantile: Option<&'a Function>,
    ) -> Result<Value<'a>, Rejection> {
        let has_null = Cell::new(false);
        let fault = |cause: &dyn Display| Fault::new(format!("{}: {cause}", self.title));
        let mut variables = Vec::with_capacity(self.bindings.len());
        for (name, binding) in &self.bindings {
            let value = binding.value(joined, quantile, &has_null).map_err(|error| fault(&error))?;
            variables.push((name.as_str(), value));
        }
        match self.expression.evaluate(variables) {
            Err(cause) if has_null.get() || Expression::failed_on_null(&cause) => Err(Rejection::Dropped(NO_VALUE)),
            Err(cause) => Err(fault(&cause).into()),
            Ok(value) => Ok(value),
        }
    }

    /// Jinja takes a field that is missing for undefined, so a misspelled one would pass unnoticed.
    pub fn notes_on_missing_fields(&self, sample: &[Fields]) -> Vec<String> {
        let cause = |path: &String| {
            let (name, fields) = path.split_once('.')?;
            let Binding::Source { column, is_spelled_value } = self.bindings.get(name)? else { return None };
            let cells = Vec::from_iter(sample.iter().filter_map(|row| row.get(column)));
            let values = cells.iter().map(|&cell| csv_value(cell).unwrap_or_else(|| cell.clone()));
            let objects = Vec::from_iter(values.filter(Json::is_object));
            if objects.is_empty() {
                return None;
            }
            let is_text = !is_spelled_value && !cells.iter().any(|cell| cell.is_object());
            if is_text && objects.iter().any(|object| !lacks(object, fields)) {
                return Some(format!("`{name}` holds its JSON as text, so no row has `{path}`"));
            }
            let is_missing = !is_text && objects.iter().all(|object| lacks(object, fields));
            is_missing.then(|| format!("none of the first rows has `{path}`"))
        };
        self.expression.variables.iter().filter_map(cause).map(|cause| format!("{}: {cause}", self.title)).collect()
    }

    /// Those of a row's numbers that are not null.
    pub fn known_numbers(&self, joined: &JoinedRow) -> Result<Numbers, Rejection> {
        let value = self.evaluate(joined, None)?;
        let mut json = to_json(&value);
        if let Json::Array(items) = &mut json {
            items.retain(|item| !item.is_null());
        }
        self.as_numbers(&value, json)
    }

    /// One number, or one for each response.
    pub fn numbers(&self, joined: &JoinedRow, quantile: Option<&Function>) -> Result<Numbers, Rejection> {
        let value = self.evaluate(joined, quantile)?;
        self.as_numbers(&value, to_json(&value))
    }

    fn as_numbers(&self, value: &Value, json: Json) -> Result<Numbers, Rejection> {
        if json.is_null() || json.as_array().is_some_and(|list| list.contains(&Json::Null)) {
            return Err(Rejection::Dropped(NO_VALUE));
        }
        let numbers = crate::output::stored::numbers(&json).filter(|numbers| !numbers.is_empty());
        let fault = || {
            Fault::new(format!("{}: {:.80} is neither a number nor a list of them", self.title, format!("{value:?}")))
        };
        Ok(Numbers { values: numbers.ok_or_else(fault)?, is_list: json.is_array() })
    }
}

/// What a formula gives for a row: at least one value.
pub(super) struct Numbers {
    pub values: Vec<f64>,
    pub is_list: bool,
}

/// `found` has each result that has the column, with its own spelling of it.
fn only_column<'a>(mut found: impl Iterator<Item = (usize, &'a String)>) -> Result<Option<Binding>, String> {
    let Some((result, column)) = found.next() else { return Ok(None) };
    if found.next().is_some() {
        return Err(format!(
            "several results have `{column}`. Name each, as in `--scores NAME=FILE`, and write `NAME.{column}`"
        ));
    }
    Ok(Some(Binding::Column { result, column: column.clone() }))
}

/// Whether a CSV file's cells are numbers, switches or lists. Some among them may say that a value is missing.
fn spell_values(cells: &[&Json]) -> bool {
    let is_scalar = |value: Json| value.is_number() || value.is_boolean();
    let has_scalar = cells.iter().any(|cell| csv_value(cell).is_some_and(is_scalar));
    let is_missing = |cell: &Json| has_scalar && MISSING_VALUE_WORDS.iter().any(|word| cell == word);
    cells.iter().all(|cell| csv_value(cell).is_some() || is_missing(cell))
}

/// Whether a path such as `review.quality` names a field that is not there. It may end in a method.
fn lacks(mut value: &Json, path: &str) -> bool {
    for name in path.split('.') {
        match value.get(name) {
            Some(field) => value = field,
            None => return value.is_object() && !DICT_METHODS.contains(&name),
        }
    }
    false
}

/// All but nulls, lists, switches and JSON's numbers becomes its text.
fn to_json(value: &Value) -> Json {
    match *value {
        Value::None => Json::Null,
        Value::Bool(switch) => switch.into(),
        Value::Int(integer) => integer.into(),
        Value::Float(float) if float.is_finite() => float.into(),
        _ if let Some(items) = value.as_list() => items.iter().map(to_json).collect(),
        _ => value.to_string().into(),
    }
}
