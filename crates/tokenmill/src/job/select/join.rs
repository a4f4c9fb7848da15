//! The source's rows side by side with those of the results, and the quantiles of their columns.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::Regex;
use tokenmill_data::{Fields, Unread, column_names};
use tokenmill_jinja::{self as jinja, Function, Value};
use tokenmill_record::{Fault, Rejection};
use tokenmill_text::Purpose;

use super::formula::{Formula, JoinedRow, QUANTILE, Scope};
use super::origin::check_rows;
use super::score_table::{ScoreFile, ScoreTable};
use crate::account::quantile;
use crate::account::wording::counted;
use crate::input::{Input, Outcome, Pass};
use crate::output::Destination;
use crate::{Error, Result};

/// A quantile needs a pass of its own, so its column has to be known before the expression runs.
static QUANTILE_CALL: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"\bquantile\s*\(\s*(?:'(?<single>[^']*)'|"(?<double>[^"]*)")"#).expect("the pattern is valid")
});

pub(super) struct Join<'a> {
    pub files: Vec<ScoreFile<'a>>,
    /// What the expressions read of each.
    tables: Vec<ScoreTable>,
    /// Each one's columns, if they are to be written.
    whole_tables: Vec<ScoreTable>,
    pub condition: Option<Formula>,
    pub by: Option<Formula>,
    /// The function of that name.
    pub quantile: Option<Box<Function>>,
    /// The source's columns that no expression reads.
    unread: Unread,
}

impl<'a> Join<'a> {
    pub fn new(
        input: &mut Input,
        files: Vec<ScoreFile<'a>>,
        condition: Option<&str>,
        by: Option<&str>,
        with_scores: bool,
        destination: &Destination,
    ) -> Result<Self> {
        let scope = Scope { input, results: &files };
        let mut quantiled = BTreeMap::new();
        for call in condition.into_iter().chain(by).flat_map(|source| QUANTILE_CALL.captures_iter(source)) {
            let column = call.name("single").or(call.name("double")).expect("one has matched").as_str();
            quantiled.insert(column.to_owned(), scope.compile(QUANTILE, column, Purpose::Numbers)?);
        }
        let condition = condition.map(|source| scope.compile("--if", source, Purpose::Condition)).transpose()?;
        let by = by.map(|source| scope.compile("--by", source, Purpose::Numbers)).transpose()?;
        let formulas = || condition.iter().chain(&by).chain(quantiled.values());
        input.notes.extend(formulas().flat_map(|formula| formula.notes_on_missing_fields(&input.dataset.sample)));

        let mut tables = Vec::new();
        let mut whole_tables = Vec::new();
        for (result, file) in files.iter().enumerate() {
            let wanted = BTreeSet::from_iter(formulas().flat_map(|formula| formula.result_columns(result)));
            if let Some(by) = &by {
                refuse_labelled(by, file, result)?;
            }
            if with_scores {
                whole_tables.push(file.read(&file.own_columns().cloned().collect(), destination.spill()?)?);
            }
            let table = file.read(&wanted, destination.spill()?)?;
            check_rows(input, file, &table)?;
            tables.push(table);
        }
        input.joined_bytes = tables.iter().chain(&whole_tables).map(|table| table.mean_bytes).sum();
        let mut unread = Unread(column_names(&input.dataset.sample).into_iter().cloned().collect());
        for column in formulas().flat_map(Formula::source_columns) {
            unread.0.remove(column);
        }
        let mut join = Self { files, tables, whole_tables, condition, by, quantile: None, unread };
        join.quantile = Some(join.quantile_function(input, quantiled)?);
        Ok(join)
    }

    /// The first result that lacks the row.
    pub fn lacking(&self, row: u64) -> Option<&ScoreFile<'a>> {
        self.tables.iter().position(|table| !table.has(row)).map(|result| &self.files[result])
    }

    /// They are the sign of rows that are numbered from 1. A result that has its metadata is checked by that instead.
    pub fn notes_on_rows_past(&self, source_rows: u64) -> Vec<String> {
        let rows = counted(source_rows, "row");
        let mut notes = Vec::new();
        for (file, table) in self.files.iter().zip(&self.tables) {
            let last = table.last_row();
            if file.meta.is_none() && last >= source_rows {
                let path = file.scores.path.display();
                notes.push(format!("{path} has a row {last}, but the input has {rows}, numbered from 0"));
            }
        }
        notes
    }

    /// The values that are to be written.
    pub fn whole_results(&self, row: u64) -> Result<Vec<Fields>, Fault> {
        values(&self.whole_tables, row)
    }

    pub fn fingerprints(&self) -> impl Iterator<Item = u64> {
        self.tables.iter().chain(&self.whole_tables).map(|table| table.fingerprint)
    }

    /// Runs `work` on each selected row, and gives `consume` the outcomes in order.
    pub fn process<T: Send>(
        &self,
        input: &Input,
        pass: Pass,
        work: impl Fn(&JoinedRow) -> Result<T, Rejection> + Sync,
        mut consume: impl FnMut(Outcome<T>) + Send,
    ) -> Result<()> {
        let earlier = input.unread();
        input.set_unread(self.unread.clone());
        let row =
            |row, fields, _: &mut _| work(&JoinedRow { row, source: &fields, results: &values(&self.tables, row)? });
        input.process_indexed(pass, row, Ok, |outcomes| {
            outcomes.into_iter().for_each(&mut consume);
            Ok(())
        })?;
        input.set_unread(earlier);
        Ok(())
    }

    /// A quantile is over every selected row that has a value, and over each of its responses.
    fn quantile_function(&self, input: &Input, columns: BTreeMap<String, Formula>) -> Result<Box<Function>> {
        let mut sorted = BTreeMap::new();
        for (column, formula) in columns {
            let mut values = Vec::new();
            let mut first_fault = None;
            let pass = Pass { lists_bad_rows: true, ..input.pass("sorting") };
            self.process(
                input,
                pass,
                |joined| formula.known_numbers(joined),
                |outcome| match outcome.result {
                    Ok(numbers) => values.extend(numbers.values),
                    Err(dropped) => _ = first_fault.get_or_insert(dropped),
                },
            )?;
            if let (true, Some(dropped)) = (values.is_empty(), first_fault) {
                return Err(Error::Failed(format!(
                    "`{column}` has no numbers to take a quantile of: {}",
                    dropped.detail
                )));
            }
            values.sort_unstable_by(f64::total_cmp);
            sorted.insert(column, values);
        }
        Ok(Box::new(move |arguments| {
            let [column, share] = arguments.bind(["column", "share"])?;
            let share = share.to_f64()?;
            match column.as_str().and_then(|column| sorted.get(column)) {
                Some(values) if (0.0..=1.0).contains(&share) => {
                    Ok(Value::Float(quantile(share, values.len() as u64, |rank| values[rank as usize])))
                }
                _ => Err(jinja::Error::invalid("`quantile` takes a column's name in quotes, and a number from 0 to 1")),
            }
        }))
    }
}

fn values(tables: &[ScoreTable], row: u64) -> Result<Vec<Fields>, Fault> {
    tables.iter().map(|table| table.values(row).map_err(Fault::new)).collect()
}

fn refuse_labelled(by: &Formula, file: &ScoreFile, result: usize) -> Result<()> {
    match by.result_columns(result).first().map(|column| file.labels_of(column)) {
        Some(labels) if (by.is_column() || by.is_item()) && !labels.is_empty() => Err(Error::Usage(format!(
            "{}: it has a value for each label. Go by one of {}",
            by.title,
            tokenmill_record::quoted(labels)
        ))),
        _ => Ok(()),
    }
}
