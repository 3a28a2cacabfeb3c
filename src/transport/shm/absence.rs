//! Judges by a peer's count of polls whether to wake it, or to finish a transfer without it.

use std::time::{Duration, Instant};

use crate::sys::sync::{PeerActivity, Presence};

/// Between wakings that change nothing, as when the peer is stopped or has no helper.
const SHORTEST_RETRY: Duration = Duration::from_micros(500);
const LONGEST_RETRY: Duration = Duration::from_millis(500);

/// Several times what a fragment takes. Sooner than this we read none of the peer's lines.
const GAP: Duration = Duration::from_micros(10);
/// A peer that polls and serves others is waited for this long.
const LONGEST_STALL: Duration = Duration::from_micros(400);

/// A time in which a peer has held us up.
#[derive(Default)]
pub struct Absence {
    activity: PeerActivity,
    /// For how long it must have been still to be woken, and the step by which that last grew.
    due: Duration,
    step: Duration,
}

/// A time in which one direction of a link has had transfers, and no fragment has passed.
#[derive(Default)]
pub struct TransferStall {
    /// When it began, and when we last read the peer's count.
    times: Option<(Instant, Instant)>,
    activity: PeerActivity,
    is_peer_away: bool,
}

impl Absence {
    pub fn end(&mut self) {
        self.activity = PeerActivity::default();
    }

    /// Returns whether to wake the peer now, and the time until it may be woken next.
    pub fn extend(&mut self, now: Instant, heartbeat: u32, patience: Duration) -> (bool, Duration) {
        let Some(still) = self.activity.still_for(now, heartbeat) else {
            (self.due, self.step) = (patience, patience);
            return (false, patience);
        };
        let is_due = still >= self.due;
        if is_due {
            self.step = (4 * self.step).clamp(SHORTEST_RETRY, LONGEST_RETRY);
            self.due = still + self.step;
        }
        (is_due, self.due - still)
    }
}

impl TransferStall {
    #[inline]
    pub fn end(&mut self) {
        *self = Self::default();
    }

    /// Call when no fragment can pass. Returns whether to go on without the peer.
    pub fn extend(&mut self, now: Instant, peer: &Presence, least: Duration) -> bool {
        let (start, looked_at) = self.times.get_or_insert((now, now));
        if now - *looked_at >= GAP {
            *looked_at = now;
            let is_still = self.activity.still_for(now, peer.heartbeat()).is_some();
            self.is_peer_away = is_still && !peer.is_engaged();
        }
        now - *start
            >= least.max(if self.is_peer_away {
                GAP
            } else {
                LONGEST_STALL
            })
    }

    /// Whether it is more than a gap between two fragments.
    pub fn is_long(&self) -> bool {
        self.times
            .is_some_and(|(start, looked_at)| start != looked_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_still_peer_is_woken_soon_and_then_ever_less_often() {
        let (start, mut absence) = (Instant::now(), Absence::default());
        let mut wakings = |micros: std::ops::Range<u32>, heartbeat: fn(u32) -> u32| {
            let patience = Duration::from_micros(15);
            let at = |micros: u32| start + Duration::from_micros(micros.into());
            Vec::from_iter(
                micros.filter(|&now| absence.extend(at(now), heartbeat(now), patience).0),
            )
        };
        assert!(wakings(0..1000, |now| now / 10).is_empty());
        assert_eq!(wakings(1000..20_000, |_| 0), [1015, 1515, 3515, 11_515]);
        assert_eq!(wakings(20_000..20_100, |_| 1), [20_015]);
    }

    #[test]
    fn a_transfer_waits_longer_for_a_peer_that_polls() {
        let (start, peer) = (Instant::now(), Presence::default());
        let length = |polls: bool| {
            let mut stall = TransferStall::default();
            (0..).map(Duration::from_micros).find(|&now| {
                polls.then(|| peer.beat());
                stall.extend(start + now, &peer, Duration::ZERO)
            })
        };
        assert_eq!(length(false), Some(2 * GAP));
        assert_eq!(length(true), Some(LONGEST_STALL));
        assert_eq!(peer.engaged_in(|| length(false)), Some(LONGEST_STALL));
    }
}
