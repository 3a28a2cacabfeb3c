//! Ways for a rank to be away, or in another's way, chosen at random.

use std::mem::zeroed;
use std::ptr::null_mut;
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

/// Stops every thread. The timer repeats, as it may first fire before the stop.
fn stop_for(time: Duration) {
    // SAFETY: all zeroes are valid for these structures, which outlive the calls.
    unsafe {
        let (mut event, mut period): (libc::sigevent, libc::timespec) = (zeroed(), zeroed());
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGCONT);
        period.tv_nsec = time.as_nanos().max(100_000) as i64;
        let mut timer = null_mut();
        assert_eq!(
            libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer),
            0
        );
        let when = libc::itimerspec {
            it_interval: period,
            it_value: period,
        };
        assert_eq!(libc::timer_settime(timer, 0, &when, null_mut()), 0);
        libc::raise(libc::SIGSTOP);
        libc::timer_delete(timer);
    }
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
