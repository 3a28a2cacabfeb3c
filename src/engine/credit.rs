//! The arithmetic that bounds unexpected messages. A receiver grants credit from one budget, and a
//! sender spends it on eager messages. A sender that is refused sends an RTS, which needs none.

use super::record::Malformed;

/// Charged beside the payload, for the queue's entry and indexes. Empty messages count too.
const ENTRY_COST: usize = 128;

/// Well above what a transport holds in flight, so that a steady stream never waits for credit.
const WIDEST_WINDOW: usize = 16 << 20;

#[inline]
pub fn cost(len: usize) -> usize {
    len + ENTRY_COST
}

/// The receiver's side.
///
/// A peer may stop at any time with its credit unspent. So credit beyond a sender's present need
/// takes at most seven eighths of the limit, and the rest is left for the peers that are running.
pub struct Budget {
    limit: usize,
    first_credit: usize,
    /// The cost of the unexpected messages.
    held: usize,
    /// What senders may still spend, or have spent on messages that are on their way.
    promised: usize,
    /// The part of that which is not charged to the limit.
    overdraft: usize,
}

/// One sender's standing with the budget.
#[derive(Default)]
pub struct Account {
    unspent: usize,
    /// What `unspent` is topped up to.
    window: usize,
    /// Its first credit, if it joined when that could not be afforded. Our address had promised
    /// it already, and charging for it would let idle latecomers starve everybody else.
    overdraft: usize,
    /// What it had when we asked for it back, until it answers.
    pub recalled: usize,
    /// How many messages it had sent when it was last considered for a recall.
    pub messages_seen: u64,
}

