//! Registered buffers that packets are copied to, for a provider that sends only such memory.

use super::endpoint::Slot;

/// These are set aside at the start, so that a transfer can still be copied when the program has
/// used up `ulimit -l`.
pub const FEWEST: usize = 8;
const MOST: usize = 512;

/// Which bounce buffers are free. Each keeps its slot and its registration for good.
pub struct Bounces {
    pub free: Vec<Slot>,
    /// How many more may be made.
    left: usize,
}

impl Bounces {
    pub fn new() -> Self {
        Self {
            free: Vec::new(),
            left: MOST,
        }
    }

    pub fn may_grow(&self) -> bool {
        self.left > 0
    }

    pub fn add(&mut self, slot: Slot) {
        self.free.push(slot);
        self.left -= 1;
    }

    /// After one failure there is no more room to pin, and trying again is dear.
    pub fn stop_growing(&mut self) {
        self.left = 0;
    }

    /// Injected records are outside any peer's window, so they may take only half.
    #[inline]
    pub fn has_plenty(&self) -> bool {
        self.free.len() + self.left > MOST / 2
    }
}
