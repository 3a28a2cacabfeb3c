//! What one rank says of itself. Every rank in it is a world rank.

use serde::{Deserialize, Serialize};

use super::ranks::{Rank, RankSet};
use crate::diagnose::stack::Call;

/// A `RankState` is one rank's answer to a gather.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankState {
    pub host: String,
    pub pid: u32,
    pub activity: Activity,
    /// Changes whenever a request starts, moves or ends, a message arrives or a wait ends.
    pub stamp: u64,
    /// It has work that needs no new act of any program: a matched transfer, or a queued record.
    pub is_moving: bool,
    /// Its thread did not look again in time, so its wait may be over without our knowing.
    pub is_unconfirmed: bool,
    /// A thread other than the one that waits could still call MPI.
    pub has_active_threads: bool,
    /// Its standard sends wait for their match.
    pub is_strict: bool,
    /// Those that have carried anything, by rank.
    pub links: Vec<Link>,
    pub unmatched: Vec<Message>,
    /// How many there were before [`RankState::trim`].
    pub unmatched_total: usize,
    /// Those that the needs and the messages name, and some that have had a rooted collective.
    pub comms: Vec<Comm>,
}

/// An `Activity` says where the program's thread is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Activity {
    /// Not known to be in a wait.
    #[default]
    Outside,
    /// In a test loop, or in a wait of Open MPI's own. Either may end at any time.
    Polling(Wait),
    Blocked(Wait),
    /// In `MPI_Finalize`, past `MPI_COMM_SELF`'s callbacks.
    Finalizing(Call),
}

/// A `Wait` is a call that cannot end yet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub call: Call,
    pub until: Until,
    pub needs: Vec<Need>,
    /// How many there were before [`RankState::trim`].
    pub needs_total: usize,
    /// Requests whose completion makes the rank send more although the wait goes on, such as
    /// those of a nonblocking collective.
    pub background: Vec<Need>,
}

/// `Until` says how many of its needs end a wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Until {
    #[default]
    All,
    Any,
}

/// A `Need` is one thing that a wait waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Need {
    pub action: Action,
    pub peer: Party,
    pub context: u32,
    /// `None` for any. Collectives have negative ones.
    pub tag: Option<i32>,
}

/// An `Action` is the kind of a need.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// A receive or a probe that nothing has matched.
    Receive,
    /// A send that nothing has matched.
    Send { bytes: u64, hold: Hold },
    /// A member's part in a collective in shared memory.
    Collective,
    /// A message that is on its way.
    Transfer { bytes: u64 },
    /// A request that is not tagmq's: a file's, a window's or a generalized one.
    Foreign,
}

/// A `Hold` says why a send waits for its match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hold {
    /// It is synchronous, or too large to buffer.
    Protocol,
    /// The receiver's `unexpected_limit` is spent.
    Limit,
}

/// A `Party` is the other end of a need or a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Party {
    Rank(Rank),
    /// `MPI_ANY_SOURCE`.
    AnyMember,
    /// A process of another job, or none that we know. It cannot be asked.
    Outsider,
}

/// A `Message` has arrived, and no receive has taken it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub from: Party,
    pub context: u32,
    pub tag: i32,
    pub bytes: u64,
}

/// A `Comm` is a communicator, as one rank knows it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Comm {
    pub context: u32,
    pub name: String,
    /// Those that can send to us on it.
    pub members: RankSet,
    pub has_outsiders: bool,
    /// The last few collectives with a root that this rank has begun on it.
    pub rooted: Vec<RootedCall>,
}

/// A `RootedCall` is a collective that names a root.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RootedCall {
    /// Its place among the communicator's collectives, which is the same for all members.
    pub number: u64,
    pub name: String,
    /// As the program gave it, so a rank of the communicator.
    pub root: u32,
}

/// A `Link` counts messages. Held against the other end's, it shows that nothing is in flight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub peer: Rank,
    pub sent: u64,
    pub received: u64,
    /// Our sends that wait to hear of their match.
    pub offered: u32,
    /// Its sends that wait for a match here. Fewer than it offers means an answer in flight.
    pub held: u32,
}

impl Need {
    pub fn is_collective(&self) -> bool {
        self.action == Action::Collective || self.tag.is_some_and(|tag| tag < 0)
    }

    /// Whether only a new act of the peer's program can meet it.
    pub fn awaits_peer(&self) -> bool {
        !matches!(self.action, Action::Transfer { .. } | Action::Foreign)
    }
}

impl Wait {
    /// The communicator, if this is a collective's wait.
    pub fn collective(&self) -> Option<u32> {
        let is_collective = self.needs.iter().all(Need::is_collective);
        let first = self.needs.first().filter(|_| is_collective)?;
        Some(first.context)
    }
}

impl RankState {
    pub fn wait(&self) -> Option<&Wait> {
        match &self.activity {
            Activity::Polling(wait) | Activity::Blocked(wait) => Some(wait),
            Activity::Outside | Activity::Finalizing(_) => None,
        }
    }

    pub fn call(&self) -> Option<&Call> {
        match &self.activity {
            Activity::Finalizing(call) => Some(call),
            _ => self.wait().map(|wait| &wait.call),
        }
    }

    /// The MPI function that it is in, if that is known.
    pub fn call_name(&self) -> Option<&str> {
        match self.activity {
            Activity::Finalizing(_) => Some("MPI_Finalize"),
            _ => self.call()?.name.as_deref(),
        }
    }

    pub fn needs(&self) -> &[Need] {
        self.wait().map_or(&[], |wait| &wait.needs)
    }

    pub fn comm(&self, context: u32) -> Option<&Comm> {
        self.comms.iter().find(|comm| comm.context == context)
    }

    /// The ranks of this job of which any one could meet the need.
    pub fn peers_of(&self, need: &Need) -> impl Iterator<Item = Rank> + '_ {
        let (one, comm) = match need.peer {
            Party::Rank(rank) => (Some(rank), None),
            Party::AnyMember => (None, self.comm(need.context)),
            Party::Outsider => (None, None),
        };
        let members = comm.into_iter().flat_map(|comm| comm.members.iter());
        one.into_iter().chain(members)
    }

    /// Whether the need may be met with no act of any rank of this job.
    pub fn is_open(&self, need: &Need) -> bool {
        !need.awaits_peer()
            || match need.peer {
                Party::Rank(_) => false,
                Party::AnyMember => self
                    .comm(need.context)
                    .is_none_or(|comm| comm.has_outsiders),
                Party::Outsider => true,
            }
    }

    pub(super) fn link(&self, peer: Rank) -> Link {
        let found = self.links.binary_search_by_key(&peer, |link| link.peer);
        found.map_or(Link::default(), |at| self.links[at])
    }

    /// Whether a state that came from another process names only ranks of a job of `size`.
    pub(crate) fn fits(&self, size: Rank) -> bool {
        let background = self.wait().map_or(&[][..], |wait| &wait.background);
        let needs = self.needs().iter().chain(background).map(|need| need.peer);
        let mut parties = needs.chain(self.unmatched.iter().map(|message| message.from));
        parties.all(|party| !matches!(party, Party::Rank(rank) if rank >= size))
            && self.comms.iter().all(|comm| comm.members.fits(size))
    }
}
