//! Keeps what the library tells its error handler, which says more than the codes that it returns.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

thread_local! {
    static LATEST: Cell<String> = const { Cell::new(String::new()) };
}

/// The endpoints whose adapter has failed, by address. No call returns this news, and it may come
/// on the library's own thread.
static FAILURES: Mutex<Vec<(usize, String)>> = Mutex::new(Vec::new());
static HAS_FAILURES: AtomicBool = AtomicBool::new(false);

pub fn note(text: String) {
    // A thread that is ending has nobody left to tell.
    let _ = LATEST.try_with(|latest| latest.set(one_line(&text)));
}

/// The latest complaint on this thread, or an empty one.
pub fn take() -> String {
    LATEST.try_with(Cell::take).unwrap_or_default()
}

pub fn note_adapter_failure(endpoint: usize, text: String) {
    let mut failures = FAILURES.lock().unwrap_or_else(PoisonError::into_inner);
    // A failed attempt to open names no endpoint, and returns its error.
    if endpoint != 0 && failures.iter().all(|failure| failure.0 != endpoint) {
        failures.push((endpoint, one_line(&text)));
        HAS_FAILURES.store(true, Ordering::Relaxed);
    }
}

#[inline(always)]
pub fn has_adapter_failures() -> bool {
    HAS_FAILURES.load(Ordering::Relaxed)
}

pub fn take_adapter_failure(endpoint: usize) -> Option<String> {
    let mut failures = FAILURES.lock().unwrap_or_else(PoisonError::into_inner);
    let place = failures.iter().position(|failure| failure.0 == endpoint)?;
    let (_, text) = failures.swap_remove(place);
    HAS_FAILURES.store(!failures.is_empty(), Ordering::Relaxed);
    Some(text)
}

fn one_line(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}
