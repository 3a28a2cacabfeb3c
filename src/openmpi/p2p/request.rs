//! The one kind of request.
//!
//! A request has up to two kinds of holder: the program, until it frees the request, and the
//! engine, from each start until that operation has been reported. The last to let go returns it
//! to the pool.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::ffi::c_int;
use std::mem::{self, offset_of};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use super::staging;
use crate::engine::PeerId;
use crate::matching::Handle;
use crate::openmpi::abi::ffi::{self, mca_mtl_request_t, ompi_request_t};
use crate::openmpi::abi::{SUCCESS, symbols};
use crate::openmpi::objects::any_request::{AnyRequest, COMPLETED, PENDING};
use crate::openmpi::objects::buffer::{Data, Span};
use crate::openmpi::objects::comm::Comm;
use crate::openmpi::objects::datatype::Cursor;
use crate::openmpi::objects::handles::HandleTable;
use crate::openmpi::objects::memory::Memory;
use crate::openmpi::objects::object;

/// A request is one send or receive, laid out so that Open MPI can hold it too.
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
    is_active: AtomicBool,
    /// Whether finishing it takes more than marking it complete.
    pub needs_finishing: Cell<bool>,
    /// Whether the engine moves its bytes through the cursor.
    pub is_walked: Cell<bool>,
    holds_comm: Cell<bool>,
    /// Whether the checker knows its operation.
    is_followed: Cell<bool>,
    /// Whether `is_walked` is set only until it matches.
    is_armed: Cell<bool>,
    pub(super) next_idle: Cell<Option<&'static Request>>,
    /// Whether anything below, or persistence, must be undone before it is used again.
    is_dirty: Cell<bool>,
    owner: Cell<Owner>,
    /// It holds a reference to its datatype.
    pub cursor: RefCell<Option<Cursor>>,
    /// A packed copy, on the host, that the engine moves in place of the data. `span` points into it.
    staging: Cell<Vec<u8>>,
}

// SAFETY: `holders`, `handle` and `next_idle` are used only under the plugin's lock, or before any
// other thread knows of the request. The other cells are written only then, or once it has no
// holder, so its holders may read them. The cursor and the staging belong to the engine, under the
// lock, from a start until the request is queued, and otherwise to the thread that starts or
// finishes it.
unsafe impl Sync for Request {}

/// An operation says what a request does, and with whom.
#[derive(Clone, Copy)]
pub struct Operation {
    pub kind: Kind,
    /// It means nothing for `MPI_ANY_SOURCE`. An `Option` would cost every receive more.
    peer: PeerId,
    pub rank: c_int,
    pub tag: c_int,
}

impl Operation {
    #[inline(always)]
    pub fn new(kind: Kind, peer: Option<PeerId>, rank: c_int, tag: c_int) -> Self {
        let peer = peer.unwrap_or(PeerId::SELF);
        Self {
            kind,
            peer,
            rank,
            tag,
        }
    }

    /// `None` for `MPI_ANY_SOURCE`.
    pub fn peer(self) -> Option<PeerId> {
        (self.rank >= 0).then_some(self.peer)
    }
}

/// This is a send as its call describes it.
#[derive(Clone, Copy)]
pub struct Send {
    pub comm: Comm,
    pub rank: c_int,
    pub tag: c_int,
    pub kind: Kind,
    pub data: Data,
}

/// A kind says whether an operation receives, or else when its send ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Receive,
    Send,
    SynchronousSend,
    BufferedSend,
}

/// The owner is told when an operation ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// Whoever waits on the request or tests it.
    Program,
    /// pml/cm, which has a request of its own.
    Pml(*mut mca_mtl_request_t),
    /// Nobody, unless it fails: the program was told of success when its data was copied to the
    /// attached buffer.
    Detached,
    /// It never starts. It takes the place of this failed persistent request until it is freed.
    StandIn(*mut ompi_request_t),
    /// One of our collectives, which looks for itself whether the request is still active.
    Collective,
}

/// Open MPI calls these to start, free and cancel a request of ours.
#[derive(Clone, Copy)]
pub struct Methods {
    pub start: ffi::ompi_request_start_fn_t,
    pub free: ffi::ompi_request_free_fn_t,
    pub cancel: ffi::ompi_request_cancel_fn_t,
}

