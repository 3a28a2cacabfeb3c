//! Finds what a fabric has lost without an error at either end, as when a connection is reset.
//!
//! A missing record shows as a gap before the next one. The last record has no next one, and its
//! receiver may be waiting for any source, so its sender pings: a ping says how many records came
//! before it. Chunks have no numbers, so one that many round trips have passed by is lost.

use std::time::Duration;

use super::control::{Control, is_after};
use super::transfer::Stall;
use super::{Channel, State};
use crate::engine::{Listener, PeerId};
use crate::transport::network::{Fabric, Host};

/// The most links that one tick sweeps, which spreads a large job's pings over some seconds.
const SWEPT_PER_TICK: usize = 256;
/// A library's own rendezvous may take this many round trips to move its first byte.
pub const FEWEST_ROUNDS: u32 = 4;
/// Pings can pass the chunks on an adapter, so those get as long as they would need at this many
/// bytes a second, on top of the timeout.
const SLOWEST_RATE: f64 = 10e6;

/// What the two ends of a link have told each other of their counts.
#[derive(Default)]
pub struct Audit {
    /// How many of our records the peer is known to have.
    confirmed: u32,
    /// How many we had sent at the last sweep.
    swept: u32,
    /// The count that a ping has asked the peer to confirm.
    in_doubt: Option<u32>,
    /// How many records the peer says it has sent, while that is more than have come.
    announced: Option<u32>,
    /// The number of a missing record, and for how long the peer has run without it coming.
    gap: (u32, Duration),
    /// Numbers the round trips, so that the answer to an old ping is not taken for a new one.
    round: u32,
    /// Whether this round has been answered, and whether the peer then had chunks left to send.
    answer: Option<bool>,
}

/// Goes round the links in use, twice in each `connect_timeout`.
#[derive(Default)]
pub struct Sweep {
    pub links: Vec<PeerId>,
    place: usize,
    next_start: Duration,
}

impl Audit {
    /// Whether the peer has sent a record that has not come, though `next_in` have.
    pub fn lacks_any(&mut self, next_in: u32) -> bool {
        self.announced.take_if(|count| !is_after(*count, next_in));
        self.announced.is_some()
    }

    pub fn has_confirmed(&self, count: u32) -> bool {
        self.confirmed == count
    }

    pub fn is_unconfirmed(&self) -> bool {
        self.in_doubt.is_some()
    }
}

impl State {
    /// Packets already on their way will be answered, or fail, just as well.
    pub(super) fn ping(&mut self, peer: PeerId) {
        if self.links[peer].outbox.is_empty() {
            self.demand_answer(peer);
        }
    }

    pub(super) fn demand_answer(&mut self, peer: PeerId) {
        let round = self.links[peer].audit.round;
        self.send_control(peer, Control::Ping { round });
    }

    /// Notes that the peer had sent `count` records before a ping or a pong.
    pub(super) fn note_announced(&mut self, from: PeerId, count: u32) {
        let link = &mut self.links[from];
        if is_after(count, link.audit.announced.unwrap_or(link.next_in)) {
            link.audit.announced = Some(count);
            self.visit_later(from);
        }
    }

    pub(super) fn answer_ping(&mut self, from: PeerId, round: u32) {
        let link = &self.links[from];
        let pong = Control::Pong {
            round,
            received: link.next_in,
            has_unsent: !link.unsent.is_empty(),
        };
        self.send_control(from, pong);
    }

    pub(super) fn note_pong(&mut self, from: PeerId, round: u32, received: u32, has_unsent: bool) {
        self.note_received(from, received);
        let audit = &mut self.links[from].audit;
        if round == audit.round {
            audit.answer = Some(has_unsent);
        }
    }

    /// Notes that the peer has this many of our records.
    pub(super) fn note_received(&mut self, from: PeerId, count: u32) {
        let link = &mut self.links[from];
        link.audit.confirmed = count;
        link.audit.in_doubt.take_if(|it| !is_after(*it, count));
        link.tail.iter_mut().for_each(|tail| tail.note_read(count));
    }
}

impl<F: Fabric, H: Host> Channel<F, H> {
    /// Pings the links that have sent nothing since the last sweep, and are not confirmed.
    pub(super) fn sweep(&mut self, listener: &dyn Listener) {
        let (state, timers) = (&mut self.state, &self.timers);
        let sweep = &mut self.sweep;
        if sweep.place == 0 {
            if timers.clock < sweep.next_start {
                return;
            }
            sweep.next_start = timers.clock + timers.timeout / 2;
        }
        let end = sweep.links.len().min(sweep.place + SWEPT_PER_TICK);
        for &peer in &sweep.links[sweep.place..end] {
            let link = &mut state.links[peer];
            let (sent, is_open, audit) = (link.next_out, link.is_open(), &mut link.audit);
            let is_quiet = std::mem::replace(&mut audit.swept, sent) == sent;
            if !is_open || !listener.needs_delivery(peer) {
                audit.in_doubt = None;
            } else if is_quiet && audit.confirmed != sent && audit.in_doubt.is_none() {
                audit.in_doubt = Some(sent);
                state.demand_answer(peer);
            }
        }
        sweep.place = if end < sweep.links.len() { end } else { 0 };
    }

    /// For each visit to an open link. Time counts only while the peer shows that it runs, and so
    /// could have sent what is missing.
    pub(super) fn audit(&mut self, peer: PeerId, is_heard: bool) {
        let (pace, timeout) = (self.timers.pace, self.timers.timeout);
        if self.audit_credit(peer, timeout.div_duration_f32(pace) as u32 + FEWEST_ROUNDS) {
            // They would take the room that telling the peer needs.
            self.state.discard_packets(peer);
            return self.state.fail_as_gap(peer);
        }
        let mut asks = self.state.abilities.hides_resets && self.audit_transfers(peer);
        let link = &mut self.state.links[peer];
        if !link.has_gap() || link.audit.gap.0 != link.next_in {
            link.audit.gap = (link.next_in, Duration::ZERO);
        } else if is_heard {
            link.audit.gap.1 += pace;
        }
        asks |= is_heard && link.is_in_doubt();
        if link.audit.gap.1 > timeout {
            self.state.fail_as_gap(peer);
        } else if asks {
            self.state.ping(peer);
        }
    }

    /// Returns whether a transfer has stood still since the last visit.
    fn audit_transfers(&mut self, peer: PeerId) -> bool {
        let (state, timers) = (&mut self.state, &self.timers);
        let link = &mut state.links[peer];
        let (round, answer) = (link.audit.round, link.audit.answer.take());
        link.audit.round = round.wrapping_add(answer.is_some().into());
        let fresh = Stall {
            first_round: round.wrapping_add(1),
            rounds: 0,
            allowance: Duration::from_secs_f64(state.bytes_lent as f64 / SLOWEST_RATE),
        };
        let (mut is_stalled, mut is_lost) = (false, false);
        for &key in &link.transfers {
            let transfer = &mut state.transfers[key];
            if !transfer.is_moving() {
                continue;
            }
            let was_passed = answer.is_some_and(|has_unsent| transfer.is_send() || !has_unsent);
            is_stalled |= transfer.stall.is_some();
            let stall = transfer.stall.get_or_insert(fresh);
            stall.rounds += u32::from(was_passed && !is_after(stall.first_round, round));
            is_lost |= stall.rounds > FEWEST_ROUNDS
                && stall.rounds * timers.pace > timers.timeout + stall.allowance;
        }
        if is_lost && !timers.is_closing() {
            state.fail_as_gap(peer);
        }
        is_stalled
    }
}
