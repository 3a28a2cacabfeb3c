//! Shared memory between processes on one host.
//!
//! Each process owns a segment, in which each peer has a window of its own with a ring. So no
//! peer can fill or block another's way. Short payload travels in the ring, longer payload waits
//! in the sender's staging area, and large transfers may go straight between the two buffers.

mod attention;
mod bounce;
mod bulk;
mod cell;
mod chooser;
mod claim;
mod departure;
mod distance;
mod layout;
mod link;
mod liveness;
mod nudge;
mod process;
mod receive;
mod ring;
mod segment;
mod send;
mod sharing;
mod staging;
mod transfer;
mod tuning;

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

pub use layout::{BOARD_LEN, MOST_CELLS, VERSION};
use serde::{Deserialize, Serialize};

use super::{Fault, Opening, WorkerId};
use crate::engine::{Limits, PeerId, TransferId};
use crate::sys::copy::Stores;
use crate::sys::sync::{Presence, PresenceHandle};
use crate::sys::{EventThread, Task};
use chooser::Chooser;
use link::{Inlet, Link, Links};
use liveness::LivenessHold;
use process::Process;
use segment::{Segment, SegmentFile};
use staging::Staging;
use tuning::Tuning;

/// How to find a process's segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShmAddress {
    pub process: u32,
    pub descriptor: u32,
    pub staging_len: u32,
    /// Where the process has its own segment, which lets a cross-process copy check its aim.
    pub mapped_at: u64,
}

/// A local peer's number within this transport. It is used again after [`Shm::take_departed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(u16);

/// Whose time a poll takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// The program is waiting, or has asked for a progress thread.
    Program,
    /// The program computes.
    Helper,
}

pub struct Shm {
    /// The rings that every poll reads. They point into the links.
    polled: Vec<Inlet>,
    links: Links,
    segment: Segment,
    staging: Staging,
    tuning: Tuning,
    /// Whether a poll has more to do than to read rings.
    has_chores: bool,
    /// Links that have raised attention, and are not yet drained.
    raised: Vec<usize>,
    /// Links with transfers, in the order of their turns.
    moving: VecDeque<usize>,
    /// Sends that were started after their link had gone.
    orphans: Vec<TransferId>,
    /// The size of all incoming transfers, and how their fragments are stored.
    inflow: usize,
    stores: Stores,
    odometer: u64,
    /// Something suggests that a peer has gone.
    is_suspicious: bool,
    /// Links that have gone, each with the process that may still write, and its bounce buffers.
    retired: Vec<(usize, Option<Process>, Vec<u32>)>,
    departed: Vec<(PeerId, LinkId)>,
    spare_links: Vec<usize>,
    spare_bounces: Vec<u32>,
    pub caller: Caller,
    worker: WorkerId,
    patience: Duration,
    file: Arc<SegmentFile>,
    file_server: Option<Task>,
    process: u32,
}

impl Drop for Shm {
    fn drop(&mut self) {
        // A forked child has the memory, but must not speak for its parent.
        if self.process == std::process::id() {
            self.segment.head().liveness.close();
        }
    }
}

// SAFETY: the pointers inside lead into mappings that move with it.
unsafe impl Send for Shm {}

impl Shm {
    pub fn open(opening: &Opening<'_>) -> Result<Self, Fault> {
        let (worker, tuning) = (opening.worker, Tuning::choose(opening));
        let ranks = opening.local_ranks as usize;
        let (segment, file) = Segment::create(worker, tuning.staging_len, tuning.cells, ranks)
            .map_err(|error| fault("shared memory could not be made", &error))?;
        Ok(Self {
            polled: Vec::new(),
            links: Links::default(),
            segment,
            staging: Staging::new(tuning.staging_len),
            tuning,
            has_chores: false,
            raised: Vec::new(),
            moving: VecDeque::new(),
            orphans: Vec::new(),
            inflow: 0,
            stores: Stores::Cached,
            odometer: 0,
            is_suspicious: false,
            retired: Vec::new(),
            departed: Vec::new(),
            spare_links: Vec::new(),
            spare_bounces: bounce::all(),
            caller: Caller::Program,
            worker,
            patience: opening.settings.connect_timeout,
            file: Arc::new(file),
            file_server: None,
            process: std::process::id(),
        })
    }

    /// Call before giving out the address. From now on the thread's death tells peers that this
    /// process has died, and it hands the segment to those that cannot open it through `/proc`.
    pub fn serve_on(&mut self, events: &EventThread) {
        let segment = Arc::new(self.segment.clone());
        events.keep(|| LivenessHold::new(segment));
        self.file_server = sharing::serve(self.worker, Arc::clone(&self.file), events).ok();
    }

