//! Which files of a folder or Hub dataset make up a split, by the rules of `datasets`.

use std::collections::HashSet;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokenmill_hub::Repo;
use tokenmill_record::quoted;

use super::card;
use super::file_names::{self, Splits, note_on_archives, of_one_format};
use super::format::{EXTENSIONS, is_data_file};
use crate::{Error, Result};

pub(super) fn files(
    repo: &Repo,
    config: Option<&str>,
    split: Option<&str>,
    notes: &mut Vec<String>,
) -> Result<Vec<String>> {
    let saved = saved_to_disk(repo)?;
    if saved.is_some() && config.is_some() {
        notes.push(format!("`--config` had no effect, since `save_to_disk` wrote {}", repo.name()));
    }
    let mut splits = match saved {
        // A lone `Dataset` answers to any name, since it was saved from a split that it need not record.
        Some(splits) if is_saved_dataset(repo) => {
            if let Some(split) = split.filter(|&split| split != "train") {
                notes.push(format!("{} is one saved dataset, so all of it was taken for `{split}`", repo.name()));
            }
            return non_empty(repo, splits.into_iter().flat_map(|split| split.1).collect());
        }
        Some(splits) => splits,
        None => match card::splits(repo, config, notes)? {
            Some(splits) => splits,
            None => file_names::splits(repo, "", notes),
        },
    };
    let names = quoted(splits.iter().map(|(name, _)| name));
    let wanted = split.unwrap_or(if splits.len() == 1 { &splits[0].0 } else { "train" }).to_owned();
    let Some(index) = splits.iter().position(|(name, _)| *name == wanted) else {
        return Err(Error::input(
            repo.name(),
            format!("it has no split `{wanted}`. Choose with `--split` from {names}"),
        ));
    };
    if split.is_none() && splits.len() > 1 {
        notes.push(format!("read the split `{wanted}` of {names}"));
    } else if split.is_none() && wanted != "train" {
        notes.push(format!("read the split `{wanted}`, which is the only one"));
    }
    let files = of_one_format(splits.remove(index).1, notes);
    if files.is_empty() && repo.files().iter().any(|file| is_data_file(file)) {
        return Err(Error::input(repo.name(), format!("none of its data files matches the split `{wanted}`")));
    }
    notes.extend(note_on_shared_files(&wanted, &files, &splits));
    non_empty(repo, files)
}

/// A name such as `train-validation.jsonl` puts held-out rows among those for training.
fn note_on_shared_files(wanted: &str, files: &[String], others: &Splits) -> Option<String> {
    let own = HashSet::<&String>::from_iter(files);
    others.iter().find_map(|(other, theirs)| {
        let shared = theirs.iter().find(|file| own.contains(file))?;
        Some(format!("`{shared}` is in the split `{other}` as well as in `{wanted}`, as it is for `datasets`"))
    })
}

fn non_empty(repo: &Repo, files: Vec<String>) -> Result<Vec<String>> {
    if !files.is_empty() {
        return Ok(files);
    }
    let script = repo.files().iter().any(|file| file.ends_with(".py"));
    let script = if script { ". It has a loading script, which is never run: name its data files instead" } else { "" };
    let archives = note_on_archives(repo.files().iter()).map(|note| format!(" ({note})")).unwrap_or_default();
    Err(Error::input(repo.name(), format!("it has no data files: {EXTENSIONS}{archives}{script}")))
}

/// Other programs have a `state.json` too.
fn is_saved_dataset(repo: &Repo) -> bool {
    repo.has("state.json")
        && (repo.has("dataset_info.json") || repo.files().iter().any(|file| file.ends_with(".arrow")))
}

fn saved_to_disk(repo: &Repo) -> Result<Option<Splits>> {
    #[derive(Deserialize)]
    struct Dict {
        splits: Vec<String>,
    }
    #[derive(Deserialize)]
    struct State {
        _data_files: Vec<DataFile>,
    }
    #[derive(Deserialize)]
    struct DataFile {
        filename: String,
    }
    fn read<T: DeserializeOwned>(repo: &Repo, file: &str) -> Result<T> {
        serde_json::from_str(&repo.read(file)?).map_err(|error| Error::input(repo.name_of(file), error))
    }

    let folders = if repo.has("dataset_dict.json") {
        read::<Dict>(repo, "dataset_dict.json")?.splits.into_iter().map(|name| (format!("{name}/"), name)).collect()
    } else if is_saved_dataset(repo) {
        vec![(String::new(), "train".into())]
    } else {
        return Ok(None);
    };
    let split = |(folder, name): (String, String)| {
        let state: State = read(repo, &format!("{folder}state.json"))?;
        Ok((name, state._data_files.iter().map(|file| format!("{folder}{}", file.filename)).collect()))
    };
    folders.into_iter().map(split).collect::<Result<_>>().map(Some)
}
