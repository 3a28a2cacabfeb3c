//! Keeps osc/rdma from windows that it cannot serve.
//!
//! Sites that use UCX for windows often set `btl=self`. osc/rdma then still offers itself for any
//! window, and crashes or complains when it finds no way to the other ranks.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use super::abi::ffi::{self, ompi_communicator_t, ompi_osc_base_component_t};
use super::abi::{abi, symbols};
use super::objects::comm::Comm;
use super::objects::framework::Framework;
use super::objects::threads;
use super::output::log;

/// The displacement unit is an `int` before 6.0. It is only passed on, in the register it came in.
type Query = unsafe extern "C" fn(Ptr, Ptr, usize, isize, RawComm, Ptr, c_int) -> c_int;
type Select = unsafe extern "C" fn(Ptr, Ptr, usize, isize, RawComm, Ptr, c_int, Ptr) -> c_int;
type Ptr = *mut c_void;
type RawComm = *mut ompi_communicator_t;

/// Any other component that can serve a window outbids this.
const LAST_RESORT: c_int = 0;
/// osc/pt2pt bids 10 even with threads, and then fails the window.
const ABOVE_PT2PT: c_int = 11;

static RDMA: OnceLock<(Query, Select)> = OnceLock::new();

/// # Safety
/// Call it only from the MTL's `init`, once the BTLs have been started.
pub unsafe fn guard() {
    // SAFETY: both frameworks are open and unused. osc/rdma's component has these two functions.
    unsafe {
        let btls = Framework::new(symbols().opal_btl_base_framework).components();
        let oscs = Framework::new(symbols().ompi_osc_base_framework).components();
        let rdma = oscs.into_iter().find(|(name, _)| name == "rdma");
        let is_isolated = btls.iter().all(|(name, _)| name == "self");
        if let Some((_, rdma)) = rdma.filter(|_| is_isolated) {
            let rdma = rdma.cast::<ompi_osc_base_component_t>();
            let theirs = (
                (&raw mut (*rdma).osc_query).cast::<Query>().replace(query),
                (&raw mut (*rdma).osc_select)
                    .cast::<Select>()
                    .replace(select),
            );
            RDMA.get_or_init(|| theirs);
        }
    }
}

/// osc/rdma's own functions, if it needs no BTL but `self` for this communicator.
unsafe fn rdma_for(comm: RawComm) -> Option<&'static (Query, Select)> {
    // In 4.1 it would first complain of every other rank, so osc/pt2pt is better where it can run.
    let is_needed = abi().has_sessions || threads::is_threaded();
    // SAFETY: the program is making a window on it.
    RDMA.get()
        .filter(|_| is_needed && unsafe { Comm::new(comm) }.size() == 1)
}

unsafe extern "C" fn query(
    window: Ptr,
    base: Ptr,
    size: usize,
    unit: isize,
    comm: RawComm,
    info: Ptr,
    flavor: c_int,
) -> c_int {
    let bid = if threads::is_threaded() {
        ABOVE_PT2PT
    } else {
        LAST_RESORT
    };
    // SAFETY: the arguments are those that Open MPI meant for it.
    unsafe {
        rdma_for(comm).map_or(bid, |(query, _)| {
            query(window, base, size, unit, comm, info, flavor)
        })
    }
}

unsafe extern "C" fn select(
    window: Ptr,
    base: Ptr,
    size: usize,
    unit: isize,
    comm: RawComm,
    info: Ptr,
    flavor: c_int,
    model: Ptr,
) -> c_int {
    // SAFETY: the arguments are those that Open MPI meant for it.
    unsafe {
        if let Some((_, select)) = rdma_for(comm) {
            return select(window, base, size, unit, comm, info, flavor, model);
        }
        if Comm::new(comm).our_rank() == 0 {
            log::print(
                "this window cannot be made: Open MPI's parameter btl leaves it only self, and no \
                 osc component that needs no BTL can serve; run with --mca btl self,vader,tcp \
                 (from Open MPI 5 on, self,sm,tcp)",
            );
        }
    }
    ffi::MPI_ERR_WIN as c_int
}
