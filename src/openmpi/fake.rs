//! Just enough of an Open MPI for unit tests: its objects are real structures, and its functions
//! keep a log.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{mem, slice};

use super::abi::releases::Layout;
use super::abi::symbols::Symbols;
use super::abi::{self, ProcessName, ffi, symbols};
use super::lock::{self, lock};
use super::objects::any_request::{AnyRequest, COMPLETED, give_status};
use super::objects::comm::{Comm, RawComm};
use super::output::names::Names;
use super::p2p::client::Completions;
use super::p2p::observer::Unobserved;
use super::p2p::{pml, progress};
use super::plugin::Plugin;
use crate::settings::Settings;
use crate::worker::{Job, Worker};

/// The basic type of which every fake description is made: one byte.
pub const BYTE: u16 = 9;

/// The log says what the plugin has asked of Open MPI on this thread.
#[derive(Default)]
pub struct Log {
    pub progress_runs: u32,
    pub destroyed: Vec<usize>,
    pub raised: Vec<c_int>,
    /// Bytes of the attached buffer that are free.
    pub attached_room: usize,
    attached: Vec<Box<[u8]>>,
}

thread_local! {
    pub static LOG: RefCell<Log> = RefCell::default();
}

/// A rank is the process's plugin, as rank 0 of a communicator whose rank 1 is a bare worker.
pub struct Rank {
    pub comm: Comm,
    pub peer: Worker<Completions>,
    _turn: MutexGuard<'static, ()>,
}

impl Rank {
    pub fn start() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        load();
        let (mut worker, mut peer) = (open_worker(), open_worker());
        let theirs = worker.connect(slice::from_ref(peer.address()), |_| false);
        peer.connect(slice::from_ref(worker.address()), |_| false)
            .unwrap();
        let names = Names::new(ProcessName { job: 1, rank: 0 });
        let mut state = lock::lock_from_any_thread();
        state.plugin = Some(Plugin::new(worker, names));
        state.pool.set_methods(pml::methods::<Unobserved>());
        drop(state);
        let raw = object::<ffi::ompi_communicator_t>();
        // SAFETY: it lives until its last reference is released, and the test keeps one.
        let comm = unsafe { RawComm::new(raw) };
        let comm = comm.add([crate::engine::PeerId::SELF, theirs.unwrap()[0]].into());
        Self {
            comm,
            peer,
            _turn: turn,
        }
    }

    /// Rank 1 sends these bytes.
    pub fn arrive(&mut self, tag: c_int, bytes: &[u8]) {
        let key = crate::matching::Key::new(self.comm.context(), 1, (tag as u32).into());
        let us = self.peer.engine().remote_peers().next().unwrap();
        assert!(self.peer.inject(us, key, bytes).is_sent());
    }

    /// Rank 1 finalizes, and this rank hears of it.
    pub fn lose_peer(&mut self) {
        self.arrive(c_int::MAX, &[]);
        self.peer.close(|_, _| {});
        while !lock().losses.has_any() {
            progress::callback();
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        lock::lock_from_any_thread().plugin = None;
    }
}

fn open_worker() -> Worker<Completions> {
    let mut settings = Settings::default();
    settings.set("transports", "shm").unwrap();
    let job = Job {
        key: [1; 16],
        ranks: 2,
        local_rank: 0,
        local_ranks: 2,
        is_oversubscribed: false,
        spans_hosts: false,
    };
    Worker::open(Completions::default(), &settings, job).unwrap()
}

pub fn load() {
    static LOADED: Once = Once::new();
    LOADED.call_once(|| {
        let abi = abi::table(Layout::OpenMpi507).unwrap();
        abi::install(abi, Symbols::find(address).unwrap());
        // SAFETY: each is zeroed memory with room for its type.
        unsafe {
            let (null, empty) = (symbols().ompi_request_null, symbols().ompi_request_empty);
            ((*null).req_state, (*null).req_complete) = (ffi::OMPI_REQUEST_INACTIVE, COMPLETED);
            ((*empty).req_state, (*empty).req_complete) = (ffi::OMPI_REQUEST_ACTIVE, COMPLETED);
            ((*null).req_type, (*empty).req_type) =
                (ffi::OMPI_REQUEST_NULL, ffi::OMPI_REQUEST_NULL);
            (*symbols().ompi_request_t_class).cls_construct_array = only(construct_request);
            (*symbols().ompi_message_t_class).cls_construct_array = only(construct_message);
            let byte = &raw mut (*symbols().ompi_mpi_byte).super_;
            let flags = ffi::OPAL_DATATYPE_FLAG_CONTIGUOUS | ffi::OPAL_DATATYPE_FLAG_NO_GAPS;
            ((*byte).size, (*byte).ub, (*byte).flags) = (1, 1, flags as _);
            *symbols().opal_datatype_basicDatatypes.add(BYTE.into()) = byte;
        }
    });
}

