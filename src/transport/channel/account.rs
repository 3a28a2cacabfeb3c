//! Counts what one link has in the library's queues, in each direction.

use super::pool::{Holding, Pool};
use crate::engine::PeerId;
use crate::transport::network::{Credit, CreditTerms};

/// Credit goes back a quarter of the window at a time.
const STEPS: u32 = 4;

/// Both directions of one link's credit. Counts wrap.
pub struct Account {
    terms: CreditTerms,
    /// Our window, less the offers that may still be in the peer's queue.
    room: u32,
    spent: u32,
    returned: u32,
    /// Whether the peer was asked for credit, and has sent none since.
    pub is_asked: bool,
    /// Whether credit has come since the last audit, and how many audits found it to be no news.
    is_answered: bool,
    idle_answers: u32,
    pub holding: Holding,
    consumed: u32,
    /// The count at which the peer is next due its credit.
    due_at: u32,
    /// Whether credit waits to be sent, and whether it is to ask for ours.
    pub is_owed: bool,
    pub will_ask: bool,
}

/// What one message takes of an account.
#[derive(Clone, Copy)]
pub struct Charge {
    cost: u32,
    len: usize,
}

impl Account {
    /// The first credit is due at once, as a fabric may introduce itself with it.
    pub fn new(terms: CreditTerms) -> Self {
        Self {
            terms,
            room: terms.outgoing,
            spent: 0,
            returned: 0,
            is_asked: false,
            is_answered: false,
            idle_answers: 0,
            holding: Holding::default(),
            consumed: 0,
            due_at: 1,
            is_owed: false,
            will_ask: false,
        }
    }

    #[inline(always)]
    fn outstanding(&self) -> u32 {
        self.spent.wrapping_sub(self.returned)
    }

    /// Whether more is outstanding than a receiver that had caught up would withhold.
    pub fn is_backed_up(&self) -> bool {
        self.outstanding() >= self.terms.outgoing.div_ceil(STEPS)
    }

    /// `None` unless a message of `len` bytes may be sent.
    #[inline(always)]
    pub fn admit(&self, len: usize, pool: &Pool) -> Option<Charge> {
        let cost = self.terms.cost(len);
        let has_plenty = self.outstanding() + cost <= self.room && !pool.is_low();
        (has_plenty || self.admits_barely(cost, len, pool)).then_some(Charge { cost, len })
    }

    /// A message that is dearer than a small window goes alone.
    #[cold]
    #[inline(never)]
    fn admits_barely(&self, cost: u32, len: usize, pool: &Pool) -> bool {
        (self.outstanding() + cost <= self.room || self.outstanding() == 0)
            && self.has_share(cost, len, pool)
    }

    fn has_share(&self, cost: u32, len: usize, pool: &Pool) -> bool {
        !self.terms.is_pooled || pool.admits(&self.holding, cost, len > self.terms.inline)
    }

    /// Returns whether peers should now be asked for the credit that they withhold.
    #[inline(always)]
    pub fn spend(&mut self, peer: PeerId, Charge { cost, len }: Charge, pool: &mut Pool) -> bool {
        self.spent = self.spent.wrapping_add(cost);
        self.terms.is_pooled && pool.take(peer, &mut self.holding, cost, len > self.terms.inline)
    }

    /// Whether an offer fits, with the packet of up to `len` bytes that announces it.
    pub fn admits_offer(&self, len: usize, pool: &Pool) -> bool {
        self.outstanding() + self.terms.cost(len) < self.room && self.has_share(1, 0, pool)
    }

    /// An offer takes a place in the peer's queue, which the peer does not count. It has left the
    /// queue once the packet that follows it has.
    pub fn spend_on_offer(&mut self, peer: PeerId, pool: &mut Pool) {
        self.room -= 1;
        if self.terms.is_pooled {
            pool.take(peer, &mut self.holding, 1, false);
        }
    }

