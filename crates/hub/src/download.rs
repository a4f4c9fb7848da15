//! Fetching one file into the cache that `huggingface_hub` keeps: a blob named by its ETag, and a link to that.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::client::{Client, header};
use crate::redirects::{self, MAX_REDIRECTS};
use crate::{Error, Result};

/// One connection seldom fills a fast line, so a large file comes in pieces, this many at once.
pub(crate) const CONNECTIONS: usize = 8;
const PIECE_BYTES: u64 = 16 << 20;
const LOCK_INTERVAL: Duration = Duration::from_millis(200);

pub(crate) struct Download<'a> {
    pub client: &'a Client,
    pub url: String,
    /// The file's path in its repository, and the name that errors give it.
    pub file: &'a str,
    pub what: &'a str,
    /// The repository's folder in the cache.
    pub folder: &'a Path,
}

/// What the Hub says of a file.
struct Metadata {
    etag: String,
    size: u64,
    /// Where its bytes are. On the Hub's storage, such an address is valid for an hour.
    location: String,
    takes_ranges: bool,
}

impl Download<'_> {
    /// Leaves the file at `link`.
    pub fn run(&self, link: &Path, listed_size: Option<u64>) -> Result<()> {
        let metadata = self.metadata(listed_size)?;
        let blob = self.folder.join("blobs").join(&metadata.etag);
        // What Python leaves as `ETAG.incomplete` may have holes, since it can write the pieces in any order.
        let mut partial = blob.with_added_extension("tokenmill.incomplete");
        let lock = self.lock(&metadata, &partial)?;
        if lock.is_none() {
            partial = blob.with_added_extension(format!("{:016x}.incomplete", unique_number()));
        }
        if !blob.metadata().is_ok_and(|cached| cached.len() == metadata.size) {
            self.fill(&partial, metadata)?;
            fs::rename(&partial, &blob).map_err(Error::io(&blob))?;
        }
        self.link(&blob, link)
    }

    fn metadata(&self, listed_size: Option<u64>) -> Result<Metadata> {
        let unsound = |cause: &str| Error::Hub { what: self.what.into(), source: cause.into() };
        let mut location = self.url.clone();
        for _ in 0..MAX_REDIRECTS {
            let response = self.client.head(&location, self.what)?;
            let is_redirect = response.status().is_redirection();
            if is_redirect {
                location = redirects::target(&response, &location).map_err(unsound)?;
                // A renamed repository, or the Hub's own cache of small files.
                if self.client.is_on_hub(&location) && header(&response, "x-linked-size").is_none() {
                    continue;
                }
            }
            let own = |name| if is_redirect { None } else { header(&response, name) };
            let Some(etag) = header(&response, "x-linked-etag").or(header(&response, "etag")) else {
                if is_redirect {
                    continue;
                }
                return Err(unsound("the reply has no ETag, so it is not the Hub's"));
            };
            let etag = etag.trim_start_matches("W/").trim_matches('"');
            if etag.is_empty() || !etag.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
                return Err(unsound("the reply's ETag is not one of the Hub's"));
            }
            let size = header(&response, "x-linked-size").or(own("content-length")).and_then(|size| size.parse().ok());
            return Ok(Metadata {
                etag: etag.into(),
                size: listed_size.or(size).ok_or_else(|| unsound("the reply does not give its size"))?,
                location,
                takes_ranges: header(&response, "accept-ranges") == Some("bytes"),
            });
        }
        Err(unsound(redirects::ENDLESS))
    }

    /// Waits for as long as another process fetches the blob. `None` where the file system has no locks.
    fn lock(&self, metadata: &Metadata, partial: &Path) -> Result<Option<File>> {
        let cache = self.folder.parent().expect("the folder is in the cache");
        let locks = cache.join(".locks").join(self.folder.file_name().expect("the folder has a name"));
        let path = locks.join(format!("{}.lock", metadata.etag));
        let open = || File::options().create(true).append(true).open(&path);
        fs::create_dir_all(&locks).map_err(Error::io(&locks))?;
        loop {
            // It is opened anew each time, because Python removes a lock's file when it lets go.
            let file = open().map_err(Error::io(&path))?;
            match file.try_lock() {
                Ok(()) => return Ok(Some(file)),
                Err(TryLockError::Error(_)) => return Ok(None),
                Err(TryLockError::WouldBlock) => {
                    let done = partial.metadata().map_or(0, |partial| partial.len());
                    self.client.report(&format!("{}, in another process", self.file), done, metadata.size);
                    std::thread::sleep(LOCK_INTERVAL);
                }
            }
        }
    }

    /// The partial file only grows, so any later run can carry on from its length.
    fn fill(&self, partial: &Path, mut metadata: Metadata) -> Result<()> {
        let blobs = partial.parent().expect("a blob is in a folder");
        fs::create_dir_all(blobs).map_err(Error::io(blobs))?;
        let mut file = File::options().create(true).append(true).open(partial).map_err(Error::io(partial))?;
        let length = |file: &File| Ok(file.metadata().map_err(Error::io(partial))?.len());
        if length(&file)? > metadata.size {
            file.set_len(0).map_err(Error::io(partial))?;
        }
        loop {
            let start = length(&file)?;
            let mut done = start;
            let outcome = self.transfer(&metadata, start, &mut |bytes| {
                file.write_all(bytes).map_err(Error::io(partial))?;
                done += bytes.len() as u64;
                self.client.report(self.file, done, metadata.size);
                Ok(())
            });
            match outcome {
                // The address has expired.
                Err(Error::Denied(_)) if done > start => metadata = self.metadata(Some(metadata.size))?,
                outcome => return outcome.and_then(|()| file.sync_data().map_err(Error::io(partial))),
            }
        }
    }

    fn transfer(&self, metadata: &Metadata, start: u64, write: &mut impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let Metadata { size, location, .. } = metadata;
        if !metadata.takes_ranges || size - start <= 2 * PIECE_BYTES {
            return self.client.transfer(location, Some(*size), start..*size, self.what, write);
        }
        std::thread::scope(|scope| {
            let mut pieces = (start..*size).step_by(PIECE_BYTES as usize).map(|first| {
                scope.spawn(move || {
                    self.client.bytes(location, Some(*size), first..*size.min(&(first + PIECE_BYTES)), self.what)
                })
            });
            let mut running: std::collections::VecDeque<_> = pieces.by_ref().take(CONNECTIONS).collect();
            while let Some(oldest) = running.pop_front() {
                let bytes = oldest.join().expect("a transfer does not panic")?;
                running.extend(pieces.next());
                write(&bytes)?;
            }
            Ok(())
        })
    }

    /// A file system with no links gets a copy.
    fn link(&self, blob: &Path, link: &Path) -> Result<()> {
        let folder = link.parent().expect("a file is in its snapshot");
        let depth = folder.strip_prefix(self.folder).expect("a snapshot is in its folder").components().count();
        let target = PathBuf::from("../".repeat(depth)).join(blob.strip_prefix(self.folder).expect("so is a blob"));
        let draft = folder.join(format!(".{:016x}", unique_number()));
        let place = || {
            fs::create_dir_all(folder)?;
            tokenmill_os::symlink(&target, &draft).or_else(|_| fs::copy(blob, &draft).map(drop))?;
            fs::rename(&draft, link)
        };
        place().map_err(Error::io(link))
    }
}

/// A process id is not enough, since the machines of a cluster share one cache.
pub(crate) fn unique_number() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id())
}
