//! An expression, with each of its names tied to a column of the source or of a result.

use std::collections::{BTreeMap, BTreeSet};

use minijinja::Value;
use minijinja::value::ValueKind;
use serde_json::Value as Json;
use tokenmill_data::{Fields, column, column_key, column_names, csv_value};
use tokenmill_record::{Fault, Rejection, quoted};
use tokenmill_text::{Expression, Lists, jinja_value};

use super::score_table::ScoreFile;
use crate::input::{Input, SurveyedColumns};
use crate::{Error, Result};

pub(super) const QUANTILE: &str = "quantile";
const WHOLE_COLUMN: &str = "__column";
const NO_VALUE: &str = "a value that the expression needs is null";
const MISSING_VALUE_WORDS: [&str; 6] = ["NA", "N/A", "n/a", "#N/A", "NULL", "None"];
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
        columns: Vec<(String, String)>,
    },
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
    pub fn compile(&self, flag: &str, source: &str, lists: Lists) -> Result<Formula> {
        let title = format!("`{flag} {source:.200}`");
        let refusal = |cause| Error::Usage(format!("{title}: {cause}"));
        if let Some(binding) = self.column(source).map_err(refusal)? {
            let expression = Expression::new(WHOLE_COLUMN, lists).expect("a name is an expression");
            return Ok(Formula { title, expression, bindings: [(WHOLE_COLUMN.into(), binding)].into() });
        }
        let expression = Expression::new(source, lists).map_err(refusal)?;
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
            let named = self.results.iter().position(|file| file.scores.name.as_ref() == Some(&name));
            let binding = if let Some(result) = named {
                self.whole_result(result, attributes).map_err(refusal)?
            } else if name == QUANTILE {
                Binding::Quantile
            } else if let Some(binding) = self.column(&name).map_err(refusal)? {
                binding
            } else if Expression::is_built_in(&name) {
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

    /// A result without a name comes before those with one, and the source comes last.
    fn column(&self, name: &str) -> Result<Option<Binding>, String> {
        if name == "row" {
            return Ok(Some(Binding::Row));
        }
        for is_named in [false, true] {
            let files = self.results.iter().enumerate().filter(|(_, file)| file.scores.name.is_some() == is_named);
            if let Some(binding) = only_column(files.filter_map(|(result, file)| Some((result, file.key(name)?))))? {
                return Ok(Some(binding));
            }
        }
        let sample = &self.input.dataset.sample;
        let Some(key) = column_key(sample.iter().flat_map(Fields::keys), name) else {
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
        let mut columns = Vec::new();
        for attribute in attributes {
            let Some(attribute) = attribute else {
                columns.extend(file.names().map(|name| (name.clone(), name.clone())));
                continue;
            };
            let unknown = || self.unknown(&format!("{}.{attribute}", file.scores.name.as_deref().unwrap_or_default()));
            let column = file.key(&attribute).ok_or_else(unknown)?;
            columns.push((attribute, column.clone()));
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
                    wanted.extend(columns.iter().map(|(_, column)| column.clone()));
                }
                _ => {}
            }
        }
        wanted
    }

    /// A row is dropped where a null keeps it from having a value, and malformed where anything else does.
    pub fn evaluate(&self, joined: &JoinedRow, quantile: &Value) -> Result<Value, Rejection> {
        let mut has_null = false;
        let mut convert = |json: Option<&Json>| {
            let value = json.map_or(Value::from(()), jinja_value);
            has_null |= value.is_none();
            value
        };
        let mut variables = BTreeMap::new();
        for (name, binding) in &self.bindings {
            let value = match binding {
                Binding::Row => joined.row.into(),
                Binding::Quantile => quantile.clone(),
                Binding::Source { column: key, is_spelled_value } => {
                    let cell = column(joined.source, key);
                    let spelled = if *is_spelled_value { cell.and_then(csv_value) } else { None };
                    convert(spelled.as_ref().or(cell))
                }
                Binding::Column { result, column } => convert(joined.results[*result].get(column)),
                Binding::Result { result, columns } => {
                    let value = |(name, column): &(String, String)| {
                        (name.clone(), convert(joined.results[*result].get(column)))
                    };
                    BTreeMap::from_iter(columns.iter().map(value)).into()
                }
            };
            variables.insert(name.as_str(), value);
        }
        match self.expression.evaluate(variables.into()) {
            Err(cause) if has_null || Expression::failed_on_null(&cause) => Err(Rejection::Dropped(NO_VALUE)),
            Err(cause) => Err(Fault::new(format!("{}: {cause}", self.title)).into()),
            Ok(value) => Ok(value),
        }
    }

    /// Jinja takes a field that is missing for undefined, so a misspelled one would pass unnoticed.
    pub fn notes_on_missing_fields(&self, sample: &[Fields]) -> Vec<String> {
        let is_missing = |path: &&String| {
            let Some((name, fields)) = path.split_once('.') else { return false };
            let Some(Binding::Source { column, .. }) = self.bindings.get(name) else { return false };
            let cells = sample.iter().filter_map(|row| row.get(column));
            let objects = Vec::from_iter(cells.filter(|cell| cell.is_object()));
            !objects.is_empty() && objects.into_iter().all(|object| lacks(object, fields))
        };
        let missing = self.expression.variables.iter().filter(is_missing);
        missing.map(|path| format!("{}: none of the first rows has `{path}`", self.title)).collect()
    }

    /// Those of a row's numbers that are not null.
    pub fn known_numbers(&self, joined: &JoinedRow) -> Result<Numbers, Rejection> {
        let mut value = self.evaluate(joined, &Value::UNDEFINED)?;
        if value.kind() == ValueKind::Seq {
            value = value.try_iter().into_iter().flatten().filter(|item| !item.is_none()).collect();
        }
        self.as_numbers(&value)
    }

    /// One number, or one for each response.
    pub fn numbers(&self, joined: &JoinedRow, quantile: &Value) -> Result<Numbers, Rejection> {
        self.as_numbers(&self.evaluate(joined, quantile)?)
    }

    fn as_numbers(&self, value: &Value) -> Result<Numbers, Rejection> {
        let json = to_json(value);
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
    let has_number = cells.iter().any(|cell| csv_value(cell).is_some_and(|value| value.is_number()));
    let is_missing_number = |cell: &Json| has_number && MISSING_VALUE_WORDS.iter().any(|word| cell == word);
    cells.iter().all(|cell| csv_value(cell).is_some() || is_missing_number(cell))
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

/// What JSON has no number for, such as an infinity or an integer over 64 bits, becomes its text.
fn to_json(value: &Value) -> Json {
    match value.kind() {
        ValueKind::None => Json::Null,
        ValueKind::Seq | ValueKind::Iterable => {
            value.try_iter().into_iter().flatten().map(|item| to_json(&item)).collect()
        }
        _ => {
            serde_json::to_value(value).ok().filter(|json| !json.is_null()).unwrap_or_else(|| value.to_string().into())
        }
    }
}
