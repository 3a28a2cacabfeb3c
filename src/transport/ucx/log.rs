//! Diverts UCX's log, which goes to the program's standard output, into `tracing`.
//!
//! UCX logs as errors things that are routine here, such as a peer having left first. It also has
//! no way but its log to say that it has run short of something.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::library::{Ucx, is_set, sys};

static CAPTURES: AtomicUsize = AtomicUsize::new(0);
static IS_USERS: AtomicBool = AtomicBool::new(false);
/// UCX's own thread accepts connections and fills pools too, so these count for the process.
static SHORTAGES: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

thread_local! {
    static COMPLAINT: Cell<Option<String>> = const { Cell::new(None) };
}

/// The log is diverted while one of these exists, unless the user has configured it.
pub struct Capture(());

impl Capture {
    pub fn start(ucx: Ucx) -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            let is_users = is_set("UCX_LOG_LEVEL") || is_set("UCX_LOG_FILE");
            IS_USERS.store(is_users, Ordering::Relaxed);
            // SAFETY: the two types differ only in how they spell pointers and `va_list`.
            unsafe {
                let handler = std::mem::transmute::<Handler, sys::ucs_log_func_t>(divert);
                ucx.ucs_log_push_handler(handler);
            }
        });
        CAPTURES.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        CAPTURES.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The first warning or error that UCX has logged on this thread since the last call. It
/// usually says more than the status does.
pub fn take_complaint() -> Option<String> {
    COMPLAINT.take()
}

/// What UCX can lack without failing any call.
#[derive(Clone, Copy)]
pub enum Shortage {
    /// One of its pools of packets could not grow.
    Buffers,
    /// It could not make a socket. If that was to accept a connection, it has stopped listening.
    Descriptors,
}

impl Shortage {
    /// How often it has been logged. The count only rises.
    #[inline]
    pub fn count(self) -> usize {
        SHORTAGES[self as usize].load(Ordering::Relaxed)
    }

    fn note(self) {
        SHORTAGES[self as usize].fetch_add(1, Ordering::Relaxed);
    }
}

/// Each platform defines `va_list` in its own way, but every 64-bit one passes it as a pointer.
type Arguments = *mut c_void;

type Handler = unsafe extern "C" fn(
    *const c_char,
    c_uint,
    *const c_char,
    sys::ucs_log_level_t,
    *const c_void,
    *const c_char,
    Arguments,
) -> sys::ucs_log_func_rc_t;

unsafe extern "C" {
    fn vsnprintf(into: *mut c_char, size: usize, format: *const c_char, with: Arguments) -> c_int;
}

unsafe extern "C" fn divert(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: sys::ucs_log_level_t,
    _component: *const c_void,
    format: *const c_char,
    arguments: Arguments,
) -> sys::ucs_log_func_rc_t {
    let is_complaint = matches!(level, sys::UCS_LOG_LEVEL_ERROR | sys::UCS_LOG_LEVEL_WARN);
    if !is_complaint || CAPTURES.load(Ordering::Relaxed) == 0 {
        return sys::UCS_LOG_FUNC_RC_CONTINUE;
    }
    // SAFETY: the format is a C string.
    let pattern = unsafe { CStr::from_ptr(format) }.to_string_lossy();
    if pattern.starts_with("Failed to allocate memory pool") {
        Shortage::Buffers.note();
    } else if pattern.contains("ulimit -n") {
        Shortage::Descriptors.note();
    }
    // The arguments can be read only once.
    if IS_USERS.load(Ordering::Relaxed) {
        return sys::UCS_LOG_FUNC_RC_CONTINUE;
    }
    let mut buffer = [0; 512];
    // SAFETY: UCX passes a format with its arguments, and the last byte stays zero.
    let text = unsafe {
        vsnprintf(buffer.as_mut_ptr(), buffer.len() - 1, format, arguments);
        CStr::from_ptr(buffer.as_ptr()).to_string_lossy()
    };
    tracing::debug!("UCX: {text}");
    // A thread that is exiting has no storage left, and nobody to read it.
    let _ = COMPLAINT.try_with(|first| first.set(first.take().or_else(|| Some(text.into()))));
    sys::UCS_LOG_FUNC_RC_STOP
}
