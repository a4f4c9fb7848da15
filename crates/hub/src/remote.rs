//! A Hub repository at one commit.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use crate::client::{Client, RETRIES};
use crate::download::{Download, unique_number};
use crate::{Error, Hub, Kind, Result, environment, list_folder};

/// A model's branch is not looked up again for this long, so a run of jobs starts at once and spares the rate limit.
const MODEL_BRANCH_LIFETIME: Duration = Duration::from_secs(600);

const ESCAPED_IN_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_NAME.remove(b'/');

/// Each file's path, and its size where that is known.
type Listing = BTreeMap<String, Option<u64>>;

pub(crate) struct Remote {
    hub: Hub,
    kind: Kind,
    id: String,
    /// The repository's folder in the cache.
    folder: PathBuf,
    pub commit: String,
    pub listing: Listing,
    /// Why the Hub could not say whether the branch has moved on from that commit.
    pub unreachable: Option<String>,
    client: OnceLock<Client>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
    /// The files, with no sizes. The Hub cuts a long list short.
    siblings: Option<Vec<Sibling>>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    size: Option<u64>,
}

#[derive(Deserialize)]
struct PythonsTree {
    format_version: u32,
    files: BTreeMap<String, PythonsFile>,
}

#[derive(Deserialize)]
struct PythonsFile {
    size: u64,
}

impl Remote {
    /// Resolves `revision` to a commit and its files. Without the Hub, the last commit seen serves.
    pub fn pin(hub: &Hub, kind: Kind, id: &str, revision: &str) -> Result<Self> {
        let what = if revision == "main" { id.to_owned() } else { format!("{id} at {revision}") };
        if !stays_inside(revision) {
            return Err(Error::NotFound(what));
        }
        let cache = hub.cache.clone().unwrap_or_else(environment::cache);
        let folder = cache.join(format!("{}--{}", plural(kind), id.replace('/', "--")));
        let branch = folder.join("refs").join(revision);
        let commit = fs::read_to_string(&branch).map_or(revision.to_owned(), |commit| commit.trim().to_owned());
        let listing = Listing::new();
        let client = OnceLock::new();
        let remote = Self { hub: hub.clone(), kind, id: id.into(), folder, commit, listing, unreachable: None, client };

        let age = fs::metadata(&branch).and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
        let is_fresh = kind == Kind::Model && age.is_some_and(|age| age < MODEL_BRANCH_LIFETIME);
        let saved = remote.saved_listing(&remote.commit);
        if (is_fresh || remote.commit == revision)
            && let Some(listing) = saved
        {
            return Ok(Self { listing, ..remote });
        }
        let saved = saved.or_else(|| remote.saved_listing(&provisional(&remote.commit)));
        if is_fresh && let Some(listing) = saved {
            return Ok(Self { listing, ..remote });
        }
        let saved = saved.or_else(|| remote.pythons_listing()).or_else(|| remote.listing_without_sizes());
        // With a listing at hand, a busy Hub is not waited for.
        match remote.look_up(revision, &what, if saved.is_some() { 0 } else { RETRIES }) {
            Ok((commit, listing)) => {
                if commit != revision {
                    save(&branch, &commit);
                }
                Ok(Self { commit, listing, ..remote })
            }
            Err(error @ (Error::Offline(_) | Error::Unreachable { .. })) => {
                let unreachable = match &error {
                    Error::Unreachable { cause, .. } if remote.commit != revision => Some(cause.clone()),
                    _ => None,
                };
                let listing = match saved {
                    Some(listing) => listing,
                    None if remote.snapshot().is_dir() => remote.downloaded_files()?,
                    None => return Err(error),
                };
                Ok(Self { listing, unreachable, ..remote })
            }
            Err(error) => Err(error),
        }
    }

    pub fn snapshot(&self) -> PathBuf {
        self.folder.join("snapshots").join(&self.commit)
    }

    pub fn download(&self, file: &str) -> Result<PathBuf> {
        let what = &format!("{file} of {}", self.id);
        let client = self.client(what)?;
        let link = self.snapshot().join(file);
        let download = Download { client, url: self.file_url(client, file), file, what, folder: &self.folder };
        download.run(&link, self.listing.get(file).copied().flatten())?;
        Ok(link)
    }

    /// It is shorter than the range where the file is.
    pub fn read_range(&self, file: &str, range: Range<u64>) -> Result<Vec<u8>> {
        let what = &format!("{file} of {}", self.id);
        let client = self.client(what)?;
        let size = self.listing.get(file).copied().flatten();
        let end = size.unwrap_or(u64::MAX);
        client.bytes(&self.file_url(client, file), size, range.start.min(end)..range.end.min(end), what)
    }

    fn file_url(&self, client: &Client, file: &str) -> String {
        let file = utf8_percent_encode(file, ESCAPED_IN_PATH);
        format!("{}/{}/resolve/{}/{file}", client.endpoint, self.page(), self.commit)
    }

