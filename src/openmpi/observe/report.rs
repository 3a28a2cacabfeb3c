//! Starts the account, and at the end gathers every rank's at rank 0, which writes the report.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;
use std::{env, mem, ptr};

use super::account::{self, Account};
use crate::diagnose::report::{Destination, Profile, Recorder, Report};
use crate::openmpi::abi::ffi::{
    self, ompi_attribute_fn_ptr_union_t as Callback, ompi_communicator_t,
};
use crate::openmpi::abi::{ProcessName, SUCCESS, abi, symbols};
use crate::openmpi::lock::{self, lock};
use crate::openmpi::objects::buffer::Data;
use crate::openmpi::objects::comm::{Comm, RawComm};
use crate::openmpi::output::log;
use crate::openmpi::p2p::observer::Unobserved;
use crate::openmpi::p2p::probe::Probe;
use crate::openmpi::p2p::receive::Receive;
use crate::openmpi::p2p::request::Kind as SendKind;
use crate::openmpi::p2p::send::Send;
use crate::openmpi::p2p::wait;
use crate::transport::Kind;

/// Published by each rank that has the setting, so that none waits for one that has not.
const KEY: &CStr = c"mtl.tagmq.report";
/// Neither the program nor Open MPI uses this tag.
const TAG: c_int = -6;

/// Rank 0 has it.
static DESTINATION: Mutex<Option<Destination>> = Mutex::new(None);
/// Rank 0 knows of all the others that have the setting, and they know of rank 0.
static PARTNERS: Mutex<Vec<u32>> = Mutex::new(Vec::new());

static mut HOOKS: ffi::ompi_hook_base_component_t = ffi::ompi_hook_base_component_t {
    hookm_mpi_init_bottom: Some(begin),
    // SAFETY: all zeroes are valid for this C structure, and mean "none" in each field.
    ..unsafe { mem::zeroed() }
};

/// Call it from the MTL's `init`.
pub fn prepare(file: &Path) -> Result<(), String> {
    let us = ProcessName::ours();
    if us.rank == 0 {
        let mut file = file.to_path_buf();
        if env::var_os("OMPI_PARENT_PORT").is_some() {
            // A spawned job inherits the setting, and must not overwrite its parents' report.
            let extension = file.extension().unwrap_or_default().display().to_string();
            file.set_extension(format!("{}.{extension}", us.job).trim_end_matches('.'));
        }
        *DESTINATION.lock().expect("no holder panics") = Some(Destination::check(&file)?);
    }
    (abi().publish)(KEY, &[1]);
    // SAFETY: the hooks are static, and the plugin is never unloaded.
    unsafe { (symbols().ompi_hook_base_register_callbacks)(&raw mut HOOKS) };
    Ok(())
}

/// The last thing that `MPI_Init` does.
unsafe extern "C" fn begin(_: c_int, _: *mut *mut std::ffi::c_char, _: c_int, _: *mut c_int) {
    // Another PML may have been preferred after our MTL started.
    if lock::lock_if_open().is_none() {
        return;
    }
    let (us, world) = (ProcessName::ours(), world());
    let size = world.size() as u32;
    let has_setting = |&rank: &u32| (abi().fetch)(ProcessName { rank, ..us }, KEY).is_some();
    let candidates = if us.rank == 0 { 1..size } else { 0..1 };
    *PARTNERS.lock().expect("no holder panics") = candidates.filter(has_setting).collect();
    account::replace(Some(Account {
        recorder: Recorder::default(),
        world_ranks: (0..size)
            .map(|rank| (world.peer(rank as c_int), rank))
            .collect(),
        start: Instant::now(),
    }));
    // `MPI_Finalize` deletes the attributes of `MPI_COMM_SELF` while MPI still works, and this one
    // after all the program's, whose callbacks may communicate.
    // MPI's own calls would not do: a program built for the standard ABI has other handles.
    let (mut key, own, none) = (0, symbols().ompi_mpi_comm_self, ptr::null_mut());
    let deleted = Callback {
        attr_communicator_delete_fn: Some(end),
    };
    // SAFETY: MPI has started, and no other thread is in it yet. Open MPI may give `keep` a seventh
    // argument, which the calling conventions of x86-64 and AArch64 let it leave out.
    unsafe {
        let copied = mem::transmute::<Keep, Callback>(keep);
        let attributes = RawComm::new(own).field(abi().comm.keyhash);
        (symbols().ompi_attr_create_keyval)(
            ffi::COMM_ATTR,
            copied,
            deleted,
            &mut key,
            none,
            0,
            none,
        );
        (symbols().ompi_attr_set_c)(ffi::COMM_ATTR, own.cast(), attributes, key, none, false);
        (symbols().ompi_attr_free_keyval)(ffi::COMM_ATTR, &mut key, false);
    }
}

