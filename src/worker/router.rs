//! The open transports, and which of them leads to each peer.

use std::cmp::Reverse;

use super::address::{NetworkAddress, WorkerAddress};
use crate::engine::{
    Handoff, Header, Injection, Listener, Offer, OfferKey, Path, PeerId, Taking, TransferId, Wire,
};
use crate::sys::region::Region;
use crate::sys::sync::{Presence, PresenceHandle};
use crate::transport::Kind;
use crate::transport::network::{Network, Priority};
use crate::transport::shm::{LinkId, Shm};

/// The sending half of all a worker's transports.
pub struct Router {
    pub shm: Option<Shm>,
    pub presence: PresenceHandle,
    pub networks: Vec<OpenNetwork>,
    /// By peer.
    pub routes: Vec<Route>,
    /// Whether a network has been given anything since the last poll.
    pub has_used_network: bool,
    /// Whether a blocking call is under way, and whether it has begun work that may outlast it.
    pub is_in_wait: bool,
    pub may_need_helper: bool,
}

/// One of a worker's networks.
pub struct OpenNetwork {
    pub kind: Kind,
    pub network: Box<dyn Network>,
    /// One that leads to nobody is never polled.
    pub has_peers: bool,
}

/// The way to one peer.
#[derive(Clone, Copy, Debug)]
pub enum Route {
    /// This process.
    None,
    Shm(LinkId),
    Network(u8, Kind),
    /// The peer has yet to call, most likely by this kind of network. Nothing can be sent.
    Awaited(Kind),
}

/// How two workers will reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Shm,
    /// Its place among our networks, and among the peer's.
    Network(usize, usize),
    /// We open a spare network that the peer has, and tell it our address there.
    Call,
    /// The peer does so. This is the best of our networks that it may have.
    AwaitCall(Kind),
}

/// Gives the same answer with the addresses swapped, so both ends choose alike without a word.
pub fn choose(ours: &WorkerAddress, theirs: &WorkerAddress) -> Option<Choice> {
    let can_share =
        ours.shm.is_some() && theirs.shm.is_some() && ours.place.can_share_memory(&theirs.place);
    if can_share && ours.place.host == theirs.place.host {
        return Some(Choice::Shm);
    }
    let is_apart = ours.place.boot != theirs.place.boot;
    let best = best_shared(&ours.networks, &theirs.networks, is_apart)
        .filter(|&(is_likely, ..)| is_likely || !can_share)
        .map(|(_, index, at)| Choice::Network(index, at));
    let call = || match (spare_for(ours, theirs), spare_for(theirs, ours)) {
        (Some(_), Some(kind)) if theirs.worker.0 < ours.worker.0 => Some(Choice::AwaitCall(kind)),
        (Some(_), _) => Some(Choice::Call),
        (None, kind) => kind.map(Choice::AwaitCall),
    };
    // Containers on one machine have names of their own, and may have no network open.
    best.or(can_share.then_some(Choice::Shm)).or_else(call)
}

/// The best network in both lists: whether it is likely to work, and its place in each.
pub fn best_shared(
    ours: &[NetworkAddress],
    theirs: &[NetworkAddress],
    are_on_two_machines: bool,
) -> Option<(bool, usize, usize)> {
    let shared = ours.iter().enumerate().filter_map(|(index, network)| {
        let at = theirs.iter().position(|it| it.fabric == network.fabric)?;
        let priority = network.priority.min(theirs[at].priority);
        // PSM2 and PSM do not connect two processes through one adapter.
        let is_likely = priority != Priority::Native || are_on_two_machines;
        Some((is_likely, priority, Reverse(&network.fabric), index, at))
    });
    let (is_likely, .., index, at) = shared.max()?;
    Some((is_likely, index, at))
}

/// The kind of the best network of `called` that `caller` has spare.
fn spare_for(caller: &WorkerAddress, called: &WorkerAddress) -> Option<Kind> {
    let networks = called.networks.iter();
    let possible = networks.filter(|it| caller.spare.contains(&it.kind));
    possible.max_by_key(|it| it.priority).map(|it| it.kind)
}

impl OpenNetwork {
    /// Enough of its address to choose a route by.
    pub fn name(&self) -> NetworkAddress {
        NetworkAddress {
            kind: self.kind,
            fabric: self.network.fabric().into(),
            priority: self.network.priority(),
            address: Vec::new(),
        }
    }

