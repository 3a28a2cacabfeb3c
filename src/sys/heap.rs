//! Memory for tables that a flood can make large, and what to say when there is none.
//!
//! The C library's heap keeps the old copy of a block of up to 32 MiB each time that it grows, and
//! seldom gives any back. A mapping of its own grows in place, and is gone when it is freed.

use std::alloc::Layout;
use std::io::Write;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use allocator_api2::alloc::{AllocError, Allocator, Global};
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

const MAPPED_FROM: usize = 64 << 10;
const SMALLEST_PAGE: usize = 4096;

static RANK: AtomicU32 = AtomicU32::new(u32::MAX);
static UNEXPECTED_LIMIT: AtomicUsize = AtomicUsize::new(0);

/// A vector that has a mapping of its own once it is large.
pub type MappedVec<T> = allocator_api2::vec::Vec<T, Mapped>;

/// An allocator that gives each large block a mapping of its own.
#[derive(Clone, Copy)]
pub struct Mapped;

fn is_mapped(layout: Layout) -> bool {
    layout.size() >= MAPPED_FROM && layout.align() <= SMALLEST_PAGE
}

fn block(start: *mut u8, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
    match NonNull::new(start) {
        Some(start) => Ok(NonNull::slice_from_raw_parts(start, layout.size())),
        None => out_of_memory(),
    }
}

// SAFETY: a block is exactly as long as its layout, so the layout that comes back with it tells
// whether it is `Global`'s or a mapping. Either stays valid until it is freed or grown.
unsafe impl Allocator for Mapped {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        if !is_mapped(layout) {
            return Global.allocate(layout);
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no mapping is replaced.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), layout.size(), access, MapFlags::PRIVATE)
        };
        block(start.unwrap_or(ptr::null_mut()).cast(), layout)
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        match is_mapped(layout) {
            // SAFETY: the block is a whole mapping of this size, and the caller is done with it.
            true => _ = unsafe { mm::munmap(start.as_ptr().cast(), layout.size()) },
            // SAFETY: `allocate` had it from `Global`, with this layout.
            false => unsafe { Global.deallocate(start, layout) },
        }
    }

    unsafe fn grow(
        &self,
        start: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the caller passes a block of ours with its layout.
        unsafe { self.resize(start, old, new) }
    }

    unsafe fn shrink(
        &self,
        start: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the caller passes a block of ours with its layout.
        unsafe { self.resize(start, old, new) }
    }
}

impl Mapped {
    /// # Safety
    /// `start` must be a live block of ours, with the layout `old`. It is not live afterwards.
    unsafe fn resize(
        self,
        start: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        if is_mapped(old) && is_mapped(new) {
            let flags = MremapFlags::MAYMOVE;
            // SAFETY: the block is a whole mapping of the old size, and the caller gives it up.
            let moved = unsafe { mm::mremap(start.as_ptr().cast(), old.size(), new.size(), flags) };
            return block(moved.unwrap_or(ptr::null_mut()).cast(), new);
        }
        let fresh = self.allocate(new)?;
        // SAFETY: the two blocks are distinct, and both hold this much. The caller gives up the old.
        unsafe {
            start.copy_to_nonoverlapping(fresh.cast(), old.size().min(new.size()));
            self.deallocate(start, old);
        }
        Ok(fresh)
    }
}

/// Has `out_of_memory` name this rank instead of the process.
#[cfg(feature = "mtl")]
pub fn note_rank(rank: u32) {
    RANK.store(rank, Relaxed);
}

pub fn note_unexpected_limit(bytes: usize) {
    UNEXPECTED_LIMIT.store(bytes, Relaxed);
}

/// Ends the process, and says why without allocating.
#[cold]
pub fn out_of_memory() -> ! {
    let (who, number) = match RANK.load(Relaxed) {
        u32::MAX => ("process", std::process::id()),
        rank => ("rank", rank),
    };
    let mut line = std::io::Cursor::new([0; 256]);
    _ = writeln!(
        line,
        "tagmq: {who} {number}: out of memory; raise ulimit -v, lower unexpected_limit from {} \
         bytes, or have fewer requests under way at once",
        UNEXPECTED_LIMIT.load(Relaxed)
    );
    _ = std::io::stderr().write_all(&line.get_ref()[..line.position() as usize]);
    std::process::abort()
}

/// Rust's own message names neither tagmq nor the rank. A library leaves this choice to its program.
#[cfg(plugin)]
mod explaining {
    use std::alloc::{GlobalAlloc, Layout, System};

    struct Explaining;

    #[global_allocator]
    static ALLOCATOR: Explaining = Explaining;

    fn checked(block: *mut u8) -> *mut u8 {
        if block.is_null() {
            super::out_of_memory();
        }
        block
    }

    // SAFETY: every block is `System`'s, with the layout that the caller gave.
    unsafe impl GlobalAlloc for Explaining {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            // SAFETY: the caller's layout is not empty.
            checked(unsafe { System.alloc(layout) })
        }

        unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
            // SAFETY: the caller's layout is not empty.
            checked(unsafe { System.alloc_zeroed(layout) })
        }

        unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
            // SAFETY: the block is `System`'s with this layout, and the caller's size is valid for it.
            checked(unsafe { System.realloc(block, layout, size) })
        }

        unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
            // SAFETY: the block is `System`'s with this layout, and the caller is done with it.
            unsafe { System.dealloc(block, layout) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_keeps_its_entries_as_it_grows_and_shrinks() {
        let mut table = MappedVec::new_in(Mapped);
        (0..100_000_u32).for_each(|entry| table.push(entry));
        for len in [100_000, 50_000, 100, 0] {
            table.truncate(len as usize);
            table.shrink_to_fit();
            assert!(table.iter().copied().eq(0..len));
        }
    }
}
