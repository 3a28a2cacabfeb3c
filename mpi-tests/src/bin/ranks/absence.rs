//! Ways for a rank to be away, or in another's way, chosen at random.

use std::mem::zeroed;
use std::process::Command;
use std::time::{Duration, Instant};

use fastrand::Rng;

/// Usually returns at once. The times straddle those after which peers ring and sleep.
pub fn now_and_then(random: &mut Rng) {
    let time = Duration::from_micros(1 << random.u32(3..15));
    match random.u32(..1200) {
        0..4 => std::thread::sleep(time),
        4..8 => compute_for(time),
        8 => stop_for(time),
        9 => move_to(0..1),
        10 => move_to(0..libc::CPU_SETSIZE as usize),
        _ => {}
    }
}

fn compute_for(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {}
}

/// Stops every thread. Another process ends the stop, and keeps at it, as it may act too early.
/// A timer would not do: Linux parks one whose signal went unheeded.
fn stop_for(time: Duration) {
    let script = r#"while sleep "$0" && kill -CONT "$PPID"; do :; done"#;
    let mut waker = Command::new("sh");
    waker.args(["-c", script, &time.as_secs_f64().to_string()]);
    let mut waker = waker.spawn().unwrap();
    // SAFETY: it takes no pointer.
    unsafe { libc::raise(libc::SIGSTOP) };
    waker.kill().unwrap();
    waker.wait().unwrap();
}

/// Where the processors named are not allowed, the thread stays as it is.
fn move_to(processors: std::ops::Range<usize>) {
    // SAFETY: all zeroes are an empty set, and each number lies within it.
    unsafe {
        let mut set = zeroed();
        processors.for_each(|processor| libc::CPU_SET(processor, &mut set));
        libc::sched_setaffinity(0, size_of_val(&set), &set);
    }
}
