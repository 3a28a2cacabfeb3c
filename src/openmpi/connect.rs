//! Turns Open MPI's processes into peers.

use std::collections::HashMap;

use super::abi::ProcessName;
use super::fetcher::Fetcher;
use super::lock::lock;
use super::modex::{self, Card};
use super::output::{log, say};
use super::plugin::Plugin;
use crate::engine::PeerId;
use crate::transport::{Kind, WorkerId};

/// A process could not be connected, and the user has been told why.
pub struct Unreachable;

/// A process that a roster lists, whose address is fetched on first use.
struct Listed {
    name: ProcessName,
    worker: WorkerId,
    /// The place of the card that has the roster.
    model: usize,
}

/// The peers that these processes are, connecting those that are new.
pub fn connect(processes: &[ProcessName]) -> Result<Box<[PeerId]>, Unreachable> {
    let plugin = lock();
    let is_new = |name: &ProcessName| plugin.names.peer_named(*name).is_none();
    let new = Vec::from_iter(processes.iter().copied().filter(is_new));
    drop(plugin);
    if !new.is_empty() {
        connect_new(&new)?;
    }
    let plugin = lock();
    let peer = |&name| plugin.names.peer_named(name).ok_or(Unreachable);
    processes.iter().map(peer).collect()
}

fn connect_new(processes: &[ProcessName]) -> Result<(), Unreachable> {
    let (mut fetched, mut addresses, mut have_coll) = (Vec::new(), Vec::new(), Vec::new());
    let (mut rosters, mut listed) = (HashMap::new(), Vec::new());
    let mut fetcher = None;
    for &name in processes {
        if let Some((worker, model)) = rosters.remove(&name) {
            listed.push(Listed {
                name,
                worker,
                model,
            });
            continue;
        }
        // A fetch may block, so it is made with the lock free.
        let card = modex::fetch(name);
        let plugin = lock();
        let Card { address, extras } = card.map_err(|cause| {
            say::unreachable(&plugin.worker, &plugin.names, name, None, &cause);
            Unreachable
        })?;
        // What another job has published need not outlast that job.
        let has_roster = name.job == plugin.names.us.job
            && !extras.roster.is_empty()
            && plugin.worker.can_connect_later(&address);
        drop(plugin);
        if has_roster && fetcher.is_none() {
            fetcher = Fetcher::start().ok();
        }
        if has_roster && fetcher.is_some() {
            let entry = |(rank, worker)| (ProcessName { rank, ..name }, (worker, fetched.len()));
            rosters.extend(extras.roster.into_iter().map(entry));
        }
        fetched.push(name);
        addresses.push(address);
        have_coll.push(extras.has_coll);
    }
    let plugin = &mut *lock();
    let (worker, names) = (&mut plugin.worker, &plugin.names);
    let in_order = fetched.iter().chain(listed.iter().map(|it| &it.name));
    log::name_peers(
        worker.engine().next_peer(),
        in_order.map(|&name| names.process(name)),
    );
    let connected = worker.connect(&addresses, |index| fetched[index].job == names.us.job);
    let peers = connected.map_err(|error| {
        let (name, host) = (fetched[error.index], &addresses[error.index].place.host);
        say::unreachable(worker, names, name, Some(host), &error.fault.to_string());
        Unreachable
    })?;
    for (index, peer) in peers.into_iter().enumerate() {
        note_peer(plugin, peer, fetched[index], have_coll[index]);
    }
    let Some(fetcher) = fetcher else {
        return Ok(());
    };
    for Listed {
        name,
        worker,
        model,
    } in listed
    {
        let peer = (plugin.worker).connect_later(worker, &addresses[model], fetcher.lookup(name));
        note_peer(plugin, peer.ok_or(Unreachable)?, name, have_coll[model]);
    }
    Ok(())
}

fn note_peer(plugin: &mut Plugin, peer: PeerId, name: ProcessName, has_coll: bool) {
    plugin.names.add_peer(peer, name);
    plugin.coll.peers.extend(has_coll.then_some(peer));
    plugin.has_remote_peers |= plugin.worker.transport_to(peer) != Some(Kind::Shm);
}
