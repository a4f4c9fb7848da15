#![no_main]

libfuzzer_sys::fuzz_target!(|source: &str| tokenmill_fuzz::template::check(source));
