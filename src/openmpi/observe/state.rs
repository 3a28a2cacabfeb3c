//! Describes this rank in world ranks, from the engine's queues. The helper does it too, so it
//! calls nothing of Open MPI's that takes a lock or makes an object.

use std::collections::{BTreeSet, HashSet};
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::{Duration, Instant};

use crate::diagnose::why::{
    self, Action, Activity, Call, Glance, Hold, Link, Message, Need, Party, RankState, Stack,
    Subject, Until, Wait,
};
use crate::engine::{Engine, PeerId, Unfinished, Unmatched, Waiting};
use crate::matching::Pattern;
use crate::openmpi::abi::{ffi, symbols};
use crate::openmpi::objects::{comm, threads};
use crate::openmpi::output::log;
use crate::openmpi::output::names::Names;
use crate::openmpi::p2p::client::Completions;
use crate::worker::Worker;

/// A rank counts as polling for this long after it was last seen to.
const POLL_GAP: Duration = Duration::from_millis(1500);

const FOREIGN: Need = Need {
    action: Action::Foreign,
    peer: Party::Outsider,
    context: 0,
    tag: None,
};

/// One thing that a blocking call waits for. It holds no pointer, as the helper reads it.
#[derive(Clone, Copy)]
pub enum Wanted {
    /// The address of a send's or a receive's request.
    Request(usize),
    /// A nonblocking collective on the communicator at this address.
    Collective(usize),
    Probe(Probed),
    /// A member's part in a collective in shared memory.
    Member {
        context: u32,
        peer: PeerId,
    },
    Foreign,
}

/// What a probe looks for, and from whom unless that is anyone.
pub type Probed = (Pattern, Option<PeerId>);

/// A long wait.
pub struct Blocked {
    pub id: u64,
    pub stack: Stack,
    pub until: Until,
    pub wanted: Vec<Wanted>,
}

/// A tick outside any long wait.
pub struct Poll {
    pub stamp: u64,
    pub at: Instant,
    /// Whether nothing has changed since the tick before.
    pub is_idle: bool,
    pub stack: Option<Stack>,
    pub probe: Option<Probed>,
}

/// What the program's threads have made known.
pub struct Sight<'a> {
    pub names: &'a Names,
    pub waits: u32,
    pub blocked: &'a [Blocked],
    pub poll: Option<&'a Poll>,
}

/// An operation that is not over.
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
    state.load(Ordering::Acquire) >= ffi::OMPI_MPI_STATE_FINALIZE_PAST_COMM_SELF_DESTRUCT as i32
}

pub fn stamp(worker: &Worker<Completions>, waits: u32) -> u64 {
    worker.engine().fingerprint() ^ u64::from(waits) << 32
}

/// Without the fence, a rank goes on to `MPI_COMM_WORLD`'s callbacks, which may send.
fn skips_the_fence() -> bool {
    // SAFETY: it is a `bool` that start-up has already set.
    (symbols().ompi_async_mpi_finalize).is_some_and(|is_on| unsafe { is_on.read() })
}

impl Poll {
    /// Whether the program is still polling, with nothing to show for it.
    fn goes_on(&self, stamp: u64) -> bool {
        self.is_idle && self.stamp == stamp && self.at.elapsed() < POLL_GAP
    }
}

impl Subject<Completions> for Sight<'_> {
    fn state(&mut self, worker: &Worker<Completions>) -> RankState {
        let mut state = self.waiting(worker, Stack::call);
        state.host = worker.host_of(PeerId::SELF).into();
        state.pid = std::process::id();
        state.is_strict = worker.settings().strict;
        // A rank that computes is not held up while its queues are walked.
        if state.activity != Activity::Outside {
            state.links = self.links(worker.engine());
            state.unmatched = worker
                .engine()
                .unmatched_messages()
                .map(|m| self.message(m))
                .collect();
            state.trim();
            self.add_comms(&mut state);
        }
        state
    }

    fn glance(&mut self, worker: &Worker<Completions>) -> Glance {
        if self.blocked.is_empty() && !is_finalizing() {
            return Glance::Live;
        }
        let mut state = self.waiting(worker, |_| Call::default());
        state.trim();
        self.add_comms(&mut state);
        Glance::from(&state)
    }

    fn print(&self, text: &str) {
        log::print(text);
    }
}

impl Sight<'_> {
    fn waiting(&self, worker: &Worker<Completions>, call: fn(&Stack) -> Call) -> RankState {
        let (engine, stamp) = (worker.engine(), stamp(worker, self.waits));
        let polled_from = || self.poll.and_then(|poll| poll.stack.as_ref()).map(call);
        let activity = match (self.blocked, self.poll) {
            // After the fence, any rank may be in a callback that has yet to send.
            ([_, ..], _) if is_finalizing() => Activity::Outside,
            ([], _) if is_finalizing() => Activity::Finalizing(polled_from().unwrap_or_default()),
            ([first, ..], _) => Activity::Blocked(self.blocked_in(engine, call(&first.stack))),
            ([], Some(poll)) if poll.goes_on(stamp) => {
                // A window keeps a receive posted for which the program does not wait.
                let pending = self
                    .pending(engine)
                    .filter(|pending| !pending.is_background || pending.need.is_collective());
                let mut needs = Vec::from_iter(poll.probe.map(|probe| self.receive(probe)));
                needs.extend(pending.map(|pending| pending.need));
                Activity::Polling(Wait {
                    call: polled_from().unwrap_or_default(),
                    until: Until::Any,
                    needs,
                    ..Wait::default()
                })
            }
            ([], _) => Activity::Outside,
        };
        let may_leave = matches!(activity, Activity::Finalizing(_)) && skips_the_fence();
        RankState {
            activity,
            stamp,
            is_moving: engine.is_moving() || worker.client().has_queued() || may_leave,
            is_threaded: threads::is_threaded(),
            ..RankState::default()
        }
    }

    fn blocked_in(&self, engine: &Engine<Completions>, call: Call) -> Wait {
        let (mut needs, mut requests, mut collectives) =
            (Vec::new(), HashSet::new(), HashSet::new());
        for &wanted in self.blocked.iter().flat_map(|blocked| &blocked.wanted) {
            match wanted {
                Wanted::Request(address) => _ = requests.insert(address),
                Wanted::Collective(comm) => _ = collectives.insert(comm),
                Wanted::Probe(probe) => needs.push(self.receive(probe)),
                Wanted::Member { context, peer } => needs.push(Need {
                    action: Action::Collective,
                    peer: self.party(peer),
                    context,
                    tag: None,
                }),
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
                self.receive((pattern, request.operation.get().peer)),
                request,
            )
        });
        let sends = engine
            .unfinished_sends()
            .map(|(send, &request)| (self.transfer(send), request));
        receives.chain(sends).map(|(need, request)| {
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
        })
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
                ..why::Comm::default()
            });
        }
        let background = state.wait().map_or(&[][..], |wait| &wait.background);
        let needs = state
            .needs()
            .iter()
            .chain(background)
            .map(|need| need.context);
        let contexts = BTreeSet::from_iter(needs.chain(state.unmatched.iter().map(|m| m.context)));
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
            }
        }));
    }

    fn party(&self, peer: PeerId) -> Party {
        self.names.rank(peer).map_or(Party::Outsider, Party::Rank)
    }
}