impl Request {
    /// # Safety
    /// It must be one of ours, as any is that has our methods.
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
        unsafe { Comm::new(self.view().comm()) }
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

    /// Only before any other thread knows of it.
    pub fn follow(&self) {
        self.is_followed.set(true);
        self.is_dirty.set(true);
    }

    #[inline(always)]
    pub fn is_followed(&self) -> bool {
        self.is_followed.get()
    }

    /// Makes a followed receive report its next match, as only one that is walked does.
    pub fn arm(&self) {
        if !self.is_walked.replace(true) {
            self.is_armed.set(true);
        }
    }

    pub fn disarm(&self) {
        if self.is_armed.take() {
            self.is_walked.set(false);
        }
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

    /// Takes data of any shape, in any memory. A device's is staged through the host, and so is
    /// scattered data that `is_packed_whole`.
    pub fn set_data(&self, data: Data, is_packed_whole: bool) {
        if let Some(span) = data.span() {
            return self.span.set(span);
        }
        let mut span = Span::EMPTY;
        span.len = data.len();
        self.span.set(span);
        self.is_walked.set(true);
        let memory = self.keep(data);
        if memory == Memory::Device || memory == Memory::Host && is_packed_whole {
            self.set_staging(span.len);
        }
    }

    /// Keeps the data's description, with a reference to its datatype, and says where it lies.
    pub fn keep(&self, data: Data) -> Memory {
        self.is_dirty.set(true);
        // SAFETY: the data's datatype is alive. Recycling releases it.
        unsafe { object::retain(data.datatype().cast()) };
        self.cursor.borrow_mut().insert(Cursor::new(data)).memory
    }

    /// What `keep` was given.
    pub fn kept(&self) -> Option<Data> {
        self.cursor.borrow().as_ref().map(|cursor| cursor.data)
    }

    /// The handle by which the program, or pml/cm, knows it.
    pub fn outer_handle(&self) -> *mut ompi_request_t {
        match self.owner() {
            // SAFETY: pml/cm keeps its request until we have reported the operation.
            Owner::Pml(theirs) if self.is_active() => unsafe { (*theirs).ompi_req },
            _ => self.raw(),
        }
    }

    /// Has the engine move a copy of `len` bytes in place of the program's.
    fn set_staging(&self, len: usize) {
        let mut bytes = staging::take(len);
        // SAFETY: the request keeps the vector, untouched, until it is recycled.
        self.span.set(unsafe { Span::new(bytes.as_mut_ptr(), len) });
        self.staging.set(bytes);
        self.is_walked.set(false);
        self.is_dirty.set(true);
        self.needs_finishing.set(true);
    }

    /// Fills the staging, if there is one, before a send starts.
    #[inline(always)]
    pub fn stage(&self) {
        if self.needs_finishing.get() {
            self.with_staging(|cursor, span| span.fill(|room| cursor.pack(0, room)));
        }
    }

    /// Unpacks what a receive has stored in its staging.
    pub fn unstage(&self) {
        let stored = self.view().status()._ucount;
        self.with_staging(|cursor, span| cursor.unpack(0, &span.bytes()[..stored]));
    }

    fn with_staging(&self, copy: impl FnOnce(&mut Cursor, Span)) {
        if let (Some(cursor), false) = (&mut *self.cursor.borrow_mut(), self.is_walked.get()) {
            copy(cursor, self.span.get());
        }
    }

    /// Gives the engine its hold. Any callback that was set stays.
    #[inline(always)]
    pub fn activate(&self) {
        self.holders.set(self.holders.get() + 1);
        self.is_active.store(true, Ordering::Relaxed);
        // SAFETY: nobody waits on a request while it is being started.
        unsafe {
            let base = self.raw();
            ((*base).req_complete, (*base).req_state) = (PENDING, ffi::OMPI_REQUEST_ACTIVE);
            (*base).req_status.MPI_ERROR = SUCCESS;
        }
    }

    /// Whether the engine has it, or has yet to report it.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.is_active.load(Ordering::Relaxed)
    }

