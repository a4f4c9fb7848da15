#![no_main]

libfuzzer_sys::fuzz_target!(|content: &[u8]| tokenmill_fuzz::rows::check(content));
