//! The six entry points. Each one makes its call on the shared area, or passes it to Open MPI.
//!
//! # Safety
//! Open MPI calls them with a module of ours, its communicator, and arguments that MPI has checked.

use std::ffi::{c_int, c_void};

use super::buffers::{Array, Exchange};
use super::module::{Module, Shared, call_stock};
use super::reduction::{Kernel, Target};
use crate::coll::{Failure, Shape};
use crate::diagnose::report::Activity;
use crate::openmpi::abi::SUCCESS;
use crate::openmpi::abi::ffi::{
    self, mca_coll_base_module_t as Base, ompi_communicator_t, ompi_datatype_t, ompi_op_t,
};
use crate::openmpi::lock::lock;
use crate::openmpi::objects::comm::Comm;
use crate::openmpi::observe::account::Timer;
use crate::openmpi::p2p::completion;

const IN_PLACE: usize = 1;
const TRUNCATED: c_int = ffi::MPI_ERR_TRUNCATE as c_int;

/// Evaluates a method of the group, with the exchange's blocks as its first argument.
macro_rules! on_blocks {
    ($exchange:expr, $group:ident.$method:ident($($argument:expr),*)) => {
        match $exchange.contiguous() {
            Some(mut blocks) => $group.$method(&mut blocks, $($argument),*),
            None => $group.$method(&mut $exchange.scattered(), $($argument),*),
        }
    };
}

pub unsafe extern "C" fn barrier(comm: *mut ompi_communicator_t, module: *mut Base) -> c_int {
    // SAFETY: these are the module's communicator, and the arguments that we were given.
    unsafe {
        let stock = |module: &Module| call_stock!(module, barrier(comm));
        dispatch(comm, module, "MPI_Barrier", stock, |group| {
            let result = group.barrier();
            completion::take_arrivals(lock());
            Some(result.map(|()| SUCCESS))
        })
    }
}

pub unsafe extern "C" fn bcast(
    buffer: *mut c_void,
    count: c_int,
    datatype: *mut ompi_datatype_t,
    root: c_int,
    comm: *mut ompi_communicator_t,
    module: *mut Base,
) -> c_int {
    // SAFETY: the buffer is the program's to use, and Open MPI gets the arguments that it gave us.
    unsafe {
        let array = Array::new(buffer, count, datatype, 1);
        let len = array.block_len();
        // A member with a count of 0 never gets here, so one with an empty datatype must not wait.
        if len == 0 {
            return SUCCESS;
        }
        let stock =
            |module: &Module| call_stock!(module, bcast(buffer, count, datatype, root, comm));
        dispatch(comm, module, "MPI_Bcast", stock, |group| {
            let exchange = Exchange {
                sent: array,
                received: array,
                own: None,
            };
            let sent = on_blocks!(exchange, group.bcast(len, root as usize));
            Some(sent.map(|sent| if sent > len { TRUNCATED } else { SUCCESS }))
        })
    }
}

pub unsafe extern "C" fn reduce(
    input: *const c_void,
    output: *mut c_void,
    count: c_int,
    datatype: *mut ompi_datatype_t,
    op: *mut ompi_op_t,
    root: c_int,
    comm: *mut ompi_communicator_t,
    module: *mut Base,
) -> c_int {
    // SAFETY: the input is valid everywhere and the output at the root, unless one is in place.
    // Open MPI gets the arguments that it gave us.
    unsafe {
        let stock = |module: &Module| {
            call_stock!(
                module,
                reduce(input, output, count, datatype, op, root, comm)
            )
        };
        let (output, target) = match Comm::new(comm).our_rank() == root {
            true => (output.cast_const(), Target::Us),
            false => (input, Target::Root(root as usize)),
        };
        dispatch(comm, module, "MPI_Reduce", stock, |group| {
            reduce_in(group, [input, output], count, datatype, op, target)
        })
    }
}

pub unsafe extern "C" fn allreduce(
    input: *const c_void,
    output: *mut c_void,
    count: c_int,
    datatype: *mut ompi_datatype_t,
    op: *mut ompi_op_t,
    comm: *mut ompi_communicator_t,
    module: *mut Base,
) -> c_int {
    // SAFETY: both buffers are valid, unless the input is in place. Open MPI gets the arguments
    // that it gave us.
    unsafe {
        let stock = |module: &Module| {
            call_stock!(module, allreduce(input, output, count, datatype, op, comm))
        };
        dispatch(comm, module, "MPI_Allreduce", stock, |group| {
            reduce_in(group, [input, output], count, datatype, op, Target::All)
        })
    }
}

