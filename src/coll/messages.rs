//! The messages of a call, and its end, which waits for them.

use std::task::{Poll, ready};

use super::buffers::Span;
use super::call::{Awaited, Call, Expected, Outcome};
use super::mail::{self, Arrival, FLAG, LOW_BITS, Ticket};
use super::team::Failure;
use super::topology::mix;

impl Call<'_> {
    pub(super) fn tag(&self) -> u64 {
        mail::tag(self.turn.lane, self.kind, self.label.get())
    }

    /// What a message has room for of the total.
    fn check(&self) -> u64 {
        mix(self.total.get() as u64) & LOW_BITS
    }

    /// Two members must send and expect their messages in the same order.
    pub(super) fn send(&self, to: usize, bytes: Span) {
        self.send_flagged(to, bytes, false);
    }

    pub(super) fn send_flagged(&self, to: usize, bytes: Span, flag: bool) {
        let tag = self.tag() | self.check() | if flag { FLAG } else { 0 };
        let mut transfers = self.transfers();
        transfers.sends_begun += 1;
        self.process.count_message();
        if let Some(ticket) = self.mail.send(to, tag, bytes) {
            let number = transfers.sends_begun;
            transfers.sends.push_back((number, to, ticket));
        }
    }

    pub(super) fn poll_sent(&self, latest: usize) -> Poll<Outcome> {
        let mut transfers = self.transfers();
        while let Some(&(number, to, ticket)) = transfers.sends.front()
            && number + latest <= transfers.sends_begun
        {
            let Some(ended) = self.mail.test(ticket) else {
                return self.give_way(Awaited::Room(to));
            };
            transfers.sends.pop_front();
            ended?;
        }
        Poll::Ready(Ok(()))
    }

    pub(super) fn expect(&self, from: usize, room: Span) -> Expected {
        self.expect_tag(from, self.tag(), !(FLAG | LOW_BITS), room)
    }

    pub(super) fn expect_tag(&self, from: usize, tag: u64, mask: u64, room: Span) -> Expected {
        let expected = Expected {
            from,
            ticket: self.mail.receive(Some(from), tag, mask, room),
            room: room.len(),
        };
        self.transfers().receives.push(expected);
        expected
    }

    pub(super) fn poll_arrival(&self, expected: Expected) -> Poll<Outcome<Arrival>> {
        let Some(ended) = self.mail.test(expected.ticket) else {
            return self.give_way(Awaited::Data(expected.from));
        };
        (self.transfers().receives).retain(|it| it.ticket != expected.ticket);
        self.process.count_message();
        Poll::Ready(ended)
    }

    pub(super) fn poll_checked(&self, expected: Expected) -> Poll<Outcome<(usize, bool)>> {
        let Arrival { tag, len } = ready!(self.poll_arrival(expected))?;
        Poll::Ready(match (u64::from(tag) ^ self.check()) & LOW_BITS {
            0 => Ok((len, u64::from(tag) & FLAG != 0)),
            _ => Err(Failure::Length),
        })
    }

    pub(super) fn poll_filled(&self, expected: Expected) -> Poll<Outcome> {
        Poll::Ready(
            match ready!(self.poll_checked(expected))?.0 == expected.room {
                true => Ok(()),
                false => Err(Failure::Length),
            },
        )
    }

    pub(super) fn poll_all_filled(&self) -> Poll<Outcome> {
        while let Some(expected) = { self.transfers().receives.first().copied() } {
            ready!(self.poll_filled(expected))?;
        }
        Poll::Ready(Ok(()))
    }

    /// Waits for the sends of the posts that found no room.
    pub(super) fn poll_diverted(&self) -> Poll<Outcome> {
        let mut transfers = self.transfers();
        while let Some(&(to, ticket)) = transfers.diverted.last() {
            let Some(ended) = self.mail.test(ticket) else {
                return self.give_way(Awaited::Room(to));
            };
            transfers.diverted.pop();
            ended?;
        }
        let mut pool = self.process.pool.borrow_mut();
        (transfers.diverted_scratch.drain(..)).for_each(|scratch| pool.give(scratch));
        Poll::Ready(Ok(()))
    }

    /// Waits for the transfers that `give_up` has returned.
    pub(super) fn poll_abandoned(&self, left: &mut Vec<(usize, Ticket)>) -> Poll<()> {
        left.retain(|&(_, ticket)| self.mail.test(ticket).is_none());
        let Some(&(rank, _)) = left.first() else {
            return Poll::Ready(());
        };
        self.awaited.set(Awaited::Room(rank));
        Poll::Pending
    }

    /// Call once no transfer is left. Returns the call's last word.
    pub(super) fn clear_away(&self, outcome: Outcome) -> Outcome {
        let mut pool = self.process.pool.borrow_mut();
        (self.transfers().scratch.drain(..)).for_each(|scratch| pool.give(scratch));
        match self.is_truncated.get() {
            true => outcome.and(Err(Failure::Truncated)),
            false => outcome,
        }
    }

    /// Cancels our transfers, tells the others if nobody has told us, and returns what is still
    /// under way.
    #[cold]
    pub(super) fn give_up(&self, failure: Failure) -> Vec<(usize, Ticket)> {
        let transfers = &mut *self.transfers();
        let mut left = std::mem::take(&mut transfers.diverted);
        left.extend(transfers.sends.drain(..).map(|(_, to, it)| (to, it)));
        left.extend(transfers.receives.drain(..).map(|it| (it.from, it.ticket)));
        left.iter().for_each(|&(_, it)| self.mail.cancel(it));
        self.watched.set(None);
        self.team.fail(failure);
        let (tag, topology) = (mail::notice_tag(self.team.id), self.topology());
        let is_known = self.mail.probe(None, tag, !LOW_BITS).is_some();
        if !self.team.has_told.replace(true) && !is_known {
            for rank in (0..topology.size).filter(|&rank| rank != topology.rank) {
                let ticket = self.mail.send(rank, tag | failure as u64, Span::EMPTY);
                left.extend(ticket.map(|ticket| (rank, ticket)));
            }
        }
        left
    }
}
