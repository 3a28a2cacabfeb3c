//! Decides whom a close waits for, and when it gives up. It has no clock.
//!
//! A close waits for as long as data is undelivered to a peer that could still take it, whether
//! that peer is busy or stopped. Only a `close_timeout` that the user has set cuts such a wait short.

use std::time::Duration;

/// How long a peer that loses nothing by our leaving gets to acknowledge our `Close`.
const GRACE: Duration = Duration::from_millis(250);
/// How long nothing must move before peers that need not or cannot answer are given up.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// After this long the user is told whom we wait for.
const LONG_WAIT: Duration = Duration::from_secs(60);
/// Judging the peers reads `/proc` and walks every request, so it is not done on every poll.
const REVIEW_INTERVAL: Duration = Duration::from_millis(50);

/// What a closing worker still lacks of one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outstanding {
    /// A request with it is unfinished, or a record that it waits for has not left.
    Requests,
    /// A network may still hold our finished sends, and may discard them when it closes.
    Delivery,
    /// Only its answer to our `Close` over a network.
    Acknowledgement,
    /// The same from a rank of our job on this host. It can read our memory after we have gone,
    /// but may still be sending.
    SiblingAcknowledgement,
}

/// What can be expected of a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prospect {
    /// It runs, or is stopped and may be continued.
    MayAnswer,
    /// It may be driven by the very thread that is closing us.
    InThisProcess,
    /// It has gone, or runs and has shown that it will take nothing more.
    None,
}

/// What a close does after a look at its peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseStep {
    Wait,
    /// Say whom we wait for, and wait on. It comes once.
    Complain,
    /// Give up whoever is still awaited.
    End,
}

/// The state of one close. Times count from its start.
pub struct CloseWait {
    /// The user's `close_timeout`.
    limit: Option<Duration>,
    reviewed_at: Duration,
    /// For how long nothing has moved while no awaited peer was worth waiting for.
    stall: Duration,
    fingerprint: u64,
    has_complained: bool,
}

impl CloseWait {
    pub fn new(limit: Option<Duration>) -> Self {
        Self {
            limit,
            reviewed_at: Duration::ZERO,
            stall: Duration::ZERO,
            fingerprint: 0,
            has_complained: false,
        }
    }

    pub fn is_review_due(&self, now: Duration) -> bool {
        now >= self.reviewed_at + REVIEW_INTERVAL || self.limit.is_some_and(|limit| now >= limit)
    }

    /// Whether the close is held up by a peer, given whether that is in this process.
    pub fn awaits(
        &self,
        now: Duration,
        lack: Outstanding,
        is_in_this_process: impl FnOnce() -> bool,
    ) -> bool {
        let is_in_grace = now < self.limit.map_or(GRACE, |limit| limit.min(GRACE));
        match lack {
            Outstanding::Requests => true,
            Outstanding::SiblingAcknowledgement => is_in_grace,
            _ => is_in_grace || !is_in_this_process(),
        }
    }

    /// `awaited` must not be empty. `fingerprint` changes whenever anything moves.
    pub fn review(
        &mut self,
        now: Duration,
        mut awaited: impl Iterator<Item = (Outstanding, Prospect)>,
        fingerprint: u64,
    ) -> CloseStep {
        // When a whole job is suspended, we may wake long after, and just before the peer.
        let elapsed = (now - self.reviewed_at).min(10 * REVIEW_INTERVAL);
        let has_moved = std::mem::replace(&mut self.fingerprint, fingerprint) != fingerprint;
        let is_worth_waiting = awaited.any(|(lack, prospect)| {
            matches!(lack, Outstanding::Requests | Outstanding::Delivery)
                && prospect == Prospect::MayAnswer
        });
        self.reviewed_at = now;
        self.stall = match has_moved || is_worth_waiting {
            true => Duration::ZERO,
            false => self.stall + elapsed,
        };
        if self
            .limit
            .map_or(self.stall >= PATIENCE, |limit| now >= limit)
        {
            return CloseStep::End;
        }
        match now >= LONG_WAIT && !std::mem::replace(&mut self.has_complained, true) {
            true => CloseStep::Complain,
            false => CloseStep::Wait,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Outstanding::*;
    use super::Prospect::{InThisProcess, MayAnswer};
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    /// When a close ends, if within an hour, and when it complained. `peers` also gives the
    /// fingerprint.
    fn run(
        limit: Option<Duration>,
        peers: impl Fn(Duration) -> (Vec<(Outstanding, Prospect)>, u64),
    ) -> (Option<Duration>, Vec<Duration>) {
        let (mut wait, mut complaints) = (CloseWait::new(limit), Vec::new());
        let times = (0..).map(|reviews| REVIEW_INTERVAL * reviews);
        for now in times.take_while(|&now| now < HOUR) {
            let (mut awaited, fingerprint) = peers(now);
            awaited
                .retain(|&(lack, prospect)| wait.awaits(now, lack, || prospect == InThisProcess));
            if awaited.is_empty() {
                return (Some(now), complaints);
            }
            if wait.is_review_due(now) {
                match wait.review(now, awaited.into_iter(), fingerprint) {
                    CloseStep::End => return (Some(now), complaints),
                    CloseStep::Complain => complaints.push(now),
                    CloseStep::Wait => {}
                }
            }
        }
        (None, complaints)
    }

    #[test]
    fn a_close_waits_for_undelivered_data_and_no_longer() {
        for (lack, prospect, end) in [
            (Requests, MayAnswer, None),
            (Delivery, MayAnswer, None),
            (Acknowledgement, MayAnswer, Some(PATIENCE)),
            (SiblingAcknowledgement, MayAnswer, Some(GRACE)),
            (Requests, Prospect::None, Some(PATIENCE)),
            (Requests, InThisProcess, Some(PATIENCE)),
            (Delivery, InThisProcess, Some(GRACE)),
        ] {
            let ended = run(None, |_| (vec![(lack, prospect)], 0)).0;
            assert_eq!(ended, end, "{lack:?} {prospect:?}");
        }
    }

    #[test]
    fn a_long_wait_is_explained_once_after_a_minute() {
        let peers = vec![(Requests, Prospect::None), (Requests, MayAnswer)];
        assert_eq!(run(None, |_| (peers.clone(), 0)), (None, vec![LONG_WAIT]));
    }

    #[test]
    fn the_users_limit_replaces_our_patience() {
        for limit in [Duration::ZERO, 20 * PATIENCE].map(Some) {
            for prospect in [MayAnswer, Prospect::None] {
                assert_eq!(run(limit, |_| (vec![(Requests, prospect)], 0)).0, limit);
            }
        }
    }

    #[test]
    fn progress_or_a_peer_worth_waiting_for_starts_the_five_seconds_again() {
        let (first, second) = (Duration::from_secs(4), Duration::from_secs(8));
        let peers = |now| {
            let prospect = if now == first {
                MayAnswer
            } else {
                Prospect::None
            };
            (vec![(Requests, prospect)], u64::from(now >= second))
        };
        assert_eq!(run(None, peers).0, Some(second + PATIENCE));
    }

    #[test]
    fn time_spent_suspended_does_not_count() {
        let awaited = [(Requests, Prospect::None)].into_iter();
        assert_ne!(
            CloseWait::new(None).review(HOUR, awaited, 0),
            CloseStep::End
        );
    }
}
