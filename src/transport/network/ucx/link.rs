//! Everything under way with one peer.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::address::Address;
use super::library::sys;
use super::worker::{Endpoint, EndpointId, Failure, Started, Worker, outcome};
use crate::engine::{Handoff, Listener, Loss, Moved, PeerId, TransferId};
use crate::region::Region;

/// Bounds on what waits inside UCX for one peer.
const HELD_RECORDS: usize = 64;
const OFFERS: usize = 16;

/// How long a loss may wait for the peer's last records to be read, and its requests to end.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub struct Link {
    pub peer: PeerId,
    address: Address,
    state: State,
    /// Made on first use.
    endpoint: Option<Endpoint>,
    /// Whether a record has ever got through, either way.
    was_reached: bool,
    pub sequence: u32,
    /// Bytes sent as records.
    pub sent: usize,
    /// Whether the network has this link on its list of those to visit.
    pub is_listed: bool,
    held: VecDeque<(Started, Vec<u8>)>,
    unoffered: VecDeque<(TransferId, Region, u64)>,
    /// UCX may read an offer's ticket late, so it lives on the heap.
    sends: Vec<(TransferId, Started, Vec<u8>)>,
    receives: Vec<(TransferId, Started)>,
}

enum State {
    Open,
    /// Out of reach, but the listener has yet to hear of it.
    Failing(Loss, Instant),
    Lost,
}

impl Link {
    pub fn new(peer: PeerId, address: Address) -> Self {
        Self {
            peer,
            address,
            state: State::Open,
            endpoint: None,
            was_reached: false,
            sequence: 0,
            sent: 0,
            is_listed: false,
            held: VecDeque::new(),
            unoffered: VecDeque::new(),
            sends: Vec::new(),
            receives: Vec::new(),
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.state, State::Lost)
    }

    pub fn is_full(&self) -> bool {
        self.held.len() >= HELD_RECORDS && self.is_open()
    }

    pub fn uses(&self, id: EndpointId) -> bool {
        self.endpoint.as_ref().map(Endpoint::id) == Some(id)
    }

    pub fn is_connected(&self) -> bool {
        self.endpoint.is_some() && self.is_open()
    }

    /// Whether records or transfers still need polling.
    pub fn has_traffic(&self) -> bool {
        self.has_requests() || !self.unoffered.is_empty()
    }

    fn has_requests(&self) -> bool {
        let has_transfers = !self.sends.is_empty() || !self.receives.is_empty();
        has_transfers || (!self.held.is_empty() && !self.is_lost())
    }

    /// Notes a record from the peer. Returns whether the link needs a visit to connect, as only
    /// an endpoint of our own hears of the peer's death.
    pub fn heard(&mut self) -> bool {
        self.was_reached = true;
        self.endpoint.is_none()
    }

    /// Sends `record[..len]`. If UCX holds on to the buffer, an empty one is left in its place.
    pub fn send_record(&mut self, worker: &Worker, record: &mut Vec<u8>, len: usize) -> Handoff {
        let Some(endpoint) = self.connected(worker) else {
            return Handoff::Held;
        };
        // SAFETY: unless the send is over, the buffer joins `held`, which it leaves only when the
        // request has ended or the worker is gone.
        let started = unsafe { endpoint.send_record(&record[..len]) };
        self.sent = self.sent.saturating_add(len);
        if matches!(started, Ok(None)) && self.held.is_empty() {
            self.was_reached = true;
            return Handoff::Gone;
        }
        self.held.push_back((started, std::mem::take(record)));
        Handoff::Held
    }

    pub fn send_bulk(&mut self, worker: &Worker, transfer: TransferId, from: Region, ticket: u64) {
        self.unoffered.push_back((transfer, from, ticket));
        self.make_offers(worker);
    }

    pub fn receiving(&mut self, transfer: TransferId, started: Started) {
        self.receives.push((transfer, started));
    }

    pub fn flush(&self) -> Option<Started> {
        self.endpoint.as_ref().map(Endpoint::flush)
    }

    /// The peer said goodbye, which explains any failure that its leaving has caused.
    pub fn left(&mut self) {
        if !self.is_lost() {
            self.state = State::Failing(Loss::Closed, Instant::now());
        }
    }

