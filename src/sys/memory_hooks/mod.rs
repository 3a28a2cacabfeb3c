//! Tells the fabric libraries' registration caches which memory has been unmapped.
//!
//! Open MPI, libfabric and UCX each learn of that by rewriting the start of `munmap` and its kin.
//! The last to do so blinds the others, whose caches then send from pages that are gone. So the
//! hooks have one owner: Open MPI, whose components would take them anyway. The libraries are kept
//! from patching, and are fed from here. Outside the plugin, or once a library that the program
//! loads has overwritten the hooks, they go without a cache.
//!
//! Notices come on any thread, from inside `free`, so passing one on takes no lock of ours.

mod open_mpi;

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use libloading::os::unix::Library;

/// Only inside `MPI_Init` is it safe to ask Open MPI for its hooks.
pub const HAS_OWNER: bool = cfg!(plugin);

/// A library's callback, which hears that this many bytes at this address are about to be unmapped.
pub type Cache = unsafe extern "C" fn(*mut c_void, usize);

static LIBFABRIC: OnceLock<Cache> = OnceLock::new();
static UCX: OnceLock<Cache> = OnceLock::new();

/// The page that [`hooks_work`] is releasing, and how many notices have named it.
static TEST_PAGE: AtomicUsize = AtomicUsize::new(0);
static TEST_NOTICES: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static MAY_PATCH: Cell<bool> = const { Cell::new(true) };
}

/// Runs `start` when the program's threads may be inside the functions that would be rewritten.
/// A library that starts meanwhile gets a cache only if the hooks are in place already.
pub fn without_patching<T>(start: impl FnOnce() -> T) -> T {
    MAY_PATCH.set(false);
    let started = start();
    MAY_PATCH.set(true);
    started
}

/// Passes a notice from the owner's hooks on to every cache.
fn unmapped(start: *mut c_void, len: usize) {
    if start.addr() == TEST_PAGE.load(Ordering::Relaxed) {
        TEST_NOTICES.fetch_add(1, Ordering::Relaxed);
    }
    for cache in [&LIBFABRIC, &UCX].into_iter().filter_map(OnceLock::get) {
        // SAFETY: a cache only compares the range with its entries, and its library stays loaded.
        unsafe { cache(start, len) };
    }
}

pub fn feed_libfabric(cache: Cache) {
    LIBFABRIC.get_or_init(|| cache);
}

/// Proof that the hooks worked, with the means to tell whether they still do.
#[derive(Clone, Copy, Debug)]
pub struct Hooks {
    /// Each hooked function's address, and the code that was there.
    entries: [(usize, Code); 3],
}

/// As long as the jump that any of the libraries writes.
type Code = [u8; 16];

impl Hooks {
    /// Has the owner install the hooks, and tries them. `None` means that no cache can be trusted.
    pub fn start() -> Option<Self> {
        static STARTING: Mutex<()> = Mutex::new(());
        let _alone = STARTING.lock().unwrap_or_else(PoisonError::into_inner);
        if !HAS_OWNER {
            return None;
        }
        if let Err(error) = open_mpi::install(MAY_PATCH.get()) {
            tracing::debug!("Open MPI has no memory hooks: {error}");
        }
        let entries = hooked_functions()?.map(|function| (function, code_at(function)));
        if !hooks_work() {
            tracing::info!("the memory hooks do not work, so registrations are not cached");
            return None;
        }
        feed_ucx();
        Some(Self { entries })
    }

    /// False once a library that was loaded later has put its own hooks in their place.
    #[inline]
    pub fn are_intact(&self) -> bool {
        let is_intact = |&(function, code)| code_at(function) == code;
        self.entries.iter().all(is_intact)
    }

    /// Has the caches forget a buffer if they may have missed its unmapping.
    #[inline]
    pub fn before_use(&self, start: *const u8, len: usize) {
        if !self.are_intact() {
            unmapped(start.cast_mut().cast(), len);
        }
    }
}

/// The C library's own, which a profiler or sanitizer may stand in front of.
fn hooked_functions() -> Option<[usize; 3]> {
    let libc = resident("libc.so.6")?;
    let find = |name: &[u8]| {
        // SAFETY: only the address is taken.
        let function = unsafe { libc.get::<*mut c_void>(name) };
        Some(function.ok()?.expose_provenance())
    };
    Some([find(b"munmap")?, find(b"mremap")?, find(b"madvise")?])
}

#[inline]
fn code_at(function: usize) -> Code {
    // SAFETY: it is the start of a function of the C library, whose code is readable.
    unsafe { ptr::with_exposed_provenance::<Code>(function).read_volatile() }
}

/// Takes a page's contents away in each of three ways, and counts on a notice of each. An owner's
/// word is not enough: Open MPI claims its hooks even when it has declined to install them.
fn hooks_work() -> bool {
    // The kernel rounds the length up to a page.
    let (len, flags) = (1, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: it maps a new page.
    let page = unsafe { libc::mmap(ptr::null_mut(), len, libc::PROT_READ, flags, -1, 0) };
    if page == libc::MAP_FAILED {
        return false;
    }
    TEST_PAGE.store(page.addr(), Ordering::Relaxed);
    let was_heard = || TEST_NOTICES.swap(0, Ordering::SeqCst) > 0;
    was_heard();
    // SAFETY: the page is ours, and nothing refers to it.
    let heard = unsafe {
        libc::madvise(page, len, libc::MADV_DONTNEED);
        let discarded = was_heard();
        libc::mmap(page, len, libc::PROT_READ, flags | libc::MAP_FIXED, -1, 0);
        let replaced = was_heard();
        libc::munmap(page, len);
        [discarded, replaced, was_heard()]
    };
    tracing::debug!(?heard, "tried the memory hooks on madvise, mmap and munmap");
    heard == [true; 3]
}

/// If UCX is loaded, by us or by anyone, its hooks are not the ones in place. Feeds it instead.
fn feed_ucx() {
    const UCM_EVENT_VM_UNMAPPED: c_int = 1 << 17;
    let Some(ucm) = resident("libucm.so.0") else {
        return;
    };
    // SAFETY: these are the functions' types in ucm.h, and the library is never unloaded.
    unsafe {
        let declare = ucm.get::<unsafe extern "C" fn(c_int)>(b"ucm_set_external_event");
        if let (Ok(declare), Ok(cache)) = (declare, ucm.get::<Cache>(b"ucm_vm_munmap")) {
            UCX.get_or_init(|| *cache);
            declare(UCM_EVENT_VM_UNMAPPED);
        }
    }
}

/// A library that is loaded already. From now on it stays.
fn resident(name: &str) -> Option<Library> {
    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
    // SAFETY: nothing is loaded, so no initialiser runs.
    unsafe { Library::open(Some(name), flags) }.ok()
}
