//! Decides when a peer is lost, by knocking on the doors of those that have gone quiet.
//!
//! Only peers that have been used are watched, a few at a time, so the cost is the same in a job
//! of any size. Time counts only while this process polls: its own absence proves nothing.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::door::{Answer, Door, Knock};
use crate::engine::PeerId;

/// The time between visits to a peer. A death is known after three or four.
const PACE: Duration = Duration::from_millis(600);
const CLOSING_PACE: Duration = Duration::from_millis(20);
const TICKS_PER_VISIT: u32 = 6;
const KNOCKS_AT_ONCE: usize = 32;
const KNOCK_PATIENCE: Duration = Duration::from_secs(2);

pub struct Watch {
    door: Option<Door>,
    timeout: Duration,
    pace: Duration,
    last_tick: Instant,
    clock: Duration,
    /// Each watched peer is in one of these, with the time when it was put there.
    resting: VecDeque<(PeerId, Duration)>,
    knocking: Vec<(PeerId, Duration, Knock)>,
}

/// What is known of one peer's health.
pub struct Health {
    door: Option<SocketAddr>,
    /// Whether a refusal at the door is the peer's own, and not a firewall's.
    trusts_door: bool,
    is_watched: bool,
    /// Whether the provider has ever got through.
    is_reached: bool,
    has_answered: bool,
    /// Whether anything has come since the last visit.
    is_heard: bool,
    unanswered: Duration,
    /// Why it will be lost, once its last records have had time to arrive.
    doom: Option<String>,
    /// Whether it is doomed only by silence, so that its traffic might yet resume.
    may_return: bool,
    is_lost: bool,
}

impl Watch {
    pub fn new(door: Option<Door>, timeout: Duration) -> Self {
        Self {
            door,
            timeout,
            pace: PACE,
            last_tick: Instant::now(),
            clock: Duration::ZERO,
            resting: VecDeque::new(),
            knocking: Vec::new(),
        }
    }

    #[inline]
    pub fn include(&mut self, peer: PeerId, health: &mut Health) {
        if !health.is_watched {
            health.is_watched = true;
            self.resting.push_back((peer, self.clock));
        }
    }

    pub fn watched(&self) -> usize {
        self.resting.len() + self.knocking.len()
    }

    /// No more records are wanted, so there is no need to wait for a peer's last ones.
    pub fn hurry(&mut self) {
        self.pace = CLOSING_PACE;
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.last_tick.elapsed() >= self.pace / TICKS_PER_VISIT
    }

    /// Returns the peers that are now lost, and why.
    #[cold]
    pub fn tick(&mut self, peers: &mut impl Patients) -> Vec<(PeerId, String)> {
        self.clock += self.last_tick.elapsed().min(self.pace);
        self.last_tick = Instant::now();
        self.door.iter().for_each(Door::sweep);
        for (peer, since, knock) in std::mem::take(&mut self.knocking) {
            let is_overdue = self.clock - since >= KNOCK_PATIENCE.min(self.timeout);
            match knock.answer().or(is_overdue.then_some(Answer::None)) {
                Some(answer) => self.conclude(peer, peers.health(peer), answer, since),
                None => self.knocking.push((peer, since, knock)),
            }
        }
        let mut lost = Vec::new();
        while self.knocking.len() < KNOCKS_AT_ONCE
            && let Some(&(peer, since)) = self.resting.front()
            && self.clock - since >= self.pace
        {
            self.resting.pop_front();
            lost.extend(self.visit(peer, peers.health(peer)).map(|why| (peer, why)));
        }
        lost
    }

    fn visit(&mut self, peer: PeerId, health: &mut Health) -> Option<String> {
        if std::mem::take(&mut health.is_heard) {
            health.unanswered = Duration::ZERO;
            self.resting.push_back((peer, self.clock));
            return None;
        }
        if let Some(why) = health.doom.take() {
            health.is_lost = true;
            return Some(why);
        }
        match health.door.map_or(Ok(Err(Answer::None)), Knock::start) {
            Ok(Ok(knock)) => self.knocking.push((peer, self.clock, knock)),
            Ok(Err(answer)) => self.conclude(peer, health, answer, self.clock),
            // Being short of files here says nothing about the peer.
            Err(_) => self.resting.push_back((peer, self.clock)),
        }
        None
    }

