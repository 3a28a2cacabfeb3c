//! Transports in memory, which take every liberty that the engine's traits give them.

use std::collections::VecDeque;
use std::ptr;

use fastrand::Rng;
use tagmq::internals::Region;
use tagmq::internals::engine::{
    Engine, Handoff, Header, Injection, Limits, Listener, Loss, Moved, Offer, OfferKey, Path,
    PeerId, Record, Taking, TransferId, Wire,
};

use crate::ledger::{Fate, Life, SharedLedger, Witness};

/// How the transports of one simulation behave. The odds are out of 100.
#[derive(Clone, Copy, Debug)]
pub struct Weather {
    pub limits: Limits,
    /// Records on their way from one rank to another.
    pub capacity: usize,
    pub full_odds: u32,
    pub held_odds: u32,
    pub bulk_odds: u32,
}

pub struct Fabric {
    pub weather: Weather,
    pub rng: Rng,
    pub ledger: SharedLedger,
    /// By sender, then by receiver.
    channels: Vec<Vec<Channel>>,
    transfers: Vec<Transfer>,
    tickets: u64,
    offered: Vec<Offered>,
    /// Whether the next record must be taken, as it is the RTS of an offer.
    has_promised: bool,
    /// Transfers that were pulled before their sender had begun: the ticket, sender and receiver.
    pulled: Vec<(u64, usize, usize)>,
    /// Records offered, whether or not they were taken.
    pub offers: usize,
}

#[derive(Default)]
struct Channel {
    packets: VecDeque<Packet>,
    /// Held records that are now on their way, unknown to the sender.
    released: usize,
    /// The message of each envelope so far, and whether that was a starved RTS.
    numbered: Vec<(usize, bool)>,
    is_loss_told: bool,
}

struct Packet {
    header: Header,
    payload: Vec<u8>,
    message: Option<usize>,
    is_held: bool,
}

/// One side of a transfer that bypasses records.
struct Transfer {
    rank: usize,
    other: usize,
    id: TransferId,
    ticket: u64,
    region: Region,
    role: Role,
    is_copied: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Sending,
    Receiving,
    /// A receiver that copies from this address by itself, unless the sender is quicker.
    Pulling(u64),
    Taking(Offer),
}

/// A payload that its sender has made ready before its match.
struct Offered {
    rank: usize,
    other: usize,
    send: TransferId,
    is_exposed: bool,
    /// Whether its receiver has taken or refused it, and whether that is over.
    is_answered: bool,
    is_spent: bool,
    is_recalled: bool,
}

/// One rank's view of the fabric.
pub struct Port<'a>(pub &'a mut Fabric, pub usize);

pub fn peer_id(rank: usize, other: usize) -> PeerId {
    match other == rank {
        true => PeerId::SELF,
        false => PeerId((other + usize::from(other < rank)) as u32),
    }
}

fn rank_of(rank: usize, peer: PeerId) -> usize {
    assert_ne!(peer, PeerId::SELF, "a send to self reached a transport");
    peer.index() - usize::from(peer.index() <= rank)
}

impl Fabric {
    pub fn new(ranks: usize, weather: Weather, rng: Rng, ledger: SharedLedger) -> Self {
        let row = |_| (0..ranks).map(|_| Channel::default()).collect();
        Self {
            weather,
            rng,
            ledger,
            channels: (0..ranks).map(row).collect(),
            transfers: Vec::new(),
            tickets: 0,
            offered: Vec::new(),
            has_promised: false,
            pulled: Vec::new(),
            offers: 0,
        }
    }

    /// Tells a rank some of what has happened, and leaves the rest for later.
    pub fn poll(&mut self, rank: usize, listener: &mut Engine<Witness>) {
        for other in (0..self.channels.len()).filter(|&other| other != rank) {
            if self.chance(60) {
                self.release(rank, other);
            }
            let settled = self.rng.usize(..=self.channels[rank][other].released);
            self.channels[rank][other].released -= settled;
            listener.settled(peer_id(rank, other), settled);
            for _ in 0..self.rng.usize(..6) {
                self.deliver(other, rank, listener);
            }
        }
        for at in (0..self.transfers.len()).rev() {
            if self.transfers[at].rank == rank && self.chance(50) {
                self.advance(at, listener);
            }
        }
        for at in (0..self.offered.len()).rev() {
            if let Some(moved) = self.end_of(&self.offered[at])
                && self.offered[at].rank == rank
                && self.chance(50)
            {
                listener.offer_ended(self.offered.remove(at).send, moved);
            }
        }
    }

