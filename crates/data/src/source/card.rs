//! The `configs` of a dataset card's front matter.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use serde::de::IgnoredAny;
use tokenmill_hub::{CARD_SETTINGS, Repo};
use tokenmill_record::quoted;

use super::file_names::{self, Splits, note_on_unassigned, notes_on_passed_over, pattern_of_files};
use super::format::{Format, is_data_file};
use crate::{Error, Result};

/// The arguments of the readers in `datasets` that change which rows a file gives.
#[rustfmt::skip]
const READER_SETTINGS: &[&str] = &[
    "column_names", "columns", "comment", "escapechar", "field", "filters", "header", "keep_default_na",
    "keep_linebreaks", "na_values", "names", "nrows", "on_bad_lines", "quotechar", "quoting", "sample_by", "skipfooter",
    "skiprows", "usecols",
];

#[derive(Default, Deserialize)]
struct Card {
    configs: Option<Vec<Config>>,
}

#[derive(Deserialize)]
struct Config {
    config_name: String,
    data_files: Option<DataFiles>,
    data_dir: Option<String>,
    #[serde(default)]
    default: bool,
    #[serde(flatten)]
    settings: BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum DataFiles {
    Train(Patterns),
    BySplit(Vec<SplitFiles>),
}

#[derive(Deserialize)]
struct SplitFiles {
    split: String,
    path: Patterns,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Patterns {
    One(String),
    Many(Vec<String>),
}

/// The splits of the config `wanted`, or `None` where the card names no configs.
pub(super) fn splits(repo: &Repo, wanted: Option<&str>, notes: &mut Vec<String>) -> Result<Option<Splits>> {
    let configs = configs(repo)?;
    if configs.is_empty() {
        return match wanted {
            None | Some("default") => Ok(None),
            Some(wanted) => of_file_or_folder(repo, wanted, notes).map(Some),
        };
    }
    let config = choose(repo, &configs, wanted)?;
    let unapplied = Vec::from_iter(config.settings.keys().filter(|key| READER_SETTINGS.contains(&key.as_str())));
    if !unapplied.is_empty() {
        notes.push(format!("the card's {} did not apply, so `datasets` may read other rows", quoted(unapplied)));
    }

    let folder = as_prefix(config.data_dir.as_deref().unwrap_or_default());
    let splits = match &config.data_files {
        None => return Ok(Some(file_names::splits(repo, &folder, notes))),
        Some(DataFiles::Train(patterns)) => vec![("train".into(), matching(repo, &folder, patterns, notes))],
        Some(DataFiles::BySplit(splits)) => {
            splits.iter().map(|files| (files.split.clone(), matching(repo, &folder, &files.path, notes))).collect()
        }
    };
    let mut names = HashSet::new();
    if let Some((name, _)) = splits.iter().find(|(name, _)| !names.insert(name)) {
        return Err(Error::input(repo.name(), format!("its card lists the split `{name}` twice")));
    }
    // A file may have been added to a copy of the dataset.
    if repo.commit().is_none() && configs.len() == 1 {
        notes.extend(note_on_unassigned(repo, &folder, &splits));
    }
    Ok(Some(splits))
}

fn choose<'a>(repo: &Repo, configs: &'a [Config], wanted: Option<&str>) -> Result<&'a Config> {
    let first = &configs[0];
    let only = configs.iter().all(|config| config.config_name == first.config_name).then_some(first);
    let marked = configs.iter().find(|config| config.default || config.config_name == "default");
    let default = only.or(marked).map(|config| config.config_name.as_str());
    let refuse = |cause: String| {
        let names = quoted(configs.iter().map(|config| &config.config_name));
        Error::input(repo.name(), format!("{cause}. Choose with `--config` from {names}"))
    };
    let name = wanted.or(default).ok_or_else(|| refuse("it has several configs".into()))?;
    // Of two with one name, `datasets` takes the last.
    configs
        .iter()
        .rfind(|config| config.config_name == name)
        .ok_or_else(|| refuse(format!("it has no config `{name}`")))
}

/// A loading script is never run, but mostly it only names each config after a file or a folder beside it.
fn of_file_or_folder(repo: &Repo, name: &str, notes: &mut Vec<String>) -> Result<Splits> {
    let mut files = repo.files().iter().filter(|file| is_data_file(file));
    let has_stem = |file: &str| {
        let ending = file.strip_prefix(name).unwrap_or_default().to_lowercase();
        Format::with_extension(file).is_some_and(|(extension, _)| ending.starts_with(&format!(".{extension}")))
    };
    if let Some(file) = files.clone().find(|file| *file == name || has_stem(file)) {
        return Ok(vec![("train".into(), vec![file.clone()])]);
    }
    let folder = as_prefix(name);
    if !files.any(|file| file.starts_with(&folder)) {
        return Err(Error::input(
            repo.name(),
            format!("its card names no configs, and it has no file or folder `{name}`"),
        ));
    }
    Ok(file_names::splits(repo, &folder, notes))
}

/// What the paths of a folder's files start with.
fn as_prefix(folder: &str) -> String {
    folder.split('/').filter(|part| !matches!(*part, "" | ".")).map(|part| format!("{part}/")).collect()
}

fn configs(repo: &Repo) -> Result<Vec<Config>> {
    let parse = |file: &str, yaml: &str| {
        parse_card(yaml).map_err(|error| Error::input(repo.name_of(file), format!("its YAML is invalid: {error}")))
    };
    if let Some(configs) = parse(CARD_SETTINGS, &repo.read_optional(CARD_SETTINGS)?.unwrap_or_default())?.configs {
        return Ok(configs);
    }
    let text = repo.read_optional("README.md")?.unwrap_or_default();
    let mut lines = text.trim_start().lines();
    if lines.next().map(str::trim_end) != Some("---") {
        return Ok(Vec::new());
    }
    let front: Vec<_> = lines.take_while(|line| line.trim_end() != "---").collect();
    Ok(parse("README.md", &front.join("\n"))?.configs.unwrap_or_default())
}

fn parse_card(yaml: &str) -> Result<Card, serde_norway::Error> {
    let mut card: serde_norway::Value = serde_norway::from_str(yaml)?;
    card.apply_merge()?;
    // From text, a name such as `2023` is read as a string.
    let card: Option<Card> = serde_norway::from_str(&serde_norway::to_string(&card)?)?;
    Ok(card.unwrap_or_default())
}

fn matching(repo: &Repo, folder: &str, patterns: &Patterns, notes: &mut Vec<String>) -> Vec<String> {
    let patterns = match patterns {
        Patterns::One(pattern) => std::slice::from_ref(pattern),
        Patterns::Many(patterns) => patterns,
    };
    let options = glob::MatchOptions { require_literal_separator: true, ..Default::default() };
    let of_pattern = |text: &String| {
        let text = format!("{folder}{}", text.trim_start_matches("./"));
        // A file that the card names outright is kept even if it is absent, so that its loss is an error.
        let Some(wildcard) = text.find(['*', '?', '[']) else { return vec![text] };
        let Ok(pattern) = glob::Pattern::new(&pattern_of_files(&text)) else { return vec![text] };
        let files = Vec::from_iter(repo.files().iter().filter(|file| pattern.matches_with(file, options)));
        notes.extend(notes_on_passed_over(&files));
        // A folder that the card spells out is meant, even if it is a hidden one.
        let spelled_out = text[..wildcard].rfind('/').map_or(0, |slash| slash + 1);
        files.into_iter().filter(|file| is_data_file(&file[spelled_out..])).cloned().collect()
    };
    patterns.iter().flat_map(of_pattern).collect()
}
