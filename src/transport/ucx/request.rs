//! Operations under way, and the memory that is registered for them.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use super::context::Context;
use super::library::{Ucx, sys};
use super::log::take_complaint;
use super::tuning;
use crate::sys::memory_hooks::Hooks;
use crate::sys::region::Region;
use crate::transport::network::Refusal;

/// What UCX said went wrong.
pub type Failure = sys::ucs_status_t;

/// How an operation began: `Ok(None)` if it is already complete.
pub type Started = Result<Option<Request>, Failure>;

/// An operation under way. Dropping it does not stop it.
pub struct Request {
    ucx: Ucx,
    handle: NonNull<c_void>,
    registered: Option<Registration>,
}

impl Request {
    fn status(&self) -> sys::ucs_status_t {
        // SAFETY: the request has not been freed.
        unsafe { self.ucx.ucp_request_check_status(self.handle.as_ptr()) }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(registration) = self.registered.take()
            && self.status() == sys::UCS_INPROGRESS
        {
            registration.orphan();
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
    match request.status() {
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

/// Registers the buffers of chunks. It must be dropped after the worker, and before the context.
///
/// UCX would register them itself, but it aborts if the adapter refuses one. And with no cache,
/// 1.18 crashes in withdrawing one from the cache when a peer dies.
pub struct Registry {
    ucx: Ucx,
    context: sys::ucp_context_h,
    hooks: Option<Hooks>,
    /// How many more bytes may be registered at once.
    budget: Cell<usize>,
    /// Those of requests that were given up, which the worker may still look at.
    orphans: RefCell<Vec<sys::ucp_mem_h>>,
}

/// A region that stays registered with the adapter until this is dropped.
pub struct Registration {
    registry: Rc<Registry>,
    handle: sys::ucp_mem_h,
    region: Region,
}

impl Registry {
    pub fn new(context: &Context) -> Rc<Self> {
        let budget = context.locked_memory.map(tuning::registration_budget);
        Rc::new(Self {
            ucx: context.ucx,
            context: context.handle,
            hooks: context.hooks,
            budget: Cell::new(budget.unwrap_or(usize::MAX)),
            orphans: RefCell::default(),
        })
    }

    /// Finds the region in UCX's cache, or registers it. InfiniBand refuses memory that is
    /// read-only, or beyond `ulimit -l`.
    pub fn register(self: &Rc<Self>, region: Region) -> Result<Registration, Refusal> {
        let left = self.budget.get().checked_sub(region.size());
        let left = (left.filter(|_| region.size() > 0)).ok_or(Refusal::CannotRegister)?;
        if let Some(hooks) = &self.hooks {
            hooks.before_use(region.start(), region.size());
        }
        let fields = sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS
            | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH
            | sys::UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
        let span = sys::ucp_mem_map_params_t {
            field_mask: fields.into(),
            address: region.start().cast(),
            length: region.size(),
            memory_type: sys::UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the context is open, and a region is this process's memory.
        if unsafe { self.ucx.ucp_mem_map(self.context, &span, &mut handle) } != sys::UCS_OK {
            // It must not be quoted as the cause of a later failure.
            take_complaint();
            return Err(Refusal::CannotRegister);
        }
        self.budget.set(left);
        Ok(Registration {
            registry: Rc::clone(self),
            handle,
            region,
        })
    }

    /// # Safety
    /// It must be a registration of this context that no request uses, and is not used again.
    unsafe fn release(&self, handle: sys::ucp_mem_h) {
        // SAFETY: the context is still open, and the caller gives up the handle.
        unsafe { self.ucx.ucp_mem_unmap(self.context, handle) };
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        for handle in self.orphans.take() {
            // SAFETY: the worker has been destroyed, and its requests with it.
            unsafe { self.release(handle) };
        }
    }
}

impl Registration {
    pub fn region(&self) -> Region {
        self.region
    }

    /// Has `start` begin an operation on the region, which stays registered as long as that lasts.
    pub fn transfer(
        self,
        flags: u32,
        start: impl FnOnce(sys::ucp_request_param_t) -> sys::ucs_status_ptr_t,
    ) -> Started {
        let mut how = on_host(flags);
        how.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_MEMH;
        how.memh = self.handle;
        let mut request = started(self.registry.ucx, start(how))?;
        if let Some(request) = &mut request {
            request.registered = Some(self);
        }
        Ok(request)
    }

    fn orphan(mut self) {
        let handle = std::mem::replace(&mut self.handle, ptr::null_mut());
        self.registry.orphans.borrow_mut().push(handle);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let Self { registry, .. } = self;
        if !self.handle.is_null() {
            registry
                .budget
                .set(registry.budget.get() + self.region.size());
            // SAFETY: a request that is still under way has made it an orphan instead.
            unsafe { registry.release(self.handle) };
        }
    }
}
