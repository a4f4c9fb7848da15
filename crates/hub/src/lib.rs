//! The files of a model or dataset, from a folder or from the Hugging Face Hub through its standard cache.
//! This crate is no public API.

mod client;
mod download;
mod environment;
mod error;
mod redirects;
mod remote;
mod stamp;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

pub use error::Error;
use remote::Remote;
pub use stamp::{Stamp, Version};

/// A dataset's settings, which `datasets` lays over those of its card. It is the one hidden file that is listed.
pub const CARD_SETTINGS: &str = ".huggingface.yaml";

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Told a file's name, the bytes fetched and its size, as it downloads.
pub type OnDownload = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Model,
    Dataset,
}

/// How repositories are reached. The environment's `HF_` variables apply as they do in `huggingface_hub`.
#[derive(Clone, Default)]
pub struct Hub {
    pub cache: Option<PathBuf>,
    pub on_download: Option<OnDownload>,
}

impl Hub {
    /// Opens the folder `name` if there is one, and else that repository, pinned to the commit of `revision`.
    pub fn open(&self, kind: Kind, name: &str, revision: Option<&str>) -> Result<Repo> {
        if Path::new(name).is_dir() {
            return Repo::folder(Path::new(name));
        }
        if !is_repo_id(name) {
            return Err(Error::NoFolder(name.into()));
        }
        let remote = Remote::pin(self, kind, name, revision.unwrap_or("main"))?;
        let files = remote.listing.keys().cloned().collect();
        Ok(Repo { name: name.into(), root: remote.snapshot(), files, stamps: BTreeMap::new(), remote: Some(remote) })
    }
}

/// Whether `name` has the form `owner/name` or `name`, in the characters that the Hub allows.
pub fn is_repo_id(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}

/// A fixed set of files, each fetched when it is first asked for.
pub struct Repo {
    name: String,
    root: PathBuf,
    files: Vec<String>,
    /// What the files of a folder were like when it was listed.
    stamps: BTreeMap<String, Stamp>,
    remote: Option<Remote>,
}

impl Repo {
    pub fn folder(root: &Path) -> Result<Self> {
        let name = root.display().to_string();
        let files = list_folder(root).map_err(|source| Error::Io { path: root.into(), source })?;
        // A file that has no stamp, such as a broken link, fails when it is read.
        let stamp = |file: &String| Some((file.clone(), Stamp::of(&root.join(file).metadata().ok()?)));
        let stamps = files.iter().filter_map(stamp).collect();
        Ok(Self { name, root: root.into(), files, stamps, remote: None })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// One of its files, as messages name it.
    pub fn name_of(&self, file: &str) -> String {
        format!("{}/{file}", self.name().trim_end_matches('/'))
    }

    pub fn commit(&self) -> Option<&str> {
        self.remote.as_ref().map(|remote| remote.commit.as_str())
    }

    /// For a repository that is read from the cache, since the Hub has failed.
    pub fn note_on_stale_commit(&self) -> Option<String> {
        let remote = self.remote.as_ref()?;
        let cause = remote.unreachable.as_ref()?;
        Some(format!(
            "the Hub cannot be reached ({cause}), so {} was read at its cached commit {}, which may be old",
            self.name, remote.commit
        ))
    }

    /// `None` for a file on the Hub.
    pub fn stamp(&self, file: &str) -> Option<&Stamp> {
        self.stamps.get(file)
    }

    pub fn model_version(&self) -> Version {
        Version::new(&self.name, self.commit(), &self.stamps)
    }

    /// Every file's path within the repository, sorted.
    pub fn files(&self) -> &[String] {
        &self.files
    }

    pub fn has(&self, file: &str) -> bool {
        self.files.binary_search_by(|name| name.as_str().cmp(file)).is_ok()
    }

    /// Where `file` lies on this machine, once it has been fetched.
    pub fn fetch(&self, file: &str) -> Result<PathBuf> {
        if !self.has(file) {
            return Err(Error::NoFile { repo: self.name.clone(), file: file.into() });
        }
        match self.still_remote(file) {
            Some(remote) => remote.download(file),
            None => Ok(self.root.join(file)),
        }
    }

    /// Whether `file` can be had without a download.
    pub fn is_local(&self, file: &str) -> bool {
        self.still_remote(file).is_none()
    }

    /// The size of a file on the Hub, where its listing gives that.
    pub fn listed_size(&self, file: &str) -> Option<u64> {
        *self.remote.as_ref()?.listing.get(file)?
    }

    /// Part of a file, without downloading the rest.
    pub fn read_range(&self, file: &str, range: Range<u64>) -> Result<Vec<u8>> {
        if let Some(remote) = self.still_remote(file) {
            return remote.read_range(file, range);
        }
        let path = self.fetch(file)?;
        let mut bytes = Vec::new();
        let read = fs::File::open(&path).and_then(|mut file| {
            io::Seek::seek(&mut file, io::SeekFrom::Start(range.start))?;
            io::Read::read_to_end(&mut io::Read::take(file, range.end - range.start), &mut bytes)
        });
        read.map(|_| bytes).map_err(|source| Error::Io { path, source })
    }

    /// The text of a file, less any byte-order mark.
    pub fn read(&self, file: &str) -> Result<String> {
        let path = self.fetch(file)?;
        let text = fs::read_to_string(&path).map_err(|source| Error::Io { path: path.clone(), source })?;
        refuse_lfs_pointer(&path, text.as_bytes())?;
        Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
    }

    pub fn read_optional(&self, file: &str) -> Result<Option<String>> {
        self.has(file).then(|| self.read(file)).transpose()
    }

    fn still_remote(&self, file: &str) -> Option<&Remote> {
        let remote = self.remote.as_ref()?;
        // One of another size is cut short, or is an error page that was taken for it.
        let is_whole = |length| self.listed_size(file).is_none_or(|size| size == length);
        let is_cached = self.root.join(file).metadata().is_ok_and(|cached| is_whole(cached.len()));
        (!is_cached).then_some(remote)
    }
}

/// Fails if a file that starts with `head` is the stub that a clone without Git LFS leaves.
pub fn refuse_lfs_pointer(path: &Path, head: &[u8]) -> Result<()> {
    if head.starts_with(b"version https://git-lfs.") { Err(Error::LfsPointer(path.into())) } else { Ok(()) }
}

/// The files below `root`, sorted, apart from hidden ones. A folder that links also lead to is listed once.
fn list_folder(root: &Path) -> io::Result<Vec<String>> {
    let mut files = Vec::new();
    let mut seen = HashSet::new();
    // By whether a link leads there, so that a folder's own name comes first.
    let mut folders = BTreeSet::from([(false, String::new())]);
    while let Some((is_linked, folder)) = folders.pop_first() {
        if !seen.insert(root.join(&folder).canonicalize()?) {
            continue;
        }
        for entry in fs::read_dir(root.join(&folder))? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with('.') && name != CARD_SETTINGS {
                continue;
            }
            if entry.path().is_dir() {
                folders.insert((is_linked || entry.file_type()?.is_symlink(), format!("{folder}{name}/")));
            } else {
                files.push(format!("{folder}{name}"));
            }
        }
    }
    files.sort();
    Ok(files)
}