    /// Ignores a count that is stale, or that is more than was spent.
    pub fn renew(&mut self, peer: PeerId, consumed: u32, pool: &mut Pool) {
        let freed = consumed.wrapping_sub(self.returned);
        if freed <= self.outstanding() {
            self.returned = consumed;
            self.room = (self.room).max(self.terms.outgoing.saturating_sub(self.outstanding()));
            self.idle_answers *= u32::from(freed == 0);
        }
        (self.is_asked, self.is_answered) = (false, true);
        let queued = self.queued();
        pool.keep_only(peer, &mut self.holding, queued);
    }

    /// What may still be in the peer's queue, with the offers.
    fn queued(&self) -> u32 {
        self.outstanding() + self.terms.outgoing - self.room
    }

    /// Returns whether the peer has credit of ours, and has not been asked for it already.
    pub fn may_ask(&self) -> bool {
        self.queued() > 0 && !self.is_asked && !self.will_ask
    }

    /// Counts a message that has come. Returns whether credit is due.
    #[inline(always)]
    pub fn consume(&mut self, len: usize) -> bool {
        self.consumed = self.consumed.wrapping_add(self.terms.cost(len));
        self.is_due()
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.consumed.wrapping_sub(self.due_at) as i32 >= 0
    }

    /// The credit to give now.
    pub fn credit(&self) -> Credit {
        let (consumed, asks) = (self.consumed, self.will_ask);
        Credit { consumed, asks }
    }

    /// Counts an answer that has freed nothing while a packet `is_held_up`. Returns whether there
    /// have been more than `patience`, and then takes what is outstanding for lost.
    pub fn audit(
        &mut self,
        peer: PeerId,
        is_held_up: bool,
        patience: u32,
        pool: &mut Pool,
    ) -> bool {
        let is_answered = std::mem::take(&mut self.is_answered);
        self.idle_answers = match is_held_up && self.outstanding() > 0 {
            true => self.idle_answers + u32::from(is_answered),
            false => 0,
        };
        let is_lost = self.idle_answers > patience;
        if is_lost {
            self.spent = self.returned;
            self.renew(peer, self.returned, pool);
        }
        is_lost
    }

    pub fn note_given(&mut self) {
        self.due_at = self
            .consumed
            .wrapping_add(self.terms.incoming.div_ceil(STEPS));
        self.is_asked |= std::mem::take(&mut self.will_ask);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: PeerId = PeerId(1);
    const LONGEST: usize = 8104;

    fn account(window: u32, slot_cost: u32) -> Account {
        Account::new(CreditTerms {
            outgoing: window,
            incoming: window,
            inline: 24,
            slot_bits: 11,
            slot_cost,
            is_pooled: false,
        })
    }

    #[test]
    fn a_drained_receiver_always_leaves_its_sender_room_though_counts_wrap() {
        let (mut random, mut pool) = (fastrand::Rng::with_seed(5), Pool::default());
        for (window, slot_cost) in [(1000, 4), (32, 4), (48, 1)] {
            let (mut it, start) = (account(window, slot_cost), u32::MAX - 1000);
            (it.spent, it.returned, it.consumed, it.due_at) = (start, start, start, start + 1);
            for _ in 0..2000 {
                assert!(it.admit(LONGEST, &pool).is_some() && !it.is_backed_up());
                let mut queued = Vec::new();
                while random.u8(..100) > 0
                    && let most = [24, LONGEST][random.usize(..2)]
                    && let len = random.usize(..=most)
                    && let Some(charge) = it.admit(len, &pool)
                {
                    queued.push(len);
                    it.spend(PEER, charge, &mut pool);
                }
                assert!(queued.iter().map(|&len| it.terms.cost(len)).sum::<u32>() <= window);
                for len in queued {
                    if it.consume(len) {
                        it.note_given();
                        it.renew(PEER, it.consumed, &mut pool);
                    }
                }
            }
        }
    }

    #[test]
    fn credit_for_what_was_never_sent_is_ignored() {
        let (mut it, mut pool) = (account(32, 1), Pool::default());
        (0..32).for_each(|_| _ = it.spend(PEER, it.admit(0, &pool).unwrap(), &mut pool));
        it.renew(PEER, 33, &mut pool);
        assert!(it.admit(0, &pool).is_none());
    }
}
