//! What a layout tells the rest of the plugin.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::coll::Kind;

/// Set in the context of a communicator made from a group. The MTL keeps all others smaller.
pub const FROM_GROUP: u32 = 1 << 30;

/// An `Abi` holds all that differs between the layouts of Open MPI.
pub struct Abi {
    pub series: [u32; 2],
    /// The offsets, sizes and constants that the plugin takes from `ffi` for every layout.
    pub common: &'static [isize],
    /// Classes whose instances we read, with their sizes.
    pub classes: &'static [(&'static CStr, usize)],
    pub comm: CommOffsets,
    pub convertor_len: usize,
    /// Where `pml_irecv_init` lies in the PML's table. The other entries for messages follow it.
    pub pml_entries: usize,
    pub first_nonblocking_tag: c_int,
    /// The error of a request whose peer is lost.
    pub peer_failed: c_int,
    pub mtl_flags: u32,
    /// Whether a nonblocking collective's error goes to the handler of `MPI_COMM_WORLD`.
    pub world_handles_collective_errors: bool,
    /// Whether any session may switch on `MPI_THREAD_MULTIPLE`, at any time.
    pub has_sessions: bool,
    /// Whether the calls that take and free room for a buffered send are given its communicator.
    pub attaches_to_communicators: bool,
    pub coll: CollLayout,

    /// The number that all members have for a living communicator. It is below 2^31.
    pub context: unsafe fn(*const c_void) -> u32,
    /// That of a living communicator: null, or terminated.
    pub comm_name: unsafe fn(*const c_void) -> *const c_char,
    /// Reads a convertor that pml/cm has passed to the MTL.
    pub convertor: unsafe fn(*const c_void) -> Convertor,
    /// This process's place among the job's processes on its host, and their number.
    pub local_ranks: fn() -> (u32, u32),

    /// Returns whether the launcher took the value.
    pub publish: fn(&CStr, &[u8]) -> bool,
    /// The ranks of a job on this host, with commas between.
    pub local_peers: fn(u32) -> Option<String>,
    /// What a process has published. It may block. Once it has been called, any thread may call it,
    /// and it never waits for the dynamic loader.
    pub fetch: fn(ProcessName, &CStr) -> Option<Vec<u8>>,
    /// The same for the process that spawned this job, given its port.
    pub fetch_from_parent: fn(&str, &CStr) -> Option<Vec<u8>>,
    /// A job's key, where the launcher gives it by some other way than the environment.
    pub credential: fn(u32) -> Option<String>,
    /// Starts Open MPI's own transports, which windows need, and returns whether they are running.
    pub start_btls: fn(bool) -> bool,
    pub stop_btls: fn(),
    /// `None` if this Open MPI uses no GPU.
    pub devices: fn() -> Option<Box<dyn Devices>>,
}

/// This is what differs in the interface of a `coll` component.
#[derive(Clone, Copy)]
pub struct CollLayout {
    /// Open MPI passes over a component that has any other.
    pub version: (c_int, c_int),
    /// Whether counts are `size_t`, and arrays of them say how wide their entries are.
    pub has_big_counts: bool,
    /// Whether a module writes its functions into the communicator's table.
    pub installs_itself: bool,
    /// For the blocking, nonblocking and persistent form of each collective.
    pub slots: &'static [(Kind, [Slot; 3])],
}

/// A slot is the place of one function in a module, and in a communicator's table.
#[derive(Clone, Copy)]
pub struct Slot {
    pub in_module: usize,
    pub in_table: usize,
}

/// These are the places of a communicator's fields, in bytes.
#[derive(Clone, Copy)]
pub struct CommOffsets {
    pub len: usize,
    pub my_rank: usize,
    pub flags: usize,
    pub local_group: usize,
    pub remote_group: usize,
    pub keyhash: usize,
    pub topo: usize,
    pub error_handler: usize,
    pub errhandler_type: usize,
    pub pml_comm: usize,
    pub coll: usize,
}

impl CommOffsets {
    /// Those of a release that lacks `len` bytes at `at`.
    pub const fn without(self, at: usize, len: usize) -> Self {
        assert!(self.my_rank < at && self.flags < at && at < self.local_group);
        Self {
            len: self.len - len,
            local_group: self.local_group - len,
            remote_group: self.remote_group - len,
            keyhash: self.keyhash - len,
            topo: self.topo - len,
            error_handler: self.error_handler - len,
            errhandler_type: self.errhandler_type - len,
            pml_comm: self.pml_comm - len,
            coll: self.coll - len,
            ..self
        }
    }
}

/// A convertor describes the buffer of a message that has come through pml/cm.
pub struct Convertor {
    pub len: usize,
    pub base: *const u8,
    pub count: usize,
    pub datatype: *const c_void,
    pub is_prepared_to_send: bool,
}

/// The launcher knows a process by this name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProcessName {
    pub job: u32,
    /// In that job's `MPI_COMM_WORLD`.
    pub rank: u32,
}

impl ProcessName {
    /// Stands for a job as a whole, with the wildcard rank of PMIx and of Open MPI.
    pub const fn whole_job(job: u32) -> Self {
        Self {
            job,
            rank: u32::MAX - 1,
        }
    }
}

/// This is Open MPI's way to a GPU's memory.
pub trait Devices: Send + Sync {
    /// If so, and this thread has no context, it gets that of the memory.
    fn own(&self, address: *const u8) -> bool;

    /// Returns whether it succeeded.
    ///
    /// # Safety
    /// Each side must have `len` bytes, on the host or on a device.
    unsafe fn copy(&self, into: *mut u8, from: *const u8, len: usize) -> bool;
}