    pub fn address(&self) -> NetworkAddress {
        NetworkAddress {
            address: self.network.address(),
            ..self.name()
        }
    }
}

impl Router {
    pub fn kind(&self, peer: PeerId) -> Option<Kind> {
        match self.routes[peer.index()] {
            Route::None => None,
            Route::Shm(_) => Some(Kind::Shm),
            Route::Network(_, kind) | Route::Awaited(kind) => Some(kind),
        }
    }

    /// Returns whether any of them found something or has work left.
    #[inline(always)]
    pub fn poll_networks(&mut self, listener: &mut dyn Listener) -> bool {
        match &mut self.networks[..] {
            // Usually the best fabric reaches everyone, and the fallback is idle.
            [best]
            | [
                best,
                OpenNetwork {
                    has_peers: false, ..
                },
            ] if best.has_peers => best.network.poll(listener),
            _ => self.poll_each_network(listener),
        }
    }

    #[inline(never)]
    fn poll_each_network(&mut self, listener: &mut dyn Listener) -> bool {
        let used = self.networks.iter_mut().filter(|open| open.has_peers);
        used.fold(false, |is_active, open| {
            open.network.poll(listener) | is_active
        })
    }

    /// Whether a network holds something that only our polling will move.
    pub fn has_unfinished(&self) -> bool {
        let mut used = self.networks.iter().filter(|open| open.has_peers);
        used.any(|open| open.network.has_unfinished())
    }

    /// For work that only our polling will move. Most of what a blocking call begins ends within
    /// it, and the ticks of a roused helper would take a twenty-fifth of its time.
    #[inline]
    fn rouse_helper(&mut self) {
        match self.is_in_wait {
            true => self.may_need_helper = true,
            false => self.presence.rouse_helper(),
        }
    }

    /// `None` unless the peer shares memory with us.
    #[inline(always)]
    pub fn presence_of(&self, peer: PeerId) -> Option<&Presence> {
        match (self.routes.get(peer.index())?, &self.shm) {
            (&Route::Shm(link), Some(shm)) => shm.presence_of(link),
            _ => None,
        }
    }

    /// Call before connecting over shared memory, which uses its numbers again.
    pub fn forget_departed_links(&mut self) {
        for (peer, link) in self.shm.iter_mut().flat_map(Shm::take_departed) {
            if matches!(self.routes[peer.index()], Route::Shm(its) if its == link) {
                self.routes[peer.index()] = Route::Shm(LinkId::GONE);
            }
        }
    }

