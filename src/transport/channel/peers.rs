//! Tells the fabric of new peers: at once, or when each is first used.

use std::net::SocketAddr;
use std::task::{Poll, ready};

use serde::{Deserialize, Serialize};

use super::Channel;
use super::account::Account;
use super::link::{Cause, Resolution};
use super::tail::Tail;
use crate::engine::PeerId;
use crate::transport::network::{Contact, Fabric, Host, Lookup, Wiring};
use crate::transport::{Fault, WorkerId};

/// So that a first all-to-all of thousands of ranks is not quadratic.
const LOOKUPS_PER_POLL: usize = 32;

#[derive(Serialize, Deserialize)]
struct Address<'a> {
    probe_port: Option<SocketAddr>,
    network_namespace: u64,
    fabric: &'a [u8],
}

impl<F: Fabric, H: Host> Channel<F, H> {
    pub(super) fn own_address(&self) -> Vec<u8> {
        let address = Address {
            probe_port: self.host.probe_port(),
            network_namespace: self.host.network_namespace(),
            fabric: &self.fabric.address(),
        };
        postcard::to_stdvec(&address).expect("a vector has room")
    }

    pub(super) fn add_peers(&mut self, contacts: &[Contact<'_>]) -> Result<(), (PeerId, Fault)> {
        let ports = self.tell_fabric(contacts)?;
        for (contact, port) in contacts.iter().zip(ports) {
            self.add_link(contact.peer, contact.worker, Resolution::Done);
            self.equip(contact.peer, port);
            self.greet_early(contact.peer);
        }
        Ok(())
    }

    pub(super) fn add_later(
        &mut self,
        peer: PeerId,
        worker: WorkerId,
        neighbour: PeerId,
        lookup: Lookup,
    ) {
        self.add_link(peer, worker, Resolution::Deferred(worker, lookup));
        self.state.links[peer].health.port = self.state.links[neighbour].health.port;
    }

    fn add_link(&mut self, peer: PeerId, worker: WorkerId, resolution: Resolution) {
        self.state.links.insert(worker, peer, resolution);
        self.state.strangers.introduce(worker, peer);
        self.state.has_chores = true;
    }

    /// Looks for some of the addresses that links wait for, each in its turn.
    pub(super) fn poll_lookups(&mut self) {
        for _ in 0..self.state.resolving.len().min(LOOKUPS_PER_POLL) {
            if let Some(peer) = self.state.resolving.pop_front()
                && self.poll_lookup(peer).is_pending()
            {
                self.state.resolving.push_back(peer);
            }
        }
    }

    /// Gives the fabric a peer's address, if that has come. A lookup that fails loses its peer.
    pub(super) fn poll_lookup(&mut self, peer: PeerId) -> Poll<()> {
        let link = &mut self.state.links[peer];
        if link.is_open()
            && let Resolution::Deferred(worker, lookup) = &mut link.resolution
            && let (worker, address) = (*worker, ready!(lookup()))
            && let Err(cause) = address.and_then(|it| self.resolve(peer, worker, &it))
        {
            self.state.fail(peer, Cause::There(cause));
        }
        Poll::Ready(())
    }

    fn resolve(&mut self, peer: PeerId, worker: WorkerId, address: &[u8]) -> Result<(), String> {
        let contact = Contact {
            peer,
            worker,
            address,
        };
        let ports = (self.tell_fabric(&[contact])).map_err(|(_, fault)| fault.to_string())?;
        self.equip(peer, ports[0]);
        let state = &mut self.state;
        let link = &mut state.links[peer];
        // It was the neighbour that answered.
        (link.resolution, link.health.has_answered) = (Resolution::Done, false);
        link.review();
        state.strangers.introduce(worker, peer);
        state.opened.push(peer);
        state.has_chores = true;
        Ok(())
    }

    /// Returns their probe ports.
    fn tell_fabric(
        &mut self,
        contacts: &[Contact<'_>],
    ) -> Result<Vec<Option<SocketAddr>>, (PeerId, Fault)> {
        let (mut inner, mut ports) = (Vec::new(), Vec::new());
        for contact in contacts {
            if self.is_shut_down {
                return Err((contact.peer, self.shutdown_fault()));
            }
            let address: Address<'_> = postcard::from_bytes(contact.address).map_err(|_| {
                let cause = format!("its address for {} is damaged", self.state.abilities.name);
                let remedy = "run the same build of tagmq on every host";
                (contact.peer, Fault::new(cause, remedy))
            })?;
            ports.push(self.usable_port(&address));
            inner.push(Contact {
                address: address.fabric,
                ..*contact
            });
        }
        self.fabric.add_peers(&inner).map(|()| ports)
    }

    /// For a peer that the fabric has just learned of.
    fn equip(&mut self, peer: PeerId, probe_port: Option<SocketAddr>) {
        let link = &mut self.state.links[peer];
        link.health.port = probe_port;
        link.tail = (self.fabric.sure_room(peer)).map(|room| Box::new(Tail::new(room)));
        link.account = self.fabric.credit_terms(peer).map(Account::new);
    }

    /// A peer's probe port, unless its address would lead to this host instead.
    fn usable_port(&self, address: &Address<'_>) -> Option<SocketAddr> {
        let port = address.probe_port?;
        let own = self.host.probe_port();
        let is_ours = port.ip().is_loopback() || own.is_some_and(|own| own.ip() == port.ip());
        let is_elsewhere = address.network_namespace != self.host.network_namespace();
        // Where the fabric uses the same address, probing it is what exposes the mistake.
        let is_apart = matches!(self.state.abilities.wiring, Wiring::Apart(_));
        (!(is_ours && is_elsewhere && is_apart)).then_some(port)
    }
}
