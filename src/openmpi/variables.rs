//! The settings as MCA variables, and the counters as MPI_T performance variables.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{env, fs};

use once_cell::sync::Lazy;

use super::abi::ffi::{self, mca_base_component_t};
use super::abi::{SUCCESS, symbols};
use super::lock;
use crate::settings::{SettingError, Settings, TABLE, value_in_file};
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
            let text = text.to_string_lossy();
            let is_commented = setting.name == "report" && has_report_line(|raw| raw);
            let text = if is_commented {
                value_in_file(&text)
            } else {
                &text
            };
            settings.set(setting.name, text)?;
        }
    }
    Ok(settings)
}

/// Whether `report` comes from a parameter file. It takes the loader's lock, so ask at start-up.
pub fn is_report_from_file() -> bool {
    // `tagmq run` hands on a line without its comment.
    has_report_line(|raw| raw) || has_report_line(value_in_file)
}

fn has_report_line(meaning: fn(&str) -> &str) -> bool {
    let Ok(value) = env::var("OMPI_MCA_mtl_tagmq_report") else {
        return true;
    };
    // From 5.0 on, the launcher reads the files and hands their lines on as variables.
    let lists = [c"mca_base_param_files", c"mca_base_override_param_file"];
    let lists = Vec::from_iter(lists.into_iter().filter_map(text_of));
    let files = lists.iter().flat_map(|list| list.split([',', ':']));
    files.filter_map(|file| fs::read(file).ok()).any(|bytes| {
        let text = String::from_utf8_lossy(&bytes);
        let mut lines = text.lines().filter_map(|line| line.split_once('='));
        lines.any(|(name, raw)| {
            name.trim() == "mtl_tagmq_report" && meaning(raw.trim()) == value.trim()
        })
    })
}

/// The value of one of Open MPI's own variables, which must be a string.
fn text_of(name: &CStr) -> Option<String> {
    type Find = unsafe extern "C" fn(*const c_char, *mut c_int) -> c_int;
    type Get = unsafe extern "C" fn(c_int, *mut *const *const c_char, usize, usize) -> c_int;
    let (mut index, mut storage) = (0, ptr::null());
    // SAFETY: those are their types in every series, and the last two results may be left out. The
    // storage of a string is a pointer that is null or leads to a terminated one.
    unsafe {
        let function = |name| symbols::address::<c_void>(name).map(NonNull::as_ptr);
        let find = transmute::<*mut c_void, Find>(function(c"mca_base_var_find_by_name")?);
        let get = transmute::<*mut c_void, Get>(function(c"mca_base_var_get_value")?);
        let is_found =
            find(name.as_ptr(), &mut index) == SUCCESS && get(index, &mut storage, 0, 0) == SUCCESS;
        let text = storage.as_ref().filter(|it| is_found && !it.is_null())?;
        Some(CStr::from_ptr(*text).to_string_lossy().into_owned())
    }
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
