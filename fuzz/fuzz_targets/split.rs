#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| tokenmill_fuzz::split::check(text));
