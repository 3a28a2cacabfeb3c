//! Owners of a UCX worker and of its endpoints.
//!
//! Endpoints and requests must be dropped before their worker.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::slice;

use super::bell::Bell;
use super::context::{Context, check, with_complaint};
use super::library::{Ucx, sys};
use super::log::take_complaint;
use super::request::{Failure, Registration, Registry, Started, on_host, started};
use crate::sys::region::Region;
use crate::transport::Fault;
use crate::transport::network::Refusal;
use crate::transport::network::Wakeup;

/// The two kinds of active message.
const PACKET: u32 = 0;
const CHUNK: u32 = 1;

/// A UCX worker, with the context that it was made from.
pub struct Worker {
    handle: sys::ucp_worker_h,
    /// UCX keeps a pointer to this.
    mailbox: Rc<Mailbox>,
    /// Readable when an armed worker has work, if its devices can tell.
    descriptor: Option<RawFd>,
    registry: Rc<Registry>,
    context: Context,
}

/// What UCX's callbacks reach.
#[derive(Default)]
struct Mailbox {
    /// Set only during [`Worker::progress`].
    recipient: Cell<Option<NonNull<dyn Recipient>>>,
    broken: RefCell<Vec<(EndpointId, Failure)>>,
}

/// Takes what arrives while the worker makes progress.
pub trait Recipient {
    fn packet(&mut self, bytes: &[u8]);
    /// The header has a chunk's tag, or an offer's tag and its sender. A request that is left
    /// alone fails at its sender.
    fn announcement(&mut self, header: &[[u8; 8]], request: &mut Announcement);
}

