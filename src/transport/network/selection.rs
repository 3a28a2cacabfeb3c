//! Which networks a rank opens.
//!
//! Each open network pins memory, holds queues on the adapter and lengthens the address that
//! every peer fetches. So by default a rank opens its best fabric, and one fallback over TCP for
//! the hosts that lack it.

use super::adapters::Adapters;
use super::interface::{Network, Priority};
use crate::transport::ofi::{self, Wanted};
use crate::transport::{Fault, Kind, Opening};
use crate::transport::{psm, ucx};

type Opened = Result<Vec<Box<dyn Network>>, Fault>;

/// Opens the networks of one kind that this host has: at least one, or the reason for none.
pub fn open(kind: Kind, opening: &Opening<'_>) -> Opened {
    open_as(kind, Wanted::RdmaAndIp, opening)
}

/// Tries those of `kinds` that are needed, and returns how each fared. Those that the settings
/// name outright are all needed.
pub fn open_best(kinds: &[Kind], opening: &Opening<'_>) -> Vec<(Kind, Opened)> {
    let mut kinds = Vec::from_iter(kinds.iter().copied().filter(|&kind| kind != Kind::Shm));
    if kinds
        .iter()
        .all(|&kind| opening.settings.transports.requires(kind))
    {
        return Vec::from_iter(kinds.into_iter().map(|kind| (kind, open(kind, opening))));
    }
    let open = |kind, wanted| open_as(kind, wanted, opening);
    choose(&mut kinds, Adapters::here(), open, |it| it.priority())
}

/// Tries those that a rank would, in a job on several hosts.
pub fn open_between_hosts(opening: &Opening<'_>) -> Vec<(Kind, Opened)> {
    open_best(&opening.settings.transports.candidates(true), opening)
}

fn open_as(kind: Kind, wanted: Wanted, opening: &Opening<'_>) -> Opened {
    match kind {
        Kind::Shm => Ok(Vec::new()),
        Kind::Psm2 => psm::open::<psm::Psm2>(opening),
        Kind::Psm => psm::open::<psm::Psm>(opening),
        Kind::Ofi => ofi::open(opening, wanted),
        Kind::Ucx => ucx::open(opening),
    }
}

fn choose<N>(
    kinds: &mut [Kind],
    adapters: Adapters,
    mut open: impl FnMut(Kind, Wanted) -> Result<Vec<N>, Fault>,
    priority: impl Fn(&N) -> Priority,
) -> Vec<(Kind, Result<Vec<N>, Fault>)> {
    kinds.sort_by_key(|kind| match kind {
        Kind::Ucx if adapters == Adapters::Mellanox => 1,
        Kind::Ofi => 2,
        Kind::Ucx => 3,
        _ => 0,
    });
    let mut outcomes: Vec<(Kind, Result<Vec<N>, Fault>)> = Vec::new();
    for &mut kind in kinds {
        let networks = outcomes.iter().flat_map(|(_, it)| it.iter().flatten());
        let priorities = Vec::from_iter(networks.map(&priority));
        let has_best = priorities.iter().any(|&it| it > Priority::Sockets);
        let has_fallback = priorities.iter().any(|&it| it <= Priority::Sockets);
        let is_needed = match kind {
            Kind::Ofi => true,
            Kind::Ucx => !has_fallback || (!has_best && adapters != Adapters::None),
            _ => !has_best,
        };
        if is_needed {
            let wanted = if has_best {
                Wanted::Ip
            } else {
                Wanted::RdmaAndIp
            };
            outcomes.push((kind, open(kind, wanted)));
        }
    }
    // UCX may have been tried for an adapter and found only TCP, where libfabric is preferred.
    let is_fallback = |it: &Result<Vec<N>, Fault>| {
        let mut networks = it.iter().flatten();
        networks.any(|network| priority(network) == Priority::Sockets)
    };
    if outcomes
        .iter()
        .any(|(kind, it)| *kind == Kind::Ofi && is_fallback(it))
    {
        outcomes.retain(|(kind, it)| *kind != Kind::Ucx || !is_fallback(it));
    }
    outcomes
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::Kind::{Ofi, Psm2, Ucx};
    use super::Priority::{Native, Rdma, Sockets, Verbs};
    use super::*;

    type Networks = &'static [(Kind, Priority)];

    #[rstest]
    #[case::ethernet(Adapters::None, &[(Ofi, Sockets), (Ucx, Sockets)], &[(Ofi, Sockets)])]
    #[case::no_libfabric(Adapters::None, &[(Ucx, Sockets)], &[(Ucx, Sockets)])]
    #[case::mellanox(
        Adapters::Mellanox,
        &[(Ofi, Verbs), (Ofi, Sockets), (Ucx, Rdma)],
        &[(Ucx, Rdma), (Ofi, Sockets)],
    )]
    #[case::ucx_without_verbs(
        Adapters::Mellanox,
        &[(Ofi, Verbs), (Ofi, Sockets), (Ucx, Sockets)],
        &[(Ofi, Verbs), (Ofi, Sockets)],
    )]
    #[case::efa(
        Adapters::Other,
        &[(Ofi, Rdma), (Ofi, Sockets), (Ucx, Rdma)],
        &[(Ofi, Rdma), (Ofi, Sockets)],
    )]
    #[case::libfabric_without_verbs(
        Adapters::Other,
        &[(Ofi, Sockets), (Ucx, Rdma)],
        &[(Ofi, Sockets), (Ucx, Rdma)],
    )]
    #[case::omni_path(
        Adapters::Other,
        &[(Psm2, Native), (Ofi, Verbs), (Ofi, Sockets), (Ucx, Rdma)],
        &[(Psm2, Native), (Ofi, Sockets)],
    )]
    fn a_rank_keeps_its_best_fabric_and_one_fallback(
        #[case] adapters: Adapters,
        #[case] present: Networks,
        #[case] expected: Networks,
    ) {
        let open = |kind, wanted| {
            let is_opened = |it: &(Kind, Priority)| {
                it.0 == kind && (kind != Ofi || wanted != Wanted::Ip || it.1 == Sockets)
            };
            let networks = Vec::from_iter(present.iter().copied().filter(is_opened));
            match networks.is_empty() {
                true => Err(Fault::new("absent", "install it")),
                false => Ok(networks),
            }
        };
        let outcomes = choose(&mut [Psm2, Kind::Psm, Ofi, Ucx], adapters, open, |it| it.1);
        let kept = outcomes
            .into_iter()
            .flat_map(|(_, it)| it.unwrap_or_default());
        assert_eq!(Vec::from_iter(kept), expected);
    }
}
