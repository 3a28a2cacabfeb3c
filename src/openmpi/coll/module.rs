//! A communicator's module: the collectives that it replaces, and its shared area once it has one.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::{io, ptr};

use super::members::Members;
use crate::coll::{Group, Handle, Mapping};
use crate::openmpi::abi::ffi::{
    self, mca_coll_base_module_t as Base, ompi_communicator_t, opal_object_t,
};
use crate::openmpi::abi::{SUCCESS, abi, symbols};
use crate::openmpi::objects::comm::{Comm, RawComm};
use crate::openmpi::objects::object;

pub type Shared = Group<Mapping, Members>;

#[repr(C)]
pub struct Module {
    base: UnsafeCell<Base>,
    /// Later releases lengthen the base at its end, as 5.0.10 did. We use only its start.
    longer_base: UnsafeCell<[usize; 8]>,
    stock: Option<Stock>,
    state: UnsafeCell<State>,
}

/// A function of a module with a lower priority, which must be called with that module.
#[derive(Clone, Copy)]
pub struct Saved<F>(pub F, pub *mut Base);

/// Each function is there, as `enable` has checked.
#[derive(Clone, Copy)]
pub struct Stock {
    pub allgather: Saved<ffi::mca_coll_base_module_allgather_fn_t>,
    pub allreduce: Saved<ffi::mca_coll_base_module_allreduce_fn_t>,
    pub alltoall: Saved<ffi::mca_coll_base_module_alltoall_fn_t>,
    pub barrier: Saved<ffi::mca_coll_base_module_barrier_fn_t>,
    pub bcast: Saved<ffi::mca_coll_base_module_bcast_fn_t>,
    pub reduce: Saved<ffi::mca_coll_base_module_reduce_fn_t>,
}

enum State {
    Unused,
    Shared(Box<Shared>),
    LeftToOpenMpi,
}

static mut CLASS: ffi::opal_class_t = ffi::opal_class_t {
    cls_name: c"mca_coll_tagmq_module_t".as_ptr(),
    cls_destruct: Some(destruct),
    cls_sizeof: size_of::<Module>(),
    // SAFETY: all zeroes are valid for this C structure, and Open MPI fills in the rest.
    ..unsafe { std::mem::zeroed() }
};

/// Calls the function that the module replaced, with these arguments and its own module.
macro_rules! call_stock {
    ($module:expr, $name:ident($($argument:expr),*)) => {{
        let saved = $module.stock().$name;
        saved.0.expect("enable checked it")($($argument),*, saved.1)
    }};
}
pub(super) use call_stock;

impl Module {
    pub fn fits() -> bool {
        // SAFETY: a class's size never changes.
        let len = unsafe { (*symbols().mca_coll_base_module_t_class).cls_sizeof };
        abi().coll_version.0 == 2
            && len <= std::mem::offset_of!(Self, longer_base) + size_of::<[usize; 8]>()
    }

    pub fn create() -> *mut Base {
        // SAFETY: the class is that of a `Module`, whose base its parent constructs.
        unsafe {
            CLASS.cls_parent = symbols().mca_coll_base_module_t_class;
            let module = object::create(&raw mut CLASS).cast::<Self>();
            (&raw mut (*module).stock).write(None);
            (&raw mut (*module).state).write(State::Unused.into());
            (*module.cast::<Base>()).coll_module_enable = Some(enable);
            module.cast()
        }
    }

    #[inline(always)]
    pub fn stock(&self) -> &Stock {
        self.stock
            .as_ref()
            .expect("only an enabled module is called")
    }

    /// `None` if the members have agreed to do without an area. They agree in their first call,
    /// whichever it is, so that their messages for that cannot meet those of a collective.
    ///
    /// # Safety
    /// The communicator must be the module's, and in a collective for as long as the result is
    /// used. MPI allows it only one at a time.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "MPI's rule makes it exclusive")]
    pub unsafe fn group(&self, comm: Comm) -> Result<Option<&mut Shared>, c_int> {
        // SAFETY: only the communicator's one collective uses the state.
        unsafe {
            if matches!(*self.state.get(), State::Unused) {
                self.set_up(comm)?;
            }
            Ok(match &mut *self.state.get() {
                State::Shared(group) => Some(group),
                _ => None,
            })
        }
    }