    fn look_up(&self, revision: &str, what: &str, retries: u32) -> Result<(String, Listing)> {
        let client = self.client(what)?;
        let api = format!("{}/api/{}/{}", client.endpoint, plural(self.kind), self.id);
        let url = format!("{api}/revision/{}", utf8_percent_encode(revision, ESCAPED_IN_NAME));
        let (Revision { sha: commit, siblings }, _) = client.json(&url, what, retries)?;
        if commit.is_empty() || !commit.chars().all(|c| c.is_ascii_alphanumeric()) {
            return Err(Error::NotFound(what.into()));
        }
        if let Some(listing) = self.saved_listing(&commit) {
            return Ok((commit, listing));
        }

        let tree = list_tree(client, format!("{api}/tree/{commit}?recursive=true"), what)?;
        let (name, listing) = match (tree, siblings) {
            (Some(listing), _) => (commit.clone(), listing),
            // A model is taken to have too few files for this list to be cut short. A dataset could lose shards.
            (None, Some(siblings)) if self.kind == Kind::Model => {
                let paths = siblings.into_iter().map(|sibling| sibling.rfilename);
                (provisional(&commit), paths.filter(|path| stays_inside(path)).map(|path| (path, None)).collect())
            }
            (None, _) => {
                return Err(Error::Hub { what: what.into(), source: "the server does not list its files".into() });
            }
        };
        save(&self.listing_path(&name), &serde_json::json!(listing).to_string());
        Ok((commit, listing))
    }

    fn listing_path(&self, name: &str) -> PathBuf {
        self.folder.join(".tokenmill").join(format!("{name}.json"))
    }

    fn saved_listing(&self, name: &str) -> Option<Listing> {
        serde_json::from_slice(&fs::read(self.listing_path(name)).ok()?).ok()
    }

    /// As the first release saved it.
    fn listing_without_sizes(&self) -> Option<Listing> {
        let paths = fs::read_to_string(self.listing_path(&self.commit).with_extension("")).ok()?;
        Some(paths.lines().map(|path| (path.to_owned(), None)).collect())
    }

    /// As `snapshot_download` saves it. Of a model, it often fetches only the files that transformers needs.
    fn pythons_listing(&self) -> Option<Listing> {
        if self.kind == Kind::Model {
            return None;
        }
        let path = self.folder.join("trees").join(format!("{}.json", self.commit));
        let tree: PythonsTree = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        let files = tree.files.into_iter().filter(|(path, _)| stays_inside(path));
        (tree.format_version == 1).then(|| files.map(|(path, file)| (path, Some(file.size))).collect())
    }

    /// A dataset is refused, since shards that were never downloaded would be lost in silence.
    fn downloaded_files(&self) -> Result<Listing> {
        let snapshot = self.snapshot();
        if self.kind == Kind::Dataset {
            return Err(Error::NoListing { repo: self.id.clone(), snapshot });
        }
        Ok(list_folder(&snapshot).map_err(Error::io(&snapshot))?.into_iter().map(|path| (path, None)).collect())
    }

    /// The repository's path on the Hub's site.
    fn page(&self) -> String {
        if self.kind == Kind::Dataset { format!("datasets/{}", self.id) } else { self.id.clone() }
    }

    fn client(&self, what: &str) -> Result<&Client> {
        if environment::is_offline() {
            return Err(Error::Offline(what.into()));
        }
        Ok(self.client.get_or_init(|| Client::new(self.page(), self.hub.on_download.clone())))
    }
}

/// `None` from a mirror that serves no trees.
fn list_tree(client: &Client, first_page: String, what: &str) -> Result<Option<Listing>> {
    let mut listing = Listing::new();
    let mut page = Some(first_page.clone());
    let mut visited = HashSet::new();
    while let Some(url) = page {
        if !visited.insert(url.clone()) {
            return Err(Error::Hub { what: what.into(), source: "the server's pages of files go in a circle".into() });
        }
        let entries: Vec<TreeEntry>;
        (entries, page) = match client.json(&url, what, RETRIES) {
            Err(Error::NotFound(_)) if url == first_page => return Ok(None),
            reply => reply?,
        };
        let files = entries.into_iter().filter(|entry| entry.kind == "file" && stays_inside(&entry.path));
        listing.extend(files.map(|file| (file.path, file.size)));
    }
    Ok(Some(listing))
}

/// The name under which a commit's `siblings` are saved, apart from its tree, so that a later look-up can still get that.
fn provisional(commit: &str) -> String {
    format!("{commit}.siblings")
}

fn plural(kind: Kind) -> &'static str {
    if kind == Kind::Model { "models" } else { "datasets" }
}

fn stays_inside(path: &str) -> bool {
    Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
}

/// Writes whole or not at all. A cache may be read-only, which costs only a look-up next time.
fn save(path: &Path, text: &str) {
    let write = || {
        let folder = path.parent().expect("the file is in the cache");
        fs::create_dir_all(folder)?;
        let draft = folder.join(format!(".{:016x}", unique_number()));
        fs::write(&draft, text)?;
        fs::rename(draft, path)
    };
    write().ok();
}
