//! The steps of a call that may have to wait. Each tries again until it can be done.

use std::cell::RefCell;
use std::ops::Deref;

use super::{awaited, in_each_form, until};
use crate::coll::buffers::Span;
use crate::coll::call::{self, Expected, Outcome};
use crate::coll::posts::{Draft, Post};
use crate::coll::task::Operation;
use crate::coll::writer::{Audience, Readers};

/// A call, as the algorithms of one form see it.
#[derive(Clone, Copy)]
pub struct Call<'a>(pub &'a call::Call<'a>);

impl<'a> Deref for Call<'a> {
    type Target = call::Call<'a>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        self.0
    }
}

macro_rules! until {
    ($call:ident => $attempt:expr) => {
        until(
            $call,
            #[inline(always)]
            move || $attempt,
        )
    };
}

impl<'a> Call<'a> {
    /// Room for `len` bytes, as a part of a whole of `total`.
    #[inline(always)]
    pub fn draft(self, readers: Readers, len: usize, total: usize) -> awaited!(Outcome<Draft<'a>>) {
        let call = self.0;
        until!(call => call.poll_draft(readers, len, total))
    }

    /// Posts a copy, as a part of the call's total.
    #[inline(always)]
    pub fn post(self, readers: Readers, bytes: Span) -> awaited!(Outcome) {
        let call = self.0;
        until!(call => call.poll_post(readers, bytes))
    }

    /// This round's post by the member of that index, whatever its length.
    #[inline(always)]
    pub fn read_any(self, writer: usize, audience: Audience) -> awaited!(Outcome<Post<'a>>) {
        let call = self.0;
        until!(call => call.poll_read(writer, audience))
    }

    /// The same, for a post that must have this length, and the call's total.
    #[inline(always)]
    pub fn read(
        self,
        writer: usize,
        audience: Audience,
        len: usize,
    ) -> awaited!(Outcome<Post<'a>>) {
        let call = self.0;
        until!(call => call.poll_exact(writer, audience, len))
    }

    /// Copies out a post that must be just as long.
    #[inline(always)]
    pub fn fetch(self, writer: usize, audience: Audience, into: Span) -> awaited!(Outcome) {
        let call = self.0;
        until!(call => call.poll_fetch(writer, audience, into))
    }

    /// Leaves `left op right` in `into`. That may be `right`, but lies apart from `left`.
    #[inline(always)]
    #[allow(clippy::unused_unit, reason = "it is a future in the other form")]
    pub fn combine(
        self,
        operation: &Operation,
        left: Span,
        right: Span,
        into: Span,
    ) -> awaited!(()) {
        let call = self.0;
        call.begin_combining(operation, left, right, into);
        until!(call => call.poll_combined())
    }

    /// Waits until the bytes of every send are ours again, but for the `latest` few.
    pub fn sent_but(self, latest: usize) -> awaited!(Outcome) {
        let call = self.0;
        until!(call => call.poll_sent(latest))
    }

    pub fn sent(self) -> awaited!(Outcome) {
        self.sent_but(0)
    }

    /// Gives the message's length, which may be any, and its flag.
    pub fn any_arrival(self, expected: Expected) -> awaited!(Outcome<(usize, bool)>) {
        let call = self.0;
        until!(call => call.poll_checked(expected))
    }

    /// The message must fill its room exactly.
    pub fn arrival(self, expected: Expected) -> awaited!(Outcome) {
        let call = self.0;
        until!(call => call.poll_filled(expected))
    }

    /// The same for every message that is expected.
    pub fn arrivals(self) -> awaited!(Outcome) {
        let call = self.0;
        until!(call => call.poll_all_filled())
    }

    pub fn receive(self, from: usize, room: Span) -> awaited!(Outcome) {
        self.arrival(self.expect(from, room))
    }

    /// Returns once no transfer can touch the call's memory again.
    #[in_each_form]
    #[inline(never)]
    pub async fn end(self, mut outcome: Outcome) -> Outcome {
        let call = self.0;
        if outcome.is_ok() {
            outcome = self.sent().await;
        }
        if outcome.is_ok() {
            outcome = until(call, || call.poll_diverted()).await;
        }
        if let Err(failure) = outcome {
            let left = RefCell::new(call.give_up(failure));
            until(call, || call.poll_abandoned(&mut left.borrow_mut())).await;
        }
        call.clear_away(outcome)
    }
}
