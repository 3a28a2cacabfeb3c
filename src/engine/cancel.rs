//! Withdrawing requests. A handle may be stale, so the caller says which request it means.

use super::arrival::{Body, Carrier, SendId};
use super::peer::Life;
use super::record::{FETCH, Malformed};
use super::send::Stage;
use super::{Client, Engine, Envelope, Outcome, PeerId, Record};
use crate::matching::{Handle, Pattern};

impl<C: Client> Engine<C> {
    /// Does nothing once the receive has matched.
    pub fn cancel_receive(&mut self, handle: Handle, is_meant: impl FnOnce(&C::Receive) -> bool) {
        if self.posted.get(handle).is_some_and(is_meant) {
            self.end_receive(handle, Outcome::Cancelled);
        }
    }

    /// Ends the unmatched receives that `is_meant` picks, oldest first.
    pub fn end_receives(
        &mut self,
        outcome: Outcome,
        mut is_meant: impl FnMut(Pattern, &C::Receive) -> bool,
    ) {
        let entries = self.posted.entries().into_iter();
        let meant = entries.filter(|&(_, pattern, request)| is_meant(pattern, request));
        for handle in meant.map(|(handle, ..)| handle).collect::<Vec<_>>() {
            self.end_receive(handle, outcome);
        }
    }

    /// Ends one unmatched receive. The handle must be fresh.
    pub fn end_receive(&mut self, handle: Handle, outcome: Outcome) {
        if let Some(request) = self.posted.remove(handle) {
            self.client.received(request, Envelope::default(), outcome);
        }
    }

    /// A send that has matched is still delivered. Call `flush` next.
    pub fn cancel_send(&mut self, Handle(id): Handle, is_meant: impl FnOnce(&C::Send) -> bool) {
        let Some(send) = self.sends.get_mut(id as usize) else {
            return;
        };
        if send.is_cancelling || !send.request.as_ref().is_some_and(is_meant) {
            return;
        }
        let (to, number) = (send.peer, send.number);
        // A closing peer may leave before it reads a cancel, but declines what it has not matched.
        let can_ask = self.peers[to.index()].life == Life::Open;
        match send.stage {
            Stage::Queued => {
                if let Some(request) = send.request.take() {
                    self.client.sent(request, Outcome::Cancelled);
                    self.ready_peer(to);
                }
            }
            Stage::Leaving { .. } | Stage::Streaming { receive: FETCH, .. } | Stage::Settling => {
                send.is_cancelling = can_ask
            }
            Stage::AwaitingMatch { .. } => {
                send.is_cancelling = true;
                if can_ask {
                    self.notify(to, Record::Cancel { send: id, number });
                }
            }
            Stage::Local(handle) => {
                // A matched probe may have taken it, and the handle passed to another message.
                let is_unmatched = self.unexpected.get(handle).is_some_and(|(_, arrival)| {
                    arrival.peer == PeerId::SELF && arrival.send == SendId::new(id)
                });
                if is_unmatched {
                    self.take_unexpected(handle);
                    self.finish_send(id, Outcome::Cancelled);
                }
            }
            _ => {}
        }
    }

    /// Asks the receiver to withdraw a message that was cancelled while it was leaving.
    #[cold]
    pub(super) fn send_cancel(&mut self, id: u32) {
        let send = &mut self.sends[id as usize];
        send.stage = Stage::AwaitingCancelAck;
        let (to, number) = (send.peer, send.number);
        self.notify(to, Record::Cancel { send: id, number });
    }

    pub(super) fn on_cancel(
        &mut self,
        from: PeerId,
        send: u32,
        number: u64,
    ) -> Result<(), Malformed> {
        let by_number = self.by_number.get_or_insert_with(|| {
            let entries = self.unexpected.entries();
            entries
                .map(|(handle, _, arrival)| ((arrival.peer, arrival.number), handle))
                .collect()
        });
        let found = by_number.get(&(from, number)).copied();
        if let Some(handle) = found {
            match self.unexpected.get(handle).ok_or(Malformed)?.1.body {
                // The sender asks again once the payload has left.
                Body::Arriving(Carrier::Fetch) => return Ok(()),
                Body::Arriving(Carrier::Eager) => return Err(Malformed),
                _ => {}
            }
            let (_, arrival) = self.take_unexpected(handle).ok_or(Malformed)?;
            match arrival.body {
                Body::Small(_) => self.release_held(arrival.len),
                Body::Buffered(span) => self.free(span, arrival.len),
                Body::AtSender { offer, .. } => self.refuse_offer(from, send, offer),
                _ => {}
            }
        }
        if self.unexpected.is_empty() {
            self.by_number = None;
        }
        self.notify(
            from,
            Record::CancelAck {
                send,
                number,
                withdrawn: found.is_some(),
            },
        );
        Ok(())
    }

    /// The send may have finished first, and another may now have its `id`. `number` tells.
    pub(super) fn on_cancel_ack(&mut self, from: PeerId, id: u32, number: u64, withdrawn: bool) {
        let send = self
            .send_to(from, id)
            .filter(|send| send.is_cancelling && send.number == number);
        match (send.map(|send| send.stage), withdrawn) {
            (Some(Stage::AwaitingCancelAck | Stage::AwaitingMatch { .. }), true) => {
                self.finish_send(id, Outcome::Cancelled);
            }
            (Some(Stage::AwaitingCancelAck), false) => self.finish_send(id, Outcome::Done),
            _ => {}
        }
    }

    #[cold]
    pub(super) fn forget_number(&mut self, peer: PeerId, number: u64) {
        match &mut self.by_number {
            Some(by_number) if !self.unexpected.is_empty() => _ = by_number.remove(&(peer, number)),
            _ => self.by_number = None,
        }
    }
}
