//! Communicators: their members as peers, and their messages' envelopes as keys and patterns.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::NonNull;

use super::{framework, object};
use crate::engine::PeerId;
use crate::matching::{Key, Pattern};
use crate::openmpi::abi::ffi::{self, ompi_communicator_t, ompi_group_t};
use crate::openmpi::abi::{self, ProcessName, abi, symbols};

/// Set in the context of a message whose communicator was freed, so that it cannot match the
/// next one to get that number.
pub const ORPHANED: u32 = 1 << 31;

/// Collectives use negative tags, which `MPI_ANY_TAG` must not match.
const TAG_SIGN: u64 = 1 << 31;

/// This is Open MPI's record of a living communicator, whose fields lie where the `Abi` says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RawComm(*mut ompi_communicator_t);

/// This is a living communicator that Open MPI has added to the MTL.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Comm(NonNull<Added>);

/// What every message needs of a communicator. It hangs from a field that pml/cm leaves unused.
struct Added {
    raw: RawComm,
    context: u32,
    our_rank: c_int,
    /// The predefined ones last anyway, and counting references is dear with threads.
    is_counted: bool,
    /// The remote group, by rank.
    peers: Box<[PeerId]>,
}

impl RawComm {
    /// # Safety
    /// It must stay alive while the result, or a `Comm` made from that, is used.
    #[inline(always)]
    pub unsafe fn new(comm: *mut ompi_communicator_t) -> Self {
        Self(comm)
    }

    /// The place of the field at one of the `Abi`'s offsets.
    #[inline(always)]
    pub fn field<T>(self, offset: usize) -> *mut T {
        self.0.wrapping_byte_add(offset).cast()
    }

    /// The fields that the rest of this file reads, each with the type that it has in C.
    fn fields(self) -> Fields {
        let at = &abi().comm;
        // SAFETY: it is alive. Only its handler still changes, in the program's own calls on it.
        unsafe {
            Fields {
                rank: *self.field(at.my_rank),
                flags: *self.field(at.flags),
                local_group: *self.field(at.local_group),
                remote_group: *self.field(at.remote_group),
                handler: *self.field(at.error_handler),
                handler_type: *self.field(at.errhandler_type),
            }
        }
    }

    /// Whether its fields have values that they must have. It follows no pointer, so a layout with
    /// the right sizes and the wrong offsets is found out before it can do harm.
    pub fn is_plausible(self) -> bool {
        let fields = self.fields();
        let is_inter = fields.flags & ffi::OMPI_COMM_INTER != 0;
        !fields.remote_group.is_null()
            && (is_inter || fields.local_group == fields.remote_group)
            && fields.handler_type == ffi::OMPI_ERRHANDLER_TYPE_COMM
    }

    /// Of the remote group.
    pub fn size(self) -> usize {
        // SAFETY: it keeps its groups alive, and their sizes do not change.
        unsafe { (*self.fields().remote_group).grp_proc_count as usize }
    }

    /// The remote group, by rank.
    pub fn members(self) -> Vec<ProcessName> {
        let whole = self.fields().remote_group;
        // SAFETY: it keeps its groups alive. A dense group has a slot for each rank, and a sparse
        // one has a parent that holds all its members.
        let member = |mut rank| unsafe {
            let mut group = whole;
            while (*group).grp_flags & ffi::OMPI_GROUP_DENSE == 0 {
                let (parent, child_rank) = ((*group).grp_parent_group_ptr, rank);
                (symbols().ompi_group_translate_ranks)(group, 1, &child_rank, parent, &mut rank);
                group = parent;
            }
            ProcessName::of(*(*group).grp_proc_pointers.add(rank as usize))
        };
        (0..self.size() as c_int).map(member).collect()
    }

    /// Gives it a peer for each of its `members`.
    pub fn add(self, peers: Box<[PeerId]>) -> Comm {
        let fields = self.fields();
        // SAFETY: it is alive, and no other thread uses it until Open MPI has added it.
        unsafe {
            let added = NonNull::from(Box::leak(Box::new(Added {
                raw: self,
                context: (abi().context)(self.0.cast()),
                our_rank: fields.rank,
                is_counted: fields.flags & ffi::OMPI_COMM_INTRINSIC == 0,
                peers,
            })));
            *self.field(abi::pml_comm_offset()) = added;
            Comm(added)
        }
    }

    /// `None` if adding it failed.
    #[inline(always)]
    pub fn added(self) -> Option<Comm> {
        // SAFETY: it is alive. pml/cm nulls the field before adding, and only `add` fills it.
        unsafe { *self.field::<Option<NonNull<Added>>>(abi::pml_comm_offset()) }.map(Comm)
    }
}

struct Fields {
    rank: c_int,
    flags: u32,
    local_group: *mut ompi_group_t,
    remote_group: *mut ompi_group_t,
    handler: *mut ffi::ompi_errhandler_t,
    handler_type: ffi::ompi_errhandler_type_t,
}

impl Comm {
    /// # Safety
    /// Open MPI must have added it, as it has any on which it sends. It must stay alive while the
    /// result is used.
    #[inline(always)]
    pub unsafe fn new(comm: *mut ompi_communicator_t) -> Self {
        // SAFETY: it is alive, and has been added.
        unsafe { RawComm::new(comm).added().unwrap_unchecked() }
    }

    /// `None` in a program that has only sessions.
    pub fn world() -> Option<Self> {
        RawComm(symbols().ompi_mpi_comm_world).added()
    }

