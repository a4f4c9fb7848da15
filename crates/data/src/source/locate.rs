//! From what the user names to the files that are read.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use tokenmill_hub::{Hub, Kind, Repo, is_repo_id};

use super::file_names::{note_on_uncommitted, notes_on_passed_over, pattern_of_files};
use super::format::{EXTENSIONS, Format, is_data_file};
use super::{Origin, Part, splits};
use crate::{Error, InputOptions, Result};

pub(super) fn parts(options: &InputOptions, hub: &Hub, notes: &mut Vec<String>) -> Result<Vec<Part>> {
    let mut parts = Vec::new();
    let split = options.split.as_ref().and_then(|split| split.name());
    for name in &options.data {
        let path = Path::new(name);
        let is_hub_id = !path.exists() && name != "-" && is_repo_id(name) && Format::of(name).is_none();
        if options.revision.is_some() && !is_hub_id {
            return Err(Error::Usage(format!("`--revision` is for Hub datasets, and {name} is not one")));
        }
        if path.is_dir() || is_hub_id {
            let is_in_a_local_folder = is_hub_id && Path::new(".").join(path).parent().is_some_and(Path::is_dir);
            let repo = match hub.open(Kind::Dataset, name, options.revision.as_deref()) {
                Err(error) if is_in_a_local_folder => {
                    return Err(Error::input(name, format!("there is no such file or folder. As a Hub id: {error}")));
                }
                repo => Arc::new(repo?),
            };
            notes.extend(repo.note_on_stale_commit());
            parts.extend(repo_parts(&repo, options.config.as_deref(), split, notes)?);
            continue;
        }
        if options.config.is_some() {
            return Err(Error::Usage(format!("{name} has no configs, since it is not a folder or a Hub dataset")));
        }
        if let Some(split) = split.filter(|&split| split != "train") {
            return Err(Error::Usage(format!("{name} has no split `{split}`. Its one split is `train`")));
        }
        if name == "-" {
            parts.push(spool("standard input", io::stdin().lock())?);
        } else if path.is_file() {
            parts.push(file(path)?);
        } else if path.exists() {
            parts.push(spool(name, File::open(path).map_err(Error::io(path))?)?);
        } else {
            parts.extend(matches(name, notes)?);
        }
    }
    if parts.is_empty() { Err(Error::Usage("name the data to read".into())) } else { Ok(parts) }
}

fn repo_parts(
    repo: &Arc<Repo>,
    config: Option<&str>,
    split: Option<&str>,
    notes: &mut Vec<String>,
) -> Result<Vec<Part>> {
    let part = |file: String| {
        let name = repo.name_of(&file);
        Ok(Part::new(&name, Origin::Repo(repo.clone(), file), format_of(&name)?))
    };
    splits::files(repo, config, split, notes)?.into_iter().map(part).collect()
}

fn format_of(name: &str) -> Result<Format> {
    Format::of(name).ok_or_else(|| {
        Error::input(name, format!("the file's extension is not a known format. Use one of: {EXTENSIONS}"))
    })
}

fn file(path: &Path) -> Result<Part> {
    let name = path.display().to_string();
    Ok(Part::new(&name, Origin::Local(path.into()), format_of(&name)?))
}

fn matches(pattern: &str, notes: &mut Vec<String>) -> Result<Vec<Part>> {
    if pattern.contains("://") {
        let remedy = "Name a Hub dataset as `owner/name`, with `--config` for a folder or a file in it";
        return Err(Error::input(pattern, format!("a URL is not read. {remedy}")));
    }
    if !pattern.contains(['*', '?', '[']) {
        return Err(Error::input(pattern, "there is no such file or folder"));
    }
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..Default::default() };
    let paths = glob::glob_with(&pattern_of_files(pattern), options)
        .map_err(|error| Error::Usage(format!("{pattern}: {error}")))?;
    let mut parts = Vec::new();
    let mut others = Vec::new();
    for path in paths {
        let path = path.map_err(|error| Error::input(pattern, error))?;
        if path.is_file() && path.file_name().is_some_and(|name| is_data_file(&name.to_string_lossy())) {
            parts.push(file(&path)?);
        } else {
            others.push(path.display().to_string());
        }
    }
    notes.extend(notes_on_passed_over(&Vec::from_iter(&others)));
    notes.extend(note_on_uncommitted(parts.iter().map(|part| &*part.name)));
    notes.extend(note_on_order(&parts));
    if parts.is_empty() { Err(Error::input(pattern, "no data file matches")) } else { Ok(parts) }
}

/// A glob sorts the names in each folder, and `datasets` sorts whole paths. Stored results count their rows in this order.
fn note_on_order(parts: &[Part]) -> Option<String> {
    let [first, second] = parts.array_windows().find(|[first, second]| first.name > second.name)?;
    Some(format!(
        "`{}` was read before `{}`. `datasets` reads them the other way round, so `row` is not its index",
        first.name, second.name
    ))
}

fn spool(name: &str, mut stream: impl Read) -> Result<Part> {
    let folder = std::env::temp_dir();
    let mut copy = tempfile::NamedTempFile::new().map_err(Error::io(&folder))?;
    io::copy(&mut stream, &mut copy).map_err(Error::io(&folder))?;
    Ok(Part::new(name, Origin::Spooled(copy.into_temp_path()), Format::Json))
}