    /// How an offer ends, if its sender can be told now.
    fn end_of(&self, offer: &Offered) -> Option<Moved> {
        let is_over = if offer.is_exposed {
            offer.is_recalled
        } else {
            offer.is_spent
        };
        let is_lost = self.channels[offer.other][offer.rank].is_loss_told;
        (is_over.then_some(Moved::Whole)).or(is_lost.then_some(Moved::Failed))
    }

    fn find_offer(&mut self, rank: usize, other: usize, send: TransferId) -> Option<&mut Offered> {
        let mut offers = self.offered.iter_mut();
        offers.find(|it| (it.rank, it.other, it.send) == (rank, other, send))
    }

    /// Whether no poll by this rank can find anything.
    pub fn is_idle(&self, rank: usize) -> bool {
        let is_drained = |other: usize| {
            let (from, to) = (&self.channels[other][rank], &self.channels[rank][other]);
            let is_told = from.is_loss_told || self.loss_of(other).is_none();
            from.packets.is_empty() && to.released == 0 && is_told
        };
        (0..self.channels.len()).all(is_drained)
            && self.transfers.iter().all(|side| side.rank != rank)
            && (self.offered.iter()).all(|it| it.rank != rank || self.end_of(it).is_none())
    }

    /// The bytes of payload that one rank has sent and the other has yet to read.
    pub fn unread_payload(&self, from: usize, to: usize) -> usize {
        let packets = self.channels[from][to].packets.iter();
        packets.map(|packet| packet.payload.len()).sum()
    }

    /// Closing a network drains it, whereas death loses what it held.
    pub fn depart(&mut self, rank: usize, life: Life) {
        self.ledger.borrow_mut().ranks[rank].life = life;
        for other in 0..self.channels.len() {
            let packets = &mut self.channels[rank][other].packets;
            match packets.iter().position(|packet| packet.is_held) {
                Some(at) if life == Life::Dead => packets.truncate(at),
                _ => self.release(rank, other),
            }
        }
    }

    fn release(&mut self, from: usize, to: usize) {
        let channel = &mut self.channels[from][to];
        for packet in channel.packets.iter_mut().filter(|packet| packet.is_held) {
            packet.is_held = false;
            channel.released += 1;
            if let Some(id) = packet.message {
                self.ledger.borrow_mut().messages[id].fate = Fate::Travelling;
            }
        }
    }

    fn deliver(&mut self, from: usize, to: usize, listener: &mut Engine<Witness>) {
        let (loss, peer) = (self.loss_of(from), peer_id(to, from));
        let channel = &mut self.channels[from][to];
        let Some(packet) = channel.packets.front() else {
            // The engine gets to act on the CTS of a transfer that its receiver has finished.
            let is_early = loss == Some(Loss::Closed)
                && self.pulled.iter().any(|it| (it.1, it.2) == (to, from));
            if let Some(loss) = loss.filter(|_| !channel.is_loss_told && !is_early) {
                channel.is_loss_told = true;
                listener.lost(peer, loss);
            }
            return;
        };
        if packet.is_held {
            return;
        }
        if let Some(id) = packet.message {
            self.ledger.borrow_mut().arrive(id);
        }
        let depth = listener.counters().unexpected_depth;
        listener.record(peer, packet.header, &packet.payload);
        if let Some(Record::Cancel { number, .. }) = Record::decode(packet.header, &packet.payload)
        {
            // One that crosses a fetch is ignored, and repeated. The ledger checks how it ends.
            let (id, is_starved) = channel.numbered[number as usize - 1];
            if !is_starved || listener.counters().unexpected_depth < depth {
                self.ledger.borrow_mut().take(id, Fate::Withdrawn);
            }
        }
        channel.packets.pop_front();
    }