    /// Undoes `RawComm::add`. Requests do not hold a predefined one, so what was added to that stays.
    ///
    /// # Safety
    /// It must be in its destructor, and no copy of this value be used again.
    pub unsafe fn remove(self) {
        if self.added().is_counted {
            // SAFETY: `add` boxed it, and nothing else uses the communicator now.
            unsafe {
                *self.open_mpi().field::<usize>(abi::pml_comm_offset()) = 0;
                drop(Box::from_raw(self.0.as_ptr()));
            }
        }
    }

    #[inline(always)]
    fn added(&self) -> &Added {
        // SAFETY: it lives as long as the communicator, and never changes.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub fn open_mpi(self) -> RawComm {
        self.added().raw
    }

    #[inline(always)]
    pub fn raw(self) -> *mut ompi_communicator_t {
        self.open_mpi().0
    }

    /// The number that all members have for it.
    #[inline(always)]
    pub fn context(self) -> u32 {
        self.added().context
    }

    #[inline(always)]
    pub fn our_rank(self) -> c_int {
        self.added().our_rank
    }

    /// The remote group, by rank.
    #[inline(always)]
    pub fn peers(&self) -> &[PeerId] {
        &self.added().peers
    }

    #[inline(always)]
    pub fn peer(self, rank: c_int) -> PeerId {
        self.peers()[rank as u32 as usize]
    }

    /// `None` for `MPI_ANY_SOURCE`.
    #[inline(always)]
    pub fn source(self, rank: c_int) -> Option<PeerId> {
        self.peers().get(rank as u32 as usize).copied()
    }

    /// Of the remote group.
    #[inline(always)]
    pub fn size(self) -> usize {
        self.peers().len()
    }

    pub fn is_inter(self) -> bool {
        self.open_mpi().fields().flags & ffi::OMPI_COMM_INTER != 0
    }

    /// Keeps it alive until `object::release`, and returns whether that must follow.
    #[inline(always)]
    pub fn retain(self) -> bool {
        let is_counted = self.added().is_counted;
        if is_counted {
            // SAFETY: it is alive.
            unsafe { object::retain(self.raw().cast()) };
        }
        is_counted
    }

    /// Empty if it has none.
    pub fn name(self) -> String {
        // SAFETY: it is alive, and its name is null or terminated.
        unsafe { framework::text((abi().comm_name)(self.raw().cast())) }.into()
    }

    /// Whether an error in a receive with this tag ends the job.
    pub fn is_fatal(self, tag: c_int) -> bool {
        let is_worlds = abi().world_handles_collective_errors && is_nonblocking_collective(tag);
        let comm = Self::world().filter(|_| is_worlds).unwrap_or(self);
        let handler = comm.open_mpi().fields().handler;
        handler == symbols().ompi_mpi_errors_are_fatal
            || (symbols().ompi_mpi_errors_abort).is_some_and(|abort| abort.as_ptr() == handler)
    }

    /// Calls its error handler, for an error that has no call to return from. The lock must be free.
    pub fn raise(self, error: c_int, call: &CStr) {
        let (fields, object) = (self.open_mpi().fields(), self.raw().cast::<c_void>());
        let (handler, kind) = (fields.handler, fields.handler_type as c_int);
        // SAFETY: it is alive, and so is its handler.
        unsafe { (symbols().ompi_errhandler_invoke)(handler, object, kind, error, call.as_ptr()) };
    }

    /// Our own rank is the source that the receiver expects, across an intercommunicator too.
    #[inline(always)]
    pub fn key(self, tag: c_int) -> Key {
        Key::new(self.context(), self.our_rank() as u32, (tag as u32).into())
    }

    #[inline(always)]
    pub fn pattern(self, source: c_int, tag: c_int) -> Pattern {
        // Both wildcards are -1, and no other source is negative.
        const _: () = assert!(ffi::MPI_ANY_SOURCE == -1 && ffi::MPI_ANY_TAG == -1);
        let source_mask = !(source >> 31) as u32;
        let named_bits = u64::from((tag as u32) < u32::MAX).wrapping_neg();
        let (tag, tag_mask) = (u64::from(tag as u32) & named_bits, named_bits | TAG_SIGN);
        Pattern {
            key: Key::new(self.context(), source as u32, tag),
            mask: Key::new(u32::MAX, source_mask, tag_mask),
        }
    }
}

pub fn whole_context(context: u32) -> Pattern {
    Pattern {
        key: Key::new(context, 0, 0),
        mask: Key::new(u32::MAX, 0, 0),
    }
}

#[inline(always)]
pub fn tag(key: Key) -> c_int {
    key.tag as c_int
}

#[inline(always)]
pub fn is_nonblocking_collective(tag: c_int) -> bool {
    tag <= abi::first_nonblocking_tag()
}

/// Whether only Open MPI's own operations can have it.
pub fn is_internal(tag: c_int) -> bool {
    tag < ffi::MPI_ANY_TAG
}

/// Ends the whole job, as `MPI_Abort` does, but without blaming the program for calling it.
pub fn abort_job() -> ! {
    // SAFETY: it runs no progress and only tells the launcher, through PMIx, which any thread may
    // call. Leaving has no conditions.
    unsafe {
        (symbols().ompi_mpi_abort)(symbols().ompi_mpi_comm_world, 1);
        libc::_exit(1)
    }
}

/// `None` for `MPI_ANY_TAG`.
pub fn wanted_tag(pattern: Pattern) -> Option<c_int> {
    (pattern.mask.tag != TAG_SIGN).then_some(tag(pattern.key))
}
