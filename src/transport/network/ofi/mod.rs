//! The libfabric transport, on any provider that has reliable endpoints.
//!
//! Records travel as plain messages into receives that are kept posted, and bulk data as tagged
//! messages between the users' own buffers.

mod bulk;
mod choice;
mod door;
mod endpoint;
mod inbox;
mod library;
mod monitor;
mod network;
mod outbox;
#[cfg(test)]
mod tests;
mod watch;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod sys {
    include!(concat!(env!("CARGO_MANIFEST_DIR"), "/bindings/ofi.rs"));
}

use endpoint::Endpoint;
use library::Library;
use network::Ofi;

use super::Network;
use crate::engine::PeerId;
use crate::os::{Variables, start_library};
use crate::transport::{Fault, Opening};

/// What a posted operation is for.
#[derive(Clone, Copy, Debug)]
enum Task {
    /// A receive into this buffer of the inbox.
    Arrival(usize),
    /// The send of a peer's packet with this number.
    Packet(PeerId, usize),
    /// A part of this transfer, of this length.
    Chunk(usize, usize),
}

/// Opens the provider that the settings name, or else the best for RDMA and the best for IP.
pub fn open(opening: &Opening<'_>) -> Result<Vec<Box<dyn Network>>, Fault> {
    let library = Library::load()?;
    start_library(Variables::default(), || {
        let mut networks: Vec<Box<dyn Network>> = Vec::new();
        let mut reason = None;
        for group in choice::candidates(opening.settings) {
            let mut faults = Vec::new();
            let opened = group.iter().find_map(|provider| {
                let network = choice::best_offer(library, provider, opening.local_rank)
                    .and_then(Endpoint::open)
                    .map(|endpoint| Ofi::new(endpoint, opening));
                network
                    .inspect_err(|fault| tracing::debug!("{}", fault.cause))
                    .map_err(|fault| faults.push(fault))
                    .ok()
            });
            networks.extend(opened.map(|network| Box::new(network) as _));
            // The last group is the one that every host should have.
            reason = faults.into_iter().next();
        }
        match reason {
            Some(fault) if networks.is_empty() => Err(fault),
            _ => Ok(networks),
        }
    })
}
