//! Our own segment and our peers': making, mapping, and taking back what a departed peer had.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::layout::Head;
use super::link::{LinkId, LocalLink};
use super::liveness::LivenessHold;
use super::process::Process;
use super::segment::{Segment, SegmentFile};
use super::sharing;
use super::slot::CopyMode;
use super::staging::Destinations;
use super::tuning::Tuning;
use crate::engine::{Listener, Loss, PeerId};
use crate::sys::{EventThread, Task};
use crate::transport::{Fault, Opening, WorkerId};

/// What a peer needs to find a process's segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShmAddress {
    pub process: u32,
    pub descriptor: u32,
    pub staging_len: u32,
    /// Where the process has its own segment, which lets a cross-process copy check its aim.
    pub mapped_at: u64,
}

/// The mappings of this process and of every connected peer.
pub struct Peers {
    /// By number. `None` once the peer has gone.
    links: Vec<Option<LocalLink>>,
    ours: Segment,
    file: Arc<SegmentFile>,
    file_server: Option<Task>,
    suspects_departure: bool,
    retired: Vec<RetiredLink>,
    departed: Vec<(PeerId, LinkId)>,
    spare_links: Vec<usize>,
    worker: WorkerId,
    process: u32,
    patience: Duration,
    tuning: Tuning,
}

/// A link that has gone, whose part of our segment is not yet free.
struct RetiredLink {
    id: usize,
    /// The process that may still write there.
    writer: Option<Process>,
    bounce_buffers: Vec<u32>,
}

impl Peers {
    pub fn open(opening: &Opening<'_>, tuning: Tuning) -> Result<Self, Fault> {
        let (worker, ranks) = (opening.worker, opening.local_ranks as usize);
        let (ours, file) = Segment::create(worker, tuning.staging_len, tuning.cells, ranks)
            .map_err(|error| fault("shared memory could not be made", &error))?;
        Ok(Self {
            links: Vec::new(),
            ours,
            file: Arc::new(file),
            file_server: None,
            suspects_departure: false,
            retired: Vec::new(),
            departed: Vec::new(),
            spare_links: Vec::new(),
            worker,
            process: std::process::id(),
            patience: opening.settings.connect_timeout,
            tuning,
        })
    }

    pub fn serve_on(&mut self, events: &EventThread) {
        let segment = Arc::new(self.ours.clone());
        events.keep(|| LivenessHold::new(segment));
        self.file_server = sharing::serve(self.worker, Arc::clone(&self.file), events).ok();
    }

    pub fn address(&self) -> ShmAddress {
        ShmAddress {
            process: self.process,
            descriptor: self.file.file.as_raw_fd() as u32,
            staging_len: self.tuning.staging_len as u32,
            mapped_at: std::ptr::from_ref(&self.ours.head().worker) as u64,
        }
    }

    #[inline(always)]
    pub fn ours(&self) -> &Segment {
        &self.ours
    }

    #[inline(always)]
    pub fn get(&self, id: usize) -> Option<&LocalLink> {
        self.links.get(id)?.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: usize) -> Option<&mut LocalLink> {
        self.links.get_mut(id)?.as_mut()
    }

