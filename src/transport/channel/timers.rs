//! What the channel does as time passes: it visits the links that something waits for, and
//! probes those that have gone quiet.
//!
//! Time counts only while this process polls, since its own absence proves nothing.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use super::link::{Cause, Life};
use super::liveness::{Evidence, Verdict};
use super::loss::no_descriptor;
use super::{Channel, State};
use crate::engine::{Listener, PeerId};
use crate::transport::network::{Answer, Host};
use crate::transport::network::{Fabric, Wiring};

/// The least time between visits to a link.
const PACE: Duration = Duration::from_millis(600);
/// Once no more records are wanted, a peer that has left should not hold up the close.
const CLOSING_PACE: Duration = Duration::from_millis(20);
const TICKS_PER_VISIT: u32 = 6;
/// Probes of a peer that keeps answering back off to this.
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);
const WATCH_LAPSE: Duration = Duration::from_secs(2);
/// How long a first probe lasts. After a silence the next waits longer, as a queue may be deep.
const PROBE_PATIENCE: Duration = Duration::from_secs(2);
const PROBES_AT_ONCE: usize = 32;

/// The channel's clock, and what falls due by it.
pub struct Timers {
    /// The time spent polling.
    pub clock: Duration,
    pub pace: Duration,
    pub timeout: Duration,
    last_tick: Duration,
    next_tick: Duration,
    visits: BinaryHeap<Reverse<(Duration, PeerId)>>,
    /// The probes under way, with when each began.
    probes: HashMap<PeerId, Duration>,
    /// The hosts that have been probed, and whether each has ever answered.
    hosts: HashMap<IpAddr, bool>,
    /// Since when this process has had no spare descriptor.
    starved_since: Option<Duration>,
    next_descriptor_check: Duration,
    has_warned: bool,
}

impl Timers {
    pub fn new(now: Duration, timeout: Duration) -> Self {
        Self {
            clock: Duration::ZERO,
            pace: PACE,
            timeout,
            last_tick: now,
            next_tick: now,
            visits: BinaryHeap::new(),
            probes: HashMap::new(),
            hosts: HashMap::new(),
            starved_since: None,
            next_descriptor_check: timeout,
            has_warned: false,
        }
    }

    #[inline(always)]
    pub fn is_due(&self, now: Duration) -> bool {
        now >= self.next_tick
    }

    pub fn hurry(&mut self) {
        (self.pace, self.next_tick) = (CLOSING_PACE, self.last_tick);
        let visits = self.visits.drain();
        self.visits =
            Vec::from_iter(visits.map(|Reverse((_, peer))| Reverse((self.clock, peer)))).into();
    }

    pub fn is_closing(&self) -> bool {
        self.pace == CLOSING_PACE
    }

    pub(super) fn note_watch(&self, state: &mut State, peer: PeerId) {
        if let Some(link) = state.links.get_mut(peer).filter(|link| link.is_open()) {
            link.health.watched_until = self.clock + WATCH_LAPSE;
            state.use_link(peer);
            state.visit_later(peer);
        }
    }
}

impl State {
    #[inline]
    pub(super) fn visit_later(&mut self, peer: PeerId) {
        if !std::mem::replace(&mut self.links[peer].health.is_visited, true) {
            self.to_visit.push(peer);
        }
    }
}

impl<F: Fabric, H: Host> Channel<F, H> {
    /// Probes a host once, while it is surely there, so that its later silence means something.
    pub(super) fn greet(&mut self, peer: PeerId) {
        let port = self.state.links[peer].health.port;
        if port.is_some_and(|port| !self.timers.hosts.contains_key(&port.ip())) {
            self.probe(peer);
        }
    }

    /// The first few hosts are greeted as they are connected, in case a peer there dies before any
    /// traffic. Greeting all would fill the kernel's table of neighbours in a large job.
    pub(super) fn greet_early(&mut self, peer: PeerId) {
        if self.timers.hosts.len() < PROBES_AT_ONCE {
            self.greet(peer);
        }
    }