impl Worker {
    pub fn open(context: Context) -> Result<Self, Fault> {
        let ucx = context.ucx;
        let parameters = sys::ucp_worker_params_t {
            field_mask: sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: sys::UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the context is open, and outlives the worker.
        let status = unsafe { ucx.ucp_worker_create(context.handle, &parameters, &mut handle) };
        check(ucx, status, "open its devices")?;
        let mut descriptor = -1;
        if !context.devices.lacks_wakeup {
            // SAFETY: the worker is open, and its context has the feature.
            unsafe { ucx.ucp_worker_get_efd(handle, &mut descriptor) };
        }
        let worker = Self {
            handle,
            descriptor: (descriptor >= 0).then_some(descriptor),
            mailbox: Rc::default(),
            registry: Registry::new(&context),
            context,
        };
        worker.listen(PACKET, Some(on_packet))?;
        worker.listen(CHUNK, Some(on_rts))?;
        Ok(worker)
    }

    fn listen(&self, id: u32, callback: sys::ucp_am_recv_callback_t) -> Result<(), Fault> {
        let fields = sys::UCP_AM_HANDLER_PARAM_FIELD_ID
            | sys::UCP_AM_HANDLER_PARAM_FIELD_FLAGS
            | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
            | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG;
        let handler = sys::ucp_am_handler_param_t {
            field_mask: fields.into(),
            id,
            flags: sys::UCP_AM_FLAG_WHOLE_MSG,
            cb: callback,
            arg: ptr::from_ref(&*self.mailbox).cast_mut().cast(),
        };
        let ucx = self.ucx();
        // SAFETY: the mailbox outlives the worker.
        let status = unsafe { ucx.ucp_worker_set_am_recv_handler(self.handle, &handler) };
        check(ucx, status, "listen for messages")
    }

    pub fn address(&self) -> Result<Vec<u8>, Fault> {
        let ucx = self.ucx();
        let (mut raw, mut len) = (ptr::null_mut(), 0);
        // SAFETY: on success UCX lends `len` bytes until they are released.
        unsafe {
            let status = ucx.ucp_worker_get_address(self.handle, &mut raw, &mut len);
            check(ucx, status, "tell its address")?;
            let address = slice::from_raw_parts(raw.cast(), len).to_vec();
            ucx.ucp_worker_release_address(self.handle, raw);
            Ok(address)
        }
    }

    /// Starts to connect, without waiting for the peer.
    pub fn endpoint(&self, address: &[u8]) -> Result<Endpoint, Failure> {
        let fields = sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
            | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
            | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER;
        let parameters = sys::ucp_ep_params_t {
            field_mask: fields.into(),
            address: address.as_ptr().cast(),
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: sys::ucp_err_handler_t {
                cb: Some(on_broken),
                arg: ptr::from_ref(&*self.mailbox).cast_mut().cast(),
            },
            ..Default::default()
        };
        let (ucx, mut handle) = (self.ucx(), ptr::null_mut());
        take_complaint();
        // SAFETY: the address is whole, and the mailbox outlives the worker.
        match unsafe { ucx.ucp_ep_create(self.handle, &parameters, &mut handle) } {
            sys::UCS_OK => Ok(Endpoint { ucx, handle }),
            failure => Err(failure),
        }
    }

    /// Returns whether anything happened.
    pub fn progress(&self, recipient: &mut dyn Recipient) -> bool {
        // SAFETY: the pointer is used only by callbacks within this call, so its lifetime may be
        // forgotten.
        unsafe {
            let recipient: NonNull<dyn Recipient> = std::mem::transmute(NonNull::from(recipient));
            self.mailbox.recipient.set(Some(recipient));
            let events = self.ucx().ucp_worker_progress(self.handle);
            self.mailbox.recipient.set(None);
            events != 0
        }
    }

    pub fn arm(&self) -> Wakeup {
        let Some(descriptor) = self.descriptor else {
            return Wakeup::None;
        };
        // SAFETY: the worker is open, and its context has the feature.
        match unsafe { self.ucx().ucp_worker_arm(self.handle) } {
            sys::UCS_OK => Wakeup::Descriptor(descriptor),
            sys::UCS_ERR_BUSY => Wakeup::Busy,
            _ => Wakeup::None,
        }
    }

    pub fn register(&self, region: Region) -> Result<Registration, Refusal> {
        self.registry.register(region)
    }

    /// An endpoint that has lost its peer. Each is named once.
    pub fn next_broken(&self) -> Option<(EndpointId, Failure)> {
        self.mailbox.broken.borrow_mut().pop()
    }

    /// Starts to receive what was offered.
    ///
    /// # Safety
    /// The bell must last as long as the request.
    pub unsafe fn accept(
        &self,
        offer: &mut Announcement,
        memory: Registration,
        bell: &Bell,
    ) -> Started {
        let into = memory.region();
        if offer.len != into.size() {
            if offer.is_kept {
                self.release(Announcement { ..*offer });
            }
            return Err(sys::UCS_ERR_MESSAGE_TRUNCATED);
        }
        let (ucx, data, start) = (self.ucx(), offer.descriptor, into.start().cast());
        memory.transfer(0, |how| {
            offer.status = sys::UCS_OK;
            // SAFETY: a request lasts through its callback, or longer if it was kept, and a region stays valid until
            // its transfer has been ended. The caller keeps the bell.
            unsafe {
                let how = bell.after_receive(how);
                ucx.ucp_am_recv_data_nbx(self.handle, data, start, offer.len, &how)
            }
        })
    }

    /// Ends a request that was kept, without moving anything.
    pub fn release(&self, request: Announcement) {
        // SAFETY: its callback told UCX to keep the descriptor, and this is its only owner.
        unsafe {
            self.ucx()
                .ucp_am_data_release(self.handle, request.descriptor)
        };
    }

    pub fn explain(&self, failure: Failure) -> String {
        with_complaint(self.ucx().describe(failure))
    }

    fn ucx(&self) -> Ucx {
        self.context.ucx
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: its endpoints and requests have been dropped.
        unsafe { self.ucx().ucp_worker_destroy(self.handle) };
    }
}

/// A sender's announcement of a direct transfer.
pub struct Announcement {
    descriptor: *mut c_void,
    len: usize,
    /// What its callback returns.
    status: sys::ucs_status_t,
    is_kept: bool,
}

impl Announcement {
    /// Has it outlast its callback. The result must be accepted or released.
    pub fn keep(&mut self) -> Self {
        self.status = sys::UCS_INPROGRESS;
        Self {
            is_kept: true,
            ..*self
        }
    }

    /// Has its send succeed without moving anything.
    pub fn dismiss(&mut self) {
        self.status = sys::UCS_OK;
    }
}

/// Names an endpoint in UCX's report of its failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct EndpointId(sys::ucp_ep_h);

/// A connection to one peer. It must be closed before its worker is destroyed.
pub struct Endpoint {
    ucx: Ucx,
    handle: sys::ucp_ep_h,
}

impl Endpoint {
    pub fn id(&self) -> EndpointId {
        EndpointId(self.handle)
    }

    /// Returns whether the device took the packet within this call. If not, nothing was done.
    #[inline]
    pub fn inject(&self, packet: &[u8]) -> bool {
        let (start, len, none) = (packet.as_ptr().cast(), packet.len(), ptr::null());
        let mut how = on_host(sys::UCP_AM_SEND_FLAG_EAGER);
        how.op_attr_mask |= sys::UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
        // SAFETY: the endpoint is open. With this flag UCX makes no request, and keeps nothing.
        unsafe {
            self.ucx
                .ucp_am_send_nbx(self.handle, PACKET, none, 0, start, len, &how)
        }
        .is_null()
    }

