//! Gives each new peer its number and its route.
//!
//! A rank opens only the networks that its job seems to need, and publishes the others as spare.
//! If it later meets a peer that only a spare one reaches, it opens that and *calls*: it sends its
//! new address as its first record. The peer works out the same from the two published addresses,
//! and waits for the call.

use std::task::{Poll, ready};
use std::time::Duration;

use super::Worker;
use super::address::WorkerAddress;
use super::peers::PeerInfo;
use super::router::{self, Choice, OpenNetwork, Route};
use crate::engine::{Client, Limits, Listener, Loss, PeerId};
use crate::sys::memory_hooks;
use crate::transport::network::Contact;
use crate::transport::{Fault, Kind, WorkerId};

/// The least time between two calls of `age_callers`.
const TICK: Duration = Duration::from_millis(100);

/// Why one of the addresses given to [`Worker::connect`] cannot be reached.
#[derive(Clone, Debug)]
pub struct Unreachable {
    /// Its place among the addresses given.
    pub index: usize,
    pub fault: Fault,
}

/// A peer whose call has not come yet.
pub(super) struct Caller {
    worker: WorkerId,
    /// Whether anything has waited for it since the last tick, and for how long in all.
    pub is_watched: bool,
    waited: Duration,
}

/// A peer for one of our networks to learn of.
struct Newcomer<'a> {
    network: usize,
    contact: Contact<'a>,
    is_to_be_called: bool,
}

impl<C: Client> Worker<C> {
    /// Numbers the peers, new or known. `is_sibling` says of each whether it closes when we do.
    pub fn connect(
        &mut self,
        addresses: &[WorkerAddress],
        is_sibling: impl Fn(usize) -> bool,
    ) -> Result<Vec<PeerId>, Unreachable> {
        self.router.forget_departed_links();
        let (mut ids, mut newcomers, mut result) = (Vec::new(), Vec::new(), Ok(()));
        for (index, address) in addresses.iter().enumerate() {
            match self.add_peer(address, is_sibling(index), &mut newcomers) {
                Ok(id) => ids.push(id),
                Err(fault) => {
                    result = Err(Unreachable { index, fault });
                    break;
                }
            }
        }
        if let Err((peer, fault)) = self.tell_networks(&newcomers) {
            let index = ids.iter().position(|&id| id == peer).unwrap_or(0);
            result = Err(Unreachable { index, fault });
        }
        self.answer_calls();
        if self.has_network_peers {
            // It starts to tick once it has seen them.
            self.presence().helper.ring();
        }
        result.map(|()| ids)
    }