    /// Does nothing if too many probes are under way: a later visit tries again.
    pub(super) fn probe(&mut self, peer: PeerId) {
        let (health, timers) = (&mut self.state.links[peer].health, &mut self.timers);
        let Some(port) = health.port.filter(|_| !health.is_probed) else {
            return;
        };
        // A greeting is never put off, since there may be no later chance.
        let is_greeting = !timers.hosts.contains_key(&port.ip());
        if timers.probes.len() < PROBES_AT_ONCE * if is_greeting { 4 } else { 1 } {
            health.is_probed = true;
            timers.hosts.entry(port.ip()).or_default();
            timers.probes.insert(peer, timers.clock);
            let waited = (health.troubled_since).map_or(Duration::ZERO, |it| timers.clock - it);
            let patience = waited.min(timers.timeout.saturating_sub(waited));
            let patience = patience.max(PROBE_PATIENCE.min(timers.timeout));
            self.host.probe(peer, port, patience);
        }
    }

    /// Returns whether the listener heard anything.
    #[cold]
    pub(super) fn tick(&mut self, now: Duration, listener: &mut dyn Listener) -> bool {
        let timers = &mut self.timers;
        timers.clock += (now - timers.last_tick).min(timers.pace);
        (timers.last_tick, timers.next_tick) = (now, now + timers.pace / TICKS_PER_VISIT);
        for (peer, answer) in self.host.answers() {
            self.learn(peer, answer);
        }
        if std::mem::take(&mut self.state.has_dropped) {
            // Whose packet it was shows as a gap before that peer's answer.
            for peer in self.state.links.peers_where(|link| link.is_used) {
                self.state.demand_answer(peer);
                self.state.repeat_credit(peer);
            }
        }
        self.sweep(listener);
        self.remind_lost_peers();
        let (clock, pace) = (self.timers.clock, self.timers.pace);
        for peer in self.state.to_visit.drain(..) {
            let health = &mut self.state.links[peer].health;
            (health.interval, health.quiet_since) = (pace, clock);
            self.timers.visits.push(Reverse((clock + pace, peer)));
        }
        let mut has_news = false;
        while let Some(&Reverse((due, peer))) = self.timers.visits.peek()
            && due <= clock
            && self.timers.probes.len() < PROBES_AT_ONCE
        {
            self.timers.visits.pop();
            let is_wanted = match &self.state.links[peer].life {
                Life::Open => self.visit(peer),
                Life::Failing(_) => true,
                Life::Lost(end) => {
                    has_news |= self.reclaim_buffers(peer, clock - end.since, listener);
                    self.state.is_stuck(peer)
                }
            };
            let link = &mut self.state.links[peer];
            link.health.is_visited = is_wanted;
            if is_wanted {
                let backs_off = link.is_open() && !self.timers.is_closing();
                let wait = if backs_off {
                    link.health.interval
                } else {
                    pace
                };
                self.timers.visits.push(Reverse((clock + wait, peer)));
            }
        }
        self.check_descriptors();
        has_news
    }

    /// Returns whether anything still waits for the peer.
    fn visit(&mut self, peer: PeerId) -> bool {
        let (state, timers) = (&mut self.state, &self.timers);
        let link = &mut state.links[peer];
        let is_sending =
            !link.outbox.is_empty() || !link.transfers.is_empty() || !link.is_resolved();
        if !(is_sending || link.is_in_doubt() || timers.clock < link.health.watched_until) {
            link.health.troubled_since = None;
            return false;
        }
        let is_heard = std::mem::take(&mut link.health.is_heard);
        self.audit(peer, is_heard);
        let (health, timers) = (&mut self.state.links[peer].health, &self.timers);
        if is_heard {
            (health.troubled_since, health.interval) = (None, timers.pace);
            health.quiet_since = timers.clock;
            return true;
        }
        // A connection that was reset can lose its last record with no error at either end.
        if health.is_reached && timers.clock - health.quiet_since >= timers.timeout {
            health.quiet_since = timers.clock;
            self.state.ping(peer);
        } else if is_sending && !health.is_reached {
            let since = *health.unreached_since.get_or_insert(timers.clock);
            self.warn_if_unconnected(peer, self.timers.clock - since);
        }
        self.probe(peer);
        true
    }