    pub fn fail(&mut self, worker: &Worker, failure: Failure) {
        if !self.is_open() {
            return;
        }
        let why = worker.explain(failure);
        let text = match self.was_reached {
            true => format!("it died or its UCX connection broke: {why}"),
            false => format!(
                "UCX could not reach it: {why}; check that it is running, \
                 and set UCX_NET_DEVICES to a device that joins both hosts"
            ),
        };
        self.state = State::Failing(Loss::Failed(text), Instant::now());
    }

    /// Reports what has ended, and returns whether the link needs another visit. `is_drained`
    /// says that the worker has nothing more to deliver for now.
    pub fn visit(
        &mut self,
        worker: &Worker,
        is_drained: bool,
        spare: &mut Vec<Vec<u8>>,
        listener: &mut dyn Listener,
    ) -> bool {
        self.connected(worker);
        self.settle(worker, spare, listener);
        self.end_transfers(listener);
        self.make_offers(worker);
        if let State::Failing(loss, since) = &self.state {
            let is_over = is_drained && !self.has_requests();
            if !is_over && since.elapsed() < LAST_WORDS {
                return true;
            }
            listener.lost(self.peer, loss.clone());
            self.state = State::Lost;
        }
        if self.is_lost() {
            self.disconnect();
            self.end_transfers(listener);
        }
        self.has_traffic()
    }

    /// Closes the endpoint by force and gives up its requests. UCX may still point into the held
    /// records, so they stay.
    pub fn disconnect(&mut self) {
        self.state = State::Lost;
        self.endpoint = None;
        let held = self.held.iter_mut().map(|(started, _)| started);
        let sends = self.sends.iter_mut().map(|(_, started, _)| started);
        let receives = self.receives.iter_mut().map(|(_, started)| started);
        for started in held.chain(sends).chain(receives) {
            *started = Err(sys::UCS_ERR_CANCELED);
        }
    }

    fn connected(&mut self, worker: &Worker) -> Option<&Endpoint> {
        if self.endpoint.is_none() && self.is_open() {
            match worker.endpoint(&self.address) {
                Ok(endpoint) => self.endpoint = Some(endpoint),
                Err(failure) => self.fail(worker, failure),
            }
        }
        self.endpoint.as_ref().filter(|_| self.is_open())
    }

    fn settle(&mut self, worker: &Worker, spare: &mut Vec<Vec<u8>>, listener: &mut dyn Listener) {
        let mut count = 0;
        while !self.is_lost()
            && let Some(outcome) = self.held.front().and_then(|(started, _)| outcome(started))
        {
            spare.extend(self.held.pop_front().map(|(_, record)| record));
            match outcome {
                Ok(()) => count += 1,
                Err(failure) => self.fail(worker, failure),
            }
        }
        if count > 0 {
            self.was_reached = true;
            listener.settled(self.peer, count);
        }
    }

    fn make_offers(&mut self, worker: &Worker) {
        while self.sends.len() < OFFERS
            && let Some(&(transfer, from, ticket)) = self.unoffered.front()
            && let Some(endpoint) = self.connected(worker)
        {
            let ticket = ticket.to_le_bytes().to_vec();
            // SAFETY: the ticket stays in `sends` until the request has ended or been cancelled.
            let started = unsafe { endpoint.send_bulk(&ticket, from) };
            self.sends.push((transfer, started, ticket));
            self.unoffered.pop_front();
        }
    }

    fn end_transfers(&mut self, listener: &mut dyn Listener) {
        let ended = |started: &Started| {
            outcome(started).map(|outcome| outcome.map_or(Moved::Failed, |()| Moved::Whole))
        };
        self.sends.retain(|(transfer, started, _)| {
            let report = |moved| listener.bulk_sent(*transfer, moved);
            ended(started).map(report).is_none()
        });
        self.receives.retain(|(transfer, started)| {
            let report = |moved| listener.bulk_received(*transfer, moved);
            ended(started).map(report).is_none()
        });
        if self.is_lost() {
            for (transfer, ..) in self.unoffered.drain(..) {
                listener.bulk_sent(transfer, Moved::Failed);
            }
        }
    }
}
