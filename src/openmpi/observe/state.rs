//! Describes this rank in world ranks, from the engine's queues. The helper does it too, so it
//! calls nothing of Open MPI's that takes a lock or makes an object.

use std::collections::{BTreeSet, HashSet};
use std::sync::atomic::{AtomicI32, Ordering};

use super::waits::{Blocked, Poll, Probed, Wanted};
use crate::diagnose::stack::{Call, Threads};
use crate::diagnose::why::{
    self, Action, Activity, Hold, Link, Message, Need, Party, RankState, RootedCall, Until, Wait,
    WaitsFor,
};
use crate::engine::{Engine, PeerId, Unfinished, Unmatched, Waiting};
use crate::openmpi::abi::{abi, ffi, symbols};
use crate::openmpi::coll::Collectives;
use crate::openmpi::objects::{comm, threads};
use crate::openmpi::output::names::Names;
use crate::openmpi::p2p::client::Completions;
use crate::openmpi::p2p::request::Owner;
use crate::worker::Worker;

/// An answer has the latest roots on this many communicators, beside those that it names anyway.
const ROOTED_COMMS: usize = 16;

const FOREIGN: Need = Need {
    action: Action::Foreign,
    peer: Party::Outsider,
    context: 0,
    tag: None,
};

/// A `Sight` is what the program's threads have made known.
pub struct Sight<'a> {
    pub names: &'a Names,
    pub coll: &'a Collectives,
    /// Of the world.
    pub size: u32,
    pub waits: u32,
    pub blocked: &'a [Blocked],
    pub poll: Option<&'a Poll>,
    pub threads: &'a mut Threads,
}

/// `Pending` is an operation that is not over.
struct Pending {
    /// The addresses by which the program knows it and its communicator.
    request: usize,
    comm: usize,
    need: Need,
    /// Whether Open MPI will start more when it ends.
    is_background: bool,
}

/// Past `MPI_COMM_SELF`'s callbacks. The MTL hears nothing of it until the fence is over.
pub fn is_finalizing() -> bool {
    // SAFETY: the variable lasts as long as the library, and Open MPI changes it atomically.
    let state = unsafe { AtomicI32::from_ptr(symbols().ompi_mpi_state) };
    state.load(Ordering::Acquire) == ffi::OMPI_MPI_STATE_FINALIZE_PAST_COMM_SELF_DESTRUCT as i32
}

pub fn this_thread() -> u32 {
    rustix::thread::gettid().as_raw_pid() as u32
}

/// Whether any send or receive is unfinished.
pub fn has_operations(worker: &Worker<Completions>) -> bool {
    worker.engine().counters().posted_depth > 0 || worker.engine().has_unfinished()
}

pub fn stamp(worker: &Worker<Completions>, coll: &Collectives, waits: u32) -> u64 {
    let stamp = worker.engine().fingerprint() ^ u64::from(waits) << 32;
    stamp.wrapping_add(coll.moves().wrapping_mul(0x9E37_79B9_7F4A_7C15))
}

/// Without the fence, a rank goes on to `MPI_COMM_WORLD`'s callbacks, which may send.
fn skips_the_fence() -> bool {
    // SAFETY: it is a `bool` that start-up has already set.
    (symbols().ompi_async_mpi_finalize).is_some_and(|is_on| unsafe { is_on.read() })
}

