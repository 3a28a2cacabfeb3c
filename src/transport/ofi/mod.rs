//! libfabric, on any provider that has reliable endpoints.
//!
//! Packets travel as plain messages into receives that are kept posted, and chunks as tagged
//! messages between the users' own buffers.

mod bounce;
mod choice;
mod endpoint;
mod fabric;
mod library;
mod monitor;
mod object;
mod profile;
mod queue;
mod resend;
#[cfg(test)]
mod tests;
mod tuning;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod sys {
    include!(concat!(env!("CARGO_MANIFEST_DIR"), "/bindings/ofi.rs"));
}

use endpoint::Endpoint;
use fabric::Ofi;
use library::Library;
use profile::Profile;

use super::network::Network;
use super::network::over;
use crate::sys::start_library;
use crate::transport::{Fault, Opening};

/// Which of the default providers to open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    RdmaAndIp,
    Ip,
}

/// Opens the provider that the settings name, or else the best of each kind that is wanted.
pub fn open(opening: &Opening<'_>, wanted: Wanted) -> Result<Vec<Box<dyn Network>>, Fault> {
    let library = Library::load(opening.ranks)?;
    let mut groups = choice::candidates(opening.settings);
    if wanted == Wanted::Ip {
        groups.drain(..groups.len() - 1);
    }
    let is_candidate = |name: &str| groups.iter().flatten().any(|it| it.starts_with(name));
    start_library(tuning::for_opening(opening, is_candidate), || {
        let (mut networks, mut reason) = (Vec::new(), None);
        for group in &groups {
            let mut faults = Vec::new();
            networks.extend(group.iter().find_map(|provider| {
                open_provider(library, provider, opening)
                    .inspect_err(|fault| tracing::debug!("{}", fault.cause))
                    .map_err(|fault| faults.push(fault))
                    .ok()
            }));
            // The last group is the one that every host should have.
            reason = faults.into_iter().next();
        }
        match reason {
            Some(fault) if networks.is_empty() => Err(fault),
            _ => Ok(networks),
        }
    })
}

fn open_provider(
    library: &'static Library,
    provider: &str,
    opening: &Opening<'_>,
) -> Result<Box<dyn Network>, Fault> {
    let offer = choice::best_offer(library, provider, opening.local_rank)?;
    let wishes = profile::wishes(&offer, opening.ranks);
    let endpoint = Endpoint::open(offer, wishes)?;
    let profile = Profile::of(&endpoint);
    Ok(over(Ofi::new(endpoint, profile, opening.worker)?, opening))
}