    /// Call as its operation is reported.
    #[inline(always)]
    pub fn deactivate(&self) {
        self.is_active.store(false, Ordering::Relaxed);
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
        self.deactivate();
        self.holders.set(self.holders.get() - 1);
        self.view().mark_complete();
        true
    }

    /// Makes an idle request the program's.
    #[inline(always)]
    pub(super) fn assign(&self, comm: Comm, operation: Operation) {
        self.holders.set(1);
        self.operation.set(operation);
        self.holds_comm.set(comm.retain());
        // SAFETY: an idle request is ours alone.
        unsafe { (*self.raw()).req_mpi_object.comm = comm.raw() };
    }

    /// Returns whether that was the last.
    #[inline(always)]
    pub(super) fn end_hold(&self) -> bool {
        self.holders.set(self.holders.get() - 1);
        self.holders.get() == 0
    }

    /// Makes it idle, once it has no holder. Returns the references that it had, if any.
    #[inline(always)]
    pub(super) fn reset(&self) -> Option<(Option<*mut ffi::ompi_communicator_t>, Option<Data>)> {
        // SAFETY: it has no holder, so it is ours alone.
        let base = unsafe { &mut *self.raw() };
        (base.req_state, base.req_complete_cb) = (ffi::OMPI_REQUEST_INVALID, None);
        if base.req_f_to_c_index != ffi::MPI_UNDEFINED {
            HandleTable::requests().remove(&mut base.req_f_to_c_index);
        }
        if !(self.holds_comm.get() | self.is_dirty.get()) {
            return None;
        }
        base.req_persistent = false;
        let comm = self.holds_comm.get().then(|| self.view().comm());
        Some((comm, self.is_dirty.get().then(|| self.clean()).flatten()))
    }

    /// Returns the data whose datatype the request held.
    #[inline(never)]
    fn clean(&self) -> Option<Data> {
        for flag in [
            &self.needs_finishing,
            &self.is_walked,
            &self.is_followed,
            &self.is_armed,
            &self.is_dirty,
        ] {
            flag.set(false);
        }
        self.owner.set(Owner::Program);
        staging::give(self.staging.take());
        self.cursor.take().map(|cursor| cursor.data)
    }

    /// A thread that is starting the request meanwhile may call either set of methods.
    pub(super) fn set_methods(&self, methods: Methods) {
        // SAFETY: the pool never frees a request, and each write is of one word.
        unsafe {
            (&raw mut (*self.raw()).req_start).write_volatile(methods.start);
            (&raw mut (*self.raw()).req_free).write_volatile(methods.free);
            (&raw mut (*self.raw()).req_cancel).write_volatile(methods.cancel);
        }
    }

    /// New and idle, and never to be freed.
    pub(super) fn batch(count: usize, methods: Methods) -> &'static [Self] {
        let batch: &[Self] = Vec::leak((0..count).map(|_| idle_request()).collect());
        for request in batch {
            // SAFETY: the request is new, and is in its final place.
            unsafe {
                object::construct(request.raw().cast(), symbols().ompi_request_t_class);
                (*request.raw()).req_type = ffi::OMPI_REQUEST_PML;
            }
            request.set_methods(methods);
        }
        batch
    }
}

fn idle_request() -> Request {
    Request {
        _gap: [0; offset_of!(ompi_request_t, req_type).wrapping_neg() % 64],
        // SAFETY: all zeroes are valid for this C structure.
        base: unsafe { mem::zeroed() },
        span: Cell::new(Span::EMPTY),
        operation: Cell::new(Operation::new(Kind::Receive, None, 0, 0)),
        handle: Cell::new(Handle(0)),
        holders: Cell::new(0),
        is_active: AtomicBool::new(false),
        needs_finishing: Cell::new(false),
        is_walked: Cell::new(false),
        holds_comm: Cell::new(false),
        is_followed: Cell::new(false),
        is_armed: Cell::new(false),
        next_idle: Cell::new(None),
        is_dirty: Cell::new(false),
        owner: Cell::new(Owner::Program),
        cursor: RefCell::new(None),
        staging: Cell::default(),
    }
}
