//! Has UCX say which links have a request that has ended, so that a poll tests no others.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;

use super::library::sys;
use crate::engine::PeerId;

/// The peers whose bells have rung, each once.
pub type Rung = Rc<RefCell<Vec<PeerId>>>;

/// Asks for one link to be visited. UCX keeps its address, so it lives in an `Rc`.
pub struct Bell {
    peer: PeerId,
    has_rung: Cell<bool>,
    rung: Rung,
}

impl Bell {
    pub fn new(peer: PeerId, rung: &Rung) -> Rc<Self> {
        Rc::new(Self {
            peer,
            has_rung: Cell::new(false),
            rung: Rc::clone(rung),
        })
    }

    pub fn ring(&self) {
        if !self.has_rung.replace(true) {
            self.rung.borrow_mut().push(self.peer);
        }
    }

    /// Call it before a visit, so that whatever ends during the visit rings again.
    pub fn reset(&self) {
        self.has_rung.set(false);
    }

    /// Adds to a send's parameters that it is to ring as it ends.
    ///
    /// # Safety
    /// The bell must last until the request has ended or been freed.
    #[inline]
    pub unsafe fn after_send(&self, mut how: sys::ucp_request_param_t) -> sys::ucp_request_param_t {
        how.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_CALLBACK | sys::UCP_OP_ATTR_FIELD_USER_DATA;
        how.user_data = ptr::from_ref(self).cast_mut().cast();
        how.cb.send = Some(on_sent);
        how
    }

    /// The same for the receive of a rendezvous.
    ///
    /// # Safety
    /// As for [`Self::after_send`].
    pub unsafe fn after_receive(&self, how: sys::ucp_request_param_t) -> sys::ucp_request_param_t {
        // SAFETY: the caller's promise.
        let mut how = unsafe { self.after_send(how) };
        how.cb.recv_am = Some(on_received);
        how
    }
}

unsafe extern "C" fn on_sent(_: *mut c_void, _: sys::ucs_status_t, bell: *mut c_void) {
    // SAFETY: the bell outlasts its requests, and UCX calls this only from within our calls.
    unsafe { &*bell.cast::<Bell>() }.ring();
}

unsafe extern "C" fn on_received(
    request: *mut c_void,
    status: sys::ucs_status_t,
    _: usize,
    bell: *mut c_void,
) {
    // SAFETY: the arguments mean the same.
    unsafe { on_sent(request, status, bell) };
}