    fn add_peer<'a>(
        &mut self,
        address: &'a WorkerAddress,
        is_sibling: bool,
        newcomers: &mut Vec<Newcomer<'a>>,
    ) -> Result<PeerId, Fault> {
        if let Some(&id) = self.by_worker.get(&address.worker) {
            return Ok(id);
        }
        let peer = self.engine.next_peer();
        let route = self.find_route(peer, address, newcomers)?;
        self.enrol(address.worker, address, route, is_sibling);
        Ok(peer)
    }

    /// Whether others would reach this worker by a network that can wait for its address.
    pub fn may_be_connected_later(&self) -> bool {
        (self.router.networks.first()).is_some_and(|it| it.network.connects_on_first_use())
    }

    /// Whether `connect_later` can take the workers that are like this one.
    pub fn can_connect_later(&self, model: &WorkerAddress) -> bool {
        self.deferring_network(model).is_some()
    }

    /// Numbers a new worker of our job that [is like](WorkerAddress::is_like) a connected one.
    /// From its first use on, `fetch` is polled for its own address, on any thread.
    pub fn connect_later(
        &mut self,
        worker: WorkerId,
        model: &WorkerAddress,
        mut fetch: impl FnMut() -> Poll<Result<WorkerAddress, String>> + Send + 'static,
    ) -> Option<PeerId> {
        let (index, at) = self.deferring_network(model)?;
        let route = Route::Network(index as u8, self.router.networks[index].kind);
        let neighbour = *self.by_worker.get(&model.worker)?;
        let peer = self.enrol(worker, model, route, true);
        let lookup = move || {
            let address = ready!(fetch())?;
            tracing::debug!(peer = peer.0, "fetched its address");
            let is_its = address.worker == worker;
            let network = address.networks.into_iter().nth(at).filter(|_| is_its);
            Poll::Ready(network.map(|it| it.address).ok_or_else(|| {
                "its address has changed since the job started; start MPI equally often in every rank".into()
            }))
        };
        (self.router.networks[index].network).connect_later(
            peer,
            worker,
            neighbour,
            Box::new(lookup),
        );
        Some(peer)
    }

    /// Its place among our networks, and among the model's.
    fn deferring_network(&self, model: &WorkerAddress) -> Option<(usize, usize)> {
        let Some(Choice::Network(index, at)) = router::choose(&self.address, model) else {
            return None;
        };
        (self.router.networks[index].network.connects_on_first_use()).then_some((index, at))
    }

    /// `address` is that of the worker, or of one like it.
    fn enrol(
        &mut self,
        worker: WorkerId,
        address: &WorkerAddress,
        route: Route,
        is_sibling: bool,
    ) -> PeerId {
        let peer = (self.engine).add_peer(self.limits_of(route), address.credit as usize);
        let about = PeerInfo::new(worker, address, is_sibling);
        if peer.index() < self.peers.len() {
            self.peers[peer.index()] = about;
        } else {
            self.router.routes.push(Route::None);
            self.peers.push(about);
        }
        self.by_worker.insert(worker, peer);
        self.set_route(peer, route);
        peer
    }

    fn find_route<'a>(
        &mut self,
        peer: PeerId,
        theirs: &'a WorkerAddress,
        newcomers: &mut Vec<Newcomer<'a>>,
    ) -> Result<Route, Fault> {
        let (worker, choice) = (theirs.worker, router::choose(&self.address, theirs));
        let shared = match (choice, self.router.shm.as_mut().zip(theirs.shm)) {
            (Some(Choice::Shm), Some((shm, address))) => {
                self.has_local_peers = true;
                return Ok(Route::Shm(shm.connect(peer, worker, address)?));
            }
            (Some(Choice::AwaitCall(kind)), _) => {
                let caller = Caller {
                    worker,
                    is_watched: false,
                    waited: Duration::ZERO,
                };
                self.callers.insert(peer, caller);
                // The caller takes the best that it finds it has.
                for open in &mut self.router.networks {
                    open.has_peers |= theirs.spare.contains(&open.kind);
                }
                self.has_network_peers = true;
                return Ok(Route::Awaited(kind));
            }
            (Some(Choice::Network(ours, at)), _) => Some((ours, at)),
            (Some(Choice::Call), _) => self.open_towards(theirs),
            _ => None,
        };
        let (network, at) = shared.ok_or_else(|| self.no_route(theirs))?;
        let address = &theirs.networks[at].address;
        newcomers.push(Newcomer {
            network,
            contact: Contact {
                peer,
                worker,
                address,
            },
            is_to_be_called: choice == Some(Choice::Call),
        });
        Ok(Route::Network(
            network as u8,
            self.router.networks[network].kind,
        ))
    }

    /// Opens spare networks until one reaches `theirs`. Returns its place in both lists.
    fn open_towards(&mut self, theirs: &WorkerAddress) -> Option<(usize, usize)> {
        let is_wanted = |kind: &Kind| theirs.networks.iter().any(|it| it.kind == *kind);
        loop {
            let ours = Vec::from_iter(self.router.networks.iter().map(OpenNetwork::name));
            let is_apart = self.address.place.boot != theirs.place.boot;
            if let Some((_, index, at)) = router::best_shared(&ours, &theirs.networks, is_apart) {
                return Some((index, at));
            }
            let kinds = Vec::from_iter(self.spare.iter().copied().filter(is_wanted));
            let untried = self.spare.len();
            // A network that `transports` names is never spare, so no failure here is an error.
            memory_hooks::without_patching(|| self.open_networks(&kinds)).ok()?;
            if self.spare.len() == untried {
                return None;
            }
        }
    }

    /// An error names one peer at fault. All who were new to its network are lost.
    fn tell_networks(&mut self, newcomers: &[Newcomer<'_>]) -> Result<(), (PeerId, Fault)> {
        let mut result = Ok(());
        for (index, open) in self.router.networks.iter_mut().enumerate() {
            let its = || newcomers.iter().filter(move |it| it.network == index);
            let contacts = Vec::from_iter(its().map(|it| it.contact));
            if contacts.is_empty() {
                continue;
            }
            (open.has_peers, self.has_network_peers) = (true, true);
            if let Err((peer, fault)) = open.network.connect(&contacts) {
                for contact in contacts {
                    self.by_worker.remove(&contact.worker);
                    (self.engine).lost(contact.peer, Loss::Failed(fault.to_string()));
                }
                result = Err((peer, fault));
                continue;
            }
            for newcomer in its().filter(|it| it.is_to_be_called) {
                open.network.call(newcomer.contact.peer);
            }
        }
        result
    }

    /// Routes the awaited peers whose calls have come.
    #[cold]
    pub(super) fn answer_calls(&mut self) {
        let mut calls = Vec::new();
        self.callers.retain(|&peer, &mut Caller { worker, .. }| {
            let mut networks = self.router.networks.iter().enumerate();
            let call = networks.find_map(|(at, it)| Some((at, it.network.call_from(worker)?)));
            call.map(|call| calls.push((peer, worker, call))).is_none()
        });
        let mut newcomers = Vec::new();
        for &(peer, worker, (network, ref address)) in &calls {
            let route = Route::Network(network as u8, self.router.networks[network].kind);
            self.engine.set_limits(peer, self.limits_of(route));
            self.set_route(peer, route);
            newcomers.push(Newcomer {
                network,
                contact: Contact {
                    peer,
                    worker,
                    address,
                },
                is_to_be_called: false,
            });
        }
        // The engine has heard of any failure.
        let _ = self.tell_networks(&newcomers);
    }

    /// For each tick: gives up the callers that have been waited for too long.
    pub(super) fn age_callers(&mut self) {
        let timeout = self.settings.connect_timeout;
        self.callers.retain(|&peer, caller| {
            caller.waited += TICK * u32::from(std::mem::take(&mut caller.is_watched));
            if caller.waited > timeout {
                let cause = format!(
                    "it started with no network that reaches this rank, and has not opened one \
                     in {} s; see its output, or name a network that both hosts have in the \
                     setting transports",
                    timeout.as_secs_f64()
                );
                self.engine.lost(peer, Loss::Failed(cause));
            }
            caller.waited <= timeout
        });
    }

    fn limits_of(&self, route: Route) -> Limits {
        match (route, &self.router.shm) {
            (Route::Shm(_), Some(shm)) => shm.limits(),
            (Route::Network(index, _), _) => {
                self.router.networks[usize::from(index)].network.limits()
            }
            // Nothing can be sent before the call, so any will do.
            _ => self.router.networks[0].network.limits(),
        }
    }

    fn set_route(&mut self, peer: PeerId, route: Route) {
        self.router.routes[peer.index()] = route;
        let by = match route {
            Route::Network(index, _) => self.router.networks[usize::from(index)].network.fabric(),
            Route::Shm(_) => Kind::Shm.name(),
            Route::None | Route::Awaited(_) => return,
        };
        tracing::info!(peer = peer.0, "reached by {by} on {}", self.host_of(peer));
    }

    fn no_route(&self, theirs: &WorkerAddress) -> Fault {
        let ours = WorkerAddress {
            networks: Vec::from_iter(self.router.networks.iter().map(OpenNetwork::name)),
            spare: self.spare.clone(),
            ..self.address.clone()
        };
        let absent = self
            .absent
            .iter()
            .map(|it| (it.kind, it.fault.cause.as_str()));
        explain_no_route(&ours, theirs, absent)
    }
}

