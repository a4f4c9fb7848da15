//! What the scripts have in common.

use std::fs;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tokenmill_data::{Dataset, Layout, column, column_key, columns_beside_prompt};

use super::command_line::note_native_command;
use crate::input::{Input, SurveyedColumns};
use crate::job::{self, DeviceChoice, InputOptions, Job, OutputOptions};
use crate::{Context, Error, Finished, Result};

/// The `--dtype` of the scripts and of [`crate::jobs`]. A [`job`] takes [`job::Dtype`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    /// bf16 where the hardware has it and the weights are bf16, else f32
    #[default]
    Auto,
    F32,
    Bf16,
}

impl From<Dtype> for job::Dtype {
    fn from(dtype: Dtype) -> Self {
        match dtype {
            Dtype::Auto => Self::Auto,
            Dtype::F32 => Self::F32,
            Dtype::Bf16 => Self::Bf16,
        }
    }
}

/// Runs the job that a script has become, and shows it in the summary.
pub(super) fn run_and_show(job: impl Into<Job>, context: &Context) -> Result<Finished> {
    let job = job.into();
    let mut finished = job.run(context)?;
    note_native_command(&job, &mut finished);
    Ok(finished)
}

/// Has a job read `chosen` and `rejected` as the scripts do, without the columns that add to a prompt. Returns the
/// names of all the columns, or none for a pipe, which cannot be read twice.
///
/// Only those that are there are left out, so that other data keeps the settings that its earlier work has stored.
pub(super) fn read_pairs_as_script(input: &mut InputOptions, context: &Context) -> Result<Vec<String>> {
    let is_pipe = |name: &String| name == "-" || fs::metadata(name).is_ok_and(|kind| !kind.is_file() && !kind.is_dir());
    if input.data.iter().any(is_pipe) {
        input.column.extend(columns_beside_prompt(|_| true).map(left_out));
        return Ok(Vec::new());
    }
    let unselected = InputOptions::new(&input.data).read_like(input);
    let opened = Input::open(&unselected, context)?;
    let names = Vec::from_iter(SurveyedColumns::all(&opened)?.columns.into_iter().map(|(name, _)| name));
    let has = |name: &str| column_key(names.iter(), name).is_some();
    input.column.extend(columns_beside_prompt(has).map(left_out));
    if has("chosen") && has("rejected") {
        prefer_pairs(input, &opened.dataset, has("conversations"));
    }
    Ok(names)
}

/// The scripts read a pair, whatever other layout the columns would fit.
fn prefer_pairs(input: &mut InputOptions, dataset: &Dataset, has_conversations: bool) {
    let reads_pairs = |layout| {
        let mut options = input.clone();
        options.layout = layout;
        let reader = dataset.reader(&options, &Layout::ALL);
        reader.is_ok_and(|reader| reader.layout == Layout::Pair && reader.reads_any(&dataset.sample))
    };
    if !reads_pairs(None) && reads_pairs(Some(Layout::Pair)) {
        input.layout = Some(Layout::Pair);
    }
    let is_filled = |name| dataset.sample.iter().any(|row| column(row, name).is_some_and(|value| !value.is_null()));
    if has_conversations && (is_filled("prompt") || is_filled("query")) {
        input.column.push(left_out("conversations"));
    }
}

/// What `--column NAME=` says.
fn left_out(name: &str) -> (String, String) {
    (name.into(), String::new())
}

/// The scripts replace what they find.
pub(super) fn replacing(out: impl Into<PathBuf>) -> OutputOptions {
    OutputOptions { out: Some(out.into()), overwrite: true }
}

/// A GPU by its index where there are any, as the scripts choose.
pub(super) fn gpu_or_cpu(index: Option<usize>) -> DeviceChoice {
    match index {
        Some(index) if tokenmill_model::has_gpu() => DeviceChoice::Cuda(index),
        _ => DeviceChoice::Cpu,
    }
}

/// Parses what the script's `flags` have come to.
pub(super) fn parse<T: FromStr<Err: std::fmt::Display>>(flags: &str, text: &str) -> Result<T> {
    text.parse().map_err(|cause| Error::Usage(format!("{flags}: `{text}` is not valid: {cause}")))
}

/// What follows the last `/`.
pub(super) fn last_part(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}