    #[inline(always)]
    fn shm_link(&mut self, peer: PeerId) -> Option<(&mut Shm, LinkId)> {
        match (self.routes[peer.index()], &mut self.shm) {
            (Route::Shm(link), Some(shm)) => Some((shm, link)),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn network(&mut self, peer: PeerId) -> Option<&mut dyn Network> {
        let Route::Network(index, _) = self.routes[peer.index()] else {
            return None;
        };
        self.has_used_network = true;
        Some(self.networks.get_mut(usize::from(index))?.network.as_mut())
    }

    #[inline(never)]
    fn send_over_network(
        &mut self,
        peer: PeerId,
        header: Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Option<Handoff> {
        let network = self.network(peer)?;
        let len = fill(network.reserve(peer, len)?);
        let handoff = network.commit(peer, header, len);
        if network.has_unfinished() {
            self.rouse_helper();
        }
        Some(handoff)
    }
}

impl Wire for Router {
    #[inline(always)]
    fn send(
        &mut self,
        peer: PeerId,
        header: Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Option<Handoff> {
        match self.shm_link(peer) {
            Some((shm, link)) => shm.send(link, header, len, fill).then_some(Handoff::Inline),
            None => self.send_over_network(peer, header, len, fill),
        }
    }

    #[inline(always)]
    fn inject(&mut self, peer: PeerId, header: Header, bytes: &[u8]) -> Injection {
        if let Some((shm, link)) = self.shm_link(peer) {
            return shm.inject(link, header, bytes);
        }
        match self.network(peer) {
            Some(network) if header.is_plain() => {
                network.inject_plain(peer, header.first, header.second, bytes)
            }
            Some(network) => network.inject(peer, header, bytes),
            None => Injection::Declined,
        }
    }

    fn receive_bulk(
        &mut self,
        peer: PeerId,
        transfer: TransferId,
        into: Region,
        from: u64,
    ) -> Path {
        if let Some((shm, link)) = self.shm_link(peer) {
            return shm.receive_bulk(link, transfer, into, from);
        }
        self.rouse_helper();
        let ticket = self
            .network(peer)
            .and_then(|network| network.receive_bulk(peer, transfer, into));
        ticket.map_or(Path::Stream, Path::Direct)
    }

    fn send_bulk(&mut self, peer: PeerId, transfer: TransferId, from: Region, ticket: u64) {
        if let Some((shm, link)) = self.shm_link(peer) {
            shm.send_bulk(link, transfer, from, ticket);
        } else if let Some(network) = self.network(peer) {
            network.send_bulk(peer, transfer, from, ticket);
            self.rouse_helper();
        }
    }

    fn offer(&mut self, peer: PeerId, send: TransferId, from: Region) -> Option<OfferKey> {
        self.network(peer)?.offer(peer, send, from)
    }

    fn take_offer(
        &mut self,
        peer: PeerId,
        id: TransferId,
        into: Region,
        offer: Offer,
    ) -> Option<Taking> {
        self.rouse_helper();
        self.network(peer)?.take_offer(peer, id, into, offer)
    }

    fn refuse_offer(&mut self, peer: PeerId, send: TransferId) {
        if let Some(network) = self.network(peer) {
            network.refuse_offer(peer, send);
        }
    }

    fn end_offer(&mut self, peer: PeerId, send: TransferId, is_answered: bool) {
        if let Some(network) = self.network(peer) {
            network.end_offer(peer, send, is_answered);
            self.rouse_helper();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::address::tests::any_address;
    use super::*;

    /// Each pair of addresses, and the name of what each would choose to reach the other.
    fn choices() -> impl Iterator<Item = ([WorkerAddress; 2], [Option<String>; 2])> {
        let name = |ours: &WorkerAddress, theirs: &WorkerAddress| match choose(ours, theirs)? {
            Choice::Shm => Some("shm".into()),
            Choice::Call => Some(format!("a call from {:?}", ours.worker)),
            Choice::AwaitCall(_) => Some(format!("a call from {:?}", theirs.worker)),
            Choice::Network(index, at) => {
                assert_eq!(ours.networks[index].fabric, theirs.networks[at].fabric);
                Some(ours.networks[index].fabric.clone())
            }
        };
        let mut rng = fastrand::Rng::with_seed(1);
        (0..5000).map(move |_| {
            let [one, other] = [(); 2].map(|()| any_address(&mut rng));
            let names = [name(&one, &other), name(&other, &one)];
            ([one, other], names)
        })
    }

    #[test]
    fn both_ends_choose_alike() {
        choices().for_each(|(addresses, [one, other])| assert_eq!(one, other, "{addresses:?}"));
    }

    #[test]
    fn neighbours_share_memory_and_others_take_the_best_common_network() {
        for ([one, other], [name, _]) in choices() {
            let priority = |fabric: &str| {
                let of = |address: &WorkerAddress| {
                    Some(
                        address
                            .networks
                            .iter()
                            .find(|network| network.fabric == fabric)?
                            .priority,
                    )
                };
                of(&one).min(of(&other))
            };
            let best = one
                .networks
                .iter()
                .filter_map(|network| priority(&network.fabric))
                .max_by_key(|&it| {
                    (
                        it != Priority::Native || one.place.boot != other.place.boot,
                        it,
                    )
                });
            let (here, there) = (&one.place, &other.place);
            if here == there && one.shm.and(other.shm).is_some() {
                assert_eq!(name.as_deref(), Some("shm"));
            } else if name.as_deref() == Some("shm") {
                assert!(here.boot == there.boot || here.boot.is_empty() || there.boot.is_empty());
                assert!(here.host == there.host || best.is_none_or(|it| it == Priority::Native));
            } else if best.is_none() {
                let can_call = spare_for(&one, &other).or(spare_for(&other, &one));
                assert_eq!(name.is_some(), can_call.is_some());
            } else {
                assert_eq!(name.and_then(|name| priority(&name)), best);
            }
        }
    }
}
