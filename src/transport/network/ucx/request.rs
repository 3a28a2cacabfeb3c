//! Operations under way, and the memory that is registered for them.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use super::context::Context;
use super::library::{Ucx, sys};
use crate::os::memory_hooks::Hooks;
use crate::region::Region;

/// What UCX said went wrong.
pub type Failure = sys::ucs_status_t;

/// How an operation began: `Ok(None)` if it is already complete.
pub type Started = Result<Option<Request>, Failure>;

/// An operation under way. Dropping it does not stop it.
pub struct Request {
    ucx: Ucx,
    handle: NonNull<c_void>,
    registered: Option<(Registration, Rc<Registry>)>,
}

impl Request {
    fn status(&self) -> sys::ucs_status_t {
        // SAFETY: the request has not been freed.
        unsafe { self.ucx.ucp_request_check_status(self.handle.as_ptr()) }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some((registration, registry)) = self.registered.take()
            && self.status() == sys::UCS_INPROGRESS
        {
            registry.orphans.borrow_mut().push(registration);
        }
        // SAFETY: UCX allows this at any time, and recycles the request once it has ended.
        unsafe { self.ucx.ucp_request_free(self.handle.as_ptr()) };
    }
}

/// How an operation ended, if it has.
pub fn outcome(started: &Started) -> Option<Result<(), Failure>> {
    let request = match started {
        Ok(Some(request)) => request,
        Ok(None) => return Some(Ok(())),
        Err(failure) => return Some(Err(*failure)),
    };
    // SAFETY: the request has not been freed.
    match unsafe {
        request
            .ucx
            .ucp_request_check_status(request.handle.as_ptr())
    } {
        sys::UCS_INPROGRESS => None,
        sys::UCS_OK => Some(Ok(())),
        failure => Some(Err(failure)),
    }
}

/// UCX returns null, a small negative status or a request, all as one pointer.
pub fn started(ucx: Ucx, outcome: sys::ucs_status_ptr_t) -> Started {
    let status = outcome.addr() as isize;
    if (isize::from(sys::UCS_ERR_LAST)..0).contains(&status) {
        return Err(status as Failure);
    }
    Ok(NonNull::new(outcome).map(|handle| Request {
        ucx,
        handle,
        registered: None,
    }))
}

/// Naming the kind of memory keeps UCX from building a cache of kinds, with hooks of its own.
pub fn on_host(flags: u32) -> sys::ucp_request_param_t {
    sys::ucp_request_param_t {
        op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS | sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        flags,
        memory_type: sys::UCS_MEMORY_TYPE_HOST,
        ..Default::default()
    }
}

/// Registers the buffers of direct transfers. It must be dropped after the worker, and before the
/// context.
///
/// UCX would register them itself, but if a peer then died, 1.18 would withdraw the buffer from
/// its cache of registrations, and crash because without memory hooks there is none.
pub struct Registry {
    ucx: Ucx,
    context: sys::ucp_context_h,
    hooks: Option<Hooks>,
    /// Those of requests that were given up, which the worker may still look at.
    orphans: RefCell<Vec<Registration>>,
}

struct Registration {
    ucx: Ucx,
    context: sys::ucp_context_h,
    handle: sys::ucp_mem_h,
}

impl Registry {
    pub fn new(context: &Context) -> Rc<Self> {
        Rc::new(Self {
            ucx: context.ucx,
            context: context.handle,
            hooks: context.hooks,
            orphans: RefCell::default(),
        })
    }

    /// Has `start` begin an operation on `buffer`, which stays registered as long as that lasts.
    pub fn transfer(
        self: &Rc<Self>,
        buffer: Region,
        flags: u32,
        start: impl FnOnce(&sys::ucp_request_param_t) -> sys::ucs_status_ptr_t,
    ) -> Started {
        let registration = self.register(buffer)?;
        let mut how = on_host(flags);
        how.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_MEMH;
        how.memh = registration.handle;
        let mut request = started(self.ucx, start(&how))?;
        if let Some(request) = &mut request {
            request.registered = Some((registration, Rc::clone(self)));
        }
        Ok(request)
    }

    fn register(&self, buffer: Region) -> Result<Registration, Failure> {
        if let Some(hooks) = &self.hooks {
            hooks.before_use(buffer.start(), buffer.size());
        }
        let fields = sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS
            | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH
            | sys::UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
        let span = sys::ucp_mem_map_params_t {
            field_mask: fields.into(),
            address: buffer.start().cast(),
            length: buffer.size(),
            memory_type: sys::UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        let (ucx, context, mut handle) = (self.ucx, self.context, ptr::null_mut());
        // SAFETY: the context is open, and a region is this process's memory.
        match unsafe { ucx.ucp_mem_map(context, &span, &mut handle) } {
            sys::UCS_OK => Ok(Registration {
                ucx,
                context,
                handle,
            }),
            failure => Err(failure),
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the context is still open, and no request uses the registration any more.
        unsafe { self.ucx.ucp_mem_unmap(self.context, self.handle) };
    }
}
