//! Finds the symbols that only some Open MPIs have. Linking to one would stop the others from
//! loading the plugin.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::NonNull;

pub fn address<T>(name: &CStr) -> Option<NonNull<T>> {
    // SAFETY: the name is terminated.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }.cast())
}

/// # Safety
/// `F` must be the type of a pointer to that function.
pub unsafe fn function<F: Copy>(name: &CStr) -> Option<F> {
    // SAFETY: a function pointer has the size of the address, and the caller names the right one.
    address::<c_void>(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
}

/// A name, as a component's header holds it.
pub const fn c_array<const N: usize>(text: &str) -> [c_char; N] {
    let (mut array, mut at) = ([0; N], 0);
    while at < text.len() {
        array[at] = text.as_bytes()[at] as c_char;
        at += 1;
    }
    array
}