impl Budget {
    pub fn new(limit: usize, expected_peers: usize) -> Self {
        // No machine has more, and sums of such figures cannot overflow.
        let limit = limit.min(usize::MAX / 8);
        // Half stays free for whoever turns out to be busy. The floor leaves room for latecomers.
        let share = limit / 2 / expected_peers.max(128);
        Self {
            limit,
            first_credit: share.min(WIDEST_WINDOW),
            held: 0,
            promised: 0,
            overdraft: 0,
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn first_credit(&self) -> usize {
        self.first_credit
    }

    pub fn held(&self) -> usize {
        self.held
    }

    /// Unspent credit, as far as it is charged to the limit.
    pub fn outstanding(&self) -> usize {
        self.promised.saturating_sub(self.overdraft)
    }

    pub fn free(&self) -> usize {
        self.limit.saturating_sub(self.held + self.outstanding())
    }

    /// Whether it is time to recall the credit of quiet peers.
    pub fn is_tight(&self) -> bool {
        self.free() < self.limit / 3
    }

    pub fn open_account(&mut self) -> Account {
        let credit = self.first_credit;
        let is_affordable = self.outstanding() + credit <= self.limit / 4 * 3;
        let overdraft = if is_affordable { 0 } else { credit };
        self.promised += credit;
        self.overdraft += overdraft;
        Account {
            unspent: credit,
            window: credit,
            overdraft,
            ..Account::default()
        }
    }

    pub fn close_account(&mut self, account: &mut Account) {
        let account = std::mem::take(account);
        self.promised -= account.unspent;
        self.overdraft -= account.overdraft;
    }

    /// Charges for an eager message. A correct sender always has the credit.
    #[inline]
    pub fn spend(&mut self, account: &mut Account, len: usize) -> Result<(), Malformed> {
        account.unspent = account.unspent.checked_sub(cost(len)).ok_or(Malformed)?;
        self.promised -= cost(len);
        Ok(())
    }

    /// A message has to be kept until its receive comes.
    #[inline]
    pub fn hold(&mut self, len: usize) {
        self.held += cost(len);
    }

    #[inline]
    pub fn release(&mut self, len: usize) {
        self.held -= cost(len);
    }

    /// Takes back the credit that a sender has given up.
    pub fn refund(&mut self, account: &mut Account, bytes: usize) -> Result<(), Malformed> {
        account.unspent = account.unspent.checked_sub(bytes).ok_or(Malformed)?;
        self.promised -= bytes;
        self.end_overdraft(account);
        if bytes > 0 {
            account.window = self.first_credit;
        }
        Ok(())
    }

    /// What would refill a low account, unless the budget is too tight to be worth a record.
    pub fn offer_top_up(&mut self, account: &mut Account) -> Option<usize> {
        self.end_overdraft(account);
        let window = self.affordable_window(account);
        let bytes = window.saturating_sub(account.unspent);
        (bytes > window / 2 && self.free() >= 2 * bytes).then_some(bytes)
    }

    /// What to answer a sender that is short of `needed`: at least that, or nothing.
    pub fn offer_answer(&mut self, account: &mut Account, needed: usize) -> Option<usize> {
        self.end_overdraft(account);
        if needed > self.free() {
            return None;
        }
        if !self.is_tight() {
            let widest = WIDEST_WINDOW.min(self.limit / 16);
            let doubled = account.window.max(needed) * 2;
            account.window = doubled.min(widest).max(account.window);
        }
        let usual = (self.affordable_window(account)).saturating_sub(account.unspent);
        Some(usual.min(self.free() / 2).max(needed))
    }

    pub fn grant(&mut self, account: &mut Account, bytes: usize) {
        self.promised += bytes;
        account.unspent += bytes;
    }

    /// Wide windows may take three quarters of the limit. The next eighth is enough for a narrow
    /// one for every expected peer.
    fn affordable_window(&self, account: &Account) -> usize {
        let others = self.outstanding().saturating_sub(account.unspent);
        let wide = (self.limit / 4 * 3).saturating_sub(others);
        let narrow = (self.limit / 8 * 7).saturating_sub(others);
        let narrow = narrow.min(self.first_credit / 4);
        account.window.min(wide.max(narrow))
    }

    /// A peer that has shown itself to be running is charged like any other.
    fn end_overdraft(&mut self, account: &mut Account) {
        self.overdraft -= std::mem::take(&mut account.overdraft);
    }
}

impl Account {
    pub fn unspent(&self) -> usize {
        self.unspent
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

/// The state of our request for more credit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Inquiry {
    None,
    /// Envelopes wait for the answer, which is far cheaper than a rendezvous for each.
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

    fn ask(budget: &mut Budget, account: &mut Account, needed: usize) -> usize {
        let bytes = budget.offer_answer(account, needed).unwrap_or(0);
        budget.grant(account, bytes);
        bytes
    }

    fn top_up(budget: &mut Budget, account: &mut Account) {
        let bytes = budget.offer_top_up(account).unwrap_or(0);
        budget.grant(account, bytes);
    }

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
                    1 => budget.refund(account, account.unspent / 2).unwrap(),
                    2..7 => held.pop().into_iter().for_each(|len| budget.release(len)),
                    _ if budget.spend(account, len).is_ok() => {
                        budget.hold(len);
                        held.push(len);
                    }
                    _ if account.is_low() && rng.bool() => top_up(&mut budget, account),
                    _ => {
                        let needed = cost(len) - account.unspent;
                        let has_room = budget.free() >= needed;
                        let granted = ask(&mut budget, account, needed);
                        assert_eq!((granted >= needed, granted > 0), (has_room, has_room));
                    }
                }
                let unspent = accounts.iter().map(Account::unspent);
                let used: usize = unspent.chain(held.iter().copied().map(cost)).sum();
                assert_eq!(limit.checked_sub(used), Some(budget.free()));
            }
        }
    }

    #[test]
    fn a_sender_that_is_kept_up_with_never_has_to_ask() {
        let mut budget = Budget::new(1 << 20, 2);
        let mut account = budget.open_account();
        for _ in 0..10_000 {
            budget.spend(&mut account, 1000).unwrap();
            if account.is_low() {
                top_up(&mut budget, &mut account);
            }
        }
    }

    #[test]
    fn any_number_of_absent_peers_leave_room_for_a_running_one() {
        for (latecomers, once_busy) in [(0, 127), (10_000, 0), (10_000, 1000)] {
            let mut budget = Budget::new(256 << 20, 128);
            let mut running = budget.open_account();
            for _ in 0..once_busy {
                let mut account = budget.open_account();
                for _ in 0..10 {
                    let spent = account.unspent.saturating_sub(ENTRY_COST);
                    _ = budget.spend(&mut account, spent);
                    ask(&mut budget, &mut account, 1000);
                }
            }
            (0..latecomers).for_each(|_| _ = budget.open_account());
            budget.refund(&mut running, 1 << 20).unwrap();
            assert!(budget.free() >= 30 << 20, "{latecomers} and {once_busy}");
            assert!(ask(&mut budget, &mut running, 256 << 10) > 0);
        }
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
