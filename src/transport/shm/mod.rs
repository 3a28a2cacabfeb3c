//! Shared memory between processes on one host.
//!
//! Each process owns a segment, in which each peer has a mailbox of its own with a ring. So no
//! peer can fill or block another's way. Short payload travels in the ring, longer payload waits
//! in the sender's staging area, and large transfers may go straight between the two buffers.
//!
//! Four types share the work: `Peers` maps the segments, `Rings` reads, `Payloads` writes, and
//! `Transfers` moves large messages.

mod absence;
mod attention;
mod bounce;
mod cell;
mod chooser;
mod copying;
mod distance;
mod duty;
mod layout;
mod link;
mod liveness;
mod parts;
mod payloads;
mod peers;
mod process;
mod ring;
mod rings;
mod segment;
mod sharing;
mod slot;
mod staging;
mod transfers;
mod tuning;

use std::ptr::NonNull;
use std::time::{Duration, Instant};

pub use duty::Caller;
pub use layout::{BOARD_LEN, MOST_CELLS, VERSION};
pub use link::LinkId;
pub use peers::ShmAddress;

use super::{Fault, Opening, WorkerId};
use crate::engine::{Flow, Header, Injection, Limits, Listener, Loss, Path, PeerId, TransferId};
use crate::sys::EventThread;
use crate::sys::region::Region;
use crate::sys::sync::{Presence, PresenceHandle};
use layout::Head;
use link::LocalLink;
use parts::TransferTicket;
use payloads::Payloads;
use peers::Peers;
use ring::Body;
use rings::Rings;
use transfers::Transfers;
use tuning::Tuning;

/// The shared-memory transport of one worker.
pub struct Shm {
    /// It points into the mappings of `peers`.
    rings: Rings,
    peers: Peers,
    payloads: Payloads,
    /// Boxed, or every poll would work out its address in case of a long record.
    transfers: Box<Transfers>,
    /// Whether a poll has more to do than to read rings.
    has_other_work: bool,
    tuning: Tuning,
}

// SAFETY: the pointers inside lead into mappings that move with it.
unsafe impl Send for Shm {}

impl Shm {
    pub fn open(opening: &Opening<'_>) -> Result<Self, Fault> {
        let tuning = Tuning::choose(opening);
        Ok(Self {
            rings: Rings::default(),
            peers: Peers::open(opening, tuning)?,
            payloads: Payloads::new(&tuning),
            transfers: Box::new(Transfers::new(opening.worker, tuning)),
            has_other_work: false,
            tuning,
        })
    }

    /// Call before giving out the address. From now on the thread's death tells peers that this
    /// process has died, and it hands the segment to those that cannot open it through `/proc`.
    pub fn serve_on(&mut self, events: &EventThread) {
        self.peers.serve_on(events);
    }

    pub fn limits(&self) -> Limits {
        self.tuning.limits
    }

    pub fn address(&self) -> ShmAddress {
        self.peers.address()
    }

    pub fn connect(
        &mut self,
        peer: PeerId,
        worker: WorkerId,
        address: ShmAddress,
    ) -> Result<LinkId, Fault> {
        self.payloads.take_back(self.peers.recycle());
        let id = self.peers.connect(peer, worker, address)?;
        self.transfers.add_link(id.index());
        Ok(id)
    }

    /// The links that have gone. Call it before `connect`, which may use their numbers again.
    pub fn take_departed(&mut self) -> Vec<(PeerId, LinkId)> {
        self.peers.take_departed()
    }

    pub fn presence(&self) -> PresenceHandle {
        self.peers.ours().presence()
    }

    #[inline(always)]
    pub fn presence_of(&self, id: LinkId) -> Option<&Presence> {
        Some(&self.peers.get(id.index())?.segment.head().presence)
    }

    /// Our board, and a handle that keeps it mapped.
    pub fn board(&self) -> (NonNull<u8>, PresenceHandle) {
        self.peers.ours().board()
    }

