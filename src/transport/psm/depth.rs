//! How many receives to keep posted.
//!
//! The library fills them in the order posted, so with few of them the buffers stay in the cache.
//! But a message that finds none is copied once more. So their number follows the recent bursts.

use super::library::INBOX_BUFFERS;

/// PSM2 hashes its receives beyond 64, but in a long burst that costs less than copying twice.
const DEEPEST: usize = INBOX_BUFFERS;

/// Shorter bursts than the depth allows for, before it falls by an eighth.
const PATIENCE: u32 = 8;

/// The number of receives wanted, and the bursts that it follows.
pub struct Depth {
    /// How many are wanted besides the first.
    spare: u8,
    burst: usize,
    short_bursts: u32,
}

impl Depth {
    pub fn new() -> Self {
        Self {
            spare: 0,
            burst: 0,
            short_bursts: 0,
        }
    }

    #[inline(always)]
    pub fn spare(&self) -> u8 {
        self.spare
    }

    #[inline(always)]
    pub fn note_arrival(&mut self) {
        self.burst += 1;
    }

    /// An answer ends a burst, though the next may follow with no pause.
    #[inline(always)]
    pub fn note_send(&mut self) {
        if self.burst > 1 {
            self.end_burst();
        }
        self.burst = 0;
    }

    #[cold]
    fn end_burst(&mut self) {
        self.note_pause();
    }

    /// Call when the library has nothing more.
    #[inline(always)]
    pub fn note_pause(&mut self) {
        let wanted = usize::from(self.spare) + 1;
        let wanted = match std::mem::take(&mut self.burst) {
            0 => return,
            burst if burst >= wanted => burst.min(DEEPEST),
            _ if self.short_bursts < PATIENCE => return self.short_bursts += 1,
            burst => burst.max(wanted * 7 / 8),
        };
        (self.spare, self.short_bursts) = ((wanted - 1) as u8, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_rises_at_once_and_falls_slowly_but_never_to_nothing() {
        let mut depth = Depth::new();
        let mut after = |bursts: usize, length: usize| {
            for _ in 0..bursts {
                (0..length).for_each(|_| depth.note_arrival());
                depth.note_pause();
            }
            usize::from(depth.spare()) + 1
        };
        assert_eq!(after(1, 1000), DEEPEST);
        assert_eq!(after(1000, 0), DEEPEST);
        assert_eq!(after(4, 1), DEEPEST);
        assert_eq!(after(1000, 5), 5);
        assert_eq!(after(1000, 1), 1);
    }

    #[test]
    fn bursts_that_are_answered_do_not_add_up_though_there_is_no_pause() {
        for length in [1, 64] {
            let mut depth = Depth::new();
            for _ in 0..100 {
                (0..length).for_each(|_| depth.note_arrival());
                depth.note_send();
            }
            depth.note_pause();
            assert_eq!(depth.spare(), length - 1);
        }
    }
}
