//! Telling a folder's data files and their splits from their names, by the rules of `datasets`.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use regex::Regex;
use tokenmill_hub::Repo;
use tokenmill_record::quoted;

use super::format::{Format, is_archive, is_data_file};

const KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
const IN_FOLDER_NAME: [&str; 4] =
    ["(^|/){keyword}/", "(^|/){keyword}{gap}[^/]*/", "{gap}{keyword}/", "{gap}{keyword}{gap}[^/]*/"];
const IN_FILE_NAME: [&str; 2] = ["(^|/){keyword}{gap}[^/]*$", "{gap}{keyword}{gap}[^/]*$"];

/// Each split's name and files.
pub(super) type Splits = Vec<(String, Vec<String>)>;

/// The splits of the data files below `folder`, which is empty or ends in `/`.
pub(super) fn splits(repo: &Repo, folder: &str, notes: &mut Vec<String>) -> Splits {
    let splits = by_file_names(&data_files(repo, folder, notes), folder);
    notes.extend(note_on_unassigned(repo, folder, &splits));
    notes.extend(note_on_uncommitted(splits.iter().flat_map(|(_, files)| files).map(String::as_str)));
    notes.extend(notes_on_passed_over(&Vec::from_iter(repo.files().iter().filter(|file| file.starts_with(folder)))));
    splits
}

/// The splits that a file of this name belongs to, when its folder is read.
pub fn splits_by_name(file: &str) -> Vec<String> {
    by_file_names(&[file.into()], "").into_iter().map(|(split, _)| split).collect()
}

pub(super) fn note_on_unassigned(repo: &Repo, folder: &str, splits: &Splits) -> Option<String> {
    let assigned = HashSet::<&String>::from_iter(splits.iter().flat_map(|(_, files)| files));
    let mut others = data_files(repo, folder, &mut Vec::new());
    others.retain(|file| !assigned.contains(file));
    (!others.is_empty())
        .then(|| format!("these files of {} belong to no split, and were not read: {}", repo.name(), quoted(others)))
}

/// To the `glob` crate, a last `**` stands for folders alone.
pub(super) fn pattern_of_files(pattern: &str) -> String {
    if pattern.ends_with("**") { format!("{pattern}/*") } else { pattern.into() }
}

/// On those of these files that are not read, though `datasets` would read them.
pub(super) fn notes_on_passed_over(files: &[&String]) -> impl Iterator<Item = String> + use<> {
    let folders_with = |name: &'static str| {
        files.iter().map(Path::new).filter(move |file| file.ends_with(name)).map(|file| file.with_file_name(""))
    };
    let saved_datasets = HashSet::<_>::from_iter(folders_with("dataset_info.json"));
    let others = folders_with("state.json").filter(|folder| !saved_datasets.contains(folder));
    let states = Vec::from_iter(others.map(|folder| folder.join("state.json").display().to_string()));
    let of_states = (!states.is_empty())
        .then(|| format!("took {} for a program's state. Name such a file to read its rows", quoted(states)));
    [note_on_archives(files.iter().copied()), of_states].into_iter().flatten()
}

pub(super) fn note_on_archives<'a>(files: impl Iterator<Item = &'a String>) -> Option<String> {
    let archives = Vec::from_iter(files.filter(|file| is_archive(file)));
    (!archives.is_empty()).then(|| format!("archives are not read, so unpack any that hold rows: {}", quoted(archives)))
}

/// Spark and Hadoop write there until a task is committed, so such rows may be partial or repeated.
pub(super) fn note_on_uncommitted<'a>(files: impl Iterator<Item = &'a str>) -> Option<String> {
    let files = Vec::from_iter(files.filter(|file| file.split('/').any(|folder| folder == "_temporary")));
    let remedy = "They count as data, as in `datasets`, so remove them if their job has not finished";
    (!files.is_empty()).then(|| format!("these files lie in a `_temporary` folder: {}. {remedy}", quoted(files)))
}

