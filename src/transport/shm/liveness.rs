//! Whether a segment's owner lives. Reading it takes no system call and no process id.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

/// The words that say whether a segment's owner has ended, and how.
#[repr(C, align(128))]
pub struct Liveness {
    /// A robust futex that one thread holds: the kernel marks it when that thread dies.
    word: AtomicU32,
    has_closed: AtomicU32,
}

/// The kernel's `robust_list_head`, followed by its one entry.
#[repr(C)]
struct RobustList {
    first: *const u8,
    futex_offset: isize,
    pending: *const u8,
    entry: *const u8,
}

const HEAD_LEN: usize = std::mem::offset_of!(RobustList, entry);

impl Liveness {
    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.word.load(Ordering::Acquire) & libc::FUTEX_OWNER_DIED != 0
    }

    /// Whether it ended on purpose.
    pub fn has_closed(&self) -> bool {
        self.has_closed.load(Ordering::Relaxed) != 0
    }

    pub fn close(&self) {
        self.has_closed.store(1, Ordering::Relaxed);
        self.word.store(libc::FUTEX_OWNER_DIED, Ordering::Release);
    }
}

/// A guard that ties a liveness word to the life of the thread that makes it, which must take no
/// robust mutex.
pub struct LivenessHold<S> {
    _list: Box<RobustList>,
    _owner: Arc<S>,
}

impl<S: AsRef<Liveness>> LivenessHold<S> {
    pub fn new(owner: Arc<S>) -> Self {
        let word = &(*owner).as_ref().word;
        let mut list = Box::new(RobustList {
            first: ptr::null(),
            futex_offset: 0,
            pending: ptr::null(),
            entry: ptr::null(),
        });
        list.first = (&raw const list.entry).cast();
        list.entry = (&raw const *list).cast();
        list.futex_offset = (word.as_ptr() as isize).wrapping_sub(list.first as isize);
        let thread = rustix::thread::gettid().as_raw_nonzero().get();
        word.store(thread as u32, Ordering::Relaxed);
        // SAFETY: the list and the word stay in place until `drop` withdraws the list, on this
        // thread, as the type is not `Send`. It displaces the C library's, which is empty.
        unsafe { libc::syscall(libc::SYS_set_robust_list, &raw const *list, HEAD_LEN) };
        Self {
            _list: list,
            _owner: owner,
        }
    }
}

impl<S> Drop for LivenessHold<S> {
    fn drop(&mut self) {
        // SAFETY: a null head means no list.
        unsafe { libc::syscall(libc::SYS_set_robust_list, ptr::null::<u8>(), HEAD_LEN) };
    }
}
