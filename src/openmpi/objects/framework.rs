//! Open MPI's frameworks: the lists of components from which it chooses.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int};
use std::iter;

use super::object;
use crate::openmpi::abi::ffi::{
    self, mca_base_component_list_item_t as Item, mca_base_component_t,
};
use crate::openmpi::abi::symbols;

/// A framework lists the components of one kind that Open MPI has opened.
#[derive(Clone, Copy)]
pub struct Framework(*mut ffi::mca_base_framework_t);

impl Framework {
    /// # Safety
    /// It must be one of Open MPI's, and be used only during start-up, when no other thread
    /// uses it.
    pub unsafe fn new(framework: *mut ffi::mca_base_framework_t) -> Self {
        Self(framework)
    }

    /// Each with its name. There are none unless the framework is open.
    pub fn components(self) -> Vec<(String, *mut mca_base_component_t)> {
        // SAFETY: the list is circular, and each item has a component with a terminated name.
        unsafe {
            let list = &(*self.0).framework_components;
            let first = list.opal_list_sentinel.opal_list_next;
            let items = iter::successors(Some(first), |&item| Some(item.as_ref()?.opal_list_next));
            let entry = |item: *mut ffi::opal_list_item_t| {
                let component = (*item.cast::<Item>()).cli_component.cast_mut();
                (
                    text((*component).mca_component_name.as_ptr()).into(),
                    component,
                )
            };
            items.take(list.opal_list_length).map(entry).collect()
        }
    }

    /// Whether the user's list admits a component that has no file. Open MPI refuses a list that
    /// asks for one, so only a list of exclusions can.
    pub fn admits(self, name: &str) -> bool {
        // SAFETY: the selection is null or terminated.
        let selection = unsafe { text((*self.0).framework_selection) };
        match selection.strip_prefix('^') {
            Some(excluded) => excluded.split(',').all(|other| other != name),
            None => selection.is_empty(),
        }
    }

    /// # Safety
    /// The framework must have made its list, and the component be a lasting one of its kind.
    pub unsafe fn add(self, component: *mut mca_base_component_t) {
        // SAFETY: the list is circular, and the framework frees its items.
        unsafe {
            let list = &raw mut (*self.0).framework_components;
            let item =
                object::create(symbols().mca_base_component_list_item_t_class).cast::<Item>();
            (*item).cli_component = component;
            let (item, end) = (&raw mut (*item).super_, &raw mut (*list).opal_list_sentinel);
            ((*item).opal_list_prev, (*item).opal_list_next) = ((*end).opal_list_prev, end);
            (*(*end).opal_list_prev).opal_list_next = item;
            (*end).opal_list_prev = item;
            (*list).opal_list_length += 1;
        }
    }
}

/// The start of our component for a framework, whose interface has this version.
pub const fn header(framework: &str, version: (c_int, c_int)) -> mca_base_component_t {
    mca_base_component_t {
        mca_major_version: ffi::MCA_BASE_VERSION_MAJOR as c_int,
        mca_minor_version: ffi::MCA_BASE_VERSION_MINOR as c_int,
        mca_project_name: c_array("ompi"),
        mca_type_name: c_array(framework),
        mca_type_major_version: version.0,
        mca_type_minor_version: version.1,
        mca_component_name: c_array("tagmq"),
        mca_component_major_version: number(env!("CARGO_PKG_VERSION_MAJOR")),
        mca_component_minor_version: number(env!("CARGO_PKG_VERSION_MINOR")),
        mca_component_release_version: number(env!("CARGO_PKG_VERSION_PATCH")),
        // SAFETY: all zeroes are valid for this C structure, and mean "none" in each field.
        ..unsafe { std::mem::zeroed() }
    }
}

/// # Safety
/// It must be null, or be terminated and outlive the result.
pub unsafe fn text<'a>(start: *const c_char) -> Cow<'a, str> {
    // SAFETY: the caller vouches for it.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) });
    text.unwrap_or_default().to_string_lossy()
}

const fn c_array<const N: usize>(text: &str) -> [c_char; N] {
    let (mut array, mut at) = ([0; N], 0);
    while at < text.len() {
        array[at] = text.as_bytes()[at] as c_char;
        at += 1;
    }
    array
}

const fn number(text: &str) -> c_int {
    match c_int::from_str_radix(text, 10) {
        Ok(number) => number,
        Err(_) => panic!("a version is made of numbers"),
    }
}
