//! One interface to the functions of both generations of the library.

use std::ffi::{c_int, c_void};

use super::generation::Generation;

/// An endpoint, queue, remote address or request, owned by the library.
pub type Handle = *mut c_void;

/// What a call returned.
pub type Code = u32;
pub const OK: Code = 0;

/// The flag of a send that goes by rendezvous whatever its length, in both generations.
pub const SENDSYNC: u32 = 1;

/// The failures that have remedies of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    SecondEndpoint,
    NoContext,
    NoLink,
    Timeout,
    /// No device reaches the peer, which with an adapter means that the two share it.
    SameAdapter,
    Other,
}

/// A message's tag, laid out as PSM2 has it. PSM carries only `low`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, align(16))]
pub struct Tag {
    pub low: u64,
    pub high: u32,
    unused: u32,
}

impl Tag {
    #[inline(always)]
    pub const fn new(low: u64, high: u32) -> Self {
        Self {
            low,
            high,
            unused: 0,
        }
    }
}

/// A finished request.
#[derive(Clone, Copy)]
pub struct Status {
    pub tag: Tag,
    pub len: usize,
    pub code: Code,
    pub context: usize,
}

/// What the library holds an adapter's packets in, until they are acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendPools {
    /// Every packet takes one.
    pub descriptors: u32,
    /// A packet longer than `immediate` bytes takes one too.
    pub buffers: u32,
    pub immediate: u32,
}

/// How to open an endpoint. `None` leaves the choice to the library.
#[derive(Clone, Copy)]
pub struct Opener {
    pub pools: SendPools,
    pub unit: Option<u32>,
    pub port: Option<u32>,
    pub timeout_ns: i64,
}

/// The loaded functions.
///
/// # Safety
/// Each unsafe method is the C function of that name. It needs a started library and live handles
/// of the right kinds, and memory given to a request must stay valid until that request finishes.
#[allow(clippy::missing_safety_doc)]
pub trait Calls: Sized + Send + Sync + 'static {
    const GENERATION: &'static Generation;
    /// The major and minor version of the headers.
    const VERSION: (c_int, c_int);

    /// Loads the library for good. It has exit handlers, and PSM's undoes others' signal handlers.
    fn load() -> Result<Self, String>;
    fn trouble(code: Code) -> Trouble;
    fn describe(&self, code: Code) -> String;

    unsafe fn init(&self, major: &mut c_int, minor: &mut c_int) -> Code;
    /// Has errors returned to the caller, and their text kept by [`complaint::note`].
    unsafe fn register_handler(&self) -> Code;
    unsafe fn finalize(&self) -> Code;
    unsafe fn num_devunits(&self, units: &mut u32) -> Code;

    unsafe fn ep_open(&self, key: &[u8; 16], how: Opener) -> Result<(Handle, u64), Code>;
    unsafe fn ep_close(&self, endpoint: Handle, force: bool, timeout_ns: i64) -> Code;
    unsafe fn share_memory(&self, endpoint: Handle, id: u64) -> bool;
    /// Returns the call's code, and each id's.
    unsafe fn ep_connect(
        &self,
        endpoint: Handle,
        ids: &[u64],
        timeout_ns: i64,
    ) -> (Code, Vec<(Code, Handle)>);
    unsafe fn poll(&self, endpoint: Handle);

    unsafe fn mq_init(&self, endpoint: Handle) -> Result<Handle, Code>;
    unsafe fn mq_finalize(&self, queue: Handle) -> Code;
    unsafe fn send(&self, queue: Handle, to: Handle, tag: &Tag, memory: (*const u8, u32)) -> Code;
    unsafe fn isend(
        &self,
        queue: Handle,
        to: Handle,
        tag: &Tag,
        memory: (*const u8, u32),
        flags: u32,
        context: usize,
    ) -> Result<Handle, Code>;
    unsafe fn irecv(
        &self,
        queue: Handle,
        tag: &Tag,
        mask: &Tag,
        memory: (*mut u8, u32),
        context: usize,
    ) -> Result<Handle, Code>;
    /// The oldest finished request, which must be freed before the next is asked for. If there is
    /// none, the library makes progress first.
    unsafe fn ipeek(&self, queue: Handle) -> Option<(Handle, Status)>;
    /// Frees the request that `ipeek` gave.
    unsafe fn free(&self, queue: Handle, request: Handle);
    /// Frees the request if it has finished. It never polls.
    unsafe fn test(&self, request: Handle) -> Option<Status>;
    unsafe fn cancel(&self, request: Handle) -> bool;
}