    fn conclude(&mut self, peer: PeerId, health: &mut Health, answer: Answer, since: Duration) {
        health.learn(answer, self.clock - since + self.pace, self.timeout);
        self.resting.push_back((peer, self.clock));
    }
}

/// Wherever the peers' health is kept.
pub trait Patients {
    fn health(&mut self, peer: PeerId) -> &mut Health;
}

impl Health {
    /// `shares_path` says that the provider's traffic meets the same firewalls as a knock.
    pub fn new(door: Option<SocketAddr>, shares_path: bool) -> Self {
        Self {
            door,
            trusts_door: shares_path,
            is_watched: false,
            is_reached: false,
            has_answered: false,
            is_heard: false,
            unanswered: Duration::ZERO,
            doom: None,
            may_return: false,
            is_lost: false,
        }
    }

    #[inline]
    pub fn hear(&mut self) {
        (self.is_heard, self.is_reached) = (true, true);
    }

    #[inline]
    pub fn reach(&mut self) {
        self.is_reached = true;
    }

    pub fn condemn(&mut self, why: String) {
        self.doom.get_or_insert(why);
    }

    #[inline]
    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    pub fn may_return(&self) -> bool {
        self.may_return
    }

    /// Whether anything more should be sent to it.
    #[inline]
    pub fn is_sound(&self) -> bool {
        self.doom.is_none() && !self.is_lost
    }

    fn learn(&mut self, answer: Answer, waited: Duration, timeout: Duration) {
        const CHECK: &str = "check the network and any firewall, and choose an interface that all \
                             hosts share with FI_TCP_IFACE or FI_UDP_IFACE";
        let at = |door: SocketAddr| format!(" at {}", door.ip());
        let place = || self.door.map(at).unwrap_or_default();
        match answer {
            Answer::Present => {
                (self.has_answered, self.trusts_door) = (true, true);
                self.unanswered = Duration::ZERO;
            }
            Answer::Absent if self.trusts_door && (self.is_reached || self.has_answered) => {
                self.condemn("its process has ended".into());
            }
            Answer::Absent if self.trusts_door => {
                let place = place();
                self.condemn(format!(
                    "it is not{place}, or its process has ended; {CHECK}"
                ));
            }
            // The provider gets through where knocks never have, so their silence means nothing.
            _ if self.is_reached && !self.has_answered => {}
            _ if self.unanswered + waited < timeout => self.unanswered += waited,
            _ => {
                let (place, seconds) = (place(), timeout.as_secs_f64());
                self.may_return = true;
                self.condemn(format!(
                    "it has not answered{place} for {seconds} s; {CHECK}, or raise connect_timeout"
                ));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::Answer::{Absent, None as Silent, Present};
    use super::*;

    /// Each answer takes a second, and the timeout is three.
    #[rstest]
    #[case::slow(true, false, &[Present; 9], None)]
    #[case::dead(true, true, &[Absent], Some("its process has ended"))]
    #[case::wrong_address(true, false, &[Absent], Some("it is not at 127.0.0.1"))]
    #[case::unreachable(true, false, &[Silent; 3], Some("it has not answered at 127.0.0.1 for 3 s"))]
    #[case::cut_off(true, true, &[Present, Silent, Silent, Silent], Some("it has not answered"))]
    #[case::brief_outages(true, true, &[Present, Silent, Silent, Present, Silent, Silent], None)]
    #[case::door_behind_a_firewall(true, true, &[Silent; 9], None)]
    #[case::rdma_past_a_firewall(false, true, &[Absent; 9], None)]
    #[case::dead_on_rdma(false, true, &[Present, Absent], Some("its process has ended"))]
    fn answers_lead_to_a_verdict(
        #[case] shares_path: bool,
        #[case] is_reached: bool,
        #[case] answers: &[Answer],
        #[case] verdict: Option<&str>,
    ) {
        let mut health = Health::new(Some(([127, 0, 0, 1], 1).into()), shares_path);
        health.is_reached = is_reached;
        for &answer in answers {
            assert!(health.is_sound());
            health.learn(answer, Duration::from_secs(1), Duration::from_secs(3));
        }
        let why = health.doom.as_deref();
        assert_eq!(why.is_some(), verdict.is_some(), "{why:?}");
        assert!(
            why.unwrap_or("").starts_with(verdict.unwrap_or("")),
            "{why:?}"
        );
    }
}
