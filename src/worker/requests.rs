//! Starting, finding and withdrawing requests, and what the owner must hear of afterwards.

use super::Worker;
use crate::engine::{
    Claim, Client, Engine, Envelope, Injection, Loss, Mode, Outcome, PeerId, Sink, Started,
};
use crate::matching::{Handle, Key, Pattern};

impl<C: Client> Worker<C> {
    #[inline(always)]
    pub fn client(&self) -> &C {
        &self.engine.client
    }

    #[inline(always)]
    pub fn client_mut(&mut self) -> &mut C {
        &mut self.engine.client
    }

    /// The queues, the counters and the peers' states, to read.
    #[inline(always)]
    pub fn engine(&self) -> &Engine<C> {
        &self.engine
    }

    /// Call `flush` next, unless it has finished.
    #[inline(always)]
    pub fn send(&mut self, to: PeerId, key: Key, mode: Mode, request: C::Send) -> Started<C::Send> {
        self.engine.send(&mut self.router, to, key, mode, request)
    }

    /// As [`Engine::inject`].
    #[inline(always)]
    pub fn inject(&mut self, to: PeerId, key: Key, bytes: &[u8]) -> Injection {
        self.engine.inject(&mut self.router, to, key, bytes)
    }

    /// Returns a handle for cancelling if the receive has to wait. Otherwise it has matched, or has
    /// failed because its source is lost, and `flush` comes next.
    #[inline(always)]
    pub fn receive(&mut self, pattern: Pattern, request: C::Receive) -> Option<Handle> {
        let handle = self.engine.receive(pattern, request)?;
        if self.has_lost_sources && self.fail_if_source_is_lost(handle) {
            return None;
        }
        Some(handle)
    }

    #[cold]
    fn fail_if_source_is_lost(&mut self, handle: Handle) -> bool {
        let source = self.engine.posted_receive(handle).and_then(Sink::source);
        let is_lost = source.is_some_and(|peer| self.is_lost_source(peer));
        if is_lost {
            self.engine.end_receive(handle, Outcome::Failed);
        }
        is_lost
    }

    /// Whether a receive that names this peer fails, once no message of its is left to match.
    pub fn is_lost_source(&self, peer: PeerId) -> bool {
        self.engine.has_failed(peer) || C::CLOSE_FAILS_RECEIVES && !self.engine.is_open(peer)
    }

    /// The message that a receive with this pattern would get.
    #[inline(always)]
    pub fn probe(&mut self, pattern: Pattern) -> Option<Envelope> {
        self.engine.probe(pattern)
    }

    /// Like `probe`, but keeps the message for `receive_claimed`.
    #[inline(always)]
    pub fn claim(&mut self, pattern: Pattern) -> Option<(Claim, Envelope)> {
        self.engine.claim(pattern)
    }

    /// Call `flush` next.
    #[inline(always)]
    pub fn receive_claimed(&mut self, claim: Claim, request: C::Receive) {
        self.engine.receive_claimed(claim, request);
    }

    /// As [`Engine::rekey`].
    pub fn rekey(&mut self, pattern: Pattern, new_key: impl Fn(Key) -> Key) {
        self.engine.rekey(pattern, new_key);
    }

    /// As [`Engine::rekey_oldest`].
    pub fn rekey_oldest(&mut self, pattern: Pattern, new_key: impl FnOnce(Key) -> Key) -> bool {
        self.engine.rekey_oldest(pattern, new_key)
    }

    /// As [`Engine::probe_number`].
    pub fn probe_number(&mut self, pattern: Pattern) -> Option<u64> {
        self.engine.probe_number(pattern)
    }

    /// Fails this peer's sends that wait for a match here. Call `flush` next.
    pub fn decline(&mut self, peer: PeerId) {
        self.engine.decline_all(|sender| sender == peer);
    }

    /// Replaces `close_timeout`.
    pub fn limit_close(&mut self, limit: std::time::Duration) {
        self.settings.close_timeout = Some(limit);
    }

    /// Does nothing once the receive has matched. The handle may have passed to another request.
    pub fn cancel_receive(&mut self, handle: Handle, is_meant: impl FnOnce(&C::Receive) -> bool) {
        self.engine.cancel_receive(handle, is_meant);
    }

    /// A send that has matched is still delivered. Call `flush` next.
    pub fn cancel_send(&mut self, handle: Handle, is_meant: impl FnOnce(&C::Send) -> bool) {
        self.engine.cancel_send(handle, is_meant);
    }

    /// Fails the unmatched receives that `is_meant` picks, oldest first.
    pub fn fail_receives(&mut self, is_meant: impl FnMut(Pattern, &C::Receive) -> bool) {
        self.engine.end_receives(Outcome::Failed, is_meant);
    }

    /// As [`Engine::send_note`]. Call `flush_notes` next.
    pub fn send_note(&mut self, to: PeerId, note: Vec<u8>) {
        self.engine.send_note(to, note);
    }

    /// Sends a note at once if there is room, and leaves its reader to find it.
    pub fn post_note(&mut self, to: PeerId, note: Vec<u8>) {
        self.engine.send_note(to, note);
        self.engine.flush_notes(&mut self.router);
    }

    /// As [`Engine::withdraw_notes`].
    pub fn withdraw_notes(&mut self) {
        self.engine.withdraw_notes();
    }

    /// Whether `take_losses` or `take_tick` has anything.
    #[inline(always)]
    pub fn needs_attention(&self) -> bool {
        self.has_ticked | self.engine.has_losses()
    }

    #[inline(always)]
    pub fn has_losses(&self) -> bool {
        self.engine.has_losses()
    }

    /// The peers that can send no new message, each once. It fails the unmatched receives whose
    /// source [is lost](Self::is_lost_source).
    pub fn take_losses(&mut self) -> Vec<(PeerId, Loss)> {
        let losses = self.engine.take_losses();
        let peers = losses.iter().map(|&(peer, _)| peer);
        let mut lost = Vec::from_iter(peers.filter(|&peer| self.is_lost_source(peer)));
        if !lost.is_empty() {
            self.has_lost_sources = true;
            lost.sort_unstable();
            let is_lost = |peer| lost.binary_search(&peer).is_ok();
            self.fail_receives(|_, receive| receive.source().is_some_and(is_lost));
        }
        losses
    }

    /// Whether a tick has passed since the last call. If so, the networks probe the silent peers
    /// that unmatched receives name.
    #[inline(always)]
    pub fn take_tick(&mut self) -> bool {
        let has_ticked = std::mem::take(&mut self.has_ticked);
        if has_ticked && self.has_network_peers {
            self.watch_sources();
        }
        has_ticked
    }

    #[cold]
    fn watch_sources(&mut self) {
        for peer in self.engine.posted_sources() {
            self.watch(peer);
        }
    }
}
