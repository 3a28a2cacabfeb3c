//! Copies straight between two processes' buffers, by both at once.
//!
//! They claim chunks from one counter, so the receiver finishes alone if the sender is busy.
//! If the kernel refuses either of them anything, the whole payload is streamed instead.

use std::sync::atomic::{AtomicU64, Ordering};

use super::chooser::Method;
use super::segment::{COPY_SLOTS, Layout};
use super::{LinkId, Shm, ShmAddress};
use crate::engine::{Listener, Moved, Path, TransferId};
use crate::region::Region;
use crate::transport::WorkerId;

/// Below this, a system call costs more than a second copy.
pub const SMALLEST: usize = 32 << 10;
/// Chunks that the receiver copies in one poll.
const CHUNKS_PER_POLL: usize = 64;

/// One copy's progress, in the receiver's segment.
#[repr(C, align(128))]
pub struct CopySlot {
    /// The copy's generation in the high half, and its next chunk in the low half.
    claim: AtomicU64,
    /// How many chunks are over, and `REFUSED` if any of them failed.
    over: AtomicU64,
}

const REFUSED: u64 = 1 << 63;
const NO_CHUNK: u64 = u32::MAX as u64;

#[derive(Default)]
pub struct Copies {
    active: Vec<Copy>,
    generation: u32,
}

struct Copy {
    link: LinkId,
    transfer: TransferId,
    into: Region,
    from: u64,
    slot: usize,
    generation: u32,
}

/// A peer as the kernel knows it.
pub struct Process {
    worker: WorkerId,
    address: ShmAddress,
    /// `None` until tried.
    is_reachable: Option<bool>,
}

#[derive(Clone, Copy)]
enum Direction {
    Read,
    Write,
}

impl Shm {
    pub fn receive_bulk(
        &mut self,
        id: LinkId,
        transfer: TransferId,
        into: Region,
        from: u64,
    ) -> Path {
        let Some(link) = &mut self.links[id.index()] else {
            return Path::Stream;
        };
        let is_free = |slot: &usize| self.copies.active.iter().all(|copy| copy.slot != *slot);
        let is_allowed = self.single_copy != Some(false) && into.size() >= SMALLEST;
        let slot = (0..COPY_SLOTS)
            .find(is_free)
            .filter(|_| is_allowed && link.process.is_reachable());
        let forced = match slot {
            None => Some(Method::Pipeline),
            Some(_) => self.single_copy.map(|_| Method::SingleCopy),
        };
        let (Method::SingleCopy, Some(slot)) = (link.chooser.begin(into.size(), forced), slot)
        else {
            return Path::Stream;
        };
        let generation = self.copies.generation.wrapping_add(1);
        self.copies.generation = generation;
        let shared = &self.segment.layout().copies[slot];
        shared.over.store(0, Ordering::Relaxed);
        shared
            .claim
            .store(u64::from(generation) << 32, Ordering::Release);
        self.copies.active.push(Copy {
            link: id,
            transfer,
            into,
            from,
            slot,
            generation,
        });
        Path::Cma(u64::from(generation) << 32 | slot as u64)
    }

    pub fn streamed(&mut self, id: LinkId) {
        if let Some(link) = &mut self.links[id.index()] {
            link.chooser.end();
        }
    }

    pub fn join_cma(&mut self, id: LinkId, from: Region, ticket: u64, into: u64) -> Option<()> {
        let link = self.links[id.index()]
            .as_mut()
            .filter(|_| self.single_copy != Some(false))?;
        let theirs = link.segment.layout();
        let slot = theirs.copies.get(ticket as u32 as usize)?;
        // A dead peer's process id may pass to another process.
        while !theirs.liveness.has_stopped() && link.process.is_reachable() {
            slot.copy_chunk(
                (ticket >> 32) as u32,
                &mut link.process,
                Direction::Write,
                from,
                into,
            )?;
        }
        Some(())
    }

    pub(super) fn poll_copies(&mut self, listener: &mut impl Listener) {
        let mut turns = CHUNKS_PER_POLL;
        self.copies.active.retain(|copy| {
            let slot = &self.segment.layout().copies[copy.slot];
            let Some(link) = &mut self.links[copy.link.index()] else {
                return true;
            };
            while turns > 0
                && !link.segment.layout().liveness.has_stopped()
                && slot
                    .copy_chunk(
                        copy.generation,
                        &mut link.process,
                        Direction::Read,
                        copy.into,
                        copy.from,
                    )
                    .is_some()
            {
                turns -= 1;
            }
            // Pairs with the additions to `over`: every chunk counted has landed.
            let over = slot.over.load(Ordering::Acquire);
            // A sender that closed by force has its buffer back, and may have changed it under us.
            let has_left = link.segment.layout().liveness.has_stopped();
            if has_left || over & !REFUSED < chunks(copy.into.size()).1 {
                return true;
            }
            link.chooser.end();
            if over & REFUSED != 0 {
                tracing::debug!("a cross-process copy was refused; using the pipeline from now on");
                link.process.is_reachable = Some(false);
            }
            listener.bulk_received(
                copy.transfer,
                if over & REFUSED == 0 {
                    Moved::Whole
                } else {
                    Moved::Refused
                },
            );
            false
        });
    }

