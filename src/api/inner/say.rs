//! Lines on standard error.

use std::io::Write;

/// For what a user must see even without a `tracing` subscriber. It is one write, so that
/// processes do not interleave.
pub fn say(text: &str) {
    let process = std::process::id();
    let line = |line| format!("tagmq: process {process}: {line}\n");
    let _ = std::io::stderr().write_all(text.lines().map(line).collect::<String>().as_bytes());
}
