//! All that depends on the release of Open MPI.
//!
//! The hot structures, such as requests and datatypes, are alike in every stored layout, so the
//! plugin is compiled once against [`ffi`]. What differs is in an [`Abi`]: offsets, constants and a
//! few functions. `table.rs` makes one from each set of bindings, and `load` picks the one that
//! fits the running Open MPI.
#![allow(clippy::duplicate_mod, reason = "each layout has its own copy")]

mod interface;
pub mod releases;
pub mod symbols;

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};

pub use self::interface::{Abi, Devices, FROM_GROUP, ProcessName, Slot};
use self::releases::Layout;
use self::symbols::Symbols;

#[path = "."]
mod openmpi_41 {
    #[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
    pub mod ffi {
        include!("../../../bindings/openmpi-4.1.rs");
    }
    mod coll_table;
    #[path = "series_4.rs"]
    mod series;
    pub mod table;
}

#[path = "."]
mod openmpi_50 {
    #[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
    pub mod ffi {
        include!("../../../bindings/openmpi-5.0.rs");
    }
    mod coll_table;
    #[path = "series_5.rs"]
    mod series;
    pub mod table;
}

#[path = "."]
mod openmpi_60 {
    #[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
    pub mod ffi {
        include!("../../../bindings/openmpi-6.0.rs");
    }
    mod coll_table;
    #[path = "series_5.rs"]
    mod series;
    pub mod table;
}

#[cfg(site)]
#[path = "."]
mod site {
    #[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
    pub mod ffi {
        include!(concat!(env!("OUT_DIR"), "/openmpi.rs"));
    }
    mod coll_table;
    #[cfg_attr(site = "4", path = "series_4.rs")]
    #[cfg_attr(not(site = "4"), path = "series_5.rs")]
    mod series;
    pub mod table;
}

/// A debug build moves even the common structures, so a site's own headers come first. Use only
/// the types and constants here that every series has. Symbols come from [`symbols()`].
#[cfg(not(site))]
use openmpi_50 as common;
#[cfg(site)]
use site as common;

pub use common::ffi;

pub const SUCCESS: c_int = ffi::OPAL_SUCCESS;

/// Up to 5.0.6 a communicator lacks `c_index_vec`, and the padding round it.
static OPENMPI_500: Abi = Abi {
    comm: openmpi_50::table::ABI.comm.without(
        std::mem::offset_of!(openmpi_50::ffi::ompi_communicator_t, c_index_vec),
        16,
    ),
    ..openmpi_50::table::ABI
};

static LOADED: OnceLock<&'static Abi> = OnceLock::new();
/// Copies of what every message needs, so that it pays for no check that they are loaded.
static PML_COMM_OFFSET: AtomicUsize = AtomicUsize::new(0);
static FIRST_NONBLOCKING_TAG: AtomicI32 = AtomicI32::new(c_int::MIN);

/// That of the running Open MPI. Nothing else of the plugin runs unless `load` has succeeded.
#[inline]
pub fn abi() -> &'static Abi {
    LOADED.get().expect("the component has been registered")
}

#[inline(always)]
pub fn symbols() -> &'static Symbols {
    symbols::loaded()
}

#[inline(always)]
pub fn pml_comm_offset() -> usize {
    PML_COMM_OFFSET.load(Ordering::Relaxed)
}

/// Nonblocking collectives have this tag and those below it.
#[inline(always)]
pub fn first_nonblocking_tag() -> c_int {
    FIRST_NONBLOCKING_TAG.load(Ordering::Relaxed)
}

/// Picks the layout of the running Open MPI and finds its symbols, or says why the plugin must
/// decline. It reads no structure of an Open MPI whose version it does not know.
pub fn load() -> Result<(), String> {
    let version = running_version();
    Layout::for_version(&version).map_err(|unknown| unknown.to_string())?;
    let abi = Layout::candidates(&version).filter_map(table).find(fits);
    let abi = abi.ok_or_else(|| unlike(&version))?;
    let symbols = Symbols::find(symbols::address)
        .map_err(|name| format!("this Open MPI {version} does not export {name}; use ob1"))?;
    install(abi, symbols);
    Ok(())
}

pub fn install(abi: &'static Abi, symbols: Symbols) {
    symbols::install(symbols);
    LOADED.get_or_init(|| abi);
    PML_COMM_OFFSET.store(abi.comm.pml_comm, Ordering::Relaxed);
    FIRST_NONBLOCKING_TAG.store(abi.first_nonblocking_tag, Ordering::Relaxed);
}

/// The refusal of an Open MPI whose structures differ from those of its version.
pub fn unlike(version: &str) -> String {
    format!(
        "the structures of this Open MPI {version} are not those that tagmq knows, as in a debug \
         build or one configured without ULFM; build tagmq with MPICC set to its mpicc, which \
         needs its internal headers, or use an ordinary build"
    )
}

pub fn table(layout: Layout) -> Option<&'static Abi> {
    match layout {
        #[cfg(site)]
        Layout::Site => Some(&site::table::ABI),
        #[cfg(not(site))]
        Layout::Site => None,
        Layout::OpenMpi41 => Some(&openmpi_41::table::ABI),
        Layout::OpenMpi500 => Some(&OPENMPI_500),
        Layout::OpenMpi507 => Some(&openmpi_50::table::ABI),
        Layout::OpenMpi60 => Some(&openmpi_60::table::ABI),
    }
}

/// Whether its common structures are those compiled in, and Open MPI's classes have its sizes.
fn fits(abi: &&Abi) -> bool {
    let size = |name| {
        // SAFETY: a class's record is alike in every build, and its size never changes.
        symbols::address::<ffi::opal_class_t>(name).map(|class| unsafe { class.read() }.cls_sizeof)
    };
    abi.common == common::table::ABI.common
        && (abi.classes.iter()).all(|&(name, len)| size(name) == Some(len))
        && size(c"ompi_communicator_t_class") == Some(abi.comm.len)
        // A build with CUDA adds fields at the end, which we do not read.
        && size(c"opal_convertor_t_class") >= Some(abi.convertor_len)
}

pub fn running_version() -> String {
    type GetVersion = unsafe extern "C" fn(*mut u8, *mut c_int) -> c_int;
    let (mut text, mut len) = ([0_u8; 8192], 0);
    // SAFETY: that is its type in Open MPI's ABI and in the standard one. The buffer is as long as
    // either allows the text to be, and the call is legal at any time. The string is terminated.
    unsafe {
        if let Some(get) = symbols::function::<GetVersion>(c"PMPI_Get_library_version") {
            get(text.as_mut_ptr(), &mut len);
        } else if let Some(own) = symbols::address(c"ompi_version_string") {
            // From 6.0 on, `ompi_info` has none of MPI's functions.
            return CStr::from_ptr(own.as_ptr()).to_string_lossy().into();
        }
    }
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
    let text = text.to_string_lossy();
    let version = text.split(',').next().unwrap_or_default();
    version.trim_start_matches("Open MPI v").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_stored_layout_shares_the_common_structures() {
        for row in &releases::STORED {
            let abi = table(row.layout).unwrap();
            assert_eq!(abi.common, common::table::ABI.common, "{}", row.layout);
            assert_eq!(abi.series, row.series);
        }
    }
}
