//! MPI's communicator, source and tag, as a key or a pattern.

use std::ffi::c_int;

use super::ffi::{self, ompi_communicator_t, ompi_status_public_t};
use crate::matching::{Key, Pattern};

/// Set in the context of a message whose communicator was freed, so that it cannot match the
/// next one to get that number.
pub const ORPHANED: u32 = 1 << 31;

/// Collectives use negative tags, which `MPI_ANY_TAG` must not match.
const TAG_SIGN: u64 = 1 << 31;

/// Set in the context of a communicator made from a group. Other contexts are all smaller.
pub const FROM_GROUP: u32 = 1 << 30;

/// The number that all members have for this communicator.
#[cfg(not(ompi5))]
#[inline(always)]
pub fn context(comm: &ompi_communicator_t) -> u32 {
    comm.c_contextid
}

/// The number that all members have for this communicator. One made from a group has a different
/// index in each process, but the launcher gives it a serial number.
#[cfg(ompi5)]
#[inline(always)]
pub fn context(comm: &ompi_communicator_t) -> u32 {
    match comm.c_flags & ffi::OMPI_COMM_GLOBAL_INDEX {
        0 => FROM_GROUP | (comm.c_contextid.cid_base as u32 % FROM_GROUP),
        _ => comm.c_index,
    }
}

/// Our own rank is the source that the receiver expects, across an intercommunicator too.
#[inline(always)]
pub fn key(comm: &ompi_communicator_t, tag: c_int) -> Key {
    Key::new(context(comm), comm.c_my_rank as u32, (tag as u32).into())
}

#[inline(always)]
pub fn pattern(comm: &ompi_communicator_t, source: c_int, tag: c_int) -> Pattern {
    let source_mask = if source == ffi::MPI_ANY_SOURCE {
        0
    } else {
        u32::MAX
    };
    let (tag, tag_mask) = match tag {
        ffi::MPI_ANY_TAG => (0, TAG_SIGN),
        _ => ((tag as u32).into(), u64::MAX),
    };
    Pattern {
        key: Key::new(context(comm), source as u32, tag),
        mask: Key::new(u32::MAX, source_mask, tag_mask),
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

/// `None` for `MPI_ANY_SOURCE`.
pub fn wanted_source(pattern: Pattern) -> Option<c_int> {
    (pattern.mask.source() != 0).then_some(pattern.key.source() as c_int)
}

/// `None` for `MPI_ANY_TAG`.
pub fn wanted_tag(pattern: Pattern) -> Option<c_int> {
    (pattern.mask.tag != TAG_SIGN).then_some(tag(pattern.key))
}

/// # Safety
/// `status` must be valid for writes. It need not be initialised.
#[inline(always)]
pub unsafe fn describe(status: *mut ompi_status_public_t, key: Key, len: usize) {
    // SAFETY: the caller vouches for it.
    unsafe {
        (*status).MPI_SOURCE = key.source() as c_int;
        (*status).MPI_TAG = tag(key);
        (*status)._ucount = len;
        (*status)._cancelled = 0;
    }
}
