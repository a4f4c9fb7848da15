#![no_main]

libfuzzer_sys::fuzz_target!(|state: &[u8]| tokenmill_fuzz::state::check(state));