    #[cold]
    unsafe fn set_up(&self, comm: Comm) -> Result<(), c_int> {
        // Open MPI builds some collectives from others, which come back through this module.
        // SAFETY: as for `group`, and no reference to the state is held.
        unsafe { *self.state.get() = State::LeftToOpenMpi };
        let (me, size) = (comm.our_rank() as usize, comm.size());
        let members = Members::new(comm);
        let created = (me == 0 && members.is_ok()).then(|| Mapping::create(size));
        let mut handle = match created {
            Some(Ok((_, handle, _))) => handle,
            _ => Handle::default(),
        };
        let (bytes, len) = (symbols().ompi_mpi_byte, size_of::<Handle>() as c_int);
        let shared = (&raw mut handle).cast();
        // SAFETY: every member makes this call, and any bytes are a valid handle.
        check(unsafe { call_stock!(self, bcast(shared, len, bytes, 0, comm.raw())) })?;

        // The file stays open until every member has had its turn to open it.
        let (mapping, _file) = match created {
            Some(Ok((mapping, _, file))) => (Ok(mapping), Some(file)),
            Some(Err(error)) => (Err(error), None),
            None if handle == Handle::default() => (Err(io::Error::other("rank 0 has none")), None),
            None => (Mapping::open(handle, size), None),
        };
        let ready = members.and_then(|members| Ok((mapping?, members)));
        if let Err(error) = &ready {
            tracing::debug!(
                "a communicator's collectives stay with Open MPI, for want of a shared area: {error}"
            );
        }
        if handle == Handle::default() {
            return Ok(());
        }
        // Not an allreduce: Open MPI's kernel for bytes leaves AVX-512 state behind, with which
        // every later context switch on a Xeon takes a third longer.
        let (vote, mut votes) = (u8::from(ready.is_ok()), vec![0_u8; size]);
        let (from, into) = (ptr::from_ref(&vote).cast(), votes.as_mut_ptr().cast());
        // SAFETY: every member has the same handle, and so makes this call, with one byte.
        check(unsafe { call_stock!(self, allgather(from, 1, bytes, into, 1, bytes, comm.raw())) })?;
        if let (Ok((mapping, members)), false) = (ready, votes.contains(&0)) {
            // SAFETY: the area is new, and each member gets here once. The state is ours, as above.
            unsafe {
                let group = Group::new(mapping, members, me, size);
                *self.state.get() = State::Shared(Box::new(group));
            }
        }
        Ok(())
    }
}

impl Stock {
    fn modules(&self) -> [*mut opal_object_t; 6] {
        let Self {
            allgather,
            allreduce,
            alltoall,
            barrier,
            bcast,
            reduce,
        } = self;
        [
            allgather.1,
            allreduce.1,
            alltoall.1,
            barrier.1,
            bcast.1,
            reduce.1,
        ]
        .map(<*mut Base>::cast)
    }
}

fn check(code: c_int) -> Result<(), c_int> {
    if code == SUCCESS { Ok(()) } else { Err(code) }
}

/// Modules are enabled from the lowest priority up, so the table now holds the best below us.
unsafe extern "C" fn enable(module: *mut Base, comm: *mut ompi_communicator_t) -> c_int {
    // SAFETY: the communicator has its table, whose start is alike in every release.
    let stock = unsafe {
        let table =
            *RawComm::new(comm).field::<*mut ffi::mca_coll_base_comm_coll_t>(abi().comm.coll);
        Stock {
            allgather: Saved((*table).coll_allgather, (*table).coll_allgather_module),
            allreduce: Saved((*table).coll_allreduce, (*table).coll_allreduce_module),
            alltoall: Saved((*table).coll_alltoall, (*table).coll_alltoall_module),
            barrier: Saved((*table).coll_barrier, (*table).coll_barrier_module),
            bcast: Saved((*table).coll_bcast, (*table).coll_bcast_module),
            reduce: Saved((*table).coll_reduce, (*table).coll_reduce_module),
        }
    };
    // Open MPI sets each function together with its module.
    if stock.modules().iter().any(|module| module.is_null()) {
        return ffi::OPAL_ERR_NOT_AVAILABLE;
    }
    // SAFETY: the table keeps those modules alive, and ours is not yet in use.
    unsafe {
        stock
            .modules()
            .into_iter()
            .for_each(|module| object::retain(module));
        (*module.cast::<Module>()).stock = Some(stock);
    }
    SUCCESS
}

unsafe extern "C" fn destruct(module: *mut opal_object_t) {
    let module = module.cast::<Module>();
    // SAFETY: this is the last use of the module, and `enable` retained those that it saved.
    unsafe {
        ptr::drop_in_place(&raw mut (*module).state);
        for saved in (*module).stock.iter().flat_map(Stock::modules) {
            object::release(saved);
        }
    }
}