    pub fn board_of(&self, id: LinkId) -> Option<(NonNull<u8>, PresenceHandle)> {
        Some(self.peers.get(id.index())?.segment.board())
    }

    /// Whether the peer has mapped us, as of our last attempt to send to it.
    pub fn has_connected_to_us(&self, id: LinkId) -> bool {
        (self.peers.get(id.index())).is_some_and(|link| link.send_end.is_some())
    }

    /// Whether the peer is held by a signal or a debugger, as far as we can tell.
    pub fn is_stopped(&self, id: LinkId) -> bool {
        (self.peers.get(id.index())).is_some_and(|link| link.process.is_stopped())
    }

    #[inline(always)]
    pub fn inject(&mut self, id: LinkId, header: Header, bytes: &[u8]) -> Injection {
        let is_sent = self.payloads.post(
            &mut self.peers,
            id.index(),
            bytes.len(),
            #[inline(always)]
            move |space, stores| {
                stores.copy(space, bytes);
                (header, bytes.len())
            },
        );
        (is_sent || self.on_refusal()).into()
    }

    /// As `Wire::send`, but returns whether it was sent.
    #[inline(always)]
    pub fn send(
        &mut self,
        id: LinkId,
        header: Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> bool {
        let fill = move |space: &mut [u8], _| (header, fill(space));
        self.payloads.post(&mut self.peers, id.index(), len, fill) || self.on_refusal()
    }

    /// The cause may be that the peer has gone. Returns false.
    #[inline(always)]
    fn on_refusal(&mut self) -> bool {
        self.has_other_work |= self.peers.suspects_departure();
        false
    }

    /// As `Wire::receive_bulk`.
    pub fn receive_bulk(
        &mut self,
        id: LinkId,
        transfer: TransferId,
        into: Region,
        from: u64,
    ) -> Path {
        let ticket = (self.transfers).receive(&mut self.peers, id.index(), transfer, into, from);
        self.has_other_work |= ticket.is_some();
        ticket.map_or(Path::Stream, |ticket| Path::Direct(ticket.0))
    }

    /// As `Wire::send_bulk`.
    pub fn send_bulk(&mut self, id: LinkId, transfer: TransferId, from: Region, ticket: u64) {
        let ticket = TransferTicket(ticket);
        (self.transfers).send(&mut self.peers, id.index(), transfer, from, ticket);
        self.has_other_work = true;
    }

    /// Whether any transfer is unfinished on this side.
    #[inline]
    pub fn has_transfers(&self) -> bool {
        self.transfers.is_busy()
    }

    /// Rises whenever much payload has been received or copied.
    pub fn bulk_steps(&self) -> u64 {
        self.transfers.steps()
    }

    pub fn set_caller(&mut self, caller: Caller) {
        self.transfers.set_caller(caller);
    }

    /// Whether `poll` could find anything.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.rings.is_ready() || self.needs_full_poll()
    }

    #[inline(always)]
    fn needs_full_poll(&self) -> bool {
        self.has_other_work || self.peers.ours().head().attention.is_raised()
    }

    /// Returns whether anything moved.
    #[inline(always)]
    pub fn poll<L: Listener>(&mut self, listener: &mut L) -> bool {
        let mut has_moved = self.rings.read_polled(
            listener,
            #[inline(always)]
            |id, control, body, listener| {
                deliver(
                    &mut self.peers,
                    &mut self.transfers,
                    id,
                    control,
                    body,
                    listener,
                )
            },
        );
        if self.needs_full_poll() {
            has_moved |= self.poll_the_rest(listener);
        }
        has_moved
    }

    #[inline(never)]
    fn poll_the_rest(&mut self, listener: &mut impl Listener) -> bool {
        let mut has_moved =
            (self.rings).read_raised(&mut self.peers, listener, |peers, id, control, body, to| {
                deliver(peers, &mut self.transfers, id, control, body, to)
            });
        has_moved |= (self.transfers).advance(&mut self.peers, &mut self.payloads, listener);
        if self.peers.suspects_departure() {
            has_moved |= self.drop_departed(listener);
        }
        self.has_other_work =
            self.peers.suspects_departure() || self.transfers.is_busy() || self.rings.has_raised();
        has_moved
    }

