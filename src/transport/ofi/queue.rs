//! The completion queue, and the descriptor that a thread can sleep on until it has something.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::object::{Owned, call, check};
use super::sys;
use crate::transport::network::Wakeup;

/// A descriptor that is still readable after this many polls is no use for now: the provider is
/// leaving an event for later, such as a connection that it cannot accept.
const FALSE_ALARMS: u32 = 8;

/// How a provider is best waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiting {
    Polling,
    /// On the queue's own descriptor.
    Queue,
    /// On that of a wait set. `net` never clears the queue's, but waiting on a set does.
    Set,
}

/// A completion queue, with its wait object if it has one.
pub struct Queue {
    // Dropped before the set that it signals.
    pub object: Owned<sys::fid_cq>,
    set: Option<Owned<sys::fid_wait>>,
    descriptor: Option<RawFd>,
    false_alarms: u32,
}

impl Queue {
    /// Goes without a descriptor if the provider cannot give one.
    pub fn open(
        fabric: &Owned<sys::fid_fabric>,
        domain: &Owned<sys::fid_domain>,
        waiting: Waiting,
    ) -> Result<Self, i32> {
        let open = |wait_obj, set: Option<Owned<sys::fid_wait>>| {
            let mut wanted = sys::fi_cq_attr {
                format: sys::FI_CQ_FORMAT_MSG,
                wait_obj,
                wait_set: set.as_ref().map_or(ptr::null_mut(), Owned::as_ptr),
                ..Default::default()
            };
            let (domain, none) = (domain.as_ptr(), ptr::null_mut());
            // SAFETY: the domain and the set are open, and the call stores a queue if it succeeds.
            let object = unsafe {
                Owned::new(|out| call!((*domain).ops, cq_open(domain, &mut wanted, out, none)))?
            };
            let descriptor = match &set {
                Some(set) => descriptor_of(set),
                None if wait_obj == sys::FI_WAIT_FD => descriptor_of(&object),
                None => None,
            };
            Ok(Self {
                object,
                set,
                descriptor,
                false_alarms: 0,
            })
        };
        match waiting {
            Waiting::Polling => return open(sys::FI_WAIT_NONE, None),
            Waiting::Queue => open(sys::FI_WAIT_FD, None),
            Waiting::Set => open_set(fabric).and_then(|set| open(sys::FI_WAIT_SET, Some(set))),
        }
        .or_else(|_| open(sys::FI_WAIT_NONE, None))
    }

    pub fn arm(&mut self, fabric: &Owned<sys::fid_fabric>) -> Wakeup {
        let Some(descriptor) = self.descriptor else {
            return Wakeup::None;
        };
        let (fabric, mut queue) = (fabric.as_ptr(), self.object.fid());
        // SAFETY: the set and the queue are open, and of this fabric. Neither call blocks.
        let status = unsafe {
            if let Some(set) = self.set.as_ref().map(Owned::as_ptr) {
                call!((*set).ops, wait(set, 0));
            }
            call!((*fabric).ops, trywait(fabric, &mut queue, 1))
        };
        match check(status) {
            Ok(()) if !is_readable(descriptor) => {
                self.false_alarms = 0;
                Wakeup::Descriptor(descriptor)
            }
            Ok(()) if self.false_alarms < FALSE_ALARMS => {
                self.false_alarms += 1;
                Wakeup::Busy
            }
            Err(libc::EAGAIN) => Wakeup::Busy,
            _ => Wakeup::None,
        }
    }

    #[inline]
    pub fn note_completion(&mut self) {
        self.false_alarms = 0;
    }
}

fn open_set(fabric: &Owned<sys::fid_fabric>) -> Result<Owned<sys::fid_wait>, i32> {
    let mut wanted = sys::fi_wait_attr {
        wait_obj: sys::FI_WAIT_FD,
        ..Default::default()
    };
    let fabric = fabric.as_ptr();
    // SAFETY: the fabric is open, and the call stores a set if it succeeds.
    unsafe { Owned::new(|out| call!((*fabric).ops, wait_open(fabric, &mut wanted, out))) }
}

/// `object` was opened with `FI_WAIT_FD`.
fn descriptor_of<O>(object: &Owned<O>) -> Option<RawFd> {
    let mut descriptor: c_int = -1;
    let (fid, command, into) = (object.fid(), sys::FI_GETWAIT as _, &raw mut descriptor);
    // SAFETY: for `FI_WAIT_FD` this command stores one `int`.
    let status = unsafe { call!((*fid).ops, control(fid, command, into.cast())) };
    (status == 0 && descriptor >= 0).then_some(descriptor)
}

fn is_readable(descriptor: RawFd) -> bool {
    // SAFETY: the provider keeps it open for as long as the queue.
    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
    let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
    poll(&mut watched, Some(&Timespec::default())) != Ok(0)
}
