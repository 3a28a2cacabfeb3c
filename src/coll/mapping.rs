//! The real shared area. It is anonymous, so it vanishes with its last member however that ends,
//! and only the pages that have been touched take memory.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::{fs, io, slice};

use rustix::fs::{MemfdFlags, Mode, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::process::Resource;

use super::area::{Area, Shape};
use crate::sys::copy::prefetch;
use crate::transport::WorkerId;

/// Areas that a process has at one time. This bounds its share of their memory at 129 MiB.
const MOST_MAPPINGS: usize = 256;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Mapping {}

/// Leads the other members to an area, for as long as its maker keeps the file open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Handle {
    process: u32,
    descriptor: u32,
    token: u64,
}

impl Handle {
    fn name(self) -> String {
        format!("tagmq-coll-{:016x}", self.token)
    }
}

impl Mapping {
    pub fn create(members: usize) -> io::Result<(Self, Handle, OwnedFd)> {
        let len = Self::SHAPE.area_len(members);
        // Going past this limit would raise a signal, not an error.
        let most = rustix::process::getrlimit(Resource::Fsize).current;
        if most.is_some_and(|most| most < len as u64) {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        if MAPPINGS.load(Ordering::Relaxed) >= MOST_MAPPINGS {
            return Err(too_many());
        }
        let mut handle = Handle {
            process: std::process::id(),
            descriptor: 0,
            token: WorkerId::random().0,
        };
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = rustix::fs::memfd_create(handle.name(), flags)?;
        rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        rustix::fs::ftruncate(&file, len as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        handle.descriptor = file.as_raw_fd() as u32;
        Ok((Self::map(&file, len)?, handle, file))
    }

    pub fn open(handle: Handle, members: usize) -> io::Result<Self> {
        let path = format!("/proc/{}/fd/{}", handle.process, handle.descriptor);
        // In another PID namespace the number is someone else's, whose files we must not open.
        let target = fs::read_link(&path)?;
        if !target.to_string_lossy().contains(&handle.name()) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let file = fs::File::options().read(true).write(true).open(path)?;
        let len = Self::SHAPE.area_len(members);
        if file.metadata()?.len() != len as u64 {
            return Err(io::Error::other("the area has another size"));
        }
        Self::map(file, len)
    }

    fn map(file: impl AsFd, len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, wherever the kernel likes, disturbs nothing.
        let start = unsafe {
            rustix::mm::mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, 0)?
        };
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        let mapping = Self { start, len };
        if MAPPINGS.fetch_add(1, Ordering::Relaxed) >= MOST_MAPPINGS {
            return Err(too_many());
        }
        // A core dump would otherwise allocate and write every page that was never touched.
        // SAFETY: the advice changes no contents.
        let _ = unsafe { rustix::mm::madvise(start.as_ptr().cast(), len, Advice::LinuxDontDump) };
        Ok(mapping)
    }

    #[inline(always)]
    fn span(&self, at: usize, len: usize) -> *mut u8 {
        assert!(len <= self.len && at <= self.len - len);
        // SAFETY: that lies within the mapping.
        unsafe { self.start.as_ptr().add(at) }
    }

    #[inline(always)]
    fn word(&self, at: usize) -> &AtomicU64 {
        assert!(at.is_multiple_of(8));
        // SAFETY: it is aligned and within the mapping, and `Shape` keeps words apart from payload.
        unsafe { AtomicU64::from_ptr(self.span(at, 8).cast()) }
    }
}

fn too_many() -> io::Error {
    io::Error::other(format!("this process has {MOST_MAPPINGS} areas already"))
}

impl Drop for Mapping {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(1, Ordering::Relaxed);
        // SAFETY: the mapping is ours, and nothing borrows it now.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

impl Area for Mapping {
    const SHAPE: Shape = Shape::REAL;

    #[inline(always)]
    fn load(&self, at: usize) -> u64 {
        self.word(at).load(Ordering::Acquire)
    }

    #[inline(always)]
    fn store(&self, at: usize, value: u64) {
        self.word(at).store(value, Ordering::Release);
    }

    fn set_bits(&self, at: usize, bits: u64) {
        self.word(at).fetch_or(bits, Ordering::SeqCst);
    }

    fn take_bits(&self, at: usize) -> u64 {
        self.word(at).swap(0, Ordering::SeqCst)
    }

    #[inline(always)]
    unsafe fn read(&self, at: usize, len: usize, reader: impl FnOnce(&[u8])) {
        // SAFETY: the span is mapped, and our caller keeps writers away.
        reader(unsafe { slice::from_raw_parts(self.span(at, len), len) });
    }

    #[inline(always)]
    unsafe fn write(&self, at: usize, len: usize, writer: impl FnOnce(&mut [u8])) {
        // SAFETY: the span is mapped, and our caller keeps everyone else away.
        writer(unsafe { slice::from_raw_parts_mut(self.span(at, len), len) });
    }

    #[inline(always)]
    fn prefetch_to_read(&self, at: usize) {
        prefetch::to_read(self.start.as_ptr().wrapping_add(at));
    }

    #[inline(always)]
    fn prefetch_to_write(&self, at: usize) {
        prefetch::to_write(self.start.as_ptr().wrapping_add(at));
    }
}