    fn learn(&mut self, peer: PeerId, answer: Answer) {
        let (state, timers) = (&mut self.state, &mut self.timers);
        // A refusal by the neighbour's port shows only that their host is there.
        let answer = match answer {
            Answer::Refused if !state.links[peer].is_resolved() => Answer::Accepted,
            _ => answer,
        };
        let health = &mut state.links[peer].health;
        let (Some(began), Some(port)) = (timers.probes.remove(&peer), health.port) else {
            return;
        };
        health.is_probed = false;
        if answer == Answer::Accepted {
            timers.hosts.insert(port.ip(), true);
            (health.has_answered, health.troubled_since) = (true, None);
            let longest = LONGEST_INTERVAL.min(timers.timeout / 4).max(PACE);
            health.interval = (2 * health.interval).clamp(PACE, longest);
            return;
        }
        // A greeting concerns a link that nothing waits for.
        if !health.is_visited {
            return;
        }
        health.interval = timers.pace;
        let since = health.troubled_since.get_or_insert(began);
        // A long transfer on a slow link says nothing until it ends, though its bytes keep coming.
        if answer == Answer::Silence
            && timers.clock - *since >= timers.timeout
            && health.is_reached
            && let Some(silence) = self.host.silence_of(port.ip())
        {
            *since = timers.clock.saturating_sub(silence).max(*since);
        }
        let waited = timers.clock - *since;
        let evidence = Evidence {
            shares_path: !matches!(state.abilities.wiring, Wiring::Apart(_)),
            has_host_answered: timers.hosts[&port.ip()],
            waited,
            timeout: timers.timeout,
        };
        let (host, seconds) = (port.ip(), timers.timeout.as_secs_f64());
        let (verdict, remedy) = (health.judge(answer, evidence), &state.abilities.remedy);
        let cause = match verdict {
            Verdict::Wait => return,
            Verdict::Ended if health.has_answered || !health.is_heard => {
                health.is_gone = true;
                Cause::There("its process has ended, or has closed tagmq; see its output".into())
            }
            // The next visit will find that the fabric gets through.
            _ if health.is_heard => return,
            Verdict::Doubt | Verdict::Ended => return state.ping(peer),
            Verdict::NotThere => Cause::There(format!(
                "it is not at {host}, or its process has ended; {remedy}"
            )),
            Verdict::Silent => {
                let advice = match evidence.has_host_answered {
                    true => "check that host and the network".into(),
                    false => format!("check any firewall, {remedy}"),
                };
                Cause::There(format!(
                    "it has not answered at {host} for {seconds} s; {advice}, or raise connect_timeout"
                ))
            }
            Verdict::NoDescriptor => Cause::Here(no_descriptor()),
        };
        state.fail(peer, cause);
    }

    /// A stopped peer looks the same as a broken path, so this fails nothing.
    fn warn_if_unconnected(&mut self, peer: PeerId, waited: Duration) {
        let (link, abilities) = (&self.state.links[peer], &self.state.abilities);
        let (health, is_resolved) = (&link.health, link.is_resolved());
        let is_apart = matches!(abilities.wiring, Wiring::Apart(_));
        if !is_apart && is_resolved || waited < self.timers.timeout || self.timers.has_warned {
            return;
        }
        self.timers.has_warned = true;
        let whom = match health.port {
            Some(port) if health.has_answered && is_resolved => {
                format!("a rank at {}, though TCP has", port.ip())
            }
            Some(port) => format!("a rank at {}", port.ip()),
            None => "a rank".into(),
        };
        let (name, seconds) = (&abilities.name, waited.as_secs());
        self.host.warn(&match is_resolved {
            true => format!(
                "after {seconds} s {name} has not connected to {whom}; unless that rank is stopped, {}",
                abilities.remedy
            ),
            false => format!(
                "after {seconds} s the launcher has not given the address of {whom}; check that its \
                 daemons on both hosts are running"
            ),
        });
    }

    /// A receive from any source names no peer to blame, yet may wait for a connection that
    /// this process cannot accept.
    fn check_descriptors(&mut self) {
        let timers = &mut self.timers;
        if timers.clock < timers.next_descriptor_check {
            return;
        }
        timers.next_descriptor_check = timers.clock + timers.timeout / 2;
        let is_apart = matches!(self.state.abilities.wiring, Wiring::Apart(_));
        if is_apart || timers.has_warned || self.host.has_spare_descriptor() {
            timers.starved_since = None;
        } else if timers.clock - *timers.starved_since.get_or_insert(timers.clock)
            > 2 * timers.timeout
        {
            timers.starved_since = None;
            let mut links = self.state.links.iter();
            if links.any(|link| link.is_open() && !link.health.is_reached) {
                timers.has_warned = true;
                self.host.warn(&no_descriptor().to_string());
            }
        }
    }
}