/// `absent` says why each network that this side tried could not open.
fn explain_no_route<'a>(
    ours: &WorkerAddress,
    theirs: &WorkerAddress,
    absent: impl Iterator<Item = (Kind, &'a str)>,
) -> Fault {
    let (here, there) = (ours.offers(), theirs.offers());
    let mut cause =
        format!("no transport joins them (this side has {here}; that side has {there})");
    if ours.place.host == theirs.place.host && ours.shm.and(theirs.shm).is_some() {
        cause += ", as they share neither a PID nor a network namespace";
    }
    let has_tried_none = |it: &WorkerAddress| it.networks.is_empty() && !it.spare.is_empty();
    if has_tried_none(ours) && has_tried_none(theirs) {
        cause += "; neither has a network open, because each job started on one host";
        let remedy = "start either job with a network named in the setting transports \
                      (for instance shm,ofi)";
        return Fault::new(cause, remedy);
    }
    let is_wanted = |kind| theirs.networks.iter().any(|it| it.kind == kind);
    let absent = Vec::from_iter(absent.filter(|it| ours.networks.is_empty() || is_wanted(it.0)));
    cause.extend(absent.iter().map(|(kind, why)| format!("; {kind}: {why}")));
    let remedy = match absent.is_empty() {
        true => {
            "see that both hosts have a network in common, and that the setting transports \
                 allows it on both sides (for instance shm,ofi)"
        }
        false => {
            "install libfabric or UCX on both hosts, and see that the setting transports \
                  allows it"
        }
    };
    Fault::new(cause, remedy)
}

#[cfg(test)]
mod tests {
    use super::super::address::tests::any_address;
    use super::*;

    #[test]
    fn only_a_library_that_failed_to_open_is_asked_for() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut alone = |spare: &[Kind]| WorkerAddress {
            networks: Vec::new(),
            spare: spare.into(),
            ..any_address(&mut rng)
        };
        let (one, other, spent) = (alone(&[Kind::Ofi]), alone(&[Kind::Ofi]), alone(&[]));
        let said = explain_no_route(&one, &other, [].into_iter()).to_string();
        assert!(
            said.contains("neither has a network open") && !said.contains("install"),
            "{said}"
        );
        let said = explain_no_route(&spent, &other, [].into_iter()).to_string();
        assert!(
            said.contains("transports") && !said.contains("install"),
            "{said}"
        );
        let said = explain_no_route(&spent, &other, [(Kind::Ofi, "not found")].into_iter());
        assert!(said.cause.ends_with("ofi: not found") && said.remedy.starts_with("install"));
    }
}