/// The data files below `folder`. Text files beside other formats are taken for notes.
fn data_files(repo: &Repo, folder: &str, notes: &mut Vec<String>) -> Vec<String> {
    let found = repo.files().iter().filter(|file| file.starts_with(folder) && is_data_file(file)).cloned();
    let (texts, others): (Vec<_>, Vec<_>) = found.partition(|file| Format::of(file) == Some(Format::Text));
    if others.is_empty() {
        return texts;
    }
    if !texts.is_empty() {
        notes.push(format!("did not read the text files {}", quoted(texts)));
    }
    others
}

/// The files in the format of the commonest extension. The others are mostly the same rows, saved again.
pub(super) fn of_one_format(files: Vec<String>, notes: &mut Vec<String>) -> Vec<String> {
    /// In a draw, a later one wins.
    const PREFERRED: [&str; 5] = ["csv", "json", "jsonl", "arrow", "parquet"];
    let mut counts = BTreeMap::<String, usize>::new();
    for (extension, _) in files.iter().filter_map(|file| Format::with_extension(file)) {
        *counts.entry(extension).or_default() += 1;
    }
    let rank = |(extension, count): &(String, usize)| (*count, PREFERRED.iter().position(|known| known == extension));
    let Some((commonest, _)) = counts.into_iter().max_by_key(rank) else { return files };
    // A file with no known extension is an error later on.
    let is_taken =
        |file: &String| Format::of(file).is_none_or(|format| Some(format) == Format::of(&format!(".{commonest}")));
    let (taken, others): (Vec<_>, Vec<_>) = files.into_iter().partition(is_taken);
    if !others.is_empty() {
        notes.push(format!("read the .{commonest} files, as `datasets` does, and not {}", quoted(others)));
    }
    taken
}

/// Splits by `data/NAME-00000-of-00001`, else by a keyword in a folder's name, else by one in a file's name. Only
/// what follows `folder` in a path counts.
fn by_file_names(files: &[String], folder: &str) -> Splits {
    let sharded = Regex::new(r"^data/([\w.]+)-\d{5}-of-\d{5}[^/]*$").expect("the pattern is valid");
    let mut splits = Splits::new();
    for file in files {
        let Some(name) = sharded.captures(&file[folder.len()..]).map(|found| found[1].to_owned()) else { continue };
        match splits.iter_mut().find(|split| split.0 == name) {
            Some((_, files)) => files.push(file.clone()),
            None => splits.push((name, vec![file.clone()])),
        }
    }
    for patterns in [&IN_FOLDER_NAME[..], &IN_FILE_NAME[..]] {
        if splits.is_empty() {
            splits.extend(KEYWORDS.map(|(name, keywords)| (name.into(), matching(files, folder, keywords, patterns))));
            splits.retain(|(_, files)| !files.is_empty());
        }
    }
    if splits.is_empty() { vec![("train".into(), files.to_vec())] } else { splits }
}

/// A split has the files of one keyword and pattern after those of another, and that order numbers its rows.
fn matching(files: &[String], folder: &str, keywords: &[&str], patterns: &[&str]) -> Vec<String> {
    let mut left = files.to_vec();
    let mut found = Vec::new();
    // Most keywords are in no name, and their patterns need not be compiled.
    for keyword in keywords.iter().filter(|keyword| files.iter().any(|file| file.contains(**keyword))) {
        for pattern in patterns {
            let pattern = pattern.replace("{keyword}", keyword).replace("{gap}", "[-._ 0-9]");
            let pattern = Regex::new(&pattern).expect("the pattern is valid");
            found.extend(left.extract_if(.., |file| pattern.is_match(&file[folder.len()..])));
        }
    }
    found
}

/// The keys of the folders named `key=value`, where the files differ in the value.
pub(super) fn partition_columns<'a>(files: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let folders = files.filter_map(|file| Path::new(file).parent()).flatten();
    let mut values = BTreeMap::<&str, BTreeSet<&str>>::new();
    for (key, value) in folders.filter_map(|folder| folder.to_str()?.split_once('=')) {
        values.entry(key).or_default().insert(value);
    }
    values.into_iter().filter(|(_, values)| values.len() > 1).map(|(key, _)| key).collect()
}
