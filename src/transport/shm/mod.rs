//! Shared memory between processes on one host.
//!
//! Each process owns a segment. Any peer may write to its inbox, and the busiest few get a fast box
//! each, which needs no atomic read-modify-write. So memory and polling stay bounded however many
//! ranks there are. Longer payload waits in the sender's own staging area.

mod bounce;
mod cell;
mod chooser;
mod distance;
mod doorbell;
mod keeper;
mod receive;
mod ring;
mod segment;
mod send;
mod single_copy;
mod staging;
mod sync;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

pub use doorbell::Doorbell;

use super::{Fault, Opening, WorkerId};
use crate::engine::{Limits, PeerId};
use bounce::{BOUNCE_BUFFERS, BOUNCE_LEN, Dock};
use chooser::Chooser;
use keeper::Keeper;
use receive::Reader;
use ring::InboxReader;
use segment::{FAST_BOXES, MOST_LINKS, Segment};
use send::Outlet;
use single_copy::{Copies, Process};
use staging::{Staging, rotation};

/// How to find a process's segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShmAddress {
    pub process: u32,
    pub descriptor: u32,
    /// Where the process has its own segment, which lets a cross-process copy check its aim.
    pub mapped_at: u64,
    /// Whether it has a progress thread to wake.
    pub has_helper: bool,
}

/// A local peer's number within this transport.
#[derive(Clone, Copy, Debug)]
pub struct LinkId(u16);

pub struct Shm {
    worker: WorkerId,
    segment: Arc<Segment>,
    /// `None` once the peer has gone.
    links: Vec<Option<Link>>,
    inbox: InboxReader,
    readers: Vec<Reader>,
    free_fast_boxes: Vec<u8>,
    free_bounce_buffers: Vec<u8>,
    shortest_bounced: usize,
    staging: Staging,
    copies: Copies,
    /// Something suggests that a peer has gone.
    is_suspicious: bool,
    single_copy: Option<bool>,
    /// Whether ranks outnumber cores. Two copies then cannot overlap, and one is better.
    is_oversubscribed: bool,
    has_helper: bool,
    patience: Duration,
    keeper: Keeper,
}

// SAFETY: the pointers inside lead into segments that move with it.
unsafe impl Send for Shm {}

struct Link {
    peer: PeerId,
    segment: Segment,
    outlet: Outlet,
    dock: Dock,
    has_helper: bool,
    /// The fast box of ours that it has been granted.
    fast_box: Option<u8>,
    inbox_records: u32,
    process: Process,
    chooser: Chooser,
}

/// Keeps the doorbell mapped for a thread that sleeps on it.
pub struct DoorbellHandle(Arc<Segment>);

impl Shm {
    pub fn open(opening: &Opening<'_>) -> Result<Self, Fault> {
        let (ranks, is_oversubscribed) = (opening.local_ranks as usize, opening.is_oversubscribed);
        let staging = Staging::new(ranks, rotation(ranks, is_oversubscribed));
        let (segment, file) = Segment::create(opening.worker, staging.size())
            .map_err(|error| fault("shared memory could not be made", &error))?;
        let segment = Arc::new(segment);
        let keeper =
            Keeper::start(opening.worker, Arc::clone(&segment), file).map_err(|error| {
                let remedy = "raise the limits on processes and memory (ulimit -u, ulimit -v)";
                Fault::new(format!("a thread could not be started: {error}"), remedy)
            })?;
        Ok(Self {
            worker: opening.worker,
            segment,
            links: Vec::new(),
            // SAFETY: the segment is new, and only this value reads it.
            inbox: unsafe { InboxReader::new() },
            readers: Vec::new(),
            free_fast_boxes: (0..FAST_BOXES as u8).rev().collect(),
            free_bounce_buffers: (0..BOUNCE_BUFFERS as u8).rev().collect(),
            shortest_bounced: bounce::shortest(is_oversubscribed),
            staging,
            copies: Copies::default(),
            is_suspicious: false,
            // Timing would measure only the scheduler.
            single_copy: opening
                .settings
                .single_copy
                .or(is_oversubscribed.then_some(true)),
            is_oversubscribed,
            has_helper: opening.settings.progress_thread,
            patience: opening.settings.connect_timeout,
            keeper,
        })
    }

    pub fn limits(&self) -> Limits {
        let has_single_copy = self.is_oversubscribed && self.single_copy == Some(true);
        Limits {
            short: 16 << 10,
            fragment: BOUNCE_LEN,
            eager: if has_single_copy {
                single_copy::SMALLEST - 1
            } else {
                256 << 10
            },
        }
    }

    pub fn address(&self) -> ShmAddress {
        ShmAddress {
            process: std::process::id(),
            descriptor: self.keeper.descriptor(),
            mapped_at: std::ptr::from_ref(&self.segment.layout().worker) as u64,
            has_helper: self.has_helper,
        }
    }

    /// Maps the peer at once. It sends only after seeing that, so nothing that it has sent can be
    /// lost by its exit.
    pub fn connect(
        &mut self,
        peer: PeerId,
        worker: WorkerId,
        address: ShmAddress,
    ) -> Result<LinkId, Fault> {
        let id = self.links.len();
        if id == MOST_LINKS {
            let cause = format!("this process has already met {MOST_LINKS} others on its host");
            return Err(Fault::new(cause, "leave shm out of the transports setting"));
        }
        let segment = keeper::fetch(worker, address.process, address.descriptor, self.patience)
            .map_err(|error| fault("its shared memory could not be opened", &error))?;
        self.links.push(Some(Link {
            peer,
            segment,
            outlet: Outlet::default(),
            dock: Dock::default(),
            has_helper: address.has_helper,
            fast_box: None,
            inbox_records: 0,
            process: Process::new(worker, address),
            chooser: Chooser::default(),
        }));
        self.segment.layout().known[id]
            .worker
            .store(worker.0, Ordering::Release);
        Ok(LinkId(id as u16))
    }

    pub fn doorbell(&self) -> DoorbellHandle {
        DoorbellHandle(Arc::clone(&self.segment))
    }

    /// Whether the peer is held by a signal or a debugger, as far as we can tell.
    pub fn is_stopped(&self, id: LinkId) -> bool {
        self.links[id.index()]
            .as_ref()
            .is_some_and(|link| link.process.is_stopped())
    }

    /// Stops peers from starting on any more of our buffers.
    pub fn withdraw(&mut self) {
        self.copies.withdraw(self.segment.layout());
    }
}

impl LinkId {
    #[inline(always)]
    fn index(self) -> usize {
        self.0.into()
    }
}

impl std::ops::Deref for DoorbellHandle {
    type Target = Doorbell;

    fn deref(&self) -> &Doorbell {
        &self.0.layout().doorbell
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
