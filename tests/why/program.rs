//! Random programs, which are correct until a bug is put in.

use fastrand::Rng;
use tagmq::internals::why::{Rank, Until};

/// In milliseconds.
pub type Time = u64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request {
    Send {
        to: Rank,
        tag: i32,
        is_held: bool,
    },
    Receive {
        from: Option<Rank>,
        tag: Option<i32>,
    },
}

#[derive(Clone, Debug)]
pub enum Step {
    Compute(Time),
    /// Requests that `Until::Any` leaves behind stay posted.
    Wait(Until, Vec<Request>),
    /// Tests a collective's receive that nothing will match, and gives up after a while.
    Poll(Rank, Time),
    /// As `MPI_Comm_dup` does: it waits for a collective's message in Open MPI's own loop, which
    /// only its stack tells from a test.
    Spin(Rank, i32),
    /// As a nonblocking collective does: once this has come, progress sends it on.
    Relay {
        from: Rank,
        to: Rank,
        tag: i32,
    },
    /// As in a collective in shared memory, of which no link's counts know.
    Post(i32),
    AwaitPost(Rank, i32),
    /// Another thread sends after a while and ends, even if the first is in `MPI_Finalize`.
    Thread {
        to: Rank,
        tag: i32,
        after: Time,
    },
}

pub fn send(to: Rank, tag: i32) -> Step {
    let is_held = false;
    Step::Wait(Until::All, vec![Request::Send { to, tag, is_held }])
}

pub fn receive(from: Rank, tag: i32) -> Step {
    let (from, tag) = (Some(from), Some(tag));
    Step::Wait(Until::All, vec![Request::Receive { from, tag }])
}

/// Every rank takes its part in one list of exchanges, so the programs fit together.
pub fn correct(rng: &mut Rng, size: Rank, has_threads: bool) -> Vec<Vec<Step>> {
    let mut programs = vec![Vec::new(); size as usize];
    for tag in 0..rng.i32(2..12) {
        let (from, to, third) = (rng.u32(..size), rng.u32(..size), rng.u32(..size));
        let mut add = |rank: Rank, step| programs[rank as usize].push(step);
        let wanted = Request::Receive {
            from: rng.bool().then_some(from),
            tag: Some(tag),
        };
        let is_held = rng.bool();
        let sent = Request::Send { to, tag, is_held };
        let never = Request::Receive {
            from: Some(third),
            tag: Some(1000),
        };
        match rng.u8(..15) {
            0 | 1 => add(from, Step::Compute(rng.u64(..9000))),
            2 => add(from, Step::Poll(to, rng.u64(..9000))),
            _ if from == to => add(to, Step::Wait(Until::All, vec![wanted, sent])),
            3 if third != from && third != to => {
                add(
                    third,
                    Step::Relay {
                        from,
                        to,
                        tag: -1 - tag,
                    },
                );
                add(from, send(third, -1 - tag));
                add(to, receive(third, -1 - tag));
                add(to, send(third, tag));
                add(third, receive(to, tag));
            }
            4 if has_threads => {
                let after = rng.u64(..9000);
                add(from, Step::Thread { to, tag, after });
                add(to, receive(from, tag));
                add(to, send(from, tag));
                add(from, receive(to, tag));
            }
            13 => {
                add(from, send(to, -1 - tag));
                add(to, Step::Spin(from, -1 - tag));
            }
            14 if has_threads => {
                let after = rng.u64(..9000);
                add(from, Step::Thread { to, tag, after });
                add(to, receive(from, tag));
            }
            6..9 => {
                add(from, Step::Compute(rng.u64(..3000)));
                add(from, Step::Post(tag));
                add(to, Step::AwaitPost(from, tag));
                add(to, Step::Post(!tag));
                add(from, Step::AwaitPost(to, !tag));
            }
            5 => {
                add(from, Step::Wait(Until::All, vec![sent]));
                add(to, Step::Wait(Until::Any, vec![never, wanted]));
            }
            _ => {
                add(from, Step::Wait(Until::All, vec![sent]));
                add(to, Step::Wait(Until::All, vec![wanted]));
            }
        }
    }
    programs
}

/// Drops, moves or garbles a step. The program may well still end.
pub fn add_bug(rng: &mut Rng, programs: &mut [Vec<Step>]) {
    let size = programs.len() as Rank;
    let program = &mut programs[rng.usize(..size as usize)];
    if program.is_empty() {
        return program.push(receive(rng.u32(..size), 0));
    }
    let (at, other) = (rng.usize(..program.len()), rng.usize(..program.len()));
    match (rng.u8(..4), &mut program[at]) {
        (0, _) => program.swap(at, other),
        (1 | 2, Step::Wait(_, requests)) => match &mut requests[0] {
            Request::Send { to, .. } => *to = rng.u32(..size),
            Request::Receive { tag, .. } => *tag = rng.bool().then_some(99),
        },
        _ => _ = program.remove(at),
    }
}
