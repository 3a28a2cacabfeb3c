//! Credit, which keeps a sender from filling the library's queues.
//!
//! A send into a full queue spins inside the library until the peer drains it. The shm device's
//! are the tightest: a rank has 1,024 short slots and 256 long ones for all its local peers. Every
//! message takes a short slot, and all but the smallest take long ones too. So a short slot costs
//! 1 and a long one 4, and the peers' windows together stay under 1,024.

use super::library::Devices;

const SHORT_SLOTS: u32 = 1024;
const LONG_SLOT_COST: u32 = 4;
/// The most bytes that need no long slot.
const INLINE: usize = 24;
/// Short slots kept for each peer's credit, bulk handshakes and closing.
const UNCOUNTED: u32 = 24;
/// On an adapter this is 64 whole packets, which is what the library itself allows one flow.
const ADAPTER_WINDOW: u32 = 256;
/// Credit goes back a quarter of the window at a time.
const CREDIT_STEPS: u32 = 4;
/// The cost of the largest record in the smallest slots.
const LARGEST_COST: u32 = 4 * LONG_SLOT_COST;
/// Leaves room for the largest record however much credit is being withheld.
const SMALLEST_WINDOW: u32 = 2 * LARGEST_COST;

/// The window that this rank gives each peer.
pub fn size(devices: Devices, local_ranks: u32) -> u32 {
    let local_peers = local_ranks.saturating_sub(1).max(1);
    let share = (SHORT_SLOTS / local_peers).saturating_sub(UNCOUNTED);
    let share = share.max(SMALLEST_WINDOW);
    match (devices.shm, devices.adapter) {
        (true, false) => share,
        (true, true) => share.min(ADAPTER_WINDOW),
        (false, _) => ADAPTER_WINDOW,
    }
}

/// The cost of a message of `len` bytes, given the size of a long slot.
#[inline]
pub fn cost(len: usize, slot: usize) -> u32 {
    match len {
        ..=INLINE => 1,
        _ => len.div_ceil(slot) as u32 * LONG_SLOT_COST,
    }
}

/// The sender's side. Counts wrap.
pub struct Allowance {
    size: u32,
    spent: u32,
    returned: u32,
}

impl Allowance {
    pub fn new(size: u32) -> Self {
        Self {
            size,
            spent: 0,
            returned: 0,
        }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.spent.wrapping_sub(self.returned) + LARGEST_COST <= self.size
    }

    /// Whether more is outstanding than a receiver that had caught up would withhold.
    pub fn is_backed_up(&self) -> bool {
        self.spent.wrapping_sub(self.returned) >= self.size / CREDIT_STEPS
    }

    #[inline]
    pub fn spend(&mut self, cost: u32) {
        self.spent = self.spent.wrapping_add(cost);
    }

    /// Ignores a count that is stale, or that is more than was spent.
    pub fn renew(&mut self, consumed: u32) {
        if consumed.wrapping_sub(self.returned) <= self.spent.wrapping_sub(self.returned) {
            self.returned = consumed;
        }
    }
}

/// The receiver's side. Counts wrap.
#[derive(Default)]
pub struct Tally {
    pub records: u32,
    consumed: u32,
    /// `None` until the first credit, which is sent early because it carries the alias.
    announced: Option<u32>,
}

impl Tally {
    #[inline]
    pub fn consume(&mut self, cost: u32) {
        self.records = self.records.wrapping_add(1);
        self.consumed = self.consumed.wrapping_add(cost);
    }

    /// The count to announce now, if any.
    #[inline]
    pub fn due(&mut self, size: u32) -> Option<u32> {
        let is_due = match self.announced {
            Some(announced) => self.consumed.wrapping_sub(announced) >= size / CREDIT_STEPS,
            None => self.consumed > 0,
        };
        is_due.then(|| *self.announced.insert(self.consumed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHM: Devices = Devices {
        adapter: false,
        shm: true,
    };

    #[test]
    fn local_peers_together_fit_the_queue() {
        for peers in 1..=18 {
            assert!(peers * (size(SHM, peers + 1) + UNCOUNTED) <= SHORT_SLOTS);
        }
    }

    #[test]
    fn a_drained_receiver_always_leaves_its_sender_room() {
        let mut random = fastrand::Rng::with_seed(5);
        for window in [size(SHM, 2), size(SHM, 500), ADAPTER_WINDOW] {
            let start = u32::MAX - 1000;
            let mut allowance = Allowance {
                size: window,
                spent: start,
                returned: start,
            };
            let mut tally = Tally {
                records: 0,
                consumed: start,
                announced: Some(start),
            };
            for _ in 0..2000 {
                assert!(allowance.has_room() && !allowance.is_backed_up());
                let mut queued = Vec::new();
                while allowance.has_room() && random.u8(..100) > 0 {
                    let most = [INLINE, 8128][random.usize(..2)];
                    queued.push(cost(random.usize(..=most), 2048));
                    allowance.spend(queued[queued.len() - 1]);
                }
                assert!(queued.iter().sum::<u32>() <= window);
                for cost in queued {
                    tally.consume(cost);
                    if let Some(consumed) = tally.due(window) {
                        allowance.renew(consumed);
                    }
                }
            }
        }
    }

    #[test]
    fn credit_for_what_was_never_sent_is_ignored() {
        let mut allowance = Allowance::new(SMALLEST_WINDOW);
        allowance.spend(SMALLEST_WINDOW);
        allowance.renew(SMALLEST_WINDOW + 1);
        assert!(!allowance.has_room());
    }
}