    /// Returns whether anything was read or reported.
    #[cold]
    fn drop_departed(&mut self, listener: &mut impl Listener) -> bool {
        let mut has_moved = false;
        for id in self.peers.take_lost() {
            let Some(link) = self.peers.get_mut(id) else {
                continue;
            };
            if !std::mem::replace(&mut link.is_drained, true) {
                // The engine must get to act on the last records, which may finish a send, before
                // it hears of the loss. So that waits for the next poll.
                let has_ended = link.has_ended();
                let mut deliver = |peers: &mut _, id, control, body: &_, listener: &mut _| {
                    deliver(peers, &mut self.transfers, id, control, body, listener)
                };
                while has_ended && (self.rings).read(&mut self.peers, id, listener, &mut deliver) {}
                self.peers.check_for_departures();
                has_moved = true;
                continue;
            }
            self.transfers.report_finished(id, link, listener);
            // A buffer that it may be writing is not returned before the whole process has gone.
            if !self.transfers.withdraw(id, link) || link.process.is_gone() {
                self.rings.forget(id);
                self.payloads.forget(id);
                self.peers.retire(id, listener);
                self.transfers.fail_all(id, listener);
                has_moved = true;
            }
        }
        has_moved
    }

    /// Call a few times a second.
    pub fn upkeep(&mut self) {
        self.peers.check_for_departures();
        self.has_other_work |= self.peers.suspects_departure();
        self.rings.demote_idle(&mut self.peers);
        self.payloads.take_back(self.peers.recycle());
    }

    /// Wakes the peers that are away and hold us up. `depends_on` says whether we wait for an act
    /// of a peer. Returns when to call again, if any peer holds us up.
    pub fn wake_absent_peers(&mut self, depends_on: impl Fn(PeerId) -> bool) -> Option<Duration> {
        let mut now = None;
        let waits = self.peers.iter_mut().filter_map(|(id, link)| {
            let needs_staging = link.process.is_out_of_reach() && self.transfers.is_receiving(id);
            if !needs_staging && !link.holds_us_up(&depends_on) {
                link.absence.end();
                return None;
            }
            Some(link.wake_if_away(*now.get_or_insert_with(Instant::now), self.tuning.absence))
        });
        waits.min()
    }

    /// Stops peers from starting on any more of our buffers.
    pub fn withdraw(&mut self) {
        for (id, link) in self.peers.iter_mut() {
            self.transfers.withdraw(id, link);
        }
    }
}

/// Delivers a record of any kind, wherever its payload is.
#[inline(always)]
fn deliver(
    peers: &mut Peers,
    transfers: &mut Transfers,
    id: usize,
    control: u64,
    body: &Body,
    listener: &mut impl Listener,
) -> Flow {
    match peers.get_with_ours(id) {
        Some((link, ours)) => deliver_from(link, ours, transfers, id, control, body, listener),
        None => Flow::Continue,
    }
}

#[inline(never)]
fn deliver_from(
    link: &mut LocalLink,
    ours: &Head,
    transfers: &mut Transfers,
    id: usize,
    control: u64,
    body: &Body,
    listener: &mut impl Listener,
) -> Flow {
    let (peer, header) = (link.peer, cell::header(control, body));
    ours.presence.beat();
    transfers.count_step();
    let flow = payloads::locate(link, ours, control, body).and_then(|payload| match header.kind {
        cell::FRAGMENT => {
            transfers.store_fragment(id, TransferTicket(header.first), header.second, payload)
        }
        _ => Some(listener.record(peer, header, payload)),
    });
    flow.unwrap_or_else(|| {
        let cause = "its shared memory is corrupt; check the program for stray writes";
        // The engine must take nothing that follows the record that is missing.
        listener.lost(peer, Loss::Failed(cause.into()));
        link.fault = Some(cause.into());
        Flow::Continue
    })
}