    /// # Safety
    /// `bytes` must stay in place until the request ends or the worker is destroyed,
    /// and the bell must last as long as the request.
    #[inline]
    pub unsafe fn send_packet(&self, bytes: &[u8], bell: &Bell) -> Started {
        let (ucx, start, len) = (self.ucx, bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the endpoint is open, and the caller keeps the memory and the bell.
        let outcome = unsafe {
            let how = bell.after_send(on_host(sys::UCP_AM_SEND_FLAG_EAGER));
            ucx.ucp_am_send_nbx(self.handle, PACKET, ptr::null(), 0, start, len, &how)
        };
        started(ucx, outcome)
    }

    /// # Safety
    /// As for [`Self::send_packet`], with `tag` as the bytes.
    pub unsafe fn send_chunk(&self, tag: &[u8], memory: Registration, bell: &Bell) -> Started {
        let (head, head_len, from) = (tag.as_ptr().cast(), tag.len(), memory.region());
        let (ucx, start, len) = (self.ucx, from.start().cast(), from.size());
        // SAFETY: the endpoint is open, the caller keeps the tag and the bell, and a region stays
        // valid until its chunk has completed.
        let send = |how| unsafe {
            ucx.ucp_am_send_nbx(
                self.handle,
                CHUNK,
                head,
                head_len,
                start,
                len,
                &bell.after_send(how),
            )
        };
        memory.transfer(sys::UCP_AM_SEND_FLAG_RNDV, send)
    }

    /// The request ends when the peer has all that was sent.
    pub fn flush(&self) -> Started {
        // SAFETY: the endpoint is open.
        let outcome = unsafe { self.ucx.ucp_ep_flush_nbx(self.handle, &Default::default()) };
        started(self.ucx, outcome)
    }

    /// Closes it by force, which fails most of its unfinished requests.
    pub fn close(self) -> Started {
        let force = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
            flags: sys::UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: the endpoint is open, and is not used again.
        let outcome = unsafe { self.ucx.ucp_ep_close_nbx(self.handle, &force) };
        started(self.ucx, outcome)
    }
}

/// # Safety
/// The arguments must be those of an active message's callback, which must still be running.
unsafe fn recipient<'a>(
    mailbox: *mut c_void,
    details: *const sys::ucp_am_recv_param_t,
    of_offer: bool,
) -> Option<&'a mut dyn Recipient> {
    // SAFETY: a recipient is set only while `progress` holds it exclusively.
    unsafe {
        let is_rts = (*details).recv_attr & u64::from(sys::UCP_AM_RECV_ATTR_FLAG_RNDV) != 0;
        let mut recipient = (*mailbox.cast::<Mailbox>()).recipient.get()?;
        (is_rts == of_offer).then_some(recipient.as_mut())
    }
}

unsafe extern "C" fn on_packet(
    mailbox: *mut c_void,
    _header: *const c_void,
    _header_len: usize,
    data: *mut c_void,
    len: usize,
    details: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    // SAFETY: unless the message is an offer, UCX lends its bytes for the length of this call.
    unsafe {
        if let Some(recipient) = recipient(mailbox, details, false).filter(|_| len > 0) {
            recipient.packet(slice::from_raw_parts(data.cast(), len));
        }
    }
    sys::UCS_OK
}

unsafe extern "C" fn on_rts(
    mailbox: *mut c_void,
    tag: *const c_void,
    tag_len: usize,
    descriptor: *mut c_void,
    len: usize,
    details: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    // SAFETY: these are this callback's arguments.
    let Some(recipient) = (unsafe { recipient(mailbox, details, true) }) else {
        return sys::UCS_OK;
    };
    let mut offer = Announcement {
        descriptor,
        len,
        status: sys::UCS_ERR_REJECTED,
        is_kept: false,
    };
    if tag_len > 0 {
        // SAFETY: UCX lends the header for the length of this call.
        let header: &[u8] = unsafe { slice::from_raw_parts(tag.cast(), tag_len) };
        recipient.announcement(header.as_chunks().0, &mut offer);
    }
    offer.status
}

unsafe extern "C" fn on_broken(mailbox: *mut c_void, endpoint: sys::ucp_ep_h, failure: Failure) {
    // SAFETY: the mailbox outlives the worker, and UCX calls this only from within our calls.
    let mailbox = unsafe { &*mailbox.cast::<Mailbox>() };
    let broken = (EndpointId(endpoint), failure);
    mailbox.broken.borrow_mut().push(broken);
}
