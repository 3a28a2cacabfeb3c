//! Walking real stacks, and naming what is on them.

use std::hint::black_box;
use std::sync::mpsc;
use std::thread;

use tagmq::internals::stack::{Call, Sources, Threads, Tracer};

/// The lines of this file that the call came through, innermost first.
fn own_lines(call: &Call) -> Vec<u32> {
    let mut sources = Sources::default();
    let frames = call.callers.iter().flat_map(|site| {
        sources.frames(&Call {
            callers: vec![site.clone()],
            ..Call::default()
        })
    });
    let own = frames.filter(|frame| frame.file.ends_with("stacks.rs"));
    own.filter_map(|frame| frame.line).collect()
}

#[inline(never)]
fn wrapper() -> (Call, u32) {
    black_box((Tracer::capture(), line!()))
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "it needs debug information")]
fn a_wrappers_caller_is_seen() {
    let ((call, inner), outer) = (wrapper(), line!());
    assert_eq!(own_lines(&call)[..2], [inner, outer]);
}

#[test]
fn calls_from_one_place_share_a_number() {
    let mut tracer = Tracer::default();
    let mut ids = Vec::new();
    for _ in 0..black_box(3) {
        ids.push(tracer.here());
    }
    ids.push(tracer.here());
    assert_eq!(ids, [0, 0, 0, 1]);
}

/// The function's tables claim that its caller's frame is where the frame pointer says.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
extern "C" fn with_frame_pointer(_: u64, _: extern "C" fn() -> usize) -> usize {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "push rbp",
        "mov rbp, rdi",
        ".cfi_def_cfa rbp, 16",
        "call rsi",
        "pop rbp",
        "ret",
        ".cfi_endproc",
    )
}

#[test]
#[cfg(target_arch = "x86_64")]
fn wrong_tables_and_wild_return_addresses_end_the_walk() {
    extern "C" fn depth() -> usize {
        Tracer::capture().callers.len()
    }
    let sound = with_frame_pointer(0, depth);
    assert!((2..12).contains(&sound), "{sound}");
    let rubbish = [0xdead_dead_dead_dead_u64; 4];
    for pointer in [8, u64::MAX - 7, 1 << 46, rubbish.as_ptr().addr() as u64] {
        assert_eq!(with_frame_pointer(pointer, depth), sound, "{pointer:#x}");
    }
}

#[test]
fn a_sleeping_thread_of_the_programs_could_still_send() {
    let (wake, woken) = mpsc::channel::<()>();
    let sleeper = thread::spawn(move || woken.recv());
    // The first thread is always the program's, so it plays the one that waits.
    assert!(!Threads::default().is_alone(std::process::id()));
    drop(wake);
    assert!(sleeper.join().unwrap().is_err());
}
