//! Keeps a sender out of a full queue, where its library would block and hold up every transport.
//!
//! The receiver reports how much it has taken out, and the sender stays within the fabric's
//! terms. This credit is for the library's slots, and the engine's for our own memory.

use super::account::Account;
use super::link::Cause;
use super::{Channel, State};
use crate::engine::PeerId;
use crate::transport::network::{Credit, Fabric, Host, Refusal};

impl State {
    #[cold]
    pub(super) fn owe_credit(&mut self, peer: PeerId) {
        if let Some(account) = &mut self.links[peer].account
            && !std::mem::replace(&mut account.is_owed, true)
        {
            self.owed.push(peer);
            self.has_chores = true;
        }
    }

    /// After a message was dropped, which may have been credit or a request for it.
    pub(super) fn repeat_credit(&mut self, peer: PeerId) {
        if let Some(account) = &mut self.links[peer].account {
            account.is_asked = false;
            self.owe_credit(peer);
        }
    }

    pub(super) fn note_credit(&mut self, from: PeerId, credit: Credit) {
        if let Some(link) = self.links.get_mut(from)
            && let Some(account) = &mut link.account
        {
            link.health.hear();
            account.renew(from, credit.consumed, &mut self.pool);
            if credit.asks {
                self.owe_credit(from);
            }
        }
    }

    /// Whether every peer has read all that it was sent, as far as credit tells.
    pub(super) fn have_all_kept_up(&self) -> bool {
        let mut accounts = self.links.iter().map(|link| link.account.as_ref());
        accounts.all(|account| account.is_some_and(|it| !it.is_backed_up()))
    }

    /// A peer to ask for its credit. One that has gone quiet would otherwise withhold a little
    /// for ever, and in a large job that adds up to the whole pool.
    fn next_creditor(&mut self) -> Option<PeerId> {
        while let Some(peer) = self.pool.next_holder() {
            if let Some(account) = self.links.get_mut(peer).and_then(|it| it.account.as_mut()) {
                account.holding.unlist();
                if account.may_ask() {
                    return Some(peer);
                }
            }
        }
        None
    }
}

impl<F: Fabric, H: Host> Channel<F, H> {
    /// What the fabric refuses stays owed.
    pub(super) fn give_owed_credit(&mut self) {
        let mut owed = std::mem::take(&mut self.state.owed);
        owed.retain(|&peer| {
            let is_owed = !self.give_credit(peer);
            if let Some(account) = &mut self.state.links[peer].account {
                account.is_owed = is_owed;
            }
            is_owed
        });
        self.state.owed = owed;
    }

    /// Asks the peer for which a message was `refused`, and one of those that keep the pool low.
    /// A peer that has a full window to read gives its credit unasked.
    #[inline(never)]
    pub(super) fn ask_for_credit(&mut self, refused: Option<PeerId>) {
        let is_low = self.state.pool.is_low();
        let must_ask = |it: &Account| it.may_ask() && (is_low || !it.is_backed_up());
        let refused = refused.filter(|&it| self.state.links[it].account.iter().any(must_ask));
        if let Some(peer) = refused {
            self.ask(peer);
        }
        if is_low && let Some(creditor) = self.state.next_creditor() {
            self.ask(creditor);
        }
    }

    /// No credit comes back for a lost packet, and the ping that would find the loss may then have
    /// no room. So call this now and then. A peer that has answered `patience` times, and yet never
    /// read what holds us up, has lost it. Returns whether it has; the window is then free again.
    pub(super) fn audit_credit(&mut self, peer: PeerId, patience: u32) -> bool {
        let link = &mut self.state.links[peer];
        let Some(account) = &mut link.account else {
            return false;
        };
        let is_held_up = link.outbox.unposted() > 0;
        let is_lost = account.audit(peer, is_held_up, patience, &mut self.state.pool);
        if is_held_up && account.may_ask() {
            self.ask(peer);
        }
        is_lost
    }

    fn ask(&mut self, peer: PeerId) {
        if let Some(account) = &mut self.state.links[peer].account {
            account.will_ask = true;
        }
        if !self.give_credit(peer) {
            self.state.owe_credit(peer);
        }
    }

    /// Returns false if it must be tried again.
    fn give_credit(&mut self, peer: PeerId) -> bool {
        let link = &mut self.state.links[peer];
        let Some(account) = link.account.as_mut().filter(|_| !self.is_shut_down) else {
            return true;
        };
        match self.fabric.send_credit(peer, account.credit()) {
            Ok(()) => account.note_given(),
            Err(Refusal::Again | Refusal::CannotRegister) => return false,
            Err(Refusal::Failed(fault)) => self.state.fail(peer, Cause::Library(fault)),
        }
        true
    }
}
