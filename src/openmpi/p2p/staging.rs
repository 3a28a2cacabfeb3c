//! Host memory for packed copies. A few buffers are kept, as clearing new ones added a tenth to
//! the time of a scattered 1 MiB message over PSM.

use std::sync::{Mutex, PoisonError};

const MOST_BUFFERS: usize = 16;
const MOST_BYTES: usize = 16 << 20;

static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// A buffer of at least `len` bytes, and at most twice that, with anything in it.
pub fn take(len: usize) -> Vec<u8> {
    let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
    match spare
        .iter()
        .rposition(|it| (len..=2 * len).contains(&it.len()))
    {
        Some(place) => spare.remove(place),
        None => vec![0; len],
    }
}

/// The oldest make way for it.
pub fn give(buffer: Vec<u8>) {
    if (1..=MOST_BYTES).contains(&buffer.len()) {
        let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
        spare.push(buffer);
        while spare.len() > MOST_BUFFERS || spare.iter().map(Vec::len).sum::<usize>() > MOST_BYTES {
            spare.remove(0);
        }
    }
}
