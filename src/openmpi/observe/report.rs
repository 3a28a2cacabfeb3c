//! The `report` setting: it starts the account, and at the end brings every rank's to rank 0.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::path::Path;
use std::sync::Mutex;
use std::{env, mem, ptr};

use super::account;
use crate::diagnose::report::{Account, Destination, Job, Snapshot, Writer};
use crate::openmpi::abi::ffi::{
    self, ompi_attribute_fn_ptr_union_t as Callback, ompi_communicator_t,
};
use crate::openmpi::abi::{ProcessName, SUCCESS, abi, symbols};
use crate::openmpi::lock::{self, lock};
use crate::openmpi::objects::buffer::Data;
use crate::openmpi::objects::comm::{Comm, RawComm};
use crate::openmpi::objects::process;
use crate::openmpi::output::log;
use crate::openmpi::p2p::observer::Unobserved;
use crate::openmpi::p2p::probe::Probe;
use crate::openmpi::p2p::receive::Receive;
use crate::openmpi::p2p::request::{Kind, Send};
use crate::openmpi::p2p::wait;
use crate::openmpi::variables;

/// Published by each rank that has the setting, so that none waits for one that has not.
const KEY: &CStr = c"mtl.tagmq.report";
/// Neither the program nor Open MPI uses this tag.
const TAG: c_int = -6;

/// Rank 0 has it, until `MPI_Init` ends.
static WRITER: Mutex<Option<Writer>> = Mutex::new(None);
/// Rank 0 knows of all the others that have the setting, and they know of rank 0.
static PARTNERS: Mutex<Vec<u32>> = Mutex::new(Vec::new());

static mut HOOKS: ffi::ompi_hook_base_component_t = ffi::ompi_hook_base_component_t {
    hookm_mpi_init_bottom: Some(begin),
    // SAFETY: all zeroes are valid for this C structure, and mean "none" in each field.
    ..unsafe { mem::zeroed() }
};

/// Call it from the MTL's `init`.
pub fn prepare(name: &Path) -> Result<(), String> {
    if ProcessName::ours().rank == 0 {
        // A site's name comes from a parameter file, or has a part that differs between users.
        let is_sites =
            variables::is_report_from_file() || Destination::expand(name, "", "") != name;
        match start_writer(name) {
            Ok(writer) => *WRITER.lock().expect("no holder panics") = Some(writer),
            Err(error) if is_sites => {
                log::print(&format!("{error}; the job goes on without a report"));
                return Ok(());
            }
            Err(error) => {
                return Err(format!(
                    "{error}; set mtl_tagmq_report to a file that rank 0 can write"
                ));
            }
        }
    }
    (abi().publish)(KEY, &[1]);
    // SAFETY: the hooks are static, and the plugin is never unloaded.
    unsafe { (symbols().ompi_hook_base_register_callbacks)(&raw mut HOOKS) };
    Ok(())
}

fn start_writer(name: &Path) -> Result<Writer, String> {
    let (number, id) = (ProcessName::ours().job, rustix::process::getuid().as_raw());
    let job = Job::this(number, process::world_size());
    let user = env::var("USER").or_else(|_| env::var("LOGNAME"));
    let mut file = Destination::expand(name, &job.id, &user.unwrap_or_else(|_| id.to_string()));
    if env::var_os("OMPI_PARENT_PORT").is_some() {
        // A spawned job inherits the setting, and must not overwrite its parents' report.
        let extension = file.extension().unwrap_or_default().display().to_string();
        file.set_extension(format!("{number}.{extension}").trim_end_matches('.'));
    }
    Writer::start(Destination::check(&file)?, job)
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
    let partners = Vec::from_iter(candidates.filter(has_setting));
    if us.rank != 0 && partners.is_empty() {
        return;
    }
    *PARTNERS.lock().expect("no holder panics") = partners;
    let writer = WRITER.lock().expect("no holder panics").take();
    {
        let plugin = &mut *lock();
        plugin.why.start_report(&plugin.worker, writer);
    }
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
    account::enter_finalize();
    let own = {
        let plugin = lock();
        plugin.why.account(&plugin.worker, &plugin.names)
    };
    let (us, own) = (ProcessName::ours(), own.unwrap_or_default());
    let partners = mem::take(&mut *PARTNERS.lock().expect("no holder panics"));
    if us.rank != 0 {
        partners.into_iter().for_each(|rank| send(rank, &own));
        return SUCCESS;
    }
    let others = partners.into_iter().filter_map(receive);
    let accounts = [own].into_iter().chain(others).collect();
    let job = Job::this(us.job, world().size() as u32);
    let writer = lock().why.take_writer();
    if let Some(Err(error)) = writer.map(|it| it.finish(Snapshot { job, accounts })) {
        log::print(&error);
    }
    SUCCESS
}

fn send(rank: u32, account: &Account) {
    let bytes = account.encode();
    // SAFETY: the bytes outlive the send, which only reads them.
    let data = unsafe { Data::new(bytes.as_ptr().cast(), bytes.len(), symbols().ompi_mpi_byte) };
    let (comm, rank, tag, kind) = (world(), rank as c_int, TAG, Kind::Send);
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
fn receive(rank: u32) -> Option<Account> {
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
    Account::decode(&bytes).filter(|_| status.MPI_ERROR == SUCCESS)
}
