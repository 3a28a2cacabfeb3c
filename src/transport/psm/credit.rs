//! Tells when the library's queue to a peer is full, which the library itself does not.
//!
//! A send into a full queue spins inside the library until the peer drains it. So the receiver
//! reports how much it has taken out, and the sender stays within the device's window.

/// Credit goes back a quarter of the window at a time.
const CREDIT_STEPS: u32 = 4;

/// The sender's side of one link's credit. Counts wrap.
pub struct Allowance {
    size: u32,
    /// The size, less the offers that may still be in the peer's queue.
    room: u32,
    spent: u32,
    returned: u32,
}

impl Allowance {
    pub fn new(size: u32) -> Self {
        Self {
            size,
            room: size,
            spent: 0,
            returned: 0,
        }
    }

    #[inline(always)]
    pub fn outstanding(&self) -> u32 {
        self.spent.wrapping_sub(self.returned)
    }

    #[inline(always)]
    pub fn has_room(&self, cost: u32) -> bool {
        self.outstanding() + cost <= self.room || self.is_idle()
    }

    /// A message that is dearer than a small window goes alone.
    #[cold]
    fn is_idle(&self) -> bool {
        self.outstanding() == 0
    }

    /// Whether more is outstanding than a receiver that had caught up would withhold.
    pub fn is_backed_up(&self) -> bool {
        self.outstanding() >= self.size.div_ceil(CREDIT_STEPS)
    }

    #[inline(always)]
    pub fn spend(&mut self, cost: u32) {
        self.spent = self.spent.wrapping_add(cost);
    }

    /// Whether an offer fits, with the packet of this `cost` that announces it.
    pub fn has_room_for_offer(&self, cost: u32) -> bool {
        self.outstanding() + cost < self.room
    }

    /// An offer takes a place in the peer's queue, which the peer does not count. It has left the
    /// queue once the packet that follows it has.
    pub fn note_offer(&mut self) {
        self.room -= 1;
    }

    /// What may still be in the peer's queue, with the offers.
    pub fn queued(&self) -> u32 {
        self.outstanding() + self.size - self.room
    }

    /// Ignores a count that is stale, or that is more than was spent.
    pub fn renew(&mut self, consumed: u32) {
        if consumed.wrapping_sub(self.returned) <= self.outstanding() {
            self.returned = consumed;
            self.room = self.room.max(self.size.saturating_sub(self.outstanding()));
        }
    }
}

/// The receiver's side of one link's credit. Counts wrap.
pub struct Tally {
    consumed: u32,
    /// The count at which credit is next due.
    due_at: u32,
    step: u32,
}

impl Tally {
    /// The first credit is due at once, because it carries the alias.
    pub fn new(window: u32) -> Self {
        Self {
            consumed: 0,
            due_at: 1,
            step: window.div_ceil(CREDIT_STEPS),
        }
    }

    /// Returns whether credit is due.
    #[inline(always)]
    pub fn consume(&mut self, cost: u32) -> bool {
        self.consumed = self.consumed.wrapping_add(cost);
        self.consumed.wrapping_sub(self.due_at) as i32 >= 0
    }

    /// The count to send as credit.
    pub fn announce(&mut self) -> u32 {
        self.due_at = self.consumed.wrapping_add(self.step);
        self.consumed
    }
}

#[cfg(test)]
mod tests {
    use super::super::device::{Device, PACKET_SIZE};
    use super::super::library::{Calls, Psm};
    use super::*;

    #[test]
    fn a_drained_receiver_always_leaves_its_sender_room() {
        let mut random = fastrand::Rng::with_seed(5);
        let shm = |local_ranks| Device::shm(Psm::GENERATION, local_ranks);
        for device in [shm(2), shm(19), Device::adapter(Psm::GENERATION, 128)] {
            let start = u32::MAX - 1000;
            let mut allowance = Allowance {
                size: device.window,
                room: device.window,
                spent: start,
                returned: start,
            };
            let mut tally = Tally::new(device.window);
            tally.consume(start);
            tally.announce();
            for _ in 0..2000 {
                assert!(
                    allowance.has_room(device.cost::<Psm>(PACKET_SIZE))
                        && !allowance.is_backed_up()
                );
                let mut queued = Vec::new();
                while random.u8(..100) > 0
                    && let most = [24, PACKET_SIZE][random.usize(..2)]
                    && let cost = device.cost::<Psm>(random.usize(..=most))
                    && allowance.has_room(cost)
                {
                    queued.push(cost);
                    allowance.spend(cost);
                }
                assert!(queued.iter().sum::<u32>() <= device.window);
                for cost in queued {
                    if tally.consume(cost) {
                        allowance.renew(tally.announce());
                    }
                }
            }
        }
    }

    #[test]
    fn credit_for_what_was_never_sent_is_ignored() {
        let mut allowance = Allowance::new(32);
        allowance.spend(32);
        allowance.renew(33);
        assert!(!allowance.has_room(1));
    }
}