    pub(super) fn fail_copies(&mut self, id: LinkId, listener: &mut impl Listener) {
        for copy in self
            .copies
            .active
            .extract_if(.., |copy| copy.link.0 == id.0)
        {
            listener.bulk_received(copy.transfer, Moved::Failed);
        }
    }
}

impl Copies {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.active.is_empty()
    }

    pub fn withdraw(&mut self, ours: &Layout) {
        for copy in self.active.drain(..) {
            ours.copies[copy.slot]
                .claim
                .fetch_or(NO_CHUNK, Ordering::Relaxed);
        }
    }
}

/// The size and the number of a payload's chunks. Both sides must reckon them alike.
fn chunks(len: usize) -> (usize, u64) {
    let size = (len / 4)
        .clamp(32 << 10, 512 << 10)
        .next_multiple_of(4 << 10);
    (size, len.div_ceil(size) as u64)
}

impl CopySlot {
    /// `None` once no chunk is left to claim.
    fn copy_chunk(
        &self,
        generation: u32,
        process: &mut Process,
        direction: Direction,
        ours: Region,
        theirs: u64,
    ) -> Option<()> {
        let (size, count) = chunks(ours.size());
        let take = |claim: u64| {
            (claim >> 32 == generation.into() && claim & NO_CHUNK < count).then_some(claim + 1)
        };
        let chunk = self
            .claim
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, take)
            .ok()?
            & NO_CHUNK;
        let offset = chunk as usize * size;
        let mut over = 1;
        if !process.copy(
            direction,
            ours.part(offset, size),
            theirs.wrapping_add(offset as u64),
        ) {
            process.is_reachable = Some(false);
            // Our chunk is not yet counted, so the slot cannot have passed to another copy.
            let next = self.claim.fetch_or(NO_CHUNK, Ordering::Relaxed) & NO_CHUNK;
            over += count.saturating_sub(next);
            self.over.fetch_or(REFUSED, Ordering::Relaxed);
        }
        self.over.fetch_add(over, Ordering::Release);
        Some(())
    }
}

impl Process {
    pub fn new(worker: WorkerId, address: ShmAddress) -> Self {
        Self {
            worker,
            address,
            is_reachable: None,
        }
    }

    /// Reading its name from its memory proves both the permission and the process id.
    fn is_reachable(&mut self) -> bool {
        if self.is_reachable.is_none() {
            let mut name = [0; 8];
            // SAFETY: the bytes outlive the copy, which is their only user.
            let into = unsafe { Region::new(name.as_mut_ptr(), name.len()) };
            let is_read = self.copy(Direction::Read, into, self.address.mapped_at);
            self.is_reachable = Some(is_read && u64::from_ne_bytes(name) == self.worker.0);
        }
        self.is_reachable == Some(true)
    }

    pub fn is_stopped(&self) -> bool {
        let status = std::fs::read_to_string(format!("/proc/{}/stat", self.address.process));
        let state = |status: &str| status.rsplit_once(") ")?.1.chars().next();
        status.is_ok_and(|status| matches!(state(&status), Some('T' | 't')))
    }

    fn copy(&self, direction: Direction, mut ours: Region, mut theirs: u64) -> bool {
        let call = match direction {
            Direction::Read => libc::process_vm_readv,
            Direction::Write => libc::process_vm_writev,
        };
        while ours.size() > 0 {
            let local = libc::iovec {
                iov_base: ours.start().cast(),
                iov_len: ours.size(),
            };
            let remote = libc::iovec {
                iov_base: theirs as *mut _,
                iov_len: ours.size(),
            };
            // SAFETY: our side is a region that is still lent, and the kernel checks the other.
            let copied = unsafe {
                call(
                    self.address.process as libc::pid_t,
                    &local,
                    1,
                    &remote,
                    1,
                    0,
                )
            };
            if copied <= 0 {
                return false;
            }
            ours = ours.part(copied as usize, usize::MAX);
            theirs = theirs.wrapping_add(copied as u64);
        }
        true
    }
}
