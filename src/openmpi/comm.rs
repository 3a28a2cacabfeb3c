//! Communicators: their members as peers, and their messages' envelopes as keys and patterns.

use std::ffi::{CStr, c_int};
use std::ptr;

use super::ffi::{self, ompi_communicator_t};
use super::modex::ProcessName;
use super::{object, series};
use crate::engine::PeerId;
use crate::matching::{Key, Pattern};
use crate::openmpi::symbols;

/// Set in the context of a message whose communicator was freed, so that it cannot match the
/// next one to get that number.
pub const ORPHANED: u32 = 1 << 31;

/// Set in the context of a communicator made from a group. Other contexts are all smaller.
pub const FROM_GROUP: u32 = 1 << 30;

/// Collectives use negative tags, which `MPI_ANY_TAG` must not match.
const TAG_SIGN: u64 = 1 << 31;

/// A living communicator.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Comm(*mut ompi_communicator_t);

impl Comm {
    /// # Safety
    /// It must stay alive while the result is used. Every rank given to `peer` must be one of its
    /// remote group, as MPI's argument checks make sure.
    #[inline(always)]
    pub unsafe fn new(comm: *mut ompi_communicator_t) -> Self {
        Self(comm)
    }

    pub fn world() -> Self {
        Self((&raw mut ffi::ompi_mpi_comm_world).cast())
    }

    #[inline(always)]
    pub fn raw(self) -> *mut ompi_communicator_t {
        self.0
    }

    /// The number that all members have for it.
    #[inline(always)]
    pub fn context(self) -> u32 {
        // SAFETY: it is alive.
        unsafe { series::context(self.0, FROM_GROUP) }
    }

    #[inline(always)]
    pub fn our_rank(self) -> c_int {
        // SAFETY: it is alive, and this field no longer changes.
        unsafe { (*self.0).c_my_rank }
    }

    /// The peer at a rank of the remote group.
    #[inline(always)]
    pub fn peer(self, rank: c_int) -> PeerId {
        // SAFETY: Open MPI adds a communicator before it uses it, and `set_peers` then left a
        // table here with a place for each rank.
        unsafe { *(*self.0).c_pml_comm.cast::<PeerId>().add(rank as usize) }
    }

    /// Of the remote group.
    #[inline(always)]
    pub fn size(self) -> usize {
        // SAFETY: it keeps its groups alive, and their sizes do not change.
        unsafe { (*(*self.0).c_remote_group).grp_proc_count as usize }
    }

    pub fn peers(self) -> impl Iterator<Item = PeerId> {
        (0..self.size() as c_int).map(move |rank| self.peer(rank))
    }

    pub fn is_inter(self) -> bool {
        // SAFETY: it is alive.
        unsafe { (*self.0).c_flags & ffi::OMPI_COMM_INTER != 0 }
    }

    /// `None` for `MPI_ANY_SOURCE`.
    #[inline(always)]
    pub fn source(self, rank: c_int) -> Option<PeerId> {
        (rank >= 0).then(|| self.peer(rank))
    }

    /// Keeps the table in a field that pml/cm leaves unused. `None` frees it.
    pub fn set_peers(self, peers: Option<Box<[PeerId]>>) {
        // SAFETY: this is called only when it is added and deleted, when no other thread uses it.
        // pml/cm nulls the field before adding, and our table is as long as the remote group.
        unsafe {
            let table = peers.map_or(ptr::null_mut(), |peers| Box::into_raw(peers).cast());
            let old = ptr::replace(&raw mut (*self.0).c_pml_comm, table).cast::<PeerId>();
            if !old.is_null() && table.is_null() {
                let len = (*(*self.0).c_remote_group).grp_proc_count as usize;
                drop(Box::from_raw(ptr::slice_from_raw_parts_mut(old, len)));
            }
        }
    }

    /// The remote group, by rank.
    pub fn members(self) -> Vec<ProcessName> {
        // SAFETY: it keeps its groups alive. A dense group has a slot for each rank, and a sparse
        // one has a parent that holds all its members.
        unsafe {
            let member = |mut rank| {
                let mut group = (*self.0).c_remote_group;
                while (*group).grp_flags & ffi::OMPI_GROUP_DENSE == 0 {
                    let (parent, child_rank) = ((*group).grp_parent_group_ptr, rank);
                    ffi::ompi_group_translate_ranks(group, 1, &child_rank, parent, &mut rank);
                    group = parent;
                }
                ProcessName::of(*(*group).grp_proc_pointers.add(rank as usize))
            };
            (0..(*(*self.0).c_remote_group).grp_proc_count)
                .map(member)
                .collect()
        }
    }

    /// Keeps it alive until `release`, and returns whether that must follow. The predefined
    /// ones last anyway, and counting is dear with threads.
    #[inline(always)]
    pub fn retain(self) -> bool {
        // SAFETY: it is alive.
        unsafe {
            let is_counted = (*self.0).c_flags & ffi::OMPI_COMM_INTRINSIC == 0;
            if is_counted {
                object::retain(self.0.cast());
            }
            is_counted
        }
    }

    /// Empty if it has none.
    pub fn name(self) -> String {
        // SAFETY: it is alive, and its name is null or terminated.
        let name = unsafe {
            series::name(self.0)
                .as_ref()
                .map(|name| CStr::from_ptr(name))
        };
        name.unwrap_or_default().to_string_lossy().into()
    }

    /// Whether an error in a receive with this tag ends the job.
    pub fn is_fatal(self, tag: c_int) -> bool {
        let comm = match series::WORLD_HANDLES_COLLECTIVE_ERRORS && is_nonblocking_collective(tag) {
            true => Self::world(),
            false => self,
        };
        // SAFETY: it is alive.
        let handler = ptr::NonNull::new(unsafe { (*comm.0).error_handler });
        let fatal = [c"ompi_mpi_errors_are_fatal", c"ompi_mpi_errors_abort"];
        fatal
            .into_iter()
            .any(|name| symbols::address(name) == handler)
    }

    /// Calls its error handler, for an error that has no call to return from. The lock must be free.
    pub fn raise(self, error: c_int, call: &CStr) {
        // SAFETY: it is alive, and so is its handler.
        unsafe {
            let (handler, kind) = ((*self.0).error_handler, (*self.0).errhandler_type as c_int);
            ffi::ompi_errhandler_invoke(handler, self.0.cast(), kind, error, call.as_ptr());
        }
    }

    /// Our own rank is the source that the receiver expects, across an intercommunicator too.
    #[inline(always)]
    pub fn key(self, tag: c_int) -> Key {
        Key::new(self.context(), self.our_rank() as u32, (tag as u32).into())
    }

    #[inline(always)]
    pub fn pattern(self, source: c_int, tag: c_int) -> Pattern {
        let source_mask = match source {
            ffi::MPI_ANY_SOURCE => 0,
            _ => u32::MAX,
        };
        let (tag, tag_mask) = match tag {
            ffi::MPI_ANY_TAG => (0, TAG_SIGN),
            _ => ((tag as u32).into(), u64::MAX),
        };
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
    tag <= ffi::MCA_COLL_BASE_TAG_NONBLOCKING_BASE
}

/// `None` for `MPI_ANY_TAG`.
pub fn wanted_tag(pattern: Pattern) -> Option<c_int> {
    (pattern.mask.tag != TAG_SIGN).then_some(tag(pattern.key))
}
