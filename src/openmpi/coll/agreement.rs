//! Tells the program's `MPI_Iallreduce` from the one by which Open MPI agrees on a context.
//!
//! For `MPI_Comm_idup`, Open MPI starts its own from inside progress, at moments that differ
//! between ranks, so the two must count their turns apart. Their arguments can be the same, and
//! only the caller differs.

use std::arch::naked_asm;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;

use super::arguments::{Arguments, Buffer, Count, Datatype, Shape};
use super::entries::Module;
use super::{operation, requests};
use crate::coll::{Kind, Lane};
use crate::openmpi::abi::ffi::{ompi_op_t, ompi_request_t};
use crate::openmpi::abi::{SUCCESS, symbols};

/// The code of MPI's own bindings, through which every language's call passes.
static BINDINGS: OnceLock<Vec<Range<usize>>> = OnceLock::new();

pub fn find_bindings() {
    let names = [c"PMPI_Iallreduce", c"PMPI_Iallreduce_c"];
    BINDINGS.get_or_init(|| names.into_iter().filter_map(symbols::extent).collect());
}

/// The module's `coll_iallreduce`. It goes on to `iallreduce` with its return address in place of
/// the communicator, which the module knows anyway.
// SAFETY: it changes only the register of the sixth argument, and leaves the stack as it was.
#[unsafe(naked)]
pub unsafe extern "C" fn entry() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("endbr64", "mov r9, [rsp]", "jmp {}", sym iallreduce);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("hint 34", "mov x5, x30", "b {}", sym iallreduce);
}

unsafe extern "C" fn iallreduce(
    from: *const c_void,
    into: *const c_void,
    count: Count,
    datatype: Datatype,
    op: *mut ompi_op_t,
    caller: usize,
    request: *mut *mut ompi_request_t,
    module: *const Module,
) -> c_int {
    let buffer = |base| Buffer {
        base,
        shape: Shape::Single(count.get(), datatype),
    };
    let arguments = Arguments {
        kind: Kind::Allreduce,
        sent: buffer(from),
        received: buffer(into),
        op,
        root: -1,
    };
    let mut bindings = BINDINGS.get().into_iter().flatten();
    // A layer such as monitoring hides the caller, and only the arguments are left to go by.
    // SAFETY: MPI has checked the operation.
    let may_be_agreement = count.get() == 1 && unsafe { operation::is_extreme(op, datatype) };
    let lane = match may_be_agreement && !bindings.any(|code| code.contains(&caller)) {
        true => Lane::Agreement,
        false => Lane::Nonblocking,
    };
    // SAFETY: Open MPI passes the communicator's module, and arguments that it has checked.
    unsafe { *request = requests::create(&(*module).group, &arguments, lane) };
    SUCCESS
}
