//! Any file, with its transcripts and layouts, is refused or has every row accounted for.
#![no_main]

use tokenmill::{Command, Context};

libfuzzer_sys::fuzz_target!(|content: &[u8]| {
    let is_json = content.starts_with(b"{") || content.starts_with(b"[");
    let file = tempfile::NamedTempFile::with_suffix(if is_json { ".json" } else { ".csv" }).unwrap();
    std::fs::write(&file, content).unwrap();
    let command =
        Command::from_words(["convert", file.path().to_str().unwrap(), "--keep=all", "--skip-bad-rows"]).unwrap();
    match command.run(&Context { threads: Some(std::num::NonZeroUsize::MIN), ..Context::default() }) {
        Ok(finished) => {
            let written: usize = finished.batches.iter().map(|batch| batch.num_rows()).sum();
            assert_eq!(written + finished.dropped.len(), finished.summary.rows_read as usize);
        }
        Err(error) => assert!(!error.to_string().contains("do not fit their columns"), "{error}"),
    }
});
