//! Any file, with its transcripts and layouts, is refused or has every row accounted for.

use std::sync::LazyLock;

use crate::jobs::Jobs;

static JOBS: LazyLock<Jobs<2>> = LazyLock::new(|| {
    Jobs::new(["convert a.csv --keep=all --skip-bad-rows", "convert a.json --keep=all --skip-bad-rows"], None)
});

pub fn check(content: &[u8]) {
    let jobs = &*JOBS;
    let kind = usize::from(content.starts_with(b"{") || content.starts_with(b"["));
    std::fs::write(["a.csv", "a.json"][kind], content).unwrap();
    match jobs.run(kind) {
        Ok(finished) => {
            let written: usize = finished.batches.iter().map(|batch| batch.num_rows()).sum();
            assert_eq!(written + finished.dropped.len(), finished.summary.rows_read as usize);
        }
        Err(error) => assert!(!error.to_string().contains("do not fit their columns"), "{error}"),
    }
}
