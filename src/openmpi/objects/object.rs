//! Open MPI's reference-counted objects, which its headers handle with macros.

use std::sync::atomic::{AtomicI32, Ordering};

use super::threads;
use crate::openmpi::abi::ffi::{opal_class_t, opal_construct_t, opal_object_t};
use crate::openmpi::abi::symbols;

/// `OBJ_CONSTRUCT`.
///
/// # Safety
/// `object` must have room for an instance of the class, and be used by nothing else yet.
pub unsafe fn construct(object: *mut opal_object_t, class: *mut opal_class_t) {
    // SAFETY: the room is ours, and initialising a class gives it a terminated list.
    unsafe {
        (symbols().opal_class_initialize)(class);
        // A debug build has a magic number in every header, which this one supplies.
        object.write(symbols().ompi_request_null.cast::<opal_object_t>().read());
        ((*object).obj_class, (*object).obj_reference_count) = (class, 1);
        run_each((*class).cls_construct_array, object);
    }
}

/// `OBJ_NEW`.
///
/// # Safety
/// The class must be valid.
pub unsafe fn create(class: *mut opal_class_t) -> *mut opal_object_t {
    // SAFETY: the new memory has room for an instance.
    unsafe {
        let object = libc::calloc(1, (*class).cls_sizeof).cast::<opal_object_t>();
        assert!(!object.is_null(), "out of memory");
        construct(object, class);
        object
    }
}

/// `OBJ_RETAIN`.
///
/// # Safety
/// The object must be alive.
#[inline(always)]
pub unsafe fn retain(object: *mut opal_object_t) {
    // SAFETY: it is alive.
    unsafe { add_references(object, 1) };
}

/// `OBJ_RELEASE`. A destructor may call the plugin, so the lock must be free.
///
/// # Safety
/// The caller must own a reference, which it gives up.
#[inline(always)]
pub unsafe fn release(object: *mut opal_object_t) {
    // SAFETY: our reference keeps it alive. An object whose count can reach 0 came from `malloc`.
    unsafe {
        if add_references(object, -1) == 0 {
            run_each((*(*object).obj_class).cls_destruct_array, object);
            libc::free(object.cast());
        }
    }
}

#[inline(always)]
unsafe fn add_references(object: *mut opal_object_t, change: i32) -> i32 {
    // SAFETY: the object is alive, and Open MPI too counts atomically when it has threads.
    let count = unsafe { AtomicI32::from_ptr(&raw mut (*object).obj_reference_count) };
    if threads::is_threaded() || threads::has_threaded_session() {
        return count.fetch_add(change, Ordering::AcqRel) + change;
    }
    let sum = count.load(Ordering::Relaxed) + change;
    count.store(sum, Ordering::Relaxed);
    sum
}

#[cold]
unsafe fn run_each(mut functions: *mut opal_construct_t, object: *mut opal_object_t) {
    // SAFETY: the list is of the object's own class, and ends with a null.
    unsafe {
        while let Some(function) = *functions {
            function(object);
            functions = functions.add(1);
        }
    }
}
