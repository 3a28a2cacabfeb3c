//! Requests for contiguous nonblocking messages. They are a fraction of the size of pml/cm's, and
//! have no convertor to prepare or datatype to hold.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};
use std::ptr::{self, NonNull};

use super::ffi::{self, mca_mtl_request_t, ompi_communicator_t, ompi_request_t};
use super::live::{Live, Request};
use super::lock;
use super::{SUCCESS, entries};

#[repr(C, align(64))]
struct Light {
    /// The owner begins with a list item that we never use. This puts all that follows it on as
    /// few cache lines as can be.
    _gap: [u8; offset_of!(ompi_request_t, req_type).wrapping_neg() % 64],
    owner: ompi_request_t,
    request: Request,
}

/// Requests are made this many at a time, so that they lie side by side.
const BATCH: usize = 32;

type Batch = [MaybeUninit<Light>; BATCH];

#[derive(Default)]
pub struct Pool {
    idle: Vec<NonNull<Light>>,
    batches: Vec<NonNull<Batch>>,
}

impl Pool {
    /// A pending request, as Open MPI sees it and as the engine does.
    ///
    /// # Safety
    /// The communicator must be alive. The request keeps it so.
    #[inline(always)]
    pub unsafe fn start(&mut self, comm: *mut ompi_communicator_t) -> (*mut ompi_request_t, Live) {
        let light = self.idle.pop().unwrap_or_else(|| self.grow()).as_ptr();
        // SAFETY: an idle request is ours alone, and `construct` gave it an owner and a callback.
        unsafe {
            ffi::tagmq_request_start(&raw mut (*light).owner, comm);
            (
                &raw mut (*light).owner,
                Live::of_ours((&raw mut (*light).request).cast()),
            )
        }
    }

    #[cold]
    fn grow(&mut self) -> NonNull<Light> {
        let batch: Box<Batch> = Box::new([const { MaybeUninit::zeroed() }; BATCH]);
        let batch = NonNull::from(Box::leak(batch));
        self.batches.push(batch);
        // SAFETY: each index is inside the new batch, and is used once.
        let make = |index| unsafe { construct(batch.cast().add(index)) };
        self.idle.extend((1..BATCH).rev().map(make));
        make(0)
    }
}

impl Drop for Pool {
    /// The program may still hold a request that it never finished.
    fn drop(&mut self) {
        if self.idle.len() == self.batches.len() * BATCH {
            for batch in &self.batches {
                // SAFETY: `grow` boxed it, and its requests own nothing while idle.
                drop(unsafe { Box::from_raw(batch.as_ptr()) });
            }
        }
    }
}

/// # Safety
/// It must be zeroed, and ours alone.
unsafe fn construct(light: NonNull<Light>) -> NonNull<Light> {
    // SAFETY: all zeroes are valid for each of its fields.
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
        if !Live::new(request).is_half_over() {
            ffi::tagmq_request_complete(request);
        }
        end_half(light);
    }
}

unsafe extern "C" fn free(handle: *mut *mut ompi_request_t) -> c_int {
    // SAFETY: Open MPI frees a request once, and calls this only for one of ours.
    unsafe {
        let owner = handle.replace((&raw mut ffi::ompi_request_null).cast());
        end_half(light_of(owner));
    }
    SUCCESS
}

unsafe extern "C" fn cancel(owner: *mut ompi_request_t, flag: c_int) -> c_int {
    // SAFETY: Open MPI calls this only for one of ours that it has not freed.
    unsafe {
        entries::cancel(
            ptr::null_mut(),
            (&raw mut (*light_of(owner)).request).cast(),
            flag,
        )
    }
}

#[inline(always)]
fn light_of(owner: *mut ompi_request_t) -> *mut Light {
    owner.wrapping_byte_sub(offset_of!(Light, owner)).cast()
}

#[inline(always)]
unsafe fn end_half(light: *mut Light) {
    // SAFETY: our callers each hold one of the two halves, so the second has it to itself.
    unsafe {
        if !Live::new((&raw mut (*light).request).cast()).end_half() {
            return;
        }
        // This may free the communicator, which calls back in, so no guard is held.
        ffi::tagmq_request_end(&raw mut (*light).owner);
        if lock::is_open() {
            lock::lock().lights.idle.push(NonNull::new_unchecked(light));
        }
    }
}
