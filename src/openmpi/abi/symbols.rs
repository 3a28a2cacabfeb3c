//! Open MPI's variables and functions, looked up when the plugin is loaded.
//!
//! The plugin links to no library of Open MPI's, so it serves one of any name, and loads in a
//! process that has none. A look-up takes the loader's lock, so none is made once a job runs.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::{mem, ptr};

use crate::openmpi::abi::ffi::{self, opal_class_t, opal_pointer_array_t};

/// Declares the table. Each function's type is checked against the bindings.
macro_rules! symbols {
    (
        variables { $($variable:ident: $type:ty,)* }
        optional { $($optional:ident: $optional_type:ty,)* }
        functions { $($function:ident($($argument:ty),*) $(-> $result:ty)?,)* }
    ) => {
        /// This table holds the addresses of the symbols that the plugin uses while a job runs.
        #[allow(non_snake_case, reason = "the names are Open MPI's")]
        pub struct Symbols {
            $(pub $variable: *mut $type,)*
            $(pub $optional: Option<NonNull<$optional_type>>,)*
            $(pub $function: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        $(const _: unsafe extern "C" fn($($argument),*) $(-> $result)? = ffi::$function;)*

        impl Symbols {
            /// Fails with the name of one that is missing.
            pub fn find(address: impl Fn(&CStr) -> Option<NonNull<c_void>>) -> Result<Self, &'static str> {
                let optional = |name: &str| address(&CString::new(name).ok()?);
                let required = |name| optional(name).ok_or(name);
                Ok(Self {
                    $($variable: required(stringify!($variable))?.as_ptr().cast(),)*
                    $($optional: optional(stringify!($optional)).map(NonNull::cast),)*
                    // SAFETY: the function of this name has the field's type.
                    $($function: unsafe { mem::transmute_copy(&required(stringify!($function))?) },)*
                })
            }
        }
    };
}

type Comm = *mut ffi::ompi_communicator_t;
type Component = *const ffi::mca_base_component_t;
type Attribute = ffi::ompi_attribute_type_t;
type AttributeCallback = ffi::ompi_attribute_fn_ptr_union_t;

symbols! {
    variables {
        ompi_request_null: ffi::ompi_request_t,
        ompi_request_empty: ffi::ompi_request_t,
        ompi_request_functions: ffi::ompi_request_fns_t,
        ompi_request_t_class: opal_class_t,
        ompi_request_f_to_c_table: opal_pointer_array_t,
        ompi_message_null: ffi::ompi_message_t,
        ompi_message_t_class: opal_class_t,
        ompi_message_f_to_c_table: opal_pointer_array_t,
        ompi_mpi_comm_world: ffi::ompi_communicator_t,
        ompi_mpi_comm_self: ffi::ompi_communicator_t,
        ompi_mpi_errors_are_fatal: ffi::ompi_errhandler_t,
        ompi_mpi_byte: ffi::ompi_datatype_t,
        opal_datatype_basicDatatypes: *const ffi::opal_datatype_t,
        ompi_mpi_windows: opal_pointer_array_t,
        ompi_file_f_to_c_table: opal_pointer_array_t,
        ompi_mpi_state: i32,
        opal_uses_threads: bool,
        ompi_proc_local_proc: *mut ffi::ompi_proc_t,
        opal_process_info: c_void,
        mca_pml: c_void,
        mca_base_component_list_item_t_class: opal_class_t,
        mca_coll_base_module_t_class: opal_class_t,
        ompi_coll_base_nbc_request_t_class: opal_class_t,
        ompi_coll_base_framework: ffi::mca_base_framework_t,
        ompi_osc_base_framework: ffi::mca_base_framework_t,
        opal_btl_base_framework: ffi::mca_base_framework_t,
        // From 6.0 on, each of these functions has one more argument.
        mca_pml_base_bsend_request_alloc_buf: c_void,
        mca_pml_base_bsend_request_free: c_void,
        // Its count is wider from 6.0 on.
        mca_coll_base_reduce_local: c_void,
        // It has a result from 5.0 on.
        opal_progress: c_void,
    }
    optional {
        ompi_mpi_errors_abort: ffi::ompi_errhandler_t,
        ompi_async_mpi_finalize: bool,
        ompi_ftmpi_enabled: bool,
    }
    functions {
        opal_class_initialize(*mut opal_class_t),
        opal_pointer_array_set_item(*mut opal_pointer_array_t, c_int, *mut c_void) -> c_int,
        opal_progress_register(ffi::opal_progress_callback_t) -> c_int,
        opal_progress_unregister(ffi::opal_progress_callback_t) -> c_int,
        ompi_proc_world_size() -> c_int,
        ompi_group_translate_ranks(
            *mut ffi::ompi_group_t, c_int, *const c_int, *mut ffi::ompi_group_t, *mut c_int
        ) -> c_int,
        mca_topo_base_cartdim_get(Comm, *mut c_int) -> c_int,
        mca_topo_base_cart_shift(Comm, c_int, c_int, *mut c_int, *mut c_int) -> c_int,
        mca_topo_base_graph_neighbors_count(Comm, c_int, *mut c_int) -> c_int,
        mca_topo_base_graph_neighbors(Comm, c_int, c_int, *mut c_int) -> c_int,
        mca_topo_base_dist_graph_neighbors_count(Comm, *mut c_int, *mut c_int, *mut c_int) -> c_int,
        mca_topo_base_dist_graph_neighbors(
            Comm, c_int, *mut c_int, *mut c_int, c_int, *mut c_int, *mut c_int
        ) -> c_int,
        ompi_errhandler_invoke(
            *mut ffi::ompi_errhandler_t, *mut c_void, c_int, c_int, *const c_char
        ) -> c_int,
        ompi_mpi_abort(*mut ffi::ompi_communicator_t, c_int) -> c_int,
        ompi_hook_base_register_callbacks(*mut ffi::ompi_hook_base_component_t) -> c_int,
        ompi_attr_create_keyval(
            Attribute, AttributeCallback, AttributeCallback, *mut c_int, *mut c_void, c_int,
            *mut c_void
        ) -> c_int,
        ompi_attr_free_keyval(Attribute, *mut c_int, bool) -> c_int,
        ompi_attr_set_c(
            Attribute, *mut c_void, *mut *mut ffi::opal_hash_table_t, c_int, *mut c_void, bool
        ) -> c_int,
        mca_base_component_var_register(
            Component, *const c_char, *const c_char, ffi::mca_base_var_type_t,
            *mut ffi::mca_base_var_enum_t, c_int, ffi::mca_base_var_flag_t,
            ffi::mca_base_var_info_lvl_t, ffi::mca_base_var_scope_t, *mut c_void
        ) -> c_int,
        mca_base_component_pvar_register(
            Component, *const c_char, *const c_char, ffi::mca_base_var_info_lvl_t, c_int,
            ffi::mca_base_var_type_t, *mut ffi::mca_base_var_enum_t, c_int,
            ffi::mca_base_pvar_flag_t, ffi::mca_base_get_value_fn_t, ffi::mca_base_set_value_fn_t,
            ffi::mca_base_notify_fn_t, *mut c_void
        ) -> c_int,
    }
}

// SAFETY: it holds only addresses, which last as long as Open MPI's libraries.
unsafe impl Send for Symbols {}
// SAFETY: as above.
unsafe impl Sync for Symbols {}

static LOADED: OnceLock<Symbols> = OnceLock::new();

pub(super) fn install(symbols: Symbols) {
    LOADED.get_or_init(|| symbols);
}

#[inline(always)]
pub(super) fn loaded() -> &'static Symbols {
    LOADED.get().expect("the component has been registered")
}

