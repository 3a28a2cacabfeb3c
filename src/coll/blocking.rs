//! The algorithms as plain functions, in which each wait is a call of the owner.
//!
//! A future keeps its variables in memory, which costs a short call half as many instructions again.

#[allow(clippy::duplicate_mod, reason = "the macros below make it other code")]
#[path = "algorithms/mod.rs"]
mod algorithms;

use std::task::Poll;

use bisync2::synchronous::bisync as in_each_form;

pub use self::algorithms::run;
use super::call::Call;

/// What a wait for a value gives.
macro_rules! awaited {
    ($value:ty) => {
        $value
    };
}
use awaited;

#[inline(always)]
fn until<T>(call: &Call<'_>, attempt: impl Fn() -> Poll<T>) -> T {
    match attempt() {
        Poll::Ready(value) => value,
        Poll::Pending => keep_trying(call, attempt),
    }
}

#[cold]
#[inline(never)]
fn keep_trying<T>(call: &Call<'_>, attempt: impl Fn() -> Poll<T>) -> T {
    let mut state = Poll::Pending;
    let owner = call.owner.expect("a blocking call has an owner");
    owner.wait(call, &mut || {
        state = attempt();
        state.is_ready()
    });
    match state {
        Poll::Ready(value) => value,
        Poll::Pending => unreachable!("the owner waits until an attempt succeeds"),
    }
}
