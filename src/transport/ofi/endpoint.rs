//! One open endpoint with all that it needs, and the operations posted on it.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use super::library::Offer;
use super::object::{Owned, call, check};
use super::queue::{Queue, Waiting};
use super::sys::{self, fi_addr_t};
use crate::sys::region::Region;
use crate::transport::Fault;
use crate::transport::network::Wakeup;

/// The most completions that one poll takes.
const BATCH: usize = 32;

const ERROR_WAITING: isize = -(sys::FI_EAVAIL as isize);
const ANYONE: fi_addr_t = u64::MAX;

/// An open endpoint, with its domain, its completion queue and its operations' contexts.
pub struct Endpoint {
    // Dropped in this order: each object before those it was opened from or bound to.
    registrations: Vec<Option<Owned<sys::fid_mr>>>,
    endpoint: Owned<sys::fid_ep>,
    addresses: Owned<sys::fid_av>,
    queue: Queue,
    domain: Owned<sys::fid_domain>,
    fabric: Owned<sys::fid_fabric>,
    contexts: Vec<Context>,
    mr_mode: u32,
    name: Vec<u8>,
    offer: Offer,
}

// SAFETY: `FI_THREAD_DOMAIN` lets any thread use a domain's objects, one thread at a time.
unsafe impl Send for Endpoint {}

/// What to ask of the provider, beyond its offer.
#[derive(Clone, Copy)]
pub struct Wishes {
    pub mr_mode: u32,
    pub waiting: Waiting,
    pub peers: usize,
}

/// Numbers an operation's context and registration. Its user keeps the numbers dense.
pub type Slot = usize;

/// What to do with a buffer.
#[derive(Clone, Copy)]
pub enum Verb {
    Send(fi_addr_t),
    Receive,
    SendTagged(fi_addr_t, u64),
    ReceiveTagged(u64),
    /// From a peer's memory, at this address and under this key.
    Read(fi_addr_t, u64, u64),
}

/// The bytes received, or an error number.
pub type Outcome = Result<usize, i32>;

/// An operation's identity. Some providers keep their own state at its start.
#[repr(C)]
struct Scratch {
    provider: sys::fi_context2,
    slot: Slot,
}

/// Not a `Box`, since the provider writes to it behind our back.
struct Context(NonNull<Scratch>);

