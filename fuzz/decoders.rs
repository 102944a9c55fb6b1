//! The fuzz target. `fuzz/run` builds and runs it.
#![no_main]

#[path = "../tests/cores/decoders.rs"]
mod decoders;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((target, bytes)) = bytes.split_first() {
        decoders::exercise(*target, bytes);
    }
});
