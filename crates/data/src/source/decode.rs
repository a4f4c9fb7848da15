//! From a file's bytes to UTF-8: decompressed, and with its byte-order mark obeyed.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::sync::Arc;

use encoding_rs_io::DecodeReaderBytesBuilder;
use tokenmill_hub::refuse_lfs_pointer;

use super::Reading;
use crate::{Error, Place, Result};

const BUFFER: usize = 1 << 18;
/// The format's largest window, which dumps made with `zstd --long=31` have.
const ZSTD_WINDOW_LOG: u32 = 31;

/// A buffered text, and the line that its reader has got to.
pub(super) struct Text {
    bytes: Box<dyn BufRead + Send>,
    compression: Option<&'static str>,
    pub reading: Reading,
    pub line: u64,
}

impl Text {
    pub fn open(path: &Path, reading: Reading) -> Result<Self> {
        let file = File::open(path).map_err(Error::io(path))?;
        let length = file.metadata().map_err(Error::io(path))?.len();
        let mut raw = BufReader::new(Metered { file, done: 0, length, reading: reading.clone() });
        let head = raw.fill_buf().map_err(Error::io(path))?;
        refuse_lfs_pointer(Path::new(&*reading.file), head)?;
        let (plain, compression): (Box<dyn Read + Send>, _) = match head {
            [0x1f, 0x8b, ..] => (Box::new(flate2::bufread::MultiGzDecoder::new(raw)), Some("gzip")),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                let mut decoder = zstd::Decoder::with_buffer(raw).map_err(Error::io(path))?;
                decoder.window_log_max(ZSTD_WINDOW_LOG).map_err(Error::io(path))?;
                (Box::new(decoder), Some("zstd"))
            }
            _ => (Box::new(raw), None),
        };
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain);
        let mut text =
            Self { bytes: Box::new(BufReader::with_capacity(BUFFER, decoded)), compression, reading, line: 1 };
        if text.peek()?.iter().take(4).any(|&byte| byte == 0) {
            return Err(text.fault(
                "it opens with NUL bytes, so it is binary, or UTF-16 or -32 with no byte-order mark. Save it as UTF-8",
            ));
        }
        Ok(text)
    }

    pub fn in_memory(bytes: Arc<[u8]>, reading: Reading) -> Self {
        Self { bytes: Box::new(Cursor::new(bytes)), compression: None, reading, line: 1 }
    }

    /// Some of what comes next. It is empty only at the end.
    pub fn peek(&mut self) -> Result<&[u8]> {
        let reading = &self.reading;
        let line = self.line;
        let compression = self.compression;
        self.bytes.fill_buf().map_err(|error| {
            let cause = match compression {
                Some(kind) if error.kind() == io::ErrorKind::UnexpectedEof => format!("the {kind} file is truncated"),
                Some(kind) => format!("the {kind} file is damaged: {error}"),
                None => error.to_string(),
            };
            Error::input(reading.place("line", line), cause)
        })
    }

    pub fn consume(&mut self, bytes: usize) {
        self.bytes.consume(bytes);
    }

    /// Takes up to `bytes` from the front, to be handed back by [`Text::unread`].
    pub fn read_ahead(&mut self, bytes: usize) -> Result<Vec<u8>> {
        let mut head = Vec::new();
        while head.len() < bytes && !self.peek()?.is_empty() {
            let before = head.len();
            head.extend(self.peek()?.iter().take(bytes - before));
            self.consume(head.len() - before);
        }
        Ok(head)
    }

    pub fn unread(self, head: Vec<u8>) -> Self {
        Self { bytes: Box::new(Cursor::new(head).chain(self.bytes)), ..self }
    }

    pub fn place(&self) -> Place {
        self.reading.place("line", self.line)
    }

    pub fn fault(&self, cause: impl ToString) -> Error {
        Error::input(self.place(), cause)
    }
}

struct Metered {
    file: File,
    done: u64,
    length: u64,
    reading: Reading,
}

impl Read for Metered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        if count == 0 && !buffer.is_empty() && self.done < self.length {
            return Err(io::Error::other("it was cut short while it was being read"));
        }
        self.done += count as u64;
        self.reading.report(self.done, self.length);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use crate::{InputOptions, Source, Unread};

    #[test]
    fn a_file_that_shrinks_while_it_is_read_does_not_just_end() {
        let file = tempfile::NamedTempFile::with_suffix(".txt").unwrap();
        std::fs::write(&file, "a line\n".repeat(200_000)).unwrap();
        let options = InputOptions::new([file.path().to_string_lossy()]);
        let source = Source::open(&options, None, &Default::default()).unwrap();
        let mut rows = source.rows(0, Unread::NONE);
        assert!(rows.next().unwrap().is_ok());
        file.as_file().set_len(700_000).unwrap();
        assert!(rows.find_map(Result::err).unwrap().to_string().contains("cut short"));
    }
}
