//! The memory that each process owns and its local peers map. It is anonymous, so it vanishes
//! with the last of them and takes no room in `/dev/shm`. Only pages that are used take memory.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::fs::{FallocateFlags, MemfdFlags, Mode, SealFlags};
use rustix::mm::{Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::process::Resource;

use super::layout::{GRANULE, Head, MAILBOX_LEN, MOST_CELLS, MOST_LINKS, PeerMailbox, View};
use super::liveness::Liveness;
use crate::sys::sync::{Presence, PresenceHandle};
use crate::transport::WorkerId;

const STAGING_START: usize = size_of::<Head>().next_multiple_of(GRANULE);

/// The name that a worker's segment and socket go by.
pub fn name(worker: WorkerId) -> String {
    // Any user can list these names, so they leave out half of what names us on a network.
    format!("tagmq-{:010x}", worker.0 >> 24)
}

struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and is reached only through atomics and the rings.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(file: impl AsFd, offset: usize, len: usize) -> io::Result<Self> {
        let (access, offset) = (ProtFlags::READ | ProtFlags::WRITE, offset as u64);
        // SAFETY: a new mapping, wherever the kernel likes, disturbs nothing. The advice only
        // keeps it out of core files, where each page would be filled in and written.
        let start = unsafe {
            let start =
                rustix::mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, offset)?;
            let _ = rustix::mm::madvise(start, len, Advice::LinuxDontDump);
            start
        };
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, len })
    }

    /// Moves it `distance` further into its file, which needs no descriptor.
    fn slide(&mut self, distance: usize) -> io::Result<()> {
        if distance > 0 {
            let (old, len) = (self.start.as_ptr().cast(), self.len);
            // SAFETY: the mapping is ours and not borrowed. It grows, and then loses its front.
            unsafe {
                let new = rustix::mm::mremap(old, len, distance + len, MremapFlags::MAYMOVE)?;
                self.start = NonNull::new_unchecked(new.cast::<u8>()).add(distance);
                let _ = rustix::mm::munmap(new, distance);
            }
        }
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it now.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// A segment's head and staging area, which stay mapped while any clone lives.
#[derive(Clone)]
pub struct Segment {
    /// The mapping's, repeated so that the fast path need not follow the `Arc`.
    start: NonNull<u8>,
    len: usize,
    _mapping: Arc<Mapping>,
}

// SAFETY: the pointer leads into the mapping, which is `Send` and `Sync`, and is kept with it.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

/// Our own segment's file, through which we map its mailboxes.
pub struct SegmentFile {
    pub file: OwnedFd,
    mailboxes_start: usize,
    pub mailboxes: usize,
}

/// One mailbox, mapped by its writer or its reader.
pub struct MappedMailbox(Mapping);

/// A hold on a peer's mailboxes until it says which is ours. A descriptor would do the same, but
/// one for each peer would use up the program's.
pub struct MailboxArea {
    mapping: Mapping,
    pub mailboxes: usize,
    /// How many cells of each ring are used.
    pub cells: usize,
}

impl Segment {
    pub fn create(
        worker: WorkerId,
        staging_len: usize,
        cells: usize,
        fewest_mailboxes: usize,
    ) -> io::Result<(Self, SegmentFile)> {
        let mailboxes_start = STAGING_START + staging_len.next_multiple_of(GRANULE);
        // Going past this limit would raise a signal, not an error.
        let limit = rustix::process::getrlimit(Resource::Fsize).current;
        let room = (limit.unwrap_or(u64::MAX) as usize).saturating_sub(mailboxes_start);
        let mailboxes = (room / MAILBOX_LEN).min(MOST_LINKS);
        if mailboxes < fewest_mailboxes.clamp(1, MOST_LINKS) {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = rustix::fs::memfd_create(name(worker), flags)?;
        rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        rustix::fs::ftruncate(&file, (mailboxes_start + mailboxes * MAILBOX_LEN) as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let segment = Self::map(&file, mailboxes_start)?;
        segment.head().cells.store(cells as u32, Ordering::Relaxed);
        segment.head().worker.store(worker.0, Ordering::Release);
        let file = SegmentFile {
            file,
            mailboxes_start,
            mailboxes,
        };
        Ok((segment, file))
    }

    pub fn attach(
        file: impl AsFd,
        worker: WorkerId,
        staging_len: usize,
    ) -> io::Result<(Self, MailboxArea)> {
        let foreign = || io::Error::other("it is not that process's segment");
        let mailboxes_start = STAGING_START + staging_len.next_multiple_of(GRANULE);
        let len = rustix::fs::fstat(&file)?.st_size as usize;
        let mailboxes = len.saturating_sub(mailboxes_start) / MAILBOX_LEN;
        if mailboxes == 0 {
            return Err(foreign());
        }
        let segment = Self::map(&file, mailboxes_start)?;
        let is_right = segment.head().worker.load(Ordering::Acquire) == worker.0;
        let cells = segment.head().cells.load(Ordering::Relaxed) as usize;
        if !is_right || !cells.is_power_of_two() || cells > MOST_CELLS {
            return Err(foreign());
        }
        let mapping = Mapping::new(&file, mailboxes_start, MAILBOX_LEN)?;
        Ok((
            segment,
            MailboxArea {
                mapping,
                mailboxes,
                cells,
            },
        ))
    }

    fn map(file: impl AsFd, len: usize) -> io::Result<Self> {
        let mapping = Arc::new(Mapping::new(file, 0, len)?);
        Ok(Self {
            start: mapping.start,
            len,
            _mapping: mapping,
        })
    }

    pub fn presence(&self) -> PresenceHandle {
        PresenceHandle::new(Arc::new(self.clone()))
    }

    pub fn board(&self) -> (NonNull<u8>, PresenceHandle) {
        (self.head().board.view().start, self.presence())
    }

    #[inline(always)]
    pub fn head(&self) -> &Head {
        // SAFETY: the mapping is long enough and aligned, any bytes are a valid `Head`, and
        // every field that a peer writes is an atomic or a cell.
        unsafe { self.start.cast().as_ref() }
    }

    #[inline(always)]
    pub fn staging(&self) -> View {
        View {
            // SAFETY: the mapping is at least this long.
            start: unsafe { self.start.add(STAGING_START) },
            len: self.len - STAGING_START,
        }
    }
}

impl AsRef<Presence> for Segment {
    fn as_ref(&self) -> &Presence {
        &self.head().presence
    }
}

impl AsRef<Liveness> for Segment {
    fn as_ref(&self) -> &Liveness {
        &self.head().liveness
    }
}

impl SegmentFile {
    pub fn map_mailbox(&self, index: usize) -> io::Result<MappedMailbox> {
        assert!(index < self.mailboxes);
        let offset = self.mailboxes_start + index * MAILBOX_LEN;
        Mapping::new(&self.file, offset, MAILBOX_LEN).map(MappedMailbox)
    }

    /// Zeroes a mailbox, and gives its memory back.
    pub fn clear_mailbox(&self, index: usize) -> io::Result<()> {
        let offset = (self.mailboxes_start + index * MAILBOX_LEN) as u64;
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::fs::fallocate(
            &self.file,
            punch,
            offset,
            MAILBOX_LEN as u64,
        )?)
    }
}

impl MailboxArea {
    pub fn into_mailbox(mut self, index: usize) -> io::Result<MappedMailbox> {
        assert!(index < self.mailboxes);
        self.mapping.slide(index * MAILBOX_LEN)?;
        Ok(MappedMailbox(self.mapping))
    }
}

impl std::ops::Deref for MappedMailbox {
    type Target = PeerMailbox;

    #[inline(always)]
    fn deref(&self) -> &PeerMailbox {
        // SAFETY: as for `Segment::head`.
        unsafe { self.0.start.cast().as_ref() }
    }
}
