//! Everything under way with one peer.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::address::Address;
use super::library::sys;
use super::request::{Failure, Started, outcome};
use super::tail::{Sends, Tail};
use super::worker::{Endpoint, EndpointId, Worker};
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
    /// Bytes of records and transfers from the peer. Each record of ours tells it the number.
    pub received: u64,
    pub tail: Tail,
    is_socket: bool,
    /// Whether the network has this link on its list of those to visit.
    pub is_listed: bool,
    held: VecDeque<(Started, Vec<u8>)>,
    unoffered: VecDeque<(TransferId, Region, u64)>,
    /// UCX may read an offer's ticket late, so it lives on the heap.
    sends: Vec<(TransferId, Started, Vec<u8>)>,
    receives: Vec<(TransferId, Started, usize)>,
}

enum State {
    Open,
    /// Out of reach, but the listener has yet to hear of it.
    Failing(Loss, Instant),
    Lost,
}

impl Link {
    pub fn new(peer: PeerId, address: Address, is_socket: bool) -> Self {
        Self {
            peer,
            address,
            state: State::Open,
            endpoint: None,
            was_reached: false,
            sequence: 0,
            received: 0,
            tail: Tail::default(),
            is_socket,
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
        self.has_requests() || self.tail.is_waiting() || !self.unoffered.is_empty()
    }

    fn has_requests(&self) -> bool {
        let has_transfers = !self.sends.is_empty() || !self.receives.is_empty();
        has_transfers || (!self.held.is_empty() && !self.is_lost())
    }

    /// Notes a record from the peer. Returns whether the link needs a visit to connect, as only
    /// an endpoint of our own hears of the peer's death.
    pub fn heard(&mut self, len: usize, confirmed: u64) -> bool {
        self.received += len as u64;
        self.tail.confirmed = self.tail.confirmed.max(confirmed);
        self.was_reached = true;
        self.endpoint.is_none()
    }

    /// Sends `record[..len]`. If UCX holds on to the buffer, an empty one is left in its place.
    pub fn send_record(&mut self, worker: &Worker, record: &mut Vec<u8>, len: usize) -> Handoff {
        let Some(endpoint) = self.connected(worker) else {
            return Handoff::Pending;
        };
        // SAFETY: unless the send is over, the buffer joins `held`, which it leaves only when the
        // request has ended or the worker is gone.
        let started = unsafe { endpoint.send_record(&record[..len]) };
        self.tail.sent += len as u64;
        if matches!(started, Ok(None)) && self.held.is_empty() {
            self.was_reached = true;
            if self.has_room() && !self.tail.is_waiting() {
                return Handoff::Inline;
            }
            self.tail.unproven.records += 1;
            return Handoff::Pending;
        }
        self.held.push_back((started, std::mem::take(record)));
        Handoff::Pending
    }

    pub fn send_bulk(&mut self, worker: &Worker, transfer: TransferId, from: Region, ticket: u64) {
        self.unoffered.push_back((transfer, from, ticket));
        self.make_offers(worker);
    }

    pub fn receiving(&mut self, transfer: TransferId, started: Started, len: usize) {
        self.receives.push((transfer, started, len));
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
        self.collect_records(worker, spare);
        self.end_transfers(listener);
        self.settle(worker, listener);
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
        self.tail.unproven = self.tail.take();
        let held = self.held.iter_mut().map(|(started, _)| started);
        let sends = self.sends.iter_mut().map(|(_, started, _)| started);
        let receives = self.receives.iter_mut().map(|(_, started, _)| started);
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

    /// Whether the device has certainly taken all of what UCX calls sent.
    fn has_room(&self) -> bool {
        !self.is_socket || self.tail.is_short()
    }

    fn collect_records(&mut self, worker: &Worker, spare: &mut Vec<Vec<u8>>) {
        while !self.is_lost()
            && let Some(outcome) = self.held.front().and_then(|(started, _)| outcome(started))
        {
            spare.extend(self.held.pop_front().map(|(_, record)| record));
            match outcome {
                Ok(()) => self.tail.unproven.records += 1,
                Err(failure) => self.fail(worker, failure),
            }
        }
    }

    fn settle(&mut self, worker: &Worker, listener: &mut dyn Listener) {
        let proven = match (&self.state, &self.endpoint) {
            // It would not have left in good order while still waiting for these.
            (State::Failing(Loss::Closed, _), _) => Ok(self.tail.take()),
            (State::Open, _) if self.has_room() => Ok(self.tail.take()),
            (State::Open, Some(endpoint)) => self.tail.prove(endpoint),
            _ => return,
        };
        let Sends { records, transfers } = match proven {
            Ok(sends) => sends,
            Err(failure) => return self.fail(worker, failure),
        };
        if records > 0 {
            self.was_reached = true;
            listener.settled(self.peer, records);
        }
        for transfer in transfers {
            listener.bulk_sent(transfer, Moved::Whole);
        }
    }

    fn make_offers(&mut self, worker: &Worker) {
        while self.sends.len() < OFFERS
            && let Some(&(transfer, from, ticket)) = self.unoffered.front()
            && let Some(endpoint) = self.connected(worker)
        {
            let ticket = ticket.to_le_bytes().to_vec();
            // SAFETY: the ticket stays in `sends` until the request has ended or been cancelled.
            let started = unsafe { endpoint.send_bulk(worker, &ticket, from) };
            self.sends.push((transfer, started, ticket));
            self.unoffered.pop_front();
            self.tail.sent += from.size() as u64;
        }
    }

    fn end_transfers(&mut self, listener: &mut dyn Listener) {
        self.sends.retain(|&(transfer, ref started, _)| {
            match outcome(started) {
                Some(Ok(())) => self.tail.unproven.transfers.push(transfer),
                Some(Err(_)) => listener.bulk_sent(transfer, Moved::Failed),
                None => return true,
            }
            false
        });
        self.receives.retain(|&(transfer, ref started, len)| {
            let Some(outcome) = outcome(started) else {
                return true;
            };
            self.received += len as u64;
            listener.bulk_received(transfer, outcome.map_or(Moved::Failed, |()| Moved::Whole));
            false
        });
        if self.is_lost() {
            let unoffered = self.unoffered.drain(..).map(|(transfer, ..)| transfer);
            for transfer in unoffered.chain(self.tail.take().transfers) {
                listener.bulk_sent(transfer, Moved::Failed);
            }
        }
    }
}