impl Endpoint {
    pub fn open(offer: Offer, wishes: Wishes) -> Result<Self, Fault> {
        let (library, info, none) = (offer.library(), offer.as_ptr(), ptr::null_mut());
        let failed = |step: &'static str| {
            let offer = &offer;
            move |error| cannot_open(offer, step, error)
        };
        let mut addresses_wanted = sys::fi_av_attr {
            type_: offer.domain().av_type,
            count: wishes.peers,
            ..Default::default()
        };
        // SAFETY: each call is given live objects, and the arguments that its manual asks for.
        unsafe {
            let fabric = Owned::new(|out| {
                library.functions.fi_fabric((*info).fabric_attr, out, none) as isize
            });
            let fabric = fabric.map_err(failed("fi_fabric"))?;
            let parent = fabric.as_ptr();
            let domain = Owned::new(|out| call!((*parent).ops, domain(parent, info, out, none)));
            let domain = domain.map_err(failed("fi_domain"))?;
            let queue = Queue::open(&fabric, &domain, wishes.waiting);
            let queue = queue.map_err(failed("fi_cq_open"))?;
            let (parent, table) = (domain.as_ptr(), (*domain.as_ptr()).ops);
            let addresses =
                Owned::new(|out| call!(table, av_open(parent, &mut addresses_wanted, out, none)));
            let addresses = addresses.map_err(failed("fi_av_open"))?;
            let endpoint = Owned::new(|out| call!(table, endpoint(parent, info, out, none)));
            let endpoint = endpoint.map_err(failed("fi_endpoint"))?;
            (endpoint.bind(&addresses, 0))
                .and_then(|()| endpoint.bind(&queue.object, sys::FI_TRANSMIT | sys::FI_RECV))
                .and_then(|()| endpoint.enable())
                .map_err(failed("fi_enable"))?;
            let mut name = vec![0; 256];
            let (table, mut len) = ((*endpoint.as_ptr()).cm, name.len());
            let (fid, room) = (endpoint.fid(), name.as_mut_ptr().cast());
            check(call!(table, getname(fid, room, &mut len))).map_err(failed("fi_getname"))?;
            name.truncate(len);
            Ok(Self {
                registrations: Vec::new(),
                endpoint,
                addresses,
                queue,
                domain,
                fabric,
                contexts: Vec::new(),
                mr_mode: wishes.mr_mode,
                name,
                offer,
            })
        }
    }

    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    pub fn name(&self) -> &[u8] {
        &self.name
    }

    /// Fails with the place of a name that is not that of an endpoint like this one.
    pub fn insert(&mut self, names: &[&[u8]]) -> Result<Vec<fi_addr_t>, usize> {
        // Some providers copy their whole table at each call. Strings have no fixed stride.
        let is_text = self.offer.address_format() == sys::FI_ADDR_STR;
        let is_misfit = |name: &&[u8]| !is_text && name.len() != self.name.len();
        if let Some(place) = names.iter().position(is_misfit) {
            return Err(place);
        }
        let mut addresses = vec![ANYONE; names.len()];
        let batch = if is_text { 1 } else { names.len().max(1) };
        for (names, addresses) in names.chunks(batch).zip(addresses.chunks_mut(batch)) {
            // Padded with zeroes, in case a damaged name claims to be of a longer kind.
            let bytes = [&names.concat()[..], &[0; 512]].concat();
            let (vector, count, none) = (self.addresses.as_ptr(), names.len(), ptr::null_mut());
            let (from, into) = (bytes.as_ptr().cast(), addresses.as_mut_ptr());
            // SAFETY: `count` names are read, and as many addresses written.
            unsafe { call!((*vector).ops, insert(vector, from, count, into, 0, none)) };
        }
        let failed = addresses.iter().position(|&address| address == ANYONE);
        failed.map_or(Ok(addresses), Err)
    }

    /// No operation may still use the address.
    pub fn remove(&mut self, mut address: fi_addr_t) {
        let vector = self.addresses.as_ptr();
        // SAFETY: one address is read, which `insert` gave.
        unsafe { call!((*vector).ops, remove(vector, &raw mut address, 1, 0)) };
    }

    pub fn add_slot(&mut self) -> Slot {
        let slot = self.contexts.len();
        let provider = sys::fi_context2::default();
        let scratch = Box::leak(Box::new(Scratch { provider, slot }));
        self.contexts.push(Context(scratch.into()));
        self.registrations.push(None);
        slot
    }

    #[inline]
    pub fn needs_registration(&self) -> bool {
        self.mr_mode & sys::FI_MR_LOCAL != 0
    }

    /// Registers the slot's buffer if the provider wants that of us and it is not done yet.
    /// Providers for adapters keep a cache, so a buffer that comes again is not pinned again.
    ///
    /// # Safety
    /// `buffer` must stay valid until `unregister`, or until the endpoint is dropped.
    #[inline]
    pub unsafe fn register(&mut self, slot: Slot, verb: Verb, buffer: Region) -> Result<(), i32> {
        if !self.needs_registration() || self.registrations[slot].is_some() {
            return Ok(());
        }
        let access = match verb {
            Verb::Send(_) | Verb::SendTagged(..) => sys::FI_SEND,
            Verb::Receive | Verb::ReceiveTagged(_) => sys::FI_RECV,
            Verb::Read(..) => sys::FI_READ,
        };
        // SAFETY: the caller's promise.
        unsafe { self.register_for(access.into(), slot, buffer) }.map(drop)
    }

    /// Lets peers read the slot's buffer, and returns the key.
    ///
    /// # Safety
    /// As for [`Self::register`].
    pub unsafe fn expose(&mut self, slot: Slot, buffer: Region) -> Result<u64, i32> {
        // SAFETY: the caller's promise.
        unsafe { self.register_for(sys::FI_REMOTE_READ.into(), slot, buffer) }
    }

    /// # Safety
    /// As for [`Self::register`].
    unsafe fn register_for(&mut self, access: u64, slot: Slot, buffer: Region) -> Result<u64, i32> {
        let (start, len, key) = (buffer.start().cast(), buffer.size(), slot as u64);
        let (domain, none) = (self.domain.fid(), ptr::null_mut());
        // SAFETY: the domain is open, and the caller vouches for the buffer.
        let memory = unsafe {
            let table = (*self.domain.as_ptr()).mr;
            Owned::new(|out| call!(table, reg(domain, start, len, access, 0, key, 0, out, none)))?
        };
        if self.mr_mode & sys::FI_MR_ENDPOINT != 0 {
            memory.bind(&self.endpoint, 0)?;
            memory.enable()?;
        }
        // SAFETY: it is open.
        let key = unsafe { (*memory.as_ptr()).key };
        self.registrations[slot] = Some(memory);
        Ok(key)
    }

    #[inline]
    pub fn unregister(&mut self, slot: Slot) {
        self.registrations[slot] = None;
    }

    /// # Safety
    /// The slot must be idle. `buffer` must stay valid until the slot completes or the endpoint is
    /// dropped. Meanwhile nothing may write to it, nor read it if this is a receive.
    #[inline]
    pub unsafe fn post(&mut self, slot: Slot, verb: Verb, buffer: Region) -> Result<(), i32> {
        let context = self.contexts[slot].0.as_ptr().cast::<c_void>();
        let (ep, start, len) = (self.endpoint.as_ptr(), buffer.start().cast(), buffer.size());
        // SAFETY: the caller vouches for the buffer, and for the context's being free.
        check(unsafe {
            let memory = self.registrations[slot].as_ref();
            let desc = memory.map_or(ptr::null_mut(), |memory| (*memory.as_ptr()).mem_desc);
            let (plain, tagged) = ((*ep).msg, (*ep).tagged);
            match verb {
                Verb::Send(to) => call!(plain, send(ep, start, len, desc, to, context)),
                Verb::Receive => call!(plain, recv(ep, start, len, desc, ANYONE, context)),
                Verb::SendTagged(to, tag) => {
                    call!(tagged, send(ep, start, len, desc, to, tag, context))
                }
                Verb::ReceiveTagged(tag) => {
                    call!(tagged, recv(ep, start, len, desc, ANYONE, tag, 0, context))
                }
                Verb::Read(from, address, key) => {
                    // Otherwise a registered buffer starts at 0.
                    let at = address * u64::from(self.mr_mode & sys::FI_MR_VIRT_ADDR != 0);
                    call!(
                        (*ep).rma,
                        read(ep, start, len, desc, from, at, key, context)
                    )
                }
            }
        })
    }

    /// Sends at most the offer's `inject_size`, with no registration and no completion.
    #[inline]
    pub fn inject(&mut self, to: fi_addr_t, bytes: &[u8]) -> Result<(), i32> {
        let (ep, start) = (self.endpoint.as_ptr(), bytes.as_ptr().cast());
        // SAFETY: the provider is done with the bytes when the call returns.
        check(unsafe { call!((*ep).msg, inject(ep, start, bytes.len(), to)) })
    }

    /// Lets the provider work, and adds what has completed to `done`. An error with no slot is
    /// that of one of the provider's own operations, or of an inject if it reports those.
    #[inline]
    pub fn poll(&mut self, done: &mut Vec<(Option<Slot>, Outcome)>) {
        let mut entries = [MaybeUninit::<sys::fi_cq_msg_entry>::uninit(); BATCH];
        let (queue, room) = (self.queue.object.as_ptr(), entries.as_mut_ptr().cast());
        // SAFETY: there is room for this many entries of the queue's format.
        let count = unsafe { call!((*queue).ops, read(queue, room, BATCH)) };
        if count == ERROR_WAITING {
            return done.push(self.take_error());
        }
        for entry in &entries[..count.max(0) as usize] {
            self.queue.note_completion();
            // SAFETY: the entry was just filled in, with a context that `post` gave.
            done.push(unsafe {
                let entry = entry.assume_init_ref();
                (
                    Some((*entry.op_context.cast::<Scratch>()).slot),
                    Ok(entry.len),
                )
            });
        }
    }

    pub fn arm(&mut self) -> Wakeup {
        self.queue.arm(&self.fabric)
    }

    /// Withdraws a receive if nothing has matched it yet. It completes with an error.
    pub fn cancel(&mut self, slot: Slot) {
        let (ep, context) = (self.endpoint.as_ptr(), self.contexts[slot].0.as_ptr());
        // SAFETY: the endpoint is open, and only compares the context with its own.
        unsafe { call!((*ep).ops, cancel(self.endpoint.fid(), context.cast())) };
    }

    #[cold]
    fn take_error(&mut self) -> (Option<Slot>, Outcome) {
        let (queue, mut entry) = (self.queue.object.as_ptr(), sys::fi_cq_err_entry::default());
        // SAFETY: the entry is as long as the version that we asked for expects.
        unsafe { call!((*queue).ops, readerr(queue, &mut entry, 0)) };
        tracing::debug!(entry.err, entry.prov_errno, "an operation failed");
        let is_its = |context: &Context| context.0.as_ptr().cast() == entry.op_context;
        (self.contexts.iter().position(is_its), Err(entry.err.abs()))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it came from a `Box`, and the endpoint that could use it is closed.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

fn cannot_open(offer: &Offer, step: &str, error: i32) -> Fault {
    let (provider, device) = (offer.provider(), offer.device());
    let reason = offer.library().describe(error);
    let cause = format!("libfabric's provider {provider} cannot open {device} ({step}: {reason})");
    let other = "run with FI_LOG_LEVEL=warn to see why, or set another ofi_provider";
    Fault::new(cause, shortage_remedy(error).unwrap_or(other))
}

/// What to do about an error that comes from a limit on this process.
pub fn shortage_remedy(error: i32) -> Option<&'static str> {
    match error {
        libc::EMFILE | libc::ENFILE => Some("raise the limit on open files (ulimit -n)"),
        libc::ENOMEM => Some("raise the limits on memory (ulimit -l and -v)"),
        _ => None,
    }
}
