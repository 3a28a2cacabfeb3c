//! Record headers and network frames, into an engine with requests under way.
#![no_main]

#[path = "../../tests/simulator/hostile.rs"]
mod hostile;

libfuzzer_sys::fuzz_target!(|script: &[u8]| hostile::play(script));
