//! Ownership of libfabric's objects, and calls through their tables.

use std::ptr::{self, NonNull};

use super::sys;

/// Calls through an object's table of operations, as the headers' inline functions do.
macro_rules! call {
    ($table:expr, $name:ident($($argument:expr),*)) => {
        match (*$table).$name {
            Some(function) => function($($argument),*) as isize,
            None => -(sys::FI_ENOSYS as isize),
        }
    };
}
pub(super) use call;

/// Any of libfabric's objects, which all begin with a `fid`.
pub struct Owned<O>(NonNull<O>);

impl<O> Owned<O> {
    /// # Safety
    /// If `open` returns 0, it must have stored one of libfabric's objects.
    pub unsafe fn new(open: impl FnOnce(*mut *mut O) -> isize) -> Result<Self, i32> {
        let mut object = ptr::null_mut();
        check(open(&mut object))?;
        NonNull::new(object).map(Self).ok_or(libc::EINVAL)
    }

    pub fn bind<P>(&self, other: &Owned<P>, flags: u32) -> Result<(), i32> {
        let (fid, other) = (self.fid(), other.fid());
        // SAFETY: both objects are open.
        check(unsafe { call!((*fid).ops, bind(fid, other, flags.into())) })
    }

    pub fn enable(&self) -> Result<(), i32> {
        let (command, none) = (sys::FI_ENABLE as _, ptr::null_mut());
        // SAFETY: the object is open, and this command takes no argument.
        check(unsafe { call!((*self.fid()).ops, control(self.fid(), command, none)) })
    }

    pub fn as_ptr(&self) -> *mut O {
        self.0.as_ptr()
    }

    pub fn fid(&self) -> *mut sys::fid {
        self.as_ptr().cast()
    }
}

impl<O> Drop for Owned<O> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and is not used again.
        let status = unsafe { call!((*self.fid()).ops, close(self.fid())) };
        if status != 0 {
            tracing::debug!(status, "cannot close {}", std::any::type_name::<O>());
        }
    }
}

/// The error number in a call's status.
pub fn check(status: isize) -> Result<(), i32> {
    match status {
        0 => Ok(()),
        _ => Err(-status as i32),
    }
}