fn world() -> Comm {
    Comm::world().expect("`MPI_Init` has made it")
}

type Keep = extern "C" fn(usize, c_int, usize, usize, usize, &mut MaybeUninit<c_int>) -> c_int;

/// A duplicate of the communicator does not get the attribute.
extern "C" fn keep(
    _: usize,
    _: c_int,
    _: usize,
    _: usize,
    _: usize,
    is_copied: &mut MaybeUninit<c_int>,
) -> c_int {
    is_copied.write(0);
    SUCCESS
}

unsafe extern "C" fn end(
    _: *mut ompi_communicator_t,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
) -> c_int {
    let Some(own) = account::replace(None).map(profile) else {
        return SUCCESS;
    };
    let partners = mem::take(&mut *PARTNERS.lock().expect("no holder panics"));
    match DESTINATION.lock().expect("no holder panics").take() {
        Some(destination) => {
            let others = partners.into_iter().filter_map(receive);
            let ranks = [own].into_iter().chain(others).collect();
            let program = env::args_os().next().unwrap_or_default();
            let program = Path::new(&program)
                .file_name()
                .unwrap_or_default()
                .display()
                .to_string();
            let report = Report::new(program, world().size() as u32, ranks);
            destination
                .write(&report)
                .unwrap_or_else(|error| log::print(&error));
        }
        None => partners.into_iter().for_each(|rank| send(rank, &own)),
    }
    SUCCESS
}

fn profile(account: Account) -> Profile {
    let profile = Profile {
        rank: ProcessName::ours().rank,
        host: rustix::system::uname().nodename().to_string_lossy().into(),
        seconds: account.start.elapsed().as_secs_f64(),
        ..Profile::default()
    };
    let plugin = lock();
    account.recorder.finish(profile, |rank| {
        let transport = plugin.worker.transport_to(world().peer(rank as c_int));
        transport.map_or("self", Kind::name)
    })
}

fn send(rank: u32, profile: &Profile) {
    let bytes = profile.encode();
    // SAFETY: the bytes outlive the send, which only reads them.
    let data = unsafe { Data::new(bytes.as_ptr().cast(), bytes.len(), symbols().ompi_mpi_byte) };
    let (comm, rank, tag, kind) = (world(), rank as c_int, TAG, SendKind::Send);
    Send {
        comm,
        rank,
        tag,
        kind,
        data,
    }
    .block(&mut Unobserved);
}

/// `None` if that rank was lost.
fn receive(rank: u32) -> Option<Profile> {
    let (comm, source, tag) = (world(), rank as c_int, TAG);
    let probe = Probe {
        comm,
        source,
        tag,
        is_blocking: true,
    };
    let (_, envelope) = probe.search(false).1.ok()??;
    let mut bytes = vec![0_u8; envelope.len];
    // SAFETY: the bytes are ours, and outlive the receive.
    let data = unsafe {
        Data::new(
            bytes.as_mut_ptr().cast(),
            bytes.len(),
            symbols().ompi_mpi_byte,
        )
    };
    let (plugin, request) = Receive {
        comm,
        source,
        tag,
        data,
    }
    .start();
    let status = wait::for_own(plugin, request, &mut Unobserved);
    Profile::decode(&bytes).filter(|_| status.MPI_ERROR == SUCCESS)
}