/// # Safety
/// The output must have `count` instances, and so must the input unless it is `MPI_IN_PLACE`.
#[inline(always)]
unsafe fn reduce_in(
    group: &mut Shared,
    [input, output]: [*const c_void; 2],
    count: c_int,
    datatype: *mut ompi_datatype_t,
    op: *mut ompi_op_t,
    target: Target,
) -> Option<Result<c_int, Failure>> {
    let input = if input.addr() == IN_PLACE {
        output
    } else {
        input
    };
    // SAFETY: the buffers are valid, and MPI has checked that the operation suits the datatype.
    let (kernel, [input, output]) = unsafe {
        let data = |base| Array::new(base, count, datatype, 1).data();
        (
            Kernel::find(op, datatype).filter(|_| count > 0)?,
            [data(input), data(output)],
        )
    };
    Some(
        kernel
            .reduce(group, input, output, target)
            .map(|()| SUCCESS),
    )
}

pub unsafe extern "C" fn allgather(
    input: *const c_void,
    input_count: c_int,
    input_type: *mut ompi_datatype_t,
    output: *mut c_void,
    count: c_int,
    datatype: *mut ompi_datatype_t,
    comm: *mut ompi_communicator_t,
    module: *mut Base,
) -> c_int {
    // SAFETY: the output has a block for each member, and the input has one unless it is in place.
    // Open MPI gets the arguments that it gave us.
    unsafe {
        let (me, size) = (Comm::new(comm).our_rank() as usize, Comm::new(comm).size());
        let received = Array::new(output, count, datatype, size);
        let (sent, own) = match input.addr() {
            IN_PLACE => (received.block(me), None),
            _ => (Array::new(input, input_count, input_type, 1), Some((0, me))),
        };
        let (exchange, len) = (
            Exchange {
                sent,
                received,
                own,
            },
            sent.block_len(),
        );
        if let Some(code) = ends_at_once(&exchange) {
            return code;
        }
        let stock = |module: &Module| {
            call_stock!(
                module,
                allgather(
                    input,
                    input_count,
                    input_type,
                    output,
                    count,
                    datatype,
                    comm
                )
            )
        };
        dispatch(comm, module, "MPI_Allgather", stock, |group| {
            Some(on_blocks!(exchange, group.allgather(len)).map(|()| SUCCESS))
        })
    }
}

pub unsafe extern "C" fn alltoall(
    input: *const c_void,
    input_count: c_int,
    input_type: *mut ompi_datatype_t,
    output: *mut c_void,
    count: c_int,
    datatype: *mut ompi_datatype_t,
    comm: *mut ompi_communicator_t,
    module: *mut Base,
) -> c_int {
    // SAFETY: the output has a block for each member, and so has the input unless it is in place.
    // Open MPI gets the arguments that it gave us.
    unsafe {
        let (me, size) = (Comm::new(comm).our_rank() as usize, Comm::new(comm).size());
        let received = Array::new(output, count, datatype, size);
        let (sent, own) = match input.addr() {
            IN_PLACE => (received, None),
            _ => (
                Array::new(input, input_count, input_type, size),
                Some((me, me)),
            ),
        };
        let (exchange, len) = (
            Exchange {
                sent,
                received,
                own,
            },
            sent.block_len(),
        );
        if let Some(code) = ends_at_once(&exchange) {
            return code;
        }
        let stock = |module: &Module| {
            call_stock!(
                module,
                alltoall(
                    input,
                    input_count,
                    input_type,
                    output,
                    count,
                    datatype,
                    comm
                )
            )
        };
        dispatch(comm, module, "MPI_Alltoall", stock, |group| {
            let is_ours = Shape::REAL.suits_alltoall(size, len);
            is_ours.then(|| on_blocks!(exchange, group.alltoall(len)).map(|()| SUCCESS))
        })
    }
}

#[inline(always)]
fn ends_at_once(exchange: &Exchange) -> Option<c_int> {
    match exchange.sent.block_len() {
        0 => Some(SUCCESS),
        len => (len > exchange.received.block_len()).then_some(TRUNCATED),
    }
}

/// Runs `ours`, unless there is no area or it returns `None`, and otherwise `stock`.
///
/// # Safety
/// The module must be ours, and that of the communicator, which is in this collective alone.
#[inline(always)]
unsafe fn dispatch(
    comm: *mut ompi_communicator_t,
    module: *mut Base,
    call: &'static str,
    stock: impl FnOnce(&Module) -> c_int,
    ours: impl FnOnce(&mut Shared) -> Option<Result<c_int, Failure>>,
) -> c_int {
    let _timer = Timer::start(Activity::Collective(call));
    // SAFETY: the communicator keeps its module alive.
    let module = unsafe { &*module.cast::<Module>() };
    // SAFETY: the caller's promise is the same.
    let group = match unsafe { module.group(Comm::new(comm)) } {
        Ok(Some(group)) => group,
        Ok(None) => return stock(module),
        Err(code) => return code,
    };
    group.scheduler.enter(call);
    match ours(group) {
        Some(Ok(code)) => code,
        Some(Err(failure)) => group.scheduler.explain(failure),
        None => stock(module),
    }
}
