//! Whatever lies in a checkpoint, even under a hash that fits it, the job ends with no panic and no wrong rows.

use std::fs;
use std::sync::LazyLock;

use crate::jobs::Jobs;

static JOBS: LazyLock<Jobs<1>> =
    LazyLock::new(|| Jobs::new(["convert rows --overwrite --out=out.jsonl"], Some(r#"{"text":"a"}"#)));

pub fn check(state: &[u8]) {
    let jobs = &*JOBS;
    let hash = format!("{:016x}\n", xxhash_rust::xxh3::xxh3_64(state));
    _ = (fs::remove_dir_all("out.jsonl.partial"), fs::remove_file("out.jsonl"));
    fs::create_dir("out.jsonl.partial").unwrap();
    fs::write("out.jsonl.partial/lock", "").unwrap();
    fs::write("out.jsonl.partial/checkpoint", [hash.as_bytes(), state].concat()).unwrap();
    if jobs.run(0).is_ok() {
        assert_eq!(fs::read_to_string("out.jsonl").unwrap(), "{\"row\":0,\"text\":\"a\"}\n");
    }
}