    pub fn limits(&self) -> Limits {
        self.tuning.limits
    }

    pub fn address(&self) -> ShmAddress {
        ShmAddress {
            process: std::process::id(),
            descriptor: self.file.file.as_raw_fd() as u32,
            staging_len: self.tuning.staging_len as u32,
            mapped_at: std::ptr::from_ref(&self.segment.head().worker) as u64,
        }
    }

    /// Maps the peer, and then gives it a window.
    pub fn connect(
        &mut self,
        peer: PeerId,
        worker: WorkerId,
        address: ShmAddress,
    ) -> Result<LinkId, Fault> {
        self.recycle();
        let id = self
            .spare_links
            .last()
            .copied()
            .unwrap_or(self.links.0.len());
        if id == self.file.windows {
            let cause = format!("this process is already connected to {id} others on its host");
            let remedy = "close some of them, or leave shm out of the transports setting";
            return Err(Fault::new(cause, remedy));
        }
        let link = (self.map(id, peer, worker, address))
            .map_err(|error| fault("its shared memory could not be opened", &error))?;
        let ours = self.segment.head();
        ours.known[id].store(worker.0, Ordering::Release);
        if self.spare_links.pop().is_none() {
            self.links.0.push(None);
            ours.links.store(id as u32 + 1, Ordering::Release);
        }
        // It may have been waiting for this window.
        link.segment.head().presence.waiters.ring();
        self.links.0[id] = Some(link);
        Ok(LinkId(id as u16))
    }

    fn map(&self, id: usize, peer: PeerId, worker: WorkerId, at: ShmAddress) -> io::Result<Link> {
        let file = sharing::fetch(worker, at.process, at.descriptor, self.patience)?;
        let (segment, anchor, cells) = Segment::attach(file, worker, at.staging_len as usize)?;
        let window = self.file.map_window(id)?;
        let inlet = Inlet {
            window: (&*window).into(),
            // SAFETY: the window is zeroed and this link's alone, and our head gives the number.
            reader: unsafe { ring::Reader::new(self.tuning.cells) },
            sender: segment.head().into(),
            staging: segment.staging(),
            peer,
            link: id,
            mark: 0,
            idle_rounds: 0,
        };
        let may_copy = self.tuning.single_copy != Some(false);
        let process = Process::new(worker, at.process, at.mapped_at, may_copy);
        let chooser = Chooser::new(self.tuning.single_copy_handicap);
        Ok(Link::new(
            segment,
            (anchor, cells),
            window,
            inlet,
            process,
            chooser,
        ))
    }

    /// The links that have gone. Call it before `connect`, which may use their numbers again.
    pub fn take_departed(&mut self) -> Vec<(PeerId, LinkId)> {
        std::mem::take(&mut self.departed)
    }

    pub fn presence(&self) -> PresenceHandle {
        self.segment.presence()
    }

    /// Our board, and a handle that keeps it mapped.
    pub fn board(&self) -> (NonNull<u8>, PresenceHandle) {
        self.segment.board()
    }

    pub fn board_of(&self, id: LinkId) -> Option<(NonNull<u8>, PresenceHandle)> {
        Some(self.links.get(id.index())?.segment.board())
    }

    #[inline(always)]
    pub fn presence_of(&self, id: LinkId) -> Option<&Presence> {
        Some(&self.links.get(id.index())?.segment.head().presence)
    }

    /// Rises whenever much payload has been received or copied.
    pub fn odometer(&self) -> u64 {
        self.odometer
    }

    /// Whether the peer has mapped us, as of our last attempt to send to it.
    pub fn has_connected_to_us(&self, id: LinkId) -> bool {
        (self.links.get(id.index())).is_some_and(|link| link.outlet.is_some())
    }

    /// Whether the peer is held by a signal or a debugger, as far as we can tell.
    pub fn is_stopped(&self, id: LinkId) -> bool {
        (self.links.get(id.index())).is_some_and(|link| link.process.is_stopped())
    }
}

impl LinkId {
    /// Leads nowhere.
    pub const GONE: Self = Self(u16::MAX);

    #[inline(always)]
    fn index(self) -> usize {
        self.0.into()
    }
}

fn fault(what: &str, error: &io::Error) -> Fault {
    let remedy = match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => "raise the limit on open files (ulimit -n)",
        Some(libc::ENOMEM) => "raise the limit on memory (ulimit -v)",
        Some(libc::EFBIG) => "raise the limit on file size (ulimit -f)",
        _ => {
            "check that the process is alive, runs as the same user and may use memfd_create, \
             or use a network instead, by setting transports to ofi"
        }
    };
    Fault::new(format!("{what}: {error}"), remedy)
}
