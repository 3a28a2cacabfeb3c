//! The one kind of request, and its pool.
//!
//! A request has up to two kinds of holder: the program, until it frees the request, and the
//! engine, from each start until that operation has been reported. The last to let go returns it
//! to the pool. The pool's memory is never freed, so a stale reference is never a dangling one.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::ffi::c_int;
use std::mem::{self, offset_of};
use std::ptr;

use super::any_request::{AnyRequest, COMPLETED, PENDING};
use super::buffer::{Data, Span};
use super::comm::Comm;
use super::datatype::Cursor;
use super::ffi::{self, mca_mtl_request_t, ompi_request_t};
use super::memory::Memory;
use super::{SUCCESS, object};
use crate::engine::PeerId;
use crate::matching::Handle;

/// Requests are made this many at a time, so that they lie side by side.
const BATCH: usize = 32;

#[repr(C, align(64))]
pub struct Request {
    /// Open MPI's part begins with a list item that nobody uses. This puts all that follows it on
    /// as few cache lines as can be.
    _gap: [u8; offset_of!(ompi_request_t, req_type).wrapping_neg() % 64],
    base: UnsafeCell<ompi_request_t>,
    /// What the engine moves. Only its length counts while `is_walked`.
    pub span: Cell<Span>,
    pub operation: Cell<Operation>,
    /// The engine's name for it, for cancelling. It may be stale.
    pub handle: Cell<Handle>,
    holders: Cell<u8>,
    /// Whether the engine has it, or has yet to report it.
    pub is_active: Cell<bool>,
    /// Whether finishing it takes more than marking it complete.
    pub needs_finishing: Cell<bool>,
    /// Whether the engine moves its bytes through the cursor.
    pub is_walked: Cell<bool>,
    holds_comm: Cell<bool>,
    next_idle: Cell<Option<&'static Request>>,
    /// Whether anything below, or persistence, must be undone before it is used again.
    is_dirty: Cell<bool>,
    owner: Cell<Owner>,
    /// It holds a reference to its datatype.
    pub cursor: RefCell<Option<Cursor>>,
    /// The host's copy of data that the engine may not touch. `span` points into it.
    staging: Cell<Vec<u8>>,
}

// SAFETY: a request that the engine or the pool has is touched only under the plugin's lock. At
// other times one thread has it, the one that starts or finishes it, and others read only
// `req_complete`, which is atomic.
unsafe impl Sync for Request {}

#[derive(Clone, Copy)]
pub struct Operation {
    pub kind: Kind,
    /// `None` for `MPI_ANY_SOURCE`.
    pub peer: Option<PeerId>,
    pub rank: c_int,
    pub tag: c_int,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Receive,
    Send,
    SynchronousSend,
    BufferedSend,
}

/// Who is told when an operation ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// Whoever waits on the request or tests it.
    Program,
    /// pml/cm, which has a request of its own.
    Pml(*mut mca_mtl_request_t),
    /// Nobody, unless it fails: the program was told of success when its data was copied.
    Detached { is_in_attached_buffer: bool },
    /// It never starts. It takes the place of this failed persistent request until it is freed.
    StandIn(*mut ompi_request_t),
}

