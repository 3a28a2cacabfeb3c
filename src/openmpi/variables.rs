//! The settings as MCA variables, and the counters as MPI_T performance variables.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use once_cell::sync::Lazy;

use super::abi::ffi::{self, mca_base_component_t};
use super::abi::{SUCCESS, symbols};
use super::lock;
use crate::settings::{SettingError, Settings, TABLE};
use crate::worker::{Counter, counters};

/// Open MPI keeps each value here, in a string of its own.
static VALUES: [AtomicPtr<c_char>; TABLE.len()] =
    [const { AtomicPtr::new(ptr::null_mut()) }; TABLE.len()];

static COUNTERS: Lazy<Vec<Counter>> = Lazy::new(counters);

/// Tools call this without ever opening the component, so it does nothing else.
///
/// # Safety
/// The component must be ours.
pub unsafe fn register(component: *const mca_base_component_t) {
    // All are strings: Open MPI would silently read a mistyped integer as 0.
    for (setting, value) in TABLE.iter().zip(&VALUES) {
        let (name, default) = (c_string(setting.name), c_string(setting.default));
        let help = c_string(&format!("{} Accepts {}.", setting.meaning, setting.accepts));
        value.store(default.as_ptr().cast_mut(), Ordering::Relaxed);
        // SAFETY: Open MPI copies all three strings, and the storage is static.
        let index = unsafe {
            (symbols().mca_base_component_var_register)(
                component,
                name.as_ptr(),
                help.as_ptr(),
                ffi::MCA_BASE_VAR_TYPE_STRING,
                ptr::null_mut(),
                0,
                0,
                ffi::OPAL_INFO_LVL_1,
                ffi::MCA_BASE_VAR_SCOPE_READONLY,
                value.as_ptr().cast(),
            )
        };
        if index < 0 {
            value.store(ptr::null_mut(), Ordering::Relaxed);
        }
    }
    for counter in COUNTERS.iter() {
        let (name, help) = (c_string(&counter.name), c_string(&counter.meaning));
        let class = if counter.is_level() {
            ffi::MCA_BASE_PVAR_CLASS_LEVEL
        } else {
            ffi::MCA_BASE_PVAR_CLASS_COUNTER
        };
        // SAFETY: Open MPI copies both strings, and the counter is static.
        unsafe {
            (symbols().mca_base_component_pvar_register)(
                component,
                name.as_ptr(),
                help.as_ptr(),
                ffi::OPAL_INFO_LVL_4,
                class as c_int,
                ffi::MCA_BASE_VAR_TYPE_UNSIGNED_LONG_LONG,
                ptr::null_mut(),
                ffi::MCA_BASE_VAR_BIND_NO_OBJECT as c_int,
                ffi::MCA_BASE_PVAR_FLAG_READONLY | ffi::MCA_BASE_PVAR_FLAG_CONTINUOUS,
                Some(read_counter),
                None,
                None,
                ptr::from_ref(counter).cast_mut().cast(),
            );
        }
    }
}

/// Open MPI passes an empty value as null, and that leaves the default.
pub fn settings() -> Result<Settings, SettingError> {
    let mut settings = Settings::default();
    for (setting, value) in TABLE.iter().zip(&VALUES) {
        let value = value.load(Ordering::Relaxed);
        if !value.is_null() {
            // SAFETY: Open MPI has put a terminated string here.
            let text = unsafe { CStr::from_ptr(value) };
            settings.set(setting.name, &text.to_string_lossy())?;
        }
    }
    Ok(settings)
}

unsafe extern "C" fn read_counter(
    variable: *const ffi::mca_base_pvar_t,
    value: *mut c_void,
    _object: *mut c_void,
) -> c_int {
    // SAFETY: the context is the counter that we registered, and the value is of our type.
    unsafe {
        let counter = &*(*variable).ctx.cast::<Counter>();
        let state = lock::lock_from_any_thread();
        let count = (state.plugin.as_ref()).map_or(0, |plugin| counter.read(&plugin.worker));
        value.cast::<u64>().write_unaligned(count);
    }
    SUCCESS
}

fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}