fn address(name: &CStr) -> Option<NonNull<c_void>> {
    let function = match name.to_bytes() {
        b"opal_progress" => run_progress as *const (),
        b"opal_class_initialize" => initialize_class as _,
        b"ompi_errhandler_invoke" => invoke_handler as _,
        b"mca_pml_base_bsend_request_alloc_buf" => take_attached as _,
        b"mca_pml_base_bsend_request_free" => free_attached as _,
        // A variable, or a function that crashes the test that calls it.
        _ => Vec::leak(vec![0_u64; 512]).as_mut_ptr().cast(),
    };
    NonNull::new(function.cast_mut().cast())
}

/// A zeroed object with one reference, whose destructor notes its address.
pub fn object<T>() -> *mut T {
    // SAFETY: all zeroes are valid for a class, and every object begins with this header.
    unsafe {
        let class = Box::leak(Box::new(mem::zeroed::<ffi::opal_class_t>()));
        class.cls_destruct_array = only(destruct);
        let object = libc::calloc(1, size_of::<T>()).cast::<ffi::opal_object_t>();
        ((*object).obj_class, (*object).obj_reference_count) = (class, 1);
        object.cast()
    }
}

/// A datatype with gaps. It is valid if the entries describe `size` bytes.
pub fn datatype(
    entries: Vec<ffi::dt_elem_desc>,
    size: usize,
    extent: isize,
) -> *mut ffi::ompi_datatype_t {
    let datatype = object::<ffi::ompi_datatype_t>();
    // SAFETY: it is new.
    let inner = unsafe { &mut (*datatype).super_ };
    (inner.size, inner.ub, inner.opt_desc.used) = (size, extent, entries.len());
    inner.opt_desc.desc = Vec::leak(entries).as_mut_ptr();
    datatype
}

/// An entry for `count` blocks of `len` bytes.
pub fn blocks(start: isize, len: usize, count: u32, step: isize) -> ffi::dt_elem_desc {
    let common = ffi::ddt_elem_id_description {
        flags: 0,
        type_: BYTE,
    };
    let (blocklen, extent, disp) = (len, step, start);
    ffi::dt_elem_desc {
        elem: ffi::ddt_elem_desc {
            common,
            count,
            blocklen,
            extent,
            disp,
        },
    }
}

/// Open MPI's own calls, of which only `MPI_Wait` for a request that is complete is here.
pub fn wait_calls() -> ffi::ompi_request_fns_t {
    unsafe extern "C" fn wait(
        handle: *mut *mut ffi::ompi_request_t,
        into: *mut ffi::ompi_status_public_t,
    ) -> c_int {
        // SAFETY: the arguments are those of `MPI_Wait`.
        unsafe {
            let request = AnyRequest::new(*handle);
            let status = request.status();
            give_status(into, status);
            match request
                .free_method()
                .filter(|_| status.MPI_ERROR == abi::SUCCESS)
            {
                Some(free) => free(handle),
                None => status.MPI_ERROR,
            }
        }
    }
    ffi::ompi_request_fns_t {
        req_wait: Some(wait),
        // SAFETY: all zeroes mean "none" in each field.
        ..unsafe { mem::zeroed() }
    }
}

fn only(function: unsafe extern "C" fn(*mut ffi::opal_object_t)) -> *mut ffi::opal_construct_t {
    Vec::leak(vec![Some(function), None]).as_mut_ptr()
}

unsafe extern "C" fn construct_request(request: *mut ffi::opal_object_t) {
    // SAFETY: it is one.
    unsafe { (*request.cast::<ffi::ompi_request_t>()).req_f_to_c_index = ffi::MPI_UNDEFINED };
}

unsafe extern "C" fn construct_message(message: *mut ffi::opal_object_t) {
    // SAFETY: it is one.
    unsafe { (*message.cast::<ffi::ompi_message_t>()).m_f_to_c_index = ffi::MPI_UNDEFINED };
}

extern "C" fn destruct(object: *mut ffi::opal_object_t) {
    assert!(!lock::LOCK.is_locked(), "a destructor may call the plugin");
    LOG.with_borrow_mut(|log| log.destroyed.push(object.addr()));
}

extern "C" fn initialize_class(_: *mut ffi::opal_class_t) {}

extern "C" fn run_progress() {
    LOG.with_borrow_mut(|log| log.progress_runs += 1);
    progress::callback();
}

extern "C" fn invoke_handler(
    _: usize,
    _: usize,
    _: c_int,
    error: c_int,
    _: *const c_char,
) -> c_int {
    LOG.with_borrow_mut(|log| log.raised.push(error));
    error
}

extern "C" fn take_attached(len: usize) -> *mut u8 {
    LOG.with_borrow_mut(|log| {
        let Some(room) = log.attached_room.checked_sub(len) else {
            return ptr::null_mut();
        };
        log.attached_room = room;
        log.attached.push(vec![0; len].into());
        log.attached.last_mut().unwrap().as_mut_ptr()
    })
}

extern "C" fn free_attached(start: *const u8) -> c_int {
    LOG.with_borrow_mut(|log| {
        let at = log.attached.iter().position(|it| it.as_ptr() == start);
        log.attached_room += log.attached.swap_remove(at.unwrap()).len();
    });
    abi::SUCCESS
}