impl Sight<'_> {
    pub fn state(&mut self, worker: &Worker<Completions>) -> RankState {
        let mut state = self.waiting(worker);
        state.host = worker.host_of(PeerId::SELF).into();
        state.pid = std::process::id();
        state.is_strict = worker.settings().is_strict();
        // A rank that computes is not held up while its queues are walked.
        if state.activity != Activity::Outside {
            state.links = self.links(worker.engine());
            state.unmatched = worker
                .engine()
                .unmatched_messages()
                .map(|m| self.message(m))
                .collect();
            let waiter = self.threaded_waiter();
            state.has_active_threads = waiter.is_some_and(|it| !self.threads.is_alone(it));
            state.trim();
            self.add_comms(&mut state);
        }
        state
    }

    pub fn waits_for(&mut self, worker: &Worker<Completions>) -> WaitsFor {
        let is_polling = self.poll.is_some_and(|poll| poll.is_idle);
        if self.blocked.is_empty() && !is_polling && !is_finalizing() {
            return WaitsFor::Nobody;
        }
        let mut state = self.waiting(worker);
        state.trim();
        self.add_comms(&mut state);
        let has_company = |waiter| !self.threads.may_be_alone(waiter);
        match WaitsFor::from(&state) {
            WaitsFor::Nobody => WaitsFor::Nobody,
            _ if self.threaded_waiter().is_some_and(has_company) => WaitsFor::Nobody,
            awaited => awaited,
        }
    }

    /// The thread that waits, if others are allowed to call MPI meanwhile.
    fn threaded_waiter(&self) -> Option<u32> {
        let blocked = self.blocked.first().map(|it| it.thread);
        let waiter = blocked.or(self.poll.map(|it| it.thread));
        // Without sessions, no thread may call MPI once one has called `MPI_Finalize`.
        let may_call = threads::is_threaded() && (abi().has_sessions || !is_finalizing());
        may_call.then(|| waiter.unwrap_or_else(std::process::id))
    }

    fn waiting(&self, worker: &Worker<Completions>) -> RankState {
        let (engine, stamp) = (worker.engine(), stamp(worker, self.coll, self.waits));
        let polled_from = || {
            self.poll
                .and_then(|poll| poll.call.clone())
                .unwrap_or_default()
        };
        let activity = match (self.blocked, self.poll) {
            // After the fence, any rank may be in a callback that has yet to send.
            ([_, ..], _) if is_finalizing() => Activity::Outside,
            ([], _) if is_finalizing() => Activity::Finalizing(polled_from()),
            ([first, ..], _) => {
                Activity::Blocked(self.blocked_in(engine, first.call.clone().unwrap_or_default()))
            }
            ([], Some(poll)) if poll.goes_on(stamp) && poll.is_spinning() => {
                let background = self
                    .pending(engine)
                    .filter(|pending| pending.is_background || pending.need.is_collective());
                let background = Vec::from_iter(background.map(|pending| pending.need));
                Activity::Blocked(Wait {
                    call: polled_from(),
                    until: Until::Any,
                    needs: background
                        .iter()
                        .copied()
                        .filter(Need::is_collective)
                        .collect(),
                    background,
                    ..Wait::default()
                })
            }
            ([], Some(poll)) if poll.goes_on(stamp) => {
                // A window keeps a receive posted for which the program does not wait.
                let pending = self
                    .pending(engine)
                    .filter(|pending| !pending.is_background || pending.need.is_collective());
                let mut needs = Vec::from_iter(poll.probe.map(|probe| self.receive(probe)));
                needs.extend(pending.map(|pending| pending.need));
                Activity::Polling(Wait {
                    call: polled_from(),
                    until: Until::Any,
                    needs,
                    ..Wait::default()
                })
            }
            ([], _) => Activity::Outside,
        };
        let may_leave = matches!(activity, Activity::Finalizing(_))
            && (skips_the_fence() || self.coll.is_active());
        let has_news = worker.client().has_queued() || self.coll.has_news();
        RankState {
            activity,
            stamp,
            is_moving: engine.is_moving() || has_news || may_leave,
            ..RankState::default()
        }
    }

    fn blocked_in(&self, engine: &Engine<Completions>, call: Call) -> Wait {
        let (mut needs, mut requests, mut collectives) =
            (Vec::new(), HashSet::new(), HashSet::new());
        for &wanted in self.blocked.iter().flat_map(|blocked| &blocked.wanted) {
            match wanted {
                Wanted::Request(address) | Wanted::OwnCollective(address) => {
                    _ = requests.insert(address)
                }
                Wanted::Collective(comm) => _ = collectives.insert(comm),
                Wanted::Probe(probe) => needs.push(self.receive(probe)),
                Wanted::Member { context, peer } => needs.push(self.member(context, peer)),
                Wanted::Foreign => needs.push(FOREIGN),
            }
        }
        let (mut background, mut unseen) = (Vec::new(), collectives.clone());
        for Pending {
            request,
            comm,
            need,
            is_background,
        } in self.pending(engine)
        {
            let is_step = is_background && need.is_collective() && collectives.contains(&comm);
            if is_step {
                unseen.remove(&comm);
            }
            needs.extend((requests.remove(&request) || is_step).then_some(need));
            background.extend(is_background.then_some(need));
        }
        // What the queues do not show has matched, has just ended, or is some other library's.
        if !requests.is_empty() || !unseen.is_empty() {
            let mut transfers = engine.unfinished_receives().peekable();
            needs.extend(transfers.peek().is_none().then_some(FOREIGN));
            needs.extend(transfers.map(|transfer| self.transfer(transfer)));
        }
        let until = match self.blocked {
            [only] => only.until,
            _ => Until::Any,
        };
        Wait {
            call,
            until,
            needs,
            background,
            ..Wait::default()
        }
    }

    fn pending<'a>(
        &'a self,
        engine: &'a Engine<Completions>,
    ) -> impl Iterator<Item = Pending> + 'a {
        let posted = engine.posted_receives().into_iter();
        let receives = posted.map(|(pattern, &request)| {
            (
                self.receive((pattern, request.operation.get().peer())),
                request,
            )
        });
        let sends = engine
            .unfinished_sends()
            .map(|(send, &request)| (self.transfer(send), request));
        let collectives = self.coll.unfinished().map(|it| Pending {
            request: it.request,
            comm: it.comm.raw().addr(),
            need: self.member(it.comm.context(), it.peer),
            is_background: true,
        });
        // Those of our collectives are told as the members that they wait for.
        let messages = receives
            .chain(sends)
            .filter(|(_, it)| it.owner() != Owner::Collective);
        let messages = messages.map(|(need, request)| {
            let comm = request.view().comm().addr();
            let has_callback = request.view().has_callback();
            let request = request.outer_handle().addr();
            let is_step = need.tag.is_some_and(comm::is_nonblocking_collective);
            Pending {
                request,
                comm,
                need,
                is_background: has_callback || is_step,
            }
        });
        messages.chain(collectives)
    }

    fn member(&self, context: u32, peer: PeerId) -> Need {
        Need {
            action: Action::Collective,
            peer: self.party(peer),
            context,
            tag: None,
        }
    }

    fn rooted(&self, context: u32) -> Vec<RootedCall> {
        let calls = self.coll.recent(context).into_iter().filter_map(|it| {
            let (number, name) = (it.number.into(), it.name().into());
            it.root.map(|root| RootedCall { number, name, root })
        });
        calls.collect()
    }

    fn receive(&self, (pattern, peer): Probed) -> Need {
        Need {
            action: Action::Receive,
            peer: peer.map_or(Party::AnyMember, |peer| self.party(peer)),
            context: pattern.key.context(),
            tag: comm::wanted_tag(pattern),
        }
    }

    fn transfer(
        &self,
        Unfinished {
            peer,
            envelope,
            waiting,
        }: Unfinished,
    ) -> Need {
        let bytes = envelope.len as u64;
        let held = |hold| Action::Send { bytes, hold };
        Need {
            action: match waiting {
                Waiting::Peer => Action::Transfer { bytes },
                Waiting::Match => held(Hold::Protocol),
                Waiting::MatchForLackOfCredit => held(Hold::Limit),
            },
            peer: self.party(peer),
            context: envelope.key.context(),
            tag: Some(comm::tag(envelope.key)),
        }
    }

    fn message(&self, Unmatched { peer, envelope }: Unmatched) -> Message {
        Message {
            from: self.party(peer),
            context: envelope.key.context(),
            tag: comm::tag(envelope.key),
            bytes: envelope.len as u64,
        }
    }

    fn links(&self, engine: &Engine<Completions>) -> Vec<Link> {
        let mut links = Vec::from_iter(engine.link_counts().filter_map(|(peer, counts)| {
            Some(Link {
                peer: self.names.rank(peer)?,
                sent: counts.sent,
                received: counts.received,
                offered: counts.offered,
                held: counts.held,
            })
        }));
        links.sort_unstable_by_key(|link| link.peer);
        links
    }

    fn add_comms(&self, state: &mut RankState) {
        // Finalize frees communicators in its own way, so none is read then.
        if !matches!(state.activity, Activity::Polling(_) | Activity::Blocked(_)) {
            let (context, name) = (0, "MPI_COMM_WORLD".into());
            return state.comms.push(why::Comm {
                context,
                name,
                members: (0..self.size).collect(),
                has_outsiders: false,
                rooted: self.rooted(context),
            });
        }
        let background = state.wait().map_or(&[][..], |wait| &wait.background);
        let needs = state
            .needs()
            .iter()
            .chain(background)
            .map(|need| need.context);
        let mut contexts =
            BTreeSet::from_iter(needs.chain(state.unmatched.iter().map(|m| m.context)));
        // The others may hang for a wrong root on a communicator that this rank has left behind.
        let living = BTreeSet::from_iter(self.names.living_comms().map(|it| it.context()));
        let rooted = living.into_iter().filter(|&it| !self.rooted(it).is_empty());
        contexts.extend(rooted.take(ROOTED_COMMS));
        state.comms.extend(contexts.into_iter().map(|context| {
            let members = self.names.living(context).map(|it| it.open_mpi().members());
            let ours = members
                .iter()
                .flatten()
                .filter(|name| name.job == self.names.us.job);
            let ranks: why::RankSet = ours.map(|name| name.rank).collect();
            why::Comm {
                context,
                name: self.names.comm(context),
                has_outsiders: members.is_none_or(|members| members.len() > ranks.len()),
                members: ranks,
                rooted: self.rooted(context),
            }
        }));
    }

    fn party(&self, peer: PeerId) -> Party {
        self.names.rank(peer).map_or(Party::Outsider, Party::Rank)
    }
}