/// Looks in the global scope first, as the linker would: a program has its own copies of the
/// predefined objects. A program such as Python may have loaded Open MPI privately.
pub fn address<T>(name: &CStr) -> Option<NonNull<T>> {
    static LIBRARIES: OnceLock<Vec<usize>> = OnceLock::new();
    let handles = || {
        let paths = loaded_libraries(&["libmpi", "libopen_mpi"]).into_iter();
        Vec::from_iter(paths.filter_map(|path| open(&path, libc::RTLD_NOLOAD)))
    };
    // SAFETY: the name is terminated, and no handle is ever closed.
    let look =
        |scope: *mut c_void| NonNull::new(unsafe { libc::dlsym(scope, name.as_ptr()) }.cast());
    look(libc::RTLD_DEFAULT).or_else(|| {
        let mut scopes = LIBRARIES.get_or_init(handles).iter();
        scopes.find_map(|&handle| look(ptr::with_exposed_provenance_mut(handle)))
    })
}

/// # Safety
/// `F` must be the type of a pointer to that function.
pub unsafe fn function<F: Copy>(name: &CStr) -> Option<F> {
    // SAFETY: a function pointer has the size of the address, and the caller names the right one.
    address::<c_void>(name).map(|address| unsafe { mem::transmute_copy(&address) })
}

/// The function of `libopen-pal` that one of ours hides when the plugin is preloaded.
///
/// # Safety
/// `F` must be the type of a pointer to that function.
pub unsafe fn hidden_function<F: Copy>(name: &CStr) -> Option<F> {
    // A library that was loaded privately is not next in any order of ours.
    let paths = loaded_libraries(&["libopen-pal"]).into_iter();
    let handles = paths.filter_map(|path| open(&path, libc::RTLD_NOLOAD));
    let mut scopes = (handles.map(ptr::with_exposed_provenance_mut)).chain([libc::RTLD_NEXT]);
    // SAFETY: the name is terminated, no handle is ever closed, and the caller names the right type.
    unsafe {
        let address = scopes.find_map(|scope| NonNull::new(libc::dlsym(scope, name.as_ptr())))?;
        Some(mem::transmute_copy(&address))
    }
}

/// The addresses of a function's code.
pub fn extent(name: &CStr) -> Option<std::ops::Range<usize>> {
    const RTLD_DL_SYMENT: c_int = 1;
    let (start, mut entry) = (address::<c_void>(name)?, ptr::null_mut());
    // SAFETY: all zeroes are valid for the answer. With this flag the entry is an ELF symbol.
    let len = unsafe {
        libc::dladdr1(
            start.as_ptr(),
            &mut mem::zeroed(),
            &mut entry,
            RTLD_DL_SYMENT,
        );
        entry.cast::<libc::Elf64_Sym>().as_ref()?.st_size as usize
    };
    Some(start.addr().get()..start.addr().get() + len)
}

/// Opens one of Open MPI's libraries for good, and returns its handle.
pub(super) fn open(path: &CStr, flags: c_int) -> Option<usize> {
    // SAFETY: the path is terminated, and Open MPI's libraries may be loaded at any time.
    let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | flags) };
    (!handle.is_null()).then(|| handle.expose_provenance())
}

/// The paths of those whose file names begin with one of these.
pub(super) fn loaded_libraries(prefixes: &[&str]) -> Vec<CString> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader gives a terminated name, and the list is the one below.
        unsafe { (*paths.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
        0
    }
    let mut paths = Vec::<CString>::new();
    // SAFETY: the list outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut paths).cast()) };
    paths.retain(|path| {
        let file = path.to_bytes().rsplit(|&byte| byte == b'/').next();
        (prefixes.iter()).any(|prefix| file.is_some_and(|it| it.starts_with(prefix.as_bytes())))
    });
    paths
}