    fn advance(&mut self, at: usize, listener: &mut impl Listener) {
        let side = &self.transfers[at];
        let (role, region, ticket) = (side.role, side.region, side.ticket);
        let moved = match role {
            _ if side.is_copied => Moved::Whole,
            _ if self.loss_of(side.other).is_some() => Moved::Failed,
            Role::Receiving => return,
            Role::Taking(offer) => {
                let offered = self.find_offer(side.other, side.rank, offer.send);
                let offered = offered.expect("its sender still lends the buffer");
                assert!(!(offered.is_exposed && offered.is_recalled));
                offered.is_spent = true;
                copy(offer.address, region.address(), region.size());
                Moved::Whole
            }
            Role::Pulling(from) => {
                copy(from, region.address(), region.size());
                let (sender, receiver) = (side.other, side.rank);
                let mut sides = self.transfers.iter_mut();
                match sides.find(|side| side.ticket == ticket && side.role == Role::Sending) {
                    Some(side) => side.is_copied = true,
                    None => self.pulled.push((ticket, sender, receiver)),
                }
                Moved::Whole
            }
            Role::Sending => {
                let into = self.receiving_side(ticket).expect("the ticket is live");
                assert_eq!(into.region.size(), region.size());
                copy(region.address(), into.region.address(), region.size());
                into.is_copied = true;
                self.transfers[at].is_copied = true;
                return;
            }
        };
        let id = self.transfers.remove(at).id;
        match role {
            Role::Sending => listener.bulk_sent(id, moved),
            _ => listener.bulk_received(id, moved),
        }
    }

    fn receiving_side(&mut self, ticket: u64) -> Option<&mut Transfer> {
        let mut sides = self.transfers.iter_mut();
        sides.find(|side| side.ticket == ticket && side.role != Role::Sending)
    }

    fn loss_of(&self, rank: usize) -> Option<Loss> {
        match self.ledger.borrow().ranks[rank].life {
            Life::Open | Life::Closing => None,
            Life::Closed => Some(Loss::Closed),
            Life::Dead => Some(Loss::Failed("it died".into())),
        }
    }

    fn chance(&mut self, odds: u32) -> bool {
        self.rng.u32(..100) < odds
    }
}

impl Port<'_> {
    fn answer(&mut self, peer: PeerId, send: TransferId, refuses: bool) {
        let sender = rank_of(self.1, peer);
        let is_there = self.0.loss_of(sender).is_none();
        match self.0.find_offer(sender, self.1, send) {
            Some(offer) => {
                assert!(!std::mem::replace(&mut offer.is_answered, true));
                offer.is_spent = refuses;
            }
            None => assert!(!is_there, "an offer ended before its answer"),
        }
    }

    fn lend(&mut self, peer: PeerId, id: TransferId, region: Region, ticket: u64, role: Role) {
        let is_copied = self.0.pulled.extract_if(.., |it| it.0 == ticket).count() > 0;
        self.0.transfers.push(Transfer {
            rank: self.1,
            other: rank_of(self.1, peer),
            id,
            ticket,
            region,
            role,
            is_copied,
        });
    }
}