impl Request {
    /// # Safety
    /// It must be one of ours, as any is that has our functions.
    #[inline(always)]
    pub unsafe fn from_raw(base: *mut ompi_request_t) -> &'static Self {
        // SAFETY: it lies in one of the pool's requests, which are never freed.
        unsafe { &*base.byte_sub(offset_of!(Self, base)).cast() }
    }

    #[inline(always)]
    pub fn raw(&self) -> *mut ompi_request_t {
        let whole = ptr::from_ref(self).cast_mut();
        whole.wrapping_byte_add(offset_of!(Self, base)).cast()
    }

    #[inline(always)]
    pub fn view(&self) -> AnyRequest {
        // SAFETY: the pool never frees a request.
        unsafe { AnyRequest::new(self.raw()) }
    }

    #[inline(always)]
    pub fn comm(&self) -> Comm {
        // SAFETY: the request holds it from `Pool::take` until it is recycled.
        unsafe { Comm::new((*self.raw()).req_mpi_object.comm) }
    }

    #[inline(always)]
    pub fn owner(&self) -> Owner {
        self.owner.get()
    }

    /// The program has no hold on a request with any other owner, unless it is a stand-in.
    pub fn set_owner(&self, owner: Owner) {
        self.owner.set(owner);
        self.is_dirty.set(true);
        self.needs_finishing.set(true);
        self.holders.set(matches!(owner, Owner::StandIn(_)).into());
    }

    pub fn set_persistent(&self) {
        self.is_dirty.set(true);
        // SAFETY: no other thread knows of the request yet.
        unsafe {
            let base = &mut *self.raw();
            (base.req_persistent, base.req_state) = (true, ffi::OMPI_REQUEST_INACTIVE);
            base.req_complete = COMPLETED;
        }
    }

    /// Takes data of any shape, in any memory. A device's is staged through the host.
    pub fn set_data(&self, data: Data) {
        if let Some(span) = data.span() {
            return self.span.set(span);
        }
        let mut span = Span::EMPTY;
        span.len = data.len();
        self.span.set(span);
        self.is_walked.set(true);
        self.is_dirty.set(true);
        // SAFETY: the data's datatype is alive. Recycling releases it.
        unsafe { object::retain(data.datatype().cast()) };
        let cursor = Cursor::new(data);
        let is_on_device = cursor.memory == Memory::Device;
        self.cursor.replace(Some(cursor));
        if is_on_device {
            self.set_staging(vec![0; span.len]);
        }
    }

    /// Has the engine move these bytes in place of the program's.
    pub fn set_staging(&self, mut bytes: Vec<u8>) {
        // SAFETY: the request keeps the vector, untouched, until it is recycled.
        self.span
            .set(unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()) });
        self.staging.set(bytes);
        self.is_walked.set(false);
        self.is_dirty.set(true);
        self.needs_finishing.set(true);
    }

    /// Copies a device's data to the host, before a send starts.
    #[inline(always)]
    pub fn stage(&self) {
        if self.needs_finishing.get() {
            self.with_device(|cursor, span| span.fill(|room| cursor.pack(0, room)));
        }
    }

    /// Copies what a receive has stored to its device.
    pub fn unstage(&self) {
        let stored = self.view().status()._ucount;
        self.with_device(|cursor, span| cursor.unpack(0, &span.bytes()[..stored]));
    }

    fn with_device(&self, copy: impl FnOnce(&mut Cursor, Span)) {
        if let (Some(cursor), false) = (&mut *self.cursor.borrow_mut(), self.is_walked.get()) {
            copy(cursor, self.span.get());
        }
    }

    /// Gives the engine its hold. Any callback that was set stays.
    #[inline(always)]
    pub fn activate(&self) {
        self.holders.set(self.holders.get() + 1);
        self.is_active.set(true);
        // SAFETY: nobody waits on a request while it is being started.
        unsafe {
            let base = self.raw();
            ((*base).req_complete, (*base).req_state) = (PENDING, ffi::OMPI_REQUEST_ACTIVE);
            (*base).req_status.MPI_ERROR = SUCCESS;
        }
    }

    /// Of an active request: whether the program has let go, or never had a hold.
    #[inline(always)]
    pub fn is_abandoned(&self) -> bool {
        self.holders.get() == 1
    }

    /// Reports the end of an operation at once, if that needs no call into Open MPI that could
    /// call back. Returns whether it did.
    #[inline(always)]
    pub fn try_complete(&self) -> bool {
        if self.needs_finishing.get() || self.is_abandoned() || self.view().has_callback() {
            return false;
        }
        self.is_active.set(false);
        self.holders.set(self.holders.get() - 1);
        self.view().mark_complete();
        true
    }
}

/// What Open MPI calls to start, free and cancel a request of ours.
#[derive(Clone, Copy)]
pub struct Methods {
    pub start: ffi::ompi_request_start_fn_t,
    pub free: ffi::ompi_request_free_fn_t,
    pub cancel: ffi::ompi_request_cancel_fn_t,
}

pub struct Pool {
    /// The first of a list.
    idle: Option<&'static Request>,
    batches: Vec<&'static [Request]>,
    pub methods: Methods,
}

/// What a recycled request held. Their destructors may call the plugin, so they are released
/// once the lock is free.
#[must_use]
pub struct References {
    comm: Option<Comm>,
    data: Option<Data>,
}

impl Pool {
    pub const fn new() -> Self {
        Self {
            idle: None,
            batches: Vec::new(),
            methods: Methods {
                start: None,
                free: None,
                cancel: None,
            },
        }
    }

