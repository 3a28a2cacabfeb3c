//! Bounds unmatched payload. A receiver grants credit from one budget, and a sender spends it on
//! eager messages. A sender that is refused more sends envelopes alone, which need none.

use super::record::Malformed;

/// Charged beside the payload, for the entry that holds it. Empty messages count too.
const ENTRY_COST: usize = 128;

/// Well above what a transport holds in flight, so that a steady stream never waits for credit.
const WIDEST_WINDOW: usize = 16 << 20;

#[inline]
pub fn cost(len: usize) -> usize {
    len + ENTRY_COST
}

/// The receiver's side.
pub struct Budget {
    limit: usize,
    /// The limit, less what is held and what senders may still spend. Only peers beyond the
    /// expected number can take it below zero, by their first credit.
    free: isize,
    first_credit: usize,
}

/// One sender's standing with the budget.
#[derive(Default)]
pub struct Account {
    unspent: usize,
    /// What `unspent` is topped up to.
    window: usize,
}

impl Budget {
    pub fn new(limit: usize, expected_peers: usize) -> Self {
        // Half stays free for whoever turns out to be busy. The floor leaves room for latecomers.
        let share = limit / 2 / expected_peers.max(128);
        Self {
            limit,
            free: limit as isize,
            first_credit: share.min(WIDEST_WINDOW),
        }
    }

    pub fn first_credit(&self) -> usize {
        self.first_credit
    }

    pub fn open_account(&mut self) -> Account {
        self.free -= self.first_credit as isize;
        Account {
            unspent: self.first_credit,
            window: self.first_credit,
        }
    }

    pub fn close_account(&mut self, account: &mut Account) {
        self.free += std::mem::take(account).unspent as isize;
    }

    /// Holds a message from this process, if there is room.
    pub fn take(&mut self, len: usize) -> bool {
        let fits = self.free >= cost(len) as isize;
        if fits {
            self.free -= cost(len) as isize;
        }
        fits
    }

    /// An eager message has matched, or been withdrawn.
    #[inline]
    pub fn release(&mut self, len: usize) {
        self.free += cost(len) as isize;
    }

    /// Refills a low account, unless the budget is too tight to be worth a record.
    pub fn top_up(&mut self, account: &mut Account) -> Option<usize> {
        let bytes = account.window.saturating_sub(account.unspent);
        (self.free >= 2 * bytes as isize).then(|| self.grant(account, bytes))
    }

    /// Answers a sender that is short of `needed`: with at least that, or with nothing.
    pub fn answer(&mut self, account: &mut Account, needed: usize) -> usize {
        let free = self.free.max(0) as usize;
        if needed > free {
            return 0;
        }
        if free > self.limit / 4 {
            let widest = WIDEST_WINDOW.min(self.limit / 16);
            account.window = (account.window.max(needed) * 2)
                .min(widest)
                .max(account.window);
        }
        let usual = account.window.saturating_sub(account.unspent);
        self.grant(account, usual.min(free / 2).max(needed))
    }

    fn grant(&mut self, account: &mut Account, bytes: usize) -> usize {
        self.free -= bytes as isize;
        account.unspent += bytes;
        bytes
    }
}

impl Account {
    /// Charges for an eager message. A correct sender always has the credit.
    #[inline]
    pub fn spend(&mut self, len: usize) -> Result<(), Malformed> {
        self.unspent = self.unspent.checked_sub(cost(len)).ok_or(Malformed)?;
        Ok(())
    }

    #[inline]
    pub fn is_low(&self) -> bool {
        self.unspent < self.window / 2
    }
}

/// The sender's side.
pub struct SendCredit {
    pub bytes: usize,
    pub inquiry: Inquiry,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Inquiry {
    None,
    /// Envelopes wait for the answer. Sending an RTS instead would hang a program that relies
    /// on buffering, although the receiver has room.
    Unanswered,
    /// Holds for the envelopes now queued. Later ones ask afresh.
    Refused,
}

impl SendCredit {
    pub fn new(bytes: usize) -> Self {
        Self {
            bytes,
            inquiry: Inquiry::None,
        }
    }

    pub fn add(&mut self, bytes: usize, is_answer: bool) {
        self.bytes = self.bytes.saturating_add(bytes);
        if is_answer && bytes == 0 {
            self.inquiry = Inquiry::Refused;
        } else if is_answer || self.inquiry == Inquiry::Refused {
            self.inquiry = Inquiry::None;
        }
    }

    /// Call when no envelope is queued.
    #[inline]
    pub fn forget_refusal(&mut self) {
        if self.inquiry == Inquiry::Refused {
            self.inquiry = Inquiry::None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credit_is_neither_made_nor_lost() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (limit, senders) = (rng.usize(..1 << 20), rng.usize(1..80));
            let mut budget = Budget::new(limit, senders);
            let mut accounts: Vec<_> = (0..senders).map(|_| budget.open_account()).collect();
            let mut held = Vec::new();
            for _ in 0..1000 {
                let (account, len) = (&mut accounts[rng.usize(..senders)], rng.usize(..20_000));
                match rng.u8(..20) {
                    0 => budget.close_account(account),
                    1 => held.extend(budget.take(len).then_some(len)),
                    2..7 => held.pop().into_iter().for_each(|len| budget.release(len)),
                    _ if account.spend(len).is_ok() => held.push(len),
                    _ if account.is_low() && rng.bool() => _ = budget.top_up(account),
                    _ => {
                        let needed = cost(len) - account.unspent;
                        let has_room = budget.free >= needed as isize;
                        let granted = budget.answer(account, needed);
                        assert!(if has_room {
                            granted >= needed
                        } else {
                            granted == 0
                        });
                    }
                }
                let unspent = accounts.iter().map(|account| account.unspent);
                let used: usize = unspent.chain(held.iter().copied().map(cost)).sum();
                assert_eq!(limit.checked_sub(used), Some(budget.free as usize));
            }
        }
    }

    #[test]
    fn a_sender_that_is_kept_up_with_never_has_to_ask() {
        let mut budget = Budget::new(1 << 20, 2);
        let mut account = budget.open_account();
        for _ in 0..10_000 {
            account.spend(1000).unwrap();
            if account.is_low() {
                budget.top_up(&mut account);
            }
            budget.release(1000);
        }
    }

    #[test]
    fn idle_peers_that_join_later_leave_room_for_a_busy_one() {
        let mut budget = Budget::new(256 << 20, 1);
        let mut accounts: Vec<_> = (0..200).map(|_| budget.open_account()).collect();
        assert!(budget.answer(&mut accounts[0], 1 << 20) > 0);
        assert!(budget.take(1 << 20));
    }

    #[test]
    fn only_an_answer_ends_an_inquiry() {
        let mut credit = SendCredit::new(0);
        credit.inquiry = Inquiry::Unanswered;
        credit.add(10, false);
        credit.forget_refusal();
        assert!(credit.inquiry == Inquiry::Unanswered);
        credit.add(0, true);
        assert!(credit.inquiry == Inquiry::Refused);
        credit.add(usize::MAX, false);
        assert!(credit.inquiry == Inquiry::None);
    }
}
