//! Whatever lies in a checkpoint, even under a hash that fits it, the job ends with no panic and no wrong rows.
#![no_main]

use tokenmill::{Command, Context, Memory};

libfuzzer_sys::fuzz_target!(|state: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    let (out, work) = (folder.path().join("out.jsonl"), folder.path().join("out.jsonl.partial"));
    let hash = format!("{:016x}\n", xxhash_rust::xxh3::xxh3_64(state));
    std::fs::create_dir(&work).unwrap();
    std::fs::write(work.join("lock"), "").unwrap();
    std::fs::write(work.join("checkpoint"), [hash.as_bytes(), state].concat()).unwrap();
    let rows = Some(Memory::JsonLines(b"{\"text\":\"a\"}"[..].into()));
    let context = Context { rows, threads: Some(std::num::NonZeroUsize::MIN), ..Context::default() };
    if Command::from_words(["convert", "rows", "--overwrite", "--out", out.to_str().unwrap()])
        .unwrap()
        .run(&context)
        .is_ok()
    {
        assert_eq!(std::fs::read_to_string(out).unwrap(), "{\"row\":0,\"text\":\"a\"}\n");
    }
});