    #[inline(always)]
    pub fn get_with_ours(&mut self, id: usize) -> Option<(&mut LocalLink, &Head)> {
        Some((self.links.get_mut(id)?.as_mut()?, self.ours.head()))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (usize, &mut LocalLink)> {
        let links = self.links.iter_mut().enumerate();
        links.filter_map(|(id, link)| Some((id, link.as_mut()?)))
    }

    /// Maps the peer, and then gives it a mailbox.
    pub fn connect(
        &mut self,
        peer: PeerId,
        worker: WorkerId,
        address: ShmAddress,
    ) -> Result<LinkId, Fault> {
        let id = self.spare_links.last().copied().unwrap_or(self.links.len());
        if id == self.file.mailboxes {
            let cause = format!("this process is already connected to {id} others on its host");
            let remedy = "close some of them, or leave shm out of the transports setting";
            return Err(Fault::new(cause, remedy));
        }
        let link = (self.map(id, peer, worker, address))
            .map_err(|error| fault("its shared memory could not be opened", &error))?;
        let ours = self.ours.head();
        ours.known[id].store(worker.0, Ordering::Release);
        if self.spare_links.pop().is_none() {
            self.links.push(None);
            ours.links.store(id as u32 + 1, Ordering::Release);
        }
        // It may have been waiting for this mailbox.
        link.segment.head().presence.waiters.ring();
        self.links[id] = Some(link);
        Ok(LinkId::new(id))
    }

    fn map(
        &self,
        id: usize,
        peer: PeerId,
        worker: WorkerId,
        at: ShmAddress,
    ) -> io::Result<LocalLink> {
        let file = sharing::fetch(worker, at.process, at.descriptor, self.patience)?;
        let theirs = Segment::attach(file, worker, at.staging_len as usize)?;
        let mailbox = self.file.map_mailbox(id)?;
        let may_copy = self.tuning.mode != Some(CopyMode::StageOnly);
        let process = Process::new(worker, at.process, at.mapped_at, may_copy);
        // SAFETY: a spare mailbox is zeroed and has no reader, and our head gives this number.
        Ok(unsafe { LocalLink::new(id, peer, theirs, mailbox, self.tuning.cells, process) })
    }

    /// Returns whether the link can now be written.
    #[cold]
    pub fn open_send_end(&mut self, id: usize) -> bool {
        let Some(Some(link)) = self.links.get_mut(id) else {
            return false;
        };
        link.find_mailbox(self.worker, self.tuning.measures_distance);
        let is_lost = link.is_lost();
        self.suspects_departure |= is_lost;
        link.send_end.is_some() && !is_lost
    }

    pub fn check_for_departures(&mut self) {
        self.suspects_departure |= self.links.iter().flatten().any(LocalLink::is_lost);
    }

    /// Whether `take_lost` is worth calling.
    #[inline(always)]
    pub fn suspects_departure(&self) -> bool {
        self.suspects_departure
    }

    /// The links whose peers have ended or been given up, and that are not yet retired.
    pub fn take_lost(&mut self) -> Vec<usize> {
        self.suspects_departure = false;
        let lost = self.iter_mut().filter(|(_, link)| link.is_lost());
        lost.map(|(id, _)| id).collect()
    }

    /// Unmaps a lost peer, and reports it. Nothing may point into its link any more.
    pub fn retire(&mut self, id: usize, listener: &mut impl Listener) {
        let Some(link) = self.links[id].take() else {
            return;
        };
        let loss = match link.fault {
            Some(cause) => Loss::Failed(cause),
            None if link.segment.head().liveness.has_closed() => Loss::Closed,
            None => {
                listener.exited(link.peer);
                Loss::Failed("its process has died".into())
            }
        };
        self.retired.push(RetiredLink {
            id,
            writer: (loss != Loss::Closed).then_some(link.process),
            bounce_buffers: link.bounces.given,
        });
        self.departed.push((link.peer, LinkId::new(id)));
        listener.lost(link.peer, loss);
    }

    pub fn take_departed(&mut self) -> Vec<(PeerId, LinkId)> {
        std::mem::take(&mut self.departed)
    }

    /// Frees the mailboxes that their last peers can no longer write. Returns the bounce buffers
    /// that those peers had.
    pub fn recycle(&mut self) -> Vec<u32> {
        let mut bounce_buffers = Vec::new();
        self.retired.retain_mut(|link| {
            let is_free = link.writer.as_ref().is_none_or(Process::is_gone)
                && self.file.clear_mailbox(link.id).is_ok();
            if is_free {
                self.ours.head().known[link.id].store(0, Ordering::Relaxed);
                bounce_buffers.append(&mut link.bounce_buffers);
                self.spare_links.push(link.id);
            }
            !is_free
        });
        bounce_buffers
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        // A forked child has the memory, but must not speak for its parent.
        if self.process == std::process::id() {
            self.ours.head().liveness.close();
        }
    }
}

impl Destinations for Peers {
    fn staged_until(&self, link: usize) -> u64 {
        let end = self.get(link).and_then(|link| link.send_end.as_ref());
        end.map_or(0, |end| end.staged_until)
    }

    fn has_read(&mut self, link: usize, position: u64) -> bool {
        let end = self.get_mut(link).and_then(|link| link.send_end.as_mut());
        end.is_none_or(|end| end.has_read(position))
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
