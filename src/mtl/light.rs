//! Requests for contiguous nonblocking receives. They are a fraction of the size of pml/cm's, and
//! have no convertor to prepare or datatype to hold.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering};

use super::ffi::{self, mca_mtl_request_t, ompi_communicator_t, ompi_request_t};
use super::lock;
use super::requests::{Live, Request};
use super::{SUCCESS, entries};

#[repr(C)]
struct Light {
    owner: ompi_request_t,
    request: Request,
    /// Completing and freeing come in either order. The first sets this, and the second recycles.
    is_half_over: AtomicBool,
}

#[derive(Default)]
pub struct Pool {
    idle: Vec<NonNull<Light>>,
}

impl Pool {
    /// A pending request, as Open MPI sees it and as the engine does.
    ///
    /// # Safety
    /// The communicator must be alive. The request keeps it so.
    #[inline(always)]
    pub unsafe fn start(&mut self, comm: *mut ompi_communicator_t) -> (*mut ompi_request_t, Live) {
        let light = self.idle.pop().unwrap_or_else(make).as_ptr();
        // SAFETY: an idle request is ours alone, and `make` gave it an owner and a callback.
        unsafe {
            (&raw mut (*light).is_half_over).write(AtomicBool::new(false));
            ffi::tagmq_request_start(&raw mut (*light).owner, comm);
            (
                &raw mut (*light).owner,
                Live::new((&raw mut (*light).request).cast()),
            )
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for light in self.idle.drain(..) {
            // SAFETY: `make` boxed it, and it owns nothing while idle.
            drop(unsafe { Box::from_raw(light.cast::<MaybeUninit<Light>>().as_ptr()) });
        }
    }
}

#[cold]
fn make() -> NonNull<Light> {
    let light = NonNull::from(Box::leak(Box::new(MaybeUninit::<Light>::zeroed()))).cast::<Light>();
    // SAFETY: it is new, and all zeroes are valid for each of its fields.
    unsafe {
        let owner = &raw mut (*light.as_ptr()).owner;
        let request = (&raw mut (*light.as_ptr()).request).cast::<mca_mtl_request_t>();
        ffi::tagmq_request_construct(owner);
        (*owner).req_type = ffi::OMPI_REQUEST_PML;
        (*owner).req_free = Some(free);
        (*owner).req_cancel = Some(cancel);
        (*request).ompi_req = owner;
        (*request).completion_callback = Some(complete);
    }
    light
}

unsafe extern "C" fn complete(request: *mut mca_mtl_request_t) {
    // SAFETY: it lies in a `Light`, which is not recycled before our `end_half`.
    unsafe {
        let light = request.byte_sub(offset_of!(Light, request)).cast::<Light>();
        if !(*light).is_half_over.load(Ordering::Acquire) {
            ffi::tagmq_request_complete(request);
        }
        end_half(light);
    }
}

unsafe extern "C" fn free(handle: *mut *mut ompi_request_t) -> c_int {
    // SAFETY: Open MPI frees a request once, and calls this only for one of ours.
    unsafe {
        end_half(
            handle
                .replace((&raw mut ffi::ompi_request_null).cast())
                .cast(),
        )
    };
    SUCCESS
}

unsafe extern "C" fn cancel(owner: *mut ompi_request_t, flag: c_int) -> c_int {
    // SAFETY: Open MPI calls this only for one of ours that it has not freed.
    unsafe {
        entries::cancel(
            ptr::null_mut(),
            (&raw mut (*owner.cast::<Light>()).request).cast(),
            flag,
        )
    }
}

#[inline(always)]
unsafe fn end_half(light: *mut Light) {
    // SAFETY: our callers each hold one of the two halves, so the second has it to itself.
    unsafe {
        let flag = &(*light).is_half_over;
        if !flag.load(Ordering::Acquire) {
            if !lock::is_shared() {
                return flag.store(true, Ordering::Relaxed);
            }
            if !flag.swap(true, Ordering::AcqRel) {
                return;
            }
        }
        // This may free the communicator, which calls back in, so no guard is held.
        ffi::tagmq_request_end(&raw mut (*light).owner);
        if lock::is_open() {
            lock::lock().lights.idle.push(NonNull::new_unchecked(light));
        }
    }
}