    /// A request that the program holds, and that has yet to be given its data.
    #[inline(always)]
    pub fn take(&mut self, comm: Comm, operation: Operation) -> &'static Request {
        let request = match self.idle {
            Some(request) => request,
            None => self.grow(),
        };
        self.idle = request.next_idle.get();
        request.holders.set(1);
        request.operation.set(operation);
        request.holds_comm.set(comm.retain());
        // SAFETY: an idle request is ours alone.
        unsafe { (*request.raw()).req_mpi_object.comm = comm.raw() };
        request
    }

    /// Ends one hold, and recycles the request if that was the last.
    #[inline(always)]
    pub fn let_go(&mut self, request: &'static Request) -> Option<References> {
        request.holders.set(request.holders.get() - 1);
        if request.holders.get() > 0 {
            return None;
        }
        request.next_idle.set(self.idle.replace(request));
        // SAFETY: it has no holder, so it is ours alone. A Fortran handle is an index in this table.
        unsafe {
            let base = &mut *request.raw();
            (base.req_state, base.req_complete_cb) = (ffi::OMPI_REQUEST_INVALID, None);
            if base.req_f_to_c_index != ffi::MPI_UNDEFINED {
                let index = mem::replace(&mut base.req_f_to_c_index, ffi::MPI_UNDEFINED);
                let table = &raw mut ffi::ompi_request_f_to_c_table;
                ffi::opal_pointer_array_set_item(table, index, ptr::null_mut());
            }
        }
        if !(request.holds_comm.get() | request.is_dirty.get()) {
            return None;
        }
        Some(References {
            comm: request.holds_comm.get().then(|| request.comm()),
            data: request.is_dirty.get().then(|| clean(request)).flatten(),
        })
    }

    /// Every request whose operation has started and not been reported.
    pub fn active(&self) -> impl Iterator<Item = &'static Request> {
        let all = self.batches.iter().flat_map(|&batch| batch);
        all.filter(|request| request.is_active.get())
    }

    #[cold]
    fn grow(&mut self) -> &'static Request {
        let batch: &[Request] = Vec::leak((0..BATCH).map(|_| idle_request()).collect());
        for request in batch {
            // SAFETY: the request is new, and is in its final place.
            unsafe {
                let base = request.raw();
                object::construct(base.cast(), &raw mut ffi::ompi_request_t_class);
                (*base).req_type = ffi::OMPI_REQUEST_PML;
                (*base).req_start = self.methods.start;
                (*base).req_free = self.methods.free;
                (*base).req_cancel = self.methods.cancel;
            }
        }
        self.batches.push(batch);
        for pair in batch.windows(2) {
            pair[0].next_idle.set(Some(&pair[1]));
        }
        &batch[0]
    }
}

fn idle_request() -> Request {
    Request {
        _gap: [0; offset_of!(ompi_request_t, req_type).wrapping_neg() % 64],
        // SAFETY: all zeroes are valid for this C structure.
        base: unsafe { mem::zeroed() },
        span: Cell::new(Span::EMPTY),
        operation: Cell::new(Operation {
            kind: Kind::Receive,
            peer: None,
            rank: 0,
            tag: 0,
        }),
        handle: Cell::new(Handle(0)),
        holders: Cell::new(0),
        is_active: Cell::new(false),
        needs_finishing: Cell::new(false),
        is_walked: Cell::new(false),
        holds_comm: Cell::new(false),
        next_idle: Cell::new(None),
        is_dirty: Cell::new(false),
        owner: Cell::new(Owner::Program),
        cursor: RefCell::new(None),
        staging: Cell::default(),
    }
}

/// Returns the data whose datatype the request held.
#[inline(never)]
fn clean(request: &Request) -> Option<Data> {
    for flag in [
        &request.needs_finishing,
        &request.is_walked,
        &request.is_dirty,
    ] {
        flag.set(false);
    }
    request.owner.set(Owner::Program);
    request.staging.take();
    // SAFETY: it has no holder, so it is ours alone.
    unsafe { (*request.raw()).req_persistent = false };
    request.cursor.take().map(|cursor| cursor.data)
}

impl References {
    #[inline(always)]
    pub fn release(self) {
        // SAFETY: the request had a reference to each, and has passed them to us.
        unsafe {
            if let Some(data) = self.data {
                object::release(data.datatype().cast());
            }
            if let Some(comm) = self.comm {
                object::release(comm.raw().cast());
            }
        }
    }
}
