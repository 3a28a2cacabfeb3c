//! Decides whether any other thread of this process could still call MPI.
//!
//! The kernel tells where a sleeping thread stands, and its stack tells whose it is. Whatever
//! cannot be told counts as a thread that could.

use std::{fs, iter};

use super::call::is_library;
use super::memory::Memory;
use super::unwind::{Registers, Rule};

const OURS: [&str; 4] = [
    "tagmq-helper",
    "tagmq-events",
    "tagmq-fetcher",
    "tagmq-report",
];
/// Threads that begin in files with such names never run the program's code.
const SERVICES: [&str; 15] = [
    "libopen-",
    "libpmix",
    "mca_",
    "libmca_",
    "libfabric",
    "libucs",
    "libpsm2",
    "libpsm_",
    "libinfinipath",
    "libopenblas",
    "libscipy_openblas",
    "libblis",
    "libblas.",
    "liblapack.",
    "libjemalloc",
];
/// OpenMP's threads run the program's code, but only when another thread hands it to them.
const POOLS: [&str; 3] = ["libgomp", "libomp", "libiomp"];
const SYSTEM: [&str; 4] = ["libc.so", "libc-2.", "libpthread.", "libpthread-"];

const DEEPEST: usize = 32;
/// The words of a frame that are searched for its frame pointer.
const LARGEST_FRAME: u64 = 128;

/// `Threads` remembers a thread of the program's, so that no stack is walked while that one lives.
#[derive(Default)]
pub struct Threads {
    witness: Option<u32>,
}

enum Kind {
    Service,
    IdleInPool,
    Program,
    /// It is running, or its stack cannot be walked.
    Unknown,
}

impl Threads {
    /// What can be told of `is_alone` without walking any stack.
    pub fn may_be_alone(&self, waiter: u32) -> bool {
        let others = self.unknown_threads(waiter);
        others.is_some_and(|others| others.into_iter().all(|id| standing(id).is_some()))
    }

    /// Whether every thread but `waiter` is tagmq's, a library's own, or asleep in an idle pool.
    pub fn is_alone(&mut self, waiter: u32) -> bool {
        let Some(others) = self.unknown_threads(waiter) else {
            return false;
        };
        let (mut memory, mut idle) = (None, Vec::new());
        for &id in &others {
            let switches = switches(id);
            match standing(id).map(|at| kind(memory.get_or_insert_with(Memory::open), at)) {
                Some(Kind::Service) => {}
                Some(Kind::IdleInPool) => idle.push((id, switches)),
                Some(Kind::Program) => {
                    self.witness = Some(id);
                    return false;
                }
                Some(Kind::Unknown) | None => return false,
            }
        }
        // One thread may have woken or started another that had been seen already.
        let has_slept = |(id, before): &(u32, Option<String>)| {
            standing(*id).is_some() && before.is_some() && switches(*id) == *before
        };
        idle.iter().all(has_slept) && other_threads(waiter) == Some(others)
    }

    /// The other threads, unless one is known to be the program's.
    fn unknown_threads(&self, waiter: u32) -> Option<Vec<u32>> {
        let is_programs = |&id: &u32| id == std::process::id() || Some(id) == self.witness;
        other_threads(waiter).filter(|others| !others.iter().any(is_programs))
    }
}

/// All but the waiter and tagmq's own.
fn other_threads(waiter: u32) -> Option<Vec<u32>> {
    let mut others = Vec::new();
    for entry in fs::read_dir("/proc/self/task").ok()? {
        let id: u32 = entry.ok()?.file_name().to_str()?.parse().ok()?;
        let is_ours = |name: String| OURS.contains(&name.trim_end());
        if id != waiter && !read(id, "comm").is_some_and(is_ours) {
            others.push(id);
        }
    }
    Some(others)
}

fn read(thread: u32, file: &str) -> Option<String> {
    let bytes = fs::read(format!("/proc/self/task/{thread}/{file}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The kernel's counts of the times that the thread has left its core.
fn switches(thread: u32) -> Option<String> {
    let status = read(thread, "status")?;
    let counts = status.lines().filter(|line| line.contains("ctxt_switches"));
    Some(counts.collect())
}

/// `None` unless the thread is asleep in a system call.
fn standing(thread: u32) -> Option<Registers> {
    let call = read(thread, "syscall").filter(|call| !call.starts_with('-'))?;
    let number = |field: &str| u64::from_str_radix(field.strip_prefix("0x")?, 16).ok();
    let mut fields = call.split_whitespace().rev().map(number);
    let (pc, sp) = (fields.next()??, fields.next()??);
    Some(Registers::returning_to(pc, sp, None))
}

fn kind(memory: &Memory, mut frame: Registers) -> Kind {
    let (mut files, mut is_exact) = (Vec::new(), true);
    for _ in 0..DEEPEST {
        let Some(code) = memory.code_at(frame.pc) else {
            break;
        };
        files.extend(Some(code.name.as_str()).filter(|file| !is_library(file, &SYSTEM)));
        let rule = Rule::find(memory, frame.pc);
        if rule.is_some_and(|rule| rule.is_outermost()) {
            let is_pool = |file: &&str| is_library(file, &POOLS);
            return match files.last() {
                Some(first) if is_library(first, &SERVICES) => Kind::Service,
                Some(_) if is_exact && files.iter().all(is_pool) => Kind::IdleInPool,
                Some(first) if is_pool(first) => Kind::Unknown,
                _ => Kind::Program,
            };
        }
        let caller = rule.and_then(|rule| rule.caller(frame, |at| memory.word(at)));
        is_exact &= caller.is_some();
        match caller.or_else(|| guess_caller(memory, frame)) {
            Some(caller) => frame = caller,
            None => break,
        }
    }
    Kind::Unknown
}

/// The innermost frame may need a frame pointer, which the kernel does not tell. The nearest return
/// address that leads on may be left from an earlier call, and so skip frames, but it can lead only
/// to this thread's own beginning. A caller with no frame pointer of its own must be seen to do so.
fn guess_caller(memory: &Memory, frame: Registers) -> Option<Registers> {
    let places = (0..LARGEST_FRAME).filter(|_| frame.fp.is_none());
    places.map(|at| frame.sp + 8 * at).find_map(|at| {
        let fp = memory.word(at)?;
        let caller = Registers::returning_to(memory.word(at + 8)?, at + 16, Some(fp));
        memory.code_at(caller.pc)?;
        let is_chained = fp > at && fp - at < 1 << 16;
        (is_chained || leads_to_beginning(memory, caller)).then_some(caller)
    })
}

fn leads_to_beginning(memory: &Memory, first: Registers) -> bool {
    let with_rule = |frame: Registers| Some((frame, Rule::find(memory, frame.pc)?));
    let frames = iter::successors(with_rule(first), |(frame, rule)| {
        with_rule(rule.caller(*frame, |at| memory.word(at))?)
    });
    frames
        .take(DEEPEST)
        .skip(1)
        .any(|(_, rule)| rule.is_outermost())
}
