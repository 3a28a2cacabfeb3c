//! The memory that each process owns and its local peers map. It is anonymous, so it vanishes
//! with the last of them and takes no room in `/dev/shm`.

use std::cell::UnsafeCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use rustix::fs::{MemfdFlags, Mode, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::Resource;

use super::bounce::{BOUNCE_BUFFERS, BOUNCE_LEN};
use super::doorbell::Doorbell;
use super::keeper::Liveness;
use super::ring;
use super::single_copy::CopySlot;
use crate::transport::WorkerId;

/// Senders with a ring of their own. It caps what a poll reads.
pub const FAST_BOXES: usize = 16;
/// Local peers over a process's whole life.
pub const MOST_LINKS: usize = 16 << 10;
pub const COPY_SLOTS: usize = 32;

pub type FastBox = ring::FastBox<512>;
pub type Inbox = ring::Inbox<256>;

/// The start of a segment. The owner's staging area follows it.
#[repr(C, align(4096))]
pub struct Layout {
    pub bounce_buffers: [UnsafeCell<[u8; BOUNCE_LEN]>; BOUNCE_BUFFERS],
    pub worker: AtomicU64,
    pub liveness: Liveness,
    pub doorbell: Doorbell,
    pub inbox: Inbox,
    pub copies: [CopySlot; COPY_SLOTS],
    /// The peers that the owner has mapped, by its number for them, then zeroes.
    pub known: [Known; MOST_LINKS],
    pub fast_boxes: [FastBox; FAST_BOXES],
}

#[repr(C)]
pub struct Known {
    pub worker: AtomicU64,
    /// The fast box that this peer may use, counted from 1.
    pub fast_box: AtomicU32,
}

pub struct Segment {
    layout: NonNull<Layout>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and is reached only through atomics and the rings.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

/// The name that a worker's segment and socket go by.
pub fn name(worker: WorkerId) -> String {
    // Any user can list these names, so they leave out half of what names us on a network.
    format!("tagmq-{:010x}", worker.0 >> 24)
}

impl Segment {
    pub fn create(worker: WorkerId, staging_len: usize) -> io::Result<(Self, OwnedFd)> {
        let len = size_of::<Layout>() + staging_len;
        // Going past this limit would raise a signal, not an error.
        if rustix::process::getrlimit(Resource::Fsize)
            .current
            .is_some_and(|most| most < len as u64)
        {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        let file = rustix::fs::memfd_create(
            name(worker),
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        rustix::fs::ftruncate(&file, len as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let segment = Self::map(&file, len)?;
        segment.layout().worker.store(worker.0, Ordering::Release);
        Ok((segment, file))
    }

    pub fn attach(file: impl AsFd, worker: WorkerId) -> io::Result<Self> {
        let foreign = || io::Error::other("it is not that process's segment");
        let len = rustix::fs::fstat(&file)?.st_size as usize;
        if len <= size_of::<Layout>() {
            return Err(foreign());
        }
        let segment = Self::map(file, len)?;
        let is_right = segment.layout().worker.load(Ordering::Acquire) == worker.0;
        is_right.then_some(segment).ok_or_else(foreign)
    }

    fn map(file: impl AsFd, len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, wherever the kernel likes, disturbs nothing.
        let start = unsafe {
            rustix::mm::mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, 0)?
        };
        let layout = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { layout, len })
    }

    #[inline(always)]
    pub fn layout(&self) -> &Layout {
        // SAFETY: the mapping is long enough and aligned, any bytes are a valid `Layout`, and
        // every field that a peer writes is an atomic or a cell.
        unsafe { self.layout.as_ref() }
    }

    /// A view that is valid only while the segment is mapped.
    pub fn staging(&self) -> StagingView {
        // SAFETY: the mapping is longer than the layout.
        let start = unsafe { self.layout.add(1).cast() };
        StagingView {
            start,
            len: self.len - size_of::<Layout>(),
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it now.
        let _ = unsafe { rustix::mm::munmap(self.layout.as_ptr().cast(), self.len) };
    }
}

#[derive(Clone, Copy)]
pub struct StagingView {
    start: NonNull<u8>,
    len: usize,
}

impl StagingView {
    /// `None` if the span is not all inside.
    #[inline(always)]
    pub fn span(self, offset: u32, len: u32) -> Option<NonNull<[u8]>> {
        let (offset, len) = (offset as usize, len as usize);
        // SAFETY: the offset has just been found to lie within the mapping.
        (offset + len <= self.len)
            .then(|| NonNull::slice_from_raw_parts(unsafe { self.start.add(offset) }, len))
    }
}
