//! What the entries tell whoever watches the program's calls.

use std::ffi::c_int;

use super::request::{Request, Send};
use crate::engine::PeerId;
use crate::openmpi::objects::any_request::AnyRequest;
use crate::openmpi::objects::buffer::Data;
use crate::openmpi::plugin::Plugin;

/// A form says how long an operation's request lasts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Blocking,
    Nonblocking,
    Persistent,
}

/// An observer lives for one call. Every entry is generic over it, so a job that is watched runs
/// the same code as one that is not, and `Unobserved` costs nothing.
pub trait Observer: Sized {
    /// Whether it needs even the calls that `shortcut=0` leaves to pml/cm.
    const SEES_ALL: bool = true;

    /// A call about one message begins.
    fn of_message(tag: c_int) -> Self;

    /// A call that starts, tests or waits for these requests begins.
    fn of_requests(requests: &[AnyRequest]) -> Self;

    /// The send that is about to be described is a ready one.
    #[inline(always)]
    fn readying(&mut self) {}

    /// A send has been described, and may be given a stricter kind.
    #[inline(always)]
    fn describing(&mut self, _send: &mut Send) {}

    /// A send is about to start.
    #[inline(always)]
    fn sending(&mut self, _send: Send) {}

    /// Whether a nonblocking send needs a request of its own, even if it ends at once.
    #[inline(always)]
    fn keeps_request(&self) -> bool {
        false
    }

    /// The send has been given such a request, or a persistent one.
    #[inline(always)]
    fn made_send(&mut self, _request: &'static Request, _form: Form) {}

    /// A receive has its request, which has yet to start.
    #[inline(always)]
    fn made_receive(&mut self, _: &mut Plugin, _: &'static Request, _: Data, _: Form) {}

    /// The send is offered to the engine next, in this hold of the lock. It may be offered twice.
    #[inline(always)]
    fn departing(&mut self, _plugin: &mut Plugin) {}

    /// A request is about to be freed, by the program or by a wait.
    #[inline(always)]
    fn freeing(_request: &'static Request) {}

    /// A persistent request is about to start.
    #[inline(always)]
    fn starting(&mut self, _request: &'static Request) {}

    /// A blocking probe has found a message of this peer's.
    #[inline(always)]
    fn found(&mut self, _peer: Option<PeerId>) {}

    /// A blocking call has found this request complete. The lock may be held.
    #[inline(always)]
    fn saw_end(&mut self, _request: AnyRequest) {}
}

/// This observer does nothing.
pub struct Unobserved;

impl Observer for Unobserved {
    const SEES_ALL: bool = false;

    #[inline(always)]
    fn of_message(_: c_int) -> Self {
        Self
    }

    #[inline(always)]
    fn of_requests(_: &[AnyRequest]) -> Self {
        Self
    }
}
