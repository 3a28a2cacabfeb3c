//! Starts the account, and at the end gathers every rank's at rank 0, which writes the report.

use std::ffi::{CStr, c_int, c_void};
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;
use std::{env, mem, ptr};

use super::account::{self, Account};
use super::comm::Comm;
use super::ffi::{self, ompi_communicator_t, ompi_status_public_t};
use super::lock::{lock, lock_from_any_thread};
use super::modex::ProcessName;
use super::{SUCCESS, calls, series};
use crate::diagnose::report::{Destination, Profile, Recorder, Report};
use crate::openmpi::log;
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

/// Call it from the MTL's `init`, once the pool has its methods.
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
    lock_from_any_thread().pool.methods.start = Some(calls::start);
    series::publish(KEY, &[1]);
    // SAFETY: the hooks are static, and the plugin is never unloaded.
    unsafe { ffi::ompi_hook_base_register_callbacks(&raw mut HOOKS) };
    Ok(())
}

/// The last thing that `MPI_Init` does.
unsafe extern "C" fn begin(_: c_int, _: *mut *mut std::ffi::c_char, _: c_int, _: *mut c_int) {
    // Another PML may have been preferred after our MTL started.
    if !lock().is_open() {
        return;
    }
    let (us, world) = (ProcessName::ours(), Comm::world());
    let size = world.size() as u32;
    let has_setting = |&vpid: &u32| {
        series::fetch(
            ffi::opal_process_name_t {
                jobid: us.job,
                vpid,
            },
            KEY,
        )
        .is_some()
    };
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
    let (mut key, own) = (0, (&raw mut ffi::ompi_mpi_comm_self).cast());
    // SAFETY: MPI has started, and no other thread is in it yet.
    unsafe {
        ffi::PMPI_Comm_create_keyval(Some(keep), Some(end), &mut key, ptr::null_mut());
        ffi::PMPI_Comm_set_attr(own, key, ptr::null_mut());
        ffi::PMPI_Comm_free_keyval(&mut key);
        calls::install();
    }
}

/// A duplicate of the communicator does not get the attribute.
unsafe extern "C" fn keep(
    _: *mut ompi_communicator_t,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    is_copied: *mut c_int,
) -> c_int {
    // SAFETY: Open MPI gives a place for the answer.
    unsafe { *is_copied = 0 };
    SUCCESS
}

unsafe extern "C" fn end(
    _: *mut ompi_communicator_t,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
) -> c_int {
    // SAFETY: when `MPI_Finalize` is called, the program's other threads have left MPI.
    unsafe { calls::remove() };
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
            let report = Report::new(program, Comm::world().size() as u32, ranks);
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
        let transport = plugin
            .worker
            .transport_to(Comm::world().peer(rank as c_int));
        transport.map_or("self", Kind::name)
    })
}

fn send(rank: u32, profile: &Profile) {
    let (bytes, mode) = (profile.encode(), ffi::MCA_PML_BASE_SEND_STANDARD);
    let (byte, world) = ((&raw mut ffi::ompi_mpi_byte).cast(), Comm::world().raw());
    // SAFETY: the rank is one of the world's, and the bytes outlive the call.
    unsafe {
        if let Some(send) = ffi::mca_pml.pml_send {
            send(
                bytes.as_ptr().cast(),
                bytes.len(),
                byte,
                rank as c_int,
                TAG,
                mode,
                world,
            );
        }
    }
}

/// `None` if that rank was lost.
fn receive(rank: u32) -> Option<Profile> {
    let (byte, world) = ((&raw mut ffi::ompi_mpi_byte).cast(), Comm::world().raw());
    // SAFETY: the rank is one of the world's, all zeroes are a valid status, and the buffer is as
    // long as we say.
    unsafe {
        let (mut status, rank): (ompi_status_public_t, _) = (mem::zeroed(), rank as c_int);
        if ffi::mca_pml.pml_probe?(rank, TAG, world, &mut status) != SUCCESS {
            return None;
        }
        let mut bytes = vec![0_u8; status._ucount];
        let into = bytes.as_mut_ptr().cast();
        let result = ffi::mca_pml.pml_recv?(into, bytes.len(), byte, rank, TAG, world, &mut status);
        Profile::decode(&bytes).filter(|_| result == SUCCESS)
    }
}
