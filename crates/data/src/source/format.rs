//! Telling a file's format from its name.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    /// JSON Lines or one array. The content says which.
    Json,
    /// With the separator that the extension suggests.
    Csv {
        separator: u8,
    },
    Text,
    Parquet,
    Arrow,
}

pub(super) const EXTENSIONS: &str = ".jsonl, .json, .csv, .tsv, .txt (each also .gz or .zst), .parquet and .arrow";

impl Format {
    pub fn is_table(self) -> bool {
        matches!(self, Self::Parquet | Self::Arrow)
    }

    pub fn of(name: &str) -> Option<Self> {
        Self::with_extension(name).map(|(_, format)| format)
    }

    /// The extension that names the format, which may lie before that of a compression.
    pub fn with_extension(name: &str) -> Option<(String, Self)> {
        let name = name.to_lowercase();
        let plain = [".gz", ".gzip", ".zst", ".zstd"].iter().find_map(|suffix| name.strip_suffix(suffix));
        let (_, extension) = plain.unwrap_or(&name).rsplit_once('.')?;
        let format = match (extension, plain) {
            ("jsonl" | "json" | "ndjson", _) => Self::Json,
            ("csv", _) => Self::Csv { separator: b',' },
            ("tsv", _) => Self::Csv { separator: b'\t' },
            ("txt" | "text", _) => Self::Text,
            ("parquet" | "pq", None) => Self::Parquet,
            // As in the manual of pandas. The compression is within the file.
            ("parquet", _) if name.ends_with(".gzip") => Self::Parquet,
            ("arrow" | "feather", None) => Self::Arrow,
            _ => return None,
        };
        Some((extension.into(), format))
    }
}

/// Whether `datasets` would unpack the file, which is not done here.
pub(super) fn is_archive(path: &str) -> bool {
    let path = path.to_lowercase();
    [".zip", ".xz", ".bz2", ".lz4", ".tar", ".tar.gz", ".tgz"].iter().any(|extension| path.ends_with(extension))
}

/// Whether a file that was found in a folder, by its path there, holds rows and not notes about them.
pub(super) fn is_data_file(path: &str) -> bool {
    const NOT_DATA: [&str; 8] = [
        "config.json",
        "dataset_dict.json",
        "dataset_info.json",
        "dataset_infos.json",
        "state.json",
        "readme.txt",
        "license.txt",
        "requirements.txt",
    ];
    let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
    let is_ours = name.ends_with(".meta.json") || name.ends_with(".dropped.csv") || path.contains(".partial/");
    let is_hidden = path.split('/').any(|part| part.starts_with('.') && !matches!(part, "." | ".."));
    let is_in_special_folder = path.rsplit('/').skip(1).any(|folder| folder.starts_with("__"));
    Format::of(&name).is_some() && !NOT_DATA.contains(&name.as_str()) && !is_ours && !is_hidden && !is_in_special_folder
}
