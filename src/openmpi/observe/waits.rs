//! What the program's threads make known of their waits, for whichever thread answers.

use std::time::{Duration, Instant};

use super::account::Timer;
use crate::diagnose::stack::Call;
use crate::diagnose::why::Until;
use crate::engine::PeerId;
use crate::matching::Pattern;

/// A rank counts as polling for this long after it was last seen to.
const POLL_GAP: Duration = Duration::from_millis(1500);

/// Open MPI's functions that spin until the members have agreed on a new communicator.
const AGREEMENTS: [&str; 2] = ["ompi_comm_nextcid", "ompi_comm_activate"];
/// How the calls begin in which those wait for collectives alone, and never for the launcher or for
/// a message with the program's tag.
const MAKERS: [&str; 9] = [
    "MPI_Comm_dup",
    "MPI_Comm_split",
    "MPI_Cart_",
    "MPI_Graph_create",
    "MPI_Dist_graph_create",
    "MPI_Intercomm_merge",
    "MPI_File_open",
    "MPI_Win_create",
    "MPI_Win_allocate",
];

/// `Wanted` is one thing that a blocking call waits for. It holds no pointer, as the helper reads it.
#[derive(Clone, Copy)]
pub enum Wanted {
    /// The address of a send's or a receive's request.
    Request(usize),
    /// The address of the request of one of our nonblocking collectives.
    OwnCollective(usize),
    /// Another component's, on the communicator at this address.
    Collective(usize),
    Probe(Probed),
    /// A member's part in one of our blocking collectives.
    Member {
        context: u32,
        peer: PeerId,
    },
    Foreign,
}

/// What a probe looks for, and from whom unless that is anyone.
pub type Probed = (Pattern, Option<PeerId>);

/// `Blocked` is a long wait.
#[derive(Default)]
pub struct Blocked {
    pub id: u64,
    pub thread: u32,
    /// `None` until somebody asks.
    pub call: Option<Call>,
    pub until: Until,
    pub wanted: Vec<Wanted>,
    /// It runs only if the call began before the rank's account did.
    pub timer: Timer,
}

/// A `Poll` is a tick outside any long wait.
pub struct Poll {
    pub stamp: u64,
    pub thread: u32,
    pub at: Instant,
    /// Whether nothing has changed since the tick before.
    pub is_idle: bool,
    /// `None` until somebody asks.
    pub call: Option<Call>,
    pub probe: Option<Probed>,
}

impl Wanted {
    pub fn is_collective(&self) -> bool {
        matches!(
            self,
            Self::OwnCollective(_) | Self::Collective(_) | Self::Member { .. }
        )
    }
}

impl Poll {
    /// Whether the loop is Open MPI's own, and ends only when a collective does.
    pub fn is_spinning(&self) -> bool {
        self.call.as_ref().is_some_and(|call| {
            let name = call.name.as_deref().unwrap_or_default();
            (name == "MPI_Comm_create" || MAKERS.iter().any(|it| name.starts_with(it)))
                && call
                    .internals
                    .iter()
                    .any(|it| AGREEMENTS.contains(&it.as_str()))
        })
    }

    /// Whether the program is still polling, with nothing to show for it.
    pub fn goes_on(&self, stamp: u64) -> bool {
        self.is_idle && self.stamp == stamp && self.at.elapsed() < POLL_GAP
    }
}
