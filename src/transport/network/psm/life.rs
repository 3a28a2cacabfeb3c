//! Opening, connecting and closing.

use std::os::unix::fs::MetadataExt;
use std::time::Instant;
use std::{fs, ptr};

use super::address::Address;
use super::arrivals::Arrivals;
use super::bulk::Fragments;
use super::depth::{DEEPEST, Depth};
use super::envelope::BULK;
use super::library::{
    Calls, Closing, Devices, Endpoint, Generation, Library, Options, Queue, Shared,
};
use super::link::Link;
use super::window::{self, Allowance};
use super::{EAGER, FRAGMENT, PsmNetwork, STAGED_EAGER, send_buffer};
use crate::engine::PeerId;
use crate::transport::network::{Contact, Deaf, FRAME_LEN, Network};
use crate::transport::{Fault, Opening, WorkerId};

pub fn open<C: Shared>(opening: &Opening<'_>) -> Result<Vec<Box<dyn Network>>, Fault> {
    let settings = opening.settings;
    let options = Options {
        job_key: opening.job_key,
        unit: settings.psm_unit,
        port: settings.psm_port,
        local_rank: opening.local_rank,
        local_ranks: opening.local_ranks,
    };
    let endpoint = Endpoint::open(Library::<C>::shared()?, options)?;
    let worker = Box::new(opening.worker);
    let window = window::size(endpoint.devices(), opening.local_ranks);
    let mut network = PsmNetwork {
        fabric: fabric(C::GENERATION, endpoint.devices()),
        address: Address {
            endpoint: endpoint.id(),
            window,
            process: std::process::id(),
            landmark: ptr::from_ref(&worker.0).expose_provenance() as u64,
        },
        eager: match endpoint.devices().adapter || C::GENERATION.shm_reads_sender {
            true => EAGER,
            false => STAGED_EAGER,
        },
        queue: Queue::open(endpoint)?.with_inbox(0, BULK, DEEPEST, FRAME_LEN + FRAGMENT),
        worker,
        connect_timeout: settings.connect_timeout,
        single_copy: settings.single_copy != Some(false),
        links: Default::default(),
        arrivals: Arrivals::new(window),
        depth: Depth::new(),
        outgoing: send_buffer(),
        spare: Vec::new(),
        held_records: 0,
        transfers: Default::default(),
        tickets: 0,
        ended: Vec::new(),
        losses: Vec::new(),
    };
    network.queue.refill(1).map_err(|error| {
        let cause = format!("no receive could be posted ({error})");
        Fault::new(cause, "check the host's free memory")
    })?;
    Ok(vec![Box::new(network)])
}

/// Without the adapter, the library reaches only processes that see the same `/dev/shm`. Naming
/// that as the fabric has other hosts choose another route.
fn fabric(generation: &Generation, devices: Devices) -> String {
    if devices.adapter {
        return generation.kind.name().into();
    }
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let mount = fs::metadata("/dev/shm").map_or(0, |folder| folder.dev());
    format!("{}/shm-{boot:.8}-{mount:x}", generation.kind)
}

impl<C: Calls> PsmNetwork<C> {
    pub(super) fn add_links(&mut self, contacts: &[Contact<'_>]) -> Result<(), (PeerId, Fault)> {
        let decode = |contact: &Contact<'_>| {
            Address::decode(contact.address, contact.worker).map_err(|fault| (contact.peer, fault))
        };
        let addresses: Vec<_> = contacts.iter().map(decode).collect::<Result<_, _>>()?;
        let ids: Vec<_> = addresses.iter().map(|address| address.endpoint).collect();
        if let Some(place) = ids.iter().position(|&id| id == self.address.endpoint) {
            let fault = Fault::new(
                "the library gave it the same id as this rank",
                "unset MPI_LOCALRANKID, or give each rank on a host its own",
            );
            return Err((contacts[place].peer, fault));
        }
        let remotes = self.queue.endpoint().connect(&ids, self.connect_timeout);
        let remotes = remotes.map_err(|(place, error)| {
            let fault = Fault::new(
                format!("{} could not connect to it ({error})", C::GENERATION.kind),
                "check that it is running, on the same fabric and under the same job key, \
                 or raise connect_timeout",
            );
            (contacts[place].peer, fault)
        })?;
        for ((&Contact { peer, worker, .. }, address), remote) in
            contacts.iter().zip(addresses).zip(remotes)
        {
            let mut tally = self.arrivals.strangers.remove(&worker).unwrap_or_default();
            let owed = tally.due(self.address.window);
            let is_local = self.queue.endpoint().shares_memory(address.endpoint);
            let link = Link {
                worker,
                sender: self.arrivals.intake.add(worker, peer),
                address,
                remote,
                is_local,
                alias: None,
                sequence: 0,
                allowance: Allowance::new(address.window),
                tally,
                held: Default::default(),
                fragments: self.fragments_from(&address, worker, is_local),
                outbox: Default::default(),
                is_lost: false,
            };
            self.links.insert(peer, link);
            if let Some(consumed) = owed {
                self.give_credit(peer, consumed);
            }
        }
        Ok(())
    }

    fn fragments_from(
        &self,
        address: &Address,
        worker: WorkerId,
        is_local: bool,
    ) -> Option<Fragments> {
        if !is_local {
            Some(Fragments::Large)
        } else if C::GENERATION.shm_reads_sender {
            (self.single_copy && address.is_readable(worker)).then_some(Fragments::Large)
        } else {
            Some(Fragments::Staged)
        }
    }

    /// Only unfinished traffic counts as forced. A peer that has kept up may well outlive us, as
    /// the parent of a spawned job does, although the library's close then times out.
    pub(super) fn drain_and_close(mut self: Box<Self>, deadline: Instant) -> bool {
        while self.poll(&mut Deaf) && Instant::now() < deadline {}
        let is_drained = !self.is_busy();
        let is_backed_up = self.links.iter().any(|link| link.allowance.is_backed_up());
        let endpoint = self.queue.endpoint();
        // With an adapter, a dead peer's id and file may already be another job's.
        let files = endpoint.files().filter(|_| !endpoint.devices().adapter);
        let closing = self.queue.close(deadline);
        tracing::debug!(?closing, is_drained, "closed {}", C::GENERATION.kind);
        if let Some(files) = files.filter(|_| closing != Closing::Graceful) {
            let peers = self.links.iter().map(|link| link.address);
            for peer in peers.filter(|peer| !is_running(peer.process)) {
                files.remove(peer.endpoint);
            }
        }
        is_drained && (closing == Closing::Graceful || !is_backed_up)
    }
}

/// A stopped process does not count: it is likely to be killed, and so never to clear up.
fn is_running(process: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let state = status.lines().find_map(|line| line.strip_prefix("State:"));
    state.is_some_and(|state| !state.trim().starts_with(['T', 'Z']))
}
