//! Judges a peer by what its kernel says to probes.
//!
//! A library says "try again" alike for a peer that is dead, out of reach, busy or stopped. So
//! each rank keeps a TCP port open. Its kernel accepts connections there for as long as the
//! process exists, and refuses them from then on. A firewall can refuse or drop them too, so bad
//! news counts only from a port, or a host, that has answered before.

use std::net::SocketAddr;
use std::time::Duration;

use crate::transport::network::Answer;

/// How long a peer has to answer a ping after its port, which has never answered, refused.
const PING_PATIENCE: Duration = Duration::from_secs(2);

/// What is known of whether a peer is there.
#[derive(Default)]
pub struct Health {
    pub port: Option<SocketAddr>,
    /// Whether the fabric has ever got through, either way.
    pub is_reached: bool,
    /// Whether anything has come since the last visit.
    pub is_heard: bool,
    pub has_answered: bool,
    /// Whether its process is known to have ended.
    pub is_gone: bool,
    pub is_probed: bool,
    /// When the first of the probes that have failed in a row began.
    pub troubled_since: Option<Duration>,
    /// Whether the timers have it, and the wait before they next look.
    pub is_visited: bool,
    pub interval: Duration,
    pub watched_until: Duration,
    /// When it was last heard or pinged, while something waited for it.
    pub quiet_since: Duration,
    /// Since when the fabric has refused to connect.
    pub unreached_since: Option<Duration>,
}

/// What a probe's answer is weighed against.
#[derive(Clone, Copy)]
pub struct Evidence {
    /// Whether the fabric's packets meet the same firewalls as a probe.
    pub shares_path: bool,
    /// Whether any port on the peer's host has answered.
    pub has_host_answered: bool,
    /// For how long probes have failed.
    pub waited: Duration,
    pub timeout: Duration,
}

/// What a probe's answer says of its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Alive, or nothing can be told.
    Wait,
    /// Perhaps dead, perhaps behind a firewall: a ping over the fabric may tell.
    Doubt,
    Ended,
    /// Nothing has ever got through, and its address refuses.
    NotThere,
    Silent,
    /// This process could not connect to it even if it were there.
    NoDescriptor,
}

impl Health {
    #[inline(always)]
    pub fn hear(&mut self) {
        (self.is_heard, self.is_reached) = (true, true);
    }

    pub fn judge(&self, answer: Answer, evidence: Evidence) -> Verdict {
        let is_overdue = evidence.waited >= evidence.timeout;
        // With the same path for both, a failed probe explains why the fabric never connected.
        let is_cut_off = evidence.shares_path && !self.is_reached;
        match answer {
            Answer::Accepted => Verdict::Wait,
            Answer::NoDescriptor if is_cut_off && is_overdue => Verdict::NoDescriptor,
            Answer::NoDescriptor => Verdict::Wait,
            Answer::Refused if self.has_answered => Verdict::Ended,
            Answer::Silence if self.has_answered && is_overdue => Verdict::Silent,
            // Whatever holds up new connections may spare the fabric's.
            Answer::Silence if self.has_answered && evidence.waited >= evidence.timeout / 4 => {
                Verdict::Doubt
            }
            _ if self.has_answered || !(evidence.has_host_answered || is_cut_off) => Verdict::Wait,
            Answer::Refused if evidence.waited >= PING_PATIENCE.min(evidence.timeout) => {
                match evidence.has_host_answered {
                    true => Verdict::Ended,
                    false => Verdict::NotThere,
                }
            }
            Answer::Silence if is_overdue => Verdict::Silent,
            Answer::Refused | Answer::Silence => Verdict::Doubt,
        }
    }
}