impl Wire for Port<'_> {
    fn inject(&mut self, peer: PeerId, header: Header, bytes: &[u8]) -> Injection {
        if self.0.weather.held_odds != 0 {
            return Injection::Declined;
        }
        let handoff = self.send(peer, header, bytes.len(), |into| {
            into.copy_from_slice(bytes);
            bytes.len()
        });
        assert_ne!(handoff, Some(Handoff::Pending));
        handoff.is_some().into()
    }

    fn send(
        &mut self,
        peer: PeerId,
        header: Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Option<Handoff> {
        let (fabric, from, to) = (&mut *self.0, self.1, rank_of(self.1, peer));
        let weather = fabric.weather;
        fabric.offers += 1;
        assert!(len <= weather.limits.fragment && header.kind < 32);
        let (is_full, is_held) = (
            fabric.chance(weather.full_odds),
            fabric.chance(weather.held_odds),
        );
        let is_full = !std::mem::take(&mut fabric.has_promised) && is_full;
        let channel = &mut fabric.channels[from][to];
        if is_full || channel.packets.len() >= weather.capacity {
            return None;
        }
        let mut payload = vec![0; len];
        let len = fill(&mut payload);
        payload.truncate(len);
        let is_held = is_held || channel.packets.back().is_some_and(|last| last.is_held);
        let record = Record::decode(header, &payload).expect("a record is well formed");
        let is_starved = matches!(
            record,
            Record::Rts {
                is_starved: true,
                ..
            }
        );
        let message = match record {
            Record::Eager { key }
            | Record::EagerSync { key, .. }
            | Record::EagerFirst { key, .. }
            | Record::Rts { key, .. } => {
                let mut ledger = fabric.ledger.borrow_mut();
                let id = ledger.next_to_leave(from, to);
                let message = &mut ledger.messages[id];
                assert_eq!(key, message.envelope.key, "an envelope overtook another");
                message.fate = if is_held {
                    Fate::Held
                } else {
                    Fate::Travelling
                };
                Some(id)
            }
            _ => None,
        };
        channel.numbered.extend(message.map(|id| (id, is_starved)));
        channel.packets.push_back(Packet {
            header,
            payload,
            message,
            is_held,
        });
        Some(if is_held {
            Handoff::Pending
        } else {
            Handoff::Inline
        })
    }

    fn receive_bulk(&mut self, peer: PeerId, id: TransferId, into: Region, from: u64) -> Path {
        if !self.0.chance(self.0.weather.bulk_odds) {
            return Path::Stream;
        }
        self.0.tickets += 1;
        let ticket = self.0.tickets;
        let role = match self.0.chance(50) {
            true => Role::Receiving,
            false => Role::Pulling(from),
        };
        self.lend(peer, id, into, ticket, role);
        Path::Direct(ticket)
    }

    fn send_bulk(&mut self, peer: PeerId, id: TransferId, from: Region, ticket: u64) {
        self.lend(peer, id, from, ticket, Role::Sending);
    }

    fn offer(&mut self, peer: PeerId, send: TransferId, _: Region) -> Option<OfferKey> {
        let (fabric, rank, other) = (&mut *self.0, self.1, rank_of(self.1, peer));
        let has_room = fabric.channels[rank][other].packets.len() < fabric.weather.capacity;
        if !has_room || !fabric.chance(fabric.weather.bulk_odds / 2) {
            return None;
        }
        assert!(fabric.find_offer(rank, other, send).is_none());
        let is_exposed = fabric.chance(50);
        fabric.offered.push(Offered {
            rank,
            other,
            send,
            is_exposed,
            is_answered: false,
            is_spent: false,
            is_recalled: false,
        });
        fabric.has_promised = true;
        OfferKey::new(is_exposed.into())
    }

    fn take_offer(
        &mut self,
        peer: PeerId,
        id: TransferId,
        into: Region,
        offer: Offer,
    ) -> Option<Taking> {
        if self.0.chance(20) {
            return None;
        }
        self.answer(peer, offer.send, false);
        self.lend(peer, id, into, 0, Role::Taking(offer));
        Some([Taking::WithSender, Taking::Alone][offer.key.get() as usize])
    }

    fn refuse_offer(&mut self, peer: PeerId, send: TransferId) {
        self.answer(peer, send, true);
    }

    fn end_offer(&mut self, peer: PeerId, send: TransferId, is_answered: bool) {
        let offer = self.0.find_offer(self.1, rank_of(self.1, peer), send);
        offer.expect("it has not ended").is_recalled |= is_answered;
    }
}

fn copy(from: u64, into: u64, len: usize) {
    let from = ptr::with_exposed_provenance::<u8>(from as usize);
    // SAFETY: both are regions of at least this size, which live until the simulation ends.
    unsafe { ptr::copy(from, ptr::with_exposed_provenance_mut(into as usize), len) };
}
